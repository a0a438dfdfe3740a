//! The models that are served, and the workers that run them.

pub(crate) mod generating;
pub(crate) mod sound;
pub(crate) mod tensors;
pub(crate) mod texts;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

use hyper::StatusCode;
use serigraph::Executor;
use serigraph::onnx::Contents;
use serigraph_tasks::internal::{Purpose, Survey};

use self::generating::Generating;
use self::sound::Listening;
use self::tensors::Tensors;
use self::texts::{Embedding, Scoring};
use self::worker::Place;
pub(crate) use self::worker::{Reply, Worker};
use crate::limits::Limits;
use crate::memory::Room;
use crate::metrics::Metrics;
use crate::refusal::Refusal;
use crate::{ServeError, Settings};

/// Where the models have twice what they want, this part is kept for running their files on tensors.
const SPARE_PART: u64 = 8;

/// What a model is taken to want, when the budget is shared out. A language model has a cache.
fn wanted(survey: &Survey) -> u128 {
    u128::from(survey.bytes)
        + if survey.purpose == Purpose::Generate { 128 << 20 } else { 32 << 20 }
}

pub(crate) enum Task {
    Embed(Worker<Embedding>),
    Classify(Worker<Scoring>),
    Generate(Worker<Generating>),
    Transcribe(Worker<Listening>),
    None,
}

pub(crate) struct Model {
    pub(crate) name: String,
    pub(crate) task: Task,
    /// Runs its file as it is. Beside a task, it is only loaded when it is asked for.
    pub(crate) tensors: Worker<Tensors>,
    pub(crate) contents: Contents,
}

pub(crate) struct Models(pub(crate) Vec<Model>);

fn check_names(models: &[(String, PathBuf)]) -> Result<(), ServeError> {
    for (at, (name, _)) in models.iter().enumerate() {
        if name.is_empty() || name.contains(|it: char| it.is_control() || "\"\\".contains(it)) {
            return Err(ServeError::BadName(name.clone()));
        }
        if models[..at].iter().any(|other| other.0 == *name) {
            return Err(ServeError::SameName(name.clone()));
        }
    }
    Ok(())
}

impl Models {
    /// Loads each model once, so that one which cannot be served is refused now.
    pub(crate) fn start(
        settings: &Settings,
        limits: Limits,
        metrics: &Metrics,
    ) -> Result<Self, ServeError> {
        let Settings { models, loader, idle, .. } = settings;
        check_names(models)?;
        let surveys = models.iter().map(|(_, path)| loader.survey(path));
        let surveys = surveys.collect::<Result<Vec<_>, _>>()?;
        serigraph_runtime::host::trim_heap();
        let total = surveys.iter().map(wanted).sum::<u128>();
        let spare = limits
            .model_bytes
            .filter(|&size| u128::from(size) > 2 * total)
            .map(|size| size / SPARE_PART);
        let room = limits.model_bytes.map(|size| Arc::new(Room::new(size)));
        let executor = Executor::new(loader.threads(), None);
        let start = |((name, path), survey): (&(String, PathBuf), Survey)| {
            let part = |size: u64| {
                (u128::from(size - spare.unwrap_or(0)) * wanted(&survey) / total) as u64
            };
            let place = Place {
                name: name.clone(),
                path: path.clone(),
                file: survey.file.clone(),
                written: worker::written(&survey.file),
                loader: loader.clone(),
                executor: executor.clone(),
                room: room.clone(),
                share: limits.model_bytes.map_or(0, part),
                idle: *idle,
                patience: settings.patience,
                limits,
                metrics: metrics.of_model(name),
            };
            let share = spare.filter(|_| survey.purpose != Purpose::Other).unwrap_or(place.share);
            let mut tensors = Worker::new(Place { path: survey.file, share, ..place.clone() });
            let task = match survey.purpose {
                Purpose::Embed => Task::Embed(Worker::loaded(place)?),
                Purpose::Classify => Task::Classify(Worker::loaded(place)?),
                Purpose::Generate => Task::Generate(Worker::loaded(place)?),
                Purpose::Transcribe => Task::Transcribe(Worker::loaded(place)?),
                Purpose::Other => tensors.load().map(|()| Task::None)?,
            };
            Ok(Model { name: name.clone(), task, tensors, contents: survey.contents })
        };
        models.iter().zip(surveys).map(start).collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn named(&self, name: &str) -> Result<&Model, Refusal> {
        self.0.iter().find(|model| model.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.iter().map(|model| format!("`{}`", model.name)));
            let message = format!("there is no such model; name one of: {}", names.join(", "));
            Refusal::new(StatusCode::NOT_FOUND, message).coded("model_not_found")
        })
    }

    /// The model of this `name`, or else the first, whose task `pick` takes. That is to do what `verb` says.
    pub(crate) fn find<'a, T>(
        &'a self,
        name: Option<&str>,
        verb: &str,
        pick: impl Fn(&'a Task) -> Option<T>,
    ) -> Result<(&'a str, T), Refusal> {
        let own = |model: &'a Model| Some((model.name.as_str(), pick(&model.task)?));
        match name {
            Some(name) => own(self.named(name)?).ok_or_else(|| {
                Refusal::parameter("model", format!("names one that cannot {verb}"))
            }),
            None => self.0.iter().find_map(own).ok_or_else(|| {
                Refusal::new(StatusCode::NOT_FOUND, format!("no model here can {verb}"))
            }),
        }
    }

    /// A line for each.
    pub(crate) fn in_words(&self) -> Vec<String> {
        let line = |model: &Model| {
            let does = match &model.task {
                Task::Embed(own) => format!("embeds texts of up to {} tokens", own.facts().context),
                Task::Classify(own) if own.facts().labels.len() == 1 => {
                    "reranks and scores texts".into()
                }
                Task::Classify(_) => "classifies texts".into(),
                Task::Generate(own) => {
                    format!("generates text, in a context of {} tokens", own.facts().context)
                }
                Task::Transcribe(_) => "transcribes speech".into(),
                Task::None => "takes tensors".into(),
            };
            format!("model    {} {does}", model.name)
        };
        self.0.iter().map(line).collect()
    }
}
