//! The fast kernels. Each is plain data that says what to compute, and a method that does it.
//!
//! A kernel checks every access against its buffers, so a wrong description panics and never
//! strays. Its result is dense, and never empty.

#![allow(unsafe_code, reason = "vector instructions, and threads that share a result")]

mod attention;
mod conv;
mod cost;
mod elementwise;
mod fourier;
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
use serigraph_graph::{Fault, SharedBytes};

pub(crate) use self::attention::cached::{CachedAttention, Heads, MergeParts};
pub(crate) use self::attention::forward::{Attention, Mask};
pub(crate) use self::attention::gradient::{AttentionGradient, Mixture, Scores};
pub(crate) use self::conv::byte_pool::BytePool;
pub(crate) use self::conv::pool::{Pool, Sliding, SlidingAxis};
pub(crate) use self::conv::unpool::Unpool;
pub(crate) use self::conv::{Before, Conv, FilterGradient, InnerProducts, PackFilters};
pub(crate) use self::cost::{TASK_COST, calibrate};
pub(crate) use self::elementwise::bytes::{ByteSums, Lookup};
pub(crate) use self::elementwise::chain::Chain;
pub(crate) use self::elementwise::draw::{Counter, Draw};
pub(crate) use self::elementwise::fold::{Fold, Span};
pub(crate) use self::elementwise::instruction::{Action, Instruction, Source};
pub(crate) use self::elementwise::lines::{LineOp, Lines, Unstable};
pub(crate) use self::elementwise::map::Map;
pub(crate) use self::elementwise::moments::Moments;
pub(crate) use self::elementwise::quantize::{Extremes, Floats, Grid, OneElement, Quantize};
pub(crate) use self::elementwise::typed::{Iota, TypedMap, TypedStep};
pub(crate) use self::fourier::Fourier;
pub(crate) use self::matmul::blocks::{BlockGemm, Prepare, Runs, has_runs};
pub(crate) use self::matmul::codes::{self, Codes};
pub(crate) use self::matmul::expanding::Expanding;
pub(crate) use self::matmul::gemm::{Gemm, Left, Unpacked};
pub(crate) use self::matmul::int8::{Coding, IntegerGemm, IntegerRows};
pub(crate) use self::matmul::panels::{PanelRange, Panels};
pub(crate) use self::matmul::scales::Scales;
pub(crate) use self::matmul::typed::TypedProduct;
pub(crate) use self::movement::copy::Copy;
pub(crate) use self::movement::indexed::{Addresses, Gather, Index, Scatter};
pub(crate) use self::movement::load::load;
pub(crate) use self::movement::weighted::WeightedSum;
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
    Moments(Moments),
    Gather(Gather),
    Scatter(Box<Scatter>),
    Fold(Fold),
    Fourier(Fourier),
    InnerProducts(Box<InnerProducts>),
    Iota(Iota),
    TypedProduct(Box<TypedProduct>),
    Pool(Pool),
    BytePool(BytePool),
    ByteSums(ByteSums),
    Lookup(Box<Lookup>),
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
    WeightedSum(Box<WeightedSum>),
    Prepare(Prepare),
    BlockGemm(Box<BlockGemm>),
    CachedAttention(Box<CachedAttention>),
    MergeParts(MergeParts),
}

/// How a weight is packed.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Layout {
    Panels(Panels),
    Codes(Codes),
    Scales(Scales),
}

/// Why a kernel stopped.
#[derive(Debug)]
pub(crate) enum Failure {
    /// A weight that is off chip could not be read.
    Read(io::Error),
    Fault(Fault),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Read(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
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
            Self::Attention(kernel) => kernel.scratch_floats(simd),
            Self::Conv(kernel) => kernel.scratch_floats(simd),
            Self::FilterGradient(kernel) => kernel.scratch_floats(simd),
            Self::PackFilters(_) | Self::Trees(_) | Self::Prepare(_) | Self::MergeParts(_) => 0,
            Self::BlockGemm(kernel) => kernel.scratch_floats(simd),
            Self::CachedAttention(kernel) => kernel.scratch_floats(simd),
            Self::Recurrent(kernel) => kernel.scratch_floats(),
            Self::Sort(kernel) => kernel.scratch_floats(),
            Self::Unpool(kernel) => kernel.scratch_floats(),
            Self::Gemm(kernel) => kernel.scratch_floats(simd),
            Self::Lines(kernel) => kernel.scratch_floats(simd),
            Self::Map(kernel) => kernel.scratch_floats(simd),
            Self::ByteSums(_) | Self::Lookup(_) => 0,
            Self::Moments(kernel) => kernel.scratch_floats(),
            Self::Gather(kernel) => kernel.addresses.scratch_floats(),
            Self::Scatter(kernel) => kernel.addresses.scratch_floats(),
            Self::Fold(kernel) => kernel.scratch_floats(),
            Self::Fourier(kernel) => kernel.scratch_floats(),
            Self::InnerProducts(kernel) => kernel.scratch_floats(simd),
            Self::TypedMap(kernel) => kernel.scratch_floats(),
            Self::WeightedSum(kernel) => kernel.scratch_floats(),
            Self::TypedProduct(kernel) => kernel.scratch_floats(),
            Self::Draw(_) | Self::Iota(_) | Self::Copy(_) | Self::Pool(_) | Self::BytePool(_) => 0,
            Self::IntegerGemm(kernel) => kernel.scratch_floats(simd),
            Self::PackPanels(_) | Self::Extremes(_) | Self::Grid(_) | Self::Quantize(_) => 0,
        }
    }

    /// Whether its result can be written over the operand in `slot`, which is of the same size.
    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        match self {
            Self::Conv(kernel) => kernel.can_overwrite(slot),
            Self::Gemm(Gemm { left, right, unpacked, chain, .. }) => {
                let is_setting = matches!(unpacked, Some(Unpacked::Codes(own)) if own.reads(slot));
                slot != left.slot && slot != *right && !is_setting && chain.can_overwrite(slot)
            }
            Self::Lines(Lines { op: LineOp::Reduce(_), .. }) => false,
            Self::Lines(Lines { source, chain, .. }) => {
                (slot != source.slot || source.is_dense()) && chain.can_overwrite(slot)
            }
            Self::Map(kernel) => kernel.can_overwrite(slot),
            Self::BlockGemm(kernel) => kernel.can_overwrite(slot),
            Self::IntegerGemm(kernel) => kernel.can_overwrite(slot),
            Self::Scatter(kernel) => kernel.can_overwrite(slot),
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
            Self::BlockGemm(kernel) => (kernel.right, kernel.piece_floats()),
            _ => return None,
        };
        Some(Pieces { slot, bytes: floats.saturating_mul(size_of::<f32>()) })
    }

    /// The slot of its weights, if it takes as long as reading them does, a share on each thread.
    pub(crate) fn waits_on(&self) -> Option<usize> {
        const FEW_ROWS: usize = 12;
        let (rows, slot) = match self {
            Self::BlockGemm(kernel) => (kernel.rows, kernel.right),
            Self::Gemm(kernel) => (kernel.left.rows, kernel.right),
            Self::Conv(kernel) => (kernel.sliding.positions(), kernel.filters),
            _ => return None,
        };
        (rows <= FEW_ROWS).then_some(slot)
    }

    /// Runs it. A packed weight that `off_chip` gives for its slot is read piece by piece.
    pub(crate) fn run<'w>(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        off_chip: impl Fn(usize) -> Option<&'w SharedBytes>,
        result: &mut [u8],
    ) -> Result<(), Failure> {
        match self {
            Self::Conv(kernel) => match off_chip(kernel.filters) {
                Some(weight) => kernel.run_off_chip(scheduler, reads, weight, result)?,
                None => kernel.run(scheduler, reads, result),
            },
            Self::Gemm(kernel) => match off_chip(kernel.right) {
                Some(weight) => kernel.run_off_chip(scheduler, reads, weight, result)?,
                None => kernel.run(scheduler, reads, result),
            },
            Self::IntegerGemm(kernel) => match off_chip(kernel.right) {
                Some(weight) => kernel.run_off_chip(scheduler, reads, weight, result)?,
                None => kernel.run(scheduler, reads, result),
            },
            Self::BlockGemm(kernel) => {
                kernel.run(scheduler, reads, off_chip(kernel.right), result)?
            }
            Self::Prepare(kernel) => kernel.run(scheduler, reads, result),
            Self::CachedAttention(kernel) => kernel.run(scheduler, reads, result)?,
            Self::MergeParts(kernel) => kernel.run(scheduler, reads, result),
            Self::Gather(kernel) => kernel.run(scheduler, reads, off_chip(0), result)?,
            Self::Scatter(kernel) => kernel.run(scheduler, reads, result)?,
            Self::TypedMap(kernel) => kernel.run(scheduler, reads, result)?,
            Self::WeightedSum(kernel) => kernel.run(scheduler, reads, result)?,
            Self::TypedProduct(kernel) => kernel.run(scheduler, reads, result),
            Self::Moments(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Fold(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Fourier(kernel) => kernel.run(scheduler, reads, result),
            Self::InnerProducts(kernel) => kernel.run(scheduler, reads, result),
            Self::Iota(kernel) => kernel.run(scheduler, result),
            Self::AttentionGradient(kernel) => kernel.run(scheduler, reads, result),
            Self::Attention(kernel) => kernel.run(scheduler, reads, result),
            Self::FilterGradient(kernel) => kernel.run(scheduler, reads, result),
            Self::PackFilters(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Unpool(kernel) => kernel.run(scheduler, reads, result),
            Self::Recurrent(kernel) => kernel.run(scheduler, reads, result),
            Self::Trees(kernel) => kernel.run(scheduler, reads, result),
            Self::Copy(kernel) => kernel.run(scheduler, reads, result),
            Self::Lines(kernel) => kernel.run(scheduler, reads, result),
            Self::Map(kernel) => kernel.run(scheduler, reads, result),
            Self::Sort(kernel) => kernel.run(scheduler, reads, result),
            Self::Draw(kernel) => kernel.run(scheduler, reads, result),
            Self::Pool(kernel) => kernel.run(scheduler, reads, result),
            Self::BytePool(kernel) => kernel.run(scheduler, reads, result),
            Self::ByteSums(kernel) => kernel.run(scheduler, reads[0], result),
            Self::Lookup(kernel) => kernel.run(scheduler, reads[0], result),
            Self::PackPanels(panels) => panels.run(scheduler, reads[0], result),
            Self::Extremes(kernel) => kernel.run(scheduler, reads, result),
            Self::Grid(kernel) => kernel.run(reads, result),
            Self::Quantize(kernel) => kernel.run(scheduler, reads, result),
        }
        Ok(())
    }
}
