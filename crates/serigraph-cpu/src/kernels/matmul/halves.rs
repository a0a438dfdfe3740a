//! The product of one tile of rows with a panel of 16-bit floats, which are widened in registers.
//!
//! It sums in the order of a [`Tile`](super::tile::Tile), and so gives the same bits.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serigraph_core::DType;

use super::tile::{TILE_ROWS, Tile};
use crate::kernels::elementwise::convert::{load_brain_floats, load_halves};
use crate::kernels::simd::prefetch_near;

/// How far ahead it fetches, in bytes.
const AHEAD: usize = 4096;

/// A tile whose `b` has two elements of this type in each float. It neither accumulates nor has
/// anything `upcoming`.
pub(super) struct Widening<'a>(pub(super) Tile<'a>, pub(super) DType);

impl SimdOp for Widening<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let (lanes, mut left) = (isa.f32().len(), 0);
        while left < self.0.columns {
            left += match (self.0.columns - left) / lanes {
                4 if lanes != 8 => self.by_rows::<I, 4>(isa, left),
                1 => self.by_rows::<I, 1>(isa, left),
                _ => self.by_rows::<I, 2>(isa, left),
            };
        }
    }
}

impl Widening<'_> {
    /// Does so many vectors of columns from `left` on, and gives their width.
    #[inline(always)]
    fn by_rows<I: Isa, const VECTORS: usize>(&mut self, isa: I, left: usize) -> usize {
        match self.0.rows {
            1 => self.multiply::<I, 1, VECTORS>(isa, left),
            2 => self.multiply::<I, 2, VECTORS>(isa, left),
            3 => self.multiply::<I, 3, VECTORS>(isa, left),
            4 => self.multiply::<I, 4, VECTORS>(isa, left),
            5 => self.multiply::<I, 5, VECTORS>(isa, left),
            _ => self.multiply::<I, TILE_ROWS, VECTORS>(isa, left),
        }
        VECTORS * isa.f32().len()
    }

    #[inline(always)]
    fn multiply<I: Isa, const ROWS: usize, const VECTORS: usize>(&mut self, isa: I, left: usize) {
        let Tile { columns, depth, a, a_stride, b, c_stride, .. } = self.0;
        let ops = isa.f32();
        let (lanes, size) = (ops.len(), size_of::<u16>());
        assert!(left + VECTORS * lanes <= columns && depth * columns * size <= size_of_val(b));
        assert!((ROWS - 1) * a_stride + depth <= a.len());
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        macro_rules! add {
            ($load:ident) => {
                for k in 0..depth {
                    let start = b.as_ptr().cast::<u8>().wrapping_add((k * columns + left) * size);
                    for line in 0..(VECTORS * lanes * size).div_ceil(64) {
                        prefetch_near(start.wrapping_add(AHEAD + 64 * line));
                    }
                    let mut wide = [ops.zero(); VECTORS];
                    for vector in 0..VECTORS {
                        // SAFETY: the assertions cover the furthest element of `b`.
                        wide[vector] = unsafe { $load(isa, start.add(vector * lanes * size)) };
                    }
                    for row in 0..ROWS {
                        // SAFETY: and that of `a`.
                        let a = ops.splat(unsafe { *a.get_unchecked(row * a_stride + k) });
                        for vector in 0..VECTORS {
                            sums[row][vector] = ops.mul_add(a, wide[vector], sums[row][vector]);
                        }
                    }
                }
            };
        }
        match self.1 {
            DType::BF16 => add!(load_brain_floats),
            _ => add!(load_halves),
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                ops.store(
                    sums[row][vector],
                    &mut self.0.c[row * c_stride + left + vector * lanes..],
                );
            }
        }
    }
}
