//! The making of 8-bit integers and their product, spelled so that any backend's float kernels can
//! run them.

use serigraph_core::{DType, Scalar};

use super::Built;
use crate::{BinaryOp, Builder, Op, SliceAxis, UnaryOp, Value, Window};

/// `float32` adds this many products of two 8-bit differences exactly: 256 · 255² < 2²⁴.
pub const EXACT_DEPTH: usize = 256;

/// The sum of this many products of two 8-bit differences fits `int32`.
pub const INT32_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// A deeper product is spelled in integers, which bounds the size of the expansion.
const MOST_PARTS: usize = 1 << 10;

pub(super) fn nearest(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Built {
    let dtype = b.info(zero)?.dtype();
    let lowest = if dtype.is_signed() { -128.0 } else { 0.0 };
    let quotient = b.binary(BinaryOp::Div, x, scale)?;
    let (steps, zero) = (b.unary(UnaryOp::Round, quotient)?, b.cast_like(zero, x)?);
    let sum = b.binary(BinaryOp::Add, steps, zero)?;
    let raised = b.with_scalar(BinaryOp::Max, sum, lowest)?;
    let clamped = b.with_scalar(BinaryOp::Min, raised, lowest + 255.0)?;
    b.cast(clamped, dtype)
}

pub(super) fn scale(b: &mut Builder, least: Value, greatest: Value) -> Built {
    let low = b.with_scalar(BinaryOp::Min, least, 0.0)?;
    let high = b.with_scalar(BinaryOp::Max, greatest, 0.0)?;
    let range = b.binary(BinaryOp::Sub, high, low)?;
    let step = b.with_scalar(BinaryOp::Div, range, 255.0)?;
    let is_empty = b.with_scalar(BinaryOp::Equal, range, 0.0)?;
    let one = b.scalar(b.info(range)?.dtype(), Scalar::Int(1))?;
    b.elementwise(Op::Select, &[is_empty, one, step])
}

pub(super) fn zero_point(b: &mut Builder, least: Value, greatest: Value) -> Built {
    let (scale, low) = (scale(b, least, greatest)?, b.with_scalar(BinaryOp::Min, least, 0.0)?);
    let (below, none) = (b.unary(UnaryOp::Neg, low)?, b.scalar(DType::U8, Scalar::Int(0))?);
    nearest(b, below, scale, none)
}

fn centered(b: &mut Builder, x: Value, zero: Value, dtype: DType) -> Built {
    let wide = b.cast(x, dtype)?;
    if b.graph().splat(zero).is_some_and(|number| !number.is_true()) {
        return Ok(wide);
    }
    let zero = b.cast(zero, dtype)?;
    b.binary(BinaryOp::Sub, wide, zero)
}

/// An `int32` result is a sum of float products, each over a part of the depth that keeps it exact.
pub(super) fn product(b: &mut Builder, x: &[Value], dtype: DType) -> Built {
    let (left_axis, right_axis) = (b.info(x[0])?.rank() - 1, b.info(x[1])?.rank() - 2);
    let depth = b.graph().shape(x[0])[left_axis];
    let parts = depth.div_ceil(EXACT_DEPTH);
    let work = if parts > MOST_PARTS { dtype } else { DType::F32 };
    let (left, right) = (centered(b, x[0], x[2], work)?, centered(b, x[1], x[3], work)?);
    if work == dtype || parts <= 1 {
        let sums = b.push(Op::MatMul, &[left, right])?;
        return b.cast(sums, dtype);
    }
    sum_of_parts(b, depth, parts, dtype, |b, range| {
        let factors =
            [b.slice_axis(left, left_axis, range)?, b.slice_axis(right, right_axis, range)?];
        b.push(Op::MatMul, &factors)
    })
}

/// The same for a convolution, whose parts are made of channels.
pub(super) fn convolution(
    b: &mut Builder,
    x: &[Value],
    (windows, groups): (&[Window], usize),
    dtype: DType,
) -> Built {
    if let Some(&bias) = x.get(4) {
        let sums = convolution(b, &x[..4], (windows, groups), DType::I32)?;
        let each = b.graph().shape(bias)[..=windows.len()].to_vec();
        let bias = b.reshape(bias, &each)?;
        let sums = b.binary(BinaryOp::Add, sums, bias)?;
        return b.cast(sums, dtype);
    }
    let (shape, filters) = (b.graph().shape(x[0]).to_vec(), b.graph().shape(x[1]));
    let (depth, taps) = (filters[1], filters[2..].iter().product::<usize>());
    let parts = depth.div_ceil((EXACT_DEPTH / taps.max(1)).max(1));
    let work = if parts > MOST_PARTS || taps > EXACT_DEPTH { dtype } else { DType::F32 };
    let (left, right) = (centered(b, x[0], x[2], work)?, centered(b, x[1], x[3], work)?);
    let op = Op::Conv { windows: windows.into(), groups };
    if work == dtype || parts <= 1 {
        let sums = b.push(op, &[left, right])?;
        return b.cast(sums, dtype);
    }
    let grouped = b.reshape(left, &[&[shape[0], groups, depth], &shape[2..]].concat())?;
    sum_of_parts(b, depth, parts, dtype, |b, range| {
        let (left, right) = (b.slice_axis(grouped, 2, range)?, b.slice_axis(right, 1, range)?);
        let left = b.reshape(left, &[&[shape[0], groups * range.len], &shape[2..]].concat())?;
        b.push(op.clone(), &[left, right])
    })
}

/// The sum, as `dtype`, of `part` over each of about `parts` ranges that make up `depth`.
fn sum_of_parts(
    b: &mut Builder,
    depth: usize,
    parts: usize,
    dtype: DType,
    part: impl Fn(&mut Builder, SliceAxis) -> Built,
) -> Built {
    let each = depth.div_ceil(parts);
    let integers = |b: &mut Builder, start: usize| {
        let sums = part(b, SliceAxis::range(start, each.min(depth - start)))?;
        b.cast(sums, dtype)
    };
    let first = integers(b, 0)?;
    (each..depth).step_by(each).try_fold(first, |sum, start| {
        let next = integers(b, start)?;
        b.binary(BinaryOp::Add, sum, next)
    })
}
