//! Each rule of `simplify`, and where it must hold back.

use serigraph_core::DType;
use serigraph_graph::UnaryOp::{Exp, Neg};
use serigraph_graph::passes::{fold_parameters, simplify};
use serigraph_graph::{Op, ReduceOp, Weights};

use crate::expression::{Formula, graph, labels, padding, rewritten, run, single};
use crate::primitives::cases;
use crate::table::{each, gives, same, tensors};

/// The inputs, a formula, and the nodes that it simplifies to.
#[rustfmt::skip]
const RULES: &[(&str, Formula, &str)] = &[
    // Idle nodes.
    ("[2,3]", |x| x[0].reshape(&[2, 3]).broadcast(&[2, 3]).transpose(&[0, 1]), ""),
    ("[2]", |x| x[0].op(Op::Cast(DType::F32), &[]).slice(&[(0, 1, 2)]), ""),
    ("[2]; [0]", |x| x[0].join(x[1]).op(Op::Pad(vec![padding([0; 3])]), &[x[0].number(1.0)]), ""),
    ("[2,1]", |x| (x[0] * 1.0 / 1.0).pow(1.0).reduce(ReduceOp::Max, &[1]), ""),
    ("i32[2,1]", |x| (x[0] + 0.0).sum(&[1]), ""),
    ("[]", |x| x[0] + 0.0, "Constant Add"),
    ("[2,1]", |x| x[0].sum(&[1]), "Reduce"),
    ("[]", |x| 1.0 / x[0], "Constant Div"),
    ("[2,2]", |x| x[0].transpose(&[1, 0]), "Transpose"),
    ("[3]", |x| x[0].slice(&[(2, -1, 3)]), "Slice"),
    // Equal and dead nodes.
    ("[2]", |x| x[0].map(Exp) + x[0].map(Exp), "Exp Add"),
    ("[2]", |x| (x[0].map(Exp), x[0].map(Neg)).1, "Neg"),
    ("[]", |x| (x[0] * 0.0).reshape(&[1]).join((x[0] * -0.0).reshape(&[1])), "Constant Mul Reshape Constant Mul Reshape Concat"),
    // Constants.
    ("[2]", |x| x[0] + x[0].constant("1").join(x[0].constant("2")).map(Neg), "Constant Add"),
    ("[2]", |x| x[0].constant("[2,2]").matmul(x[0].constant("[2,2]")), "Constant MatMul"),
    ("[2]", |x| x[0].parameter("w", "[2]").map(Neg), "Parameter Neg"),
    // Views of views.
    ("[2,3]", |x| x[0].reshape(&[6]).reshape(&[3, 2]), "Reshape"),
    ("[2,3,4]", |x| x[0].transpose(&[1, 0, 2]).transpose(&[0, 2, 1]), "Transpose"),
    ("[2,3,4]", |x| x[0].transpose(&[1, 2, 0]).transpose(&[2, 0, 1]), ""),
    ("[1,1,2]", |x| x[0].broadcast(&[3, 1, 2]).broadcast(&[3, 4, 2]), "Broadcast"),
    ("[1,1]", |x| x[0].broadcast(&[2, 3]).reshape(&[6]).slice(&[(1, 2, 2)]), "Reshape Broadcast"),
    ("[1,2]", |x| x[0].broadcast(&[3, 2]).reshape(&[6]), "Broadcast Reshape"),
    ("[2]; [3]", |x| x[0].join(x[1]).slice(&[(2, 1, 3)]), ""),
    ("[2,2]; [3,2]", |x| x[1].join(x[0].join(x[1])).slice(&[(6, 1, 2), (1, -1, 2)]), "Slice"),
    ("[2]; [3]", |x| x[0].join(x[1]).slice(&[(1, 1, 2)]), "Concat Slice"),
    ("[2]; [3]", |x| x[0].join(x[1]).slice(&[(2, -1, 2)]), "Concat Slice"),
    // Iotas.
    ("[]", |x| x[0].iota("[3]", 0).reshape(&[1, 3]).broadcast(&[2, 3]).transpose(&[1, 0]), "Iota"),
    ("[]", |x| x[0].iota("i32[4,3]", 0).slice(&[(0, 1, 2), (2, -1, 2)]).op(Op::Cast(DType::I64), &[]), "Iota"),
    ("[]", |x| x[0].iota("[4]", 0).slice(&[(1, 1, 2)]), "Iota Slice"),
    ("[]", |x| x[0].iota("[1]", 0).broadcast(&[3]), "Iota Broadcast"),
    ("[]", |x| x[0].iota("[2,2]", 1).reshape(&[4]), "Iota Reshape"),
    ("[]", |x| x[0].iota("u8[300]", 0).op(Op::Cast(DType::I64), &[]), "Iota Cast"),
    // Work on broadcasts.
    ("[1,2]", |x| x[0].broadcast(&[3, 2]).map(Exp), "Exp Broadcast"),
    ("[2,1,1]; [1,3,1]", |x| x[0].broadcast(&[2, 3, 4]) - x[1], "Broadcast Broadcast Sub Broadcast"),
    ("[2,1]; [1,3]", |x| x[0] - x[1], "Broadcast Broadcast Sub"),
    ("i32[1]; i32[1]", |x| x[0].broadcast(&[0]) / x[1], "Broadcast Broadcast Div"),
    // Powers.
    ("[3]", |x| x[0].pow(2.0), "Mul"),
    ("[3]", |x| x[0].pow(3.0), "Mul Mul"),
    ("[]", |x| x[0].pow(2.5), "Constant Pow"),
    // Placements.
    ("[2]", |x| x[0].map(Exp).then_stage(1) + x[0].map(Exp), "Exp Exp Add"),
    ("[2,3]", |x| x[0].reshape(&[6]).then_stage(1).reshape(&[3, 2]), "Reshape Reshape"),
    ("[2]; [3]", |x| x[0].join(x[1]).then_stage(1).slice(&[(2, 1, 3)]), "Concat Slice"),
    ("[1]", |x| x[0].broadcast(&[3]).then_stage(1).map(Exp), "Broadcast Exp"),
    ("[]", |x| x[0].iota("[3]", 0).then_stage(1).reshape(&[3, 1]), "Iota"),
];

#[test]
fn each_rule_keeps_the_result_and_the_origin() {
    each(RULES, |(inputs, formula, want)| {
        let after = rewritten(inputs, *formula, simplify, 1.0)?;
        same(labels(&after).as_str(), want)?;
        same(&simplify(&after).unwrap(), &after)
    });
}

#[test]
fn folding_keeps_each_primitives_values_and_faults() {
    let cases: Vec<_> = cases().into_iter().filter(|case| !case.1.is_empty()).collect();
    each(&cases, |(op, operands, want)| {
        // Turns the inputs into parameters, and those into constants.
        let stored = serde_json::to_string(&single(op, operands).unwrap()).unwrap();
        let count = operands.split(';').count();
        let graph: serigraph_graph::Graph =
            serde_json::from_str(&stored.replacen("Input", "Parameter", count)).unwrap();
        let mut weights = Weights::new();
        for (i, operand) in tensors(operands).into_iter().enumerate() {
            weights.insert(format!("x{i}"), operand);
        }
        let constant = fold_parameters(graph.clone(), &weights, |_, _| true).unwrap();
        gives(run(&simplify(&constant).unwrap(), &[]), want)
    });
}

#[test]
fn nothing_large_is_materialised() {
    const ROWS: usize = 1 << 40;
    let rows: [Formula; 5] = [
        |x| x[0].iota("i64[1099511627776]", 0) * 2.0 + 1.0,
        |x| (x[0].constant("[1,2]").broadcast(&[ROWS, 2]) * 3.0).map(Exp).sum(&[0]),
        |x| x[0].constant("[2]").op(Op::Pad(vec![padding([ROWS, 0, 0])]), &[x[0].number(0.0)]),
        |x| x[0].iota("[3,1]", 0).broadcast(&[3, ROWS]).map(Neg),
        |x| (0..40).fold(x[0].constant("1"), |c, _| c.join(c.map(Neg))),
    ];
    each(&rows, |formula| {
        let simplified = simplify(&graph("[]", formula)).unwrap();
        let mut constants = simplified.nodes().iter().filter(|n| matches!(n.op(), Op::Constant(_)));
        same(constants.find(|node| simplified.info(node.result()).elements() > 4096), None)
    });
}

#[test]
fn a_slice_of_deeply_nested_joins_needs_no_deep_stack() {
    let nested =
        graph("[1]; [1]", |x| (0..50_000).fold(x[0], |a, _| a.join(x[1])).slice(&[(0, 1, 1)]));
    assert_eq!(labels(&simplify(&nested).unwrap()), "");
}
