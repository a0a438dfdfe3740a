//! Trains a model, a step at a time.
//!
//! This crate is a part of `serigraph`, which re-exports all of it.

mod batch;
mod builder;
mod choice;
mod outcome;
mod packed;
mod pass;
mod plan;
mod planning;
mod ranks;
mod recipe;
mod replica;
mod replicas;
mod resume;
mod state;
mod statistics;
mod step;
mod targets;
mod tied;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

pub use builder::TrainerBuilder;
pub use choice::LeftAlone;
pub use outcome::Outcome;
pub use plan::TrainingPlan;
use serigraph_cluster::Ranks;
use serigraph_core::{Tensor, TensorId, TensorInfo, TensorView};
use serigraph_device::CollectiveError;
use serigraph_graph::Weights;
use serigraph_onnx::{Given, Model, OnnxError};
use serigraph_options::{RecomputationType, SessionOptions};
use serigraph_runtime::config::Config;
use serigraph_runtime::executor::Member;
use serigraph_runtime::input::ReadInput;
use serigraph_runtime::plans::Plans;
use serigraph_runtime::{CheckpointFault, Error, Input};
use serigraph_train::{Loss, Optimizer};

use self::batch::Batch;
use self::planning::Planned;
use self::recipe::Recipe;
use self::replicas::Replicas;
use self::state::{Basis, Checkpoint, LossScaler, Progress};

/// Enough for a full and a short batch, of training and of validation.
const PLANS_KEPT: usize = 4;

/// Bins come in more sizes. A tight budget keeps no more plans for that.
const PACKED_PLANS_KEPT: usize = 32;

/// It is the same on every rank.
fn fingerprint(options: &SessionOptions) -> String {
    let mut options = options.clone();
    let _ = options.set_global_replica_offset(0);
    options.fingerprint().to_string()
}

fn settled<'a>(
    inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
) -> Result<Vec<(TensorId, Input<'a>)>, Error> {
    let named = inputs.into_iter().map(|(name, data)| (TensorId::from(name.as_ref()), data.into()));
    named.map(|(name, input)| input.settled(&name).map(|input| (name, input))).collect()
}

/// Fine-tunes a model, one batch at a time.
///
/// ```no_run
/// # use {serigraph_core::Tensor, serigraph_onnx::Model, serigraph_trainer::Trainer};
/// # use serigraph_train::{Loss, Optimizer};
/// let mut trainer = Trainer::builder(Loss::CrossEntropy, Optimizer::adamw(1e-3))
///     .build(Model::open("digits.onnx")?)?;
/// let images = Tensor::new([2, 1, 8, 8], vec![0.0f32; 128])?;
/// let labels = Tensor::new([2], vec![3i64, 7])?;
/// let outcome = trainer.step([("image", &images)], Some(labels.view()))?;
/// println!("loss {}", outcome.loss());
/// trainer.save("trained.onnx")?;
/// # Ok::<(), serigraph_runtime::Error>(())
/// ```
pub struct Trainer {
    model: Model,
    config: Config,
    executor: Arc<Member>,
    ranks: Ranks,
    recipe: Recipe,
    optimizer: Optimizer,
    progress: Progress,
    /// What the replicas will start from, until they exist.
    checkpoint: Option<Checkpoint>,
    local: Option<Replicas>,
    plans: Plans<Planned>,
    /// The plan that the replicas are ready for.
    current: Weak<Planned>,
}

impl Trainer {
    /// Starts to set up a trainer.
    pub fn builder(loss: Loss, optimizer: Optimizer) -> TrainerBuilder {
        TrainerBuilder::new(loss, optimizer)
    }

    fn new(
        model: Model,
        config: Config,
        executor: Member,
        ranks: Ranks,
        recipe: Recipe,
        optimizer: Optimizer,
        seed: u64,
    ) -> Result<Self, Error> {
        let progress = Progress {
            steps: 0,
            updates: 0,
            seed,
            scaler: LossScaler::new(&config.options)?,
            options: fingerprint(&config.options),
            rows: 0,
            micro_batch: 1,
            recomputation: RecomputationType::None,
            notes: BTreeMap::new(),
            statistics: Default::default(),
            softmax_axis: None,
            basis: None,
        };
        let (checkpoint, local, current) = Default::default();
        let (executor, plans) = (Arc::new(executor), Plans::new(true));
        Ok(Self {
            model,
            config,
            executor,
            ranks,
            recipe,
            optimizer,
            progress,
            checkpoint,
            local,
            plans,
            current,
        })
    }

    /// The model, with the weights that it came with.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The options that it was built with.
    pub fn options(&self) -> &SessionOptions {
        &self.config.options
    }

    /// How many steps it has taken, those before a [resumed](Self::resume) checkpoint included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// Sets the learning rate of the steps that follow. Nothing is compiled again.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<(), Error> {
        Ok(self.optimizer.set_learning_rate(rate)?)
    }

    /// Tells how a step on `inputs` and a target of this shape would run, without taking its memory.
    /// A [`TensorInfo`] will do for an input, unless its values decide a shape.
    pub fn plan<'a, Name: AsRef<str>, Data: Into<Input<'a>>>(
        &mut self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        target: Option<&TensorInfo>,
    ) -> Result<TrainingPlan, Error> {
        let inputs = settled(inputs)?;
        let batch = self.outline(&inputs, target, true)?;
        self.binned(&batch, |own, batch| {
            Ok(TrainingPlan::new(&*own.planned(batch, true)?, batch, own))
        })
    }

    /// Under a limit of memory, sees that a step, or unless it `learns` an evaluation, would fit.
    #[doc(hidden)]
    pub fn check_fit(
        &mut self,
        inputs: Vec<(&str, Input<'_>)>,
        target: Option<&TensorInfo>,
        learns: bool,
    ) -> Result<(), Error> {
        if self.config.context().memory_limit.is_some() {
            let inputs = settled(inputs)?;
            let batch = self.outline(&inputs, target, learns)?;
            self.binned(&batch, |own, batch| {
                own.ask(batch, learns, &own.executor, |query| {
                    own.plans.try_out(query, |making| own.plan_anew(batch, learns, &making))
                })
            })?;
        }
        Ok(())
    }

    /// A batch that is only planned.
    fn outline<'a>(
        &self,
        inputs: &'a [(TensorId, Input<'_>)],
        target: Option<&TensorInfo>,
        learns: bool,
    ) -> Result<Batch<'a>, Error> {
        let inputs = inputs.iter().map(|(name, input)| (name, input.given()));
        let target = target.cloned().map(Given::Shape);
        self.outlined(Batch::new(inputs, target, &self.model, &self.config.planner)?, learns)
    }

    /// Makes one update from a batch of named inputs. The rows of `target` are its first axis.
    ///
    /// It plans first if the shapes are new. A batch that is refused, or whose loss is
    /// [not finite](Error::Diverged), changes nothing.
    pub fn step<'a, Name: AsRef<str>, Data: Into<TensorView<'a>>>(
        &mut self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        target: Option<TensorView<'a>>,
    ) -> Result<Outcome, Error> {
        let learns = !self.config.options.paddle_settings().runtime_options().enable_eval();
        self.take(&self.batch(inputs, target)?, learns)
    }

    /// The loss of a batch, with no dropout and no update.
    pub fn evaluate<'a, Name: AsRef<str>, Data: Into<TensorView<'a>>>(
        &mut self,
        inputs: impl IntoIterator<Item = (Name, Data)>,
        target: Option<TensorView<'a>>,
    ) -> Result<Outcome, Error> {
        self.take(&self.batch(inputs, target)?, false)
    }

    fn batch<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<TensorView<'a>>)>,
        target: Option<TensorView<'a>>,
    ) -> Result<Batch<'a>, Error> {
        let inputs = inputs.into_iter().map(|(name, data)| (name, Given::Values(data.into())));
        Batch::new(inputs, target.map(Given::Values), &self.model, &self.config.planner)
    }

    /// The weights that are no longer the model's own, but for tied copies.
    fn trained(&self) -> Result<Weights, Error> {
        let mut trained = Weights::new();
        if let Some(state) = self.local.as_ref().map(|local| &local.replicas[0].state) {
            for (at, variable) in state.variables().iter().enumerate() {
                trained.insert(variable.name.clone(), state.weight(at)?);
            }
        }
        for name in &self.recipe.choice.weights {
            let stored = self.checkpoint.as_ref().and_then(|own| own.weight(name.as_str()));
            stored.into_iter().for_each(|weight| _ = trained.insert(name.clone(), weight));
        }
        self.progress.statistics.insert_into(&mut trained, self.model.weights())?;
        Ok(trained)
    }

    /// The weights that may train, each with its count of elements.
    #[doc(hidden)]
    pub fn trainable(&self) -> impl Iterator<Item = (&str, usize)> {
        let names = self.recipe.choice.weights.iter().map(TensorId::as_str);
        names.filter_map(|name| Some((name, self.model.weights().get(name)?.info().elements())))
    }

    /// All the weights that are no longer the model's own.
    #[doc(hidden)]
    pub fn changed_weights(&self) -> Result<Weights, Error> {
        let mut trained = self.trained()?;
        tied::add_copies(&mut trained, self.recipe.choice.ties.iter(), self.model.weights())?;
        Ok(trained)
    }

    /// A copy of a weight as it is now, in the type in which it is stored.
    pub fn weight(&self, name: &str) -> Result<Tensor, Error> {
        let mut trained = self.trained()?;
        let ties = self.recipe.choice.ties.iter().filter(|tie| tie.copy.as_str() == name);
        tied::add_copies(&mut trained, ties, self.model.weights())?;
        let weight = trained.get(name).or(self.model.weights().get(name));
        let weight = weight.ok_or(Error::NoSuchWeight { name: name.into() })?;
        let copy = weight.to_tensor()?;
        weight.bytes().check_unchanged().map_err(OnnxError::from)?;
        Ok(copy)
    }

    /// Writes the ONNX model with its new weights, to a file that appears whole or not at all.
    /// Of several ranks, only the first writes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        if self.ranks.rank() > 0 {
            return Ok(());
        }
        let (recipe, trained) = (&self.recipe, self.changed_weights()?);
        // Stored statistics that no step has updated do not fit the weights.
        let are_stale = self.progress.statistics.is_empty() && !recipe.statistics().is_empty();
        let model = if are_stale { &self.model } else { recipe.mode(&self.model, false) };
        let axis = self.progress.softmax_axis.filter(|_| model.has_new_sigmoid());
        let ended =
            axis.map(|axis| model.with_softmax(recipe.output.as_str(), axis)).transpose()?;
        Ok(ended.as_ref().unwrap_or(model).save(path, &trained)?)
    }

    /// Writes all that is needed to [`resume`](Self::resume), with the caller's `notes`, to a
    /// safetensors file that appears whole or not at all. It needs an earlier step.
    pub fn checkpoint(
        &mut self,
        path: impl AsRef<Path>,
        notes: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let (path, local) = (path.as_ref(), self.local.as_mut().ok_or(Error::NotStarted)?);
        self.progress.notes.clone_from(notes);
        if self.progress.basis.is_none() {
            let variables = local.homes.variables.iter().map(|own| &own.name);
            let statistics = self.recipe.statistics().iter().map(|own| &own.weight);
            let changing = variables.chain(statistics).map(TensorId::as_str).collect();
            let basis =
                self.model.reading(|| Basis::new(&self.model, &changing, &self.recipe.choice.ties));
            self.progress.basis = Some(self.ranks.agree(basis)?);
        }
        match replica::together(&mut local.replicas, &self.executor, |replica| {
            replica.state.save(path, self.model.privacy(), &self.progress)
        }) {
            // Rank 0 has the cause.
            Err(Error::Checkpoint { fault: CheckpointFault::Elsewhere, .. })
                if self.ranks.rank() > 0 =>
            {
                Err(CollectiveError::Abandoned.into())
            }
            outcome => outcome,
        }
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut trainer = f.debug_struct("Trainer");
        trainer.field("model", &self.model).field("steps", &self.steps()).finish_non_exhaustive()
    }
}
