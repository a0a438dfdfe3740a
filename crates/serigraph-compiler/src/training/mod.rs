//! Plans a training step: how its rows are cut, what is recomputed, and what leaves the chip.

mod check;
mod cut;
mod ledger;
mod route;
mod search;
mod send;
mod slices;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use cut::Cut;
pub use route::{TrainingRoute, TrainingStage};
pub use search::plan_training;
use serigraph_core::TensorId;
use serigraph_device::Footprint;
use serigraph_graph::Graph;
use serigraph_options::RecomputationType;
use serigraph_sharding::Stages;
use serigraph_train::{Optimizer, Variable};
pub use slices::{Forward, mixes_rows};

use crate::Topology;

/// Where the weights, and all that belongs to them, are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Homes {
    /// The weights that train, in the order in which a backward pass finishes with them.
    pub variables: Vec<Variable>,
    /// Those of the others that are off chip.
    pub frozen_off_chip: BTreeSet<TensorId>,
}

/// The choices of a plan that can change its rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    /// The most rows of a micro-batch.
    pub micro_batch: usize,
    pub recomputation: RecomputationType,
}

/// What is to be planned.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub forward: &'a Forward,
    pub rows: usize,
    /// False for an evaluation, which only runs forward.
    pub learns: bool,
    pub optimizer: &'a Optimizer,
    /// Nothing that is off chip here comes back.
    pub homes: &'a Homes,
    /// The arrangement of an earlier plan, whose replicas and shares of tensors now exist.
    pub settled: Option<Topology>,
    /// How many processes have such replicas.
    pub processes: usize,
    /// The replicas that the user asked for, whose gradients follow the reduction type.
    pub replica_factor: usize,
    /// The variables that are `float32` in the model, and stored as `float16`.
    pub halved: &'a [TensorId],
    /// The weights and source nodes that `toTrackTensors` names.
    pub tracked: &'a [Arc<str>],
    /// What a run that is being resumed used. It is kept if it fits.
    pub resumed: Option<Method>,
}

/// How a training step, or an evaluation, runs.
#[derive(Clone, Debug)]
pub struct TrainingSchedule {
    pub cut: Cut,
    pub method: Method,
    /// The arrangement of this process's devices.
    pub topology: Topology,
    /// Each size of micro-batch, the largest first.
    pub routes: Vec<TrainingRoute>,
    pub homes: Homes,
    /// The micro-batches that each replica has in progress at once.
    pub lanes: usize,
    /// The threads of each replica.
    pub threads: usize,
    /// The memory of each device of a replica, or of the host if they share it.
    pub footprints: Vec<Footprint>,
    /// The largest micro-batch with its gradients, whole and as stages, if `dotChecks` has any.
    pub drawn: Option<(Graph, Stages)>,
}
