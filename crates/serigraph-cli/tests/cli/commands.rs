//! Reports, flags, the environment and exit statuses.

use std::{fs, io};

use serde_json::json;

use crate::{DIGITS, Folder, array};

#[test]
fn run_gives_the_known_logits() {
    let folder = Folder::new();
    let (report, _) =
        folder.exits(0, "run digits.onnx -i held_out.npz -o out --set microBatchSize=7");
    for part in ["52 micro-batches", "ms to run", "logits: float32[360, 10], min -", "logits.npy"] {
        assert!(report.contains(part), "{report}");
    }
    let (shape, ours) = array::<f32>(&folder.read("out/logits.npy"));
    let known = array::<f32>(&fs::read(format!("{DIGITS}/held_out_logits.npy")).unwrap());
    assert_eq!(shape, known.0);
    assert!(ours.iter().zip(known.1).all(|(ours, known)| (ours - known).abs() < 1e-4));
}

#[test]
fn bench_prints_json_and_says_that_its_data_is_synthetic() {
    let (out, log) = Folder::new().exits(0, "bench digits.onnx --dim rows=3 --runs 4 --json");
    assert!(log.contains("`image` is synthetic: float32[3, 1, 8, 8]"), "{log}");
    let report: serde_json::Value = serde_json::from_str(&out).unwrap();
    assert_eq!(["runs", "rows", "micro_batch"].map(|key| &report[key]), [4, 3, 3]);
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!(
        ["min_ms", "median_ms", "p90_ms", "p95_ms", "p99_ms", "max_ms"].map(number).is_sorted()
    );
    assert!((number("rows_per_second") * number("median_ms") - 3000.0).abs() < 1e-6);
    assert!(cfg!(not(target_os = "linux")) || number("measured_peak_bytes") > 1e6);
    assert!(report.get("profile").is_none());
}

#[test]
fn run_and_bench_profile_their_steps_and_write_a_trace() {
    let folder = Folder::new();
    let (out, _) = folder.exits(0, "run digits.onnx -i held_out.npz --profile");
    assert!(out.contains("profile  1 run of") && out.contains("GFLOP/s  calls  kind"), "{out}");
    let report = folder.json("bench digits.onnx --runs 3 --profile --trace new/t.json --json");
    assert_eq!(report["profile"]["runs"], 3);
    let trace: serde_json::Value = serde_json::from_slice(&folder.read("new/t.json")).unwrap();
    let steps = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["cat"] == "step");
    let calls = report["profile"]["steps"].as_array().unwrap().iter();
    assert_eq!(
        steps.count() as f64,
        calls.map(|s| 3.0 * s["calls"].as_f64().unwrap()).sum::<f64>()
    );

    folder.write("options.json", "{}");
    folder.refuses("run digits.onnx --options options.json --trace options.json", "overwrite");
    folder.refuses("bench digits.onnx --trace digits.onnx/t.json", "cannot write");
    folder.exits(2, "run digits.onnx --trace digits.onnx");
}

#[test]
fn options_come_from_the_file_then_set_then_flags() {
    let folder = Folder::new();
    folder.write("a.toml", "threads = 1\nreplicatedGraphCount = 2\nenableReplicatedGraphs = true");
    folder.write("b.json", r#"{"enable_replicated_graphs": true, "replicated_graph_count": 4}"#);
    let report = folder.json(
        r#"POPLAR_ENGINE_OPTIONS={"exchange.enablePrefetch":"false"} options --json
           --options a.toml --threads 3 --set threads=2 --set replicatedGraphCount=4"#,
    );
    assert_eq!(report["options"]["threads"], 3);
    assert_eq!(report["global_replication_factor"], 4);
    assert_eq!(report["engine_flags"]["exchange.enablePrefetch"], "false");
    let same = folder.json("options --json --options b.json --threads 3");
    assert_eq!(report["fingerprint"].as_str().unwrap(), same["fingerprint"]);

    let effects = report["effects"].as_array().unwrap().iter().filter(|info| info["set"] == true);
    assert_eq!(
        effects.map(|info| json!([info["key"], info["effect"]])).collect::<serde_json::Value>(),
        json!([
            ["threads", "obeyed"],
            ["enableReplicatedGraphs", "obeyed"],
            ["replicatedGraphCount", "obeyed"],
        ])
    );
    assert!(folder.exits(0, "options --threads 3").0.contains("set\n  threads = 3  (obeyed)\n"));
}

#[test]
fn the_environment_selects_a_device_unless_one_is_given() {
    let folder = Folder::new();
    for (variables, device) in [
        ("", "cpu"),
        ("POPLAR_IPUMODEL=yes", "cpu"),
        ("POPLAR_IPUMODEL=1 IPU_COMPILE_ONLY=1", "ipu-model"),
        ("IPU_COMPILE_ONLY=True", "offline-ipu"),
    ] {
        let first = &folder.json(&format!("{variables} devices --json"))[0];
        assert_eq!((&first["id"], &first["type"]), (&json!(0), &json!(device)));
        let options = folder.json(&format!("{variables} options --json"));
        assert_eq!(options["target"]["device_type"], device);
        let (report, _) = folder.exits(0, &format!("{variables} run digits.onnx --device cpu"));
        assert!(report.starts_with("device   cpu"), "{report}");
    }
}

#[test]
fn what_has_no_effect_is_warned_about() {
    let line = "run digits.onnx --set numIOTiles=32 --set engineOptions.a.b=c";
    let (_, log) = Folder::new().exits(0, line);
    for warning in ["no effect on cpu: numIOTiles", "no effect: a.b"] {
        assert!(log.contains(warning), "{log}");
    }
}

#[test]
fn bad_usage_is_status_2() {
    let folder = Folder::new();
    for line in ["", "walk", "run", "devices --fast"] {
        folder.exits(2, line);
    }
    for flags in [
        "--threads 0",
        "--devices 0",
        "--runs 0",
        "--device abacus",
        "--set threads",
        "--dim rows=-1",
        "--dim rows=2 -i held_out.npz",
    ] {
        folder.exits(2, &format!("bench digits.onnx {flags}"));
    }
}

#[test]
fn a_refusal_is_status_1_and_names_its_cause() {
    let folder = Folder::new();
    folder.write("typo.toml", "\nthread = 2");
    for (line, cause) in [
        ("run absent.onnx", "cannot read `absent.onnx`"),
        ("run held_out.npz", "not an ONNX model"),
        ("run digits.onnx --dim row=2", "the named axes are: rows"),
        ("run digits.onnx --memory 1KiB", "the least that would do"),
        ("run digits.onnx --device offline-ipu", "can plan but not run"),
        (
            "run digits.onnx --device ipu-model --set tilesPerIPU=1 --dim rows=360
             --set microBatchSize=360 --set engineOptions.debug.allowOutOfMemory=true",
            "no plan fits in 638976 bytes",
        ),
        (
            "options --options typo.toml",
            "line 2: unknown option `thread`; the nearest is `threads`",
        ),
        ("options --set accumulationFactor=2", "`enableGradientAccumulation` is off"),
        ("POPLAR_ENGINE_OPTIONS=fast options", "not a JSON object"),
    ] {
        folder.refuses(line, cause);
    }
}

#[test]
fn closed_pipes_change_neither_the_status_nor_the_outputs() {
    let folder = Folder::new();
    for (line, status) in [("run digits.onnx -o out", 0), ("options", 0), ("run absent.onnx", 1)] {
        let closed = || io::pipe().unwrap().1;
        let ended = folder.command(line).stdout(closed()).stderr(closed()).status().unwrap();
        assert_eq!(ended.code(), Some(status), "{line}");
    }
    assert_eq!(array::<f32>(&folder.read("out/logits.npy")).0, [1, 10]);
}

#[test]
fn devices_that_would_stand_idle_are_warned_of() {
    let folder = Folder::new();
    let log = |flags: &str| folder.exits(0, &format!("run digits.onnx --devices 3 {flags}")).1;
    let pipeline = "--set virtualGraphMode=Auto --set enablePipelining=true --set microBatchSize=1";
    assert!(
        log(&format!("{pipeline} --dim rows=2")).contains("it has 3 stages, and 2 micro-batches")
    );
    assert!(!log(&format!("{pipeline} --dim rows=3")).contains("WARN"));
    assert!(log("--set virtualGraphMode=Manual").contains("no node is placed on device 1"));
    assert!(log("--set virtualGraphSplitRatios=0.5,0.5").contains("is not read"));
}
