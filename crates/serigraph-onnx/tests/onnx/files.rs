//! How tensors are stored, and files that are damaged.

use std::fs;

use bytes::Bytes;
use prost::Message;
use serigraph_graph::reference::evaluate;
use serigraph_onnx::Model;
use serigraph_onnx::proto::{EntryProto, ModelProto, TensorProto};
use serigraph_onnx::writer::ModelWriter;

use crate::table::{each, gives, refused, tensor};
use crate::{import, run, writer};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 6\n";

/// A model whose output is the weight `w`. It has the type of `like`, and what `fill` stores.
fn holding(like: &str, fill: impl FnOnce(&mut TensorProto)) -> Vec<u8> {
    let mut writer = ModelWriter::new(13).weight("w", &tensor(like));
    writer.graph.initializer[0].raw_data = Bytes::new();
    fill(&mut writer.graph.initializer[0]);
    writer.finish(&["w"])
}

#[test]
fn each_type_is_read_from_its_own_field() {
    type Fill = fn(&mut TensorProto);
    let rows: [(&str, Fill, Option<&str>); 20] = [
        ("1.5 -2", |t| t.float_data = vec![1.5, -2.0], None),
        ("f64 0.1", |t| t.double_data = vec![0.1], None),
        ("f16 1 -2", |t| t.int32_data = vec![0x3c00, 0xc000], None),
        ("bf16 1 -2", |t| t.int32_data = vec![0x3f80, 0xc000], None),
        ("bool 0 1", |t| t.int32_data = vec![0, 1], None),
        ("i8 -128 5", |t| t.int32_data = vec![-128, 5], None),
        ("u8 255 5", |t| t.int32_data = vec![255, 5], None),
        ("i16 -300 5", |t| t.int32_data = vec![-300, 5], None),
        ("u16 65535 5", |t| t.int32_data = vec![65535, 5], None),
        ("i32[] -70000", |t| t.int32_data = vec![-70000], None),
        ("i64 -1 5", |t| t.int64_data = vec![-1, 5], None),
        ("u32 4294967295 5", |t| t.uint64_data = vec![4294967295, 5], None),
        ("u64 18446744073709551615", |t| t.uint64_data = vec![u64::MAX], None),
        ("bool 0 1", |t| t.raw_data = Bytes::from_static(&[0, 255]), None),
        ("[2,0]", |_| (), None),
        (
            "[2]",
            |t| t.int32_data = vec![1, 2],
            Some("!tensor `w`: float32[2] takes 8 bytes, but 0"),
        ),
        ("[2]", |t| t.raw_data = Bytes::from_static(&[0; 7]), Some("!but 7")),
        ("[2]", |t| t.dims = vec![-2], Some("!tensor `w`: [-2] holds a negative size")),
        ("[2]", |t| t.dims = vec![1 << 40], Some("!but 0")),
        ("[2]", |t| t.data_type = 99, Some("!99 is not an ONNX element type")),
    ];
    each(&rows, |&(like, fill, refusal)| {
        let model = Model::from_bytes(holding(like, fill)).map_err(Into::into);
        gives(model.and_then(|model| run(&model, "")), refusal.unwrap_or(like))
    });
}

fn external(entries: &str) -> Vec<u8> {
    let entry = |(key, value): (&str, &str)| EntryProto { key: key.into(), value: value.into() };
    holding("u16[2]", |proto| {
        proto.data_location = 1;
        proto.external_data =
            entries.split(' ').filter_map(|e| e.split_once('=')).map(entry).collect();
    })
}

#[test]
fn external_data_is_read_from_the_models_folder_only() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    fs::create_dir_all(folder.join("sub")).unwrap();
    for file in ["../outside", "data", "sub/data"] {
        fs::write(folder.join(file), [1, 0, 2, 0, 3, 0]).unwrap();
    }
    fs::write(folder.join("empty"), []).unwrap();
    fs::write(folder.join("pointer"), LFS_POINTER).unwrap();
    let absolute = format!("location={}", root.path().join("outside").display());
    let rows = [
        ("location=data", "u16 1 2"),
        ("location=./sub/data offset=1 length=4", "u16 512 768"),
        ("location=data length=0", "u16 1 2"),
        ("location=pointer", "!`pointer` is a Git LFS pointer"),
        ("location=gone", "!gone`: "),
        ("location=sub", "!not a regular file"),
        ("location=../outside", "!tensor `w`: its data file `../outside` is outside"),
        ("location=sub/../../outside", "!is outside"),
        (&absolute, "!is outside"),
        ("location=data offset=3", "!past the end of `data`"),
        ("location=data offset=18446744073709551615", "!past the end"),
        ("location=empty", "!past the end"),
        ("location=data length=6", "!takes 4 bytes, but 6"),
        ("location=data offset=-1", "!offset `-1` is not a number"),
        ("offset=0", "!no location"),
    ];
    each(&rows, |(entries, want)| {
        fs::write(folder.join("model.onnx"), external(entries)).unwrap();
        let model = Model::open(folder.join("model.onnx")).map_err(Into::into);
        gives(model.and_then(|model| run(&model, "")), want)
    });
    refused(Model::from_bytes(external("location=data")), "open the model by its path").unwrap();
}

#[cfg(unix)]
#[test]
fn links_lead_only_to_the_models_own_files() {
    let root = tempfile::tempdir().unwrap();
    let place = |name: &str| {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    for file in ["secret", "store/data", "plain/sub/data", "hub/blobs/ab/data"] {
        fs::write(place(file), [1, 0, 2, 0]).unwrap();
    }
    for file in ["plain/m.onnx", "store/model", "hub/models--a--b/blobs/model"] {
        fs::write(place(file), external("location=link")).unwrap();
    }
    let link = |name: &str, target: &str| {
        let _ = fs::remove_file(place(name));
        std::os::unix::fs::symlink(target, place(name)).unwrap();
    };
    let snapshot = "hub/models--a--b/snapshots/0/onnx";
    link(&format!("{snapshot}/m.onnx"), "../../../blobs/model");
    link("hub/models--a--b/blobs/data", "../../blobs/ab/data");
    link("farm/m.onnx", "../store/model");
    link("alias", "plain");
    let outside = "!secret`, which is outside the model's folder";
    let rows = [
        ("plain", "sub/data", "u16 1 2"),
        ("alias", "sub/data", "u16 1 2"),
        ("plain", "../secret", outside),
        ("plain", "link", "!cannot read"),
        ("farm", "../store/data", "u16 1 2"),
        ("farm", "../secret", outside),
        (snapshot, "../../../blobs/data", "u16 1 2"),
        (snapshot, "../../../../../secret", outside),
    ];
    each(&rows, |(folder, target, want)| {
        link(&format!("{folder}/link"), target);
        let model = Model::open(place(&format!("{folder}/m.onnx"))).map_err(Into::into);
        gives(model.and_then(|model| run(&model, "")), want)
    });
}

#[cfg(all(unix, target_pointer_width = "64"))]
#[test]
fn weights_may_be_larger_than_2_gib_and_lie_past_4_gib() {
    use std::os::unix::fs::FileExt;

    let (folder, offset, rows) = (tempfile::tempdir().unwrap(), (1u64 << 32) + 1, 3u64 << 28);
    // All but its last bytes are a hole, which takes no room.
    let data = fs::File::create(folder.path().join("data")).unwrap();
    data.write_all_at(&[5, 0, 6, 0], offset + 4 * (rows - 1)).unwrap();
    let mut proto = ModelProto::decode(&external(&format!("location=data offset={offset}"))[..]);
    let mut table = proto.as_mut().unwrap().graph.as_mut().unwrap().initializer.remove(0);
    table.dims = vec![rows as i64, 2];
    let mut lookup = writer(13, "y = Gather w a", "i64[2]");
    lookup.graph.initializer.push(table);
    fs::write(folder.path().join("m.onnx"), lookup.finish(&["y"])).unwrap();
    let model = Model::open(folder.path().join("m.onnx")).unwrap();
    let (graph, indices) = (import(&model, "i64 -1 0").unwrap().graph, tensor("i64 -1 0"));
    gives(evaluate(&graph, model.weights(), &[indices.view()]), "u16[2,2] 5 6 0 0").unwrap();
}

#[test]
fn outputs_may_be_inputs_weights_constants_or_repeats() {
    let writer = writer(13, "k = Constant value_int=7; y = Neg a", "[2]").weight("w", &tensor("9"));
    let model = Model::from_bytes(writer.finish(&["y", "a", "w", "y", "k"])).unwrap();
    assert_eq!(model.outputs(), ["y", "a", "w", "k"].map(Into::into));
    gives(run(&model, "3 4"), "-3 -4; 3 4; 9; i64[] 7").unwrap();
}

fn classifier() -> Vec<u8> {
    let nodes = "c = Conv a w pads=1,1; p = MaxPool c kernel_shape=2, strides=2,; s = Shape p; \
        n = Slice s zero one; t = Concat n rest axis=0; f = Reshape p t; g = Gemm f v transB=1; \
        y = Softmax g";
    let weights =
        [("w", "[2,1,3]"), ("v", "[3,4]"), ("zero", "i64 0"), ("one", "i64 1"), ("rest", "i64 -1")];
    let add = |writer: ModelWriter, (name, text)| writer.weight(name, &tensor(text));
    weights.into_iter().fold(writer(13, nodes, "[1,1,4]"), add).finish(&["y"])
}

#[test]
fn a_file_that_is_no_model_is_refused_by_name() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), classifier());
    let path = folder.path().join("m.onnx");
    refused(Model::open(&path), "m.onnx`: ").unwrap();
    refused(Model::open(folder.path()), "not a regular file").unwrap();
    let rows: [(&[u8], &str); 11] = [
        (b"", "it is empty"),
        (LFS_POINTER, "it is a Git LFS pointer"),
        (b"<html>", "it is a web page"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html>", "it is a web page"),
        (br#"{"error": "Entry not found"}"#, "it is JSON"),
        (b"PK\x03\x04\0\0", "it is a zip archive"),
        (b"\x02\0\0\0\0\0\0\0{\"a", "it is a .safetensors file"),
        (b"\x14\0\0\0ORTM", "it is in ONNX Runtime's own"),
        (&whole[..whole.len() / 2], "it is cut short"),
        (&whole[..2], "it holds no graph"),
        (&[0; 64], "it is damaged"),
    ];
    each(&rows, |(bytes, cause)| {
        fs::write(&path, bytes).unwrap();
        refused(Model::open(&path), &format!("m.onnx` is not an ONNX model ({cause}"))
    });
}

#[test]
fn a_model_of_another_domain_alone_is_refused_by_its_operators() {
    let mut proto =
        ModelProto::decode(&writer(1, "y = DictVectorizer a", "1").finish(&["y"])[..]).unwrap();
    proto.opset_import[0].domain = "ai.onnx.ml".into();
    refused(Model::from_bytes(proto.encode_to_vec()), "no standard opset").unwrap();
    proto.graph.as_mut().unwrap().node[0].domain = "ai.onnx.ml".into();
    let model = Model::from_bytes(proto.encode_to_vec()).unwrap();
    refused(model.check_operators(), "ai.onnx.ml.DictVectorizer").unwrap();
}

#[test]
fn damaged_bytes_are_refused_or_run_without_a_panic() {
    let (whole, mut rng) = (classifier(), fastrand::Rng::with_seed(1));
    each(&Vec::from_iter(0..whole.len()), |&len| {
        refused(Model::from_bytes(whole[..len].into()), "")
    });
    let mut ran = 0;
    for _ in 0..20_000 {
        let mut bytes = whole.clone();
        for _ in 0..rng.u8(1..3) {
            bytes[rng.usize(..whole.len())] = if rng.bool() { rng.u8(..) } else { rng.u8(..8) };
        }
        let Ok(model) = Model::from_bytes(bytes) else { continue };
        ran += usize::from(run(&model, "[2,1,4]").is_ok());
    }
    assert!((500..10_000).contains(&ran), "{ran} damaged models ran");
}
