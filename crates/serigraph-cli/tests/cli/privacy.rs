//! No copy of a model's weights can be read by more users than the model can.

#![cfg(unix)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Folder;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn files(folder: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

/// Runs `line` for a user whose new files are open to all.
#[track_caller]
fn run(folder: &Folder, line: &str) -> String {
    let output = folder.after("umask 000", line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_cache_is_made_private_and_an_open_one_is_closed() {
    let (folder, job) = (Folder::new(), "run digits.onnx --cache c");
    let cache = folder.path("c");
    let modes = || (mode(&cache), Vec::from_iter(files(&cache).iter().map(|file| mode(file))));
    run(&folder, job);
    assert_eq!(modes(), (0o700, vec![0o600; 2]));
    // Those of other models are closed too.
    let other = format!("c/{0}-{0}.serigraph-weights", "0".repeat(32));
    folder.write(&other, "");
    files(&cache).iter().for_each(|file| set_mode(file, 0o644));
    set_mode(&cache, 0o755);
    assert!(run(&folder, job).contains(" hit"));
    assert_eq!(modes(), (0o700, vec![0o600; 3]));
}

#[test]
fn a_folder_that_is_not_only_the_caches_keeps_its_permissions() {
    let folder = Folder::new();
    fs::create_dir(folder.path("common")).unwrap();
    set_mode(&folder.path("digits.onnx"), 0o644);
    for (name, open) in [("common", 0o1777), (".", 0o755)] {
        let cache = folder.path(name);
        set_mode(&cache, open);
        run(&folder, &format!("run digits.onnx --cache {name}"));
        let entries =
            serigraph_runtime::store::cache::CacheFolder(cache.clone()).entries().unwrap();
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| mode(&entry.path))), [0o600; 2]);
        assert_eq!((mode(&cache), mode(&folder.path("digits.onnx"))), (open, 0o644));
    }
}

#[test]
fn what_is_compiled_or_trained_is_as_private_as_its_model() {
    for (model, made) in [(0o600, 0o600), (0o440, 0o660), (0o644, 0o666)] {
        let folder = Folder::new();
        let labels = fs::read(format!("{}/held_out_labels.npy", crate::DIGITS)).unwrap();
        folder.write("labels.npy", labels);
        set_mode(&folder.path("digits.onnx"), model);
        run(&folder, "compile digits.onnx --dim rows=1 -o d.serigraph");
        let data = "-i held_out.npz --target labels.npy --batch 360";
        run(&folder, &format!("train d.serigraph {data} --checkpoint c.safetensors -o t.onnx"));
        let names = ["d.serigraph", "c.safetensors", "t.onnx"];
        assert_eq!(names.map(|name| mode(&folder.path(name))), [made; 3]);
    }
    let folder = Folder::new();
    folder.write("labels.npy", fs::read(format!("{}/held_out_labels.npy", crate::DIGITS)).unwrap());
    run(&folder, "train digits.onnx -i held_out.npz --target labels.npy --checkpoint c -o t.onnx");
    set_mode(&folder.path("c"), 0o600);
    run(&folder, "train digits.onnx --epochs 0 --resume c -o resumed.onnx");
    assert_eq!(mode(&folder.path("resumed.onnx")), 0o600);
    folder.write("apart.onnx", crate::hub::external("held_out.npz"));
    set_mode(&folder.path("held_out.npz"), 0o600);
    run(&folder, "compile apart.onnx -o a.serigraph");
    assert_eq!(mode(&folder.path("a.serigraph")), 0o600);
}
