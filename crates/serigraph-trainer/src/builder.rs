//! Sets up a trainer.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serigraph_cluster::{Cluster, Ranks};
use serigraph_core::{DeviceType, TensorId};
use serigraph_device::{Backend, Environment};
use serigraph_onnx::{Dropout, Model};
use serigraph_options::{ReductionType, SessionOptions};
use serigraph_runtime::config::{Settings, Subject};
use serigraph_runtime::{Error, Executor, executor};
use serigraph_train::{Loss, Optimizer};

use super::choice::{Catalog, Patterns};
use super::recipe::{Recipe, warn_of_batch_statistics};
use super::{PACKED_PLANS_KEPT, PLANS_KEPT, Trainer};

/// Sets up a [`Trainer`].
#[derive(Clone)]
#[must_use]
pub struct TrainerBuilder {
    settings: Settings,
    executor: Option<Executor>,
    cluster: Cluster,
    loss: Loss,
    optimizer: Optimizer,
    output: Option<TensorId>,
    patterns: Patterns,
    seed: Option<u64>,
    dropout: bool,
    exclusive: bool,
    beside: Option<u64>,
}

impl TrainerBuilder {
    pub(super) fn new(loss: Loss, optimizer: Optimizer) -> Self {
        let (settings, executor, cluster, output, patterns, seed, beside) = Default::default();
        Self {
            settings,
            executor,
            cluster,
            loss,
            optimizer,
            output,
            patterns,
            seed,
            dropout: true,
            exclusive: false,
            beside,
        }
    }

    /// Sets the options. They are validated when the trainer is built.
    pub fn options(mut self, options: SessionOptions) -> Self {
        self.settings.options = options;
        self
    }

    /// Takes PopART's and Paddle's variables from `environment`, not from the process's own.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.settings.environment = Some(environment);
        self
    }

    /// Runs on `backend`, not on the one that belongs to the device.
    pub fn backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.settings.backend = Some(backend);
        self
    }

    /// Takes its threads and its memory from `executor`, which others may share. The option `threads`
    /// can then only ask for fewer, and `memory` must be unset.
    pub fn executor(self, executor: &Executor) -> Self {
        Self { executor: Some(executor.clone()), ..self }
    }

    /// Shares each step among the ranks of `cluster`. Each is given the whole batch, computes its
    /// own replicas' rows, and gets the same outcome. Only rank 0 writes files.
    pub fn cluster(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    /// Puts the loss on the output called `name`, and not on the first.
    pub fn output(self, name: impl Into<TensorId>) -> Self {
        Self { output: Some(name.into()), ..self }
    }

    /// Leaves as they are the weights that `pattern` matches, and those that a matching node uses.
    /// It is a whole name, a glob, or else any part of a name.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.frozen.push(pattern.into());
        self
    }

    /// Trains only the weights that this or another such pattern matches, as for
    /// [`freeze`](Self::freeze), which still applies. `head.*` matches a
    /// [new head](Model::with_new_head).
    pub fn train_only(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.only.push(pattern.into());
        self
    }

    /// Also trains the stored tensors that `pattern` matches, as for [`freeze`](Self::freeze), which
    /// still applies. It is for those that the plan has [left alone](super::TrainingPlan::left_alone).
    pub fn also_train(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.added.push(pattern.into());
        self
    }

    /// Says that a target in the shape of a sigmoid's output holds the probabilities of classes that
    /// exclude each other. [`Loss::CrossEntropy`] then stays what it is, and does not turn binary.
    pub fn exclusive_classes(self, exclusive: bool) -> Self {
        Self { exclusive, ..self }
    }

    /// Seeds dropout and stochastic rounding. The default is `paddleSettings.randomSeed`, or 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether the model's Dropout nodes drop anything in a step. They do unless this says no.
    pub fn dropout(self, dropout: bool) -> Self {
        Self { dropout, ..self }
    }

    /// Counts `bytes`, which the rest of the process holds, against the budget.
    #[doc(hidden)]
    pub fn beside(self, bytes: u64) -> Self {
        Self { beside: Some(bytes), ..self }
    }

    /// Builds a trainer for `model`. It plans, and takes its memory, at the first step.
    pub fn build(self, model: Model) -> Result<Trainer, Error> {
        let Self {
            mut settings,
            executor,
            cluster,
            loss,
            optimizer,
            output,
            patterns,
            seed,
            dropout,
            exclusive,
            beside,
        } = self;
        optimizer.check()?;
        model.check_operators()?;
        let output =
            output.or_else(|| model.outputs().first().cloned()).unwrap_or_else(|| "".into());
        if !model.outputs().contains(&output) {
            let given = model.outputs().to_vec();
            return Err(Error::UnknownOutput { name: output.to_string(), given });
        }
        let options = &mut settings.options;
        let packs = !options.padding_mask().is_empty();
        // A bin is a good size, and a choice by the planner would differ in a resumed run.
        if packs
            && options.micro_batch_size().is_none()
            && !options.is_set("batchSerializationSettings.factor")
        {
            options.set_micro_batch_size(1)?;
        }
        let replica_factor = Ranks::asked_replicas(&settings.options);
        Ranks::of(&cluster).fill(&mut settings.options)?;
        let ranks = Ranks::of(&cluster).levelled()?;
        let (mut config, executor) =
            executor::join(settings, Subject::Training(&model), ranks.limits(), executor)?;
        ranks.confirm_config(&model, &config)?;
        if config.device.target().device_type() == DeviceType::Cuda {
            return Err(Error::CannotTrain(DeviceType::Cuda));
        }
        let most = ranks.numbers(beside.unwrap_or(0))?.max();
        let beside = beside.and(most);
        let plans =
            if packs && config.budget.limit.is_none() { PACKED_PLANS_KEPT } else { PLANS_KEPT };
        (config.budget.beside, config.budget.plans) = (beside, Some(plans));
        let options = &config.options;
        if options.accumulation_and_replication_reduction_type() == ReductionType::NoReduction {
            return Err(Error::NoReduction);
        }
        let makers = HashMap::<_, _>::from_iter(model.makers());
        let tracked =
            options.automatic_loss_scaling_settings().to_track_tensors().unwrap_or_default();
        let node =
            |name: &TensorId| makers.get(name.as_str()).cloned().unwrap_or(name.as_str().into());
        let catalog = Catalog::new(&model, &patterns, &output)?;
        warn_of_batch_statistics(&model);
        let recipe = Recipe {
            loss,
            output,
            // Both passes over a batch of pairs must see the same embeddings.
            dropout: if dropout && loss != Loss::InBatchNegatives {
                Dropout::On
            } else {
                Dropout::Off
            },
            exclusive,
            choice: catalog.choose(&model, None),
            normalizers: model.normalizers(|name| catalog.is_frozen(name))?,
            catalog,
            tracked: tracked.iter().map(node).collect(),
            replica_factor,
        };
        let seed = seed.or(options.paddle_settings().random_seed()).unwrap_or(0);
        let trainer = Trainer::new(model, config, executor, ranks, recipe, optimizer, seed)?;
        trainer.confirm_recipe().and(Ok(trainer))
    }
}

impl fmt::Debug for TrainerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("TrainerBuilder");
        builder
            .field("loss", &self.loss)
            .field("optimizer", &self.optimizer)
            .finish_non_exhaustive()
    }
}
