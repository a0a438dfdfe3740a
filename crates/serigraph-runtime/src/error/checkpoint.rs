//! Why a checkpoint could not be read or written.

use std::io;

use serigraph_core::TensorId;

/// The latest format of checkpoints.
pub const CHECKPOINT_VERSION: u64 = 2;

/// Why a checkpoint could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum CheckpointFault {
    #[error("cannot be read: {0}")]
    Read(io::Error),
    #[error("cannot be written: {0}")]
    Write(io::Error),
    #[error("was not written by the first replica, whose own error has the cause")]
    Elsewhere,
    #[error(
        "is left as it was, since weight `{name}` is no longer finite; lower the learning rate, or clip the gradients"
    )]
    NotFinite { name: TensorId },
    #[error("is not one that Serigraph wrote; give a file that `--checkpoint` made")]
    Foreign,
    #[error(
        "has format version {version}, but this release reads up to {CHECKPOINT_VERSION}; upgrade Serigraph"
    )]
    Later { version: u64 },
    #[error("is cut short; copy it again, or start the run anew")]
    Truncated,
    #[error("is damaged: {what}; copy it again, or start the run anew")]
    Damaged { what: String },
    #[error("is of the optimizer {found}, but this run's is {wanted}; choose the same")]
    OtherOptimizer { found: String, wanted: String },
    #[error("is of another model: {difference}; give the same model, and freeze the same weights")]
    OtherModel { difference: String },
    #[error(
        "is of another model, or another frozen backbone: {difference}; give the model that it was \
         trained on, or go on with this one by `--resume-anyway`"
    )]
    OtherBackbone { difference: String },
}
