//! The spellings of each whole form, and near misses.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use serigraph_graph::UnaryOp::{Erf, Exp, Gelu, GeluTanh, Log, Sqrt, Tanh};
use serigraph_graph::passes::{recognize, simplify};
use serigraph_graph::{Graph, Op, Real, ReduceOp};

use crate::expression::{Formula, X, rewritten};
use crate::table::{each, same};

const ROOT_2_OVER_PI: f64 = 0.7978845608028654;
const M: &str = "f64[2,3,4]";
const WINDOWS: &str = "f64[6,2,4]; f64[6,4,5]; f64[6,5,3]; f64[2,1,5]";
const QKV: &str = "f64[2,3,4]; f64[2,4,5]; f64[2,5,2]; f64[2,3,5]";

fn shifted(x: X<'_>, axis: usize) -> X<'_> {
    x - x.reduce(ReduceOp::Max, &[axis])
}

fn shares(powers: X<'_>, axis: usize) -> X<'_> {
    powers / powers.sum(&[axis])
}

fn log_shares(shifted: X<'_>, axis: usize) -> X<'_> {
    shifted - shifted.map(Exp).sum(&[axis]).map(Log)
}

fn softmax(x: X<'_>) -> X<'_> {
    x.op(Op::Softmax { axis: 2, log: false }, &[])
}

fn root_mean_square<'a>(x: X<'a>, axes: &[usize]) -> X<'a> {
    (x.pow(2.0).mean(axes) + 0.25).map(Sqrt)
}

fn scaled<'a>(x: X<'a>, axes: &[usize]) -> X<'a> {
    x / root_mean_square(x, axes)
}

fn erf_gate(x: X<'_>) -> X<'_> {
    1.0 + (x / SQRT_2).map(Erf)
}

fn tanh_gate<'a>(x: X<'a>, cubic: X<'a>) -> X<'a> {
    (ROOT_2_OVER_PI * (x + cubic)).map(Tanh) + 1.0
}

/// Replaces the scores of the keys that lie ahead of their query.
fn hiding(scores: X<'_>) -> X<'_> {
    let [query, key] = [1, 2].map(|axis| scores.iota("i64[2,3,5]", axis));
    let ahead = query.op(Op::Binary(serigraph_graph::BinaryOp::Less), &[key]);
    ahead.op(Op::Select, &[scores.number(-3.0).reshape(&[1; 3]).broadcast(&[2, 3, 5]), scores])
}

/// The whole forms in `graph`.
pub(crate) fn wholes(graph: &Graph) -> Vec<Op> {
    let whole = |op: &Op| {
        matches!(op, Op::Softmax { .. } | Op::Normalize { .. } | Op::Attention { .. })
            || matches!(op, Op::MaskedAttention { .. } | Op::Unary(Gelu | GeluTanh))
    };
    graph.nodes().iter().map(|node| node.op().clone()).filter(whole).collect()
}

fn soft_last(x: X<'_>, axis: usize) -> X<'_> {
    x.op(Op::Softmax { axis, log: false }, &[])
}

#[rustfmt::skip]
fn spellings() -> Vec<(&'static str, Formula, Option<Op>)> {
    let soft = |axis, log| Some(Op::Softmax { axis, log });
    let norm = |axis, centered| Some(Op::Normalize { axis, epsilon: Real(0.25), centered });
    let attention = |scale| Some(Op::Attention { scale: Real(scale), guarded: false });
    let (gelu, tanh) = (|| Some(Op::Unary(Gelu)), || Some(Op::Unary(GeluTanh)));
    vec![
        (M, |x| shares(shifted(x[0], 1).map(Exp), 1), soft(1, false)),
        (M, |x| shares(shifted(x[0], 1).map(Exp), 2), None),
        (M, |x| shares(x[0].map(Exp), 1), None),
        (M, |x| shares(shifted(x[0], 1).map(Tanh), 1), None),
        (M, |x| shares((x[0] - x[0].reduce(ReduceOp::Min, &[1])).map(Exp), 1), None),
        (M, |x| shifted(x[0], 1).map(Exp) / x[0].map(Exp).sum(&[1]), None),
        (M, |x| shares(shifted(x[0], 1).then_stage(1).map(Exp), 1), None),
        (M, |x| log_shares(shifted(x[0], 2), 2), soft(2, true)),
        (M, |x| log_shares(shifted(x[0], 2), 0), None),
        (M, |x| shifted(x[0], 2) - x[0].map(Exp).sum(&[2]).map(Log), None),
        (M, |x| log_shares(shifted(x[0], 2).then_stage(1), 2), None),

        (M, |x| scaled(x[0] - x[0].mean(&[2]), &[2]), norm(2, true)),
        (M, |x| scaled(x[0] - x[0].mean(&[1, 2]), &[1, 2]), norm(1, true)),
        (M, |x| scaled(x[0], &[2]), norm(2, false)),
        (M, |x| x[0] * (1.0 / root_mean_square(x[0], &[2])), norm(2, false)),
        (M, |x| 1.0 / (0.25 + 0.25 * (x[0] * x[0]).sum(&[2])).map(Sqrt) * x[0], norm(2, false)),
        (M, |x| scaled(x[0] - x[0].mean(&[1]), &[2]), norm(2, false)),
        (M, |x| scaled((x[0] - x[0].mean(&[2])).then_stage(1), &[2]), norm(2, false)),
        (M, |x| scaled(x[0], &[1]), None),
        (M, |x| scaled(x[0], &[0, 2]), None),
        (M, |x| x[0] * (2.0 / root_mean_square(x[0], &[2])), None),
        (M, |x| x[0] / root_mean_square(x[0] - x[0].mean(&[2]), &[2]), None),
        (M, |x| x[0] / (x[0].pow(2.0).sum(&[2]) / 3.0 + 0.25).map(Sqrt), None),
        (M, |x| x[0] / (x[0].pow(2.0).mean(&[2]).map(Sqrt) + 0.25), None),
        (M, |x| x[0] / root_mean_square(x[0], &[2]).then_stage(1), None),

        (M, |x| x[0] * erf_gate(x[0]) * 0.5, gelu()),
        (M, |x| 0.5 * x[0] * erf_gate(x[0]), gelu()),
        (M, |x| erf_gate(x[0]) / 2.0 * x[0], gelu()),
        (M, |x| x[0] * (0.5 * ((x[0] * FRAC_1_SQRT_2).map(Erf) + 1.0)), gelu()),
        (M, |x| (x[0] * 0.75) * (0.5 * erf_gate(x[0] * 0.75)), gelu()),
        ("[4]", |x| x[0] * erf_gate(x[0]) * 0.5, gelu()),
        (M, |x| x[0] * erf_gate(x[0]), None),
        (M, |x| x[0] * x[0] * erf_gate(x[0]) * 0.5, None),
        (M, |x| x[0].map(Exp) * erf_gate(x[0]) * 0.5, None),
        (M, |x| x[0] * (1.0 + (x[0] / 1.41).map(Erf)) * 0.5, None),
        (M, |x| x[0] * (2.0 + (x[0] / SQRT_2).map(Erf)) * 0.5, None),
        (M, |x| x[0] * erf_gate(x[0]).then_stage(1) * 0.5, None),
        (M, |x| 0.5 * x[0] * tanh_gate(x[0], 0.044715 * x[0].pow(3.0)), tanh()),
        (M, |x| x[0] * (tanh_gate(x[0], 0.044715 * x[0] * x[0] * x[0]) * 0.5), tanh()),
        (M, |x| 0.5 * x[0] * tanh_gate(x[0], 0.044715 * x[0].pow(2.0)), None),
        (M, |x| 0.5 * x[0] * tanh_gate(x[0], 0.045 * x[0].pow(3.0)), None),

        (QKV, |x| softmax(x[0].matmul(x[1])).matmul(x[2]), attention(1.0)),
        (QKV, |x| softmax(x[0].matmul(x[1]) / 2.0 + x[3]).matmul(x[2]), attention(0.5)),
        (QKV, |x| softmax(x[3] + (x[0] * 0.5).matmul(0.25 * x[1])).matmul(x[2]), attention(0.125)),
        (QKV, |x| shares(shifted(x[0].matmul(x[1]) + x[3], 2).map(Exp), 2).matmul(x[2]), attention(1.0)),
        (QKV, |x| softmax(x[0].matmul(x[1]) + x[3] + x[3] * x[3]).matmul(x[2]), attention(1.0)),
        (WINDOWS, |x| softmax((x[0].matmul(x[1]).reshape(&[3, 2, 2, 5]) + x[3]).reshape(&[6, 2, 5])).matmul(x[2]), attention(1.0)),
        (WINDOWS, |x| softmax((x[0].matmul(x[1]).reshape(&[3, 2, 2, 5]) * x[3]).reshape(&[6, 2, 5])).matmul(x[2]), soft(2, false)),
        (QKV, |x| softmax(hiding(x[0].matmul(x[1]) + x[3])).matmul(x[2]), Some(Op::MaskedAttention { scale: Real(1.0), guarded: false })),
        (QKV, |x| softmax((x[0].matmul(x[1]) + x[3]) * 0.5).matmul(x[2]), attention(0.5)),
        (QKV, |x| softmax(hiding(x[0].matmul(x[1]) * 0.5 + x[3]) / 4.0).matmul(x[2]), Some(Op::MaskedAttention { scale: Real(0.125), guarded: false })),
        (WINDOWS, |x| softmax((x[0].matmul(x[1]) * 0.5).reshape(&[3, 2, 2, 5]) + x[3]).reshape(&[6, 2, 5]).matmul(x[2]), soft(2, false)),
        (WINDOWS, |x| soft_last((x[0].matmul(x[1]) * 0.5).reshape(&[3, 2, 2, 5]) + x[3], 3).reshape(&[6, 2, 5]).matmul(x[2]), attention(0.5)),
        (WINDOWS, |x| soft_last(x[0].matmul(x[1]).reshape(&[6, 10]), 1).reshape(&[6, 2, 5]).matmul(x[2]), soft(1, false)),
        ("f64[2,3,4]; f64[1,4,5]; f64[2,5,2]", |x| softmax(x[0].matmul((x[1] * 0.5).broadcast(&[2, 4, 5]))).matmul(x[2]), attention(0.5)),
        (QKV, |x| softmax(x[0].matmul(x[1]) * x[3]).matmul(x[2]), soft(2, false)),
        (QKV, |x| softmax((x[0] * 1e200).matmul(x[1] * 1e200) * 0.0).matmul(x[2]), soft(2, false)),
        (QKV, |x| x[0].matmul(x[1]).op(Op::Softmax { axis: 1, log: false }, &[]).matmul(x[2]), soft(1, false)),
        (QKV, |x| softmax(x[0].matmul(x[1])).matmul(x[2]) + softmax(x[0].matmul(x[1])).sum(&[2]), soft(2, false)),
        (QKV, |x| softmax(x[0].matmul(x[1])).matmul(x[2]) + x[0].matmul(x[1]).sum(&[2]), soft(2, false)),
        (QKV, |x| softmax(x[0].matmul(x[1]).then_stage(1)).matmul(x[2]), soft(2, false)),
        ("f64[2,3,4]; f64[4,5]; f64[2,5,2]", |x| softmax(x[0].matmul(x[1])).matmul(x[2]), soft(2, false)),
    ]
}

#[test]
fn forms_are_recognised_exactly_where_they_hold() {
    each(&spellings(), |(inputs, formula, whole)| {
        let after = rewritten(inputs, *formula, |graph| recognize(simplify(graph)?), 64.0)?;
        same(wholes(&after).as_slice(), whole.as_slice())
    });
}

#[test]
fn a_flattened_layer_gets_its_leading_axes_back() {
    const LAYER: &str = "f64[6,4]; f64[4,5]; f64[5]; f64[6,1]";
    #[rustfmt::skip]
    let rows: [(Formula, &[usize]); 7] = [
        (|x| x[0].matmul(x[1]).reshape(&[2, 3, 5]), &[2, 3, 5]),
        (|x| (x[0].matmul(x[1]) + x[2]).reshape(&[3, 1, 2, 5]), &[3, 1, 2, 5]),
        (|x| (x[0].matmul(x[1]) + x[3]).reshape(&[2, 3, 5]), &[6, 5]),
        (|x| (x[0].matmul(x[1]) * x[2]).reshape(&[2, 3, 5]), &[6, 5]),
        (|x| x[0].matmul(x[1]).reshape(&[2, 5, 3]), &[6, 5]),
        (|x| x[0].matmul(x[1]).then_stage(1).reshape(&[2, 3, 5]), &[6, 5]),
        (|x| x[0].matmul(x[1]).reshape(&[2, 3, 5]) + x[0].matmul(x[1]).sum(&[0]), &[6, 5]),
    ];
    each(&rows, |&(formula, shape)| {
        let after = rewritten(LAYER, formula, |graph| recognize(simplify(graph)?), 0.0)?;
        let products = after.nodes().iter().filter(|node| *node.op() == Op::MatMul);
        same(Vec::from_iter(products.map(|node| after.shape(node.result()))), vec![shape])
    });
}
