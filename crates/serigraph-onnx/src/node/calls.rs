//! How an operator has work done between two segments.
//!
//! A node that must wait ends with a refusal, and is imported again in a later segment. It may wait
//! for one call, whose results it then finds.

use serigraph_core::{Tensor, TensorView};
use serigraph_graph::Value;

use super::Node;
use super::context::{Body, Request, Source};
use super::item::{Item, Items};
use crate::error::{Refusal, refuse};
use crate::host::{Allocator, Call, HostError, HostOp};
use crate::limits::{LARGEST_FOLD, LARGEST_SELECTION_FOLD};

impl Node<'_, '_> {
    /// Whether the model may be cut into segments.
    pub(crate) fn can_wait(&self) -> bool {
        self.importer.state().waiting.is_some()
    }

    /// Whether a long recurrent layer may stay whole.
    pub(crate) fn keeps_recurrent_layers(&self) -> bool {
        self.importer.state().waiting.as_ref().is_none_or(|waiting| waiting.has_recurrent_kernel)
    }

    /// Whether an earlier segment has run.
    pub(crate) fn follows_a_segment(&self) -> bool {
        self.importer.state().waiting.as_ref().is_some_and(|waiting| waiting.follows_a_segment)
    }

    pub(crate) fn is_resumed(&self) -> bool {
        self.resumed.is_some()
    }

    /// Whether no input of a run can change `value`.
    pub(crate) fn is_fixed(&mut self, value: Value) -> bool {
        self.importer.source(value) <= Source::Weights
    }

    /// Whether reading `value` would end the segment, or make one for each value that it takes.
    pub(crate) fn is_data(&mut self, value: Value) -> bool {
        self.can_wait() && self.importer.source(value) == Source::Data
    }

    /// Ends an [attempt](Self::attempt).
    pub(crate) fn give_up(&mut self) -> Refusal {
        self.importer.state_mut().waiting.get_or_insert_default().block()
    }

    /// Tries to `inline` a subgraph. There is nothing if that had to wait, or has been tried before.
    pub(crate) fn attempt<T>(
        &mut self,
        inline: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        if self.is_resumed() {
            return Ok(None);
        }
        match inline(self) {
            Err(_) if self.importer.state_mut().unblock() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// The `results` results of `call`, once it has been made.
    pub(crate) fn call(
        &mut self,
        call: Call,
        body: Option<Body>,
        operands: Vec<Item>,
        results: usize,
    ) -> Items {
        if let Some(results) = self.resumed.take() {
            return Ok(results);
        }
        let Some(waiting) = &mut self.importer.state_mut().waiting else {
            refuse!("it needs to be run in segments");
        };
        waiting.request = Some(Request { call, operands, results, body });
        Err(waiting.block())
    }

    /// The integers in `value`. The next segment depends on them, and not on what they came from.
    pub(crate) fn measure(&mut self, value: Value) -> Result<Vec<i64>, Refusal> {
        let measured = self.call(Call::Measure, None, vec![value.into()], 1)?;
        Ok(self.known(measured[0].tensor()?)?.scalars().map(|x| x.to_i128() as i64).collect())
    }

    /// The results of `op`. The count that its data decides is at most `bound`, if it has one.
    pub(crate) fn on_host(
        &mut self,
        op: HostOp,
        operands: &[Value],
        bound: Option<usize>,
    ) -> Result<Vec<Value>, Refusal> {
        let infos = Vec::from_iter(operands.iter().map(|&x| self.graph().info(x)));
        let results = op.results(&infos, bound.unwrap_or(0))?;
        let sizes = infos.iter().copied().chain(&results);
        let is_small = sizes.into_iter().all(|info| info.elements() <= LARGEST_SELECTION_FOLD);
        let folds = is_small && !self.is_resumed() && operands.iter().all(|&x| self.is_fixed(x));
        if self.can_wait() && !folds {
            let operands = operands.iter().map(|&x| x.into()).collect();
            let results = self.call(Call::Host { op, bound }, None, operands, results.len())?;
            return results.iter().map(Item::tensor).collect();
        }
        let known = operands.iter().map(|&x| self.known(x)).collect::<Result<Vec<_>, _>>()?;
        let (views, mut spent): (Vec<TensorView<'_>>, _) =
            (known.iter().map(Tensor::view).collect(), 0u64);
        let go_on = &mut |bytes: usize| {
            spent = spent.saturating_add(bytes as u64 / 16 + 1);
            spent <= LARGEST_FOLD
        };
        match op.run(&views, &mut Allocator(go_on)) {
            Ok(results) => results.into_iter().map(|it| Ok(self.constant(it)?)).collect(),
            Err(HostError::Invalid(reason)) => Err(Refusal(reason)),
            Err(HostError::Stopped) => {
                refuse!("its results take over {LARGEST_FOLD} steps to compute")
            }
        }
    }
}
