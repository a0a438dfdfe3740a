//! The command line's grammar.

mod tasks;
mod training;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use serigraph::core::TensorId;
use serigraph::options::{AnchorReturnType, ByteSize, DataFlowError};
use serigraph::{DeviceType, SessionOptions};

pub(crate) use self::tasks::{
    ClassifyArgs, EmbedArgs, Format, GenerateArgs, RerankArgs, ServeArgs, TaskArgs, TextsArgs,
    TranscribeArgs,
};
pub(crate) use self::training::{EvaluateArgs, LossName, TrainArgs, Training};
use crate::error::CliError;
use crate::files::has_extension;

/// Compiles, runs and trains ONNX models.
#[derive(Parser)]
#[command(name = "serigraph", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Log what the compiler and the runtime do
    #[arg(short, long, global = true)]
    pub(crate) verbose: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a model, and show its plan, the time taken and a summary of the outputs
    Run(RunArgs),
    /// Turn texts into vectors
    Embed(EmbedArgs),
    /// Give each text its likeliest label
    Classify(ClassifyArgs),
    /// Order texts by how well they answer a query
    Rerank(RerankArgs),
    /// Generate text with a language model, or chat with it
    Generate(GenerateArgs),
    /// Write down the speech in sound files
    Transcribe(TranscribeArgs),
    /// Serve models over HTTP, with the APIs of OpenAI, text-embeddings-inference and KServe
    Serve(ServeArgs),
    /// Fine-tune a model on your own data, and write it with its new weights
    Train(TrainArgs),
    /// Score a model on a table of text: its loss, accuracy, F1 by class or perplexity
    Evaluate(EvaluateArgs),
    /// Show how a model would run, or with --loss how it would train, and why
    Plan(PlanArgs),
    /// Compile a model, and export it as a .serigraph file
    Compile(CompileArgs),
    /// Time a model, from tensors in memory to tensors in memory
    Bench(BenchArgs),
    /// List a model's inputs, outputs, weights and operators, and any operators that Serigraph lacks
    Inspect(InspectArgs),
    /// Show the resolved options, their effects, the engine flags and the fingerprint
    Options(OptionsArgs),
    /// List or clear the cache of packed weights and programs
    Cache(CacheArgs),
    /// List the devices
    Devices(DevicesArgs),
    /// Hold a device's results against the reference evaluator, on some thousand small graphs
    Selftest(Settings),
}

impl Command {
    /// The model that it makes a plan for.
    pub(crate) fn model(&self) -> Option<&ModelArgs> {
        match self {
            Self::Run(args) => Some(&args.model),
            Self::Train(args) => Some(&args.model),
            Self::Plan(args) => Some(&args.model),
            Self::Compile(args) => Some(&args.model),
            Self::Bench(args) => Some(&args.model),
            _ => None,
        }
    }
}

#[derive(Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// An .npz or .safetensors file, or a folder that gets one .npy for each output
    #[arg(short, long)]
    pub(crate) output: Option<PathBuf>,
    /// Make the draws of random operators repeatable
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    #[command(flatten)]
    pub(crate) profile: ProfileArgs,
}

#[derive(Args)]
pub(crate) struct ProfileArgs {
    /// List the steps by time, with their speed, kind of kernel and source nodes
    #[arg(long)]
    pub(crate) profile: bool,
    /// Write the steps' timeline to a .json file that Perfetto opens
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(trace))]
    pub(crate) trace: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct PlanArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Also write a self-contained page, with memory over time and the pipeline's timeline
    #[arg(long, value_name = "FILE", conflicts_with = "Training")]
    pub(crate) html: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) bounds: Bounds,
    #[command(flatten)]
    pub(crate) training: Option<Training>,
}

#[derive(Args)]
pub(crate) struct Bounds {
    /// The most that a size from data will be, by the name of its node or its operator
    #[arg(long, value_name = "NODE=N", value_parser = named_size)]
    pub(crate) largest: Vec<(String, usize)>,
}

#[derive(Args)]
pub(crate) struct CompileArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// The .serigraph file to write
    #[arg(short, long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(executable))]
    pub(crate) output: PathBuf,
    #[command(flatten)]
    pub(crate) bounds: Bounds,
}

#[derive(Args)]
pub(crate) struct BenchArgs {
    #[command(flatten)]
    pub(crate) model: ModelArgs,
    /// How many runs to time, after warming up
    #[arg(long, value_name = "N", default_value = "20", value_parser = count)]
    pub(crate) runs: NonZeroUsize,
    /// Time one run on each of these files of inputs, compiling included, after warming up on --input
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "inputs", conflicts_with = "runs")]
    pub(crate) each: Vec<String>,
    /// Make the draws of random operators repeatable
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    #[command(flatten)]
    pub(crate) profile: ProfileArgs,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct InspectArgs {
    /// An .onnx or .serigraph file, or `hf:OWNER/REPO[@REVISION]/PATH`
    pub(crate) model: PathBuf,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct OptionsArgs {
    #[command(flatten)]
    pub(crate) settings: Settings,
    /// Show the effects in training, not in inference
    #[arg(long)]
    pub(crate) train: bool,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum CacheAction {
    List,
    Clear,
}

#[derive(Args)]
pub(crate) struct CacheArgs {
    #[arg(value_enum, default_value = "list")]
    pub(crate) action: CacheAction,
    #[command(flatten)]
    pub(crate) settings: Settings,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct DevicesArgs {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args, Clone)]
pub(crate) struct ModelArgs {
    /// An .onnx or .serigraph file, or `hf:OWNER/REPO[@REVISION]/PATH`; with --data, a model's folder
    pub(crate) model: PathBuf,
    /// NAME=FILE (.npy or ONNX .pb), or an .npz or .safetensors file of named tensors; with none, the data is synthetic
    #[arg(short, long = "input", value_name = "INPUT")]
    pub(crate) inputs: Vec<String>,
    /// The size of a named axis of the synthetic data [default: 1, but `compile` needs it]
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size, conflicts_with = "inputs")]
    pub(crate) dims: Vec<(String, usize)>,
    #[command(flatten)]
    pub(crate) settings: Settings,
}

#[derive(Args, Clone)]
pub(crate) struct Settings {
    /// A TOML or JSON file of session options
    #[arg(long, value_name = "FILE")]
    pub(crate) options: Option<PathBuf>,
    /// One option, by its dotted key; it overrides the file
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = pair)]
    sets: Vec<(String, String)>,
    /// A tensor to give in place of the model's outputs; TYPE is All, Final, Sum or EveryN(N) [default: All]
    #[arg(long = "anchor", value_name = "NAME[=TYPE]", value_parser = anchor)]
    anchors: Vec<(TensorId, AnchorReturnType)>,
    /// cpu, cuda, ipu-model, offline-ipu or ipu
    #[arg(long, value_name = "TYPE")]
    device: Option<DeviceType>,
    /// How many devices
    #[arg(long, value_name = "N", value_parser = count)]
    devices: Option<NonZeroUsize>,
    /// The most memory to use, such as 64MiB or 2GB: for the whole process on the CPU, else for each device
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// How many threads [default: all that the process may use]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// The folder of the cache [default: `serigraph` in the user's cache folder]
    #[arg(long, value_name = "DIR", value_parser = NonEmptyStringValueParser::new())]
    cache: Option<String>,
    /// Neither read nor write the cache
    #[arg(long, conflicts_with = "cache")]
    no_cache: bool,
}

/// Where the command line caches, unless it is told otherwise.
pub(crate) fn user_cache() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("serigraph"))
}

impl Settings {
    /// Overrides `options` by the file's, then by `--set`, and then by the flags of their own.
    pub(crate) fn apply(&self, options: &mut SessionOptions) -> Result<(), serigraph::Error> {
        if let Some(file) = &self.options {
            options.overlay(&SessionOptions::from_file(file)?)?;
        }
        let flags = [
            self.device.map(|device| ("deviceType".into(), device.to_string())),
            self.devices.map(|count| ("deviceCount".into(), count.to_string())),
            self.memory.map(|size| ("memory".into(), size.bytes().to_string())),
            self.threads.map(|count| ("threads".into(), count.to_string())),
        ];
        for (key, value) in self.sets.iter().chain(flags.iter().flatten()) {
            options.set(key, value)?;
        }
        if let Some(folder) = &self.cache {
            options.set_enable_engine_caching(true).set_cache_path(folder);
        } else if self.no_cache {
            options.set_enable_engine_caching(false);
        }
        if !self.anchors.is_empty() {
            options.set_anchors(BTreeMap::from_iter(self.anchors.iter().cloned()));
        }
        Ok(())
    }

    /// The options that they set.
    pub(crate) fn resolve(&self) -> Result<SessionOptions, CliError> {
        let mut options = SessionOptions::default();
        self.apply(&mut options)?;
        Ok(options)
    }
}

fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "it must be a whole number, 1 or more")
}

/// The extension keeps a slip from replacing the model or its data.
fn executable(path: PathBuf) -> Result<PathBuf, &'static str> {
    if has_extension(&path, "serigraph") { Ok(path) } else { Err("it must end in .serigraph") }
}

/// Likewise, and no output has this extension.
fn trace(path: PathBuf) -> Result<PathBuf, &'static str> {
    if has_extension(&path, "json") { Ok(path) } else { Err("it must end in .json") }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it needs an `=`")
}

fn anchor(text: &str) -> Result<(TensorId, AnchorReturnType), DataFlowError> {
    let (name, how) = text.rsplit_once('=').unwrap_or((text, "All"));
    Ok((name.into(), how.parse()?))
}

fn named_size(text: &str) -> Result<(String, usize), &'static str> {
    let (name, size) = text.rsplit_once('=').ok_or("it needs an `=`")?;
    Ok((name.into(), size.parse().map_err(|_| "the size must be a whole number")?))
}
