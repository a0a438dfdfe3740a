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
    fn taps_on_input(&self, output: usize) -> impl Iterator<Item = isize> {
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
}

/// Windows over every axis of a `float32` tensor but its channels. There is at least one.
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
fn for_each_tap(axes: &[SlidingAxis], position: usize, at: usize, visit: &mut impl FnMut(usize)) {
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
                for_each_tap(outer, line, sliding.start, &mut |start| {
                    let outputs = outputs.clone();
                    simd.run(Accumulate { op, source, start, axis, outputs, channels, totals });
                });
            }
        });
    }
}

/// Takes one line of the source into the totals of some windows along it.
struct Accumulate<'a> {
    op: ReduceOp,
    source: &'a [f32],
    start: usize,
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
    fn with<I: Isa>(self, isa: I, op: ReduceOp) {
        let ops = isa.f32();
        let whole = self.channels / ops.len() * ops.len();
        for (output, totals) in self.outputs.zip(self.totals.chunks_exact_mut(self.channels)) {
            let (totals, last_totals) = totals.split_at_mut(whole);
            for distance in self.axis.taps_on_input(output) {
                let values = &self.source[self.start.wrapping_add_signed(distance)..];
                let (values, last_values) = values[..self.channels].split_at(whole);
                for (totals, values) in
                    totals.chunks_exact_mut(ops.len()).zip(values.chunks_exact(ops.len()))
                {
                    ops.store(combine(isa, op, ops.load(totals), ops.load(values)), totals);
                }
                if !last_values.is_empty() {
                    let (totals, values) =
                        (load_or(isa, last_totals, 0.0), load_or(isa, last_values, 0.0));
                    store_up_to(isa, combine(isa, op, totals, values), last_totals);
                }
            }
        }
    }
}
