//! What profiles and estimates learn of a step: what it is, and when it ran.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::{Kernel, Step};
use crate::threads::lock;

/// What a backend tells of a step, beside its buffers and its operations.
#[derive(Clone, Debug, PartialEq)]
pub struct Effort {
    /// The kind of its kernel, in a word or two.
    pub kind: String,
    /// The [beats](super::Backend::calibrate) that it takes one host thread, with its operands
    /// in cache, if known.
    pub beats: Option<f64>,
    /// The most threads that share those.
    pub threads: usize,
}

impl Effort {
    /// As much as the step itself says.
    pub fn plain(step: &Step) -> Self {
        let kind = match &step.kernel {
            Kernel::Primitive(op, _) => format!("plain {}", op.label()),
            Kernel::Load => "load".into(),
            Kernel::Store => "spill".into(),
            Kernel::Reload => "reload".into(),
            Kernel::Send(_) => "send".into(),
            Kernel::Custom(_) => "custom".into(),
        };
        Self { kind, beats: None, threads: 1 }
    }
}

/// A step's position, and when it ran.
type Lap = (usize, Range<Instant>);

/// Notes when steps run. The default one is off, and never asks the time.
#[derive(Clone, Debug, Default)]
pub struct StepClock(Option<Arc<Mutex<Vec<Lap>>>>);

impl StepClock {
    /// One that is on.
    pub fn running() -> Self {
        Self(Some(Arc::default()))
    }

    /// The time, if it is on.
    pub fn start(&self) -> Option<Instant> {
        self.0.as_ref().map(|_| Instant::now())
    }

    /// Notes that the step at `position` has run since `start`.
    pub fn stop(&self, position: usize, start: Option<Instant>) {
        if let Some((laps, start)) = self.0.as_ref().zip(start) {
            let end = Instant::now();
            lock(laps).push((position, start..end));
        }
    }

    /// The steps that it noted, in order.
    pub fn into_laps(self) -> Vec<Lap> {
        self.0.map(|laps| mem::take(&mut *lock(&laps))).unwrap_or_default()
    }
}
