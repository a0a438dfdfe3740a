//! Which rows each step gets, and data as people save it.

use serigraph::DType;
use serigraph::onnx::writer::ModelWriter;

use super::{assert_near, floats, tensor};
use crate::Folder;

/// With these, a row's loss is its number from 1.
const STILL: &str = "shift.onnx -i x.npy --target zeros.npy --loss l1 --lr 0";

#[test]
fn rows_go_in_order_and_the_short_last_batch_is_used() {
    let folder = Folder::for_training();
    let report = folder.train(&format!("{STILL} --batch 2 --epochs 2"));
    assert_near(&super::numbers(&report["losses"]), &[1.5, 3.5, 5.0, 1.5, 3.5, 5.0]);
    assert_eq!(super::numbers(&report["step_ms"]).len(), 6);
    assert_eq!(report["plan"]["rows"], 2);
    assert_near(&folder.losses(STILL), &[3.0]);
}

#[test]
fn each_epoch_is_shuffled_anew_and_targets_stay_with_their_rows() {
    let folder = Folder::for_training();
    let losses = |seed| folder.losses(&format!("{STILL} --batch 1 --epochs 2 --shuffle {seed}"));
    let first = losses(1);
    assert!(first[..5] != first[5..] && first == losses(1) && first != losses(2));
    for epoch in first.chunks(5) {
        assert!((1..=5).all(|row| epoch.contains(&row.into())), "{epoch:?}");
    }
    let own = "shift.onnx -i x.npy --target x.npy --loss l1 --lr 0 --batch 2 --shuffle 1";
    assert_eq!(folder.losses(own), [0.0; 3]);
}

#[test]
fn held_out_rows_are_scored_by_their_number_and_not_trained_on() {
    let folder = Folder::for_training();
    let report = folder.train(&format!("{STILL} --batch 2 --epochs 2 --validate 0.6"));
    assert_near(&super::numbers(&report["losses"]), &[1.5, 1.5]);
    let second = &report["validation"][1];
    assert!(
        second["loss"] == 4.0 && second["epoch"] == 2 && second["accuracy"].is_null(),
        "{second}"
    );

    folder.save("scores.npy", &floats(&[3, 2], &[1.0, 0.0]));
    folder.save("classes.npy", &floats(&[5], &[0.0]));
    folder.save("held.npy", &floats(&[3], &[0.0, -100.0, 1.0]));
    let line = "shift.onnx -i x.npy --target classes.npy --lr 0 --batch 2 --validate x=scores.npy --validate-target held.npy";
    let scored = &folder.train(line)["validation"][0];
    let loss = (1.0 + 1f64.exp()).ln() - 0.5;
    assert_near(&["loss", "accuracy"].map(|key| scored[key].as_f64().unwrap()), &[loss, 0.5]);
    let shown = folder.exits(0, &format!("train {line} -o out.onnx")).0;
    assert!(shown.contains("held out: loss 0.8133, accuracy 50.00%"), "{shown}");
}

#[test]
fn inputs_are_cut_along_their_row_axes() {
    let folder = Folder::for_training();
    let model = ModelWriter::new(18).input("x", DType::F32, &["2", "rows"]);
    let model = model.input("scale", DType::F32, &["2"]).weight("b", &floats(&[2], &[0.0]));
    let model = model.nodes("t = Transpose x\np = Mul t scale\ny = Add p b");
    folder.write("across.onnx", model.finish(&["y"]));
    folder
        .save("x.npy", &floats(&[2, 5], &[1.0, 2.0, 3.0, 4.0, 5.0, 10.0, 20.0, 30.0, 40.0, 50.0]));
    folder.save("scale.npy", &floats(&[2], &[2.0, 1.0]));
    let line = "across.onnx -i x=x.npy -i scale=scale.npy --target zeros.npy --loss l1 --lr 0 --batch 2 --set rowAxes.x=1";
    assert_near(&folder.losses(&format!("{line} --set rowAxes.scale=-1")), &[9.0, 21.0, 30.0]);
    folder.refuses_to_train(&format!("{line} -o new.onnx"), "`x` has 5 rows, but `scale` has 2");
    folder.refuses_to_train(&format!("{line} --set rowAxes.scale=1 -o new.onnx"), "on axis 1");
}

#[test]
fn an_input_without_rows_may_decide_a_shape() {
    let folder = Folder::for_training();
    let model = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let model = model.input("times", DType::I64, &["2"]).weight("b", &floats(&[1, 2], &[0.0]));
    folder.write("tiled.onnx", model.nodes("p = Add x b\ny = Tile p times").finish(&["y"]));
    folder.save("times.npy", &tensor(DType::I32, &[2], |at| [1.0, 3.0][at]));
    folder.save("wide.npy", &floats(&[5, 6], &[0.0]));
    let data = "tiled.onnx -i x=x.npy -i times=times.npy --target wide.npy --set rowAxes.times=-1";
    let line = format!("{data} --loss l1 --optimizer sgd --lr 1 --batch 3");
    for flags in ["", "--set microBatchSize=1", "--memory 1GiB"] {
        assert_near(&folder.losses(&format!("{line} {flags}")), &[2.0, 4.0]);
        assert_near(&folder.trained("b"), &[-1.0; 2]);
    }
    assert_eq!(folder.json(&format!("plan {line} --json"))["trained_weights"][0], "b");
}

#[test]
fn targets_of_any_type_give_the_same_loss() {
    let folder = Folder::for_training();
    folder.save("wide.npy", &tensor(DType::F64, &[5, 2], |at| (at % 2) as f64));
    let (class, sum) = (|row: usize| f64::from(row < 2), (1.0 + 1f64.exp()).ln());
    for (dtype, shape) in [
        (DType::I64, &[5][..]),
        (DType::I32, &[5, 1]),
        (DType::U8, &[5]),
        (DType::Bool, &[5]),
        (DType::F64, &[5]),
        (DType::F32, &[5, 1]),
        (DType::F64, &[5, 2]),
        (DType::U8, &[5, 2]),
    ] {
        let one_hot = |at: usize| f64::from(class(at / 2) == (at % 2) as f64);
        let is_dense = shape == [5, 2];
        folder.save(
            "t.npy",
            &tensor(dtype, shape, |at| if is_dense { one_hot(at) } else { class(at) }),
        );
        assert_near(&folder.losses("shift.onnx -i wide.npy --target t.npy"), &[sum - 0.4]);
        if is_dense {
            assert_near(&folder.losses("shift.onnx -i wide.npy --target t.npy --loss mse"), &[0.6]);
        }
    }
}

#[test]
fn bad_data_and_paths_are_refused_before_any_step() {
    let folder = Folder::for_training();
    let ends_in = |dtype, shape: &[usize], last| {
        let count: usize = shape.iter().product();
        tensor(dtype, shape, |at| if at + 1 == count { last } else { 0.0 })
    };
    for (target, loss, cause) in [
        (
            ends_in(DType::I64, &[5], 2.0),
            "cross-entropy",
            "holds 2, but the model's classes are 0 to 1",
        ),
        (ends_in(DType::I8, &[5], -1.0), "cross-entropy", "holds -1"),
        (ends_in(DType::F32, &[5], 0.5), "cross-entropy", "holds 0.5"),
        (ends_in(DType::F32, &[5, 2], 3.0), "cross-entropy", "probability, from 0 to 1"),
        (
            ends_in(DType::I64, &[5, 3], 0.0),
            "cross-entropy",
            "int64[5, 3], but the output for 2 rows",
        ),
        (
            ends_in(DType::I64, &[4], 0.0),
            "cross-entropy",
            "is int64[4], but the inputs have 5 rows",
        ),
        (ends_in(DType::F32, &[5, 2], f64::NAN), "mse", "holds NaN"),
        (ends_in(DType::F64, &[5, 2], 1e300), "mse", "holds 1e300"),
        (ends_in(DType::F32, &[5, 3], 0.0), "l1", "float32[5, 3], but the output"),
        (ends_in(DType::F32, &[5, 2], 0.0), "model", "--target has no use"),
    ] {
        folder.save("t.npy", &target);
        let line =
            format!("shift.onnx -i x.npy --target t.npy --loss {loss} --batch 2 -o out.onnx");
        folder.refuses_to_train(&line, cause);
    }
    folder.save("none.npy", &floats(&[0, 2], &[0.0]));
    folder.save("wide.npy", &floats(&[5, 3], &[0.0]));
    let fixed = ModelWriter::new(18).input("x", DType::F32, &["2", "2"]);
    let fixed = fixed.weight("b", &floats(&[2], &[0.0])).nodes("y = Add x b");
    folder.write("fixed.onnx", fixed.finish(&["y"]));
    let good = format!("{STILL} -o out.onnx");
    for (line, cause) in [
        ("shift.onnx -o out.onnx".into(), "training needs data"),
        ("shift.onnx -i x.npy -o out.onnx".into(), "give it with --target"),
        (good.replace("x.npy", "none.npy"), "has no rows"),
        (good.replace("x.npy", "wide.npy"), "is float32[5, 3], but the model wants"),
        (good.replace("x.npy", "z=x.npy"), "no input `z`"),
        (good.replace("shift", "fixed") + " --batch 4", "cannot take a batch of 1 rows"),
        (format!("{good} -i x.npy"), "given twice"),
        (format!("{good} --validate x.npy"), "give it with --validate-target"),
        (format!("{good} --validate x.npy --validate-target wide.npy"), "float32[5, 3]"),
        (format!("{good} --validate 0.01"), "none to hold out"),
        (format!("{good} --validate 1"), "none of the 5 rows to train on"),
        (format!("{good} --validate 0.2 --validate-target x.npy"), "has no use"),
        (format!("{good} --output-name z"), "no output `z`"),
        (format!("{good} --freeze nothing"), "nothing"),
        (format!("{good} --momentum 0.9"), "momentum"),
        (format!("{good} --checkpoint ./out.onnx"), "both the model to write and a checkpoint"),
        (format!("{good} --checkpoint x.npy"), "would overwrite `x.npy`"),
        (format!("{good} --checkpoint x.npy/c"), "cannot write `x.npy/c`"),
        (format!("{good} --resume gone"), "gone"),
        (format!("{STILL} -o x.npy/out.onnx"), "cannot write `x.npy/out.onnx`"),
        (format!("{STILL} -o zeros.npy"), "would overwrite `zeros.npy`"),
        (format!("{STILL} -o shift.onnx"), "would overwrite `shift.onnx`"),
    ] {
        folder.refuses_to_train(&line, cause);
    }
}

#[test]
fn a_fraction_that_would_hold_out_a_whole_class_of_a_sorted_file_is_refused() {
    let folder = Folder::for_training();
    folder.save("x.npy", &floats(&[20, 2], &[1.0]));
    folder.save("t.npy", &tensor(DType::U8, &[20], |row| f64::from(row >= 15)));
    let job = "shift.onnx -i x.npy --target t.npy --shuffle 1";
    folder.refuses_to_train(
        &format!("{job} --validate 0.25 -o out.onnx"),
        "class 1 would never be trained",
    );
    assert_eq!(folder.losses(&format!("{job} --validate 0.1")).len(), 1);
}
