//! Fine-tuning from a table, and scoring on one. What they find goes to Python as JSON.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use serigraph_tasks::{Columns, Decay, Goal, HeldOut, Loader, Progress, Score, Tuning};

use crate::call::call;
use crate::error::Failure;
use crate::logs;
use crate::options::Options;
use crate::trainer::{OptimizerSettings, unknown};

#[derive(FromPyObject)]
enum Validate {
    Share(f64),
    Table(PathBuf),
}

/// A model's folder, a table, and how to read that.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Source {
    folder: PathBuf,
    data: PathBuf,
    column: Option<String>,
    pair_column: Option<String>,
    label_column: Option<String>,
    context: Option<usize>,
}

impl Source {
    fn loader(&self, options: &Options) -> Loader {
        self.context.into_iter().fold(Loader::default(), Loader::context).options(options.0.clone())
    }

    fn columns(&self) -> Columns {
        let mut own = Columns::default();
        (own.text, own.pair, own.label) =
            (self.column.clone(), self.pair_column.clone(), self.label_column.clone());
        own
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Settings {
    task: Option<String>,
    validate: Option<Validate>,
    epochs: Option<u32>,
    batch: Option<NonZeroUsize>,
    seed: Option<u64>,
    optimizer: OptimizerSettings,
    learning_rate: Option<f64>,
    warmup: Option<u64>,
    schedule: Option<String>,
    lora: Option<NonZeroUsize>,
    lora_alpha: Option<f64>,
    freeze: Vec<String>,
    train_only: Vec<String>,
    keep: String,
    patience: Option<NonZeroUsize>,
    checkpoint: Option<PathBuf>,
    checkpoint_every: Option<NonZeroUsize>,
    resume: Option<PathBuf>,
}

fn named<T: Copy>(what: &str, name: &str, all: &[(&str, T)]) -> Result<T, Failure> {
    let known = || Vec::from_iter(all.iter().map(|it| it.0));
    all.iter().find(|it| it.0 == name).map(|it| it.1).ok_or_else(|| unknown(what, name, &known()))
}

impl Settings {
    fn tuning(self, columns: Columns) -> Result<Tuning, Failure> {
        let mut own = Tuning::default();
        own.goal = self.task.map(|it| named("task", &it, &Goal::ALL)).transpose()?;
        own.decay = self.schedule.map(|it| named("schedule", &it, &Decay::ALL)).transpose()?;
        own.keep_last = named("epoch to keep", &self.keep, &[("best", false), ("last", true)])?;
        own.held_out = self.validate.map(|it| match it {
            Validate::Share(share) => HeldOut::Share(share),
            Validate::Table(path) => HeldOut::Table(path),
        });
        (own.columns, own.epochs, own.batch, own.seed) =
            (columns, self.epochs, self.batch, self.seed);
        (own.optimizer, own.learning_rate) = (self.optimizer.optimizer()?, self.learning_rate);
        (own.warmup, own.lora, own.lora_alpha) = (self.warmup, self.lora, self.lora_alpha);
        (own.freeze, own.train_only, own.patience) = (self.freeze, self.train_only, self.patience);
        (own.checkpoint, own.checkpoint_every, own.resume) =
            (self.checkpoint, self.checkpoint_every, self.resume);
        Ok(own)
    }
}

/// `on_step` hears each step's number, the count of all and the loss. What it raises ends the run.
#[pyfunction]
pub(crate) fn tune(
    py: Python<'_>,
    source: Source,
    output: PathBuf,
    options: &Options,
    settings: Settings,
    on_step: Py<PyAny>,
) -> PyResult<String> {
    let (mut raised, mut epochs, mut plan, mut steps) = (None, Vec::new(), String::new(), 0);
    let figures = |it: Score| json!([it.loss, it.accuracy]);
    let report = |progress: Progress<'_>| {
        match progress {
            Progress::Planned(outline) => (plan, steps) = (outline.to_string(), outline.steps()),
            Progress::Epoch(own) => {
                epochs.push(json!([own.number, figures(own.training), own.held_out.map(figures)]))
            }
            Progress::Step(own) => {
                let tell = |py: Python<'_>| {
                    logs::forward(py).and_then(|()| py.check_signals())?;
                    on_step.call1(py, (own.number, steps, own.outcome.loss()))
                };
                raised = Python::attach(tell).err();
            }
            _ => {}
        }
        if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let tuned = call(py, || {
        let tuning = settings.tuning(source.columns())?;
        Ok(source.loader(options).tune(&source.folder, &source.data, output, &tuning, report)?)
    });
    let tuned = raised.map_or(tuned, Err)?;
    Ok(json!([tuned.saved_epoch, tuned.held_out.map(figures), epochs, plan]).to_string())
}

#[pyfunction]
pub(crate) fn evaluate(py: Python<'_>, source: Source, options: &Options) -> PyResult<String> {
    call(py, || {
        Ok(source
            .loader(options)
            .evaluate(&source.folder, &source.data, &source.columns())?
            .to_json())
    })
}
