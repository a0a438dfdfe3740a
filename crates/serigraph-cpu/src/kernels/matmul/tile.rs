//! The innermost matrix product: a tile of sums that stays in registers.

use std::hint::select_unpredictable;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::kernels::Simd;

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
}

/// The steps of the depth that go together. In a tile of two vectors or one, a step is so short that
/// counting each would take the multipliers' turns.
#[inline(always)]
fn round<I: Isa>(isa: I, columns: usize) -> usize {
    let lanes = isa.f32().len();
    if lanes >= 8 && columns <= 2 * lanes { 4 } else { 1 }
}

/// Moves through memory while tiles are multiplied, and fetches it for later ones.
pub(crate) struct Fetch {
    at: *const u8,
    step: usize,
}

impl Fetch {
    /// Spreads `upcoming` over so many steps of the depth, as far as a cache line at a time goes. If it
    /// is empty, it keeps to the start of `own`.
    #[inline(always)]
    pub(crate) fn new<I: Isa>(
        isa: I,
        [upcoming, own]: [&[f32]; 2],
        steps: usize,
        columns: usize,
    ) -> Self {
        let fetches = steps / round(isa, columns).div_ceil(2);
        let at = if upcoming.is_empty() { own } else { upcoming }.as_ptr().cast();
        Self { at, step: size_of_val(upcoming).div_ceil(fetches.max(1)).min(64) }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self, steps: usize) {
        for _ in 0..steps.div_ceil(2) {
            prefetch(self.at);
            self.at = self.at.wrapping_add(self.step);
        }
    }
}

/// Adds `a · b` to `sums`, and tells `fetch` how many steps each round has.
///
/// # Safety
///
/// Each row of `a` must have `depth` elements that lie `a_step` apart, and `b` as many rows of
/// `VECTORS` vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
pub(crate) unsafe fn add_products<I: Isa, const ROWS: usize, const VECTORS: usize>(
    isa: I,
    mut sums: [[I::F32; VECTORS]; ROWS],
    (a, a_step): ([*const f32; ROWS], usize),
    (b, depth): (*const f32, usize),
    mut fetch: impl FnMut(usize),
) -> [[I::F32; VECTORS]; ROWS] {
    let (ops, mut k) = (isa.f32(), 0);
    macro_rules! step {
        ($k:expr) => {
            // SAFETY: the caller's promise, as the step is below `depth`.
            unsafe {
                let mut b_row = [ops.zero(); VECTORS];
                for vector in 0..VECTORS {
                    b_row[vector] = ops.load_ptr(b.add(($k * VECTORS + vector) * ops.len()));
                }
                for row in 0..ROWS {
                    let a = ops.splat(*a[row].add($k * a_step));
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.mul_add(a, b_row[vector], sums[row][vector]);
                    }
                }
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    let is_tight = (ops.len(), ROWS, VECTORS, a_step) == (8, TILE_ROWS, 2, 1);
    let unrolls = round(isa, VECTORS * ops.len()) == 4 && ROWS >= 4;
    for _ in 0..if unrolls { depth / 4 } else { 0 } {
        fetch(4);
        #[cfg(target_arch = "x86_64")]
        if is_tight {
            // SAFETY: only AVX2 has eight lanes, so the types are the same, and the token proves it.
            // The four steps are below `depth`.
            unsafe {
                let (own, a) = (std::mem::transmute_copy(&sums), std::mem::transmute_copy(&a));
                sums = std::mem::transmute_copy(&four_steps(own, a, k, b.add(k * 16)));
            }
            k += 4;
            continue;
        }
        step!(k);
        step!(k + 1);
        step!(k + 2);
        step!(k + 3);
        k += 4;
    }
    for k in k..depth {
        if !unrolls {
            fetch(1);
        }
        step!(k);
    }
    sums
}

/// Four steps of AVX2's full tile, from step `k` of `a` and the first of `b`. They need all but one
/// of the registers, and compilers often spill a sum, which costs a third of the speed.
///
/// # Safety
///
/// Both operands must have those steps.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn four_steps(
    mut sums: [[std::arch::x86_64::__m256; 2]; TILE_ROWS],
    a: [*const f32; TILE_ROWS],
    k: usize,
    b: *const f32,
) -> [[std::arch::x86_64::__m256; 2]; TILE_ROWS] {
    macro_rules! step {
        ($step:literal, $($row:literal)*) => {
            concat!(
                "vmovups {left}, [{b} + 64 * ", $step, "]\n",
                "vmovups {right}, [{b} + 64 * ", $step, " + 32]\n",
                $(
                    "vbroadcastss {x}, dword ptr [{a", $row, "} + 4 * {k} + 4 * ", $step, "]\n",
                    "vfmadd231ps {l", $row, "}, {x}, {left}\n",
                    "vfmadd231ps {r", $row, "}, {x}, {right}\n",
                )*
            )
        };
    }
    // SAFETY: it reads only what the caller promised, and writes only these registers.
    unsafe {
        std::arch::asm!(
            step!(0, 0 1 2 3 4 5), step!(1, 0 1 2 3 4 5), step!(2, 0 1 2 3 4 5), step!(3, 0 1 2 3 4 5),
            a0 = in(reg) a[0], l0 = inout(ymm_reg) sums[0][0], r0 = inout(ymm_reg) sums[0][1],
            a1 = in(reg) a[1], l1 = inout(ymm_reg) sums[1][0], r1 = inout(ymm_reg) sums[1][1],
            a2 = in(reg) a[2], l2 = inout(ymm_reg) sums[2][0], r2 = inout(ymm_reg) sums[2][1],
            a3 = in(reg) a[3], l3 = inout(ymm_reg) sums[3][0], r3 = inout(ymm_reg) sums[3][1],
            a4 = in(reg) a[4], l4 = inout(ymm_reg) sums[4][0], r4 = inout(ymm_reg) sums[4][1],
            a5 = in(reg) a[5], l5 = inout(ymm_reg) sums[5][0], r5 = inout(ymm_reg) sums[5][1],
            k = in(reg) k, b = in(reg) b, x = out(ymm_reg) _, left = out(ymm_reg) _, right = out(ymm_reg) _,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    sums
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

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is a hint that never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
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
