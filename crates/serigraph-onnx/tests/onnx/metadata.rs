//! What a model file says about itself.

use prost::encoding::{bytes, int64};
use serigraph_core::DType;
use serigraph_graph::Weights;
use serigraph_onnx::writer::ModelWriter;
use serigraph_onnx::{Contents, Metadata, Model};

use crate::table::{refused, tensor};

fn field(tag: u32, body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = Vec::new();
    bytes::encode(tag, &body.as_ref().to_vec(), &mut field);
    field
}

fn entry(key: &str, value: impl AsRef<[u8]>) -> Vec<u8> {
    field(14, [field(1, key), field(2, value)].concat())
}

/// A classifier, with `fields` added to the model's own.
fn classifier(fields: &[Vec<u8>]) -> Vec<u8> {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let writer = writer.nodes("y = MatMul x w").weight("w", &tensor("[2,2] 1 2 3 4"));
    [writer.finish(&["y"]), fields.concat()].concat()
}

fn described() -> Model {
    let mut version = Vec::new();
    int64::encode(5, &-7, &mut version);
    let texts =
        [field(2, "maker"), field(3, "1.2"), field(4, "org.example"), field(6, "Two\nlines")];
    let custom = [entry("labels", "old"), entry("empty", ""), entry("labels", "cat,dog")];
    Model::from_bytes(classifier(&[texts.concat(), version, custom.concat()])).unwrap()
}

#[test]
fn every_field_is_read() {
    let mut wanted = Metadata::default();
    (wanted.ir_version, wanted.opsets) = (8, [("ai.onnx".into(), 18)].into());
    assert_eq!(Model::from_bytes(classifier(&[])).unwrap().metadata(), &wanted);

    (wanted.producer_name, wanted.producer_version) = ("maker".into(), "1.2".into());
    (wanted.domain, wanted.doc_string) = ("org.example".into(), "Two\nlines".into());
    wanted.model_version = -7;
    wanted.custom = [("labels".into(), "cat,dog".into()), ("empty".into(), "".into())].into();
    assert_eq!(described().metadata(), &wanted);
}

#[test]
fn editing_and_saving_keep_it() {
    let (folder, wanted) = (tempfile::tempdir().unwrap(), described().metadata().clone());
    let path = folder.path().join("m.onnx");
    for model in [described(), described().with_new_head(None, 3, 0).unwrap()] {
        assert_eq!(model.metadata(), &wanted);
        model.save(&path, &Weights::new()).unwrap();
        assert_eq!(Model::open(&path).unwrap().metadata(), &wanted);
        assert_eq!(Contents::read(&path).unwrap().metadata, wanted);
    }
}

#[test]
fn odd_metadata_does_not_refuse_a_model() {
    let odd =
        [field(2, b"caf\xe9"), field(5, "no number"), entry("k", b"\xff"), field(14, b"\xff")];
    let model = Model::from_bytes(classifier(&odd)).unwrap();
    let metadata = model.metadata();
    assert_eq!((metadata.producer_name.as_str(), metadata.model_version), ("caf\u{fffd}", 0));
    assert_eq!(metadata.custom["k"], "\u{fffd}");
}

#[test]
fn it_counts_towards_the_limits_and_the_memory() {
    let many = classifier(&[field(14, "").repeat(1 << 21)]);
    refused(Model::from_bytes(many), "2097152 names").unwrap();

    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, classifier(&[entry("vocabulary", vec![b'a'; 1 << 20])])).unwrap();
    assert!(Model::open(&path).unwrap().parse_memory().held > 1 << 20);
}
