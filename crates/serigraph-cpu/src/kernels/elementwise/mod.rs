//! Work on each element or each line, alone or fused into the kernel that feeds it.

pub(super) mod bytes;
pub(super) mod chain;
pub(super) mod convert;
pub(super) mod curves;
pub(super) mod draw;
pub(super) mod epilogue;
pub(super) mod fold;
pub(super) mod instruction;
pub(super) mod lines;
pub(super) mod loops;
pub(super) mod map;
pub(super) mod moments;
pub(super) mod quantize;
mod requantize;
mod strip;
pub(super) mod target;
pub(super) mod typed;
