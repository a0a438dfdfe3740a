//! Files that another program writes to while they are open.

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serigraph::onnx::proto::EntryProto;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Session, Tensor};
use serigraph_runtime::store::cache::{CacheFolder, EntryKind};
use tempfile::TempDir;

use crate::support::{builder, ints, session};

const SIDE: usize = 128;

/// A table that runs read in the file, and a matrix that is packed. Every output is `SIDE × scale²`.
fn writer(scale: f32) -> ModelWriter {
    let weight = Tensor::new([SIDE, SIDE], vec![scale; SIDE * SIDE]).unwrap();
    let writer = ModelWriter::new(18).input("ids", DType::I64, &["rows"]);
    writer
        .weight("table", &weight)
        .weight("w", &weight)
        .nodes("h = Gather table ids\ny = MatMul h w")
}

fn model(scale: f32) -> Vec<u8> {
    writer(scale).finish(&["y"])
}

fn run(session: &Session, rows: usize) -> Result<f32, Error> {
    let outputs = session.run([("ids", ints(&[rows], &vec![SIDE as i64 - 1; rows]))])?;
    Ok(outputs.get("y")?.as_slice::<f32>()?[0] / SIDE as f32)
}

fn executable(scale: f32) -> Vec<u8> {
    let mut bytes = Vec::new();
    session(&model(scale), "").export([("ids", ints(&[1], &[0]))], &mut bytes).unwrap();
    bytes
}

/// The bytes of a model whose weights are in `weights.bin`, and those of that file.
fn with_external_data(scale: f32) -> [Vec<u8>; 2] {
    let (mut writer, mut data) = (writer(scale), Vec::new());
    for tensor in &mut writer.graph.initializer {
        let entry = |key: &str, value| EntryProto { key: key.into(), value };
        tensor.external_data =
            vec![entry("location", "weights.bin".into()), entry("offset", data.len().to_string())];
        tensor.data_location = 1;
        data.extend(std::mem::take(&mut tensor.raw_data));
    }
    [writer.finish(&["y"]), data]
}

fn written(folder: &TempDir, name: &str, bytes: &[u8]) -> PathBuf {
    fs::write(folder.path().join(name), bytes).unwrap();
    folder.path().join(name)
}

fn truncate(path: &Path, _: &[u8]) {
    File::options().write(true).open(path).unwrap().set_len(10).unwrap();
}

/// As `cp -p` does, of a file with the same time.
fn copy_keeping_the_time(path: &Path, bytes: &[u8]) {
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

#[track_caller]
fn assert_names(outcome: Result<impl Debug, Error>, path: &Path) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(&format!("`{}` changed", path.display())), "{message}");
}

#[test]
fn a_file_that_is_written_to_is_named_by_whatever_reads_it() {
    let changes = [
        |path: &Path, bytes: &[u8]| fs::write(path, bytes).unwrap(),
        truncate,
        copy_keeping_the_time,
    ];
    let ([with_data, data], [_, other_data]) = (with_external_data(1.0), with_external_data(2.0));
    let files = [
        ("model.onnx", "model.onnx", model(1.0), model(2.0)),
        ("model.serigraph", "model.serigraph", executable(1.0), executable(2.0)),
        ("external.onnx", "weights.bin", data, other_data),
    ];
    for (opened, changed, old, new) in &files {
        for (change, options) in changes.iter().flat_map(|it| [(it, ""), (it, "memory = '64MiB'")])
        {
            let folder = TempDir::new_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
            written(&folder, "external.onnx", &with_data);
            let path = written(&folder, changed, old);
            let [warm, cold] =
                [(); 2].map(|()| builder(options).open(folder.path().join(opened)).unwrap());
            assert_eq!(run(&warm, 1).unwrap(), 1.0);
            change(&path, new);
            assert_names(run(&warm, 1), &path);
            assert_names(run(&warm, 3), &path);
            assert_names(run(&cold, 1), &path);
            let export = folder.path().join("export.serigraph");
            assert_names(warm.export_file([("ids", ints(&[1], &[0]))], &export), &path);
            assert!(!export.exists());
        }
    }
}

#[test]
fn a_file_that_is_cut_short_during_a_run_raises_no_signal() {
    let folder = TempDir::new().unwrap();
    let path = written(&folder, "model.onnx", &model(1.0));
    let session = builder("microBatchSize = 1\nthreads = 1").open(&path).unwrap();
    let cut = |done, _| {
        if done == 1 {
            truncate(&path, &[])
        }
    };
    assert_names(session.request([("ids", ints(&[3], &[100; 3]))]).progress(cut).run(), &path);
}

#[test]
fn a_file_that_is_only_moved_replaced_or_linked_is_as_it_was_opened() {
    let folder = TempDir::new().unwrap();
    let (path, other) = (written(&folder, "model.onnx", &model(1.0)), folder.path().join("other"));
    let session = builder("").open(&path).unwrap();
    let changes: [&dyn Fn() -> std::io::Result<()>; 4] = [
        &|| fs::hard_link(&path, &other),
        &|| fs::rename(written(&folder, "new", &model(2.0)), &path),
        &|| fs::rename(&other, folder.path().join("moved")),
        &|| fs::remove_file(folder.path().join("moved")),
    ];
    for (rows, change) in (1..).zip(changes) {
        change().unwrap();
        assert_eq!(run(&session, rows).unwrap(), 1.0);
    }
}

#[test]
fn a_run_that_needs_only_packed_weights_goes_on() {
    let (folder, mut packed) = (TempDir::new().unwrap(), writer(1.0));
    packed.graph.node.clear();
    let nodes = "f = Cast ids to=1\nr = ReduceMin f\nh = Mul r table\ny = MatMul h w";
    let path = written(&folder, "model.onnx", &packed.nodes(nodes).finish(&["y"]));
    let session = builder("").open(&path).unwrap();
    let before = run(&session, 1).unwrap();
    truncate(&path, &[]);
    assert_eq!(run(&session, 1).unwrap(), before);
}

#[test]
fn a_cache_entry_may_be_used_by_others_but_not_cut_short() {
    let folder = TempDir::new().unwrap();
    let options = format!("enableEngineCaching = true\ncachePath = '{}'", folder.path().display());
    let sessions = [(); 3].map(|()| session(&model(1.0), &options));
    for session in sessions.iter().chain(&sessions) {
        assert_eq!(run(session, 1).unwrap(), 1.0);
    }
    let entries = CacheFolder(folder.path().into()).entries().unwrap();
    let path = &entries.iter().find(|entry| entry.kind == EntryKind::Weights).unwrap().path;
    truncate(path, &[]);
    sessions.iter().for_each(|session| assert_names(run(session, 1), path));
}

#[test]
fn new_permissions_hide_no_copy_that_keeps_the_size_and_the_time() {
    let folder = TempDir::new().unwrap();
    let path = written(&folder, "model.onnx", &model(1.0));
    let (session, before) = (builder("").open(&path).unwrap(), path.metadata().unwrap());
    fs::write(&path, model(2.0)).unwrap();
    let (file, mut permissions) = (fs::File::open(&path).unwrap(), before.permissions());
    permissions.set_readonly(true);
    file.set_modified(before.modified().unwrap()).unwrap();
    file.set_permissions(permissions).unwrap();
    assert_names(run(&session, 1), &path);
}
