//! Packs weights of a few bits, so that each lane of a vector has the codes of one column.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_device::WeightPart;
use serigraph_graph::Blocks;

use super::panels::QUAD;

/// The vectors that a panel of codes is wide.
pub(crate) const VECTORS: usize = 2;

/// Panels of `width` columns, one after another, of which the last is padded with zeros.
///
/// A panel has a row of words for each `32 / bits` steps of the depth. Step `j` of a word is in its
/// byte `j % 4`, above those before it, so that one mask gives a quad of consecutive steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Codes {
    pub(crate) blocks: Blocks,
    pub(crate) columns: usize,
    /// In whole words.
    pub(crate) depth: usize,
    pub(crate) width: usize,
    /// Whether they are zero points, which get a byte each, in a row for each block.
    pub(crate) are_zeros: bool,
}

/// Moves the codes of a word from their stored order.
#[inline(always)]
fn dealt<const BITS: usize>(word: u32) -> u32 {
    let place = |step: usize| 8 * (step % QUAD) + BITS * (step / QUAD);
    let code = |step: usize| word >> (BITS * step) & ((1 << BITS) - 1);
    (0..32 / BITS).fold(0, |all, step| all | code(step) << place(step))
}

impl Codes {
    pub(crate) fn panel_bytes(self) -> usize {
        self.width * if self.are_zeros { self.depth } else { self.depth * self.blocks.bits / 8 }
    }

    pub(crate) fn bytes(self) -> usize {
        self.columns.div_ceil(self.width).saturating_mul(self.panel_bytes())
    }

    /// An axis of the stored bytes, and how to pack each of some ranges on it.
    pub(crate) fn parts(self) -> (usize, Vec<(Range<usize>, Self)>) {
        let each = if self.blocks.by_depth { 8 / self.blocks.bits } else { 1 };
        let ranges = WeightPart::ranges(self.columns, self.width, self.panel_bytes());
        let part = |own: Range<usize>| {
            (own.start / each..own.end / each, Self { columns: own.len(), ..self })
        };
        (self.blocks.by_depth.into(), ranges.map(part).collect())
    }

    /// `packed` must be zeroed.
    pub(crate) fn pack(self, source: &[u8], packed: &mut [u8]) {
        for (panel, packed) in packed.chunks_exact_mut(self.panel_bytes()).enumerate() {
            let columns = panel * self.width..self.columns.min((panel + 1) * self.width);
            match self.blocks.bits {
                2 => self.pack_panel::<2>(source, columns, packed),
                4 => self.pack_panel::<4>(source, columns, packed),
                _ => self.pack_panel::<8>(source, columns, packed),
            }
        }
    }

    fn pack_panel<const BITS: usize>(
        self,
        source: &[u8],
        columns: Range<usize>,
        packed: &mut [u8],
    ) {
        let code =
            |line: &[u8], at: usize| line[at * BITS / 8] >> (at * BITS % 8) & u8::MAX >> (8 - BITS);
        let own = || source.chunks_exact(source.len() / self.columns).skip(columns.start);
        if self.are_zeros {
            for (column, line) in own().take(columns.len()).enumerate() {
                (0..self.depth).for_each(|at| packed[at * self.width + column] = code(line, at));
            }
            return;
        }
        let words: &mut [u32] = bytemuck::cast_slice_mut(packed);
        if self.blocks.by_depth {
            for (step, line) in source.chunks_exact(self.columns * BITS / 8).enumerate() {
                let row = &mut words[step * BITS / 32 * self.width..];
                for (word, column) in row.iter_mut().zip(columns.clone()) {
                    *word |= u32::from(code(line, column)) << (step * BITS % 32);
                }
            }
        } else {
            for (column, line) in own().take(columns.len()).enumerate() {
                for (row, &word) in words.chunks_exact_mut(self.width).zip(line.as_chunks().0) {
                    row[column] = u32::from_le_bytes(word);
                }
            }
        }
        let highest = (u32::MAX / ((1 << BITS) - 1)) << (BITS - 1);
        let flip = if self.blocks.is_signed { highest } else { 0 };
        words.iter_mut().for_each(|word| *word = dealt::<BITS>(*word ^ flip));
    }
}
