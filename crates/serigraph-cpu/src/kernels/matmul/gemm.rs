//! Matrix products over packed panels, with a fused chain on each finished tile.

use std::io;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_graph::SharedBytes;

use super::expanding::Expanding;
use super::halves::Widening;
use super::panels::{PanelShape, Slab};
use super::tile::{Fetching, TILE_ROWS, Tile};
use crate::kernels::elementwise::loops::cast;
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::scheduler::share;
use crate::kernels::{Chain, Panels, Scheduler, Simd};

/// A task's rows of the left matrix are read again for every panel, so they should stay in the
/// second-level cache: 256 KiB.
const BLOCK_FLOATS: usize = 64 << 10;

/// The tiles of a block, one below another. Fewer would not repay the fetching of a panel.
const BLOCK_TILES: RangeInclusive<usize> = 22..=32;

/// The tiles of a block that packs its own panels. It needs many to repay that.
const PACKING_TILES: usize = 64;

/// A larger result does not fit the second-level caches: 2 MiB.
const CACHED_FLOATS: usize = 512 << 10;

/// A deep panel is used a slab at a time, so that it shares that cache with the next: 96 KiB each.
const SLAB_FLOATS: usize = 24 << 10;

/// The panels of an off-chip weight that are read at a time stay in that cache too: 512 KiB.
const PIECE_FLOATS: usize = 128 << 10;

/// The sums that go to the chain together, which repay starting it.
const CHAIN_FLOATS: usize = 768;

/// Multiply-adds that take about as long as moving one element.
const MULTIPLY_ADDS_PER_ELEMENT: usize = 32;

/// The left-hand matrices: evenly spaced rows with adjacent columns. There are `rows` of them for
/// each right-hand matrix, and the products lie one below another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Left {
    pub(crate) slot: usize,
    pub(crate) start: usize,
    pub(crate) stride: usize,
    pub(crate) rows: usize,
}

/// Right-hand matrices as they are stored.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Unpacked {
    Floats(Panels),
    Codes(Expanding),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Gemm {
    pub(crate) left: Left,
    /// The buffer that holds `batches` packed right-hand matrices.
    pub(crate) right: usize,
    /// If they are not packed there, how each task packs them, a slab at a time.
    pub(crate) unpacked: Option<Unpacked>,
    /// Their type, if they are packed as 16-bit floats, which are widened as they are needed.
    pub(crate) halves: Option<DType>,
    pub(crate) batches: usize,
    pub(crate) shape: PanelShape,
    pub(crate) chain: Chain,
}

/// Some rows of one product, against some of its panels.
struct Task {
    batch: usize,
    rows: Range<usize>,
    panels: Range<usize>,
}

impl Gemm {
    /// Whether so many `rows` would pack a matrix from outside the cache again and again, though a
    /// packed copy adds at most a quarter to the largest operand or the result.
    pub(crate) fn packs_often(rows: usize, shape: PanelShape) -> bool {
        rows > 2 * PACKING_TILES * TILE_ROWS
            && rows / 4 >= shape.depth.min(shape.columns)
            && shape.words() > SLAB_FLOATS
    }

    /// The most tiles, one below another, that a task has.
    fn block_tiles(&self) -> usize {
        let fitting = BLOCK_FLOATS / (self.shape.depth * TILE_ROWS);
        let most = match self.unpacked {
            Some(_) => PACKING_TILES,
            None if self.halves.is_some() => *BLOCK_TILES.end(),
            None => fitting.clamp(*BLOCK_TILES.start(), *BLOCK_TILES.end()),
        };
        most.min(self.left.rows.div_ceil(TILE_ROWS))
    }

    /// The type of its 16-bit floats, if one tile takes each of them, and so widens them itself.
    fn widened_by_tile(&self) -> Option<DType> {
        self.halves.filter(|_| self.left.rows <= TILE_ROWS)
    }

    fn slabs(&self, simd: Simd) -> usize {
        let most = if self.widened_by_tile().is_some() { usize::MAX } else { SLAB_FLOATS };
        (self.shape.depth * simd.tile_columns()).div_ceil(most).min(self.shape.depth)
    }

    /// The tiles, one below another, that go to the chain together.
    fn chain_tiles(&self) -> usize {
        (CHAIN_FLOATS / (TILE_ROWS * self.shape.panel(0).1)).clamp(1, self.block_tiles())
    }

    /// The sums that wait for the chain, or those of a block that wait for the next slab, and a packed slab.
    fn scratch_parts(&self, simd: Simd) -> [usize; 2] {
        let (slabs, width) = (self.slabs(simd), self.shape.panel(0).1);
        let tiles = if slabs == 1 { self.chain_tiles() } else { self.block_tiles() };
        let is_made = self.unpacked.is_some() || self.halves != self.widened_by_tile();
        let slab = if is_made { self.shape.depth.div_ceil(slabs) } else { 0 };
        [tiles * TILE_ROWS * width, slab * width]
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.chain.scratch_floats(simd) + self.scratch_parts(simd).iter().sum::<usize>()
    }

    fn work(&self) -> usize {
        (self.batches * self.left.rows)
            .saturating_mul(self.shape.depth * self.shape.padded_columns())
            / MULTIPLY_ADDS_PER_ELEMENT
    }

    fn piece_panels(&self) -> usize {
        (PIECE_FLOATS / self.shape.span(0..1).len()).clamp(1, self.shape.count())
    }

    /// The further scratch of [`run_off_chip`](Self::run_off_chip).
    pub(crate) fn piece_floats(&self) -> usize {
        self.shape.span(0..self.piece_panels()).len()
    }

    /// As [`run`](Self::run), with right-hand matrices that are off chip. Each task reads a few of
    /// their panels, and takes all the rows through them.
    pub(crate) fn run_off_chip(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        right: &SharedBytes,
        result: &mut [u8],
    ) -> io::Result<()> {
        let (simd, rows, panels) = (scheduler.simd, self.left.rows, self.shape.count());
        let wanted = scheduler.tasks_for(self.work()).div_ceil(self.batches).min(panels);
        let (pieces, tiles) = (panels.div_ceil(self.piece_panels()), rows.div_ceil(TILE_ROWS));
        let (pieces, blocks) = (pieces.max(wanted), tiles.div_ceil(self.block_tiles()));
        let target = Target::new(result, self.shape.columns);
        let cut = |task: usize| (task / pieces, share(panels, pieces, task % pieces));
        let span = |task: usize| {
            let (batch, panels) = cut(task);
            self.shape.span_in_batch(batch, panels)
        };
        scheduler.run_in_pieces(right, self.batches * pieces, span, |task, piece, scratch| {
            let (batch, panels) = cut(task);
            for block in 0..blocks {
                let tiles = share(tiles, blocks, block);
                let rows = tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS);
                let task = Task { batch, rows, panels: panels.clone() };
                // SAFETY: threads differ in their batch or their panels.
                unsafe { self.run_task(simd, reads, piece, task, scratch, &target) };
            }
        })
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, rows, panels) = (scheduler.simd, self.left.rows, self.shape.count());
        let (tiles, wanted) = (rows.div_ceil(TILE_ROWS), scheduler.tasks_for(self.work()));
        // Cutting by panels comes first: then each weight is fetched by one thread only.
        let (wanted, blocks) = (wanted.div_ceil(self.batches), tiles.div_ceil(self.block_tiles()));
        let groups = wanted.div_ceil(blocks).min(panels);
        let blocks = blocks.max(wanted / groups).min(tiles);
        let target = Target::new(result, self.shape.columns);
        scheduler.run_tapered(self.batches * blocks * groups, |task, part, scratch| {
            let mut tiles = share(tiles, blocks, task / groups % blocks);
            let mut panels = share(panels, groups, task % groups);
            let cut = if panels.len() >= part.count { &mut panels } else { &mut tiles };
            *cut = part.of(cut.clone());
            if tiles.is_empty() {
                return;
            }
            let rows = tiles.start * TILE_ROWS..rows.min(tiles.end * TILE_ROWS);
            let task = Task { batch: task / (groups * blocks), rows, panels };
            let first = self.shape.span_in_batch(task.batch, task.panels.clone()).start;
            let right = match self.unpacked {
                Some(_) => &[],
                None => &bytemuck::cast_slice(reads[self.right])[first..],
            };
            // SAFETY: tasks differ in their batch, their rows or their panels.
            unsafe { self.run_task(simd, reads, right, task, scratch, &target) };
        });
    }

    /// `right` starts with the task's first panel, unless the task packs its own.
    ///
    /// # Safety
    ///
    /// No other thread may be running a task that shares a batch, a row and a panel with this one.
    unsafe fn run_task(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        right: &[f32],
        task: Task,
        scratch: &mut [f32],
        target: &Target<'_>,
    ) {
        let depth = self.shape.depth;
        let (registers, scratch) = scratch.split_at_mut(self.chain.scratch_floats(simd));
        let (sums, packed) = scratch.split_at_mut(self.scratch_parts(simd)[0]);
        let Left { slot, start, stride: a_stride, rows } = self.left;
        assert!(task.rows.end <= rows);
        let first_row = task.batch * rows + task.rows.start;
        let a: &[f32] = &bytemuck::cast_slice(reads[slot])[start + first_row * a_stride..];
        let first = self.shape.span(task.panels.clone()).start;
        let tiles = task.rows.len().div_ceil(TILE_ROWS);
        // A tile of one or two rows would wait for its loads, so the rows are shared evenly.
        let (short, taller) = (task.rows.len() / tiles, task.rows.len() % tiles);
        let (slabs, chain_tiles) = (self.slabs(simd), self.chain_tiles());
        // A large result, or one that training keeps, goes to memory that is not in the cache.
        let is_far = self.unpacked.is_some() || rows * self.shape.columns > CACHED_FLOATS;
        let next = |panel: usize, slab: usize| {
            let (panel, rows) =
                (panel + (slab + 1) / slabs, share(depth, slabs, (slab + 1) % slabs));
            (panel < self.shape.count()).then_some(Slab { batch: task.batch, panel, rows })
        };
        for panel in task.panels {
            let (columns, width) = self.shape.panel(panel);
            for slab in 0..slabs {
                let ks = share(depth, slabs, slab);
                let (len, start) = (ks.len() * width, self.shape.span(panel..panel).start - first);
                let (b, later, runs) = match (&self.unpacked, self.halves) {
                    (Some(Unpacked::Codes(codes)), _) => {
                        let own = Slab { batch: task.batch, panel, rows: ks.clone() };
                        codes.pack_slab(simd, reads, reads[self.right], self.shape, own, packed);
                        (&packed[..len], &[][..], None)
                    }
                    (Some(Unpacked::Floats(panels)), _) => {
                        let own = Slab { batch: task.batch, panel, rows: ks.clone() };
                        let runs =
                            next(panel, slab).and_then(|next| panels.runs(reads[self.right], next));
                        panels.pack_slab(reads[self.right], own, packed);
                        (&packed[..len], &[][..], runs)
                    }
                    _ if self.widened_by_tile().is_some() => (&right[start..], &[][..], None),
                    (None, Some(dtype)) => {
                        let (own, later) = right[start + ks.start * width / 2..].split_at(len / 2);
                        let wide = bytemuck::cast_slice_mut(&mut packed[..len]);
                        cast(simd, dtype, DType::F32, bytemuck::cast_slice(own), wide);
                        (&packed[..len], &later[..later.len().min(len / 2)], None)
                    }
                    (None, None) => {
                        let (own, later) = right[start + ks.start * width..].split_at(len);
                        (own, &later[..later.len().min(len)], None)
                    }
                };
                let mut upcoming = later.chunks(later.len().div_ceil(tiles).max(1));
                let runs = runs.map(|runs| (runs, runs.count.div_ceil(tiles)));
                let (mut waiting, mut top) = (0, 0);
                for tile in 0..tiles {
                    let (row, rows) =
                        (tile * short + tile.min(taller), short + usize::from(tile < taller));
                    let sums = &mut sums[if slabs == 1 { 0 } else { top * width }..];
                    let block = |top: usize| Block {
                        rows: first_row + top..first_row + row + rows,
                        columns: columns.clone(),
                    };
                    if slab + 1 == slabs && is_far {
                        target.prefetch(&block(row));
                    }
                    let product = Tile {
                        rows,
                        columns: width,
                        depth: ks.len(),
                        a: &a[row * a_stride + ks.start..],
                        a_stride,
                        b,
                        c: &mut sums[(row - top) * width..],
                        c_stride: width,
                        accumulate: slab > 0,
                        upcoming: upcoming.next().unwrap_or_default(),
                    };
                    match (runs, self.widened_by_tile()) {
                        (Some((runs, each)), _) => {
                            simd.run(Fetching(product, runs.part(each, tile)))
                        }
                        (_, Some(dtype)) => simd.run(Widening(product, dtype)),
                        _ => simd.run(product),
                    }
                    waiting += 1;
                    if slab + 1 < slabs || waiting < chain_tiles && tile + 1 < tiles {
                        continue;
                    }
                    let block = block(top);
                    (waiting, top) = (0, row + rows);
                    // SAFETY: the block lies in this task's own batch, rows and panels.
                    unsafe { self.chain.run(simd, reads, (sums, width), registers, block, target) };
                }
            }
        }
    }
}
