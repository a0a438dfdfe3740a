//! A job that cannot go on ends with one message, and leaves no output.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serigraph::DType;
use serigraph::onnx::writer::ModelWriter;

use super::{TCP, TIMED_OUT};
use crate::Folder;

const JOB: &str = "run digits.onnx --dim rows=9 -o out";

#[test]
fn a_rank_that_differs_is_named_with_what_differs() {
    let folder = Folder::new();
    let mut other = folder.read("digits.onnx");
    let middle = other.len() / 2;
    other[middle] ^= 1;
    folder.write("other.onnx", other);
    for (third, difference) in [
        (JOB.replace("digits", "other"), "the model is "),
        (format!("{JOB} --set microBatchSize=2"), "`microBatchSize` is 2, where rank 0 has unset"),
        (
            format!("{JOB} --set engineOptions.target.syncMethod=hybrid"),
            "`target.syncMethod` is hybrid",
        ),
        (
            JOB.replace("=9", "=8"),
            "input `image` is float32[8, 1, 8, 8], where rank 0 has float32[9,",
        ),
        ("bench digits.onnx".into(), "the command is `bench`, where rank 0 has `run`"),
    ] {
        let job = format!("-n 2 serigraph {JOB} : -n 1 serigraph {third}");
        folder.fails(&job, &["rank 2 differs from rank 0", difference]);
        assert!(!folder.path("out").exists());
    }
}

#[test]
fn options_that_contradict_the_job_are_refused() {
    let folder = Folder::new();
    for (option, words) in [
        ("globalReplicationFactor=3", ["rank 0: ", "`mpirun -n 3`"]),
        ("globalReplicaOffset=0", ["rank 1: ", "starts at replica 1"]),
        ("engineOptions.target.firstRuntimeReplica=0", ["rank 1: ", "the replicas 0..1"]),
        ("enableDistributedReplicatedGraphs=false", ["rank 0: ", "2 ranks were started"]),
    ] {
        folder.fails(&format!("-n 2 serigraph {JOB} --set {option}"), &words);
    }
}

#[test]
fn a_model_that_mixes_rows_is_refused_by_its_operator() {
    let (folder, model) =
        (Folder::new(), ModelWriter::new(18).input("x", DType::F32, &["rows", "4"]));
    let nodes = "q scale zero = DynamicQuantizeLinear x\ny = DequantizeLinear q scale zero";
    folder.write("mixing.onnx", model.nodes(nodes).finish(&["y"]));
    let job = "-n 2 serigraph run mixing.onnx --dim rows=6";
    folder.fails(job, &["2 ranks would split the rows", "DynamicQuantizeLinear"]);
    folder.succeeds(&format!("{job} --set independentRows=true"));
}

#[test]
fn one_rank_that_fails_stops_the_others() {
    let folder = Folder::new();
    let absent = JOB.replace("digits", "absent");
    folder.fails(
        &format!("-n 2 serigraph {JOB} : -n 1 serigraph {absent}"),
        &["rank 2: ", "absent.onnx"],
    );
    folder.fails(
        "-n 3 serigraph run digits.onnx --dim rows=9 -o digits.onnx",
        &["rank 0: ", "overwrite"],
    );
    assert!(!folder.path("out").exists());
}

/// Kills `rank` of the job once its report has a line that starts with `sign`.
pub(crate) fn kill_one(folder: &Folder, job: &str, sign: &str, rank: usize) {
    let mut mpirun =
        folder.mpirun(job).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(mpirun.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with(sign)), "{job} ended early");
    let threads = fs::read_dir(format!("/proc/{}/task", mpirun.id())).unwrap();
    // A thread may end while they are listed.
    let children = threads.flatten().flat_map(|it| fs::read_to_string(it.path().join("children")));
    let (children, mark) =
        (Vec::from_iter(children).join(" "), format!("\0OMPI_COMM_WORLD_RANK={rank}\0"));
    let is_it = |pid: &&str| {
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap()).contains(&mark)
    };
    let pid = children.split_whitespace().find(is_it).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -9 {pid}")]).status().unwrap().success());
    lines.for_each(drop);
    let output = mpirun.wait_with_output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(!matches!(output.status.code(), Some(0 | TIMED_OUT)), "{job}: {log}");
    assert!(log.contains(&format!("rank {rank} ")) && log.contains("signal 9"), "{job}: {log}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_that_is_killed_ends_the_job_and_leaves_the_old_output() {
    let folder = Folder::new();
    folder.write("out.safetensors", "old");
    let files = || fs::read_dir(folder.path("")).unwrap().count();
    let before = files();
    for (ranks, victim) in [("-n 2", 0), ("-n 3", 2), (&format!("{TCP} -n 2"), 1)] {
        let job =
            format!("{ranks} serigraph run digits.onnx --dim rows=50000000 -o out.safetensors");
        kill_one(&folder, &job, "memory ", victim);
        assert_eq!((folder.read("out.safetensors"), files()), (b"old".to_vec(), before));
    }
}
