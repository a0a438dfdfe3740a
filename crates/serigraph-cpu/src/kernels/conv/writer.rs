//! Where finished sums go from their registers, with the usual end of a chain applied on the way.
//!
//! Many convolutions take only some tens of multiply-adds for each output, so a second pass over
//! the outputs would cost as much as the first.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::marker::PhantomData;

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};
use serigraph_graph::ReduceOp;

use super::Operands;
use crate::kernels::Chain;
use crate::kernels::elementwise::epilogue::Bounds;
use crate::kernels::elementwise::target::{Block, Rows};
use crate::kernels::simd::{bounded, load_or, store_up_to};

/// Stores `min(max(sum · factor + bias + residual, floor), ceiling)` in a block that it holds alone.
#[derive(Clone, Copy)]
pub(super) struct TileWriter<'a> {
    pub(super) rows: usize,
    pub(super) columns: usize,
    out: Rows,
    /// These two are the same for every row.
    factor: Option<*mut f32>,
    bias: Option<*mut f32>,
    /// It may be the block itself.
    residual: Option<Rows>,
    bounds: Bounds,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> TileWriter<'a> {
    fn plain(out: Rows, rows: usize, columns: usize) -> Self {
        let (factor, bias, residual, bounds) = (None, None, None, [None; 2]);
        Self { rows, columns, out, factor, bias, residual, bounds, borrow: PhantomData }
    }

    /// Keeps the sums as they are, row after row.
    pub(super) fn to_scratch(sums: &'a mut [f32], rows: usize, columns: usize) -> Self {
        Self::plain((sums[..rows * columns].as_mut_ptr(), columns), rows, columns)
    }

    /// Does the work of `chain`, if that has the form.
    ///
    /// # Safety
    ///
    /// Nothing else may use `block` of the target while the writer is alive.
    pub(super) unsafe fn to_target(
        chain: &Chain,
        operands: &'a Operands<'_>,
        block: &Block,
    ) -> Option<Self> {
        let (matrices, bounds) = chain.linear_parts()?;
        let (rows, columns) = (block.rows.len(), block.columns.len());
        let mut writer =
            Self { bounds, ..Self::plain(operands.target.corner(block), rows, columns) };
        for (part, matrix) in matrices.iter().enumerate() {
            let Some(matrix) = matrix else { continue };
            let all_rows = matrix.rows.single()?;
            let stride = if all_rows.len > 1 { usize::try_from(all_rows.stride).ok()? } else { 0 };
            let start = match operands.reads[matrix.slot] {
                [] => writer.out.0,
                bytes => {
                    let floats: &[f32] = bytemuck::cast_slice(bytes);
                    let floats = &floats[matrix.at(block.rows.start, block.columns.start)..];
                    floats[..(rows - 1) * stride + columns].as_ptr().cast_mut()
                }
            };
            assert!(start != writer.out.0 || rows == 1 || stride == writer.out.1);
            match (part, stride, writer.residual) {
                (0, 0, _) => writer.factor = Some(start),
                (1, 0, _) => writer.bias = Some(start),
                (1.., _, None) => writer.residual = Some((start, stride)),
                _ => return None,
            }
        }
        Some(writer)
    }

    /// Asks for a tile's residual, which has usually left the near caches since it was made.
    #[inline(always)]
    pub(super) fn prefetch<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        row: usize,
    ) {
        const LINE_FLOATS: usize = 16;
        let (ops, Some((start, stride))) = (isa.f32(), self.residual) else { return };
        for r in 0..ROWS {
            for line in 0..(VECTORS * ops.len()).div_ceil(LINE_FLOATS) {
                ops.prefetch(start.wrapping_add((row + r) * stride + line * LINE_FLOATS));
            }
        }
    }

    /// What has been stored in a tile whose columns are whole vectors.
    #[inline(always)]
    pub(super) fn load<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        row: usize,
    ) -> [[I::F32; VECTORS]; ROWS] {
        let ops = isa.f32();
        assert!(row + ROWS <= self.rows && VECTORS * ops.len() <= self.columns);
        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        for r in 0..ROWS {
            for v in 0..VECTORS {
                let at = (row + r) * self.out.1 + v * ops.len();
                // SAFETY: the assertion keeps it in the block.
                sums[r][v] = unsafe { ops.load_ptr(self.out.0.add(at)) };
            }
        }
        sums
    }

    /// Stores the tile at `row` and `column`. If `PARTIAL`, the block may end in its last vector.
    #[inline(always)]
    pub(super) fn store<I: Isa, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        &self,
        isa: I,
        mut sums: [[I::F32; VECTORS]; ROWS],
        row: usize,
        column: usize,
    ) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let last = column + (VECTORS - 1) * lanes;
        let last_len = if PARTIAL { lanes.min(self.columns - last) } else { lanes };
        assert!(row + ROWS <= self.rows && last < self.columns && last_len <= self.columns - last);
        let vector = |(start, stride): Rows, r: usize, v: usize| {
            let len = if v + 1 < VECTORS { lanes } else { last_len };
            let start = start.wrapping_add((row + r) * stride + column + v * lanes);
            std::ptr::slice_from_raw_parts_mut(start, len)
        };
        macro_rules! each {
            (|$r:ident, $v:ident| $work:expr) => {
                for $r in 0..ROWS {
                    for $v in 0..VECTORS {
                        $work;
                    }
                }
            };
        }
        macro_rules! apply {
            ($op:ident, $operand:expr) => {
                if let Some(operand) = $operand {
                    each!(|r, v| {
                        // SAFETY: the assertion keeps it in the block.
                        let operand = load_or(isa, unsafe { &*vector(operand, r, v) }, 0.0);
                        sums[r][v] = ops.$op(sums[r][v], operand);
                    });
                }
            };
        }
        apply!(mul, self.factor.map(|start| (start, 0)));
        apply!(add, self.bias.map(|start| (start, 0)));
        apply!(add, self.residual);
        if let Some(floor) = self.bounds[0] {
            each!(|r, v| sums[r][v] = bounded(isa, ReduceOp::Max, sums[r][v], ops.splat(floor)));
        }
        if let Some(ceiling) = self.bounds[1] {
            each!(|r, v| sums[r][v] = bounded(isa, ReduceOp::Min, sums[r][v], ops.splat(ceiling)));
        }
        // SAFETY: as above. The block is this writer's alone, and the operands have been read.
        each!(|r, v| store_up_to(isa, sums[r][v], unsafe { &mut *vector(self.out, r, v) }));
    }
}
