//! `--memory` on the CPU, against the peak that the system saw.

#![cfg(target_os = "linux")]

use serigraph::onnx::writer::ModelWriter;
use serigraph::options::ByteSize;
use serigraph::{DType, Tensor};

use crate::Folder;

/// A table of 24 MiB, and a product with its transpose, as a language model has them. Each row of
/// the output takes 3 MiB.
fn write_model(folder: &Folder) {
    let values = (0..12_000 * 512).map(|at: usize| (at * 7 % 251) as f32 / 251.0 - 0.5);
    let table = Tensor::new([12_000, 512], values.collect()).unwrap();
    let model = ModelWriter::new(18).input("ids", DType::I64, &["rows", "64"]).weight("t", &table);
    let nodes = "a = Gather t ids\nb = Tanh a\nw = Transpose t\ny = MatMul b w";
    folder.write("large.onnx", model.nodes(nodes).finish(&["y"]));
}

pub(crate) fn least(folder: &Folder, job: &str) -> u64 {
    let refusal = folder.exits(1, &format!("run {job} --memory 1MiB")).1;
    let least = refusal.split("would do is ").nth(1).and_then(|rest| rest.split(' ').next());
    least.unwrap().parse().unwrap()
}

/// Runs `job` into the folder `out`, and holds its peak against the prediction and the budget.
fn holds(folder: &Folder, job: &str, budget: u64) {
    let job = format!("{job} --memory {budget}");
    let predicted = folder.json(&format!("plan {job} --json"))["peak_bytes"].as_u64().unwrap();
    let report = folder.exits(0, &format!("run {job} -o out")).0;
    let measured = report.lines().find_map(|line| line.strip_prefix("measured peak "));
    let measured = measured.unwrap().parse::<ByteSize>().unwrap().bytes();
    assert!(measured <= predicted && predicted <= budget, "{job}: {report}");
}

#[test]
fn a_process_stays_within_the_least_budget_and_within_the_prediction() {
    let folder = Folder::new();
    write_model(&folder);
    let job = "--dim rows=6 --threads 2";
    let least = least(&folder, &format!("large.onnx {job}"));
    folder.exits(0, &format!("compile large.onnx {job} -o large.serigraph --no-cache"));
    folder.exits(0, &format!("run large.serigraph {job} -o expected"));

    let more = least + (8 << 20);
    for (budget, model) in [
        (least, "large.onnx --no-cache"),
        (least, "large.serigraph"),
        (more, "large.onnx"),
        (more, "large.onnx"),
    ] {
        holds(&folder, &format!("{model} {job}"), budget);
        assert!(folder.read("out/y.npy") == folder.read("expected/y.npy"));
    }
}

#[test]
fn the_compiler_itself_stays_within_the_least_budget() {
    let (folder, weight) = (Folder::new(), Tensor::new([8, 8], vec![0.1f32; 64]).unwrap());
    let mut model = ModelWriter::new(18).input("h0", DType::F32, &["rows", "8"]);
    for n in 0..2000 {
        let nodes = format!("p{n} = MatMul h{n} w{n}\nh{} = Tanh p{n}", n + 1);
        model = model.weight(&format!("w{n}"), &weight).nodes(&nodes);
    }
    folder.write("chain.onnx", model.finish(&["h2000"]));
    let unrolled = "batchSerializationSettings.method=UnrollStatic --set microBatchSize=50";
    let checked = "enableFloatingPointChecks=true --anchor h300";
    for option in ["constantWeights=true", checked, unrolled] {
        let job = format!("chain.onnx --dim rows=131 --threads 2 --no-cache --set {option}");
        let least = least(&folder, &job);
        holds(&folder, &job, least);
    }
}
