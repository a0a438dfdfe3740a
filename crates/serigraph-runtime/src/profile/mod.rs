//! Measures where the time of runs goes, step by step.

mod listing;
mod record;
mod trace;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serigraph_device::Program;

pub(crate) use self::record::{Recorder, Visit};

/// The steps of the runs that were given it. It displays as a table.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    steps: Vec<StepTime>,
    /// Steps that are the same but for their rows share a position in `steps`.
    positions: HashMap<(usize, String, Vec<String>), usize>,
    /// The position of each step of a program in a stage.
    programs: Vec<(Arc<Program>, usize, Vec<usize>)>,
    runs: usize,
    elapsed: Duration,
    lanes: usize,
    /// The first so many; see [`record`].
    spans: Vec<Span>,
    spans_left_out: u64,
    /// When the first run started.
    epoch: Option<Instant>,
}

/// A step's totals, over all the micro-batches of a [`Profile`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepTime {
    /// The kind of its kernel, or `whole stage` where the backend does not time its steps. The
    /// words may change from release to release.
    pub kind: String,
    /// The model's nodes that it computes, the main one first.
    pub nodes: Vec<String>,
    /// The stage that it is in.
    pub stage: usize,
    /// How many times it ran.
    pub calls: u64,
    /// How long those took. The times of lanes that work at once add up.
    pub time: Duration,
    /// Their operations, as the model spells them.
    pub flops: u64,
}

/// A bar of the trace, in nanoseconds since the epoch.
#[derive(Clone, Debug)]
struct Span {
    what: Subject,
    /// The runs' own track is 0, and the lanes' follow.
    track: u32,
    nanoseconds: Range<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Subject {
    Run(u32),
    Visit { micro_batch: u32, stage: u32 },
    Step(u32),
}

impl Profile {
    /// A profile of no runs.
    pub fn new() -> Self {
        Self::default()
    }

    /// The steps that ran, the longest first.
    pub fn steps(&self) -> Vec<&StepTime> {
        let mut steps = Vec::from_iter(self.steps.iter().filter(|step| step.calls > 0));
        steps.sort_by_key(|step| std::cmp::Reverse(step.time));
        steps
    }
}
