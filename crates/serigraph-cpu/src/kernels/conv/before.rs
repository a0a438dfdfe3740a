//! The convolution that makes the input of a depthwise one a line at a time.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::direct::Direct;
use super::sweep::Sweep;
use super::{Conv, Operands};
use crate::kernels::elementwise::target::Target;
use crate::kernels::{IntegerGemm, Simd, Sliding};

/// A smaller tensor stays in the second-level cache anyway.
const LEAST_STREAMED_FLOATS: usize = 192 << 10;

/// The filters and the lines that a thread goes through for each line of windows stay there too.
const MOST_HELD_FLOATS: usize = 96 << 10;

/// Its result is `float32`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Before {
    Floats(Box<Conv>),
    Integers(Box<IntegerGemm>),
}

impl Before {
    /// Whether the depthwise convolution of these windows, which alone reads this one's result,
    /// should make it. The batch has no say, so that weights are held alike for all.
    pub(crate) fn streams_into(&self, simd: Simd, next: &Sliding) -> bool {
        let [_, down, across] = next.axes[..] else { return false };
        let (shape, is_direct) = match self {
            Self::Floats(conv) => {
                (conv.shape, conv.groups == 1 && !conv.depthwise && conv.winograd(simd).is_none())
            }
            Self::Integers(gemm) => (gemm.shape, true),
        };
        let line = across.input.len * shape.columns;
        Sweep::suits(next)
            && is_direct
            && down.window.dilation == 1
            && down.input.len * line >= LEAST_STREAMED_FLOATS
            && down.window.size * line + shape.words() <= MOST_HELD_FLOATS
    }

    pub(super) fn cost(&self, simd: Simd) -> f64 {
        match self {
            Self::Floats(conv) => conv.cost(simd),
            Self::Integers(gemm) => gemm.cost(simd),
        }
    }

    pub(super) fn scratch_floats(&self, simd: Simd) -> usize {
        match self {
            Self::Floats(conv) => Direct::new(conv, simd).scratch_floats(),
            Self::Integers(gemm) => gemm.scratch_floats(simd),
        }
    }

    /// Fills `out` with some `rows` of its result.
    pub(super) fn make(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        rows: Range<usize>,
        [out, scratch]: [&mut [f32]; 2],
    ) {
        let columns = out.len() / rows.len();
        let target = Target::from_row(rows.start, bytemuck::cast_slice_mut(out), columns);
        // SAFETY: the target is borrowed by this thread alone.
        unsafe {
            match self {
                Self::Floats(conv) => {
                    let operands = Operands { target, ..conv.operands(reads, &mut []) };
                    Direct::new(conv, simd).run_rows(&operands, rows, scratch);
                }
                Self::Integers(gemm) => gemm.run_rows(simd, reads, rows, scratch, target),
            }
        }
    }
}
