//! What the planner does for a budget, and the options that trade time for memory. The command
//! line's tests measure a process against it.

use serigraph::options::RecomputationType;
use serigraph::{CompileError, Error, Loss, Optimizer, TrainingPlan};

use super::{Batch, builder, changes, classifier, unplaced};
use crate::support::model;

fn plan(bytes: &[u8], batch: &Batch<'_>, options: &str) -> Result<TrainingPlan, Error> {
    let builder = builder(Loss::CrossEntropy, Optimizer::adamw(0.01), options);
    batch.try_plan(&mut builder.build(model(bytes)).unwrap())
}

fn least(bytes: &[u8], batch: &Batch<'_>, options: &str) -> u64 {
    match plan(bytes, batch, &format!("memory = 1; {options}")) {
        Err(Error::Compile(CompileError::DeviceMemory(short))) => short.needed,
        other => panic!("{other:?}"),
    }
}

#[test]
fn any_budget_from_the_least_up_is_met_and_gives_the_same_update() {
    let (bytes, batch) = (classifier(96, unplaced), Batch::of_text(6, 60));
    let optimizer = Optimizer::sgd(0.1).momentum(0.9);
    let run = |options: &str| batch.run(builder(Loss::CrossEntropy, optimizer, options), &bytes);
    let plain = run("");
    for device in
        ["threads = 2", "deviceType = 'ipu-model'", "deviceType = 'ipu-model'; deviceCount = 2"]
    {
        let least = least(&bytes, &batch, device);
        let most = plan(&bytes, &batch, device).unwrap().peak_bytes;
        assert!(plan(&bytes, &batch, &format!("{device}; memory = {}", least - 1)).is_err());
        let mut plans = Vec::new();
        for budget in [0, 1, 2, 4, 8].map(|eighths| least + (most - least) * eighths / 8) {
            let options = format!("{device}; memory = {budget}");
            assert!(plan(&bytes, &batch, &options).unwrap().peak_bytes <= budget);
            let cramped = run(&options);
            cramped.assert_is(&plain, &options);
            plans.push(plan(&bytes, &batch, &options).unwrap());
        }
        assert!(plans[0].micro_batch == 1 && plans[0].off_chip_bytes[2] > 0, "{}", plans[0]);
    }
}

#[test]
fn a_budget_chooses_only_what_the_options_leave_open() {
    let (bytes, batch) = (classifier(64, unplaced), Batch::of_text(4, 500));
    let ipu = "deviceType = 'ipu-model'; microBatchSize = 4";
    let roomy = plan(&bytes, &batch, ipu).unwrap();
    assert_eq!((roomy.recomputation, roomy.off_chip_bytes), (RecomputationType::None, [0; 3]));
    let within = |bytes_: u64, more: &str| {
        plan(&bytes, &batch, &format!("{ipu}; memory = {bytes_}; {more}")).unwrap()
    };

    // The optimizer's state is the cheapest to move, and recomputing is better than spilling.
    let snug = within(roomy.peak_bytes - 1, "");
    assert!(matches!(snug.off_chip_bytes, [0, 0, (1..)]), "{snug}");
    let kept = within(
        roomy.peak_bytes - 1,
        "optimizerStateTensorLocationSettings.location.storage = 'OnChip'",
    );
    assert_eq!(kept.off_chip_bytes[2], 0);
    let tight = within(roomy.peak_bytes * 3 / 4, "");
    assert_eq!(
        (tight.micro_batch, tight.recomputation, tight.spilled_bytes),
        (4, RecomputationType::Standard, 0)
    );
    let forbidden = within(roomy.peak_bytes * 3 / 4, "autoRecomputation = 'None'");
    assert!(forbidden.recomputation == RecomputationType::None && forbidden.spilled_bytes > 0);
}

#[test]
fn options_change_what_is_held() {
    let (bytes, batch) = (classifier(64, unplaced), Batch::of_text(4, 200));
    let of = |options: &str| {
        plan(&bytes, &batch, &format!("microBatchSize = 4; threads = 1; {options}")).unwrap()
    };
    let plain = of("");
    let [standard, norms] =
        ["Standard", "NormOnly"].map(|own| of(&format!("autoRecomputation = '{own}'")));
    assert!(standard.arena_bytes < norms.arena_bytes && norms.arena_bytes < plain.arena_bytes);
    let flops = |plan: &TrainingPlan| {
        let json: serde_json::Value = serde_json::from_str(&plan.to_json()).unwrap();
        json["stages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|own| own["flops"].as_u64().unwrap())
            .sum::<u64>()
    };
    assert!(flops(&of("autoRecomputation = 'RecomputeAll'")) > flops(&plain) * 5 / 4);
    let stitched = |name: &str| flops(&of(&format!("autodiffSettings.stitchStrategy = '{name}'")));
    assert!(stitched("RecomputeAllNonInputs") > stitched("AddFwdOutputs"));

    let pipeline = "deviceType = 'ipu-model'; deviceCount = 2; enablePipelining = true";
    let first = |plan: TrainingPlan| {
        serde_json::from_str::<serde_json::Value>(&plan.to_json()).unwrap()["stages"][0]["bytes"]
            .as_u64()
    };
    let staged = |more: &str| {
        first(plan(&bytes, &batch, &format!("{pipeline}; microBatchSize = 1; {more}")).unwrap())
    };
    assert!(staged("autoRecomputation = 'Pipeline'") < staged(""));

    for (kind, at) in [("weight", 0), ("accumulator", 1), ("optimizerState", 2)] {
        let options = format!("{kind}TensorLocationSettings.location.storage = 'OffChip'");
        let (all, large) = (
            of(&options),
            of(&format!("{options}; {kind}TensorLocationSettings.minElementsForOffChip = 4096")),
        );
        assert_eq!(large.off_chip_bytes[at], [4, 4, 8][at] * 4 * 64 * 64, "{kind}");
        assert!(
            all.off_chip_bytes[at] > large.off_chip_bytes[at] && all.peak_bytes < plain.peak_bytes
        );
    }
    assert_eq!(
        of("tensorLocationSettingsOverride.w1.storage = 'OffChip'").off_chip_bytes,
        [4 * 64 * 64, 0, 0]
    );
    assert!(of("activationTensorLocationSettings.location.storage = 'OffChip'").spilled_bytes > 0);
}

#[test]
fn delayed_updates_hold_all_gradients_and_summed_gradients_all_their_parts() {
    let ipu = |bytes: &[u8], batch: &Batch<'_>, options: &str| {
        plan(bytes, batch, &format!("deviceType = 'ipu-model'; {options}")).unwrap().peak_bytes
    };
    let (bytes, batch) = (classifier(256, unplaced), Batch::of_text(1, 2));
    let [unset, early, late] = ["", "delayVarUpdates = false", "delayVarUpdates = true"]
        .map(|own| ipu(&bytes, &batch, own));
    assert!(unset == early && late > early + 2 * 4 * 256 * 256);

    let writer = serigraph::onnx::writer::ModelWriter::new(18).input(
        "ids",
        serigraph::DType::I64,
        &["rows", "len"],
    );
    let writer = writer
        .weight("table", &super::scaled(&[50, 256], 0.1))
        .weight("w", &super::scaled(&[256, 256, 1], 0.01));
    // Matrix products would each add to the sum as they are made, whatever the option.
    let layers = (0..6).map(|n| format!("p{n} = Conv h{n} w\nh{} = Tanh p{n}\n", n + 1));
    let layers = String::from_iter(layers);
    let bytes = writer
        .nodes(&format!(
            "e = Gather table ids\nh0 = Transpose e perm=0,2,1\n{layers}y = Flatten h6"
        ))
        .finish(&["y"]);
    let batch = Batch::of_text(1, 1);
    let [parts, whole] =
        [true, false].map(|on| ipu(&bytes, &batch, &format!("decomposeGradSum = {on}")));
    // The two peaks fall at different steps, and so differ in a row of activations too.
    assert!(whole + 4 * 256 >= parts + 4 * 4 * 256 * 256, "{whole} {parts}");
}

#[test]
fn a_larger_batch_moves_more_off_chip_and_changes_no_number() {
    let bytes = classifier(64, unplaced);
    let (short, long) = (Batch::of_text(2, 4), Batch::of_text(2, 300));
    let fixed = "deviceType = 'ipu-model'; microBatchSize = 1; autoRecomputation = 'None'";
    let budget = plan(&bytes, &long, fixed).unwrap().peak_bytes - 200_000;
    let [roomy, cramped] =
        [fixed.to_string(), format!("{fixed}; memory = {budget}")].map(|options| {
            let builder =
                builder(Loss::CrossEntropy, Optimizer::adamw(0.01), &options).freeze("w0");
            let mut trainer = builder.build(model(&bytes)).unwrap();
            assert_eq!(short.try_plan(&mut trainer).unwrap().off_chip_bytes, [0; 3]);
            for batch in [&short, &long, &short] {
                batch.step(&mut trainer);
            }
            (changes(&trainer), short.try_plan(&mut trainer).unwrap().off_chip_bytes)
        });
    assert!(roomy.0 == cramped.0 && roomy.1 == [0; 3] && cramped.1 != [0; 3]);
}

#[test]
fn an_evaluation_that_comes_first_needs_no_room_for_a_backward_pass() {
    let (bytes, long) = (classifier(64, unplaced), Batch::of_text(1, 900));
    let ipu = "deviceType = 'ipu-model'";
    let options = format!("{ipu}; memory = {}", least(&bytes, &long, ipu) - 1);
    let builder = builder(Loss::CrossEntropy, Optimizer::adamw(0.01), &options);
    let mut trainer = builder.build(model(&bytes)).unwrap();
    let before = long.evaluate(&mut trainer).loss();
    Batch::of_text(2, 2).step(&mut trainer);
    assert_ne!(long.evaluate(&mut trainer).loss(), before);
}

#[test]
fn a_resumed_run_keeps_its_way_of_splitting_only_under_the_same_options() {
    let (bytes, batch) = (classifier(16, unplaced), Batch::of_text(8, 2));
    let file = tempfile::NamedTempFile::new().unwrap();
    let trainer = |options: &str| {
        builder(Loss::CrossEntropy, Optimizer::adamw(0.01), options).build(model(&bytes)).unwrap()
    };
    let mut first = trainer("microBatchSize = 1");
    batch.step(&mut first);
    first.checkpoint(&file, &Default::default()).unwrap();
    let mut resumed = trainer("threads = 1");
    resumed.resume(&file).unwrap();
    assert_eq!(batch.try_plan(&mut resumed).unwrap().micro_batch, 8);
}
