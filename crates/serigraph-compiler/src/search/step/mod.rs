//! A training step, as the search sees it: how its rows are cut, and what is computed again.

mod backward;
mod cut;
mod forward;
mod tensors;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use serigraph_core::{DType, TensorId};
use serigraph_options::RecomputationType;
use serigraph_sharding::{Balance, Port};
use serigraph_train::{UpdateBytes, work_type};

use self::backward::LoweredSize;
pub use self::backward::Results;
pub use self::cut::Cut;
pub use self::forward::{Forward, mixes_rows};
pub use self::tensors::Homes;
use self::tensors::{Held, Sizing, Tensor};
use super::draft::{Draft, Memory, Size, by_memory, extent, input_bytes};
use super::workload::{Candidate, Family, Load, Method, Workload};
use super::{Search, arrange};
use crate::check::check_step;
use crate::compiler::Compiler;
use crate::cost::{FILE_LINK, Pace, Work, crowding};
use crate::error::CompileError;
use crate::memory::{Account, Heap, Holder, Loading, Needs, Residency, Workforce};
use crate::plan::Schedule;
use crate::topology::{Placer, Topology};

/// Each micro-batch packs a product's weights for both passes and adds to their accumulators. That
/// takes as long as this many operations for each byte.
const FLOPS_PER_WEIGHT_BYTE: f64 = 60.0;

/// The operations that writing an element counts as, and starting a node.
const FLOPS_PER_ELEMENT: f64 = 8.0;
const FLOPS_PER_NODE: f64 = 1e5;

/// What is to be planned.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    /// The model with its loss.
    pub forward: &'a Forward,
    /// The rows of the batch.
    pub rows: usize,
    /// False for an evaluation, which only runs forward.
    pub learns: bool,
    /// The type of each of the optimizer's states.
    pub state_types: &'a [DType],
    /// Nothing that is off chip here comes back.
    pub homes: &'a Homes,
    /// The arrangement of an earlier plan, whose replicas and shares of tensors now exist.
    pub settled: Option<Topology>,
    /// How many processes have such replicas.
    pub processes: usize,
    /// The replicas that the user asked for, whose gradients follow the reduction type.
    pub replica_factor: usize,
    /// The variables that are `float32` in the model, and stored as `float16`.
    pub halved: &'a [TensorId],
    /// The weights and source nodes that `toTrackTensors` names.
    pub tracked: &'a [Arc<str>],
    /// What a run that is being resumed used. It is kept if it fits.
    pub resumed: Option<Method>,
}

/// The batch of a training step, or of an evaluation.
#[derive(Clone, Debug)]
pub struct TrainingBatch {
    /// Its micro-batches.
    pub cut: Cut,
    /// How they are computed.
    pub method: Method,
    /// For each route, what its results mean.
    pub results: Vec<Results>,
    /// Where the tensors that outlive it are.
    pub homes: Homes,
}

/// How a training step, or an evaluation, is done.
pub type StepSchedule = Schedule<TrainingBatch>;

/// A batch whose homes are those before anything is evicted, and what each memory may evict.
#[derive(Clone)]
struct DraftBatch {
    batch: TrainingBatch,
    evictable: Vec<Vec<Tensor>>,
}

impl Compiler<'_> {
    /// Plans a step as the options say, and chooses what they leave unset so that it fits each
    /// device's memory and runs as fast as can be told.
    pub fn plan_step(&self, task: Task<'_>) -> Result<StepSchedule, CompileError> {
        let all = || Topology::choices(&self.config, self.context.device.target().device_count());
        let mut topologies = task.settled.map_or_else(all, |topology| vec![topology]);
        if topologies.len() > 1 && matches!(task.forward, Forward::Mixing(_)) {
            topologies.retain(|topology| topology.replicas == 1);
        }
        let (rows, objective) = task.forward.any(task.rows);
        let work = Work::of(&objective.graph);
        let (topology, mut fitted) = arrange(
            topologies,
            || Balance::Weights,
            self,
            |topology, balance| {
                let homes = match task.settled {
                    Some(_) => task.homes.clone(),
                    None => {
                        task.homes.as_asked(topology.replicas * task.processes, &self.config)?
                    }
                };
                let step =
                    Step { task, homes, topology, balance, work, work_rows: rows, compiler: self };
                Search::run(&step, None, self)
            },
        )?;
        let DraftBatch { batch, evictable } = &mut fitted.draft.batch;
        for (tensors, usage) in evictable.iter().zip(&fitted.usages) {
            tensors[..usage.evicted].iter().for_each(|tensor| batch.homes.evict(tensor));
        }
        let schedule = fitted.finish(topology, self)?.map_batch(|draft| draft.batch);
        let whole =
            schedule.batch.homes.variables.iter().filter(|it| it.accumulator == Default::default());
        check_step(&schedule, whole.map(|it| 4 * it.info.elements() as u128).sum(), self.limit())?;
        Ok(schedule)
    }
}

/// A task on one arrangement of devices.
struct Step<'a> {
    task: Task<'a>,
    /// Those of the task, with what the options ask for this arrangement.
    homes: Homes,
    topology: Topology,
    balance: Balance,
    /// Of a forward pass over `work_rows` rows.
    work: Work,
    work_rows: usize,
    compiler: &'a Compiler<'a>,
}

impl Step<'_> {
    fn stages(&self) -> usize {
        if self.topology.placer == Placer::Nobody { 1 } else { self.topology.devices }
    }

    fn shares_accumulators(&self) -> bool {
        self.homes.variables.iter().any(|variable| variable.accumulator.shared_by.is_some())
    }

    fn recomputations(&self) -> Vec<RecomputationType> {
        match self.compiler.config.training.recomputation {
            _ if !self.task.learns => vec![RecomputationType::None],
            Some(asked) => vec![asked],
            None if self.stages() > 1 => vec![RecomputationType::None, RecomputationType::Pipeline],
            None => vec![RecomputationType::None, RecomputationType::Standard],
        }
    }

    /// The sizes of micro-batch to choose from, the largest first.
    fn sizes(&self, threads: usize) -> Vec<usize> {
        let most = self.cut(self.task.rows).sizes()[0];
        let mut sizes = vec![most];
        if self.is_resizable() {
            let doublings = |base: usize| std::iter::successors(Some(base), |n| n.checked_mul(2));
            let counts = [1, 3, threads].into_iter().flat_map(doublings).filter(|&n| n < most);
            sizes.extend(counts.map(|count| most.div_ceil(count)).chain([1]));
        }
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.dedup();
        sizes
    }

    /// The most micro-batches that a replica has.
    fn rounds(&self, method: Method) -> usize {
        self.cut(method.micro_batch).rounds()
    }

    /// The most that a lane holds in `memory` of a micro-batch's inputs, and of what its stages keep.
    fn staged_bytes(&self, sizes: &[Size], results: &[Results], memory: usize) -> u64 {
        let of_size = |(Size { split, .. }, results): (&Size, &Results)| {
            let own = split.stages.iter().filter(|it| self.compiler.memory_of(it.device) == memory);
            let touched = own.flat_map(|stage| {
                let read = stage.reads.iter().filter_map(|port| match *port {
                    Port::Result(at) => Some(at),
                    Port::Input(_) => None,
                });
                read.chain(stage.writes.iter().copied())
            });
            let kept = BTreeSet::from_iter(touched.filter(|&at| !results.is_sent[at])).into_iter();
            kept.fold(input_bytes(split), |sum, at| {
                sum.saturating_add(split.results[at].bytes() as u64)
            })
        };
        sizes.iter().zip(results).map(of_size).max().unwrap_or(0)
    }
}

impl Workload for Step<'_> {
    type Batch = DraftBatch;
    const NOMINAL_THREADS: usize = 2;
    const SETTLES_FOR_SMALLER: bool = false;

    fn threads(&self) -> usize {
        (self.compiler.context.device.host_threads() / self.topology.replicas).max(1)
    }

    fn resumed(&self) -> Option<Method> {
        self.task.resumed.filter(|method| self.recomputations().contains(&method.recomputation))
    }

    fn preferred(&self, threads: usize) -> Candidate {
        let recomputation = self.recomputations()[0];
        let all = self.sizes(threads).into_iter().flat_map(|micro_batch| {
            let method = Method { micro_batch, recomputation };
            let workforces = self.workforces(method, threads).into_iter();
            workforces.map(move |workforce| Candidate { method, workforce })
        });
        let timed = all.map(|candidate| (candidate, self.time(candidate, &[])));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a size").0
    }

    fn families(&self, preferred: Method, threads: usize) -> Vec<Family> {
        let mut sizes = self.sizes(threads);
        sizes.retain(|&size| size <= preferred.micro_batch);
        let family = |recomputation| Family {
            smallest: Method { micro_batch: sizes[sizes.len() - 1], recomputation },
            largest: Method { recomputation, ..preferred },
            sizes: sizes.clone(),
        };
        self.recomputations().into_iter().map(family).collect()
    }

    fn workforces(&self, method: Method, threads: usize) -> Vec<Workforce> {
        let rounds = self.rounds(method);
        Workforce::all(threads, |threads| match self.stages() {
            // Each gradient for a shared accumulator is a collective, and those have one order.
            _ if self.task.learns && self.shares_accumulators() => vec![1],
            1 => Workforce::halves(threads.min(rounds), 1),
            stages if self.topology.pipelined => vec![stages.min(rounds)],
            _ => vec![1],
        })
    }

    fn time(&self, Candidate { method, workforce }: Candidate, loads: &[Load]) -> f64 {
        let passes = match method.recomputation {
            _ if !self.task.learns => 1.0,
            RecomputationType::None | RecomputationType::NormOnly => 3.0,
            _ => 4.0,
        };
        let Work { nodes, flops, elements, weight_bytes } = self.work;
        let per_row = (flops as f64 + elements as f64 * FLOPS_PER_ELEMENT) / self.work_rows as f64;
        let fixed = nodes as f64 * FLOPS_PER_NODE + weight_bytes as f64 * FLOPS_PER_WEIGHT_BYTE;
        let moving =
            |bytes: fn(&Load) -> f64| loads.iter().map(bytes).sum::<f64>() * FILE_LINK as f64;
        let each = per_row * method.micro_batch as f64 * passes * crowding(method.micro_batch, 1)
            + fixed * passes / 3.0
            + moving(|load| load.traffic.each_micro_batch);
        // A pipeline's lanes each take a part of a micro-batch, and others a whole one.
        let (lanes, rounds, pipelined) = (workforce.lanes, self.rounds(method), self.stages() > 1);
        let (parts, rounds) = if pipelined { (lanes, rounds) } else { (1, rounds.div_ceil(lanes)) };
        let pace = Pace {
            rounds: rounds as f64,
            pipelined,
            threads: workforce.threads as f64 / lanes as f64,
        };
        pace.time(std::iter::repeat_n(each / parts as f64, parts))
            + moving(|load| load.traffic.each_update) / workforce.threads as f64
    }

    fn lower(&self, method: Method) -> Result<Draft<DraftBatch>, CompileError> {
        let (compiler, host, cut) =
            (self.compiler, self.compiler.host, self.cut(method.micro_batch));
        let (mut sizes, mut lowered, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for rows in cut.sizes() {
            let LoweredSize { size, stages, results: own } =
                self.lower_size(rows, method.recomputation)?;
            sizes.push(size);
            lowered.push(stages);
            results.push(own);
        }
        let (extent, is_host) = (extent(&sizes, &lowered), compiler.shares_memory());
        let heap = Heap::new(extent.planning(sizes.len().max(2), host), extent, sizes.len(), host);
        let dense = results.iter().flat_map(|it| &it.gradients).filter(|part| part.rows.is_none());
        let sizing = Sizing {
            work_type: work_type(&self.homes.variables),
            state_types: self.task.state_types,
            copies: if is_host { self.topology.replicas as u64 } else { 1 },
            dense_gradients: dense.map(|part| part.weight).collect(),
        };
        let (mut steps, mut homes) = (by_memory(&sizes, lowered, compiler), self.homes.clone());
        let all = Held::all(&mut steps, &mut homes, &sizing, &compiler.config);
        let (copies, update) = (sizing.copies, UpdateBytes::new(sizing.work_type, self.replicas()));
        let pipelined = self.topology.pipelined && sizes[0].split.stages.len() > 1;
        let mut memories = Vec::new();
        for (memory, (steps, held)) in steps.into_iter().zip(&all).enumerate() {
            let mut account = Account {
                holder: Holder::Device { pipelined },
                reserved: 0,
                resident: held.resident,
                evictable: held.evictable(copies).collect(),
                staged: self.staged_bytes(&sizes, &results, memory),
                update: Needs::default(),
                copies,
                compiling: 0,
                is_reloadable: false,
            };
            if is_host {
                account.holder = if pipelined { Holder::HostPipeline } else { Holder::Host };
                // Each replica loads the programs for itself.
                account.reserved = host
                    .reserved
                    .saturating_add(heap.kept + extent.kept(sizes.len()) * (copies - 1));
                (account.update.once, account.update.thread) = (update.replica, update.thread);
                account.compiling = heap.planning.max(host.reading) + update.replica * copies;
            }
            let (loadings, preloaded) = (vec![Loading::OnDemand], Rc::default());
            let residency = Residency { account, sizes: Rc::new(steps), loadings, preloaded };
            memories.push(Memory::new(residency, Load::default(), compiler)?);
        }
        let evictable = all.into_iter().map(|held| held.tensors).collect();
        let batch = DraftBatch { batch: TrainingBatch { cut, method, results, homes }, evictable };
        Ok(Draft {
            method,
            batch,
            sizes: Rc::new(sizes),
            memories,
            extent,
            planning_bytes: heap.planning,
        })
    }
}
