//! Helpers for work on several threads.

use std::panic::resume_unwind;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

/// Threads that help their caller with one job after another.
pub trait Team: Send {
    /// Calls `work(0)` here, and offers `work(1)` to `work(threads - 1)` to helpers.
    ///
    /// A helper that comes late stays out, so `work(0)` must finish whatever the others have not
    /// taken. No call is made twice, and all have ended when this returns.
    fn run(&mut self, threads: usize, work: &(dyn Fn(usize) + Sync));

    /// While set, helpers wait for the next job without sleeping.
    fn set_polling(&mut self, _polling: bool) {}

    /// Tells it of memory that a later job will read, each thread its share in order. A thread that
    /// waits may prefetch that, but never reads it.
    fn expect(&mut self, _addresses: std::ops::Range<usize>) {}
}

impl dyn Team + '_ {
    /// As [`run`](Team::run), giving the first error.
    pub fn try_run<E: Send>(
        &mut self,
        threads: usize,
        work: impl Fn(usize) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if threads <= 1 {
            return work(0);
        }
        let first = Mutex::new(None);
        self.run(threads, &|number| {
            work(number).unwrap_or_else(|error| _ = lock(&first).get_or_insert(error));
        });
        first.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}

/// A team that starts its threads for each job.
pub(crate) struct Spawning;

impl Team for Spawning {
    fn run(&mut self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let Ok(()) = side_by_side(threads, |number| {
            work(number);
            Ok::<_, std::convert::Infallible>(())
        });
    }
}

/// Calls `work(0)` here and `work(1)` to `work(count - 1)` on threads of their own, and gives the
/// first error. The calls must draw on one queue: where a thread cannot be had, its call is left out.
pub fn side_by_side<E: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if count <= 1 {
        return work(0);
    }
    let core = current_core();
    let apart = &|number| {
        leave_core(core);
        work(number)
    };
    thread::scope(|scope| {
        let spawn = |number| thread::Builder::new().spawn_scoped(scope, move || apart(number)).ok();
        let others: Vec<_> = (1..count).map_while(spawn).collect();
        let own = work(0);
        others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .fold(own, Result::and)
    })
}

/// The number of this process. Every run asks, to notice a fork, so the system is asked only once.
#[allow(unsafe_code, reason = "calls the C library")]
pub fn process_id() -> u32 {
    #[cfg(unix)]
    {
        use std::sync::LazyLock;
        use std::sync::atomic::AtomicU32;
        use std::sync::atomic::Ordering::Relaxed;

        type Handler = Option<extern "C" fn()>;
        // SAFETY: this is POSIX's declaration, and it takes any function or none.
        unsafe extern "C" {
            safe fn pthread_atfork(before: Handler, parent: Handler, child: Handler) -> i32;
        }
        extern "C" fn renew() {
            ID.store(std::process::id(), Relaxed);
        }
        static ID: AtomicU32 = AtomicU32::new(0);
        static IS_RENEWED: LazyLock<bool> = LazyLock::new(|| {
            renew();
            pthread_atfork(None, None, Some(renew)) == 0
        });
        if *IS_RENEWED {
            return ID.load(Relaxed);
        }
    }
    std::process::id()
}

/// The core that this thread is on, or 0 where the system does not tell.
pub fn current_core() -> usize {
    #[cfg(target_os = "linux")]
    return rustix::thread::sched_getcpu();
    #[cfg(not(target_os = "linux"))]
    0
}

/// Moves this thread to another of its cores if it is on `core`, and leaves it free to move again.
///
/// Linux often starts or wakes a thread beside the one that called it, and can take seconds to part
/// two that are both busy.
pub fn leave_core(core: usize) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
        if core == current_core()
            && core < CpuSet::MAX_CPU
            && let Ok(allowed) = sched_getaffinity(None)
        {
            let mut others = allowed;
            others.unset(core);
            // With no other core this fails, and the thread stays.
            let _ =
                sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = core;
}

/// Locks a value that every holder leaves whole, even one that panics.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use super::*;

    #[test]
    fn a_thread_that_leaves_a_core_keeps_the_cores_that_it_was_allowed() {
        let allowed = sched_getaffinity(None).unwrap();
        leave_core(current_core());
        assert_eq!(sched_getaffinity(None).unwrap(), allowed);

        let (core, mut only) = (current_core(), CpuSet::new());
        only.set(core);
        sched_setaffinity(None, &only).unwrap();
        leave_core(core);
        assert_eq!((current_core(), sched_getaffinity(None).unwrap()), (core, only));
    }
}
