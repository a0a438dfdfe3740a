//! Holds each instruction set that this processor has against the reference evaluator.

use serigraph_core::Capabilities;
use serigraph_cpu::CpuBackend;
use serigraph_device::internal::lower_for;
use serigraph_device::suite::{Suite, random_case};
use serigraph_device::{Backend, Context, DeviceManager, DeviceRequest, Environment, Kernel};
use serigraph_engine_options::EngineOptions;
use serigraph_options::SessionOptions;

fn run_suite(allowed: Capabilities, name: &str) {
    let backend = CpuBackend::limited_to(allowed);
    assert_eq!(backend.name(), name, "this processor lacks what the building one had");
    let report = Suite::new(&backend).run().unwrap();
    assert!(report.failures.is_empty() && report.skipped.is_empty(), "{report}");
}

#[test]
fn portable() {
    run_suite(Capabilities::empty(), "cpu-portable");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[cfg_attr(not(host_has_avx2), ignore = "this processor has no AVX2")]
fn avx2() {
    run_suite(Capabilities::AVX2, "cpu-avx2");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[cfg_attr(not(host_has_avx512), ignore = "this processor has no AVX-512")]
fn avx512() {
    run_suite(Capabilities::AVX512 | Capabilities::BYTE_DOTS, "cpu-avx512");
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon() {
    run_suite(Capabilities::NEON | Capabilities::BYTE_DOTS, "cpu-neon");
}

/// The backend refuses to run such a step, so the suite holds this for its fixed cases too.
#[test]
fn no_program_has_a_step_for_the_reference_evaluator() {
    let device = DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
    let options = SessionOptions::default();
    let engine = EngineOptions::derive(&options, device.target()).unwrap();
    let context = Context::new(&device, &options, &engine);
    for case in (0..600).map(random_case) {
        let steps = lower_for(&CpuBackend::new(), &case.graph, context).unwrap().steps;
        assert!(steps.iter().all(|step| matches!(step.kernel, Kernel::Custom(_))), "{}", case.name);
    }
}
