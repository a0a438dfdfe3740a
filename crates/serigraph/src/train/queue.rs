//! Lets micro-batches past given points in their order, so that sums do not depend on timing.

use std::sync::{Condvar, Mutex, PoisonError};

use serigraph_device::threads::lock;

use crate::Error;

/// For each point, the number of the micro-batch whose turn it is. It is empty once one has failed.
pub(super) struct Queue {
    turns: Mutex<Option<Vec<usize>>>,
    moved: Condvar,
}

impl Queue {
    pub(super) fn new(points: usize) -> Self {
        Self { turns: Mutex::new(Some(vec![0; points])), moved: Condvar::new() }
    }

    /// Waits until the micro-batches before `number` have passed `point`.
    pub(super) fn wait(&self, point: usize, number: usize) -> Result<(), Error> {
        let is_early = |turns: &mut Option<Vec<usize>>| {
            turns.as_ref().is_some_and(|turns| turns[point] < number)
        };
        let turns = self.moved.wait_while(lock(&self.turns), is_early);
        turns.unwrap_or_else(PoisonError::into_inner).as_ref().map(drop).ok_or(Error::Cancelled)
    }

    pub(super) fn pass(&self, point: usize) {
        lock(&self.turns).iter_mut().for_each(|turns| turns[point] += 1);
        self.moved.notify_all();
    }

    /// Makes all who wait, now or later, give up.
    pub(super) fn close(&self) {
        *lock(&self.turns) = None;
        self.moved.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.turns).is_none()
    }
}

/// Does something if its thread panics, so that no other is left waiting for it.
pub(super) struct OnPanic<F: Fn()>(pub(super) F);

impl<F: Fn()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0();
        }
    }
}
