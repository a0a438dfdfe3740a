//! Spells out the primitives that are compositions of the others.

use serigraph_core::{DType, Scalar};

use super::rewrite::{Replacement, one, rewrite};
use crate::ir::Operands;
use crate::{Builder, Graph, GraphError, Node, Op, Primitive, Value, forms};

/// Expands each [whole form](forms), and unrolls each loop, whose primitive `keep` declines.
pub fn expand(graph: &Graph, keep: &dyn Fn(Primitive) -> bool) -> Result<Graph, GraphError> {
    rewrite(graph, |new, node| {
        if node.op.primitive() != Primitive::Loop && keep(node.op.primitive()) {
            return new.keep(node);
        }
        let operands = new.operands(node);
        Expander { builder: &mut new.builder, keep }.emit(&node.op, &operands)
    })
}

/// Expands the whole forms that `declines` chooses, for a backend whose kernel takes only some
/// types or sizes. A softmax within them stays whole.
pub fn expand_nodes(graph: &Graph, declines: impl Fn(&Node) -> bool) -> Result<Graph, GraphError> {
    rewrite(graph, |new, node| {
        let operands = new.operands(node);
        if declines(node)
            && let Some(value) = forms::expand(&mut new.builder, &node.op, &operands, true)?
        {
            return one(value);
        }
        new.keep(node)
    })
}

struct Expander<'a> {
    builder: &'a mut Builder,
    keep: &'a dyn Fn(Primitive) -> bool,
}

impl Expander<'_> {
    fn emit(&mut self, op: &Op, x: &[Value]) -> Replacement {
        let op = match op {
            Op::Loop { trips, body } if (self.keep)(Primitive::Loop) => {
                &Op::Loop { trips: *trips, body: expand(body, self.keep)?.into() }
            }
            op => op,
        };
        if !(self.keep)(op.primitive()) {
            if let Op::Loop { trips, body } = op {
                return self.unroll(*trips, body, x);
            }
            if let Some(value) =
                forms::expand(self.builder, op, x, (self.keep)(Primitive::Softmax))?
            {
                return one(value);
            }
        }
        let first = self.builder.push(op.clone(), x)?;
        Ok(self.builder.graph().producer(first).results().collect())
    }

    fn unroll(&mut self, trips: usize, body: &Graph, x: &[Value]) -> Replacement {
        let origin = self.builder.origin().clone();
        let mut state = Operands::from_slice(x);
        for trip in 0..trips {
            self.builder.set_origin(origin.clone());
            forms::check_room(self.builder, trips - trip, body.nodes.len())?;
            let trip = self.builder.scalar(DType::I64, Scalar::Int(trip as i128))?;
            let mut inputs = std::iter::once(trip).chain(state.clone());
            let mut values = Vec::with_capacity(body.value_count());
            for node in &body.nodes {
                if let Op::Input { .. } = node.op {
                    values.extend(inputs.next());
                } else {
                    let operands: Vec<_> = node.inputs.iter().map(|x| values[x.0]).collect();
                    self.builder.set_origin(node.origin.within(&origin));
                    values.extend(self.emit(&node.op, &operands)?);
                }
            }
            for (carried, output) in state.iter_mut().zip(&body.outputs) {
                *carried = values[output.value.0];
            }
        }
        state.truncate(body.outputs.len());
        Ok(state)
    }
}
