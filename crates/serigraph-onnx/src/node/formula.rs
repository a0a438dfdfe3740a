//! Arithmetic on a graph's values, written as it is on paper.

use std::cell::{OnceCell, RefCell};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Rem, Sub};

use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, Builder, GraphError, Op, ReduceOp, UnaryOp, Value};

use crate::error::Refusal;
use crate::node::Node;

/// The builder while a formula is written. After the first fault, nothing more is built.
struct Sheet {
    builder: RefCell<Builder>,
    fault: OnceCell<GraphError>,
}

/// A value within a formula. Operands broadcast as in NumPy, and a number takes the element type
/// of the term beside it.
#[derive(Clone, Copy)]
pub(crate) struct Term<'s> {
    sheet: &'s Sheet,
    value: Value,
}

impl Node<'_, '_> {
    pub(crate) fn formulas<const N: usize, const M: usize>(
        &mut self,
        values: [Value; N],
        write: impl for<'s> FnOnce([Term<'s>; N]) -> [Term<'s>; M],
    ) -> Result<[Value; M], Refusal> {
        let builder = RefCell::new(std::mem::take(&mut **self));
        let sheet = Sheet { builder, fault: OnceCell::new() };
        let results = write(values.map(|value| Term { sheet: &sheet, value })).map(|t| t.value);
        **self = sheet.builder.into_inner();
        sheet.fault.into_inner().map_or(Ok(results), |fault| Err(fault.into()))
    }

    pub(crate) fn formula<const N: usize>(
        &mut self,
        values: [Value; N],
        write: impl for<'s> FnOnce([Term<'s>; N]) -> Term<'s>,
    ) -> Result<Value, Refusal> {
        Ok(self.formulas(values, |terms| [write(terms)])?[0])
    }

    /// A formula that is worked in at least float32, and then given the first value's type.
    pub(crate) fn precise<const N: usize>(
        &mut self,
        values: [Value; N],
        write: impl for<'s> FnOnce([Term<'s>; N]) -> Term<'s>,
    ) -> Result<Value, Refusal> {
        self.formula(values, |terms| write(terms.map(Term::widened)).like(terms[0]))
    }
}

pub(crate) trait Operand<'s>: Copy {
    fn beside(self, other: Term<'s>) -> Term<'s>;
}

impl<'s> Operand<'s> for Term<'s> {
    fn beside(self, _: Term<'s>) -> Term<'s> {
        self
    }
}

impl<'s> Operand<'s> for Value {
    fn beside(self, other: Term<'s>) -> Term<'s> {
        Term { value: self, ..other }
    }
}

impl<'s> Operand<'s> for f64 {
    fn beside(self, other: Term<'s>) -> Term<'s> {
        other.number(Scalar::Float(self))
    }
}

impl<'s> Operand<'s> for i64 {
    fn beside(self, other: Term<'s>) -> Term<'s> {
        other.number(Scalar::Int(self.into()))
    }
}

macro_rules! methods {
    (unary: $($unary:ident $unary_op:ident),*; binary: $($binary:ident $binary_op:ident),*) => {
        $(pub(crate) fn $unary(self) -> Self {
            self.unary(UnaryOp::$unary_op)
        })*
        $(pub(crate) fn $binary(self, other: impl Operand<'s>) -> Self {
            self.binary(BinaryOp::$binary_op, other)
        })*
    };
}

impl<'s> Term<'s> {
    methods! {
        unary: abs Abs, cos Cos, exp Exp, floor Floor, log Log, round Round, sigmoid Sigmoid,
            sign Sign, sin Sin, sqrt Sqrt, tanh Tanh;
        binary: equals Equal, le LessOrEqual, lt Less, max Max, min Min, pow Pow
    }

    fn then(self, step: impl FnOnce(&mut Builder, Value) -> Result<Value, GraphError>) -> Self {
        if self.sheet.fault.get().is_none() {
            match step(&mut self.sheet.builder.borrow_mut(), self.value) {
                Ok(value) => return Self { value, ..self },
                Err(fault) => _ = self.sheet.fault.set(fault),
            }
        }
        self
    }

    fn number(self, number: Scalar) -> Self {
        self.then(|b, x| b.literal(b.graph().info(x).dtype(), number))
    }

    pub(crate) fn dtype(self) -> DType {
        self.sheet.builder.borrow().graph().info(self.value).dtype()
    }

    pub(crate) fn unary(self, op: UnaryOp) -> Self {
        self.then(|b, x| b.unary(op, x))
    }

    pub(crate) fn binary(self, op: BinaryOp, other: impl Operand<'s>) -> Self {
        let other = other.beside(self).value;
        self.then(|b, x| b.binary(op, x, other))
    }

    pub(crate) fn gt(self, other: impl Operand<'s>) -> Self {
        other.beside(self).lt(self)
    }

    pub(crate) fn ge(self, other: impl Operand<'s>) -> Self {
        other.beside(self).le(self)
    }

    pub(crate) fn is_nan(self) -> Self {
        !self.equals(self)
    }

    pub(crate) fn is_infinite(self) -> Self {
        self.abs().equals(f64::INFINITY)
    }

    pub(crate) fn clamp(self, low: impl Operand<'s>, high: impl Operand<'s>) -> Self {
        self.max(low).min(high)
    }

    /// `other` where `condition` holds, and this elsewhere.
    pub(crate) fn unless(self, condition: Self, other: impl Operand<'s>) -> Self {
        let other = other.beside(self).value;
        self.then(|b, x| b.elementwise(Op::Select, &[condition.value, other, x]))
    }

    /// The remainder that has the divisor's sign.
    pub(crate) fn modulo(self, divisor: impl Operand<'s>) -> Self {
        let divisor = divisor.beside(self);
        let rest = self % divisor;
        rest.unless(rest.lt(0) & divisor.gt(0) | rest.gt(0) & divisor.lt(0), rest + divisor)
    }

    /// As `dtype`, though a backend may keep more than 16 bits of it.
    pub(crate) fn cast(self, dtype: DType) -> Self {
        self.then(|b, x| b.converted(x, dtype))
    }

    /// As `dtype` on every backend, because the model asks for it.
    pub(crate) fn rounded_to(self, dtype: DType) -> Self {
        self.then(|b, x| b.cast(x, dtype))
    }

    pub(crate) fn like(self, other: impl Operand<'s>) -> Self {
        self.cast(other.beside(self).dtype())
    }

    pub(crate) fn widened(self) -> Self {
        self.then(Builder::widened)
    }

    /// A float of at least 32 bits. An integer becomes float64.
    pub(crate) fn real(self) -> Self {
        if self.dtype().is_float() { self.widened() } else { self.cast(DType::F64) }
    }

    pub(crate) fn reshape(self, shape: &[usize]) -> Self {
        self.then(|b, x| b.reshape(x, shape))
    }

    /// Reduces each of the ascending `axes` to size 1. With none, it changes nothing.
    pub(crate) fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self {
        if axes.is_empty() { self } else { self.then(|b, x| b.reduce(op, x, axes)) }
    }

    pub(crate) fn sum(self, axes: &[usize]) -> Self {
        self.reduce(ReduceOp::Sum, axes)
    }

    pub(crate) fn mean(self, axes: &[usize]) -> Self {
        if axes.is_empty() { self } else { self.then(|b, x| b.mean(x, axes)) }
    }

    /// This less its mean, and exactly zero where it is flat.
    pub(crate) fn centered(self, axes: &[usize]) -> Self {
        self.then(|b, x| b.centered(x, axes))
    }

    pub(crate) fn matmul(self, other: impl Operand<'s>) -> Self {
        let other = other.beside(self).value;
        self.then(|b, x| b.push(Op::MatMul, &[x, other]))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'s, Other: Operand<'s>> $trait<Other> for Term<'s> {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }

        impl<'s> $trait<Term<'s>> for f64 {
            type Output = Term<'s>;

            fn $method(self, other: Term<'s>) -> Term<'s> {
                self.beside(other).binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And,
    BitOr bitor Or
);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
