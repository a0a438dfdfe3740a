//! The greatest of each window of bytes, for all of the adjacent channels at once.

use serde::{Deserialize, Serialize};

use super::pool::for_each_tap;
use crate::kernels::{Scheduler, Sliding};

/// The channels that go together.
const RUN: usize = 32;

/// Its channels are innermost in the result.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BytePool {
    pub(crate) sliding: Sliding,
    pub(crate) signed: bool,
}

impl BytePool {
    pub(crate) const FEWEST_CHANNELS: usize = RUN;

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, sliding, flip) =
            (scheduler.simd, &self.sliding, if self.signed { 0x80 } else { 0 });
        let (axis, outer) = sliding.axes.split_last().expect("there is at least one");
        let (source, channels) = (reads[sliding.slot], sliding.channels.len);
        let work = result.len().saturating_mul(sliding.taps()) / 8;
        scheduler.run_chunks(result, sliding.positions(), work, |positions, mut part, _| {
            part.fill(flip);
            for (line, outputs) in sliding.lines(positions) {
                let totals = part
                    .split_off_mut(..outputs.len() * channels)
                    .expect("the lines make up the part");
                for_each_tap(outer, line, sliding.start, &mut |start| {
                    simd.run_loops(
                        #[inline(always)]
                        || {
                            for (output, totals) in
                                outputs.clone().zip(totals.chunks_exact_mut(channels))
                            {
                                let Some((first, taps)) = axis.even_taps(output) else { continue };
                                // The last run may overlap the one before, which changes no maximum.
                                for at in
                                    (0..channels).step_by(RUN).map(|at| at.min(channels - RUN))
                                {
                                    let own: &mut [u8; RUN] =
                                        totals[at..].first_chunk_mut().expect("a run");
                                    let mut most = *own;
                                    for tap in 0..taps.len as isize {
                                        let from = (start + at)
                                            .wrapping_add_signed(first + tap * taps.stride);
                                        for (most, x) in most.iter_mut().zip(&source[from..][..RUN])
                                        {
                                            *most = (*most ^ flip).max(x ^ flip) ^ flip;
                                        }
                                    }
                                    *own = most;
                                }
                            }
                        },
                    );
                });
            }
        });
    }
}
