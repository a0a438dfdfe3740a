//! The innermost loops of a convolution: tiles of sums that stay in registers.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::{Input, TapOffsets, tiles};
use super::writer::TileWriter;
use crate::kernels::matmul::depth::{Fetch, add_products};
use crate::kernels::matmul::tile::TILE_ROWS;

/// Multiplies some taps of a block of windows by one packed panel, a tile at a time.
pub(super) struct Dense<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a TapOffsets<'a>,
    pub(super) taps: Range<usize>,
    /// The taps that follow one another in memory, in a window that is clear of the padding.
    pub(super) joined: usize,
    pub(super) channels: usize,
    /// A row of 1 to 4 whole vectors for each channel of each of the `taps`.
    pub(super) filters: &'a [f32],
    /// Where the sums over the earlier taps went, if there are any.
    pub(super) earlier: TileWriter<'a>,
    pub(super) writer: TileWriter<'a>,
    /// Memory to fetch for later meanwhile.
    pub(super) upcoming: &'a [f32],
}

impl SimdOp for Dense<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        match self.writer.columns.div_ceil(lanes) {
            1 => self.tiles::<I, 1>(isa),
            3 if lanes != 8 => self.tiles::<I, 3>(isa),
            4 if lanes != 8 => self.tiles::<I, 4>(isa),
            _ => self.tiles::<I, 2>(isa),
        }
    }
}

impl Dense<'_> {
    #[inline(always)]
    fn tiles<I: Isa, const VECTORS: usize>(&self, isa: I) {
        let rows = self.writer.rows;
        let steps = rows.div_ceil(TILE_ROWS) * self.taps.len() * self.channels;
        let fetch =
            &mut Fetch::new(isa, [self.upcoming, self.filters], steps, VECTORS * isa.f32().len());
        let done = self.pointwise::<I, VECTORS>(isa, fetch);
        for tile in tiles(rows - done).map(|tile| done + tile.start..done + tile.end) {
            match tile.len() {
                TILE_ROWS => self.tile::<I, TILE_ROWS, VECTORS>(isa, tile.start, fetch),
                5 => self.tile::<I, 5, VECTORS>(isa, tile.start, fetch),
                4 => self.tile::<I, 4, VECTORS>(isa, tile.start, fetch),
                3 => self.tile::<I, 3, VECTORS>(isa, tile.start, fetch),
                2 => self.tile::<I, 2, VECTORS>(isa, tile.start, fetch),
                _ => self.tile::<I, 1, VECTORS>(isa, tile.start, fetch),
            }
        }
    }

    /// Does the full tiles of evenly spaced windows of one tap, and says how many rows those are.
    /// They are often so shallow that finding their places would take as long as multiplying.
    #[inline(always)]
    fn pointwise<I: Isa, const VECTORS: usize>(&self, isa: I, fetch: &mut Fetch) -> usize {
        let (ops, writer, depth) = (isa.f32(), self.writer, self.channels);
        // A last tile of one or two rows takes some from the one before.
        let spared = if matches!(writer.rows % TILE_ROWS, 1 | 2) { TILE_ROWS } else { 0 };
        let rows = writer.rows.saturating_sub(spared + writer.rows % TILE_ROWS);
        let is_whole = rows > 0 && writer.columns == VECTORS * ops.len();
        let Some([start, step]) = self.places.even.filter(|_| is_whole) else { return 0 };
        let mut next = self.input.values[start..][..(rows - 1) * step + depth].as_ptr();
        let b = self.filters[..depth * writer.columns].as_ptr();
        for first in (0..rows).step_by(TILE_ROWS) {
            writer.prefetch::<I, TILE_ROWS, VECTORS>(isa, first);
            let (mut a, zeros) = ([next; TILE_ROWS], [[ops.zero(); VECTORS]; TILE_ROWS]);
            for row in 0..TILE_ROWS {
                (a[row], next) = (next, next.wrapping_add(step));
            }
            // SAFETY: both operands were sliced to hold all that is read.
            let sums = unsafe {
                add_products(isa, zeros, (a, 1), (b, depth), |steps| fetch.advance(steps))
            };
            writer.store::<I, TILE_ROWS, VECTORS, false>(isa, sums, first, 0);
        }
        rows
    }

    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        first: usize,
        fetch: &mut Fetch,
    ) {
        let ops = isa.f32();
        let (columns, windows) = (VECTORS * ops.len(), self.places.tile::<ROWS>(first));
        let joined = if windows.are_inside() { self.joined } else { 1 };
        let run = joined * self.channels;
        self.writer.prefetch::<I, ROWS, VECTORS>(isa, first);
        let mut sums = match self.taps.start {
            0 => [[ops.zero(); VECTORS]; ROWS],
            _ => self.earlier.load(isa, first),
        };
        let (mut tap, mut filters) = (self.taps.start, self.filters);
        let (corners, room) = windows.corners_in(self.input.values, run);
        while tap < self.taps.end {
            let b;
            (b, filters) = filters.split_at(run * columns);
            let mut a = [std::ptr::null(); ROWS];
            if let Some(corners) = corners {
                let distance = windows.distance(tap);
                assert!(distance <= room);
                for row in 0..ROWS {
                    a[row] = corners[row].wrapping_add(distance);
                }
            } else {
                for row in 0..ROWS {
                    a[row] = self.input.at(windows.place(row, tap), run);
                }
            }
            // SAFETY: `run` floats start at each, and `b` has as many rows.
            sums = unsafe {
                add_products(isa, sums, (a, 1), (b.as_ptr(), run), |steps| fetch.advance(steps))
            };
            tap += joined;
        }
        match ROWS == TILE_ROWS && self.writer.columns == columns {
            true => self.writer.store::<I, ROWS, VECTORS, false>(isa, sums, first, 0),
            false => self.writer.store::<I, ROWS, VECTORS, true>(isa, sums, first, 0),
        }
    }
}
