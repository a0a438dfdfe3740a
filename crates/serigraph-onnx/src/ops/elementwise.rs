//! Arithmetic, comparisons, logic and casts, element by element.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, UnaryOp, Value};

use super::{Results, Table, apply, one};
use crate::error::Refusal;
use crate::file::tensor;
use crate::node::Node;
use crate::node::formula::Term;

pub(super) const TABLE: Table = &[
    ("Abs", |n| unary(n, UnaryOp::Abs)),
    ("Ceil", |n| unary(n, UnaryOp::Ceil)),
    ("Floor", |n| unary(n, UnaryOp::Floor)),
    ("Neg", |n| unary(n, UnaryOp::Neg)),
    ("Not", |n| unary(n, UnaryOp::Not)),
    ("Round", |n| unary(n, UnaryOp::Round)),
    ("Sign", |n| unary(n, UnaryOp::Sign)),
    ("Sqrt", |n| unary(n, UnaryOp::Sqrt)),
    ("Add", |n| binary(n, BinaryOp::Add)),
    ("And", |n| binary(n, BinaryOp::And)),
    ("Div", |n| binary(n, BinaryOp::Div)),
    ("Equal", |n| binary(n, BinaryOp::Equal)),
    ("Less", |n| binary(n, BinaryOp::Less)),
    ("LessOrEqual", |n| binary(n, BinaryOp::LessOrEqual)),
    ("Mul", |n| binary(n, BinaryOp::Mul)),
    ("Or", |n| binary(n, BinaryOp::Or)),
    ("Sub", |n| binary(n, BinaryOp::Sub)),
    ("Xor", |n| binary(n, BinaryOp::Xor)),
    ("Greater", |n| apply(n, |[a, b]| a.gt(b))),
    ("GreaterOrEqual", |n| apply(n, |[a, b]| a.ge(b))),
    ("Max", |n| one(combined(n, BinaryOp::Max, false))),
    ("Min", |n| one(combined(n, BinaryOp::Min, false))),
    ("Sum", |n| one(combined(n, BinaryOp::Add, false))),
    ("Mean", mean),
    ("Cast", cast),
    ("CastLike", |n| apply(n, |[x, like]| cast_to(x, like.dtype()))),
    ("Clip", clip),
    ("IsInf", is_infinite),
    ("IsNaN", |n| apply(n, |[x]| x.is_nan())),
    ("Mod", modulo),
    ("Pow", |n| apply(n, |[base, exponent]| power(base, exponent))),
    ("Reciprocal", |n| apply(n, |[x]| 1.0 / x)),
    ("Where", |n| apply(n, |[condition, a, b]| b.unless(condition, a))),
];

pub(super) fn unary(n: &mut Node<'_, '_>, op: UnaryOp) -> Results {
    apply(n, |[x]| x.unary(op))
}

pub(super) fn binary(n: &mut Node<'_, '_>, op: BinaryOp) -> Results {
    apply(n, |[a, b]| a.binary(op, b))
}

fn combined(n: &mut Node<'_, '_>, op: BinaryOp, widen: bool) -> Result<Value, Refusal> {
    let mut total = None;
    for x in n.variadic()? {
        n.spend(0)?;
        let x = if widen { n.widened(x)? } else { x };
        total = Some(total.map_or(Ok(x), |total| n.binary(op, total, x))?);
    }
    total.map_or_else(|| n.input(0), Ok)
}

fn mean(n: &mut Node<'_, '_>) -> Results {
    let (inputs, sum) = (n.variadic()?, combined(n, BinaryOp::Add, true)?);
    one(n.formula([sum], |[sum]| (sum / inputs.len() as f64).like(inputs[0])))
}

fn cast(n: &mut Node<'_, '_>) -> Results {
    let dtype = tensor::dtype(n.required("to")?.i)?;
    apply(n, |[x]| cast_to(x, dtype))
}

/// A float that 8 or 16 bits cannot hold wraps around, as in ONNX Runtime.
pub(super) fn cast_to(x: Term<'_>, dtype: DType) -> Term<'_> {
    if !(x.dtype().is_float() && dtype.is_integer() && dtype.size() <= 2) {
        return x.rounded_to(dtype);
    }
    let (wide, largest) = match x.dtype() {
        DType::F64 => (DType::I64, i64::MAX),
        _ => (DType::I32, i32::MAX.into()),
    };
    // A float that saturates is a multiple of what the type wraps at.
    let whole = x.widened().cast(wide);
    whole.unless(whole.equals(largest), 0).cast(dtype)
}

fn clip(n: &mut Node<'_, '_>) -> Results {
    let mut x = n.input(0)?;
    for (position, name, op) in [(1, "min", BinaryOp::Max), (2, "max", BinaryOp::Min)] {
        if let Some(bound) = n.optional(position) {
            x = n.binary(op, x, bound)?;
        } else if let Some(bound) = n.attribute(name) {
            x = n.with_scalar(op, x, bound.f.into())?;
        }
    }
    Ok(vec![x])
}

fn is_infinite(n: &mut Node<'_, '_>) -> Results {
    let sides = (n.flag("detect_negative", true), n.flag("detect_positive", true));
    apply(n, |[x]| match sides {
        (true, true) => x.is_infinite(),
        (true, false) => x.equals(f64::NEG_INFINITY),
        (false, true) => x.equals(f64::INFINITY),
        (false, false) => x.lt(x),
    })
}

fn modulo(n: &mut Node<'_, '_>) -> Results {
    if n.flag("fmod", false) {
        return binary(n, BinaryOp::Rem);
    }
    apply(n, |[a, b]| {
        let rest = a.modulo(b);
        // Even a zero takes the divisor's sign.
        if a.dtype().is_float() { rest.unless(rest.equals(0), b.sign() * 0.0) } else { rest }
    })
}

fn power<'s>(base: Term<'s>, exponent: Term<'s>) -> Term<'s> {
    // The base's own type may be too narrow for the exponent.
    let wide = match (base.dtype(), exponent.dtype()) {
        (own, other) if own == other => base,
        (own, _) if own.is_float() => base.widened(),
        (_, other) => base.cast(if other.is_float() { DType::F64 } else { DType::I64 }),
    };
    wide.pow(exponent.like(wide)).like(base)
}
