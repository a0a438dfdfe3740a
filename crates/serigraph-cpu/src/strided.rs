//! A kernel's operand of any element type, as one long sequence.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_device::lowering::{Dim, Walk};

/// A tensor in one of a step's buffers, in the order in which a kernel takes its elements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Strided {
    /// The buffer's position among those that the step reads.
    pub(crate) slot: usize,
    pub(crate) start: usize,
    pub(crate) walk: Walk,
}

/// Calls `visit` with the first position of each run that makes up `steps` of a walk, and the run.
#[inline(always)]
pub(crate) fn for_each_run(
    walk: &Walk,
    start: usize,
    mut steps: Range<usize>,
    mut visit: impl FnMut(usize, Dim),
) {
    let mut dims = walk.dims().iter().rev().copied();
    let [inner, next] = [(); 2].map(|()| dims.next().unwrap_or(Dim { len: 1, stride: 1 }));
    while !steps.is_empty() {
        // Dividing is slow, so it is done once for all the runs on the next axis.
        let (line, mut skipped) = (steps.start / inner.len, steps.start % inner.len);
        let mut first = walk.at(start, steps.start - skipped);
        for _ in line % next.len..next.len {
            let len = steps.len().min(inner.len - skipped);
            visit(first.wrapping_add_signed(skipped as isize * inner.stride), Dim { len, ..inner });
            (steps.start, skipped) = (steps.start + len, 0);
            if steps.is_empty() {
                return;
            }
            first = first.wrapping_add_signed(next.stride);
        }
    }
}

/// Fills `out` with the elements of `source` that lie `stride` apart from `first` on.
#[inline(always)]
pub(crate) fn copy_run<T: Copy>(source: &[T], first: usize, stride: isize, out: &mut [T]) {
    match stride {
        0 => out.fill(source[first]),
        1 if out.len() >= 16 => out.copy_from_slice(&source[first..][..out.len()]),
        2 => {
            let (last, out) = out.split_last_mut().expect("a run is not empty");
            let pairs = source[first..][..2 * out.len()].as_chunks::<2>().0;
            out.iter_mut().zip(pairs).for_each(|(out, pair)| *out = pair[0]);
            *last = source[first + 2 * out.len()];
        }
        _ => (0..)
            .zip(out)
            .for_each(|(at, out)| *out = source[first.wrapping_add_signed(at * stride)]),
    }
}

/// Short rows go as two pieces that may overlap, sooner than a call is made.
#[inline(always)]
pub(crate) fn copy_row(source: &[u8], out: &mut [u8]) {
    macro_rules! ends {
        ($size:literal) => {{
            let last = out.len() - $size;
            out[..$size].copy_from_slice(&source[..$size]);
            out[last..][..$size].copy_from_slice(&source[last..][..$size]);
        }};
    }
    match out.len() {
        16..=32 => ends!(16),
        33..=64 => ends!(32),
        65..=128 => ends!(64),
        129..=256 => ends!(128),
        _ => out.copy_from_slice(source),
    }
}

/// `$function::<SIZE>(…)`, for elements of `$size` bytes.
macro_rules! by_size {
    ($size:expr, $($function:ident).+($($argument:expr),*)) => {
        match $size {
            1 => $($function).+::<1>($($argument),*),
            2 => $($function).+::<2>($($argument),*),
            4 => $($function).+::<4>($($argument),*),
            _ => $($function).+::<8>($($argument),*),
        }
    };
}
pub(crate) use by_size;

impl Strided {
    /// Whether it is all of a buffer's start, in order.
    pub(crate) fn is_dense(&self) -> bool {
        self.start == 0 && self.is_adjacent()
    }

    fn is_adjacent(&self) -> bool {
        self.walk.single().is_some_and(|dim| dim.stride == 1)
    }

    /// Fills `out` with its elements from number `first` on, which have `size` bytes.
    pub(crate) fn copy(&self, reads: &[&[u8]], size: usize, first: usize, out: &mut [u8]) {
        by_size!(size, self.copy_sized(reads[self.slot], first, out));
    }

    fn copy_sized<const SIZE: usize>(&self, source: &[u8], first: usize, out: &mut [u8]) {
        let (source, mut out) = (source.as_chunks::<SIZE>().0, out.as_chunks_mut().0);
        for_each_run(&self.walk, self.start, first..first + out.len(), |first, run| {
            let out = out.split_off_mut(..run.len).expect("the runs make up the range");
            copy_run(source, first, run.stride, out);
        });
    }

    /// The bytes of some elements: where they lie if they are adjacent, and else in `buffer`.
    pub(crate) fn read<'a>(
        &self,
        reads: &[&'a [u8]],
        size: usize,
        elements: Range<usize>,
        buffer: &'a mut [u8],
    ) -> &'a [u8] {
        let (bytes, inner) = (elements.len() * size, self.walk.dims().last());
        let is_one_run = |inner: &Dim| {
            inner.stride == 1 && elements.start % inner.len + elements.len() <= inner.len
        };
        if self.is_adjacent() || inner.is_some_and(is_one_run) {
            return &reads[self.slot][self.walk.at(self.start, elements.start) * size..][..bytes];
        }
        self.copy(reads, size, elements.start, &mut buffer[..bytes]);
        &buffer[..bytes]
    }
}
