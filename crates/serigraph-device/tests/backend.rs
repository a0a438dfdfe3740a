//! The backend suite, on the reference backend and on one written against this crate alone.

#[allow(dead_code, reason = "the example's `main`")]
#[path = "../examples/backend.rs"]
mod example;

use std::sync::Arc;

use example::Adder;
use serigraph_device::core::{DType, TensorInfo};
use serigraph_device::graph::{Builder, UnaryOp};
use serigraph_device::suite::Suite;
use serigraph_device::{
    AlignedBytes, BackendError, HostProgram, Lowered, Program, ReferenceBackend, Worker,
};

#[test]
fn the_reference_backend_passes_the_whole_suite() {
    let report = Suite::new(&ReferenceBackend::new()).seeds(0..300).run().unwrap();
    assert!(
        report.failures.is_empty() && report.skipped.is_empty() && report.passed > 300,
        "{report}"
    );
}

#[test]
fn a_backend_gets_whole_forms_spelled_out_and_skips_what_it_lacks() {
    let report = Suite::new(&Adder(|a, b| a + b)).seeds(0..300).run().unwrap();
    assert!(report.failures.is_empty(), "{report}");
    let may_sort = |name: &String| {
        ["seed", "a sort", "the gradient of max pooling"].iter().any(|own| name.starts_with(own))
    };
    assert!(!report.skipped.is_empty() && report.skipped.iter().all(may_sort));
}

#[test]
fn the_suite_catches_a_kernel_that_is_off_by_one_part_in_a_thousand() {
    let report = Suite::new(&Adder(|a, b| (a + b) * 1.001)).seeds(0..0).run().unwrap();
    assert!(
        report.failures.iter().any(|failure| failure.starts_with("Add of special values")),
        "{report}"
    );
}

/// Runs `-(-(-x))` on four floats, with the two arena buffers at `offsets`.
fn negate_thrice(offsets: [usize; 2], input: &[u8]) -> Result<Vec<u8>, BackendError> {
    let mut b = Builder::new();
    let x = b.input("x", TensorInfo::new(DType::F32, [4]).unwrap())?;
    let y = (0..3).try_fold(x, |x, _| b.unary(UnaryOp::Neg, x))?;
    b.output("y", y)?;
    let program = Program::new(Lowered::plain(&b.finish())?, vec![0, offsets[0], offsets[1], 0]);
    let (host, mut output) = (HostProgram::new(Arc::new(program), Vec::new()), vec![0; 16]);
    host.run(&mut [0; 128], &[input], &mut [&mut output], |step, reads, write| {
        host.run_plainly(step, reads, write)
    })?;
    Ok(output)
}

#[test]
fn a_host_program_refuses_buffers_that_overlap_leave_the_arena_or_have_the_wrong_size() {
    let input = 1f32.to_ne_bytes().repeat(4);
    for sound in [[0, 16], [64, 0]] {
        assert_eq!(negate_thrice(sound, &input).unwrap(), (-1f32).to_ne_bytes().repeat(4));
    }
    for (offsets, input) in [
        ([0, 0], &input[..]),
        ([8, 0], &input),
        ([0, 8], &input),
        ([0, 120], &input),
        ([0, 64], &input[4..]),
    ] {
        assert!(
            matches!(negate_thrice(offsets, input), Err(BackendError::Mismatch(_))),
            "{offsets:?}"
        );
    }
}

#[test]
fn a_worker_keeps_its_aligned_memory_and_refuses_an_impossible_size() {
    let mut worker = Worker::new();
    worker.state::<AlignedBytes>().get(100).unwrap()[7] = 9;
    let again = worker.state::<AlignedBytes>().get(10).unwrap();
    assert_eq!((again[7], again.as_ptr().addr() % serigraph_device::ALIGNMENT), (9, 0));
    assert!(matches!(
        worker.state::<AlignedBytes>().get(usize::MAX),
        Err(BackendError::OutOfMemory { .. })
    ));
    assert_eq!(*worker.state::<u8>(), 0, "another backend's state starts afresh");
}
