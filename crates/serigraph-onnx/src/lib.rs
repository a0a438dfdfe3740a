//! Reads ONNX models and imports them into Serigraph's primitives.
//!
//! A [`Model`] is opened once, without copying its weights. [`Model::import`] then specialises it
//! for concrete input shapes, folding every shape computation away, as often as they change.

mod anchors;
mod axes;
mod bulk;
mod constant_weights;
mod contents;
mod decode;
mod draft;
mod edit;
mod error;
mod evidence;
mod fold;
mod formula;
mod head;
mod hoist;
mod import;
mod item;
mod library;
mod limits;
mod mapped;
mod model;
mod node;
mod ops;
mod order;
mod placed;
#[doc(hidden)]
pub mod proto;
mod quantized;
mod reason;
mod relocate;
mod role;
mod rope;
mod save;
mod signature;
mod source;
mod statistics;
mod survey;
mod tensor;
mod tensor_wire;
mod ties;
mod trail;
mod trainable;
mod untie;
mod uses;
mod values;
mod wire;
mod wiring;
mod work;
#[doc(hidden)]
pub mod writer;

#[doc(hidden)]
pub use bulk::Bulk;
#[doc(hidden)]
pub use contents::{Contents, Declared};
#[doc(hidden)]
pub use decode::{open_tensor, read_tensor};
#[doc(hidden)]
pub use draft::Draft;
pub use error::OnnxError;
#[doc(hidden)]
pub use import::Dropout;
pub use import::{Given, Imported};
#[doc(hidden)]
pub use limits::LARGEST_SHAPE_INPUT;
#[doc(hidden)]
pub use mapped::{LARGE_PAGE, Watch, map_open_file, map_own_file};
pub use model::Model;
pub use reason::Reason;
pub use signature::{Dim, TensorSpec};
#[doc(hidden)]
pub use source::{Source, map_file};
#[doc(hidden)]
pub use statistics::{Normalizers, Statistic};
pub use ties::Tie;
#[doc(hidden)]
pub use trainable::TrainableWeight;

const _: () = assert!(cfg!(target_endian = "little"), "ONNX weights are used in place");
