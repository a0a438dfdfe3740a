//! What each step of a run does: its rows, its learning rate, and what follows it.

use std::f64::consts::PI;

use super::order::Order;
use crate::args::{Decay, Training};

/// Steps count from 0, through all the epochs.
#[derive(Clone, Copy)]
pub(super) struct Schedule<'a> {
    pub(super) flags: &'a Training,
    pub(super) rows: usize,
    pub(super) batch: usize,
    pub(super) seed: u64,
}

impl Schedule<'_> {
    pub(super) fn steps_per_epoch(self) -> u64 {
        self.rows.div_ceil(self.batch) as u64
    }

    pub(super) fn steps(self) -> u64 {
        self.steps_per_epoch().saturating_mul(self.flags.epochs.into())
    }

    pub(super) fn epoch(self, step: u64) -> u64 {
        step / self.steps_per_epoch()
    }

    pub(super) fn rows(self, step: u64) -> Vec<usize> {
        let first = (step % self.steps_per_epoch()) as usize * self.batch;
        let order = Order::new(self.rows, self.flags.shuffle, self.epoch(step));
        order.rows(first..self.rows.min(first.saturating_add(self.batch)))
    }

    /// The last step of the warm-up and the first after it have the full rate, and none has zero.
    pub(super) fn learning_rate(self, step: u64) -> f64 {
        let Training { lr, warmup, lr_schedule, .. } = *self.flags;
        if step < warmup {
            return lr * (step + 1) as f64 / warmup as f64;
        }
        let done = (step - warmup) as f64 / (self.steps() - warmup) as f64;
        lr * match lr_schedule {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - done,
            Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
        }
    }

    pub(super) fn ends_epoch(self, step: u64) -> bool {
        (step + 1).is_multiple_of(self.steps_per_epoch())
    }

    pub(super) fn ends_in_checkpoint(self, step: u64) -> bool {
        let every = self.flags.checkpoint_every;
        self.ends_epoch(step)
            || every.is_some_and(|every| (step + 1).is_multiple_of(every.get() as u64))
    }
}
