//! Finds the products that an exporter spelled with dequantised operands.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use super::rewrite::{Rewriter, one, prune, rewrite};
use crate::forms::INT32_DEPTH;
use crate::index::around;
use crate::{BinaryOp, Builder, Graph, GraphError, Node, Op, SliceAxis, Value};

/// Longer runs of views are not followed, which keeps the pass linear.
const MOST_VIEWS: usize = 8;

/// Rewrites each `float32` product of dequantised 8-bit operands as an [`Op::QuantizedMatMul`],
/// and each such convolution as an [`Op::QuantizedConv`], followed by the scales. No zero point or
/// scale may vary along what is summed. A convolution in groups is left as it is.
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
        match products.get(&node.result()).map(|pair| multiply(new, &node.op, pair)).transpose()? {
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
    let (Op::MatMul | Op::Conv { groups: 1, .. }, &[a, b]) = (&node.op, &node.inputs[..]) else {
        return None;
    };
    let depth = match node.op {
        Op::MatMul => *graph.shape(a).last()?,
        _ => graph.shape(b)[1..].iter().product(),
    };
    let suits = graph.info(a).dtype() == DType::F32
        && depth <= INT32_DEPTH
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

/// `None` if a zero point or a scale varies along one of the `summed` axes.
fn operand(
    new: &mut Rewriter<'_>,
    factor: &Factor<'_>,
    summed: impl Fn(usize) -> Range<usize>,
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
    let summed = summed(b.graph().info(integers).rank());
    let varies =
        |&setting: &Value| b.graph().shape(setting)[summed.clone()].iter().any(|&len| len != 1);
    if settings.iter().flatten().any(varies) {
        return Ok(None);
    }
    let [zero, scale] = settings;
    let (dtype, mut shape) = (b.info(integers)?.dtype(), b.graph().shape(integers).to_vec());
    shape[summed].fill(1);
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
    op: &Op,
    [left, right]: &[Factor<'_>; 2],
) -> Result<Option<Value>, GraphError> {
    let factors = match op {
        Op::MatMul => (
            operand(new, left, |rank| rank - 1..rank)?,
            operand(new, right, |rank| rank - 2..rank - 1)?,
        ),
        _ => (operand(new, left, |rank| 0..rank)?, operand(new, right, |rank| 1..rank)?),
    };
    let (Some(left), Some(mut right)) = factors else { return Ok(None) };
    let (b, mut whole) = (&mut new.builder, Op::QuantizedMatMul(DType::F32));
    if let &Op::Conv { ref windows, groups } = op {
        whole = Op::QuantizedConv { windows: windows.clone(), groups, dtype: DType::F32 };
        // The filters' axis is the result's second.
        if let Some(scale) = &mut right.scale {
            let mut shape = b.graph().shape(*scale).to_vec();
            shape.swap(0, 1);
            *scale = b.reshape(*scale, &shape)?;
        }
    }
    let sums = b.push(whole, &[left.integers, right.integers, left.zero, right.zero])?;
    let scale = match (left.scale, right.scale) {
        (Some(left), Some(right)) => Some(b.binary(BinaryOp::Mul, left, right)?),
        (left, right) => left.or(right),
    };
    scale.map_or(Ok(sums), |scale| b.binary(BinaryOp::Mul, sums, scale)).map(Some)
}
