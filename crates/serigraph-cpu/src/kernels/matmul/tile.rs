//! The innermost matrix product: a tile of sums that stays in registers.

use std::hint::select_unpredictable;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::depth::{Fetch, add_products, round};
use crate::kernels::Simd;
use crate::kernels::simd::prefetch;

/// The rows of a full tile. With four vectors of columns, its 24 sums, a row of `b` and an element
/// of `a` fill 29 of 32 registers; with two, 15 of 16.
pub(crate) const TILE_ROWS: usize = 6;

/// `c = a · b`, or `c += a · b`, where `b` is one packed panel.
pub(crate) struct Tile<'a> {
    /// 1 to [`TILE_ROWS`].
    pub(crate) rows: usize,
    /// 1 to 4 whole vectors.
    pub(crate) columns: usize,
    pub(crate) depth: usize,
    pub(crate) a: &'a [f32],
    pub(crate) a_stride: usize,
    /// `depth` rows of `columns` floats.
    pub(crate) b: &'a [f32],
    pub(crate) c: &'a mut [f32],
    pub(crate) c_stride: usize,
    pub(crate) accumulate: bool,
    /// Memory to fetch for a later tile meanwhile. Weights come from main memory, and would
    /// otherwise stall the first tile that reads them.
    pub(crate) upcoming: &'a [f32],
}

/// A tile whose `a` is transposed: its rows are adjacent, and `a_stride` is a step of the depth.
pub(crate) struct Transposed<'a>(pub(crate) Tile<'a>);

/// A tile that fetches some evenly spaced runs of memory, in place of its `upcoming`.
pub(crate) struct Fetching<'a>(pub(crate) Tile<'a>, pub(crate) Runs);

/// A tile of one or two rows over several whole panels, which lie one after another, and the
/// width of each. Together they are eight vectors for one row, or four for two.
///
/// A single panel has too few sums for so few rows, and each would wait for its last addition.
pub(crate) struct Wide<'a>(pub(crate) Tile<'a>, pub(crate) usize);

impl SimdOp for Wide<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match (self.0.rows, self.1 / isa.f32().len()) {
            (1, 2) => self.multiply::<I, 1, 8, 2>(isa),
            (1, _) => self.multiply::<I, 1, 8, 4>(isa),
            _ => self.multiply::<I, 2, 4, 2>(isa),
        }
    }
}

impl Wide<'_> {
    /// How many panels it takes for `rows` rows, if that is more than one.
    pub(crate) fn panels(simd: Simd, rows: usize) -> Option<usize> {
        Some(8 * simd.lanes() / rows / simd.tile_columns()).filter(|&panels| panels > 1)
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    fn multiply<I: Isa, const ROWS: usize, const VECTORS: usize, const EACH: usize>(self, isa: I) {
        let (ops, Self(Tile { depth, a, a_stride, b, c, c_stride, .. }, width)) = (isa.f32(), self);
        let lanes = ops.len();
        assert!(width == EACH * lanes && depth * VECTORS * lanes <= b.len());
        let a: [&[f32]; ROWS] = std::array::from_fn(|row| &a[row * a_stride..][..depth]);
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        for k in 0..depth {
            for vector in 0..VECTORS {
                let at = (vector / EACH * depth + k) * width + vector % EACH * lanes;
                // SAFETY: the assertion covers the last row of the last panel.
                let b = unsafe { ops.load_ptr(b.as_ptr().add(at)) };
                for row in 0..ROWS {
                    sums[row][vector] = ops.mul_add(ops.splat(a[row][k]), b, sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                ops.store(sums[row][vector], &mut c[row * c_stride + vector * lanes..]);
            }
        }
    }
}

/// `count` runs of `bytes`, which lie `stride` bytes apart. They are never read, only prefetched.
#[derive(Clone, Copy)]
pub(crate) struct Runs {
    pub(crate) start: *const u8,
    pub(crate) bytes: usize,
    pub(crate) stride: isize,
    pub(crate) count: usize,
}

impl Runs {
    /// Part `part`, where each but the last has `each` runs.
    #[inline]
    pub(crate) fn part(self, each: usize, part: usize) -> Self {
        let first = (each * part).min(self.count);
        let start = self.start.wrapping_offset(self.stride.wrapping_mul(first as isize));
        Self { start, count: each.min(self.count - first), ..self }
    }

    /// `count` rows of `len` floats from `start` on, which lie `stride` floats apart.
    #[inline]
    pub(crate) fn of_floats(start: *const f32, [count, len]: [usize; 2], stride: usize) -> Self {
        let [bytes, stride] = [len, stride].map(|floats| floats.wrapping_mul(size_of::<f32>()));
        Self { start: start.cast(), bytes, stride: stride as isize, count }
    }

    /// Fetches them all now.
    #[inline]
    pub(crate) fn fetch(self) {
        for run in 0..self.count as isize {
            let start = self.start.wrapping_offset(self.stride.wrapping_mul(run));
            (0..self.bytes).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
        }
    }
}

impl SimdOp for Tile<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let mut fetch = Fetch::new(isa, [self.upcoming, self.b], self.depth, self.columns);
        self.by_columns::<I, false>(
            isa,
            #[inline(always)]
            |steps| fetch.advance(steps),
        );
    }
}

impl SimdOp for Transposed<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        self.0.by_columns::<I, true>(isa, |_| {});
    }
}

impl SimdOp for Fetching<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self(tile, Runs { start, bytes, stride, count }) = self;
        let rounds = (tile.depth / round(isa, tile.columns)).max(1);
        let (step, mut offset) = ((bytes * count).div_ceil(rounds).min(64), 0);
        let mut run = if step == 0 { tile.b.as_ptr().cast() } else { start };
        tile.by_columns::<I, false>(
            isa,
            #[inline(always)]
            |_| {
                prefetch(run.wrapping_add(offset));
                offset += step;
                let next = (run.wrapping_offset(stride), offset.wrapping_sub(bytes));
                (run, offset) = select_unpredictable(offset >= bytes, next, (run, offset));
            },
        );
    }
}

impl Tile<'_> {
    #[inline(always)]
    fn by_columns<I: Isa, const SQUARE_SIDE: bool>(self, isa: I, fetch: impl FnMut(usize)) {
        let lanes = isa.f32().len();
        match self.columns / lanes {
            1 => self.by_rows::<I, SQUARE_SIDE, 1>(isa, fetch),
            3 if lanes != 8 => self.by_rows::<I, SQUARE_SIDE, 3>(isa, fetch),
            4 if lanes != 8 => self.by_rows::<I, SQUARE_SIDE, 4>(isa, fetch),
            _ => self.by_rows::<I, SQUARE_SIDE, 2>(isa, fetch),
        }
    }

    #[inline(always)]
    fn by_rows<I: Isa, const SQUARE_SIDE: bool, const VECTORS: usize>(
        self,
        isa: I,
        fetch: impl FnMut(usize),
    ) {
        match self.rows {
            1 => self.multiply::<I, SQUARE_SIDE, 1, VECTORS>(isa, fetch),
            2 => self.multiply::<I, SQUARE_SIDE, 2, VECTORS>(isa, fetch),
            3 => self.multiply::<I, SQUARE_SIDE, 3, VECTORS>(isa, fetch),
            4 => self.multiply::<I, SQUARE_SIDE, 4, VECTORS>(isa, fetch),
            5 => self.multiply::<I, SQUARE_SIDE, 5, VECTORS>(isa, fetch),
            _ => self.multiply::<I, SQUARE_SIDE, TILE_ROWS, VECTORS>(isa, fetch),
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    fn multiply<I: Isa, const SQUARE_SIDE: bool, const ROWS: usize, const VECTORS: usize>(
        self,
        isa: I,
        fetch: impl FnMut(usize),
    ) {
        let ops = isa.f32();
        let (lanes, columns) = (ops.len(), VECTORS * ops.len());
        let spans = |lines: usize, stride: usize, width: usize| {
            lines.saturating_sub(1).saturating_mul(stride).saturating_add(width)
        };
        let (lines, len) = if SQUARE_SIDE { (self.depth, ROWS) } else { (ROWS, self.depth) };
        let (row_step, depth_step) =
            if SQUARE_SIDE { (1, self.a_stride) } else { (self.a_stride, 1) };
        assert!(self.rows == ROWS && self.columns == columns);
        assert!(spans(lines, self.a_stride, len) <= self.a.len());
        assert!(self.depth <= self.b.len() / columns);
        assert!(spans(ROWS, self.c_stride, columns) <= self.c.len());
        let (a, b, c) = (self.a.as_ptr(), self.b.as_ptr(), self.c.as_mut_ptr());

        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        // SAFETY: the assertions above cover the furthest element of `a`, `b` and `c` used here.
        unsafe {
            if self.accumulate {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        sums[row][vector] =
                            ops.load_ptr(c.add(row * self.c_stride + vector * lanes));
                    }
                }
            }
            let mut starts = [a; ROWS];
            for row in 0..ROWS {
                starts[row] = a.wrapping_add(row * row_step);
            }
            sums = add_products(isa, sums, (starts, depth_step), (b, self.depth), fetch);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    ops.store_ptr(sums[row][vector], c.add(row * self.c_stride + vector * lanes));
                }
            }
        }
    }
}
