//! The derivative of GELU, spelled in one place for those who build it and those who find it.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::BinaryOp::{self, Add, Mul};
use crate::UnaryOp::{self, Erf, Exp};
use crate::{Builder, Graph, GraphError, Op, Value};

enum Term {
    X,
    Of(UnaryOp, &'static Term),
    With(&'static Term, BinaryOp, f64),
    Both(&'static Term, BinaryOp, &'static Term),
}

use Term::{Both, Of, With, X};

const SHARE: Term = With(&With(&Of(Erf, &With(&X, Mul, FRAC_1_SQRT_2)), Mul, 0.5), Add, 0.5);
const BELL: Term = Of(Exp, &With(&Both(&X, Mul, &X), Mul, -0.5));
const DENSITY: Term = With(&BELL, Mul, FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
const SLOPE: Term = Both(&SHARE, Add, &Both(&X, Mul, &DENSITY));

impl Term {
    fn build(&self, b: &mut Builder, x: Value) -> Result<Value, GraphError> {
        match *self {
            X => Ok(x),
            Of(op, term) => term.build(b, x).and_then(|value| b.unary(op, value)),
            With(term, op, number) => term.build(b, x).and_then(|v| b.with_scalar(op, v, number)),
            Both(left, op, right) => {
                let (left, right) = (left.build(b, x)?, right.build(b, x)?);
                b.binary(op, left, right)
            }
        }
    }

    /// Whether `value` is this term of `x`. Its nodes' results are added to `parts`.
    fn is(&self, graph: &Graph, value: Value, x: Value, parts: &mut Vec<Value>) -> bool {
        let node = graph.producer(value);
        let found = match (self, node.op(), node.inputs()) {
            (X, ..) => return value == x,
            (Of(op, term), Op::Unary(own), &[a]) => own == op && term.is(graph, a, x, parts),
            (With(term, op, number), Op::Binary(own), &[a, b]) => {
                let same = graph.splat(b).is_some_and(|b| b.to_f64() as f32 == *number as f32);
                own == op && same && term.is(graph, a, x, parts)
            }
            (Both(left, op, right), Op::Binary(own), &[a, b]) => {
                own == op && left.is(graph, a, x, parts) && right.is(graph, b, x, parts)
            }
            _ => false,
        };
        parts.extend(found.then_some(value));
        found
    }
}

#[doc(hidden)]
impl Builder {
    pub fn gelu_slope(&mut self, x: Value) -> Result<Value, GraphError> {
        SLOPE.build(self, x)
    }
}

#[doc(hidden)]
impl Graph {
    /// If `value` is GELU's slope, to `float32`'s precision: where, and its nodes' results.
    pub fn as_gelu_slope(&self, value: Value) -> Option<(Value, Vec<Value>)> {
        let growth = *self.producer(value).inputs().get(1)?;
        let (x, mut parts) = (*self.producer(growth).inputs().first()?, Vec::new());
        SLOPE.is(self, value, x, &mut parts).then_some((x, parts))
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::{DType, TensorInfo};

    use super::*;
    use crate::passes::simplify;

    #[test]
    fn the_slope_is_found_after_simplifying_and_nothing_else_is() {
        let mut b = Builder::new();
        let x = b.input("x", TensorInfo::new(DType::F32, [2, 3]).unwrap()).unwrap();
        b.gelu_slope(x).and_then(|slope| b.output("slope", slope)).unwrap();
        let graph = simplify(&b.finish()).unwrap();
        let found = graph.nodes().iter().filter_map(|node| graph.as_gelu_slope(node.result()));
        assert_eq!(Vec::from_iter(found.map(|(x, parts)| (x, parts.len()))), [(x, 10)]);
    }
}
