//! Keeps flat lines at zero in the normalisations that are spelled out and have no whole form.

use std::collections::{HashMap, HashSet};

use serigraph_core::DType;

use super::recognize::Matcher;
use super::rewrite::{one, rewrite};
use crate::{BinaryOp, Graph, GraphError, Op, UnaryOp};

/// Corrects for the rounding of the mean in each `x - mean(x)` that is then scaled or measured.
/// `graph` should be simplified, as the result is.
pub fn recenter(graph: Graph) -> Result<Graph, GraphError> {
    let (mut deviations, mut means) = (HashMap::new(), HashSet::new());
    let scales = |op: &Op| {
        use BinaryOp::{Div, Mul, Pow};
        matches!(op, Op::Binary(Mul | Div | Pow) | Op::Unary(UnaryOp::Abs))
    };
    for &value in graph.nodes.iter().filter(|node| scales(&node.op)).flat_map(|node| &node.inputs) {
        let node = graph.producer(value);
        let matcher = Matcher::new(&graph, node);
        if matches!(graph.info(value).dtype(), DType::F32 | DType::F64)
            && let Some((x, axes)) = matcher.centered(value)
        {
            deviations.insert(value, (x, axes.to_vec()));
            means.extend(matcher.repeated(node.inputs[1]));
        }
    }
    if deviations.is_empty() {
        return Ok(graph);
    }
    rewrite(&graph, |new, node| {
        if let Some((x, axes)) = deviations.get(&node.result()) {
            return one(new.builder.centered(new.get(*x), axes)?);
        }
        let mean = means.get(&node.result()).and_then(|&y| Matcher::new(&graph, node).mean(y));
        let Some((x, axes)) = mean else { return new.keep(node) };
        // Some exporters scale `x` and its mean apart, and subtract last.
        let (x, b) = (new.get(x), &mut new.builder);
        let rough = b.mean(x, axes)?;
        let deviation = b.binary(BinaryOp::Sub, x, rough)?;
        let rest = b.mean(deviation, axes)?;
        one(b.binary(BinaryOp::Add, rough, rest)?)
    })?
    .simplified()
}
