//! One loop for each elementwise primitive on each element type, over adjacent elements.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::hint::select_unpredictable;

use half::bf16;
use serigraph_core::{DType, Scalar};
use serigraph_graph::reference::draw;
use serigraph_graph::{BinaryOp, Check, Fault, Op, UnaryOp};

use super::convert::Halves;
use crate::kernels::Simd;
use crate::strided::by_size;

type Outcome = Result<(), Fault>;

/// Fills a result from two operands.
type Work<'a> = &'a dyn Fn([&[u8]; 2], &mut [u8]);

/// The elements that go through another type at a time.
const DETOUR: usize = 64;

/// Stores `$value` at each position of `$out`, with each name bound to an operand's element.
macro_rules! each {
    ($out:ident, |$a:ident: $from:ty| -> $to:ty $value:block) => {
        for (out, &bytes) in $out.as_chunks_mut().0.iter_mut().zip($a.as_chunks().0) {
            let $a = <$from>::from_ne_bytes(bytes);
            *out = <$to>::to_ne_bytes($value);
        }
    };
    ($out:ident, |$a:ident, $b:ident: $from:ty| -> $to:ty $value:block) => {{
        let pairs = $a.as_chunks().0.iter().zip($b.as_chunks().0);
        for (out, (&a, &b)) in $out.as_chunks_mut().0.iter_mut().zip(pairs) {
            let ($a, $b) = (<$from>::from_ne_bytes(a), <$from>::from_ne_bytes(b));
            *out = <$to>::to_ne_bytes($value);
        }
    }};
}

/// `$then!(T)` for the Rust type of an integer `$dtype`, or else one of the other `$arms`.
macro_rules! by_type {
    ($dtype:expr, $then:ident, $($arms:tt)*) => {
        match $dtype {
            DType::U8 => $then!(u8),
            DType::I8 => $then!(i8),
            DType::U16 => $then!(u16),
            DType::I16 => $then!(i16),
            DType::U32 => $then!(u32),
            DType::I32 => $then!(i32),
            DType::U64 => $then!(u64),
            DType::I64 => $then!(i64),
            $($arms)*
        }
    };
}

/// Fills `out` from operands of as many elements. `dtype` is that of the first that is no condition.
pub(crate) fn apply(simd: Simd, op: &Op, dtype: DType, x: [&[u8]; 3], out: &mut [u8]) -> Outcome {
    match *op {
        Op::Unary(op) => unary(simd, op, dtype, x[0], out),
        Op::Binary(op) => binary(simd, op, dtype, x[0], x[1], out)?,
        Op::Cast(to) => cast(simd, dtype, to, x[0], out),
        Op::Select => simd.run_loops(
            #[inline(always)]
            || by_size!(dtype.size(), select(x, out)),
        ),
        Op::Checked(check) => checked(check, dtype, x, out)?,
        Op::Random { distribution, dtype, seed } => {
            for (at, &counter) in x[0].as_chunks().0.iter().enumerate() {
                let counter = Scalar::Int(i64::from_ne_bytes(counter).into());
                draw(distribution, dtype, seed, counter).write(dtype, out, at);
            }
        }
        _ => unreachable!("the other elementwise primitives are whole forms"),
    }
    Ok(())
}

/// Does `work` on floats as `float64`, and rounds its results unless they are booleans.
fn in_float64(simd: Simd, [from, to]: [DType; 2], x: [&[u8]; 2], out: &mut [u8], work: Work<'_>) {
    let [mut a, mut b, mut results] = [[0; DETOUR * size_of::<f64>()]; 3];
    let operands = x[0].chunks(DETOUR * from.size()).zip(x[1].chunks(DETOUR * from.size()));
    for ((own_a, own_b), out) in operands.zip(out.chunks_mut(DETOUR * to.size())) {
        let bytes = out.len() / to.size() * size_of::<f64>();
        cast(simd, from, DType::F64, own_a, &mut a[..bytes]);
        cast(simd, from, DType::F64, own_b, &mut b[..bytes]);
        if to == DType::Bool {
            work([&a, &b], out);
        } else {
            work([&a, &b], &mut results[..bytes]);
            cast(simd, DType::F64, to, &results[..bytes], out);
        }
    }
}

fn unary(simd: Simd, op: UnaryOp, dtype: DType, x: &[u8], out: &mut [u8]) {
    if dtype.is_float() && dtype != DType::F64 {
        let work = |[x, _]: [&[u8]; 2], out: &mut [u8]| unary(simd, op, DType::F64, x, out);
        return in_float64(simd, [dtype; 2], [x; 2], out, &work);
    }
    macro_rules! of_integers {
        ($t:ty) => {
            match op {
                UnaryOp::Not => each!(out, |x: $t| -> $t { !x }),
                UnaryOp::Neg => each!(out, |x: $t| -> $t { x.wrapping_neg() }),
                UnaryOp::Abs => each!(out, |x: $t| -> $t { x.abs_diff(0) as $t }),
                _ => each!(out, |x: $t| -> $t { x.clamp(<$t>::saturating_sub(0, 1), 1) }),
            }
        };
    }
    macro_rules! real {
        ($x:ident => $value:expr) => {{
            let $x = x;
            each!(out, |$x: f64| -> f64 { $value })
        }};
    }
    simd.run_loops(
        #[inline(always)]
        || {
            by_type!(dtype, of_integers,
                DType::Bool => each!(out, |x: u8| -> u8 { (x == 0).into() }),
                _ => match op {
                    UnaryOp::Neg => real!(x => -x),
                    UnaryOp::Abs => real!(x => x.abs()),
                    UnaryOp::Sign => real!(x => if x == 0.0 { 0.0 } else { x.signum() }),
                    UnaryOp::Floor => real!(x => x.floor()),
                    UnaryOp::Ceil => real!(x => x.ceil()),
                    UnaryOp::Round => real!(x => x.round_ties_even()),
                    UnaryOp::Sqrt => real!(x => x.sqrt()),
                    UnaryOp::Exp => real!(x => x.exp()),
                    UnaryOp::Log => real!(x => x.ln()),
                    UnaryOp::Sin => real!(x => x.sin()),
                    UnaryOp::Cos => real!(x => x.cos()),
                    UnaryOp::Tanh => real!(x => tanh(x)),
                    UnaryOp::Sigmoid => real!(x => 1.0 / (1.0 + (-x).exp())),
                    UnaryOp::Erf => real!(x => libm::erf(x)),
                    UnaryOp::Gelu => real!(x => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2))),
                    _ => real!(x => {
                        0.5 * x * (1.0 + tanh(FRAC_2_PI.sqrt() * x * (1.0 + 0.044715 * x * x)))
                    }),
                },
            )
        },
    );
}

/// Within a few units of the last place, without a branch or a call, so that it is vectorised.
#[inline(always)]
fn tanh(x: f64) -> f64 {
    // `e^y - 1` by its series at a 64th of `y`, and then by doubling the argument six times.
    let y = select_unpredictable(x.abs() > 20.0, 20.0, x.abs()) * (-2.0 / 64.0);
    let series = (2..17).rev().fold(1.0, |sum, term| 1.0 + sum * y * (1.0 / f64::from(term)));
    let fall = (0..6).fold(y * series, |fall, _| fall * (fall + 2.0));
    (fall / (fall + 2.0)).copysign(x)
}

pub(crate) fn binary(
    simd: Simd,
    op: BinaryOp,
    dtype: DType,
    a: &[u8],
    b: &[u8],
    out: &mut [u8],
) -> Outcome {
    if matches!(dtype, DType::F16 | DType::BF16) {
        let to = if op.is_comparison() { DType::Bool } else { dtype };
        // Floats never fault.
        let work =
            |[a, b]: [&[u8]; 2], out: &mut [u8]| drop(binary(simd, op, DType::F64, a, b, out));
        in_float64(simd, [dtype, to], [a, b], out, &work);
        return Ok(());
    }
    macro_rules! all {
        ($x:ident, |$own:ident: $t:ty| $holds:expr) => {
            $x[..out.len()]
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| <$t>::from_ne_bytes(bytes))
                .fold(true, |all, $own| all & $holds)
        };
    }
    macro_rules! comparison {
        ($t:ty) => {
            match op {
                BinaryOp::Equal => each!(out, |a, b: $t| -> u8 { (a == b).into() }),
                BinaryOp::Less => each!(out, |a, b: $t| -> u8 { (a < b).into() }),
                _ => each!(out, |a, b: $t| -> u8 { (a <= b).into() }),
            }
        };
    }
    macro_rules! of_integers {
        ($t:ty) => {
            match op {
                BinaryOp::Add => each!(out, |a, b: $t| -> $t { a.wrapping_add(b) }),
                BinaryOp::Sub => each!(out, |a, b: $t| -> $t { a.wrapping_sub(b) }),
                BinaryOp::Mul => each!(out, |a, b: $t| -> $t { a.wrapping_mul(b) }),
                // These two are vectorised.
                BinaryOp::Div if size_of::<$t>() <= 4 && all!(b, |b: $t| b > 0) => each!(out, |a, b: $t| -> $t {
                    // SAFETY: the quotient lies between zero and `a`. `float64` never rounds it up to a whole number.
                    unsafe { (a as f64 / b as f64).to_int_unchecked() }
                }),
                BinaryOp::Pow if all!(a, |a: $t| a == 2) && all!(b, |b: $t| (0..<$t>::BITS as $t).contains(&b)) => {
                    each!(out, |b: $t| -> $t { <$t>::wrapping_shl(1, b as u32) })
                }
                BinaryOp::Div => each!(out, |a, b: $t| -> $t { a.wrapping_div(divisor(b)?) }),
                BinaryOp::Rem => each!(out, |a, b: $t| -> $t { a.wrapping_rem(divisor(b)?) }),
                BinaryOp::Pow => each!(out, |a, b: $t| -> $t { power(a.into(), b.into())? as $t }),
                BinaryOp::Max => each!(out, |a, b: $t| -> $t { a.max(b) }),
                BinaryOp::Min => each!(out, |a, b: $t| -> $t { a.min(b) }),
                BinaryOp::And => each!(out, |a, b: $t| -> $t { a & b }),
                BinaryOp::Or => each!(out, |a, b: $t| -> $t { a | b }),
                BinaryOp::Xor => each!(out, |a, b: $t| -> $t { a ^ b }),
                _ => comparison!($t),
            }
        };
    }
    macro_rules! of_floats {
        ($t:ty) => {
            match op {
                BinaryOp::Add => each!(out, |a, b: $t| -> $t { a + b }),
                BinaryOp::Sub => each!(out, |a, b: $t| -> $t { a - b }),
                BinaryOp::Mul => each!(out, |a, b: $t| -> $t { a * b }),
                BinaryOp::Div => each!(out, |a, b: $t| -> $t { a / b }),
                BinaryOp::Rem => each!(out, |a, b: $t| -> $t { a % b }),
                BinaryOp::Pow => each!(out, |a, b: $t| -> $t { a.powf(b) }),
                BinaryOp::Max => {
                    each!(out, |a, b: $t| -> $t {
                        select_unpredictable((a >= b) | a.is_nan(), a, b)
                    })
                }
                BinaryOp::Min => {
                    each!(out, |a, b: $t| -> $t {
                        select_unpredictable((a <= b) | a.is_nan(), a, b)
                    })
                }
                _ => comparison!($t),
            }
        };
    }
    simd.run_loops(
        #[inline(always)]
        || {
            by_type!(dtype, of_integers,
                DType::F32 => of_floats!(f32),
                DType::F64 => of_floats!(f64),
                _ => match op {
                    BinaryOp::And | BinaryOp::Min => each!(out, |a, b: u8| -> u8 { a.min(b).min(1) }),
                    BinaryOp::Or | BinaryOp::Max => each!(out, |a, b: u8| -> u8 { (a | b).min(1) }),
                    BinaryOp::Xor => each!(out, |a, b: u8| -> u8 { a.min(1) ^ b.min(1) }),
                    BinaryOp::Equal => each!(out, |a, b: u8| -> u8 { a.min(1) ^ b.min(1) ^ 1 }),
                    BinaryOp::Less => each!(out, |a, b: u8| -> u8 { b.min(1).saturating_sub(a) }),
                    _ => each!(out, |a, b: u8| -> u8 { a.min(1).saturating_sub(b) ^ 1 }),
                }
            );
            Ok(())
        },
    )
}

#[inline(always)]
fn divisor<T: Default + PartialEq>(b: T) -> Result<T, Fault> {
    if b == T::default() { Err(Fault::DivisionByZero) } else { Ok(b) }
}

/// The low 64 bits of a power.
fn power(base: i128, exponent: i128) -> Result<u64, Fault> {
    // The reciprocal truncates to zero, unless the base is 1 or -1.
    let base = if exponent < 0 { 1 / divisor(base)? } else { base };
    let (mut square, mut bits, mut product) = (base as u64, exponent.unsigned_abs() as u64, 1u64);
    while bits > 0 {
        product = product.wrapping_mul(select_unpredictable(bits % 2 == 1, square, 1));
        (square, bits) = (square.wrapping_mul(square), bits / 2);
    }
    Ok(product)
}

/// As `x as i32`, which the compiler does not vectorise.
#[inline(always)]
fn truncated(x: f32) -> i32 {
    const LIMIT: f32 = -(i32::MIN as f32);
    let fits = x.abs() < LIMIT;
    // SAFETY: it is a number within the range of 32 bits.
    let whole = unsafe { select_unpredictable(fits, x, 0.0).to_int_unchecked() };
    select_unpredictable(x >= LIMIT, i32::MAX, select_unpredictable(x <= -LIMIT, i32::MIN, whole))
}

pub(crate) fn cast(simd: Simd, from: DType, to: DType, x: &[u8], out: &mut [u8]) {
    match (from, to) {
        _ if from == to && to != DType::Bool => return out.copy_from_slice(&x[..out.len()]),
        (DType::F32, DType::F16) => return simd.run(Halves { x, out, widens: false }),
        (DType::F16, DType::F32) => return simd.run(Halves { x, out, widens: true }),
        _ => {}
    }
    let one_by_one = |out: &mut [u8]| {
        (0..out.len() / to.size()).for_each(|at| Scalar::read(from, x, at).write(to, out, at));
    };
    macro_rules! from_type {
        ($from:ty) => {{
            macro_rules! to_type {
                ($to:ty) => {
                    each!(out, |x: $from| -> $to { x as $to })
                };
            }
            by_type!(to, to_type,
                DType::F32 => to_type!(f32),
                DType::F64 => to_type!(f64),
                DType::Bool => each!(out, |x: $from| -> u8 { (x != 0 as $from).into() }),
                _ => one_by_one(out),
            )
        }};
    }
    macro_rules! from_bool {
        ($to:ty) => {
            each!(out, |x: u8| -> $to { x.min(1) as $to })
        };
    }
    simd.run_loops(
        #[inline(always)]
        || by_type!(from, from_type,
            DType::F32 if to == DType::I32 => each!(out, |x: f32| -> i32 { truncated(x) }),
            DType::F32 if to == DType::BF16 => each!(out, |x: f32| -> bf16 { bf16::from_f32(x) }),
            DType::BF16 if to == DType::F32 => each!(out, |x: bf16| -> f32 { f32::from_bits(u32::from(x.to_bits()) << 16) }),
            DType::F32 => from_type!(f32),
            DType::F64 => from_type!(f64),
            DType::Bool => by_type!(to, from_bool,
                DType::F32 => from_bool!(f32),
                DType::F64 => from_bool!(f64),
                _ => one_by_one(out),
            ),
            _ => one_by_one(out),
        ),
    );
}

#[inline(always)]
fn select<const SIZE: usize>([condition, a, b]: [&[u8]; 3], out: &mut [u8]) {
    let choices = a.as_chunks::<SIZE>().0.iter().zip(b.as_chunks().0).zip(condition);
    for (out, ((&a, &b), &condition)) in out.as_chunks_mut().0.iter_mut().zip(choices) {
        *out = select_unpredictable(condition != 0, a, b);
    }
}

fn checked(check: Check, dtype: DType, [a, b, _]: [&[u8]; 3], out: &mut [u8]) -> Outcome {
    let (to, op) = match check {
        Check::Cast(to) => (to, None),
        Check::Binary(op) => (dtype, Some(op)),
        _ => {
            out.copy_from_slice(a);
            return finite(dtype, a, b);
        }
    };
    for at in 0..out.len() / to.size() {
        let [own, other] =
            [a, if op.is_some() { b } else { a }].map(|x| Scalar::read(dtype, x, at));
        let (own, other) = (own.to_i128(), other.to_i128());
        let value = match op {
            None => own,
            Some(BinaryOp::Add) => own + other,
            Some(BinaryOp::Sub) => own - other,
            Some(BinaryOp::Mul) => own * other,
            Some(_) => own / divisor(other)?,
        };
        Scalar::Int(value).write(to, out, at);
        if Scalar::read(to, out, at) != Scalar::Int(value) {
            return Err(Fault::Overflow { value, dtype: to });
        }
    }
    Ok(())
}

fn finite(dtype: DType, x: &[u8], excused: &[u8]) -> Outcome {
    // Every activation passes through here, and a loop that never stops early is vectorised.
    let floats = x.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).zip(excused);
    if dtype == DType::F32
        && floats.fold(true, |all, (x, &flag)| all & (x.is_finite() | (flag != 0)))
    {
        return Ok(());
    }
    for at in (0..excused.len()).filter(|&at| excused[at] == 0) {
        let value = Scalar::read(dtype, x, at).to_f64();
        if !value.is_finite() {
            return Err(Fault::NotFinite { nan: value.is_nan() });
        }
    }
    Ok(())
}
