//! Finds the products that an exporter spelled with dequantised operands.

use std::borrow::Cow;
use std::collections::HashMap;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use super::rewrite::{Rewriter, one, prune, rewrite};
use crate::forms::INT32_DEPTH;
use crate::index::around;
use crate::{BinaryOp, Builder, Graph, GraphError, Node, Op, SliceAxis, Value};

/// Longer runs of views are not followed, which keeps the pass linear.
const MOST_VIEWS: usize = 8;

/// Rewrites each `float32` product of dequantised 8-bit operands as an [`Op::QuantizedMatMul`],
/// followed by the scales. No zero point or scale may vary along the depth.
///
/// Only moving the scales changes a result, by rounding less often.
pub fn integer_products(graph: &Graph) -> Result<Cow<'_, Graph>, GraphError> {
    let products =
        graph.nodes.iter().filter_map(|node| Some((node.result(), factors(graph, node)?)));
    let products: HashMap<_, _> = products.collect();
    if products.is_empty() {
        return Ok(Cow::Borrowed(graph));
    }
    let rewritten = rewrite(graph, |new, node| {
        match products
            .get(&node.result())
            .map(|pair| multiply(new, &pair[0], &pair[1]))
            .transpose()?
        {
            Some(Some(product)) => one(product),
            _ => new.keep(node),
        }
    })?;
    Ok(Cow::Owned(prune(rewritten)))
}

/// `(integers - zero) · scale`, seen through `views`, outermost first. The zero points and the
/// scales are not yet broadcast.
struct Factor<'g> {
    integers: Value,
    zero: Option<Value>,
    scale: Option<Value>,
    views: Vec<&'g Op>,
}

fn factors<'g>(graph: &'g Graph, node: &Node) -> Option<[Factor<'g>; 2]> {
    let [a, b] = pair(node, &Op::MatMul)?;
    let suits = graph.info(a).dtype() == DType::F32
        && graph.shape(a).last().is_some_and(|&depth| depth <= INT32_DEPTH)
        && graph.info(a).elements() > 0
        && graph.info(b).elements() > 0;
    Some([factor(graph, a, node)?, factor(graph, b, node)?]).filter(|_| suits)
}

fn pair(node: &Node, op: &Op) -> Option<[Value; 2]> {
    node.inputs[..].try_into().ok().filter(|_| node.op == *op)
}

fn behind_views(graph: &Graph, mut value: Value) -> (Value, Vec<&Op>) {
    let mut views = Vec::new();
    while graph.producer(value).op.is_view() && views.len() < MOST_VIEWS {
        views.push(&graph.producer(value).op);
        value = graph.producer(value).inputs[0];
    }
    (value, views)
}

fn factor<'g>(graph: &'g Graph, value: Value, reader: &Node) -> Option<Factor<'g>> {
    let unrepeated = |value: Value| match graph.producer(value) {
        Node { op: Op::Broadcast(_), inputs, .. } => inputs[0],
        _ => value,
    };
    let without = |value: Value, op: BinaryOp| {
        let node = graph.producer(value);
        match pair(node, &Op::Binary(op)) {
            Some([rest, setting]) if node.origin.placement == reader.origin.placement => {
                (rest, Some(unrepeated(setting)))
            }
            _ => (value, None),
        }
    };
    let (scaled, views) = behind_views(graph, value);
    let (centered, scale) = without(scaled, BinaryOp::Mul);
    let (cast, zero) = without(centered, BinaryOp::Sub);
    let cast = Some(graph.producer(cast)).filter(|cast| cast.op == Op::Cast(DType::F32))?;
    let (integers, dtype) = (cast.inputs[0], graph.info(cast.inputs[0]).dtype());
    let fits = matches!(dtype, DType::I8 | DType::U8)
        && zero.is_none_or(|zero| is_in_range(graph, zero, dtype));
    fits.then_some(Factor { integers, zero, scale, views })
}

/// Whether each element of the float `value` is sure to be a number of `dtype`.
fn is_in_range(graph: &Graph, value: Value, dtype: DType) -> bool {
    let node = graph.producer(behind_views(graph, value).0);
    let lowest = if dtype.is_signed() { -128.0 } else { 0.0 };
    let fits = |x: f64| x.fract() == 0.0 && (lowest..lowest + 256.0).contains(&x);
    match &node.op {
        Op::Cast(_) => graph.info(node.inputs[0]).dtype() == dtype,
        Op::Constant(tensor) => tensor.scalars().all(|x| fits(x.to_f64())),
        _ => false,
    }
}

/// The view that does to a setting of shape `own` what `view` does to its broadcast to `full`.
fn view_of_setting(view: &Op, own: &[usize], full: &[usize]) -> Option<Op> {
    Some(match view {
        Op::Broadcast(_) => Op::Reshape(own.to_vec()),
        Op::Slice(axes) => {
            let kept = |(&axis, &len)| if len == 1 { SliceAxis::range(0, 1) } else { axis };
            Op::Slice(axes.iter().zip(own).map(kept).collect())
        }
        Op::Reshape(to) => {
            let mut shape = vec![1; to.len()];
            for axis in (0..own.len()).filter(|&axis| own[axis] != 1) {
                shape[(0..to.len()).find(|&i| around(to, i) == around(full, axis))?] = own[axis];
            }
            Op::Reshape(shape)
        }
        _ => view.clone(),
    })
}

/// A factor with its views applied, in the new graph.
struct Operand {
    integers: Value,
    zero: Value,
    scale: Option<Value>,
}

/// `None` if a zero point or a scale varies along the depth, which is `from_end` from the end.
fn operand(
    new: &mut Rewriter<'_>,
    factor: &Factor<'_>,
    from_end: usize,
) -> Result<Option<Operand>, GraphError> {
    let mut integers = new.get(factor.integers);
    let mut settings = [factor.zero, factor.scale].map(|setting| setting.map(|old| new.get(old)));
    let b = &mut new.builder;
    for &view in factor.views.iter().rev() {
        for setting in settings.iter_mut().flatten() {
            let (own, full) = (b.graph().shape(*setting), b.graph().shape(integers));
            let Some(view) = view_of_setting(view, own, full) else { return Ok(None) };
            *setting = b.push(view, &[*setting])?;
        }
        integers = b.push(view.clone(), &[integers])?;
    }
    let depth_axis = b.graph().info(integers).rank() - from_end;
    if settings.iter().flatten().any(|&setting| b.graph().shape(setting)[depth_axis] != 1) {
        return Ok(None);
    }
    let [zero, scale] = settings;
    let (dtype, mut shape) = (b.info(integers)?.dtype(), b.graph().shape(integers).to_vec());
    shape[depth_axis] = 1;
    let zero = match zero {
        Some(zero) => as_integers(b, zero, dtype)?,
        None => b.scalar(dtype, Scalar::Int(0))?,
    };
    Ok(Some(Operand { integers, zero: b.broadcast(zero, &shape)?, scale }))
}

/// Float zero points that [`is_in_range`] accepted, as `dtype`, with no conversion left to run.
fn as_integers(b: &mut Builder, zero: Value, dtype: DType) -> Result<Value, GraphError> {
    let Node { op, inputs, .. } = b.graph().producer(zero).clone();
    match op {
        Op::Constant(floats) => {
            let (info, numbers) =
                (TensorInfo::new(dtype, floats.shape())?, Vec::from_iter(floats.scalars()));
            b.constant(Tensor::from_fn(info, |at| numbers[at])?)
        }
        Op::Cast(_) => Ok(inputs[0]),
        view => {
            let source = as_integers(b, inputs[0], dtype)?;
            b.push(view, &[source])
        }
    }
}

fn multiply(
    new: &mut Rewriter<'_>,
    left: &Factor<'_>,
    right: &Factor<'_>,
) -> Result<Option<Value>, GraphError> {
    let (Some(left), Some(right)) = (operand(new, left, 1)?, operand(new, right, 2)?) else {
        return Ok(None);
    };
    let b = &mut new.builder;
    let operands = [left.integers, right.integers, left.zero, right.zero];
    let sums = b.push(Op::QuantizedMatMul(DType::F32), &operands)?;
    let scale = match (left.scale, right.scale) {
        (Some(left), Some(right)) => Some(b.binary(BinaryOp::Mul, left, right)?),
        (left, right) => left.or(right),
    };
    scale.map_or(Ok(sums), |scale| b.binary(BinaryOp::Mul, sums, scale)).map(Some)
}
