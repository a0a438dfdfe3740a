//! However a step is split, it gives the unsplit update.

use std::sync::Arc;

use serigraph::device::ReferenceBackend;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Loss, Optimizer, Tensor};

use super::{Batch, assert_close, builder, changes, classifier, scaled, unplaced};
use crate::support::{floats, ints, model};
use crate::transformer::{encoder, text};

const WHOLE: &str = "threads = 1; batchSerializationSettings.factor = 1";
const MEAN: &str = "accumulationAndReplicationReductionType = 'Mean'";
const THREE_PARTS: &str = "enableGradientAccumulation = true; accumulationFactor = 3";
const TWO_REPLICAS: &str = "enableReplicatedGraphs = true; replicatedGraphCount = 2";
const PIPELINE: &str = "deviceCount = 3; enablePipelining = true; microBatchSize = 1";

fn ways() -> Vec<String> {
    let off_chip = |kind| format!("{kind}TensorLocationSettings.location.storage = 'OffChip'");
    let sharded = |kind| {
        format!(
            "{kind}TensorLocationSettings = {{ minElementsForReplicatedTensorSharding = 30, \
             location.replicatedTensorSharding = 'On' }}"
        )
    };
    let mut ways = vec![
        "threads = 3".into(),
        "threads = 3; microBatchSize = 2".into(),
        "batchSerializationSettings.factor = 3".into(),
        "deviceCount = 3".into(),
        "deviceCount = 8".into(),
        "deviceType = 'ipu-model'; deviceCount = 2".into(),
        format!("{MEAN}; {THREE_PARTS}"),
        format!(
            "{MEAN}; {THREE_PARTS}; {TWO_REPLICAS}; meanAccumulationAndReplicationReductionStrategy = 'Running'"
        ),
        "deviceCount = 2; virtualGraphMode = 'Auto'; virtualGraphSplitRatios = [0.3, 0.7]".into(),
        PIPELINE.into(),
        format!("{PIPELINE}; autoRecomputation = 'Pipeline'; deviceType = 'ipu-model'"),
        format!(
            "{MEAN}; {TWO_REPLICAS}; deviceCount = 4; enablePipelining = true; {}",
            sharded("accumulator")
        ),
        format!("deviceCount = 3; microBatchSize = 2; {}", sharded("accumulator")),
        format!("deviceCount = 3; {}", sharded("optimizerState")),
        "virtualGraphMode = 'ExecutionPhases'; executionPhaseSettings.phases = 3".into(),
        "virtualGraphMode = 'ExecutionPhases'; executionPhaseSettings = { phases = 4, stages = 2 }"
            .into(),
        "delayVarUpdates = true; microBatchSize = 3; threads = 2".into(),
        "decomposeGradSum = false".into(),
        "enableFloatingPointChecks = true; constantWeights = false".into(),
    ];
    ways.extend(["weight", "accumulator", "optimizerState", "activation"].map(off_chip));
    ways.extend(
        ["Standard", "NormOnly", "RecomputeAll"].map(|own| format!("autoRecomputation = '{own}'")),
    );
    let stitches = ["RecomputeAllNonInputs", "AddFwdOutputs", "SafeAddFwdOutputs"];
    ways.extend(stitches.map(|own| format!("autodiffSettings.stitchStrategy = '{own}'")));
    ways
}

fn convolutional() -> Vec<u8> {
    let positive = Tensor::new([4], vec![0.5f32, 1.0, 2.0, 0.7]).unwrap();
    let writer = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "2", "9", "9"])
        .weight("first", &scaled(&[4, 2, 3, 3], 0.3))
        .weight("second", &scaled(&[4, 2, 3, 3], -0.2))
        .weight("gain", &floats(&[4]))
        .weight("bias", &scaled(&[4], 0.5))
        .weight("mean", &scaled(&[4], 0.1))
        .weight("variance", &positive)
        .weight("head", &floats(&[3, 4]));
    let nodes = "a = Conv x first pads=1,1,1,1\nb = BatchNormalization a gain bias mean variance\n\
                 c = Relu b\nd = MaxPool c kernel_shape=2,2\ne = Conv d second strides=2,2 group=2\n\
                 f = GlobalAveragePool e\ng = Flatten f\ny = Gemm g head transB=1";
    writer.nodes(nodes).finish(&["y"])
}

/// A table that is both looked up and multiplied by, in the first stage and in the last.
fn tied() -> Vec<u8> {
    let writer = ModelWriter::new(18).input("ids", DType::I64, &["rows", "len"]);
    let writer = writer.weight("table", &scaled(&[50, 8], 0.5)).weight("w", &floats(&[8, 8]));
    let nodes = "a = Gather table ids\nb = MatMul a w\nc = Tanh b\nd = MatMul c w\n\
                 t = Transpose table\ny = MatMul d t";
    writer.nodes(nodes).finish(&["y"])
}

fn check_all_ways(bytes: &[u8], loss: Loss, batch: &Batch<'_>) {
    let builder = |options: &str| builder(loss, Optimizer::sgd(0.1).momentum(0.5), options);
    let plain = batch.run(builder(WHOLE).backend(Arc::new(ReferenceBackend::default())), bytes);
    assert!(plain.losses[2] < plain.losses[0]);
    for options in ways().iter().map(String::as_str).chain([WHOLE]) {
        batch.run(builder(options), bytes).assert_is(&plain, options);
    }
}

#[test]
fn a_classifier_of_text() {
    check_all_ways(&classifier(16, unplaced), Loss::CrossEntropy, &Batch::of_text(7, 3));
}

#[test]
fn an_encoder_with_attention() {
    check_all_ways(
        &encoder(),
        Loss::MeanSquaredError,
        &Batch::new(&text(7, 5), floats(&[7, 5, 24])),
    );
}

#[test]
fn a_convolutional_network() {
    let batch = Batch::new(&[("x", floats(&[7, 2, 9, 9]))], ints(&[7], &[0, 1, 2, 2, 1, 0, 1]));
    check_all_ways(&convolutional(), Loss::CrossEntropy, &batch);
}

#[test]
fn a_language_model_with_a_tied_table() {
    let Batch(inputs, _) = Batch::of_text(7, 3);
    let next = Vec::from_iter((0..21).map(|at| if at % 5 == 0 { -100 } else { at * 2 }));
    check_all_ways(&tied(), Loss::CrossEntropy, &Batch::new(&inputs, ints(&[7, 3], &next)));
}

#[test]
fn the_plan_shows_the_split_that_was_asked_for() {
    let (bytes, batch) = (classifier(16, unplaced), Batch::of_text(12, 3));
    let shape = |options: &str| {
        let plan = batch.descend(&bytes, Loss::CrossEntropy, options).plan;
        let stages =
            serde_json::from_str::<serde_json::Value>(&plan.to_json()).unwrap()["stages"].clone();
        let devices = stages.as_array().unwrap().iter().map(|stage| stage["device"].to_string());
        (
            plan.replicas,
            plan.micro_batches,
            plan.micro_batch,
            plan.lanes,
            String::from_iter(devices),
        )
    };
    assert_eq!(shape(&format!("threads = 1; {THREE_PARTS}")), (1, 3, 4, 1, "0".into()));
    assert_eq!(
        shape(&format!("threads = 6; {THREE_PARTS}; {TWO_REPLICAS}")),
        (2, 3, 2, 3, "0".into())
    );
    assert_eq!(shape(PIPELINE), (1, 12, 1, 3, "01210".into()));
    let in_turn = "deviceCount = 3; virtualGraphMode = 'Auto'; microBatchSize = 1";
    assert_eq!(shape(in_turn), (1, 12, 1, 1, "01210".into()));
}

#[test]
fn the_users_factors_multiply_a_summed_gradient_and_the_planners_do_not() {
    let (bytes, batch) = (classifier(16, unplaced), Batch::of_text(7, 3));
    let step = |rate, options: &str| {
        batch.run(builder(Loss::CrossEntropy, Optimizer::sgd(rate), options), &bytes)
    };
    let many = "enableGradientAccumulation = true; accumulationFactor = 100";
    for (options, scale) in [
        (THREE_PARTS, 3.0),
        (TWO_REPLICAS, 2.0),
        (&format!("{THREE_PARTS}; {TWO_REPLICAS}; microBatchSize = 1"), 6.0),
        (&format!("{THREE_PARTS}; deviceCount = 2"), 3.0),
        (many, 7.0),
    ] {
        let summed = step(0.1 / scale, options);
        summed.assert_is(&step(0.1, WHOLE), options);
        assert_eq!(summed.plan.gradient_scale, scale);
        assert!(summed.plan.to_string().contains(&format!("{scale} × that of the mean")));
    }
    let none = "accumulationAndReplicationReductionType = 'NoReduction'";
    let refused = builder(Loss::L1, Optimizer::sgd(0.1), none).build(model(&bytes));
    assert!(matches!(refused, Err(Error::NoReduction)));
}

#[test]
fn a_running_mean_holds_gradients_whose_sum_overflows() {
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", "2"]);
    let bytes = writer.weight("w", &scaled(&[2], 1e-30)).nodes("y = Mul x w").finish(&["y"]);
    let batch = Batch::new(&[("x", Tensor::new([3, 2], vec![3e38f32; 6]).unwrap())], None);
    let step = |strategy: &str| {
        let options = format!(
            "{MEAN}; {THREE_PARTS}; meanAccumulationAndReplicationReductionStrategy = '{strategy}'"
        );
        batch.try_step(
            &mut builder(Loss::Model, Optimizer::sgd(0.0), &options).build(model(&bytes)).unwrap(),
        )
    };
    assert_close(&[step("Running").unwrap().gradient_norm().unwrap()], &[1.5e38 * 2f64.sqrt()], "");
    assert!(step("Post").unwrap_err().to_string().contains("a gradient that is not finite"));
}

#[test]
fn the_bits_do_not_depend_on_timing_nor_when_deterministic_on_the_threads() {
    let (bytes, batch) = (classifier(48, unplaced), Batch::of_text(23, 40));
    let run = |options: &str| batch.descend(&bytes, Loss::CrossEntropy, options).changes;
    for options in
        ["microBatchSize = 1", "engineOptions = { 'target.deterministicWorkers' = 'true' }"]
    {
        let first = run(&format!("threads = 1; {options}"));
        for threads in [2, 5] {
            assert!(run(&format!("threads = {threads}; {options}")) == first, "{options}");
        }
    }
    assert!(run(PIPELINE) == run(PIPELINE));
}

#[test]
fn rows_that_mix_are_split_only_by_the_user() {
    let writer =
        ModelWriter::new(18).input("x", DType::F32, &["rows", "3"]).weight("w", &floats(&[3]));
    let bytes = writer.nodes("a = Mul x w\ny = Softmax a axis=0").finish(&["y"]);
    let batch = Batch::new(&[("x", floats(&[4, 3]))], scaled(&[4, 3], 0.5));
    let descend = |options: &str| batch.descend(&bytes, Loss::L1, options);
    let (plain, shared) = (descend(WHOLE), descend("deviceCount = 2"));
    shared.assert_is(&plain, "two devices");
    assert!(
        shared.plan.to_string().contains("`y` (Softmax) needs all the rows"),
        "{}",
        shared.plan
    );
    let halves = descend("microBatchSize = 2");
    assert!((halves.losses[0] - plain.losses[0]).abs() > 0.01);
    descend(&format!("{MEAN}; {TWO_REPLICAS}")).assert_is(&halves, "two replicas");
}

#[test]
fn a_model_of_fixed_rows_takes_any_multiple_and_rows_may_lie_on_another_axis() {
    let of = |dims: &[&str], nodes: &str| {
        let writer =
            ModelWriter::new(18).input("x", DType::F32, dims).weight("w", &floats(&[3, 2]));
        writer.nodes(nodes).finish(&["y"])
    };
    let (x, target) = (floats(&[6, 3]), floats(&[6, 2]));
    let batch = Batch::new(&[("x", x.clone())], target.clone());
    let plain = batch.descend(&of(&["rows", "3"], "y = MatMul x w"), Loss::L1, WHOLE);
    for rows in ["1", "2"] {
        batch
            .descend(&of(&[rows, "3"], "y = MatMul x w"), Loss::L1, "deviceCount = 2")
            .assert_is(&plain, rows);
    }
    let fours = builder(Loss::L1, Optimizer::sgd(0.1), "");
    let mut fours = fours.build(model(&of(&["4", "3"], "y = MatMul x w"))).unwrap();
    assert!(matches!(batch.try_step(&mut fours), Err(Error::FixedRows { size: 4, rows: 6 })));
    assert!(changes(&fours).iter().all(|&change| change == 0.0));

    let x = x.as_slice::<f32>().unwrap();
    let across = Tensor::new([3, 6], (0..18).map(|at| x[at % 6 * 3 + at / 6]).collect()).unwrap();
    let bytes = of(&["3", "rows"], "t = Transpose x\ny = MatMul t w");
    let options = "rowAxes = { x = 1 }; microBatchSize = 4";
    Batch::new(&[("x", across)], target)
        .descend(&bytes, Loss::L1, options)
        .assert_is(&plain, options);
}
