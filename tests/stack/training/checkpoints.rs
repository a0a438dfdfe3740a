//! A run that is resumed goes on as if it had not stopped.

use std::collections::BTreeMap;
use std::path::Path;

use serigraph::onnx::writer::ModelWriter;
use serigraph::{CheckpointFault, DType, Error, Loss, Optimizer, Outcome, Trainer};

use super::optimizers::{linear, sharded, smooth};
use super::{Batch, assert_close, builder, changes, classifier, numbers, scaled, unplaced};
use crate::support::{floats, model, scalar};

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/version-1.safetensors");

fn notes() -> BTreeMap<String, String> {
    [("epoch".into(), "2".into())].into()
}

fn hand_over(from: &mut Trainer, to: &mut Trainer, path: &Path) {
    from.checkpoint(path, &notes()).unwrap();
    assert_eq!((to.resume(path).unwrap(), to.steps()), (notes(), from.steps()));
}

#[test]
fn a_run_that_is_broken_after_any_step_ends_with_the_same_bits() {
    let bytes = ModelWriter::new(20)
        .input("x", DType::F32, &["rows", "24"])
        .weight("first", &scaled(&[24, 40], 0.2))
        .weight("second", &scaled(&[40, 3], 0.2))
        .weight("ratio", &scalar(0.25))
        .nodes("a = MatMul x first\nb = Gelu a\nc = Dropout b ratio\ny = MatMul c second")
        .finish(&["y"]);
    let batch = |rows| Batch::new(&[("x", floats(&[rows, 24]))], floats(&[rows, 3]));
    let batches = [9, 9, 4, 9, 9, 4].map(batch);
    let folder = tempfile::tempdir().unwrap();
    let narrow = "enableStochasticRounding = true; automaticLossScalingSettings = { enabled = true, updatePeriod = 2 }; \
                  paddleSettings = { enableFp16 = true, accl1Type = 'FLOAT16', accl2Type = 'FLOAT16', lossScaling = 3 }";
    for (optimizer, options) in [
        (Optimizer::sgd(0.1).momentum(0.9), "threads = 2".into()),
        (Optimizer::adamw(0.01), narrow.into()),
        (Optimizer::lamb(0.01), format!("deviceCount = 3; {}", sharded("optimizerState", ""))),
    ] {
        let start = |seed| {
            builder(Loss::MeanSquaredError, optimizer, &options)
                .seed(seed)
                .build(model(&bytes))
                .unwrap()
        };
        let mut unbroken = start(5);
        let expected: Vec<Outcome> =
            batches.iter().map(|batch| batch.step(&mut unbroken)).collect();
        let mut trainer = start(5);
        for (batch, expected) in batches.iter().zip(expected) {
            assert_eq!(batch.step(&mut trainer), expected, "{options}");
            // The seed is the checkpoint's.
            let mut next = start(6);
            hand_over(&mut trainer, &mut next, &folder.path().join("run"));
            trainer = next;
        }
        assert!(changes(&trainer) == changes(&unbroken), "{options}");
    }
}

#[test]
fn what_some_replicas_wrote_resumes_on_others() {
    let (bytes, batch) = (classifier(16, unplaced), Batch::of_text(7, 3));
    let folder = tempfile::tempdir().unwrap();
    let arrangements = [
        format!("deviceCount = 3; {}", sharded("optimizerState", "")),
        format!("deviceCount = 2; {}", sharded("accumulator", "")),
        "deviceType = 'ipu-model'; weightTensorLocationSettings.location.storage = 'OffChip'"
            .into(),
        format!(
            "deviceCount = 4; {}",
            sharded("optimizerState", "type = 'Orthogonal', replicaGroupSize = 2")
        ),
    ];
    for optimizer in smooth() {
        let start = |options: &str| {
            builder(Loss::CrossEntropy, optimizer, options).build(model(&bytes)).unwrap()
        };
        let (mut unbroken, mut trainer) = (start(""), start(""));
        for own in [&mut unbroken, &mut trainer] {
            batch.step(own);
        }
        for options in &arrangements {
            let mut next = start(options);
            hand_over(&mut trainer, &mut next, &folder.path().join("run"));
            trainer = next;
            for own in [&mut unbroken, &mut trainer] {
                batch.step(own);
            }
            assert_close(&changes(&trainer), &changes(&unbroken), options);
        }
    }
}

#[test]
fn a_checkpoint_of_version_1_resumes() {
    let (bytes, batch) = linear(&[0.0; 2], &[2.0, 2.0]);
    let optimizer = Optimizer::adamw(1.0).betas(0.5, 0.75).weight_decay(0.0);
    let options = "automaticLossScalingSettings.enabled = true";
    let mut trainer = builder(Loss::Model, optimizer, options).build(model(&bytes)).unwrap();
    // It was written after one step on the gradient (4, -4), so its moments are ±2 and 4.
    assert_eq!((trainer.resume(VERSION_1).unwrap(), trainer.steps()), (notes(), 1));
    assert_close(&changes(&trainer), &[-1.0, 1.0], "the weight");
    assert_eq!(batch.step(&mut trainer).loss_scale(), 2.0);
    let step = 2.0 / 0.75 / f64::sqrt(4.0 / 0.4375);
    assert_close(&changes(&trainer), &[-1.0 - step, 1.0], "the next weight");
}

fn fault<T: std::fmt::Debug>(outcome: Result<T, Error>) -> CheckpointFault {
    match outcome {
        Err(Error::Checkpoint { fault, .. }) => fault,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_checkpoint_of_something_else_is_refused_before_any_of_it_is_used() {
    let (adamw, sgd) = (Optimizer::adamw(1.0), Optimizer::sgd(1.0));
    for (len, optimizer, words) in [(3, adamw, "another model"), (2, sgd, "optimizer `adamw`")] {
        let (bytes, batch) = linear(&vec![0.0; len], &vec![1.0; len]);
        for steps in [0, 1] {
            let mut trainer = builder(Loss::Model, optimizer, "").build(model(&bytes)).unwrap();
            (0..steps).for_each(|_| _ = batch.step(&mut trainer));
            let fault = fault(trainer.resume(VERSION_1)).to_string();
            assert!(fault.contains(words), "{fault}");
            batch.step(&mut trainer);
            assert_eq!(trainer.steps(), steps + 1);
        }
    }
}

#[test]
fn weights_that_overflowed_never_replace_a_good_checkpoint() {
    let (bytes, batch) = linear(&[0.0; 2], &[1.0, 1.0]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let options = "paddleSettings.enableFp16 = true; deviceCount = 2";
    let mut trainer =
        builder(Loss::Model, Optimizer::sgd(40960.0), options).build(model(&bytes)).unwrap();
    batch.step(&mut trainer);
    trainer.checkpoint(&path, &notes()).unwrap();
    batch.step(&mut trainer);
    assert!(matches!(
        fault(trainer.checkpoint(&path, &notes())),
        CheckpointFault::NotFinite { .. }
    ));
    trainer.resume(&path).unwrap();
    assert_eq!(numbers(&trainer.weight("w").unwrap()), [-40960.0; 2]);
}
