//! Matrix products of floats and of 8-bit integers, and the packing of their operands.

pub(super) mod gemm;
pub(super) mod int8;
pub(super) mod int8_tile;
pub(super) mod panels;
mod pieces;
pub(super) mod tile;
