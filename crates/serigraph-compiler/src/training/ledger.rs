//! Counts the memory of a training plan, and chooses what leaves the chip.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serigraph_core::{DType, TensorId};
use serigraph_device::{Context, Footprint, Place};
use serigraph_options::{
    ReplicatedTensorSharding, SessionOptions, TensorLocationSettings, TensorStorage,
};
use serigraph_sharding::Port;
use serigraph_train::{Home, Variable, update_bytes, work_type};

use super::route::RouteDraft;
use super::slices::Slices;
use super::{Homes, TrainingRoute};
use crate::heap::{Extent, Heap};
use crate::{CompileError, Needs};

/// Where the options put a weight of this many elements, unless that is the planner's to choose.
fn weight_storage(name: &TensorId, elements: usize, options: &SessionOptions) -> Option<bool> {
    let own = options.tensor_location_settings_override().get(name).map(|own| own.storage());
    let is_small = elements < options.weight_tensor_location_settings().min_elements_for_off_chip();
    let storage = own.or(is_small.then_some(TensorStorage::OnChip)).or(options.weight_storage());
    storage.map(|storage| storage == TensorStorage::OffChip)
}

/// `homes` with the accumulators and the optimizer's state where the options put them.
pub(crate) fn as_asked(
    homes: &Homes,
    replicas: usize,
    options: &SessionOptions,
) -> Result<Homes, CompileError> {
    let mut homes = homes.clone();
    for variable in &mut homes.variables {
        let elements = variable.info.elements();
        let home = |settings: &TensorLocationSettings| {
            let location = settings.location_for(elements);
            let is_sharded = location.replicated_tensor_sharding() == ReplicatedTensorSharding::On;
            let group = location.sharding_domain().grouping(replicas);
            let shared_by = group.filter(|group| is_sharded && group.size > 1);
            Home { off_chip: location.storage() == TensorStorage::OffChip, shared_by }
        };
        variable.off_chip = weight_storage(&variable.name, elements, options) == Some(true);
        variable.accumulator = home(options.accumulator_tensor_location_settings());
        variable.state = home(options.optimizer_state_tensor_location_settings());
        // A replica updates only the share whose gradient it has.
        if let Some(group) = variable.accumulator.shared_by
            && *variable.state.shared_by.get_or_insert(group) != group
        {
            return Err(CompileError::ShardingDomains);
        }
    }
    Ok(homes)
}

/// What one replica's programs take of a device, or of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Work {
    once: u64,
    each_lane: u64,
    each_thread: u64,
}

impl Work {
    /// Each figure of this and of `other`, combined.
    pub(crate) fn with(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            once: combine(self.once, other.once),
            each_lane: combine(self.each_lane, other.each_lane),
            each_thread: combine(self.each_thread, other.each_thread),
        }
    }
}

/// Who works on a replica's micro-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Crew {
    pub(crate) lanes: usize,
    pub(crate) threads: usize,
}

/// How the programs use a weight.
#[derive(Default)]
struct Use {
    bytes: u64,
    elements: usize,
    tenants: BTreeSet<usize>,
    /// Whether any step reads more of it than a few rows.
    is_dense: bool,
    /// What the backend packs of it for each step.
    packed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    State,
    Accumulator,
    Weight,
}

/// Something that may leave the chip.
#[derive(Clone, Debug)]
struct Eviction {
    name: TensorId,
    /// Its position among the variables, unless it is a frozen weight.
    variable: Option<usize>,
    kind: Kind,
    /// What each replica that holds it would save.
    bytes: u64,
    /// Whether each micro-batch would move it, and not only each update.
    is_busy: bool,
}

/// The homes of a plan, and what keeping them off chip costs.
pub(crate) struct Housing {
    pub(crate) homes: Homes,
    /// The bytes that the planner's evictions move for each update, and for each micro-batch.
    pub(crate) moved: (u64, u64),
}

/// All that a plan holds, whatever its micro-batch. A tenant is a device of a replica, or all the
/// devices if they share the host's memory.
pub(crate) struct Ledger<'a> {
    slices: Slices<'a>,
    context: Context<'a>,
    homes: Homes,
    uses: BTreeMap<TensorId, Use>,
    /// The cheapest first.
    evictions: Vec<Eviction>,
    work_type: DType,
    state_types: Vec<DType>,
    heap: Heap,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(drafts: &[RouteDraft], slices: Slices<'a>, context: Context<'a>) -> Self {
        let (homes, options) = (slices.task.homes.clone(), slices.options);
        let work_type = work_type(&homes.variables);
        let extent = drafts.iter().map(RouteDraft::extent).fold(Extent::default(), Extent::or);
        let planning = extent.planning(drafts.len().max(2), context.host);
        let mut heap = Heap::new(planning, extent, drafts.len(), context.host);
        heap.kept += extent.kept(drafts.len()) * (slices.topology.replicas as u64 - 1);
        let state_types = slices.task.optimizer.state_types(options, work_type);
        let (uses, evictions) = Default::default();
        let mut ledger =
            Self { slices, context, homes, uses, evictions, work_type, state_types, heap };
        drafts.iter().for_each(|draft| ledger.note_uses(draft));
        let dense = drafts.iter().flat_map(|draft| &draft.route.parts);
        let dense = dense.filter(|part| part.rows.is_none()).map(|part| part.weight).collect();
        ledger.list_evictions(&dense);
        ledger
    }

    /// The homes before anything is evicted.
    pub(crate) fn homes(&self) -> &Homes {
        &self.homes
    }

    fn is_shared(&self) -> bool {
        self.context.device.target().memory_bytes().is_none()
    }

    fn tenants(&self) -> usize {
        if self.is_shared() { 1 } else { self.slices.topology.devices }
    }

    /// The replicas that each tenant holds.
    fn copies(&self) -> u64 {
        if self.is_shared() { self.slices.topology.replicas as u64 } else { 1 }
    }

    fn note_uses(&mut self, draft: &RouteDraft) {
        for (stage, lowered) in draft.split.stages.iter().zip(&draft.lowered) {
            let tenant = stage.device % self.tenants();
            for step in &lowered.steps {
                for read in &step.reads {
                    let Place::Weight(at) = lowered.buffers[read.0].place else { continue };
                    let spec = &lowered.weights[at];
                    for (name, info) in spec.parameters() {
                        let known = self.uses.entry(name.clone()).or_default();
                        (known.bytes, known.elements) = (info.bytes() as u64, info.elements());
                        known.tenants.insert(tenant);
                        known.is_dense |= !step.sparse_reads.contains(read) || step.piece_bytes > 0;
                        if spec.parameter().is_none() {
                            known.packed = known.packed.max(spec.bytes as u64);
                        }
                    }
                }
            }
        }
    }

    /// `dense` has the variables whose gradients are not just a few rows.
    fn list_evictions(&mut self, dense: &HashSet<usize>) {
        let options = self.slices.options;
        let is_open = |kind: &str, settings: &TensorLocationSettings| {
            let is_set = options.is_set(&format!("{kind}TensorLocationSettings.location.storage"));
            if is_set { usize::MAX } else { settings.min_elements_for_off_chip() }
        };
        let least_state =
            is_open("optimizerState", options.optimizer_state_tensor_location_settings());
        let least_sum = is_open("accumulator", options.accumulator_tensor_location_settings());
        for (at, variable) in self.homes.variables.iter().enumerate() {
            let (name, elements) = (&variable.name, variable.info.elements());
            let is_read = self.uses.get(name).is_some_and(|known| known.is_dense);
            for (kind, may_leave, is_busy) in [
                (Kind::State, elements >= least_state, false),
                (Kind::Accumulator, elements >= least_sum, dense.contains(&at)),
                (Kind::Weight, weight_storage(name, elements, options).is_none(), is_read),
            ] {
                let mut evicted = variable.clone();
                *flag(&mut evicted, kind) = true;
                let bytes = self.held(variable).saturating_sub(self.held(&evicted));
                if may_leave && bytes > 0 {
                    let (name, variable) = (name.clone(), Some(at));
                    self.evictions.push(Eviction { name, variable, kind, bytes, is_busy });
                }
            }
        }
        let trained = HashSet::<_>::from_iter(self.homes.variables.iter().map(|own| &own.name));
        for (name, known) in self.uses.iter().filter(|(name, _)| !trained.contains(name)) {
            match weight_storage(name, known.elements, options) {
                Some(true) => _ = self.homes.frozen_off_chip.insert(name.clone()),
                None if !self.homes.frozen_off_chip.contains(name) => {
                    self.evictions.push(Eviction {
                        name: name.clone(),
                        variable: None,
                        kind: Kind::Weight,
                        bytes: known.bytes,
                        is_busy: known.is_dense,
                    })
                }
                _ => {}
            }
        }
        // A frozen weight is only ever read, so it is the cheapest of its class.
        self.evictions.sort_by_key(|own| {
            (own.is_busy, own.variable.is_some(), own.kind, std::cmp::Reverse(own.bytes))
        });
    }

    fn held(&self, variable: &Variable) -> u64 {
        variable.on_chip_bytes(self.work_type, &self.state_types)
    }

    /// The tenants that hold a weight. The first also holds its accumulator and state.
    fn holders(&self, name: &TensorId) -> Vec<usize> {
        self.uses.get(name).map_or(vec![0], |known| known.tenants.iter().copied().collect())
    }

    /// What `homes` keep on each tenant.
    fn resident(&self, homes: &Homes) -> Vec<u64> {
        let mut resident = vec![0u64; self.tenants()];
        let mut add = |tenant: usize, bytes: u64, copies: u64| {
            resident[tenant] = resident[tenant].saturating_add(bytes.saturating_mul(copies));
        };
        for variable in &homes.variables {
            let weight = if variable.off_chip { 0 } else { variable.info.bytes() as u64 };
            for (number, tenant) in self.holders(&variable.name).into_iter().enumerate() {
                add(tenant, if number == 0 { self.held(variable) } else { weight }, self.copies());
            }
        }
        let trained = HashSet::<_>::from_iter(homes.variables.iter().map(|own| &own.name));
        for (name, known) in &self.uses {
            let is_elsewhere = trained.contains(name) || homes.frozen_off_chip.contains(name);
            for &tenant in &known.tenants {
                add(tenant, if is_elsewhere { 0 } else { known.bytes }, 1);
                add(tenant, known.packed, self.copies());
            }
        }
        resident
    }

    /// What `routes` take of each tenant, for micro-batches whose inputs take `input_bytes`.
    pub(crate) fn work(&self, routes: &[TrainingRoute], input_bytes: u64) -> Vec<Work> {
        let topology = self.slices.topology;
        let mut needs = vec![Needs::default(); topology.devices];
        let mut carried = vec![input_bytes; self.tenants()];
        for route in routes {
            let mut touched = vec![BTreeSet::new(); self.tenants()];
            for stage in &route.stages {
                needs[stage.device] = needs[stage.device].or(Needs::of(&stage.program, 0));
                let read = stage.reads.iter().filter_map(|port| match *port {
                    Port::Result(at) => Some(at),
                    Port::Input(_) => None,
                });
                touched[stage.device % self.tenants()].extend(read.chain(stage.writes.clone()));
            }
            for (most, touched) in carried.iter_mut().zip(touched) {
                let results = touched.into_iter().filter_map(|at| route.results[at].as_ref());
                let bytes =
                    results.fold(input_bytes, |sum, own| sum.saturating_add(own.bytes() as u64));
                *most = bytes.max(*most);
            }
        }
        let is_pipeline = topology.pipelined && routes[0].stages.len() > 1;
        if !self.is_shared() {
            // The host's lanes only stand in for a device that takes one micro-batch at a time.
            let of_device = |(needs, carried): (&Needs, u64)| match is_pipeline {
                true => Work { once: needs.lane, each_lane: carried, each_thread: 0 },
                false => Work { once: needs.lane.saturating_add(carried), ..Work::default() },
            };
            return needs.iter().zip(carried).map(of_device).collect();
        }
        let arena = |needs: &Needs| needs.lane.saturating_add(needs.line);
        let most = needs.iter().fold(Needs::default(), |most, own| most.or(*own));
        let (once, each_lane) = match is_pipeline {
            true => {
                let with_thread = needs.iter().map(|own| arena(own).saturating_add(most.thread));
                (with_thread.fold(0, u64::saturating_add), carried[0])
            }
            false => (0, arena(&most).saturating_add(carried[0])),
        };
        vec![Work { once, each_lane, each_thread: most.thread }]
    }

    /// The memory of each tenant.
    pub(crate) fn footprints(&self, homes: &Homes, work: &[Work], crew: Crew) -> Vec<Footprint> {
        let Slices { options, .. } = self.slices;
        let (staging, each_thread) = update_bytes(self.work_type, options, self.slices.replicas());
        let of_tenant = |(work, weights): (&Work, u64)| {
            let lanes = work.each_lane.saturating_mul(crew.lanes as u64);
            let mut footprint = Footprint::default();
            (footprint.weights, footprint.working) = (weights, work.once.saturating_add(lanes));
            if self.is_shared() {
                let each_thread = work.each_thread.saturating_add(each_thread);
                let threads = each_thread.saturating_mul(crew.threads.max(crew.lanes) as u64);
                let own = footprint.working.saturating_add(threads).saturating_add(staging);
                // Other shapes are planned once the arenas have been freed.
                let host = self.context.host;
                let planning = self.heap.planning.max(host.reading) + staging * self.copies();
                footprint.working = own.saturating_mul(self.copies()).max(planning);
                footprint.reserved = host.reserved.saturating_add(self.heap.kept);
            }
            footprint
        };
        work.iter().zip(self.resident(homes)).map(of_tenant).collect()
    }

    /// The homes with as little evicted as makes `work` fit, or with everything, if nothing does.
    pub(crate) fn house(&self, work: &[Work], crew: Crew, limit: u64) -> Housing {
        let footprints = self.footprints(&self.homes, work, crew);
        let mut excess =
            Vec::from_iter(footprints.iter().map(|own| own.total().saturating_sub(limit)));
        let (mut homes, mut moved) = (self.homes.clone(), (0u64, 0u64));
        for Eviction { name, variable, kind, bytes, is_busy } in &self.evictions {
            let mut holders = self.holders(name);
            holders.truncate(if *kind == Kind::Weight { usize::MAX } else { 1 });
            if holders.iter().all(|&tenant| excess[tenant] == 0) {
                continue;
            }
            let saved = bytes.saturating_mul(variable.map_or(1, |_| self.copies()));
            holders.into_iter().for_each(|at| excess[at] = excess[at].saturating_sub(saved));
            match *variable {
                Some(at) => *flag(&mut homes.variables[at], *kind) = true,
                None => _ = homes.frozen_off_chip.insert(name.clone()),
            }
            let both_ways = |moves: bool| if moves { 2 * bytes } else { 0 };
            moved = (moved.0 + both_ways(variable.is_some()), moved.1 + both_ways(*is_busy));
        }
        Housing { homes, moved }
    }
}

fn flag(variable: &mut Variable, kind: Kind) -> &mut bool {
    match kind {
        Kind::State => &mut variable.state.off_chip,
        Kind::Accumulator => &mut variable.accumulator.off_chip,
        Kind::Weight => &mut variable.off_chip,
    }
}
