//! Functions of single elements.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use serigraph_core::{DType, Scalar};

use crate::{BinaryOp, Distribution, Fault, ReduceOp, UnaryOp};

pub(super) fn unary(op: UnaryOp, dtype: DType, value: Scalar) -> Scalar {
    let x = value.to_f64();
    Scalar::Float(match (op, value) {
        (UnaryOp::Not, _) if dtype == DType::Bool => return (!value.is_true()).into(),
        (UnaryOp::Not, _) => return Scalar::Int(!value.to_i128()),
        (UnaryOp::Neg, Scalar::Int(i)) => return Scalar::Int(-i),
        (UnaryOp::Abs, Scalar::Int(i)) => return Scalar::Int(i.abs()),
        (UnaryOp::Neg, _) => -x,
        (UnaryOp::Abs, _) => x.abs(),
        (UnaryOp::Sign, _) if x == 0.0 => 0.0,
        (UnaryOp::Sign, _) => x.signum(),
        (UnaryOp::Floor, _) => x.floor(),
        (UnaryOp::Ceil, _) => x.ceil(),
        (UnaryOp::Round, _) => x.round_ties_even(),
        (UnaryOp::Sqrt, _) => x.sqrt(),
        (UnaryOp::Exp, _) => x.exp(),
        (UnaryOp::Log, _) => x.ln(),
        (UnaryOp::Sin, _) => x.sin(),
        (UnaryOp::Cos, _) => x.cos(),
        (UnaryOp::Tanh, _) => x.tanh(),
        (UnaryOp::Sigmoid, _) => 1.0 / (1.0 + (-x).exp()),
        (UnaryOp::Erf, _) => libm::erf(x),
        (UnaryOp::Gelu, _) => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        (UnaryOp::GeluTanh, _) => {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh())
        }
    })
}

pub(super) fn gelu_slope(x: f64) -> f64 {
    0.5 * (1.0 + libm::erf(x * FRAC_1_SQRT_2)) + x * (-0.5 * x * x).exp() / TAU.sqrt()
}

pub(super) fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> Result<Scalar, Fault> {
    let (i, j) = (a.to_i128(), b.to_i128());
    let integers = matches!(a, Scalar::Int(_));
    Ok(match op {
        BinaryOp::Add => combine(ReduceOp::Sum, a, b),
        BinaryOp::Mul => combine(ReduceOp::Product, a, b),
        BinaryOp::Max => combine(ReduceOp::Max, a, b),
        BinaryOp::Min => combine(ReduceOp::Min, a, b),
        BinaryOp::Sub if integers => Scalar::Int(i - j),
        BinaryOp::Div if integers => Scalar::Int(i.checked_div(j).ok_or(Fault::DivisionByZero)?),
        BinaryOp::Rem if integers => Scalar::Int(i.checked_rem(j).ok_or(Fault::DivisionByZero)?),
        BinaryOp::Pow if integers => Scalar::Int(integer_power(i, j)?),
        BinaryOp::Sub => Scalar::Float(a.to_f64() - b.to_f64()),
        BinaryOp::Div => Scalar::Float(a.to_f64() / b.to_f64()),
        BinaryOp::Rem => Scalar::Float(a.to_f64() % b.to_f64()),
        BinaryOp::Pow => Scalar::Float(a.to_f64().powf(b.to_f64())),
        BinaryOp::And => Scalar::Int(i & j),
        BinaryOp::Or => Scalar::Int(i | j),
        BinaryOp::Xor => Scalar::Int(i ^ j),
        BinaryOp::Equal => (a == b).into(),
        BinaryOp::Less => (a < b).into(),
        BinaryOp::LessOrEqual => (a <= b).into(),
    })
}

fn integer_power(mut base: i128, mut exponent: i128) -> Result<i128, Fault> {
    if exponent < 0 {
        // The reciprocal truncates to zero, unless the base is 1 or -1.
        base = 1i128.checked_div(base).ok_or(Fault::DivisionByZero)?;
        exponent = -exponent;
    }
    let mut power = 1i128;
    while exponent > 0 {
        if exponent % 2 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        exponent /= 2;
    }
    Ok(power)
}

#[inline]
pub(super) fn combine(op: ReduceOp, a: Scalar, b: Scalar) -> Scalar {
    match (op, a, b) {
        (ReduceOp::Sum, Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(a.wrapping_add(b)),
        (ReduceOp::Product, Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(a.wrapping_mul(b)),
        (ReduceOp::Sum, ..) => Scalar::Float(a.to_f64() + b.to_f64()),
        (ReduceOp::Product, ..) => Scalar::Float(a.to_f64() * b.to_f64()),
        _ if a.to_f64().is_nan() => a,
        (ReduceOp::Max, ..) if a >= b => a,
        (ReduceOp::Min, ..) if a <= b => a,
        _ => b,
    }
}

/// What a reduction of no elements gives.
pub fn identity(op: ReduceOp, dtype: DType) -> Scalar {
    let bits = 8 * dtype.size() - usize::from(dtype.is_signed());
    let (float, int) = match op {
        ReduceOp::Sum => (0.0, 0),
        ReduceOp::Product => (1.0, 1),
        ReduceOp::Max => (f64::NEG_INFINITY, if dtype.is_signed() { -1 << bits } else { 0 }),
        ReduceOp::Min => (f64::INFINITY, (1 << bits) - 1),
    };
    if dtype.is_float() { Scalar::Float(float) } else { Scalar::Int(int) }
}

/// A number that sorts as `element` does. The zeros are one, and so are the NaNs, which come last.
#[inline(always)]
pub fn sort_key(element: Scalar, dtype: DType) -> u64 {
    const SIGN: u64 = 1 << 63;
    match element {
        Scalar::Int(number) => number as u64 ^ if dtype.is_signed() { SIGN } else { 0 },
        Scalar::Float(number) if number.is_nan() => u64::MAX,
        Scalar::Float(number) => {
            let bits = number.to_bits();
            std::hint::select_unpredictable(number < 0.0, !bits, bits | SIGN)
        }
    }
}

/// SplitMix64's step from one state to the next.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output for state `x`. It is fixed, so that a seed keeps its meaning.
#[inline(always)]
pub fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn unit(bits: u64, precision: u32) -> f64 {
    (bits >> (64 - precision)) as f64 / (1u64 << precision) as f64
}

/// The normal draw that these random `bits` stand for.
pub fn normal(bits: u64) -> f64 {
    let radius = (-2.0 * libm::log(1.0 - unit(bits, 53))).sqrt();
    radius * libm::cos(TAU * unit(mix(bits.wrapping_add(GOLDEN)), 53))
}

/// The draw of [`Op::Random`](crate::Op::Random) for one counter.
pub fn draw(distribution: Distribution, dtype: DType, seed: u64, counter: Scalar) -> Scalar {
    let step = (counter.to_i128() as u64).wrapping_add(1).wrapping_mul(GOLDEN);
    let bits = mix(mix(seed).wrapping_add(step));
    Scalar::Float(match distribution {
        // No more bits than the type holds, or rounding could reach 1.
        Distribution::Uniform => match dtype {
            DType::BF16 => unit(bits, 8),
            DType::F16 => unit(bits, 11),
            DType::F32 => unit(bits, 24),
            _ => unit(bits, 53),
        },
        Distribution::Normal => normal(bits),
    })
}
