//! Everything that building or running a session can report.

mod checkpoint;
mod cluster;
mod defect;
mod kind;

use serigraph_graph::{Graph, Node, Op};
use std::io;
use std::path::PathBuf;

use serigraph_compiler::{CompileError, Shortfall};
use serigraph_core::{DeviceType, TensorError, TensorId, TensorInfo, scratch};
use serigraph_device::{BackendError, CollectiveError, DeviceError};
use serigraph_engine_options::EngineOptionsError;
use serigraph_onnx::{OnnxError, TensorSpec};
use serigraph_options::{ByteSize, OptionsError, Violation, Violations};

pub use self::checkpoint::{CHECKPOINT_VERSION, CheckpointFault};
pub use self::cluster::{ALONE, ClusterError};
pub use self::defect::{Defect, EXECUTABLE_VERSION};
pub use self::kind::ErrorKind;

/// The error of a caller's own code. `?` makes one of any other.
pub type CallbackError = Box<dyn std::error::Error + Send + Sync>;

/// Why a session could not be built or run. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("input `{name}` is missing; the model wants {}", signature(wanted))]
    MissingInput { name: TensorId, wanted: Vec<TensorSpec> },
    #[error("the model has no input `{name}`; it wants {}", signature(wanted))]
    UnknownInput { name: String, wanted: Vec<TensorSpec> },
    #[error(
        "input `{}` is {given}, but `batchesPerStep` asks for {batches} batches of {wanted}; stack them along a new first axis",
        wanted.name()
    )]
    Batches { batches: usize, wanted: TensorSpec, given: TensorInfo },
    #[error("input `{name}` is given twice; give it once")]
    RepeatedInput { name: TensorId },
    #[error("the model has no output `{name}`; it gives {}", quoted(given))]
    UnknownOutput { name: String, given: Vec<TensorId> },
    #[error("input `{name}` is only a shape; give its values to run")]
    NoValues { name: TensorId },
    #[error("output `{name}` is given two places; give it one")]
    RepeatedOutput { name: TensorId },
    #[error("output `{name}` is {wanted}, but its buffer is {given}; size it by `output_infos`")]
    OutputBuffer { name: TensorId, wanted: TensorInfo, given: TensorInfo },
    #[error("the random state is closed to the host; set `enableLoadAndOffloadRNGState`")]
    RandomStateClosed,
    #[error("the run was cancelled")]
    Cancelled,
    #[error("{what} failed: {error}")]
    Callback { what: String, error: CallbackError },
    #[error("{what} panicked: {message}")]
    CallbackPanic { what: String, message: String },
    #[error(
        "cannot start a thread: {0}; raise the system's limit, or use fewer replicas and set `enablePrefetchDatastreams` to false"
    )]
    Thread(io::Error),
    #[error(
        "running on `{0}` needs Graphcore's closed SDK; choose the device `ipu-model` or `cpu`"
    )]
    NoBackend(DeviceType),
    #[error("this build has no backend for `{0}`; turn on the cargo feature `{0}`")]
    NotBuilt(DeviceType),
    #[error(
        "`memory` is set, but a shared executor has the budget; unset it, and give it to the executor"
    )]
    SharedBudget,
    #[error(
        "a callback ran a session within the budget of its own run or compilation, which could wait for ever; use a session with another budget"
    )]
    Reentered,
    #[error("an `offline-ipu` device can plan but not run; choose the device `ipu-model` or `cpu`")]
    Offline,
    #[error("`compileEngine` is false, so the session can only export; leave it unset to run")]
    NotCompiled,
    #[error("{file} {defect}")]
    Executable { file: String, defect: Defect },
    #[error("cannot write {}: {error}", path.as_ref().map_or("the executable".into(), |path| format!("`{}`", path.display())))]
    Export { path: Option<PathBuf>, error: io::Error },
    #[error("cannot write `{}` for `dotChecks`: {error}; choose another `logDir`", path.display())]
    Drawing { path: PathBuf, error: io::Error },
    #[error(
        "not enough memory: the outputs, arenas and weights take {}, but the machine has {}; use smaller inputs, or a smaller `microBatchSize`",
        ByteSize::new(*needed),
        ByteSize::new(*available)
    )]
    HostMemory { needed: u64, available: u64 },
    #[error(
        "node `{node}` needs {bytes} bytes ({}){}, but {reason}",
        ByteSize::new(*bytes),
        decided_by.as_ref().map_or(String::new(), |node| format!(" for a size that `{node}` found in the data"))
    )]
    DataTooLarge { node: String, bytes: u64, decided_by: Option<String>, reason: String },
    #[error(
        "`tensorLocationSettingsOverride` names `{0}`, which is no weight and no node's result; correct it"
    )]
    UnknownWeight(TensorId),
    #[error(
        "`bufferingDepthMap` names `{name}`, which is no input or output; those are {}",
        quoted(streams)
    )]
    UnknownStream { name: TensorId, streams: Vec<TensorId> },
    #[error(
        "no input has an axis called `{name}`, and no node has that name; the named axes are: {}",
        quoted(named)
    )]
    UnknownAxis { name: String, named: Vec<TensorId> },
    #[error("cannot use the cache at `{}`: {error}", path.display())]
    Cache { path: PathBuf, error: io::Error },
    #[error(
        "cannot write the packed weights to a file in `{}`: {error}; {}",
        folder.display(),
        scratch::fix(error)
    )]
    Scratch { folder: PathBuf, error: io::Error },
    #[error("`independentRows` needs a model that takes one row, but {0}")]
    NoSingleRow(Box<OnnxError>),
    #[error("padding cannot be skipped, since {0}; correct `paddingMask`, or unset it")]
    Padding(String),
    #[error("the model is no decoder: {0}; export it for generating text, with its past")]
    NoDecoder(String),
    #[error("the model has no weight `{name}`; `serigraph inspect` lists them")]
    NoSuchWeight { name: TensorId },
    #[error(
        "weight `{name}` is constant; set `constantWeights` to false, or name it in `updatableNamedBuffers`"
    )]
    ConstantWeight { name: TensorId },
    #[error("weight `{name}` is {wanted}, but its new value is {given}; give one of its own type")]
    WeightType { name: TensorId, wanted: TensorInfo, given: TensorInfo },
    #[error("weight `{name}` is given twice; give it once")]
    RepeatedWeight { name: TensorId },
    #[error("weight `{name}` decides a shape, so it cannot change; give it the model's own value")]
    ShapeWeight { name: TensorId },
    #[error(
        "an executable carries the model's own weights, but some were replaced; export from a new session, and replace them after loading"
    )]
    ExportReplaced,
    #[error("the checkpoint `{}` {fault}", path.display())]
    Checkpoint { path: PathBuf, fault: CheckpointFault },
    #[error(
        "cannot keep off-chip tensors in a file in `{}`: {error}; {}",
        folder.display(),
        scratch::fix(error)
    )]
    OffChip { folder: PathBuf, error: io::Error },
    #[error("`paddleSettings.lossScaling` is {0}; give a finite number above 0")]
    LossScale(f32),
    #[cfg(feature = "train")]
    #[error(transparent)]
    Train(#[from] serigraph_train::TrainError),
    #[error(transparent)]
    Collective(#[from] CollectiveError),
    #[error("training does not run on `{0}`; choose the device `cpu` or `ipu-model`")]
    CannotTrain(DeviceType),
    #[error("`{pattern}` matches no float weight, and no node that uses one; correct the pattern")]
    NothingFrozen { pattern: String },
    #[error(
        "the loss depends on no weight that may train; freeze less, name another output, or add a \
         tensor that is left alone with `--also-train`"
    )]
    NothingToTrain,
    #[error(
        "the model has no weight that can train: its stored tensors are all integers, constants, \
         or within subgraphs and functions; export it unquantised, with its parameters as \
         initializers of the main graph, or add a constant with `--also-train`"
    )]
    NoWeights,
    #[error(
        "nothing can train, since no true gradient passes a quantiser, and one follows all of the \
         weights that would ({weights}); train the float model, and quantise the result"
    )]
    Quantized { weights: usize },
    #[error(
        "an update needs one gradient; set `accumulationAndReplicationReductionType` to Sum or Mean"
    )]
    NoReduction,
    #[error("the batch has no rows; give at least one")]
    EmptyBatch,
    #[error(
        "the target is {target}, but the inputs have {rows} rows; give it as many on its first axis"
    )]
    TargetRows { target: TensorInfo, rows: usize },
    #[error(
        "row {row} of the target has class {class}, but the output has {classes}; count from 0, or give the model a new head"
    )]
    NoSuchClass { class: i128, row: usize, classes: usize },
    #[error(
        "in row {row} of the target, the probabilities of the {classes} classes add up to {sum}; make that 1, give the classes as integers, or choose binary cross-entropy if a row may have several"
    )]
    Chances { sum: f64, row: usize, classes: usize },
    #[error(
        "row {row} of the target holds {value}, but binary cross-entropy needs a probability; give 0 to 1, or -100 to ignore it"
    )]
    NoProbability { value: f64, row: usize },
    #[error(
        "the model takes {size} rows at a time, and the batch has {rows}; give a multiple of that, and no other `microBatchSize`"
    )]
    FixedRows { size: usize, rows: usize },
    #[error(
        "step {step} has a loss of {loss}{}, so it was not taken; lower the learning rate, or check the data",
        if loss.is_finite() { " and a gradient that is not finite" } else { "" }
    )]
    Diverged { step: u64, loss: f64 },
    #[error(
        "no step has been taken since the trainer was built or resumed, so there is nothing to checkpoint"
    )]
    NotStarted,
    #[error(transparent)]
    BufferingDepth(Violation),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Options(#[from] OptionsError),
    #[error(transparent)]
    Violations(#[from] Violations),
    #[error(transparent)]
    EngineOptions(#[from] EngineOptionsError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Model(#[from] OnnxError),
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

fn signature(inputs: &[TensorSpec]) -> String {
    let inputs: Vec<_> =
        inputs.iter().map(|input| format!("`{}`: {input}", input.name())).collect();
    if inputs.is_empty() { "none".into() } else { inputs.join(", ") }
}

fn quoted(names: &[TensorId]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// Its node and its bytes.
fn largest_result(graph: &Graph) -> Option<(String, u64)> {
    let made = graph
        .nodes()
        .iter()
        .filter(|node| !matches!(node.op(), Op::Input { .. } | Op::Parameter { .. }));
    let bytes = |node: &Node| graph.info(node.result()).bytes() as u64;
    let largest = made.rev().max_by_key(|node| bytes(node))?;
    Some((largest.origin().name.to_string(), bytes(largest)))
}

impl Error {
    pub(crate) fn shortfall(&self) -> Option<Shortfall> {
        if let Self::Compile(CompileError::DeviceMemory(shortfall)) = self {
            Some(*shortfall)
        } else {
            None
        }
    }

    /// Whether it is a refusal for memory, made before anything ran that gives an output.
    pub(crate) fn is_over_budget(&self) -> bool {
        matches!(self, Self::DataTooLarge { .. }) || self.shortfall().is_some()
    }

    /// Where a `graph` whose shapes follow from an input's values has a result that could never
    /// fit, this names its node.
    pub(crate) fn of_a_given_size(self, graph: &Graph) -> Self {
        match (self.shortfall(), largest_result(graph)) {
            (Some(shortfall), Some((node, bytes))) if bytes > shortfall.available => {
                Self::DataTooLarge { node, bytes, decided_by: None, reason: self.to_string() }
            }
            _ => self,
        }
    }

    /// Where a segment's `graph` does not fit, this names the node with the largest result. The
    /// least budget is left out, since the segments after it may need more.
    pub(crate) fn in_a_later_segment(self, graph: &Graph) -> Self {
        match largest_result(graph).filter(|_| self.kind() == ErrorKind::Memory) {
            Some((node, bytes)) => self.too_large(node, bytes),
            None => self,
        }
    }

    fn too_large(self, node: String, bytes: u64) -> Self {
        let reason = match self.shortfall() {
            Some(Shortfall { needed, available, .. }) => {
                let [over, all] = [needed.saturating_sub(available), available].map(ByteSize::new);
                format!("the run would then hold {over} more than its {all}; raise `memory`")
            }
            None => self.to_string(),
        };
        Self::DataTooLarge { node, bytes, decided_by: None, reason }
    }

    /// A refusal for memory, with the last node that found a size in the data.
    pub(crate) fn decided_by(mut self, decider: Option<&str>) -> Self {
        if let Self::DataTooLarge { node, decided_by, .. } = &mut self {
            *decided_by = decider.filter(|name| name != node).map(String::from);
        } else if let Some((shortfall, node)) = self.shortfall().zip(decider) {
            return self
                .too_large(node.into(), shortfall.needed.saturating_sub(shortfall.available));
        }
        self
    }

    /// Where rows mix, this names the `model`'s own operator, and not a primitive that it became.
    #[doc(hidden)]
    pub fn in_terms_of(mut self, model: &serigraph_onnx::Model) -> Self {
        if let Self::Compile(CompileError::RowsMixOverRanks { mix, .. }) = &mut self
            && let Some(operator) = model.operator_of(&mix.node)
        {
            mix.operation = operator.into();
        }
        self
    }
}
