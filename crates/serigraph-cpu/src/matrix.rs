//! A kernel's operand as rows and columns.

use serde::{Deserialize, Serialize};
use serigraph_device::lowering::{Dim, Walk};

/// A tensor in one of a step's buffers, seen as a matrix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Matrix {
    /// The buffer's position among those that the step reads.
    pub(crate) slot: usize,
    pub(crate) start: usize,
    pub(crate) rows: Walk,
    pub(crate) columns: Dim,
}

impl Matrix {
    #[inline]
    pub(crate) fn at(&self, row: usize, column: usize) -> usize {
        self.rows.at(self.start, row).wrapping_add_signed(column as isize * self.columns.stride)
    }

    /// The distance from a row to the next, as far as they are evenly spaced.
    #[inline]
    pub(crate) fn row_stride(&self) -> isize {
        self.rows.dims().last().map_or(0, |rows| rows.stride)
    }

    /// How many rows from `row` on are evenly spaced, at least.
    #[inline]
    pub(crate) fn even_rows(&self, row: usize) -> usize {
        match self.rows.dims() {
            [_, .., inner] => inner.len - row % inner.len,
            _ => usize::MAX,
        }
    }

    /// Whether it lies as a result does: row after row, from the start of its buffer.
    pub(crate) fn is_dense(&self) -> bool {
        let follow = |rows: Dim| rows.len == 1 || rows.stride == self.columns.len as isize;
        self.start == 0 && self.columns.stride == 1 && self.rows.single().is_some_and(follow)
    }

    /// A row of a `float32` matrix whose columns are adjacent.
    #[inline]
    pub(crate) fn row<'a>(&self, reads: &[&'a [u8]], row: usize) -> &'a [f32] {
        &bytemuck::cast_slice(reads[self.slot])[self.at(row, 0)..][..self.columns.len]
    }
}
