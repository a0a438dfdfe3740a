//! Matrix products of floats and of 8-bit integers, and the packing of their operands.

mod dots;
pub(super) mod gemm;
pub(super) mod int8;
mod int8_tile;
pub(super) mod panels;
mod pieces;
pub(super) mod tile;
pub(super) mod typed;
