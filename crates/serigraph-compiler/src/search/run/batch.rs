//! Chooses how many rows run at a time.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use serigraph_core::TensorId;
use serigraph_device::engine_options::EngineOptions;
use serigraph_graph::{Graph, Placement};
use serigraph_options::{BatchSerializationMethod, TensorStorage};
use serigraph_sharding::{
    AxisSplit, Balance, BatchSplit, RowsMix, ShardingMethod, ShardingPlan, serialize_batch,
};

use crate::compiler::Compiler;
use crate::config::Config;
use crate::cost::{DEVICE_LINK, Work};
use crate::error::CompileError;
use crate::topology::Topology;

const FACTOR: &str = "batchSerializationSettings.factor";

/// Pieces inside a program are each a copy of its steps. The planner stops at this many nodes.
const MOST_PLANNED_NODES: usize = 1 << 14;

/// An option may ask for this many, which take seconds to compile.
const MOST_NODES: usize = 1 << 18;

/// Why the rows are split as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SplitReason {
    /// The option with this key says so.
    Option(&'static str),
    /// A micro-batch is the fewest rows that keep a thread or a device computing rather than
    /// waiting.
    Throughput,
    /// It is the fastest size that fits the devices' memory.
    Memory,
    /// The batch is too small to gain from a split.
    Small,
    /// The rows depend on each other, so a split would only save memory.
    RowsMix(RowsMix),
}

impl fmt::Display for SplitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Option(key) => write!(f, "set by {key}"),
            Self::Throughput => f.write_str("the fewest rows that keep a worker busy"),
            Self::Memory => f.write_str("the fastest that fits the memory"),
            Self::Small => f.write_str("too small to split"),
            Self::RowsMix(mix) => mix.fmt(f),
        }
    }
}

/// A batch as micro-batches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The rows of each micro-batch.
    pub rows: AxisSplit,
    /// How the inputs are cut. Each micro-batch reads all of those that it leaves out.
    pub inputs: ShardingPlan,
    /// How the outputs are joined. Each micro-batch gives all of those that it leaves out.
    pub outputs: ShardingPlan,
    /// Why.
    pub reason: SplitReason,
    /// The rows of the largest micro-batch, or of the largest piece if each micro-batch's program takes
    /// its rows in smaller pieces.
    pub piece_rows: usize,
    /// How many of those the batch has.
    pub pieces: usize,
    /// The nodes for which such a program combines or joins its pieces.
    pub joins: Vec<RowsMix>,
    /// The rows of all ranks together, and the first of this one's. The other fields are of its own.
    pub all_rows: usize,
    /// See `all_rows`.
    pub first_row: usize,
    /// The most sizes of micro-batch that a draft for these rows may have.
    pub(super) most_sizes: usize,
}

impl Batch {
    fn new(
        of: &Rows<'_>,
        rows: AxisSplit,
        [inputs, outputs]: [ShardingPlan; 2],
        reason: SplitReason,
    ) -> Self {
        let (piece_rows, pieces) = (rows.distinct_sizes()[0], rows.count());
        let (all_rows, first_row, joins) = (of.all, of.first, Vec::new());
        Self {
            rows,
            inputs,
            outputs,
            reason,
            piece_rows,
            pieces,
            joins,
            all_rows,
            first_row,
            most_sizes: 2,
        }
    }
}

/// A batch, and the graph of each size of micro-batch, the largest first.
pub(super) type Split = (Batch, Vec<(usize, Graph)>);

/// The rows of an optimized graph.
pub(super) struct Rows<'g> {
    graph: &'g Graph,
    config: &'g Config,
    replicas: usize,
    /// The graph's rows, and the `count` from the `first` on that this rank runs.
    all: usize,
    first: usize,
    count: usize,
    proof: OnceCell<Result<BatchSplit<'g>, RowsMix>>,
}

impl<'g> Rows<'g> {
    pub(super) fn new(graph: &'g Graph, config: &'g Config) -> Result<Self, CompileError> {
        let inputs =
            graph.inputs().iter().map(|(name, value)| (name.as_str(), graph.shape(*value)));
        let count = count_rows(inputs, config)?;
        Ok(Self { graph, config, replicas: 1, all: count, first: 0, count, proof: OnceCell::new() })
    }

    /// Only the rows of the rank that the `engine` is for. One that has none plans for the last.
    pub(super) fn of_rank(self, engine: &EngineOptions) -> Result<Self, CompileError> {
        let (rank, ranks) = engine.rank();
        if ranks == 1 || self.all <= 1 {
            return Ok(self);
        }
        if let Some(mix) = self.mix() {
            let (mix, curable) = (mix.clone(), self.could_be_independent());
            return Err(CompileError::RowsMixOverRanks { ranks, mix, curable });
        }
        let own = rank_rows(self.all, rank, ranks);
        Ok(Self { first: own.start.min(self.all - 1), count: own.len().max(1), ..self })
    }

    pub(super) fn over(self, topology: Topology) -> Self {
        Self { replicas: topology.replicas, ..self }
    }

    fn proof(&self) -> &Result<BatchSplit<'g>, RowsMix> {
        let row_axis = |name: &TensorId| self.config.row_axis(name.as_str());
        self.proof.get_or_init(|| BatchSplit::prove(self.graph, self.all, row_axis))
    }

    /// Why they cannot be micro-batches, if so.
    pub(super) fn mix(&self) -> Option<&RowsMix> {
        self.proof().as_ref().err()
    }

    /// Whether they mix, and `independentRows` could stop that: each output has room for them.
    pub(super) fn could_be_independent(&self) -> bool {
        let holds_rows = |shape: &[usize]| shape.iter().any(|len| len.is_multiple_of(self.count));
        self.mix().is_some()
            && !self.config.rows.independent
            && self.graph.outputs().iter().all(|output| holds_rows(self.graph.shape(output.value)))
    }

    /// What stages even out to fit: their memory for the smallest micro-batch that may be used.
    pub(super) fn balance_of_memory(&self) -> Balance {
        let micro_batches = match (self.config.rows.micro_batch, self.config.rows.factor) {
            _ if self.mix().is_some() => 1,
            (None, Some(factor)) => factor,
            (size, _) => self.count.div_ceil(size.unwrap_or(1)),
        };
        Balance::Memory { micro_batches }
    }

    /// The sizes of piece to try in turn, if rows that mix do not fit all at once. Each comes with
    /// the number of pieces.
    pub(super) fn piece_sizes(&self) -> Vec<(usize, usize)> {
        if self.config.rows.is_fixed() && !self.config.rows.is_segment {
            return Vec::new();
        }
        let most = (MOST_PLANNED_NODES / self.graph.nodes().len().max(1)).max(2);
        let counts = [4, 16, 64, 256].into_iter().filter(|_| self.mix().is_some());
        let mut sizes = Vec::from_iter(counts.map(|count| self.count.div_ceil(most.min(count))));
        sizes.dedup();
        sizes.retain(|&size| size < self.count);
        sizes.into_iter().map(|size| (size, self.count.div_ceil(size))).collect()
    }

    /// Splits them as the options say, or else as suits the devices. Rows that mix cannot go to
    /// different replicas, though the batches of a step can.
    pub(super) fn preferred(
        &self,
        topology: Topology,
        compiler: &Compiler<'_>,
    ) -> Result<Split, CompileError> {
        let (config, rows) = (self.config, self.count);
        let demands_replicas = topology.replicas > 1 && config.placement.replicas.is_some();
        let batches = config.rows.batches;
        if config.rows.is_segment
            && (demands_replicas || config.rows.is_fixed())
            && let Some(mix) = self.mix()
        {
            return self.whole(SplitReason::RowsMix(mix.clone()));
        }
        if demands_replicas
            && batches == 1
            && let Some(mix) = self.mix()
        {
            let (option, curable) = ("replicatedGraphCount", self.could_be_independent());
            return Err(CompileError::RowsMix { option, mix: mix.clone(), curable });
        }
        if let Some(size) = config.rows.micro_batch {
            return self.by_size(size, SplitReason::Option("microBatchSize"));
        }
        if let Some(factor) = config.rows.factor {
            if factor > self.all.max(1) && !config.rows.is_segment {
                return Err(CompileError::TooFewRows {
                    option: FACTOR,
                    parts: factor,
                    rows: self.all,
                });
            }
            let factor = factor.min(rows.max(1));
            return self.split(AxisSplit::into_parts(rows, factor)?, SplitReason::Option(FACTOR));
        }
        let most =
            rows.div_ceil(if demands_replicas { topology.replicas.div_ceil(batches) } else { 1 });
        match best_size(self, topology, compiler).min(most) {
            size if size < rows => match self.mix() {
                Some(mix) => self.whole(SplitReason::RowsMix(mix.clone())),
                None => self.by_size(size, SplitReason::Throughput),
            },
            _ => self.whole(SplitReason::Small),
        }
    }

    pub(super) fn by_size(&self, size: usize, reason: SplitReason) -> Result<Split, CompileError> {
        self.split(AxisSplit::by_size(self.count, size)?, reason)
    }

    fn split(&self, rows: AxisSplit, reason: SplitReason) -> Result<Split, CompileError> {
        let asked = matches!(reason, SplitReason::Option(_));
        match rows.count() {
            1 => self.whole(reason),
            _ if self.mix().is_some() || asked && self.asks_for_one_program() => {
                self.in_pieces(rows, reason)
            }
            _ => self.micro_batches(rows, reason),
        }
    }

    fn micro_batches(&self, rows: AxisSplit, reason: SplitReason) -> Result<Split, CompileError> {
        let is_cut = rows.count() > 1 || self.count < self.all;
        let Some(proof) = self.proof().as_ref().ok().filter(|_| is_cut) else {
            return self.whole(reason);
        };
        let shard = |size| Ok((size, proof.shard_graph(size)?.simplified()?));
        let graphs = rows.distinct_sizes().into_iter().map(shard);
        let plans = proof.plans_of_share(&rows)?;
        Ok((Batch::new(self, rows, plans, reason), graphs.collect::<Result<_, CompileError>>()?))
    }

    /// Whether the options want of the pieces what separate micro-batches cannot give: copies of
    /// the work, a phase's weights for all of them, or a join.
    fn asks_for_one_program(&self) -> bool {
        let places = self.graph.nodes().iter().map(|node| node.origin().placement);
        let mut places = places.filter(|place| place.device.is_some());
        let (first, others) = (places.next().unwrap_or_default(), HashSet::<_>::from_iter(places));
        let shares_phases =
            |other: Placement| other.phase != first.phase && self.config.rows.factor.is_some();
        self.config.rows.method == BatchSerializationMethod::UnrollStatic
            || others.into_iter().any(|other| shares_phases(other) || self.concat_on(first, other))
    }

    fn concat_on(&self, from: Placement, to: Placement) -> bool {
        let (config, device) = (&self.config.rows, from.device != to.device);
        device && config.joins_at_device
            || (device || from.stage != to.stage) && config.joins_at_stage
            || from.phase != to.phase && config.joins_at_phase
    }

    /// One micro-batch for each replica, whose program takes its share of `pieces` in turn.
    fn in_pieces(&self, pieces: AxisSplit, reason: SplitReason) -> Result<Split, CompileError> {
        let (each, nodes) = (pieces.count().div_ceil(self.replicas), self.graph.nodes().len());
        if each.saturating_mul(nodes) > MOST_NODES.max(2 * nodes) {
            let curable = self.could_be_independent();
            return Err(CompileError::TooManyPieces { pieces: each, curable });
        }
        let sizes = Vec::from_iter(pieces.ranges().map(|piece| piece.len()));
        let shares = AxisSplit::from_sizes(sizes.chunks(each).map(|own| own.iter().sum()))?;
        let (mut batch, mut graphs) = self.micro_batches(shares, reason)?;
        (batch.piece_rows, batch.pieces) = (sizes[0], sizes.len());
        batch.most_sizes = graphs.len();
        let method = self.config.rows.method.into();
        for (rows, graph) in &mut graphs {
            let own = sizes.chunks(each).find(|own| own.iter().sum::<usize>() == *rows);
            if let Some(own) = own.filter(|own| own.len() > 1) {
                let own = AxisSplit::from_sizes(own.to_vec())?;
                let row_axis = |name: &TensorId| self.config.row_axis(name.as_str());
                let concat_on = |from, to| self.concat_on(from, to);
                let serialized = serialize_batch(graph, &own, method, row_axis, concat_on)?;
                (*graph, batch.joins) = (serialized.graph.simplified()?, serialized.joins);
            }
        }
        Ok((batch, graphs))
    }

    fn whole(&self, reason: SplitReason) -> Result<Split, CompileError> {
        if self.count < self.all {
            return self.micro_batches(AxisSplit::into_parts(self.count, 1)?, reason);
        }
        let uncut = ShardingPlan::new(ShardingMethod::DynamicShard);
        let mut batch =
            Batch::new(self, AxisSplit::into_parts(self.count, 1)?, [uncut.clone(), uncut], reason);
        if self.count == 1 || matches!(batch.reason, SplitReason::RowsMix(_)) {
            batch.most_sizes = 1;
        }
        Ok((batch, vec![(self.count, self.graph.clone())]))
    }
}

/// Which of `rows` rows fall to one of `ranks` ranks. The first ranks take those that are left over.
pub fn rank_rows(rows: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| rank * (rows / ranks) + rank.min(rows % ranks);
    start(rank)..start(rank + 1)
}

/// The number of rows in an optimized graph, if they depend on each other.
pub fn mixed_rows(graph: &Graph, config: &Config) -> Result<Option<usize>, CompileError> {
    let rows = Rows::new(graph, config)?;
    Ok(rows.mix().map(|_| rows.count))
}

/// The size of the row axis: of an input that `rowAxes` names, or else of the first that has one.
pub fn count_rows<'a>(
    inputs: impl Iterator<Item = (&'a str, &'a [usize])> + Clone,
    config: &Config,
) -> Result<usize, CompileError> {
    let inputs = || inputs.clone();
    let is_unknown = |key: &&TensorId| inputs().all(|(name, _)| name != key.as_str());
    if let Some(input) =
        config.rows.axes.keys().find(is_unknown).filter(|_| !config.rows.is_segment)
    {
        let inputs = inputs().map(|(name, _)| format!("`{name}`")).collect();
        return Err(CompileError::UnknownInput { input: input.to_string(), inputs });
    }
    let named = || inputs().filter(|(name, _)| config.rows.axes.contains_key(*name));
    let size = |(name, shape): (&str, &[usize])| shape.get(config.row_axis(name)?).copied();
    let rows = named().chain(inputs()).find_map(size).unwrap_or(1);
    for (name, shape) in named() {
        if let Some(axis) = config.row_axis(name).filter(|&axis| shape.get(axis) != Some(&rows)) {
            return Err(CompileError::RowAxis {
                input: name.into(),
                axis,
                shape: shape.to_vec(),
                rows,
            });
        }
    }
    Ok(rows)
}

/// Small micro-batches keep activations in cache, and give each worker rows of its own.
///
/// The size hardly depends on the row count, so that batches of any size share their programs.
fn best_size(of: &Rows<'_>, topology: Topology, compiler: &Compiler<'_>) -> usize {
    let (context, config, granularity) =
        (compiler.context, &compiler.config, compiler.granularity());
    let Work { flops, elements, weight_bytes, .. } = Work::of(of.graph);
    let (work, rows) = (flops + elements, of.count);
    let per_row = (work / of.all.max(1) as u128).max(1);
    let rows_for = |work: u128| {
        let size = usize::try_from(work.div_ceil(per_row)).unwrap_or(usize::MAX).max(1);
        // A device's libraries are tuned for round sizes.
        match granularity.runs_in_flight {
            Some(_) => size.checked_next_power_of_two().unwrap_or(usize::MAX),
            None => size,
        }
    };
    let off_chip = config.storage.weights.of(usize::MAX) == Some(TensorStorage::OffChip);
    let link = if off_chip { DEVICE_LINK } else { 0 };
    let per_byte = granularity.flops_per_weight_byte.saturating_add(link);
    let shared_by = |workers: usize| rows.div_ceil(workers.div_ceil(config.rows.batches));
    let mut size = rows_for(weight_bytes.saturating_mul(per_byte.into()));
    if granularity.runs_in_flight.is_none() && !context.config.deterministic && size < rows {
        size = size.min(shared_by(context.device.host_threads()));
    }
    // A second worker with less than the least would leave the first to do most of the rows alone.
    match rows_for(granularity.least_flops.into()) {
        least if granularity.runs_in_flight.is_none() && rows / 2 < least => least.max(rows),
        least => size.min(shared_by(topology.depth())).max(least),
    }
}
