//! The innermost product of a filters' gradient, in which both operands have a row for each window.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::kernels::conv::tap_offsets::tiles;
use crate::kernels::matmul::tile::TILE_ROWS;

/// `sums += aᵀ · b`. Each tile starts from zero, so that a long sum keeps its digits.
pub(super) struct Outer<'a> {
    pub(super) depth: usize,
    /// The columns of `a`, and the rows of `sums`.
    pub(super) rows: usize,
    pub(super) a: &'a [f32],
    pub(super) a_step: usize,
    /// The columns of `b` and of `sums`: whole vectors.
    pub(super) width: usize,
    pub(super) b: &'a [f32],
    pub(super) sums: &'a mut [f32],
}

impl SimdOp for Outer<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        assert!(self.depth > 0 && (self.depth - 1) * self.a_step + self.rows <= self.a.len());
        assert!(self.depth * self.width <= self.b.len());
        assert!(self.rows * self.width <= self.sums.len());
        let lanes = isa.f32().len();
        // Only AVX-512 and NEON have the registers for four vectors.
        let most = if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 };
        for column in (0..self.width).step_by(most * lanes) {
            match most.min((self.width - column) / lanes) {
                4 => self.tiles::<I, 4>(isa, column),
                3 => self.tiles::<I, 3>(isa, column),
                2 => self.tiles::<I, 2>(isa, column),
                _ => self.tiles::<I, 1>(isa, column),
            }
        }
    }
}

impl Outer<'_> {
    #[inline(always)]
    fn tiles<I: Isa, const VECTORS: usize>(&mut self, isa: I, column: usize) {
        for tile in tiles(self.rows) {
            match tile.len() {
                TILE_ROWS => self.tile::<I, TILE_ROWS, VECTORS>(isa, tile.start, column),
                5 => self.tile::<I, 5, VECTORS>(isa, tile.start, column),
                4 => self.tile::<I, 4, VECTORS>(isa, tile.start, column),
                3 => self.tile::<I, 3, VECTORS>(isa, tile.start, column),
                _ => tile.for_each(
                    #[inline(always)]
                    |row| self.tile::<I, 1, VECTORS>(isa, row, column),
                ),
            }
        }
    }

    #[inline(always)]
    fn tile<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        first: usize,
        column: usize,
    ) {
        let (ops, lanes, width) = (isa.f32(), isa.f32().len(), self.width);
        assert!(first + ROWS <= self.rows && column + VECTORS * lanes <= width);
        let (a, b) = (self.a[first..].as_ptr(), self.b[column..].as_ptr());
        let totals = self.sums[first * width + column..].as_mut_ptr();
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        for row in 0..ROWS {
            for line in 0..(VECTORS * lanes).div_ceil(16) {
                ops.prefetch(totals.wrapping_add(row * width + line * 16));
            }
        }
        // SAFETY: with those of `eval`, the assertion covers the furthest element of each.
        unsafe {
            for k in 0..self.depth {
                let mut b_row = [ops.zero(); VECTORS];
                for vector in 0..VECTORS {
                    b_row[vector] = ops.load_ptr(b.add(k * width + vector * lanes));
                }
                for row in 0..ROWS {
                    let a = ops.splat(*a.add(k * self.a_step + row));
                    for vector in 0..VECTORS {
                        sums[row][vector] = ops.mul_add(a, b_row[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let total = totals.add(row * width + vector * lanes);
                    ops.store_ptr(ops.add(ops.load_ptr(total), sums[row][vector]), total);
                }
            }
        }
    }
}
