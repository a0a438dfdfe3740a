//! Plans for devices that share the host's memory, where each micro-batch in progress and each
//! thread takes some of one budget.

use serigraph_device::{Context, Footprint, Kernel, Program};
use serigraph_graph::reference;

use crate::Topology;
use crate::draft::Tools;
use crate::sketch::Sketch;

/// What a thread touches of its stack and its allocator.
const THREAD_BYTES: u64 = 96 << 10;

/// The operations that a thread does in the time that it copies a byte from a file's cached pages.
pub(crate) const FLOPS_PER_LOADED_BYTE: f64 = 16.0;

/// `n` threads on one micro-batch do the work of this power of `n`.
pub(crate) const TEAMWORK: f64 = 0.87;

/// Each doubling of a micro-batch past the preferred size is this much slower, for the cache.
pub(crate) const CROWDING: f64 = 0.01;

/// The host threads that work on a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workforce {
    /// The most micro-batches that are in progress at once.
    pub lanes: usize,
    /// The threads that they share.
    pub threads: usize,
    /// The micro-batches that are left at the end, too few for all the lanes.
    last: usize,
}

impl Workforce {
    pub(crate) fn full(topology: Topology, context: Context<'_>) -> Self {
        let threads = context.device.host_threads();
        Self { lanes: threads.max(topology.replicas * topology.devices), threads, last: 0 }
    }

    /// The fewest that keep every replica and pipeline stage at work.
    pub(crate) fn least(topology: Topology) -> Self {
        let lanes = topology.replicas * if topology.pipelined { topology.devices } else { 1 };
        Self { lanes, threads: 1, last: 0 }
    }

    /// From the full to the least, by halves.
    fn all(topology: Topology, context: Context<'_>) -> Vec<Self> {
        let halves = |most: usize, least: usize| {
            std::iter::successors(Some(most), move |&n| (n > least).then_some(least.max(n / 2)))
        };
        let least = Self::least(topology).lanes;
        let with = |threads: usize| {
            halves(threads.max(least), least).map(move |lanes| Self { lanes, threads, last: 0 })
        };
        halves(context.device.host_threads(), 1).flat_map(with).collect()
    }

    /// Without the lanes that could have no work.
    pub(crate) fn given(self, micro_batches: usize) -> Self {
        let lanes = self.lanes.min(micro_batches).max(1);
        Self { lanes, last: micro_batches % lanes, ..self }
    }

    /// Where the lanes take turns at a pipeline's stages, each keeps its threads to the end.
    pub(crate) fn without_regrouping(self) -> Self {
        Self { last: 0, ..self }
    }

    /// The threads that hold scratch. The last micro-batches are given all the threads, while the
    /// other lanes keep what they had.
    fn seats(self) -> usize {
        let Self { lanes, threads, last } = self;
        let kept = |lane: usize| (threads / lanes + usize::from(lane < threads % lanes)).max(1);
        match last {
            0 => threads.max(lanes),
            _ => threads.max(last) + (last..lanes).map(kept).sum::<usize>(),
        }
    }

    /// What they hold beside the weights.
    pub fn bytes(self, needs: Needs) -> u64 {
        let lanes = needs.lane.saturating_add(needs.line).saturating_mul(self.lanes as u64);
        lanes.saturating_add(needs.thread.saturating_mul(self.seats() as u64))
    }
}

/// What it takes to work on some programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// For each lane: an arena, and one micro-batch's inputs and outputs of every stage.
    pub lane: u64,
    /// For each lane too: what the reference evaluator allocates.
    pub line: u64,
    /// For each thread: its scratch and stack.
    pub thread: u64,
}

impl Needs {
    /// For `program`, in a lane that also holds `staged_bytes`.
    pub(crate) fn of(program: &Program, staged_bytes: u64) -> Self {
        let lines = program.steps().iter().map(|step| match &step.kernel {
            Kernel::Primitive(op, operands) => reference::line_bytes(op, operands),
            _ => 0,
        });
        Self {
            lane: staged_bytes.saturating_add(program.arena_bytes() as u64),
            line: lines.max().unwrap_or(0) as u64,
            thread: THREAD_BYTES.saturating_add(program.scratch_bytes() as u64),
        }
    }

    /// Enough for either.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self {
            lane: self.lane.max(other.lane),
            line: self.line.max(other.line),
            thread: self.thread.max(other.thread),
        }
    }
}

/// The sizes of micro-batch and the workforces that may fit, the fastest first.
///
/// `single` is the draft of single rows, or the only draft. The estimates err low, since a weight
/// is seldom loaded just where the activations are largest.
pub(crate) fn promising(
    (preferred, single): (&Sketch, &Sketch),
    sizes: &[usize],
    cramped: Needs,
    (topology, tools): (Topology, Tools<'_>),
) -> Vec<(usize, Workforce)> {
    let (rows, tenant, limit) = (preferred.rows, &single.tenants[0], tools.limit());
    let (roomy, load) = (&tenant.roomy, tenant.load);
    let (small, large) = (single.micro_batch, preferred.micro_batch);
    let per_row = match large - small {
        0 => roomy.needs.lane as f64 / small.max(1) as f64,
        more => {
            preferred.tenants[0].roomy.needs.lane.saturating_sub(roomy.needs.lane) as f64
                / more as f64
        }
    };
    let Footprint { reserved, weights, .. } = roomy.footprint;
    let batches = tools.context.options.batches_per_step();
    let time = |size: usize, workforce: Workforce| {
        let count = rows.div_ceil(size.max(1)).max(1);
        let employed = workforce.given(count.saturating_mul(batches));
        let lanes = employed.lanes;
        let lane = roomy.needs.lane as f64 + per_row * (size - small) as f64;
        let needs = Needs { lane: cramped.lane.max(lane as u64), ..cramped };
        let room = limit.checked_sub(reserved)?.checked_sub(employed.bytes(needs))?;
        let evicted = weights.saturating_sub(room) as f64 - tenant.free_to_evict;
        let loaded = load.loaded_bytes + evicted.max(0.0);
        let each = tools.appetite.least_flops as f64 / 8.0 + loaded * FLOPS_PER_LOADED_BYTE;
        let work = load.flops_per_row * rows as f64 + each * count as f64;
        let team = workforce.threads as f64 / lanes as f64;
        let speed = lanes as f64 * team.min(team.powf(TEAMWORK));
        // The lane with the first micro-batch cannot be helped with it.
        let share = (size * lanes) as f64 / rows.max(1) as f64 / batches as f64;
        let crowding = 1.0 + CROWDING * (size as f64 / large as f64).log2().abs();
        Some((work * share.max(1.0) * crowding / speed, size, workforce))
    };
    let ranked = |sizes: &[usize], workforces: &[Workforce]| {
        let pairs = sizes.iter().flat_map(|&size| workforces.iter().map(move |&all| (size, all)));
        let mut timed: Vec<_> = pairs.filter_map(|(size, all)| time(size, all)).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        Vec::from_iter(timed.into_iter().map(|(_, size, workforce)| (size, workforce)))
    };
    let all = Workforce::all(topology, tools.context);
    if !tools.context.engine.deterministic_workers() {
        return ranked(sizes, &all);
    }
    // The size must not depend on the threads, so it is the one that would suit a single thread.
    let least = Workforce::least(topology);
    let alone = preferred.tenants[0].roomy.needs;
    let size = match reserved.saturating_add(weights).saturating_add(least.bytes(alone)) <= limit {
        true => Some(large),
        false => ranked(sizes, &[least]).first().map(|best| best.0),
    };
    ranked(size.as_slice(), &all)
}
