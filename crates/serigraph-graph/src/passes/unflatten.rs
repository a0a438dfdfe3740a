//! Lets a layer keep the axes that an exporter flattened for it.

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
    if graph
        .nodes
        .iter()
        .all(|node| layer(&graph, node, &uses).is_none() && groups(&graph, node, &uses).is_none())
    {
        return Ok(graph);
    }
    let graph = &graph;
    rewrite(graph, |new, node| {
        if let Some(Groups { x, shape, normalize, affine }) = groups(graph, node, &uses) {
            let (x, mut each) = (new.get(x), vec![1; shape.len()]);
            let affine =
                Vec::from_iter(affine.into_iter().rev().map(|(node, by)| (node, new.get(by))));
            let b = &mut new.builder;
            b.set_origin(normalize.origin.clone());
            let grouped = b.reshape(x, &shape)?;
            let mut y = b.push(normalize.op.clone(), &[grouped])?;
            for (node, by) in affine {
                each[..2].copy_from_slice(&b.graph().shape(by)[..2]);
                let by = b.reshape(by, &each)?;
                y = b.elementwise(node.op.clone(), &[y, by])?;
            }
            return one(b.reshape(y, graph.shape(node.result()))?);
        }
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

/// A normalisation of an image's channels in groups, with all of each group as one axis.
struct Groups<'a> {
    x: Value,
    /// That of `x`, with an axis for the groups.
    shape: Vec<usize>,
    normalize: &'a Node,
    /// What then scales or shifts each group, from the last back.
    affine: Vec<(&'a Node, Value)>,
}

/// Keeping the axes apart lets a backend leave the channels where they lie.
fn groups<'a>(graph: &'a Graph, reshape: &Node, uses: &[usize]) -> Option<Groups<'a>> {
    let (Op::Reshape(image), &[mut flat]) = (&reshape.op, &reshape.inputs[..]) else { return None };
    let (&[rows, groups, _], [_, channels, spatial @ ..]) = (graph.shape(flat), &image[..]) else {
        return None;
    };
    let here = |value: Value| {
        Some(graph.producer(value)).filter(|node| node.origin.placement == reshape.origin.placement)
    };
    let mut affine = Vec::new();
    let normalize = loop {
        let node = here(flat).filter(|_| uses[flat.0] == 1)?;
        match node.op {
            Op::Normalize { axis: 2, .. } => break node,
            Op::Binary(BinaryOp::Mul | BinaryOp::Add) => {
                let by =
                    here(node.inputs[1]).filter(|by| matches!(by.op, Op::Broadcast(_)))?.inputs[0];
                affine.push((node, Some(by).filter(|&by| graph.shape(by)[2] == 1)?));
                flat = node.inputs[0];
            }
            _ => return None,
        }
    };
    let x = here(normalize.inputs[0]).filter(|node| matches!(node.op, Op::Reshape(_)))?.inputs[0];
    let each = channels.checked_div(groups).filter(|each| each * groups == *channels)?;
    let shape = [&[rows, groups, each], spatial].concat();
    (graph.shape(x) == image && rows == image[0] && !spatial.is_empty()).then_some(Groups {
        x,
        shape,
        normalize,
        affine,
    })
}
