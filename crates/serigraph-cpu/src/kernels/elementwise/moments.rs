//! The statistics of a normalisation whose lines run down the columns, as an image's channels do.

use serde::{Deserialize, Serialize};

use crate::kernels::Scheduler;
use crate::kernels::scheduler::{Shared, share};

/// Rows that are summed in `float32`, as differences from their first, before `float64` takes over.
const BLOCK_ROWS: usize = 32;

/// About the most columns of a task.
const BAND: usize = 256;

/// From a dense `[images, rows, columns]`, it makes a shift, a scale and an offset for each column
/// of each image, in that order. `(x - shift) · scale + offset` is then normalised.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Moments {
    pub(crate) start: usize,
    pub(crate) sizes: [usize; 3],
    /// The neighbouring columns that make up one line.
    pub(crate) group: usize,
    pub(crate) epsilon: f32,
    pub(crate) centered: bool,
}

impl Moments {
    /// The groups of the widest task.
    fn band_groups(&self) -> usize {
        (BAND / self.group).clamp(1, self.sizes[2] / self.group)
    }

    /// Two sums of each width.
    pub(crate) fn scratch_floats(&self) -> usize {
        6 * (self.band_groups() * self.group).next_multiple_of(16)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (simd, [images, rows, columns]) = (scheduler.simd, self.sizes);
        let source: &[f32] = &bytemuck::cast_slice(source)[self.start..];
        let (groups, result) =
            (columns / self.group, Shared::new(bytemuck::cast_slice_mut(result)));
        let wanted = scheduler.tasks_for(images * rows * columns).min(scheduler.threads());
        let bands = wanted.div_ceil(images).min(columns.div_ceil(16)).min(groups);
        let bands = bands.max(groups.div_ceil(self.band_groups()));
        scheduler.run(images * bands, |task, scratch| {
            let (image, own) = (task / bands, share(groups, bands, task % bands));
            let (first, width) = (own.start * self.group, own.len() * self.group);
            let source = &source[image * rows * columns + first..];
            let (totals, parts) = scratch.split_at_mut(4 * width);
            let (sums, squares) = bytemuck::cast_slice_mut::<_, f64>(totals).split_at_mut(width);
            simd.run_loops(
                #[inline(always)]
                || self.sum(source, [sums, squares], &mut parts[..2 * width]),
            );
            let count = (rows * self.group) as f64;
            for at in (0..width).step_by(self.group) {
                // Each column was measured from its own first element, and now from the group's.
                let (origin, mut sum, mut square) = (self.origin(source[at]), 0.0, 0.0);
                for column in at..at + self.group {
                    let gap = self.origin(source[column]) - origin;
                    square += squares[column] + gap * (2.0 * sums[column] + rows as f64 * gap);
                    sum += sums[column] + rows as f64 * gap;
                }
                let rest = if self.centered { sum / count } else { 0.0 };
                let variance = (square / count - rest * rest).clamp(0.0, f64::INFINITY);
                let (shift, scale) =
                    ((origin + rest) as f32, (variance + f64::from(self.epsilon)).sqrt().recip());
                let offset = (f64::from(shift) - origin - rest) * scale;
                for (plane, value) in [shift, scale as f32, offset as f32].into_iter().enumerate() {
                    let start = (plane * images + image) * columns + first + at;
                    // SAFETY: tasks differ in their image or their columns.
                    unsafe { result.slice(start, self.group) }.fill(value);
                }
            }
        });
    }

    #[inline(always)]
    fn origin(&self, first: f32) -> f64 {
        if self.centered { first.into() } else { 0.0 }
    }

    /// The sums of each column's differences from its origin, and of their squares.
    #[inline(always)]
    fn sum(&self, source: &[f32], [sums, squares]: [&mut [f64]; 2], parts: &mut [f32]) {
        let ([_, rows, columns], width) = (self.sizes, sums.len());
        let row = |row: usize| &source[row * columns..][..width];
        let (own_sums, own_squares) = parts.split_at_mut(width);
        let (own_squares, squares) = (&mut own_squares[..width], &mut squares[..width]);
        sums.fill(0.0);
        squares.fill(0.0);
        for top in (0..rows).step_by(BLOCK_ROWS) {
            let (count, first) = (BLOCK_ROWS.min(rows - top), row(top));
            own_sums.fill(0.0);
            own_squares.fill(0.0);
            for x in (top + 1..top + count).map(row) {
                for at in 0..width {
                    let gap = x[at] - first[at];
                    own_sums[at] += gap;
                    own_squares[at] += gap * gap;
                }
            }
            for (at, &origin) in row(0).iter().enumerate() {
                let (gap, sum) =
                    (f64::from(first[at]) - self.origin(origin), f64::from(own_sums[at]));
                squares[at] += f64::from(own_squares[at]) + gap * (2.0 * sum + count as f64 * gap);
                sums[at] += sum + count as f64 * gap;
            }
        }
    }
}
