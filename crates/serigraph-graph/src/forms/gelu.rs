//! The derivative of GELU.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Built;
use crate::BinaryOp::{Add, Mul};
use crate::{Builder, UnaryOp, Value};

/// The standard normal's share below `x`, plus `x` times its density there.
pub(super) fn slope(b: &mut Builder, x: Value) -> Built {
    let scaled = b.with_scalar(Mul, x, FRAC_1_SQRT_2)?;
    let erf = b.unary(UnaryOp::Erf, scaled)?;
    let half = b.with_scalar(Mul, erf, 0.5)?;
    let share = b.with_scalar(Add, half, 0.5)?;
    let square = b.binary(Mul, x, x)?;
    let exponent = b.with_scalar(Mul, square, -0.5)?;
    let bell = b.unary(UnaryOp::Exp, exponent)?;
    let density = b.with_scalar(Mul, bell, FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0)?;
    let growth = b.binary(Mul, x, density)?;
    b.binary(Add, share, growth)
}
