//! Exponentials, logarithms and the circular and hyperbolic functions. Those that are not
//! primitives keep their relative accuracy near zero, and overflow only when their values do.

use std::f64::consts::{FRAC_PI_2, LN_2, PI};

use serigraph_core::DType;
use serigraph_graph::UnaryOp;

use super::elementwise::unary;
use super::{Table, map};
use crate::node::formula::Term;

pub(super) const TABLE: Table = &[
    ("Cos", |n| unary(n, UnaryOp::Cos)),
    ("Erf", |n| unary(n, UnaryOp::Erf)),
    ("Exp", |n| unary(n, UnaryOp::Exp)),
    ("Log", |n| unary(n, UnaryOp::Log)),
    ("Sin", |n| unary(n, UnaryOp::Sin)),
    ("Tanh", |n| unary(n, UnaryOp::Tanh)),
    ("Acos", |n| map(n, acos)),
    ("Acosh", |n| map(n, acosh)),
    ("Asin", |n| map(n, |x| odd(x, |x| angle(x, other_side(x))))),
    ("Asinh", |n| map(n, |x| odd(x, asinh))),
    ("Atan", |n| map(n, |x| odd(x, |x| angle(x.min(1), 1.0 / x.max(1))))),
    ("Atanh", |n| map(n, |x| odd(x, |x| log1p(x * 2 / (1.0 - x)) * 0.5))),
    ("Cosh", |n| map(n, cosh)),
    ("Expm1", |n| map(n, expm1)),
    ("Log1p", |n| map(n, log1p)),
    ("Sinh", |n| map(n, |x| x.tanh() * cosh(x))),
    ("Tan", |n| map(n, |x| x.sin() / x.cos())),
];

/// Past this, `x² ± 1` is `x²` even in float64.
const LARGE: f64 = 1e9;

/// The odd function that is `positive` above zero.
fn odd<'s>(x: Term<'s>, positive: impl FnOnce(Term<'s>) -> Term<'s>) -> Term<'s> {
    (positive(x.abs()) * x.sign()).unless(x.equals(0), x)
}

/// The last factor undoes the rounding of `1 + x`.
pub(super) fn log1p(x: Term<'_>) -> Term<'_> {
    let sum = x + 1;
    (sum.log() * (x / (sum - 1))).unless(sum.equals(1) | x.equals(f64::INFINITY), x)
}

/// The last factor undoes the rounding of `eˣ`.
pub(super) fn expm1(x: Term<'_>) -> Term<'_> {
    let power = x.exp();
    let plain = power - 1;
    (plain * (x / power.log())).unless(power.equals(1), x).unless(x.abs().gt(0.5), plain)
}

fn cosh(x: Term<'_>) -> Term<'_> {
    let root = (x.abs() * 0.5).exp();
    root * 0.5 * root + 0.5 / root / root
}

fn asinh(x: Term<'_>) -> Term<'_> {
    let square = x * x;
    log1p(x + square / ((square + 1).sqrt() + 1)).unless(x.gt(LARGE), x.log() + LN_2)
}

fn acosh(x: Term<'_>) -> Term<'_> {
    let excess = x - 1;
    log1p(excess + excess.sqrt() * (x + 1).sqrt()).unless(x.gt(LARGE), x.log() + LN_2)
}

/// The other short side of a right triangle whose long side is 1.
fn other_side(x: Term<'_>) -> Term<'_> {
    ((1.0 - x) * (x + 1)).sqrt()
}

/// `atan(x) / x - 1` in powers of `x²`, highest first, for `|x| ≤ 1`: a minimax fit within 2e-8.
const ARCTANGENT: [f64; 8] = [
    0.002920686036,
    -0.01636790502,
    0.04321182647,
    -0.07552211643,
    0.1066600353,
    -0.1421105506,
    0.1999377281,
    -0.3333315274,
];

/// The angle of a point in the first quadrant. In float64 it adds the tangent of the error, which
/// leaves a third of its cube.
fn angle<'s>(rise: Term<'s>, run: Term<'s>) -> Term<'s> {
    let is_steep = rise.gt(run);
    let slope = rise.unless(is_steep, run) / run.unless(is_steep, rise);
    let square = slope * slope;
    let excess =
        ARCTANGENT[1..].iter().fold(square * ARCTANGENT[0], |sum, &term| (sum + term) * square);
    let shallow = excess * slope + slope;
    let guess = shallow.unless(is_steep, FRAC_PI_2 - shallow);
    if rise.dtype() != DType::F64 {
        return guess;
    }
    let (sin, cos) = (guess.sin(), guess.cos());
    guess + (rise * cos - run * sin) / (run * cos + rise * sin)
}

fn acos(x: Term<'_>) -> Term<'_> {
    let acute = angle(other_side(x), x.abs());
    acute.unless(x.lt(0), PI - acute)
}
