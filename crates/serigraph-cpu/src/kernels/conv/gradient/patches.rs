//! What a filters' gradient reads of a chunk of windows.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::kernels::conv::tap_offsets::{Input, TapOffsets};
use crate::kernels::simd::load_or;
use crate::matrix::Matrix;

/// Copies `from`, and zeros to the end of its last vector.
#[inline(always)]
fn copy_padded<I: Isa>(isa: I, from: &[f32], to: &mut [f32]) {
    let ops = isa.f32();
    let to = &mut to[..from.len().next_multiple_of(ops.len())];
    for (to, from) in to.chunks_exact_mut(ops.len()).zip(from.chunks(ops.len())) {
        ops.store(load_or(isa, from, 0.0), to);
    }
}

/// Copies the first `columns` of some rows, each padded to whole vectors.
pub(super) struct CopyRows<'a> {
    pub(super) matrix: &'a Matrix,
    pub(super) source: &'a [f32],
    pub(super) rows: Range<usize>,
    pub(super) columns: usize,
    pub(super) out: &'a mut [f32],
}

impl SimdOp for CopyRows<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let width = self.columns.next_multiple_of(isa.f32().len());
        for (row, out) in self.rows.zip(self.out.chunks_exact_mut(width)) {
            copy_padded(isa, &self.source[self.matrix.at(row, 0)..][..self.columns], out);
        }
    }
}

/// Copies some channels of each tap of `depth` windows, a window to a row.
pub(super) struct Patches<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a TapOffsets<'a>,
    pub(super) depth: usize,
    pub(super) taps: usize,
    /// The taps that follow one another in memory, in a window that is clear of the padding.
    pub(super) joined: usize,
    pub(super) channels: usize,
    pub(super) out: &'a mut [f32],
    pub(super) step: usize,
}

impl SimdOp for Patches<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        for (row, out) in self.out.chunks_exact_mut(self.step).take(self.depth).enumerate() {
            let window = self.places.tile::<1>(row);
            let joined = if window.are_inside() { self.joined } else { 1 };
            let (run, mut tap) = (joined * self.channels, 0);
            while tap < self.taps {
                let start = self.input.at(window.place(0, tap), run);
                // SAFETY: `run` floats start there.
                let from = unsafe { std::slice::from_raw_parts(start, run) };
                copy_padded(isa, from, &mut out[tap * self.channels..]);
                tap += joined;
            }
        }
    }
}

/// Where each channel has one filter: adds the products of `depth` windows to each tap's sums.
pub(super) struct DepthwiseSums<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a TapOffsets<'a>,
    pub(super) depth: usize,
    pub(super) channels: usize,
    /// These two have rows of whole vectors.
    pub(super) slopes: &'a [f32],
    pub(super) sums: &'a mut [f32],
}

impl SimdOp for DepthwiseSums<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let (lanes, mut first) = (isa.f32().len(), 0);
        while first < self.channels {
            first += match (self.channels - first) / lanes {
                4.. => self.strip::<I, 4>(isa, first, 4 * lanes),
                2.. => self.strip::<I, 2>(isa, first, 2 * lanes),
                _ => self.strip::<I, 1>(isa, first, lanes.min(self.channels - first)),
            };
        }
    }
}

impl DepthwiseSums<'_> {
    /// Does `len` channels, and gives that number.
    #[inline(always)]
    fn strip<I: Isa, const VECTORS: usize>(&mut self, isa: I, first: usize, len: usize) -> usize {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let width = self.channels.next_multiple_of(lanes);
        let input = Input { values: &self.input.values[first..], ..self.input };
        for (tap, totals) in self.sums.chunks_exact_mut(width).enumerate() {
            let mut sums = [ops.zero(); VECTORS];
            for (row, slopes) in self.slopes.chunks_exact(width).take(self.depth).enumerate() {
                let start = input.at(self.places.tile::<1>(row).place(0, tap), len);
                // SAFETY: `len` floats start there.
                let x = unsafe { std::slice::from_raw_parts(start, len) };
                let slopes = ops.load_many::<VECTORS>(&slopes[first..]);
                for vector in 0..VECTORS {
                    let x = load_or(isa, &x[vector * lanes..], 0.0);
                    sums[vector] = ops.mul_add(x, slopes[vector], sums[vector]);
                }
            }
            for vector in 0..VECTORS {
                let total = &mut totals[first + vector * lanes..];
                ops.store(ops.add(ops.load(total), sums[vector]), total);
            }
        }
        len
    }
}
