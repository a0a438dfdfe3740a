//! `compile`, and the commands that take what it writes.

use std::fs;

use serde_json::json;

use crate::Folder;

#[test]
fn an_export_is_run_timed_and_inspected_with_its_source_gone() {
    let folder = Folder::new();
    let flags = "--device ipu-model --memory 1MiB --set microBatchSize=16";
    folder.exits(0, &format!("run digits.onnx -i held_out.npz -o direct {flags}"));
    let (report, _) =
        folder.exits(0, &format!("compile digits.onnx -i held_out.npz -o d.serigraph {flags}"));
    assert!(report.contains("saved    d.serigraph, "), "{report}");
    fs::remove_file(folder.path("digits.onnx")).unwrap();

    let (_, log) = folder.exits(0, "run d.serigraph -i held_out.npz -o exported --threads 1");
    assert_eq!(log, "");
    assert!(folder.read("exported/logits.npy") == folder.read("direct/logits.npy"));
    // Synthetic data has the shapes that it was compiled for.
    let bench = folder.json("bench d.serigraph --runs 1 --json");
    assert_eq!((&bench["rows"], &bench["micro_batch"]), (&json!(360), &json!(16)));
    assert!((1..=1 << 20).contains(&bench["peak_bytes"].as_u64().unwrap()));
    let (_, log) = folder.exits(0, "run d.serigraph --device cpu --set memory=");
    assert!(log.contains("`d.serigraph` is rebuilt") && log.contains("for ipu-model"), "{log}");

    let listing = folder.json("inspect d.serigraph --json");
    assert_eq!(listing["inputs"][0]["name"], "image");
    assert_eq!(listing["executable"]["outputs"][0]["shape"], json!([360, 10]));
    assert_eq!(listing["executable"]["options"]["memory"], 1 << 20);
    assert!(folder.exits(0, "inspect d.serigraph").0.contains("option       microBatchSize = 16"));
}

#[test]
fn what_cannot_be_written_or_read_is_refused_by_name() {
    let folder = Folder::new();
    folder.exits(2, "compile digits.onnx -o digits.onnx");
    folder.exits(2, "run digits.onnx --memory 64M");
    folder.refuses(
        "compile digits.onnx --dim rows=1 -o digits.onnx/d.serigraph",
        "cannot write `digits.onnx/d.serigraph`",
    );
    folder.refuses(
        "compile digits.onnx --dim rows=1 -o d.serigraph --device offline-ipu --memory 1kB",
        "the least that would do",
    );
    assert!(!folder.path("d.serigraph").exists());

    folder.exits(0, "compile digits.onnx -o d.serigraph --set compileEngine=false");
    let mut file = folder.read("d.serigraph");
    *file.last_mut().unwrap() ^= 1;
    folder.write("d.serigraph", file);
    folder.write("empty.serigraph", "");
    for command in ["run", "inspect"] {
        folder.refuses(
            &format!("{command} d.serigraph"),
            "`d.serigraph` is damaged: its section \"model\"",
        );
        folder.refuses(
            &format!("{command} empty.serigraph"),
            "`empty.serigraph` is not a Serigraph executable",
        );
    }
}

#[test]
fn no_size_is_made_up_for_an_executable() {
    let folder = Folder::new();
    folder.copier(serigraph::DType::F32, 2, &["y"]);
    let compile = "compile copy.onnx -o c.serigraph";
    folder.refuses(compile, "give --dim a=N --dim b=N, or sample inputs with -i");
    folder.refuses(&format!("{compile} --dim a=4"), "give --dim b=N,");
    assert!(!folder.path("c.serigraph").exists());
    folder.exits(0, &format!("{compile} --dim a=4 --dim b=1"));
    // An executable brings its own sizes.
    folder.exits(0, "compile c.serigraph -o again.serigraph");
    let listing = folder.json("inspect again.serigraph --json");
    assert_eq!(listing["executable"]["inputs"][0]["shape"], json!([4, 1]));
}
