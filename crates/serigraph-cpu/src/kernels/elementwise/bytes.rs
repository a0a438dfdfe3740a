//! Work on 8-bit integers that never leaves them for floats: a table, and sums.

use serde::{Deserialize, Serialize};

use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Scheduler, Simd};

/// Bytes that these loops get through while a chain does one element.
const SPEED_UP: usize = 4;

/// Replaces each of the adjacent bytes in slot 0 by its entry.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lookup {
    pub(crate) start: usize,
    pub(crate) table: [[u8; 16]; 16],
}

impl Lookup {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (simd, len) = (scheduler.simd, result.len());
        scheduler.run_chunks(result, len, len / SPEED_UP, |own, out, _| {
            let source = &source[self.start..][own];
            let done = self.whole_vectors(simd, source, out);
            for (out, &byte) in out[done..].iter_mut().zip(&source[done..]) {
                *out = self.table.as_flattened()[usize::from(byte)];
            }
        });
    }

    /// Does the first bytes, if the processor has the instructions, and gives their count.
    fn whole_vectors(&self, simd: Simd, source: &[u8], out: &mut [u8]) -> usize {
        #[cfg(target_arch = "x86_64")]
        if simd.lanes() >= 8 {
            // SAFETY: both instruction sets with so many lanes have AVX2.
            return unsafe { shuffled(&self.table, source, out) };
        }
        let _ = (simd, source, out);
        0
    }
}

/// A shuffle reads one row of the table, and gives zero for an index that has gone negative. Each
/// row is taken as its change from the one before, so the changes up to a byte's own make its entry.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn shuffled(table: &[[u8; 16]; 16], source: &[u8], out: &mut [u8]) -> usize {
    use std::arch::x86_64::*;
    let zero = _mm256_setzero_si256();
    let mut changes = table.map(|row| bytemuck::cast::<_, __m256i>([row; 2]));
    for row in (1..16).rev().filter(|&row| row != 8) {
        changes[row] = _mm256_xor_si256(changes[row], changes[row - 1]);
    }
    let source = source.as_chunks::<32>().0;
    for (out, &bytes) in out.as_chunks_mut::<32>().0.iter_mut().zip(source) {
        let bytes = bytemuck::cast(bytes);
        let (mut low, mut high) = (zero, zero);
        let mut index = _mm256_and_si256(bytes, _mm256_set1_epi8(i8::MAX));
        for row in 0..8 {
            low = _mm256_xor_si256(low, _mm256_shuffle_epi8(changes[row], index));
            high = _mm256_xor_si256(high, _mm256_shuffle_epi8(changes[row + 8], index));
            index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
        }
        *out = bytemuck::cast(_mm256_blendv_epi8(low, high, bytes));
    }
    source.len() * 32
}

/// The `int32` sums along the middle axis of the dense bytes `[outer, len, inner]` in slot 0.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ByteSums {
    pub(crate) start: usize,
    pub(crate) sizes: [usize; 3],
    pub(crate) signed: bool,
}

/// The columns that are summed at a time.
const BAND: usize = 256;

/// So many bytes add up within 16 bits.
const SHORT_SUM: usize = 256;

impl ByteSums {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (simd, [outer, len, inner]) = (scheduler.simd, self.sizes);
        let (source, bands) = (&source[self.start..], inner.div_ceil(BAND));
        let tasks = scheduler.tasks_for(outer * len * inner / SPEED_UP).min(outer * bands);
        let result = Shared::new(bytemuck::cast_slice_mut::<_, u32>(result));
        // Signed bytes are summed 128 higher.
        let flip = if self.signed { 0x80 } else { 0 };
        let first = (len as u32).wrapping_mul(flip.into()).wrapping_neg();
        scheduler.run(tasks, |task, _| {
            for item in share(outer * bands, tasks, task) {
                let (line, left) = (item / bands, item % bands * BAND);
                let rows = &source[line * len * inner..][..len * inner];
                // SAFETY: each band of each line is in one task's share.
                let totals = unsafe { result.slice(line * inner + left, BAND.min(inner - left)) };
                totals.fill(first);
                simd.run_loops(
                    #[inline(always)]
                    || match inner {
                        1 => add_along(rows, flip, &mut totals[0]),
                        _ => add_down(rows, [inner, left], flip, totals),
                    },
                );
            }
        });
    }
}

#[inline(always)]
fn add_along(line: &[u8], flip: u8, total: &mut u32) {
    for part in line.chunks(SHORT_SUM) {
        let sum: u16 = part.iter().map(|byte| u16::from(byte ^ flip)).sum();
        *total = total.wrapping_add(sum.into());
    }
}

#[inline(always)]
fn add_down(rows: &[u8], [stride, left]: [usize; 2], flip: u8, totals: &mut [u32]) {
    for part in rows.chunks(SHORT_SUM * stride) {
        let sums = &mut [0u16; BAND][..totals.len()];
        for row in part.chunks_exact(stride) {
            let pairs = sums.iter_mut().zip(&row[left..]);
            pairs.for_each(|(sum, byte)| *sum += u16::from(byte ^ flip));
        }
        let pairs = totals.iter_mut().zip(sums);
        pairs.for_each(|(total, sum)| *total = total.wrapping_add((*sum).into()));
    }
}
