//! The discrete Fourier transform, as a product with its matrix.

use std::f64::consts::TAU;

use serigraph_core::DType;

use super::Built;
use crate::BinaryOp::{Add, And, Div, Less, Mul, Rem, Sub};
use crate::{Builder, Op, SliceAxis, UnaryOp, Value};

/// Results are turned by this much of a turn, which is just more than their angles' rounding. So the
/// phase of a negative real one is π, as models are trained to expect, and never -π by chance.
pub const HAIR: f64 = 2.0 * f64::EPSILON;

pub(super) fn transform(
    b: &mut Builder,
    x: Value,
    len: usize,
    inverse: bool,
    one_sided: bool,
) -> Built {
    let shape = b.graph().shape(x).to_vec();
    let (batch, &[points, parts]) = shape.split_last_chunk().expect("it obeys the shape rule");
    let (to_real, half, size) = (inverse && one_sided, len / 2 + 1, len as f64);
    let read = points.min(if to_real { half } else { len });
    let written = [if one_sided && !inverse { half } else { len }, if to_real { 1 } else { 2 }];
    let sizes = [read, parts, written[0], written[1]];
    let mut position = |axis: usize| {
        b.iota(
            DType::F64,
            &std::array::from_fn::<_, 4, _>(|at| if at == axis { sizes[at] } else { 1 }),
            axis,
        )
    };
    let [from, from_part, to, to_part] = [position(0)?, position(1)?, position(2)?, position(3)?];

    let steps = b.binary(Mul, from, to)?;
    let steps = b.with_scalar(Rem, steps, size)?;
    let turns = b.with_scalar(Div, steps, if inverse { size } else { -size })?;
    // An imaginary part is a quarter turn from a real one.
    let quarters = b.binary(Sub, from_part, to_part)?;
    let between = b.with_scalar(Mul, quarters, 0.25)?;
    let turns = b.binary(Add, turns, between)?;
    let turns = b.with_scalar(Sub, turns, HAIR)?;
    let angles = b.with_scalar(Mul, turns, TAU)?;
    let mut matrix = b.unary(UnaryOp::Cos, angles)?;
    if to_real {
        let below = b.unary(UnaryOp::Neg, from)?;
        let ends = [b.with_scalar(Less, below, 0.0)?, b.with_scalar(Less, from, size / 2.0)?];
        let (has_mirror, twice) =
            (b.binary(And, ends[0], ends[1])?, b.with_scalar(Mul, matrix, 2.0)?);
        matrix = b.elementwise(Op::Select, &[has_mirror, twice, matrix])?;
    }
    if inverse {
        matrix = b.with_scalar(Div, matrix, size)?;
    }
    let matrix = b.cast_like(matrix, x)?;
    let matrix = b.reshape(matrix, &[read * parts, written[0] * written[1]])?;
    let taken = b.slice_axis(x, batch.len(), SliceAxis::range(0, read))?;
    let lines = b.reshape(taken, &[batch.iter().product(), read * parts])?;
    let sums = b.push(Op::MatMul, &[lines, matrix])?;
    b.reshape(sums, &[batch, &written].concat())
}
