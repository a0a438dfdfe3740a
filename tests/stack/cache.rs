//! The cache of packed weights and programs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serigraph::device::Environment;
use serigraph::onnx::proto::EntryProto;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Plan, SessionBuilder, Tensor};
use serigraph_runtime::store::cache::{CacheFolder, EntryKind};
use tempfile::TempDir;

use crate::accelerator::Accelerator;
use crate::layered::{LAYER_BYTES, checked, layers, rows};
use crate::support::{Spy, builder, floats, run_checked};

struct Cache(TempDir);

impl Cache {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn options(&self, more: &str) -> String {
        format!("enableEngineCaching = true\ncachePath = '{}'\n{more}", self.0.path().display())
    }

    fn builder(&self, more: &str) -> SessionBuilder {
        builder(&self.options(more))
    }

    /// The plan for `count` rows in a new session, and how many weights that packed.
    #[track_caller]
    fn run(&self, more: &str, count: usize) -> (Plan, usize) {
        let spy = Arc::new(Spy::default());
        let plan = checked(self.builder(more).backend(spy.clone()), &layers(), count);
        (plan, spy.packed.lock().unwrap().len())
    }

    fn folder(&self) -> CacheFolder {
        CacheFolder(self.0.path().into())
    }

    fn files(&self, kind: EntryKind) -> Vec<PathBuf> {
        let entries = self.folder().entries().unwrap().into_iter();
        entries.filter(|entry| entry.kind == kind).map(|entry| entry.path).collect()
    }

    fn bytes(&self) -> u64 {
        self.folder().entries().unwrap().iter().map(|entry| entry.bytes).sum()
    }
}

/// A model whose weight is `scale` everywhere, so that any two have one size.
fn scaling(scale: f32) -> Vec<u8> {
    let weight = Tensor::new([64, 64], vec![scale; 64 * 64]).unwrap();
    let writer = ModelWriter::new(18).input("h0", DType::F32, &["rows", "64"]);
    writer.weight("w", &weight).nodes("y = MatMul h0 w").finish(&["y"])
}

fn overwrite_keeping_time(path: &Path, bytes: &[u8]) {
    let before = path.metadata().unwrap();
    fs::write(path, bytes).unwrap();
    File::open(path).unwrap().set_modified(before.modified().unwrap()).unwrap();
    assert_eq!(path.metadata().unwrap().len(), before.len());
}

#[test]
fn a_hit_packs_nothing_and_a_new_shape_adds_kilobytes() {
    let cache = Cache::new();
    let outcome = |more, count| Some(cache.run(more, count)).map(|(plan, n)| (plan.cached, n));
    assert_eq!(outcome("", 2), Some((Some(false), 8)));
    assert_eq!(outcome("", 2), Some((Some(true), 0)));
    let before = cache.bytes();
    assert!(before > 8 * LAYER_BYTES as u64);
    assert_eq!(outcome("", 3), Some((Some(false), 0)));
    assert!((1..LAYER_BYTES as u64).contains(&(cache.bytes() - before)));
    for other in [
        "microBatchSize = 1",
        "memory = '64MiB'",
        "deviceType = 'ipu-model'",
        "engineOptions = { 'target.deterministicWorkers' = 'true' }",
    ] {
        assert_eq!(outcome(other, 2), Some((Some(false), 0)), "{other}");
        assert_eq!(outcome(other, 2), Some((Some(true), 0)), "{other}");
    }
    assert_eq!(cache.files(EntryKind::Weights).len(), 1);
    // Another backend packs in its own way.
    assert_eq!(checked(cache.builder(""), &layers(), 2).cached, Some(false));
    assert_eq!(cache.files(EntryKind::Weights).len(), 2);
    assert_eq!(checked(builder(""), &layers(), 2).cached, None);
}

#[test]
fn a_hit_spares_a_device_its_compiler() {
    let cache = Cache::new();
    for assembled in [1, 0] {
        let device = Accelerator::new(1);
        checked(device.builder(&cache.options("")), &layers(), 2);
        assert_eq!(device.record().assembled, assembled);
    }
}

#[test]
fn a_model_overwritten_with_its_size_and_time_kept_is_a_miss() {
    let (cache, folder) = (Cache::new(), TempDir::new().unwrap());
    let path = folder.path().join("model.onnx");
    fs::write(&path, scaling(0.0)).unwrap();
    for (scale, cached) in [(1.0, false), (2.0, false), (1.0, true)] {
        overwrite_keeping_time(&path, &scaling(scale));
        let session = cache.builder("").open(&path).unwrap();
        assert_eq!(run_checked(&session, &scaling(scale), &rows(1)).cached, Some(cached));
    }
}

#[test]
fn a_model_overwritten_after_it_was_parsed_leaves_nothing_for_the_new_one() {
    // Parsing copies so small a weight.
    let shifting = |by: f32| {
        let writer = ModelWriter::new(18).input("h0", DType::F32, &["rows", "64"]);
        let shift = Tensor::new([64], vec![by; 64]).unwrap();
        writer.weight("w", &shift).nodes("y = Add h0 w").finish(&["y"])
    };
    let (cache, folder) = (Cache::new(), TempDir::new().unwrap());
    let path = folder.path().join("model.onnx");
    fs::write(&path, shifting(1.0)).unwrap();
    let old = cache.builder("").open(&path).unwrap();
    overwrite_keeping_time(&path, &shifting(2.0));
    let refusal = old.run(rows(1)).unwrap_err().to_string();
    assert!(refusal.contains("model.onnx"), "{refusal}");
    for cached in [false, true] {
        let new = cache.builder("").open(&path).unwrap();
        assert_eq!(run_checked(&new, &shifting(2.0), &rows(1)).cached, Some(cached));
    }
}

#[test]
fn external_data_is_part_of_the_key() {
    let (cache, folder) = (Cache::new(), TempDir::new().unwrap());
    let (path, data) = (folder.path().join("model.onnx"), folder.path().join("data"));
    let writer = ModelWriter::new(18).input("h0", DType::F32, &["rows", "64"]);
    let mut writer = writer.weight("w", &floats(&[64, 64])).nodes("y = MatMul h0 w");
    let external = &mut writer.graph.initializer[0];
    (external.raw_data, external.data_location) = (Default::default(), 1);
    external.external_data = vec![EntryProto { key: "location".into(), value: "data".into() }];
    fs::write(&path, writer.finish(&["y"])).unwrap();
    fs::write(&data, [0; LAYER_BYTES]).unwrap();
    for scale in [1.0f32, 2.0] {
        overwrite_keeping_time(&data, &scale.to_le_bytes().repeat(64 * 64));
        let session = cache.builder("").open(&path).unwrap();
        assert_eq!(run_checked(&session, &scaling(scale), &rows(1)).cached, Some(false));
    }
}

#[test]
fn a_damaged_entry_is_made_again() {
    let cache = Cache::new();
    let run = || checked(cache.builder(""), &scaling(1.0), 1).cached;
    run();
    for kind in [EntryKind::Weights, EntryKind::Programs] {
        let path = cache.files(kind).remove(0);
        let sound = fs::read(&path).unwrap();
        let places = (0..sound.len().min(700)).step_by(7).chain([sound.len() / 2, sound.len() - 1]);
        let flipped = places.map(|at| {
            let mut bytes = sound.clone();
            bytes[at] ^= 0x40;
            bytes
        });
        let cut = [0, 20, sound.len() / 2, sound.len() - 1].map(|len| sound[..len].to_vec());
        for damaged in flipped.chain(cut).chain([[&sound[..], &[0]].concat()]) {
            fs::write(&path, damaged).unwrap();
            assert_eq!(run(), Some(false));
            assert_eq!(fs::read(&path).unwrap(), sound);
        }
    }
    assert_eq!(run(), Some(true));
}

#[test]
fn an_entry_under_the_name_of_another_is_not_used() {
    let (first, second) = (Cache::new(), Cache::new());
    checked(first.builder(""), &scaling(1.0), 1);
    checked(second.builder(""), &scaling(2.0), 1);
    fs::copy(&first.files(EntryKind::Weights)[0], &second.files(EntryKind::Weights)[0]).unwrap();
    assert_eq!(checked(second.builder(""), &scaling(2.0), 1).cached, Some(false));
}

#[test]
fn a_cache_that_cannot_be_written_only_costs_time() {
    let cache = Cache::new();
    let blocked = cache.0.path().join("file");
    fs::write(&blocked, "").unwrap();
    let in_a_file = format!("enableEngineCaching = true\ncachePath = '{}/x'\n", blocked.display());
    for options in [in_a_file, cache.options("cacheLimit = 100\n")] {
        for budget in ["", "memory = '64MiB'"] {
            let plan = checked(builder(&format!("{options}{budget}")), &layers(), 2);
            assert_eq!((plan.cached, cache.bytes()), (Some(false), 0));
        }
    }
}

#[test]
fn the_least_recently_used_entries_go_and_no_other_files() {
    let cache = Cache::new();
    let key = "0".repeat(32);
    let others = ["notes.txt".into(), "model.serigraph".into(), format!("{key}-{key}.popef")];
    others.iter().for_each(|name| fs::write(cache.0.path().join(name), [0; 100_000]).unwrap());

    let limit = LAYER_BYTES as u64 * 5 / 2;
    let cached = |scale: f32| {
        let plan = checked(cache.builder(&format!("cacheLimit = {limit}")), &scaling(scale), 1);
        assert!(cache.bytes() <= limit);
        plan.cached.unwrap()
    };
    assert_eq!(
        [1.0, 2.0, 1.0, 3.0, 1.0, 2.0].map(cached),
        [false, false, true, false, true, false]
    );
    assert!(cache.folder().clear().unwrap().len() >= 4);
    assert_eq!(fs::read_dir(cache.0.path()).unwrap().count(), others.len());
}

#[test]
fn the_options_and_the_environment_say_what_is_kept_where() {
    let cache = Cache::new();
    assert_eq!([(); 2].map(|()| cache.run("enableVariablesCaching = false", 1).1), [8, 8]);
    assert_eq!(
        [EntryKind::Weights, EntryKind::Programs].map(|kind| cache.files(kind).len()),
        [0, 1]
    );

    let cache = Cache::new();
    let variable =
        Environment::from_pairs([("POPART_CACHE_DIR", cache.0.path().to_str().unwrap())]);
    let cached =
        |options| checked(builder(options).environment(variable.clone()), &layers(), 1).cached;
    assert_eq!(
        ["enableEngineCaching = false", "", ""].map(cached),
        [None, Some(false), Some(true)]
    );
}
