//! Convolutions over an input whose channels are innermost, with a fused chain on each tile, and
//! the other kernels that slide windows.

mod before;
pub(super) mod byte_pool;
mod byte_windows;
mod dense;
mod depthwise;
mod direct;
mod gapped;
mod gradient;
mod inner;
mod packing;
pub(super) mod pool;
mod sweep;
mod tap_offsets;
#[cfg(test)]
mod tests;
mod transforms;
mod transpose;
pub(super) mod unpool;
mod winograd;
mod writer;

use std::io;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

pub(crate) use self::before::Before;
use self::direct::Direct;
pub(crate) use self::gradient::FilterGradient;
pub(crate) use self::inner::InnerProducts;
pub(crate) use self::packing::PackFilters;
use self::sweep::Sweep;
use self::winograd::Winograd;
use super::elementwise::target::Target;
use super::matmul::panels::PanelShape;
use super::scheduler::carve;
use super::{Chain, Scheduler, Simd, Sliding};

/// The result has a row for each window, and a column for each filter.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Conv {
    /// Its channels are adjacent, and no stride is negative.
    pub(crate) sliding: Sliding,
    /// The buffer that holds a packed matrix for each group, with a row for each channel of each tap.
    pub(crate) filters: usize,
    pub(crate) groups: usize,
    /// Each channel has one filter of its own. They are one matrix, with a row for each tap.
    pub(crate) depthwise: bool,
    /// Each sum is made of its own products alone, so that whole numbers and zeros come out exact.
    pub(crate) exact: bool,
    pub(crate) shape: PanelShape,
    pub(crate) chain: Chain,
    /// The convolution that makes its dense input on the way, which then lies in no buffer.
    pub(crate) before: Option<Before>,
}

/// What all the tasks of one run share.
struct Operands<'a> {
    reads: &'a [&'a [u8]],
    input: &'a [f32],
    /// Empty if they are off chip.
    filters: &'a [f32],
    target: Target<'a>,
}

impl Conv {
    fn winograd(&self, simd: Simd) -> Option<Winograd<'_>> {
        Winograd::new(self, simd).filter(|winograd| !self.exact && winograd.is_faster())
    }

    /// The [cost](super::cost) of its sums. A depthwise one loads a vector for each product.
    pub(super) fn cost(&self, simd: Simd) -> f64 {
        let products = self.sliding.positions() as f64 * self.groups as f64;
        let direct = products * (self.shape.words() / simd.lanes()) as f64;
        let direct =
            if self.depthwise { 2.0 * direct } else { direct / self.sliding.spread() as f64 };
        let before = self.before.as_ref().map_or(0.0, |before| before.cost(simd));
        self.winograd(simd).map_or(direct, |winograd| winograd.cost()) + before
    }

    pub(super) fn scratch_floats(&self, simd: Simd) -> usize {
        if let Some(sweep) = Sweep::new(self, simd) {
            return sweep.scratch_floats();
        }
        let direct = Direct::new(self, simd).scratch_floats();
        self.winograd(simd).map_or(direct, |winograd| winograd.scratch_floats().max(direct))
    }

    /// The further scratch of [`run_off_chip`](Self::run_off_chip). Winograd's way has none: it
    /// would transform its input again for each piece, so its filters are loaded whole, as a
    /// sweep's few are.
    pub(crate) fn piece_floats(&self, simd: Simd) -> Option<usize> {
        let is_direct = self.winograd(simd).is_none() && Sweep::new(self, simd).is_none();
        is_direct.then(|| Direct::new(self, simd).piece_floats())
    }

    pub(super) fn can_overwrite(&self, slot: usize) -> bool {
        self.before.is_none()
            && slot != self.sliding.slot
            && slot != self.filters
            && self.chain.can_overwrite(slot)
    }

    fn operands<'a>(&self, reads: &'a [&'a [u8]], result: &'a mut [u8]) -> Operands<'a> {
        Operands {
            reads,
            input: if self.before.is_some() {
                &[]
            } else {
                bytemuck::cast_slice(reads[self.sliding.slot])
            },
            filters: match reads[self.filters] {
                [] => &[],
                bytes => bytemuck::cast_slice(bytes),
            },
            target: Target::new(result, self.shape.columns * self.groups),
        }
    }

    pub(super) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let operands = self.operands(reads, result);
        if let Some(sweep) = Sweep::new(self, scheduler.simd) {
            return sweep.run(scheduler, &operands);
        }
        match self.winograd(scheduler.simd).filter(|_| !may_be_whole(operands.filters)) {
            Some(winograd) => winograd.run(scheduler, &operands),
            None => Direct::new(self, scheduler.simd).run(scheduler, &operands),
        }
    }

    /// As [`run`](Self::run), with filters that are off chip.
    pub(crate) fn run_off_chip(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        filters: &SharedBytes,
        result: &mut [u8],
    ) -> io::Result<()> {
        Direct::new(self, scheduler.simd).run_off_chip(
            scheduler,
            &self.operands(reads, result),
            filters,
        )
    }
}

/// Whether `filters` may all be whole numbers, or 256ths as in a binomial blur, judged by a sample.
/// Direct sums of such products are often exact, and Winograd's never are.
fn may_be_whole(filters: &[f32]) -> bool {
    const SAMPLE: usize = 1024;
    // An odd step meets every column of a panel.
    filters.iter().step_by((filters.len() / SAMPLE) | 1).all(|tap| (tap * 256.0).fract() == 0.0)
}
