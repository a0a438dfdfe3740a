//! Holds `float32` matrices in 16 bits where that changes no value.
//!
//! Most language models were trained in 16 bits and are exported in 32, and each token reads them whole.

use std::borrow::Cow;

use serigraph_core::DType;

use super::rewrite::{one, prune, rewrite};
use crate::{Graph, GraphError, Node, Op, Weights};

/// A smaller matrix stays in a cache, where widening it would take longer than reading it.
const LEAST_ELEMENTS: usize = 1 << 12;

/// Casts each such right operand of a product down and up again. The weights must not change.
pub fn halve_exact_weights<'g>(
    graph: &'g Graph,
    weights: &Weights,
) -> Result<Cow<'g, Graph>, GraphError> {
    let exact = |node: &Node| {
        let right = graph.producer(*node.inputs.get(1).filter(|_| node.op == Op::MatMul)?);
        let turn = matches!(right.op, Op::Transpose(_)).then_some(&right.op);
        let stored = if turn.is_some() { graph.producer(right.inputs[0]) } else { right };
        let Op::Parameter { name, info } = &stored.op else { return None };
        let weight =
            weights.parameter(name, info).ok().filter(|_| info.elements() >= LEAST_ELEMENTS)?;
        Some((stored.result(), weight.exact_half_type()?, turn))
    };
    if !graph.nodes.iter().any(|node| exact(node).is_some()) {
        return Ok(Cow::Borrowed(graph));
    }
    let halved = rewrite(graph, |new, node| {
        let Some((stored, dtype, turn)) = exact(node) else { return new.keep(node) };
        let ([left, stored], b) = ([node.inputs[0], stored].map(|x| new.get(x)), &mut new.builder);
        let right = b.cast(stored, dtype).and_then(|narrow| b.cast(narrow, DType::F32))?;
        let right = turn.map_or(Ok(right), |turn| b.push(turn.clone(), &[right]))?;
        one(b.push(Op::MatMul, &[left, right])?)
    })?;
    Ok(Cow::Owned(prune(halved)))
}
