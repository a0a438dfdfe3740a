//! Holds each instruction set that this processor has against the reference evaluator.

use serigraph_core::Capabilities;
use serigraph_cpu::CpuBackend;
use serigraph_device::Backend;
use serigraph_device::suite::Suite;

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
    run_suite(Capabilities::AVX512, "cpu-avx512");
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon() {
    run_suite(Capabilities::NEON, "cpu-neon");
}
