//! A weight that trains, and where all that belongs to it is kept.

use serigraph_core::{TensorId, TensorInfo};
use serigraph_options::ReplicaGrouping;

/// Where one replica keeps a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Home {
    /// Whether it is in a file between uses.
    pub off_chip: bool,
    /// The group of replicas that each keep only a share of it.
    pub shared_by: Option<ReplicaGrouping>,
}

/// A weight that trains.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Its name in the model.
    pub name: TensorId,
    /// Its shape, and the type in which it is stored while it trains.
    pub info: TensorInfo,
    /// Whether it is in a file between uses. Each replica has all of it.
    pub off_chip: bool,
    /// Where the sum of its gradients is.
    pub accumulator: Home,
    /// Where the optimizer's state for it is.
    pub state: Home,
}
