//! The forward operators that PopART's builder writes.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, Real, ReduceOp, SliceAxis, UnaryOp, Value};

use super::as_standard;
use super::elementwise::unary;
use super::normalization::per_channel;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("Gelu", |n| unary(n, UnaryOp::GeluTanh)),
    ("GeluErf", |n| unary(n, UnaryOp::Gelu)),
    ("GroupNormalization", group_normalization),
    ("Scale", scale),
    ("Reshape", reshape),
    ("Slice", |n| as_standard(n, "Slice")),
    ("Subsample", subsample),
    ("Detach", |n| one(n.input(0))),
    ("Nop", |n| one(n.input(0))),
    ("Nll", negative_log_likelihood),
    ("L1", l1_loss),
    ("IdentityLoss", |n| reduced(n, n.input(0)?, None, 1.0)),
];

fn scale(n: &mut Node<'_, '_>) -> Results {
    let (x, factor) = (n.input(0)?, n.float("scale", 1.0));
    if !n.dtype(x).is_float() {
        refuse!("it scales floats, not {}", n.dtype(x));
    }
    one(n.with_scalar(BinaryOp::Mul, x, factor))
}

fn reshape(n: &mut Node<'_, '_>) -> Results {
    let (x, wanted) = (n.input(0)?, &n.required("shape")?.ints);
    let (own, elements) = (n.shape(x), n.graph().info(x).elements());
    let size = |(axis, &size): (usize, &i64)| match size {
        0 => own.get(axis).copied(),
        -1 => Some(1),
        size => usize::try_from(size).ok(),
    };
    let Some(mut shape) = wanted.iter().enumerate().map(size).collect::<Option<Vec<_>>>() else {
        refuse!("it cannot give {own:?} the shape {wanted:?}");
    };
    if let Some(open) = wanted.iter().position(|&size| size == -1) {
        shape[open] = shape.iter().fold(elements, |rest, &size| rest / size.max(1));
    }
    one(n.reshape(x, &shape))
}

fn subsample(n: &mut Node<'_, '_>) -> Results {
    let (x, strides) = (n.input(0)?, &n.required("strides")?.ints);
    let shape = n.shape(x);
    if strides.len() > shape.len() || strides.iter().any(|&stride| stride < 1) {
        refuse!("its strides {strides:?} must be positive, with at most one for each of {shape:?}");
    }
    let every = |(axis, &len): (usize, &usize)| {
        let stride = strides.get(axis).map_or(1, |&stride| stride as usize).min(len.max(1));
        SliceAxis { start: 0, step: stride as isize, len: len.div_ceil(stride) }
    };
    one(n.push(Op::Slice(shape.iter().enumerate().map(every).collect()), &[x]))
}

/// Gives also each group's mean and inverse deviation, as vectors with a row's groups together.
fn group_normalization(n: &mut Node<'_, '_>) -> Results {
    let [x, gain, shift] = n.inputs()?;
    let (shape, groups) = (n.shape(x), n.count("num_groups", None, 1)?);
    let epsilon = n.float("epsilon", 1e-5);
    if shape.get(1).is_none_or(|&channels| groups > channels || channels % groups != 0) {
        refuse!("its {groups} groups do not divide the channels of {shape:?}");
    }
    let lines = n.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
    let y = n.push(Op::Normalize { axis: 2, epsilon: Real(epsilon), centered: true }, &[lines])?;
    let mut y = n.reshape(y, &shape)?;
    for (op, vector) in [(BinaryOp::Mul, gain), (BinaryOp::Add, shift)] {
        let vector = per_channel(n, vector, x)?;
        y = n.binary(op, y, vector)?;
    }
    let wide = n.widened(lines)?;
    let [mean, variance] = super::normalization::moments(n, wide, &[2])?;
    let padded = n.with_scalar(BinaryOp::Add, variance, epsilon)?;
    let mut results = vec![y];
    for statistic in [mean, n.with_scalar(BinaryOp::Pow, padded, -0.5)?] {
        let flat = n.reshape(statistic, &[shape[0] * groups])?;
        results.push(n.cast_like(flat, x)?);
    }
    Ok(results)
}

fn total(n: &mut Node<'_, '_>, x: Value) -> Result<Value, Refusal> {
    let axes = Vec::from_iter(0..n.rank(x));
    let sum = n.reduce(ReduceOp::Sum, x, &axes)?;
    Ok(n.reshape(sum, &[])?)
}

/// `factor` times `losses`, reduced as the node says. A mean is over those that are `counted`.
fn reduced(n: &mut Node<'_, '_>, losses: Value, counted: Option<Value>, factor: f64) -> Results {
    let reduction = n.choice("reduction", &["Mean", "Sum", "None"])?;
    let mut result = n.widened(losses)?;
    if reduction != "None" {
        result = total(n, result)?;
    }
    if reduction == "Mean" {
        let count = match counted {
            Some(counted) => {
                let ones = n.cast_like(counted, result)?;
                total(n, ones)?
            }
            None => n.number(result, n.graph().info(losses).elements() as f64)?,
        };
        result = n.binary(BinaryOp::Div, result, count)?;
    }
    let scaled = n.with_scalar(BinaryOp::Mul, result, factor)?;
    one(n.cast_like(scaled, losses))
}

fn l1_loss(n: &mut Node<'_, '_>) -> Results {
    let (x, lambda) = (n.input(0)?, n.float("lambda", 1.0));
    let sizes = n.unary(UnaryOp::Abs, x)?;
    reduced(n, sizes, None, lambda)
}

/// The classes are the last axis, and hold probabilities unless `inputIsLogProbability`.
fn negative_log_likelihood(n: &mut Node<'_, '_>) -> Results {
    let [scores, labels] = n.inputs()?;
    let shape = n.shape(labels);
    if n.shape(scores).split_last().is_none_or(|(_, leading)| leading != shape) {
        refuse!("its labels, {shape:?}, must have all but the last axis of {:?}", n.shape(scores));
    }
    let mut classes = n.cast(labels, DType::I64)?;
    let mut counted = None;
    if let Some(ignored) = n.attribute("ignoreIndex") {
        // Converted to the labels' type, so that -1 matches an unsigned label of all ones.
        let ignored = n.int64s(&[], vec![ignored.i])?;
        let ignored = n.cast_like(ignored, labels)?;
        let is_ignored = n.binary(BinaryOp::Equal, labels, ignored)?;
        let first = n.number(classes, 0.0)?;
        classes = n.elementwise(Op::Select, &[is_ignored, first, classes])?;
        counted = Some(n.unary(UnaryOp::Not, is_ignored)?);
    }
    let mut operands = vec![scores];
    for axis in 0..shape.len() {
        operands.push(n.iota(DType::I64, &shape, axis)?);
    }
    operands.push(classes);
    let mut picked = n.push(Op::Gather { axis: 0 }, &operands)?;
    if !n.flag("inputIsLogProbability", false) {
        // PopART's floors, which keep the logarithm finite.
        let floor = if n.dtype(scores) == DType::F16 { 6.104e-5 } else { 1e-7 };
        let floored = n.with_scalar(BinaryOp::Max, picked, floor)?;
        picked = n.unary(UnaryOp::Log, floored)?;
    }
    let mut losses = n.unary(UnaryOp::Neg, picked)?;
    if let Some(counted) = counted {
        let zero = n.number(losses, 0.0)?;
        losses = n.elementwise(Op::Select, &[counted, losses, zero])?;
    }
    reduced(n, losses, counted, 1.0)
}
