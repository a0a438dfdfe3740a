//! Decides which values are weights, computed once when they are packed.

use serigraph_graph::{BinaryOp, Graph, Node, Op, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A parameter, or work on parameters whose result does not depend on the input shapes.
    Weight,
    Constant,
    /// A broadcast of either. It may grow with the inputs, so it is no weight by itself.
    Repeated,
    /// Computed in each run.
    Run,
}

/// Whether work on parameters may be done ahead. It goes stale when an output updates one.
pub fn weights_are_constant(graph: &Graph, asked: bool) -> bool {
    asked && graph.outputs().iter().all(|output| output.updates.is_none())
}

/// The source of each value. Without `constant_weights`, only parameters themselves are weights.
pub fn sources(graph: &Graph, constant_weights: bool) -> Vec<Source> {
    let (mut sources, split) = (vec![Source::Run; graph.value_count()], split_multipliers(graph));
    for node in graph.nodes() {
        let any = |source| node.inputs().iter().any(|input| sources[input.index()] == source);
        sources[node.result().index()] = match node.op() {
            Op::Parameter { .. } => Source::Weight,
            Op::Constant(_) => Source::Constant,
            _ if !constant_weights || any(Source::Run) => Source::Run,
            Op::Broadcast(_) => Source::Repeated,
            // A recipe has no node names, so what may fault stays a step.
            Op::Checked(_) => Source::Run,
            Op::Binary(BinaryOp::Div | BinaryOp::Rem | BinaryOp::Pow)
                if graph.info(node.result()).dtype().is_integer()
                    && graph.splat(node.inputs()[1]).is_none_or(|by| by.to_f64() <= 0.0) =>
            {
                Source::Run
            }
            op if op.is_elementwise() && any(Source::Weight) => Source::Weight,
            Op::Reshape(_) | Op::Transpose(_) | Op::Concat { .. }
                if any(Source::Weight) && !any(Source::Repeated) =>
            {
                Source::Weight
            }
            Op::Slice(_) if any(Source::Weight) && split[node.inputs()[0].index()] => {
                Source::Weight
            }
            _ => Source::Run,
        };
    }
    sources
}

/// Which values are cut, whole, into a few right operands of products or convolutions, as the gates
/// of a recurrent layer are. Other slices may overlap, or change with the input shapes.
fn split_multipliers(graph: &Graph) -> Vec<bool> {
    /// Each slice may have to compute the whole when it is packed.
    const MOST_SLICES: usize = 4;
    let mut multiplies = vec![false; graph.value_count()];
    let mut slices = vec![(0, 0usize); graph.value_count()];
    let mut split = multiplies.clone();
    for node in graph.nodes().iter().rev() {
        let (result, elements) = (node.result().index(), graph.info(node.result()).elements());
        split[result] = slices[result].0 <= MOST_SLICES && slices[result].1 == elements;
        let operands = match node.op() {
            Op::MatMul
            | Op::QuantizedMatMul(_)
            | Op::Conv { .. }
            | Op::QuantizedConv { .. }
            | Op::Recurrent { .. } => &node.inputs()[1..2],
            _ if !multiplies[result] && !split[result] => &[],
            Op::Reshape(_) | Op::Transpose(_) | Op::Concat { .. } | Op::Cast(_) => node.inputs(),
            Op::Slice(_) => {
                let (count, total) = &mut slices[node.inputs()[0].index()];
                (*count, *total) = (*count + 1, total.saturating_add(elements));
                &[]
            }
            _ => &[],
        };
        operands.iter().for_each(|operand| multiplies[operand.index()] = true);
    }
    split
}

/// Which values a run computes or views. Weights, and what only weights need, are left out.
pub fn computed(graph: &Graph, sources: &[Source]) -> Vec<bool> {
    computed_from(graph, sources, |_| None)
}

/// The same, where some nodes' kernels have other `reads` than their operands.
pub fn computed_from(
    graph: &Graph,
    sources: &[Source],
    reads: impl Fn(&Node) -> Option<Vec<Value>>,
) -> Vec<bool> {
    let mut computed = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|output| computed[output.value.index()] = true);
    for node in graph.nodes().iter().rev() {
        let result = node.result().index();
        computed[result] &= sources[result] != Source::Weight;
        if computed[result] {
            let reads = reads(node);
            let reads = reads.as_deref().unwrap_or(node.inputs());
            reads.iter().for_each(|input| computed[input.index()] = true);
        }
    }
    computed
}
