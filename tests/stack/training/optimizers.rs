//! The optimizers, and the options that arrange their work.

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Error, Loss, Optimizer, Tensor};

use super::{Batch, Descent, assert_close, builder, changes, classifier, unplaced};
use crate::support::model;

/// A model whose loss is the mean of `x * w`, with a batch that gives `w` this gradient.
pub(super) fn linear(weight: &[f32], gradient: &[f32]) -> (Vec<u8>, Batch<'static>) {
    let len = weight.len();
    let writer = ModelWriter::new(18).input("x", DType::F32, &["rows", &len.to_string()]);
    let writer = writer.weight("w", &Tensor::new([len], weight.to_vec()).unwrap());
    let x = Tensor::new([1, len], gradient.iter().map(|g| g * len as f32).collect()).unwrap();
    (writer.nodes("y = Mul x w").finish(&["y"]), Batch::new(&[("x", x)], None))
}

#[test]
fn the_first_step_is_the_one_that_the_formula_gives() {
    let (bytes, batch) = linear(&[3.0, 4.0], &[6.0, -8.0]);
    let (sgd, adamw) = (Optimizer::sgd(1.0), Optimizer::adamw(1.0).weight_decay(0.0));
    let (lamb, root) = (Optimizer::lamb(1.0).weight_decay(0.0), f64::sqrt);
    let l2 = "paddleSettings.weightDecayMode = 'l2_regularization'";
    for (optimizer, options, expected) in [
        (sgd, "", [-6.0, 8.0]),
        (sgd.clip_norm(5.0), "paddleSettings.lossScaling = 100", [-3.0, 4.0]),
        (sgd.weight_decay(0.5), "", [-7.5, 6.0]),
        (adamw, "", [-1.0, 1.0]),
        (adamw.weight_decay(3.0), "", [-10.0, -11.0]),
        (adamw.weight_decay(3.0), l2, [-1.0, -1.0]),
        (adamw, "paddleSettings.useNoBiasOptimizer = true", [-root(10.0), root(10.0)]),
        (lamb, "", [-root(12.5), root(12.5)]),
        (lamb, "paddleSettings.maxWeightNorm = 2", [-root(2.0), root(2.0)]),
    ] {
        let mut trainer = builder(Loss::Model, optimizer, options).build(model(&bytes)).unwrap();
        assert_close(&[batch.step(&mut trainer).gradient_norm().unwrap()], &[10.0], options);
        assert_close(&changes(&trainer), &expected, &format!("{optimizer}; {options}"));
    }
    let refused = builder(Loss::Model, adamw.momentum(0.9), "").build(model(&bytes));
    assert!(matches!(refused, Err(Error::Train(_))));
}

fn run(optimizer: Optimizer, options: &str) -> Descent {
    let builder = builder(Loss::CrossEntropy, optimizer, options);
    Batch::of_text(8, 3).run(builder, &classifier(16, unplaced))
}

/// A wide epsilon keeps rounding errors in tiny gradients from deciding the step.
pub(super) fn smooth() -> [Optimizer; 2] {
    [Optimizer::adamw(0.01).epsilon(0.01), Optimizer::lamb(0.05).epsilon(0.01).clip_norm(0.1)]
}

pub(super) fn sharded(kind: &str, domain: &str) -> String {
    format!(
        "{kind}TensorLocationSettings = {{ minElementsForReplicatedTensorSharding = 30, location = \
         {{ storage = 'OffChip', replicatedTensorSharding = 'On', shardingDomain = {{ {domain} }} }} }}"
    )
}

#[test]
fn each_sharding_domain_leaves_a_replica_its_share_and_gives_the_plain_update() {
    for optimizer in smooth() {
        let plain = run(optimizer, "");
        for (domain, members) in [
            ("type = 'All'", 6),
            ("type = 'Consecutive', replicaGroupSize = 2", 2),
            ("type = 'Orthogonal', replicaGroupSize = 3", 3),
            ("type = 'None'", 1),
        ] {
            // The table, the four layers and the head are shared. Eight vectors are too small.
            let shares = [800usize, 256, 256, 256, 256, 80].map(|len| len.div_ceil(members));
            let share = shares.iter().sum::<usize>() as u64 + 8 * 16;
            let state = format!("deviceCount = 6; {}", sharded("optimizerState", domain));
            let both = format!("{state}; {}", sharded("accumulator", domain));
            for (options, sums) in [(state, 0), (both, 4 * share)] {
                let shared = run(optimizer, &options);
                shared.assert_is(&plain, &options);
                assert_eq!(shared.plan.off_chip_bytes, [0, sums, 8 * share], "{options}");
            }
        }
    }
}

#[test]
fn merging_takes_fewer_runs_and_collectives_for_the_same_bits() {
    let optimizer = smooth()[0];
    let replicas = format!("deviceCount = 2; {}", sharded("optimizerState", "type = 'All'"));
    let apart = run(optimizer, &replicas);
    // Eight small weights are reduced, six large ones scattered and gathered, and the norm summed.
    assert_eq!((apart.plan.updates, apart.plan.collectives), (14, 21));
    let threshold = "mergeVarUpdateMemThreshold = 800";
    for (options, counts) in [
        ("mergeVarUpdate = 'All'".into(), (1, 21)),
        ("mergeVarUpdate = 'AutoLoose'".into(), (1, 21)),
        (format!("mergeVarUpdate = 'AutoLoose'; {threshold}"), (5, 21)),
        ("mergeVarUpdate = 'AutoTight'; mergeVarUpdateMemThreshold = 2160".into(), (2, 21)),
        ("mergeVarUpdate = 'AutoLoose'; mergeVarUpdateMemThreshold = 2160".into(), (3, 21)),
        ("replicatedCollectivesSettings.mergeAllReduceCollectives = true".into(), (14, 14)),
        ("replicatedCollectivesSettings.mergeReduceScatterCollectives = true".into(), (14, 16)),
        ("replicatedCollectivesSettings.mergeAllGatherCollectives = true".into(), (14, 16)),
    ] {
        let merged = run(optimizer, &format!("{replicas}; {options}"));
        assert_eq!((merged.plan.updates, merged.plan.collectives), counts, "{options}");
        assert!(merged.changes == apart.changes, "{options}");
    }
}
