//! `--device cuda`.

use crate::Folder;

#[test]
fn without_a_gpu_cuda_is_refused_and_not_left_to_the_cpu() {
    let folder = Folder::new();
    for command in ["run digits.onnx", "selftest"] {
        let line = format!("CUDA_VISIBLE_DEVICES= {command} --device cuda");
        folder.refuses(&line, "the device type cuda is unavailable: the ");
    }
    assert!(!folder.exits(0, "CUDA_VISIBLE_DEVICES= devices").0.contains("cuda"));
    let half = "--set computePrecision=Float16";
    folder.refuses(&format!("selftest {half}"), "is not supported on cpu");
    let (listing, _) = folder.exits(0, &format!("options --device cuda {half}"));
    assert!(listing.contains("computePrecision = \"Float16\"  (obeyed)"), "{listing}");
}

#[test]
#[ignore = "needs an NVIDIA GPU, or the stand-in for one"]
fn on_a_driver_a_run_warns_once_of_what_is_unchecked() {
    let replicas = "--devices 2 --set enableReplicatedGraphs=true --set replicatedGraphCount=2";
    // Larger micro-batches would not fit the stand-in's memory.
    let split = "--set microBatchSize=4";
    let line = format!("run digits.onnx -i held_out.npz --device cuda {replicas} {split}");
    let (report, log) = Folder::new().exits(0, &line);
    assert!(report.contains("logits: float32[360, 10]"), "{report}");
    assert_eq!(log.matches("have not been checked on a GPU").count(), 1, "{log}");
}
