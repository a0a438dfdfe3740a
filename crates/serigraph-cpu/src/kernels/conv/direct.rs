//! Any convolution, as the product of its windows with its filters. The windows are read in place.

use std::io;
use std::ops::{Range, RangeInclusive};

use serigraph_graph::SharedBytes;

use super::dense::Dense;
use super::depthwise::Depthwise;
use super::gapped::{Gapped, Phases};
use super::tap_offsets::{Input, TapOffsets};
use super::writer::TileWriter;
use super::{Conv, Operands, carve};
use crate::kernels::elementwise::target::Block;
use crate::kernels::matmul::tile::TILE_ROWS;
use crate::kernels::scheduler::{Subtask, share};
use crate::kernels::{Scheduler, Simd};

/// A task's input and places are read again for every panel, so they should stay in the
/// second-level cache: 256 KiB.
const BLOCK_FLOATS: usize = 64 << 10;

/// The tiles of a block. Fewer would not repay the fetching of a panel.
const BLOCK_TILES: RangeInclusive<usize> = 8..=36;

/// A deep panel is used a few taps at a time, so that it shares that cache with the next: 96 KiB.
const SLAB_FLOATS: usize = 24 << 10;

/// The panels of off-chip filters that are read at a time stay in that cache too: 512 KiB.
const PIECE_FLOATS: usize = 128 << 10;

/// Up to this size, filters cost less for every thread to fetch than activations do to pass between
/// threads: 1 MiB.
const SHARED_FLOATS: usize = 256 << 10;

/// Multiply-adds that take about as long as moving one element.
const MULTIPLY_ADDS_PER_ELEMENT: usize = 32;

pub(super) struct Direct<'a> {
    conv: &'a Conv,
    simd: Simd,
    /// The channels that each filter reads.
    channels: usize,
    /// The taps that follow one another in memory, in a window that is clear of the padding.
    joined: usize,
    slab_taps: usize,
    block_tiles: usize,
    skips_gaps: bool,
}

impl<'a> Direct<'a> {
    pub(super) fn new(conv: &'a Conv, simd: Simd) -> Self {
        let (sliding, taps) = (&conv.sliding, conv.sliding.taps());
        let channels = conv.shape.depth / taps;
        let fitting_taps = (SLAB_FLOATS / simd.tile_columns() / channels).max(1);
        let joined =
            Some(sliding.joined_taps(channels)).filter(|&taps| taps <= fitting_taps).unwrap_or(1);
        let spread = if conv.depthwise { 1 } else { sliding.spread() };
        let window_floats = (sliding.channels.len / spread).saturating_add(taps.saturating_mul(2));
        let block_tiles = (BLOCK_FLOATS / TILE_ROWS / window_floats)
            .clamp(*BLOCK_TILES.start(), *BLOCK_TILES.end())
            .min(sliding.positions().div_ceil(TILE_ROWS));
        let slab_taps = (fitting_taps / joined * joined).min(taps);
        Self { conv, simd, channels, joined, slab_taps, block_tiles, skips_gaps: spread > 1 }
    }

    /// For tasks of only one tile.
    pub(super) fn narrowed(self) -> Self {
        Self { block_tiles: 1, ..self }
    }

    /// The zeros, the sums followed by the chain's registers, the places and their phases.
    fn scratch_parts(&self) -> [usize; 4] {
        let (rows, width) = ((self.block_tiles + 1) * TILE_ROWS, self.simd.tile_columns());
        [
            (self.joined * self.channels).next_multiple_of(width),
            rows * width + self.conv.chain.scratch_floats(self.simd),
            TapOffsets::floats(&self.conv.sliding, rows),
            if self.skips_gaps { Phases::floats(&self.conv.sliding, rows) } else { 0 },
        ]
    }

    pub(super) fn scratch_floats(&self) -> usize {
        self.scratch_parts().into_iter().fold(0, usize::saturating_add)
    }

    fn panels(&self) -> usize {
        self.conv.groups * self.conv.shape.count()
    }

    /// Where a panel starts in the packed filters. Panels count on through the groups.
    pub(super) fn offset(&self, panel: usize) -> usize {
        let (shape, count) = (self.conv.shape, self.conv.shape.count());
        panel / count * shape.words() + shape.span(0..panel % count).end
    }

    /// The tasks that the work is worth. Each thread's last is cut again, so a few are enough.
    fn wanted_tasks(&self, scheduler: &Scheduler<'_>) -> usize {
        let Conv { shape, groups, .. } = *self.conv;
        let per_window = groups * (shape.words() / MULTIPLY_ADDS_PER_ELEMENT + shape.columns);
        let work = self.conv.sliding.positions().saturating_mul(per_window);
        scheduler.tasks_for(work).min(2 * scheduler.threads())
    }

    pub(super) fn run(&self, scheduler: &mut Scheduler<'_>, operands: &Operands<'_>) {
        let (rows, panels) = (self.conv.sliding.positions(), self.panels());
        let (tiles, wanted) = (rows.div_ceil(TILE_ROWS), self.wanted_tasks(scheduler));
        let mut blocks = tiles.div_ceil(self.block_tiles);
        // A thread keeps to its own rows from step to step, unless the filters are large.
        if self.offset(panels) <= SHARED_FLOATS {
            blocks =
                blocks.next_multiple_of(scheduler.threads().min(wanted).min(tiles.div_ceil(4)));
        }
        let bands = wanted.div_ceil(blocks).min(panels);
        let blocks = blocks.max(wanted / bands).min(tiles);
        let run = |task: usize, part: Subtask, scratch: &mut [f32]| {
            let mut rows = whole_tiles(0..rows, Subtask { index: task / bands, count: blocks });
            let mut panels = share(panels, bands, task % bands);
            match panels.len() >= part.count {
                true => panels = part.of(panels),
                false => rows = whole_tiles(rows, part),
            }
            let filters = &operands.filters[self.offset(panels.start)..];
            // SAFETY: tasks and their parts differ in their rows or their panels.
            unsafe { self.run_task(operands, rows, panels, filters, scratch) };
        };
        scheduler.run_tapered(blocks * bands, run);
    }

    fn piece_panels(&self) -> usize {
        (PIECE_FLOATS / self.conv.shape.span(0..1).len()).clamp(1, self.panels())
    }

    /// The further scratch of [`run_off_chip`](Self::run_off_chip).
    pub(super) fn piece_floats(&self) -> usize {
        self.conv.shape.span(0..1).len().saturating_mul(self.piece_panels())
    }

    /// As [`run`](Self::run), with filters that are off chip. Each task reads a few of their panels,
    /// and takes all the rows through them, or a part if there are too few pieces for the threads.
    pub(super) fn run_off_chip(
        &self,
        scheduler: &mut Scheduler<'_>,
        operands: &Operands<'_>,
        filters: &SharedBytes,
    ) -> io::Result<()> {
        let (rows, panels) = (self.conv.sliding.positions(), self.panels());
        let wanted = self.wanted_tasks(scheduler).min(scheduler.threads());
        let pieces = panels.div_ceil(self.piece_panels()).next_multiple_of(wanted).min(panels);
        let parts = wanted.div_ceil(pieces);
        let blocks = rows.div_ceil(self.block_tiles * TILE_ROWS).next_multiple_of(parts);
        let cut = |task: usize| share(panels, pieces, task % pieces);
        let span = |task: usize| self.offset(cut(task).start)..self.offset(cut(task).end);
        scheduler.run_in_pieces(filters, parts * pieces, span, |task, piece, scratch| {
            for block in share(blocks, parts, task / pieces) {
                let rows = whole_tiles(0..rows, Subtask { index: block, count: blocks });
                // SAFETY: tasks differ in their rows or their panels.
                unsafe { self.run_task(operands, rows, cut(task), piece, scratch) };
            }
        })
    }

    /// Computes any number of `rows` on this thread.
    ///
    /// # Safety
    ///
    /// No other thread may be working on them.
    pub(super) unsafe fn run_rows(
        &self,
        operands: &Operands<'_>,
        rows: Range<usize>,
        scratch: &mut [f32],
    ) {
        for first in rows.clone().step_by(self.block_tiles * TILE_ROWS) {
            let own = first..rows.end.min(first + self.block_tiles * TILE_ROWS);
            // SAFETY: the caller's promise.
            unsafe { self.run_task(operands, own, 0..self.panels(), operands.filters, scratch) };
        }
    }

    /// `filters` starts with the first of the `panels`.
    ///
    /// # Safety
    ///
    /// No other thread may be working on any of these rows for any of these panels.
    pub(super) unsafe fn run_task(
        &self,
        operands: &Operands<'_>,
        rows: Range<usize>,
        panels: Range<usize>,
        mut filters: &[f32],
        scratch: &mut [f32],
    ) {
        if rows.is_empty() {
            return;
        }
        let (&Self { conv, simd, channels, .. }, shape) = (self, self.conv.shape);
        let [zeros, sums, places, phases] = carve(scratch, self.scratch_parts());
        zeros.fill(0.0);
        let places = &TapOffsets::new(&conv.sliding, rows.clone(), places);
        let mut phases = self.skips_gaps.then(|| Phases::new(&conv.sliding, rows.clone(), phases));
        for panel in panels {
            let group = panel / shape.count();
            let (columns, width) = shape.panel(panel % shape.count());
            let first_channel = if conv.depthwise { columns.start } else { group * channels };
            let input = Input { values: &operands.input[first_channel..], zeros };
            let first = group * shape.columns + columns.start;
            let block = Block { rows: rows.clone(), columns: first..first + columns.len() };

            let kept = TileWriter::to_scratch(sums, rows.len(), width);
            // SAFETY: the block lies in this task's own rows and panels.
            let fused = unsafe { TileWriter::to_target(&conv.chain, operands, &block) };
            let (writer, channels) = (fused.unwrap_or(kept), columns.len());
            let own = &filters[..shape.depth * width];
            match &mut phases {
                _ if conv.depthwise => {
                    simd.run(Depthwise { input, places, filters: own, channels, writer });
                }
                Some(phases) => phases.for_each(|rows, taps| {
                    let channels = self.channels;
                    simd.run(Gapped { input, places, rows, taps, channels, filters: own, writer });
                }),
                None => self.multiply(input, places, filters, kept, writer),
            }
            filters = &filters[own.len()..];
            if fused.is_some() {
                continue;
            }
            let (sums, registers) = sums.split_at_mut(rows.len() * width);
            // SAFETY: as above.
            unsafe {
                conv.chain.run(
                    simd,
                    operands.reads,
                    (sums, width),
                    registers,
                    block,
                    &operands.target,
                );
            }
        }
    }

    /// Takes a block through the panel that `later` starts with. Its sums are `kept` between slabs.
    fn multiply(
        &self,
        input: Input<'_>,
        places: &TapOffsets<'_>,
        mut later: &[f32],
        kept: TileWriter<'_>,
        writer: TileWriter<'_>,
    ) {
        let (&Self { joined, channels, .. }, all) = (self, self.conv.sliding.taps());
        for first in (0..all).step_by(self.slab_taps) {
            let (taps, filters) = (first..all.min(first + self.slab_taps), later);
            let filters = &filters[..taps.len() * channels * kept.columns];
            later = &later[filters.len()..];
            self.simd.run(Dense {
                input,
                places,
                joined,
                channels,
                filters,
                earlier: kept,
                writer: if taps.end == all { writer } else { kept },
                taps,
                upcoming: &later[..later.len().min(filters.len())],
            });
        }
    }
}

/// The share of `rows` that `part` has, cut at the nearest edges of tiles. It may be empty, or a
/// tile longer than an equal share.
fn whole_tiles(rows: Range<usize>, part: Subtask) -> Range<usize> {
    let edge = |at: usize| match at < rows.len() {
        true => rows.len().min((at + TILE_ROWS / 2) / TILE_ROWS * TILE_ROWS),
        false => rows.len(),
    };
    let own = part.of(0..rows.len());
    rows.start + edge(own.start)..rows.start + edge(own.end)
}
