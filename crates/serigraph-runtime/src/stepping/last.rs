//! Leaves out the work for the logits of all but one token.

use serigraph_graph::passes::prune;
use serigraph_graph::{Builder, Graph, GraphError, Node, Op, Value};

use super::rebuild::{PLACE_COLUMNS, column};

/// The operands of `node` that have its result's tokens on their second axis, if it works on each
/// token by itself.
fn by_token(graph: &Graph, node: &Node) -> Vec<usize> {
    let is_matrix = || graph.info(node.inputs()[1]).rank() == 2;
    match node.op() {
        _ if graph.info(node.result()).rank() != 3 => Vec::new(),
        Op::Random { .. } => Vec::new(),
        op if op.is_elementwise() => (0..node.inputs().len()).collect(),
        Op::MatMul if is_matrix() => vec![0],
        Op::QuantizedMatMul(_) if is_matrix() => vec![0, 2],
        Op::BlockMatMul(_) | Op::Normalize { axis: 2, .. } => vec![0],
        _ => Vec::new(),
    }
}

/// `graph`, whose first output has only the token that its places name.
pub(super) fn keep_one_token(graph: &Graph) -> Result<Graph, GraphError> {
    // The uses of each value that need all its tokens. A node that has none is done for the one.
    let (mut whole, logits) = (graph.use_counts(), graph.outputs()[0].value);
    let is_narrowed = |whole: &[usize], node: &Node| {
        whole[node.result().index()] == 0 && !by_token(graph, node).is_empty()
    };
    whole[logits.index()] -= 1;
    for node in graph.nodes().iter().rev() {
        if is_narrowed(&whole, node) {
            by_token(graph, node).into_iter().for_each(|at| whole[node.inputs()[at].index()] -= 1);
        }
    }
    let (mut b, mut copies) = (Builder::with_capacity(graph.nodes().len()), Vec::<Value>::new());
    let narrowed = |b: &mut Builder, copies: &[Value], old: Value| {
        let (node, mut shape) = (graph.producer(old), graph.shape(old).to_vec());
        shape[1] = 1;
        match node.op() {
            _ if is_narrowed(&whole, node) => Ok(copies[old.index()]),
            Op::Broadcast(_) if graph.shape(node.inputs()[0])[1] == 1 => {
                b.broadcast(copies[node.inputs()[0].index()], &shape)
            }
            _ => {
                let token = column(b, PLACE_COLUMNS - 1)?;
                let token = b.reshape(token, &[])?;
                b.push(Op::DynamicSlice { axis: 1, len: 1 }, &[copies[old.index()], token])
            }
        }
    };
    for node in graph.nodes() {
        let mut x = Vec::from_iter(node.inputs().iter().map(|old| copies[old.index()]));
        b.set_origin(node.origin().clone());
        for at in by_token(graph, node).into_iter().filter(|_| is_narrowed(&whole, node)) {
            x[at] = narrowed(&mut b, &copies, node.inputs()[at])?;
        }
        copies.push(b.copy(graph, node, &x)?);
    }
    for (at, output) in graph.outputs().iter().enumerate() {
        let value =
            if at == 0 { narrowed(&mut b, &copies, logits)? } else { copies[output.value.index()] };
        b.copy_output(output, value)?;
    }
    Ok(prune(b.finish()))
}
