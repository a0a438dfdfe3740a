//! A batch normalisation that was exported in training mode.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Optimizer, Session, Tensor, Trainer};

use super::{Batch, assert_close, builder, numbers};
use crate::support::{model, named};

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values.to_vec()).unwrap()
}

fn normalizer() -> Vec<u8> {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let weights = [("g", 1.0), ("b", 0.0), ("mean", 2.0), ("var", 4.0)].into_iter();
    let writer = weights.fold(writer, |own, (name, value)| own.weight(name, &vector(&[value; 2])));
    let node = "y m v = BatchNormalization x g b mean var training_mode=1 momentum=0.5 epsilon=0.0";
    writer.nodes(node).finish(&["y"])
}

/// Each half of its rows has the means 4 and 0, and the variances 1 and 16.
fn batch() -> Batch<'static> {
    let x = Tensor::new([4, 2], [3f32, -4.0, 5.0, 4.0].repeat(2)).unwrap();
    Batch::new(&[("x", x)], Tensor::new([4, 2], vec![0f32; 8]).unwrap())
}

fn statistics(trainer: &Trainer) -> Vec<f64> {
    ["mean", "var"].map(|name| numbers(&trainer.weight(name).unwrap())).concat()
}

#[test]
fn the_statistics_follow_the_batches_and_evaluation_and_the_saved_model_use_them() {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, path) = (folder.path().join("run"), folder.path().join("m.onnx"));
    let replicas = "enableReplicatedGraphs = true; replicatedGraphCount = 2";
    for options in ["", "microBatchSize = 2", replicas, "memory = '64MiB'"] {
        let builder = builder(Loss::MeanSquaredError, Optimizer::sgd(0.0), options);
        let [mut first, mut second] =
            [(); 2].map(|()| builder.clone().build(model(&normalizer())).unwrap());
        assert_close(&[batch().step(&mut first).loss()], &[1.0], options);
        assert_close(&statistics(&first), &[3.0, 1.0, 2.5, 10.0], options);
        first.checkpoint(&checkpoint, &Default::default()).unwrap();
        second.resume(&checkpoint).unwrap();
        batch().step(&mut second);
        let loss = batch().evaluate(&mut second).loss();
        assert_close(&statistics(&second), &[3.5, 0.5, 1.75, 13.0], options);

        second.save(&path).unwrap();
        let y = numbers(
            Session::open(&path).unwrap().run(named(&batch().0)).unwrap().get("y").unwrap(),
        );
        assert_close(&y[..2], &[-0.5 / 1.75f64.sqrt(), -4.5 / 13f64.sqrt()], options);
        assert_close(&[loss], &[y.iter().map(|y| y * y / 8.0).sum()], options);
    }
}

#[test]
fn frozen_statistics_are_used_as_they_are() {
    let builder = builder(Loss::MeanSquaredError, Optimizer::sgd(0.1), "").train_only("b");
    let mut trainer = builder.build(model(&normalizer())).unwrap();
    assert_close(
        &[batch().step(&mut trainer).loss()],
        &[(1.0 + 36.0 + 9.0 + 4.0) / 16.0],
        "the loss",
    );
    assert_eq!(statistics(&trainer), [2.0, 2.0, 4.0, 4.0]);
}
