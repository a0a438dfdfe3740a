//! Depthwise filters of any size, whose windows move one or two places at a time along a line.
//!
//! Seven neighbouring windows share each input that is loaded. The input may be made on the way by
//! the convolution before, a line at a time, so that it never leaves the near caches.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::OUTSIDE;
use super::writer::TileWriter;
use super::{Before, Conv, Operands, carve};
use crate::kernels::elementwise::target::Block;
use crate::kernels::matmul::panels::PanelShape;
use crate::kernels::scheduler::share;
use crate::kernels::simd::first_lanes;
use crate::kernels::{Scheduler, Simd, Sliding, SlidingAxis};

/// The windows of a tile. The sides of most images are multiples of this.
const WINDOWS: usize = 7;

/// The most windows of a line that make one item of work.
const PIECE: usize = 16 * WINDOWS;

/// The channels that go together, which are whole panels.
const BAND: usize = 256;

/// The sums that wait for a chain stay in the first-level cache.
const WAITING_FLOATS: usize = 2 * WINDOWS * BAND;

/// The address of each input of a tile is listed, which pays only up to some size.
const MOST_TAPS: usize = 1 << 11;

pub(super) struct Sweep<'a> {
    conv: &'a Conv,
    simd: Simd,
    across: &'a SlidingAxis,
}

impl<'a> Sweep<'a> {
    pub(super) fn suits(sliding: &Sliding) -> bool {
        let window = sliding.axes[sliding.axes.len() - 1].window;
        window.stride <= 2
            && window.dilation == 1
            && sliding.spread() == 1
            && sliding.taps() <= MOST_TAPS
    }

    pub(super) fn new(conv: &'a Conv, simd: Simd) -> Option<Self> {
        let across = conv.sliding.axes.last()?;
        (conv.depthwise && Self::suits(&conv.sliding)).then_some(Self { conv, simd, across })
    }

    /// The lines of input that a window has, and the inputs on each that a tile has.
    fn reach(&self) -> [usize; 2] {
        let window = self.across.window;
        [self.conv.sliding.window_lines(), (WINDOWS - 1) * window.stride + window.size]
    }

    fn line_floats(&self) -> usize {
        self.across.input.len * self.conv.sliding.channels.len
    }

    /// The zeros, the waiting sums, the chain's registers, the starts of a window's lines, the
    /// addresses of a tile's inputs, and for a convolution before: its lines and its own scratch.
    fn scratch_parts(&self) -> [usize; 7] {
        let ([lines, inputs], simd, channels) = (self.reach(), self.simd, self.conv.shape.columns);
        let before = self.conv.before.as_ref();
        [
            channels,
            WAITING_FLOATS.min(PIECE * simd.padded(channels)),
            self.conv.chain.scratch_floats(simd),
            2 * lines,
            2 * lines * inputs,
            before.map_or(0, |_| lines * self.line_floats()),
            before.map_or(0, |before| before.scratch_floats(simd)),
        ]
        .map(|len| len.next_multiple_of(16))
    }

    pub(super) fn scratch_floats(&self) -> usize {
        self.scratch_parts().iter().sum()
    }

    pub(super) fn run(&self, scheduler: &mut Scheduler<'_>, operands: &Operands<'_>) {
        let (conv, outputs) = (self.conv, self.across.outputs);
        let (positions, pieces) = (conv.sliding.positions(), outputs.div_ceil(PIECE));
        let work = (positions * conv.shape.columns).saturating_mul(conv.sliding.taps()) / 8;
        // Each task makes its first lines of input again.
        let most = scheduler.threads() * if conv.before.is_some() { 2 } else { 8 };
        let items = positions / outputs * pieces;
        let tasks = scheduler.tasks_for(work).min(most).min(items);
        scheduler.run(tasks, |task, scratch| {
            let [zeros, sums, registers, starts, table, ring, spare] =
                carve(scratch, self.scratch_parts());
            zeros.fill(0.0);
            let starts: &mut [usize] = &mut bytemuck::cast_slice_mut(starts)[..self.reach()[0]];
            let mut made = 0;
            for item in share(items, tasks, task) {
                let (line, first) = (item / pieces, item % pieces * PIECE);
                conv.sliding.line_starts(line, starts);
                let values = match &conv.before {
                    Some(before) => {
                        self.make_lines(before, operands.reads, starts, &mut made, [ring, spare])
                    }
                    None => operands.input,
                };
                let lines = Lines { values, starts, zeros, across: self.across };
                let own = first..outputs.min(first + PIECE);
                // SAFETY: each item is in one task's share.
                unsafe {
                    self.run_piece(operands, &lines, line * outputs, own, [sums, registers, table])
                };
            }
        });
    }

    /// Has `before` make the lines at `starts`, other than those below `made`, in a ring of as many.
    /// The starts become those in the ring, which it gives.
    fn make_lines<'r>(
        &self,
        before: &Before,
        reads: &[&[u8]],
        starts: &mut [usize],
        made: &mut usize,
        [ring, scratch]: [&'r mut [f32]; 2],
    ) -> &'r [f32] {
        let (len, slots, positions) = (self.line_floats(), starts.len(), self.across.input.len);
        for start in starts.iter_mut().filter(|start| **start != OUTSIDE) {
            let line = *start / len;
            *start = line % slots * len;
            if line < *made {
                continue;
            }
            let (rows, out) =
                (line * positions..(line + 1) * positions, &mut ring[*start..][..len]);
            before.make(self.simd, reads, rows, [out, scratch]);
            *made = line + 1;
        }
        ring
    }

    /// Computes some `outputs` of the line whose first window is number `first`.
    ///
    /// # Safety
    ///
    /// No other thread may be working on them.
    unsafe fn run_piece(
        &self,
        operands: &Operands<'_>,
        lines: &Lines<'_>,
        first: usize,
        outputs: Range<usize>,
        [sums, registers, table]: [&mut [f32]; 3],
    ) {
        let (&Self { conv, simd, .. }, [count, inputs]) = (self, self.reach());
        let table: &mut [usize] = &mut bytemuck::cast_slice_mut(table)[..count * inputs];
        let (shape, filters) = (conv.shape, operands.filters);
        let block = |outputs: &Range<usize>, columns| Block {
            rows: first + outputs.start..first + outputs.end,
            columns,
        };
        let (whole, channels) = (block(&outputs, 0..shape.columns), 0..shape.columns);
        // SAFETY: the caller's promise.
        if let Some(writer) = unsafe { TileWriter::to_target(&conv.chain, operands, &whole) } {
            return simd.run(Tiles { lines, outputs, channels, shape, filters, table, writer });
        }
        for start in channels.step_by(BAND) {
            let channels = start..shape.columns.min(start + BAND);
            let width = simd.padded(channels.len());
            let height = sums.len() / width / WINDOWS * WINDOWS;
            for left in outputs.clone().step_by(height) {
                let outputs = left..outputs.end.min(left + height);
                let block = block(&outputs, channels.clone());
                let (writer, channels) =
                    (TileWriter::to_scratch(sums, outputs.len(), width), channels.clone());
                simd.run(Tiles { lines, outputs, channels, shape, filters, table, writer });
                // SAFETY: as above.
                unsafe {
                    conv.chain.run(
                        simd,
                        operands.reads,
                        (sums, width),
                        registers,
                        block,
                        &operands.target,
                    )
                };
            }
        }
    }
}

/// The input of one line of windows.
struct Lines<'a> {
    values: &'a [f32],
    /// Where each of a window's lines starts, or [`OUTSIDE`].
    starts: &'a [usize],
    /// What stands for an input in the padding.
    zeros: &'a [f32],
    across: &'a SlidingAxis,
}

/// Some channels of some windows of one line.
struct Tiles<'a> {
    lines: &'a Lines<'a>,
    outputs: Range<usize>,
    channels: Range<usize>,
    shape: PanelShape,
    filters: &'a [f32],
    /// Room for the address of each input of a tile, line after line.
    table: &'a mut [usize],
    writer: TileWriter<'a>,
}

impl SimdOp for Tiles<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        match self.lines.across.window.stride {
            1 => self.tiles::<I, 1>(isa),
            _ => self.tiles::<I, 2>(isa),
        }
    }
}

impl Tiles<'_> {
    /// Lists the inputs of the tile that starts at window `first`. Each has all the channels.
    #[inline(always)]
    fn list(&mut self, first: usize, inputs: usize) {
        let &Lines { values, starts, zeros, across } = self.lines;
        let (step, channels) = (across.input.stride as usize, self.shape.columns);
        let first = (first * across.window.stride).wrapping_sub(across.window.padding.before);
        let zeros = zeros[..channels].as_ptr().expose_provenance();
        for (&start, table) in starts.iter().zip(self.table.chunks_exact_mut(inputs)) {
            if start == OUTSIDE {
                table.fill(zeros);
                continue;
            }
            let line = values[start..][..(across.input.len - 1) * step + channels]
                .as_ptr()
                .expose_provenance();
            for (at, address) in table.iter_mut().enumerate() {
                let input = first.wrapping_add(at);
                let own = line.wrapping_add(input.wrapping_mul(step * size_of::<f32>()));
                *address = if input < across.input.len { own } else { zeros };
            }
        }
    }

    #[inline(always)]
    fn tiles<I: Isa, const STRIDE: usize>(&mut self, isa: I) {
        let (lanes, size) = (isa.f32().len(), self.lines.across.window.size);
        let inputs = (WINDOWS - 1) * STRIDE + size;
        assert!(self.channels.end <= self.shape.columns);
        for first in self.outputs.clone().step_by(WINDOWS) {
            self.list(first, inputs);
            let (row, mut channel) = (first - self.outputs.start, self.channels.start);
            while channel < self.channels.end {
                let width = self.shape.width.min(self.shape.padded_columns() - channel);
                let panel = &self.filters[channel * self.shape.depth..][..self.shape.depth * width];
                for at in (0..width).step_by(lanes) {
                    match channel + at + lanes <= self.channels.end {
                        true => self.tile::<I, STRIDE, false>(
                            isa,
                            row,
                            channel + at,
                            (&panel[at..], width),
                        ),
                        false => self.tile::<I, STRIDE, true>(
                            isa,
                            row,
                            channel + at,
                            (&panel[at..], width),
                        ),
                    }
                }
                channel += width;
            }
        }
    }

    /// One vector of channels, whose taps lie `step` apart in `filters`.
    #[inline(always)]
    fn tile<I: Isa, const STRIDE: usize, const PARTIAL: bool>(
        &self,
        isa: I,
        row: usize,
        channel: usize,
        (filters, step): (&[f32], usize),
    ) {
        let (ops, size) = (isa.f32(), self.lines.across.window.size);
        let (inputs, lines) = ((WINDOWS - 1) * STRIDE + size, self.lines.starts.len());
        assert!(
            (lines * size - 1) * step + ops.len() <= filters.len()
                && self.table.len() == lines * inputs
        );
        let mask = first_lanes(isa, self.channels.end - channel);
        let (mut sums, mut taps, mut table) =
            ([[ops.zero()]; WINDOWS], filters.as_ptr(), self.table.as_ptr());
        // Adds the next `$count` taps of a line.
        macro_rules! take {
            ($count:literal) => {
                // SAFETY: the assertion covers the filters and the table. Each address that is
                // listed has all the channels, and the mask keeps to those.
                unsafe {
                    let mut weights = [ops.zero(); $count];
                    for tap in 0..$count {
                        weights[tap] = ops.load_ptr(taps);
                        taps = taps.wrapping_add(step);
                    }
                    take!($count, weights, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
                    table = table.add($count);
                }
            };
            ($count:literal, $weights:ident, $($input:literal)*) => {$(
                if $input < (WINDOWS - 1) * STRIDE + $count {
                    let at = std::ptr::with_exposed_provenance::<f32>(*table.add($input)).add(channel);
                    let x = if PARTIAL { ops.load_ptr_mask(at, mask) } else { ops.load_ptr(at) };
                    for window in 0..WINDOWS {
                        let tap = usize::wrapping_sub($input, window * STRIDE);
                        if let Some(&weight) = $weights.get(tap) {
                            sums[window][0] = ops.mul_add(x, weight, sums[window][0]);
                        }
                    }
                }
            )*};
        }
        macro_rules! each_line {
            ($body:block) => {
                for _ in 0..lines {
                    $body
                    table = table.wrapping_add((WINDOWS - 1) * STRIDE);
                }
            };
        }
        match size {
            3 => each_line!({ take!(3) }),
            5 => each_line!({ take!(5) }),
            _ => each_line!({
                for _ in 0..size / 7 {
                    take!(7)
                }
                for _ in 0..size % 7 {
                    take!(1)
                }
            }),
        }
        let column = channel - self.channels.start;
        if row + WINDOWS <= self.outputs.len() {
            return self.writer.store::<I, WINDOWS, 1, PARTIAL>(isa, sums, row, column);
        }
        for (row, sum) in (row..self.outputs.len()).zip(std::hint::black_box(sums)) {
            self.writer.store::<I, 1, 1, PARTIAL>(isa, [sum], row, column);
        }
    }
}
