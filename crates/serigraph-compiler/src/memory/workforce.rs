//! The lanes and threads that work on a batch, and the memory that each needs.

use serigraph_device::{Kernel, Program};
use serigraph_graph::{overhead, reference};

/// The host threads that work on a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workforce {
    /// The most micro-batches that are in progress at once.
    pub lanes: usize,
    /// The threads that they share.
    pub threads: usize,
    /// The micro-batches that are left at the end, too few for all the lanes.
    last: usize,
}

impl Workforce {
    pub(crate) fn new(lanes: usize, threads: usize) -> Self {
        Self { lanes, threads, last: 0 }
    }

    /// From `threads` threads down to one, by halves, each with the counts of lanes that `lanes` gives it.
    pub(crate) fn all(threads: usize, lanes: impl Fn(usize) -> Vec<usize>) -> Vec<Self> {
        let with = |threads| lanes(threads).into_iter().map(move |lanes| Self::new(lanes, threads));
        Self::halves(threads, 1).into_iter().flat_map(with).collect()
    }

    /// From `most` down to `least`.
    pub(crate) fn halves(most: usize, least: usize) -> Vec<usize> {
        std::iter::successors(Some(most), |&n| (n > least).then_some(least.max(n / 2))).collect()
    }

    /// Without the lanes that could have no work.
    pub(crate) fn given(self, micro_batches: usize) -> Self {
        let lanes = self.lanes.min(micro_batches).max(1);
        Self { lanes, last: micro_batches % lanes, ..self }
    }

    /// Where the lanes take turns at a pipeline's stages, each keeps its threads to the end.
    pub(crate) fn without_regrouping(self) -> Self {
        Self { last: 0, ..self }
    }

    /// The threads that hold scratch. The last micro-batches are given all the threads, while the
    /// other lanes keep what they had.
    fn seats(self) -> usize {
        let Self { lanes, threads, last } = self;
        let kept = |lane: usize| (threads / lanes + usize::from(lane < threads % lanes)).max(1);
        match last {
            0 => threads.max(lanes),
            _ => threads.max(last) + (last..lanes).map(kept).sum::<usize>(),
        }
    }

    /// What they hold beside the weights.
    pub fn bytes(self, needs: Needs) -> u64 {
        let lanes = needs.lane.saturating_add(needs.line).saturating_mul(self.lanes as u64);
        let threads = needs.thread.saturating_mul(self.seats() as u64);
        needs.once.saturating_add(lanes).saturating_add(threads)
    }
}

/// What it takes to work on some programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// However many work.
    pub once: u64,
    /// For each lane: an arena, and one micro-batch's inputs and outputs of every stage.
    pub lane: u64,
    /// For each lane too: what the reference evaluator allocates.
    pub line: u64,
    /// For each thread: its scratch and stack.
    pub thread: u64,
}

impl Needs {
    /// For `program` alone.
    pub(crate) fn of(program: &Program) -> Self {
        let lines = program.steps().iter().map(|step| match &step.kernel {
            Kernel::Primitive(op, operands) => reference::line_bytes(op, operands),
            _ => 0,
        });
        Self {
            once: 0,
            lane: program.arena_bytes() as u64,
            line: lines.max().unwrap_or(0) as u64,
            thread: overhead::THREAD.saturating_add(program.scratch_bytes() as u64),
        }
    }

    /// Enough for either.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        self.with(other, u64::max)
    }

    /// Each figure of this and of `other`, combined.
    pub(crate) fn with(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            once: combine(self.once, other.once),
            lane: combine(self.lane, other.lane),
            line: combine(self.line, other.line),
            thread: combine(self.thread, other.thread),
        }
    }
}
