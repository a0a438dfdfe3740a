//! The loop over the depth that products and convolutions share, and its fetching of later memory.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

#[cfg(target_arch = "x86_64")]
use super::tile::TILE_ROWS;
use crate::kernels::simd::prefetch;

/// The steps of the depth that go together. In a tile of two vectors or one, a step is so short that
/// counting each would take the multipliers' turns.
#[inline(always)]
pub(super) fn round<I: Isa>(isa: I, columns: usize) -> usize {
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
