//! The positions of the first few elements of each line in sorted order, or of all of them.

use serde::{Deserialize, Serialize};
use serigraph_core::{DType, Scalar};
use serigraph_graph::reference::sort_key;

use super::Scheduler;
use crate::matrix::Matrix;

/// An element's key and its position, which breaks ties.
type Entry = [u64; 2];

/// Candidates beyond twice those wanted, so that they are seldom thinned out.
const SPARE: usize = 64;

/// The floats that are passed over at a time.
const BLOCK: usize = 32;

/// Its result has `count` `int64` positions for each row of `source`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sort {
    pub(crate) source: Matrix,
    pub(crate) dtype: DType,
    pub(crate) descending: bool,
    pub(crate) count: usize,
}

impl Sort {
    fn candidates(&self) -> usize {
        self.source.columns.len.min(2 * self.count + SPARE)
    }

    fn is_whole(&self) -> bool {
        self.count == self.source.columns.len
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        if self.is_whole() {
            return 0;
        }
        (self.candidates() * size_of::<Entry>() / size_of::<f32>()).next_multiple_of(16)
    }

    pub(crate) fn elements(&self) -> usize {
        self.source.rows.len() * self.source.columns.len
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (bytes, rows) = (reads[self.source.slot], self.source.rows.len());
        scheduler.run_chunks(
            result,
            rows,
            self.elements().saturating_mul(4),
            |rows, out, scratch| {
                if self.is_whole() {
                    let lines = bytemuck::cast_slice_mut(out).chunks_exact_mut(self.count);
                    return rows.zip(lines).for_each(|(row, out)| self.all_of(bytes, row, out));
                }
                let entries = bytemuck::cast_slice_mut(&mut scratch[..self.scratch_floats()]);
                let entries = &mut entries[..self.candidates()];
                for (row, out) in rows.zip(out.as_chunks_mut().0.chunks_exact_mut(self.count)) {
                    self.first_of(bytes, row, entries);
                    out.iter_mut()
                        .zip(&*entries)
                        .for_each(|(out, entry)| *out = entry[1].to_ne_bytes());
                }
            },
        );
    }

    /// Sorts a whole row within its result.
    fn all_of(&self, bytes: &[u8], row: usize, out: &mut [u64]) {
        let (start, stride) = (self.source.at(row, 0), self.source.columns.stride);
        let element = |column: u64| {
            Scalar::read(self.dtype, bytes, start.wrapping_add_signed(column as isize * stride))
        };
        let flip = if self.descending { u64::MAX } else { 0 };
        let key = |column: u64| sort_key(element(column), self.dtype) ^ flip;
        // A position shares its word with the leading bits in which the keys differ.
        let columns = 0..out.len() as u64;
        out.iter_mut().zip(columns.clone()).for_each(|(out, column)| *out = key(column));
        let least = out.iter().copied().min().unwrap_or(0);
        let varied = out.iter().fold(0, |bits, key| bits | (key - least));
        let (shift, positions) = (varied.leading_zeros() % 64, columns.end.next_power_of_two() - 1);
        for (out, column) in out.iter_mut().zip(columns) {
            *out = (*out - least) << shift & !positions | column;
        }
        out.sort_unstable();
        if varied << shift & positions != 0 {
            for ties in out.chunk_by_mut(|a, b| (a ^ b) & !positions == 0) {
                ties.sort_unstable_by_key(|word| (key(word & positions), word & positions));
            }
        }
        out.iter_mut().for_each(|word| *word &= positions);
    }

    /// Whether `floats` all come after `worst` or tie with it. It has no branch, so it is vectorised.
    fn are_no_better(&self, floats: &[[u8; 4]], worst: f32) -> bool {
        let floats = floats.iter().copied().map(f32::from_ne_bytes);
        match self.descending {
            true => floats.fold(true, |all, x| all & (x <= worst)),
            false => floats.fold(true, |all, x| all & (x >= worst)),
        }
    }

    /// Leaves the first `count` of a row, in order, at the start of `entries`.
    fn first_of(&self, bytes: &[u8], row: usize, entries: &mut [Entry]) {
        let (start, columns) = (self.source.at(row, 0), self.source.columns);
        let floats = (self.dtype == DType::F32 && columns.stride == 1)
            .then(|| &bytes.as_chunks().0[start..][..columns.len]);
        let element = |column: usize| match floats {
            Some(floats) => Scalar::Float(f32::from_ne_bytes(floats[column]).into()),
            None => {
                let at = start.wrapping_add_signed(column as isize * columns.stride);
                Scalar::read(self.dtype, bytes, at)
            }
        };
        let (flip, mut len) = (if self.descending { u64::MAX } else { 0 }, 0);
        let mut worst: Option<Entry> = None;
        for first in (0..columns.len).step_by(BLOCK) {
            let block = first..columns.len.min(first + BLOCK);
            if let Some((floats, [_, at])) = floats.zip(worst)
                && self
                    .are_no_better(&floats[block.clone()], f32::from_ne_bytes(floats[at as usize]))
            {
                continue;
            }
            for column in block {
                let entry = [sort_key(element(column), self.dtype) ^ flip, column as u64];
                if worst.is_some_and(|worst| entry[0] >= worst[0]) {
                    continue;
                }
                if len == entries.len() {
                    (worst, len) =
                        (Some(*entries.select_nth_unstable(self.count - 1).1), self.count);
                }
                (entries[len], len) = (entry, len + 1);
            }
        }
        entries[..len].select_nth_unstable(self.count - 1).0.sort_unstable();
    }
}
