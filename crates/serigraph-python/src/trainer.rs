//! A trainer, which takes one call at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serigraph::device::threads::lock;
use serigraph::{Error, Loss, Optimizer, Outcome, TensorView, TrainerBuilder};

use crate::arrays::{Array, Named, Types, to_array};
use crate::call::call;
use crate::error::Failure;
use crate::model::{self, Origin};
use crate::options::Options;
use crate::session::Executor;

const LOSSES: [(&str, Loss); 7] = [
    ("cross-entropy", Loss::CrossEntropy),
    ("binary-cross-entropy", Loss::BinaryCrossEntropy),
    ("mse", Loss::MeanSquaredError),
    ("l1", Loss::L1),
    ("model", Loss::Model),
    ("next-token", Loss::NextToken),
    ("in-batch-negatives", Loss::InBatchNegatives),
];

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    loss: String,
    optimizer: OptimizerSettings,
    output: Option<String>,
    new_head: Option<usize>,
    untie: bool,
    freeze: Vec<String>,
    train_only: Vec<String>,
    also_train: Vec<String>,
    exclusive_classes: bool,
    seed: Option<u64>,
    dropout: bool,
}

#[derive(FromPyObject)]
pub(crate) struct OptimizerSettings {
    name: String,
    learning_rate: f64,
    momentum: Option<f64>,
    betas: Option<(f64, f64)>,
    epsilon: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
}

pub(crate) fn unknown(what: &str, name: &str, known: &[&str]) -> Failure {
    Failure::new(
        "OptionsError",
        format!("there is no {what} `{name}`; choose one of {}", known.join(", ")),
    )
}

impl OptimizerSettings {
    pub(crate) fn optimizer(&self) -> Result<Optimizer, Failure> {
        let all = [Optimizer::adamw, Optimizer::sgd, Optimizer::lamb]
            .into_iter()
            .zip(["adamw", "sgd", "lamb"]);
        let Some((new, _)) = all.clone().find(|(_, name)| *name == self.name) else {
            return Err(unknown("optimizer", &self.name, &Vec::from_iter(all.map(|it| it.1))));
        };
        let optimizer =
            self.momentum.into_iter().fold(new(self.learning_rate), Optimizer::momentum);
        let optimizer =
            self.betas.into_iter().fold(optimizer, |it, (first, second)| it.betas(first, second));
        let optimizer = self.epsilon.into_iter().fold(optimizer, Optimizer::epsilon);
        let optimizer = self.weight_decay.into_iter().fold(optimizer, Optimizer::weight_decay);
        Ok(self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm))
    }
}

impl Settings {
    fn builder(self) -> Result<TrainerBuilder, Failure> {
        let Some((_, loss)) = LOSSES.into_iter().find(|(name, _)| *name == self.loss) else {
            return Err(unknown("loss", &self.loss, &LOSSES.map(|it| it.0)));
        };
        let builder = serigraph::Trainer::builder(loss, self.optimizer.optimizer()?);
        let builder = self.output.into_iter().fold(builder, TrainerBuilder::output);
        let builder = self.freeze.into_iter().fold(builder, TrainerBuilder::freeze);
        let builder = self.train_only.into_iter().fold(builder, TrainerBuilder::train_only);
        let builder = self.also_train.into_iter().fold(builder, TrainerBuilder::also_train);
        let builder = self.seed.into_iter().fold(builder, TrainerBuilder::seed);
        Ok(builder.exclusive_classes(self.exclusive_classes).dropout(self.dropout))
    }
}

#[pyclass(frozen, module = "serigraph._native")]
pub(crate) struct Trainer {
    trainer: Mutex<serigraph::Trainer>,
    types: Types,
    /// As JSON.
    #[pyo3(get)]
    inputs: String,
}

/// The loss, the accuracy, the count, the gradient's norm and whether the update was skipped.
type Fields = (f64, Option<f64>, usize, Option<f64>, bool);

fn fields(outcome: Outcome) -> Fields {
    (
        outcome.loss(),
        outcome.accuracy(),
        outcome.count(),
        outcome.gradient_norm(),
        outcome.skipped(),
    )
}

impl Trainer {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut serigraph::Trainer) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        call(py, || Ok(work(&mut lock(&self.trainer))?))
    }

    fn with_batch<T: Send>(
        &self,
        values: &Bound<'_, PyDict>,
        target: Option<&Bound<'_, PyAny>>,
        work: impl for<'a> FnOnce(
            &mut serigraph::Trainer,
            Vec<(&str, TensorView<'a>)>,
            Option<TensorView<'a>>,
        ) -> Result<T, Error>
        + Send,
    ) -> PyResult<T> {
        let named = Named::new(values, "input", &self.types)?;
        let target =
            target.map(|target| Array::new(target, || "the target".into(), None)).transpose()?;
        let (views, target) = (named.views()?, target.as_ref().map(Array::view).transpose()?);
        self.with(values.py(), |trainer| work(trainer, views, target))
    }
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        model: &Bound<'_, PyAny>,
        options: &Options,
        executor: Option<&Executor>,
        mut settings: Settings,
    ) -> PyResult<Self> {
        let origin = Origin::new(model)?;
        call(model.py(), || {
            let mut model = origin.open(false)?.0;
            if let Some(classes) = settings.new_head {
                let seed = settings.seed.or(options.0.paddle_settings().random_seed()).unwrap_or(0);
                model = model.with_new_head(settings.output.take().as_deref(), classes, seed)?;
            }
            if settings.untie {
                model = model.untied()?;
            }
            let (types, inputs) =
                (Types::of(model.inputs()), model::specs(model.inputs()).to_string());
            let builder = settings.builder()?.options(options.0.clone());
            let builder =
                executor.into_iter().fold(builder, |builder, shared| builder.executor(&shared.0));
            Ok(Self { trainer: builder.build(model)?.into(), types, inputs })
        })
    }

    fn step(
        &self,
        values: &Bound<'_, PyDict>,
        target: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Fields> {
        self.with_batch(values, target, |trainer, inputs, target| {
            trainer.step(inputs, target).map(fields)
        })
    }

    fn evaluate(
        &self,
        values: &Bound<'_, PyDict>,
        target: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Fields> {
        self.with_batch(values, target, |trainer, inputs, target| {
            trainer.evaluate(inputs, target).map(fields)
        })
    }

    /// As text and as JSON.
    fn plan(
        &self,
        values: &Bound<'_, PyDict>,
        target: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<(String, String)> {
        self.with_batch(values, target, |trainer, inputs, target| {
            let plan = trainer.plan(inputs, target.as_ref().map(TensorView::info))?;
            Ok((plan.to_string(), plan.to_json()))
        })
    }

    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |trainer| Ok(trainer.steps()))
    }

    fn set_learning_rate(&self, py: Python<'_>, rate: f64) -> PyResult<()> {
        self.with(py, |trainer| trainer.set_learning_rate(rate))
    }

    fn weight<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        to_array(py, self.with(py, |trainer| trainer.weight(name))?)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |trainer| trainer.save(path))
    }

    fn checkpoint(
        &self,
        py: Python<'_>,
        path: PathBuf,
        notes: BTreeMap<String, String>,
    ) -> PyResult<()> {
        self.with(py, |trainer| trainer.checkpoint(path, &notes))
    }

    fn resume(
        &self,
        py: Python<'_>,
        path: PathBuf,
        anyway: bool,
    ) -> PyResult<BTreeMap<String, String>> {
        self.with(
            py,
            |trainer| if anyway { trainer.resume_anyway(path) } else { trainer.resume(path) },
        )
    }
}
