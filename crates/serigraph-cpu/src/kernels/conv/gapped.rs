//! Convolves an input with zeros between its elements, as a transposed convolution and the gradient
//! of a strided one do, without multiplying those.
//!
//! Windows of one phase have the same taps in the gaps, so tiles are made of them.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::{Input, TapOffsets, tiles};
use super::writer::TileWriter;
use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::{Sliding, SlidingAxis};

impl SlidingAxis {
    fn spacing(&self) -> usize {
        if self.input.len > 1 { self.window.padding.between + 1 } else { 1 }
    }
}

impl Sliding {
    /// By how much the gaps spread the input.
    pub(super) fn spread(&self) -> usize {
        self.axes.iter().map(SlidingAxis::spacing).fold(1, usize::saturating_mul)
    }

    /// Each axis, innermost first, and the start of window `position` on it.
    fn starts(&self, mut position: usize) -> impl Iterator<Item = (&SlidingAxis, usize)> {
        self.axes.iter().rev().map(move |axis| {
            let output = position % axis.outputs;
            position /= axis.outputs;
            (axis, output * axis.window.stride)
        })
    }

    /// Windows that have the same number here are of one phase.
    fn phase(&self, position: usize) -> usize {
        self.starts(position).fold(0, |phase, (axis, start)| {
            phase * axis.spacing().min(axis.outputs) + start / axis.window.stride % axis.spacing()
        })
    }

    fn is_in_a_gap(&self, position: usize, mut tap: usize) -> bool {
        self.starts(position).any(|(axis, start)| {
            let at = start + tap % axis.window.size * axis.window.dilation;
            tap /= axis.window.size;
            !at.abs_diff(axis.window.padding.before).is_multiple_of(axis.spacing())
        })
    }
}

/// The windows of a block, by phase.
pub(super) struct Phases<'a> {
    sliding: &'a Sliding,
    first: usize,
    /// A phase and a row of the block, in order.
    rows: &'a [[usize; 2]],
    /// Room for the taps that count in one phase.
    taps: &'a mut [usize],
}

impl<'a> Phases<'a> {
    /// The scratch that `windows` windows take, in whole cache lines.
    pub(super) fn floats(sliding: &Sliding, windows: usize) -> usize {
        sliding.taps().saturating_add(2 * windows).div_ceil(8).saturating_mul(16)
    }

    pub(super) fn new(
        sliding: &'a Sliding,
        positions: Range<usize>,
        scratch: &'a mut [f32],
    ) -> Self {
        let (taps, rest) = bytemuck::cast_slice_mut(scratch).split_at_mut(sliding.taps());
        let (first, rows) = (positions.start, &mut rest.as_chunks_mut().0[..positions.len()]);
        for (row, entry) in rows.iter_mut().enumerate() {
            *entry = [sliding.phase(first + row), row];
        }
        rows.sort_unstable();
        Self { sliding, first, rows, taps }
    }

    /// Calls `visit` with the rows of each phase, and their taps that are not in the gaps.
    pub(super) fn for_each(&mut self, mut visit: impl FnMut(&[[usize; 2]], &[usize])) {
        for rows in self.rows.chunk_by(|a, b| a[0] == b[0]) {
            let (position, mut count) = (self.first + rows[0][1], 0);
            for tap in (0..self.taps.len()).filter(|&tap| !self.sliding.is_in_a_gap(position, tap))
            {
                self.taps[count] = tap;
                count += 1;
            }
            visit(rows, &self.taps[..count]);
        }
    }
}

/// Multiplies the windows of one phase by one packed panel.
pub(super) struct Gapped<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a TapOffsets<'a>,
    pub(super) rows: &'a [[usize; 2]],
    pub(super) taps: &'a [usize],
    pub(super) channels: usize,
    pub(super) filters: &'a [f32],
    pub(super) writer: TileWriter<'a>,
}

impl SimdOp for Gapped<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.writer.columns.div_ceil(isa.f32().len()) {
            1 => self.tiles::<I, 1>(isa),
            2 => self.tiles::<I, 2>(isa),
            3 => self.tiles::<I, 3>(isa),
            _ => self.tiles::<I, 4>(isa),
        }
    }
}

impl Gapped<'_> {
    #[inline(always)]
    fn tiles<I: Isa, const VECTORS: usize>(&self, isa: I) {
        for tile in tiles(self.rows.len()) {
            match tile.len() {
                5.. => self.tile::<I, TILE_ROWS, VECTORS>(isa, &self.rows[tile]),
                3.. => self.tile::<I, 4, VECTORS>(isa, &self.rows[tile]),
                _ => self.tile::<I, 2, VECTORS>(isa, &self.rows[tile]),
            }
        }
    }

    /// If there are too few `rows`, the last is computed twice.
    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize, const VECTORS: usize>(&self, isa: I, rows: &[[usize; 2]]) {
        let (ops, channels) = (isa.f32(), self.channels);
        let (columns, mut sums) = (VECTORS * ops.len(), [[ops.zero(); VECTORS]; ROWS]);
        for &tap in self.taps {
            let mut a = [std::ptr::null(); ROWS];
            for row in 0..ROWS {
                let window = self.places.tile::<1>(rows[row.min(rows.len() - 1)][1]);
                a[row] = self.input.at(window.place(0, tap), channels);
            }
            let b = &self.filters[tap * channels * columns..][..channels * columns];
            for (k, b) in b.chunks_exact(columns).enumerate() {
                let b = ops.load_many::<VECTORS>(b);
                for row in 0..ROWS {
                    // SAFETY: `channels` floats start there, and `b` has no more rows than that.
                    let a = ops.splat(unsafe { *a[row].add(k) });
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.mul_add(a, b[vector], sums[row][vector]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            if let Some(&[_, own]) = rows.get(row) {
                self.writer.store::<I, 1, VECTORS, true>(isa, [sums[row]], own, 0);
            }
        }
    }
}
