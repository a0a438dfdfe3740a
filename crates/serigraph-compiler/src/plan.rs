//! What planning gives.

use std::sync::Arc;

use serigraph_device::{Footprint, Program};
use serigraph_graph::Graph;
use serigraph_sharding::Stages;

use crate::memory::{Needs, Workforce};
use crate::topology::Topology;

/// How a micro-batch of one size goes through a replica.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Its rows.
    pub rows: usize,
    /// Its stages. See [`serigraph_sharding::BatchSplit::shard_graph`] for their inputs.
    pub split: Stages,
    /// The checked and assembled program of each.
    pub programs: Vec<Arc<Program>>,
}

/// What a plan takes of the host's memory, where its devices have none of their own.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostUse {
    /// What each of its lanes and threads needs.
    pub needs: Needs,
    /// The most that making it took at a time, beside what it keeps.
    pub compiling: u64,
}

/// How a run, or a training step, is done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule<Batch> {
    /// How its rows are cut.
    pub batch: Batch,
    /// How this process's devices are arranged.
    pub topology: Topology,
    /// Each size of micro-batch, the largest first.
    pub routes: Vec<Route>,
    /// The memory of each device of a replica, up to the last that has work. Where they share the
    /// host's, each is that of all the replicas together.
    pub footprints: Vec<Footprint>,
    /// Who works on a run, or on each replica's part of a step.
    pub workforce: Workforce,
    /// Set where the devices share the host's memory.
    pub host: Option<HostUse>,
}

impl<Batch> Schedule<Batch> {
    /// Each program, after the graph that it was compiled from.
    pub fn programs(&self) -> impl Iterator<Item = (&Graph, &Arc<Program>)> + Clone {
        let routes = self.routes.iter();
        routes.flat_map(|route| route.split.stages.iter().map(|s| &s.graph).zip(&route.programs))
    }

    #[cfg(feature = "train")]
    pub(crate) fn map_batch<Other>(self, map: impl FnOnce(Batch) -> Other) -> Schedule<Other> {
        let Self { batch, topology, routes, footprints, workforce, host } = self;
        Schedule { batch: map(batch), topology, routes, footprints, workforce, host }
    }

    /// The most that any one memory holds.
    pub fn peak_bytes(&self) -> u64 {
        self.footprints.iter().map(Footprint::total).max().unwrap_or(0)
    }
}
