//! The exponential of a softmax, the error function, sines, `tanh`, GELU and SiLU, over several
//! vectors in step.
//!
//! Each is one long dependent sequence, so a single vector would leave the processor waiting. The
//! polynomials are minimax fits.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::f32::consts::{FRAC_1_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E};

use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps};
use rten_simd::{Isa, Simd as _, SimdUnaryOp};
use rten_vecmath::Erf;

/// `2^x` for `|x| ≤ ½`, highest power first, with a relative error of 1e-7.
#[allow(clippy::approx_constant, reason = "the fit is close to ln 2, and no closer")]
const POWER_OF_TWO: [f32; 6] = [0.0013264742, 0.009671518, 0.055507336, 0.24022242, 0.693147, 1.0];

/// The binary logarithm of the share of `x` that a GELU lets through at `-x`, up to `TAIL_END`.
pub(crate) type Tail = [f32; 9];

/// The result is within 3e-8 of the exact GELU, before rounding.
#[rustfmt::skip]
pub(crate) const ERF_TAIL: Tail = [
    -1.5877863e-6, 2.5263342e-5, -0.00012355254, -0.00027592687, 0.0072263796, -0.052593905,
    -0.4591818, -1.1511074, -1.0,
];

/// The result is within 2e-7 of the form with `tanh`.
#[rustfmt::skip]
pub(crate) const TANH_TAIL: Tail = [
    -2.4952276e-5, 0.00041335635, -0.0022663749, 0.0032481935, 0.0046167034, -0.050002214,
    -0.4595502, -1.1510805, -1.0,
];

/// `erf(x) / x` in powers of `x²`, for `|x| ≤ 1`, with a relative error of 1e-7.
const ERF_RATIO: [f32; 7] = [
    7.847259e-5,
    -0.0008008189,
    0.005188099,
    -0.026853692,
    0.112835824,
    -0.37612626,
    FRAC_2_SQRT_PI,
];

/// Past this the share is below 1e-9, and counts as none.
const TAIL_END: f32 = 6.0;

#[inline(always)]
fn polynomial<I: Isa, const N: usize>(isa: I, x: [I::F32; N], terms: &[f32]) -> [I::F32; N] {
    let ops = isa.f32();
    let mut sums = [ops.splat(terms[0]); N];
    for &term in &terms[1..] {
        for i in 0..N {
            sums[i] = ops.mul_add(sums[i], x[i], ops.splat(term));
        }
    }
    sums
}

/// `2^x`, for `x` from -126 to 127. A NaN stays.
#[inline(always)]
fn power_of_two<I: Isa, const N: usize>(isa: I, x: [I::F32; N]) -> [I::F32; N] {
    let ops = isa.f32();
    // Adding this rounds to a whole number, and leaves that in the low bits as a biased exponent.
    let rounder = ops.splat((3 << 22) as f32 + 127.0);
    let (mut whole, mut rest) = (x, x);
    for i in 0..N {
        whole[i] = ops.add(x[i], rounder);
        rest[i] = ops.sub(x[i], ops.sub(whole[i], rounder));
    }
    let mut powers = polynomial(isa, rest, &POWER_OF_TWO);
    for i in 0..N {
        let scale = isa.i32().shift_left::<23>(whole[i].reinterpret_cast());
        powers[i] = ops.mul(powers[i], scale.reinterpret_cast());
    }
    powers
}

/// `e^x`, for `x` that is not positive. What would be subnormal is zero.
#[inline(always)]
pub(crate) fn exp_of_negative<I: Isa, const N: usize>(isa: I, mut x: [I::F32; N]) -> [I::F32; N] {
    let ops = isa.f32();
    for i in 0..N {
        x[i] = ops.mul(x[i], ops.splat(LOG2_E));
    }
    let mut powers = power_of_two(isa, x);
    for i in 0..N {
        powers[i] = ops.select(ops.zero(), powers[i], ops.lt(x[i], ops.splat(-125.0)));
    }
    powers
}

/// `(2^x - 1) / x` for `|x| ≤ ½`, by its series, with a relative error of 2e-8.
const GROWTH: [f32; 7] =
    [1.5252734e-5, 1.540353e-4, 1.3333558e-3, 9.618129e-3, 5.550411e-2, 0.2402265, LN_2];

/// `-m / (m + 2)` with the sign of `x`, where `m` is `e^(-2|x|) - 1`, which keeps its digits near zero.
#[inline(always)]
pub(crate) fn tanh<I: Isa, const N: usize>(isa: I, mut x: [I::F32; N]) -> [I::F32; N] {
    let (ops, mut whole, mut rest) = (isa.f32(), x, x);
    let (rounder, floor) = (ops.splat((3 << 22) as f32 + 127.0), ops.splat(-40.0));
    for i in 0..N {
        let y = ops.mul(ops.abs(x[i]), ops.splat(-2.0 / LN_2));
        let y = ops.select(floor, y, ops.lt(y, floor));
        whole[i] = ops.add(y, rounder);
        rest[i] = ops.sub(y, ops.sub(whole[i], rounder));
    }
    let growth = polynomial(isa, rest, &GROWTH);
    for i in 0..N {
        let scale = isa.i32().shift_left::<23>(whole[i].reinterpret_cast()).reinterpret_cast();
        let fall = ops.mul_add(ops.mul(rest[i], growth[i]), scale, ops.sub(scale, ops.one()));
        let (ratio, sign) = (ops.div(fall, ops.add(fall, ops.splat(2.0))), ops.splat(-0.0));
        x[i] = ops.or(ops.and(ratio, ops.not(sign)), ops.and(x[i], sign));
    }
    x
}

/// The library's is one less a tail, which leaves no digits near zero.
#[inline(always)]
pub(crate) fn erf<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    let ops = isa.f32();
    let square = ops.mul(x, x);
    let [ratio] = polynomial(isa, [square], &ERF_RATIO);
    ops.select(ops.mul(x, ratio), Erf {}.eval(isa, x), ops.lt(square, ops.one()))
}

#[inline(always)]
pub(crate) fn gelu<I: Isa, const N: usize>(isa: I, mut x: [I::F32; N], tail: &Tail) -> [I::F32; N] {
    let (ops, mut sizes) = (isa.f32(), x);
    for i in 0..N {
        sizes[i] = ops.abs(x[i]);
    }
    let tails = power_of_two(isa, polynomial(isa, sizes, tail));
    for i in 0..N {
        let tail = ops.select(tails[i], ops.zero(), ops.le(sizes[i], ops.splat(TAIL_END)));
        x[i] = ops.mul(x[i], ops.select(tail, ops.sub(ops.one(), tail), ops.lt(x[i], ops.zero())));
    }
    x
}

/// The derivative of the exact GELU.
#[inline(always)]
pub(crate) fn gelu_slope<I: Isa, const N: usize>(isa: I, mut x: [I::F32; N]) -> [I::F32; N] {
    const PEAK: f32 = 0.398_942_3;
    let (ops, mut sizes, mut falls) = (isa.f32(), x, x);
    for i in 0..N {
        sizes[i] = ops.abs(x[i]);
        falls[i] = ops.mul(ops.mul(x[i], x[i]), ops.splat(-0.5));
    }
    let tails = power_of_two(isa, polynomial(isa, sizes, &ERF_TAIL));
    let bells = exp_of_negative(isa, falls);
    for i in 0..N {
        let tail = ops.select(tails[i], ops.zero(), ops.le(sizes[i], ops.splat(TAIL_END)));
        let share = ops.select(tail, ops.sub(ops.one(), tail), ops.lt(x[i], ops.zero()));
        x[i] = ops.mul_add(x[i], ops.mul(bells[i], ops.splat(PEAK)), share);
    }
    x
}

/// Up to here the multiples of the first three of `QUARTER_TURN` are exact.
pub(crate) const SINE_REACH: f32 = 12_000.0;

/// `π / 2`, in parts of 11 bits and a rest.
const QUARTER_TURN: [f32; 4] = [1.5703125, 4.837513e-4, 7.5495336e-8, 2.563344e-12];

/// `(sin(x) - x) / x³` in powers of `x²`, for `|x| ≤ 1.58`, with a relative error of 1e-8.
const SINE_EXCESS: [f32; 4] = [2.6040236e-6, -1.9808847e-4, 8.333056e-3, -1.666666e-1];

const PEAK_SQUARE: f32 = FRAC_PI_2 * FRAC_PI_2;

/// The sine or the cosine, for `|x| ≤ SINE_REACH`.
#[inline(always)]
pub(crate) fn sine<I: Isa, const N: usize>(
    isa: I,
    mut x: [I::F32; N],
    is_cosine: bool,
) -> [I::F32; N] {
    let ops = isa.f32();
    // Adding this rounds to a whole number, and leaves that in the low bits.
    let (rounder, ahead) = (ops.splat((3 << 22) as f32), ops.splat(u8::from(is_cosine).into()));
    let (mut signs, mut squares) = (x, x);
    for i in 0..N {
        // A sine is odd and a cosine even, which keeps the sign of a zero.
        let (size, sign) = (ops.abs(x[i]), if is_cosine { 0.0 } else { -0.0 });
        let turned = ops.mul_add(size, ops.splat(FRAC_1_PI), ops.mul(ahead, ops.splat(0.5)));
        let halves = ops.add(turned, rounder);
        let quarters = ops.mul_add(ops.sub(halves, rounder), ops.splat(-2.0), ahead);
        let is_odd = isa.i32().shift_left::<31>(halves.reinterpret_cast()).reinterpret_cast();
        (signs[i], x[i]) = (ops.xor(ops.and(x[i], ops.splat(sign)), is_odd), size);
        for part in QUARTER_TURN {
            x[i] = ops.mul_add(quarters, ops.splat(part), x[i]);
        }
        squares[i] = ops.mul(x[i], x[i]);
    }
    let excess = polynomial(isa, squares, &SINE_EXCESS);
    for i in 0..N {
        let sum = ops.mul_add(ops.mul(x[i], squares[i]), excess[i], x[i]);
        // A root of `1 - sin²` must never meet a negative number, and `cos(0)` is exactly 1.
        let is_peak = ops.lt(ops.abs(ops.sub(squares[i], ops.splat(PEAK_SQUARE))), ops.splat(7e-4));
        let sum = ops.max(ops.min(sum, ops.one()), ops.splat(-1.0));
        let peak = ops.or(ops.one(), ops.and(sum, ops.splat(-0.0)));
        x[i] = ops.xor(ops.select(peak, sum, is_peak), signs[i]);
    }
    x
}

/// `x · sigmoid(x)`, as `x / (1 + e^-x)`.
#[inline(always)]
pub(crate) fn silu<I: Isa, const N: usize>(isa: I, mut x: [I::F32; N]) -> [I::F32; N] {
    let (ops, mut whole, mut rest) = (isa.f32(), x, x);
    let (rounder, slope) = (ops.splat((3 << 22) as f32 + 127.0), ops.splat(-LOG2_E));
    for i in 0..N {
        // At the floor the power is infinite, and at the ceiling it adds nothing.
        let near = ops.min(ops.max(x[i], ops.splat(-88.7)), ops.splat(40.0));
        whole[i] = ops.mul_add(near, slope, rounder);
        rest[i] = ops.mul_add(near, slope, ops.sub(rounder, whole[i]));
    }
    let powers = polynomial(isa, rest, &POWER_OF_TWO);
    for i in 0..N {
        let scale = isa.i32().shift_left::<23>(whole[i].reinterpret_cast()).reinterpret_cast();
        x[i] = ops.div(x[i], ops.mul_add(powers[i], scale, ops.one()));
    }
    x
}

#[cfg(test)]
mod tests {
    use rten_simd::isa::GenericIsa;
    use serigraph_core::{DType, Tensor, TensorInfo};
    use serigraph_graph::{Op, UnaryOp, reference};

    use super::*;

    type Vector = <GenericIsa as Isa>::F32;

    /// Holds `curve` to `op` in `float64`, within `absolute` and a few units in the last place.
    fn holds(op: UnaryOp, xs: &[f32], absolute: f64, curve: impl Fn(GenericIsa, Vector) -> Vector) {
        let wide =
            Tensor::new([xs.len()], Vec::from_iter(xs.iter().map(|&x| f64::from(x)))).unwrap();
        let mut exact = Tensor::zeros(TensorInfo::new(DType::F64, [xs.len()]).unwrap()).unwrap();
        reference::apply(&Op::Unary(op), &[(wide.info(), wide.bytes())], exact.bytes_mut())
            .unwrap();
        let isa = GenericIsa::new();
        for (&x, &exact) in xs.iter().zip(bytemuck::cast_slice::<_, f64>(exact.bytes())) {
            let found = f64::from(curve(isa, isa.f32().splat(x)).to_array()[0]);
            let close = (found - exact).abs() <= absolute + 3e-7 * exact.abs();
            assert!(close || found == exact || found.is_nan() && exact.is_nan(), "{x}: {found}");
        }
    }

    #[test]
    fn the_curves_are_as_close_as_they_say() {
        let far = [20.0, 90.0, 1e9, f32::MAX, f32::INFINITY, f32::NAN, 1e-30, 1e-7, 1e-5];
        let sizes = Vec::from_iter((0..9000).map(|step| step as f32 / 999.0).chain(far));
        let negative = Vec::from_iter(sizes.iter().map(|x| -x));
        holds(UnaryOp::Exp, &negative, 3e-8, |isa, x| exp_of_negative(isa, [x])[0]);
        let both = [sizes, negative].concat();
        let turns = (0..120_000).map(|step| step as f32 * 0.099_99).chain([1e-30, -1e-4, -7.0]);
        let zeros =
            (1..7600).map(|quarters| (f64::from(quarters) * std::f64::consts::FRAC_PI_2) as f32);
        let angles = Vec::from_iter(turns.chain(zeros));
        holds(UnaryOp::Sin, &angles, 1e-14, |isa, x| sine(isa, [x], false)[0]);
        holds(UnaryOp::Cos, &angles, 1e-14, |isa, x| sine(isa, [x], true)[0]);
        holds(UnaryOp::Tanh, &both, 0.0, |isa, x| tanh(isa, [x])[0]);
        holds(UnaryOp::Erf, &both, 0.0, erf);
        holds(UnaryOp::Gelu, &both, 6e-8, |isa, x| gelu(isa, [x], &ERF_TAIL)[0]);
        holds(UnaryOp::GeluTanh, &both, 2e-7, |isa, x| gelu(isa, [x], &TANH_TAIL)[0]);
    }
}
