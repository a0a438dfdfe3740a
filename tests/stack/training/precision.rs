//! Storage in float16, stochastic rounding, and loss scaling.

use serigraph::core::{Scalar, f16};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Loss, Optimizer, Tensor, TensorInfo, Trainer};

use super::optimizers::linear;
use super::{Batch, assert_close, builder, changes, classifier, numbers, scaled, unplaced};
use crate::support::{floats, model};

const HALF: &str = "paddleSettings.enableFp16 = true";
const AUTOMATIC: &str = "automaticLossScalingSettings.enabled = true";

fn trainer(bytes: &[u8], optimizer: Optimizer, options: &str) -> Trainer {
    builder(Loss::Model, optimizer, options).build(model(bytes)).unwrap()
}

fn converted(tensor: &Tensor, dtype: DType) -> Tensor {
    let (info, values) = (TensorInfo::new(dtype, tensor.info().shape()).unwrap(), numbers(tensor));
    Tensor::from_fn(info, |at| Scalar::Float(values[at])).unwrap()
}

/// The length of the difference, as a share of that of `expected`.
fn error(actual: &[f64], expected: &[f64]) -> f64 {
    let difference: f64 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

#[test]
fn half_storage_follows_float32_and_is_saved_in_the_models_own_type() {
    let (bytes, batch) = (classifier(16, unplaced), Batch::of_text(8, 3));
    let builder = |options: &str| builder(Loss::CrossEntropy, Optimizer::sgd(0.1), options);
    let plain = batch.run(builder(""), &bytes);
    for more in [
        "",
        "deviceCount = 3",
        "weightTensorLocationSettings.location.storage = 'OffChip'",
        "autoRecomputation = 'Standard'; microBatchSize = 3",
        "deviceType = 'ipu-model'; deviceCount = 2; enablePipelining = true; microBatchSize = 2",
    ] {
        let half = batch.run(builder(&format!("{HALF}; {more}")), &bytes);
        let errors = [error(&half.losses, &plain.losses), error(&half.changes, &plain.changes)];
        assert!(errors[0] < 2e-3 && (1e-4..0.05).contains(&errors[1]), "{more}: {errors:?}");
    }

    let mut trainer = builder(HALF).build(model(&bytes)).unwrap();
    batch.step(&mut trainer);
    let (stored, folder) = (trainer.weight("w1").unwrap(), tempfile::tempdir().unwrap());
    assert_eq!(stored.info().dtype(), DType::F16);
    trainer.save(folder.path().join("trained.onnx")).unwrap();
    let saved = serigraph::Model::open(folder.path().join("trained.onnx")).unwrap();
    let saved = saved.weights().get("w1").unwrap().to_tensor().unwrap();
    assert_eq!(saved, converted(&stored, DType::F32));

    let long = Batch::of_text(4, 200);
    let arena = |options: &str| {
        let options = format!("microBatchSize = 4; {options}");
        long.try_plan(&mut builder(&options).build(model(&bytes)).unwrap()).unwrap().arena_bytes
    };
    assert!(arena(HALF) < arena(""));
}

#[test]
fn a_model_of_16_bit_floats_follows_its_float32_twin() {
    let descend = |dtype| {
        let own = |tensor: Tensor| converted(&converted(&tensor, DType::BF16), dtype);
        let bytes = ModelWriter::new(20)
            .input("x", dtype, &["rows", "8"])
            .weight("first", &own(scaled(&[8, 6], 0.5)))
            .weight("gain", &own(floats(&[6])))
            .weight("second", &own(scaled(&[6, 3], 0.5)))
            .nodes("a = MatMul x first\nb = Tanh a\nc = LayerNormalization b gain\ny = MatMul c second")
            .finish(&["y"]);
        let batch = Batch::new(&[("x", own(floats(&[5, 8])))], floats(&[5, 3]));
        batch.descend(&bytes, Loss::MeanSquaredError, "microBatchSize = 2")
    };
    let plain = descend(DType::F32);
    // Each weight is rounded twice, to 11 or 8 bits, and moves by a few hundredths of itself.
    for (dtype, tolerance) in [(DType::F16, 0.02), (DType::BF16, 0.16)] {
        let narrow = descend(dtype);
        let errors = [error(&narrow.losses, &plain.losses), error(&narrow.changes, &plain.changes)];
        assert!(errors[0] < tolerance / 10.0 && errors[1] < tolerance, "{dtype}: {errors:?}");
    }
}

#[test]
fn half_gradients_are_summed_in_float32() {
    // In float16, 1 + 2^-12 is 1, so the sum would never leave its first term.
    let rows = [vec![32.0f32; 2], vec![32.0 / 4096.0; 2 * 15]].concat();
    let (bytes, _) = linear(&[0.0; 2], &[0.0; 2]);
    let mut trainer = trainer(&bytes, Optimizer::sgd(1.0), &format!("{HALF}; microBatchSize = 1"));
    Batch::new(&[("x", Tensor::new([16, 2], rows).unwrap())], None).step(&mut trainer);
    assert_eq!(changes(&trainer), [-f16::from_f64(1.0 + 15.0 / 4096.0).to_f64(); 2]);
}

#[test]
fn stochastic_rounding_keeps_small_steps_and_follows_the_seed_alone() {
    let (bytes, batch) = linear(&[1.5; 4000], &[1.0; 4000]);
    let moved = |options: &str, seed| {
        let builder = builder(Loss::Model, Optimizer::sgd(1e-4), &format!("{HALF}; {options}"));
        batch.run(builder.seed(seed), &bytes).changes
    };
    assert_eq!(moved("enableStochasticRounding = false", 0), [0.0; 4000]);
    let random = "enableStochasticRounding = true";
    let first = moved(random, 0);
    let mean = first.iter().sum::<f64>() / 4000.0;
    assert!((-2.3e-4..-1.7e-4).contains(&mean), "{mean}");
    assert!(moved(random, 1) != first && moved("", 0) == first);
    let shared =
        format!("{random}; deviceCount = 3; {}", super::optimizers::sharded("optimizerState", ""));
    assert!(moved(&shared, 0) == first);
}

#[test]
fn half_state_takes_half_the_room_and_scaling_keeps_its_small_values() {
    let (bytes, batch) = linear(&[0.0; 2], &[1e-8, -1e-8]);
    let run = |options: &str| {
        let off_chip = "optimizerStateTensorLocationSettings.location.storage = 'OffChip'";
        let options = format!("{off_chip}; paddleSettings.lossScaling = 1e6; {options}");
        batch.run(builder(Loss::Model, Optimizer::adamw(1.0).epsilon(1e-20), &options), &bytes)
    };
    let plain = run("");
    assert_eq!(plain.plan.off_chip_bytes[2], 16);
    for state in ["accl1Type", "accl2Type"] {
        let options = format!("paddleSettings.{state} = 'FLOAT16'");
        let [narrow, kept] = ["false", "true"]
            .map(|on| run(&format!("{options}; paddleSettings.scaledOptimizerState = {on}")));
        assert_eq!(narrow.plan.off_chip_bytes[2], 12);
        assert!(error(&narrow.changes, &plain.changes) > 0.1, "{state}");
        assert!(error(&kept.changes, &plain.changes) < 1e-3, "{state}");
    }
}

#[test]
fn a_loss_scale_keeps_gradients_that_float16_would_lose() {
    let tiny = 2f32.powi(-30);
    let (bytes, batch) = linear(&[0.0; 2], &[tiny, -tiny]);
    for (scale, expected) in [(1, [0.0; 2]), (1024, [-1.0, 1.0])] {
        let options = format!("{HALF}; paddleSettings.lossScaling = {scale}");
        let mut trainer = trainer(&bytes, Optimizer::sgd(tiny.recip().into()), &options);
        assert_eq!(batch.step(&mut trainer).loss_scale(), f64::from(scale));
        assert_eq!(changes(&trainer), expected);
    }
}

/// The gradients of `w` and `a` are 1/2, and those of `v` are 500.
fn uneven() -> (Vec<u8>, Batch<'static>) {
    let full =
        |shape: [usize; 2], x: f32| Tensor::new(shape, vec![x; shape[0] * shape[1]]).unwrap();
    let bytes = ModelWriter::new(18)
        .input("x", DType::F32, &["rows", "1"])
        .input("z", DType::F32, &["rows", "2"])
        .weight("w", &full([1, 2], 0.0))
        .weight("v", &full([1, 2], 0.0))
        .nodes("a = MatMul x w\nb = Mul z v\ny = Add a b")
        .finish(&["y"]);
    (bytes, Batch::new(&[("x", full([1, 1], 1.0)), ("z", full([1, 2], 1000.0))], None))
}

#[test]
fn each_setting_decides_how_far_the_automatic_scale_rises() {
    let (bytes, batch) = uneven();
    let method = "auto.gradientTensorTrackingMethod";
    let tracking = |name| {
        format!("{method} = 'GradientsOfUserSpecifiedTensors'; auto.toTrackTensors = ['{name}']")
    };
    let lenient = "auto.thresholdUpperCountProportion = 1";
    // It doubles until a watched gradient passes the edge, which is 8188 unless it is set.
    for (settings, highest) in [
        (String::new(), 32.0),
        ("deviceCount = 2".into(), 32.0),
        ("auto.binEdgeLocation = 0.5".into(), 128.0),
        ("auto.updatePeriod = 6".into(), 8.0),
        (format!("{method} = 'ConvAndMatmulGradients'"), 16384.0),
        (tracking("v"), 32.0),
        (tracking("w"), 16384.0),
        (tracking("a"), 16384.0),
        (lenient.into(), 32768.0),
        (format!("{lenient}; ensureFp32LossScaleTensor = true"), 524288.0),
    ] {
        let options =
            format!("{AUTOMATIC}; {settings}").replace("auto.", "automaticLossScalingSettings.");
        let mut trainer = trainer(&bytes, Optimizer::sgd(0.1), &options);
        let scales = (0..20).map(|_| batch.step(&mut trainer).loss_scale());
        assert_eq!(scales.fold(0.0, f64::max), highest, "{settings}");
        assert_close(&changes(&trainer), &[-1000.0, -1000.0, -1.0, -1.0], &settings);
    }
    let options = format!("{AUTOMATIC}; {}", tracking("nothing"))
        .replace("auto.", "automaticLossScalingSettings.");
    let built = builder(Loss::Model, Optimizer::sgd(0.1), &options).build(model(&bytes));
    let refusal = built.and_then(|mut trainer| batch.try_step(&mut trainer)).unwrap_err();
    assert!(refusal.to_string().contains("nothing"), "{refusal}");
}

#[test]
fn an_overflow_skips_the_update_under_automatic_scaling_and_else_is_an_error() {
    let (bytes, batch) = uneven();
    let (optimizer, options) =
        (Optimizer::adamw(1.0), format!("{HALF}; paddleSettings.lossScaling = 512"));
    let mut automatic = trainer(&bytes, optimizer, &format!("{options}; {AUTOMATIC}"));
    let steps =
        [(); 3].map(|()| batch.step(&mut automatic)).map(|own| (own.loss_scale(), own.skipped()));
    assert_eq!(steps, [(512.0, true), (256.0, true), (128.0, false)]);
    // The bias correction is that of a first update.
    assert_eq!(changes(&automatic), [-1.0; 4]);

    let mut constant = trainer(&bytes, optimizer, &options);
    assert!(matches!(batch.try_step(&mut constant), Err(Error::Diverged { .. })));
    assert_eq!(changes(&constant), [0.0; 4]);
}
