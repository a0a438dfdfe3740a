//! The backward pass of attention, a block of queries at a time, so that no score matrix is stored.

use std::cell::LazyCell;
use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_device::lowering::Walk;
use smallvec::SmallVec;

use super::forward::{KeysSeen, Method, Powers, Upcoming};
use crate::kernels::elementwise::lines::sum_of_squares;
use crate::kernels::matmul::panels::PanelShape;
use crate::kernels::matmul::tile::{Runs, TILE_ROWS, Tile, Transposed};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Panels, Scheduler, Simd};
use crate::matrix::Matrix;

/// The queries whose rows of both matrices are held at a time.
const BLOCK_ROWS: usize = 11 * TILE_ROWS;

/// Keeps the rows of a block, whose columns are read, from falling into few sets of the cache.
const SKEW: usize = 16;

/// A product of each head, with a row for each query and a column for each key.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Scores {
    /// A row for each query of each head, with adjacent columns.
    pub(crate) left: Matrix,
    /// The distance between the queries of one head.
    pub(crate) stride: usize,
    /// Each head's matrix, and their buffer.
    pub(crate) right: (Panels, usize),
}

/// One result: the shares or the slopes, perhaps transposed, times another matrix and a number.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Mixture {
    pub(crate) of_slopes: bool,
    pub(crate) transposed: bool,
    pub(crate) right: (Panels, usize),
    pub(crate) scale: f32,
    /// Where each row lies in this result, counted in rows: some order of them all.
    pub(crate) rows: Walk,
}

/// With `shares = softmax(scale · scores + mask)` and `slopes = shares · (gains - expected)`, it
/// makes some mixtures, which lie one after another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AttentionGradient {
    pub(crate) scores: Scores,
    pub(crate) scale: f32,
    pub(crate) mask: Option<Matrix>,
    /// Whether shares that would be NaN are zeros.
    pub(crate) guarded: bool,
    pub(crate) gains: Scores,
    /// One column.
    pub(crate) expected: Matrix,
    pub(crate) mixtures: Vec<Mixture>,
}

/// A result's packed right-hand matrix, the sums of its rows, and where it starts.
struct Mixing<'a> {
    mixture: &'a Mixture,
    right: &'a [f32],
    sums: &'a mut [f32],
    start: usize,
}

/// `c = a · b` or `c += a · b`, for at most a tile's rows, and the rows `depth` of the packed `b`.
struct Product<'a> {
    rows: usize,
    a: (&'a [f32], usize),
    transposed: bool,
    b: (&'a [f32], PanelShape),
    depth: Range<usize>,
    /// At least so many are computed.
    columns: usize,
}

impl Product<'_> {
    #[inline]
    fn sum_into(self, simd: Simd, c: &mut [f32], c_stride: usize) {
        let ((a, a_stride), (b, shape)) = (self.a, self.b);
        for (columns, width) in
            (0..self.columns.div_ceil(shape.width)).map(|panel| shape.panel(panel))
        {
            let tile = Tile {
                rows: self.rows,
                columns: width,
                depth: self.depth.len(),
                a,
                a_stride,
                b: &b[columns.start * shape.depth + self.depth.start * width..],
                c: &mut c[columns.start..],
                c_stride,
                accumulate: self.depth.start > 0,
                upcoming: &[],
            };
            if self.transposed { simd.run(Transposed(tile)) } else { simd.run(tile) }
        }
    }
}

/// `rows`, shared evenly among the fewest tiles.
fn tiles(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(TILE_ROWS);
    let (short, taller) = (rows / count, rows % count);
    let start = move |tile: usize| tile * short + tile.min(taller);
    (0..count).map(move |tile| start(tile)..start(tile + 1))
}

impl Mixture {
    fn shape(&self) -> PanelShape {
        self.right.0.shape
    }

    pub(crate) fn floats(&self) -> usize {
        self.rows.len() * self.shape().columns
    }
}

impl AttentionGradient {
    fn heads(&self) -> usize {
        self.scores.right.0.batches()
    }

    fn queries(&self) -> usize {
        self.scores.left.rows.len() / self.heads()
    }

    fn keys(&self) -> usize {
        self.scores.right.0.shape.columns
    }

    fn stride(&self) -> usize {
        self.scores.right.0.shape.padded_columns() + SKEW
    }

    /// The softmax works on a whole tile's rows, so a block has some to spare.
    fn block_floats(&self) -> usize {
        (self.queries().min(BLOCK_ROWS) + TILE_ROWS).saturating_mul(self.stride())
    }

    fn sums_floats(&self, mixture: &Mixture) -> usize {
        let rows = if mixture.transposed { self.keys() } else { TILE_ROWS };
        rows.saturating_mul(mixture.shape().padded_columns())
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        let own =
            [&self.scores, &self.gains].map(|s| [s.right.0.shape.words(), self.block_floats()]);
        let mixtures = self.mixtures.iter().map(|m| [m.shape().words(), self.sums_floats(m)]);
        own.into_iter().chain(mixtures).flatten().fold(0, usize::saturating_add)
    }

    /// A head's sums are never divided, so a thread takes whole heads.
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, stable, heads) = (scheduler.simd, !scheduler.unstable.softmax, self.heads());
        for mixture in &self.mixtures {
            let rows = if mixture.transposed { self.keys() } else { self.queries() };
            assert!(mixture.rows.is_order_of(heads * rows));
        }
        let work = self.scores.left.rows.len().saturating_mul(self.keys() * 8);
        let tasks = scheduler.tasks_for(work).min(heads);
        let result = Shared::new(bytemuck::cast_slice_mut::<_, f32>(result));
        scheduler.run(tasks, |task, scratch| {
            for head in share(heads, tasks, task) {
                // SAFETY: each head is in one task's share.
                unsafe { self.run_head(Method { simd, stable }, reads, head, scratch, &result) };
            }
        });
    }

    /// # Safety
    ///
    /// No other thread may be running this head, and each mixture's rows must be distinct.
    unsafe fn run_head(
        &self,
        method: Method,
        reads: &[&[u8]],
        head: usize,
        mut scratch: &mut [f32],
        result: &Shared<'_, f32>,
    ) {
        let mut take = |len: usize| scratch.split_off_mut(..len).expect("scratch as declared");
        let [shares, slopes] = [self.block_floats(); 2].map(&mut take);
        let mut packed = |(panels, slot): &(Panels, usize), more: usize| {
            let (packed, more) = (take(panels.shape.words()), take(more));
            panels.pack(reads[*slot], head, packed);
            (&*packed, more)
        };
        let [keys, values] = [&self.scores, &self.gains].map(|scores| packed(&scores.right, 0).0);
        let (mut mixings, mut start) = (Vec::with_capacity(self.mixtures.len()), 0);
        for mixture in &self.mixtures {
            let (right, sums) = packed(&mixture.right, self.sums_floats(mixture));
            mixings.push(Mixing { mixture, right, sums, start });
            start += mixture.floats();
        }

        let (queries, stride) = (self.queries(), self.stride());
        let blocks = queries.div_ceil(BLOCK_ROWS);
        // As in the forward pass, it is no number unless the keys and the values are finite.
        let reach = LazyCell::new(|| {
            self.scale.abs() * sum_of_squares(method.simd, keys).sqrt()
                + 0.0 * sum_of_squares(method.simd, values)
        });
        let all_tiles = queries.div_ceil(TILE_ROWS);
        let rights = [&self.scores.right, &self.gains.right].into_iter();
        // The mixtures that are not transposed take the keys again.
        let rights =
            rights.chain(self.mixtures.iter().filter(|it| it.transposed).map(|it| &it.right));
        let upcoming: SmallVec<[_; 4]> =
            rights.map(|right| Upcoming::new(right, reads, head + 1, all_tiles)).collect();
        let mut parts = (0..all_tiles).flat_map(|tile| upcoming.iter().map(move |it| (it, tile)));
        let mut fetch = || parts.next().into_iter().for_each(|(it, tile)| it.fetch(tile));
        for block in (0..blocks).map(|block| share(queries, blocks, block)) {
            let own = head * queries + block.start..head * queries + block.end;
            let seen = self.keys_seen(method, reads, own, &reach);
            for tile in tiles(block.len()) {
                let (first, at) = (head * queries + block.start + tile.start, tile.start * stride);
                fetch();
                self.fill(
                    method,
                    reads,
                    (first..first + tile.len(), seen),
                    [keys, values],
                    &mut shares[at..],
                    &mut slopes[at..],
                );
            }
            for Mixing { mixture, right, sums, start } in &mut mixings {
                let (left, shape) =
                    (if mixture.of_slopes { &*slopes } else { &*shares }, mixture.shape());
                let (transposed, width) = (mixture.transposed, shape.padded_columns());
                let (rows, first, depth) = match transposed {
                    true => (self.keys(), head * self.keys(), block.clone()),
                    false => (block.len(), head * queries + block.start, 0..seen),
                };
                let (used, columns) = (if transposed { seen } else { rows }, shape.columns);
                if transposed && block.start == 0 {
                    sums[seen * width..].fill(0.0);
                }
                let unused = (used < rows).then_some(used..rows);
                for tile in tiles(used).chain(unused) {
                    let a = (&left[tile.start * if transposed { 1 } else { stride }..], stride);
                    let sums = &mut sums[if transposed { tile.start * width } else { 0 }..];
                    let done =
                        if !transposed || block.end == queries { tile.clone() } else { 0..0 };
                    let place =
                        |row: usize| *start + mixture.rows.at(0, first + row) * shape.columns;
                    if !done.is_empty() && tile.end + TILE_ROWS <= rows {
                        let [from, next] = [tile.end, tile.end + 1].map(place);
                        let stride = next.wrapping_sub(from);
                        Runs::of_floats(result.pointer(from, 0), [TILE_ROWS, columns], stride)
                            .fetch();
                    }
                    if tile.start < used {
                        fetch();
                        let (b, depth) = ((*right, shape), depth.clone());
                        Product { rows: tile.len(), a, transposed, b, depth, columns }.sum_into(
                            method.simd,
                            sums,
                            width,
                        );
                    }
                    for (row, sums) in done.zip(sums.chunks_exact(width)) {
                        // SAFETY: the row is of this head, and has its own place.
                        let out = unsafe { result.slice(place(row), shape.columns) };
                        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * mixture.scale);
                    }
                }
            }
        }
    }

    /// How many of the first keys some `rows` must look at: their mask hides the rest. No score is
    /// larger than `reach` times its query's length.
    fn keys_seen(
        &self,
        Method { simd, stable }: Method,
        reads: &[&[u8]],
        rows: Range<usize>,
        reach: &LazyCell<f32, impl FnOnce() -> f32>,
    ) -> usize {
        let Some(mask) = self.mask.as_ref().filter(|_| stable) else { return self.keys() };
        let mut seen = 1;
        for row in rows.rev() {
            let length = |scores: &Scores| sum_of_squares(simd, scores.left.row(reads, row)).sqrt();
            let others = || length(&self.gains) + self.expected.row(reads, row)[0];
            let largest_score = || **reach * length(&self.scores) + 0.0 * others();
            seen = seen.max(simd.run(KeysSeen(mask.row(reads, row), largest_score)).end);
            if seen == self.keys() {
                break;
            }
        }
        seen
    }

    /// Computes the shares and slopes of a tile's `rows` for the first `keys`, from the `packed`
    /// right-hand matrices.
    fn fill(
        &self,
        Method { simd, stable }: Method,
        reads: &[&[u8]],
        (rows, keys): (Range<usize>, usize),
        packed: [&[f32]; 2],
        shares: &mut [f32],
        slopes: &mut [f32],
    ) {
        let stride = self.stride();
        let multiply = |scores: &Scores, b: &[f32], c: &mut [f32]| {
            let left: &[f32] = bytemuck::cast_slice(reads[scores.left.slot]);
            let (a, shape) = (&left[scores.left.at(rows.start, 0)..], scores.right.0.shape);
            let (a, b, depth) = ((a, scores.stride), (b, shape), 0..shape.depth);
            Product { rows: rows.len(), a, transposed: false, b, depth, columns: keys }
                .sum_into(simd, c, stride);
        };
        multiply(&self.scores, packed[0], shares);
        multiply(&self.gains, packed[1], slopes);
        let masks = self.mask.as_ref().map(|mask| {
            std::array::from_fn(|row| mask.row(reads, (rows.start + row).min(rows.end - 1)))
        });
        let sums =
            simd.run(Powers { scores: shares, stride, keys, scale: self.scale, masks, stable });
        let lines = shares.chunks_exact_mut(stride).zip(slopes.chunks_exact_mut(stride));
        for ((row, sum), (powers, gains)) in rows.zip(sums).zip(lines) {
            let (powers, expected) =
                (&mut powers[..simd.padded(keys)], self.expected.row(reads, row)[0]);
            let mut factor = sum.recip();
            if self.guarded && !sum.is_normal() {
                powers.fill(0.0);
                factor = 1.0;
            }
            simd.run(Slopes { powers, factor, gains, expected });
        }
    }
}

/// Turns one row's powers into shares, and its gains into slopes.
struct Slopes<'a> {
    powers: &'a mut [f32],
    factor: f32,
    gains: &'a mut [f32],
    expected: f32,
}

impl SimdOp for Slopes<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let (factor, expected) = (ops.splat(self.factor), ops.splat(self.expected));
        let gains = self.gains.chunks_exact_mut(ops.len());
        for (powers, gains) in self.powers.chunks_exact_mut(ops.len()).zip(gains) {
            let shares = ops.mul(ops.load(powers), factor);
            ops.store(shares, powers);
            ops.store(ops.mul(shares, ops.sub(ops.load(gains), expected)), gains);
        }
    }
}
