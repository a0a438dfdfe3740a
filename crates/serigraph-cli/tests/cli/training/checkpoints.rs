//! Runs that are stopped, killed and resumed.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serigraph::DType;

use super::{assert_near, floats, noise, tensor};
use crate::Folder;

const KEEPING: &str = "--checkpoint c.safetensors --resume c.safetensors";

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one() {
    let folder = Folder::for_training();
    let weights =
        [("v", tensor(DType::F32, &[2, 64], noise)), ("w", tensor(DType::F32, &[64, 2], noise))];
    folder.model("net.onnx", "p = MatMul x v; q = Tanh p; r = Dropout q; y = MatMul r w", &weights);
    folder.save("x.npy", &tensor(DType::F32, &[205, 2], noise));
    folder.save("t.npy", &tensor(DType::U8, &[205], |row| f64::from(noise(2 * row) > 0.0)));
    let job = "net.onnx -i x.npy --target t.npy --batch 8 --epochs 8 --shuffle 3 --warmup 5 --lr-schedule cosine --validate 0.1";
    let losses = folder.losses(job);
    let (unbroken, mut names) = (folder.read("out.onnx"), folder.names());
    fs::remove_file(folder.path("out.onnx")).unwrap();

    let job = format!("{job} {KEEPING} --checkpoint-every 1");
    let checkpoint = || fs::read(folder.path("c.safetensors")).ok();
    for round in 0..8 {
        let (before, mut command) =
            (checkpoint(), folder.command(&format!("train {job} -o out.onnx")));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while checkpoint() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(round * 450));
        child.kill().unwrap();
        assert!(child.wait().unwrap().code().is_none_or(|code| code == 0));
    }
    folder.write(".tmp-c.safetensors.new-AbC123", "what a kill leaves where drafts are copied");
    let rest = folder.train(&job);
    let first = rest["first_step"].as_u64().unwrap() as usize;
    assert!(
        first >= 8 && super::numbers(&rest["losses"]) == losses[first..],
        "after {first} steps"
    );
    assert!(folder.read("out.onnx") == unbroken);
    names.splice(..0, ["c.safetensors".into(), "c.safetensors.best".into()]);
    assert_eq!(folder.names(), names);

    for again in [job.as_str(), "net.onnx --epochs 0 --resume c.safetensors.best"] {
        fs::remove_file(folder.path("out.onnx")).unwrap();
        assert!(folder.losses(again).is_empty() && folder.read("out.onnx") == unbroken);
    }
}

#[test]
fn a_run_goes_on_for_more_epochs_but_not_with_other_batches() {
    let folder = Folder::for_training();
    let job = "shift.onnx -i x.npy --target zeros.npy --loss mse --lr 0.1";
    let whole = folder.losses(&format!("{job} --batch 2 --epochs 3"));
    let job = format!("{job} {KEEPING}");
    assert_eq!(folder.losses(&format!("{job} --batch 2")), whole[..3]);
    let checkpoint = folder.read("c.safetensors");
    for (flags, cause) in [
        ("--batch 3", "--batch was 2, but now it is 3"),
        ("--batch 2 --shuffle 0", "--shuffle was not given, but now it is 0"),
        ("--batch 2 --seed 1", "--seed was 0, but now it is 1"),
        ("--batch 2 --validate 0.2", "the number of rows to train on was 5, but now it is 4"),
        ("--batch 2 --optimizer sgd", "is of the optimizer `adamw`"),
        ("--batch 2 --new-head 2", "is of another model"),
    ] {
        folder.refuses_to_train(&format!("{job} {flags} --epochs 3 -o new.onnx"), cause);
    }
    assert!(folder.read("c.safetensors") == checkpoint);
    assert_eq!(folder.losses(&format!("{job} --batch 2 --epochs 3")), whole[3..]);
}

#[test]
fn a_checkpoint_is_not_taken_for_that_of_other_data_or_another_backbone() {
    let folder = Folder::for_training();
    for (name, first) in [("net.onnx", 1.0), ("other.onnx", 2.0)] {
        let weights =
            [("w", floats(&[2, 2], &[first, 0.5, -1.0, 0.25])), ("b", floats(&[2], &[0.0]))];
        folder.model(name, "y = Gemm x w b", &weights);
    }
    folder.save("ones.npy", &floats(&[5, 2], &[1.0]));
    folder.save("same.npy", &tensor(DType::I64, &[5, 2], |at| (at / 2 + 1) as f64));
    let job = format!("net.onnx -i x.npy --target zeros.npy --loss mse --freeze w {KEEPING}");
    folder.train(&format!("{job} --epochs 2"));
    let checkpoint = folder.read("c.safetensors");
    for (old, new, cause) in [
        ("x.npy", "ones.npy", "input `x` in `ones.npy` differs"),
        ("zeros.npy", "ones.npy", "the target in `ones.npy` differs"),
        ("net.onnx", "other.onnx", "`w` does not train, and has other values"),
        ("mse", "l1", "--loss was mse"),
    ] {
        let other = job.replace(old, new);
        for words in [cause, "--resume-anyway"] {
            folder.refuses_to_train(&format!("{other} --epochs 3 -o new.onnx"), words);
        }
        folder.refuses_to_train(
            &format!("{other} --epochs 2 --resume-anyway -o new.onnx"),
            "would be the old one",
        );
        assert!(folder.read("c.safetensors") == checkpoint);
        assert_eq!(folder.train(&format!("{other} --epochs 3 --resume-anyway"))["first_step"], 2);
        folder.write("c.safetensors", &checkpoint);
    }
    folder.refuses_to_train(
        "other.onnx --epochs 0 --resume c.safetensors -o new.onnx",
        "another frozen backbone",
    );
    // The values count, and not the file.
    assert_eq!(folder.losses(&format!("{} --epochs 3", job.replace("x.npy", "same.npy"))).len(), 1);
}

#[test]
fn a_run_neither_passes_off_nor_replaces_the_work_of_another() {
    let folder = Folder::for_training();
    let job = "shift.onnx -i x.npy --target zeros.npy --loss mse";
    folder.refuses_to_train(&format!("{job} {KEEPING} --epochs 0 -o new.onnx"), "cannot be read");
    folder.train(&format!("{job} --epochs 3 --checkpoint c.safetensors"));
    let checkpoint = folder.read("c.safetensors");
    folder.write("copy", &checkpoint);
    folder.write("other.new", &checkpoint);
    for (flags, cause) in [
        ("--checkpoint other".into(), "other.new` exists"),
        ("--checkpoint other --resume other.new --epochs 4".into(), "other.new` exists"),
        (format!("{KEEPING} --epochs 2"), "has already taken 3 steps and this run has 2"),
        (format!("{KEEPING} --epochs 3 --lr 0.5"), "learning rate 0.5"),
        ("--checkpoint c.safetensors".into(), "--overwrite-checkpoint"),
        ("--checkpoint c.safetensors --resume copy --epochs 4".into(), "--overwrite-checkpoint"),
    ] {
        folder.refuses_to_train(&format!("{job} {flags} -o new.onnx"), cause);
    }
    assert!(folder.read("c.safetensors") == checkpoint);
    folder.train(&format!("{job} --checkpoint c.safetensors --overwrite-checkpoint"));
    assert_eq!(folder.train(&format!("{job} {KEEPING} --epochs 2"))["first_step"], 1);
}

/// Runs a job that must stop, and gives `b` of the checkpoint that it keeps.
fn kept(folder: &Folder, model: &str, flags: &str, words: [&str; 2]) -> Vec<f64> {
    ["c.safetensors", "out.onnx"].iter().for_each(|name| drop(fs::remove_file(folder.path(name))));
    let job =
        format!("train {model} {flags} --optimizer sgd --batch 1 {KEEPING} --checkpoint-every 1");
    let (_, log) = folder.exits(1, &format!("{job} -o out.onnx"));
    assert!(words.iter().all(|words| log.contains(words)), "{log}");
    assert!(!folder.path("out.onnx").exists() && !folder.path("c.safetensors.new").exists());
    folder.train(&format!("{model} --epochs 0 --optimizer sgd --resume c.safetensors"));
    folder.trained("b")
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_weights_that_worked() {
    let folder = Folder::for_training();
    folder.save("flawed.npy", &floats(&[4, 2], &[1.0, 1.0, 1.0, 1.0, 1.0, f64::NAN]));
    let words = ["input `x` holds NaN in row 2", "the checkpoint after step 2"];
    assert_near(
        &kept(&folder, "shift.onnx", "-i flawed.npy --loss model --lr 1", words),
        &[-1.0; 2],
    );

    // The first step takes `b` to -0.75, and the second to -3.75, where the logarithm has no value.
    folder.model("log.onnx", "p = Add x b; y = Log p", &[("b", floats(&[2], &[0.0]))]);
    for (rows, cause) in [(3, "step 3 has a loss of NaN"), (2, "not finite after the last step")] {
        folder.save("ones.npy", &floats(&[rows, 2], &[1.0]));
        let words = [cause, "the checkpoint after step 1"];
        assert_near(
            &kept(&folder, "log.onnx", "-i ones.npy --loss model --lr 1.5", words),
            &[-0.75; 2],
        );
    }

    // The second step takes `b` itself past the greatest float.
    folder.model("scale.onnx", "y = Mul x b", &[("b", floats(&[2], &[0.0]))]);
    folder.save("growing.npy", &floats(&[3, 2], &[1e-30, 0.0, 1e10, 0.0]));
    let words = ["`b` is no longer finite", "the checkpoint after step 1"];
    assert_near(
        &kept(&folder, "scale.onnx", "-i growing.npy --loss model --lr 1e30", words),
        &[-0.5, 0.0],
    );
}
