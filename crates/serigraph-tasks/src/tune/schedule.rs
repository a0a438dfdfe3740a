//! What each step of a run does: its rows, its learning rate, and what follows it.

use std::f64::consts::PI;

use serigraph::Trainer;

use super::order::Order;
use super::{Decay, Tuning};
use crate::TaskError;

/// The rate for pretrained weights of this many elements. It falls with the root of their count, within
/// the range, whose top suits a small network that starts from nothing.
const PRETRAINED: (f64, f64) = (2e-4, 22e6);
const PRETRAINED_RANGE: [f64; 2] = [1e-5, 1e-3];

/// The rates for adapters, for a new head alone, and for SGD, whose steps have the gradient's own size.
const ADAPTERS: f64 = 5e-4;
const HEAD: f64 = 1e-2;
const SGD: f64 = 1e-3;

/// The warm-up takes this part of the steps, and no more than so many.
const WARMUP_PART: u64 = 10;
const MOST_WARMUP: u64 = 500;

/// Steps count from 0, through all the epochs.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "it is only for the front ends")]
pub struct Schedule {
    pub rows: usize,
    pub batch: usize,
    pub epochs: u32,
    pub seed: u64,
    pub shuffle: Option<u64>,
    pub(super) rate: f64,
    pub(super) warmup: u64,
    pub(super) decay: Decay,
    /// What the rate was chosen for, unless it was given.
    pub(super) suits: Option<&'static str>,
}

/// The rate for what `trainer` trains, and what that is.
fn usual_rate(trainer: &Trainer) -> (f64, &'static str) {
    let is_new = |name: &str| name.starts_with("head.") || name.contains(".lora_");
    let old = trainer.trainable().filter(|it| !is_new(it.0)).map(|it| it.1 as f64).sum::<f64>();
    if old > 0.0 {
        let ((rate, size), [least, most]) = (PRETRAINED, PRETRAINED_RANGE);
        let rate = (rate * (size / old).sqrt()).clamp(least, most);
        // Two digits, so that it reads as a choice.
        (format!("{rate:.1e}").parse().unwrap_or(rate), "the model's own weights")
    } else if trainer.trainable().any(|it| it.0.contains(".lora_")) {
        (ADAPTERS, "adapters")
    } else {
        (HEAD, "a new head alone")
    }
}

impl Schedule {
    /// Its rate is yet to be [settled](Self::settle).
    pub fn new([rows, batch]: [usize; 2], epochs: u32, seed: u64, shuffle: Option<u64>) -> Self {
        Self {
            rows,
            batch,
            epochs,
            seed,
            shuffle,
            rate: 0.0,
            warmup: 0,
            decay: Decay::Constant,
            suits: None,
        }
    }

    /// Takes the rate, the warm-up and the decay from `tuning`, or else to suit what `trainer` trains.
    pub fn settle(&mut self, tuning: &Tuning, trainer: &mut Trainer) -> Result<(), TaskError> {
        (self.rate, self.suits) = match tuning.learning_rate {
            Some(rate) => (rate, None),
            None if tuning.optimizer.name() == "sgd" => (SGD, Some("SGD")),
            None => {
                let (rate, what) = usual_rate(trainer);
                (rate, Some(what))
            }
        };
        let usual =
            self.suits.map(|_| ((self.steps() / WARMUP_PART).min(MOST_WARMUP), Decay::Linear));
        let (warmup, decay) = usual.unwrap_or((0, Decay::Constant));
        (self.warmup, self.decay) =
            (tuning.warmup.unwrap_or(warmup), tuning.decay.unwrap_or(decay));
        Ok(trainer.set_learning_rate(self.rate)?)
    }

    pub(super) fn steps_per_epoch(self) -> u64 {
        self.rows.div_ceil(self.batch) as u64
    }

    /// Those of the whole run.
    pub fn steps(self) -> u64 {
        self.steps_per_epoch().saturating_mul(self.epochs.into())
    }

    pub(super) fn epoch(self, step: u64) -> u64 {
        step / self.steps_per_epoch()
    }

    pub(super) fn rows(self, step: u64) -> Vec<usize> {
        let first = (step % self.steps_per_epoch()) as usize * self.batch;
        let order = Order::new(self.rows, self.shuffle, self.epoch(step));
        order.rows(first..self.rows.min(first.saturating_add(self.batch)))
    }

    /// The last step of the warm-up and the first after it have the full rate, and none has zero.
    pub(super) fn learning_rate(self, step: u64) -> f64 {
        let Self { rate, warmup, decay, .. } = self;
        if step < warmup {
            return rate * (step + 1) as f64 / warmup as f64;
        }
        let done = (step - warmup) as f64 / (self.steps() - warmup) as f64;
        rate * match decay {
            Decay::Constant => 1.0,
            Decay::Linear => 1.0 - done,
            Decay::Cosine => (1.0 + (PI * done).cos()) / 2.0,
        }
    }

    pub(super) fn ends_epoch(self, step: u64) -> bool {
        (step + 1).is_multiple_of(self.steps_per_epoch())
    }
}
