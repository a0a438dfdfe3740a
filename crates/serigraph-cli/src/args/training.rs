//! The flags of `train`, which `plan` also takes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::{ModelArgs, count};

#[derive(Args)]
pub(crate) struct TrainArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// The .onnx file to write: the same model with new weights
    #[arg(short, long, value_name = "FILE")]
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
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum OptimizerName {
    Sgd,
    Adamw,
    Lamb,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Decay {
    Constant,
    Linear,
    Cosine,
}

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub(crate) struct Training {
    /// An .npy or .pb file with each row's class, or the output that it should give
    #[arg(long, value_name = "FILE")]
    pub(crate) target: Option<PathBuf>,
    /// What to make smaller
    #[arg(long, value_enum, default_value = "cross-entropy")]
    pub(crate) loss: LossName,
    /// The output that the loss or the new head goes on [default: the first]
    #[arg(long, value_name = "NAME")]
    pub(crate) output_name: Option<String>,
    /// The rows of each update, over all replicas [default: 32]
    #[arg(long, value_name = "N", value_parser = count)]
    pub(crate) batch: Option<NonZeroUsize>,
    /// How often to go through the data; 0 only writes the model
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) epochs: u32,
    /// Take the rows in a new order in each epoch
    #[arg(long, value_name = "SEED")]
    pub(crate) shuffle: Option<u64>,
    /// How the gradients change the weights
    #[arg(long, value_enum, default_value = "adamw")]
    pub(crate) optimizer: OptimizerName,
    /// The learning rate
    #[arg(long, value_name = "X", default_value = "0.001", allow_negative_numbers = true)]
    pub(crate) lr: f64,
    /// Raise the learning rate evenly over the first steps
    #[arg(long, value_name = "STEPS", default_value = "0")]
    pub(crate) warmup: u64,
    /// How the learning rate falls to zero after that
    #[arg(long, value_enum, value_name = "SHAPE", default_value = "constant")]
    pub(crate) lr_schedule: Decay,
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
    /// Held-out inputs as for -i, or a fraction of the last rows to hold out; they are scored after each epoch
    #[arg(long, value_name = "INPUT|FRACTION")]
    pub(crate) validate: Vec<String>,
    /// The target of the held-out inputs
    #[arg(long, value_name = "FILE", requires = "validate")]
    pub(crate) validate_target: Option<PathBuf>,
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

fn two_numbers(text: &str) -> Result<(f64, f64), &'static str> {
    let pair = text.split_once(',');
    let numbers = pair.and_then(|(a, b)| Some((a.trim().parse().ok()?, b.trim().parse().ok()?)));
    numbers.ok_or("it must be two numbers, such as 0.9,0.999")
}
