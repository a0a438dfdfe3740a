//! Dropout is seeded, and does not depend on how a step is split.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Optimizer, Tensor};

use super::{Batch, builder, changes, scaled};
use crate::support::{floats, model, scalar};

#[test]
fn each_step_drops_other_elements_and_an_evaluation_none() {
    let ones = |shape: [usize; 2]| Tensor::new(shape, vec![1f32; shape[0] * shape[1]]).unwrap();
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "4000"]);
    let writer = writer.weight("w", &ones([1, 4000])).weight("ratio", &scalar(0.25));
    let bytes = writer.nodes("a = Mul x w\ny = Dropout a ratio").finish(&["y"]);
    let batch = Batch::new(&[("x", ones([1, 4000]))], None);
    let builder = |options| builder(Loss::Model, Optimizer::sgd(1.0), options);
    let untouched = |builder: serigraph::TrainerBuilder, steps| {
        let mut trainer = builder.build(model(&bytes)).unwrap();
        assert_eq!(batch.evaluate(&mut trainer).loss(), 1.0);
        (0..steps).for_each(|_| _ = batch.step(&mut trainer));
        Vec::from_iter(
            (0..4000).zip(&changes(&trainer)[1..]).filter(|own| *own.1 == 0.0).map(|own| own.0),
        )
    };
    let first = untouched(builder(""), 1);
    assert!((900..1100).contains(&first.len()), "{}", first.len());
    assert!((190..310).contains(&untouched(builder(""), 2).len()));
    assert_eq!(untouched(builder("").seed(0), 1), first);
    assert_ne!(untouched(builder("").seed(7), 1), first);
    assert_eq!(
        untouched(builder("paddleSettings.randomSeed = 7"), 1),
        untouched(builder("").seed(7), 1)
    );
    assert_eq!(untouched(builder("").dropout(false), 1), [0; 0]);
    assert_eq!(
        untouched(builder("paddleSettings.runtimeOptions.enableEval = true"), 1).len(),
        4000
    );
}

#[test]
fn the_masks_are_the_same_however_the_batch_is_split_or_recomputed() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "3", "8"]);
    let writer = writer.weight("v", &floats(&[8, 8])).weight("w", &scaled(&[8, 8], 0.3));
    // The second mask has its rows on the middle axis.
    let nodes = "a = MatMul x v\nb = Dropout a\nc = Tanh b\nd = Transpose c perm=1,0,2\ne = MatMul d w\n\
                 f = Dropout e\ny = Transpose f perm=1,0,2";
    let bytes = writer.nodes(nodes).finish(&["y"]);
    let batch = Batch::new(&[("x", floats(&[7, 3, 8]))], scaled(&[7, 3, 8], 0.5));
    let descend = |options| batch.descend(&bytes, Loss::MeanSquaredError, options);
    let plain = descend("batchSerializationSettings.factor = 1");
    for options in [
        "microBatchSize = 1",
        "deviceCount = 3; microBatchSize = 2",
        "autoRecomputation = 'RecomputeAll'; microBatchSize = 3",
        "deviceCount = 2; enablePipelining = true; autoRecomputation = 'Pipeline'; microBatchSize = 2",
        "deviceType = 'ipu-model'; microBatchSize = 4",
    ] {
        descend(options).assert_is(&plain, options);
    }
}
