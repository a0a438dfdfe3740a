//! Scores a model on a table, without training.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;

use serde_json::{Value, json};

use super::job::{Job, own_labels};
use super::labels::{names, number};
use super::run::score;
use super::table::Rows;
use super::{Columns, Goal, HeldOut, Part, Tuning};
use crate::encode::model::FILES;
use crate::logits::log_sum_exp;
use crate::survey::Purpose;
use crate::{Answer, Loader, TaskError};

/// The texts that a classifier is given at once.
const WINDOW: usize = 256;

/// How well a model does on a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// What it was scored on.
    pub goal: Goal,
    /// The rows of that.
    pub rows: usize,
    /// The mean loss. For a number to predict, it is the mean squared error.
    pub loss: f64,
    /// The share of right labels, of pairs that are nearest in their batch of 32, or of right next tokens.
    pub accuracy: Option<f64>,
    /// That of a language model.
    pub perplexity: Option<f64>,
    /// For each of a classifier's labels.
    pub classes: Vec<ClassScore>,
}

/// How well a classifier finds one label.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// Its name.
    pub label: String,
    /// The rows that have it.
    pub rows: usize,
    /// The share of those that were given it which have it.
    pub precision: f64,
    /// The share of those that have it which were given it.
    pub recall: f64,
    /// The harmonic mean of the two.
    pub f1: f64,
}

impl Evaluation {
    /// As an indented JSON object, whose keys are its fields' names. `task` has the goal.
    pub fn to_json(&self) -> String {
        let class = |it: &ClassScore| json!({"label": it.label, "rows": it.rows, "precision": it.precision, "recall": it.recall, "f1": it.f1});
        let Self { goal, rows, loss, accuracy, perplexity, classes } = self;
        let classes = Value::from_iter(classes.iter().map(class));
        let all = json!({
            "task": goal.name(), "rows": rows, "loss": loss, "accuracy": accuracy, "perplexity": perplexity, "classes": classes,
        });
        format!("{all:#}")
    }
}

/// What a classifier's answers add up to.
struct Tally {
    goal: Goal,
    rows: usize,
    loss: f64,
    hits: f64,
    /// For each label: the rows that have it, those that were given it, and those of both.
    counts: Vec<[usize; 3]>,
}

impl Tally {
    /// `target` has what each of the `answer`'s logits should come to.
    fn add(&mut self, answer: &Answer, target: &[f32]) {
        let (logits, best, share) = (&answer.values, answer.best(), (target.len() as f64).recip());
        let total = log_sum_exp(logits);
        self.rows += 1;
        for (at, (&logit, &wanted)) in logits.iter().zip(target).enumerate() {
            let (has, is_given) =
                (wanted > 0.5, if self.goal == Goal::Classify { at == best } else { logit > 0.0 });
            let (loss, hit) = match self.goal {
                Goal::Classify => (f64::from(wanted * (total - logit)), f64::from(has && is_given)),
                Goal::Regress => (f64::from(logit - wanted).powi(2) * share, 0.0),
                _ => (
                    f64::from(log_sum_exp(&[0.0, logit]) - logit * wanted) * share,
                    f64::from(has == is_given) * share,
                ),
            };
            (self.loss, self.hits) = (self.loss + loss, self.hits + hit);
            self.counts[at]
                .iter_mut()
                .zip([has, is_given, has && is_given])
                .for_each(|(all, own)| *all += usize::from(own));
        }
    }

    fn finish(self, labels: Vec<String>) -> Evaluation {
        let Self { goal, rows, loss, hits, counts } = self;
        let share = |part: usize, all: usize| part as f64 / all.max(1) as f64;
        let class = |(label, [rows, given, both]): (String, [usize; 3])| ClassScore {
            label,
            rows,
            precision: share(both, given),
            recall: share(both, rows),
            f1: share(2 * both, rows + given),
        };
        let classes =
            labels.into_iter().zip(counts).filter(|_| goal != Goal::Regress).map(class).collect();
        let accuracy = (goal != Goal::Regress).then(|| hits / rows as f64);
        Evaluation { goal, rows, loss: loss / rows as f64, accuracy, perplexity: None, classes }
    }
}

/// What a classifier of this `goal`, whose labels have these `positions`, should give for a `field`.
fn target(
    field: Option<Value>,
    goal: Goal,
    positions: &HashMap<&String, usize>,
    count: usize,
) -> Result<Vec<f32>, String> {
    let (names, mut target) =
        (names(field, goal == Goal::MultiLabel && count > 1)?, vec![0.0; count]);
    if goal == Goal::Classify && names.len() != 1 {
        return Err("it does not have exactly one label; correct it".into());
    }
    for name in names {
        let chance = number(&name)
            .filter(|it| goal == Goal::Regress || count == 1 && (0.0..=1.0).contains(it));
        // Tables often have a label's position in place of its name.
        let by_number = name
            .parse()
            .ok()
            .filter(|&at| at < count && positions.keys().all(|it| it.parse::<usize>().is_err()));
        match (chance, positions.get(&name).copied().or(by_number)) {
            (Some(value), _) => target[0] = value as f32,
            (None, Some(at)) if goal != Goal::Regress => target[at] = 1.0,
            _ => {
                return Err(format!(
                    "the model cannot give its label `{}`; correct it",
                    name.escape_debug()
                ));
            }
        }
    }
    Ok(target)
}

impl Loader {
    /// Scores the model of `folder` on the table `data`, which is one that [`tune`](Self::tune) would take.
    pub fn evaluate(
        &self,
        folder: impl AsRef<Path>,
        data: impl AsRef<Path>,
        columns: &Columns,
    ) -> Result<Evaluation, TaskError> {
        let (folder, data) = (folder.as_ref(), data.as_ref());
        let survey = self.survey(folder)?;
        if survey.purpose == Purpose::Classify {
            return self.evaluate_classifier(folder, data, columns);
        }
        let goal = if survey.purpose == Purpose::Embed { Goal::Embed } else { Goal::Generate };
        if goal == Goal::Embed && Rows::open(data, columns).is_ok_and(|it| !it.has_pairs()) {
            return Err(self.folder(folder)?.unsuited(
                "be scored on this table",
                "it is an embedder, and the table has no pairs; train a classifier from it first",
            ));
        }
        // New adapters change nothing, and leave a trainer next to no state.
        let (held_out, lora) = (Some(HeldOut::Share(0.0)), NonZeroUsize::new(1));
        let tuning = Tuning {
            goal: Some(goal),
            columns: columns.clone(),
            held_out,
            lora,
            ..Tuning::default()
        };
        let (mut job, model) = Job::new(self, folder, survey, data, &tuning)?;
        let (mut trainer, sizes @ [rows, _]) =
            (job.planned(model)?.0, [job.data.training_rows(), job.batch()]);
        let own = score(&mut job.data, &mut trainer, Part::Training, sizes)?;
        let perplexity = (goal == Goal::Generate).then(|| own.loss.exp());
        Ok(Evaluation {
            goal,
            rows,
            loss: own.loss,
            accuracy: own.accuracy,
            perplexity,
            classes: Vec::new(),
        })
    }

    fn evaluate_classifier(
        &self,
        folder: &Path,
        data: &Path,
        columns: &Columns,
    ) -> Result<Evaluation, TaskError> {
        let mut rows = Rows::open(data, columns)?;
        if !rows.has_labels() {
            return Err(rows
                .refusal("it has no column `label`; name that of the labels with --label-column"));
        }
        let classifier = self.classifier(folder)?;
        let (goal, labels) =
            own_labels(&self.folder(folder)?.config(&FILES)?, classifier.labels().len())?;
        let positions = HashMap::from_iter(labels.iter().zip(0..));
        let mut tally =
            Tally { goal, rows: 0, loss: 0.0, hits: 0.0, counts: vec![[0; 3]; labels.len()] };
        let (mut texts, mut targets, mut cut) = (Vec::new(), Vec::new(), 0);
        loop {
            let row = rows.next()?;
            if row.is_none() || texts.len() * labels.len().max(WINDOW) >= WINDOW * WINDOW {
                let answers = classifier.answer(&std::mem::take(&mut texts))?;
                cut += answers.iter().filter(|it| it.is_cut).count();
                answers
                    .iter()
                    .zip(targets.drain(..))
                    .for_each(|(answer, own): (_, Vec<f32>)| tally.add(answer, &own));
            }
            let Some(row) = row else { break };
            targets.push(
                target(row.label, goal, &positions, labels.len())
                    .map_err(|cause| rows.table.refusal(cause))?,
            );
            let pair = row.pair.map(|it| rows.text(it)).transpose()?;
            let mut text = classifier.read(&rows.text(row.text)?, pair.as_deref())?;
            text.is_raw = true;
            texts.push(text);
        }
        if cut > 0 {
            tracing::warn!("{cut} of the rows were cut at {} tokens", classifier.context());
        }
        Ok(tally.finish(labels))
    }
}
