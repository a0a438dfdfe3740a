//! The forward graph of each size of micro-batch.

use std::collections::{BTreeMap, HashSet};

use serigraph_core::TensorId;
use serigraph_graph::Graph;
use serigraph_sharding::internal::complete_placement;
use serigraph_sharding::{AxisSplit, BatchSplit, RowsMix};
use serigraph_train::{Objective, Totals};

use super::{Cut, Step};
use crate::config::Config;
use crate::error::CompileError;
use crate::topology::Placer;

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

fn prove<'g>(graph: &'g Graph, rows: usize, config: &Config) -> Result<BatchSplit<'g>, RowsMix> {
    BatchSplit::prove(graph, rows, |name| config.row_axis(name.as_str()))
}

/// Why the losses of `rows` rows cannot be found a few rows at a time, if so.
pub fn mixes_rows(objective: &Objective, rows: usize, config: &Config) -> Option<RowsMix> {
    prove(&objective.graph, rows, config).err()
}

impl Step<'_> {
    /// Over all processes.
    pub(super) fn replicas(&self) -> usize {
        self.topology.replicas * self.task.processes
    }

    pub(super) fn is_resizable(&self) -> bool {
        matches!(self.task.forward, Forward::Whole(_)) && !self.compiler.config.rows.is_fixed()
    }

    /// The batch in micro-batches of at most `most` rows, where that is the planner's to say.
    pub(super) fn cut(&self, most: usize) -> Cut {
        let (rows, replicas) = (self.task.rows, self.replicas());
        match *self.task.forward {
            Forward::Whole(_) => Cut::new(rows, replicas, replicas, most, &self.compiler.config),
            Forward::Fixed(size, _) => Cut::in_units(rows, replicas, size),
            Forward::Mixing(_) => {
                Cut::new(rows, self.task.replica_factor, replicas, rows, &self.compiler.config)
            }
        }
    }

    fn placed(&self, graph: &Graph) -> Result<Graph, CompileError> {
        if self.topology.placer == Placer::Nobody {
            return Ok(graph.clone());
        }
        let cut = self.topology.place(graph, self.balance, &self.compiler.config)?;
        Ok(complete_placement(cut.as_ref().unwrap_or(graph), |node| node.origin().placement)?)
    }

    /// A micro-batch of `size` rows, and what its summed loss counts in the batch's mean.
    pub(super) fn of_size(&self, size: usize) -> Result<(Totals, f64), CompileError> {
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
        let proof = prove(&graph, rows, &self.compiler.config)
            .map_err(|mix| CompileError::Unsound(format!("once it is placed, {mix}")))?;
        // Every micro-batch gives all of a term that has no rows, such as a penalty on weights.
        let split = proof.output_plan(&AxisSplit::into_parts(rows, 2)?)?;
        let share = |name: &TensorId| split.info(name.as_str()).map_or(portion, |_| 1.0);
        let shard = proof.shard_graph(size)?.simplified()?;
        Ok((Totals::new(&shard, share, &halved)?, whole.scale))
    }
}
