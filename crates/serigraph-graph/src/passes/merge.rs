//! Makes one wide product of several that share their left operand.

use std::collections::{BTreeMap, HashMap};

use super::rewrite::{one, rewrite};
use crate::{BinaryOp, Builder, Graph, GraphError, Node, Op, SliceAxis, Value};

/// A product with a parameter, and the bias that is then added to it.
struct Layer<'a> {
    weight: &'a Op,
    bias: Option<&'a Op>,
    result: Value,
}

/// Merges products such as attention's queries, keys and values, with their biases. The weights
/// are joined, so this pays only where work on weights is done ahead.
pub fn merge_products(graph: &Graph) -> Result<Graph, GraphError> {
    let readers = graph.sole_readers();
    let mut families: BTreeMap<_, Vec<Layer<'_>>> = BTreeMap::new();
    for node in &graph.nodes {
        let (Op::MatMul, &[left, right]) = (&node.op, &node.inputs[..]) else { continue };
        let transposed = matches!(graph.producer(right).op, Op::Transpose(_));
        let stored = if transposed { graph.producer(right).inputs[0] } else { right };
        let Some(weight) = parameter(graph, stored).filter(|_| graph.info(right).rank() == 2)
        else {
            continue;
        };
        let biased = readers[node.result().0].and_then(|sum| bias(graph, node, sum));
        let layer = Layer {
            weight,
            bias: biased.map(|(bias, _)| bias),
            result: biased.map_or(node.result(), |(_, sum)| sum),
        };
        let place = node.origin.placement;
        let kind = (left, transposed, biased.is_some(), [place.device, place.stage, place.phase]);
        families.entry(kind).or_default().push(layer);
    }
    families.retain(|_, layers| layers.len() > 1);
    let mut parts = HashMap::new();
    for (kind, layers) in &families {
        let mut start = 0;
        for layer in layers {
            let len = graph.shape(layer.result).last().copied().unwrap_or(0);
            parts.insert(layer.result, (kind, SliceAxis::range(start, len)));
            start += len;
        }
    }
    let mut merged = HashMap::new();
    rewrite(graph, |new, node| {
        let Some(&(kind, columns)) = parts.get(&node.result()) else { return new.keep(node) };
        let wide = match merged.get(kind) {
            Some(&wide) => wide,
            None => {
                let left = new.get(kind.0);
                wide_layer(&mut new.builder, left, kind.1, &families[kind])?
            }
        };
        merged.insert(kind, wide);
        one(new.builder.slice_axis(wide, graph.info(kind.0).rank() - 1, columns)?)
    })?
    .simplified()
}

fn parameter(graph: &Graph, value: Value) -> Option<&Op> {
    Some(&graph.producer(value).op).filter(|op| matches!(op, Op::Parameter { .. }))
}

/// The parameter that `sum` adds to each row of `product`, and the result.
fn bias<'a>(graph: &'a Graph, product: &Node, sum: &Node) -> Option<(&'a Op, Value)> {
    if sum.op != Op::Binary(BinaryOp::Add) || sum.origin.placement != product.origin.placement {
        return None;
    }
    let mut row = *sum.inputs.iter().find(|&&operand| operand != product.result())?;
    if let Op::Broadcast(_) = graph.producer(row).op {
        row = graph.producer(row).inputs[0];
    }
    let columns = *graph.shape(sum.result()).last()?;
    if graph.shape(row).last() != Some(&columns) || graph.info(row).elements() != columns {
        return None;
    }
    if let Op::Reshape(_) = graph.producer(row).op {
        row = graph.producer(row).inputs[0];
    }
    Some((parameter(graph, row)?, sum.result()))
}

fn wide_layer(
    b: &mut Builder,
    left: Value,
    transposed: bool,
    layers: &[Layer<'_>],
) -> Result<Value, GraphError> {
    let (mut weights, mut biases) = (Vec::new(), Vec::new());
    for layer in layers {
        weights.push(b.push(layer.weight.clone(), &[])?);
        if let Some(bias) = layer.bias {
            let bias = b.push(bias.clone(), &[])?;
            biases.push(b.reshape(bias, &[b.graph().info(bias).elements()])?);
        }
    }
    let mut weight = b.push(Op::Concat { axis: usize::from(!transposed) }, &weights)?;
    if transposed {
        weight = b.transpose_matrices(weight)?;
    }
    let product = b.push(Op::MatMul, &[left, weight])?;
    if biases.is_empty() {
        return Ok(product);
    }
    let bias = b.push(Op::Concat { axis: 0 }, &biases)?;
    b.binary(BinaryOp::Add, product, bias)
}
