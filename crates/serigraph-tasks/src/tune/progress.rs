//! What a run of fine-tuning tells while it lasts, and at its end.

use std::fmt;

use serde_json::{Value, json};
use serigraph::{Outcome, TrainingPlan};
use serigraph_runtime::words::{counted, printable};

use super::{Decay, Goal, Schedule};

/// What has happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// The run is planned, and about to start.
    Planned(&'a Outline),
    /// It has taken a step.
    Step(Step),
    /// It has ended an epoch.
    Epoch(Epoch),
}

/// One update.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// From 1, through all the epochs.
    pub number: u64,
    /// Its epoch, from 1.
    pub epoch: u64,
    /// What it found.
    pub outcome: Outcome,
    /// The time that it took.
    pub milliseconds: f64,
}

/// One pass over the data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Epoch {
    /// From 1.
    pub number: u64,
    /// The number of its last step.
    pub step: u64,
    /// The mean of its steps.
    pub training: Score,
    /// That of the held-out rows at its end.
    pub held_out: Option<Score>,
}

/// How well a model does on some rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The mean loss.
    pub loss: f64,
    /// The share of right answers, where a loss has any.
    pub accuracy: Option<f64>,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuned {
    /// The epochs that it went through, which are fewer than planned if it stopped early.
    pub epochs: u64,
    /// The one whose weights were saved.
    pub saved_epoch: u64,
    /// That one's score on the held-out rows.
    pub held_out: Option<Score>,
}

/// The mean over batches, each by the targets that it has.
#[derive(Clone, Copy, Default)]
pub(super) struct Mean {
    loss: f64,
    hits: Option<f64>,
    count: f64,
}

impl Mean {
    pub(super) fn add(&mut self, outcome: &Outcome) {
        let count = outcome.count() as f64;
        if count > 0.0 {
            self.loss += outcome.loss() * count;
            self.hits = outcome.accuracy().map(|share| self.hits.unwrap_or(0.0) + share * count);
            self.count += count;
        }
    }

    pub(super) fn score(self) -> Score {
        Score { loss: self.loss / self.count, accuracy: self.hits.map(|hits| hits / self.count) }
    }
}

/// What a run will do. It displays as a short report.
#[derive(Clone, Debug)]
pub struct Outline {
    /// How its largest step runs.
    pub plan: TrainingPlan,
    /// The steps that a checkpoint had already taken.
    pub first_step: u64,
    pub(super) schedule: Schedule,
    pub(super) held_out: usize,
    /// What it learns from a table, and the labels of that.
    pub(super) goal: Option<(Goal, Vec<String>)>,
}

/// The labels that are named in the text.
const MOST_LISTED: usize = 20;

impl Outline {
    /// For data that is no table.
    #[doc(hidden)]
    pub fn new(plan: TrainingPlan, schedule: Schedule, held_out: usize, first_step: u64) -> Self {
        Self { plan, first_step, schedule, held_out, goal: None }
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> u64 {
        self.schedule.steps()
    }

    /// The epochs of the whole run.
    pub fn epochs(&self) -> u32 {
        self.schedule.epochs
    }

    /// The plan's indented JSON object, with the schedule and any task.
    pub fn to_json(&self) -> String {
        let (mut all, own) = (
            serde_json::from_str::<Value>(&self.plan.to_json()).unwrap_or_default(),
            self.schedule,
        );
        all["schedule"] = json!({
            "learning_rate": own.rate,
            "warmup": own.warmup,
            "decay": own.decay.name(),
            "epochs": own.epochs,
            "steps": own.steps(),
            "rows": own.rows,
            "held_out_rows": self.held_out,
        });
        if let Some((goal, labels)) = &self.goal {
            (all["task"], all["labels"]) = (goal.name().into(), labels.clone().into());
        }
        format!("{all:#}")
    }
}

impl fmt::Display for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((goal, labels)) = &self.goal {
            let named = labels.iter().take(MOST_LISTED).map(|it| printable(it));
            let more = labels
                .len()
                .checked_sub(MOST_LISTED + 1)
                .map(|more| format!("and {} more", more + 1));
            let named = Vec::from_iter(named.chain(more)).join(", ");
            writeln!(
                f,
                "Task        {}{}{named}",
                goal.name(),
                if labels.is_empty() { "" } else { ": " }
            )?;
        }
        let own @ Schedule { rows, warmup, decay, suits, .. } = self.schedule;
        let rises = (warmup > 0)
            .then(|| format!("rises over {}, then ", counted(warmup as usize, "step", "steps")));
        let falls = match decay {
            Decay::Constant => "stays",
            Decay::Linear => "falls to zero in a line",
            Decay::Cosine => "falls to zero as a cosine",
        };
        let suits = suits
            .map(|what| format!("; it suits {what}, and --lr sets another"))
            .unwrap_or_default();
        writeln!(
            f,
            "{}\nSchedule    the rate {}{falls}{suits}",
            self.plan,
            rises.unwrap_or_default()
        )?;
        let held = (self.held_out > 0).then(|| format!("; {} more are held out", self.held_out));
        let (each, all) = (own.steps_per_epoch(), own.steps());
        write!(
            f,
            "data     {rows} rows, {each} steps in each epoch, {all} in all{}",
            held.unwrap_or_default()
        )
    }
}
