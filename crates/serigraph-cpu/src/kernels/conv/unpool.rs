//! The gradient of max pooling: each window's value goes to the place of its first maximum.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};

use crate::kernels::Scheduler;
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::simd::{load_or, store_up_to};
use crate::matrix::Matrix;

/// The matrices have a row for each position or window of each image, and adjacent channels. The
/// result has the shape of `source`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Unpool {
    pub(crate) images: usize,
    pub(crate) source: Matrix,
    pub(crate) values: Matrix,
    /// The buffer that lists the `int64` positions of each window.
    pub(crate) table: usize,
    /// A float holds the number of each.
    pub(crate) taps: usize,
}

impl Unpool {
    /// What the table lists for a window that lies wholly in the padding.
    pub(crate) const NOWHERE: i64 = -1;

    /// For the start of each tap's channels in the source.
    pub(crate) fn scratch_floats(&self) -> usize {
        (2 * self.taps).next_multiple_of(16)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, channels) = (scheduler.simd, self.source.columns.len);
        let result: &mut [f32] = bytemuck::cast_slice_mut(result);
        // Windows overlap, so only images and channels can be kept apart.
        let vectors = channels.div_ceil(simd.lanes());
        let wanted = scheduler.tasks_for(result.len()).min(scheduler.threads());
        let (bands, result) = (wanted.div_ceil(self.images).min(vectors), Shared::new(result));
        scheduler.run(self.images * bands, |task, scratch| {
            let own = share(vectors, bands, task % bands);
            simd.run(Band {
                unpool: self,
                reads,
                image: task / bands,
                channels: own.start * simd.lanes()..channels.min(own.end * simd.lanes()),
                starts: bytemuck::cast_slice_mut(&mut scratch[..2 * self.taps]),
                result: &result,
            });
        });
    }
}

/// Some channels of one image, which no other task has.
struct Band<'a> {
    unpool: &'a Unpool,
    reads: &'a [&'a [u8]],
    image: usize,
    channels: Range<usize>,
    starts: &'a mut [usize],
    result: &'a Shared<'a, f32>,
}

impl SimdOp for Band<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, Self { unpool, reads, image, channels, starts, result }) = (isa.f32(), self);
        let Unpool { source, values, taps, .. } = unpool;
        let [positions, windows] = [source, values].map(|x| x.rows.len() / unpool.images);
        let floats: &[f32] = bytemuck::cast_slice(reads[source.slot]);
        let sums = |position: usize, channels: Range<usize>| {
            assert!(position < positions);
            let first = (image * positions + position) * source.columns.len + channels.start;
            // SAFETY: the elements are this band's, and each slice is dropped before the next.
            unsafe { result.slice(first, channels.len()) }
        };
        (0..positions).for_each(|position| sums(position, channels.clone()).fill(0.0));

        let table = reads[unpool.table].as_chunks().0.chunks_exact(*taps);
        for (window, listed) in table.enumerate() {
            if i64::from_ne_bytes(listed[0]) == Unpool::NOWHERE {
                continue;
            }
            let listed = || listed.iter().map(|&bytes| i64::from_ne_bytes(bytes) as usize);
            for (start, position) in starts.iter_mut().zip(listed()) {
                *start = source.at(image * positions + position, 0);
            }
            let values = values.row(reads, image * windows + window);
            for first in channels.clone().step_by(ops.len()) {
                let own = first..channels.end.min(first + ops.len());
                let (mut best, mut winner) = (ops.splat(f32::NEG_INFINITY), ops.zero());
                let mut tap = ops.zero();
                for &start in &*starts {
                    let x = load_or(isa, &floats[start + first..start + own.end], 0.0);
                    // The first NaN wins.
                    let (loses, is_open) = (ops.le(x, best), ops.eq(best, best));
                    winner = ops.select(ops.select(winner, tap, loses), winner, is_open);
                    best = ops.select(ops.select(best, x, loses), best, is_open);
                    tap = ops.add(tap, ops.one());
                }
                let (value, mut tap) = (load_or(isa, &values[own.clone()], 0.0), ops.zero());
                for position in listed() {
                    let sums = sums(position, own.clone());
                    let term = ops.select(value, ops.zero(), ops.eq(winner, tap));
                    store_up_to(isa, ops.add(load_or(isa, sums, 0.0), term), sums);
                    tap = ops.add(tap, ops.one());
                }
            }
        }
    }
}
