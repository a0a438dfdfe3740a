//! Transposes blocks of 32-bit elements, and of bytes.

/// An element that needs no alignment, so that it can lie in a model's own file.
pub(crate) type Word = [u8; 4];

/// The side of a square whose rows are whole cache lines.
pub(super) const LINE: usize = 16;

/// A block of `lines` source lines of `len` elements, and the distances between lines on each side.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) lines: usize,
    pub(crate) len: usize,
    pub(crate) stride: usize,
    pub(crate) out_stride: usize,
}

/// Writes element `j` of each source line to line `j` of `out`.
pub(crate) fn transpose(source: &[Word], out: &mut [Word], layout: Layout) {
    let Layout { lines, len, stride, out_stride } = layout;
    let [done_lines, done_len] = wide_squares(source, out, layout);
    if done_len < len && done_lines > 0 {
        let rest = Layout { lines: done_lines, len: len - done_len, ..layout };
        narrow_squares(&source[done_len..], &mut out[done_len * out_stride..], rest);
    }
    if done_lines < lines {
        let rest = Layout { lines: lines - done_lines, ..layout };
        narrow_squares(&source[done_lines * stride..], &mut out[done_lines..], rest);
    }
}

/// As [`transpose`], by squares of four, of which compilers make shuffles.
fn narrow_squares(source: &[Word], out: &mut [Word], layout: Layout) {
    let Layout { lines, len, stride, out_stride } = layout;
    const SIDE: usize = 4;
    let [whole_lines, whole_len] = [lines, len].map(|count| count - count % SIDE);
    for first in (0..whole_lines).step_by(SIDE) {
        let [a, b, c, d]: [&[[Word; SIDE]]; SIDE] =
            std::array::from_fn(|line| source[(first + line) * stride..][..len].as_chunks().0);
        for (number, (((a, b), c), d)) in a.iter().zip(b).zip(c).zip(d).enumerate() {
            let (a, b, c, d) = (*a, *b, *c, *d);
            let out = &mut out[number * SIDE * out_stride + first..];
            let out = &mut out[..(SIDE - 1) * out_stride + SIDE];
            for at in 0..SIDE {
                out[at * out_stride..][..SIDE].copy_from_slice(&[a[at], b[at], c[at], d[at]]);
            }
        }
    }
    for line in if whole_len < len { 0 } else { whole_lines }..lines {
        for at in if line < whole_lines { whole_len } else { 0 }..len {
            out[at * out_stride + line] = source[line * stride + at];
        }
    }
}

/// As [`transpose`], for at least [`LINE`] lines of as many bytes. The last squares overlap.
pub(super) fn transpose_bytes(source: &[u8], out: &mut [u8], layout: Layout) {
    let Layout { lines, len, stride, out_stride } = layout;
    let starts = |count: usize| (0..count).step_by(LINE).map(move |at| at.min(count - LINE));
    for line in starts(lines) {
        for at in starts(len) {
            let mut square = [[0; LINE]; LINE];
            for (number, row) in square.iter_mut().enumerate() {
                row.copy_from_slice(&source[(line + number) * stride + at..][..LINE]);
            }
            // Four perfect shuffles of the rows make a transpose.
            for _ in 0..LINE.ilog2() {
                let old = square;
                for (pair, rows) in square.as_chunks_mut().0.iter_mut().enumerate() {
                    *rows = interleaved(old[pair], old[pair + LINE / 2]);
                }
            }
            for (number, row) in square.iter().enumerate() {
                out[(at + number) * out_stride + line..][..LINE].copy_from_slice(row);
            }
        }
    }
}

#[inline(always)]
fn interleaved(a: [u8; LINE], b: [u8; LINE]) -> [[u8; LINE]; 2] {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm_unpackhi_epi8, _mm_unpacklo_epi8};
        let (a, b) = (bytemuck::cast(a), bytemuck::cast(b));
        // SAFETY: SSE2 is part of x86-64.
        bytemuck::cast(unsafe { [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)] })
    }
    #[cfg(not(target_arch = "x86_64"))]
    bytemuck::cast(std::array::from_fn::<_, LINE, _>(|at| [a[at], b[at]]))
}

/// Transposes what whole squares of [`LINE`] cover, if the processor can, and gives that size.
fn wide_squares(source: &[Word], out: &mut [Word], layout: Layout) -> [usize; 2] {
    let [lines, len] = [layout.lines, layout.len].map(|count| count - count % LINE);
    let layout @ Layout { stride, out_stride, .. } = Layout { lines, len, ..layout };
    if lines == 0 || len == 0 {
        return [0; 2];
    }
    let (source, out) =
        (&source[..(lines - 1) * stride + len], &mut out[..(len - 1) * out_stride + lines]);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the slices were cut to just what is transposed.
        unsafe { x86::squares(source.as_ptr(), out.as_mut_ptr(), layout) };
        return [lines, len];
    }
    narrow_squares(source, out, layout);
    [lines, len]
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m256, _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_storeu_ps, _mm256_unpackhi_ps,
        _mm256_unpacklo_ps,
    };

    use super::{LINE, Layout, Word};
    use crate::kernels::simd::prefetch;

    /// # Safety
    ///
    /// The sizes are multiples of [`LINE`], and both pointers reach to the end of their last line.
    #[target_feature(enable = "avx")]
    pub(super) unsafe fn squares(source: *const Word, out: *mut Word, layout: Layout) {
        let Layout { lines, len, stride, out_stride } = layout;
        for line in (0..lines).step_by(LINE) {
            for at in (0..len).step_by(4) {
                // Short lines end before the processor's own prefetching starts.
                for next in 0..4 {
                    let next = line + LINE + at % LINE + next;
                    prefetch(source.wrapping_add(next * stride + at - at % LINE).cast());
                }
                for half in [line, line + LINE / 2] {
                    // SAFETY: four elements of eight lines, within the caller's sizes.
                    unsafe {
                        let transposed =
                            four_of_eight(source.add(half * stride + at).cast(), stride);
                        for (number, vector) in transposed.into_iter().enumerate() {
                            let out = out.add((at + number) * out_stride + half);
                            _mm256_storeu_ps(out.cast(), vector);
                        }
                    }
                }
            }
        }
    }

    /// The first four columns of eight lines. The loads cross the vectors' halves.
    ///
    /// # Safety
    ///
    /// Those elements must be readable.
    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn four_of_eight(source: *const f32, stride: usize) -> [__m256; 4] {
        // SAFETY: the caller's promise.
        let pair = |line: usize| unsafe {
            _mm256_loadu2_m128(source.add((line + 4) * stride), source.add(line * stride))
        };
        let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
        let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        [
            _mm256_shuffle_ps::<0x44>(low, next_low),
            _mm256_shuffle_ps::<0xee>(low, next_low),
            _mm256_shuffle_ps::<0x44>(high, next_high),
            _mm256_shuffle_ps::<0xee>(high, next_high),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_block_is_transposed_and_nothing_else_is_written() {
        let sizes = [1, 3, 4, 7, 16, 21, 32, 50];
        for (lines, len) in sizes.into_iter().flat_map(|lines| sizes.map(|len| (lines, len))) {
            let (stride, out_stride) = (len + 3, lines + 2);
            let source = (1..=(lines - 1) * stride + len).map(|at| (at as u32).to_ne_bytes());
            let source = Vec::from_iter(source);
            let expected = (0..(len - 1) * out_stride + lines).map(|at| match at % out_stride {
                line if line < lines => source[line * stride + at / out_stride],
                _ => [0; 4],
            });
            let expected = Vec::from_iter(expected);
            for transpose in [transpose, narrow_squares] {
                let mut out = vec![[0; 4]; expected.len()];
                transpose(&source, &mut out, Layout { lines, len, stride, out_stride });
                assert_eq!(out, expected, "{lines} lines of {len}");
            }
            if lines.min(len) >= LINE {
                let low = |words: &[Word]| Vec::from_iter(words.iter().map(|word| word[0]));
                let mut out = vec![0; expected.len()];
                transpose_bytes(&low(&source), &mut out, Layout { lines, len, stride, out_stride });
                assert_eq!(out, low(&expected), "{lines} lines of {len} bytes");
            }
        }
    }
}
