//! The options of distribution, in a process that `mpirun` did not start.

use serde_json::json;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Tensor};

use crate::Folder;

const SIX_REPLICAS: &str = "--set enableDistributedReplicatedGraphs=true --set globalReplicationFactor=6 \
     --set enableReplicatedGraphs=true --set replicatedGraphCount=2";

#[test]
fn a_plan_shows_what_each_rank_would_send() {
    let (folder, job) = (Folder::new(), format!("plan digits.onnx --dim rows=11 {SIX_REPLICAS}"));
    let plan = folder.json(&format!("{job} --json"));
    let rank = |first, rows, sent| json!({ "first_replica": first, "replicas": 2, "rows": rows, "sent_bytes": sent });
    assert_eq!(plan["ranks"], json!([rank(0, 4, 0), rank(2, 4, 160), rank(4, 3, 120)]));
    assert_eq!(plan["rows"], 4);
    assert_eq!(folder.json(&format!("{job} --set globalReplicaOffset=4 --json"))["rows"], 3);
    let text = folder.exits(0, &job).0;
    assert!(text.contains("rank 2 has 2 replicas and 3 rows, and sends 120 B per step"), "{text}");
    assert_eq!(folder.json("plan digits.onnx --json")["ranks"], json!([]));
    folder.refuses("plan digits.onnx --set globalReplicationFactor=4000000000", "is the most");
}

#[test]
fn a_run_is_refused_with_the_way_to_start_or_build_it() {
    let folder = Folder::new();
    let fix = if cfg!(feature = "mpi") { "`mpirun -n 3`" } else { "--features mpi" };
    for options in [SIX_REPLICAS, "--set globalReplicationFactor=3"] {
        folder.refuses(&format!("run digits.onnx {options}"), fix);
    }
    let flags = r#"POPLAR_ENGINE_OPTIONS={"target.firstRuntimeReplica":1}"#;
    folder.refuses(
        &format!("{flags} run digits.onnx"),
        "the replicas 1..2, but this process has 0..1",
    );
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    let folder = Folder::new();
    for job in [
        "OMPI_COMM_WORLD_SIZE=2 run digits.onnx -o out",
        "run digits.onnx -o out --set enableDistributedReplicatedGraphs=true",
        "run digits.onnx -o out --set paddleSettings.enableDistribution=true",
    ] {
        folder.refuses(job, "`cargo build --release -p serigraph-cli --features mpi`");
        assert!(!folder.path("out").exists());
    }
    folder.exits(0, "OMPI_COMM_WORLD_SIZE=1 run digits.onnx");
}

#[test]
fn a_plan_of_training_shows_the_gradients_that_leave_each_rank() {
    let folder = Folder::new();
    let weight = Tensor::new([1200], vec![0.0f32; 1200]).unwrap();
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "1200"]).weight("b", &weight);
    folder.write("shift.onnx", model.nodes("y = Add x b").finish(&["y"]));
    let job = "plan shift.onnx --loss mse --batch 8";
    let sent = |options: &str| {
        folder.json(&format!("{job} {options} --json"))["ranks"][1]["sent_bytes"].take()
    };
    assert_eq!(sent("--set globalReplicationFactor=3"), 2 * 2 * 4800 / 3);
    // Each of its two replicas trades a sixth, twice, with each of four others.
    assert_eq!(sent(SIX_REPLICAS), 2 * 4 * 2 * 4800 / 6);
    assert!(
        folder
            .exits(0, &format!("{job} {SIX_REPLICAS}"))
            .0
            .contains("rank 0 has 2 replicas and 4 rows")
    );
}

#[test]
fn a_task_of_srun_does_not_do_the_whole_job_by_itself() {
    let (folder, job) = (Folder::new(), "SLURM_NTASKS=2 run digits.onnx -o out");
    let task = format!("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 {job}");
    let fix = if cfg!(feature = "mpi") { "`srun --mpi=pmix`" } else { "--features mpi" };
    for rank in 0..2 {
        folder.refuses(&format!("{task} SLURM_PROCID={rank}"), fix);
        assert!(!folder.path("out").exists());
    }
    folder.exits(0, &format!("{job} SLURM_PROCID=0"));
    folder.exits(0, &format!("{task} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"));
    folder.exits(0, &format!("{task} SLURM_PROCID=1 SERIGRAPH_ALONE=1"));
}
