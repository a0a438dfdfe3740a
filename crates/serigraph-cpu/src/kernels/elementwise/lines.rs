//! Softmax, normalisation and reductions along the rows of a matrix.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd as _, SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, SumSquare};
use serde::{Deserialize, Serialize};
use serigraph_graph::ReduceOp;

use super::target::{Block, Target};
use crate::kernels::scheduler::share;
use crate::kernels::simd::{across, combine, identity, load_or, prefetch};
use crate::kernels::{Chain, Scheduler, Simd};
use crate::matrix::Matrix;

const BLOCK_FLOATS: usize = 2304;

/// Several rows of a softmax this short share a vector.
const NARROW: usize = 7;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum LineOp {
    Softmax {
        log: bool,
    },
    Normalize {
        epsilon: f32,
        centered: bool,
    },
    /// Gives one column.
    Reduce(ReduceOp),
}

/// The forms that save a pass over each line, and lose range or digits for it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unstable {
    /// A softmax, also that of an attention, does not subtract its maximum.
    pub(crate) softmax: bool,
    /// A variance is the mean of the squares, less the square of the mean.
    pub(crate) variance: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lines {
    pub(crate) op: LineOp,
    /// Its columns are adjacent.
    pub(crate) source: Matrix,
    pub(crate) chain: Chain,
}

impl Lines {
    fn result_columns(&self) -> usize {
        if matches!(self.op, LineOp::Reduce(_)) { 1 } else { self.source.columns.len }
    }

    /// Short rows are handed to the chain several at a time.
    fn block_rows(&self, simd: Simd) -> usize {
        (BLOCK_FLOATS / self.stride(simd)).clamp(1, self.source.rows.len())
    }

    fn stride(&self, simd: Simd) -> usize {
        match self.op {
            LineOp::Reduce(_) => 1,
            _ if self.is_narrow_softmax() => self.source.columns.len,
            _ => simd.padded(self.source.columns.len),
        }
    }

    fn is_narrow_softmax(&self) -> bool {
        matches!(self.op, LineOp::Softmax { log: false }) && self.source.columns.len <= NARROW
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        let block = self.block_rows(simd) * self.stride(simd);
        self.chain.scratch_floats(simd) + block.next_multiple_of(16)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, rows, columns) = (scheduler.simd, self.source.rows.len(), self.result_columns());
        let tasks = scheduler.tasks_for(rows * simd.padded(self.source.columns.len)).min(rows);
        let (target, stride) = (Target::new(result, columns), self.stride(simd));
        let (unstable, height) = (scheduler.unstable, self.block_rows(simd));
        scheduler.run(tasks, |task, scratch| {
            let (registers, lines) = scratch.split_at_mut(self.chain.scratch_floats(simd));
            let own = share(rows, tasks, task);
            for top in own.clone().step_by(height) {
                let rows = top..own.end.min(top + height);
                for (row, line) in rows.clone().zip(lines.chunks_exact_mut(stride)) {
                    let source = match reads[self.source.slot] {
                        // SAFETY: the row is in this task's share, and is stored only later.
                        [] => unsafe { &*target.floats(row, 0..columns) },
                        _ => self.source.row(reads, row),
                    };
                    if self.is_narrow_softmax() {
                        let greatest =
                            source.iter().fold(source[0], |max, &x| if x > max { x } else { max });
                        let max = if unstable.softmax { 0.0 } else { greatest };
                        line.iter_mut().zip(source).for_each(|(out, x)| *out = x - max);
                    } else {
                        simd.run(Line { op: self.op, unstable, source, line });
                    }
                }
                if self.is_narrow_softmax() {
                    let len = rows.len() * stride;
                    lines[len..simd.padded(len)].fill(0.0);
                    simd.run(Powers(&mut lines[..simd.padded(len)]));
                    for line in lines[..len].chunks_exact_mut(stride) {
                        let scale = line.iter().sum::<f32>().recip();
                        line.iter_mut().for_each(|power| *power *= scale);
                    }
                }
                let block = Block { rows, columns: 0..columns };
                // SAFETY: each row is in one task's share.
                unsafe { self.chain.run(simd, reads, (lines, stride), registers, block, &target) };
            }
        });
    }
}

/// Replaces each element of whole vectors by its exponential.
struct Powers<'a>(&'a mut [f32]);

impl SimdOp for Powers<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        exponentiate(isa, self.0, 0.0, || {});
    }
}

/// Computes one row into `line`, which is padded to whole vectors.
struct Line<'a> {
    op: LineOp,
    unstable: Unstable,
    source: &'a [f32],
    line: &'a mut [f32],
}

/// Vectors summed before their total joins the rest, so that a long row keeps its digits.
pub(crate) const SUM_BLOCK: usize = 64;

#[inline(always)]
fn reduce<I: Isa>(isa: I, op: ReduceOp, values: &[f32]) -> f32 {
    let ops = isa.f32();
    let mut total = ops.splat(identity(op));
    for block in values.chunks(SUM_BLOCK * ops.len()) {
        // Four totals, since each waits for its last result.
        let (mut parts, fours) = ([ops.splat(identity(op)); 4], block.chunks_exact(4 * ops.len()));
        for vector in fours.remainder().chunks(ops.len()) {
            total = combine(isa, op, total, load_or(isa, vector, identity(op)));
        }
        if block.len() < 4 * ops.len() {
            break;
        }
        for four in fours {
            for (part, vector) in parts.iter_mut().zip(ops.load_many::<4>(four)) {
                *part = combine(isa, op, *part, vector);
            }
        }
        let [a, b, c, d] = parts;
        let part = combine(isa, op, combine(isa, op, a, b), combine(isa, op, c, d));
        total = combine(isa, op, total, part);
    }
    across(isa, op, total)
}

struct Deviations {
    sum: f32,
    squares: f32,
}

/// Sums the differences of `values` from `origin`, and their squares.
#[inline(always)]
fn deviations<I: Isa>(isa: I, values: &[f32], origin: f32) -> Deviations {
    let ops = isa.f32();
    let (mut sum, mut squares) = (ops.zero(), ops.zero());
    for block in values.chunks(SUM_BLOCK * ops.len()) {
        let (mut own_sum, mut own_squares) = (ops.zero(), ops.zero());
        for vector in block.chunks(ops.len()) {
            let deviation = ops.sub(load_or(isa, vector, origin), ops.splat(origin));
            own_sum = ops.add(own_sum, deviation);
            own_squares = ops.mul_add(deviation, deviation, own_squares);
        }
        (sum, squares) = (ops.add(sum, own_sum), ops.add(squares, own_squares));
    }
    Deviations { sum: ops.sum(sum), squares: ops.sum(squares) }
}

pub(crate) fn sum_of_squares(simd: Simd, values: &[f32]) -> f32 {
    simd.run(SumSquare::new(values))
}

/// Replaces each element of a line of whole vectors by `e^(x - max)`, and returns their sum.
/// Padding must be minus infinity. It calls `fetch` for each vector.
#[inline(always)]
pub(crate) fn exponentiate<I: Isa>(
    isa: I,
    line: &mut [f32],
    max: f32,
    mut fetch: impl FnMut(),
) -> f32 {
    let ops = isa.f32();
    let (max, mut total) = (ops.splat(max), ops.zero());
    for block in line.chunks_mut(SUM_BLOCK * ops.len()) {
        let mut sum = ops.zero();
        for vector in block.chunks_exact_mut(ops.len()) {
            fetch();
            let power = Exp::apply(isa, ops.sub(ops.load(vector), max));
            sum = ops.add(sum, power);
            ops.store(power, vector);
        }
        total = ops.add(total, sum);
    }
    ops.sum(total)
}

/// The greatest lane. A NaN may be missed, which suits a softmax: it still spoils the sum.
#[inline(always)]
pub(crate) fn greatest<I: Isa>(vector: I::F32) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; 16];
    lanes.iter_mut().zip(vector.to_array()).for_each(|(lane, value)| *lane = value);
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = if lanes[i] > lanes[i + half] { lanes[i] } else { lanes[i + half] };
        }
    }
    lanes[0]
}

/// Sets `line` to `(source - shift) · scale + offset`.
#[inline(always)]
fn rescale<I: Isa>(isa: I, source: &[f32], shift: f32, scale: f32, offset: f32, line: &mut [f32]) {
    let ops = isa.f32();
    for (source, out) in source.chunks(ops.len()).zip(line.chunks_exact_mut(ops.len())) {
        let shifted = ops.sub(load_or(isa, source, shift), ops.splat(shift));
        ops.store(ops.mul_add(shifted, ops.splat(scale), ops.splat(offset)), out);
    }
}

impl SimdOp for Line<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, Self { op, unstable, source, line }) = (isa.f32(), self);
        match op {
            // Each arm is compiled for its own operation.
            LineOp::Reduce(ReduceOp::Max) => line[0] = reduce(isa, ReduceOp::Max, source),
            LineOp::Reduce(ReduceOp::Min) => line[0] = reduce(isa, ReduceOp::Min, source),
            LineOp::Reduce(ReduceOp::Sum) => line[0] = reduce(isa, ReduceOp::Sum, source),
            LineOp::Reduce(_) => line[0] = reduce(isa, ReduceOp::Product, source),
            LineOp::Normalize { epsilon, centered: true } if unstable.variance => {
                let (mut sum, mut squares) = (ops.zero(), ops.zero());
                for vector in source.chunks(ops.len()) {
                    let x = load_or(isa, vector, 0.0);
                    (sum, squares) = (ops.add(sum, x), ops.mul_add(x, x, squares));
                }
                let count = source.len() as f32;
                let (mean, mean_square) = (ops.sum(sum) / count, ops.sum(squares) / count);
                // Rounding can leave it below zero. A NaN stays.
                let variance = (mean_square - mean * mean).clamp(0.0, f32::INFINITY);
                rescale(isa, source, mean, (variance + epsilon).sqrt().recip(), 0.0, line);
            }
            LineOp::Normalize { epsilon, centered } => {
                let count = source.len() as f32;
                // Measured from an element, the mean of a flat line is exact.
                let mean = match centered {
                    true => source[0] + deviations(isa, source, source[0]).sum / count,
                    false => 0.0,
                };
                let Deviations { sum, squares } = deviations(isa, source, mean);
                // What the mean's rounding leaves, which a small variance would magnify.
                let rest = if centered { sum / count } else { 0.0 };
                let variance = (squares / count - rest * rest).clamp(0.0, f32::INFINITY);
                let scale = (variance + epsilon).sqrt().recip();
                rescale(isa, source, mean, scale, -rest * scale, line);
            }
            LineOp::Softmax { log } => {
                // Four maxima, since each waits for its last result.
                let (mut most, four) = ([ops.splat(f32::NEG_INFINITY); 4], 4 * ops.len());
                for (source, out) in source.chunks_exact(four).zip(line.chunks_exact_mut(four)) {
                    for (at, vector) in ops.load_many::<4>(source).into_iter().enumerate() {
                        most[at] = ops.max(most[at], vector);
                        ops.store(vector, &mut out[at * ops.len()..]);
                    }
                }
                let mut max = ops.max(ops.max(most[0], most[1]), ops.max(most[2], most[3]));
                let done = source.len() - source.len() % four;
                let rest = line[done..].chunks_exact_mut(ops.len());
                for (source, out) in source[done..].chunks(ops.len()).zip(rest) {
                    let vector = load_or(isa, source, f32::NEG_INFINITY);
                    max = ops.max(max, vector);
                    ops.store(vector, out);
                }
                let max = if unstable.softmax { 0.0 } else { greatest::<I>(max) };
                // The arithmetic hides the fetching of the next row, which usually follows.
                let mut upcoming = source.as_ptr_range().end;
                let sum = exponentiate(
                    isa,
                    line,
                    max,
                    #[inline(always)]
                    || {
                        prefetch(upcoming.cast());
                        upcoming = upcoming.wrapping_add(ops.len());
                    },
                );
                if log {
                    rescale(isa, source, max, 1.0, -sum.ln(), line);
                } else {
                    let scale = sum.recip();
                    line.iter_mut().for_each(|power| *power *= scale);
                }
            }
        }
    }
}
