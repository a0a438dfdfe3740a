//! Makes strided tensors of any element type dense, and joins them.

use serde::{Deserialize, Serialize};

use super::transpose::{Layout, Word};
use crate::kernels::Scheduler;
use crate::kernels::scheduler::{Shared, share};
use crate::matrix::Matrix;

/// The most rows of a transposed source that are moved together.
const TURNED_ROWS: usize = 64;

/// The result is `blocks` equal blocks. Each holds its share of the rows of every part, in turn.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Copy {
    pub(crate) parts: Vec<Matrix>,
    pub(crate) blocks: usize,
    pub(crate) element_size: usize,
}

impl Copy {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        match self.element_size {
            1 => self.copy::<1>(scheduler, reads, result),
            2 => self.copy::<2>(scheduler, reads, result),
            4 => self.copy::<4>(scheduler, reads, result),
            _ => self.copy::<8>(scheduler, reads, result),
        }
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
        let result = Shared::new(result);
        scheduler.run(tasks, |task, _| {
            let mut offset = 0;
            for (number, part) in self.parts.iter().enumerate() {
                let (source, columns) = (reads[part.slot].as_chunks::<SIZE>().0, part.columns);
                let block_rows = part.rows.len() / self.blocks;
                // The shares rotate, so that parts of one row do not all fall to the first task.
                let rows = share(part.rows.len(), tasks, (task + number) % tasks);
                let (mut block, mut within) = (rows.start / block_rows, rows.start % block_rows);
                // The rows of a transposed source are moved many at a time.
                let inner = part.rows.dims().last().filter(|inner| inner.stride == 1);
                let inner = inner.filter(|_| columns.stride > 1).map_or(1, |inner| inner.len);
                let mut row = rows.start;
                while row < rows.end {
                    let count = match inner {
                        1 => 1,
                        _ => (inner - row % inner).min(rows.end - row).min(block_rows - within),
                    };
                    let count = count.min(TURNED_ROWS);
                    let first = block * block_len + offset + within * columns.len;
                    // SAFETY: the parts tile each block, and each row is in one task's share.
                    let out = unsafe { result.slice(first, count * columns.len) };
                    let mut at = part.at(row, 0);
                    match columns.stride {
                        0 => out.fill(source[at]),
                        1 => out.copy_from_slice(&source[at..at + columns.len]),
                        stride if count > 1 => {
                            transpose(&source[at..], stride as usize, out, count)
                        }
                        stride => out.iter_mut().for_each(|element| {
                            *element = source[at];
                            at = at.wrapping_add_signed(stride);
                        }),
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
    let column = |column: usize| &source[column * stride..][..rows];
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
