//! Lets micro-batches past given points in their order, so that sums do not depend on timing.

use std::sync::{Condvar, Mutex, PoisonError};

use serigraph_device::threads::lock;

use crate::Error;

/// For each point, the number of the micro-batch that passes it next. It is empty once one has failed.
pub struct Sequence {
    next: Mutex<Option<Vec<usize>>>,
    moved: Condvar,
}

impl Sequence {
    pub fn new(points: usize) -> Self {
        Self { next: Mutex::new(Some(vec![0; points])), moved: Condvar::new() }
    }

    /// Waits until the micro-batches before `number` have passed `point`.
    pub fn wait(&self, point: usize, number: usize) -> Result<(), Error> {
        let is_early =
            |next: &mut Option<Vec<usize>>| next.as_ref().is_some_and(|next| next[point] < number);
        let next = self.moved.wait_while(lock(&self.next), is_early);
        next.unwrap_or_else(PoisonError::into_inner).as_ref().map(drop).ok_or(Error::Cancelled)
    }

    pub fn pass(&self, point: usize) {
        lock(&self.next).iter_mut().for_each(|next| next[point] += 1);
        self.moved.notify_all();
    }

    /// Makes all who wait, now or later, give up.
    pub fn close(&self) {
        *lock(&self.next) = None;
        self.moved.notify_all();
    }
}

/// Does something if its thread panics, so that no other is left waiting for it.
pub struct OnPanic<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0();
        }
    }
}
