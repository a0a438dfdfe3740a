//! The flags of `train`, which `plan` also takes, and of `evaluate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use serigraph::Optimizer;
use serigraph_tasks::{Decay, Goal, Tuning};

use super::{ModelArgs, TaskArgs, count};

#[derive(Args)]
pub(crate) struct TrainArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// The .onnx file to write, which is the same model with new weights, or with --data a folder
    #[arg(short, long, value_name = "PATH")]
    pub(crate) output: PathBuf,
    /// Print JSON at the end, with each step's loss and time
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) training: Training,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LossName {
    /// The output's last axis scores the classes; it turns binary for a sigmoid and a target of its shape
    CrossEntropy,
    /// Each element of the output scores a label of its own
    #[value(alias = "bce")]
    BinaryCrossEntropy,
    /// The mean squared difference from the target
    Mse,
    /// The mean absolute difference from the target
    L1,
    /// The output itself, which needs no target
    Model,
    /// Each token's logits are scored on the next token; the target is `input_ids` unless it is given
    NextToken,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum OptimizerName {
    Sgd,
    Adamw,
    Lamb,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Keep {
    Best,
    Last,
}

/// Parses one of these names.
fn one_of<T: Copy + Send + Sync + 'static>(
    all: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    let value = move |name: String| {
        all.iter().find(|it| it.0 == name).map(|it| it.1).ok_or("it is unknown")
    };
    PossibleValuesParser::new(all.iter().map(|it| it.0)).try_map(value)
}

#[derive(Args)]
pub(crate) struct EvaluateArgs {
    #[command(flatten)]
    pub(crate) task: TaskArgs,
    /// A .csv, .tsv or .jsonl table, as for `train`
    #[arg(long, value_name = "TABLE")]
    pub(crate) data: PathBuf,
    /// The column of the texts, or of the messages [default: text, messages]
    #[arg(long, value_name = "NAME")]
    pub(crate) column: Option<String>,
    /// The column of the second texts of pairs [default: text_pair]
    #[arg(long, value_name = "NAME")]
    pub(crate) pair_column: Option<String>,
    /// The column of the labels [default: label]
    #[arg(long, value_name = "NAME")]
    pub(crate) label_column: Option<String>,
    /// The tokens at which a row is cut
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) context: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub(crate) struct Training {
    /// A .csv, .tsv or .jsonl table of text to learn from, or a file of lines; the model is then a folder
    #[arg(long, value_name = "TABLE")]
    #[arg(conflicts_with_all = ["inputs", "dims", "target", "loss", "output_name", "untie", "new_head", "validate_target"])]
    pub(crate) data: Option<PathBuf>,
    /// What to learn from it [default: what its columns and the model tell]
    #[arg(long, value_parser = one_of(&Goal::ALL), requires = "data")]
    pub(crate) task: Option<Goal>,
    /// Its column of texts, or of messages [default: text, messages]
    #[arg(long, value_name = "NAME", requires = "data")]
    pub(crate) column: Option<String>,
    /// Its column of the second texts of pairs [default: text_pair]
    #[arg(long, value_name = "NAME", requires = "data")]
    pub(crate) pair_column: Option<String>,
    /// Its column of labels [default: label]
    #[arg(long, value_name = "NAME", requires = "data")]
    pub(crate) label_column: Option<String>,
    /// The tokens at which its rows are cut [default: the model's, up to 512, or 1024 for a language model]
    #[arg(long, value_name = "N", value_parser = count, requires = "data")]
    pub(crate) context: Option<NonZeroUsize>,
    /// Train adapters of this rank on the model's products, and freeze the rest
    #[arg(long, value_name = "RANK", value_parser = count)]
    pub(crate) lora: Option<NonZeroUsize>,
    /// Over the rank, what their results are multiplied by [default: twice the rank]
    #[arg(long, value_name = "X", requires = "lora")]
    pub(crate) lora_alpha: Option<f64>,
    /// An .npy or .pb file with each row's class, or the output that it should give
    #[arg(long, value_name = "FILE")]
    pub(crate) target: Option<PathBuf>,
    /// What to make smaller
    #[arg(long, value_enum, default_value = "cross-entropy")]
    pub(crate) loss: LossName,
    /// The output that the loss or the new head goes on [default: the first]
    #[arg(long, value_name = "NAME")]
    pub(crate) output_name: Option<String>,
    /// The rows of each update, over all replicas [default: 32; with --data 16, 32 pairs, or 4 for a language model]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) batch: Option<NonZeroUsize>,
    /// How often to go through the data; 0 only writes the model [default: 1, or 3 with --data]
    #[arg(long, value_name = "N")]
    pub(crate) epochs: Option<u32>,
    /// Take the rows in a new order in each epoch, as --data always does
    #[arg(long, value_name = "SEED")]
    pub(crate) shuffle: Option<u64>,
    /// How the gradients change the weights
    #[arg(long, value_enum, default_value = "adamw")]
    pub(crate) optimizer: OptimizerName,
    /// The learning rate [default: one that suits what trains, with a warm-up, a linear decay and clipping]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(crate) lr: Option<f64>,
    /// Raise the learning rate evenly over the first steps [default: a tenth of them, or with --lr none]
    #[arg(long, value_name = "STEPS")]
    pub(crate) warmup: Option<u64>,
    /// How the learning rate falls to zero after that [default: linear, or with --lr constant]
    #[arg(long, value_name = "SHAPE", value_parser = one_of(&Decay::ALL))]
    pub(crate) lr_schedule: Option<Decay>,
    /// The momentum of SGD [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(crate) momentum: Option<f64>,
    /// The betas of AdamW or LAMB [default: 0.9,0.999]
    #[arg(long, value_name = "A,B", value_parser = two_numbers)]
    pub(crate) betas: Option<(f64, f64)>,
    /// Their epsilon [default: 1e-8 for AdamW, 1e-6 for LAMB]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(crate) epsilon: Option<f64>,
    /// The weight decay [default: 0 for SGD, else 0.01]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(crate) weight_decay: Option<f64>,
    /// Scale the gradients down whenever their norm is above this
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub(crate) clip_norm: Option<f64>,
    /// Do not train the weights whose name, or the name of a node that uses them, matches
    #[arg(long, value_name = "PATTERN")]
    pub(crate) freeze: Vec<String>,
    /// Train only the weights that match, as for --freeze, such as 'head.*' with --new-head
    #[arg(long, value_name = "PATTERN")]
    pub(crate) train_only: Vec<String>,
    /// Also train the tensors that match, as for --freeze, although the plan lists them as left alone
    #[arg(long, value_name = "PATTERN")]
    pub(crate) also_train: Vec<String>,
    /// Give each use of a shared weight a copy of its own, and let tied copies part
    #[arg(long)]
    pub(crate) untie: bool,
    /// Replace a classifier's last layer, or add one to an encoder, for this many classes
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) new_head: Option<NonZeroUsize>,
    /// The seed of dropout and of a new head [default: 0]
    #[arg(long, value_name = "SEED")]
    pub(crate) seed: Option<u64>,
    /// Let the model's Dropout nodes drop nothing
    #[arg(long)]
    pub(crate) no_dropout: bool,
    /// Held-out inputs as for -i or --data, or a fraction of the rows to hold out; they are scored after each epoch [default with --data: 0.1]
    #[arg(long, value_name = "INPUT|FRACTION")]
    pub(crate) validate: Vec<String>,
    /// The target of the held-out inputs
    #[arg(long, value_name = "FILE", requires = "validate")]
    pub(crate) validate_target: Option<PathBuf>,
    /// Which epoch to save, where rows are held out
    #[arg(long, value_enum, value_name = "EPOCH", default_value = "best")]
    pub(crate) keep: Keep,
    /// Stop once so many epochs in a row have done no better on the held-out rows
    #[arg(long, value_name = "EPOCHS", value_parser = count)]
    pub(crate) patience: Option<NonZeroUsize>,
    /// A .safetensors file that gets the weights and the optimizer's state after each epoch
    #[arg(long, value_name = "FILE")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// Also write it after every so many steps
    #[arg(long, value_name = "STEPS", value_parser = count, requires = "checkpoint")]
    pub(crate) checkpoint_every: Option<NonZeroUsize>,
    /// Replace the --checkpoint file although this run does not resume from it
    #[arg(long, requires = "checkpoint")]
    pub(crate) overwrite_checkpoint: bool,
    /// Go on from a checkpoint; if it is the --checkpoint file, it need not exist yet
    #[arg(long, value_name = "FILE")]
    pub(crate) resume: Option<PathBuf>,
    /// Go on from it although the data, the batches, the loss or the frozen weights differ
    #[arg(long, requires = "resume")]
    pub(crate) resume_anyway: bool,
}

impl Training {
    fn optimizer(&self) -> Optimizer {
        let own = match self.optimizer {
            OptimizerName::Sgd => Optimizer::sgd(0.0),
            OptimizerName::Adamw => Optimizer::adamw(0.0),
            OptimizerName::Lamb => Optimizer::lamb(0.0),
        };
        let own = self.momentum.map_or(own, |momentum| own.momentum(momentum));
        let own = self.betas.map_or(own, |(first, second)| own.betas(first, second));
        let own = self.epsilon.map_or(own, |epsilon| own.epsilon(epsilon));
        let own = self.weight_decay.map_or(own, |decay| own.weight_decay(decay));
        self.clip_norm.map_or(own, |norm| own.clip_norm(norm))
    }

    /// All but what is held out.
    pub(crate) fn tuning(&self) -> Tuning {
        let mut own = Tuning::default();
        (own.columns.text, own.columns.pair) = (self.column.clone(), self.pair_column.clone());
        (own.columns.label, own.goal) = (self.label_column.clone(), self.task);
        (own.epochs, own.batch, own.shuffle, own.seed) =
            (self.epochs, self.batch, self.shuffle, self.seed);
        (own.optimizer, own.learning_rate) = (self.optimizer(), self.lr);
        (own.warmup, own.decay, own.lora, own.lora_alpha) =
            (self.warmup, self.lr_schedule, self.lora, self.lora_alpha);
        (own.freeze, own.train_only) = (self.freeze.clone(), self.train_only.clone());
        (own.also_train, own.dropout) = (self.also_train.clone(), !self.no_dropout);
        (own.keep_last, own.patience) = (self.keep == Keep::Last, self.patience);
        (own.checkpoint, own.checkpoint_every) = (self.checkpoint.clone(), self.checkpoint_every);
        (own.resume, own.resume_anyway) = (self.resume.clone(), self.resume_anyway);
        own.overwrite_checkpoint = self.overwrite_checkpoint;
        own
    }
}

fn two_numbers(text: &str) -> Result<(f64, f64), &'static str> {
    let pair = text.split_once(',');
    let numbers = pair.and_then(|(a, b)| Some((a.trim().parse().ok()?, b.trim().parse().ok()?)));
    numbers.ok_or("it must be two numbers, such as 0.9,0.999")
}
