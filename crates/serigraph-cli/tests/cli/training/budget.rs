//! `--memory`, against the peak that the system saw.

#![cfg(target_os = "linux")]

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor, TensorInfo};

use super::{ON_DIGITS, assert_near, noise, numbers, tensor};
use crate::Folder;

const MIB: u64 = 1 << 20;

/// The least budget that `job` names, and what `job` reports in it.
fn in_the_least_budget(folder: &Folder, job: &str) -> (u64, serde_json::Value) {
    let refusal = folder.exits(1, &format!("train {job} --memory 1MiB -o out.onnx --json")).1;
    let least = refusal.split("would do is ").nth(1).and_then(|rest| rest.split(' ').next());
    let least: u64 = least.and_then(|least| least.parse().ok()).expect(&refusal);
    let report = folder.train(&format!("{job} --memory {least}"));
    let [measured, predicted] = [&report["measured_peak_bytes"], &report["plan"]["peak_bytes"]];
    let [measured, predicted] = [measured, predicted].map(|bytes| bytes.as_u64().unwrap());
    assert!(measured <= predicted && predicted <= least, "{measured}, {predicted}, {least}");
    (least, report)
}

#[test]
fn a_model_whose_state_exceeds_the_budget_is_edited_trained_resumed_and_saved_within_it() {
    const LAYERS: u64 = 32;
    let (folder, weight) =
        (Folder::for_training(), tensor(DType::F32, &[512, 512], |at| noise(at) / 13.0));
    let mut model = ModelWriter::new(18).input("h0", DType::F32, &["rows", "512"]);
    for n in 0..LAYERS {
        let nodes = format!("p{n} = MatMul h{n} w{}\nh{} = Tanh p{n}", n / 2, n + 1);
        model = if n % 2 == 0 { model.weight(&format!("w{}", n / 2), &weight) } else { model }
            .nodes(&nodes);
    }
    folder.write("deep.onnx", model.finish(&[&format!("h{LAYERS}")]));
    folder.save("x.npy", &tensor(DType::F32, &[8, 512], noise));
    folder.save("t.npy", &tensor(DType::U8, &[8], |row| (row % 3) as f64));
    let job = "deep.onnx -i x.npy --target t.npy --untie --new-head 3 --batch 6 --validate 0.25 --lr 1e-5 --threads 2";
    let free = folder.losses(&format!("{job} --epochs 2"));

    let (least, first) = in_the_least_budget(&folder, &format!("{job} --checkpoint c.safetensors"));
    assert!(least < 2 * LAYERS * MIB, "{least} would hold the optimizer's state");
    let (_, second) =
        in_the_least_budget(&folder, &format!("{job} --resume c.safetensors --epochs 2"));
    assert_near(&[first, second].map(|report| numbers(&report["losses"])).concat(), &free);
}

#[test]
fn a_batch_counts_against_the_budget_and_the_rest_of_the_data_does_not() {
    let folder = Folder::for_training();
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "65536"]);
    let model = model.weight("w", &tensor(DType::F32, &[65536], noise)).nodes("y = Mul x w");
    folder.write("wide.onnx", model.finish(&["y"]));
    // A row is 256 KiB, and they all are 64 MiB.
    let rows = TensorInfo::new(DType::F32, [256, 65536]).unwrap();
    folder.save("x.npy", &Tensor::zeros(rows).unwrap());
    let job =
        |batch| format!("wide.onnx -i x.npy --loss model --shuffle 1 --threads 2 --batch {batch}");
    let [small, large] = [8, 72].map(|batch| in_the_least_budget(&folder, &job(batch)).0);
    assert!(large < 64 * MIB && (large - small).abs_diff(16 * MIB) < MIB, "{small}, {large}");
}

#[test]
fn the_least_budget_also_serves_a_last_batch_that_needs_more() {
    let folder = Folder::for_training();
    let model = ModelWriter::new(18).input("h0", DType::F32, &["rows", "4"]);
    let layers = (0..60).map(|n| format!("p{n} = MatMul h{n} w\nh{} = Tanh p{n}\n", n + 1));
    let model = model.weight("w", &tensor(DType::F32, &[4, 4], noise));
    folder.write("deep.onnx", model.nodes(&String::from_iter(layers)).finish(&["h60"]));
    folder.save("x.npy", &tensor(DType::F32, &[11, 4], noise));
    // Its five rows take two sizes of micro-batch, and so two programs.
    let job = "deep.onnx -i x.npy --loss model --batch 6 --set microBatchSize=3";
    assert_eq!(numbers(&in_the_least_budget(&folder, job).1["losses"]).len(), 2);
}

#[test]
fn a_folder_that_cannot_take_off_chip_tensors_is_named_and_no_model_is_written() {
    let folder = Folder::for_training();
    let before = folder.names();
    for kind in ["optimizerState", "accumulator", "weight"] {
        let off_chip = format!("--set {kind}TensorLocationSettings.location.storage=OffChip");
        let flags = format!("{ON_DIGITS} {off_chip} --set microBatchSize=8 -o new.onnx");
        let mut command = folder.command(&format!("train digits.onnx {flags}"));
        let output = command.env("TMPDIR", "absent").output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{kind}: {log}");
        assert!(log.contains("in `absent`") && log.contains("set `TMPDIR`"), "{kind}: {log}");
        assert_eq!(folder.names(), before, "{kind}");
    }
}
