//! The fast kernels. Each is plain data that says what to compute, and a method that does it.
//!
//! A kernel checks every access against its buffers, so a wrong description panics and never
//! strays. Its result is dense, and never empty.

#![allow(unsafe_code, reason = "vector instructions, and threads that share a result")]

mod attention;
mod attention_gradient;
mod chain;
mod conv;
mod copy;
mod cost;
mod crew;
mod curves;
mod draw;
mod epilogue;
mod gemm;
mod int8;
mod int8_tile;
mod lines;
mod load;
mod map;
mod narrow;
mod panels;
mod pick;
mod pieces;
mod pool;
mod quantize;
mod simd;
mod team;
mod tile;
mod turn;
mod unpool;

use std::io;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

pub(crate) use self::attention::Attention;
pub(crate) use self::attention_gradient::{AttentionGradient, Mixture, Scores};
pub(crate) use self::chain::{Chain, Instruction, Register};
pub(crate) use self::conv::{Conv, FilterGradient, PackFilters};
pub(crate) use self::copy::Copy;
pub(crate) use self::cost::{PLAIN_BEATS, TASK_BEATS, calibrate};
pub(crate) use self::crew::Crew;
pub(crate) use self::draw::{Counter, Draw};
pub(crate) use self::gemm::{Gemm, Left};
pub(crate) use self::int8::{Coding, IntegerGemm};
pub(crate) use self::lines::{LineOp, Lines, Unstable};
pub(crate) use self::load::load;
pub(crate) use self::map::Map;
pub(crate) use self::narrow::Narrow;
pub(crate) use self::panels::{PanelRange, Panels};
pub(crate) use self::pick::Pick;
pub(crate) use self::pool::{Pool, Sliding, SlidingAxis};
pub(crate) use self::quantize::{Extremes, Floats, Quantize};
pub(crate) use self::simd::Simd;
pub use self::team::PoolTeam;
pub(crate) use self::unpool::Unpool;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FastKernel {
    Attention(Box<Attention>),
    AttentionGradient(Box<AttentionGradient>),
    Conv(Box<Conv>),
    Copy(Copy),
    Draw(Draw),
    Gemm(Gemm),
    Lines(Lines),
    Map(Map),
    Narrow(Narrow),
    Pick(Pick),
    Pool(Pool),
    IntegerGemm(Box<IntegerGemm>),
    PackLevels(Panels),
    Extremes(Extremes),
    Quantize(Quantize),
    FilterGradient(Box<FilterGradient>),
    PackFilters(PackFilters),
    Unpool(Unpool),
}

/// A packed operand that a kernel can read piece by piece.
pub(crate) struct Pieces {
    pub(crate) slot: usize,
    /// The scratch that each thread needs for one piece.
    pub(crate) bytes: usize,
}

impl FastKernel {
    /// The scratch that each thread needs, or `usize::MAX` if it overflows.
    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        match self {
            Self::AttentionGradient(kernel) => kernel.scratch_floats(),
            Self::Attention(kernel) => kernel.scratch_floats(),
            Self::Conv(kernel) => kernel.scratch_floats(simd),
            Self::FilterGradient(kernel) => kernel.scratch_floats(simd),
            Self::PackFilters(_) => 0,
            Self::Unpool(kernel) => kernel.scratch_floats(),
            Self::Gemm(kernel) => kernel.scratch_floats(simd),
            Self::Lines(kernel) => kernel.scratch_floats(simd),
            Self::Map(kernel) => kernel.chain.scratch_floats(simd),
            Self::Draw(_) | Self::Narrow(_) => 0,
            Self::Copy(_) | Self::Pick(_) | Self::Pool(_) => 0,
            Self::IntegerGemm(kernel) => kernel.scratch_floats(simd),
            Self::PackLevels(_) | Self::Extremes(_) | Self::Quantize(_) => 0,
        }
    }

    /// Whether its result can be written over the operand in `slot`, which is of the same size.
    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        match self {
            Self::Conv(kernel) => kernel.can_overwrite(slot),
            Self::Gemm(Gemm { left, right, chain, .. }) => {
                slot != left.slot && slot != *right && chain.can_overwrite(slot)
            }
            Self::Lines(Lines { op: LineOp::Reduce(_), .. }) => false,
            Self::Lines(Lines { source, chain, .. }) => {
                (slot != source.slot || source.is_dense()) && chain.can_overwrite(slot)
            }
            Self::Map(kernel) => kernel.chain.can_overwrite(slot),
            Self::IntegerGemm(kernel) => kernel.can_overwrite(slot),
            _ => false,
        }
    }

    /// The operand that it can read piece by piece, and the further scratch that this takes.
    pub(crate) fn pieces(&self, simd: Simd) -> Option<Pieces> {
        let (slot, floats) = match self {
            Self::Conv(kernel) => (kernel.filters, kernel.piece_floats(simd)?),
            Self::Gemm(kernel) if kernel.unpacked.is_none() => {
                (kernel.right, kernel.piece_floats())
            }
            Self::IntegerGemm(kernel) => (kernel.right, kernel.piece_floats()),
            _ => return None,
        };
        Some(Pieces { slot, bytes: floats.saturating_mul(size_of::<f32>()) })
    }

    /// Runs it, reading piece by piece the packed weight that `off_chip` gives for its slot, if any.
    pub(crate) fn run<'w>(
        &self,
        crew: &mut Crew<'_>,
        reads: &[&[u8]],
        off_chip: impl Fn(usize) -> Option<&'w SharedBytes>,
        result: &mut [u8],
    ) -> io::Result<()> {
        let in_pieces = match self {
            Self::Conv(kernel) => off_chip(kernel.filters)
                .map(|weight| kernel.run_off_chip(crew, reads, weight, result)),
            Self::Gemm(kernel) => off_chip(kernel.right)
                .map(|weight| kernel.run_off_chip(crew, reads, weight, result)),
            Self::IntegerGemm(kernel) => off_chip(kernel.right)
                .map(|weight| kernel.run_off_chip(crew, reads, weight, result)),
            _ => None,
        };
        in_pieces.unwrap_or_else(|| {
            self.run_on_chip(crew, reads, result);
            Ok(())
        })
    }

    fn run_on_chip(&self, crew: &mut Crew<'_>, reads: &[&[u8]], result: &mut [u8]) {
        match self {
            Self::AttentionGradient(kernel) => kernel.run(crew, reads, result),
            Self::Attention(kernel) => kernel.run(crew, reads, result),
            Self::Conv(kernel) => kernel.run(crew, reads, result),
            Self::FilterGradient(kernel) => kernel.run(crew, reads, result),
            Self::PackFilters(kernel) => kernel.run(crew, reads[0], result),
            Self::Unpool(kernel) => kernel.run(crew, reads, result),
            Self::Copy(kernel) => kernel.run(crew, reads, result),
            Self::Gemm(kernel) => kernel.run(crew, reads, result),
            Self::Lines(kernel) => kernel.run(crew, reads, result),
            Self::Map(kernel) => kernel.run(crew, reads, result),
            Self::Draw(kernel) => kernel.run(crew, reads, result),
            Self::Narrow(kernel) => kernel.run(crew, reads, result),
            Self::Pick(kernel) => kernel.run(crew, reads[0], result),
            Self::Pool(kernel) => kernel.run(crew, reads, result),
            Self::IntegerGemm(kernel) => kernel.run(crew, reads, result),
            Self::PackLevels(panels) => panels.run(crew, reads[0], result),
            Self::Extremes(kernel) => kernel.run(crew, reads, result),
            Self::Quantize(kernel) => kernel.run(crew, reads, result),
        }
    }
}
