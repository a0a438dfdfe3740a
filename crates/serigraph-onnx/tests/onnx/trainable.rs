//! Which weights train, and dropout.

use serigraph_graph::reference::evaluate;
use serigraph_onnx::proto::{AttributeProto, FunctionProto};
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Dropout, Given, Model};

use crate::table::{each, info, same, tensor};
use crate::{model, writer};

/// `nodes`, over the input `a` and `weights` such as `w=[2,2] b=[2]`.
pub(crate) fn weighted(opset: i64, nodes: &str, input: &str, weights: &str) -> ModelWriter {
    let weights = weights.split_whitespace().filter_map(|weight| weight.split_once('='));
    weights.fold(writer(opset, nodes, input), |model, (name, of)| model.weight(name, &tensor(of)))
}

/// Each weight that trains, with its users, and its uses where they are more.
pub(crate) fn listed(model: &Model) -> String {
    let weights = model.trainable().into_iter().map(|weight| {
        let uses = Some(weight.uses).filter(|&uses| uses != weight.users.len());
        let uses = uses.map_or(String::new(), |uses| format!("*{uses}"));
        format!("{}:{}{uses}", weight.name, weight.users.join(","))
    });
    Vec::from_iter(weights).join(" ")
}

#[test]
fn floats_train_but_for_statistics_constants_scales_and_settings() {
    let rows = [
        ("y = Gemm a w b", "w=[2,2] b=[2] unused=[2]", "w:y b:y"),
        ("y = Gather w i", "w=f16[2,2] i=i64[2]", "w:y"),
        ("y = BatchNormalization a g b m v", "g=[2] b=[2] m=[2] v=[2]", "g:y b:y"),
        (
            "v = Identity g; m = Cast h; y = BatchNormalization a g b m v",
            "g=[2] b=[2] h=[2]",
            "b:y",
        ),
        ("t = Transpose w; e = Gather w a; y = MatMul e t", "w=[2,2]", "w:e,y"),
        ("y = Mul w w", "w=[2]", "w:y*2"),
        ("s = Shape w; r = Reshape a s; y = Add r w", "w=[2]", "w:y"),
        ("p = Mul a s; y = Add p e", "s=[] e=[1,1]", ""),
        ("y = Gemm a w b", "w=[1,1] b=[1]", "w:y b:y"),
        ("y = Conv a w b", "w=[1,2,1] b=[1]", "w:y b:y"),
        ("p = MatMul a w; y = Add b p", "w=[2,1] b=[1]", "w:p b:y"),
        ("p = MatMul a a; y = Add p e", "e=[1]", ""),
        ("p = Gemm a w b; y = Mul p b", "w=[2,1] b=[1]", "w:p"),
        ("y = PRelu a s", "s=[1]", "s:y"),
        ("y = PRelu a s", "s=[]", ""),
        ("y = Add a w", "w=[0,2]", ""),
        ("y = Resize a _ s", "s=[4]", ""),
        ("y = DequantizeLinear q s", "q=i8[2,2] s=[2]", ""),
        ("q x z = DynamicQuantizeLinear a; y = Mul x s", "s=[2]", ""),
        ("y = com.microsoft.DynamicQuantizeMatMul a q s _ b", "q=i8[2,2] s=[2] b=[2]", "b:y"),
        ("y = RotaryEmbedding a c s", "c=[2,2] s=[2,2]", ""),
        ("y = Identity w", "w=[2]", "w:y"),
    ];
    each(&rows, |(nodes, weights, want)| {
        same(listed(&model(weighted(18, nodes, "[2]", weights)).unwrap()).as_str(), want)
    });
}

#[test]
fn uses_are_found_in_functions_and_subgraphs_and_constants_never_train() {
    let nodes = "c = Constant; n = own.Norm a g m; p = Add n c; y = If a";
    let mut writer = weighted(18, nodes, "[100]", "g=[100] m=[100] w=[100] c=[100]");
    let t = writer.graph.initializer.pop().map(Box::new);
    writer.graph.node[0].attribute.push(AttributeProto { t, ..AttributeProto::named("value") });
    let g = Some(Box::new(ModelWriter::new(18).nodes("inner = Mul p w").graph));
    writer.graph.node[3]
        .attribute
        .push(AttributeProto { g, ..AttributeProto::named("then_branch") });
    writer.functions.push(FunctionProto {
        name: "Norm".into(),
        domain: "own".into(),
        input: ["x", "s", "t"].map(Into::into).into(),
        output: vec!["z".into()],
        node: ModelWriter::new(18).nodes("z = BatchNormalization x s s t t").graph.node,
        ..FunctionProto::default()
    });
    assert_eq!(listed(&model(writer).unwrap()), "g:n w:inner");
}

#[test]
fn dropout_is_switched_and_each_node_has_its_own_ratio_and_draws() {
    let rows = [
        (7, "p = Dropout a ratio=0.25; q = Dropout a ratio=0.25", false),
        (11, "p = Dropout a ratio=0.25; q = Dropout a ratio=0.25", false),
        (13, "p = Dropout a r; q = Dropout a r off", false),
        (13, "p = Dropout a r on seed=1; q = Dropout a r on seed=1", true),
    ];
    for (opset, nodes, exported_on) in rows {
        let writer = writer(opset, nodes, "[4000]").weight("r", &tensor("[] 0.25"));
        let writer = writer.weight("on", &tensor("bool[] 1")).weight("off", &tensor("bool[] 0"));
        let model = Model::from_bytes(writer.finish(&["p", "q"])).unwrap();
        for (mode, drops) in
            [(Dropout::On, true), (Dropout::Off, false), (Dropout::AsExported, exported_on)]
        {
            let graph = model.import_with(&[Given::Shape(info("[4000]"))], mode).unwrap().graph;
            let outputs = evaluate(&graph, model.weights(), &[tensor("[4000]").view()]).unwrap();
            assert_eq!(outputs[0] != outputs[1], drops, "{nodes} {mode:?}");
            for output in outputs {
                let dropped = output.scalars().filter(|x| x.to_f64() == 0.0).count();
                let expected = if drops { 900..1100 } else { 0..1 };
                assert!(expected.contains(&dropped), "{nodes} {mode:?}: {dropped}");
            }
        }
    }
}
