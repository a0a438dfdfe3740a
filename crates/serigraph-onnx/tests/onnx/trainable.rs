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
    let weights = model.trainable().unwrap().into_iter().map(|weight| {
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
        ("y = LSTM a w r b _ h c p", "w=[2] r=[2] b=[2] h=[2] c=[2] p=[2]", "w:y r:y b:y p:y"),
        ("y = GRU a w r _ _ h", "w=[2] r=[2] h=[2]", "w:y r:y"),
    ];
    each(&rows, |(nodes, weights, want)| {
        same(listed(&model(weighted(18, nodes, "[2]", weights)).unwrap()).as_str(), want)
    });
}

#[test]
fn ones_and_zeros_that_stand_in_for_a_normalizations_parameters_stay() {
    let groups = "r = Reshape a s; n = InstanceNormalization r g b; y = Reshape n s";
    let rows = [
        (groups, "1 1", "0 0", ""),
        (groups, "1 2", "0 1", "g:n b:n"),
        ("r = Reshape a s; y = InstanceNormalization r g b", "1 1", "0 0", "g:y b:y"),
        ("n = InstanceNormalization a g b; y = Reshape n s", "1 1", "0 0", "g:n b:n"),
        ("y = LayerNormalization a val_4 b", "1 1", "0 0", "b:y"),
        ("y = LayerNormalization a val_4", "1 2", "0 0", "val_4:y"),
    ];
    each(&rows, |(nodes, scale, bias, want)| {
        let writer = weighted(18, nodes, "[2]", "s=i64[2]").weight("val_4", &tensor(scale));
        let writer = writer.weight("g", &tensor(scale)).weight("b", &tensor(bias));
        same(listed(&model(writer).unwrap()).as_str(), want)
    });
}

#[test]
fn masks_stay_and_the_operands_of_products_and_lookups_are_not_read() {
    let late = format!("{}-inf", "0 ".repeat(9000));
    let masks = ["0 -inf", "nan 0", "0 -3.4028235e38", "f16 0 -65504", "bf16 0 -3.38e38", &late];
    let rows = [
        ("p = MatMul a w; y = Add p m", "w:p"),
        ("y = Gemm a w m", "w:y"),
        ("c = Cast m to=1; p = MatMul a w; y = Add p c", "w:p"),
        ("s = Slice m i i; p = MatMul a w; y = Add p s", "w:p"),
        ("y = MatMul a m", "m:y"),
        ("y = Gather m a", "m:y"),
    ];
    each(&rows, |(nodes, want)| {
        let with =
            |m| model(weighted(18, nodes, "[2]", "w=[2,2]").weight("m", &tensor(m))).unwrap();
        same(listed(&with("0.5 -65503.5")).contains("m:"), true)?;
        masks.iter().try_for_each(|mask| same(listed(&with(mask)).as_str(), want))
    });
}

#[test]
fn what_gets_to_the_output_through_a_quantizer_is_found() {
    let rows = [
        ("q s z = DynamicQuantizeLinear h; m = MatMulInteger q i z; y = Mul m w", true),
        ("q = QuantizeLinear h s; d = DequantizeLinear q s; y = Sum d h w", true),
        ("y = com.microsoft.DynamicQuantizeMatMul h i s _ w", true),
        ("q = QuantizeLinear h s; y = Add h w", false),
        ("q = QuantizeLinear h s; n = Shape q; r = Reshape h n; y = Add r w", false),
        ("q = QuantizeLinear h s; n = ArgMax q; r = Gather h n; y = Add r w", false),
        ("c = Less h a; r = Where c a a; q = QuantizeLinear r s; y = Sum q h w", false),
        ("q = own.Round h; y = Add q w", true),
    ];
    each(&rows, |(nodes, want)| {
        let mut writer = weighted(18, &format!("h = Add a v; {nodes}"), "[2]", "v=[2] w=[2]");
        writer.functions.push(FunctionProto {
            name: "Round".into(),
            domain: "own".into(),
            node: ModelWriter::new(18).nodes("z = QuantizeLinear x x").graph.node,
            ..FunctionProto::default()
        });
        let model = model(writer).unwrap();
        let before = model.before_quantizers("y");
        same(["v", "w"].map(|name| before.contains(name)), [*want, false])
    });
}

#[test]
fn constant_nodes_train_only_as_the_layers_of_a_model_with_no_matrix_among_its_initializers() {
    let norm = "d = Sqrt a; n = Div a d; s = Mul n g; t = Add s b; y = MatMul t w";
    let rows = [
        ("p = MatMul a w; y = Add p b", "w=[20,20] b=[20]", "w:p b:y"),
        ("p = Conv a w; r = Reshape b a; y = Add p r", "w=[2,1,1] b=[2]", "w:p b:y"),
        ("p = Conv a w; y = BatchNormalization p g g m m", "w=[2,1,1] g=[2] m=[2]", "w:p g:y*2"),
        ("e = Gather t a; p = MatMul e w; y = PRelu p s", "t=[9,2] w=[2,2] s=[1]", "t:e w:p s:y"),
        (norm, "g=[2] b=[2] w=[2,2]", "g:s b:t w:y"),
        (norm, "g=[1] b=[1] w=[2,2]", "w:y"),
        ("p = Sub a m; q = Add p t; y = MatMul q w", "m=[2] t=[100,2] w=[2,2]", "w:y"),
        ("p = Gemm a w b; y = Mul p b", "w=[2,2] b=[2]", "w:p"),
        ("y = InstanceNormalization a g b", "g=[2] b=[2]", ""),
    ];
    each(&rows, |(nodes, weights, want)| {
        let writer = weighted(18, nodes, "[2]", weights).weights_as_constants();
        same(listed(&model(writer.clone()).unwrap()).as_str(), want)?;
        let mixed = writer.weight("v", &tensor("[2,2]")).nodes("z = MatMul y v");
        same(listed(&model(mixed).unwrap()).as_str(), "v:z")
    });
}

#[test]
fn uses_are_found_in_functions_and_subgraphs() {
    let nodes = "c = Constant; n = own.Norm a g m; p = Add n c; y = If a";
    let mut writer = weighted(18, nodes, "[100]", "g=[100] m=[100] w=[100] c=[100]");
    let t = writer.graph.initializer.pop().map(Box::new);
    writer.graph.node[0].attribute.push(AttributeProto { t, ..AttributeProto::named("value") });
    let g = Some(Box::new(ModelWriter::new(18).nodes("inner = MatMul p w").graph));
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
