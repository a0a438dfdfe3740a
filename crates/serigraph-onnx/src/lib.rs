//! Reads ONNX models and imports them into Serigraph's primitives.
//!
//! A [`Model`] is opened once, without copying its weights. [`Model::import`] then specialises it
//! for concrete input shapes, folding every shape computation away, as often as they change.

mod edit;
mod error;
mod file;
mod host;
mod import;
mod limits;
mod model;
mod node;
mod ops;
mod parameters;
mod signature;

pub use error::OnnxError;
pub use file::labels::Labels;
pub use file::metadata::Metadata;
#[doc(hidden)]
pub use file::{proto, writer};
pub use import::{Given, Imported};
pub use model::Model;
pub use model::contents::{Contents, Declared};
pub use node::context::Dropout;
pub use parameters::reason::Reason;
pub use parameters::ties::Tie;
pub use signature::{Dim, TensorSpec};

/// What Serigraph's other crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::edit::adapters::{Adapter, Lora};
    pub use crate::edit::head::Pooling;
    pub use crate::edit::statistics::{Normalizers, Statistic};
    pub use crate::file::decode::open_tensor;
    pub use crate::file::mapped::{LARGE_PAGE, Watch, map_open_file, map_own_file};
    pub use crate::file::source::map_file;
    pub use crate::file::{AtomicFile, ParseMemory, Privacy, Source};
    pub use crate::host::{Allocator, Call, HostError, HostOp, Loop, LoopOperand, SequenceOp};
    pub use crate::import::{Cursor, Pending, Pick, Position, Rest, Segment, SlotKind};
    pub use crate::limits::LARGEST_SHAPE_INPUT;
    pub use crate::parameters::trainable::TrainableWeight;
}

const _: () = assert!(cfg!(target_endian = "little"), "ONNX weights are used in place");
