//! Several ranks write what one process does.

use std::fs;

use serde_json::{Value, json};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use super::{TWO_HOSTS, TWO_PROCESSES, peaks};
use crate::{Folder, npy};

/// Gives the report of `job` on the `ranks`.
#[track_caller]
fn agrees(folder: &Folder, ranks: &str, job: &str) -> String {
    folder.exits(0, &format!("run {job} -o one.safetensors"));
    let report = folder.succeeds(&format!("{ranks} serigraph run {job} -o all.safetensors"));
    assert!(folder.read("one.safetensors") == folder.read("all.safetensors"), "{ranks} {job}");
    fs::remove_file(folder.path("all.safetensors")).unwrap();
    report
}

#[test]
fn two_and_three_ranks_classify_the_digits_and_one_reports() {
    let folder = Folder::new();
    for ranks in ["-n 2", "-n 3", &format!("{TWO_HOSTS} -n 2")] {
        let report = agrees(&folder, ranks, "digits.onnx -i held_out.npz");
        assert_eq!(report.matches("saved ").count(), 1, "{report}");
    }
}

/// Its outputs have rows on two different axes, rows that know their number and their count, random
/// rows, and no rows.
fn write_varied(folder: &Folder) {
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]).input(
        "bias",
        DType::F32,
        &["3"],
    );
    let model = model.weight("zero", &Tensor::new([], vec![0i64]).unwrap());
    let model = model.weight("one", &Tensor::new([], vec![1i64]).unwrap());
    let nodes = "y = Add x bias\nturned = Transpose y\nshape = Shape x\nrows = Gather shape zero\n\
                 numbers = Range zero rows one\ncount = Cast rows to=1\nshare = Div x count\n\
                 noise = RandomUniformLike x seed=1.0\nrowless = Neg bias";
    let outputs = ["y", "turned", "numbers", "share", "noise", "rowless"];
    folder.write("varied.onnx", model.nodes(nodes).finish(&outputs));
    folder.write("whole.toml", "rowAxes = { bias = -1 }");
}

#[test]
fn any_count_of_rows_comes_out_in_order() {
    let folder = Folder::new();
    write_varied(&folder);
    for rows in ["0", "1", "2", "3", "8 --set microBatchSize=2", "100001"] {
        agrees(&folder, "-n 3", &format!("varied.onnx --options whole.toml --dim rows={rows}"));
    }
}

#[test]
fn batches_anchors_pieces_and_local_devices_keep_their_meaning() {
    let folder = Folder::new();
    write_varied(&folder);
    for options in [
        "--set batchesPerStep=4 --anchor y=Sum --anchor turned=EveryN(2) --anchor share=Final --anchor rowless",
        "--set batchSerializationSettings.factor=4 --set batchSerializationSettings.method=UnrollStatic",
        "--devices 2 --set microBatchSize=1 --set enableReplicatedGraphs=true",
        "--device ipu-model --set paddleSettings.enableDistribution=true",
    ] {
        agrees(
            &folder,
            "-n 2",
            &format!("varied.onnx --options whole.toml --dim rows=7 {options}"),
        );
    }
}

#[test]
fn a_rank_needs_only_its_own_rows_and_no_folder_in_common() {
    let folder = Folder::new();
    folder.copier(DType::I32, 1, &["y"]);
    for (rank, own) in [0..50, 50..100].into_iter().enumerate() {
        // To read the other rank's rows would be to refuse them.
        let rows = (0..100).map(|row| if own.contains(&row) { row } else { i64::MAX });
        let rows = Vec::from_iter(rows.flat_map(i64::to_le_bytes));
        fs::create_dir(folder.path(&format!("host{rank}"))).unwrap();
        folder.write(&format!("host{rank}/x.npy"), npy(1, "<i8", "False", "(100,)", &rows));
    }
    let on = |host| {
        format!(
            "-n 1 --wdir {} serigraph run ../copy.onnx -i x.npy -o out",
            folder.path(host).display()
        )
    };
    folder
        .fails(&format!("{} : {}", on("host0"), on("host0")), &["rank 1: ", "9223372036854775807"]);
    assert!(!folder.path("host0/out").exists());
    folder.succeeds(&format!("{} : {}", on("host0"), on("host1")));
    assert_eq!(crate::array::<i32>(&folder.read("host0/out/y.npy")).1, Vec::from_iter(0..100));
    assert!(!folder.path("host1/out").exists());
}

#[test]
fn the_options_are_filled_in_or_given_as_popart_has_them() {
    let folder = Folder::new();
    let two_each = "--set enableReplicatedGraphs=true --set replicatedGraphCount=2";
    let filled: Value =
        folder.succeeds(&format!("-n 3 serigraph options {two_each} --json")).parse().unwrap();
    assert_eq!(filled["options"]["enableDistributedReplicatedGraphs"], true);
    assert_eq!(filled["global_replication_factor"], 6);
    assert_eq!(filled["engine_flags"]["target.numberRuntimeReplica"], "2");

    folder.write("second.toml", TWO_PROCESSES);
    let job = "run digits.onnx -i held_out.npz -o";
    let rank = format!("-n 1 serigraph {job} all --options second.toml");
    folder.succeeds(&format!("{rank} --set globalReplicaOffset=0 : {rank}"));
    folder.exits(0, &format!("{job} one"));
    assert!(folder.read("one/logits.npy") == folder.read("all/logits.npy"));
}

#[test]
fn bench_and_plan_speak_for_the_whole_job() {
    let folder = Folder::new();
    let json = |job: &str| folder.succeeds(job).parse::<Value>().unwrap();
    let bench = json("-n 2 serigraph bench digits.onnx --dim rows=9 --runs 3 --json");
    assert_eq!(
        [&bench["rows"], &bench["ranks"], &bench["runs"]],
        [&json!(9), &json!(2), &json!(3)]
    );
    let plan = json("-n 2 serigraph plan digits.onnx --dim rows=9 --json");
    assert_eq!(plan["ranks"][1]["sent_bytes"], 4 * 10 * 4);
}

#[test]
fn every_rank_stays_within_the_least_budget_whatever_the_output() {
    let folder = Folder::new();
    let weight = Tensor::new([8, 1 << 15], vec![0.5f32; 8 << 15]).unwrap();
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "8"]).weight("w", &weight);
    folder.write("wide.onnx", model.nodes("y = MatMul x w").finish(&["y"]));
    let job = "wide.onnx --dim rows=1000 --threads 1";
    let refusal =
        folder.exits(1, &format!("plan {job} --set globalReplicationFactor=3 --memory 1MiB")).1;
    let least = refusal.split("would do is ").nth(1).and_then(|rest| rest.split(' ').next());
    let least: u64 = least.unwrap().parse().unwrap();
    assert!(least < 1000 << 17, "the output must not fit");
    let peaks = peaks(&agrees(&folder, "-n 3", &format!("{job} --memory {least}")));
    assert!(peaks.len() == 3 && peaks.iter().all(|&peak| peak <= least), "{peaks:?} of {least}");
}

#[test]
fn a_launcher_that_only_speaks_pmix_is_joined() {
    let folder = Folder::new();
    for (ranks, said) in [(2, "SLURM_STEP_NUM_TASKS=2"), (2, ""), (1, "")] {
        let launcher = format!("env -u OMPI_COMM_WORLD_SIZE -u OMPI_COMM_WORLD_RANK {said}");
        let report = agrees(&folder, &format!("-n {ranks} {launcher}"), "digits.onnx --dim rows=9");
        assert_eq!(report.matches("saved ").count(), 1, "{report}");
    }
}
