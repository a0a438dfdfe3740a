//! Attention, a few queries at a time, so that the whole score matrix is never stored.

use std::cell::LazyCell;
use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_device::lowering::Walk;

use crate::kernels::elementwise::curves::exp_of_negative;
use crate::kernels::elementwise::lines::{SUM_BLOCK, exponentiate, greatest, sum_of_squares};
use crate::kernels::matmul::panels::PanelShape;
use crate::kernels::matmul::tile::{TILE_ROWS, Tile};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::simd::{first_lanes, load_or};
use crate::kernels::{Panels, Scheduler, Simd};
use crate::matrix::Matrix;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Attention {
    pub(crate) scale: f32,
    pub(crate) guarded: bool,
    /// A row for each query of each head, with adjacent columns.
    pub(crate) queries: Matrix,
    /// The distance between the queries of one head.
    pub(crate) query_stride: usize,
    /// Each head's keys, transposed, and their buffer.
    pub(crate) keys: (Panels, usize),
    pub(crate) values: (Panels, usize),
    /// A row for each query, with adjacent columns.
    pub(crate) mask: Option<Matrix>,
    /// Where each query's result lies, counted in rows: some order of them all.
    pub(crate) result_rows: Walk,
}

/// A score this far below another of its row gets a share of exactly zero.
const NEGLIGIBLE: f32 = 128.0;

/// How a softmax is computed.
#[derive(Clone, Copy)]
pub(super) struct Method {
    pub(super) simd: Simd,
    /// Whether it subtracts its maximum.
    pub(super) stable: bool,
}

struct Extent {
    rows: usize,
    depth: usize,
    columns: usize,
}

/// `c = a · b`, for at most a tile's rows, and at least the first `depth × columns` of `b`.
fn multiply(
    simd: Simd,
    Extent { rows, depth, columns }: Extent,
    a: &[f32],
    a_stride: usize,
    b: &[f32],
    shape: PanelShape,
    c: &mut [f32],
) {
    for panel in 0..columns.div_ceil(simd.tile_columns()) {
        let (columns, width) = shape.panel(panel);
        simd.run(Tile {
            rows,
            columns: width,
            depth,
            a,
            a_stride,
            b: &b[columns.start * shape.depth..],
            c: &mut c[columns.start..],
            c_stride: shape.padded_columns(),
            accumulate: false,
            upcoming: &[],
        });
    }
}

impl Attention {
    /// The packed keys and values, and one tile's rows of scores and of results.
    fn scratch_parts(&self) -> [usize; 4] {
        let (keys, values) = (self.keys.0.shape, self.values.0.shape);
        [
            keys.words(),
            values.words(),
            TILE_ROWS * keys.padded_columns(),
            TILE_ROWS * values.padded_columns(),
        ]
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        self.scratch_parts().into_iter().fold(0, usize::saturating_add)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, heads, rows) = (scheduler.simd, self.keys.0.batches(), self.queries.rows.len());
        let (queries, width) = (rows / heads, self.values.0.shape.columns);
        assert!(self.result_rows.is_order_of(rows));
        // Each part of a head packs its keys and values again, so heads are cut only when too few.
        let tiles = queries.div_ceil(TILE_ROWS);
        let tasks = scheduler.tasks_for(rows.saturating_mul(self.keys.0.shape.columns * 4));
        let parts = heads * tasks.min(2 * scheduler.threads()).div_ceil(heads).min(tiles);
        let (tasks, per_head) = (tasks.min(parts), parts / heads);
        let stable = !scheduler.unstable.softmax;
        let result = Shared::new(bytemuck::cast_slice_mut::<_, f32>(result));
        scheduler.run(tasks, |task, scratch| {
            for part in share(parts, tasks, task) {
                let (head, tiles) = (part / per_head, share(tiles, per_head, part % per_head));
                let rows = head * queries + tiles.start * TILE_ROWS
                    ..head * queries + queries.min(tiles.end * TILE_ROWS);
                self.attend(
                    Method { simd, stable },
                    reads,
                    head,
                    rows,
                    scratch,
                    |row, mixed, share| {
                        // SAFETY: each row is in one part, and has its own place in the result.
                        let out =
                            unsafe { result.slice(self.result_rows.at(0, row) * width, width) };
                        out.iter_mut().zip(mixed).for_each(|(out, mixed)| *out = mixed * share);
                    },
                );
            }
        });
    }

    /// Gives `finish` each row's mix of the values, and the factor that normalises it.
    fn attend(
        &self,
        Method { simd, stable }: Method,
        reads: &[&[u8]],
        head: usize,
        rows: Range<usize>,
        mut scratch: &mut [f32],
        finish: impl Fn(usize, &[f32], f32),
    ) {
        let [keys, values, scores, mixed] = self
            .scratch_parts()
            .map(|len| scratch.split_off_mut(..len).expect("scratch as declared"));
        let (key_shape, value_shape) = (self.keys.0.shape, self.values.0.shape);
        self.keys.0.pack(reads[self.keys.1], head, keys);
        self.values.0.pack(reads[self.values.1], head, values);
        let queries: &[f32] = bytemuck::cast_slice(reads[self.queries.slot]);
        let (stride, depth, keys, values) =
            (key_shape.padded_columns(), key_shape.depth, &*keys, &*values);
        // No score is larger than this times its query's length. It is no number unless all the
        // keys and values are finite.
        let reach = LazyCell::new(|| {
            self.scale.abs() * sum_of_squares(simd, keys).sqrt()
                + 0.0 * sum_of_squares(simd, values)
        });
        for first in rows.clone().step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(rows.end - first);
            let queries = &queries[self.queries.at(first, 0)..];
            let masks = self.mask.as_ref().map(|mask| {
                let mut masks = [mask.row(reads, first); TILE_ROWS];
                (1..count).for_each(|row| masks[row] = mask.row(reads, first + row));
                masks
            });
            let seen = |(row, mask): (usize, &&[f32])| {
                let query = &queries[row * self.query_stride..][..depth];
                keys_seen(mask, || *reach * sum_of_squares(simd, query).sqrt())
            };
            let seen = match masks.as_ref().filter(|_| stable) {
                Some(masks) => masks[..count].iter().enumerate().map(seen).max(),
                None => None,
            };
            let seen = seen.unwrap_or(key_shape.columns);
            multiply(
                simd,
                Extent { rows: count, depth, columns: seen },
                queries,
                self.query_stride,
                keys,
                key_shape,
                scores,
            );
            let scale = self.scale;
            let mut sums = simd.run(Powers { scores, stride, keys: seen, scale, masks, stable });
            for (line, sum) in scores.chunks_exact_mut(stride).zip(&mut sums[..count]) {
                if self.guarded && !sum.is_normal() {
                    line.fill(0.0);
                    *sum = 1.0;
                }
            }
            let size = Extent { rows: count, depth: seen, columns: value_shape.columns };
            multiply(simd, size, scores, stride, values, value_shape, mixed);
            for (row, mixed) in
                mixed.chunks_exact(value_shape.padded_columns()).take(count).enumerate()
            {
                finish(first + row, mixed, sums[row].recip());
            }
        }
    }
}

/// How many keys, from the first, a row must look at. The mask hides the rest so well that they
/// count for nothing, whatever their scores up to `largest_score`.
fn keys_seen(mask: &[f32], largest_score: impl FnOnce() -> f32) -> usize {
    let hidden = mask[0] - mask[0].abs() - NEGLIGIBLE;
    if mask[mask.len() - 1] >= hidden {
        return mask.len();
    }
    // Twice for the two scores, and twice again for rounding.
    let hidden = hidden - 4.0 * largest_score();
    mask.len() - mask.iter().rev().take_while(|&&bias| bias < hidden).count()
}

/// Turns a tile's rows of scores into the numerators of their softmax, and gives the denominators.
/// The rows go in step, those that are not in use too.
pub(crate) struct Powers<'a> {
    pub(crate) scores: &'a mut [f32],
    pub(crate) stride: usize,
    pub(crate) keys: usize,
    pub(crate) scale: f32,
    pub(crate) masks: Option<[&'a [f32]; TILE_ROWS]>,
    /// Whether each row's maximum is subtracted.
    pub(crate) stable: bool,
}

impl SimdOp for Powers<'_> {
    type Output = [f32; TILE_ROWS];

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    fn eval<I: Isa>(self, isa: I) -> Self::Output {
        let ops = isa.f32();
        let (lanes, nothing) = (ops.len(), ops.splat(f32::NEG_INFINITY));
        let (len, mut rows) =
            (self.keys.next_multiple_of(lanes), self.scores.chunks_mut(self.stride));
        let lines: [_; TILE_ROWS] =
            std::array::from_fn(|_| &mut rows.next().expect("a tile's rows")[..len]);
        let mut maxima = [nothing; TILE_ROWS];
        let (scale, whole) = (ops.splat(self.scale), self.keys - self.keys % lanes);
        for row in 0..TILE_ROWS {
            let (line, last) = lines[row].split_at_mut(whole);
            let (vectors, mut max) = (line.chunks_exact_mut(lanes), nothing);
            let mask = self.masks.as_ref().map(|masks| masks[row].split_at(whole));
            macro_rules! keep {
                ($score:expr, $vector:ident) => {{
                    let score = $score;
                    max = ops.max(max, score);
                    ops.store(score, $vector);
                }};
            }
            if let Some((mask, _)) = mask {
                for (vector, bias) in vectors.zip(mask.chunks_exact(lanes)) {
                    keep!(ops.mul_add(ops.load(vector), scale, ops.load(bias)), vector);
                }
            } else {
                for vector in vectors {
                    keep!(ops.mul(ops.load(vector), scale), vector);
                }
            }
            if !last.is_empty() {
                let bias = load_or(isa, mask.map_or(&[0.0], |(_, last)| last), 0.0);
                let score = ops.mul_add(ops.load(last), scale, bias);
                keep!(ops.select(score, nothing, first_lanes(isa, self.keys - whole)), last);
            }
            maxima[row] = max;
        }
        let mut totals = [0.0; TILE_ROWS];
        if !self.stable {
            for row in 0..TILE_ROWS {
                totals[row] = exponentiate(isa, lines[row], 0.0);
            }
            return totals;
        }
        for row in 0..TILE_ROWS {
            maxima[row] = ops.splat(greatest::<I>(maxima[row]));
        }
        for block in (0..len).step_by(SUM_BLOCK * lanes) {
            let mut sums = [ops.zero(); TILE_ROWS];
            for at in (block..len.min(block + SUM_BLOCK * lanes)).step_by(lanes) {
                let mut shifted = maxima;
                for row in 0..TILE_ROWS {
                    shifted[row] = ops.sub(ops.load(&lines[row][at..]), maxima[row]);
                }
                let powers = exp_of_negative(isa, shifted);
                for row in 0..TILE_ROWS {
                    sums[row] = ops.add(sums[row], powers[row]);
                    ops.store(powers[row], &mut lines[row][at..]);
                }
            }
            for row in 0..TILE_ROWS {
                totals[row] += ops.sum(sums[row]);
            }
        }
        totals
    }
}
