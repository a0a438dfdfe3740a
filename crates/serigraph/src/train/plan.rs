//! How a training step runs, for people and for scripts.

use std::collections::HashSet;
use std::fmt;

use serde_json::json;
use serigraph_compiler::{arena_lower_bound, spilled_bytes};
use serigraph_core::TensorId;
use serigraph_options::{ByteSize, RecomputationType};
use serigraph_train::{Home, Variable, work_type};

use super::Trainer;
use super::planning::Planned;
use super::state::State;
use super::step::reduction;
use crate::cluster::{self, RankPlan};
use crate::words::{self, counted};

/// The shared weights that are named in the text.
const MOST_LISTED: usize = 12;

/// How a step on a batch of given shapes runs. It displays as a short report.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainingPlan {
    /// The rows of an update, over all replicas.
    pub rows: usize,
    /// The replicas, over all processes.
    pub replicas: usize,
    /// The rows of the largest micro-batch.
    pub micro_batch: usize,
    /// The micro-batches of the busiest replica.
    pub micro_batches: usize,
    /// How many of them are in progress at once.
    pub lanes: usize,
    /// Which activations the backward pass computes again.
    pub recomputation: RecomputationType,
    /// What the optimizer gets, as a multiple of the gradient of the batch's mean loss.
    pub gradient_scale: f64,
    /// What `memory` limits: the most that the host, or any one device, holds.
    pub peak_bytes: u64,
    /// The largest arena.
    pub arena_bytes: usize,
    /// The weights that train, in the order of their use.
    pub trained: Vec<TensorId>,
    /// Those of them that several nodes use, each with its number of uses.
    pub shared: Vec<(TensorId, usize)>,
    /// How many weights are left out because their gradient would have to pass a quantiser.
    pub before_quantizers: usize,
    /// What one replica keeps off chip of the weights, the accumulators and the optimizer's state.
    pub off_chip_bytes: [u64; 3],
    /// The bytes of activations that a micro-batch writes to a file.
    pub spilled_bytes: u64,
    /// The runs of the optimizer's program in each replica's update.
    pub updates: usize,
    /// The collectives of an update.
    pub collectives: usize,
    /// What each replica sends to the others in a step.
    pub sent_bytes: u64,
    /// Each rank's part, where there are several.
    pub ranks: Vec<RankPlan>,
    arena_lower_bound_bytes: usize,
    optimizer: String,
    elements: usize,
    frozen: usize,
    sharded: [usize; 2],
    /// The device, its memory and the operations of each stage of the largest micro-batch.
    stages: Vec<(usize, u64, u64)>,
    pipelined: bool,
    threads: usize,
    limit: Option<u64>,
    mix: Option<String>,
}

impl TrainingPlan {
    pub(super) fn new(planned: &Planned, trainer: &Trainer) -> Self {
        let Trainer { model, setup, recipe, optimizer, .. } = trainer;
        let (schedule, options) = (&planned.schedule, &setup.options);
        let (variables, replicas) = (&schedule.homes.variables, schedule.cut.shares.len());
        let stages = || schedule.routes[0].stages.iter();
        let programs =
            || schedule.routes.iter().flat_map(|own| &own.stages).map(|own| &own.program);

        let work = work_type(variables);
        let state_bytes = optimizer.state_types(options, work).iter().map(|own| own.size()).sum();
        let away = |home: fn(&Variable) -> Home, bytes: usize| -> u64 {
            let share = |own: &Variable| {
                own.info.elements().div_ceil(home(own).shared_by.map_or(1, |group| group.size))
            };
            variables
                .iter()
                .filter(|own| home(own).off_chip)
                .map(|own| (share(own) * bytes) as u64)
                .sum()
        };
        let frozen = schedule.homes.frozen_off_chip.iter();
        let frozen = frozen.filter_map(|name| Some(model.weights().get(name.as_str())?.info()));
        let weights =
            variables.iter().filter(|own| own.off_chip).map(|own| &own.info).chain(frozen);
        let sharded = |home: fn(&Variable) -> Home| {
            variables.iter().filter(|own| home(own).shared_by.is_some()).count()
        };

        let traffic = State::traffic(variables, optimizer, options, replicas);
        let exchanges = State::exchanges(variables, options, replicas, schedule.cut.rounds());
        let sent =
            exchanges.iter().map(|(group, bytes)| bytes.saturating_mul(group.size as u64 - 1));
        let names = HashSet::<_>::from_iter(variables.iter().map(|own| &own.name));
        let shared =
            recipe.trainable.iter().filter(|own| own.uses > 1 && names.contains(&own.name));
        let (each, last) = reduction(planned.factor, options);
        let footprint =
            |device: usize| schedule.footprints[device % schedule.footprints.len()].total();
        Self {
            rows: planned.rows,
            replicas,
            micro_batch: schedule.routes[0].rows,
            micro_batches: schedule.cut.rounds(),
            lanes: schedule.lanes,
            recomputation: schedule.method.recomputation,
            gradient_scale: (planned.factor as f64 * each * last).round(),
            peak_bytes: (0..schedule.footprints.len()).map(footprint).max().unwrap_or(0),
            arena_bytes: programs().map(|program| program.arena_bytes()).max().unwrap_or(0),
            trained: variables.iter().rev().map(|own| own.name.clone()).collect(),
            shared: shared.map(|own| (own.name.clone(), own.uses)).collect(),
            before_quantizers: recipe.before_quantizers,
            off_chip_bytes: [
                weights.map(|info| info.bytes() as u64).sum(),
                away(|own| own.accumulator, work.size()),
                away(|own| own.state, state_bytes),
            ],
            spilled_bytes: stages().map(|stage| spilled_bytes(&stage.program)).sum(),
            updates: traffic.updates,
            collectives: traffic.collectives,
            sent_bytes: sent.fold(0, u64::saturating_add),
            ranks: cluster::of_training(
                &schedule.cut.shares,
                schedule.topology.replicas,
                &exchanges,
            ),
            arena_lower_bound_bytes: programs()
                .map(|own| arena_lower_bound(own))
                .max()
                .unwrap_or(0),
            optimizer: optimizer.to_string(),
            elements: variables.iter().map(|own| own.info.elements()).sum(),
            frozen: recipe.trainable.len() - recipe.weights.len() - recipe.before_quantizers,
            sharded: [sharded(|own| own.accumulator), sharded(|own| own.state)],
            stages: stages()
                .map(|stage| {
                    let flops = stage.program.steps().iter().map(|step| step.flops);
                    (stage.device, footprint(stage.device), flops.fold(0, u64::saturating_add))
                })
                .collect(),
            pipelined: schedule.topology.pipelined,
            threads: schedule.threads,
            limit: setup.context().memory_limit,
            mix: planned.mix.as_ref().map(|mix| words::printable(&mix.to_string())),
        }
    }

    /// The plan as an indented JSON object. `docs/training-plans.md` lists the keys.
    pub fn to_json(&self) -> String {
        let stages = self.stages.iter();
        let stages = stages.map(
            |(device, bytes, flops)| json!({ "device": device, "bytes": bytes, "flops": flops }),
        );
        let shared = self.shared.iter().map(|(name, uses)| json!({ "name": name, "uses": uses }));
        let [weights, accumulators, state] = self.off_chip_bytes;
        let plan = json!({
            "rows": self.rows,
            "replicas": self.replicas,
            "micro_batch": self.micro_batch,
            "micro_batches": self.micro_batches,
            "lanes": self.lanes,
            "recomputation": self.recomputation.name(),
            "gradient_scale": self.gradient_scale,
            "peak_bytes": self.peak_bytes,
            "arena_bytes": self.arena_bytes,
            "arena_lower_bound_bytes": self.arena_lower_bound_bytes,
            "stages": Vec::from_iter(stages),
            "trained_weights": self.trained,
            "trained_elements": self.elements,
            "shared_weights": Vec::from_iter(shared),
            "weights_before_quantizers": self.before_quantizers,
            "off_chip_bytes": { "weights": weights, "accumulators": accumulators, "optimizer_state": state },
            "spilled_bytes": self.spilled_bytes,
            "updates": self.updates,
            "collectives": self.collectives,
            "sent_bytes": self.sent_bytes,
            "ranks": cluster::ranks_to_json(&self.ranks),
        });
        format!("{plan:#}")
    }
}

impl fmt::Display for TrainingPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        let mut line = |title: &str, text: String| lines.push(format!("{title:<12}{text}"));
        let trained = counted(self.trained.len(), "weight", "weights");
        line(
            "Training",
            format!("{trained} of {} elements, with {} frozen", self.elements, self.frozen),
        );
        if self.before_quantizers > 0 {
            let weights = counted(self.before_quantizers, "weight", "weights");
            let why = "before a quantiser, which no true gradient passes; train the float model";
            line("Left out", format!("{weights} {why}"));
        }
        line("Optimizer", self.optimizer.clone());
        if !self.shared.is_empty() {
            let named = self.shared.iter().take(MOST_LISTED);
            let named =
                named.map(|(name, uses)| format!("{} ({uses} uses)", words::name(name.as_str())));
            let more = self.shared.len().checked_sub(MOST_LISTED + 1);
            let all =
                Vec::from_iter(named.chain(more.map(|more| format!("and {} more", more + 1))));
            line("Shared", format!("{}; each trains as one weight, unless untied", all.join(", ")));
        }
        line(
            "Batch",
            format!(
                "{}: {} × {} of up to {}, {} at once on {}",
                counted(self.rows, "row", "rows"),
                counted(self.replicas, "replica", "replicas"),
                counted(self.micro_batches, "micro-batch", "micro-batches"),
                counted(self.micro_batch, "row", "rows"),
                self.lanes,
                counted(self.threads, "thread", "threads"),
            ),
        );
        if let Some(mix) = &self.mix {
            line("Rows mix", format!("{mix}, so only the options split the batch"));
        }
        line("Gradient", format!("{} × that of the mean loss", self.gradient_scale));
        if self.stages.len() > 1 {
            let devices = Vec::from_iter(self.stages.iter().map(|stage| stage.0.to_string()));
            let how = if self.pipelined { "pipelined" } else { "in turn" };
            line("Stages", format!("on devices {}, {how}", devices.join(", ")));
        }
        line("Recompute", self.recomputation.name().into());
        let limit =
            self.limit.map(|limit| format!(" of {}", ByteSize::new(limit))).unwrap_or_default();
        let [peak, arena] = [self.peak_bytes, self.arena_bytes as u64].map(ByteSize::new);
        line("Memory", format!("{peak}{limit}, with arenas of {arena}"));
        let kinds = ["weights", "accumulators", "optimizer state", "activations"];
        let away = self.off_chip_bytes.into_iter().chain([self.spilled_bytes]).zip(kinds);
        let away = away
            .filter(|own| own.0 > 0)
            .map(|(bytes, kind)| format!("{kind} {}", ByteSize::new(bytes)));
        let away = Vec::from_iter(away);
        if !away.is_empty() {
            line("Off chip", away.join(", "));
        }
        let [accumulators, states] = self.sharded;
        if states > 0 {
            line(
                "Sharded",
                format!("the optimizer state of {states} weights, and {accumulators} accumulators"),
            );
        }
        if self.replicas > 1 {
            let collectives = counted(self.collectives, "collective", "collectives");
            line(
                "Traffic",
                format!(
                    "each replica sends {} in a step; an update has {collectives}",
                    ByteSize::new(self.sent_bytes)
                ),
            );
        }
        cluster::ranks_in_words(&self.ranks).into_iter().for_each(|text| line("Ranks", text));
        f.write_str(&lines.join("\n"))
    }
}
