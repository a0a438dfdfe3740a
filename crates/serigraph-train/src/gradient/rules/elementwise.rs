//! Rules for functions of one or two elements.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI};

use serigraph_graph::BinaryOp::{self, Add, Div, Less, Max, Min, Mul, Pow, Rem, Sub};
use serigraph_graph::{Builder, Op, UnaryOp, Value};

use super::{Built, Rule, except, is_zero, number, only, times};

impl Rule<'_> {
    /// `gradient`, but zero wherever `dy` is, even if the slope there is not finite.
    fn guarded(&self, b: &mut Builder, gradient: Value) -> Built {
        let unused = is_zero(b, self.dy)?;
        except(b, unused, gradient)
    }

    /// `dy` times a slope that is finite wherever the operands are.
    fn sloped(&self, b: &mut Builder, slope: Value) -> Built {
        let gradient = times(b, self.dy, slope)?;
        let safe = !self.optional || b.graph().splat(slope).is_some();
        if safe { Ok(gradient) } else { self.guarded(b, gradient) }
    }

    pub(super) fn unary(&self, b: &mut Builder, op: UnaryOp) -> Built {
        let (x, y, dy) = (self.x[0], self.y, self.dy);
        let slope = match op {
            UnaryOp::Neg => return b.unary(op, dy),
            UnaryOp::Abs => {
                let (zero, negated) = (number(b, x, 0.0)?, b.unary(UnaryOp::Neg, dy)?);
                let (positive, negative) = (b.binary(Less, zero, x)?, b.binary(Less, x, zero)?);
                let rising = only(b, positive, dy)?;
                return b.elementwise(Op::Select, &[negative, negated, rising]);
            }
            UnaryOp::Sqrt | UnaryOp::Log => {
                let divisor = if op == UnaryOp::Log { x } else { b.binary(Add, y, y)? };
                let gradient = b.binary(Div, dy, divisor)?;
                return self.guarded(b, gradient);
            }
            UnaryOp::Exp => {
                let gradient = times(b, dy, y)?;
                return self.guarded(b, gradient);
            }
            UnaryOp::Sin => b.unary(UnaryOp::Cos, x)?,
            UnaryOp::Cos => {
                let sine = b.unary(UnaryOp::Sin, x)?;
                b.unary(UnaryOp::Neg, sine)?
            }
            UnaryOp::Tanh => {
                let square = times(b, y, y)?;
                one_less(b, square)?
            }
            UnaryOp::Sigmoid => {
                let rest = one_less(b, y)?;
                times(b, y, rest)?
            }
            UnaryOp::Erf => erf_slope(b, x)?,
            UnaryOp::Gelu => b.push(Op::GeluSlope, &[x])?,
            UnaryOp::GeluTanh => gelu_tanh_slope(b, x)?,
            _ => unreachable!("{op:?} passes no gradient on"),
        };
        self.sloped(b, slope)
    }

    pub(super) fn binary(&self, b: &mut Builder, op: BinaryOp, at: usize) -> Built {
        let (left, right, y, dy) = (self.x[0], self.x[1], self.y, self.dy);
        let gradient = match (op, at) {
            (Add, _) | (Sub | Rem, 0) => return Ok(dy),
            (Sub, _) => return b.unary(UnaryOp::Neg, dy),
            (Mul, _) => return self.sloped(b, self.x[1 - at]),
            (Max | Min, _) => return self.extreme(b, op, at),
            (Div, 0) if b.graph().splat(right).is_some() => return b.binary(Div, dy, right),
            (Div, 0) => b.binary(Div, dy, right)?,
            (Div, _) => {
                let (negated, slope) = (b.unary(UnaryOp::Neg, dy)?, b.binary(Div, y, right)?);
                times(b, negated, slope)?
            }
            (Rem, _) => {
                let taken = b.binary(Sub, y, left)?;
                let quotient = b.binary(Div, taken, right)?;
                let quotient = b.unary(UnaryOp::Round, quotient)?;
                times(b, dy, quotient)?
            }
            (Pow, 0) => {
                let lowered = match b.graph().splat(right) {
                    Some(exponent) => number(b, right, exponent.to_f64() - 1.0)?,
                    None => b.with_scalar(Sub, right, 1.0)?,
                };
                let power = b.binary(Pow, left, lowered)?;
                let (slope, flat) = (times(b, right, power)?, is_zero(b, right)?);
                let slope = except(b, flat, slope)?;
                times(b, dy, slope)?
            }
            (Pow, _) => {
                let logarithm = b.unary(UnaryOp::Log, left)?;
                let (slope, flat) = (times(b, y, logarithm)?, is_zero(b, left)?);
                let slope = except(b, flat, slope)?;
                times(b, dy, slope)?
            }
            _ => unreachable!("{op:?} gives no floats"),
        };
        self.guarded(b, gradient)
    }

    /// Two operands that both train share a tie. One that is bounded by the other gets none of it.
    fn extreme(&self, b: &mut Builder, op: BinaryOp, at: usize) -> Built {
        let beats = |b: &mut Builder, winner, loser| match op {
            Max => b.binary(Less, loser, winner),
            _ => b.binary(Less, winner, loser),
        };
        let (own, other) = (self.x[at], self.x[1 - at]);
        if self.wanted[1 - at] {
            let (wins, loses) = (beats(b, own, other)?, beats(b, other, own)?);
            let half = b.with_scalar(Mul, self.dy, 0.5)?;
            let tied = except(b, loses, half)?;
            return b.elementwise(Op::Select, &[wins, self.dy, tied]);
        }
        // The next layer keeps the result anyway. It tells as much as the operand, even in a
        // narrow stash, if the bound is one that no float type rounds.
        let is_exact = |bound: f64| bound.abs() <= 256.0 && bound.fract() == 0.0;
        let exact = b.graph().splat(other).is_some_and(|bound| is_exact(bound.to_f64()));
        let wins = beats(b, if exact { self.y } else { own }, other)?;
        only(b, wins, self.dy)
    }
}

fn one_less(b: &mut Builder, x: Value) -> Built {
    let one = number(b, x, 1.0)?;
    b.binary(Sub, one, x)
}

/// `scale · x + shift`.
fn affine(b: &mut Builder, x: Value, scale: f64, shift: f64) -> Built {
    let scaled = b.with_scalar(Mul, x, scale)?;
    b.with_scalar(Add, scaled, shift)
}

fn erf_slope(b: &mut Builder, x: Value) -> Built {
    let square = times(b, x, x)?;
    let exponent = b.unary(UnaryOp::Neg, square)?;
    let power = b.unary(UnaryOp::Exp, exponent)?;
    b.with_scalar(Mul, power, FRAC_2_SQRT_PI)
}

/// The function is `x · s`, for the sigmoid `s` of an odd cubic.
fn gelu_tanh_slope(b: &mut Builder, narrow: Value) -> Built {
    let (linear, x) = (2.0 * FRAC_2_PI.sqrt(), b.widened(narrow)?);
    let square = times(b, x, x)?;
    let cubic = affine(b, square, 0.044715 * linear, linear)?;
    let cubic = times(b, x, cubic)?;
    let share = b.unary(UnaryOp::Sigmoid, cubic)?;
    let (rest, rate) = (one_less(b, share)?, affine(b, square, 3.0 * 0.044715 * linear, linear)?);
    let growth = [rest, x, rate].into_iter().try_fold(share, |p, factor| times(b, p, factor))?;
    let slope = b.binary(Add, share, growth)?;
    b.cast_like(slope, narrow)
}
