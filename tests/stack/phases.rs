//! Execution phases, and the options of real PopART programs.

use serigraph::Plan;
use serigraph::device::Kernel;

use crate::accelerator::{Accelerator, RESERVED};
use crate::devices::devices_of;
use crate::layered::{LAYER_BYTES, checked, layers, layers_with, refusal};
use crate::support::builder;

const FOUR_PHASES: &str =
    "virtualGraphMode = 'ExecutionPhases'\nexecutionPhaseSettings.phases = 4\n";
const ON_DEMAND: &str = "executionPhaseSettings.weightIOSchedule = 'OnDemand'\n";

/// The plan for six rows, and its first program's loads (`L`) and products (by their layers).
#[track_caller]
fn steps(options: &str, bytes: &[u8]) -> (Plan, String) {
    let device = Accelerator::new(1);
    let plan = checked(device.builder(options), bytes, 6);
    let program = device.record().loaded[0].1.clone();
    let steps = program.steps().iter().filter_map(|step| match step.kernel {
        Kernel::Load => Some("L"),
        _ => step.origin.name.strip_prefix('p').filter(|_| step.flops > 1000),
    });
    // The order of a phase's pieces is the scheduler's.
    let mut steps = Vec::from_iter(steps);
    steps.split_mut(|&step| step == "L").for_each(<[_]>::sort_unstable);
    (plan, steps.concat())
}

#[test]
fn phases_share_the_weights_evenly_and_load_them_as_scheduled() {
    let together = format!("{ON_DEMAND}executionPhaseSettings.schedule = 'Batch'\n");
    for (options, expected, layers_held) in [
        ("", "LLLL01LL23LL4567", 4),
        (ON_DEMAND, "L0L1L2L3L4L5L6L7", 1),
        (&together, "LL01LL23LL45LL67", 2),
        ("weightTensorLocationSettings.location.storage = 'OnChip'", "01234567", 8),
        // A phase loads its weights once for all the pieces.
        ("batchSerializationSettings.factor = 2", "LLLL0011LL2233LL44556677", 4),
        (
            &format!("{together}batchSerializationSettings = {{ factor = 2, method = 'Loop' }}"),
            "LL0011LL2233LL4455LL6677",
            2,
        ),
    ] {
        let (plan, steps) = steps(&format!("{FOUR_PHASES}{options}"), &layers());
        assert_eq!(steps, expected, "{options}");
        assert_eq!((plan.peak_bytes - RESERVED) as usize / LAYER_BYTES, layers_held, "{options}");
    }
}

#[test]
fn attributes_and_patterns_give_nodes_their_phases() {
    let attributed = layers_with(|n| format!("__execution_phase={}", n / 3), "Neg sum");
    let off_chip = "weightTensorLocationSettings.location.storage = 'OffChip'\n";
    for (options, bytes, expected) in [
        (FOUR_PHASES.into(), &attributed, "LLLLLL012LL34567"),
        (format!("virtualGraphMode = 'Manual'\n{off_chip}"), &attributed, "LLLLLL012LL34567"),
        (
            format!("{FOUR_PHASES}nodeExecutionPhases = {{ p1 = 1, p3 = 3 }}"),
            &layers(),
            "LLL0LLLLL1234567",
        ),
    ] {
        assert_eq!(steps(&options, bytes).1, expected, "{options}");
    }
}

#[test]
fn devices_take_turns_at_the_phases_and_hold_one_at_a_time() {
    for options in ["executionPhaseSettings.stages = 2", "deviceCount = 2"] {
        let (plan, first) = steps(&format!("{FOUR_PHASES}{options}"), &layers());
        assert_eq!((devices_of(&plan), &first[..]), (vec![0, 1, 0, 1], "LL01"));
        assert!(plan.peak_bytes < 3 * LAYER_BYTES as u64, "{plan}");
    }
}

#[test]
fn real_programs_options_run_or_are_refused_for_what_they_need() {
    let read = |name: &str| {
        let folder = "/../crates/serigraph-engine-options/tests/real_sets";
        std::fs::read_to_string(format!("{}{folder}/{name}.toml", env!("CARGO_MANIFEST_DIR")))
            .unwrap()
    };
    let placed = layers_with(|n| format!("__ipu_number={}", n / 4), "Neg sum");
    for device in ["cpu", "ipu-model"] {
        let on = |name| builder(&format!("deviceType = '{device}'\n{}", read(name)));
        assert_eq!(devices_of(&checked(on("bert_inference"), &placed, 5)), [0, 1]);
        assert_eq!(devices_of(&checked(on("resnext_inference"), &placed, 5)), [0]);
        let phased = checked(on("phased_batches"), &layers(), 9);
        assert_eq!((phased.micro_batches, phased.streamed_bytes), (4, 8 * LAYER_BYTES as u64));
        for (name, reason) in
            [("identical_replicas", "rounded to nearest"), ("two_processes", "mpi")]
        {
            let error = refusal(on(name), &layers(), 4).to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
