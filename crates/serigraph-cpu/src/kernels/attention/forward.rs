//! Attention, a few queries at a time, so that the whole score matrix is never stored.

use std::cell::LazyCell;
use std::ops::Range;

use rten_simd::ops::{BitOps, MaskOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_device::lowering::Walk;

use crate::kernels::elementwise::curves::exp_of_negative;
use crate::kernels::elementwise::lines::{SUM_BLOCK, exponentiate, greatest, sum_of_squares};
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::matmul::panels::PanelShape;
use crate::kernels::matmul::tile::{Runs, TILE_ROWS, Tile};
use crate::kernels::scheduler::{Shared, carve, share};
use crate::kernels::simd::{first_lanes, load_or};
use crate::kernels::{Chain, Panels, Scheduler, Simd};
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
    pub(crate) mask: Option<Mask>,
    /// Ones where a score is its mask alone, and else zeros.
    pub(crate) hidden: Option<Mask>,
    /// Where each query's result lies, counted in rows: some order of them all.
    pub(crate) result_rows: Walk,
}

/// A row of floats for each query.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Mask {
    /// Its columns are adjacent.
    Stored(Matrix),
    Computed(Chain),
}

impl Mask {
    fn scratch_floats(&self, simd: Simd, keys: usize) -> usize {
        let Self::Computed(chain) = self else { return 0 };
        chain.scratch_floats(simd) + (TILE_ROWS * keys).next_multiple_of(16)
    }

    /// The rows of a tile. Those that it lacks repeat its last.
    fn rows<'a>(
        &self,
        simd: Simd,
        reads: &[&'a [u8]],
        Block { rows, columns }: Block,
        scratch: &'a mut [f32],
    ) -> [&'a [f32]; TILE_ROWS] {
        let own = std::array::from_fn::<_, TILE_ROWS, _>(|row| row.min(rows.len() - 1));
        let chain = match self {
            Self::Stored(matrix) => {
                return own.map(|row| &matrix.row(reads, rows.start + row)[columns.clone()]);
            }
            Self::Computed(chain) => chain,
        };
        let ((registers, lines), keys) =
            (scratch.split_at_mut(chain.scratch_floats(simd)), columns.end);
        let target = Target::from_row(rows.start, bytemuck::cast_slice_mut(lines), keys);
        // SAFETY: the target is this thread's own scratch.
        unsafe {
            chain.run(
                simd,
                reads,
                (&[], 0),
                registers,
                Block { rows, columns: columns.clone() },
                &target,
            )
        };
        own.map(|row| &lines[row * keys..][columns.clone()])
    }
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

/// The part of a packed matrix that a product takes. Its columns start with a panel.
struct Extent {
    rows: usize,
    depth: Range<usize>,
    columns: Range<usize>,
}

/// `c = a · b`, for at most a tile's rows, and at least that part of `b`.
fn multiply(
    simd: Simd,
    Extent { rows, depth, columns }: Extent,
    a: &[f32],
    a_stride: usize,
    b: &[f32],
    shape: PanelShape,
    c: &mut [f32],
) {
    for panel in columns.start / shape.width..columns.end.div_ceil(shape.width) {
        let (columns, width) = shape.panel(panel);
        simd.run(Tile {
            rows,
            columns: width,
            depth: depth.len(),
            a: &a[depth.start..],
            a_stride,
            b: &b[columns.start * shape.depth + depth.start * width..],
            c: &mut c[columns.start..],
            c_stride: shape.padded_columns(),
            accumulate: false,
            upcoming: &[],
        });
    }
}

impl Attention {
    /// The packed keys and values, and one tile's rows of scores, of results and of each mask.
    fn scratch_parts(&self, simd: Simd) -> [usize; 6] {
        let mask = |mask: &Option<Mask>| {
            mask.as_ref().map_or(0, |mask| mask.scratch_floats(simd, self.keys.0.shape.columns))
        };
        let (keys, values) = (self.keys.0.shape, self.values.0.shape);
        [
            keys.words(),
            values.words(),
            TILE_ROWS * keys.padded_columns(),
            TILE_ROWS * values.padded_columns(),
            mask(&self.mask),
            mask(&self.hidden),
        ]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_parts(simd).into_iter().fold(0, usize::saturating_add)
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
        scratch: &mut [f32],
        finish: impl Fn(usize, &[f32], f32),
    ) {
        let [keys, values, scores, mixed, biases, flags] = carve(scratch, self.scratch_parts(simd));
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
        let tiles = rows.len().div_ceil(TILE_ROWS);
        let [next_keys, next_values] =
            [&self.keys, &self.values].map(|panels| Upcoming::new(panels, reads, head + 1, tiles));
        for (number, first) in rows.clone().step_by(TILE_ROWS).enumerate() {
            let count = TILE_ROWS.min(rows.end - first);
            let queries = &queries[self.queries.at(first, 0)..];
            let later = queries.as_ptr().wrapping_add(TILE_ROWS * self.query_stride);
            Runs::of_floats(later, [TILE_ROWS, depth], self.query_stride).fetch();
            let tile = Block { rows: first..first + count, columns: 0..key_shape.columns };
            let masks = self.mask.as_ref().map(|mask| mask.rows(simd, reads, tile.clone(), biases));
            let largest_score = LazyCell::new(|| {
                let squares =
                    |row| sum_of_squares(simd, &queries[row * self.query_stride..][..depth]);
                *reach * (0..count).map(squares).sum::<f32>().sqrt()
            });
            let seen = masks.as_ref().filter(|_| stable).map_or(tile.columns.clone(), |masks| {
                let distinct = masks.chunk_by(|a, b| std::ptr::eq(*a, *b));
                let each = distinct.map(|mask| simd.run(KeysSeen(mask[0], || *largest_score)));
                let [start, end] =
                    each.fold([usize::MAX, 0], |[a, b], own| [a.min(own.start), b.max(own.end)]);
                start - start % key_shape.width..end
            });
            let extent = Extent { rows: count, depth: 0..depth, columns: seen.clone() };
            multiply(simd, extent, queries, self.query_stride, keys, key_shape, scores);
            next_keys.fetch(number);
            if let Some(hidden) = &self.hidden {
                let flags =
                    hidden.rows(simd, reads, Block { columns: seen.clone(), ..tile }, flags);
                simd.run_loops(
                    #[inline(always)]
                    || {
                        for (line, flags) in scores.chunks_exact_mut(stride).zip(flags) {
                            for (score, &flag) in line[seen.start..].iter_mut().zip(flags) {
                                *score = if flag == 0.0 { *score } else { 0.0 };
                            }
                        }
                    },
                );
            }
            let (scale, masks) =
                (self.scale, masks.map(|masks| masks.map(|mask| &mask[seen.start..])));
            let own = &mut scores[seen.start..];
            let mut sums =
                simd.run(Powers { scores: own, stride, keys: seen.len(), scale, masks, stable });
            for (line, sum) in scores.chunks_exact_mut(stride).zip(&mut sums[..count]) {
                if self.guarded && !sum.is_normal() {
                    line.fill(0.0);
                    *sum = 1.0;
                }
            }
            next_values.fetch(number);
            let size = Extent { rows: count, depth: seen, columns: 0..value_shape.columns };
            multiply(simd, size, scores, stride, values, value_shape, mixed);
            for (row, mixed) in
                mixed.chunks_exact(value_shape.padded_columns()).take(count).enumerate()
            {
                finish(first + row, mixed, sums[row].recip());
            }
        }
    }
}

/// A later head's matrix, which is fetched a part with each tile. A head's rows are short and far
/// apart, so the processor does not foresee them.
pub(super) struct Upcoming(Option<(Runs, usize)>);

impl Upcoming {
    /// More in one part would make the tile wait.
    const MOST_BYTES: usize = 4 << 10;

    pub(super) fn new(
        (panels, slot): &(Panels, usize),
        reads: &[&[u8]],
        head: usize,
        tiles: usize,
    ) -> Self {
        let parts =
            panels.matrix_runs(reads[*slot], head).map(|runs| (runs, runs.count.div_ceil(tiles)));
        Self(parts.filter(|(runs, each)| runs.bytes * each <= Self::MOST_BYTES))
    }

    #[inline]
    pub(super) fn fetch(&self, tile: usize) {
        if let Some((runs, each)) = self.0 {
            runs.part(each, tile).fetch();
        }
    }
}

/// The keys that a row must look at. Its mask hides those before and after so well that they count
/// for nothing, whatever their scores up to the largest, which the function gives.
pub(super) struct KeysSeen<'a, F>(pub(super) &'a [f32], pub(super) F);

impl<F: FnOnce() -> f32> SimdOp for KeysSeen<'_, F> {
    type Output = Range<usize>;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> Range<usize> {
        let (Self(mask, largest_score), ops) = (self, isa.f32());
        let (lanes, ends) = (ops.len(), [mask[0], mask[mask.len() - 1]]);
        // Only a mask that starts low is searched for a key to measure against.
        let mut level = ends[0];
        if level < -NEGLIGIBLE {
            let mut most = ops.splat(level);
            for vector in mask.chunks(lanes) {
                let vector = load_or(isa, vector, level);
                most = ops.select(vector, most, ops.gt(vector, most));
            }
            level = greatest::<I>(most);
        }
        let hidden = level - level.abs() - NEGLIGIBLE;
        if !ends.iter().any(|&end| end < hidden) {
            return 0..mask.len();
        }
        // Twice for the two scores, and twice again for rounding.
        let hidden = hidden - 4.0 * largest_score();
        let (mut start, mut end) = (0, mask.len());
        while start + lanes < end
            && isa.m32().all(ops.lt(ops.load(&mask[start..]), ops.splat(hidden)))
        {
            start += lanes;
        }
        while start + lanes < end
            && isa.m32().all(ops.lt(ops.load(&mask[end - lanes..]), ops.splat(hidden)))
        {
            end -= lanes;
        }
        start..end - mask[start + 1..end].iter().rev().take_while(|&&bias| bias < hidden).count()
    }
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
                totals[row] = exponentiate(isa, lines[row], 0.0, || {});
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
