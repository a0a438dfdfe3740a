//! Sliding windows, and the reductions over them.

use std::ops::Range;

use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_device::lowering::Dim;
use serigraph_graph::{ReduceOp, Window};

use crate::kernels::Scheduler;
use crate::kernels::simd::{combine, identity, load_or, store_up_to};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct SlidingAxis {
    pub(crate) window: Window,
    pub(crate) input: Dim,
    pub(crate) outputs: usize,
}

impl SlidingAxis {
    /// For each tap of window `output` that is not in the padding, its distance from the start.
    #[inline(always)]
    pub(crate) fn taps_on_input(&self, output: usize) -> impl Iterator<Item = isize> {
        let Window { size, stride, dilation, padding } = self.window;
        let mut taps = 0..size;
        // Those in the outer padding can be very many.
        if size > self.input.len {
            let end = padding.before + (self.input.len - 1) * (padding.between + 1) + 1;
            let reaching =
                |at: usize| at.saturating_sub(output * stride).div_ceil(dilation).min(size);
            taps = reaching(padding.before)..reaching(end);
        }
        let sources = taps.filter_map(move |tap| self.window.source(output, tap, self.input.len));
        sources.map(|source| source as isize * self.input.stride)
    }

    /// The same as the first distance and the evenly spaced taps from there, if there are any.
    #[inline(always)]
    pub(super) fn even_taps(&self, output: usize) -> Option<(isize, Dim)> {
        let Window { size, stride, dilation, padding } = self.window;
        let first = (output * stride).wrapping_sub(padding.before);
        if padding.between == 0
            && first < self.input.len
            && (size - 1) * dilation < self.input.len - first
        {
            let taps =
                Dim { len: size, stride: (dilation as isize).wrapping_mul(self.input.stride) };
            return Some((first as isize * self.input.stride, taps));
        }
        let mut distances = self.taps_on_input(output);
        let (first, second) = (distances.next()?, distances.next());
        let len = 1 + usize::from(second.is_some()) + distances.count();
        Some((first, Dim { len, stride: second.map_or(0, |second| second - first) }))
    }
}

/// Windows over every axis of a tensor but its channels. There is at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sliding {
    pub(crate) slot: usize,
    pub(crate) start: usize,
    pub(crate) axes: Vec<SlidingAxis>,
    pub(crate) channels: Dim,
}

impl Sliding {
    pub(crate) fn positions(&self) -> usize {
        self.axes.iter().map(|axis| axis.outputs).product()
    }

    pub(crate) fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.window.size).fold(1, usize::saturating_mul)
    }

    /// Cuts `positions` into lines along the last axis: the number of each, and its outputs there.
    #[inline]
    pub(crate) fn lines(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (len, Range { start, end }) = (self.axes[self.axes.len() - 1].outputs, positions);
        (start / len..)
            .take_while(move |line| line * len < end)
            .map(move |line| (line, start.saturating_sub(line * len)..len.min(end - line * len)))
    }
}

/// Calls `visit` with the place of each tap of window `position` over `axes`, in row-major order.
/// Those in the padding are left out.
pub(super) fn for_each_tap(
    axes: &[SlidingAxis],
    position: usize,
    at: usize,
    visit: &mut impl FnMut(usize),
) {
    let Some((axis, inner)) = axes.split_first() else { return visit(at) };
    let inner_positions: usize = inner.iter().map(|axis| axis.outputs).product();
    for distance in axis.taps_on_input(position / inner_positions) {
        for_each_tap(inner, position % inner_positions, at.wrapping_add_signed(distance), visit);
    }
}

/// Reduces each window, for all of the adjacent channels at once. They are innermost in the result.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Pool {
    pub(crate) op: ReduceOp,
    pub(crate) sliding: Sliding,
}

impl Pool {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, op, sliding) = (scheduler.simd, self.op, &self.sliding);
        let (axis, outer) = sliding.axes.split_last().expect("there is at least one");
        let source: &[f32] = bytemuck::cast_slice(reads[sliding.slot]);
        let result: &mut [f32] = bytemuck::cast_slice_mut(result);
        let (channels, work) = (sliding.channels.len, result.len().saturating_mul(sliding.taps()));
        scheduler.run_chunks(result, sliding.positions(), work, |positions, mut part, _| {
            for (line, outputs) in sliding.lines(positions) {
                let totals = part.split_off_mut(..outputs.len() * channels);
                let totals = totals.expect("the lines make up the part");
                totals.fill(identity(op));
                let (mut starts, mut count) = ([0; LINES], 0);
                let mut take = |starts: &[usize]| {
                    let outputs = outputs.clone();
                    simd.run(Accumulate { op, source, starts, axis, outputs, channels, totals });
                };
                for_each_tap(outer, line, sliding.start, &mut |start| {
                    if count == LINES {
                        take(&starts);
                        count = 0;
                    }
                    (starts[count], count) = (start, count + 1);
                });
                take(&starts[..count]);
            }
        });
    }
}

/// The lines of the source that are taken together.
const LINES: usize = 8;

/// Takes some lines of the source into the totals of some windows along them.
struct Accumulate<'a> {
    op: ReduceOp,
    source: &'a [f32],
    starts: &'a [usize],
    axis: &'a SlidingAxis,
    outputs: Range<usize>,
    channels: usize,
    totals: &'a mut [f32],
}

impl SimdOp for Accumulate<'_> {
    type Output = ();

    /// Each arm is compiled for its own operation.
    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.op {
            ReduceOp::Max => self.with(isa, ReduceOp::Max),
            ReduceOp::Sum => self.with(isa, ReduceOp::Sum),
            op => self.with(isa, op),
        }
    }
}

impl Accumulate<'_> {
    #[inline(always)]
    fn with<I: Isa>(mut self, isa: I, op: ReduceOp) {
        let (lanes, all) = (isa.f32().len(), std::mem::take(&mut self.totals));
        for (output, mut totals) in self.outputs.clone().zip(all.chunks_exact_mut(self.channels)) {
            let Some((mut first, taps)) = self.axis.even_taps(output) else { continue };
            while let Some(own) = totals.split_off_mut(..4 * lanes) {
                self.take::<I, 4>(isa, op, first, taps, own);
                first += 4 * lanes as isize;
            }
            for own in totals.chunks_mut(lanes) {
                self.take::<I, 1>(isa, op, first, taps, own);
                first += lanes as isize;
            }
        }
    }

    /// `totals` are `N` vectors, or part of a single one.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    fn take<I: Isa, const N: usize>(
        &self,
        isa: I,
        op: ReduceOp,
        first: isize,
        taps: Dim,
        totals: &mut [f32],
    ) {
        let (lanes, mut own) = (isa.f32().len(), [isa.f32().zero(); N]);
        let len = if N == 1 { totals.len() } else { N * lanes };
        for at in 0..N {
            own[at] = load_or(isa, &totals[at * lanes..len], 0.0);
        }
        for start in self.starts {
            for tap in 0..taps.len as isize {
                let values =
                    &self.source[start.wrapping_add_signed(first + tap * taps.stride)..][..len];
                for at in 0..N {
                    own[at] = combine(isa, op, own[at], load_or(isa, &values[at * lanes..], 0.0));
                }
            }
        }
        for at in 0..N {
            store_up_to(isa, own[at], &mut totals[at * lanes..len]);
        }
    }
}
