//! Matrix products of floats, of 8-bit integers and of narrower codes, and the packing of their operands.

mod block_tile;
pub(super) mod blocks;
pub(crate) mod codes;
pub(super) mod depth;
mod dots;
pub(super) mod expanding;
pub(super) mod gemm;
mod halves;
pub(super) mod int8;
mod int8_tile;
pub(super) mod panels;
mod pieces;
pub(super) mod scales;
pub(super) mod tile;
pub(super) mod typed;
