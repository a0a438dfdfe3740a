//! The broad kinds of error.

use serigraph_compiler::CompileError;
use serigraph_device::BackendError;
use serigraph_onnx::OnnxError;

use super::{CheckpointFault, Error};

/// What an [`Error`] is about, for a caller that treats whole classes alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The tensors, names or calls that the caller gave do not suit the model.
    Input,
    /// The options are invalid, or ask for what cannot be done.
    Options,
    /// A model, an executable or a checkpoint is damaged, or uses what Serigraph lacks.
    Model,
    /// A file could not be read or written, or changed while it was open.
    Io,
    /// The work does not fit the budget, or the machine.
    Memory,
    /// A device is missing, or failed.
    Device,
    /// Training cannot start, or has diverged.
    Training,
    /// The ranks could not work together.
    Cluster,
    /// The caller's own code failed or panicked.
    Callback,
    /// The caller cancelled the run.
    Cancelled,
    /// A bug in Serigraph or in a backend.
    Internal,
}

impl Error {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        use Error::*;
        match self {
            MissingInput { .. }
            | UnknownInput { .. }
            | Batches { .. }
            | RepeatedInput { .. }
            | UnknownOutput { .. }
            | NoValues { .. }
            | RepeatedOutput { .. }
            | OutputBuffer { .. }
            | UnknownAxis { .. }
            | NoSuchWeight { .. }
            | WeightType { .. }
            | RepeatedWeight { .. }
            | ShapeWeight { .. }
            | ExportReplaced
            | EmptyBatch
            | TargetRows { .. }
            | NoSuchClass { .. }
            | Chances { .. }
            | NoProbability { .. }
            | FixedRows { .. }
            | NotStarted
            | Reentered
            | Tensor(_) => ErrorKind::Input,
            RandomStateClosed
            | SharedBudget
            | Offline
            | NotCompiled
            | UnknownWeight(_)
            | UnknownStream { .. }
            | NoSingleRow(_)
            | Padding(_)
            | ConstantWeight { .. }
            | LossScale(_)
            | NoReduction
            | BufferingDepth(_)
            | Options(_)
            | Violations(_)
            | EngineOptions(_) => ErrorKind::Options,
            Checkpoint { fault: CheckpointFault::Read(_) | CheckpointFault::Write(_), .. }
            | Export { .. }
            | Drawing { .. }
            | Cache { .. }
            | Scratch { .. }
            | OffChip { .. } => ErrorKind::Io,
            Checkpoint { fault: CheckpointFault::NotFinite { .. }, .. }
            | NothingFrozen { .. }
            | NothingToTrain
            | NoWeights
            | Quantized { .. }
            | Diverged { .. } => ErrorKind::Training,
            #[cfg(feature = "train")]
            Train(_) => ErrorKind::Training,
            Checkpoint { fault: CheckpointFault::Elsewhere, .. } | Collective(_) | Cluster(_) => {
                ErrorKind::Cluster
            }
            Checkpoint { .. } | Executable { .. } | NoDecoder(_) => ErrorKind::Model,
            HostMemory { .. } | DataTooLarge { .. } => ErrorKind::Memory,
            Thread(_) | NoBackend(_) | NotBuilt(_) | CannotTrain(_) | Device(_) => {
                ErrorKind::Device
            }
            Callback { .. } | CallbackPanic { .. } => ErrorKind::Callback,
            Cancelled => ErrorKind::Cancelled,
            Model(error) => of_model(error),
            Compile(error) => of_compiler(error),
            Backend(error) => of_backend(error),
        }
    }
}

fn of_model(error: &OnnxError) -> ErrorKind {
    match error {
        OnnxError::Read { .. } | OnnxError::Write { .. } | OnnxError::Changed(_) => ErrorKind::Io,
        OnnxError::Input { .. } | OnnxError::InputCount { .. } => ErrorKind::Input,
        OnnxError::UnknownAnchor { .. } => ErrorKind::Options,
        _ => ErrorKind::Model,
    }
}

fn of_compiler(error: &CompileError) -> ErrorKind {
    match error {
        CompileError::DeviceMemory(_) | CompileError::ArenaOverflow => ErrorKind::Memory,
        CompileError::Backend(error) => of_backend(error),
        CompileError::Graph(_) => ErrorKind::Model,
        CompileError::Unsound(_) => ErrorKind::Internal,
        #[cfg(feature = "train")]
        CompileError::Train(_) => ErrorKind::Training,
        _ => ErrorKind::Options,
    }
}

fn of_backend(error: &BackendError) -> ErrorKind {
    match error {
        BackendError::OutOfMemory { .. } => ErrorKind::Memory,
        BackendError::Read(_) | BackendError::Spill(_) => ErrorKind::Io,
        BackendError::Unsupported { .. } => ErrorKind::Model,
        // A fault while running, such as an index out of range, comes from the data.
        BackendError::Graph(_) => ErrorKind::Input,
        BackendError::Cancelled => ErrorKind::Cancelled,
        BackendError::Mismatch(_) => ErrorKind::Internal,
        _ => ErrorKind::Device,
    }
}
