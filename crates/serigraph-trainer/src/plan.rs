//! How a training step runs, for people and for scripts.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde_json::json;
use serigraph_compiler::{arena_lower_bound, spilled_bytes};
use serigraph_core::TensorId;
use serigraph_onnx::{Reason, Tie};
use serigraph_options::{ByteSize, RecomputationType};
use serigraph_runtime::plan::{self as ranks, RankPlan};
use serigraph_runtime::words::{self, counted};
use serigraph_train::{Classes, Home, Loss, Variable, work_type};

use super::batch::Batch;
use super::planning::Planned;
use super::state::State;
use super::step::reduction;
use super::{LeftAlone, Trainer};

/// The weights that are named in a line of the text.
const MOST_LISTED: usize = 12;

fn listed(names: impl ExactSizeIterator<Item = String>) -> String {
    let more =
        names.len().checked_sub(MOST_LISTED + 1).map(|more| format!("and {} more", more + 1));
    Vec::from_iter(names.take(MOST_LISTED).chain(more)).join(", ")
}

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
    /// The copies of those, which are kept equal to them.
    pub tied: Vec<Tie>,
    /// The running statistics that each step updates.
    pub statistics: Vec<TensorId>,
    /// Every other stored float tensor that the model uses, with why it does not train.
    pub left_alone: Vec<LeftAlone>,
    /// The loss, which is binary where cross-entropy meets a sigmoid and a target of its shape.
    pub loss: Loss,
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
    /// Where padding is skipped, the most tokens of a bin. Micro-batches are then counted in bins.
    pub bin_tokens: Option<usize>,
    arena_lower_bound_bytes: usize,
    optimizer: String,
    elements: usize,
    frozen: usize,
    /// What becomes of a final sigmoid that the loss looks behind.
    sigmoid: Option<&'static str>,
    sharded: [usize; 2],
    /// The device, its memory and the operations of each stage of the largest micro-batch.
    stages: Vec<(usize, u64, u64)>,
    pipelined: bool,
    threads: usize,
    limit: Option<u64>,
    mix: Option<String>,
}

impl TrainingPlan {
    pub(super) fn new(planned: &Planned, batch: &Batch<'_>, trainer: &Trainer) -> Self {
        let Trainer { model, config, recipe, optimizer, .. } = trainer;
        let (schedule, options) = (&planned.schedule, &config.options);
        let (variables, replicas) =
            (&schedule.batch.homes.variables, schedule.batch.cut.shares.len());
        let stages = || schedule.routes[0].split.stages.iter().zip(&schedule.routes[0].programs);
        let programs = || schedule.programs().map(|(_, program)| program);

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
        let frozen = schedule.batch.homes.frozen_off_chip.iter();
        let frozen = frozen.filter_map(|name| Some(model.weights().get(name.as_str())?.info()));
        let weights =
            variables.iter().filter(|own| own.off_chip).map(|own| &own.info).chain(frozen);
        let sharded = |home: fn(&Variable) -> Home| {
            variables.iter().filter(|own| home(own).shared_by.is_some()).count()
        };

        let traffic = State::traffic(variables, optimizer, options, replicas);
        let exchanges = State::exchanges(variables, options, replicas, schedule.batch.cut.rounds());
        let sent =
            exchanges.iter().map(|(group, bytes)| bytes.saturating_mul(group.size as u64 - 1));
        let names = HashSet::<_>::from_iter(variables.iter().map(|own| &own.name));
        let shared = recipe.catalog.weights.iter();
        let shared = shared.filter(|own| own.uses > 1 && names.contains(&own.name));
        let statistics = Vec::from_iter(recipe.statistics().iter().map(|own| own.weight.clone()));
        let (tied, unreached): (Vec<_>, Vec<_>) =
            recipe.choice.ties.iter().cloned().partition(|tie| names.contains(&tie.original));
        let unreached = unreached.iter().map(|tie| &tie.copy);
        let unreached =
            recipe.choice.weights.iter().filter(|own| !names.contains(own)).chain(unreached);
        let unreached =
            unreached.map(|name| LeftAlone { name: name.clone(), reason: Reason::Unreached });
        let left_alone = recipe.choice.left_alone.iter().cloned().chain(unreached);
        let left_alone = left_alone.filter(|own| !statistics.contains(&own.name)).collect();
        let (each, last) = reduction(planned.factor, options);
        let footprint =
            |device: usize| schedule.footprints[device % schedule.footprints.len()].total();
        Self {
            rows: batch.given_rows(),
            bin_tokens: batch.packing.as_ref().map(|it| it.bins.shape.tokens),
            replicas,
            micro_batch: schedule.routes[0].rows,
            micro_batches: schedule.batch.cut.rounds(),
            lanes: schedule.workforce.lanes,
            recomputation: schedule.batch.method.recomputation,
            gradient_scale: (planned.factor as f64 * each * last).round(),
            peak_bytes: (0..schedule.footprints.len()).map(footprint).max().unwrap_or(0),
            arena_bytes: programs().map(|program| program.arena_bytes()).max().unwrap_or(0),
            trained: variables.iter().rev().map(|own| own.name.clone()).collect(),
            shared: shared.map(|own| (own.name.clone(), own.uses)).collect(),
            tied,
            statistics,
            left_alone,
            loss: match planned.classes {
                Some(Classes::Binary) => Loss::BinaryCrossEntropy,
                _ => recipe.loss,
            },
            sigmoid: planned.softmax_axis.map(|_| match model.has_new_sigmoid() {
                true => "which the new head gives up for a softmax",
                false => "which stays",
            }),
            before_quantizers: recipe.choice.count(Reason::BeforeQuantizer),
            off_chip_bytes: [
                weights.map(|info| info.bytes() as u64).sum(),
                away(|own| own.accumulator, work.size()),
                away(|own| own.state, state_bytes),
            ],
            spilled_bytes: stages().map(|(_, program)| spilled_bytes(program)).sum(),
            updates: traffic.updates,
            collectives: traffic.collectives,
            sent_bytes: sent.fold(0, u64::saturating_add),
            ranks: ranks::of_training(
                &schedule.batch.cut.shares,
                schedule.topology.replicas,
                &exchanges,
            ),
            arena_lower_bound_bytes: programs()
                .map(|own| arena_lower_bound(own))
                .max()
                .unwrap_or(0),
            optimizer: optimizer.to_string(),
            elements: variables.iter().map(|own| own.info.elements()).sum(),
            frozen: recipe.choice.count(Reason::Frozen),
            sharded: [sharded(|own| own.accumulator), sharded(|own| own.state)],
            stages: stages()
                .map(|(stage, program)| {
                    let flops = program.steps().iter().map(|step| step.flops);
                    (stage.device, footprint(stage.device), flops.fold(0, u64::saturating_add))
                })
                .collect(),
            pipelined: schedule.topology.pipelined,
            threads: schedule.workforce.threads,
            limit: config.context().memory_limit,
            mix: planned.mix.as_ref().map(|mix| words::printable(&mix.to_string())),
        }
    }

    fn loss_name(&self) -> &'static str {
        match self.loss {
            Loss::CrossEntropy => "cross-entropy",
            Loss::BinaryCrossEntropy => "binary-cross-entropy",
            Loss::MeanSquaredError => "mse",
            Loss::L1 => "l1",
            Loss::NextToken => "next-token",
            Loss::InBatchNegatives => "in-batch-negatives",
            _ => "model",
        }
    }

    /// A line for each reason why tensors are left alone, but for those that other lines count.
    fn left_alone_in_words(&self) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        // Beside adapters all is meant to stay, and so is a new head's own constant.
        let has_adapters = self.trained.iter().any(|name| name.as_str().contains(".lora_"));
        for LeftAlone { name, reason } in self.left_alone.iter().filter(|_| !has_adapters) {
            if !matches!(reason, Reason::Frozen | Reason::BeforeQuantizer)
                && name.as_str() != "head.least_count"
            {
                groups.entry(reason).or_default().push(name.as_str());
            }
        }
        let can_add = groups.keys().any(|reason| **reason != Reason::Unreached);
        let lines = groups.into_iter().map(|(reason, names)| {
            format!("{}: {reason}", listed(names.into_iter().map(words::name)))
        });
        lines.chain(can_add.then(|| "`--also-train NAME` adds one".into())).collect()
    }

    /// The plan as an indented JSON object. `docs/reference/training-plans.md` lists the keys.
    pub fn to_json(&self) -> String {
        let stages = self.stages.iter();
        let stages = stages.map(
            |(device, bytes, flops)| json!({ "device": device, "bytes": bytes, "flops": flops }),
        );
        let shared = self.shared.iter().map(|(name, uses)| json!({ "name": name, "uses": uses }));
        let tied = self.tied.iter().map(
            |tie| json!({ "name": tie.original, "copy": tie.copy, "transposed": tie.transposed }),
        );
        let left_alone = self.left_alone.iter().map(|LeftAlone { name, reason }| {
            json!({ "name": name, "reason": reason.key(), "why": reason.to_string() })
        });
        let [weights, accumulators, state] = self.off_chip_bytes;
        let plan = json!({
            "rows": self.rows,
            "replicas": self.replicas,
            "micro_batch": self.micro_batch,
            "micro_batches": self.micro_batches,
            "bin_tokens": self.bin_tokens,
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
            "tied_weights": Vec::from_iter(tied),
            "updated_statistics": self.statistics,
            "left_alone": Vec::from_iter(left_alone),
            "loss": self.loss_name(),
            "weights_before_quantizers": self.before_quantizers,
            "off_chip_bytes": { "weights": weights, "accumulators": accumulators, "optimizer_state": state },
            "spilled_bytes": self.spilled_bytes,
            "updates": self.updates,
            "collectives": self.collectives,
            "sent_bytes": self.sent_bytes,
            "ranks": ranks::ranks_to_json(&self.ranks),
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
        for (at, text) in self.left_alone_in_words().into_iter().enumerate() {
            line(if at == 0 { "Left alone" } else { "" }, text);
        }
        if !self.statistics.is_empty() {
            let count = self.statistics.len();
            line(
                "Statistics",
                format!("{count} follow the batches', and the trained model uses them"),
            );
        }
        let behind = self.sigmoid.map(|fate| format!(" of the scores before the sigmoid, {fate}"));
        line("Loss", format!("{}{}", self.loss_name(), behind.unwrap_or_default()));
        line("Optimizer", self.optimizer.clone());
        if !self.shared.is_empty() {
            let named = self.shared.iter();
            let named =
                named.map(|(name, uses)| format!("{} ({uses} uses)", words::name(name.as_str())));
            line("Shared", format!("{}; each trains as one weight, unless untied", listed(named)));
        }
        if !self.tied.is_empty() {
            let named = self.tied.iter().map(|Tie { original, copy, transposed, .. }| {
                let [original, copy] = [original, copy].map(|name| words::name(name.as_str()));
                format!("{copy} is {original}{}", if *transposed { " transposed" } else { "" })
            });
            line(
                "Tied",
                format!("{}; each pair trains as one weight, unless untied", listed(named)),
            );
        }
        line(
            "Batch",
            format!(
                "{}: {} × {} of up to {}, {} at once on {}",
                counted(self.rows, "row", "rows"),
                counted(self.replicas, "replica", "replicas"),
                counted(self.micro_batches, "micro-batch", "micro-batches"),
                self.bin_tokens.map_or(counted(self.micro_batch, "row", "rows"), |tokens| {
                    format!("{} tokens", self.micro_batch * tokens)
                }),
                self.lanes,
                counted(self.threads, "thread", "threads"),
            ),
        );
        if self.bin_tokens.is_some() {
            line(
                "Padding",
                "is skipped, so a batch of shorter rows has fewer micro-batches".into(),
            );
        }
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
        ranks::ranks_in_words(&self.ranks).into_iter().for_each(|text| line("Ranks", text));
        f.write_str(&lines.join("\n"))
    }
}
