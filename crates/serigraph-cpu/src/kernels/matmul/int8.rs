//! Exact products of 8-bit integers, with a fused chain on each finished tile.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

use super::int8_tile::{IntegerRow, IntegerTile, Multiplier};
use super::panels::{PanelShape, QUAD};
use super::tile::TILE_ROWS;
use crate::kernels::elementwise::chain::{Block, Target, register_floats};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Chain, Scheduler, Simd};
use crate::matrix::Matrix;

/// Each tile of rows goes through a slab of panels, so that results are written along their rows.
/// The slab, and the next, stay in the second-level cache: 192 KiB each.
const SLAB_WORDS: usize = 50 << 10;
const SLAB_PANELS: usize = 16;

/// The most tiles, one below another, that go through one slab before the next.
const BLOCK_TILES: usize = 32;

/// Fewer would not repay the fetching of a slab by one more thread.
const LEAST_TILES: usize = 4;

/// Multiply-adds that take about as long as moving one element.
const MULTIPLY_ADDS_PER_ELEMENT: usize = 64;

const WORDS_PER_CACHE_LINE: usize = 16;

/// How to read an operand's bytes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Coding {
    pub(crate) signed: bool,
    /// Zero points of the same type: a column of them for the left operand, and for the right one a
    /// row for each matrix.
    pub(crate) zeros: Option<Matrix>,
}

impl Coding {
    /// A zero point, among the integers as a tile sees them: `signed` or not.
    #[inline]
    fn zero(&self, reads: &[&[u8]], row: usize, column: usize, signed: bool) -> i32 {
        let read = |zeros: &Matrix| {
            let byte = reads[zeros.slot][zeros.at(row, column)];
            if self.signed { i32::from(byte as i8) } else { i32::from(byte) }
        };
        let shift = 128 * (i32::from(self.signed) - i32::from(signed));
        self.zeros.as_ref().map_or(0, read).wrapping_add(shift)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct IntegerGemm {
    /// Its columns are adjacent. The rows for each right-hand matrix lie one below another.
    pub(crate) left: Matrix,
    /// The buffer that holds `batches` packed right-hand matrices.
    pub(crate) right: usize,
    pub(crate) codings: [Coding; 2],
    pub(crate) batches: usize,
    pub(crate) shape: PanelShape,
    /// It gets the sums as `float32`. Without one, the result is `int32`.
    pub(crate) chain: Option<Chain>,
}

/// Some tiles of rows of one product, against a slab of its panels.
struct Task {
    batch: usize,
    tiles: Range<usize>,
    panels: Range<usize>,
}

enum Destination<'a> {
    Chain(&'a Chain, Target<'a>),
    Sums(Shared<'a, f32>),
}

impl IntegerGemm {
    fn rows(&self) -> usize {
        self.left.rows.len() / self.batches
    }

    fn work(&self) -> usize {
        let each_row = self.shape.words().saturating_mul(QUAD);
        self.left.rows.len().saturating_mul(each_row) / MULTIPLY_ADDS_PER_ELEMENT
    }

    fn slab_panels(&self) -> usize {
        (SLAB_WORDS / self.shape.span(0..1).len()).clamp(1, SLAB_PANELS.min(self.shape.count()))
    }

    fn register_floats(&self, simd: Simd) -> usize {
        self.chain.as_ref().map_or(register_floats(simd), |chain| chain.scratch_floats(simd))
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        let row = self.shape.quads().saturating_mul(Multiplier::plainest(simd).parts());
        let zeros = self.slab_panels() * self.shape.width;
        // Whole cache lines keep the next thread's scratch aligned.
        let staged = row.div_ceil(WORDS_PER_CACHE_LINE);
        let staged = staged.saturating_mul(TILE_ROWS * WORDS_PER_CACHE_LINE);
        staged.saturating_add(self.register_floats(simd) + zeros)
    }

    /// The further scratch of [`run_off_chip`](Self::run_off_chip).
    pub(crate) fn piece_floats(&self) -> usize {
        self.shape.span(0..self.slab_panels()).len()
    }

    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let zeros = self.codings.iter().filter_map(|coding| Some(coding.zeros.as_ref()?.slot));
        let is_operand = zeros.chain([self.left.slot, self.right]).any(|own| own == slot);
        !is_operand && self.chain.as_ref().is_some_and(|chain| chain.can_overwrite(slot))
    }

    fn destination<'a>(&'a self, result: &'a mut [u8]) -> Destination<'a> {
        match &self.chain {
            Some(chain) => Destination::Chain(chain, Target::new(result, self.shape.columns)),
            None => Destination::Sums(Shared::new(bytemuck::cast_slice_mut(result))),
        }
    }

    /// How many slabs each matrix is cut into, to give about `wanted` tasks.
    fn slabs(&self, wanted: usize) -> usize {
        let panels = self.shape.count();
        let (fewest, wanted) = (panels.div_ceil(self.slab_panels()), wanted.clamp(1, panels));
        fewest.max(panels.div_ceil(panels.div_ceil(wanted)))
    }

    /// As [`run`](Self::run), with right-hand matrices that are off chip. Each task reads a slab,
    /// and takes all the rows through it.
    pub(crate) fn run_off_chip(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        right: &SharedBytes,
        result: &mut [u8],
    ) -> io::Result<()> {
        let (simd, slabs) =
            (scheduler.simd, self.slabs(scheduler.tasks_for(self.work()) / self.batches));
        let destination = self.destination(result);
        let cut = |task: usize| Task {
            batch: task / slabs,
            tiles: 0..self.rows().div_ceil(TILE_ROWS),
            panels: share(self.shape.count(), slabs, task % slabs),
        };
        let span = |task: usize| {
            let Task { batch, panels, .. } = cut(task);
            self.shape.span_in_batch(batch, panels)
        };
        scheduler.run_in_pieces(right, self.batches * slabs, span, |task, piece, scratch| {
            let piece = bytemuck::cast_slice(piece);
            // SAFETY: tasks differ in their batch or their panels.
            unsafe { self.run_task(simd, reads, piece, cut(task), scratch, &destination) };
        })
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, tiles) = (scheduler.simd, self.rows().div_ceil(TILE_ROWS));
        let wanted = scheduler.tasks_for(self.work()).div_ceil(self.batches);
        // Cutting by rows comes first: the weights are small, and each thread keeps to its rows.
        let sharing = scheduler.threads().min(wanted).min(tiles / LEAST_TILES).max(1);
        let blocks = tiles.div_ceil(BLOCK_TILES).next_multiple_of(sharing).min(tiles);
        let slabs = self.slabs(wanted / blocks);
        let destination = self.destination(result);
        scheduler.run_tapered(self.batches * blocks * slabs, |task, part, scratch| {
            let task = Task {
                batch: task / (blocks * slabs),
                tiles: part.of(share(tiles, blocks, task / slabs % blocks)),
                panels: share(self.shape.count(), slabs, task % slabs),
            };
            let first = self.shape.span_in_batch(task.batch, task.panels.clone()).start;
            let right = &bytemuck::cast_slice(reads[self.right])[first..];
            // SAFETY: tasks differ in their batch, their rows or their panels.
            unsafe { self.run_task(simd, reads, right, task, scratch, &destination) };
        });
    }

    /// Fills `zeros` for the task's columns, and gives as many as a tile needs: none, if all are 0.
    fn column_zeros<'a>(&self, reads: &[&[u8]], task: &Task, zeros: &'a mut [i32]) -> &'a [i32] {
        let (coding, columns) = (&self.codings[1], self.shape.columns_of(task.panels.clone()));
        let own = &mut zeros[..columns.len()];
        match &coding.zeros {
            Some(matrix) if matrix.columns.stride == 1 && coding.signed => {
                let bytes =
                    &reads[matrix.slot][matrix.at(task.batch, columns.start)..][..own.len()];
                own.iter_mut().zip(bytes).for_each(|(zero, &byte)| *zero = i32::from(byte as i8));
            }
            Some(matrix) if matrix.columns.stride != 0 => {
                for (zero, column) in own.iter_mut().zip(columns) {
                    *zero = coding.zero(reads, task.batch, column, true);
                }
            }
            _ => own.fill(coding.zero(reads, task.batch, 0, true)),
        }
        if own.iter().fold(0, |any, zero| any | zero) == 0 { &[] } else { zeros }
    }

    /// `right` starts with the task's first panel.
    ///
    /// # Safety
    ///
    /// No other thread may be running a task that shares a batch, a row and a panel with this one.
    unsafe fn run_task(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        right: &[i32],
        task: Task,
        scratch: &mut [f32],
        destination: &Destination<'_>,
    ) {
        let (shape, multiplier, coding) = (self.shape, Multiplier::best(simd), &self.codings[0]);
        let (registers, scratch) = scratch.split_at_mut(self.register_floats(simd));
        let (zeros, staged) = scratch.split_at_mut(self.slab_panels() * shape.width);
        let zeros = self.column_zeros(reads, &task, bytemuck::cast_slice_mut(zeros));
        let (slab, later) = right.split_at(shape.span(task.panels.clone()).len());
        let (quads, panel_words) = (shape.quads(), shape.span(0..1).len());
        let mut upcoming =
            later[..later.len().min(slab.len())].chunks(quads * WORDS_PER_CACHE_LINE);
        let is_ready = multiplier.parts() == 1 && !coding.signed && shape.depth == quads * QUAD;
        let (rows, first_row) = (self.rows(), task.batch * self.rows());
        for tile in task.tiles {
            let rows = first_row + tile * TILE_ROWS..first_row + rows.min((tile + 1) * TILE_ROWS);
            let mut a = [IntegerRow::default(); TILE_ROWS];
            let places = staged.chunks_exact_mut(quads * multiplier.parts());
            for ((a, row), place) in a.iter_mut().zip(rows.clone()).zip(places) {
                a.planes = &reads[self.left.slot][self.left.at(row, 0)..][..shape.depth];
                a.zero = coding.zero(reads, row, 0, false);
                if !zeros.is_empty() {
                    let all_zeros = a.zero.wrapping_mul(shape.depth as i32);
                    a.sum = multiplier.sum(a.planes, coding.signed).wrapping_sub(all_zeros);
                }
                if !is_ready {
                    multiplier.stage(a.planes, coding.signed, bytemuck::cast_slice_mut(place));
                    a.planes = bytemuck::cast_slice(place);
                }
            }
            for (panel, b) in task.panels.clone().zip(slab.chunks(panel_words)) {
                multiplier.multiply(&mut IntegerTile {
                    a: &a[..rows.len()],
                    quads,
                    b,
                    b_zeros: zeros.get((panel - task.panels.start) * shape.width..).unwrap_or(&[]),
                    c: registers,
                    converts: self.chain.is_some(),
                    upcoming: upcoming.next().unwrap_or_default(),
                });
                let block =
                    Block { rows: rows.clone(), columns: shape.columns_of(panel..panel + 1) };
                match destination {
                    // SAFETY: the block lies in this task's own batch, rows and panels.
                    Destination::Chain(chain, target) => unsafe {
                        chain.run(simd, reads, registers, block, target);
                    },
                    Destination::Sums(result) => {
                        let (first, len) = (block.columns.start, block.columns.len());
                        for (row, sums) in block.rows.zip(registers.chunks(simd.padded(len))) {
                            // SAFETY: as above.
                            unsafe { result.slice(row * shape.columns + first, len) }
                                .copy_from_slice(&sums[..len]);
                        }
                    }
                }
            }
        }
    }
}
