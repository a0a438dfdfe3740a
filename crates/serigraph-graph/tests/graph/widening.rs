//! 16-bit floats are rounded for outputs and casts, and nowhere between.

use serigraph_core::DType;
use serigraph_graph::passes::{recognize, simplify, widen};
use serigraph_graph::{Op, UnaryOp};

use crate::expression::{Formula, graph, labels, run};
use crate::table::{each, gives, tensors};

/// 2048 + 1 is no float16, so each formula gives 0 if that sum is rounded, and 1 if it is not.
#[test]
fn only_casts_round_on_the_way() {
    let rows: [(Formula, &str); 4] = [
        (|x| x[0] + 1.0 - x[0], "f16 1"),
        (|x| (x[0] + 1.0).reshape(&[1, 1]).transpose(&[1, 0]).reshape(&[1]) - x[0], "f16 1"),
        (|x| (x[0] + 1.0).op(Op::Cast(DType::F32), &[]) - 2048.0, "1"),
        (
            |x| (x[0] + 1.0).op(Op::Cast(DType::F32), &[]).op(Op::Cast(DType::F16), &[]) - x[0],
            "f16 0",
        ),
    ];
    each(&rows, |&(formula, want)| {
        gives(run(&widen(graph("f16[1]", formula)).unwrap(), &tensors("f16 2048")), want)
    });
}

#[test]
fn a_conversion_rounds_only_where_floats_are_not_widened() {
    let mean = graph("f16[2]", |x| x[0].mean(&[0]) - x[0]);
    let inputs = tensors("f16 2048 2050");
    gives(run(&mean, &inputs), "f16 0 -2").unwrap();
    gives(run(&widen(mean).unwrap(), &inputs), "f16 1 -1").unwrap();
}

#[test]
fn a_widened_gelu_is_known_by_its_rounded_constants() {
    let gelu: Formula = |x| x[0] * ((x[0] / 2f64.sqrt()).map(UnaryOp::Erf) + 1.0) * 0.5;
    for input in ["f16[3]", "bf16[3]"] {
        let widened = simplify(&widen(graph(input, gelu)).unwrap()).unwrap();
        assert_eq!(labels(&recognize(widened.clone()).unwrap()), "Cast Gelu Cast");
    }
}

#[test]
fn a_normalisation_is_known_through_the_conversions_of_its_means() {
    let norm = graph("f16[2,3]", |x| {
        let deviation = x[0] - x[0].mean(&[1]);
        deviation / ((deviation * deviation).mean(&[1]) + 0.25).map(UnaryOp::Sqrt)
    });
    assert_eq!(labels(&recognize(simplify(&norm).unwrap()).unwrap()), "Normalize");
}

#[test]
fn a_table_is_gathered_from_before_it_is_converted() {
    let lookup = graph("bf16[9,2]; i64[3]", |x| x[0].op(Op::Gather { axis: 0 }, &[x[1]]) * 2.0);
    let widened = widen(lookup).unwrap();
    let dtype = |label| {
        let node = widened.nodes().iter().find(|node| node.op().label() == label).unwrap();
        widened.info(node.result()).dtype()
    };
    assert_eq!(["Gather", "Mul"].map(dtype), [DType::BF16, DType::F32]);
}
