//! Runs a decoder a step at a time: over a cache that is never copied, or over a past that a caller
//! gives.

mod cache;
mod plain;
mod whole;

use std::sync::{Arc, Mutex, OnceLock};

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_device::threads::lock;
use serigraph_onnx::Model;

pub use self::cache::{Cache, Row};
pub use self::whole::first_inputs;
use crate::cancel::Cancel;
use crate::outputs::Spares;
use crate::plans::{Binding, Compilations, Planned, Reserved};
use crate::run::{Run, RunInputs, RunOptions};
use crate::stepping::{Gives, Interface, PLACE_COLUMNS, Places, Role, Sizes, Span, Step, Unsuited};
use crate::{Error, Input};

/// What a session has found out about its model as a decoder.
#[derive(Default)]
pub struct Findings {
    interface: OnceLock<Option<Arc<Interface>>>,
    /// Each follows the one before, and nothing follows a failure.
    spans: Mutex<Vec<Result<Arc<Span>, Unsuited>>>,
    /// Whether a caller's own past has to go through the whole model.
    declines_runs: OnceLock<()>,
}

/// A session, as a decoder.
#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    pub binding: Binding<'a>,
    pub compilations: &'a Compilations,
    pub spares: &'a Spares,
    pub findings: &'a Findings,
}

impl<'a> Decoder<'a> {
    pub fn model(self) -> &'a Model {
        self.binding.model
    }

    pub fn interface(self) -> Result<&'a Arc<Interface>, Error> {
        let known = self
            .findings
            .interface
            .get_or_init(|| Interface::of_decoder(self.model()).ok().map(Arc::new));
        let why = || Interface::of_decoder(self.model()).err().unwrap_or(Error::Cancelled);
        known.as_ref().ok_or_else(why)
    }

    /// The span of a `total` length. One that is new goes no further than `most`.
    pub fn span(self, total: usize, most: usize) -> Result<Arc<Span>, Unsuited> {
        let (Binding { model, config, .. }, interface) = (self.binding, self.interface()?);
        let mut spans = lock(&self.findings.spans);
        loop {
            if let Some(found) =
                spans.iter().find(|it| it.as_ref().map_or(true, |it| total <= it.limit))
            {
                return found.clone();
            }
            let first = spans.iter().flatten().last().map_or(0, |last| last.limit + 1);
            let found = config
                .budget
                .compile(|| Span::find(interface, model, config, first, most.max(total)));
            config.budget.tidy();
            if let Err(Unsuited(reason)) = &found {
                tracing::debug!(reason, "the model is compiled for each length");
            }
            spans.push(found.map(Arc::new));
        }
    }

    /// The least budget for a step of these sizes, without what the session has lent.
    pub fn least_bytes(
        self,
        span: &Arc<Span>,
        rows: usize,
        tokens: usize,
        gives: Gives,
    ) -> Result<u64, Error> {
        let Binding { model, config, executor } = self.binding;
        let (step, limit) =
            (Step { span: span.clone(), rows, tokens, gives }, config.budget.limit.unwrap_or(0));
        let others = executor.others();
        let planned = config.budget.compile(|| {
            let beside = Reserved { others: others.saturating_add(limit), run: None };
            Planned::new(&step.graph(model, config)?, model.weights(), config, beside, &())
                .map(drop)
        });
        config.budget.tidy();
        let needed =
            planned.map(|()| 0).or_else(|it| it.shortfall().map(|it| it.needed).ok_or(it))?;
        Ok(needed.saturating_sub(limit).saturating_sub(config.budget.lent))
    }

    /// Runs a `step`, whose rows have their pasts at these `places`. `given` has the inputs that do
    /// not follow from those.
    fn run<'i>(
        self,
        step: Step,
        places: &[Places],
        given: impl Fn(usize, Role) -> Result<Option<Input<'i>>, Error>,
        cancel: &Cancel,
    ) -> Result<Vec<Tensor>, Error> {
        let (Binding { model, config, executor }, span) = (self.binding, step.span.clone());
        let (interface, tokens) = (&span.interface, step.tokens);
        let sizes = Sizes { rows: places.len(), tokens, past: span.limit - tokens, encoded: 0 };
        let lengths = Vec::from_iter(places.iter().map(|it| it.own.len));
        let columns = places.iter().flat_map(|it| it.columns()).collect();
        let mut inputs = vec![Input::from(Tensor::new([places.len(), PLACE_COLUMNS], columns)?)];
        for (input, &role) in interface.roles.iter().enumerate().filter(|(at, _)| span.reads[*at]) {
            let made =
                || interface.values(input, interface.info(model, input, sizes)?, tokens, &lengths);
            inputs.push(given(input, role)?.map_or_else(|| made().map(Input::from), Ok)?);
        }
        let admitted = self.compilations.start_step(step, self.binding, cancel)?;
        let run = Run::new(admitted, config, executor, self.spares);
        let options = RunOptions { cancel: cancel.clone(), ..RunOptions::default() };
        let outputs = run.execute(RunInputs { whole: &inputs, of_batch: &inputs }, options)?;
        Ok(outputs.into_iter().flatten().collect())
    }
}

/// `numbers` as a tensor of `dtype` and `shape`.
fn integers(dtype: DType, shape: &[usize], number: impl Fn(usize) -> u32) -> Result<Tensor, Error> {
    let info = TensorInfo::of_shape(dtype, shape)?;
    Ok(Tensor::from_fn(info, |at| Scalar::Int(number(at).into()))?)
}
