//! Classical models, whose outputs are declared as strings and as maps.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Labels, Model, Tensor};

use crate::support::session;

fn classifier(rest: &str) -> Vec<u8> {
    let nodes = format!(
        "class scores = ai.onnx.ml.LinearClassifier x coefficients=1,0,0,1 intercepts=0,0 classlabels_strings=cat,dog
         chances = ai.onnx.ml.ZipMap scores classlabels_strings=cat,dog\n{rest}"
    );
    ModelWriter::new(18)
        .input("x", DType::F32, &["n", "2"])
        .nodes(&nodes)
        .finish(&["label", "chances"])
}

#[test]
fn strings_and_maps_at_the_edge_are_numbers_with_labels() {
    let (session, x) = (
        session(&classifier("label = Identity class"), ""),
        Tensor::new([2, 2], vec![1f32, 2., 4., 3.]).unwrap(),
    );
    let outputs = session.run([("x", &x)]).unwrap();
    assert_eq!(
        session.labels("label").unwrap().strings(outputs.get("label").unwrap()),
        Some(vec!["dog", "cat"])
    );
    assert_eq!(
        session.labels("chances"),
        Some(&Labels::StringKeys(["cat".into(), "dog".into()].into()))
    );
    assert_eq!(outputs.get("chances").unwrap(), &x);
}

#[test]
fn computing_with_strings_is_refused() {
    let error = Model::from_bytes(classifier("label = Equal class class")).unwrap_err().to_string();
    assert!(error.contains("computes with `class`"), "{error}");
}

#[test]
fn a_sequence_of_a_fixed_length_is_numbered_outputs() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["2"]);
    let model = writer.nodes("minus = Neg x\ny = SequenceConstruct x minus").finish(&["y"]);
    let outputs =
        session(&model, "").run([("x", Tensor::new([2], vec![1f32, 2.0]).unwrap())]).unwrap();
    let each = ["y.0", "y.1"].map(|name| outputs.get(name).unwrap().as_slice::<f32>().unwrap());
    assert_eq!(each, [[1.0, 2.0], [-1.0, -2.0]]);
}
