//! The innermost loops of a convolution in which each channel has a filter of its own.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::{Input, OUTSIDE, TapOffsets, tiles};
use super::writer::TileWriter;
use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::simd::{first_lanes, load_or};
use crate::kernels::{Sliding, SlidingAxis};

/// Any windows, for the channels of one panel.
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

/// The usual square windows. A vector of filters stays in registers and sweeps along each line,
/// so that an input is loaded once for all the windows there that hold it.
pub(super) struct Sweep<'a> {
    pub(super) input: Input<'a>,
    pub(super) sliding: &'a Sliding,
    pub(super) positions: Range<usize>,
    /// For each tap, the channels, padded to whole vectors.
    pub(super) filters: &'a [f32],
    pub(super) channels: usize,
    pub(super) writer: TileWriter<'a>,
}

impl SimdOp for Sweep<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let window = self.sliding.axes[2].window;
        match (window.size, window.stride) {
            (3, 1) => self.lines::<I, 3, 1>(isa),
            (3, 2) => self.lines::<I, 3, 2>(isa),
            (5, 1) => self.lines::<I, 5, 1>(isa),
            (5, 2) => self.lines::<I, 5, 2>(isa),
            (7, 1) => self.lines::<I, 7, 1>(isa),
            _ => unreachable!("the caller asks `suits` first"),
        }
    }
}

/// One line of windows.
struct Line<const SIZE: usize> {
    /// Where each row of its taps starts, and the distance between its inputs: none in the padding.
    rows: [(*const f32, usize); SIZE],
    outputs: Range<usize>,
    /// The writer's row for the first of them.
    first: usize,
}

impl Sweep<'_> {
    pub(super) fn suits(sliding: &Sliding) -> bool {
        let [_, down, SlidingAxis { window, .. }] = sliding.axes[..] else { return false };
        matches!((window.size, window.stride), (3 | 5, 1 | 2) | (7, 1))
            && (down.window.size, window.dilation, window.padding.between) == (window.size, 1, 0)
    }

    #[inline(always)]
    fn lines<I: Isa, const SIZE: usize, const STRIDE: usize>(&self, isa: I) {
        let [batch, down, across] = &self.sliding.axes[..] else { unreachable!("it suits") };
        let (lanes, step) = (isa.f32().len(), across.input.stride as usize);
        let (whole, mut first) = (self.channels - self.channels % lanes, 0);
        for (line, outputs) in self.sliding.lines(self.positions.clone()) {
            let (image, line) = (line / down.outputs, line % down.outputs);
            let start = self.sliding.start + batch.place(image, 0);
            let rows = std::array::from_fn(|tap| match down.place(line, tap) {
                OUTSIDE => (self.input.zeros[..self.channels].as_ptr(), 0),
                row => {
                    let len = (across.input.len - 1) * step + self.channels;
                    (self.input.values[start + row..][..len].as_ptr(), step)
                }
            });
            let line = Line::<SIZE> { rows, outputs, first };
            for channel in (0..whole).step_by(lanes) {
                // SAFETY: the rows were sliced to hold all the channels of every input.
                unsafe { self.sweep::<I, SIZE, STRIDE, false>(isa, &line, channel) };
            }
            if whole < self.channels {
                // SAFETY: as above.
                unsafe { self.sweep::<I, SIZE, STRIDE, true>(isa, &line, whole) };
            }
            first += line.outputs.len();
        }
    }

    /// # Safety
    ///
    /// Each input of `line` must have a vector at `channel`, or if `PARTIAL`, the other channels.
    #[inline(always)]
    unsafe fn sweep<I: Isa, const SIZE: usize, const STRIDE: usize, const PARTIAL: bool>(
        &self,
        isa: I,
        line: &Line<SIZE>,
        channel: usize,
    ) {
        let (ops, writer) = (isa.f32(), self.writer);
        let (width, across) = (self.channels.next_multiple_of(ops.len()), &self.sliding.axes[2]);
        let (inputs, before) = (across.input.len, across.window.padding.before);
        let mask = first_lanes(isa, self.channels - channel);
        let mut filter = [[ops.zero(); SIZE]; SIZE];
        let taps = self.filters[channel..][..(SIZE * SIZE - 1) * width + ops.len()].as_ptr();
        for tap in 0..SIZE * SIZE {
            // SAFETY: `taps` was sliced to hold a vector for the last.
            filter[tap / SIZE][tap % SIZE] = unsafe { ops.load_ptr(taps.add(tap * width)) };
        }
        // The sums of the window that starts at this step, and of the earlier ones still open.
        let (mut open, oldest) = ([ops.zero(); SIZE], (SIZE - 1) / STRIDE);
        for step in line.outputs.start..line.outputs.end + oldest {
            for column in 0..STRIDE {
                let input = (step * STRIDE + column).wrapping_sub(before);
                if input >= inputs {
                    continue;
                }
                for row in 0..SIZE {
                    // SAFETY: the input is on the line, and so the caller's promise holds for it.
                    let x = unsafe {
                        let at = line.rows[row].0.add(input * line.rows[row].1 + channel);
                        if PARTIAL { ops.load_ptr_mask(at, mask) } else { ops.load_ptr(at) }
                    };
                    for age in 0..(SIZE - column).div_ceil(STRIDE) {
                        open[age] = ops.mul_add(x, filter[row][age * STRIDE + column], open[age]);
                    }
                }
            }
            if let Some(output) = step.checked_sub(line.outputs.start + oldest) {
                writer.store::<I, 1, 1, PARTIAL>(
                    isa,
                    [[open[oldest]]],
                    line.first + output,
                    channel,
                );
            }
            let mut younger = ops.zero();
            for age in 0..oldest + 1 {
                (open[age], younger) = (younger, open[age]);
            }
        }
    }
}
