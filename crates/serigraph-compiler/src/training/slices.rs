//! The forward graph of each size of micro-batch.

use std::collections::{BTreeMap, HashSet};

use serigraph_core::TensorId;
use serigraph_graph::Graph;
use serigraph_graph::passes::simplify;
use serigraph_options::SessionOptions;
use serigraph_sharding::{
    AxisSplit, Balance, BatchSplit, RowsMix, complete_placement, place_stages,
};
use serigraph_train::{Objective, Totals};

use super::{Cut, Task};
use crate::topology::Placer;
use crate::{CompileError, Topology};

/// A model with its loss, as it was imported.
#[derive(Clone, Debug)]
pub enum Forward {
    /// For the whole batch, whose rows are independent.
    Whole(Objective),
    /// For the only number of rows that a micro-batch can have.
    Fixed(usize, Objective),
    /// Its rows mix, so only the user may cut them. It is there for each size that they come to.
    Mixing(BTreeMap<usize, Objective>),
}

impl Forward {
    /// One of its graphs, after the rows that this has of a batch of `rows`.
    pub fn any(&self, rows: usize) -> (usize, &Objective) {
        match self {
            Self::Whole(objective) => (rows, objective),
            Self::Fixed(size, objective) => (*size, objective),
            Self::Mixing(sizes) => {
                sizes.last_key_value().map(|(size, own)| (*size, own)).expect("a batch has rows")
            }
        }
    }
}

fn prove<'g>(
    graph: &'g Graph,
    rows: usize,
    options: &SessionOptions,
) -> Result<BatchSplit<'g>, RowsMix> {
    BatchSplit::prove(graph, rows, |name| options.row_axis(name.as_str()))
}

/// Why the losses of `rows` rows cannot be found a few rows at a time, if so.
pub fn mixes_rows(objective: &Objective, rows: usize, options: &SessionOptions) -> Option<RowsMix> {
    prove(&objective.graph, rows, options).err()
}

/// A task on one arrangement of devices.
#[derive(Clone, Copy)]
pub(crate) struct Slices<'a> {
    pub(crate) task: Task<'a>,
    pub(crate) topology: Topology,
    pub(crate) options: &'a SessionOptions,
    pub(crate) balance: Balance,
}

impl Slices<'_> {
    /// Over all processes.
    pub(crate) fn replicas(&self) -> usize {
        self.topology.replicas * self.task.processes
    }

    pub(crate) fn is_resizable(&self) -> bool {
        matches!(self.task.forward, Forward::Whole(_)) && !Cut::is_fixed(self.options)
    }

    /// The batch in micro-batches of at most `most` rows, where that is the planner's to say.
    pub(crate) fn cut(&self, most: usize) -> Cut {
        let (rows, replicas) = (self.task.rows, self.replicas());
        match *self.task.forward {
            Forward::Whole(_) => Cut::new(rows, (replicas, replicas), most, self.options),
            Forward::Fixed(size, _) => Cut::in_units(rows, replicas, size),
            Forward::Mixing(_) => {
                Cut::new(rows, (self.task.replica_factor, replicas), rows, self.options)
            }
        }
    }

    fn placed(&self, graph: &Graph) -> Result<Graph, CompileError> {
        let (shares, balance) = match self.topology.placer {
            Placer::Nobody => return Ok(graph.clone()),
            Placer::Model => return Ok(complete_placement(graph, |node| node.origin().placement)?),
            Placer::Ratios => (self.options.virtual_graph_split_ratios().to_vec(), Balance::Time),
            Placer::Planner => (vec![1.0; self.topology.devices], self.balance),
        };
        let cut = place_stages(graph, &shares, balance)?;
        Ok(complete_placement(&cut, |node| node.origin().placement)?)
    }

    /// A micro-batch of `size` rows, and what its summed loss counts in the batch's mean.
    pub(crate) fn of_size(&self, size: usize) -> Result<(Totals, f64), CompileError> {
        let (rows, halved) = (self.task.rows, HashSet::from_iter(self.task.halved));
        let portion = size as f64 / rows as f64;
        let whole = match self.task.forward {
            Forward::Whole(objective) if size < rows => objective,
            forward => {
                let own = match forward {
                    Forward::Mixing(sizes) => &sizes[&size],
                    _ => forward.any(rows).1,
                };
                let totals = Totals::new(&self.placed(&own.graph)?, |_| 1.0, &halved)?;
                return Ok((totals, own.scale * portion));
            }
        };
        let graph = self.placed(&whole.graph)?;
        let proof = prove(&graph, rows, self.options)
            .map_err(|mix| CompileError::Unsound(format!("once it is placed, {mix}")))?;
        // Every micro-batch gives all of a term that has no rows, such as a penalty on weights.
        let split = proof.output_plan(&AxisSplit::into_parts(rows, 2)?)?;
        let share = |name: &TensorId| split.info(name.as_str()).map_or(portion, |_| 1.0);
        let shard = simplify(&proof.shard_graph(size)?)?;
        Ok((Totals::new(&shard, share, &halved)?, whole.scale))
    }
}
