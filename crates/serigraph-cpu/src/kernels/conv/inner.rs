//! A convolution or a product with so few filters that the vectors run along their channels.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};

use super::tap_offsets::{Input, TapOffsets, tiles};
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::scheduler::{carve, share};
use crate::kernels::simd::load_or;
use crate::kernels::{Chain, Scheduler, Simd, Sliding};
use crate::matrix::Matrix;

const BLOCK_ROWS: usize = 32 * TILE_ROWS;

/// With fewer products in a window, adding up a vector's lanes would cost more than they do.
const LEAST_DEPTH: usize = 64;

/// The result has a row for each window, and a column for each filter.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct InnerProducts {
    /// Its channels are adjacent, and no stride is negative.
    pub(crate) sliding: Sliding,
    /// A row for each filter, which holds the channels of one tap after another.
    pub(crate) filters: Matrix,
    pub(crate) chain: Chain,
}

impl InnerProducts {
    pub(crate) fn suit(simd: Simd, sliding: &Sliding, filters: usize) -> bool {
        let channels = sliding.channels.len;
        4 * filters <= simd.lanes()
            && channels >= simd.lanes()
            && sliding.taps().saturating_mul(channels) >= LEAST_DEPTH
            && sliding.spread() == 1
    }

    /// The zeros, the sums, the chain's registers and the places.
    fn scratch_parts(&self, simd: Simd) -> [usize; 4] {
        let rows = BLOCK_ROWS.min(self.sliding.positions());
        [
            self.sliding.channels.len.next_multiple_of(16),
            (rows * self.filters.rows.len()).next_multiple_of(16),
            self.chain.scratch_floats(simd),
            TapOffsets::floats(&self.sliding, rows),
        ]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_parts(simd).into_iter().fold(0, usize::saturating_add)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, rows, count) =
            (scheduler.simd, self.sliding.positions(), self.filters.rows.len());
        let work = (rows * count).saturating_mul(self.filters.columns.len) / 4;
        let (tasks, target) = (scheduler.tasks_for(work).min(rows), Target::new(result, count));
        scheduler.run(tasks, |task, scratch| {
            let [zeros, sums, registers, places] = carve(scratch, self.scratch_parts(simd));
            zeros.fill(0.0);
            let input = Input { values: bytemuck::cast_slice(reads[self.sliding.slot]), zeros };
            let own = share(rows, tasks, task);
            for top in own.clone().step_by(BLOCK_ROWS) {
                let rows = top..own.end.min(top + BLOCK_ROWS);
                let places = &TapOffsets::new(&self.sliding, rows.clone(), places);
                let sums = &mut sums[..rows.len() * count];
                simd.run(Sums { kernel: self, reads, input, places, sums });
                let block = Block { rows, columns: 0..count };
                // SAFETY: each row is in one task's share.
                unsafe { self.chain.run(simd, reads, (sums, count), registers, block, &target) };
            }
        });
    }
}

struct Sums<'a> {
    kernel: &'a InnerProducts,
    reads: &'a [&'a [u8]],
    input: Input<'a>,
    places: &'a TapOffsets<'a>,
    sums: &'a mut [f32],
}

impl SimdOp for Sums<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        for tile in tiles(self.sums.len() / self.kernel.filters.rows.len()) {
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

impl Sums<'_> {
    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize>(&mut self, isa: I, first: usize) {
        let (ops, windows, filters) =
            (isa.f32(), self.places.tile::<ROWS>(first), &self.kernel.filters);
        let (lanes, channels, count) =
            (ops.len(), self.kernel.sliding.channels.len, filters.rows.len());
        for filter in 0..count {
            let mut sums = [ops.zero(); ROWS];
            for (tap, weights) in filters.row(self.reads, filter).chunks_exact(channels).enumerate()
            {
                let mut x: [&[f32]; ROWS] = [&[]; ROWS];
                for row in 0..ROWS {
                    let start = self.input.at(windows.place(row, tap), channels);
                    // SAFETY: `channels` floats start there.
                    x[row] = unsafe { std::slice::from_raw_parts(start, channels) };
                }
                for at in (0..channels).step_by(lanes) {
                    let weights = load_or(isa, &weights[at..], 0.0);
                    for row in 0..ROWS {
                        sums[row] =
                            ops.mul_add(load_or(isa, &x[row][at..], 0.0), weights, sums[row]);
                    }
                }
            }
            for row in 0..ROWS {
                self.sums[(first + row) * count + filter] = ops.sum(sums[row]);
            }
        }
    }
}
