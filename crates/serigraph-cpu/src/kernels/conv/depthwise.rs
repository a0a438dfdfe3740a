//! The innermost loops of a convolution in which each channel has a filter of its own.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::{Input, TapOffsets, tiles};
use super::writer::TileWriter;
use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::simd::load_or;

/// Windows that no [sweep](super::sweep) takes, for the channels of one panel.
pub(super) struct Depthwise<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a TapOffsets<'a>,
    /// For each tap, the channels, padded to whole vectors.
    pub(super) filters: &'a [f32],
    pub(super) channels: usize,
    pub(super) writer: TileWriter<'a>,
}

impl SimdOp for Depthwise<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        for tile in tiles(self.writer.rows) {
            if tile.len() == TILE_ROWS {
                self.tile::<I, TILE_ROWS>(isa, tile.start);
                continue;
            }
            for row in tile {
                self.tile::<I, 1>(isa, row);
            }
        }
    }
}

impl Depthwise<'_> {
    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize>(&self, isa: I, first: usize) {
        let (ops, windows) = (isa.f32(), self.places.tile::<ROWS>(first));
        for channel in (0..self.channels).step_by(ops.len()) {
            let (len, mut sums) = (ops.len().min(self.channels - channel), [[ops.zero()]; ROWS]);
            let input = Input { values: &self.input.values[channel..], ..self.input };
            let taps = self.filters.chunks_exact(self.channels.next_multiple_of(ops.len()));
            for (tap, filter) in taps.enumerate() {
                let filter = ops.load(&filter[channel..]);
                for row in 0..ROWS {
                    let x = input.at(windows.place(row, tap), len);
                    // SAFETY: `len` floats start there.
                    let x = load_or(isa, unsafe { std::slice::from_raw_parts(x, len) }, 0.0);
                    sums[row][0] = ops.mul_add(x, filter, sums[row][0]);
                }
            }
            self.writer.store::<I, ROWS, 1, true>(isa, sums, first, channel);
        }
    }
}
