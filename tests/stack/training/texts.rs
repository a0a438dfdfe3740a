//! The forms that text needs: skipped padding, the next token, in-batch negatives and adapters.

use serigraph::graph::Weights;
use serigraph::onnx::internal::Lora;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Loss, Model, Optimizer, Tensor};
use tempfile::TempDir;

use super::{Batch, assert_close, builder, numbers, scaled};
use crate::padding::{MASK, POOLED, padded};
use crate::support::{ints, model, named, session};
use crate::tasks::models::attending;

/// Holds the step that `options` take against central differences of the plain loss, weight by weight.
#[track_caller]
fn assert_slopes(model: Model, loss: Loss, batch: &Batch<'_>, options: &str) {
    const STEP: f64 = 0.02;
    let (folder, mut rng) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let path = folder.path().join("moved.onnx");
    let is_adapted = model.weights().iter().any(|it| it.0.as_str().contains("lora_"));
    let only = if is_adapted { "*.lora_[AB].weight" } else { "*" };
    let own = builder(loss, Optimizer::sgd(1.0), options).train_only(only);
    let mut trainer = own.build(model.reparsed().unwrap()).unwrap();
    batch.step(&mut trainer);
    let names = Vec::from_iter(trainer.trainable().map(|it| it.0.to_owned()));
    assert!(names.len() > 1);
    for name in names {
        let old = model.weights().get(name.as_str()).unwrap().to_tensor().unwrap();
        let new = numbers(&trainer.weight(&name).unwrap());
        let gradient = Vec::from_iter(numbers(&old).iter().zip(new).map(|(old, new)| old - new));
        let length = gradient.iter().map(|it| it * it).sum::<f64>().sqrt();
        // Along the gradient, where the slope stands out, and a little in every other direction.
        let spread = (gradient.len() as f64).sqrt();
        let direction =
            Vec::from_iter(gradient.iter().map(|it| it / length + (rng.f64() - 0.5) / spread));
        let loss_at = |step: f64| {
            let moved =
                numbers(&old).into_iter().zip(&direction).map(|(x, d)| (x + step * d) as f32);
            let mut weights = Weights::new();
            weights.insert(name.as_str(), Tensor::new(old.shape(), moved.collect()).unwrap());
            model.save(&path, &weights).unwrap();
            let plain = builder(loss, Optimizer::sgd(1.0), "").build(Model::open(&path).unwrap());
            batch.evaluate(&mut plain.unwrap()).loss()
        };
        let expected = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
        let slope = gradient.iter().zip(&direction).map(|(g, d)| g * d).sum::<f64>();
        assert!((slope - expected).abs() < 0.01 * length, "{name}: {slope} is not {expected}");
    }
}

/// Its vocabulary takes three parts.
fn speller() -> Vec<u8> {
    ModelWriter::new(18)
        .input("input_ids", DType::I64, &["rows", "tokens"])
        .input("attention_mask", DType::I64, &["rows", "tokens"])
        .weight("words", &scaled(&[5000, 8], 1.0))
        .weight("out", &scaled(&[8, 5000], 0.7))
        .weight("bias", &scaled(&[5000], 0.5))
        .nodes("x = Gather words input_ids\nscores = MatMul x out\nlogits = Add scores bias")
        .finish(&["logits"])
}

#[test]
fn the_next_token_has_the_loss_of_whole_logits_and_its_slopes() {
    let ids = [4999, 7, 2048, 2047, 4100, 3, 4096, 0];
    let mask = ints(&[2, 4], &[1, 1, 1, 1, 1, 1, 1, 0]);
    let batch = Batch::new(&[("input_ids", ints(&[2, 4], &ids)), ("attention_mask", mask)], None);
    let outputs = session(&speller(), "").run(named(&batch.0)).unwrap();
    let logits = numbers(outputs.get("logits").unwrap());
    let own = |at: usize| {
        let line = &logits[at * 5000..][..5000];
        line.iter().map(|it| it.exp()).sum::<f64>().ln() - line[ids[at + 1] as usize]
    };
    let expected = [0, 1, 2, 4, 5].map(own).iter().sum::<f64>() / 5.0;
    for options in ["", MASK] {
        let descent = batch.descend(&speller(), Loss::NextToken, options);
        assert_close(&descent.losses[..1], &[expected], options);
        assert_slopes(model(&speller()), Loss::NextToken, &batch, options);
    }
}

#[test]
fn the_logits_of_all_positions_are_never_held() {
    let batch = Batch::new(&padded(0, [1, 1000]), None);
    let own = builder(Loss::NextToken, Optimizer::sgd(0.1), "").build(model(&speller()));
    let plan = serde_json::from_str::<serde_json::Value>(
        &batch.try_plan(&mut own.unwrap()).unwrap().to_json(),
    );
    assert!(plan.unwrap()["arena_bytes"].as_u64().unwrap() < 1000 * 5000 * 4);
}

#[test]
fn a_target_that_copies_the_tokens_is_refused() {
    let inputs = padded(0, [2, 8]);
    let own = builder(Loss::CrossEntropy, Optimizer::sgd(0.1), "").build(model(&speller()));
    let error = Batch::new(&inputs, inputs[0].1.clone()).try_step(&mut own.unwrap()).unwrap_err();
    assert!(error.to_string().contains("next-token"), "{error}");
}

#[test]
fn in_batch_negatives_have_their_slopes_however_the_batch_is_split() {
    let (bytes, batch) = (attending(POOLED, &["pooled"]), Batch::new(&padded(3, [8, 6]), None));
    let rows = numbers(session(&bytes, "").run(named(&batch.0)).unwrap().get("pooled").unwrap());
    let dot =
        |a: usize, b: usize| (0..32).map(|at| rows[a * 32 + at] * rows[b * 32 + at]).sum::<f64>();
    let score = |a, b| 20.0 * dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
    let own = |a| (4..8).map(|b| score(a, b).exp()).sum::<f64>().ln() - score(a, a + 4);
    let whole = batch.descend(&bytes, Loss::InBatchNegatives, "");
    assert_close(&whole.losses[..1], &[(0..4).map(own).sum::<f64>() / 4.0], "the loss");
    assert_slopes(model(&bytes), Loss::InBatchNegatives, &batch, MASK);
    let mean = "accumulationAndReplicationReductionType = 'Mean'";
    let parts = format!("enableGradientAccumulation = true; accumulationFactor = 4; {mean}");
    for options in [MASK, "microBatchSize = 1", "deviceCount = 2", &parts] {
        batch.descend(&bytes, Loss::InBatchNegatives, options).assert_is(&whole, options);
    }
}

#[test]
fn skipping_padding_changes_no_update() {
    let bytes = attending(&format!("{POOLED}\nlogits = MatMul pooled out"), &["logits"]);
    for (seed, rows) in [(0, 7), (1, 1), (2, 40)] {
        let classes = ints(&[rows], &Vec::from_iter((0..rows as i64).map(|it| it % 3)));
        let batch = Batch::new(&padded(seed, [rows, 12]), classes);
        let plain = batch.descend(&bytes, Loss::CrossEntropy, "");
        for more in ["", "deviceCount = 2", "autoRecomputation = 'Standard'", "memory = '8MiB'"] {
            batch
                .descend(&bytes, Loss::CrossEntropy, &format!("{MASK}; {more}"))
                .assert_is(&plain, more);
        }
    }
    let batch = Batch::new(&padded(2, [3, 5]), ints(&[3], &[0, 1, 2]));
    assert_slopes(model(&bytes), Loss::CrossEntropy, &batch, MASK);
}

#[test]
fn adapters_on_floats_and_on_four_bits_have_their_slopes() {
    let levels =
        Tensor::new([32, 1, 16], (0..512).map(|at: u32| (at * at * 7 + at) as u8).collect());
    let four_bits = "com.microsoft.MatMulNBits h levels scales K=32 N=32 bits=4 block_size=32";
    for second in ["MatMul h b", four_bits, &format!("{four_bits} accuracy_level=4")] {
        let bytes = ModelWriter::new(18)
            .input("x", DType::F32, &["rows", "32"])
            .weight("a", &scaled(&[32, 32], 0.2))
            .weight("b", &scaled(&[32, 32], -0.3))
            .weight("levels", levels.as_ref().unwrap())
            .weight("scales", &scaled(&[32], 0.05))
            .nodes(&format!("g = Gemm x a transB=1\nh = Tanh g\ny = {second}"))
            .finish(&["y"]);
        let batch = Batch::new(&[("x", scaled(&[5, 32], 1.0))], scaled(&[5, 32], -2.0));
        let (adapted, adapters) =
            model(&bytes).with_adapters(Lora { rank: 2, scale: 2.0, seed: 0 }, true).unwrap();
        assert_eq!(adapters.len(), 2);
        // The first matrices have no gradient until the second have left zero.
        let (folder, mut weights) = (TempDir::new().unwrap(), Weights::new());
        for (adapter, size) in adapters.iter().zip([0.3, -0.2]) {
            weights.insert(adapter.up.clone(), scaled(&[32, 2], size));
        }
        let path = folder.path().join("adapted.onnx");
        adapted.save(&path, &weights).unwrap();
        assert_slopes(Model::open(&path).unwrap(), Loss::MeanSquaredError, &batch, "");
    }
}
