//! Stops runs: by Ctrl-C, or at another thread's wish.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use serigraph::device::threads::lock;

use crate::call::attempt;
use crate::error::Failure;

/// Stops the runs that it is given to, from any thread.
#[pyclass(frozen, module = "serigraph")]
#[derive(Default)]
pub(crate) struct Cancel {
    is_set: AtomicBool,
    /// The flags of those that are in progress.
    runs: Mutex<Vec<Arc<AtomicBool>>>,
}

#[pymethods]
impl Cancel {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Ends its runs with `CancelledError`, and any later ones too.
    fn set(&self) {
        self.is_set.store(true, SeqCst);
        lock(&self.runs).iter().for_each(|flag| flag.store(true, SeqCst));
    }

    /// Lets later runs go ahead.
    fn clear(&self) {
        self.is_set.store(false, SeqCst);
    }

    /// Whether it has been set and not cleared.
    fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }
}

/// Does `run`, which stops once its flag is true. If Python's handler of a Ctrl-C raises nothing, it
/// starts again.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    cancel: Option<&Cancel>,
    run: impl Fn(Arc<AtomicBool>) -> Result<T, Failure> + Sync,
) -> PyResult<T> {
    loop {
        py.check_signals()?;
        let listener = signal::Listener::start();
        let flag = listener.as_ref().map_or_else(Arc::default, signal::Listener::flag);
        if let Some(cancel) = cancel {
            lock(&cancel.runs).push(flag.clone());
            flag.fetch_or(cancel.is_set(), SeqCst);
        }
        // It ends before any log handler runs, which might itself start a run or set a handler.
        let (run, own) = (&run, flag.clone());
        let outcome =
            attempt(py, move || match (run(own), listener.is_some_and(signal::Listener::end)) {
                (Err(failure), true) if failure.is_cancellation() => Ok(None),
                (outcome, _) => outcome.map(Some),
            });
        if let Some(cancel) = cancel {
            lock(&cancel.runs).retain(|other| !Arc::ptr_eq(other, &flag));
        }
        match outcome? {
            Ok(Some(result)) => return Ok(result),
            Ok(None) => {}
            Err(failure) => return Err(failure.into()),
        }
    }
}

/// Python only notes a signal, for its main thread to handle between instructions. So while that
/// thread runs a model, a handler of our own stands in front.
#[cfg(unix)]
#[allow(unsafe_code, reason = "sets a signal handler")]
mod signal {
    use std::ffi::{c_int, c_void};
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::sync::{Arc, LazyLock};
    use std::{mem, ptr};

    pub(super) static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
    static EARLIER_HANDLER: AtomicUsize = AtomicUsize::new(0);
    static WAS_HEARD: AtomicBool = AtomicBool::new(false);
    /// It is made before the handler is first set.
    static FLAG: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

    fn note() {
        WAS_HEARD.store(true, SeqCst);
        FLAG.store(true, SeqCst);
    }

    extern "C" fn handle(signal: c_int) {
        // SAFETY: `Listener::start` stored a handler of this type before it set this one.
        let earlier: extern "C" fn(c_int) = unsafe { mem::transmute(EARLIER_HANDLER.load(SeqCst)) };
        earlier(signal);
        note();
    }

    /// Other libraries put handlers of this kind in front of Python's.
    extern "C" fn handle_with_info(signal: c_int, info: *mut c_void, context: *mut c_void) {
        // SAFETY: as above.
        let earlier: extern "C" fn(c_int, *mut c_void, *mut c_void) =
            unsafe { mem::transmute(EARLIER_HANDLER.load(SeqCst)) };
        earlier(signal, info, context);
        note();
    }

    /// It holds the earlier action, and puts it back when dropped.
    pub(super) struct Listener(libc::sigaction);

    impl Listener {
        /// `None` on other threads, and where the signal is ignored or ends the process.
        pub(super) fn start() -> Option<Self> {
            // SAFETY: zeros are a valid action, each pointer is to one or null, and our handlers
            // only touch atomics and call a signal handler.
            unsafe {
                if libc::pthread_self() as usize != MAIN_THREAD.load(SeqCst) {
                    return None;
                }
                let mut earlier: libc::sigaction = mem::zeroed();
                libc::sigaction(libc::SIGINT, ptr::null(), &mut earlier);
                if [libc::SIG_DFL, libc::SIG_IGN].contains(&earlier.sa_sigaction) {
                    return None;
                }
                EARLIER_HANDLER.store(earlier.sa_sigaction, SeqCst);
                [&WAS_HEARD, &FLAG].into_iter().for_each(|flag| flag.store(false, SeqCst));
                let mut own = earlier;
                own.sa_sigaction = match earlier.sa_flags & libc::SA_SIGINFO {
                    0 => handle as *const () as usize,
                    _ => handle_with_info as *const () as usize,
                };
                libc::sigaction(libc::SIGINT, &own, ptr::null_mut());
                Some(Self(earlier))
            }
        }

        pub(super) fn flag(&self) -> Arc<AtomicBool> {
            FLAG.clone()
        }

        /// Tells whether the signal came.
        pub(super) fn end(self) -> bool {
            WAS_HEARD.load(SeqCst)
        }
    }

    impl Drop for Listener {
        fn drop(&mut self) {
            // SAFETY: it is the action that the system gave.
            unsafe { libc::sigaction(libc::SIGINT, &self.0, ptr::null_mut()) };
        }
    }
}

/// Elsewhere, Python handles a Ctrl-C when the run has ended.
#[cfg(not(unix))]
mod signal {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, AtomicUsize};

    pub(super) static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);

    pub(super) enum Listener {}

    impl Listener {
        pub(super) fn start() -> Option<Self> {
            None
        }

        pub(super) fn flag(&self) -> Arc<AtomicBool> {
            match *self {}
        }

        pub(super) fn end(self) -> bool {
            match self {}
        }
    }
}

/// `ident` is that of `threading`.
#[pyfunction]
pub(crate) fn set_main_thread(ident: usize) {
    signal::MAIN_THREAD.store(ident, SeqCst);
}
