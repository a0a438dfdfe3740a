//! A run, as the search sees it.

mod batch;
mod weights;

use std::rc::Rc;

use serigraph_graph::Graph;
use serigraph_options::RecomputationType;

pub use self::batch::{Batch, SplitReason, count_rows, mixed_rows, rank_rows};
use self::batch::{Rows, Split};
use super::draft::{Draft, Memory, Size, by_memory, extent, input_bytes};
use super::workload::{Candidate, Family, Load, Method, Pieces, Workload};
use super::{Search, arrange};
use crate::compiler::Compiler;
use crate::cost::{DEVICE_LINK, FILE_LINK, Pace, crowding};
use crate::error::CompileError;
use crate::memory::{Extent, Heap, Workforce};
use crate::plan::Schedule;
use crate::topology::Topology;

/// How a run is done.
pub type RunSchedule = Schedule<Batch>;

impl Compiler<'_> {
    /// Plans an optimized graph as the options say, and chooses what they leave unset so that it fits
    /// each device's memory and runs as fast as can be told.
    pub fn plan(&self, graph: &Graph) -> Result<RunSchedule, CompileError> {
        let (config, engine) = (&*self.config, self.context.engine);
        let mut topologies = Topology::choices(config, self.context.device.target().device_count());
        let rows = Rows::new(graph, config)?.of_rank(engine)?;
        if topologies.len() > 1 && rows.mix().is_some() {
            topologies.retain(|topology| topology.replicas <= config.rows.batches);
        }
        let (topology, fitted) = arrange(
            topologies,
            || rows.balance_of_memory(),
            self,
            |topology, balance| {
                let placed = topology.place(graph, balance, config)?;
                let rows = Rows::new(placed.as_ref().unwrap_or(graph), config)?
                    .of_rank(engine)?
                    .over(topology);
                let first = lower(rows.preferred(topology, self)?, None, topology, self)?;
                let run = Run::new(&rows, &first, topology, self);
                Ok(Search::run(&run, Some(first), self)?.map_err(|mut short| {
                    short.curable = rows.could_be_independent();
                    short
                }))
            },
        )?;
        let schedule = fitted.finish(topology, self)?;
        self.check_memory(&schedule).and(Ok(schedule))
    }
}

fn of_size(micro_batch: usize) -> Method {
    Method { micro_batch, recomputation: RecomputationType::None }
}

/// The drafts of one family are all taken to cost as much to make as the `first`, if this is not that one.
fn lower(
    split: Split,
    first: Option<Extent>,
    topology: Topology,
    compiler: &Compiler<'_>,
) -> Result<Draft<Batch>, CompileError> {
    let (batch, graphs) = split;
    let sizes = graphs.into_iter().map(|(rows, graph)| Size::new(rows, graph, true, topology));
    let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
    let stages = |size: &Size| {
        size.split.stages.iter().map(|it| compiler.lower(&it.graph, it.device)).collect()
    };
    let lowered: Vec<Vec<_>> = sizes.iter().map(stages).collect::<Result<_, _>>()?;
    let extent = extent(&sizes, &lowered);
    let planning = first.unwrap_or(extent).planning(batch.most_sizes, compiler.host);
    let heap = Heap::new(planning, extent, sizes.len(), compiler.host);
    let staged = |Size { split, .. }: &Size| {
        split
            .results
            .iter()
            .fold(input_bytes(split), |sum, it| sum.saturating_add(it.bytes() as u64))
    };
    let (staged, mut memories) = (sizes.iter().map(staged).max().unwrap_or(0), Vec::new());
    for (memory, steps) in by_memory(&sizes, lowered, compiler).into_iter().enumerate() {
        let own = sizes[0].split.stages.iter().filter(|it| compiler.memory_of(it.device) == memory);
        let flops: f64 = own.map(|stage| stage.graph.flops() as f64).sum();
        let (residency, read_bytes) = weights::residency(steps, staged, heap, compiler)?;
        let load = Load {
            flops_per_row: flops / sizes[0].rows.max(1) as f64,
            read_bytes,
            ..Load::default()
        };
        memories.push(Memory::new(residency, load, compiler)?);
    }
    let (method, planning_bytes) = (of_size(batch.piece_rows), heap.planning);
    Ok(Draft { method, batch, sizes: Rc::new(sizes), memories, extent, planning_bytes })
}

struct Run<'a> {
    rows: &'a Rows<'a>,
    topology: Topology,
    compiler: &'a Compiler<'a>,
    /// The rows of this rank.
    count: usize,
    // The rest is of the preferred draft.
    preferred: Method,
    micro_batches: usize,
    is_fixed: bool,
    is_staged: bool,
    extent: Extent,
}

impl<'a> Run<'a> {
    fn new(
        rows: &'a Rows<'a>,
        first: &Draft<Batch>,
        topology: Topology,
        compiler: &'a Compiler<'a>,
    ) -> Self {
        Self {
            rows,
            topology,
            compiler,
            count: first.batch.rows.axis_len(),
            preferred: first.method,
            micro_batches: first.batch.rows.count(),
            is_fixed: matches!(first.batch.reason, SplitReason::Option(_)),
            is_staged: first.sizes.iter().any(|size| size.split.stages.len() > 1),
            extent: first.extent,
        }
    }

    /// Those of one batch.
    fn micro_batches(&self, method: Method) -> usize {
        match method == self.preferred || self.rows.mix().is_some() {
            true => self.micro_batches,
            false => self.count.div_ceil(method.micro_batch),
        }
    }

    /// The fewest lanes that keep every replica and pipeline stage at work.
    fn least_lanes(&self) -> usize {
        self.topology.replicas * if self.topology.pipelined { self.topology.devices } else { 1 }
    }
}

impl Workload for Run<'_> {
    type Batch = Batch;
    const NOMINAL_THREADS: usize = 1;
    const SETTLES_FOR_SMALLER: bool = true;

    fn threads(&self) -> usize {
        self.compiler.context.device.host_threads()
    }

    fn preferred(&self, threads: usize) -> Candidate {
        let lanes = threads.max(self.topology.replicas * self.topology.devices);
        Candidate { method: self.preferred, workforce: Workforce::new(lanes, threads) }
    }

    /// One row, two and three times each power of two, a replica's share, and the preferred size.
    fn families(&self, preferred: Method, _: usize) -> Vec<Family> {
        if self.is_fixed || self.count <= 1 || self.rows.mix().is_some() {
            return vec![Family::of_one(preferred)];
        }
        let most = self.count.div_ceil(self.topology.replicas);
        let bases: &[usize] = if self.compiler.shares_memory() { &[2, 3] } else { &[2] };
        let doublings =
            |&base: &usize| std::iter::successors(Some(base), |size| size.checked_mul(2));
        let mut sizes =
            Vec::from_iter(bases.iter().flat_map(doublings).filter(|&size| size < most));
        sizes.extend([1, most, preferred.micro_batch]);
        sizes.sort_unstable();
        sizes.dedup();
        vec![Family { smallest: of_size(1), largest: preferred, sizes }]
    }

    /// Pieces save nothing but memory, so the fewest come first.
    fn pieces(&self) -> Vec<Pieces> {
        let host = self.compiler.host;
        let pieces = |(size, count)| Pieces {
            method: of_size(size),
            planning_bytes: host
                .reserved
                .saturating_add(self.extent.times(count).planning(1, host)),
        };
        self.rows.piece_sizes().into_iter().map(pieces).collect()
    }

    fn workforces(&self, _: Method, threads: usize) -> Vec<Workforce> {
        if !self.compiler.shares_memory() {
            return vec![self.preferred(threads).workforce];
        }
        let least = self.least_lanes();
        Workforce::all(threads, |threads| Workforce::halves(threads.max(least), least))
    }

    fn employed(&self, Candidate { method, mut workforce }: Candidate) -> Workforce {
        let pipelined = self.topology.pipelined;
        if self.is_staged && !pipelined {
            workforce.lanes = workforce.lanes.min(self.topology.replicas);
        }
        let batches = self.compiler.config.rows.batches;
        let workforce = workforce.given(self.micro_batches(method).saturating_mul(batches));
        if self.is_staged && pipelined { workforce.without_regrouping() } else { workforce }
    }

    fn time(&self, candidate: Candidate, loads: &[Load]) -> f64 {
        let (granularity, count) =
            (self.compiler.granularity(), self.micro_batches(candidate.method).max(1));
        let (rows, least) = (self.count as f64 / count as f64, granularity.least_flops as f64);
        if !self.compiler.shares_memory() {
            let rounds = count.div_ceil(self.topology.replicas) as f64;
            let each = |load: &Load| {
                least
                    + load.flops_per_row * rows
                    + load.read_bytes * granularity.flops_per_weight_byte as f64
                    + load.traffic.each_micro_batch * DEVICE_LINK as f64
            };
            return Pace { rounds, pipelined: self.topology.pipelined, threads: 1.0 }
                .time(loads.iter().map(each));
        }
        let (size, lanes) = (candidate.method.micro_batch, self.employed(candidate).lanes.max(1));
        // Threads share the micro-batches that are left over, but a lane gets no help in a round
        // where each has one, though the others' may be short.
        let batches = self.compiler.config.rows.batches;
        let unaided = if batches == 1 { size * (count / lanes).max(1) } else { size };
        let (share, lanes) = (unaided as f64 / self.count.max(1) as f64, lanes as f64);
        let rounds = count as f64 * (share.min(1.0) / batches as f64).max(1.0 / lanes);
        let each = |load: &Load| {
            let loading = load.traffic.each_micro_batch * FILE_LINK as f64;
            (load.flops_per_row * rows + least / 8.0 + loading)
                * crowding(size, self.preferred.micro_batch)
        };
        let threads = candidate.workforce.threads as f64 / lanes;
        Pace { rounds, pipelined: false, threads }.time(loads.iter().map(each))
    }

    fn lower(&self, method: Method) -> Result<Draft<Batch>, CompileError> {
        let Self { rows, topology, compiler, .. } = *self;
        let split = match method == self.preferred {
            true => rows.preferred(topology, compiler)?,
            false => rows.by_size(method.micro_batch, SplitReason::Memory)?,
        };
        lower(split, rows.mix().is_none().then_some(self.extent), topology, compiler)
    }
}
