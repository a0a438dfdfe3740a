//! Layer normalisation, fused with the sums that come before it.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, Real, Value};

use super::plus_optional;
use crate::error::Refusal;
use crate::node::Node;
use crate::ops::quantization::Quantized;
use crate::ops::{Results, one};

/// `x` normalised over the axes from `axis` on, times `gain`.
fn normalized(
    n: &mut Node<'_, '_>,
    [x, gain]: [Value; 2],
    axis: usize,
    centered: bool,
    default_epsilon: f32,
) -> Result<Value, Refusal> {
    let epsilon = Real(n.float("epsilon", default_epsilon));
    let normalized = n.push(Op::Normalize { axis, epsilon, centered }, &[x])?;
    let normalized = n.cast_like(normalized, gain)?;
    Ok(n.binary(BinaryOp::Mul, normalized, gain)?)
}

pub(super) fn simplified(n: &mut Node<'_, '_>) -> Results {
    let [x, gain] = n.inputs()?;
    let axis = n.axis(-1, x)?;
    one(normalized(n, [x, gain], axis, false, 1e-5))
}

pub(super) fn skip(n: &mut Node<'_, '_>, centered: bool) -> Results {
    let [x, skipped, gain] = n.inputs()?;
    let biased = plus_optional(n, x, if centered { 4 } else { 3 })?;
    let sum = n.binary(BinaryOp::Add, biased, skipped)?;
    let axis = n.axis(-1, sum)?;
    let scaled = normalized(n, [sum, gain], axis, centered, 1e-12)?;
    let y = if centered { plus_optional(n, scaled, 3)? } else { scaled };
    if n.output_count() == 1 {
        return Ok(vec![y]);
    }
    let epsilon = n.float("epsilon", 1e-12);
    let [mean, inverse_deviation] = n.formulas([sum], |[sum]| {
        let sum = sum.cast(DType::F32);
        let mean = sum.mean(&[axis]) * f64::from(centered);
        let deviation = if centered { sum.centered(&[axis]) } else { sum };
        [mean, 1.0 / ((deviation * deviation).mean(&[axis]) + epsilon).sqrt()]
    })?;
    Ok(vec![y, mean, inverse_deviation, sum])
}

/// The quantised form has the same first eight inputs, then scales, then zero points.
pub(super) fn embed(n: &mut Node<'_, '_>, quantized: bool) -> Results {
    let ids = n.input(0)?;
    let [rows, tokens] = n.dims(ids)?;
    // The input at `position`, or its rows at `ids`, as floats.
    let read = |n: &mut Node<'_, '_>, position: usize, ids: Option<Value>| {
        let mut x = n.input(position)?;
        if let Some(ids) = ids {
            x = n.push(Op::Gather { axis: 0 }, &[x, ids])?;
        }
        if quantized { Quantized::new(n, x, position + 6, position + 11)?.floats(n) } else { Ok(x) }
    };
    let positions = match n.optional(8).filter(|_| !quantized) {
        Some(positions) => positions,
        None => n.iota(DType::I64, &[tokens], 0)?,
    };
    let (words, places) = (read(n, 2, Some(ids))?, read(n, 3, Some(positions))?);
    let mut sum = n.binary(BinaryOp::Add, words, places)?;
    if let Some(segments) = n.optional(1) {
        let segments = read(n, 4, Some(segments))?;
        sum = n.binary(BinaryOp::Add, sum, segments)?;
    }
    let (gain, shift) = (read(n, 5, None)?, read(n, 6, None)?);
    let scaled = normalized(n, [sum, gain], 2, true, 1e-12)?;
    let lengths = match n.optional(7) {
        Some(mask) => {
            n.formula([mask], |[mask]| mask.equals(1).cast(DType::I32).sum(&[1]).reshape(&[rows]))?
        }
        None => n.filled(DType::I32, 0.0, &[rows])?,
    };
    Ok(vec![n.binary(BinaryOp::Add, scaled, shift)?, lengths, sum])
}
