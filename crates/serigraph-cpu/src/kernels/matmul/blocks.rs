//! Products with weights of a few bits, in blocks that each have a scale.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_graph::{Blocks, SharedBytes};

use super::block_tile::{BlockTiles, HEAD, ROWS, UNIT, Zeros, prescale};
use super::codes::Codes;
use super::dots::DotsOp;
use super::panels::QUAD;
use super::scales::Scales;
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::scheduler::{carve, share};
use crate::kernels::{Chain, Scheduler, Simd};
use crate::matrix::Matrix;

/// The most codes whose products are summed before they are scaled.
const RUN: usize = 2 * UNIT;

/// The rows that go through a panel together, and stay in the second-level cache.
const BLOCK_ROWS: usize = 64;

/// The sums that go to the chain together, which repay starting it.
const CHAIN_FLOATS: usize = 1024;

/// The panels of an off-chip weight that are read at a time.
const PIECE_BYTES: usize = 256 << 10;

/// Whether the kernel takes such blocks.
pub(crate) fn has_runs(blocks: Blocks) -> bool {
    blocks.size == UNIT || blocks.size.is_multiple_of(RUN)
}

/// The form in which a row of activations is multiplied: runs, each after its [`HEAD`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Runs {
    pub(crate) blocks: Blocks,
    pub(crate) count: usize,
    /// Whether the zero points are other than the middle of the codes' range.
    pub(crate) has_zeros: bool,
}

impl Runs {
    fn len(self) -> usize {
        self.blocks.size.min(RUN)
    }

    fn words(self) -> usize {
        HEAD + if self.blocks.may_round { self.len() / QUAD } else { self.len() }
    }

    fn per_block(self) -> usize {
        self.blocks.size / self.len()
    }

    pub(crate) fn row_words(self) -> usize {
        self.count * self.per_block() * self.words()
    }
}

/// Puts rows of floats into [`Runs`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Prepare {
    /// Its columns are adjacent.
    pub(crate) source: Matrix,
    pub(crate) runs: Runs,
}

impl Prepare {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, rows) = (scheduler.simd, self.source.rows.len());
        let (work, result) = (rows * self.source.columns.len, bytemuck::cast_slice_mut(result));
        let middle = if self.runs.has_zeros { 0 } else { 1 << (self.runs.blocks.bits - 1) };
        scheduler.run_chunks(result, rows, work, |rows, result: &mut [i32], _| {
            for (row, out) in rows.zip(result.chunks_exact_mut(self.runs.row_words())) {
                let row = self.source.row(reads, row);
                simd.run_loops(
                    #[inline(always)]
                    || match self.runs.len() {
                        UNIT => self.row::<UNIT>(row, simd.lowers_bytes_by(), middle, out),
                        _ => self.row::<RUN>(row, simd.lowers_bytes_by(), middle, out),
                    },
                );
            }
        });
    }

    #[inline(always)]
    fn row<const LEN: usize>(&self, row: &[f32], lowered: i32, middle: i32, out: &mut [i32]) {
        /// Adding this leaves the nearest integer in the lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let Blocks { size, bits, may_round, .. } = self.runs.blocks;
        let (mut outs, word) =
            (out.chunks_exact_mut(self.runs.words()), |x: f32| x.to_bits() as i32);
        let factors: [f32; LEN] = match may_round {
            true => [1.0; LEN],
            false => std::array::from_fn(|step| prescale(bits, step)),
        };
        for block in row.chunks(size) {
            // As integers the sizes have their order, and a NaN is the greatest.
            let largest = block.iter().fold(0, |most, x| most.max(word(*x) & i32::MAX));
            let largest = f32::from_bits(largest as u32);
            let factor = Some(127.0 / largest).filter(|it| it.is_finite()).unwrap_or(0.0);
            for (first, out) in (0..size).step_by(LEN).zip(&mut outs) {
                let (own, mut padded) = (&block[first.min(block.len())..], [0.0; LEN]);
                let run: &[f32; LEN] = own.first_chunk().unwrap_or_else(|| {
                    padded[..own.len()].copy_from_slice(own);
                    &padded
                });
                let (head, out) = out.split_at_mut(HEAD);
                if may_round {
                    let (bytes, mut sum) = (&mut bytemuck::cast_slice_mut(out)[..LEN], 0i32);
                    for (byte, x) in bytes.iter_mut().zip(run) {
                        *byte = word(x * factor + ROUNDER) as i8;
                        sum += i32::from(*byte);
                    }
                    let start = sum * (lowered - middle);
                    head.copy_from_slice(&[word(largest / 127.0), start, word(sum as f32)]);
                } else {
                    let mut sums = [0.0; 8];
                    for (step, (out, x)) in out[..LEN].iter_mut().zip(run).enumerate() {
                        (*out, sums[step % 8]) = (word(x * factors[step]), sums[step % 8] + x);
                    }
                    let sum: f32 = sums.iter().sum();
                    head.copy_from_slice(&[0, word(sum * -middle as f32), word(sum)]);
                }
            }
        }
    }
}

/// Its prepared rows are in slot 0.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BlockGemm {
    pub(crate) rows: usize,
    pub(crate) runs: Runs,
    pub(crate) codes: Codes,
    /// The buffers of the packed codes, the scales' planes and the zero points, and whether the last
    /// are bytes.
    pub(crate) right: usize,
    pub(crate) scales: [usize; 2],
    pub(crate) zeros: Option<(usize, bool)>,
    pub(crate) chain: Chain,
}

impl BlockGemm {
    fn panels(&self) -> usize {
        self.codes.columns.div_ceil(self.codes.width)
    }

    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let own =
            [0, self.right, self.scales[0], self.scales[1], self.zeros.map_or(0, |zeros| zeros.0)];
        !own.contains(&slot) && self.chain.can_overwrite(slot)
    }

    fn chain_panels(&self) -> usize {
        (CHAIN_FLOATS / (self.rows.min(BLOCK_ROWS) * self.codes.width)).max(1)
    }

    fn piece_panels(&self) -> usize {
        (PIECE_BYTES / self.codes.panel_bytes()).clamp(1, self.panels())
    }

    pub(crate) fn piece_floats(&self) -> usize {
        self.words(0..self.piece_panels()).len()
    }

    /// The chain's registers, the sums that wait for it, and a panel's scales.
    fn scratch_parts(&self, simd: Simd) -> [usize; 3] {
        let width = self.codes.width;
        let sums = self.rows.min(BLOCK_ROWS) * self.chain_panels() * width;
        [self.chain.scratch_floats(simd), sums, self.runs.count * width]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_parts(simd).iter().sum()
    }

    fn words(&self, panels: Range<usize>) -> Range<usize> {
        let each = self.codes.panel_bytes() / size_of::<i32>();
        panels.start * each..panels.end * each
    }

    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        off_chip: Option<&SharedBytes>,
        result: &mut [u8],
    ) -> io::Result<()> {
        let (simd, panels, blocks) =
            (scheduler.simd, self.panels(), self.rows.div_ceil(BLOCK_ROWS));
        let wanted =
            scheduler.tasks_for(self.rows.max(ROWS).saturating_mul(self.codes.bytes()) / 16);
        let target = Target::new(result, self.codes.columns);
        let rows = |block: usize| block * BLOCK_ROWS..self.rows.min((block + 1) * BLOCK_ROWS);
        let Some(weight) = off_chip else {
            let groups = wanted.div_ceil(blocks).min(panels);
            scheduler.run(blocks * groups, |task, scratch| {
                // The longer groups are spread out, so that each thread has an even share.
                let edge = |group: usize| group * panels / groups;
                let (rows, panels) =
                    (rows(task % blocks), edge(task / blocks)..edge(task / blocks + 1));
                let codes = &bytemuck::cast_slice(reads[self.right])[self.words(panels.clone())];
                // SAFETY: tasks differ in their rows or their panels.
                unsafe { self.run_task(simd, reads, codes, [rows, panels], scratch, &target) };
            });
            return Ok(());
        };
        let pieces =
            panels.div_ceil(self.piece_panels()).max(wanted.min(scheduler.threads()).min(panels));
        let span = |task| self.words(share(panels, pieces, task));
        scheduler.run_in_pieces(weight, pieces, span, |task, piece, scratch| {
            for block in 0..blocks {
                let (codes, own) =
                    (bytemuck::cast_slice(piece), [rows(block), share(panels, pieces, task)]);
                // SAFETY: tasks differ in their panels.
                unsafe { self.run_task(simd, reads, codes, own, scratch, &target) };
            }
        })
    }

    /// `codes` starts with the first of `panels`.
    ///
    /// # Safety
    ///
    /// No other thread may be running a task that shares a row and a panel with this one.
    unsafe fn run_task(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        codes: &[i32],
        [rows, panels]: [Range<usize>; 2],
        scratch: &mut [f32],
        target: &Target<'_>,
    ) {
        let [registers, sums, scales] = carve(scratch, self.scratch_parts(simd));
        let (runs, width, together) = (self.runs, self.codes.width, self.chain_panels());
        let a = &bytemuck::cast_slice(reads[0])[rows.start * runs.row_words()..];
        let plane =
            Scales { columns: self.codes.columns, blocks: runs.count, width, is_second: false };
        let planes = [reads[self.scales[0]], reads[self.scales[1]]];
        for first in panels.clone().step_by(together) {
            let own = first..panels.end.min(first + together);
            for panel in own.clone() {
                let settings = panel * runs.count * width..(panel + 1) * runs.count * width;
                let floats = |slot: usize| &bytemuck::cast_slice(reads[slot])[settings.clone()];
                plane.unpack(simd, planes, panel, scales);
                let later = (panel + 1) * plane.panel_bytes();
                let mut tiles = BlockTiles {
                    bits: runs.blocks.bits,
                    blocks: runs.count,
                    runs_per_block: runs.per_block(),
                    units_per_run: runs.len() / UNIT,
                    rows: rows.len(),
                    a,
                    codes: &codes[self.words(panel - panels.start..panel - panels.start + 1)],
                    scales,
                    upcoming: [
                        planes[0].as_ptr().wrapping_add(later),
                        planes[usize::from(plane.is_split(planes[0], panel))]
                            .as_ptr()
                            .wrapping_add(later),
                    ],
                    zeros: match self.zeros {
                        None => Zeros::Middle,
                        Some((slot, true)) => Zeros::Bytes(&reads[slot][settings.clone()]),
                        Some((slot, false)) => Zeros::Floats(floats(slot)),
                    },
                    c: &mut sums[(panel - first) * width..],
                    c_stride: together * width,
                };
                if runs.blocks.may_round { tiles.run(simd) } else { simd.run(tiles) }
            }
            let columns = first * width..self.codes.columns.min(own.end * width);
            let (fed, block) = ((&*sums, together * width), Block { rows: rows.clone(), columns });
            // SAFETY: the block lies in this task's own rows and panels.
            unsafe { self.chain.run(simd, reads, fed, registers, block, target) };
        }
    }
}
