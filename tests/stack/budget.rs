//! Memory budgets, and off-chip weights.

use serigraph::device::{Kernel, Place};
use serigraph::onnx::writer::ModelWriter;
use serigraph::{CompileError, DType, Error, Shortfall, SplitReason, Tensor};

use crate::accelerator::{Accelerator, RESERVED};
use crate::layered::{LAYER_BYTES, checked, layers, refusal};
use crate::support::{builder, floats, ints, model, run_checked, session};
use crate::transformer::{encoder, text};

const OFF_CHIP: &str = "weightTensorLocationSettings.location.storage = 'OffChip'\n";
const ON_CHIP: &str = "weightTensorLocationSettings.location.storage = 'OnChip'\n";

#[track_caller]
pub(crate) fn shortfall(error: Error) -> Shortfall {
    match error {
        Error::Compile(CompileError::DeviceMemory(shortfall)) => shortfall,
        other => panic!("{other}"),
    }
}

/// The option for a budget of the driver and this many layers' weights.
fn room_for(layers: f64) -> String {
    format!("memory = {}\n", RESERVED + (layers * LAYER_BYTES as f64) as u64)
}

#[test]
fn a_budget_that_is_too_small_names_the_least_that_works() {
    for fixed in [
        "",
        ON_CHIP,
        OFF_CHIP,
        "microBatchSize = 7",
        "deviceCount = 2",
        "deviceCount = 3\nvirtualGraphMode = 'Auto'",
    ] {
        let device = Accelerator::new(2);
        let within = |bytes: u64| device.builder(&format!("memory = {bytes}\n{fixed}"));
        let least = shortfall(refusal(within(1), &layers(), 30));
        assert!(least.to_string().contains(&format!("would do is {} bytes", least.needed)));
        assert_eq!(
            shortfall(refusal(within(least.needed - 1), &layers(), 30)).needed,
            least.needed
        );
        let record = device.record();
        assert_eq!((record.assembled, record.packed, record.loaded.len()), (0, 0, 0));
        drop(record);
        assert_eq!(
            checked(within(least.needed), &layers(), 30).peak_bytes,
            least.needed,
            "{fixed}"
        );
        assert_eq!(least.needed > 8 * LAYER_BYTES as u64, fixed == ON_CHIP);
    }
}

#[test]
fn a_tight_budget_takes_smaller_micro_batches_and_then_streams_large_ones() {
    let plan = |layers_of_room: f64| {
        let mut device = Accelerator::new(2);
        device.appetite.least_flops = 1 << 20;
        let plan = checked(device.builder(&room_for(layers_of_room)), &layers(), 203);
        let record = device.record();
        assert_eq!(record.assembled, record.loaded.len());
        assert!(record.lowered <= 7, "{} lowerings", record.lowered);
        assert_eq!(
            record.loaded.iter().map(|loaded| loaded.2.total()).max(),
            Some(plan.peak_bytes)
        );
        let remote = |loaded: &(_, std::sync::Arc<serigraph::device::Program>, _)| {
            let places = loaded.1.buffers().iter().map(|buffer| buffer.place.clone());
            places.filter(|place| matches!(place, Place::Remote(_))).collect::<Vec<_>>()
        };
        assert!(record.loaded.iter().all(|loaded| remote(loaded) == remote(&record.loaded[0])));
        plan
    };
    let (roomy, tight, streamed) = (plan(100.0), plan(11.0), plan(7.0));
    assert_eq!((roomy.micro_batch, roomy.off_chip_weight_bytes), (128, 0));
    assert_eq!(
        (tight.micro_batch, tight.off_chip_weight_bytes, tight.reason),
        (32, 0, SplitReason::Memory)
    );
    assert!(streamed.micro_batch >= 32 && streamed.streamed_bytes > 0, "{streamed}");
}

#[test]
fn as_many_weights_stay_as_fit() {
    for (room, schedule, resident) in
        [(8.5, "Preload", 8), (6.5, "Preload", 4), (6.5, "OnDemand", 5), (1.5, "Preload", 0)]
    {
        let options =
            format!("{}executionPhaseSettings.weightIOSchedule = '{schedule}'", room_for(room));
        let plan = checked(Accelerator::new(1).builder(&options), &layers(), 1);
        assert_eq!(plan.resident_weight_bytes, resident * LAYER_BYTES, "{options}");
        assert_eq!(plan.streamed_bytes as usize, (8 - resident) * LAYER_BYTES);
    }
}

#[test]
fn weights_are_loaded_ahead_unless_on_demand() {
    for (schedule, start) in
        [("Preload", [true, true, false, true]), ("OnDemand", [true, false, true, false])]
    {
        let device = Accelerator::new(1);
        let options = format!("{OFF_CHIP}executionPhaseSettings.weightIOSchedule = '{schedule}'");
        checked(device.builder(&options), &layers(), 2);
        let program = device.record().loaded[0].1.clone();
        assert_eq!([0, 1, 2, 3].map(|at| program.steps()[at].kernel == Kernel::Load), start);
    }
}

#[test]
fn the_options_say_which_weights_are_off_chip() {
    let plan = |options: &str| {
        let session = session(&encoder(), &format!("deviceType = 'ipu-model'\n{options}"));
        run_checked(&session, &encoder(), &text(3, 5))
    };
    let all = plan(OFF_CHIP);
    let table = 50 * 24 * 4;
    assert_eq!(
        (all.resident_weight_bytes, all.streamed_bytes as usize + table),
        (0, all.off_chip_weight_bytes)
    );
    let large = plan(&format!("{OFF_CHIP}weightTensorLocationSettings.minElementsForOffChip = 81"));
    assert_eq!(large.resident_weight_bytes, (80 + 24) * 4);
    let pinned =
        plan(&format!("{OFF_CHIP}tensorLocationSettingsOverride.embeddings.storage = 'OnChip'"));
    assert_eq!(pinned.resident_weight_bytes, table);
    let one = plan("tensorLocationSettingsOverride.gain.storage = 'OffChip'");
    assert_eq!((one.off_chip_weight_bytes, one.streamed_bytes), (24 * 4, 24 * 4));
    // A table is the first to leave, since that costs no load.
    let tight = plan(&format!("microBatchSize = 3\nmemory = {}", plan("").peak_bytes - 1));
    assert_eq!((tight.off_chip_weight_bytes, tight.streamed_bytes), (table, 0));
}

#[test]
fn locations_that_cannot_be_had_are_refused() {
    let ipu = |options: &str| format!("deviceType = 'ipu-model'\n{options}");
    for (options, message) in [
        (
            ipu("accumulatorTensorLocationSettings.location.storage = 'OffChip'"),
            "only for training",
        ),
        (ipu("tensorLocationSettingsOverride.h9.storage = 'OffChip'"), "`h9`, which is no weight"),
        (ipu("tensorLocationSettingsOverride.w1.replicatedTensorSharding = 'On'"), "shards \"w1\""),
    ] {
        let error = refusal(builder(&options), &layers(), 1).to_string();
        assert!(error.contains(message), "{error}");
    }
    let two = floats(&[2]);
    let sum =
        ModelWriter::new(18).input("x", DType::F32, &["2"]).weight("a", &two).weight("b", &two);
    let sum = sum.nodes("w = Add a b\ny = Mul x w").finish(&["y"]);
    let options =
        ipu("tensorLocationSettingsOverride = { a.storage = 'OnChip', b.storage = 'OffChip' }");
    let error = session(&sum, &options).run([("x", &two)]).unwrap_err().to_string();
    assert!(error.contains("`a` and `b` different storage"), "{error}");
}

#[test]
fn stages_are_cut_by_their_weights_where_even_work_would_not_fit() {
    // Both tables are read before any arithmetic.
    let table = floats(&[1000, 16]);
    let writer =
        ModelWriter::new(18).input("ids", DType::I64, &["rows"]).weight("w", &floats(&[16, 16]));
    let nodes = "a = Gather s ids\nb = Gather t ids\nc = Add a b\nd = MatMul c w\ne = Tanh d\nf = MatMul e w\ng = Tanh f\ny = MatMul g w";
    let bytes = writer.weight("s", &table).weight("t", &table).nodes(nodes).finish(&["y"]);
    let options = format!(
        "deviceType = 'ipu-model'\nvirtualGraphMode = 'Auto'\ndeviceCount = 2\nmemory = '70kB'\n{ON_CHIP}"
    );
    let plan = run_checked(&session(&bytes, &options), &bytes, &[("ids", ints(&[2], &[3, 999]))]);
    assert!(plan.stages.iter().all(|stage| (64_000..70_000).contains(&stage.bytes)), "{plan}");
}

#[test]
fn outputs_that_the_machine_cannot_hold_are_refused_before_any_is_made() {
    // Each is small enough that the system would promise it.
    let (count, len) = (4096, 1 << 30);
    let mut writer =
        ModelWriter::new(18).input("x", DType::F32, &["1"]).weight("shape", &ints(&[1], &[len]));
    let names: Vec<_> = (0..count).map(|n| format!("y{n}")).collect();
    writer =
        names.iter().fold(writer, |writer, name| writer.nodes(&format!("{name} = Expand x shape")));
    let bytes = writer.finish(&Vec::from_iter(names.iter().map(String::as_str)));
    let x = Tensor::new([1], vec![1.0f32]).unwrap();
    let error = builder("").build(model(&bytes)).unwrap().run([("x", &x)]).unwrap_err();
    assert!(
        matches!(error, Error::HostMemory { needed, .. } if needed >= count * len as u64 * 4),
        "{error}"
    );
}
