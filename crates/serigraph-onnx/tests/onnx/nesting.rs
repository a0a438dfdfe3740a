//! Subgraphs and functions: their weights, their refusals, and the limits on what they grow into.

use serigraph_onnx::proto::{FunctionProto, GraphProto, SparseTensorProto, ValueInfoProto};
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Given, Model};

use crate::table::{each, gives, info, refused, tensor};
use crate::{model, run, writer};

const TOO_LARGE: &str = "has over 262144 nodes";

fn names(text: &str) -> impl Iterator<Item = String> {
    text.split_whitespace().map(Into::into)
}

fn graph(inputs: &str, nodes: ModelWriter, outputs: &str) -> GraphProto {
    let values = |text| names(text).map(|name| ValueInfoProto { name, r#type: None }).collect();
    GraphProto { input: values(inputs), output: values(outputs), ..nodes.graph }
}

fn body(inputs: &str, nodes: &str, outputs: &str) -> GraphProto {
    graph(inputs, writer(13, nodes, ""), outputs)
}

/// Puts `graphs` into the first attributes of the last node.
fn holding<const N: usize>(mut writer: ModelWriter, graphs: [GraphProto; N]) -> ModelWriter {
    let attributes = &mut writer.graph.node.last_mut().unwrap().attribute;
    attributes.iter_mut().zip(graphs).for_each(|(slot, graph)| slot.g = Some(Box::new(graph)));
    writer
}

/// `local.NAME`, from `x` to `y`.
fn function(name: &str, nodes: &str) -> FunctionProto {
    FunctionProto {
        domain: "local".into(),
        name: name.into(),
        input: names("x").collect(),
        output: names("y").collect(),
        node: writer(13, nodes, "").graph.node,
        ..FunctionProto::default()
    }
}

#[test]
fn a_loop_runs_as_its_count_and_its_condition_say() {
    let doubling = "next = Add x x; more = Less i c";
    let rows = [
        ("y s = Loop a _ d body=", "i64[] 3; bool[] 0; i64[] 9; 1", "8; [3,1] 2 4 8"),
        ("y s = Loop a _ d body=", "i64[] 9; bool[] 0; i64[] 1; 1", "4; [2,1] 2 4"),
        ("y s = Loop a b d body=", "i64[] 9; bool[] 1; i64[] 1; 1", "4; [2,1] 2 4"),
        ("y s = Loop _ b d body=", "i64[] 0; bool[] 1; i64[] 0; 1", "2; [1,1] 2"),
        ("y s = Loop a b d body=", "i64[] 9; bool[] 0; i64[] 9; 1", "1; [0,1]"),
        ("y s = Loop a b d body=", "i64[] -1; bool[] 1; i64[] 9; 1", "1; [0,1]"),
        ("y s = Loop _ _ d body=", "i64[] 1; bool[] 1; i64[] 1; 1", "4; [2,1] 2 4"),
        ("y s = Loop a b body=", "i64[] 1; bool[] 1; i64[] 9", "!takes 3 inputs, not 2"),
        ("y s = Loop a b d body=", "i64[] 2; bool[] 1; i64[65]; 1", "!condition must be known"),
    ];
    each(&rows, |(node, inputs, want)| {
        let writer =
            holding(writer(13, node, inputs), [body("i go x", doubling, "more next next")]);
        gives(run(&model(writer).unwrap(), inputs), want)
    });
}

#[test]
fn a_counted_loop_may_break_on_data_and_one_that_cannot_break_is_refused() {
    let doubling = "next = Add x x; top = ReduceMax next keepdims=0; more = Less top b";
    let inputs = "i64[] 9; [] 300; [65]";
    let counted = writer(13, "y = Loop a _ c body=", inputs);
    let counted = holding(counted, [body("i go x", doubling, "more next")]);
    let counted = counted.nodes("z = ReduceMax y keepdims=0");
    gives(run(&model(counted).unwrap(), inputs), "[] 520").unwrap();
    let endless = holding(writer(13, "y = Loop _ _ a body=", "1"), [body("i go x", "", "go x")]);
    gives(run(&model(endless).unwrap(), "1"), "!never ends").unwrap();
}

#[test]
fn a_scan_may_be_empty_or_have_a_batch_axis() {
    let rows = [
        (9, "y s = Scan a b body= num_scan_inputs=1", "5; [0,1]", "5; [0,1]"),
        (
            8,
            "y s = Scan _ a b body= num_scan_inputs=1 directions=1,",
            "0 10; [2,2]",
            "3 17; [2,2] 2 3 14 17",
        ),
        (8, "y s = Scan a a b body= num_scan_inputs=1", "0 10; [2,2]", "!whole sequences"),
        (9, "y s = Scan a b body= num_scan_inputs=2", "5; [2,1]", "!differ in length"),
    ];
    each(&rows, |&(opset, node, inputs, want)| {
        let writer = holding(writer(opset, node, inputs), [body("t x", "u = Add t x", "u u")]);
        gives(run(&model(writer).unwrap(), inputs), want)
    });
}

#[test]
fn branches_keep_their_own_weights_of_one_name() {
    let branch = |weight: &str| {
        let nodes = writer(13, "z = ReduceMax w", "").weight("w", &tensor(weight));
        graph("", nodes, "z")
    };
    let outer =
        writer(13, "y = If a then_branch= else_branch=", "bool[] 1").weight("w#1", &tensor("0"));
    let model = model(holding(outer, [branch("[70]"), branch("[80]")])).unwrap();
    assert_eq!(model.weights().iter().count(), 3);
    each(&[("bool[] 1", "70"), ("bool[] 0", "80")], |(input, want)| {
        gives(run(&model, input), want)
    });
}

#[test]
fn a_function_has_its_own_opset_and_names() {
    let mut own = function("Old", "a = Softmax x; y = Neg a");
    own.opset_import.push(serigraph_onnx::proto::OpsetProto { domain: String::new(), version: 11 });
    let mut writer = writer(13, "x = local.Old a; y = Add x a", "[1,2,2]");
    writer.functions.push(own);
    gives(run(&model(writer).unwrap(), "[1,2,2] 5 5 5 5"), "[1,2,2] 4.75 4.75 4.75 4.75").unwrap();
}

#[test]
fn operators_are_missed_within_subgraphs_and_called_functions_only() {
    let branches = [body("", "z = Zig a", "z"), body("", "z = local.Called a", "z")];
    let mut writer =
        holding(writer(13, "y = If a then_branch= else_branch=", "bool[] 1"), branches);
    writer.functions = vec![function("Called", "y = Zag x"), function("Idle", "y = Zog x")];
    refused(model(writer).unwrap().check_operators(), "lacks: Zag, Zig;").unwrap();
}

#[test]
fn a_sparse_initializer_is_filled_in() {
    let rows = [
        ("i64 1 2", "[2,2] 0 7 8 0"),
        ("i64[2,2] 0 0 1 1", "[2,2] 7 0 0 8"),
        ("i64 1 4", "!out of range"),
    ];
    each(&rows, |(indices, want)| {
        let mut writer =
            writer(13, "y = Abs s", "").weight("", &tensor(indices)).weight("s", &tensor("7 8"));
        let (values, indices) = (writer.graph.initializer.pop(), writer.graph.initializer.pop());
        writer.graph.sparse_initializer.push(SparseTensorProto {
            values,
            indices,
            dims: vec![2, 2],
        });
        gives(run(&model(writer).unwrap(), ""), want)
    });
}

#[test]
fn functions_may_neither_recur_nor_multiply_without_end() {
    let doubling = |i: usize| {
        function(&format!("F{i}"), &format!("h = local.F{0} x; y = local.F{0} h", i + 1))
    };
    let chain = (0..30).map(doubling).chain([function("F30", "y = Identity x")]);
    let rows = [
        (vec![function("F0", "y = local.F0 x")], "lie over 32 deep"),
        (chain.collect(), TOO_LARGE),
    ];
    for (functions, words) in rows {
        let mut writer = writer(13, "y = local.F0 a", "1");
        writer.functions = functions;
        refused(run(&model(writer).unwrap(), "1"), words).unwrap();
    }
}

#[test]
fn unrolling_stops_at_the_limit() {
    let endless =
        holding(writer(13, "y = Loop _ a a body=", "bool[] 1"), [body("i go x", "", "go x")]);
    refused(run(&model(endless).unwrap(), "bool[] 1"), TOO_LARGE).unwrap();
    let rows = [
        ("y = RNN a b b clip=1.0", "[1000000000,1,1]; [1,1,1]"),
        ("y = Det a", "[100000,100000]"),
        ("s = SplitToSequence a; y = SequenceLength s", "[1000000000]"),
        ("s = Shape b; y = Resize a _ _ s", "[2]; [1000000000]"),
    ];
    each(&rows, |(nodes, inputs)| {
        let given: Vec<_> = inputs.split(';').map(|x| Given::Shape(info(x))).collect();
        let model: Model = model(writer(13, nodes, inputs)).unwrap();
        refused(model.import(&given), TOO_LARGE)
    });
}
