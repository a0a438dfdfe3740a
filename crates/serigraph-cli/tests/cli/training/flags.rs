//! The optimizer's flags, and the plan.

use std::f64::consts::FRAC_1_SQRT_2;

use serigraph::DType;
use serigraph::onnx::writer::ModelWriter;

use super::{ON_DIGITS, assert_near, floats};
use crate::Folder;

/// The loss is the mean of `b`, plus 1, so each element's gradient is a half.
const SLOPE: &str = "shift.onnx -i ones.npy --loss model --batch 1";

fn sloping(rows: usize) -> Folder {
    let folder = Folder::for_training();
    folder.save("ones.npy", &floats(&[rows, 2], &[1.0]));
    folder
}

#[test]
fn the_learning_rate_follows_its_schedule_through_the_epochs() {
    let folder = sloping(3);
    let cosine = [0.5, 1.0, 1.0, 0.5 + FRAC_1_SQRT_2 / 2.0, 0.5, 0.5 - FRAC_1_SQRT_2 / 2.0];
    for (flags, rates) in [
        ("", [1.0; 6]),
        ("--warmup 4", [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
        ("--warmup 10 --lr-schedule linear", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
        ("--warmup 2 --lr-schedule linear", [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]),
        ("--warmup 2 --lr-schedule cosine", cosine),
    ] {
        let mut losses =
            folder.losses(&format!("{SLOPE} --epochs 2 --optimizer sgd --lr 2 {flags}"));
        losses.push(1.0 + folder.trained("b")[0]);
        assert_near(&Vec::from_iter(losses.windows(2).map(|pair| pair[0] - pair[1])), &rates);
    }
}

#[test]
fn each_setting_reaches_the_optimizer() {
    let folder = sloping(2);
    for (flags, weight) in [
        ("--optimizer sgd --lr 1 --momentum 0.5", -1.25),
        ("--optimizer sgd --lr 1 --weight-decay 0.5", -0.75),
        ("--optimizer sgd --lr 1 --clip-norm 0.1", -0.2 * FRAC_1_SQRT_2),
        ("--lr 1", -1.99),
        ("--lr 1 --weight-decay 0 --epsilon 0.5", -1.0),
        ("--optimizer lamb --lr 0.5 --weight-decay 0", -0.75),
    ] {
        folder.train(&format!("{SLOPE} {flags}"));
        assert_near(&folder.trained("b"), &[weight; 2]);
    }
    // The gradients are -1 and then 1, in sign. Without a memory of the first, the second undoes it.
    folder.save("signs.npy", &floats(&[2, 2], &[-9.0, -9.0, 9.0, 9.0]));
    folder.save("t.npy", &floats(&[2, 2], &[0.0]));
    let line = "shift.onnx -i signs.npy --target t.npy --loss l1 --batch 1 --lr 1 --weight-decay 0";
    folder.train(&format!("{line} --betas 0,0.5"));
    assert_near(&folder.trained("b"), &[0.0; 2]);
    folder.train(&format!("{line} --betas 0.5,0"));
    assert_near(&folder.trained("b"), &[2.0 / 3.0; 2]);
}

#[test]
fn dropout_follows_the_seed_and_can_be_turned_off() {
    let folder = sloping(200);
    folder.model("drop.onnx", "p = Add x b; y = Dropout p", &[("b", floats(&[2], &[0.0]))]);
    let losses = |flags| {
        folder.losses(&format!("drop.onnx -i ones.npy --loss model --lr 0 --batch 50 {flags}"))
    };
    assert_near(&losses("--no-dropout"), &[1.0; 4]);
    let first = losses("--seed 1");
    assert!(first == losses("--seed 1") && first != losses("--seed 2"));
    assert!(first.iter().any(|loss| *loss != first[0]), "each step has its own mask: {first:?}");
}

#[test]
fn the_loss_goes_on_the_output_that_is_named() {
    let folder = sloping(1);
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let model = model.weight("b", &floats(&[2], &[2.0])).nodes("y = Add x b\nz = Mul x b");
    folder.write("shift.onnx", model.finish(&["y", "z"]));
    assert_near(&folder.losses(SLOPE), &[3.0]);
    assert_near(&folder.losses(&format!("{SLOPE} --output-name z")), &[2.0]);
}

#[test]
fn the_plan_is_the_same_with_data_without_it_and_in_a_run() {
    let folder = Folder::for_training();
    let flags = "--loss cross-entropy --batch 500 --freeze 0.* --optimizer sgd";
    let plan = folder.json(&format!("plan digits.onnx {flags} --json"));
    let with_data = folder.json(&format!("plan digits.onnx {ON_DIGITS} {flags} --json"));
    let run = &folder.train(&format!("digits.onnx {ON_DIGITS} {flags}"))["plan"];
    assert!(
        plan["rows"] == 500 && plan["trained_weights"].as_array().unwrap().len() == 6,
        "{plan}"
    );
    for key in ["rows", "micro_batch", "arena_bytes", "trained_weights"] {
        assert!(plan[key] == with_data[key] && plan[key] == run[key], "{key}");
    }
    for (flags, rows) in
        [("--loss mse", 32), ("--loss model --dim rows=7", 7), ("--batch 3 --dim rows=7", 3)]
    {
        assert_eq!(folder.json(&format!("plan digits.onnx {flags} --json"))["rows"], rows);
    }
    let text = folder.exits(0, "plan digits.onnx --loss l1").0;
    assert!(text.starts_with("Training") && text.contains("8 weights"), "{text}");
    folder.exits(2, "plan digits.onnx --loss l1 --html plan.html");
}
