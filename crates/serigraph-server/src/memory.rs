//! Counts the memory of requests, which are refused when it is full, and of models, which wait for it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use serigraph::device::threads::lock;
use serigraph::options::ByteSize;

use crate::refusal::Refusal;

/// How often a model that waits looks whether its clients still do.
const GLANCE: Duration = Duration::from_millis(50);

/// The memory of all requests.
pub(crate) struct Pool {
    size: usize,
    used: AtomicUsize,
}

/// One request's part of that, which it has until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Charge(Arc<Part>);

struct Part {
    pool: Arc<Pool>,
    bytes: AtomicUsize,
}

impl Drop for Part {
    fn drop(&mut self) {
        self.pool.used.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

impl Pool {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, used: 0.into() })
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn charge(self: &Arc<Self>) -> Charge {
        Charge(Arc::new(Part { pool: self.clone(), bytes: 0.into() }))
    }
}

impl Charge {
    /// Takes so many `bytes` more, if they are free.
    pub(crate) fn add(&self, bytes: usize) -> Result<(), Refusal> {
        let Part { pool, bytes: own } = &*self.0;
        let all = own.load(Relaxed).saturating_add(bytes);
        if all > pool.size {
            let [all, size] = [all, pool.size].map(|it| ByteSize::new(it as u64));
            return Err(Refusal::too_large(format!(
                "the request and its answer need {all}, and the server has {size} for requests; send less at a time"
            )));
        }
        let grown = |used: usize| Some(used + bytes).filter(|&used| used <= pool.size);
        pool.used.fetch_update(Relaxed, Relaxed, grown).map_err(|_| Refusal::busy())?;
        own.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// `bytes`, which keep the charge until they have been sent.
    pub(crate) fn hold(&self, bytes: Vec<u8>) -> Bytes {
        struct Held(Vec<u8>, #[expect(dead_code, reason = "it is only dropped")] Charge);
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Held(bytes, self.clone()))
    }
}

/// The memory of all models. They get it in the order in which they ask.
pub(crate) struct Room {
    pub(crate) size: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    used: u64,
    tickets: u64,
    line: VecDeque<u64>,
    /// They make the workers look whether their memory is wanted.
    wakers: Vec<Box<dyn Fn() + Send>>,
}

/// One model's part, which dropping gives back.
pub(crate) struct Lease<'a>(&'a Room, u64);

impl Room {
    pub(crate) fn new(size: u64) -> Self {
        Self { size, state: Mutex::default(), changed: Condvar::new() }
    }

    pub(crate) fn on_want(&self, wake: impl Fn() + Send + 'static) {
        lock(&self.state).wakers.push(Box::new(wake));
    }

    /// Whether a model waits for memory.
    pub(crate) fn is_wanted(&self) -> bool {
        !lock(&self.state).line.is_empty()
    }

    /// Waits for `bytes`, which must be no more than there are, for as long as it `is_worth` that.
    pub(crate) fn take(&self, bytes: u64, mut is_worth: impl FnMut() -> bool) -> Option<Lease<'_>> {
        let mut state = lock(&self.state);
        let ticket = state.tickets;
        state.tickets += 1;
        state.line.push_back(ticket);
        let is_free = |state: &State| state.line[0] == ticket && state.used + bytes <= self.size;
        while !is_free(&state) && is_worth() {
            state.wakers.iter().for_each(|wake| wake());
            state =
                self.changed.wait_timeout(state, GLANCE).unwrap_or_else(PoisonError::into_inner).0;
        }
        let lease = is_free(&state).then(|| Lease(self, bytes));
        state.line.retain(|&own| own != ticket);
        state.used += lease.as_ref().map_or(0, |_| bytes);
        self.changed.notify_all();
        lease
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        serigraph_runtime::host::trim_heap();
        lock(&self.0.state).used -= self.1;
        self.0.changed.notify_all();
    }
}
