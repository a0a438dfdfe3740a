//! Where gradients can flow.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashSet;

use serigraph_core::TensorId;
use serigraph_graph::passes::expand;
use serigraph_graph::{Builder, Graph, Node, Op, Primitive, UnaryOp, Value};

use super::Built;

/// The float parameters that a gradient of `values` gets to.
pub fn reached(graph: &Graph, values: &[Value]) -> HashSet<TensorId> {
    // Of a loop that is too long to unroll, every operand counts.
    let (graph, values) =
        unrolled(graph, values, &[]).unwrap_or_else(|_| (Cow::Borrowed(graph), values.to_vec()));
    let upstream = upstream_of(&graph, &values);
    let name = |node: &Node| match node.op() {
        Op::Parameter { name, .. } if upstream[node.result().index()] => Some(name.clone()),
        _ => None,
    };
    graph.nodes().iter().filter_map(name).collect()
}

/// `graph` without loops and whole gradients, which have no rules, and what `values` became in
/// it. It may have further outputs.
///
/// Every node then has one result, whose index is the node's position.
pub(super) fn unrolled<'g>(
    graph: &'g Graph,
    values: &[Value],
    weights: &[TensorId],
) -> Built<(Cow<'g, Graph>, Vec<Value>)> {
    // The rule of a product in blocks gives only its first operand a gradient.
    let trained = LazyCell::new(|| downstream_of(graph, weights));
    let mut blocks = graph.nodes().iter().filter(|node| matches!(node.op(), Op::BlockMatMul(_)));
    let keeps_blocks = graph.nodes().len() == graph.value_count()
        && blocks.all(|node| node.inputs()[1..].iter().all(|x| !trained[x.index()]));
    let has_rule = |primitive: Primitive| {
        !matches!(primitive, Primitive::MaskedAttention | Primitive::Fourier)
            && !primitive.is_loop()
            && (!primitive.is_decoding() || primitive == Primitive::BlockMatMul && keeps_blocks)
            && !primitive.is_gradient()
    };
    if graph.nodes().iter().all(|node| has_rule(node.op().primitive())) {
        return Ok((Cow::Borrowed(graph), values.to_vec()));
    }
    let mut builder = Builder::new();
    for node in graph.nodes() {
        builder.set_origin(node.origin().clone());
        builder.push(node.op().clone(), node.inputs())?;
    }
    graph.outputs().iter().try_for_each(|output| builder.copy_output(output, output.value))?;
    for (number, &value) in values.iter().enumerate() {
        builder.output(format!("(followed through loops: {number})"), value)?;
    }
    let flat = expand(&builder.finish(), &has_rule)?;
    let values = flat.outputs()[graph.outputs().len()..].iter().map(|o| o.value).collect();
    Ok((Cow::Owned(flat), values))
}

/// The positions of the operands that a gradient passes on to.
pub(super) fn carriers(graph: &Graph, node: &Node) -> impl DoubleEndedIterator<Item = usize> {
    use UnaryOp::{Ceil, Floor, Round, Sign};
    let steps = matches!(node.op(), Op::Unary(Sign | Floor | Ceil | Round) | Op::BitCast(_));
    (0..node.inputs().len()).filter(move |&at| !steps && is_float(graph, node.inputs()[at]))
}

fn is_float(graph: &Graph, value: Value) -> bool {
    graph.info(value).dtype().is_float()
}

/// For each value, whether a gradient of `values` gets to it.
pub(super) fn upstream_of(graph: &Graph, values: &[Value]) -> Vec<bool> {
    let mut upstream = vec![false; graph.value_count()];
    values.iter().for_each(|&value| upstream[value.index()] = is_float(graph, value));
    for node in graph.nodes().iter().rev() {
        if node.results().any(|result| upstream[result.index()]) {
            carriers(graph, node).for_each(|at| upstream[node.inputs()[at].index()] = true);
        }
    }
    upstream
}

/// For each value, whether its gradient would get to one of `weights`.
pub(super) fn downstream_of(graph: &Graph, weights: &[TensorId]) -> Vec<bool> {
    let (weights, mut downstream) = (HashSet::<_>::from_iter(weights), Vec::<bool>::new());
    for node in graph.nodes() {
        let follows = match node.op() {
            Op::Parameter { name, .. } => weights.contains(name),
            _ => carriers(graph, node).any(|at| downstream[node.inputs()[at].index()]),
        };
        downstream.push(follows && is_float(graph, node.result()));
    }
    downstream
}

/// For each value, whether it depends on the batch. Integer scalars that are given, such as a
/// random seed or the first row's number, are not part of that.
pub(super) fn activations(graph: &Graph) -> Vec<bool> {
    let mut fed = Vec::<bool>::new();
    for node in graph.nodes() {
        fed.push(match node.op() {
            Op::Input { info, .. } => info.rank() > 0 || !info.dtype().is_integer(),
            _ => node.inputs().iter().any(|input| fed[input.index()]),
        });
    }
    fed
}
