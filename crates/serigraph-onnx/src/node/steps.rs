//! A loop within one operator, whose step is written once.

use serigraph_core::TensorInfo;
use serigraph_graph::Value;

use super::Node;
use super::context::Body;
use super::item::Item;
use crate::error::Refusal;
use crate::host::{Call, Loop, LoopOperand};
use crate::limits::MOST_UNROLLED_TRIPS;

type Values = Result<Vec<Value>, Refusal>;

impl Node<'_, '_> {
    /// Takes `states` through a `step` for each position on the first axis of the `scanned` values.
    ///
    /// A step gets the states and then those positions, and gives the next states and then its
    /// outputs. The results are the last states, and each output stacked on a new first axis.
    pub(crate) fn steps(
        &mut self,
        states: &[Value],
        scanned: &[Value],
        step: impl Fn(&mut Self, &[Value]) -> Values,
    ) -> Values {
        let (count, carried) = (self.len(scanned[0], 0), states.len());
        if self.can_wait() && count > MOST_UNROLLED_TRIPS {
            return self.as_loop(states, scanned, step);
        }
        let (mut states, mut outputs) = (states.to_vec(), Vec::new());
        // With no steps, one is built only to learn the shapes of its outputs.
        for position in 0..count.max(1) {
            self.spend(1)?;
            let mut operands = states.clone();
            for &x in scanned {
                let x = self.fit_axis(x, 0, count.max(1))?;
                operands.push(self.at(x, 0, position)?);
            }
            let results = step(self, &operands)?;
            outputs.resize(results.len() - carried, Vec::new());
            outputs.iter_mut().zip(&results[carried..]).for_each(|(all, &own)| all.push(own));
            if count > 0 {
                states.copy_from_slice(&results[..carried]);
            }
        }
        for parts in outputs {
            let all = self.stack(&parts, 0)?;
            states.push(self.part(all, 0, 0, count)?);
        }
        Ok(states)
    }

    fn as_loop(
        &mut self,
        states: &[Value],
        scanned: &[Value],
        step: impl Fn(&mut Self, &[Value]) -> Values,
    ) -> Values {
        let roles =
            [vec![LoopOperand::Carried; states.len()], vec![LoopOperand::Scanned; scanned.len()]]
                .concat();
        let (operands, mut inputs) = ([states, scanned].concat(), Vec::new());
        for (&x, &role) in operands.iter().zip(&roles) {
            let shape = &self.graph().shape(x)[usize::from(role == LoopOperand::Scanned)..];
            let info = TensorInfo::of_shape(self.dtype(x), shape)?;
            let name = format!("serigraph::step {}", self.graph().value_count());
            inputs.push((**self).input(name, info)?);
        }
        let results = step(self, &inputs)?;
        let call = Call::Loop(Loop { roles, has_condition: false, gives_sequences: false });
        let (count, operands) = (results.len(), operands.into_iter().map(Item::Tensor).collect());
        self.call(call, Some(Body::Built { inputs, results }), operands, count)?
            .iter()
            .map(Item::tensor)
            .collect()
    }
}
