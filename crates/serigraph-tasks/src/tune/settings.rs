//! What a run of fine-tuning is asked to do.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serigraph::{Loss, SessionOptions, Trainer};
use serigraph::{Optimizer, TrainerBuilder};

use super::TuningError;

/// What a model is to learn from a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goal {
    /// One label for each text, or for each pair.
    Classify,
    /// Any number of labels for each.
    MultiLabel,
    /// A number for each.
    Regress,
    /// Embeddings in which the two texts of each row are near.
    Embed,
    /// The next token of plain text, or of the assistant's messages.
    Generate,
}

impl Goal {
    /// Each, with its name.
    pub const ALL: [(&str, Self); 5] = [
        ("classify", Self::Classify),
        ("multi-label", Self::MultiLabel),
        ("regress", Self::Regress),
        ("embed", Self::Embed),
        ("generate", Self::Generate),
    ];

    /// Its name in [`ALL`](Self::ALL).
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// How the learning rate falls to zero after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decay {
    /// It does not.
    Constant,
    /// In a straight line.
    Linear,
    /// Along half a wave.
    Cosine,
}

impl Decay {
    /// Each, with its name.
    pub const ALL: [(&str, Self); 3] =
        [("constant", Self::Constant), ("linear", Self::Linear), ("cosine", Self::Cosine)];

    /// Its name in [`ALL`](Self::ALL).
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

/// The names of a table's columns, where they are not the usual ones.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Columns {
    /// In place of `text`, or of `messages`.
    pub text: Option<String>,
    /// In place of `text_pair`.
    pub pair: Option<String>,
    /// In place of `label`.
    pub label: Option<String>,
}

/// The rows that are scored after each epoch, and not trained on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum HeldOut {
    /// This share of the table's, chosen at random. At 0 there are none.
    Share(f64),
    /// Those of another table.
    Table(PathBuf),
}

/// How to fine-tune. What is left unset suits the model and the data, and the [outline](crate::Outline) says how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// By default, the table's columns and the model tell.
    pub goal: Option<Goal>,
    /// Those of the table.
    pub columns: Columns,
    /// By default a tenth of the rows, and no more than 2,000.
    pub held_out: Option<HeldOut>,
    /// By default 3.
    pub epochs: Option<u32>,
    /// The rows of each update. By default 16, but 32 pairs for an embedder, and 4 texts for a language model.
    pub batch: Option<NonZeroUsize>,
    /// The seed of the rows' order in each epoch. By default [`seed`](Self::seed).
    pub shuffle: Option<u64>,
    /// The seed of a new head, of adapters and of dropout.
    pub seed: Option<u64>,
    /// Its own learning rate is not used.
    pub optimizer: Optimizer,
    /// When it is given, there is by default no warm-up, no decay and no clipping.
    pub learning_rate: Option<f64>,
    /// The steps over which the rate rises.
    pub warmup: Option<u64>,
    /// How it then falls.
    pub decay: Option<Decay>,
    /// Trains adapters of this rank on the model's products, and freezes the rest but for a new head.
    pub lora: Option<NonZeroUsize>,
    /// Over the rank, it is what their results are multiplied by. By default it is twice the rank.
    pub lora_alpha: Option<f64>,
    /// Patterns, as for [`TrainerBuilder::freeze`].
    pub freeze: Vec<String>,
    /// The same, for [`TrainerBuilder::train_only`].
    pub train_only: Vec<String>,
    /// The same, for [`TrainerBuilder::also_train`].
    pub also_train: Vec<String>,
    /// Whether the model's Dropout nodes drop anything.
    pub dropout: bool,
    /// Whether to save the last epoch, and not the one that did best on the held-out rows.
    pub keep_last: bool,
    /// Stops once so many epochs in a row have done no better on those.
    pub patience: Option<NonZeroUsize>,
    /// The file that gets the weights and the optimizer's state after each epoch.
    pub checkpoint: Option<PathBuf>,
    /// It also gets them after every so many steps.
    pub checkpoint_every: Option<NonZeroUsize>,
    /// Whether it may be replaced although this run does not resume from it.
    pub overwrite_checkpoint: bool,
    /// The checkpoint to go on from. If it is [`checkpoint`](Self::checkpoint), it need not exist yet.
    pub resume: Option<PathBuf>,
    /// Whether to go on from it although the data, the batches, the loss or the frozen weights differ.
    pub resume_anyway: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            goal: None,
            columns: Columns::default(),
            held_out: None,
            epochs: None,
            batch: None,
            shuffle: None,
            seed: None,
            optimizer: Optimizer::adamw(0.0),
            learning_rate: None,
            warmup: None,
            decay: None,
            lora: None,
            lora_alpha: None,
            freeze: Vec::new(),
            train_only: Vec::new(),
            also_train: Vec::new(),
            dropout: true,
            keep_last: false,
            patience: None,
            checkpoint: None,
            checkpoint_every: None,
            overwrite_checkpoint: false,
            resume: None,
            resume_anyway: false,
        }
    }
}

#[doc(hidden)]
impl Tuning {
    pub(super) fn check_patience(&self, held_out: usize) -> Result<(), TuningError> {
        if self.patience.is_some() && held_out == 0 {
            let cause = "--patience needs held-out rows; give some with --validate";
            return Err(TuningError::Setting(cause.into()));
        }
        Ok(())
    }

    /// Its seed, or else that of the `options`.
    pub fn seed_in(&self, options: &SessionOptions) -> u64 {
        self.seed.or(options.paddle_settings().random_seed()).unwrap_or(0)
    }

    /// Its optimizer, at any rate that was given.
    pub fn whole_optimizer(&self) -> Result<Optimizer, serigraph::Error> {
        let mut own = self.optimizer;
        own.set_learning_rate(self.learning_rate.unwrap_or(0.0))?;
        let clips = self.learning_rate.is_none() && !own.clips() && own.name() != "sgd";
        Ok(if clips { own.clip_norm(1.0) } else { own })
    }

    /// Starts a trainer. With adapters only those train, and a model's head if that `is_new`.
    pub fn builder(
        &self,
        loss: Loss,
        options: SessionOptions,
        is_new: bool,
    ) -> Result<TrainerBuilder, serigraph::Error> {
        let builder = Trainer::builder(loss, self.whole_optimizer()?).seed(self.seed_in(&options));
        let builder = self.freeze.iter().fold(builder.options(options), TrainerBuilder::freeze);
        let builder = self.also_train.iter().fold(builder, TrainerBuilder::also_train);
        let adapted = ["*.lora_[AB].weight"].into_iter().chain(is_new.then_some("head.*"));
        let only = adapted
            .filter(|_| self.lora.is_some())
            .chain(self.train_only.iter().map(String::as_str));
        Ok(only.fold(builder, TrainerBuilder::train_only).dropout(self.dropout))
    }
}
