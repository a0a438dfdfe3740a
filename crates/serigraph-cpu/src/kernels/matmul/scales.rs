//! Packs the scales of weights in blocks as two planes of 16 bits.
//!
//! A fifth of a four-bit model is its scales, and each token reads them all. Those of a model that was
//! trained in 16 bits have no more digits than that, so the second plane is seldom read.

use std::ops::Range;

use half::f16;
use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_device::WeightPart;

use crate::kernels::Simd;
use crate::kernels::elementwise::loops::cast;

/// What the first plane of a panel holds: the upper halves of `float32`, with or without the need
/// for the lower, or `float16`.
const UPPER_HALVES: u16 = 0;
const BFLOAT16: u16 = 1;
const FLOAT16: u16 = 2;

/// One plane: panels of `width` columns, with a row for each of the `blocks`. Each is followed by a
/// word that says what it holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Scales {
    pub(crate) columns: usize,
    pub(crate) blocks: usize,
    pub(crate) width: usize,
    pub(crate) is_second: bool,
}

impl Scales {
    pub(super) fn panel_len(self) -> usize {
        self.blocks * self.width
    }

    pub(super) fn panel_bytes(self) -> usize {
        (self.panel_len() + 2) * size_of::<u16>()
    }

    pub(crate) fn bytes(self) -> usize {
        self.columns.div_ceil(self.width).saturating_mul(self.panel_bytes())
    }

    /// How to pack each of some ranges of the columns.
    pub(crate) fn parts(self) -> impl Iterator<Item = (Range<usize>, Self)> {
        let ranges = WeightPart::ranges(self.columns, self.width, 2 * self.panel_bytes());
        ranges.map(move |own| (own.clone(), Self { columns: own.len(), ..self }))
    }

    /// `source` has a row of `float32` for each column, and `packed` must be zeroed.
    pub(crate) fn pack(self, source: &[u8], packed: &mut [u8]) {
        let panels = packed.chunks_exact_mut(self.panel_bytes());
        for (source, packed) in source.as_chunks().0.chunks(self.panel_len()).zip(panels) {
            let all = || source.iter().map(|&bytes| u32::from_ne_bytes(bytes));
            let narrowed = |bits: u32| f16::from_f32(f32::from_bits(bits));
            let kind = match () {
                () if all().all(|bits| bits as u16 == 0) => BFLOAT16,
                () if all().all(|bits| narrowed(bits).to_f32().to_bits() == bits) => FLOAT16,
                () => UPPER_HALVES,
            };
            let packed = packed.as_chunks_mut().0;
            packed[self.panel_len()] = kind.to_ne_bytes();
            for (column, own) in source.chunks(self.blocks).enumerate() {
                for (half, &bytes) in packed[column..].iter_mut().step_by(self.width).zip(own) {
                    let bits = u32::from_ne_bytes(bytes);
                    *half = match (self.is_second, kind) {
                        (true, _) => bits as u16,
                        (_, FLOAT16) => narrowed(bits).to_bits(),
                        _ => (bits >> 16) as u16,
                    }
                    .to_ne_bytes();
                }
            }
        }
    }

    /// Whether a panel needs its second plane.
    #[inline]
    pub(super) fn is_split(self, first: &[u8], panel: usize) -> bool {
        first[panel * self.panel_bytes()..].as_chunks().0[self.panel_len()]
            == UPPER_HALVES.to_ne_bytes()
    }

    /// Fills `out` with the scales of a panel.
    #[inline]
    pub(super) fn unpack(self, simd: Simd, planes: [&[u8]; 2], panel: usize, out: &mut [f32]) {
        let own = |plane: usize| &planes[plane][panel * self.panel_bytes()..][..self.panel_bytes()];
        let (first, second, out) =
            (own(0).as_chunks().0, own(1).as_chunks().0, &mut out[..self.panel_len()]);
        let (kind, half) =
            (u16::from_ne_bytes(first[out.len()]), |&it| u32::from(u16::from_ne_bytes(it)));
        if kind == FLOAT16 {
            let first = first[..out.len()].as_flattened();
            return cast(simd, DType::F16, DType::F32, first, bytemuck::cast_slice_mut(out));
        }
        simd.run_loops(
            #[inline(always)]
            || {
                let out: &mut [u32] = bytemuck::cast_slice_mut(out);
                out.iter_mut().zip(first).for_each(|(out, upper)| *out = half(upper) << 16);
                if kind == UPPER_HALVES {
                    out.iter_mut().zip(second).for_each(|(out, lower)| *out |= half(lower));
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::Capabilities;

    use super::*;

    #[test]
    fn scales_of_any_precision_come_back_to_the_bit() {
        let first = Scales { columns: 53, blocks: 3, width: 16, is_second: false };
        // Each panel is of another kind, and the last has a NaN and a subnormal number.
        let scale = |at: usize| match (at / 48, at as f32 / 7.0 - 9.0) {
            (0, x) => half::bf16::from_f32(x * 1e20).to_f32(),
            (1, x) => f16::from_f32(x).to_f32(),
            (2, x) => x,
            _ => [f32::NAN, 1e-42, -0.0][at % 3],
        };
        let source = Vec::from_iter((0..53 * 3).map(scale));
        let planes = [false, true].map(|is_second| {
            let mut packed = vec![0; first.bytes()];
            Scales { is_second, ..first }.pack(bytemuck::cast_slice(&source), &mut packed);
            packed
        });
        let spoiled = vec![0xff; first.bytes()];
        for simd in [Capabilities::all(), Capabilities::empty()].map(Simd::widest) {
            for panel in 0..4 {
                let (mut out, second) = ([1.0; 48], if panel < 2 { &spoiled } else { &planes[1] });
                first.unpack(simd, [&planes[0], second], panel, &mut out);
                for (at, found) in out.iter().enumerate() {
                    let expected = source.get((panel * 16 + at % 16) * 3 + at / 16).unwrap_or(&0.0);
                    assert_eq!(found.to_bits(), expected.to_bits(), "{panel}, {at}");
                }
            }
        }
    }
}
