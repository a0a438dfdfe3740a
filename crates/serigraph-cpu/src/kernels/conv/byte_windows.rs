//! Copies windows of bytes out as rows, for the 8-bit product.

use std::ops::Range;

use super::tap_offsets::OUTSIDE;
use crate::kernels::Sliding;
use crate::strided::copy_row;

/// Up to here a run is copied as this many bytes, whatever follows it.
const SHORT: usize = 32;

impl Sliding {
    /// Copies some windows, tap after tap, with `fill` for the padding. Each gets `stride` bytes of
    /// `out`.
    #[inline(always)]
    pub(crate) fn copy_windows(
        &self,
        positions: Range<usize>,
        (source, fill): (&[u8], u8),
        starts: &mut [usize],
        (mut out, stride): (&mut [u8], usize),
    ) {
        let (across, channels) = (&self.axes[self.axes.len() - 1], self.channels.len);
        let (size, starts) = (across.window.size, &mut starts[..self.window_lines()]);
        let is_joined = self.joined_taps(channels) == size && across.window.padding.between == 0;
        let inside = if is_joined { across.windows_inside() } else { 0..0 };
        let (run, step) =
            (size * channels, across.window.stride.wrapping_mul(across.input.stride as usize));
        for (line, outputs) in self.lines(positions) {
            self.line_starts(line, starts);
            let first = inside.start.clamp(outputs.start, outputs.end);
            let whole = first..inside.end.clamp(first, outputs.end);
            // In order, as each run may spill into the next.
            for (number, start) in starts.iter().enumerate() {
                for output in (outputs.start..whole.start).chain(whole.end..outputs.end) {
                    let out = &mut out[(output - outputs.start) * stride + number * run..][..run];
                    for (tap, out) in out.chunks_exact_mut(channels).enumerate() {
                        match start.saturating_add(across.place(output, tap)) {
                            OUTSIDE => out.fill(fill),
                            place => copy_row(&source[place..][..channels], out),
                        }
                    }
                }
                if whole.is_empty() {
                    continue;
                }
                let out = &mut out[(whole.start - outputs.start) * stride + number * run..];
                let rooms = out.chunks_mut(stride).take(whole.len());
                if *start == OUTSIDE {
                    rooms.for_each(|out| out[..run].fill(fill));
                    continue;
                }
                let mut from = &source[start + across.place(whole.start, 0)..];
                let may_spill = run <= SHORT && number * run + SHORT <= stride;
                for out in rooms {
                    match (may_spill, from.first_chunk::<SHORT>(), out.first_chunk_mut()) {
                        (true, Some(from), Some(out)) => *out = *from,
                        _ => copy_row(&from[..run], &mut out[..run]),
                    }
                    from = from.get(step..).unwrap_or_default();
                }
            }
            out = &mut out[outputs.len() * stride..];
        }
    }
}
