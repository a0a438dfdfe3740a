//! Seeded random graphs, in which values and weights have many readers, in several stages.

use serigraph_core::DType;
use serigraph_graph::BinaryOp::{Add, Less, Max, Mul, Sub};
use serigraph_graph::UnaryOp::{Abs, Erf, Gelu, GeluTanh, Neg, Sigmoid, Sin, Tanh};
use serigraph_graph::passes::simplify;
use serigraph_graph::{Op, Origin, Placement, Real, ReduceOp, SliceAxis, Value};

use crate::case::{Built, Case, CaseBuilder, compare};
use crate::settings::{assert_runs_in_order, variants};

const SHAPE: [usize; 2] = [3, 3];

/// A value of [`SHAPE`], made from some of `values`.
fn step(d: &mut CaseBuilder, values: &[Value]) -> Built {
    let (x, flag, axis) =
        (values[d.rng.usize(values.len() - 3..values.len())], d.rng.bool(), d.rng.usize(..2));
    let [y, z] = [(); 2].map(|()| values[d.rng.usize(..values.len())]);
    match d.rng.usize(..14) {
        0 => d.b.unary(d.rng.choice([Erf, Gelu, GeluTanh, Neg, Sigmoid, Sin, Tanh]).unwrap(), x),
        1 | 2 => d.b.binary(d.rng.choice([Add, Sub, Mul]).unwrap(), x, y),
        3 => d.b.push(Op::MatMul, &[x, y]).and_then(|product| d.b.unary(Tanh, product)),
        4 => d.b.transpose_matrices(x),
        5 => d.b.push(Op::Softmax { axis, log: flag }, &[x]),
        6 => d.b.push(Op::Normalize { axis, epsilon: Real(0.2), centered: flag }, &[x]),
        7 => d.b.push(Op::Attention { scale: Real(0.7), guarded: flag }, &[y, z, x, y][..3 + axis]),
        8 => {
            let line =
                d.b.reduce(if flag { ReduceOp::Sum } else { ReduceOp::Product }, x, &[axis])?;
            d.b.broadcast(line, &SHAPE)
        }
        9 => {
            let head = d.b.slice_axis(x, axis, SliceAxis::range(1, 2))?;
            let tail = d.b.slice_axis(y, axis, SliceAxis::range(2 * usize::from(flag), 1))?;
            d.b.push(Op::Concat { axis }, &[head, tail])
        }
        10 => {
            let picks = d.indices(&[3], &[2.0, -1.0, 0.0]);
            d.b.push(Op::Gather { axis }, &[y, picks])
        }
        11 => {
            let chooses = d.b.with_scalar(Less, z, 0.123)?;
            d.b.push(Op::Select, &[chooses, x, y])
        }
        12 => {
            let shifted = d.b.with_scalar(Add, x, 0.321)?;
            if flag { d.b.with_scalar(Max, shifted, 0.0) } else { d.b.unary(Abs, shifted) }
        }
        // Another node for a weight that has one already.
        _ => d.b.push(d.b.graph().producer(values[axis]).op().clone(), &[]),
    }
}

fn random_case(seed: u64) -> Case {
    let mut d = CaseBuilder::new(DType::F64, seed);
    let (mut placement, mut values) = (Placement::default(), Vec::new());
    for stage in 0..d.rng.u32(1..4) {
        (placement.stage, placement.device) = (Some(stage), Some(stage % 2));
        d.b.set_origin(Origin::new(format!("stage {stage}"), placement));
        if stage == 0 {
            values = vec![d.weight(&SHAPE), d.weight(&SHAPE), d.input(&SHAPE)];
        }
        for _ in 0..d.rng.usize(2..10) {
            values.push(step(&mut d, &values).unwrap());
        }
    }
    let last = values.iter().rev().take(3).copied();
    let sum = last.reduce(|sum, value| d.b.binary(Add, sum, value).unwrap());
    d.weigh(sum.unwrap())
}

#[test]
fn random_graphs_agree_with_central_differences_under_any_settings() {
    for seed in 0..200 {
        let (case, mut rng) = (random_case(seed), fastrand::Rng::with_seed(seed));
        let expected = case.differences();
        for settings in rng.choose_multiple(variants(&case), 4) {
            let outcome = compare(&case.gradients(&settings), &expected, 1e-6);
            assert_eq!(outcome, Ok(()), "seed {seed}, {settings:?}");
            let graph = simplify(&case.differentiate(&settings).graph).unwrap();
            assert_runs_in_order(&graph);
        }
    }
}
