//! A session in a forked child. It is a test program of its own, so that no other test's thread
//! holds a lock at the fork.

#![cfg(unix)]
#![allow(unsafe_code, reason = "forks")]

use std::panic::{AssertUnwindSafe, catch_unwind};

use serigraph::onnx::writer::ModelWriter;
use serigraph::{DType, Model, Session, SessionOptions, Tensor};

/// The status of a child that exits with 0 if `check` gives true.
fn in_child(check: impl FnOnce() -> bool) -> i32 {
    let mut status = -1;
    // SAFETY: the other threads are idle, and the child never returns.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false)).into()),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status
}

#[test]
fn a_child_may_run_or_drop_its_parents_session_and_draws_for_itself() {
    let ones = Tensor::new([1, 512, 512], vec![1.0f32; 512 * 512]).unwrap();
    let writer = ModelWriter::new(18).input("x", DType::F32, &["1", "512", "512"]);
    let bytes =
        writer.nodes("y = MatMul x x\nnoise = RandomUniform shape=8,").finish(&["y", "noise"]);
    let options = SessionOptions::from_toml("threads = 2\nenableLoadAndOffloadRNGState = true");
    let builder = Session::builder().options(options.unwrap());
    let mut session = Some(builder.build(Model::from_bytes(bytes).unwrap()).unwrap());
    let product =
        |session: &Session| session.run([("x", &ones)]).unwrap().get("y").unwrap().clone();
    let seed = |session: &Session| session.random_state().unwrap().seed;
    let (expected, parents) = session.as_ref().map(|it| (product(it), seed(it))).unwrap();

    assert_eq!(in_child(|| session.take().is_some()), 0);
    let run = || session.take().is_some_and(|it| product(&it) == expected && seed(&it) != parents);
    assert_eq!(in_child(run), 0);
    assert_eq!(product(&session.unwrap()), expected);
}
