//! The fast kernels. Each is plain data that says what to compute, and a method that does it.
//!
//! A kernel checks every access against its buffers, so a wrong description panics and never
//! strays. Its result is dense, and never empty.

#![allow(unsafe_code, reason = "vector instructions, and threads that share a result")]

mod attention;
mod conv;
mod cost;
mod elementwise;
mod matmul;
mod movement;
mod recurrent;
mod scheduler;
mod simd;
mod sort;
mod team;
mod trees;

use std::io;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

pub(crate) use self::attention::forward::Attention;
pub(crate) use self::attention::gradient::{AttentionGradient, Mixture, Scores};
pub(crate) use self::conv::pool::{Pool, Sliding, SlidingAxis};
pub(crate) use self::conv::unpool::Unpool;
pub(crate) use self::conv::{Conv, FilterGradient, PackFilters};
pub(crate) use self::cost::{PLAIN_COST, TASK_COST, calibrate};
pub(crate) use self::elementwise::chain::{Chain, Instruction, Register};
pub(crate) use self::elementwise::draw::{Counter, Draw};
pub(crate) use self::elementwise::lines::{LineOp, Lines, Unstable};
pub(crate) use self::elementwise::map::Map;
pub(crate) use self::elementwise::narrow::Narrow;
pub(crate) use self::elementwise::quantize::{Extremes, Floats, Grid, OneElement, Quantize};
pub(crate) use self::elementwise::typed::{Function, TypedMap};
pub(crate) use self::matmul::gemm::{Gemm, Left};
pub(crate) use self::matmul::int8::{Coding, IntegerGemm};
pub(crate) use self::matmul::panels::{PanelRange, Panels};
pub(crate) use self::movement::copy::Copy;
pub(crate) use self::movement::load::load;
pub(crate) use self::movement::pick::Pick;
pub(crate) use self::recurrent::Recurrent;
pub(crate) use self::scheduler::Scheduler;
pub(crate) use self::simd::Simd;
pub(crate) use self::sort::Sort;
pub use self::team::PoolTeam;
pub(crate) use self::trees::Trees;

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
    PackPanels(Panels),
    Extremes(Extremes),
    Grid(Grid),
    Quantize(Quantize),
    FilterGradient(Box<FilterGradient>),
    PackFilters(PackFilters),
    Unpool(Unpool),
    Recurrent(Box<Recurrent>),
    Sort(Sort),
    Trees(Trees),
    TypedMap(TypedMap),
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
            Self::PackFilters(_) | Self::Trees(_) => 0,
            Self::Recurrent(kernel) => kernel.scratch_floats(),
            Self::Sort(kernel) => kernel.scratch_floats(),
            Self::Unpool(kernel) => kernel.scratch_floats(),
            Self::Gemm(kernel) => kernel.scratch_floats(simd),
            Self::Lines(kernel) => kernel.scratch_floats(simd),
            Self::Map(kernel) => kernel.chain.scratch_floats(simd),
            Self::Draw(_) | Self::Narrow(_) | Self::TypedMap(_) => 0,
            Self::Copy(_) | Self::Pick(_) | Self::Pool(_) => 0,
            Self::IntegerGemm(kernel) => kernel.scratch_floats(simd),
            Self::PackPanels(_) | Self::Extremes(_) | Self::Grid(_) | Self::Quantize(_) => 0,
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

    /// Runs it. A packed weight that `off_chip` gives for its slot is read piece by piece.
    pub(crate) fn run<'w>(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        off_chip: impl Fn(usize) -> Option<&'w SharedBytes>,
        result: &mut [u8],
    ) -> io::Result<()> {
        let in_pieces = match self {
            Self::Conv(kernel) => off_chip(kernel.filters)
                .map(|weight| kernel.run_off_chip(scheduler, reads, weight, result)),
            Self::Gemm(kernel) => off_chip(kernel.right)
                .map(|weight| kernel.run_off_chip(scheduler, reads, weight, result)),
            Self::IntegerGemm(kernel) => off_chip(kernel.right)
                .map(|weight| kernel.run_off_chip(scheduler, reads, weight, result)),
            _ => None,
        };
        in_pieces.unwrap_or_else(|| {
            self.run_on_chip(scheduler, reads, result);
            Ok(())
        })
    }

    fn run_on_chip(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        match self {
            Self::AttentionGradient(kernel) => kernel.run(scheduler, reads, result),
            Self::Attention(kernel) => kernel.run(scheduler, reads, result),
            Self::Conv(kernel) => kernel.run(scheduler, reads, result),
            Self::FilterGradient(kernel) => kernel.run(scheduler, reads, result),
            Self::PackFilters(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Unpool(kernel) => kernel.run(scheduler, reads, result),
            Self::Recurrent(kernel) => kernel.run(scheduler, reads, result),
            Self::Trees(kernel) => kernel.run(scheduler, reads, result),
            Self::Copy(kernel) => kernel.run(scheduler, reads, result),
            Self::Gemm(kernel) => kernel.run(scheduler, reads, result),
            Self::Lines(kernel) => kernel.run(scheduler, reads, result),
            Self::Map(kernel) => kernel.run(scheduler, reads, result),
            Self::TypedMap(kernel) => kernel.run(scheduler, reads, result),
            Self::Sort(kernel) => kernel.run(scheduler, reads, result),
            Self::Draw(kernel) => kernel.run(scheduler, reads, result),
            Self::Narrow(kernel) => kernel.run(scheduler, reads, result),
            Self::Pick(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Pool(kernel) => kernel.run(scheduler, reads, result),
            Self::IntegerGemm(kernel) => kernel.run(scheduler, reads, result),
            Self::PackPanels(panels) => panels.run(scheduler, reads[0], result),
            Self::Extremes(kernel) => kernel.run(scheduler, reads, result),
            Self::Grid(kernel) => kernel.run(reads, result),
            Self::Quantize(kernel) => kernel.run(scheduler, reads, result),
        }
    }
}
