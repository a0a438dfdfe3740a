//! A run's weights, optimizer state and progress, as a safetensors file. `docs/checkpoints.md`
//! gives the format.

mod basis;
mod progress;
mod read;
mod write;

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use serigraph_core::{DType, TensorId};
use serigraph_graph::SharedBytes;
use twox_hash::XxHash3_128;

pub(crate) use self::basis::Basis;
pub(crate) use self::progress::Progress;
pub(crate) use self::read::Checkpoint;
use crate::checksum::for_each_chunk;

const FORMAT: &str = "serigraph-checkpoint";
const VERSION: u64 = 2;

/// What the weights are called by, beside the names of an optimizer's states.
const WEIGHT: &str = "weight";

const TYPES: [(DType, &str); 4] =
    [(DType::F64, "F64"), (DType::F32, "F32"), (DType::F16, "F16"), (DType::BF16, "BF16")];

/// A file starts with the length of its header.
const LENGTH_BYTES: usize = size_of::<u64>();

/// The checksum's digits follow this in the header, and are zeros while it is computed.
const CHECKSUM: &[u8] = br#""checksum":""#;
const CHECKSUM_DIGITS: usize = 32;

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
        "has format version {version}, but this release reads up to {VERSION}; upgrade Serigraph"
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

type Metadata = BTreeMap<String, String>;

#[derive(Deserialize, Serialize)]
struct Header<Tensors = BTreeMap<String, Entry>> {
    #[serde(rename = "__metadata__")]
    metadata: Metadata,
    #[serde(flatten)]
    tensors: Tensors,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

fn key(kind: &str, variable: &str) -> String {
    format!("{kind}/{variable}")
}

/// Where the checksum's digits lie in `header`.
fn checksum_place(header: &[u8]) -> Option<std::ops::Range<usize>> {
    let start =
        header.windows(CHECKSUM.len()).position(|bytes| bytes == CHECKSUM)? + CHECKSUM.len();
    Some(start..start + CHECKSUM_DIGITS).filter(|place| place.end <= header.len())
}

fn checksum(header: &[u8], data: &SharedBytes) -> io::Result<String> {
    let mut hasher = XxHash3_128::new();
    hasher.write(header);
    for_each_chunk(data, &mut Vec::new(), |chunk| {
        hasher.write(chunk);
        Ok(())
    })?;
    Ok(format!("{:0CHECKSUM_DIGITS$x}", hasher.finish_128()))
}
