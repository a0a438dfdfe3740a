//! This process's replicas, and the weights that they share because those do not train.

use std::collections::HashSet;
use std::sync::Arc;

use serigraph_compiler::{Homes, Topology, TrainingSchedule};
use serigraph_core::Tensor;
use serigraph_device::{BackendError, Collectives, Packing};
use serigraph_graph::Weights;
use serigraph_train::Optimizer;

use super::pass::Benches;
use super::replica::Replica;
use super::state::{Checkpoint, State};
use crate::Error;
use crate::builder::Setup;

pub(super) struct Team {
    pub(super) topology: Topology,
    pub(super) homes: Homes,
    pub(super) replicas: Vec<Replica>,
    /// The model's weights, with a copy in place of each that is frozen and must be in memory.
    pub(super) others: Weights,
}

impl Team {
    pub(super) fn new(
        schedule: &TrainingSchedule,
        links: Vec<Arc<dyn Collectives>>,
        (weights, checkpoint): (&Weights, Option<&Checkpoint>),
        optimizer: &Optimizer,
        setup: &Setup,
    ) -> Result<Self, Error> {
        let (topology, homes) = (schedule.topology, schedule.homes.clone());
        let mut replicas = Vec::new();
        for (number, link) in links.into_iter().enumerate() {
            let variables = homes.variables.clone();
            let state = State::new(variables, optimizer, weights, checkpoint, link.clone(), setup)?;
            let first_member = number * topology.devices;
            replicas.push(Replica { state, link, benches: Benches::default(), first_member });
        }
        Ok(Self { topology, homes, replicas, others: weights.clone() })
    }

    /// Frees the arenas.
    pub(super) fn rest(&mut self) {
        self.replicas.iter_mut().for_each(|replica| replica.benches = Benches::default());
    }

    /// Puts everything where `schedule` expects it. `weights` are the model's own.
    pub(super) fn prepare(
        &mut self,
        schedule: &TrainingSchedule,
        weights: &Weights,
        setup: &Setup,
    ) -> Result<(), Error> {
        if self.homes.variables != schedule.homes.variables {
            for replica in &mut self.replicas {
                replica.state.relocate(schedule.homes.variables.clone())?;
            }
        }
        self.homes = schedule.homes.clone();
        let trained = HashSet::<_>::from_iter(self.homes.variables.iter().map(|own| &own.name));
        let stages = schedule.routes.iter().flat_map(|route| &route.stages);
        let specs = stages.flat_map(|stage| stage.program.weights());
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
            let can_stay = *packing == Packing::Unaligned && !setup.budget.is_tight();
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
