//! This process's replicas, and the weights that they share because those do not train.

use std::collections::HashSet;
use std::sync::Arc;

use serigraph_compiler::{Homes, StepSchedule, Topology};
use serigraph_core::Tensor;
use serigraph_device::{BackendError, Collectives, Packing};
use serigraph_graph::Weights;
use serigraph_runtime::Error;
use serigraph_runtime::config::Config;
use serigraph_train::Optimizer;

use super::replica::Replica;
use super::state::{Checkpoint, State};

pub(super) struct Replicas {
    pub(super) topology: Topology,
    pub(super) homes: Homes,
    pub(super) replicas: Vec<Replica>,
    /// The model's weights, with a copy in place of each that is frozen and must be in memory.
    pub(super) others: Weights,
}

/// What the replicas start from.
pub(super) struct Start<'a> {
    pub(super) weights: &'a Weights,
    pub(super) checkpoint: Option<&'a Checkpoint>,
    pub(super) optimizer: &'a Optimizer,
}

impl Replicas {
    pub(super) fn new(
        schedule: &StepSchedule,
        links: Vec<Arc<dyn Collectives>>,
        start: Start<'_>,
        config: &Config,
    ) -> Result<Self, Error> {
        let Start { weights, checkpoint, optimizer } = start;
        let (topology, homes) = (schedule.topology, schedule.batch.homes.clone());
        let mut replicas = Vec::new();
        for (number, link) in links.into_iter().enumerate() {
            let variables = homes.variables.clone();
            let state =
                State::new(variables, optimizer, weights, checkpoint, link.clone(), config)?;
            let first_member = number * topology.devices;
            replicas.push(Replica { state, link, statistics: Vec::new(), first_member });
        }
        Ok(Self { topology, homes, replicas, others: weights.clone() })
    }

    /// Puts everything where `schedule` expects it. `weights` are the model's own.
    pub(super) fn prepare(
        &mut self,
        schedule: &StepSchedule,
        weights: &Weights,
        config: &Config,
    ) -> Result<(), Error> {
        if self.homes.variables != schedule.batch.homes.variables {
            for replica in &mut self.replicas {
                replica.state.relocate(schedule.batch.homes.variables.clone())?;
            }
        }
        self.homes = schedule.batch.homes.clone();
        let trained = HashSet::<_>::from_iter(self.homes.variables.iter().map(|own| &own.name));
        let specs = schedule.programs().flat_map(|(_, program)| program.weights());
        let frozen = specs.filter_map(|spec| Some((spec.parameter()?, &spec.packing)));
        let (leaving, staying): (Vec<_>, Vec<_>) = frozen
            .filter(|(name, _)| !trained.contains(name))
            .filter_map(|(name, packing)| Some((name, packing, weights.get(name.as_str())?)))
            .partition(|(name, ..)| self.homes.frozen_off_chip.contains(*name));
        for (name, _, own) in leaving {
            self.others.insert(name.clone(), own.clone());
        }
        for (name, packing, own) in staying {
            // A touched byte of a mapped file may bring megabytes into memory.
            let can_stay = *packing == Packing::Unaligned && !config.budget.is_tight();
            let held = self.others.get(name.as_str()).map(|held| held.bytes().as_ptr());
            if !can_stay && held == Some(own.bytes().as_ptr()) {
                let mut copy = Tensor::zeros(own.info().clone())?;
                own.bytes().read_at(0, copy.bytes_mut()).map_err(BackendError::Read)?;
                self.others.insert(name.clone(), copy);
            }
        }
        Ok(())
    }
}
