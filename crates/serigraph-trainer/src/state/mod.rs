//! What one replica keeps between steps: its weights, the sums of their gradients, and its share of
//! the optimizer's state.

mod accumulator;
mod agenda;
mod checkpoint;
mod exchange;
mod numbers;
mod scaler;
mod scratch;
mod store;
mod sweep;
#[cfg(test)]
mod tests;
mod update;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use serigraph_core::DType;
use serigraph_device::Collectives;
use serigraph_graph::{Weight, Weights};
use serigraph_runtime::Error;
use serigraph_runtime::config::Config;
use serigraph_train::{Optimizer, Variable, work_type};

use self::accumulator::Accumulator;
pub(crate) use self::accumulator::Addend;
use self::agenda::{Agenda, share, sharers};
pub(crate) use self::checkpoint::{Basis, Checkpoint, Progress};
use self::exchange::Envelopes;
use self::numbers::{Coding, Fit};
pub(crate) use self::scaler::LossScaler;
use self::store::Store;
use self::sweep::Blocks;
pub(crate) use self::sweep::Helpers;
use self::update::Programs;
pub(crate) use self::update::Update;

pub(crate) struct State {
    variables: Vec<Variable>,
    /// The type of the accumulators and of the arithmetic.
    work: DType,
    weights: Vec<Store>,
    accumulators: Vec<Mutex<Accumulator>>,
    /// For each of the optimizer's states, this replica's share of it for each variable.
    states: Vec<Vec<Store>>,
    optimizer: Optimizer,
    agenda: Agenda,
    link: Arc<dyn Collectives>,
    envelopes: Mutex<Envelopes>,
    programs: Option<BTreeMap<usize, Programs>>,
    blocks: Vec<Mutex<Blocks>>,
}

fn own<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

/// Where the share of a variable that `replica` updates starts.
fn first_own(variable: &Variable, replica: usize) -> usize {
    sharers(variable).map_or(0, |group| group.position(replica) * share(variable))
}

/// The same, in its accumulator.
fn first_own_sum(variable: &Variable, replica: usize) -> usize {
    if variable.accumulator.shared_by.is_some() { 0 } else { first_own(variable, replica) }
}

impl State {
    /// Starts from `checkpoint`, or else from the model's `weights`.
    pub(crate) fn new(
        variables: Vec<Variable>,
        optimizer: &Optimizer,
        weights: &Weights,
        checkpoint: Option<&Checkpoint>,
        link: Arc<dyn Collectives>,
        config: &Config,
    ) -> Result<Self, Error> {
        let (options, work, each) = (&config.options, work_type(&variables), variables.iter());
        let is_sound = |v: &Variable| [None, v.state.shared_by].contains(&v.accumulator.shared_by);
        assert!(each.clone().all(is_sound), "an accumulator is shared only as its state is");
        checkpoint.map_or(Ok(()), |checkpoint| checkpoint.check(&variables, optimizer))?;

        let scales = options.paddle_settings().scaled_optimizer_state();
        let scale = if scales { options.paddle_settings().loss_scaling() } else { 1.0 };
        let states = optimizer.state_types(options, work).into_iter().enumerate();
        let states = states.map(|(number, dtype)| {
            // The square of a gradient of 1e-4 would be 0 in `float16`.
            let fit = (dtype == DType::F16).then_some(Fit { scale, root: number == 1 });
            let coding = Coding { dtype, fit };
            Store::sharing_a_file(each.clone().map(|v| (coding, share(v), v.state.off_chip)))
        });
        let states = states.collect::<Result<_, _>>()?;
        let sums = each.clone().map(|Variable { info, accumulator, .. }| {
            (work.into(), accumulator.share(info.elements()), accumulator.off_chip)
        });
        let sums = Store::sharing_a_file(sums)?.into_iter();
        let stored = each.map(|v| (v.info.dtype().into(), v.info.elements(), v.off_chip));
        let mut state = Self {
            work,
            weights: Store::sharing_a_file(stored)?,
            accumulators: sums
                .map(|store| Mutex::new(Accumulator { store, blank: true }))
                .collect(),
            states,
            optimizer: *optimizer,
            agenda: Agenda::new(&variables, options, link.replicas()),
            variables,
            link,
            envelopes: Mutex::default(),
            programs: None,
            blocks: Vec::new(),
        };
        match checkpoint {
            Some(checkpoint) => state.restore(checkpoint)?,
            None => state.start_from(weights)?,
        }
        Ok(state)
    }

    fn start_from(&mut self, weights: &Weights) -> Result<(), Error> {
        for (Variable { name, info, .. }, store) in self.variables.iter().zip(&mut self.weights) {
            let weight = weights.get(name.as_str());
            let weight = weight.ok_or_else(|| Error::NoSuchWeight { name: name.clone() })?;
            let given = weight.info();
            if given.shape() != info.shape() || !given.dtype().is_float() {
                let (name, wanted, given) = (name.clone(), info.clone(), given.clone());
                return Err(Error::WeightType { name, wanted, given });
            }
            store.load(given.dtype(), weight.bytes(), 0)?;
        }
        Ok(())
    }

    pub(crate) fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// Moves tensors on and off chip, as `variables` say. They differ from its own in nothing else.
    pub(crate) fn relocate(&mut self, variables: Vec<Variable>) -> Result<(), Error> {
        // All leave before any comes, so it never holds more than it did or will.
        for leaving in [true, false] {
            for (index, variable) in variables.iter().enumerate() {
                let sum = &mut own(&mut self.accumulators[index]).store;
                let states = self.states.iter_mut().map(|stores| &mut stores[index]);
                [
                    (&mut self.weights[index], variable.off_chip),
                    (sum, variable.accumulator.off_chip),
                ]
                .into_iter()
                .chain(states.map(|store| (store, variable.state.off_chip)))
                .filter(|&(_, off_chip)| off_chip == leaving)
                .try_for_each(|(store, off_chip)| store.relocate(off_chip))?;
            }
        }
        self.variables = variables;
        Ok(())
    }

    /// A weight, where it lies. All its clones must be dropped before it changes or moves.
    pub(crate) fn weight(&self, index: usize) -> Result<Weight, Error> {
        Ok(Weight::new(self.variables[index].info.clone(), self.weights[index].lend()?)?)
    }
}
