//! The bytes of ONNX files: mapping and decoding them, their tensors, and their external data.

pub(crate) mod bulk;
mod declared;
pub(crate) mod decode;
pub(crate) mod draft;
pub(crate) mod hoist;
pub(crate) mod mapped;
pub(crate) mod nodes;
pub(crate) mod order;
pub mod proto;
pub(crate) mod source;
pub(crate) mod survey;
pub(crate) mod tensor;
mod tensor_wire;
pub(crate) mod trail;
pub(crate) mod wire;
pub mod writer;

pub use self::bulk::Bulk;
pub use self::draft::Draft;
pub use self::source::Source;
