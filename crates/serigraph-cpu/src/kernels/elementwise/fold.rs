//! Reductions, windows and scans along one axis, for any element type.

use std::hint::select_unpredictable;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_device::lowering::Dim;
use serigraph_graph::reference::identity;
use serigraph_graph::{ReduceOp, Window};

use super::loops::{binary, cast};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Scheduler, Simd, SlidingAxis};
use crate::strided::{by_size, copy_run};

/// The totals that are kept at a time.
const BLOCK: usize = 1024;

/// From this many taps on, one window fills vectors by itself.
const LONG: usize = 64;

/// So few totals are merged sooner one by one.
const LAST: usize = 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Span {
    /// A result for each of so many windows.
    Windows(Window, usize),
    Scan {
        reverse: bool,
    },
}

/// Its source is dense, with the axes `[outer, len, inner]`. So is its result, but for the `len`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fold {
    pub(crate) op: ReduceOp,
    pub(crate) dtype: DType,
    pub(crate) start: usize,
    pub(crate) sizes: [usize; 3],
    pub(crate) span: Span,
}

/// Up to a block of running totals.
struct Totals<'a> {
    simd: Simd,
    op: ReduceOp,
    /// The type of the elements, and that in which they are combined.
    dtype: DType,
    work: DType,
    count: usize,
    totals: &'a mut [u8],
    next: &'a mut [u8],
    widened: &'a mut [u8],
}

fn fill<const SIZE: usize>(element: &[u8], out: &mut [u8]) {
    copy_run(element.as_chunks::<SIZE>().0, 0, 0, out.as_chunks_mut().0);
}

fn strided<const SIZE: usize>(source: &[u8], first: usize, stride: usize, out: &mut [u8]) {
    copy_run(source.as_chunks::<SIZE>().0, first, stride as isize, out.as_chunks_mut().0);
}

fn fill_with_identity(op: ReduceOp, dtype: DType, out: &mut [u8]) {
    let mut element = [0; 8];
    identity(op, dtype).write(dtype, &mut element, 0);
    by_size!(dtype.size(), fill(&element, out));
}

impl Totals<'_> {
    fn reset(&mut self, count: usize) {
        self.count = count;
        fill_with_identity(self.op, self.work, &mut self.totals[..count * self.work.size()]);
    }

    /// Combines `elements` with as many of the first totals.
    fn take(&mut self, elements: &[u8]) {
        let (bytes, all) = (elements.len() / self.dtype.size(), self.count);
        let [bytes, all] = [bytes, all].map(|count| count * self.work.size());
        let elements = if self.work == self.dtype {
            elements
        } else {
            cast(self.simd, self.dtype, self.work, elements, &mut self.widened[..bytes]);
            &self.widened[..bytes]
        };
        // A sum, a product or an extreme never faults.
        let (op, next) = (self.op.binary(), &mut self.next[..bytes]);
        drop(binary(self.simd, op, self.work, self.totals, elements, next));
        self.next[bytes..all].copy_from_slice(&self.totals[bytes..all]);
        std::mem::swap(&mut self.totals, &mut self.next);
    }

    /// Combines the totals, whose count is a power of two, into the first.
    fn merge(&mut self) {
        while self.count > 1 {
            if self.count == LAST && self.work == DType::F64 {
                let last = self.totals.as_chunks().0[..LAST].iter().map(|&x| f64::from_ne_bytes(x));
                let total = last.reduce(|a, b| match self.op {
                    ReduceOp::Sum => a + b,
                    ReduceOp::Product => a * b,
                    ReduceOp::Max => select_unpredictable((a >= b) | a.is_nan(), a, b),
                    _ => select_unpredictable((a <= b) | a.is_nan(), a, b),
                });
                self.totals.as_chunks_mut().0[0] = total.unwrap_or_default().to_ne_bytes();
                self.count = 1;
                return;
            }
            self.count /= 2;
            let bytes = self.count * self.work.size();
            let ((low, high), next) = (self.totals.split_at(bytes), &mut self.next[..bytes]);
            drop(binary(self.simd, self.op.binary(), self.work, low, high, next));
            std::mem::swap(&mut self.totals, &mut self.next);
        }
    }

    fn store(&self, out: &mut [u8]) {
        cast(self.simd, self.work, self.dtype, &self.totals[..self.count * self.work.size()], out);
    }

    /// Takes a row of `elements`, and stores the totals.
    fn advance(&mut self, elements: &[u8], out: &mut [u8]) {
        if self.dtype != DType::F32 || !matches!(self.op, ReduceOp::Sum | ReduceOp::Product) {
            self.take(elements);
            return self.store(out);
        }
        let (is_sum, totals) = (self.op == ReduceOp::Sum, self.totals.as_chunks_mut().0);
        let pairs = elements.as_chunks().0.iter().zip(out.as_chunks_mut().0);
        self.simd.run_loops(
            #[inline(always)]
            || {
                for (total, (&new, out)) in totals.iter_mut().zip(pairs) {
                    let (a, b) = (f64::from_ne_bytes(*total), f64::from(f32::from_ne_bytes(new)));
                    let next = if is_sum { a + b } else { a * b };
                    (*total, *out) = (next.to_ne_bytes(), (next as f32).to_ne_bytes());
                }
            },
        );
    }

    /// Makes each of `elements` the total so far, which `carry` keeps from block to block.
    fn scan(&mut self, carry: &mut [u8; 8], elements: &[u8], reverse: bool, out: &mut [u8]) {
        self.count = elements.len() / self.dtype.size();
        let totals = &mut self.totals[..self.count * size_of::<u64>()];
        cast(self.simd, self.dtype, self.work, elements, totals);
        macro_rules! running {
            ($t:ty, |$a:ident, $b:ident| $value:expr) => {{
                let mut $a = <$t>::from_ne_bytes(*carry);
                let step = |total: &mut [u8; 8]| {
                    let $b = <$t>::from_ne_bytes(*total);
                    $a = $value;
                    *total = $a.to_ne_bytes();
                };
                let totals = totals.as_chunks_mut().0.iter_mut();
                if reverse {
                    totals.rev().for_each(step)
                } else {
                    totals.for_each(step)
                }
                *carry = $a.to_ne_bytes();
            }};
        }
        match (self.work, self.op) {
            (DType::F64, ReduceOp::Sum) => running!(f64, |a, b| a + b),
            (DType::F64, ReduceOp::Product) => running!(f64, |a, b| a * b),
            (DType::F64, ReduceOp::Max) => {
                running!(f64, |a, b| if a >= b || a.is_nan() { a } else { b })
            }
            (DType::F64, _) => running!(f64, |a, b| if a <= b || a.is_nan() { a } else { b }),
            (_, ReduceOp::Sum) => running!(u64, |a, b| a.wrapping_add(b)),
            (_, ReduceOp::Product) => running!(u64, |a, b| a.wrapping_mul(b)),
            (DType::I64, ReduceOp::Max) => running!(i64, |a, b| a.max(b)),
            (DType::I64, _) => running!(i64, |a, b| a.min(b)),
            (_, ReduceOp::Max) => running!(u64, |a, b| a.max(b)),
            _ => running!(u64, |a, b| a.min(b)),
        }
        self.store(out);
    }
}

impl Fold {
    fn outputs(&self) -> usize {
        if let Span::Windows(_, outputs) = self.span { outputs } else { self.sizes[1] }
    }

    /// The elements that it combines.
    pub(crate) fn work(&self) -> usize {
        let [outer, len, inner] = self.sizes;
        let taps = if let Span::Windows(window, _) = self.span { window.size.min(len) } else { 2 };
        (outer * inner * self.outputs()).saturating_mul(taps)
    }

    fn block(&self) -> usize {
        let most = self.sizes[0] * self.sizes[1].max(self.outputs()) * self.sizes[2];
        most.clamp(8, BLOCK).next_power_of_two()
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        4 * self.block() * size_of::<u64>() / size_of::<f32>()
    }

    /// Scans and long sums of floats would lose digits in their own type.
    fn work_type(&self) -> DType {
        match (self.span, self.dtype) {
            (Span::Windows(window, _), DType::F32) if window.size < LONG => DType::F32,
            (_, dtype) if dtype.is_float() => DType::F64,
            (Span::Scan { .. }, dtype) if self.sizes[2] == 1 => {
                if dtype.is_signed() {
                    DType::I64
                } else {
                    DType::U64
                }
            }
            (_, dtype) => dtype,
        }
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (simd, size, block) = (scheduler.simd, self.dtype.size(), self.block());
        let ([outer, len, inner], outputs) = (self.sizes, self.outputs());
        let (source, result) = (&source[self.start * size..], Shared::new(result));
        let wanted = scheduler.tasks_for(self.work() / 2);
        let read = |first: usize, count: usize| &source[first * size..][..count * size];
        // SAFETY: each item below has elements of its own, and is in one task's share.
        let out = |first: usize, count: usize| unsafe { result.slice(first * size, count * size) };
        let mut each = |items: usize, run: &(dyn Fn(usize, &mut Totals<'_>, &mut [u8]) + Sync)| {
            let tasks = wanted.min(items);
            scheduler.run(tasks, |task, scratch| {
                let mut parts =
                    bytemuck::cast_slice_mut(scratch).chunks_mut(block * size_of::<u64>());
                let [totals, next, widened, spare] =
                    [(); 4].map(|()| parts.next().expect("scratch as declared"));
                let (op, dtype, work) = (self.op, self.dtype, self.work_type());
                let mut totals = Totals { simd, op, dtype, work, count: 0, totals, next, widened };
                share(items, tasks, task).for_each(|item| run(item, &mut totals, spare));
            });
        };
        // Few lines are cut into narrower bands, for the threads to share.
        let width = if outer < 4 { (inner / 2).clamp(block / 4, block) } else { block };
        let bands = inner.div_ceil(width);
        let band = |band: usize| (band * width, width.min(inner - band * width));
        match self.span {
            Span::Scan { reverse } if inner == 1 => each(outer, &|line, totals, _| {
                let (mut carry, blocks) = ([0; 8], len.div_ceil(block));
                identity(self.op, totals.work).write(totals.work, &mut carry, 0);
                for number in 0..blocks {
                    let first = block * if reverse { blocks - 1 - number } else { number };
                    let (first, count) = (line * len + first, block.min(len - first));
                    totals.scan(&mut carry, read(first, count), reverse, out(first, count));
                }
            }),
            Span::Scan { reverse } => each(outer * bands, &|item, totals, _| {
                let (column, count) = band(item % bands);
                totals.reset(count);
                for at in (0..len).map(|at| if reverse { len - 1 - at } else { at }) {
                    let first = (item / bands * len + at) * inner + column;
                    totals.advance(read(first, count), out(first, count));
                }
            }),
            Span::Windows(window, _)
                if inner == 1 && window == Window::of_size(len) && len >= LONG =>
            {
                each(outer, &|line, totals, _| {
                    totals.reset((len / 4).next_power_of_two().min(block / 2));
                    read(line * len, len)
                        .chunks(totals.count * size)
                        .for_each(|part| totals.take(part));
                    totals.merge();
                    totals.store(out(line, 1));
                });
            }
            // The vectors run across the windows.
            Span::Windows(window, _)
                if inner == 1 && window.padding.between == 0 && window.size <= len =>
            {
                let (height, across) = ((block / outputs).max(1), outputs.div_ceil(block));
                each(outer.div_ceil(height) * across, &|item, totals, spare| {
                    let (top, left) = (item / across * height, item % across * block);
                    let (lines, own) =
                        (top..outer.min(top + height), left..outputs.min(left + block));
                    let (count, taken) = (lines.len() * own.len(), &mut *spare);
                    totals.reset(count);
                    for tap in 0..window.size {
                        self.gather(source, window, tap, [lines.clone(), own.clone()], taken);
                        totals.take(&taken[..count * size]);
                    }
                    totals.store(out(top * outputs + left, count));
                });
            }
            Span::Windows(window, _) => each(outer * outputs * bands, &|item, totals, _| {
                let (line, (column, count)) = (item / bands, band(item % bands));
                let axis = SlidingAxis { window, input: Dim { len, stride: 1 }, outputs };
                totals.reset(count);
                for at in axis.taps_on_input(line % outputs) {
                    totals.take(read((line / outputs * len + at as usize) * inner + column, count));
                }
                totals.store(out(line * inner + column, count));
            }),
        }
    }

    /// Fills `out` with one tap of some windows of some lines. The padding changes no total.
    fn gather(
        &self,
        source: &[u8],
        window: Window,
        tap: usize,
        [lines, outputs]: [Range<usize>; 2],
        out: &mut [u8],
    ) {
        let (len, size, reach) = (self.sizes[1], self.dtype.size(), tap * window.dilation);
        let out = &mut out[..lines.len() * outputs.len() * size];
        let [start, end] = [0, len].map(|edge| {
            let output =
                (window.padding.before + edge).saturating_sub(reach).div_ceil(window.stride);
            output.clamp(outputs.start, outputs.end)
        });
        if (start..end) != outputs {
            fill_with_identity(self.op, self.dtype, out);
        }
        if start == end {
            return;
        }
        let first = lines.start * len + start * window.stride + reach - window.padding.before;
        if outputs.len() == 1 {
            return by_size!(size, strided(source, first, len, out));
        }
        for (line, out) in out.chunks_exact_mut(outputs.len() * size).enumerate() {
            let out = &mut out[(start - outputs.start) * size..(end - outputs.start) * size];
            by_size!(size, strided(source, first + line * len, window.stride, out));
        }
    }
}
