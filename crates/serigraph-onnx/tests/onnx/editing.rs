//! Untying weights, and new heads.

use std::fs;

use prost::Message;
use serigraph_core::{DType, Tensor};
use serigraph_graph::Weights;
use serigraph_onnx::internal::Source;
use serigraph_onnx::proto::{ModelProto, ValueInfoProto};
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Contents, Dim, Model};

use crate::saving::{UNREAD, names_in};
use crate::table::{close, each, gives, refused, same, tensor};
use crate::trainable::{listed, weighted};
use crate::{model, run};

/// The model as it is after saving it with `new` weights, and the listing of its file.
fn saved(model: &Model, new: &[(&str, &str)]) -> (Model, Contents) {
    let (folder, mut weights) = (tempfile::tempdir().unwrap(), Weights::new());
    new.iter().for_each(|(name, values)| drop(weights.insert(*name, tensor(values))));
    let path = folder.path().join("m.onnx");
    model.save(&path, &weights).unwrap();
    assert_eq!(names_in(folder.path()), ["m.onnx"]);
    (Model::from_bytes(fs::read(&path).unwrap()).unwrap(), Contents::read(&path).unwrap())
}

#[test]
fn each_use_of_a_shared_weight_gets_its_own() {
    let rows = [
        ("p = Mul a w; y = Add p w", "w=[2]", "w:p y.input1:y", 2),
        ("v = Identity w; p = Mul a w; y = Add v p", "w=[2]", "w:p y.input0:y", 2),
        ("y = Mul w w", "w=[2]", "w:y y.input1:y", 1),
        ("t = Transpose w; p = MatMul a t; y = MatMul p t", "w=[2,2]", "w:p y.input1:y", 4),
        ("t = Transpose w; p = MatMul a w; y = MatMul p t", "w=[2,2]", "w:p y.input1:y", 3),
        (
            "c = Cast g to=1; y = BatchNormalization a c z z c",
            "g=f16[2] z=[2]",
            "y.input1:y y.input2:y",
            3,
        ),
        ("p = Mul a s; y = Add p s", "s=[]", "", 2),
        ("p = PRelu a s; y = Mul p s", "s=[1]", "p.input1:p", 2),
    ];
    each(&rows, |(nodes, weights, want, count)| {
        let tied = || model(weighted(18, nodes, "[2,2]", weights)).unwrap();
        let (untied, contents) = saved(&tied().untied().unwrap(), &[]);
        close(&run(&untied, "[2,2]").unwrap(), &run(&tied(), "[2,2]").unwrap(), 0.0)?;
        same((listed(&untied).as_str(), contents.operators.values().sum()), (want, *count))
    });
}

#[test]
fn an_edited_model_shares_the_bytes_of_its_weights_and_keeps_the_rest_of_its_file() {
    let mut writer = fixed(
        18,
        "p = Mul a w; q = Add p w; c = Cast h to=1; y = Add q c",
        &["n", "600"],
        "w=[600] h=f16[600]",
    );
    let list = &mut writer.graph.initializer[1];
    (list.raw_data, list.int32_data) = (Default::default(), vec![0x3c00; 600]);
    let original = Model::from_bytes([&writer.finish(&["y"]), UNREAD].concat()).unwrap();
    let place = |model: &Model, name| model.weights().get(name).unwrap().bytes().as_ptr();
    let (w, h, want) =
        (place(&original, "w"), place(&original, "h"), run(&original, "[1,600]").unwrap());
    let edited = original.untied().unwrap().with_new_head(None, 1, 0).unwrap();
    assert_eq!(["w", "q.input1", "h"].map(|name| place(&edited, name)), [w, w, h]);

    // An executable carries these files, and gives them back so.
    let mut source = Source::new(edited.source().model.clone());
    source.data = edited.source().data.clone();
    let carried = Model::from_source(source, None, "it".into()).unwrap();
    let (saved, _) = saved(&carried, &[]);
    assert_eq!(run(&saved, "[1,600]").unwrap()[1], want[0]);
    for part in [&b"\x12\x02me"[..], b"\x52\x03doc", b"\xf8\x06\x07"] {
        assert!(saved.source().model.windows(part.len()).any(|window| window == part));
    }
}

/// `writer`'s model, whose outputs are declared with these axes.
fn declaring(writer: ModelWriter, outputs: &[(&str, &[&str])]) -> Model {
    let declare = |(name, dims): &(&str, &[&str])| -> ValueInfoProto {
        ModelWriter::new(18).input(name, DType::F32, dims).graph.input.remove(0)
    };
    let mut proto = ModelProto::decode(&writer.finish(&[])[..]).unwrap();
    proto.graph.as_mut().unwrap().output = outputs.iter().map(declare).collect();
    Model::from_bytes(proto.encode_to_vec()).unwrap()
}

fn fixed(opset: i64, nodes: &str, dims: &[&str], weights: &str) -> ModelWriter {
    weighted(opset, nodes, "", weights).input("a", DType::F32, dims)
}

#[test]
fn a_classifiers_last_layer_is_replaced() {
    let (flat, image) =
        ((&["n", "2"][..], "[1,2] 1 10"), (&["n", "2", "1", "1"][..], "[1,2,1,1] 1 10"));
    let (by_class, by_feature) = ("[3,2] 1 4 2 5 3 6", "[2,3]");
    let conv = "[3,2,1,1] 1 4 2 5 3 6";
    let rows = [
        ("y = Gemm a w b transB=1 alpha=2.0", flat, "w=[5,2] b=[5]", by_class, "[3]"),
        ("y = Gemm a w", flat, "w=[2,5]", by_feature, "[3]"),
        ("p = MatMul a w; q = Add b p; y = Identity q", flat, "w=[2,5] b=[5]", by_feature, "[3]"),
        ("c = Cast w to=1; t = Transpose c; y = MatMul a t", flat, "w=f16[5,2]", by_feature, "[3]"),
        ("p = Conv a w b; y = Flatten p", image, "w=[5,2,1,1] b=[5]", conv, "[3]"),
        (
            "p = Conv a w; q = Add p b; y = Reshape q five",
            image,
            "w=[5,2,1,1] b=[1,5,1,1]",
            conv,
            "[3,1,1]",
        ),
        (
            "p = Conv a w; n = Shape a end=1; s = Concat n last axis=0; y = Reshape p s",
            image,
            "w=[5,2,1,1]",
            conv,
            "[3]",
        ),
    ];
    each(&rows, |(nodes, (dims, input), weights, weight, bias)| {
        let writer = fixed(18, nodes, dims, weights).weight("five", &tensor("i64 -1 5"));
        let old = declaring(writer.weight("last", &tensor("i64 5")), &[("y", &["n", "5"])]);
        let new = old.with_new_head(None, 3, 0).map_err(|error| error.to_string())?;
        let (new, contents) = saved(&new, &[("head.weight", weight), ("head.bias", bias)]);
        same(&contents.outputs[0].dims, &Some(vec![Dim::Named("n".into()), Dim::Fixed(3)]))?;
        same(["w", "b"].map(|name| new.weights().get(name).is_some()), [false; 2])?;
        gives(run(&new, input), "[1,3] 42 54 66")
    });
}

#[test]
fn every_output_of_the_old_layer_is_declared_anew_and_the_named_one_comes_first() {
    let writer = fixed(18, "h = Relu a; l = Gemm h w; p = Softmax l", &["n", "2"], "w=[2,5]");
    let old = declaring(writer, &[("h", &["n", "2"]), ("l", &["n", "5"]), ("p", &["n", "5"])]);
    let (_, contents) = saved(&old.with_new_head(Some("p"), 3, 0).unwrap(), &[]);
    let outputs =
        contents.outputs.iter().map(|x| format!("{}{}", x.name, x.dims.as_ref().unwrap()[1]));
    assert_eq!(Vec::from_iter(outputs), ["p3", "h2", "l3"]);
}

#[test]
fn an_encoder_is_pooled_and_gets_a_layer() {
    let rows: [(&[&str], &str, &str); 5] = [
        (&["n", "2"], "[1,2] 1 2", "[1,3] 2 4 6"),
        (&["n", "t", "2"], "[1,2,2] 1 2 3 6", "[1,3] 3 6 9"),
        (&["n", "t", "2"], "[2,2,2] 1 2 3 6 1 2 3 6; i64[2,2] 0 1 0 0", "[2,3] 4 8 12 1 2 3"),
        (&["n", "2", "h", "w"], "[1,2,1,2] 1 3 2 6", "[1,3] 3 6 9"),
        (&["n", "2"], "[1,2] 1 2; i64[1,1] 0", "[1,3] 2 4 6"),
    ];
    for (opset, nodes) in [(7, "y = Relu a"), (13, "y = Cast a to=10"), (18, "y = Relu a")] {
        each(&rows, |(dims, inputs, want)| {
            let mut writer = fixed(opset, nodes, dims, "");
            if inputs.contains(';') {
                writer = writer.input("attention_mask", DType::I64, &["n", "t"]);
            }
            let new = declaring(writer, &[("y", dims)]).with_new_head(None, 3, 0).unwrap();
            same(listed(&new).as_str(), "head.weight:logits head.bias:logits")?;
            let weights = [("head.weight", "[3,2] 1 0 0 1 1 1"), ("head.bias", "[3]")];
            let (new, contents) = saved(&new, &weights);
            same(&contents.outputs[0].dims, &Some(vec![Dim::Named("n".into()), Dim::Fixed(3)]))?;
            same(
                Vec::from_iter(new.outputs().iter().map(|name| name.as_str())),
                vec!["logits", "y"],
            )?;
            gives(run(&new, inputs).map(|outputs| outputs[..1].to_vec()), want)
        });
    }
}

#[test]
fn a_heads_weights_follow_from_its_seed_and_spread_as_its_width_asks() {
    let weight = |seed| -> Tensor {
        let old = model(fixed(18, "y = Relu a", &["n", "400"], "")).unwrap();
        let new = old.with_new_head(None, 10, seed).unwrap();
        new.weights().get("head.weight").unwrap().to_tensor().unwrap()
    };
    assert!(weight(1) == weight(1) && weight(1) != weight(2));
    let values = Vec::from_iter(weight(0).scalars().map(|x| x.to_f64() * 20.0));
    let mean = |power| values.iter().map(|x| x.powi(power)).sum::<f64>() / 4000.0;
    assert!(values.iter().all(|x| x.abs() <= 1.0));
    assert!(mean(1).abs() < 0.03 && (mean(2) - 1.0 / 3.0).abs() < 0.02);
}

#[test]
fn what_is_not_recognised_is_refused() {
    let rows: [(&str, &[&str], &str, &str); 9] = [
        ("y = Softmax a", &["n", "2"], "", "its Softmax is not the end of a Gemm"),
        ("w = DequantizeLinear q s; y = Gemm a w", &["n", "2"], "q=i8[2,2] s=[]", "or unquantised"),
        ("logits = Relu a", &["n", "2"], "", "it looks like a classifier's"),
        ("y = Relu a", &["n"], "", "it has 1 axes"),
        ("y = Cast a to=7", &["n", "2"], "", "it holds int64"),
        ("y = Relu a", &["n", "t"], "", "its axis 1 varies"),
        ("y = MatMul a w; z = MatMul y v", &["n", "2"], "w=[2,5] v=[5,2]", "needs 5 classes"),
        ("p = MatMul a w; y = Reshape p s", &["1", "2"], "w=[2,6] s=i64[3]", "needs 6 classes"),
        ("y = Add a w", &["n", "t"], "w=[5]", "its shape cannot be told"),
    ];
    each(&rows, |(nodes, dims, weights, words)| {
        let outputs = nodes.split("; ").map(|node| node.split(' ').next().unwrap());
        let outputs = Vec::from_iter(outputs.filter(|name| !["w", "p"].contains(name)));
        let old = Model::from_bytes(fixed(18, nodes, dims, weights).finish(&outputs)).unwrap();
        refused(old.with_new_head(None, 3, 0), words)
    });
    let old = || model(fixed(18, "y = Relu a", &["n", "2"], "")).unwrap();
    refused(old().with_new_head(Some("z"), 3, 0), "no such output; name one of: y").unwrap();
    refused(old().with_new_head(None, 0, 0), "from 1 to").unwrap();
}

#[test]
fn weights_in_constant_nodes_are_saved_in_place_untied_and_given_a_head() {
    let file = |bias: &str| {
        let nodes = "h = Conv a w; k = Conv h w; p = Conv k v; s = Identity along; \
                     r = Reshape b s; q = Add p r; y = Flatten q";
        let writer = fixed(18, nodes, &["n", "20", "1", "1"], "w=[20,20,1,1] v=[2,20,1,1]");
        let writer = writer.weight("b", &tensor(bias)).weight("along", &tensor("i64 1 -1 1 1"));
        writer.weights_as_constants().finish(&["y"])
    };
    let old = || Model::from_bytes(file("1 2")).unwrap();
    assert!(saved(&old(), &[("b", "f64 5 6")]).0.source().model[..] == file("5 6"));

    let (untied, _) = saved(&old().untied().unwrap(), &[]);
    assert_eq!(listed(&untied), "k.input1:k w:h v:p b:q");
    assert_eq!(run(&untied, "[1,20,1,1]").unwrap(), run(&old(), "[1,20,1,1]").unwrap());

    let new = old().with_new_head(None, 3, 0).unwrap().untied().unwrap();
    let zeros = format!("[20,20,1,1]{}", " 0".repeat(400));
    let (new, _) = saved(&new, &[("k.input1", &zeros), ("head.bias", "[3,1,1] 7 8 9")]);
    assert_eq!(listed(&new), "k.input1:k head.weight:p head.bias:q w:h");
    assert!(new.weights().get("v").is_none());
    gives(run(&new, "[1,20,1,1]"), "[1,3] 7 8 9").unwrap();
}
