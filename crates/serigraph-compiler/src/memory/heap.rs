//! What the compiler's own data takes of the host's memory.

use serigraph_device::Lowered;
use serigraph_graph::overhead::{
    LOADED_STEP, NODE, PACKED_WEIGHT, PINNED_BY_ANOTHER, PINNED_PART, STEP, WEIGHT, WORKED_NODE,
};
use serigraph_sharding::Stages;

use crate::compiler::HostShare;

/// The size of one graph and its steps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    nodes: u64,
    steps: u64,
    weights: u64,
}

/// What a draft takes of the heap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heap {
    /// Once it has been loaded, with the session's other plans, which are taken to be as large.
    pub(crate) kept: u64,
    /// How much more, while it is made and fitted.
    pub(crate) planning: u64,
}

impl Heap {
    /// For a draft with this many `sizes` of micro-batch, whose search holds `planning` bytes.
    pub(crate) fn new(planning: u64, extent: Extent, sizes: usize, host: HostShare) -> Self {
        let own = extent.kept(sizes) + planning / PINNED_PART;
        let others = host.other_plans as u64 * (extent.kept(2) + planning / PINNED_BY_ANOTHER);
        Self { kept: own + others, planning: planning.saturating_sub(own) }
    }
}

impl Extent {
    pub(crate) fn of(split: &Stages, stages: &[Lowered]) -> Self {
        let nodes: usize = split.stages.iter().map(|stage| stage.graph.nodes().len()).sum();
        let count = |each: fn(&Lowered) -> usize| stages.iter().map(each).sum::<usize>() as u64;
        let (steps, weights) = (count(|all| all.steps.len()), count(|all| all.weights.len()));
        Self { nodes: nodes as u64, steps, weights }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            nodes: self.nodes.max(other.nodes),
            steps: self.steps.max(other.steps),
            weights: self.weights.max(other.weights),
        }
    }

    /// With a copy of the work for each of `pieces`.
    pub(crate) fn times(self, pieces: usize) -> Self {
        Self { nodes: self.nodes * pieces as u64, steps: self.steps * pieces as u64, ..self }
    }

    fn bytes(self) -> u64 {
        self.nodes * NODE + self.steps * STEP + self.weights * WEIGHT
    }

    /// What a loaded plan holds, with this many sizes of micro-batch.
    pub(crate) fn kept(self, sizes: usize) -> u64 {
        sizes as u64 * (self.bytes() + self.steps * LOADED_STEP) + self.weights * PACKED_WEIGHT
    }

    /// The most that the search for it holds: the imported and the optimized graph, a draft, and
    /// one graph at work.
    pub(crate) fn planning(self, sizes: usize, host: HostShare) -> u64 {
        let imported = host.imported_nodes as u64;
        let graphs = (imported + self.nodes) * NODE + imported.max(self.nodes) * WORKED_NODE;
        graphs + sizes as u64 * self.bytes()
    }
}
