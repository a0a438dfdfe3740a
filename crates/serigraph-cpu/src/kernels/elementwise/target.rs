//! The result of a step, which its threads fill block by block.

use std::ops::Range;

use crate::kernels::scheduler::Shared;
use crate::kernels::simd::prefetch;

/// The start of a block of floats, and the distance between its rows.
pub(crate) type Rows = (*mut f32, usize);

/// Part of a [`Target`].
#[derive(Clone)]
pub(crate) struct Block {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

/// The dense matrix that a chain's results go to.
pub(crate) struct Target<'a> {
    bytes: Shared<'a, u8>,
    pub(super) columns: usize,
    first_row: usize,
    /// The columns that lie before a block's column 0.
    skipped: usize,
}

impl<'a> Target<'a> {
    pub(crate) fn new(result: &'a mut [u8], columns: usize) -> Self {
        Self::from_row(0, result, columns)
    }

    /// One that holds only the rows from `first_row` on.
    pub(crate) fn from_row(first_row: usize, result: &'a mut [u8], columns: usize) -> Self {
        Self { bytes: Shared::new(result), columns, first_row, skipped: 0 }
    }

    /// The same, without its first `skipped` columns.
    pub(super) fn beyond(&self, skipped: usize) -> Self {
        Self { skipped, ..*self }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> usize {
        (row - self.first_row) * self.columns + self.skipped + column
    }

    /// Where a block of elements of `size` bytes starts.
    #[inline]
    pub(crate) fn start(&self, Block { rows, columns }: &Block, size: usize) -> *mut u8 {
        assert!(self.skipped + columns.end <= self.columns && rows.start >= self.first_row);
        let first = self.at(rows.start, columns.start);
        self.bytes.pointer(first * size, ((rows.len() - 1) * self.columns + columns.len()) * size)
    }

    /// Where a block of floats lies.
    pub(crate) fn corner(&self, block: &Block) -> Rows {
        let corner = self.start(block, size_of::<f32>()).cast::<f32>();
        assert!(corner.is_aligned());
        (corner, self.columns)
    }

    /// Fetches a block of floats that is about to be stored.
    #[inline]
    pub(crate) fn prefetch(&self, Block { rows, columns }: &Block) {
        const LINE_FLOATS: usize = 16;
        let start = self.bytes.pointer(0, 0).cast::<f32>();
        for row in rows.clone() {
            for column in columns.clone().step_by(LINE_FLOATS) {
                prefetch(start.wrapping_add(self.at(row, column)).cast());
            }
        }
    }

    /// Some columns of a row. Until they are stored, they hold any operand that they go over.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements while the slice is alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches that the slice is unique")]
    pub(crate) unsafe fn floats(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        let (first, size) = (self.at(row, columns.start), size_of::<f32>());
        // SAFETY: the caller's promise.
        bytemuck::cast_slice_mut(unsafe { self.bytes.slice(first * size, columns.len() * size) })
    }
}
