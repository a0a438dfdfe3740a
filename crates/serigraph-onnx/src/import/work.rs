//! Refuses work out of all proportion to a model's data.
//!
//! Broadcasts take no memory, so a few bytes can ask for years of arithmetic that no memory limit
//! would stop. Real models stay far below the square of the elements that they are given.

use serigraph_graph::{Graph, Node, Op, Weights};

use crate::OnnxError;

/// The operations that any model may take, however little data it has.
const ALWAYS_ALLOWED: u64 = 1 << 38;

/// The further operations allowed for each pair of elements of the inputs and weights.
const PER_PAIR: u64 = 64;

fn work(graph: &Graph, node: &Node) -> u64 {
    let Op::WindowReduce { windows, .. } = node.op() else { return graph.node_flops(node) };
    // Padding is skipped, not read.
    let taps = windows.iter().zip(graph.shape(node.inputs()[0])).map(|(w, &len)| w.size.min(len));
    (graph.info(node.result()).elements() as u64).saturating_mul(taps.product::<usize>() as u64)
}

pub(crate) fn check(graph: &Graph, weights: &Weights) -> Result<(), OnnxError> {
    // An output that no machine could hold is better refused for its size, when it is planned.
    if graph.outputs().iter().any(|output| graph.info(output.value).bytes() as u64 > 1 << 48) {
        return Ok(());
    }
    let total = graph.nodes().iter().map(|node| work(graph, node)).fold(0, u64::saturating_add);
    if total <= ALWAYS_ALLOWED {
        return Ok(());
    }
    let inputs = graph.inputs().iter().map(|&(_, value)| graph.info(value));
    let infos = inputs.chain(weights.iter().map(|(_, weight)| weight.info()));
    let data = infos.map(|info| info.elements() as u64).fold(0, u64::saturating_add);
    let limit = data.saturating_pow(2).saturating_mul(PER_PAIR).saturating_add(ALWAYS_ALLOWED);
    match graph.nodes().iter().max_by_key(|node| work(graph, node)) {
        Some(heaviest) if total > limit => {
            Err(OnnxError::Work { node: heaviest.origin().name.to_string(), total, limit })
        }
        _ => Ok(()),
    }
}
