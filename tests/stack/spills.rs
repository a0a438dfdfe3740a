//! Activations that wait in a file, and the count of a plan's memory.

use serigraph::cpu::CpuBackend;
use serigraph::device::internal::lower_for;
use serigraph::device::suite::{compare, random_case, run_program};
use serigraph::device::{
    Backend, Context, DeviceManager, DeviceRequest, Environment, ReferenceBackend, Worker,
};
use serigraph::engine_options::EngineOptions;
use serigraph::onnx::Given;
use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, SessionOptions};
use serigraph_compiler::{Compiler, RunSchedule, check, lay_out, spill, spilled_bytes};

use crate::accelerator::Accelerator;
use crate::budget::shortfall;
use crate::layered::{checked, layers, layers_with, refusal, rows};
use crate::support::{builder, floats, model, run_checked, session};
use crate::transformer::{encoder, text};

const OFF_CHIP: &str = "activationTensorLocationSettings.location.storage = 'OffChip'\n";
const ON_CHIP: &str = "activationTensorLocationSettings.location.storage = 'OnChip'\n";

/// Four rows of any activation of `layers`. Only `h1` waits for a reader.
const TENSOR: u64 = 4 * 64 * 4;

#[test]
fn the_options_say_which_activations_are_off_chip() {
    let least =
        |elements| format!("activationTensorLocationSettings.minElementsForOffChip = {elements}\n");
    let named =
        |name, storage| format!("tensorLocationSettingsOverride.{name}.storage = '{storage}'");
    for (options, tensors) in [
        (String::new(), 0),
        (OFF_CHIP.into(), 1),
        (OFF_CHIP.to_owned() + &least(256), 1),
        (OFF_CHIP.to_owned() + &least(257), 0),
        (OFF_CHIP.to_owned() + &named("h1", "OnChip"), 0),
        (OFF_CHIP.to_owned() + &named("h2", "OnChip"), 1),
        (least(257) + &named("h1", "OffChip"), 1),
        (named("h2", "OffChip"), 0),
    ] {
        for device in ["cpu", "ipu-model"] {
            let options = format!("deviceType = '{device}'\nmicroBatchSize = 4\n{options}");
            assert_eq!(
                checked(builder(&options), &layers(), 9).spilled_bytes,
                tensors * TENSOR,
                "{options}"
            );
        }
    }
}

#[test]
fn an_override_follows_a_view_and_leaves_a_nodes_operands_alone() {
    // `a` and `top` wait for the last node, which broadcasts `top` itself.
    let nodes = "a = Softmax x\nview = Transpose a\ntop = ReduceMax a\nb = MatMul a x
                 c = Softmax b\nd = Softmax c\ng = Add d top\ny = Add g view";
    let bytes =
        ModelWriter::new(18).input("x", DType::F32, &["8", "8"]).nodes(nodes).finish(&["y"]);
    for (name, spilled) in [("view", 256), ("g", 0)] {
        let options = format!("tensorLocationSettingsOverride.{name}.storage = 'OffChip'");
        let plan = run_checked(&session(&bytes, &options), &bytes, &[("x", floats(&[8, 8]))]);
        assert_eq!(plan.spilled_bytes, spilled, "{name}");
    }
}

#[test]
fn lanes_and_stages_spill_side_by_side_and_beside_streamed_weights() {
    for options in [
        "threads = 3",
        "deviceCount = 2\nvirtualGraphMode = 'Auto'\nenablePipelining = true",
        "weightTensorLocationSettings.location.storage = 'OffChip'",
    ] {
        let session = session(&encoder(), &format!("{OFF_CHIP}microBatchSize = 2\n{options}"));
        assert!(run_checked(&session, &encoder(), &text(9, 5)).spilled_bytes > 0, "{options}");
    }
}

#[test]
fn a_budget_spills_only_when_nothing_else_fits() {
    let within = |bytes: u64, options: &str| {
        builder(&format!(
            "deviceType = 'ipu-model'\nmicroBatchSize = 4\nmemory = {bytes}\n{options}"
        ))
    };
    // Both skips wait at once, so that the output's own memory cannot hold them.
    let bytes = layers_with(|_| String::new(), "Sum sum h2");
    let least = |options| shortfall(refusal(within(1, options), &bytes, 4)).needed;
    let (spilling, keeping) = (least(""), least(ON_CHIP));
    assert!(spilling < keeping);
    assert_eq!(checked(within(keeping, ""), &bytes, 4).spilled_bytes, 0);
    let plan = checked(within(spilling, ""), &bytes, 4);
    assert!(plan.spilled_bytes > 0 && plan.peak_bytes == spilling, "{plan}");
    assert_eq!(shortfall(refusal(within(spilling - 1, ""), &bytes, 4)).needed, spilling);
}

#[test]
fn a_device_that_computes_by_itself_refuses_to_spill() {
    for (options, message) in [
        (OFF_CHIP, "not supported on cuda"),
        (
            "tensorLocationSettingsOverride.h1.storage = 'OffChip'",
            "cannot keep activations off chip",
        ),
    ] {
        let error = refusal(Accelerator::new(1).builder(options), &layers(), 1).to_string();
        assert!(error.contains(message), "{error}");
    }
}

fn with_context(options: &str, test: impl FnOnce(Context<'_>)) {
    let options = SessionOptions::from_toml(options).unwrap();
    let request = DeviceRequest::from_options(&options);
    let device = DeviceManager::new(Environment::default()).acquire(&request).unwrap();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    test(Context::new(&device, &options, &engine));
}

#[test]
fn random_graphs_keep_their_answer_when_all_that_waits_is_spilled() {
    with_context("", |context| {
        let (mut worker, mut spilled) = (Worker::new(), 0);
        for case in (0..300).map(random_case) {
            let expected = case.evaluate().unwrap();
            for backend in [&CpuBackend::new() as &dyn Backend, &ReferenceBackend::new()] {
                let lowered = lower_for(backend, &case.graph, context).unwrap();
                let program = lay_out(spill(lowered, 0)).unwrap();
                check(&program, &case.graph).unwrap();
                spilled += usize::from(spilled_bytes(&program) > 0);
                let actual = run_program(backend, program, &case, context, &mut worker).unwrap();
                assert_eq!(compare(&actual, &expected), Ok(()), "{}", case.name);
            }
        }
        assert!(spilled > 200, "only {spilled} programs spilled");
    });
}

#[test]
fn the_checker_holds_each_device_to_its_plan_and_its_budget() {
    let input = Given::Shape(rows(4)[0].1.info().clone());
    let (graph, backend) = (model(&layers()).import(&[input]).unwrap().graph, CpuBackend::new());
    for options in ["", "deviceType = 'ipu-model'"] {
        with_context(options, |context| {
            let schedule = Compiler::new(&backend, context).plan(&graph).unwrap();
            let verdict = |corrupt: fn(&mut RunSchedule), limit| {
                let mut schedule = schedule.clone();
                corrupt(&mut schedule);
                Compiler::new(&backend, context.within(limit))
                    .check_memory(&schedule)
                    .map_err(|e| e.to_string())
            };
            let total = schedule.footprints[0].total();
            assert_eq!(verdict(|_| {}, total), Ok(()));
            assert!(verdict(|_| {}, total - 1).unwrap_err().contains("device 0 takes"));
            let forgets = |schedule: &mut RunSchedule| schedule.footprints[0].working = 0;
            assert!(verdict(forgets, total).unwrap_err().contains("device 0 holds"));
            let strays = |schedule: &mut RunSchedule| schedule.routes[0].split.stages[0].device = 1;
            assert!(verdict(strays, total).unwrap_err().contains("device 1 is not planned"));
        });
    }
}
