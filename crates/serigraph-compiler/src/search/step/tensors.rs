//! What a training step keeps in each memory, and the order in which that leaves.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serigraph_core::{DType, TensorId};
use serigraph_options::TensorStorage;
use serigraph_train::Variable;

use crate::config::Config;
use crate::error::CompileError;
use crate::memory::{Evictable, NEVER, StageSteps, Traffic};
use crate::search::draft::dense_weights;

/// Where the weights, and all that belongs to them, are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Homes {
    /// The weights that train, in the order in which a backward pass finishes with them.
    pub variables: Vec<Variable>,
    /// Those of the others that are off chip.
    pub frozen_off_chip: BTreeSet<TensorId>,
}

fn weight_storage(name: &TensorId, elements: usize, config: &Config) -> Option<TensorStorage> {
    config.storage.overrides.get(name).copied().or(config.storage.weights.of(elements))
}

impl Homes {
    /// The same, with everything where the options put it for this many `replicas`.
    pub(super) fn as_asked(&self, replicas: usize, config: &Config) -> Result<Self, CompileError> {
        let (mut homes, off_chip) = (self.clone(), Some(TensorStorage::OffChip));
        for variable in &mut homes.variables {
            let elements = variable.info.elements();
            variable.off_chip = weight_storage(&variable.name, elements, config) == off_chip;
            for (home, asked) in [
                (&mut variable.accumulator, &config.training.accumulators),
                (&mut variable.state, &config.training.optimizer_state),
            ] {
                home.off_chip = asked.location.of(elements) == off_chip;
                home.shared_by = asked.shared_by(elements, replicas);
            }
            // A replica updates only the share whose gradient it has.
            if let Some(group) = variable.accumulator.shared_by
                && *variable.state.shared_by.get_or_insert(group) != group
            {
                return Err(CompileError::ShardingDomains);
            }
        }
        Ok(homes)
    }

    pub(super) fn evict(&mut self, tensor: &Tensor) {
        match tensor.variable {
            Some(at) => tensor.kind.evict(&mut self.variables[at]),
            None => _ = self.frozen_off_chip.insert(tensor.name.clone()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    State,
    Accumulator,
    Weight,
}

impl Kind {
    fn evict(self, variable: &mut Variable) {
        match self {
            Self::State => variable.state.off_chip = true,
            Self::Accumulator => variable.accumulator.off_chip = true,
            Self::Weight => variable.off_chip = true,
        }
    }
}

/// Something that may leave the chip.
#[derive(Clone, Debug)]
pub(super) struct Tensor {
    name: TensorId,
    /// Its position among the variables, unless it is a frozen weight.
    variable: Option<usize>,
    kind: Kind,
    /// What each replica that holds it would save.
    bytes: u64,
    /// Whether each micro-batch would move it, and not only each update.
    is_busy: bool,
}

/// How one memory's programs use a weight.
#[derive(Default)]
struct Use {
    bytes: u64,
    elements: usize,
    /// Whether any step reads more of it than a few rows.
    is_dense: bool,
    /// What the backend packs of it for each step.
    packed: u64,
}

fn uses(sizes: &[Vec<StageSteps>]) -> BTreeMap<TensorId, Use> {
    let mut uses = BTreeMap::<_, Use>::new();
    for StageSteps { lowered, .. } in sizes.iter().flatten() {
        let dense = HashSet::<_>::from_iter(dense_weights(lowered));
        for (at, spec) in lowered.weights.iter().enumerate() {
            for (name, info) in spec.parameters() {
                let known = uses.entry(name.clone()).or_default();
                (known.bytes, known.elements) = (info.bytes() as u64, info.elements());
                known.is_dense |= dense.contains(&at);
                if spec.parameter().is_none() {
                    known.packed = known.packed.max(spec.bytes as u64);
                }
            }
        }
    }
    uses
}

/// What one memory holds of the weights, accumulators and optimizer's state.
#[derive(Default)]
pub(super) struct Held {
    pub(super) resident: u64,
    /// The cheapest first.
    pub(super) tensors: Vec<Tensor>,
}

/// What sizes a variable.
pub(super) struct Sizing<'a> {
    pub(super) work_type: DType,
    pub(super) state_types: &'a [DType],
    /// The replicas that a memory holds.
    pub(super) copies: u64,
    /// The variables whose gradients are not just a few rows.
    pub(super) dense_gradients: HashSet<usize>,
}

impl Held {
    /// For each of `memories`, whose weights it ranks. The first that reads a variable also has its
    /// accumulator and state. Frozen weights that the options put off chip join `homes`.
    pub(super) fn all(
        memories: &mut [Vec<Vec<StageSteps>>],
        homes: &mut Homes,
        sizing: &Sizing<'_>,
        config: &Config,
    ) -> Vec<Self> {
        let uses = Vec::from_iter(memories.iter().map(|sizes| uses(sizes)));
        let mut all = Vec::from_iter(uses.iter().map(|_| Self::default()));
        let size =
            |variable: &Variable| variable.on_chip_bytes(sizing.work_type, sizing.state_types);
        for (at, variable) in homes.variables.iter().enumerate() {
            let (name, elements) = (&variable.name, variable.info.elements());
            let first = uses.iter().position(|uses| uses.contains_key(name)).unwrap_or(0);
            let is_read = |memory: usize| uses[memory].get(name).is_some_and(|it| it.is_dense);
            let tensor = |kind, bytes, is_busy| Tensor {
                name: name.clone(),
                variable: Some(at),
                kind,
                bytes,
                is_busy,
            };
            let is_open = weight_storage(name, elements, config).is_none();
            all[first].hold(size(variable), sizing.copies);
            for (kind, may_leave, is_busy) in [
                (
                    Kind::State,
                    config.training.optimizer_state.location.of(elements).is_none(),
                    false,
                ),
                (
                    Kind::Accumulator,
                    config.training.accumulators.location.of(elements).is_none(),
                    sizing.dense_gradients.contains(&at),
                ),
                (Kind::Weight, is_open, is_read(first)),
            ] {
                let mut evicted = variable.clone();
                kind.evict(&mut evicted);
                let bytes = size(variable).saturating_sub(size(&evicted));
                all[first]
                    .tensors
                    .extend((may_leave && bytes > 0).then(|| tensor(kind, bytes, is_busy)));
            }
            for other in
                (first + 1..all.len()).filter(|&n| !variable.off_chip && uses[n].contains_key(name))
            {
                let bytes = variable.info.bytes() as u64;
                all[other].hold(bytes, sizing.copies);
                all[other]
                    .tensors
                    .extend(is_open.then(|| tensor(Kind::Weight, bytes, is_read(other))));
            }
        }
        let trained =
            HashMap::<_, _>::from_iter(homes.variables.iter().map(|it| (&it.name, it.off_chip)));
        for ((held, uses), sizes) in all.iter_mut().zip(&uses).zip(memories) {
            for (name, &Use { bytes, elements, is_dense: is_busy, packed }) in uses {
                held.hold(packed, sizing.copies);
                match weight_storage(name, elements, config) {
                    _ if trained.contains_key(name) || homes.frozen_off_chip.contains(name) => {}
                    Some(TensorStorage::OffChip) => _ = homes.frozen_off_chip.insert(name.clone()),
                    storage => {
                        held.hold(bytes, 1);
                        let tensor = Tensor {
                            name: name.clone(),
                            variable: None,
                            kind: Kind::Weight,
                            bytes,
                            is_busy,
                        };
                        held.tensors.extend(storage.is_none().then_some(tensor));
                    }
                }
            }
            // A frozen weight is only ever read, so it is the cheapest of its class.
            held.tensors
                .sort_by_key(|it| (it.is_busy, it.variable.is_some(), it.kind, Reverse(it.bytes)));
            let weights = held.tensors.iter().zip(1..).filter(|(it, _)| it.kind == Kind::Weight);
            let ranks = HashMap::<_, _>::from_iter(weights.map(|(it, rank)| (&it.name, rank)));
            let rank = |name: &TensorId| {
                let is_off_chip =
                    trained.get(name) == Some(&true) || homes.frozen_off_chip.contains(name);
                if is_off_chip { Some(0) } else { ranks.get(name).copied() }
            };
            for stage in sizes.iter_mut().flatten() {
                let specs = stage.lowered.weights.iter();
                stage.ranks =
                    specs.map(|spec| spec.parameter().and_then(rank).unwrap_or(NEVER)).collect();
            }
        }
        all
    }

    fn hold(&mut self, bytes: u64, copies: u64) {
        self.resident = self.resident.saturating_add(bytes.saturating_mul(copies));
    }

    pub(super) fn evictable(&self, copies: u64) -> impl Iterator<Item = Evictable> {
        self.tensors.iter().map(move |tensor| {
            let both_ways = |moves: bool| if moves { 2.0 * tensor.bytes as f64 } else { 0.0 };
            Evictable {
                bytes: tensor.bytes.saturating_mul(tensor.variable.map_or(1, |_| copies)),
                traffic: Traffic {
                    each_micro_batch: both_ways(tensor.is_busy),
                    each_update: both_ways(tensor.variable.is_some()),
                },
            }
        })
    }
}
