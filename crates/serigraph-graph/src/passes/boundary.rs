//! Tells a source model's own tensors from those within the composition of one of its nodes.

use crate::{Graph, Op};

/// Whether each value is an output, or is read by a node of another source name. It holds for a
/// graph as it is imported, before equal nodes are merged.
pub(super) fn between_source_nodes(graph: &Graph) -> Vec<bool> {
    let mut between = vec![false; graph.value_count()];
    graph.outputs.iter().for_each(|output| between[output.value.0] = true);
    for node in &graph.nodes {
        for &input in &node.inputs {
            between[input.0] |= graph.producer(input).origin.name != node.origin.name;
        }
    }
    between
}

/// Whether each value depends on an input.
pub fn from_inputs(graph: &Graph) -> Vec<bool> {
    let mut varies = vec![false; graph.value_count()];
    for node in &graph.nodes {
        let own = matches!(node.op, Op::Input { .. }) || node.inputs.iter().any(|x| varies[x.0]);
        varies[node.results.clone()].fill(own);
    }
    varies
}
