//! What becomes of the model.

use serigraph::graph::Weights;
use serigraph::{DType, Model, Tensor};

use super::{ON_DIGITS, assert_near, floats, noise, tensor};
use crate::{Folder, array};

#[test]
fn the_digits_are_learnt_from_random_weights() {
    let folder = Folder::for_training();
    let (model, mut random) = (Model::open(folder.path("digits.onnx")).unwrap(), Weights::new());
    for (number, weight) in model.trainable().unwrap().into_iter().enumerate() {
        let info = model.weights().get(weight.name.as_str()).unwrap().info();
        let width = (info.elements() / info.shape()[0]) as f64;
        let bound = if info.rank() == 1 { 0.0 } else { (6.0 / width).sqrt() };
        random.insert(
            weight.name,
            tensor(DType::F32, info.shape(), |at| bound * noise(8 * at + number)),
        );
    }
    model.save(folder.path("random.onnx"), &random).unwrap();
    let held_out = "--validate held_out.npz --validate-target held_out_labels.npy";
    let recipe = "--epochs 8 --lr 0.005 --warmup 20 --lr-schedule cosine --shuffle 1";
    let report = folder.train(&format!("random.onnx {ON_DIGITS} {held_out} {recipe}"));
    assert!(report["losses"][0].as_f64().unwrap() > 2.0, "it starts from nothing");

    folder.exits(0, "run out.onnx -i held_out.npz -o scores");
    let (_, logits) = array::<f32>(&folder.read("scores/logits.npy"));
    let (_, labels) = array::<i64>(&folder.read("held_out_labels.npy"));
    let best = |row: &[f32]| (0..10).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as i64;
    let right = logits.chunks(10).zip(&labels).filter(|(row, label)| best(row) == **label).count();
    assert!(right * 100 >= labels.len() * 97, "{right} of {}", labels.len());
    let accuracies = (0..8).map(|at| report["validation"][at]["accuracy"].as_f64().unwrap());
    assert_near(&[accuracies.fold(0.0, f64::max)], &[right as f64 / 360.0]);
}

#[test]
fn no_epochs_only_write_the_model() {
    let folder = Folder::for_training();
    assert!(folder.losses("digits.onnx --epochs 0").is_empty());
    assert!(folder.read("out.onnx") == folder.read("digits.onnx"));
    let head = |seed| {
        folder.train(&format!("digits.onnx --epochs 0 --new-head 3 --seed {seed}"));
        folder.trained("head.weight")
    };
    assert!(head(1).len() == 3 * 64 && head(1) == head(1) && head(1) != head(2));
}

#[test]
fn a_new_head_learns_other_classes_on_frozen_layers_from_a_file_or_an_executable() {
    let folder = Folder::for_training();
    let (_, digits) = array::<i64>(&folder.read("held_out_labels.npy"));
    folder.save("odd.npy", &tensor(DType::Bool, &[360], |row| (digits[row] % 2) as f64));
    folder.exits(0, "compile digits.onnx --dim rows=32 -o digits.serigraph");
    let flags = "-i held_out.npz --target odd.npy --new-head 2 --untie --train-only head.* --lr 0.02 --epochs 4 --validate 0.2";
    let report = folder.train(&format!("digits.serigraph {flags}"));
    assert!(
        report["validation"][3]["accuracy"].as_f64().unwrap() > 0.9,
        "{}",
        report["validation"]
    );
    assert_eq!(report["plan"]["trained_weights"].as_array().unwrap().len(), 2);
    let from_executable = folder.read("out.onnx");
    folder.train(&format!("digits.onnx {flags}"));
    assert!(folder.read("out.onnx") == from_executable);

    let old = Model::open(folder.path("digits.onnx")).unwrap();
    let old = old.weights().get("7.weight").unwrap().to_tensor().unwrap();
    assert!(old.scalars().map(|x| x.to_f64()).eq(folder.trained("7.weight")));
    assert_eq!(folder.json("inspect out.onnx --json")["outputs"][0]["shape"][1], 2);
}

#[test]
fn a_shared_weight_is_listed_and_trains_as_one_until_it_is_untied() {
    let folder = Folder::for_training();
    folder.model("tied.onnx", "p = Mul x w; y = Add p w", &[("w", floats(&[2], &[1.0]))]);
    let line = "tied.onnx -i x.npy --loss model --optimizer sgd --lr 1";
    assert_eq!(folder.train(line)["plan"]["shared_weights"][0]["name"], "w");
    assert_near(&folder.trained("w"), &[-1.0; 2]);
    folder.train(&format!("{line} --untie"));
    assert_near(
        &[folder.trained("w"), folder.trained("y.input1")].concat(),
        &[-0.5, -0.5, 0.5, 0.5],
    );
}

#[test]
fn a_batch_normalization_in_training_mode_is_warned_about_if_it_shares_its_statistics() {
    let folder = Folder::for_training();
    let weights = ["g", "b", "m", "v"].map(|name| (name, floats(&[2], &[1.0])));
    for (operands, warnings, mean) in
        [("m v", 0, 1.0), ("m v training_mode=1", 0, 1.2), ("m m training_mode=1", 1, 1.0)]
    {
        folder.model("norm.onnx", &format!("y = BatchNormalization x g b {operands}"), &weights);
        let (_, log) = folder.exits(0, "train norm.onnx -i x.npy --loss model -o out.onnx");
        assert_eq!(log.matches("export the model in eval mode").count(), warnings, "{log}");
        assert_near(&folder.trained("m"), &[mean; 2]);
    }
}

#[test]
fn constants_are_left_alone_and_listed_until_they_are_asked_for() {
    let folder = Folder::for_training();
    let weights = [
        ("mean", floats(&[2], &[0.5, 0.25])),
        ("w", tensor(DType::F32, &[2, 2], |at| noise(at + 1))),
        ("keep", floats(&[2, 2], &[1.0, 0.0, 1.0, 1.0])),
        ("heat", floats(&[], &[2.0])),
    ];
    folder.model(
        "net.onnx",
        "c = Sub x mean; u = Mul w keep; p = MatMul c u; y = Div p heat",
        &weights,
    );
    let job = "net.onnx -i x.npy --target zeros.npy --loss mse";
    let changed = |flags: &str| {
        folder.train(&format!("{job} {flags}"));
        let is_new = |(name, old): &&(&str, Tensor)| {
            !old.scalars().map(|x| x.to_f64()).eq(folder.trained(name))
        };
        Vec::from_iter(weights.iter().filter(is_new).map(|(name, _)| *name)).join(" ")
    };
    assert_eq!(changed(""), "w");
    assert_eq!(changed("--freeze keep"), "w");
    assert_eq!(changed("--also-train me* --also-train heat"), "mean w heat");
    assert_eq!(changed("--train-only mean"), "mean");
    let plan = folder.json(&format!("plan {job} --json"));
    let left = plan["left_alone"].as_array().unwrap().iter();
    let left =
        Vec::from_iter(left.map(|own| ["name", "reason"].map(|key| own[key].as_str().unwrap())));
    assert_eq!(left, [["mean", "input"], ["keep", "mask"], ["heat", "scalar"]]);
    let text = folder.exits(0, &format!("plan {job}")).0;
    assert!(text.contains("keep: a mask") && text.contains("--also-train"), "{text}");
    folder.refuses_to_train(&format!("{job} --also-train gone -o new.onnx"), "`gone` matches no");
}
