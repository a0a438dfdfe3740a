//! What a run and a training step each tell the search.

use serigraph_options::RecomputationType;

use super::draft::Draft;
use crate::error::CompileError;
use crate::memory::{Traffic, Workforce};

/// The choices of a plan that can change its rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    /// The most rows of a micro-batch, or of a piece of one.
    pub micro_batch: usize,
    /// What a backward pass computes again.
    pub recomputation: RecomputationType,
}

/// A method, and who follows it.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) method: Method,
    pub(super) workforce: Workforce,
}

/// What one memory's devices do for a micro-batch.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) flops_per_row: f64,
    /// The weights that they read all of.
    pub(super) read_bytes: f64,
    pub(super) traffic: Traffic,
}

/// Methods that differ only in their size. Their memory is taken to grow in a straight line, from
/// that of the `smallest` through that of the `largest`.
#[derive(Clone)]
pub(super) struct Family {
    pub(super) smallest: Method,
    pub(super) largest: Method,
    pub(super) sizes: Vec<usize>,
}

impl Family {
    pub(super) fn of_one(method: Method) -> Self {
        Self { smallest: method, largest: method, sizes: vec![method.micro_batch] }
    }
}

/// A way to take rows that mix in pieces inside one program.
pub(super) struct Pieces {
    pub(super) method: Method,
    /// What the host would hold to try it.
    pub(super) planning_bytes: u64,
}

/// A run or a training step, on one arrangement of devices.
pub(super) trait Workload {
    /// What its schedule says of the batch.
    type Batch: Clone;

    /// Where the rounding must not depend on the threads, the method is the one for this many.
    const NOMINAL_THREADS: usize;

    /// Whether a plan that had to shrink, but evicts nothing, spares trying other arrangements.
    const SETTLES_FOR_SMALLER: bool;

    /// The threads of a full workforce.
    fn threads(&self) -> usize;

    /// A method to keep, if it fits.
    fn resumed(&self) -> Option<Method> {
        None
    }

    /// The best where memory is no concern.
    fn preferred(&self, threads: usize) -> Candidate;

    /// All the methods to choose from if that does not fit.
    fn families(&self, preferred: Method, threads: usize) -> Vec<Family>;

    /// What to try in turn if none of those fits without spilling.
    fn pieces(&self) -> Vec<Pieces> {
        Vec::new()
    }

    /// The workforces of up to `threads` threads for `method`. The last takes the least memory.
    fn workforces(&self, method: Method, threads: usize) -> Vec<Workforce>;

    /// The candidate's workforce, without the lanes that could have no work.
    fn employed(&self, candidate: Candidate) -> Workforce {
        candidate.workforce
    }

    /// The candidate's time in operations, where each memory has one of `loads`.
    fn time(&self, candidate: Candidate, loads: &[Load]) -> f64;

    fn lower(&self, method: Method) -> Result<Draft<Self::Batch>, CompileError>;
}
