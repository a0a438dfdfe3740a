//! How a session runs inputs of given shapes.

mod ranks;
mod segments;

use std::fmt;

use foldhash::HashMap;
use serigraph_compiler::{
    RunSchedule, SplitReason, arena_lower_bound, loaded_bytes, spilled_bytes,
};
use serigraph_device::{Footprint, Place, Program, WeightSpec};
use serigraph_options::ByteSize;
use serigraph_sharding::RowsMix;

pub use self::ranks::{Exchange, RankPlan, of_training, ranks_in_words, ranks_to_json};
pub use self::segments::{Segments, UnknownSize, segments_in_words, segments_to_json};
use crate::config::Config;
use crate::lanes::Lanes;
use crate::words::{counted, flops, printable};
use crate::{Error, host};

/// How a session runs inputs of given shapes. It displays as a few lines for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The device, in words.
    pub device: String,
    /// The backend's name.
    pub backend: String,
    /// The batches of a run: `batchesPerStep`.
    pub batches: usize,
    /// The rows of each. With several [`ranks`](Self::ranks), this and all that follows are of this
    /// rank's part, which is planned as one row if it has none.
    pub rows: usize,
    /// The rows of the largest micro-batch.
    pub micro_batch: usize,
    /// How many micro-batches a batch has.
    pub micro_batches: usize,
    /// Why the rows are split so.
    pub reason: SplitReason,
    /// Whether they are pieces inside one program. What is said here of a micro-batch's steps, loads
    /// and spills is then of all a replica's pieces together.
    pub serialized: bool,
    /// The nodes for which the micro-batches are combined or joined, since they mix rows.
    pub joins: Vec<RowsMix>,
    /// The copies of the model, each on devices of its own.
    pub replicas: usize,
    /// The stages that a micro-batch goes through in one replica, in order.
    pub stages: Vec<StagePlan>,
    /// Whether they work on different micro-batches at once.
    pub pipelined: bool,
    /// How many micro-batches are in progress at once. Where the host computes, each has an arena.
    pub workers: usize,
    /// The steps that the largest micro-batch takes.
    pub steps: usize,
    /// The arithmetic operations for the whole run.
    pub flops: u64,
    /// The size of the largest arena.
    pub arena_bytes: usize,
    /// The most bytes of it that are live at once.
    pub arena_lower_bound_bytes: usize,
    /// The scratch of each thread.
    pub scratch_bytes: usize,
    /// The weights that were packed into memory. All programs and workers share them.
    pub packed_weight_bytes: usize,
    /// The weights that are read where the model keeps them.
    pub in_place_weight_bytes: usize,
    /// Of those two kinds together, the weights that stay on a device.
    pub resident_weight_bytes: usize,
    /// The others, which are off chip.
    pub off_chip_weight_bytes: usize,
    /// What each micro-batch loads of those. A table that is only gathered from is not loaded.
    pub streamed_bytes: u64,
    /// The activations that each micro-batch writes to a temporary file.
    pub spilled_bytes: u64,
    /// The most that any one device holds, which is what `memory` limits. On the CPU it is what the
    /// session holds on all of them, without the caller's tensors.
    pub peak_bytes: u64,
    /// Why it had to be compiled, though the session was loaded from an executable.
    pub rebuilt: Option<String>,
    /// Whether the cache had all its programs and weights, if one was asked.
    pub cached: Option<bool>,
    /// Each rank's part, where there are several.
    pub ranks: Vec<RankPlan>,
    /// Set if the model runs in segments. All else is then said of the one that takes the most memory.
    pub segments: Option<Segments>,
}

/// A part of a model, on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagePlan {
    /// The device, from 0 within a replica.
    pub device: usize,
    /// The steps that the largest micro-batch takes.
    pub steps: usize,
    /// The arithmetic operations for the whole run.
    pub flops: u64,
    /// The most that its device holds, for this and any other stages.
    pub bytes: u64,
}

impl Plan {
    pub(crate) fn new(schedule: &RunSchedule, lanes: Lanes, config: &Config) -> Self {
        let programs = || schedule.routes.iter().flat_map(|route| &route.programs);
        let most =
            |measure: fn(&Program) -> usize| programs().map(|p| measure(p)).max().unwrap_or(0);
        // Each weight, and whether it is on any device.
        let mut weights: HashMap<&WeightSpec, bool> = HashMap::default();
        for program in programs() {
            for buffer in program.buffers() {
                if let Place::Weight(at) | Place::Remote(at) = buffer.place {
                    *weights.entry(&program.weights()[at]).or_default() |=
                        buffer.place == Place::Weight(at);
                }
            }
        }
        let weight_bytes = |counts: fn(&WeightSpec, bool) -> bool| {
            let chosen = weights.iter().filter(|&(spec, &resident)| counts(spec, resident));
            chosen.fold(0usize, |total, (spec, _)| total.saturating_add(spec.bytes))
        };
        let batches = config.options.batches_per_step();
        let (rows, largest) = (&schedule.batch.rows, &schedule.routes[0]);
        let stages = largest.split.stages.iter().zip(&largest.programs);
        let held_by = |device: usize| {
            let own = stages.clone().filter(|(stage, _)| stage.device == device);
            let parts = own.map(|(_, program)| Footprint::plain(program).total());
            match schedule.host {
                Some(_) => parts.fold(0, u64::saturating_add),
                None => schedule.footprints[device].total(),
            }
        };
        let stages = Vec::from_iter(stages.clone().map(|(stage, program)| {
            StagePlan {
                device: stage.device,
                steps: program.steps().len(),
                flops: (stage.graph.flops() / largest.rows.max(1) as u64)
                    .saturating_mul(rows.axis_len().saturating_mul(batches) as u64),
                bytes: held_by(stage.device),
            }
        }));
        Self {
            device: config.device.target().to_string(),
            backend: config.backend.name().into(),
            batches,
            rows: rows.axis_len(),
            micro_batch: schedule.batch.piece_rows,
            micro_batches: schedule.batch.pieces,
            serialized: schedule.batch.pieces > rows.count(),
            joins: schedule.batch.joins.clone(),
            reason: schedule.batch.reason.clone(),
            replicas: schedule.topology.replicas,
            pipelined: schedule.topology.pipelined,
            workers: lanes.count,
            steps: stages.iter().map(|stage| stage.steps).sum(),
            flops: stages.iter().fold(0, |sum, stage| sum.saturating_add(stage.flops)),
            stages,
            arena_bytes: most(Program::arena_bytes),
            arena_lower_bound_bytes: most(arena_lower_bound),
            scratch_bytes: most(Program::scratch_bytes),
            packed_weight_bytes: weight_bytes(|spec, _| !spec.stays_in_place()),
            in_place_weight_bytes: weight_bytes(|spec, _| spec.stays_in_place()),
            resident_weight_bytes: weight_bytes(|_, resident| resident),
            off_chip_weight_bytes: weight_bytes(|_, resident| !resident),
            streamed_bytes: largest
                .programs
                .iter()
                .fold(0, |sum, p| sum.saturating_add(loaded_bytes(p))),
            spilled_bytes: largest
                .programs
                .iter()
                .fold(0, |sum, p| sum.saturating_add(spilled_bytes(p))),
            rebuilt: None,
            cached: None,
            segments: None,
            ranks: ranks::of_inference(schedule, config),
            peak_bytes: schedule.peak_bytes(),
        }
    }

    /// Refuses a run that the memory could never hold with `outputs` bytes of outputs.
    pub(crate) fn check_host(
        &self,
        outputs: u64,
        lanes: Lanes,
        config: &Config,
    ) -> Result<(), Error> {
        let in_files = config.budget.keeps_weights_in_files();
        let weights = if in_files { self.resident_weight_bytes } else { self.packed_weight_bytes };
        let running =
            if config.is_offline() { 0 } else { outputs.saturating_add(lanes.host_bytes) };
        host::check_fits(running.saturating_add(weights as u64))
    }
}

/// A [`Plan`] in words.
pub trait Wording {
    fn batch_in_words(&self) -> String;

    /// What one run of a program takes.
    fn unit(&self) -> &'static str;

    /// Why the rows are split so, and what forced them to be joined.
    fn reason_in_words(&self) -> String;
}

impl Wording for Plan {
    fn batch_in_words(&self) -> String {
        let mut rows = counted(self.rows, "row", "rows");
        if !self.ranks.is_empty() {
            rows += " on this rank";
        }
        if self.batches > 1 {
            rows = format!("{} batches of {rows} each", self.batches);
        }
        match self.micro_batches {
            1 => format!("{rows}, all at once"),
            count => {
                let place = if self.serialized { " inside one program" } else { "" };
                format!("{rows}, as {count} micro-batches of up to {}{place}", self.micro_batch)
            }
        }
    }

    fn unit(&self) -> &'static str {
        if self.serialized { "batch" } else { "micro-batch" }
    }

    fn reason_in_words(&self) -> String {
        match &self.joins[..] {
            [] => self.reason.to_string(),
            [only] => format!("{}; joined since {only}", self.reason),
            [first, ..] => {
                format!("{}; {} joins, the first since {first}", self.reason, self.joins.len())
            }
        }
    }
}

impl Plan {
    pub(crate) fn warn_of_idle_devices(&self, schedule: &RunSchedule, config: &Config) {
        let (stages, devices) = (self.stages.len(), schedule.topology.devices);
        let micro_batches = schedule.batch.rows.count().saturating_mul(self.batches);
        let depth = micro_batches.div_ceil(self.replicas);
        if config.options.local_replicas() > micro_batches {
            tracing::warn!(
                "only {micro_batches} of {} replicas have work; give more rows, or lower `microBatchSize`",
                self.replicas
            );
        }
        let busy = self.ranks.iter().filter(|rank| rank.rows > 0).count();
        if busy < self.ranks.len() {
            tracing::warn!("only {busy} of {} ranks have rows; give more", self.ranks.len());
        }
        if config.options.enable_pipelining() && depth < stages {
            let mixes = matches!(self.reason, SplitReason::RowsMix(_)) || !self.joins.is_empty();
            let fix = match (mixes, self.serialized) {
                (true, _) => "the rows mix, unless you set `independentRows`",
                (_, true) => "pieces inside one program count as one",
                _ => "give more rows, or lower `microBatchSize`",
            };
            tracing::warn!(
                "the pipeline never fills: it has {stages} stages, and {} for each replica; {fix}",
                counted(depth, "micro-batch", "micro-batches")
            );
        }
        if let Some(idle) = (0..devices).find(|&n| self.stages.iter().all(|s| s.device != n)) {
            tracing::warn!("no node is placed on device {idle} of each replica's {devices}");
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |bytes: usize| ByteSize::new(bytes as u64);
        writeln!(f, "device   {}, backend {}", self.device, self.backend)?;
        for line in ranks_in_words(&self.ranks) {
            writeln!(f, "ranks    {line}")?;
        }
        for line in self.segments.iter().flat_map(segments_in_words) {
            writeln!(f, "segments {line}")?;
        }
        let reason = printable(&self.reason_in_words());
        writeln!(f, "batch    {}: {reason}", self.batch_in_words())?;
        let steps = |count| counted(count, "step", "steps");
        writeln!(f, "program  {}, {} for the batch", steps(self.steps), flops(self.flops))?;
        if self.replicas > 1 || self.stages.len() > 1 {
            let replicas = counted(self.replicas, "replica", "replicas");
            let stages = counted(self.stages.len(), "stage", "stages");
            writeln!(
                f,
                "layout   {replicas} of {stages}{}",
                if self.pipelined { ", pipelined" } else { "" }
            )?;
        }
        for (number, stage) in self.stages.iter().enumerate().filter(|_| self.stages.len() > 1) {
            let StagePlan { device, bytes, .. } = *stage;
            let (steps, flops, bytes) =
                (steps(stage.steps), flops(stage.flops), ByteSize::new(bytes));
            writeln!(
                f,
                "stage {number:<2} {steps}, {flops}; device {device}, which holds {bytes}"
            )?;
        }
        if self.off_chip_weight_bytes > 0 {
            writeln!(
                f,
                "weights  {} resident, {} off chip; each {} loads {}",
                bytes(self.resident_weight_bytes),
                bytes(self.off_chip_weight_bytes),
                self.unit(),
                ByteSize::new(self.streamed_bytes)
            )?;
        }
        if self.spilled_bytes > 0 {
            let spilled = ByteSize::new(self.spilled_bytes);
            writeln!(
                f,
                "spills   {spilled} of activations for each {}, to a temporary file",
                self.unit()
            )?;
        }
        if let Some(cached) = self.cached {
            writeln!(f, "cache    {}", if cached { "hit" } else { "miss" })?;
        }
        write!(
            f,
            "memory   peak {}; {}, arena {}; weights {} packed, {} in place",
            ByteSize::new(self.peak_bytes),
            counted(self.workers, "worker", "workers"),
            bytes(self.arena_bytes),
            bytes(self.packed_weight_bytes),
            bytes(self.in_place_weight_bytes)
        )
    }
}
