//! Sums a few picks from a table, each times its weight, as in resizing or sampling an image.

use serde::{Deserialize, Serialize};

use super::indexed::Addresses;
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Failure, Scheduler};
use crate::strided::Strided;

/// The results that take one tap after another stay in the first-level cache.
const BLOCK_FLOATS: usize = 4 << 10;

/// A [gather](super::indexed::Gather) of `float32` whose picks are `taps` equal parts. Its result is
/// their weighted sum.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WeightedSum {
    pub(crate) addresses: Addresses,
    /// One for each pick.
    pub(crate) weights: Strided,
    pub(crate) taps: usize,
}

impl WeightedSum {
    pub(crate) fn scratch_floats(&self) -> usize {
        self.addresses.scratch_floats() + self.addresses.block().next_multiple_of(16)
    }

    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) -> Result<(), Failure> {
        let (simd, addresses, run) = (scheduler.simd, &self.addresses, self.addresses.run);
        let (places, sums) = (addresses.outer.len(), addresses.picks.len() / self.taps);
        let width = (BLOCK_FLOATS / run).clamp(1, addresses.block().min(sums));
        let (height, across) = ((BLOCK_FLOATS / (width * run)).max(1), sums.div_ceil(width));
        let blocks = places.div_ceil(height) * across;
        let tasks = scheduler.tasks_for(places * addresses.picks.len() * (2 + run / 4)).min(blocks);
        let table: &[f32] = bytemuck::cast_slice(reads[0]);
        let result = Shared::new(bytemuck::cast_slice_mut::<_, f32>(result));
        scheduler.try_run(tasks, |task, scratch| {
            let (scratch, room) = scratch.split_at_mut(addresses.scratch_floats());
            for block in share(blocks, tasks, task) {
                let (top, left) = (block / across * height, block % across * width);
                for tap in 0..self.taps {
                    let picks = tap * sums + left..tap * sums + sums.min(left + width);
                    let offsets = addresses.offsets(simd, reads, picks.clone(), scratch)?;
                    let room = bytemuck::cast_slice_mut(room);
                    let weights = bytemuck::cast_slice(self.weights.read(
                        reads,
                        size_of::<f32>(),
                        picks,
                        room,
                    ));
                    addresses.for_each_place(top..places.min(top + height), |number, place| {
                        // SAFETY: the blocks tile the result, and each is in one task's share.
                        let out = unsafe {
                            result.slice((number * sums + left) * run, offsets.len() * run)
                        };
                        if tap == 0 {
                            out.fill(-0.0);
                        }
                        simd.run_loops(
                            #[inline(always)]
                            || add(table, place, offsets, weights, out),
                        );
                    });
                }
            }
            Ok(())
        })
    }
}

/// Adds to each run of `out` the one at its offset from `place`, times its weight.
#[inline(always)]
fn add(table: &[f32], place: usize, offsets: &[i64], weights: &[f32], out: &mut [f32]) {
    let picks =
        offsets.iter().map(|&offset| place.wrapping_add_signed(offset as isize)).zip(weights);
    let run = out.len() / offsets.len();
    if run == 1 {
        return out
            .iter_mut()
            .zip(picks)
            .for_each(|(sum, (at, weight))| *sum += table[at] * weight);
    }
    for (out, (at, &weight)) in out.chunks_exact_mut(run).zip(picks) {
        out.iter_mut().zip(&table[at..][..run]).for_each(|(sum, x)| *sum += x * weight);
    }
}
