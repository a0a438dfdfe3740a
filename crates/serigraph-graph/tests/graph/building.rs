//! The builder's own rules, stored graphs, weights and costs.

use serigraph_graph::passes::{expand, fold_parameters, prune, recognize, simplify, subgraph};
use serigraph_graph::{
    BinaryOp, Builder, Graph, GraphError, Op, Real, SharedBytes, SliceAxis, Value, Weight, Window,
};

use crate::expression::{
    Formula, fibonacci, graph, labels, run, single, staged, weights, with_inputs,
};
use crate::primitives::cases;
use crate::table::{each, gives, info, refused, same, tensor, tensors};

/// `w` is updated to `w + x0`, which is also the output `y`.
fn training_step() -> (Builder, Value) {
    let (mut builder, x) = with_inputs("[2]");
    builder.set_origin(staged(1));
    let w = builder.push(Op::Parameter { name: "w".into(), info: info("[2]") }, &[]).unwrap();
    let next = builder.binary(BinaryOp::Add, w, x[0]).unwrap();
    builder.update("y", next, "w").unwrap();
    (builder, next)
}

#[test]
fn a_refusal_names_its_cause_and_changes_nothing() {
    type Attempt = fn(&mut Builder, Value) -> Result<(), GraphError>;
    fn parameter(b: &mut Builder, name: &str, text: &str) -> Result<(), GraphError> {
        b.push(Op::Parameter { name: name.into(), info: info(text) }, &[]).map(drop)
    }
    fn foreign() -> Value {
        with_inputs("[];[];[];[];[];[]").1[5]
    }
    let rows: [(Attempt, &str); 10] = [
        (|b, x| b.push(Op::MatMul, &[x, x]).map(drop), "node `stage1`: MatMul cannot take"),
        (|b, x| b.slice_axis(x, 1, SliceAxis::range(0, 1)).map(drop), "no such axis"),
        (|b, x| b.binary(BinaryOp::Add, x, foreign()).map(drop), "another graph"),
        (|b, _| b.output("z", foreign()), "another graph"),
        (|b, _| b.input("x0", info("[1]")).map(drop), "named `x0`"),
        (|b, x| b.update("y", x, "v"), "named `y`"),
        (|b, _| parameter(b, "w", "[3]"), "parameter `w` is declared with two types"),
        (|b, x| b.update("z", x, "unknown"), "output `z`"),
        (|b, x| b.update("z", x, "w"), "only update"),
        (|b, x| b.update("z", x, "long"), "own type and shape"),
    ];
    each(&rows, |(attempt, words)| {
        let (mut builder, x) = training_step();
        parameter(&mut builder, "v", "[2]").and(parameter(&mut builder, "long", "[3]")).unwrap();
        let before = builder.graph().clone();
        refused(attempt(&mut builder, x), words)?;
        same(builder.graph(), &before)?;
        same(builder.update("z", x, "v"), Ok(()))
    });
}

#[test]
fn compositions_give_the_worked_values() {
    let rows: [(&str, Formula, &str); 5] = [
        ("[2,1]; 10 20 30", |x| x[0] + x[1], "[2,3] 11 21 31 12 22 32"),
        ("[0,1]; 10 20", |x| x[0] + x[1], "[0,2]"),
        ("f16 60000 60000", |x| x[0].mean(&[0]), "f16 60000"),
        ("f16 3", |x| x[0].broadcast(&[70000]).mean(&[0]), "f16 3"),
        ("i8 100", |x| x[0].broadcast(&[200]).mean(&[0]), "i8 100"),
    ];
    each(&rows, |(inputs, formula, want)| {
        gives(run(&graph(inputs, formula), &tensors(inputs)), want)
    });
    let (mut builder, x) = with_inputs("[2]; [3]");
    refused(builder.binary(BinaryOp::Add, x[0], x[1]), "do not broadcast").unwrap();
}

#[test]
fn updates_survive_every_pass() {
    let (mut builder, next) = training_step();
    // Nothing reads `v`, yet it must stay for its update.
    builder.push(Op::Parameter { name: "v".into(), info: info("[2]") }, &[]).unwrap();
    builder.update("z", next, "v").unwrap();
    let graph = builder.finish();
    let folded = fold_parameters(graph.clone(), &weights(), |_, _| true);
    let passed = [
        Ok(prune(graph.clone())),
        simplify(&graph),
        recognize(graph.clone()),
        expand(&graph, &|_| false),
    ];
    each(&[&passed[..], &[folded]].concat(), |result| same(result.as_ref(), Ok(&graph)));
    gives(run(&training_step().0.finish(), &tensors("1 2")), "8 10").unwrap();
}

#[test]
fn only_chosen_parameters_are_folded() {
    let graph = graph("[2]", |x| x[0].then_stage(2).parameter("w", "[2]") * x[0]);
    let fold = |name: &str| fold_parameters(graph.clone(), &weights(), |id, _| id.as_str() == name);
    assert_eq!(fold("other").unwrap(), graph);
    let folded = fold("w").unwrap();
    assert_eq!(
        (labels(&folded).as_str(), folded.nodes()[1].origin()),
        ("Constant Mul", &staged(2))
    );
    gives(run(&folded, &tensors("1 2")), "7 16").unwrap();
    refused(fold_parameters(graph.clone(), &Default::default(), |_, _| true), "no weight `w`")
        .unwrap();
}

#[test]
fn a_subgraph_has_only_what_its_value_needs() {
    let whole = single(&fibonacci(3), "i64[]; i64[]; i64[]").unwrap();
    let second = subgraph(&whole, whole.outputs()[1].value).unwrap();
    gives(run(&second, &tensors("i64[] 1; i64[] 1; i64[] 10")), "i64[] 35").unwrap();
    let part = |graph: Graph| subgraph(&graph, graph.outputs()[0].value).unwrap();
    let placed = graph("[2]; [3]", |x| (x[1] * x[1], x[0].then_stage(1) + x[0]).1);
    assert_eq!(part(placed), part(graph("[2]", |x| x[0] + x[0])));
}

#[test]
fn graphs_round_trip() {
    let graphs = cases().into_iter().map(|(op, operands, _)| single(&op, operands).unwrap());
    each(&graphs.chain([training_step().0.finish()]).collect::<Vec<_>>(), |graph| {
        same(&postcard::from_bytes::<Graph>(&postcard::to_stdvec(graph).unwrap()).unwrap(), graph)?;
        same(&serde_json::from_value::<Graph>(serde_json::to_value(graph).unwrap()).unwrap(), graph)
    });
}

#[test]
fn a_corrupt_graph_is_an_error() {
    let text = serde_json::to_string(&training_step().0.finish()).unwrap();
    let rows = [
        ("[1,0]", "[1,2]", "another graph"),
        ("[1,0]", "[1]", "wrong number"),
        ("\"value\":2", "\"value\":3", "another graph"),
        ("\"Add\"", "\"Xor\"", "booleans or integers"),
        ("\"updates\":\"w\"", "\"updates\":\"x0\"", "output `y`"),
        ("\"shape\":[2]", "\"shape\":[18446744073709551615]", "too large"),
    ];
    each(&rows, |(old, new, words)| {
        refused(serde_json::from_str::<Graph>(&text.replace(old, new)), words)
    });

    each(&cases(), |(op, operands, _)| {
        let bytes = postcard::to_stdvec(&single(op, operands).unwrap()).unwrap();
        (0..bytes.len()).try_for_each(|at| {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            // Damage that leaves a valid graph leaves one that the passes can take.
            let simplified =
                postcard::from_bytes(&changed).map_or(Ok(()), |g| simplify(&g).map(drop));
            same((simplified, postcard::from_bytes::<Graph>(&bytes[..at]).is_err()), (Ok(()), true))
        })
    });
}

#[test]
fn a_weight_is_a_checked_range_of_its_source() {
    let bytes = SharedBytes::new(tensor("u8 9 9 1 0 2 0")).slice(1..6).unwrap();
    assert!(bytes.slice(2..6).is_none());
    refused(Weight::new(info("u16[2]"), bytes.clone()), "4 bytes, but 5").unwrap();
    let weight = Weight::new(info("u16[2]"), bytes.slice(1..5).unwrap()).unwrap();
    assert_eq!(weight.to_tensor().unwrap(), tensor("u16 1 2"));
}

#[test]
fn costs_count_arithmetic() {
    let rows = [
        (Op::Transpose(vec![1, 0]), "[2,3]", 0),
        (Op::Binary(BinaryOp::Add), "[2,3]; [2,3]", 6),
        (Op::MatMul, "[5,2,3]; [3,4]", 240),
        (Op::Conv { windows: vec![Window::of_size(3)], groups: 2 }, "[1,4,5]; [6,2,3]", 216),
        (Op::Attention { scale: Real(1.0), guarded: false }, "[2,3]; [5,3]; [5,4]", 140),
        (fibonacci(7), "i64[]; i64[]; i64[]", 21),
        (fibonacci(usize::MAX), "i64[]; i64[]; i64[]", u64::MAX),
    ];
    each(&rows, |(op, operands, flops)| same(single(op, operands).unwrap().flops(), *flops));
}
