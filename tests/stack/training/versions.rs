//! Checkpoints that earlier runs wrote, and what they say of their model.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{CheckpointFault, DType, Error, Loss, Optimizer, Tensor, Trainer, TrainerBuilder};

use super::tied::transposed;
use super::{Batch, assert_close, builder, numbers};
use crate::support::{ints, model};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

fn tensor(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

/// The fixtures are of one step of SGD on this model, with `mask` at -10000 and an `Elu`.
fn masked(mask: f32, activation: &str) -> Vec<u8> {
    let table = tensor(&[3, 2], &[0.5, -0.25, 1.0, 0.75, -1.0, 0.125]);
    let nodes =
        format!("e = Gather table ids\nh = {activation} e\np = MatMul h copy\ny = Add p mask");
    let writer = ModelWriter::new(18).input("ids", DType::I64, &["rows"]).weight("table", &table);
    let writer = writer.weight("copy", &transposed(&table));
    writer.weight("mask", &tensor(&[3], &[0.0, 0.0, mask])).nodes(&nodes).finish(&["y"])
}

fn batch() -> Batch<'static> {
    Batch::new(&[("ids", ints(&[2], &[0, 2]))], ints(&[2], &[1, 0]))
}

fn plain() -> TrainerBuilder {
    builder(Loss::CrossEntropy, Optimizer::sgd(1.0), "")
}

fn weights(trainer: &Trainer) -> Vec<f64> {
    ["table", "copy", "mask"].map(|name| numbers(&trainer.weight(name).unwrap())).concat()
}

#[test]
fn each_version_goes_on_with_the_weights_that_it_trained() {
    let (bytes, folder) = (masked(-1e4, "Elu"), tempfile::tempdir().unwrap());
    // The first release trained the mask, and the copy by itself.
    for (file, builder, unbroken) in [
        ("version-1-constants", plain().also_train("mask"), model(&bytes).untied().unwrap()),
        ("version-2", plain(), model(&bytes)),
    ] {
        let (mut unbroken, mut path) =
            (builder.build(unbroken).unwrap(), format!("{FIXTURES}/{file}.safetensors").into());
        batch().step(&mut unbroken);
        for _ in 0..2 {
            let mut trainer = plain().build(model(&bytes)).unwrap();
            trainer.resume(&path).unwrap();
            for own in [&mut trainer, &mut unbroken] {
                batch().step(own);
            }
            assert_close(&weights(&trainer)[..14], &weights(&unbroken)[..14], file);
            path = folder.path().join("run");
            trainer.checkpoint(&path, &Default::default()).unwrap();
        }
    }
}

#[test]
fn another_backbone_is_refused_by_name_unless_it_is_wanted() {
    let path = format!("{FIXTURES}/version-2.safetensors");
    for (bytes, words) in
        [(masked(-2e4, "Elu"), "`mask` does not train"), (masked(-1e4, "Celu"), "other nodes")]
    {
        let mut trainer = plain().build(model(&bytes)).unwrap();
        let Err(Error::Checkpoint { fault: CheckpointFault::OtherBackbone { difference }, .. }) =
            trainer.resume(&path)
        else {
            panic!("it is not refused for {words}");
        };
        assert!(difference.contains(words) && trainer.steps() == 0, "{difference}");
        trainer.resume_anyway(&path).unwrap();
        batch().step(&mut trainer);
        assert_eq!(trainer.steps(), 2);
    }
    let mut untied = plain().build(model(&masked(-1e4, "Elu")).untied().unwrap()).unwrap();
    let refusal = untied.resume_anyway(&path).unwrap_err().to_string();
    assert!(refusal.contains("trains `table` and `copy` as one"), "{refusal}");
    let mut frozen = plain().freeze("mask").build(model(&masked(-1e4, "Elu"))).unwrap();
    let refusal = frozen.resume(format!("{FIXTURES}/version-1-constants.safetensors")).unwrap_err();
    assert!(refusal.to_string().contains("it has `mask`"), "{refusal}");
}
