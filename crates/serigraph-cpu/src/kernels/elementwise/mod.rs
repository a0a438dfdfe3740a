//! Work on each element or each line, alone or fused into the kernel that feeds it.

pub(super) mod chain;
pub(super) mod curves;
pub(super) mod draw;
pub(super) mod epilogue;
pub(super) mod lines;
pub(super) mod map;
pub(super) mod narrow;
pub(super) mod quantize;
pub(super) mod typed;
