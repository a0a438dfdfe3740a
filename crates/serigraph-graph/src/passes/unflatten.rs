//! Lets a layer keep the leading axes that an exporter flattened for it.

use super::rewrite::{one, rewrite};
use crate::{BinaryOp, Graph, GraphError, Node, Op, Value};

/// A product of matrices whose rows are then reshaped, and the row that is added to it first.
struct Layer<'a> {
    product: &'a Node,
    bias: Option<(&'a Node, Value)>,
}

/// Moves such a reshape from a layer's result to its operand. No step is fused across a reshape,
/// and this brings the activation or the residual sum next to the product.
pub(super) fn unflatten(graph: Graph) -> Result<Graph, GraphError> {
    let uses = graph.use_counts();
    if graph.nodes.iter().all(|node| layer(&graph, node, &uses).is_none()) {
        return Ok(graph);
    }
    let graph = &graph;
    rewrite(graph, |new, node| {
        let Some(Layer { product, bias }) = layer(graph, node, &uses) else {
            return new.keep(node);
        };
        let [left, right] = [0, 1].map(|operand| new.get(product.inputs[operand]));
        let bias = bias.map(|(sum, row)| (sum, new.get(row)));
        let (b, shape) = (&mut new.builder, graph.shape(node.result()));
        let (depth, columns) = (graph.shape(product.inputs[1])[0], shape[shape.len() - 1]);
        b.set_origin(product.origin.clone());
        let left = b.reshape(left, &[&shape[..shape.len() - 1], &[depth]].concat())?;
        let product = b.push(Op::MatMul, &[left, right])?;
        let Some((sum, row)) = bias else { return one(product) };
        b.set_origin(sum.origin.clone());
        let row = b.reshape(row, &[columns])?;
        one(b.binary(BinaryOp::Add, product, row)?)
    })
}

fn layer<'a>(graph: &'a Graph, reshape: &Node, uses: &[usize]) -> Option<Layer<'a>> {
    let (Op::Reshape(shape), &[flat]) = (&reshape.op, &reshape.inputs[..]) else { return None };
    let &[_, columns] = graph.shape(flat) else { return None };
    if shape.len() <= 2 || shape.last() != Some(&columns) {
        return None;
    }
    let here = |value: Value| {
        Some(graph.producer(value)).filter(|node| node.origin.placement == reshape.origin.placement)
    };
    let private = |value: Value, op: Op| here(value).filter(|n| uses[value.0] == 1 && n.op == op);
    let Some(sum) = private(flat, Op::Binary(BinaryOp::Add)) else {
        return Some(Layer { product: private(flat, Op::MatMul)?, bias: None });
    };
    let row = here(sum.inputs[1]).filter(|node| matches!(node.op, Op::Broadcast(_)))?.inputs[0];
    let product = private(sum.inputs[0], Op::MatMul)?;
    (graph.shape(row) == [1, columns]).then_some(Layer { product, bias: Some((sum, row)) })
}
