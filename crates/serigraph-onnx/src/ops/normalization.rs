//! Softmax, and the layers that normalise.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, Padding, Real, ReduceOp, UnaryOp, Value, Window};

use super::reduction::{count_to_extreme, sum_of_squares};
use super::shapes::as_matrix;
use super::windows::spatial;
use super::{Results, Table, map, one};
use crate::error::{Refusal, refuse};
use crate::node::{Node, resolve_axes};

pub(super) const TABLE: Table = &[
    ("Softmax", |n| by_line(n, |n, x, axis| softmax(n, x, axis, false))),
    ("LogSoftmax", |n| by_line(n, |n, x, axis| softmax(n, x, axis, true))),
    ("Hardmax", |n| by_line(n, hardmax)),
    ("BatchNormalization", batch_normalization),
    ("GroupNormalization", group_normalization),
    ("InstanceNormalization", instance_normalization),
    ("LayerNormalization", layer_normalization),
    ("LpNormalization", lp_normalization),
    ("LRN", local_response),
    ("MeanVarianceNormalization", mean_variance),
    ("RMSNormalization", rms_normalization),
];

type Built = Result<Value, Refusal>;

/// Before opset 13, a line spans all the axes from `axis` on.
fn by_line(
    n: &mut Node<'_, '_>,
    function: fn(&mut Node<'_, '_>, Value, usize) -> Built,
) -> Results {
    let (x, spans) = (n.input(0)?, n.opset() < 13);
    let (axis, shape) = (n.axis(if spans { 1 } else { -1 }, x)?, n.shape(x));
    if !spans || axis + 1 == shape.len() {
        return one(function(n, x, axis));
    }
    let matrix = as_matrix(n, x, axis)?;
    let lines = function(n, matrix, 1)?;
    one(n.reshape(lines, &shape))
}

pub(super) fn softmax(n: &mut Node<'_, '_>, x: Value, axis: usize, log: bool) -> Built {
    Ok(n.push(Op::Softmax { axis, log }, &[x])?)
}

fn hardmax(n: &mut Node<'_, '_>, x: Value, axis: usize) -> Built {
    let [best, positions] = count_to_extreme(n, ReduceOp::Max, x, axis, false)?;
    n.formula([positions], |[positions]| positions.equals(best).like(x))
}

/// A vector with one element for each channel of `x`, shaped to broadcast against it.
pub(super) fn per_channel(n: &mut Node<'_, '_>, vector: Value, x: Value) -> Result<Value, Refusal> {
    let mut shape = vec![1; n.rank(x).saturating_sub(1).max(1)];
    shape[0] = n.shape(x).get(1).copied().unwrap_or(1);
    let vector = n.cast_like(vector, x)?;
    Ok(n.reshape(vector, &shape)?)
}

fn deviation(n: &mut Node<'_, '_>, variance: Value) -> Result<Value, Refusal> {
    let epsilon = n.float("epsilon", 1e-5);
    let padded = n.with_scalar(BinaryOp::Add, variance, epsilon)?;
    Ok(n.unary(UnaryOp::Sqrt, padded)?)
}

/// The mean and the variance of `x` over `axes`.
pub(super) fn moments(
    n: &mut Node<'_, '_>,
    x: Value,
    axes: &[usize],
) -> Result<[Value; 2], Refusal> {
    let (mean, centered) = (n.mean(x, axes)?, n.centered(x, axes)?);
    let squares = n.binary(BinaryOp::Mul, centered, centered)?;
    Ok([mean, n.mean(squares, axes)?])
}

/// The running statistic `old`, moved towards a batch's by the node's momentum.
fn running(n: &mut Node<'_, '_>, old: Value, batch: Value) -> Result<Value, Refusal> {
    let (momentum, shape) = (n.float("momentum", 0.9), n.shape(old));
    let (kept, batch) = (n.cast_like(old, batch)?, n.reshape(batch, &shape)?);
    let kept = n.with_scalar(BinaryOp::Mul, kept, momentum)?;
    let taken = n.with_scalar(BinaryOp::Mul, batch, 1.0 - momentum)?;
    let new = n.binary(BinaryOp::Add, kept, taken)?;
    Ok(n.cast_like(new, old)?)
}

/// Whether `x` is a convolution or a matrix product, perhaps with something added.
fn is_sum_of_products(n: &Node<'_, '_>, x: Value) -> bool {
    let is_product =
        |x: &Value| matches!(n.graph().producer(*x).op(), Op::Conv { .. } | Op::MatMul);
    let node = n.graph().producer(x);
    is_product(&x)
        || *node.op() == Op::Binary(BinaryOp::Add) && node.inputs().iter().any(is_product)
}

fn batch_normalization(n: &mut Node<'_, '_>) -> Results {
    let [x, given @ ..] = n.inputs::<5>()?;
    let wide = n.widened(x)?;
    let mut statistics = given;
    for vector in &mut statistics {
        *vector = match n.flag("spatial", true) {
            true => per_channel(n, *vector, wide)?,
            false => n.cast_like(*vector, wide)?,
        };
    }
    let [scale, bias, mut mean, mut variance] = statistics;
    let (mut updates, mut centered) = (Vec::new(), None);
    if n.flag("training_mode", false) {
        let axes: Vec<_> = (0..n.rank(x)).filter(|&axis| axis != 1).collect();
        [mean, variance] = moments(n, wide, &axes)?;
        updates = vec![running(n, given[2], mean)?, running(n, given[3], variance)?];
        centered = Some(n.centered(wide, &axes)?);
    } else if !is_sum_of_products(n, x) {
        centered = Some(n.binary(BinaryOp::Sub, wide, mean)?);
    }
    let deviation = deviation(n, variance)?;
    let gain = n.binary(BinaryOp::Div, scale, deviation)?;
    // After a layer it is one product and one sum, whose operands are computed ahead. That costs
    // about what the layer's own rounding did, but would swamp exact data that lies at its mean.
    let (centered, offset) = match centered {
        None => (wide, n.formula([bias, mean, gain], |[bias, mean, gain]| bias - mean * gain)?),
        Some(centered) => (centered, bias),
    };
    let scaled = n.binary(BinaryOp::Mul, centered, gain)?;
    let shifted = n.binary(BinaryOp::Add, scaled, offset)?;
    Ok([vec![n.cast_like(shifted, x)?], updates].concat())
}

fn layer_normalization(n: &mut Node<'_, '_>) -> Results {
    let [x, scale] = n.inputs()?;
    let axis = n.axis(-1, x)?;
    let normalized = normalize(n, x, axis, true)?;
    let mut y = n.binary(BinaryOp::Mul, normalized, scale)?;
    if let Some(bias) = n.optional(2) {
        y = n.binary(BinaryOp::Add, y, bias)?;
    }
    if n.output_count() == 1 {
        return Ok(vec![y]);
    }
    let axes: Vec<_> = (axis..n.rank(x)).collect();
    let stash = n.element_type("stash_type", DType::F32)?;
    let x = n.cast(x, stash)?;
    let [mean, variance] = moments(n, x, &axes)?;
    let (unit, deviation) = (n.number(x, 1.0)?, deviation(n, variance)?);
    Ok(vec![y, mean, n.binary(BinaryOp::Div, unit, deviation)?])
}

fn normalize(n: &mut Node<'_, '_>, x: Value, axis: usize, centered: bool) -> Built {
    let epsilon = Real(n.float("epsilon", 1e-5));
    Ok(n.push(Op::Normalize { axis, epsilon, centered }, &[x])?)
}

/// `x`, times input 1 and plus input 2, each of which has an element for each channel of `x`.
fn scale_channels(n: &mut Node<'_, '_>, x: Value) -> Built {
    let [_, scale, bias] = n.inputs()?;
    let (scale, bias) = (per_channel(n, scale, x)?, per_channel(n, bias, x)?);
    n.formula([x], |[x]| x * scale + bias)
}

fn instance_normalization(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let wide = n.widened(x)?;
    let normalized = normalize(n, wide, 2, true)?;
    let y = scale_channels(n, normalized)?;
    one(n.cast_like(y, x))
}

fn group_normalization(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    spatial(n, x)?;
    let (shape, wide) = (n.shape(x), n.widened(x)?);
    let grouped = n.split_axis(wide, 1, n.count("num_groups", None, 1)?)?;
    let mut y = normalize(n, grouped, 2, true)?;
    // Before opset 21, the scale and the bias have an element for each group.
    if n.opset() >= 21 {
        y = n.reshape(y, &shape)?;
    }
    let y = scale_channels(n, y)?;
    one(n.formula([y], |[y]| y.reshape(&shape).like(x)))
}

fn rms_normalization(n: &mut Node<'_, '_>) -> Results {
    let [x, scale] = n.inputs()?;
    let normalized = normalize(n, x, n.axis(-1, x)?, false)?;
    one(n.formula([normalized], |[normalized]| normalized.like(scale) * scale))
}

fn lp_normalization(n: &mut Node<'_, '_>) -> Results {
    let (axes, order) = ([n.axis(-1, n.input(0)?)?], n.int("p", 2));
    if !matches!(order, 1 | 2) {
        refuse!("its `p` must be 1 or 2");
    }
    map(n, |x| {
        let norm = if order == 1 { x.abs().sum(&axes) } else { sum_of_squares(x, &axes).sqrt() };
        x / norm.unless(norm.equals(0), 1)
    })
}

fn mean_variance(n: &mut Node<'_, '_>) -> Results {
    let (rank, epsilon) = (n.rank(n.input(0)?), n.float("epsilon", 1e-9));
    let axes = match n.ints("axes").unwrap_or(&[0, 2, 3]) {
        [] => (0..rank).collect(),
        axes => resolve_axes(axes, rank)?,
    };
    map(n, |x| {
        let centered = x.centered(&axes);
        centered / ((centered * centered).mean(&axes).sqrt() + epsilon)
    })
}

fn local_response(n: &mut Node<'_, '_>) -> Results {
    let (x, size) = (n.input(0)?, n.count("size", None, 1)?);
    let mut windows = vec![Window::of_size(1); 2 + spatial(n, x)?.len()];
    let padding = Padding { before: (size - 1) / 2, between: 0, after: size / 2 };
    windows[1] = Window { padding, ..Window::of_size(size) };
    let wide = n.widened(x)?;
    let squares = n.binary(BinaryOp::Mul, wide, wide)?;
    let sums = n.push(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[squares])?;
    let (alpha, beta, bias) = (n.float("alpha", 1e-4), n.float("beta", 0.75), n.float("bias", 1.0));
    one(n.precise([x, sums], |[x, sums]| x / (sums * (alpha / size as f64) + bias).pow(beta)))
}
