//! Makes a product's slabs of floats from weights of a few bits, where those cannot be packed ahead.

use std::array::from_fn;

use serde::{Deserialize, Serialize};
use serigraph_graph::Blocks;

use super::panels::{PanelShape, Slab};
use crate::kernels::Simd;

/// The widest panel.
const WIDEST: usize = 64;

/// The codes that are made together. A panel and a block each have a whole number of these.
const GROUP: usize = 8;

/// The operands of a product in blocks, as they are stored. Their lines are along the depth.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Expanding {
    pub(crate) blocks: Blocks,
    /// The blocks of a line.
    pub(crate) count: usize,
    pub(crate) scales: usize,
    /// The slot of the zero points, and whether they are packed as codes are.
    pub(crate) zeros: Option<(usize, bool)>,
}

impl Expanding {
    pub(crate) fn reads(&self, slot: usize) -> bool {
        slot == self.scales || self.zeros.is_some_and(|zeros| zeros.0 == slot)
    }

    /// The zero point and the scale of a `block` of a `line`.
    #[inline(always)]
    fn setting<const BITS: usize>(&self, reads: &[&[u8]], line: usize, block: usize) -> (f32, f32) {
        let float =
            |slot: usize| f32::from_ne_bytes(reads[slot].as_chunks().0[line * self.count + block]);
        let zero = match self.zeros {
            None => (1 << (BITS - 1)) as f32,
            Some((slot, false)) => float(slot),
            Some((slot, true)) => {
                let byte = reads[slot][line * self.count.div_ceil(8 / BITS) + block * BITS / 8];
                f32::from(byte >> (block * BITS % 8) & u8::MAX >> (8 - BITS))
            }
        };
        (zero, float(self.scales))
    }

    /// The highest bit of each code of a word, if those are to be flipped.
    fn flip<const BITS: usize>(&self) -> u32 {
        if self.blocks.is_signed { (u32::MAX / ((1 << BITS) - 1)) << (BITS - 1) } else { 0 }
    }

    /// Each of the slab's columns is a line.
    #[inline(always)]
    fn across<const BITS: usize>(
        &self,
        reads: &[&[u8]],
        codes: &[u8],
        shape: PanelShape,
        slab: Slab,
        packed: &mut [f32],
    ) {
        let ((columns, width), size, each) = (shape.panel(slab.panel), self.blocks.size, 32 / BITS);
        let (codes, stride, flip) =
            (codes.as_chunks().0, self.count * size / each, self.flip::<BITS>());
        let (mut words, mut zeros, mut scales) =
            ([0u32; WIDEST], [0.0f32; WIDEST], [0.0f32; WIDEST]);
        let mut block_end = 0;
        for (step, row) in slab.rows.clone().zip(packed.chunks_exact_mut(width)) {
            if step >= block_end {
                let block = step / size;
                block_end = (block + 1) * size;
                for (at, line) in columns.clone().enumerate() {
                    (zeros[at], scales[at]) = self.setting::<BITS>(reads, line, block);
                }
            }
            if step.is_multiple_of(each) || step == slab.rows.start {
                for (word, line) in words.iter_mut().zip(columns.clone()) {
                    *word = u32::from_le_bytes(codes[line * stride + step / each]) ^ flip;
                }
            }
            let shift = step % each * BITS;
            for (((out, word), zero), scale) in row.iter_mut().zip(&words).zip(&zeros).zip(&scales)
            {
                *out = ((word >> shift & ((1 << BITS) - 1)) as i32 as f32 - zero) * scale;
            }
        }
    }

    /// Each of the slab's rows is a line.
    #[inline(always)]
    fn along<const BITS: usize>(
        &self,
        reads: &[&[u8]],
        codes: &[u8],
        shape: PanelShape,
        slab: Slab,
        packed: &mut [f32],
    ) {
        let ((columns, width), size) = (shape.panel(slab.panel), self.blocks.size);
        let (stride, flip) = (self.count * size * BITS / 8, self.flip::<BITS>());
        let blocks: [usize; WIDEST / GROUP] = from_fn(|at| (columns.start + at * GROUP) / size);
        for (line, row) in slab.rows.zip(packed.chunks_exact_mut(width)) {
            let groups = codes[line * stride + columns.start * BITS / 8..].as_chunks::<BITS>().0;
            for ((out, bytes), &block) in
                row.as_chunks_mut::<GROUP>().0.iter_mut().zip(groups).zip(&blocks)
            {
                let (zero, scale) = self.setting::<BITS>(reads, line, block);
                let word = u32::from_le_bytes(from_fn(|at| if at < BITS { bytes[at] } else { 0 }));
                for (at, out) in out.iter_mut().enumerate() {
                    let code =
                        if BITS == 8 { u32::from(bytes[at]) } else { word >> (at * BITS % 32) };
                    *out = (((code ^ flip) & ((1 << BITS) - 1)) as i32 as f32 - zero) * scale;
                }
            }
        }
    }

    pub(crate) fn pack_slab(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        codes: &[u8],
        shape: PanelShape,
        slab: Slab,
        packed: &mut [f32],
    ) {
        assert!(shape.width <= WIDEST && shape.width.is_multiple_of(GROUP));
        simd.run_loops(
            #[inline(always)]
            || match (self.blocks.is_transposed, self.blocks.bits) {
                (false, 2) => self.across::<2>(reads, codes, shape, slab, packed),
                (false, 4) => self.across::<4>(reads, codes, shape, slab, packed),
                (false, _) => self.across::<8>(reads, codes, shape, slab, packed),
                (true, 2) => self.along::<2>(reads, codes, shape, slab, packed),
                (true, 4) => self.along::<4>(reads, codes, shape, slab, packed),
                (true, _) => self.along::<8>(reads, codes, shape, slab, packed),
            },
        );
    }
}
