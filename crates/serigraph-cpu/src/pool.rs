//! Threads that wait for tasks. They start as they are first needed, and end with their pool.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{fmt, io, thread};

use serigraph_device::threads::{lock, process_id};

/// What a thread does until it is free again. It is told whether others wait for a thread.
pub(crate) type Task = Box<dyn FnOnce(&AtomicBool) + Send>;

#[derive(Default)]
struct State {
    /// Each task, after a number that stands for its owner.
    queue: VecDeque<(usize, Task)>,
    most: usize,
    started: usize,
    idle: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    submitted: Condvar,
    /// Whether some task has no thread to take it.
    is_short: AtomicBool,
}

/// Threads that any number of [teams](crate::PoolTeam) borrow, first come, first served.
pub struct Pool {
    shared: Arc<Shared>,
    process: u32,
}

impl Pool {
    /// A pool of at most this many threads.
    pub fn new(most: usize) -> Self {
        let pool = Self { shared: Arc::default(), process: process_id() };
        pool.grow_to(most);
        pool
    }

    /// Lets it have this many threads, if that is more.
    pub fn grow_to(&self, most: usize) {
        let mut state = lock(&self.shared.state);
        state.most = state.most.max(most);
    }

    /// Makes sure that it has this many threads now.
    pub(crate) fn start(&self, threads: usize) -> io::Result<()> {
        let mut state = lock(&self.shared.state);
        state.most = state.most.max(threads);
        (state.started..threads).try_for_each(|_| self.spawn(&mut state))
    }

    /// Whether this process was forked from the one that made it, and so has none of its threads.
    pub fn is_inherited(&self) -> bool {
        self.process != process_id()
    }

    /// Queues `tasks`, with no other owner's between them.
    pub(crate) fn submit(&self, owner: usize, tasks: impl Iterator<Item = Task>) {
        let mut state = lock(&self.shared.state);
        for task in tasks {
            state.queue.push_back((owner, task));
            if state.queue.len() <= state.idle {
                self.shared.submitted.notify_one();
            } else if state.started < state.most {
                // Where the system allows no more threads, fewer do the same work.
                let _ = self.spawn(&mut state);
            }
        }
        self.shared.note_demand(&state);
    }

    /// Drops the tasks of `owner` that have not started.
    pub(crate) fn withdraw(&self, owner: usize) {
        let mut state = lock(&self.shared.state);
        state.queue.retain(|task| task.0 != owner);
        self.shared.note_demand(&state);
    }

    fn spawn(&self, state: &mut State) -> io::Result<()> {
        let (shared, name) = (self.shared.clone(), format!("serigraph-{}", state.started + 1));
        thread::Builder::new().name(name).spawn(move || shared.serve())?;
        (state.started, state.idle) = (state.started + 1, state.idle + 1);
        Ok(())
    }
}

impl Shared {
    fn note_demand(&self, state: &State) {
        self.is_short.store(state.queue.len() > state.idle, Relaxed);
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let Some((_, task)) = state.queue.pop_front() else {
                state = self.submitted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.idle -= 1;
            self.note_demand(&state);
            drop(state);
            task(&self.is_short);
            state = lock(&self.state);
            state.idle += 1;
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.is_inherited() {
            lock(&self.shared.state).is_closed = true;
            self.shared.submitted.notify_all();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}
