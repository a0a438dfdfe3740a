//! Makes strided tensors of any element type dense, and joins them.

use serde::{Deserialize, Serialize};

use super::transpose::{LINE, Layout, Word, transpose_bytes};
use crate::kernels::Scheduler;
use crate::kernels::scheduler::{Shared, share};
use crate::matrix::Matrix;
use crate::strided::{by_size, copy_row, copy_run};

/// The most rows of a transposed source that are moved together.
const TURNED_ROWS: usize = 64;

/// Rows of up to this many columns are copied by a loop of their own width.
const NARROW: usize = 4;

/// The result is `blocks` equal blocks. Each holds its share of the rows of every part, in turn.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Copy {
    pub(crate) parts: Vec<Matrix>,
    pub(crate) blocks: usize,
    pub(crate) element_size: usize,
}

impl Copy {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        by_size!(self.element_size, self.copy(scheduler, reads, result));
    }

    fn copy<const SIZE: usize>(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) {
        let result = result.as_chunks_mut::<SIZE>().0;
        let block_len = result.len() / self.blocks;
        let part_len = |part: &Matrix| part.rows.len() / self.blocks * part.columns.len;
        assert_eq!(self.parts.iter().map(part_len).sum::<usize>(), block_len);
        let all_rows = self.parts.iter().map(|part| part.rows.len()).sum();
        let tasks = scheduler.tasks_for(result.len()).min(all_rows);
        let (simd, result) = (scheduler.simd, Shared::new(result));
        scheduler.run(tasks, |task, _| {
            let mut offset = 0;
            for (number, part) in self.parts.iter().enumerate() {
                let (source, columns) = (reads[part.slot].as_chunks::<SIZE>().0, part.columns);
                let block_rows = part.rows.len() / self.blocks;
                // The rows of a transposed source are moved many at a time, so a task takes whole
                // squares. Otherwise each would read every line of the source.
                let inner = part.rows.dims().last().filter(|inner| inner.stride == 1);
                let inner = inner.filter(|_| columns.stride > 1).map_or(1, |inner| inner.len);
                let side = if inner < NARROW { 1 } else { inner.min(LINE) };
                // Too few rows rotate, so that parts of one row do not all fall to the first task.
                let squares = part.rows.len().div_ceil(side);
                let turn = if squares < 4 * tasks { number } else { 0 };
                let own = share(squares, tasks, (task + turn) % tasks);
                let rows = own.start * side..part.rows.len().min(own.end * side);
                let (mut block, mut within) = (rows.start / block_rows, rows.start % block_rows);
                let mut row = rows.start;
                // How many rows from one on are evenly spaced on both sides, and where they go.
                let run = |row: usize| {
                    // Rows of one block follow one another, and single ones lie a block apart.
                    let (room, step) = match block_rows {
                        1 => (usize::MAX, block_len),
                        _ => (block_rows - row % block_rows, columns.len),
                    };
                    let first =
                        row / block_rows * block_len + offset + row % block_rows * columns.len;
                    (part.even_rows(row).min(room).min(rows.end - row), first, step)
                };
                while columns.len <= NARROW && inner == 1 && row < rows.end {
                    let (count, first, step) = run(row);
                    // SAFETY: the parts tile each block, and each row is in one task's share.
                    unsafe { narrow(source, part, row..row + count, &result, [first, step]) };
                    row += count;
                }
                while inner == 1 && columns.stride == 1 && row < rows.end {
                    let (count, first, step) = run(row);
                    let (mut from, len) = (part.at(row, 0), columns.len);
                    simd.run_loops(
                        #[inline(always)]
                        || {
                            for at in 0..count {
                                // SAFETY: as above.
                                let out = unsafe { result.slice(first + at * step, len) };
                                copy_row(
                                    source[from..][..len].as_flattened(),
                                    out.as_flattened_mut(),
                                );
                                from = from.wrapping_add_signed(part.row_stride());
                            }
                        },
                    );
                    row += count;
                }
                while row < rows.end {
                    let count = match inner {
                        1 => 1,
                        _ => (inner - row % inner).min(rows.end - row).min(block_rows - within),
                    };
                    let count = count.min(TURNED_ROWS);
                    let first = block * block_len + offset + within * columns.len;
                    // SAFETY: the parts tile each block, and each row is in one task's share.
                    let out = unsafe { result.slice(first, count * columns.len) };
                    match columns.stride {
                        stride if count > 1 => {
                            transpose(&source[part.at(row, 0)..], stride as usize, out, count)
                        }
                        stride => copy_run(source, part.at(row, 0), stride, out),
                    }
                    (row, within) = (row + count, within + count);
                    if within == block_rows {
                        (block, within) = (block + 1, 0);
                    }
                }
                offset += part_len(part);
            }
        });
    }
}

/// Copies some evenly spaced rows of a narrow `part` to `first` and each `step` from there.
///
/// # Safety
///
/// Nothing else may use those elements of `result` meanwhile.
unsafe fn narrow<T: std::marker::Copy>(
    source: &[T],
    part: &Matrix,
    rows: std::ops::Range<usize>,
    result: &Shared<'_, T>,
    [first, step]: [usize; 2],
) {
    let (start, down, across) = (part.at(rows.start, 0), part.row_stride(), part.columns.stride);
    let out = result.pointer(first, (rows.len() - 1) * step + part.columns.len);
    macro_rules! of_width {
        ($width:literal) => {
            // Adjacent elements that are only repeated, as in enlarging an image, are vectorised.
            if (down, across, step) == (1, 0, $width) {
                for (row, &element) in source[start..][..rows.len()].iter().enumerate() {
                    // SAFETY: `out` was seen to hold the last row, and the caller holds them alone.
                    unsafe { out.add(row * $width).cast::<[T; $width]>().write([element; $width]) };
                }
            } else {
                for row in 0..rows.len() {
                    let at = start.wrapping_add_signed(row as isize * down);
                    let element = |column| source[at.wrapping_add_signed(column as isize * across)];
                    let elements: [T; $width] = std::array::from_fn(element);
                    // SAFETY: as above.
                    unsafe { out.add(row * step).cast::<[T; $width]>().write(elements) };
                }
            }
        };
    }
    match part.columns.len {
        1 => of_width!(1),
        2 => of_width!(2),
        3 => of_width!(3),
        _ => of_width!(4),
    }
}

/// Fills `rows` rows of `out` from columns that lie `stride` apart in `source`.
fn transpose<const SIZE: usize>(
    source: &[[u8; SIZE]],
    stride: usize,
    out: &mut [[u8; SIZE]],
    rows: usize,
) {
    let columns = out.len() / rows;
    if SIZE == size_of::<Word>() && columns.min(rows) >= 4 {
        let layout = Layout { lines: columns, len: rows, stride, out_stride: columns };
        let (source, out) = (source.as_flattened(), out.as_flattened_mut());
        return super::transpose::transpose(source.as_chunks().0, out.as_chunks_mut().0, layout);
    }
    if SIZE == 1 && columns.min(rows) >= LINE {
        let layout = Layout { lines: columns, len: rows, stride, out_stride: columns };
        return transpose_bytes(source.as_flattened(), out.as_flattened_mut(), layout);
    }
    let column = |column: usize| &source[column * stride..][..rows];
    // As in shuffling two groups of channels.
    if columns == 2 {
        let pairs = column(0).iter().zip(column(1));
        return out
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(pairs)
            .for_each(|(row, (&a, &b))| *row = [a, b]);
    }
    // Three at a time, as in the colours of a pixel.
    let whole = columns - columns % 3;
    for first in (0..whole).step_by(3) {
        let triples = column(first).iter().zip(column(first + 1)).zip(column(first + 2));
        for (row, ((&a, &b), &c)) in out.chunks_exact_mut(columns).zip(triples) {
            row[first..][..3].copy_from_slice(&[a, b, c]);
        }
    }
    for last in whole..columns {
        for (row, &element) in out.chunks_exact_mut(columns).zip(column(last)) {
            row[last] = element;
        }
    }
}
