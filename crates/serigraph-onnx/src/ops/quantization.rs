//! Conversions between floats and quantised integers, and products of such integers.

use std::ops::Range;

use serigraph_core::{DType, Scalar};
use serigraph_graph::forms::EXACT_DEPTH;
use serigraph_graph::index::broadcast_shapes;
use serigraph_graph::{BinaryOp, Op, ReduceOp, Value};

use super::linear::{product, product_by};
use super::windows::{add_bias, convolution};
use super::{Results, Table, blocks, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::{Operand, Term};

pub(super) const TABLE: Table = &[
    ("ConvInteger", |n| one(integer_conv(n, [FIRST, SECOND], None, DType::I32))),
    ("DequantizeLinear", dequantize),
    ("DynamicQuantizeLinear", |n| dynamic_quantize(n, n.input(0)?)),
    ("MatMulInteger", |n| one(integer_matmul(n, FIRST, SECOND))),
    ("QLinearConv", quantized_conv),
    ("QLinearMatMul", quantized_matmul),
    ("QuantizeLinear", quantize),
];

type Built = Result<Value, Refusal>;

/// The nearest integer of `dtype` to `steps` above `zero`.
fn nearest<'s>(steps: Term<'s>, zero: impl Operand<'s>, dtype: DType) -> Term<'s> {
    let count = 2f64.powi(8 * dtype.size() as i32);
    let lowest = if dtype.is_signed() { -count / 2.0 } else { 0.0 };
    let steps = steps.widened().round();
    (steps + zero.beside(steps).like(steps)).clamp(lowest, lowest + count - 1.0).cast(dtype)
}

/// The nearest integers to `x / scale`, above `zero`.
pub(super) fn quantized(n: &mut Node<'_, '_>, x: Value, scale: Value, zero: Value) -> Built {
    let dtype = n.dtype(zero);
    if is_8_bit(dtype) && [x, scale].iter().all(|&x| n.dtype(x) == DType::F32) {
        return Ok(n.elementwise(Op::Quantize, &[x, scale, zero])?);
    }
    n.formula([x], |[x]| nearest(x / scale, zero, dtype))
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
        refuse!("its quantised values must be integers, not {}", n.dtype(zero));
    }
    Ok(zero)
}

fn quantize(n: &mut Node<'_, '_>) -> Results {
    let narrow = n.optional(2).and_then(|zero| n.narrow(zero));
    blocks::widen_inputs(n)?;
    let x = n.input(0)?;
    let scale = spread(n, 1, x)?;
    let zero = zero_point(n, x, n.element_type("output_dtype", DType::U8)?)?;
    let own = Some(n.dtype(scale)).filter(|dtype| dtype.is_float()).unwrap_or(DType::F64);
    let precision = n.element_type("precision", own)?;
    let (x, scale) = (n.cast(x, precision)?, n.cast(scale, precision)?);
    let y = quantized(n, x, scale, zero)?;
    let Some(narrow) = narrow else { return Ok(vec![y]) };
    // They stay in 8 bits, within the range of the narrower type.
    one(n.formula([y], |[y]| y.clamp(-narrow.origin(), (1 << narrow.bits) - 1 - narrow.origin())))
}

fn dequantize(n: &mut Node<'_, '_>) -> Results {
    let stored = n.input(0)?;
    blocks::widen_inputs(n)?;
    let x = n.input(0)?;
    let (scale, zero) = (spread(n, 1, x)?, zero_point(n, x, n.dtype(x))?);
    let dtype = n.element_type("output_dtype", n.dtype(scale))?;
    let y = n.formula([x, scale, zero], |[x, scale, zero]| {
        let scale = scale.widened();
        ((x.like(scale) - zero.like(scale)) * scale).cast(dtype)
    })?;
    if let Some(blocked) = blocks::of_dequantized(n, stored)? {
        n.set_blocked(y, blocked);
    }
    Ok(vec![y])
}

/// The integers, the scale and the zero point that cover the range of `x`.
fn dynamic_quantize(n: &mut Node<'_, '_>, x: Value) -> Results {
    let axes: Vec<_> = (0..n.rank(x)).collect();
    let ends = [n.reduce(ReduceOp::Min, x, &axes)?, n.reduce(ReduceOp::Max, x, &axes)?];
    let (scale, zero) =
        (n.push(Op::QuantizationScale, &ends)?, n.push(Op::QuantizationZero, &ends)?);
    Ok(vec![quantized(n, x, scale, zero)?, n.reshape(scale, &[])?, n.reshape(zero, &[])?])
}

/// Where an operand and its optional zero points are among a node's inputs.
#[derive(Clone, Copy)]
struct Positions {
    values: usize,
    zero: usize,
}

const FIRST: Positions = Positions { values: 0, zero: 2 };
const SECOND: Positions = Positions { values: 1, zero: 3 };
const SECOND_AFTER_SCALES: Positions = Positions { values: 3, zero: 5 };

impl Positions {
    /// A list of zero points is for `axis`.
    fn read(self, n: &mut Node<'_, '_>, axis: usize) -> Result<Integers, Refusal> {
        let values = n.input(self.values)?;
        if !is_8_bit(n.dtype(values)) {
            refuse!("its operands must be int8 or uint8, not {}", n.dtype(values));
        }
        let zero = n.optional(self.zero).map(|zero| per_axis(n, zero, values, axis)).transpose()?;
        Ok(Integers { values, zero })
    }
}

fn is_8_bit(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// Quantised integers, and zero points that broadcast to them.
#[derive(Clone, Copy)]
pub(super) struct Integers {
    pub(super) values: Value,
    pub(super) zero: Option<Value>,
}

impl Integers {
    /// The integers less their zero points, as `dtype`.
    pub(super) fn centered(self, n: &mut Node<'_, '_>, dtype: DType) -> Built {
        let (shape, wide) = (n.shape(self.values), n.cast(self.values, dtype)?);
        let Some(zero) = self.zero else { return Ok(wide) };
        let zero = n.cast(zero, dtype)?;
        let zero = n.broadcast(zero, &shape)?;
        Ok(n.binary(BinaryOp::Sub, wide, zero)?)
    }

    /// The zero points as a whole product takes them, if it can, when it sums `axes`.
    fn zero_points(
        self,
        n: &mut Node<'_, '_>,
        axes: Range<usize>,
    ) -> Result<Option<Value>, Refusal> {
        let (dtype, mut shape) = (n.dtype(self.values), n.shape(self.values));
        let Some(depth) = shape.get_mut(axes).filter(|_| is_8_bit(dtype)) else { return Ok(None) };
        depth.fill(1);
        let zero = self.zero.map_or_else(|| n.scalar(dtype, Scalar::Int(0)), Ok)?;
        let common = broadcast_shapes([&n.shape(zero)[..], &shape]);
        let fits = n.dtype(zero) == dtype && common.as_ref() == Some(&shape);
        Ok(fits.then(|| n.broadcast(zero, &shape)).transpose()?)
    }

    /// The matrix product of the centred integers, as `int32` or `float32`.
    pub(super) fn times(self, n: &mut Node<'_, '_>, by: Self, dtype: DType) -> Built {
        let depths = [n.rank(self.values).saturating_sub(1), n.rank(by.values).saturating_sub(2)];
        let zeros = (
            self.zero_points(n, depths[0]..depths[0] + 1)?,
            by.zero_points(n, depths[1]..depths[1] + 1)?,
        );
        let (Some(a_zero), Some(b_zero)) = zeros else {
            let (a, b) = (self.centered(n, dtype)?, by.centered(n, dtype)?);
            return product(n, a, b);
        };
        product_by(n, self.values, by.values, |n, [a, b]| {
            // The zero points follow their operands, which are now batches of matrices.
            let (mut rows, mut columns) = (n.shape(a), n.shape(b));
            (rows[n.rank(a) - 1], columns[n.rank(b) - 2]) = (1, 1);
            let a_zero = n.broadcast(a_zero, &rows)?;
            let b_zero = match columns.len() {
                2 => n.reshape(b_zero, &columns)?,
                _ => n.broadcast(b_zero, &columns)?,
            };
            Ok(n.push(Op::QuantizedMatMul(dtype), &[a, b, a_zero, b_zero])?)
        })
    }
}

/// Integers that stand for `(values - zero) · scale`. A matrix's may differ by column.
#[derive(Clone, Copy)]
pub(super) struct Quantized {
    pub(super) integers: Integers,
    pub(super) scale: Value,
}

impl Quantized {
    /// `values`, with the scale and the optional zero point at these positions of the inputs.
    pub(super) fn new(
        n: &Node<'_, '_>,
        values: Value,
        scale: usize,
        zero: usize,
    ) -> Result<Self, Refusal> {
        Ok(Self { integers: Integers { values, zero: n.optional(zero) }, scale: n.input(scale)? })
    }

    /// `x`, over its own range.
    pub(super) fn dynamic(n: &mut Node<'_, '_>, x: Value) -> Result<Self, Refusal> {
        let parts = dynamic_quantize(n, x)?;
        Ok(Self { integers: Integers { values: parts[0], zero: Some(parts[2]) }, scale: parts[1] })
    }

    pub(super) fn floats(self, n: &mut Node<'_, '_>) -> Built {
        let centered = self.integers.centered(n, DType::F32)?;
        n.formula([centered, self.scale], |[x, scale]| x.like(scale) * scale)
    }

    /// The matrix product, scaled once it is summed.
    pub(super) fn times(self, n: &mut Node<'_, '_>, by: Self) -> Built {
        let sums = self.integers.times(n, by.integers, DType::F32)?;
        n.precise([self.scale, by.scale, sums], |[a, b, sums]| sums * (a * b))
    }
}

/// The axis of a matrix's rows, and that of its columns. A vector has only one.
fn matrix_axes(n: &Node<'_, '_>, position: usize) -> Result<[usize; 2], Refusal> {
    match n.rank(n.input(position)?) {
        0 => refuse!("it cannot multiply a scalar"),
        rank => Ok([rank.saturating_sub(2), rank - 1]),
    }
}

fn integer_matmul(n: &mut Node<'_, '_>, left: Positions, right: Positions) -> Built {
    let ([rows, a_depth], [b_depth, columns]) =
        (matrix_axes(n, left.values)?, matrix_axes(n, right.values)?);
    let (a, b) = (left.read(n, rows)?, right.read(n, columns)?);
    if n.len(a.values, a_depth) != n.len(b.values, b_depth) {
        refuse!("the inner sizes of {:?} and {:?} differ", n.shape(a.values), n.shape(b.values));
    }
    a.times(n, b, DType::I32)
}

/// The sums with their `bias`, as `dtype`.
fn integer_conv(
    n: &mut Node<'_, '_>,
    [input, filters]: [Positions; 2],
    bias: Option<Value>,
    dtype: DType,
) -> Built {
    let (x, w) = (input.read(n, 1)?, filters.read(n, 0)?);
    let Op::Conv { windows, groups } = convolution(n, x.values, w.values)? else {
        unreachable!("it describes a convolution");
    };
    let rank = n.rank(x.values);
    let (Some(x_zero), Some(w_zero)) = (x.zero_points(n, 0..rank)?, w.zero_points(n, 1..rank)?)
    else {
        let operands = [x.centered(n, DType::I32)?, w.centered(n, DType::I32)?];
        let sums = n.push(Op::Conv { windows, groups }, &operands)?;
        let sums = add_bias(n, sums, bias)?;
        return Ok(n.cast(sums, dtype)?);
    };
    let mut operands = vec![x.values, w.values, x_zero, w_zero];
    let is_short = n.shape(w.values)[1..].iter().product::<usize>() <= EXACT_DEPTH;
    if is_short && groups > 1 {
        // Floats hold these sums, and the kernels for groups use floats.
        let sums = n.push(Op::QuantizedConv { windows, groups, dtype }, &operands)?;
        return add_bias(n, sums, bias);
    }
    if let Some(bias) = bias {
        let each = n.shape(w_zero).to_vec();
        let bias = n.cast(bias, DType::I32)?;
        operands.push(n.reshape(bias, &each)?);
    }
    let sums = n.push(Op::QuantizedConv { windows, groups, dtype: DType::I32 }, &operands)?;
    Ok(n.cast(sums, dtype)?)
}

/// Turns the whole `sums` of operands with these scales into integers with the scale and the
/// zero point of inputs 6 and 7.
fn requantize(n: &mut Node<'_, '_>, sums: Value, a: Value, b: Value) -> Results {
    let [.., scale, zero] = n.inputs::<8>()?;
    let (scale, zero) = (n.reshape(scale, &[])?, n.reshape(zero, &[])?);
    let steps = n.formula([sums, a, b, scale], |[sums, a, b, scale]| {
        let factor = a.widened() * b.widened() / scale.widened();
        sums.like(factor) * factor
    })?;
    let unit = n.number(steps, 1.0)?;
    one(quantized(n, steps, unit, zero))
}

fn quantized_matmul(n: &mut Node<'_, '_>) -> Results {
    let [a, a_scale, _, b, b_scale] = n.inputs()?;
    let sums = integer_matmul(n, FIRST, SECOND_AFTER_SCALES)?;
    let ([rows, _], [_, columns]) = (matrix_axes(n, 0)?, matrix_axes(n, 3)?);
    let scales = [per_axis(n, a_scale, a, rows)?, per_axis(n, b_scale, b, columns)?];
    if n.rank(a).min(n.rank(b)) < 2 && scales.iter().any(|&scale| n.rank(scale) > 0) {
        refuse!("a product with a vector takes one scale for each operand");
    }
    requantize(n, sums, scales[0], scales[1])
}

fn quantized_conv(n: &mut Node<'_, '_>) -> Results {
    let [_, x_scale, _, _, w_scale] = n.inputs()?;
    let sums = integer_conv(n, [FIRST, SECOND_AFTER_SCALES], n.optional(8), DType::F32)?;
    let scales = [n.reshape(x_scale, &[])?, per_axis(n, w_scale, sums, 1)?];
    requantize(n, sums, scales[0], scales[1])
}
