//! The state from which a session's random operators draw.

use std::hash::BuildHasher;
use std::sync::Mutex;
use std::{io, process};

use serde::{Deserialize, Serialize};
use serigraph_cluster::Ranks;
use serigraph_core::{DType, Tensor, TensorInfo};
use serigraph_device::threads::lock;
use serigraph_graph::reference::{GOLDEN, mix};
use serigraph_onnx::{Model, TensorSpec};
use serigraph_runtime::config::Config;
use serigraph_runtime::input::Inputs;
use serigraph_runtime::{Error, Input, Source};

/// All that decides what a session's random operators draw next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RandomState {
    /// The seed of the nodes that have none of their own.
    pub seed: u64,
    /// How many batches have run.
    pub batches: u64,
}

struct Sequence {
    state: RandomState,
    /// The process that chose the seed, unless the user did. A forked child chooses again, or every
    /// worker of a server would draw the same.
    chosen_by: Option<u32>,
}

pub(super) struct Random {
    /// None, if the model draws nothing.
    inputs: Vec<TensorSpec>,
    sequence: Mutex<Sequence>,
}

fn fresh_seed() -> u64 {
    std::hash::RandomState::new().hash_one(process::id())
}

impl Random {
    pub(super) fn new(model: &Model, config: &Config, ranks: &Ranks) -> Result<Self, Error> {
        let given = config.options.paddle_settings().random_seed();
        // All ranks take the first one's.
        let seeds = ranks.share(&given.unwrap_or_else(fresh_seed).to_le_bytes())?;
        let state = RandomState { seed: u64::from_le_bytes(seeds[0].as_chunks().0[0]), batches: 0 };
        let sequence = Sequence { state, chosen_by: given.is_none().then(process::id) };
        Ok(Self { inputs: model.random_inputs(), sequence: Mutex::new(sequence) })
    }

    /// The state as it is, after which it moves on by `batches`.
    pub(super) fn advance(&self, batches: usize) -> RandomState {
        let mut sequence = lock(&self.sequence);
        if sequence.chosen_by.is_some_and(|id| id != process::id()) {
            (sequence.state.seed, sequence.chosen_by) = (fresh_seed(), Some(process::id()));
        }
        let state = sequence.state;
        sequence.state.batches = state.batches.wrapping_add(batches as u64);
        state
    }

    pub(super) fn set(&self, state: RandomState) {
        *lock(&self.sequence) = Sequence { state, chosen_by: None };
    }

    /// The offsets of the next `batches`, for each of the model's random inputs.
    pub(super) fn take(&self, batches: usize) -> Vec<Offsets> {
        if self.inputs.is_empty() {
            return Vec::new();
        }
        let RandomState { seed, batches: first } = self.advance(batches);
        let keys = [mix(seed.wrapping_add(GOLDEN)), 0];
        let offsets = |(spec, key): (&TensorSpec, _)| Offsets { spec: spec.clone(), key, first };
        self.inputs.iter().zip(keys).map(offsets).collect()
    }
}

/// Where the draws of each batch of a run start.
pub(super) struct Offsets {
    spec: TensorSpec,
    key: u64,
    first: u64,
}

impl Offsets {
    fn of_batch(&self, batch: u64) -> f64 {
        let state = self.key.wrapping_add(self.first.wrapping_add(batch).wrapping_mul(GOLDEN));
        (mix(state) >> (64 - f64::MANTISSA_DIGITS)) as f64
    }

    /// Adds the input of a whole run of several `batches`.
    pub(super) fn add_to_run<'a>(
        &'a self,
        inputs: &mut Inputs<'a>,
        batches: usize,
    ) -> Result<(), Error> {
        let info = TensorInfo::new(DType::F64, [batches])?;
        inputs.push(self.spec.clone(), Input::from_source(info, self));
        Ok(())
    }

    /// Adds the input of one of `batches`, whose value is known only if it is the only one.
    pub(super) fn add_to_batch(
        &self,
        inputs: &mut Inputs<'_>,
        batches: usize,
    ) -> Result<(), Error> {
        let first = Tensor::new([], vec![self.of_batch(0)])?;
        let input = if batches == 1 { first.into() } else { first.info().clone().into() };
        inputs.push(self.spec.clone(), input);
        Ok(())
    }
}

impl Source for Offsets {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let first = offset / size_of::<f64>() as u64;
        for (batch, bytes) in (first..).zip(bytes.as_chunks_mut().0) {
            *bytes = self.of_batch(batch).to_ne_bytes();
        }
        Ok(())
    }
}
