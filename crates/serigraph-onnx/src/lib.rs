//! Reads ONNX models and imports them into Serigraph's primitives.
//!
//! A [`Model`] is opened once, without copying its weights. [`Model::import`] then specialises it
//! for concrete input shapes, folding every shape computation away, as often as they change.

mod edit;
mod error;
mod file;
mod import;
mod limits;
mod model;
mod node;
mod ops;
mod parameters;
mod signature;

#[doc(hidden)]
pub use edit::statistics::{Normalizers, Statistic};
pub use error::OnnxError;
#[doc(hidden)]
pub use file::AtomicFile;
#[doc(hidden)]
pub use file::ParseMemory;
#[doc(hidden)]
pub use file::decode::{open_tensor, read_tensor};
#[doc(hidden)]
pub use file::mapped::{LARGE_PAGE, Watch, map_open_file, map_own_file};
#[doc(hidden)]
pub use file::{Source, source::map_file};
#[doc(hidden)]
pub use file::{proto, writer};
pub use import::{Given, Imported};
#[doc(hidden)]
pub use limits::LARGEST_SHAPE_INPUT;
pub use model::Model;
#[doc(hidden)]
pub use model::contents::{Contents, Declared};
#[doc(hidden)]
pub use node::context::Dropout;
pub use parameters::reason::Reason;
pub use parameters::ties::Tie;
#[doc(hidden)]
pub use parameters::trainable::TrainableWeight;
pub use signature::{Dim, TensorSpec};

const _: () = assert!(cfg!(target_endian = "little"), "ONNX weights are used in place");
