//! Writing a model again with new weights.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use serigraph_graph::Weights;
use serigraph_onnx::Model;
use serigraph_onnx::proto::{AttributeProto, EntryProto};
use serigraph_onnx::writer::ModelWriter;

use crate::run;
use crate::table::{gives, refused, tensor};
use crate::trainable::weighted;

fn weights(new: &[(&str, &str)]) -> Weights {
    let mut weights = Weights::new();
    new.iter().for_each(|(name, values)| drop(weights.insert(*name, tensor(values))));
    weights
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| name(entry).unwrap()));
    names.sort();
    names
}

/// A producer's name, a doc string in a second part of the graph, and a field of no schema.
pub(crate) const UNREAD: &[u8] = b"\x12\x02me\x3a\x05\x52\x03doc\xf8\x06\x07";

#[test]
fn only_the_weights_change_in_the_file() {
    let file = |w: &str| {
        let writer = weighted(18, "y = Sum a w b", "[2]", "b=[2]").weight("w", &tensor(w));
        [&writer.finish(&["y"]), UNREAD].concat()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/model.onnx");
    Model::from_bytes(file("1 2")).unwrap().save(&path, &Weights::new()).unwrap();
    assert_eq!(fs::read(&path).unwrap(), file("1 2"));
    let model = Model::open(&path).unwrap();
    for new in ["5 6", "f64 5 6", "f16 5 6"] {
        model.save(&path, &weights(&[("w", new)])).unwrap();
        assert_eq!(fs::read(&path).unwrap(), file("5 6"));
    }
    model.save(&path, model.weights()).unwrap();
    assert_eq!(fs::read(&path).unwrap(), file("1 2"));
    assert_eq!(names_in(path.parent().unwrap()), ["model.onnx"]);

    let save = |name, values| model.save(&path, &weights(&[(name, values)]));
    refused(save("v", "5 6"), "tensor `v`: the model has no such initializer").unwrap();
    refused(save("w", "5 6 7"), "it is float32[2] in the model, so it cannot become").unwrap();
    refused(save("w", "i32 5 6"), "cannot become int32[2]").unwrap();
    refused(model.save(folder.path(), &Weights::new()), "it is not a file").unwrap();
}

#[test]
fn lists_of_numbers_are_replaced_like_raw_data_and_long_ones_converted_in_parts() {
    let mut writer = weighted(18, "y = Identity a", "[2]", "f=[2] h=f16[2] long=f64[100000]");
    writer.graph.initializer[..2].iter_mut().for_each(|tensor| tensor.raw_data = Bytes::new());
    writer.graph.initializer[0].float_data = vec![0.0; 2];
    writer.graph.initializer[1].int32_data = vec![0; 2];
    writer.graph.initializer[2].raw_data = vec![0; 800_000].into();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let new = weights(&[("f", "3 4"), ("h", "5 6"), ("long", "[100000]")]);
    Model::from_bytes(writer.finish(&["f", "h", "long"])).unwrap().save(&path, &new).unwrap();
    gives(run(&Model::open(&path).unwrap(), "1 2"), "3 4; f16 5 6; f64[100000]").unwrap();
}

/// Writes a model whose `w` and whose constant `c` are in `data`, and whose `b` is not.
fn with_external_data(path: &Path, data: &str) {
    let mut writer: ModelWriter =
        weighted(18, "c = Constant; y = Sum a w b c", "[2]", "b=[2] w=[2] c=[2]");
    for (proto, offset) in writer.graph.initializer[1..].iter_mut().zip(["0", "8"]) {
        let entry =
            |(key, value): (&str, &str)| EntryProto { key: key.into(), value: value.into() };
        proto.external_data = [("location", data), ("offset", offset)].map(entry).into();
        (proto.raw_data, proto.data_location) = (Bytes::new(), 1);
    }
    let t = writer.graph.initializer.pop().map(Box::new);
    writer.graph.node[0].attribute.push(AttributeProto { t, ..AttributeProto::named("value") });
    fs::write(path, writer.finish(&["y"])).unwrap();
    fs::write(path.with_file_name(data), tensor("10 20 100 200").bytes()).unwrap();
}

#[test]
fn external_data_goes_beside_the_new_file_and_never_over_the_old_ones() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let sums = |name, want| gives(run(&Model::open(path(name)).unwrap(), "0 0"), want).unwrap();
    with_external_data(&path("old.onnx"), "new.onnx.data");
    let model = Model::open(path("old.onnx")).unwrap();
    let new = weights(&[("w", "30 40"), ("b", "5 6")]);

    model.save(path("away/m.onnx"), &new).unwrap();
    assert_eq!(names_in(&path("away")), ["m.onnx", "m.onnx.data"]);
    sums("away/m.onnx", "135 246");
    model.save(path("new.onnx"), &new).unwrap();
    sums("new.onnx", "135 246");
    sums("old.onnx", "111 222");

    let model = Model::open(path("away/m.onnx")).unwrap();
    model.save(path("away/m.onnx"), &weights(&[("w", "50 60")])).unwrap();
    assert_eq!(names_in(&path("away")), ["m.onnx", "m.onnx.data"]);
    sums("away/m.onnx", "155 266");
    gives(run(&model, "0 0"), "135 246").unwrap();

    fs::rename(path("away/m.onnx"), path("away/best.onnx")).unwrap();
    Model::open(path("old.onnx")).unwrap().save(path("away/m.onnx"), &new).unwrap();
    sums("away/m.onnx", "135 246");
    sums("away/best.onnx", "155 266");
}

#[test]
fn a_save_that_was_cut_off_between_its_two_files_is_tidied_by_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    with_external_data(&path, "m.onnx.data.new");
    Model::open(&path).unwrap().save(&path, &Weights::new()).unwrap();
    assert_eq!(names_in(folder.path()), ["m.onnx", "m.onnx.data"]);
    gives(run(&Model::open(&path).unwrap(), "0 0"), "111 222").unwrap();
}
