//! What becomes of an error in a graph's first input.

use serigraph_core::DType;
use serigraph_graph::passes::Sensitivity::{self, Blended, Magnified, Shown};
use serigraph_graph::passes::sensitivities;
use serigraph_graph::{BinaryOp, Op, Origin, Real, UnaryOp};

use crate::expression::{Formula, X, graph};
use crate::table::{each, same};

fn with<'a>(op: BinaryOp, x: X<'a>, number: f64) -> X<'a> {
    let number = x.number(number);
    x.with(|b| b.binary(op, x.1, number.1))
}

/// `low` where `x` is below `edge`, and `x` elsewhere.
fn below<'a>(x: X<'a>, edge: f64, low: X<'a>) -> X<'a> {
    let is_below = with(BinaryOp::Less, x, edge);
    x.with(|b| b.elementwise(Op::Select, &[is_below.1, low.1, x.1]))
}

fn named<'a>(x: X<'a>, name: &str) -> X<'a> {
    x.with(|b| {
        b.set_origin(Origin::new(name, Default::default()));
        Ok(x.1)
    })
}

#[test]
fn only_listed_readers_keep_an_error_small() {
    const NORMALIZE: Op = Op::Normalize { axis: 1, epsilon: Real(1e-5), centered: true };
    let rows: &[(Formula, Sensitivity)] = &[
        (|x| x[0], Shown),
        (|x| with(BinaryOp::Max, x[0] * 2.0 + x[1], 0.0).transpose(&[1, 0]), Shown),
        (|x| with(BinaryOp::Max, x[0], 0.0).matmul(x[1]), Blended),
        (|x| x[0].mean(&[1]).op(Op::Softmax { axis: 0, log: false }, &[]), Blended),
        (|x| x[0].matmul(x[1]) + x[0], Shown),
        (|x| (x[0] * x[0].map(UnaryOp::Sigmoid)).sum(&[1]), Blended),
        (|x| (x[0] * with(BinaryOp::Min, with(BinaryOp::Max, x[0], 0.0), 6.0)).sum(&[1]), Blended),
        (|x| (x[0] * with(BinaryOp::Max, x[1], 0.0)).sum(&[1]), Magnified),
        (|x| (x[0] * (1.0 / x[1])).sum(&[1]), Magnified),
        (|x| (x[0] / x[1]).sum(&[1]), Magnified),
        (|x| below(x[0], 0.0, x[0] * 0.1).sum(&[1]), Blended),
        (|x| below(x[0], 1.0, x[0] * 0.1).sum(&[1]), Magnified),
        (|x| below(x[0], 0.0, x[1]).sum(&[1]), Magnified),
        (|x| with(BinaryOp::Less, x[0].sum(&[1]), 0.0), Magnified),
        (|x| with(BinaryOp::Less, x[0], 0.0).op(Op::Cast(DType::F32), &[]).sum(&[1]), Magnified),
        (|x| x[0].matmul(x[1]).map(UnaryOp::Sign).sum(&[1]), Magnified),
        (|x| x[0].sum(&[1]).map(UnaryOp::Sqrt), Magnified),
        (|x| x[0].sum(&[1]).op(Op::Cast(DType::I32), &[]), Magnified),
        (|x| x[0].op(NORMALIZE, &[]).sum(&[1]), Magnified),
        (|x| below(named(x[0], "relu (gradient)"), 0.0, x[1]), Blended),
        (|x| x[0].op(Op::GeluSlope, &[]), Blended),
    ];
    each(rows, |&(formula, want)| same(sensitivities(&graph("[2,2]; [2,2]", formula))[0], want));
}
