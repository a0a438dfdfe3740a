//! Chooses which tensors stay in one memory, so that its programs fit.

use std::collections::BTreeMap;
use std::rc::Rc;

use serigraph_device::{Footprint, Lowered, Place, Program};

use super::{Needs, Workforce};
use crate::compiler::Compiler;
use crate::error::CompileError;
use crate::schedule::{has_phases, lay_out, live_peak, load_by_phase, loaded_bytes, spill, stream};

/// The rank of a weight that stays on chip. One of rank 0 is always off chip.
pub(crate) const NEVER: usize = usize::MAX;

/// How off-chip weights reach the steps that read all of them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    /// A [window](Residency::window) before they are needed.
    Ahead,
    OnDemand,
    /// As `OnDemand`, but for the steps that can read them piece by piece.
    InPieces,
}

/// The bytes that move between a memory and what lies off chip.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) each_micro_batch: f64,
    pub(crate) each_update: f64,
}

/// A weight, an accumulator or an optimizer's state that the planner may put off chip.
#[derive(Clone, Copy)]
pub(crate) struct Evictable {
    /// What that saves.
    pub(crate) bytes: u64,
    /// What it then costs.
    pub(crate) traffic: Traffic,
}

/// Whose memory it is, which decides what its programs hold at once.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Holder {
    /// The host's, with an arena for each lane.
    Host,
    /// A device's, whose backend counts it.
    Backend,
    /// The host's, where lanes share an arena for each device of a pipeline.
    #[cfg(feature = "train")]
    HostPipeline,
    /// A device's, with one arena. Each lane of a pipeline keeps its micro-batch there.
    #[cfg(feature = "train")]
    Device { pipelined: bool },
}

/// What a memory holds, whatever its programs' layout.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) holder: Holder,
    pub(crate) reserved: u64,
    /// The tensors that are there while none is evicted.
    pub(crate) resident: u64,
    /// In the order in which they leave. The first has rank 1.
    pub(crate) evictable: Rc<[Evictable]>,
    /// The most that a lane holds of a micro-batch's inputs, and of what its stages give.
    pub(crate) staged: u64,
    /// What an optimizer's update needs.
    pub(crate) update: Needs,
    /// How many workforces it serves.
    pub(crate) copies: u64,
    /// The most that compiling takes of it at a time.
    pub(crate) compiling: u64,
    /// Whether its tensors can be let go while it compiles, as a run's can and a trainer's cannot.
    pub(crate) is_reloadable: bool,
}

/// What the programs take of a memory, with some tensors off chip. A search compares many, so the
/// programs themselves are not kept.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) evicted: usize,
    loading: Loading,
    reserved: u64,
    weights: u64,
    /// The part of `reserved` that exists only once it is compiled.
    constants: u64,
    pub(crate) needs: Needs,
    /// What the largest micro-batch loads.
    pub(crate) loaded_bytes: u64,
}

impl Account {
    pub(crate) fn footprint(&self, usage: Usage, workforce: Workforce) -> Footprint {
        let later =
            if self.is_reloadable { usage.weights.saturating_add(usage.constants) } else { 0 };
        let running = workforce.bytes(usage.needs).saturating_mul(self.copies);
        let mut footprint = Footprint::default();
        (footprint.reserved, footprint.weights) = (usage.reserved, usage.weights);
        footprint.working = running.max(self.compiling.saturating_sub(later));
        footprint
    }

    /// What it costs to evict `bytes`, or all that can go, and whether that much can.
    pub(crate) fn traffic(&self, mut bytes: u64) -> (Traffic, bool) {
        let mut traffic = Traffic::default();
        for tensor in self.evictable.iter() {
            if bytes == 0 {
                break;
            }
            let share = bytes.min(tensor.bytes) as f64 / tensor.bytes.max(1) as f64;
            traffic.each_micro_batch += share * tensor.traffic.each_micro_batch;
            traffic.each_update += share * tensor.traffic.each_update;
            bytes = bytes.saturating_sub(tensor.bytes);
        }
        (traffic, bytes == 0)
    }

    /// What evicting the first `count` tensors saves.
    pub(crate) fn saved(&self, count: usize) -> u64 {
        self.evictable[..count].iter().fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
    }
}

/// The steps of one stage.
#[derive(Clone)]
pub(crate) struct StageSteps {
    pub(crate) device: usize,
    pub(crate) lowered: Lowered,
    /// Each of its weights is off chip once this many tensors have been evicted.
    pub(crate) ranks: Vec<usize>,
}

/// One memory's steps for each size of micro-batch, and the order in which its tensors leave.
#[derive(Clone)]
pub(crate) struct Residency {
    pub(crate) account: Account,
    pub(crate) sizes: Rc<Vec<Vec<StageSteps>>>,
    /// From the fastest to the slowest.
    pub(crate) loadings: Vec<Loading>,
    /// The rank and the size of each weight that may be loaded ahead.
    pub(crate) preloaded: Rc<[(usize, usize)]>,
}

impl Residency {
    /// Spills activations, down to `quarters` of the highest peak. Says whether any left.
    pub(crate) fn spill(&mut self, quarters: usize) -> bool {
        let peak = self.sizes.iter().flatten().map(|stage| live_peak(&stage.lowered)).max();
        let mut spills = false;
        for StageSteps { lowered, .. } in Rc::make_mut(&mut self.sizes).iter_mut().flatten() {
            let steps = lowered.steps.len();
            *lowered = spill(std::mem::take(lowered), peak.unwrap_or(0) / 4 * quarters);
            spills |= lowered.steps.len() > steps;
        }
        spills
    }

    /// The bytes that are loaded ahead once `evicted` tensors have left.
    pub(crate) fn window(&self, evicted: usize) -> usize {
        usual_large(self.preloaded.iter().filter(|(rank, _)| *rank <= evicted).map(|own| own.1))
    }

    /// With only those tensors off chip that the options put there.
    pub(crate) fn roomy(&self, compiler: &Compiler<'_>) -> Result<Usage, CompileError> {
        self.measure(0, self.loadings[0], compiler)
    }

    /// With every tensor off chip that may be, for each way of loading.
    pub(crate) fn cramped(&self, compiler: &Compiler<'_>) -> Result<Vec<Usage>, CompileError> {
        let all = self.account.evictable.len();
        self.loadings.iter().map(|&loading| self.measure(all, loading, compiler)).collect()
    }

    /// With as few tensors evicted as make it `fit`. It loads in the fastest way that does.
    pub(crate) fn evict(
        &self,
        fits: impl Fn(Usage) -> bool,
        compiler: &Compiler<'_>,
    ) -> Result<Option<Usage>, CompileError> {
        for &loading in &self.loadings {
            let (mut low, mut high) = (0, self.account.evictable.len());
            let mut best = self.measure(high, loading, compiler)?;
            if !fits(best) {
                continue;
            }
            while low < high {
                let middle = low.midpoint(high);
                match self.measure(middle, loading, compiler)? {
                    fewer if fits(fewer) => (best, high) = (fewer, middle),
                    _ => low = middle + 1,
                }
            }
            return Ok(Some(best));
        }
        Ok(None)
    }

    /// For each size of micro-batch, the programs of its stages.
    pub(crate) fn into_programs(
        mut self,
        usage: Usage,
        compiler: &Compiler<'_>,
    ) -> Result<Vec<Vec<Program>>, CompileError> {
        let sizes = Rc::unwrap_or_clone(std::mem::take(&mut self.sizes)).into_iter();
        let program = |stage| self.program(stage, usage.evicted, usage.loading, compiler);
        sizes.map(|stages| stages.into_iter().map(program).collect()).collect()
    }

    fn program(
        &self,
        stage: StageSteps,
        evicted: usize,
        loading: Loading,
        compiler: &Compiler<'_>,
    ) -> Result<Program, CompileError> {
        let StageSteps { lowered, ranks, .. } = stage;
        let off_chip = |at: usize| ranks.get(at).is_some_and(|&rank| rank <= evicted);
        lay_out(match loading {
            Loading::Ahead if has_phases(&lowered) => {
                load_by_phase(stream(lowered, off_chip, 0, false), &compiler.config.storage)
            }
            Loading::Ahead => stream(lowered, off_chip, self.window(evicted), false),
            _ => stream(lowered, off_chip, 0, loading == Loading::InPieces),
        })
    }

    /// Makes one program at a time, and measures it. The stages of one micro-batch are on a device
    /// together, unless they are phases; two sizes need not be.
    fn measure(
        &self,
        evicted: usize,
        loading: Loading,
        compiler: &Compiler<'_>,
    ) -> Result<Usage, CompileError> {
        let account = &self.account;
        let (mut devices, mut counted) = (BTreeMap::<_, Needs>::new(), Footprint::default());
        let (mut constants, mut loaded) = (0u64, 0u64);
        for (size, stages) in self.sizes.iter().enumerate() {
            let mut together = Footprint::default();
            for stage in stages {
                let program = self.program(stage.clone(), evicted, loading, compiler)?;
                let needs = devices.entry(stage.device).or_default();
                *needs = needs.or(Needs::of(&program));
                constants = constants.saturating_add(constant_bytes(&program));
                loaded = loaded.saturating_add(if size == 0 { loaded_bytes(&program) } else { 0 });
                if account.holder == Holder::Backend {
                    add_footprint(&mut together, &program, stage.device, compiler);
                }
            }
            counted = std::cmp::max_by_key(counted, together, Footprint::total);
        }
        let most = devices.values().fold(Needs::default(), |most, own| most.or(*own));
        let (none, staged) = (Needs::default(), account.staged);
        let needs = match account.holder {
            Holder::Host => Needs { lane: most.lane.saturating_add(staged), ..most },
            Holder::Backend => Needs { once: counted.working, ..none },
            #[cfg(feature = "train")]
            Holder::HostPipeline => {
                let each = devices.values().flat_map(|own| [own.lane, own.line, most.thread]);
                Needs { once: each.fold(0, u64::saturating_add), lane: staged, line: 0, ..most }
            }
            #[cfg(feature = "train")]
            Holder::Device { pipelined: true } => Needs { once: most.lane, lane: staged, ..none },
            #[cfg(feature = "train")]
            Holder::Device { .. } => Needs { once: most.lane.saturating_add(staged), ..none },
        };
        let constants =
            if account.holder == Holder::Host && account.is_reloadable { constants } else { 0 };
        Ok(Usage {
            evicted,
            loading,
            reserved: account.reserved.saturating_add(constants).saturating_add(counted.reserved),
            weights: match account.holder {
                Holder::Backend => counted.weights,
                _ => account.resident.saturating_sub(account.saved(evicted)),
            },
            constants,
            needs: needs.with(account.update, u64::saturating_add),
            loaded_bytes: loaded,
        })
    }
}

fn add_footprint(all: &mut Footprint, program: &Program, device: usize, compiler: &Compiler<'_>) {
    let one = compiler.backend.footprint(program, compiler.context.on_member(device));
    all.reserved = all.reserved.max(one.reserved);
    all.weights = all.weights.saturating_add(one.weights);
    all.working = match compiler.config.placement.runs_phases_in_series() {
        true => all.working.max(one.working),
        false => all.working.saturating_add(one.working),
    };
}

fn constant_bytes(program: &Program) -> u64 {
    let constants = program.buffers().iter().filter(|b| matches!(b.place, Place::Constant(_)));
    constants.fold(0, |sum, buffer| sum.saturating_add(buffer.bytes as u64))
}

/// The second largest of the `sizes` of weights: a model's largest is often one of a kind.
pub(crate) fn usual_large(sizes: impl Iterator<Item = usize>) -> usize {
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_unstable();
    sizes.get(sizes.len().saturating_sub(2)).copied().unwrap_or(0)
}
