//! The options of real PopART programs, on a small annotated model.

use serigraph::{Error, Loss, Optimizer};

use super::{Batch, builder, classifier};
use crate::support::model;

const SETS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/serigraph-engine-options/tests/real_sets");

#[test]
fn each_set_steps_as_its_reduction_says() {
    let bytes = classifier(96, |layer| format!("__ipu_number={} __pipeline_stage={0}", layer / 2));
    let batch = Batch::of_text(16, 2);
    let run = |rate, options: &str| {
        let optimizer = Optimizer::sgd(rate).momentum(0.5);
        batch.run(builder(Loss::CrossEntropy, optimizer, options), &bytes)
    };
    let plain = run(0.1, "");
    for (name, replicas, scale) in [
        ("bert_pretraining", 4, 1.0),
        ("bert_inference", 1, 1.0),
        ("resnext_inference", 1, 1.0),
        ("conformer_training", 1, 1.0),
        ("deep_voice_training", 4, 4.0),
        ("transducer_training", 16, 16.0),
        ("gptj_fine_tuning", 16, 16.0),
        ("phased_batches", 1, 1.0),
        ("identical_replicas", 2, 2.0),
    ] {
        let set = std::fs::read_to_string(format!("{SETS}/{name}.toml")).unwrap();
        let set =
            String::from_iter(set.split_inclusive('\n').filter(|line| !line.starts_with('#')));
        for device in ["cpu", "ipu-model"] {
            let own = run(0.1 / scale, &format!("deviceType = '{device}'\n{set}"));
            own.assert_is(&plain, name);
            assert_eq!((own.plan.replicas, own.plan.gradient_scale), (replicas, scale), "{name}");
        }
    }
}

#[test]
fn what_cannot_train_is_refused() {
    let build = |options| {
        builder(Loss::CrossEntropy, Optimizer::sgd(0.1), options)
            .build(model(&classifier(8, super::unplaced)))
    };
    let error = build("batchesPerStep = 2").unwrap_err().to_string();
    assert!(error.contains("`batchesPerStep` = 2 is not supported"), "{error}");
    let (mut offline, batch) = (build("deviceType = 'offline-ipu'").unwrap(), Batch::of_text(2, 2));
    assert_eq!(batch.try_plan(&mut offline).unwrap().rows, 2);
    assert!(matches!(batch.try_step(&mut offline), Err(Error::Offline)));
}
