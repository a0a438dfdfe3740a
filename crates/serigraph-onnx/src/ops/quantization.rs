//! Conversions between floats and integer levels, and products of levels.

use serigraph_core::DType;
use serigraph_graph::passes::EXACT_DEPTH;
use serigraph_graph::{BinaryOp, Op, ReduceOp, Value};

use super::linear::product_by;
use super::windows::{add_bias, convolution, groups};
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::{Operand, Term};

pub(super) const TABLE: Table = &[
    ("ConvInteger", |n| one(integer_conv(n, [0, 2], [1, 3]))),
    ("DequantizeLinear", dequantize),
    ("DynamicQuantizeLinear", dynamic_quantize),
    ("MatMulInteger", |n| one(integer_matmul(n, [0, 2], [1, 3]))),
    ("QLinearConv", quantized_conv),
    ("QLinearMatMul", quantized_matmul),
    ("QuantizeLinear", quantize),
];

type Built = Result<Value, Refusal>;

/// The nearest level of `dtype` to `steps` above `zero`.
fn level<'s>(steps: Term<'s>, zero: impl Operand<'s>, dtype: DType) -> Term<'s> {
    let levels = 2f64.powi(8 * dtype.size() as i32);
    let lowest = if dtype.is_signed() { -levels / 2.0 } else { 0.0 };
    let steps = steps.widened().round();
    (steps + zero.beside(steps).like(steps)).clamp(lowest, lowest + levels - 1.0).cast(dtype)
}

/// A scale or a zero point for all of `x`, or for each position of `axis`, shaped to broadcast.
fn per_axis(n: &mut Node<'_, '_>, setting: Value, x: Value, axis: usize) -> Built {
    match n.shape(setting)[..] {
        [1] => Ok(n.reshape(setting, &[])?),
        [len] if n.shape(x).get(axis) == Some(&len) => n.along(setting, axis, n.rank(x)),
        [len] => refuse!("it has {len} scales or zero points for axis {axis} of {:?}", n.shape(x)),
        _ => Ok(setting),
    }
}

/// Input `position` of a `QuantizeLinear` or a `DequantizeLinear`, shaped to broadcast to `x`.
fn spread(n: &mut Node<'_, '_>, position: usize, x: Value) -> Built {
    let (setting, block) = (n.input(position)?, n.count("block_size", Some(0), 0)?);
    if n.graph().info(setting).elements() == 1 {
        return Ok(n.reshape(setting, &[])?);
    }
    let (axis, mut blocks) = (n.axis(1, x)?, n.shape(x));
    if block == 0 {
        n.dims::<1>(setting)?;
        return per_axis(n, setting, x, axis);
    }
    blocks[axis] = blocks[axis].div_ceil(block);
    let repeated =
        n.repeat_each(n.expect("scale or zero point", setting, &blocks)?, axis, block)?;
    n.part(repeated, axis, 0, n.len(x, axis))
}

fn zero_point(n: &mut Node<'_, '_>, x: Value, default: DType) -> Built {
    let zero = if n.optional(2).is_some() { spread(n, 2, x) } else { n.filled(default, 0.0, &[]) }?;
    if !n.dtype(zero).is_integer() {
        refuse!("its levels must be integers, not {}", n.dtype(zero));
    }
    Ok(zero)
}

fn quantize(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let scale = spread(n, 1, x)?;
    let zero = zero_point(n, x, n.element_type("output_dtype", DType::U8)?)?;
    let own = Some(n.dtype(scale)).filter(|dtype| dtype.is_float()).unwrap_or(DType::F64);
    let (precision, dtype) = (n.element_type("precision", own)?, n.dtype(zero));
    one(n.formula([x, scale], |[x, scale]| {
        level(x.rounded_to(precision) / scale.rounded_to(precision), zero, dtype)
    }))
}

fn dequantize(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (scale, zero) = (spread(n, 1, x)?, zero_point(n, x, n.dtype(x))?);
    let dtype = n.element_type("output_dtype", n.dtype(scale))?;
    one(n.formula([x, scale, zero], |[x, scale, zero]| {
        let scale = scale.widened();
        ((x.like(scale) - zero.like(scale)) * scale).cast(dtype)
    }))
}

fn dynamic_quantize(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let axes: Vec<_> = (0..n.rank(x)).collect();
    let results = n.formulas([x], |[x]| {
        let low = x.reduce(ReduceOp::Min, &axes).reshape(&[]).min(0);
        let range = x.reduce(ReduceOp::Max, &axes).reshape(&[]).max(0) - low;
        let scale = (range / 255).unless(range.equals(0), 1);
        let zero = level(-(low / scale), 0, DType::U8);
        [level(x / scale, zero, DType::U8), scale, zero]
    })?;
    Ok(results.to_vec())
}

/// The 8-bit levels of one input less the zero points of another, as float32.
fn centered(n: &mut Node<'_, '_>, [levels, zero]: [usize; 2], axis: usize) -> Built {
    let x = n.input(levels)?;
    if !matches!(n.dtype(x), DType::I8 | DType::U8) {
        refuse!("its operands must be int8 or uint8, not {}", n.dtype(x));
    }
    let Some(zero) = n.optional(zero) else { return Ok(n.cast(x, DType::F32)?) };
    let (shape, zero) = (n.shape(x), per_axis(n, zero, x, axis)?);
    let zero = n.cast(zero, DType::F32)?;
    let zero = n.broadcast(zero, &shape)?;
    n.formula([x], |[x]| x.cast(DType::F32) - zero)
}

/// The int32 sum of `part(start, len)` over `0..depth`, in parts of up to `most`.
fn sum_of_parts(
    n: &mut Node<'_, '_>,
    depth: usize,
    most: usize,
    part: impl Fn(&mut Node<'_, '_>, usize, usize) -> Built,
) -> Built {
    let each = depth.div_ceil(depth.div_ceil(most).max(1)).max(1);
    let integers = |n: &mut Node<'_, '_>, start: usize| {
        n.spend(1)?;
        let part = part(n, start, each.min(depth - start))?;
        Ok::<_, Refusal>(n.cast(part, DType::I32)?)
    };
    let first = integers(n, 0)?;
    (each..depth).step_by(each).try_fold(first, |sum, start| {
        let next = integers(n, start)?;
        Ok(n.binary(BinaryOp::Add, sum, next)?)
    })
}

/// The axis of a matrix's rows, and that of its columns. A vector has only one.
fn matrix_axes(n: &Node<'_, '_>, position: usize) -> Result<[usize; 2], Refusal> {
    match n.rank(n.input(position)?) {
        0 => refuse!("it cannot multiply a scalar"),
        rank => Ok([rank.saturating_sub(2), rank - 1]),
    }
}

/// Each pair is the position of an input, and that of its zero points.
fn integer_matmul(n: &mut Node<'_, '_>, left: [usize; 2], right: [usize; 2]) -> Built {
    let ([rows, a_depth], [b_depth, columns]) =
        (matrix_axes(n, left[0])?, matrix_axes(n, right[0])?);
    let (a, b) = (centered(n, left, rows)?, centered(n, right, columns)?);
    if n.len(a, a_depth) != n.len(b, b_depth) {
        refuse!("the inner sizes of {:?} and {:?} differ", n.shape(a), n.shape(b));
    }
    // Any backend's float kernels can run this form, and `integer_products` finds the whole in it.
    let depth = n.len(a, a_depth);
    product_by(n, a, b, |n, [a, b]| {
        sum_of_parts(n, depth, EXACT_DEPTH, |n, start, len| {
            let [a_depth, b_depth] = [n.rank(a) - 1, n.rank(b) - 2];
            let parts = [n.part(a, a_depth, start, len)?, n.part(b, b_depth, start, len)?];
            Ok(n.push(Op::MatMul, &parts)?)
        })
    })
}

fn integer_conv(n: &mut Node<'_, '_>, input: [usize; 2], filters: [usize; 2]) -> Built {
    let (mut x, mut w) = (centered(n, input, 1)?, centered(n, filters, 0)?);
    let op = convolution(n, x, w)?;
    let taps: usize = n.shape(w)[2..].iter().product();
    if taps > EXACT_DEPTH {
        (x, w) = (n.cast(x, DType::I32)?, n.cast(w, DType::I32)?);
        return Ok(n.push(op, &[x, w])?);
    }
    let (x, depth) = (n.split_axis(x, 1, groups(n)?)?, n.len(w, 1));
    if n.len(x, 2) != depth {
        refuse!("its filters take {depth} channels, but each group has {}", n.len(x, 2));
    }
    sum_of_parts(n, depth, EXACT_DEPTH / taps.max(1), |n, start, len| {
        let (x, w) = (n.part(x, 2, start, len)?, n.part(w, 1, start, len)?);
        let x = n.merge_axes(x, 1)?;
        Ok(n.push(op.clone(), &[x, w])?)
    })
}

/// Turns the int32 `sums` of operands with these scales into the levels of inputs 6 and 7.
fn requantize(n: &mut Node<'_, '_>, sums: Value, [a, b]: [Value; 2]) -> Results {
    let [.., scale, zero] = n.inputs::<8>()?;
    let (scale, zero) = (n.reshape(scale, &[])?, n.reshape(zero, &[])?);
    let dtype = n.dtype(zero);
    one(n.formula([sums, a, b, scale], |[sums, a, b, scale]| {
        let factor = a.widened() * b.widened() / scale.widened();
        level(sums.like(factor) * factor, zero, dtype)
    }))
}

fn quantized_matmul(n: &mut Node<'_, '_>) -> Results {
    let [a, a_scale, _, b, b_scale] = n.inputs()?;
    let sums = integer_matmul(n, [0, 2], [3, 5])?;
    let ([rows, _], [_, columns]) = (matrix_axes(n, 0)?, matrix_axes(n, 3)?);
    let scales = [per_axis(n, a_scale, a, rows)?, per_axis(n, b_scale, b, columns)?];
    if n.rank(a).min(n.rank(b)) < 2 && scales.iter().any(|&scale| n.rank(scale) > 0) {
        refuse!("a product with a vector takes one scale for each operand");
    }
    requantize(n, sums, scales)
}

fn quantized_conv(n: &mut Node<'_, '_>) -> Results {
    let [_, x_scale, _, _, w_scale] = n.inputs()?;
    let sums = integer_conv(n, [0, 2], [3, 5])?;
    let sums = add_bias(n, sums, n.optional(8))?;
    let scales = [n.reshape(x_scale, &[])?, per_axis(n, w_scale, sums, 1)?];
    requantize(n, sums, scales)
}
