//! Each loss against its formula, and the targets that are refused.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Loss, Optimizer, Tensor};

use super::{Batch, assert_close, builder, changes, numbers};
use crate::support::{floats, ints, model, scalar};

/// Its gradient by `b` is the sum over the rows of that by `y`.
fn shifted(tail: &str, output: &str) -> Vec<u8> {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]);
    let writer = writer.weight("b", &floats(&[3])).weight("three", &scalar(3.0));
    let writer = writer.weight("tall", &ints(&[4], &[0, 3, 1, 1]));
    writer.nodes(&format!("y = Add x b\n{tail}")).finish(&[output])
}

fn outputs(rows: usize) -> Vec<f64> {
    let (x, b) = (numbers(&floats(&[rows, 3])), numbers(&floats(&[3])));
    x.iter().zip(b.iter().cycle()).map(|(x, b)| x + b).collect()
}

/// Holds a step on four rows, whole and split, against a loss and its gradient by `y`.
#[track_caller]
fn check(bytes: &[u8], loss: Loss, target: Option<Tensor>, (value, gradient): (f64, Vec<f64>)) {
    let batch = Batch::new(&[("x", floats(&[4, 3]))], target);
    for options in ["", "microBatchSize = 3", "deviceCount = 3"] {
        let mut trainer = builder(loss, Optimizer::sgd(1.0), options).build(model(bytes)).unwrap();
        assert_close(&[batch.evaluate(&mut trainer).loss()], &[value], options);
        let outcome = batch.step(&mut trainer);
        let sums = [0, 1, 2].map(|at| -gradient[at..].iter().step_by(3).sum::<f64>());
        assert_close(&[outcome.loss()], &[value], options);
        assert_close(&changes(&trainer)[..3], &sums, options);
        let norm = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
        assert_close(&[outcome.gradient_norm().unwrap()], &[norm], options);
    }
}

fn cross_entropy(chances: &[f64], count: f64) -> (f64, Vec<f64>) {
    let (mut value, mut gradient) = (0.0, Vec::new());
    for (y, chances) in outputs(4).chunks(3).zip(chances.chunks(3)) {
        let (total, weight) = (y.iter().map(|y| y.exp()).sum::<f64>(), chances.iter().sum::<f64>());
        for (y, chance) in y.iter().zip(chances) {
            value -= chance * (y - total.ln()) / count;
            gradient.push((weight * y.exp() / total - chance) / count);
        }
    }
    (value, gradient)
}

#[test]
fn distances_are_means_over_all_elements() {
    let target = Tensor::new([4, 3], vec![0.25f64; 12]).unwrap();
    let errors = Vec::from_iter(outputs(4).iter().map(|y| y - 0.25));
    let of = |value: fn(f64) -> f64, slope: fn(f64) -> f64| {
        let slopes = errors.iter().map(|&error| slope(error) / 12.0).collect();
        (errors.iter().map(|&error| value(error) / 12.0).sum(), slopes)
    };
    let bytes = shifted("", "y");
    check(&bytes, Loss::MeanSquaredError, Some(target.clone()), of(|e| e * e, |e| 2.0 * e));
    check(&bytes, Loss::L1, Some(target), of(f64::abs, f64::signum));
}

#[test]
fn cross_entropy_takes_classes_or_probabilities_and_looks_behind_a_softmax() {
    let one_hot = [0., 0., 1., 1., 0., 0., 0., 0., 0., 0., 1., 0.];
    for bytes in [
        shifted("", "y"),
        shifted("p = Softmax y", "p"),
        shifted("p = LogSoftmax y", "p"),
        shifted("r = Reshape y tall\ns = Softmax r axis=1\np = Flatten s", "p"),
    ] {
        let classes = ints(&[4, 1], &[2, 0, -100, 1]);
        check(&bytes, Loss::CrossEntropy, Some(classes), cross_entropy(&one_hot, 3.0));
        let chances = [0.5, 0.5, 0.0].repeat(4);
        let target = Tensor::new([4, 3], chances.clone()).unwrap();
        check(&bytes, Loss::CrossEntropy, Some(target), cross_entropy(&chances, 4.0));
    }
}

#[test]
fn behind_a_sigmoid_classes_get_cross_entropy_and_labels_a_binary_one() {
    let labels = [1., 0., 1., 0., 0., 0.25, -100., 1., 1., 0., 0., 0.];
    let binary = || {
        let (mut value, mut gradient) = (0.0, Vec::new());
        for (y, label) in outputs(4).into_iter().zip(labels) {
            let (p, share) = (1.0 / (1.0 + (-y).exp()), f64::from(label >= 0.0) / 11.0);
            value -= share * (label * p.ln() + (1.0 - label) * (1.0 - p).ln());
            gradient.push(share * (p - label));
        }
        (value, gradient)
    };
    let target = || Tensor::new([4, 3], labels.to_vec()).ok();
    check(&shifted("", "y"), Loss::BinaryCrossEntropy, target(), binary());
    for bytes in [shifted("p = Sigmoid y", "p"), shifted("s = Sigmoid y\np = Reshape s tall", "p")]
    {
        check(&bytes, Loss::BinaryCrossEntropy, target(), binary());
        check(&bytes, Loss::CrossEntropy, target(), binary());
        let one_hot = [0., 0., 1., 1., 0., 0., 0., 0., 0., 0., 1., 0.];
        let classes = ints(&[4], &[2, 0, -100, 1]);
        check(&bytes, Loss::CrossEntropy, Some(classes), cross_entropy(&one_hot, 3.0));
    }
}

#[test]
fn binary_cross_entropy_is_right_at_zero_and_where_the_sigmoid_saturates() {
    let row = |values: [f32; 3]| Tensor::new([1, 3], values.to_vec()).unwrap();
    let writer =
        ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]).weight("b", &row([0.0; 3]));
    let start = |last: &str| {
        let bytes = writer.clone().nodes(&format!("s = Add x b\ny = {last} s")).finish(&["y"]);
        builder(Loss::BinaryCrossEntropy, Optimizer::sgd(3.0), "").build(model(&bytes)).unwrap()
    };
    let batch = |target| Batch::new(&[("x", row([0.0, 200.0, -200.0]))], row(target));
    let mut trainer = start("Sigmoid");
    let refused = batch([1.0, 2.0, 0.0]).try_step(&mut trainer);
    assert!(matches!(refused, Err(Error::NoProbability { value: 2.0, row: 0 })));
    let outcome = batch([1.0, 0.0, 0.0]).step(&mut trainer);
    assert_close(&[outcome.loss()], &[(2f64.ln() + 200.0) / 3.0], "the loss");
    assert_close(&changes(&trainer), &[0.5, -1.0, 0.0], "the step");
    assert_eq!(outcome.accuracy(), Some(1.0 / 3.0));
    let refused = batch([1.0, 0.0, 0.0]).try_step(&mut start("Softmax")).unwrap_err();
    assert!(refused.to_string().contains("the output is a softmax"), "{refused}");
}

#[test]
fn the_classes_of_an_image_are_its_channels() {
    let expected = || cross_entropy(&[0., 0., 1., 1., 0., 0., 0., 1., 0., 0., 1., 0.], 4.0);
    let tall = shifted("r = Reshape y tall", "r");
    check(&tall, Loss::CrossEntropy, Some(ints(&[4], &[2, 0, 1, 1])), expected());
    let wide = shifted("r = Reshape y tall\nw = Concat r r axis=3", "w");
    let labels = ints(&[4, 1, 2], &[2, 2, 0, 0, 1, 1, 1, 1]);
    check(&wide, Loss::CrossEntropy, Some(labels), expected());

    let across = Tensor::new([4, 3, 1, 2], [1f32, 0.].repeat(12)).unwrap();
    let mut trainer =
        builder(Loss::CrossEntropy, Optimizer::sgd(1.0), "").build(model(&wide)).unwrap();
    let refused = Batch::new(&[("x", floats(&[4, 3]))], across).try_step(&mut trainer);
    assert!(matches!(refused, Err(Error::Chances { sum: 3.0, row: 0, classes: 3 })));
}

#[test]
fn an_output_whose_rows_are_not_first_is_refused_even_if_its_shape_fits() {
    let builder = builder(Loss::L1, Optimizer::sgd(1.0), "");
    let mut trainer = builder.build(model(&shifted("t = Transpose y", "t"))).unwrap();
    let batch = Batch::new(&[("x", floats(&[3, 3]))], floats(&[3, 3]));
    let error = batch.try_step(&mut trainer).unwrap_err().to_string();
    assert!(error.contains("does not have the rows on its first axis"), "{error}");
}

#[test]
fn a_models_mean_over_the_labels_that_it_does_not_ignore_is_split() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]);
    let writer = writer.input("labels", DType::I64, &["rows"]).weight("b", &floats(&[3]));
    let nodes = "y = Add x b\nl = SoftmaxCrossEntropyLoss y labels ignore_index=-100";
    let bytes = writer.nodes(nodes).finish(&["l"]);
    let (x, labels) = (floats(&[4, 3]), ints(&[4], &[2, -100, -100, 1]));
    let plain = Batch::new(&[("x", x.clone())], labels.clone());
    let plain = plain.descend(&shifted("", "y"), Loss::CrossEntropy, "");
    for options in ["", "microBatchSize = 1", "deviceCount = 3"] {
        let batch = Batch::new(&[("x", x.clone()), ("labels", labels.clone())], None);
        let own = batch.descend(&bytes, Loss::Model, options);
        assert_close(&own.losses, &plain.losses, options);
        assert_close(&own.changes, &plain.changes[..3], options);
        assert!(!own.plan.to_string().contains("Rows mix"), "{}", own.plan);
    }
}

#[test]
fn a_gradient_that_overflows_at_every_loss_scale_stops_the_run() {
    let bytes = shifted("z = Sub y y\nr = Sqrt z", "r");
    let builder =
        builder(Loss::Model, Optimizer::sgd(1.0), "automaticLossScalingSettings.enabled = true");
    let mut trainer = builder.build(model(&bytes)).unwrap();
    let batch = Batch::new(&[("x", floats(&[2, 3]))], None);
    assert!((0..14).all(|_| batch.step(&mut trainer).skipped()));
    assert!(matches!(batch.try_step(&mut trainer), Err(Error::Diverged { step: 15, .. })));
}

#[test]
fn accuracy_counts_the_first_highest_score() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let ones = Tensor::new([2], vec![1f32; 2]).unwrap();
    let bytes = writer.weight("w", &ones).nodes("y = Mul x w").finish(&["y"]);
    let mut trainer =
        builder(Loss::CrossEntropy, Optimizer::sgd(0.0), "").build(model(&bytes)).unwrap();
    let x = Tensor::new([5, 2], vec![0f32, 0., 0., 0., 1., 2., 3., 2., 0., 1.]).unwrap();
    let outcome = Batch::new(&[("x", x)], ints(&[5], &[0, 1, 1, 0, -100])).step(&mut trainer);
    assert_eq!((outcome.accuracy(), outcome.count()), (Some(0.75), 4));
}

#[test]
fn a_loss_that_the_model_computes_is_split_where_it_is_a_sum_over_rows() {
    let tail =
        "s = Mul y y\nm = ReduceMean s\nt = Mul b b\np = ReduceSum t\nq = Div p three\nl = Add m q";
    let (y, b) = (outputs(4), numbers(&floats(&[3])));
    let value = y.iter().map(|y| y * y / 12.0).chain(b.iter().map(|b| b * b / 3.0)).sum();
    let slopes = y.iter().zip(b.iter().cycle()).map(|(y, b)| y / 6.0 + b / 6.0).collect();
    let tail = tail.replace("Mean s", "Mean s keepdims=0").replace("Sum t", "Sum t keepdims=0");
    check(&shifted(&tail, "l"), Loss::Model, None, (value, slopes));
}

#[test]
fn a_batch_that_is_refused_or_diverges_changes_nothing() {
    for options in ["", "deviceCount = 2"] {
        let builder = builder(Loss::CrossEntropy, Optimizer::adamw(0.1), options);
        let mut trainer = builder.clone().build(model(&shifted("", "y"))).unwrap();
        let (x, good) = ([("x", floats(&[2, 3]))], ints(&[2], &[0, 1]));
        let nan = Tensor::new([2, 3], vec![0.0, 0.0, 0.0, 0.0, f32::NAN, 0.0]).unwrap();
        for (batch, message) in [
            (Batch::new(&x, None), "give one"),
            (Batch::new(&x, ints(&[3], &[0, 1, 2])), "the inputs have 2 rows"),
            (Batch::new(&x, ints(&[2], &[0, 3])), "row 1 of the target has class 3"),
            (Batch::new(&x, floats(&[2])), "give integer classes"),
            (Batch::new(&[("x", floats(&[0, 3]))], ints(&[0], &[])), "no rows"),
            (Batch::new(&[("x", nan)], good.clone()), "step 1 has a loss of NaN"),
        ] {
            let error = batch.try_step(&mut trainer).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
        let mut fresh = builder.build(model(&shifted("", "y"))).unwrap();
        let batch = Batch::new(&x, good);
        assert_eq!(batch.step(&mut trainer), batch.step(&mut fresh));
        assert_eq!((trainer.steps(), changes(&trainer)), (1, changes(&fresh)));
    }
}

#[test]
fn a_fault_in_one_replica_is_reported_and_leaves_all_in_step() {
    let bytes = super::classifier(16, super::unplaced);
    let sharded = "deviceCount = 2; microBatchSize = 1; \
        accumulatorTensorLocationSettings = { minElementsForReplicatedTensorSharding = 1, location.replicatedTensorSharding = 'On' }";
    for options in
        ["threads = 3; microBatchSize = 1", "deviceCount = 2; enablePipelining = true", sharded]
    {
        let builder = builder(Loss::CrossEntropy, Optimizer::sgd(0.1), options);
        let [mut trainer, mut fresh] =
            [(); 2].map(|()| builder.clone().build(model(&bytes)).unwrap());
        let bad = Batch::new(&[("ids", ints(&[5, 1], &[1, 2, 3, 50, 4]))], ints(&[5], &[0; 5]));
        let error = bad.try_step(&mut trainer).unwrap_err();
        assert!(
            matches!(error, Error::Backend(_)) && error.to_string().contains("index 50"),
            "{error}"
        );
        let good = Batch::of_text(5, 1);
        assert_eq!(good.step(&mut trainer), good.step(&mut fresh));
        assert_eq!(changes(&trainer), changes(&fresh));
    }
}

#[test]
fn the_learning_rate_changes_without_compiling() {
    let spy = std::sync::Arc::new(crate::support::Spy::default());
    let builder = builder(Loss::Model, Optimizer::sgd(1.0), "").backend(spy.clone());
    let mut trainer = builder.build(model(&shifted("", "y"))).unwrap();
    let batch = Batch::new(&[("x", floats(&[4, 3]))], None);
    batch.step(&mut trainer);
    let programs = spy.programs();
    trainer.set_learning_rate(5.0).unwrap();
    batch.step(&mut trainer);
    assert_close(&changes(&trainer)[..3], &[-2.0; 3], "two steps");
    assert_eq!(spy.programs(), programs);
    assert!(trainer.set_learning_rate(f64::NAN).is_err());
}
