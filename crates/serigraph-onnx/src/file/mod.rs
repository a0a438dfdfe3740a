//! The bytes of ONNX files: mapping and decoding them, their tensors, and their external data.

pub(crate) mod atomic;
mod declared;
pub(crate) mod decode;
mod forest;
pub(crate) mod hoist;
pub(crate) mod labels;
pub(crate) mod mapped;
pub(crate) mod memory;
pub(crate) mod metadata;
pub(crate) mod narrow;
pub(crate) mod nodes;
pub(crate) mod order;
pub(crate) mod outputs;
pub(crate) mod pages;
mod privacy;
pub mod proto;
pub(crate) mod source;
pub(crate) mod survey;
pub(crate) mod tables;
pub(crate) mod tensor;
mod tensor_wire;
pub(crate) mod wire;
pub mod writer;

pub use self::atomic::AtomicFile;
pub use self::memory::ParseMemory;
pub use self::privacy::Privacy;
pub use self::source::Source;
