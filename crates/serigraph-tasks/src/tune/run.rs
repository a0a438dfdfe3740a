//! Takes a trainer through the epochs of some data.

use std::ops::ControlFlow;
use std::time::Instant;

use serigraph::{Error, Loss, Outcome, Trainer};

use super::progress::Mean;
use super::{Checkpoints, Epoch, Outline, Progress, Score, Step, Tuned, Tuning};
use crate::TaskError;

/// Which rows are meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// Those that are trained on.
    Training,
    /// Those that are only scored.
    HeldOut,
}

/// Data that is read a batch at a time. The rows of each part count from 0.
pub trait Examples {
    /// A step on `rows`, or unless it `learns` an evaluation.
    fn take(
        &mut self,
        trainer: &mut Trainer,
        part: Part,
        rows: &[usize],
        learns: bool,
    ) -> Result<Outcome, TaskError>;

    /// What is wrong with the `rows` that it took last, if their loss is not finite for that.
    fn flaw(&self, _rows: &[usize]) -> Option<String> {
        None
    }

    /// Whether the held-out rows have another shape, which may not fit the memory.
    fn has_other_shapes(&self) -> bool {
        false
    }
}

/// The loss of `rows`, unless it is refused for not being finite.
fn evaluate(
    examples: &mut dyn Examples,
    trainer: &mut Trainer,
    part: Part,
    rows: &[usize],
) -> Result<Option<Outcome>, TaskError> {
    match examples.take(trainer, part, rows, false) {
        Err(TaskError::Session(Error::Diverged { .. })) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The score of all the `rows` of a `part`, a `batch` at a time.
pub(super) fn score(
    examples: &mut dyn Examples,
    trainer: &mut Trainer,
    part: Part,
    [rows, batch]: [usize; 2],
) -> Result<Score, TaskError> {
    let mut mean = Mean::default();
    for first in (0..rows).step_by(batch) {
        match evaluate(
            examples,
            trainer,
            part,
            &Vec::from_iter(first..rows.min(first.saturating_add(batch))),
        )? {
            Some(outcome) => mean.add(&outcome),
            None => return Ok(Mean::default().score()),
        }
    }
    Ok(mean.score())
}

/// A run that is planned.
#[allow(missing_docs, reason = "it is only for the front ends")]
pub struct Run<'r, 'a> {
    pub trainer: &'r mut Trainer,
    pub examples: &'r mut dyn Examples,
    pub outline: &'r Outline,
    pub tuning: &'r Tuning,
    pub checkpoints: Checkpoints<'a>,
    pub report: &'r mut dyn FnMut(Progress<'_>) -> ControlFlow<()>,
}

impl Run<'_, '_> {
    /// Takes the steps that are left, sees that the last weights work, and leaves the trainer with those
    /// that are to be saved.
    pub fn all(mut self) -> Result<Tuned, TaskError> {
        let (schedule, first, held_out) =
            (self.outline.schedule, self.trainer.steps(), self.outline.held_out);
        self.tuning.check_patience(held_out)?;
        if held_out == 0 {
            self.checkpoints.best.found = None;
        }
        self.tell(Progress::Planned(self.outline))?;
        if schedule.warmup > schedule.steps() {
            let (warmup, steps) = (schedule.warmup, schedule.steps());
            tracing::warn!(
                "the warm-up has {warmup} steps and the run only {steps}, so the rate is never reached"
            );
        }
        self.checkpoints.tidy();
        let (mut mean, mut last) = (Mean::default(), None);
        while self.trainer.steps() < schedule.steps() && !self.is_stale() {
            let step = self.trainer.steps();
            mean.add(&self.step(step)?);
            if step == first && self.examples.has_other_shapes() {
                let rows = Vec::from_iter(0..held_out.min(schedule.batch));
                evaluate(self.examples, self.trainer, Part::HeldOut, &rows)?;
            }
            if schedule.ends_epoch(step) {
                last = self.end_epoch(step, std::mem::take(&mut mean).score())?;
            }
            let every = self.tuning.checkpoint_every;
            if schedule.ends_epoch(step)
                || every.is_some_and(|it| (step + 1).is_multiple_of(it.get() as u64))
            {
                let written = self.checkpoints.write(self.trainer);
                written.map_err(|error| self.checkpoints.stop(error.to_string()))?;
            }
        }
        let steps = self.trainer.steps();
        if steps == first {
            tracing::info!("the checkpoint has {first} steps, so none is left to take");
        } else if !evaluate(self.examples, self.trainer, Part::Training, &schedule.rows(steps - 1))?
            .is_some_and(|last| last.loss().is_finite())
        {
            let cause = "the loss is not finite after the last step; lower the learning rate, or clip the gradients";
            return Err(self.checkpoints.stop(cause.into()));
        }
        self.checkpoints.approve()?;
        let best = self.checkpoints.best.found.filter(|_| !self.tuning.keep_last);
        if best.is_some() && self.checkpoints.writes {
            self.checkpoints.best.restore(self.trainer)?;
        }
        let (saved, held_out) = best.map_or((steps, last), |(steps, score)| (steps, Some(score)));
        Ok(Tuned { epochs: schedule.epoch(steps), saved_epoch: schedule.epoch(saved), held_out })
    }

    fn tell(&mut self, progress: Progress<'_>) -> Result<(), TaskError> {
        (self.report)(progress).continue_value().ok_or(Error::Cancelled.into())
    }

    /// Whether the best epoch is so long ago that training stops.
    fn is_stale(&self) -> bool {
        let since = self
            .checkpoints
            .best
            .found
            .map(|(steps, _)| self.outline.schedule.epoch(self.trainer.steps() - steps));
        since
            .zip(self.tuning.patience)
            .is_some_and(|(since, patience)| since >= patience.get() as u64)
    }

    fn step(&mut self, step: u64) -> Result<Outcome, TaskError> {
        let (schedule, start) = (self.outline.schedule, Instant::now());
        let rows = schedule.rows(step);
        self.trainer.set_learning_rate(schedule.learning_rate(step))?;
        match self.examples.take(self.trainer, Part::Training, &rows, true) {
            Ok(outcome) => {
                let (epoch, milliseconds) =
                    (schedule.epoch(step) + 1, start.elapsed().as_secs_f64() * 1e3);
                self.checkpoints.approve()?;
                self.tell(Progress::Step(Step { number: step + 1, epoch, outcome, milliseconds }))
                    .and(Ok(outcome))
            }
            Err(TaskError::Session(error @ Error::Diverged { .. })) => {
                let Some(flaw) = self.examples.flaw(&rows) else {
                    return Err(self.checkpoints.stop(error.to_string()));
                };
                // The weights are not at fault.
                self.checkpoints.approve()?;
                Err(self.checkpoints.stop(format!(
                    "the loss of step {} is not finite, since {flaw}; correct the data",
                    step + 1
                )))
            }
            Err(error) => self.checkpoints.approve().and(Err(error)),
        }
    }

    /// Scores the held-out rows after `step`, and keeps the weights if they are the best.
    fn end_epoch(&mut self, step: u64, training: Score) -> Result<Option<Score>, TaskError> {
        let Outline { schedule, held_out, ref plan, .. } = *self.outline;
        let sizes = [held_out, schedule.batch];
        let held_out = (held_out > 0)
            .then(|| score(self.examples, self.trainer, Part::HeldOut, sizes))
            .transpose()?;
        self.tell(Progress::Epoch(Epoch {
            number: schedule.epoch(step) + 1,
            step: step + 1,
            training,
            held_out,
        }))?;
        // A classifier's loss often rises while its answers still get better.
        let (best, by_accuracy) = (&mut self.checkpoints.best, plan.loss == Loss::CrossEntropy);
        let is_best = held_out.is_some_and(|score| best.offer(step + 1, score, by_accuracy));
        if is_best && !self.tuning.keep_last && (step + 1 < schedule.steps() || !best.is_passing())
        {
            let written = self.trainer.checkpoint(best.path()?, &Default::default());
            written.map_err(|error| self.checkpoints.stop(error.to_string()))?;
        }
        Ok(held_out)
    }
}
