//! `serigraph inspect`.

use serde_json::json;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use crate::Folder;

fn exotic() -> ModelWriter {
    ModelWriter::new(18)
        .input("x", DType::I64, &["rows", "", "3"])
        .input("w", DType::F32, &["2"])
        .weight("w", &Tensor::new([2], vec![1f32, 2.]).unwrap())
        .nodes("a = Relu w\n b = Frobnicate x\n c = Relu a\n y = ai.onnx.ml.DictVectorizer c")
}

#[test]
fn every_unsupported_operator_is_listed_at_once() {
    let folder = Folder::new();
    folder.write("m.onnx", exotic().finish(&["y"]));
    let report = folder.json("inspect m.onnx --json");
    assert_eq!(report["opsets"]["ai.onnx"], 18);
    for (key, value) in [
        ("inputs", json!([{ "name": "x", "type": "int64", "shape": ["rows", null, 3] }])),
        ("outputs", json!([{ "name": "y", "type": null, "shape": null }])),
        ("weights", json!([{ "name": "w", "type": "float32", "shape": [2] }])),
        ("weight_bytes", json!(8)),
        ("operators", json!({ "Relu": 2, "Frobnicate": 1, "ai.onnx.ml.DictVectorizer": 1 })),
        ("unsupported", json!(["Frobnicate", "ai.onnx.ml.DictVectorizer"])),
    ] {
        assert_eq!(report[key], value, "{key}");
    }
    let (text, _) = folder.exits(0, "inspect m.onnx");
    for line in [
        "x: int64[rows, ?, 3]\n",
        "Relu ×2",
        "unsupported  Frobnicate, ai.onnx.ml.DictVectorizer\n",
    ] {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn a_real_model_shows_its_signature() {
    let (text, _) = Folder::new().exits(0, "inspect digits.onnx");
    for line in ["image: float32[rows, 1, 8, 8]", "logits: float32[rows, 10]", "unsupported  none"]
    {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn a_model_that_cannot_be_opened_is_listed_and_refused() {
    let (folder, mut model) = (Folder::new(), exotic());
    const COMPLEX64: i32 = 14;
    model.graph.initializer[0].data_type = COMPLEX64;
    folder.write("m.onnx", model.finish(&["y"]));
    let (text, log) = folder.exits(1, "inspect m.onnx");
    assert!(text.contains("w: complex64[2]") && text.contains("Frobnicate"), "{text}");
    assert!(log.contains("tensor `w`"), "{log}");
    folder.refuses("inspect held_out.npz", "it is a zip archive");
}

#[test]
fn metadata_is_shown_as_text_that_a_terminal_cannot_obey() {
    let field = |tag, body: &[u8]| {
        let mut field = Vec::new();
        prost::encoding::bytes::encode(tag, &body.to_vec(), &mut field);
        field
    };
    let entry = |key: &str, value: &str| {
        field(14, &[field(1, key.as_bytes()), field(2, value.as_bytes())].concat())
    };
    let (description, long) = ("Red\x1b[31m\n\u{9b}2J", "é".repeat(300));
    let model = ModelWriter::new(18).input("x", DType::F32, &["2"]).nodes("y = Relu x");
    let parts = [
        model.finish(&["y"]),
        field(2, b"maker"),
        field(3, b"1.2"),
        field(4, b"org.example"),
        vec![5 << 3, 7],
        field(6, description.as_bytes()),
        entry("labels", r#"{"0": "cat"}"#),
        entry("long", &long),
    ];
    let folder = Folder::new();
    folder.write("m.onnx", parts.concat());
    folder.exits(0, "compile m.onnx -o m.serigraph");
    for file in ["m.onnx", "m.serigraph"] {
        let (json, _) = folder.exits(0, &format!("inspect {file} --json"));
        let wanted = json!({
            "producer_name": "maker",
            "producer_version": "1.2",
            "domain": "org.example",
            "model_version": 7,
            "doc_string": description,
            "ir_version": 8,
            "custom": { "labels": r#"{"0": "cat"}"#, "long": long },
        });
        assert_eq!(json.parse::<serde_json::Value>().unwrap()["metadata"], wanted);
        let (text, _) = folder.exits(0, &format!("inspect {file}"));
        for line in [
            "producer     maker 1.2\n",
            "domain       org.example\n",
            "version      7\n",
            "description  Red\\u{1b}[31m\\n\\u{9b}2J\n",
            "IR version   8\n",
            "metadata     labels = {\"0\": \"cat\"}\n",
            "é… (600 bytes; --json shows them all)\n",
        ] {
            assert!(text.contains(line), "{text}");
        }
        assert!((text + &json).chars().all(|c| c == '\n' || !c.is_control()));
    }
}
