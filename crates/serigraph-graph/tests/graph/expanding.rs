//! Whole forms and loops, spelled out.

use serigraph_core::{DType, Tensor};
use serigraph_graph::UnaryOp::{Exp, Neg};
use serigraph_graph::passes::{expand, recognize, simplify};
use serigraph_graph::{Graph, Op, Origin, Primitive, Real};

use crate::expression::{equivalent, fibonacci, graph, labels, run, single, staged};
use crate::primitives::cases;
use crate::recognizing::wholes;
use crate::table::{each, gives, refused, same, tensors};

fn spelled(graph: &Graph) -> Graph {
    expand(graph, &|_| false).unwrap()
}

#[test]
fn an_expansion_equals_its_form_and_is_recognised_again() {
    let normalize = |axis, centered| Op::Normalize { axis, epsilon: Real(0.125), centered };
    let attention = |scale| Op::Attention { scale: Real(scale), guarded: false };
    let rows = [
        (Op::Softmax { axis: 0, log: false }, "T[3,4]"),
        (Op::Softmax { axis: 1, log: true }, "T[3,4]"),
        (normalize(1, true), "T[2,3,4]"),
        (normalize(1, true), "T[1,5]"),
        (normalize(2, false), "T[2,3,4]"),
        (attention(1.0), "T[3,4]; T[5,4]; T[5,2]"),
        (Op::Attention { scale: Real(0.5), guarded: true }, "T[3,4]; T[5,4]; T[5,2]; T[3,5]"),
        (attention(0.375), "T[2,3,4]; T[2,5,4]; T[2,5,2]; T[2,3,5]"),
    ];
    each(&rows, |(op, inputs)| {
        ["f16", "bf16", "f32", "f64"].iter().try_for_each(|dtype| {
            let inputs = inputs.replace('T', dtype);
            let whole = graph(&inputs, |x| x[0].then_stage(1).op(op.clone(), &x[1..]));
            let parts = spelled(&whole);
            same(wholes(&parts), vec![])?;
            equivalent(&whole, &parts, 64.0)?;
            same(
                parts.nodes()[parts.inputs().len()..].iter().find(|n| *n.origin() != staged(1)),
                None,
            )?;
            let again = recognize(simplify(&parts).unwrap()).unwrap();
            // A 16-bit form comes back in float32, between casts.
            if dtype.ends_with("16") {
                same(wholes(&again), wholes(&whole))
            } else {
                same(again, whole)
            }
        })
    });
}

#[test]
fn expansions_give_the_worked_values() {
    // A logarithm of 1 plus a tiny sum is only as good as that sum's rounding.
    let rows: Vec<_> = cases().into_iter().filter(|case| case.1 != "f64 0 -40").collect();
    let overflowing = (
        Op::Attention { scale: Real(1e-3), guarded: true },
        "f16[1,1] 300; f16[2,1] 300 300; f16[2,1]",
        "f16[1,1] 1.5",
    );
    each(&[rows, vec![overflowing]].concat(), |(op, operands, want)| {
        gives(run(&spelled(&single(op, operands).unwrap()), &tensors(operands)), want)
    });
    let softmax = Op::Softmax { axis: 0, log: false };
    let long = graph("f16[1]", |x| x[0].broadcast(&[1 << 16]).op(softmax, &[]));
    equivalent(&long, &spelled(&long), 0.0).unwrap();
}

#[test]
fn a_quantised_product_expands_exactly_and_to_a_bounded_size_at_any_depth() {
    let product = |depth: usize| {
        let operands = format!("u8[1,{depth}]; u8[{depth},1]; u8[1,1]; u8[1,1]");
        spelled(&single(&Op::QuantizedMatMul(DType::I32), &operands).unwrap())
    };
    // One float sum would round the first, and the second is too deep to be cut into parts.
    for depth in [1001, 270_001] {
        let [a, b] =
            [[1, depth], [depth, 1]].map(|shape| Tensor::new(shape, vec![255u8; depth]).unwrap());
        let inputs = [vec![a, b], tensors("u8[1,1] 0; u8[1,1] 2")].concat();
        let sum = (depth as i32).wrapping_mul(255 * 253);
        assert_eq!(run(&product(depth), &inputs).unwrap()[0].as_slice::<i32>().unwrap(), [sum]);
    }
    assert!(product(1 << 40).nodes().len() < 20);
}

#[test]
fn only_declined_primitives_are_expanded() {
    let body = graph("i64[]; [2,2]", |x| {
        x[1].op(Op::Attention { scale: Real(1.0), guarded: false }, &[x[1], x[1]])
    });
    let inner = Op::Loop { trips: 2, body: body.into() };
    let body = graph("i64[]; [2,2]", |x| x[1].op(inner, &[]).map(Neg)).into();
    let nested = single(&Op::Loop { trips: 3, body }, "[2,2]").unwrap();
    let rows: [(&[Primitive], &str, usize); 5] = [
        (Primitive::ALL, "\"Attention\"", 1),
        (&[Primitive::Attention], "\"Attention\"", 6),
        (&[Primitive::Softmax], "\"Softmax\"", 6),
        (&[Primitive::Loop], "\"Exp\"", 1),
        (&[], "\"Exp\"", 6),
    ];
    each(&rows, |&(kept, word, count)| {
        let expanded = expand(&nested, &|primitive| kept.contains(&primitive)).unwrap();
        same(serde_json::to_string(&expanded).unwrap().matches(word).count(), count)?;
        equivalent(&nested, &expanded, 64.0)
    });
}

#[test]
fn unrolled_nodes_take_from_the_loop_what_they_leave_unset() {
    let body = graph("i64[]; [2]", |x| x[1].map(Exp).then_stage(2).map(Neg)).into();
    let mut outer = staged(1);
    outer.placement.device = Some(4);
    let looped = graph("[2]", |x| {
        x[0].with(|b| {
            b.set_origin(outer.clone());
            b.push(Op::Loop { trips: 1, body }, &[x[0].1])
        })
    });
    let unrolled = spelled(&looped);
    let mut inner = staged(2);
    inner.placement.device = Some(4);
    assert_eq!(labels(&unrolled), "Constant Exp Neg");
    let origins: Vec<&Origin> = unrolled.nodes()[1..].iter().map(|node| node.origin()).collect();
    assert_eq!(origins, [&outer, &outer, &inner]);
}

#[test]
fn an_endless_loop_is_not_unrolled() {
    let endless = single(&fibonacci(usize::MAX), "i64[]; i64[]; i64[]").unwrap();
    refused(expand(&endless, &|_| false), "use fewer trips").unwrap();
}
