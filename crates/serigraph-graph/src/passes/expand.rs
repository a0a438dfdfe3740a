//! Spells out the primitives that are compositions of the others.

use serigraph_core::{DType, Scalar};

use super::rewrite::rewrite;
use crate::{Builder, Graph, GraphError, Node, Op, Primitive, Value, forms};

/// Unrolling stops here, far above any real model and well below exhausting memory.
const MAX_NODES: usize = 1 << 19;

/// Expands each [whole form](forms), and unrolls each loop, whose primitive `keep` declines.
pub fn expand(graph: &Graph, keep: &dyn Fn(Primitive) -> bool) -> Result<Graph, GraphError> {
    rewrite(graph, |new, node| {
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
            return Ok(vec![value]);
        }
        new.keep(node)
    })
}

struct Expander<'a> {
    builder: &'a mut Builder,
    keep: &'a dyn Fn(Primitive) -> bool,
}

impl Expander<'_> {
    fn emit(&mut self, op: &Op, x: &[Value]) -> Result<Vec<Value>, GraphError> {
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
                return Ok(vec![value]);
            }
        }
        let first = self.builder.push(op.clone(), x)?;
        Ok(self.builder.graph().producer(first).results().collect())
    }

    fn unroll(
        &mut self,
        trips: usize,
        body: &Graph,
        x: &[Value],
    ) -> Result<Vec<Value>, GraphError> {
        let origin = self.builder.origin().clone();
        let mut state = x.to_vec();
        for trip in 0..trips {
            let to_come = (trips - trip).saturating_mul(body.nodes.len());
            if to_come.saturating_add(self.builder.graph().nodes.len()) > MAX_NODES {
                let node = origin.name.to_string();
                return Err(GraphError::TooManyNodes { node, limit: MAX_NODES });
            }
            self.builder.set_origin(origin.clone());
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
