//! 3×3 convolutions with a quarter of the multiplications, by Winograd's F(4×4, 3×3).
//!
//! Each square of outputs takes 36 matrix products, one for each point of the
//! [transforms](super::transforms). Transformed filters are four times as large, and reading them
//! from main memory would cost more than making them does. So they are made in the cache, a slab at
//! a time, from the same packed filters as a direct convolution reads.

use std::ops::{Range, RangeInclusive};

use super::direct::Direct;
use super::tap_offsets::Input;
use super::transforms::{
    FilterTransform, InputTransform, OutputTransform, PAIR_POINTS, POINTS, REACH, SIDE,
};
use super::{Conv, Operands, carve};
use crate::kernels::elementwise::target::Block;
use crate::kernels::matmul::tile::{TILE_ROWS, Tile};
use crate::kernels::scheduler::share;
use crate::kernels::{Scheduler, Simd, Sliding, SlidingAxis};

/// The channels whose filters are transformed at a time.
const SLAB: usize = 64;

/// A task's transformed inputs are read again for every panel: about 600 KiB.
const BLOCK_FLOATS: usize = 150 << 10;

/// The squares of a block. Each block transforms the filters anew.
const BLOCK_SQUARES: RangeInclusive<usize> = 18..=30;

/// A cache line between the points keeps them from all falling into one set of the cache.
pub(super) const GAP: usize = 16;

/// What it costs to transform a vector of inputs or of outputs, and one of filters, in
/// multiply-adds of vectors.
pub(super) const SQUARE_COST: f64 = 200.0;
const FILTER_COST: f64 = 120.0;

/// The squares that cover the outputs of 3×3 windows with a stride of 1.
pub(super) struct Grid<'a> {
    start: usize,
    /// The batch, the height and the width.
    axes: &'a [SlidingAxis; 3],
    /// The squares down and across one image.
    counts: [usize; 2],
}

impl<'a> Grid<'a> {
    pub(super) fn new(sliding: &'a Sliding) -> Option<Self> {
        let axes @ [_, height, width] = sliding.axes.as_array()?;
        let suits = |SlidingAxis { window, .. }: &SlidingAxis| {
            (window.size, window.stride, window.dilation) == (3, 1, 1)
        };
        let counts = [height, width].map(|axis| axis.outputs.div_ceil(SIDE));
        (suits(height) && suits(width)).then_some(Self { start: sliding.start, axes, counts })
    }

    pub(super) fn squares(&self) -> usize {
        self.axes[0].outputs * self.counts[0] * self.counts[1]
    }

    /// The image of a square, and its first row and column of outputs.
    #[inline]
    fn corner(&self, square: usize) -> [usize; 3] {
        let [down, across] = self.counts;
        [square / (down * across), square / across % down * SIDE, square % across * SIDE]
    }

    /// The places of the inputs that a square needs.
    #[inline]
    pub(super) fn inputs(&self, square: usize) -> [[usize; REACH]; REACH] {
        let ([batch, height, width], [image, top, left]) = (self.axes, self.corner(square));
        let start = self.start + batch.place(image, 0);
        let columns: [_; REACH] = std::array::from_fn(|column| width.place(left, column));
        std::array::from_fn(|row| {
            let start = start.saturating_add(height.place(top, row));
            columns.map(|column| start.saturating_add(column))
        })
    }

    /// The windows in each row of a square.
    #[inline]
    pub(super) fn outputs(&self, square: usize) -> impl Iterator<Item = Range<usize>> {
        let ([_, height, width], [image, top, left]) = (self.axes, self.corner(square));
        (top..height.outputs.min(top + SIDE)).map(move |row| {
            let first = (image * height.outputs + row) * width.outputs + left;
            first..first + SIDE.min(width.outputs - left)
        })
    }
}

pub(super) struct Winograd<'a> {
    conv: &'a Conv,
    simd: Simd,
    grid: Grid<'a>,
    /// For the outputs that cannot be trusted.
    direct: Direct<'a>,
    channels: usize,
    block_squares: usize,
}

impl<'a> Winograd<'a> {
    pub(super) fn new(conv: &'a Conv, simd: Simd) -> Option<Self> {
        let grid = Grid::new(&conv.sliding).filter(|_| !conv.depthwise && conv.groups == 1)?;
        let channels = conv.sliding.channels.len;
        let block_squares = (BLOCK_FLOATS / POINTS / channels)
            .clamp(*BLOCK_SQUARES.start(), *BLOCK_SQUARES.end())
            .min(grid.squares());
        let direct = Direct::new(conv, simd).narrowed();
        Some(Self { conv, simd, grid, direct, channels, block_squares })
    }

    /// The [cost](crate::kernels::cost) of one image.
    fn image_cost(&self) -> f64 {
        let [inputs, outputs] = [self.channels, self.conv.shape.columns]
            .map(|len| len.div_ceil(self.simd.lanes()) as f64);
        // A tile loads and stores its sums for each point, which weighs on shallow products.
        let [filters, products] = [0, 4].map(|more| (self.channels + more) as f64 * outputs);
        let squares = self.grid.counts[0] * self.grid.counts[1];
        squares as f64 * (POINTS as f64 * products + SQUARE_COST * (inputs + outputs))
            + squares.div_ceil(self.block_squares) as f64 * FILTER_COST * filters
    }

    pub(super) fn cost(&self) -> f64 {
        self.grid.axes[0].outputs as f64 * self.image_cost()
    }

    /// Whether it clearly beats the direct kernel on one image. The batch has no say, so that a
    /// row's result does not depend on it.
    pub(super) fn is_faster(&self) -> bool {
        let positions = (self.grid.axes[1].outputs * self.grid.axes[2].outputs) as f64
            / self.conv.sliding.spread() as f64;
        self.image_cost() < 0.8 * positions * (self.conv.shape.words() / self.simd.lanes()) as f64
    }

    /// The floats that a slab has for each square, at each point.
    fn slab_len(&self) -> usize {
        SLAB.min(self.simd.padded(self.channels))
    }

    /// The distances from point to point in the transformed inputs, filters and outputs.
    fn steps(&self, squares: usize) -> [usize; 3] {
        let (slab, width) = (self.slab_len(), self.conv.shape.panel(0).1);
        [squares * slab, slab * width, squares * width].map(|len| len + GAP)
    }

    /// Those three, the zeros, a square of outputs, the chain's registers and the direct kernel's.
    fn scratch_parts(&self) -> [usize; 7] {
        let [inputs, filters, sums] = self.steps(self.block_squares);
        [
            (POINTS * inputs).saturating_mul(self.channels.div_ceil(SLAB)),
            PAIR_POINTS * filters,
            POINTS * sums,
            SLAB,
            SIDE * SIDE * self.simd.tile_columns(),
            self.conv.chain.scratch_floats(self.simd),
            self.direct.scratch_floats(),
        ]
    }

    pub(super) fn scratch_floats(&self) -> usize {
        self.scratch_parts().into_iter().fold(0, usize::saturating_add)
    }

    pub(super) fn run(&self, scheduler: &mut Scheduler<'_>, operands: &Operands<'_>) {
        let (shape, squares) = (self.conv.shape, self.grid.squares());
        // Every cut repeats a transform, so there are only as many as give each thread a task.
        // One between panels repeats the cheaper.
        let threads =
            scheduler.tasks_for(squares.saturating_mul(shape.words()) / 8).min(scheduler.threads());
        let blocks = squares.div_ceil(self.block_squares);
        let bands = threads.div_ceil(blocks).min(shape.count());
        let blocks = blocks.next_multiple_of(threads.div_ceil(bands)).min(squares);
        scheduler.run(blocks * bands, |task, scratch| {
            let squares = share(squares, blocks, task / bands);
            let panels = share(shape.count(), bands, task % bands);
            // SAFETY: tasks differ in their squares or their panels.
            unsafe { self.run_task(operands, squares, panels, scratch) };
        });
    }

    /// # Safety
    ///
    /// No other thread may be working on any of these squares for any of these panels.
    unsafe fn run_task(
        &self,
        operands: &Operands<'_>,
        squares: Range<usize>,
        panels: Range<usize>,
        scratch: &mut [f32],
    ) {
        let &Self { conv, simd, .. } = self;
        let [inputs, filters, sums, zeros, outputs, registers, spare] =
            carve(scratch, self.scratch_parts());
        zeros.fill(0.0);
        self.transform_inputs(Input { values: operands.input, zeros }, squares.clone(), inputs);
        let (row_step, point_step) = (outputs.len() / SIDE, self.steps(squares.len())[2]);
        for panel in panels {
            self.multiply(inputs, squares.len(), operands.filters, panel, filters, sums);
            let (columns, padded) = conv.shape.panel(panel);
            for (number, square) in squares.clone().enumerate() {
                let trusted = simd.run(OutputTransform {
                    columns: padded,
                    points: &sums[number * padded..],
                    point_step,
                    rows: outputs,
                    row_step,
                });
                for ((rows, outputs), trusted) in
                    self.grid.outputs(square).zip(outputs.chunks(row_step)).zip(trusted)
                {
                    // SAFETY: these are outputs of this task's own square and panel.
                    unsafe {
                        if rows.len() <= trusted {
                            let block = Block { rows, columns: columns.clone() };
                            conv.chain.run(
                                simd,
                                operands.reads,
                                (outputs, padded),
                                registers,
                                block,
                                &operands.target,
                            );
                        } else {
                            // The transforms spread a NaN, or a large value's rounding, over the square.
                            let filters = &operands.filters[self.direct.offset(panel)..];
                            self.direct.run_task(operands, rows, panel..panel + 1, filters, spare);
                        }
                    }
                }
            }
        }
    }

    /// Fills `inputs` with a matrix for each point of each slab, with a row for each square.
    fn transform_inputs(&self, input: Input<'_>, squares: Range<usize>, inputs: &mut [f32]) {
        let point_step = self.steps(squares.len())[0];
        for (number, square) in squares.enumerate() {
            let places = self.grid.inputs(square);
            for (slab, first) in (0..self.channels).step_by(SLAB).enumerate() {
                self.simd.run(InputTransform {
                    input: Input { values: &input.values[first..], ..input },
                    places: &places,
                    channels: SLAB.min(self.channels - first),
                    points: &mut inputs[slab * POINTS * point_step + number * self.slab_len()..],
                    point_step,
                });
            }
        }
    }

    /// Fills `sums` with each point's product of the transformed `inputs` and one panel of filters.
    fn multiply(
        &self,
        inputs: &[f32],
        squares: usize,
        packed: &[f32],
        panel: usize,
        filters: &mut [f32],
        sums: &mut [f32],
    ) {
        let (&Self { simd, channels, .. }, shape) = (self, self.conv.shape);
        let ([input_step, filter_step, sum_step], tiles) =
            (self.steps(squares), squares.div_ceil(TILE_ROWS));
        let (width, packed) = (shape.panel(panel).1, &packed[shape.span(panel..panel + 1).start..]);
        let tap_step = channels * width;
        for (slab, first) in (0..channels).step_by(SLAB).enumerate() {
            let depth = SLAB.min(channels - first);
            // The next slab, of this panel or the next, is fetched meanwhile: a part for each tile.
            let next =
                if first + depth < channels { (first + depth) * width } else { 9 * tap_step };
            let part = (SLAB.min(channels) * width).div_ceil(POINTS / 9 * tiles);
            for point in 0..POINTS {
                if point % PAIR_POINTS == 0 {
                    simd.run(FilterTransform {
                        pair: point / PAIR_POINTS,
                        len: depth * width,
                        taps: &packed[first * width..],
                        tap_step,
                        points: filters,
                        point_step: filter_step,
                    });
                }
                let mut fetch = next + point % 9 * tap_step + point / 9 * tiles * part;
                for rows in (0..tiles).map(|tile| share(squares, tiles, tile)) {
                    simd.run(Tile {
                        rows: rows.len(),
                        columns: width,
                        depth,
                        a: &inputs
                            [(slab * POINTS + point) * input_step + rows.start * self.slab_len()..],
                        a_stride: self.slab_len(),
                        b: &filters[point % PAIR_POINTS * filter_step..],
                        c: &mut sums[point * sum_step + rows.start * width..],
                        c_stride: width,
                        accumulate: slab > 0,
                        upcoming: packed.get(fetch..fetch + part).unwrap_or_default(),
                    });
                    fetch += part;
                }
            }
        }
    }
}
