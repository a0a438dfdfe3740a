//! A run's weights, optimizer state and progress, as a safetensors file.
//! `docs/reference/checkpoints.md` gives the format.

mod basis;
mod progress;
mod read;
mod write;

use std::collections::BTreeMap;
use std::io;

use safetensors::Dtype;
use serigraph_core::DType;
use serigraph_graph::SharedBytes;
use serigraph_runtime::CheckpointFault;
use serigraph_runtime::error::CHECKPOINT_VERSION as VERSION;
use serigraph_runtime::store::checksum::for_each_chunk;
use twox_hash::XxHash3_128;

pub(crate) use self::basis::Basis;
pub(crate) use self::progress::Progress;
pub(crate) use self::read::Checkpoint;

const FORMAT: &str = "serigraph-checkpoint";

/// What the weights are called by, beside the names of an optimizer's states.
const WEIGHT: &str = "weight";

const TYPES: [(DType, Dtype); 4] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
];

/// A file starts with the length of its header.
const LENGTH_BYTES: usize = size_of::<u64>();

/// The checksum's digits follow this in the header, and are zeros while it is computed.
const CHECKSUM: &[u8] = br#""checksum":""#;
const CHECKSUM_DIGITS: usize = 32;

type Metadata = BTreeMap<String, String>;

/// Where a header keeps its metadata.
const METADATA: &str = "__metadata__";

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
