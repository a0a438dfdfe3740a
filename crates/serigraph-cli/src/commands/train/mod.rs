//! `serigraph train`, and `serigraph plan` for training.

mod checkpoints;
mod data;
mod job;
mod notes;
mod order;
mod report;
mod schedule;
mod target;

use std::io::Write;

use serigraph::graph::Weights;
use serigraph::{Cluster, Error, Outcome, Trainer};
use serigraph_cluster::Ranks;

use self::checkpoints::Checkpoints;
use self::data::{Batch, Data, Subset};
use self::job::{Course, Opened};
use self::report::{Mean, Report};
use super::timed;
use crate::args::{PlanArgs, TrainArgs, Training};
use crate::error::CliError;
use crate::files;
use crate::ranks::Peaks;

pub(super) fn plan(
    args: &PlanArgs,
    flags: &Training,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let opened = Opened::new(&args.model, flags)?;
    let course = opened.course(true)?;
    let plan = course.plan(&mut opened.into_trainer(Some(&course), false, cluster)?)?;
    let text = if args.json { plan.to_json() } else { plan.to_string() };
    Ok(writeln!(out, "{}", text.trim_end())?)
}

pub(crate) fn train(
    args: &TrainArgs,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let flags = &args.training;
    let opened = Opened::new(&args.model, flags)?;
    let course = (flags.epochs > 0).then(|| opened.course(false)).transpose()?;
    Ranks::of(cluster).confirm(course.iter().flat_map(Course::facts))?;
    let mut sources = opened.files().to_vec();
    sources.extend(course.iter().flat_map(Course::files));
    let writes = cluster.rank() == 0;
    if writes {
        files::stage(&args.output, &sources)?;
    }
    let mut checkpoints = Checkpoints::new(flags, &args.output, &sources, writes)?;
    let budgeted = opened.is_budgeted();
    if course.is_none() && flags.resume.is_none() {
        if writes {
            opened.model.save(&args.output, &Weights::new()).map_err(Error::from)?;
        }
        let peaks = Peaks::measure(cluster)?;
        return Ok(Report::new(out, args.json, 0).finish(&args.output, &peaks, budgeted)?);
    }

    let mut trainer = opened.into_trainer(course.as_ref(), args.json, cluster)?;
    checkpoints.resume(&mut trainer, course.as_ref())?;
    Ranks::of(cluster)
        .confirm([("the step to resume from".into(), trainer.steps().to_string())])?;
    let mut report = Report::new(out, args.json, trainer.steps());
    if let Some(course) = &course {
        report.start(&course.plan(&mut trainer)?, course.schedule);
        checkpoints.tidy();
        let batch = Batch::default();
        Run { trainer: &mut trainer, course, checkpoints, batch, report: &mut report }.all()?;
    }
    trainer.save(&args.output)?;
    Ok(report.finish(&args.output, &Peaks::measure(cluster)?, budgeted)?)
}

struct Run<'r, 'a, W> {
    trainer: &'r mut Trainer,
    course: &'r Course<'a>,
    checkpoints: Checkpoints<'a>,
    batch: Batch,
    report: &'r mut Report<W>,
}

impl<W: Write> Run<'_, '_, W> {
    /// Takes the steps that are left, and sees that the last weights work.
    fn all(mut self) -> Result<(), CliError> {
        let (schedule, data) = (self.course.schedule, &self.course.data);
        let steps = self.trainer.steps()..schedule.steps();
        if steps.is_empty() {
            tracing::info!("the checkpoint has {} steps, so none is left to take", steps.start);
            return Ok(());
        }
        for step in steps.clone() {
            self.step(step)?;
            if step == steps.start {
                self.try_held_out()?;
            }
            if schedule.ends_epoch(step) {
                let held_out = self.course.held_out().map(|part| self.score(&part)).transpose()?;
                self.report.epoch(schedule, step, held_out);
            }
            if schedule.ends_in_checkpoint(step) {
                let written = self.checkpoints.write(self.trainer);
                written.map_err(|error| self.checkpoints.stop(error.to_string()))?;
            }
        }
        if !self
            .evaluate(data, &schedule.rows(schedule.steps() - 1))?
            .is_some_and(|last| last.loss().is_finite())
        {
            let cause = "the loss is not finite after the last step; lower the learning rate, or clip the gradients";
            return Err(self.checkpoints.stop(cause.into()));
        }
        self.checkpoints.approve()
    }

    fn step(&mut self, step: u64) -> Result<(), CliError> {
        let (schedule, data) = (self.course.schedule, &self.course.data);
        let rows = schedule.rows(step);
        self.batch.read(data, &rows)?;
        self.trainer.set_learning_rate(schedule.learning_rate(step))?;
        let (inputs, target) = (self.batch.inputs(data), self.batch.target(data));
        match timed(|| self.trainer.step(inputs, target)) {
            Ok((outcome, ms)) => {
                self.report.step(schedule, step, &outcome, ms);
                self.checkpoints.approve()
            }
            Err(CliError::Session(error @ Error::Diverged { .. })) => {
                let Some((input, value, place)) = self.batch.flaw(data) else {
                    return Err(self.checkpoints.stop(error.to_string()));
                };
                // The weights are not at fault.
                self.checkpoints.approve()?;
                let row = place.map(|place| format!(" in row {}", rows[place])).unwrap_or_default();
                Err(self.checkpoints.stop(format!(
                    "the loss of step {} is not finite, since input `{}` holds {value}{row}; correct the data",
                    step + 1,
                    input.data.name
                )))
            }
            Err(error) => self.checkpoints.approve().and(Err(error)),
        }
    }

    /// The loss of `rows`, unless it is refused for not being finite.
    fn evaluate(&mut self, data: &Data, rows: &[usize]) -> Result<Option<Outcome>, CliError> {
        self.batch.read(data, rows)?;
        match self.trainer.evaluate(self.batch.inputs(data), self.batch.target(data)) {
            Err(Error::Diverged { .. }) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    fn score(&mut self, part: &Subset<'_>) -> Result<Mean, CliError> {
        let (batch, mut mean) = (self.course.schedule.batch, Mean::default());
        for first in part.rows.clone().step_by(batch) {
            let rows = Vec::from_iter(first..part.rows.end.min(first.saturating_add(batch)));
            match self.evaluate(part.data, &rows)? {
                Some(outcome) => mean.add(&outcome),
                None => return Ok(Mean::default()),
            }
        }
        Ok(mean)
    }

    /// Held-out rows of another shape may not fit the memory, which should not take an epoch to learn.
    fn try_held_out(&mut self) -> Result<(), CliError> {
        let Some(other) = &self.course.other else { return Ok(()) };
        for (own, held) in self.course.data.columns().zip(other.columns()) {
            if own.info(1)? != held.info(1)? {
                let rows = Vec::from_iter(0..other.rows.min(self.course.schedule.batch));
                return self.evaluate(other, &rows).map(drop);
            }
        }
        Ok(())
    }
}
