//! The gradient of a convolution's filters: for each tap and channel, and each filter, a sum over
//! all the windows. It is a convolution too, with few outputs and a vast window.
//!
//! A task has a block of channels and a band of filters, and takes all the windows in order, so no
//! sum depends on the number of threads.

mod outer;
mod patches;
mod squares;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use self::outer::Outer;
use self::patches::{CopyRows, DepthwiseSums, Patches};
use self::squares::Squares;
use super::carve;
use super::tap_offsets::{Input, TapOffsets};
use super::transpose::{SQUARE_SIDE, put, transposed};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Scheduler, Simd, Sliding};
use crate::matrix::Matrix;

/// The filters of a task.
const BAND: usize = 64;

/// The sums that a task has for each filter, unless one channel has more taps. With their operands,
/// they stay in the second-level cache.
const BLOCK_ROWS: usize = 576;

/// The windows that are multiplied at a time. Their slopes stay in the first-level cache.
const CHUNK: usize = 64;

/// The result lies as filters are stored: by filter, channel and tap.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FilterGradient {
    /// The windows of the convolution. Its channels are adjacent, and no stride is negative.
    pub(crate) sliding: Sliding,
    pub(crate) groups: usize,
    /// The gradient of its result: a row for each window, with the filters adjacent.
    pub(crate) slopes: Matrix,
    /// As for a [`Conv`](super::Conv).
    pub(crate) exact: bool,
}

/// The work of one thread at a time.
struct Task<'a> {
    simd: Simd,
    /// From the first of the `channels` on.
    input: &'a [f32],
    /// From the first of the `filters` on, at the start of their matrix.
    slopes: &'a [f32],
    /// Within their group.
    channels: Range<usize>,
    filters: Range<usize>,
    result: &'a Shared<'a, f32>,
}

impl FilterGradient {
    /// The channels that each filter reads.
    fn channels(&self) -> usize {
        self.sliding.channels.len / self.groups
    }

    fn filters(&self) -> usize {
        self.slopes.columns.len
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.channels() == 1 && self.filters() == self.groups
    }

    fn block_channels(&self) -> usize {
        (BLOCK_ROWS / self.sliding.taps()).clamp(1, self.channels())
    }

    fn squares(&self, simd: Simd) -> Option<Squares<'_>> {
        Squares::new(self).filter(|squares| !self.exact && squares.is_faster(simd))
    }

    fn direct_cost(&self, simd: Simd) -> f64 {
        let groups = if self.is_depthwise() { 1 } else { self.groups };
        let vectors = groups * (self.filters() / groups).div_ceil(simd.lanes());
        let products = (self.sliding.taps() * self.channels() * vectors) as f64;
        self.sliding.positions() as f64 * products * if self.is_depthwise() { 2.0 } else { 1.1 }
    }

    /// The [cost](crate::kernels::cost) of its sums.
    pub(crate) fn cost(&self, simd: Simd) -> f64 {
        self.squares(simd).map_or(self.direct_cost(simd), |squares| squares.cost(simd))
    }

    /// The zeros, the sums, the patches and the slopes of a chunk, and its places.
    fn scratch_parts(&self) -> [usize; 5] {
        let rows = self.block_channels() * self.sliding.taps();
        let places = TapOffsets::floats(&self.sliding, CHUNK);
        let zeros = rows.next_multiple_of(BAND);
        [zeros, rows * BAND, CHUNK * patch_step(rows), CHUNK * BAND, places]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_floats_with(self.squares(simd).as_ref())
    }

    fn scratch_floats_with(&self, squares: Option<&Squares<'_>>) -> usize {
        let direct = self.scratch_parts().into_iter().sum();
        squares.map_or(0, Squares::scratch_floats).max(direct)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        self.run_with(self.squares(scheduler.simd).as_ref(), scheduler, reads, result);
    }

    fn run_with(
        &self,
        squares: Option<&Squares<'_>>,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) {
        let (simd, depthwise) = (scheduler.simd, self.is_depthwise());
        let [input, slopes]: [&[f32]; 2] =
            [self.sliding.slot, self.slopes.slot].map(|slot| bytemuck::cast_slice(reads[slot]));
        let result = &Shared::new(bytemuck::cast_slice_mut(result));
        let groups = if depthwise { 1 } else { self.groups };
        let (channels, filters) = (self.channels(), self.filters() / groups);

        // Every cut repeats a copy or a transform, so there are only as many as the threads need.
        let threads = scheduler.tasks_for(self.cost(simd) as usize).min(scheduler.threads());
        let most = squares.map_or(self.block_channels(), |_| squares::BLOCK_CHANNELS);
        let (mut block, mut band) = (most, BAND);
        let count = |block, band| groups * channels.div_ceil(block) * filters.div_ceil(band);
        while count(block, band) < threads && block.max(band) > simd.lanes() {
            match block >= band {
                true => block = block.div_ceil(2),
                false => band /= 2,
            }
        }
        let bands = filters.div_ceil(band);
        let blocks = channels.div_ceil(block);
        scheduler.run(groups * blocks * bands, |task, scratch| {
            let (group, first) = (task / bands / blocks, task % bands * band);
            let own = share(channels, blocks, task / bands % blocks);
            let filters = group * filters + first..group * filters + filters.min(first + band);
            let first_channel = if depthwise { first } else { group * channels + own.start };
            let (input, slopes) = (&input[first_channel..], &slopes[filters.start..]);
            let task = Task { simd, input, slopes, channels: own, filters, result };
            match squares {
                None => self.store(&task, self.sum(&task, scratch), put),
                Some(squares) => {
                    let (sums, are_finite) = squares.sum(&task, scratch);
                    self.store(&task, sums, put);
                    if !are_finite {
                        // The transforms spread a NaN over the taps, and make infinities NaNs.
                        self.store(&task, self.sum(&task, scratch), mend);
                    }
                }
            }
        });
    }

    /// A row of whole vectors for each channel of each tap.
    fn sum<'s>(&self, task: &Task<'_>, scratch: &'s mut [f32]) -> &'s [f32] {
        let (&Task { simd, .. }, sliding) = (task, &self.sliding);
        let [zeros, sums, patches, slopes, places] = carve(scratch, self.scratch_parts());
        let (channels, taps, filters) = (task.channels.len(), sliding.taps(), task.filters.len());
        let (rows, width) = (channels * taps, simd.padded(filters));
        let sums = &mut sums[..rows * width];
        zeros.fill(0.0);
        sums.fill(0.0);
        let input = Input { values: task.input, zeros };
        let last = sliding.axes.last().expect("the batch is an axis");
        let joins = last.window.dilation.saturating_mul(last.input.stride as usize) == channels;
        let joined = if joins { last.window.size } else { 1 };
        for first in (0..sliding.positions()).step_by(CHUNK) {
            let windows = first..sliding.positions().min(first + CHUNK);
            let (places, depth) =
                (&TapOffsets::new(sliding, windows.clone(), places), windows.len());
            let (matrix, source) = (&self.slopes, task.slopes);
            simd.run(CopyRows { matrix, source, rows: windows, columns: filters, out: slopes });
            if self.is_depthwise() {
                simd.run(DepthwiseSums { input, places, depth, channels: filters, slopes, sums });
                continue;
            }
            let step = patch_step(rows);
            simd.run(Patches { input, places, depth, taps, joined, channels, out: patches, step });
            simd.run(Outer { depth, rows, a: patches, a_step: step, width, b: slopes, sums });
        }
        sums
    }

    /// Moves `sums` to their places in the result, some of one filter at a time, by `write`.
    fn store(&self, task: &Task<'_>, sums: &[f32], write: impl Fn(&mut [f32], &[f32])) {
        let (channels, taps) = (task.channels.len(), self.sliding.taps());
        let (rows, width) = (channels * taps, task.simd.padded(task.filters.len()));
        for first in (0..task.filters.len()).step_by(SQUARE_SIDE) {
            let count = SQUARE_SIDE.min(task.filters.len() - first);
            for at in (0..rows).step_by(SQUARE_SIDE) {
                let row = |number: usize| {
                    let (channel, tap) = ((at + number) / taps, (at + number) % taps);
                    &sums[(tap * channels + channel) * width + first..][..count]
                };
                let len = SQUARE_SIDE.min(rows - at);
                for (number, line) in transposed(len, row)[..count].iter().enumerate() {
                    let filter = task.filters.start + first + number;
                    let start = (filter * self.channels() + task.channels.start) * taps + at;
                    // SAFETY: tasks differ in their channels or their filters.
                    write(unsafe { task.result.slice(start, len) }, line);
                }
            }
        }
    }
}

/// The distance between patches: an odd number of cache lines, with room for a vector to spill.
fn patch_step(rows: usize) -> usize {
    ((rows.div_ceil(16) + 1) | 1) * 16
}

/// Replaces only what is not finite, so that the rest does not depend on how tasks were cut.
fn mend(to: &mut [f32], from: &[f32]) {
    to.iter_mut().zip(from).filter(|(to, _)| !to.is_finite()).for_each(|(to, from)| *to = *from);
}

#[cfg(test)]
mod tests;
