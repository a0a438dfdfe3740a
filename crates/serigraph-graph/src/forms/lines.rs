//! Softmax and normalisation.
//!
//! They are spelled out in `float32` for 16-bit floats, in which sums and squares would overflow
//! and a usual epsilon would vanish.

use super::Built;
use crate::{BinaryOp, Builder, ReduceOp, UnaryOp, Value};

pub(super) fn softmax(b: &mut Builder, x: Value, axis: usize, log: bool) -> Built {
    let wide = b.widened(x)?;
    let max = b.reduce(ReduceOp::Max, wide, &[axis])?;
    let shifted = b.binary(BinaryOp::Sub, wide, max)?;
    let powers = b.unary(UnaryOp::Exp, shifted)?;
    let sum = b.reduce(ReduceOp::Sum, powers, &[axis])?;
    let shares = if log {
        let log_sum = b.unary(UnaryOp::Log, sum)?;
        b.binary(BinaryOp::Sub, shifted, log_sum)?
    } else {
        b.binary(BinaryOp::Div, powers, sum)?
    };
    b.converted(shares, b.info(x)?.dtype())
}

pub(super) fn normalize(
    b: &mut Builder,
    x: Value,
    axis: usize,
    epsilon: f64,
    centered: bool,
) -> Built {
    let axes: Vec<_> = (axis..b.info(x)?.rank()).collect();
    let mut deviation = b.widened(x)?;
    if centered {
        deviation = b.centered(deviation, &axes)?;
    }
    let squares = b.binary(BinaryOp::Mul, deviation, deviation)?;
    let variance = b.mean(squares, &axes)?;
    let padded = b.with_scalar(BinaryOp::Add, variance, epsilon)?;
    let root = b.unary(UnaryOp::Sqrt, padded)?;
    let normalized = b.binary(BinaryOp::Div, deviation, root)?;
    b.converted(normalized, b.info(x)?.dtype())
}
