//! The innermost loops of a convolution: tiles of sums that stay in registers.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::{Input, TapOffsets, tiles};
use super::writer::TileWriter;
use crate::kernels::matmul::tile::{TILE_ROWS, prefetch};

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

/// A place in memory that moves on with each step of the depth.
struct Fetch {
    at: *const u8,
    step: usize,
}

impl SimdOp for Dense<'_> {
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

impl Dense<'_> {
    #[inline(always)]
    fn tiles<I: Isa, const VECTORS: usize>(&self, isa: I) {
        let rows = self.writer.rows;
        let steps = rows.div_ceil(TILE_ROWS) * self.taps.len() * self.channels;
        let start = if self.upcoming.is_empty() { self.filters } else { self.upcoming };
        let step = size_of_val(self.upcoming).div_ceil(steps).min(64);
        let fetch = &mut Fetch { at: start.as_ptr().cast(), step };
        for tile in tiles(rows) {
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
            for (k, b) in b.chunks_exact(columns).enumerate() {
                prefetch(fetch.at);
                fetch.at = fetch.at.wrapping_add(fetch.step);
                let b = ops.load_many::<VECTORS>(b);
                for row in 0..ROWS {
                    // SAFETY: `run` floats start there, and `b` has no more rows than that.
                    let a = ops.splat(unsafe { *a[row].add(k) });
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.mul_add(a, b[vector], sums[row][vector]);
                    }
                }
            }
            tap += joined;
        }
        self.writer.store::<I, ROWS, VECTORS, true>(isa, sums, first, 0);
    }
}
