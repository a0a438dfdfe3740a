//! `serigraph train`, and `serigraph plan` for training.

mod data;
mod job;
mod report;
mod target;
mod tensors;

use std::io::Write;
use std::path::Path;

use serigraph::graph::Weights;
use serigraph::{Cluster, Error};
use serigraph_cluster::Ranks;
use serigraph_tasks::internal::{Adapted, Checkpoints, Notes, Run};
use serigraph_tasks::{HeldOut, Loader, Tuning};

use self::job::{Course, Opened};
use self::report::Report;
use self::tensors::Tensors;
use crate::args::{ModelArgs, PlanArgs, TrainArgs, Training};
use crate::error::{CliError, TrainingError};
use crate::files;
use crate::ranks::Peaks;

/// The share of the rows that `--validate` gives, unless it names files.
fn fraction(flags: &Training) -> Option<f64> {
    match &flags.validate[..] {
        [only] if !Path::new(only).exists() => only.parse().ok(),
        _ => None,
    }
}

/// What opens the folder that is to learn from a table, and how it is to learn.
fn for_table(
    args: &ModelArgs,
    flags: &Training,
    cluster: &Cluster,
) -> Result<(Loader, Tuning), CliError> {
    let (loader, mut tuning) =
        (super::loader_of(std::slice::from_ref(&args.model), &args.settings)?, flags.tuning());
    tuning.held_out = match (fraction(flags), &flags.validate[..]) {
        (Some(share), _) => Some(HeldOut::Share(share)),
        (None, []) => None,
        (None, [table]) => Some(HeldOut::Table(table.into())),
        _ => {
            return Err(TrainingError::Needless {
                flag: "a second --validate",
                when: "with --data",
            }
            .into());
        }
    };
    let loader = flags.context.into_iter().fold(loader, |it, tokens| it.context(tokens.get()));
    Ok((loader.cluster(cluster), tuning))
}

pub(super) fn plan(
    args: &PlanArgs,
    flags: &Training,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let outline = if let Some(data) = &flags.data {
        let (loader, tuning) = for_table(&args.model, flags, cluster)?;
        loader.outline(&args.model.model, data, &tuning)?
    } else {
        let (opened, tuning) = (Opened::new(&args.model, flags)?, flags.tuning());
        let mut course = opened.course(true)?;
        let mut trainer = opened.into_trainer(Some(&course), false, cluster)?.0;
        course.schedule.settle(&tuning, &mut trainer)?;
        course.outline(&mut trainer)?
    };
    let text = if args.json { outline.to_json() } else { outline.to_string() };
    Ok(writeln!(out, "{}", text.trim_end())?)
}

pub(crate) fn train(
    args: &TrainArgs,
    cluster: &Cluster,
    out: &mut impl Write,
) -> Result<(), CliError> {
    let (flags, mut report) = (&args.training, Report::new(out, args.json));
    let is_budgeted = if let Some(data) = &flags.data {
        let (loader, tuning) = for_table(&args.model, flags, cluster)?;
        report.tuned = Some(
            loader.tune(&args.model.model, data, &args.output, &tuning, |it| report.show(it))?,
        );
        loader.limit().is_some()
    } else {
        on_tensors(args, cluster, &mut report)?
    };
    Ok(report.finish(&args.output, &Peaks::measure(cluster)?, is_budgeted)?)
}

/// Tells whether a budget is for the whole process.
fn on_tensors(
    args: &TrainArgs,
    cluster: &Cluster,
    report: &mut Report<impl Write>,
) -> Result<bool, CliError> {
    let (flags, writes) = (&args.training, cluster.rank() == 0);
    let (opened, tuning) = (Opened::new(&args.model, flags)?, &flags.tuning());
    let mut course = (flags.epochs != Some(0)).then(|| opened.course(false)).transpose()?;
    Ranks::of(cluster).confirm(course.iter().flat_map(Course::facts))?;
    let (mut sources, is_budgeted) = (opened.files().to_vec(), opened.is_budgeted());
    sources.extend(course.iter().flat_map(Course::files));
    let adapters = flags.lora.map(|_| Adapted::beside(&args.output));
    for path in adapters.iter().chain([&args.output]).filter(|_| writes) {
        files::stage(path, &sources)?;
    }
    let mut checkpoints = Checkpoints::new(tuning, &args.output, &sources, cluster)?;
    if course.is_none() && flags.resume.is_none() && adapters.is_none() {
        if writes {
            opened.model.save(&args.output, &Weights::new()).map_err(Error::from)?;
        }
        return Ok(is_budgeted);
    }

    let (mut trainer, adapted) = opened.into_trainer(course.as_ref(), args.json, cluster)?;
    course.iter_mut().try_for_each(|it| it.schedule.settle(tuning, &mut trainer))?;
    let mut examples = course.as_ref().map(Tensors::new);
    if let Some(own) =
        examples.as_ref().filter(|_| flags.checkpoint.is_some() || flags.resume.is_some())
    {
        checkpoints.hold_out(own.held_out_hash()?);
    }
    let notes = |schedule| {
        Notes::new(
            schedule,
            tuning,
            examples.as_ref().map_or(Ok(Vec::new()), |it| it.notes(flags))?,
        )
    };
    checkpoints.resume(&mut trainer, course.as_ref().map(|it| it.schedule), notes)?;
    report.first_step = trainer.steps();
    if let Some((course, examples)) = course.as_ref().zip(examples.as_mut()) {
        let (outline, trainer) = (&course.outline(&mut trainer)?, &mut trainer);
        let run = Run {
            trainer,
            examples,
            outline,
            tuning,
            checkpoints,
            report: &mut |it| report.show(it),
        };
        report.tuned = Some(run.all()?);
    }
    match adapters.zip(adapted) {
        None => trainer.save(&args.output)?,
        Some((path, adapted)) if writes => {
            let trained = trainer.changed_weights()?;
            drop(trainer);
            adapted.save_adapters(&path, &trained)?;
            adapted.save(&args.output, &trained)?;
        }
        Some(_) => {}
    }
    Ok(is_budgeted)
}
