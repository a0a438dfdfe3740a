//! What surrounds all of Serigraph's own work: the interpreter's lock is released, a fork waits for it,
//! a panic becomes an exception, and its logs are handed on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::Failure;
use crate::logs;

// A child would inherit the locks and the budget that another thread's call holds, and no thread to
// give them back. These counts are no lock themselves, for the same reason.
static CALLS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

fn wait_for_none(count: &AtomicUsize) {
    while count.load(SeqCst) > 0 {
        thread::sleep(Duration::from_micros(200));
    }
}

/// Does `work` beside other Python threads. The outer error is that of a log handler.
pub(crate) fn attempt<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<Result<T, Failure>> {
    logs::collect();
    let outcome = py.detach(|| {
        CALLS.fetch_add(1, SeqCst);
        while FORKS.load(SeqCst) > 0 {
            CALLS.fetch_sub(1, SeqCst);
            wait_for_none(&FORKS);
            CALLS.fetch_add(1, SeqCst);
        }
        let outcome = catch_unwind(AssertUnwindSafe(work));
        CALLS.fetch_sub(1, SeqCst);
        outcome.unwrap_or_else(|panic| Err(Failure::of_panic(&*panic)))
    });
    logs::forward(py).and(Ok(outcome))
}

/// The same, with one error.
pub(crate) fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    Ok(attempt(py, work)??)
}

#[pyfunction]
pub(crate) fn before_fork(py: Python<'_>) {
    FORKS.fetch_add(1, SeqCst);
    if CALLS.load(SeqCst) > 0 {
        py.detach(|| wait_for_none(&CALLS));
    }
}

#[pyfunction]
pub(crate) fn after_fork_in_parent() {
    // The package may have been imported by another hook, after the first of ours was due.
    let _ = FORKS.fetch_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

#[pyfunction]
pub(crate) fn after_fork_in_child() {
    [&CALLS, &FORKS].into_iter().for_each(|count| count.store(0, SeqCst));
}

/// No input is known to cause a panic, so the tests ask for one.
#[pyfunction]
pub(crate) fn panic(py: Python<'_>, message: &str) -> PyResult<()> {
    call(py, || panic!("{message}"))
}
