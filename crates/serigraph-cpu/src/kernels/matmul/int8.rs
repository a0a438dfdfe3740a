//! Exact products and convolutions of 8-bit integers, with a fused chain on each finished tile.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

use super::dots::DotsOp;
use super::int8_tile::{IntegerRow, IntegerTile, WORDS_PER_CACHE_LINE};
use super::panels::{PanelShape, QUAD};
use super::tile::TILE_ROWS;
use crate::kernels::conv::TapOffsets;
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::scheduler::{Shared, carve, share};
use crate::kernels::{Chain, Scheduler, Simd, Sliding};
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

/// The columns that go to the chain together, which are whole panels.
const CHAIN_COLUMNS: usize = 384;

/// Shallow or narrow tiles go to it several at a time, while their sums and their rows each take at
/// most so many words.
const STRIP_WORDS: usize = 3 << 10;
const STRIP_TILES: usize = 8;

type Strip<'a> = smallvec::SmallVec<[IntegerRow<'a>; STRIP_TILES * TILE_ROWS]>;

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
pub(crate) enum IntegerRows {
    /// Its columns are adjacent. The rows for each right-hand matrix lie one below another.
    Matrix(Matrix),
    /// Each row is a window, tap after tap. Its channels are adjacent, and no stride is negative.
    Windows(Sliding),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct IntegerGemm {
    pub(crate) left: IntegerRows,
    /// The buffer that holds `batches` packed right-hand matrices.
    pub(crate) right: usize,
    pub(crate) codings: [Coding; 2],
    /// A row of `int32`, at which the sums start.
    pub(crate) bias: Option<Matrix>,
    pub(crate) batches: usize,
    pub(crate) shape: PanelShape,
    /// It gets the sums as `float32`. Without one, the result is `int32`.
    pub(crate) chain: Option<Chain>,
    /// Rows that multiply the sums on their way to the chain, are then added, and multiply again.
    pub(crate) affine: [Option<Matrix>; 3],
    /// It multiplies last.
    pub(crate) scale: f32,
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
    /// Those of one product.
    fn rows(&self) -> usize {
        match &self.left {
            IntegerRows::Matrix(matrix) => matrix.rows.len() / self.batches,
            IntegerRows::Windows(sliding) => sliding.positions(),
        }
    }

    fn left_slot(&self) -> usize {
        match &self.left {
            IntegerRows::Matrix(Matrix { slot, .. })
            | IntegerRows::Windows(Sliding { slot, .. }) => *slot,
        }
    }

    fn work(&self) -> usize {
        let each_row =
            self.shape.words().saturating_add(8 * self.shape.columns).saturating_mul(QUAD);
        (self.batches * self.rows()).saturating_mul(each_row) / MULTIPLY_ADDS_PER_ELEMENT
    }

    fn slab_panels(&self) -> usize {
        (SLAB_WORDS / self.shape.span(0..1).len()).clamp(1, SLAB_PANELS.min(self.shape.count()))
    }

    /// The words of a row of sums, and of a row that is copied.
    fn row_words(&self) -> [usize; 2] {
        let lines = self.shape.quads().div_ceil(WORDS_PER_CACHE_LINE);
        [self.shape.padded_columns().min(CHAIN_COLUMNS), lines.saturating_mul(WORDS_PER_CACHE_LINE)]
    }

    /// The rows that go to the chain together, which are whole tiles.
    fn strip_rows(&self) -> usize {
        let [sums, copied] = self.row_words();
        let most = STRIP_TILES.min(self.rows().div_ceil(TILE_ROWS));
        (STRIP_WORDS / TILE_ROWS / sums.max(copied)).clamp(1, most) * TILE_ROWS
    }

    /// A strip's rows of sums, the chain's registers, the columns' zero points and biases, the rows
    /// that are copied, and the places of windows. Whole cache lines keep the next thread's scratch aligned.
    fn scratch_parts(&self, simd: Simd) -> [usize; 5] {
        let places = match &self.left {
            IntegerRows::Matrix(_) => 0,
            IntegerRows::Windows(sliding) => {
                TapOffsets::floats(sliding, self.rows().min(BLOCK_TILES * TILE_ROWS))
            }
        };
        let [sums, copied] = self.row_words().map(|words| words.saturating_mul(self.strip_rows()));
        [
            sums,
            self.chain.as_ref().map_or(0, |chain| chain.scratch_floats(simd)),
            2 * self.slab_panels() * self.shape.width,
            copied,
            places,
        ]
        .map(|len| len.div_ceil(WORDS_PER_CACHE_LINE).saturating_mul(WORDS_PER_CACHE_LINE))
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.scratch_parts(simd).into_iter().fold(0, usize::saturating_add)
    }

    /// The further scratch of [`run_off_chip`](Self::run_off_chip).
    pub(crate) fn piece_floats(&self) -> usize {
        self.shape.span(0..self.slab_panels()).len()
    }

    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let zeros = self.codings.iter().filter_map(|coding| Some(coding.zeros.as_ref()?.slot));
        let rows = self.affine.iter().chain([&self.bias]).flatten().map(|row| row.slot);
        let is_operand =
            zeros.chain(rows).chain([self.left_slot(), self.right]).any(|own| own == slot);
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
        let (shape, height, [c_stride, room_words]) =
            (self.shape, self.strip_rows(), self.row_words());
        let [sums, registers, zeros, staged, places] = carve(scratch, self.scratch_parts(simd));
        let (zeros, biases) =
            bytemuck::cast_slice_mut(zeros).split_at_mut(self.slab_panels() * shape.width);
        let zeros = self.column_zeros(reads, &task, zeros);
        biases.fill(0);
        if let Some(bias) = &self.bias {
            let all: &[i32] = bytemuck::cast_slice(reads[bias.slot]);
            let columns = shape.columns_of(task.panels.clone());
            biases.iter_mut().zip(columns).for_each(|(own, column)| *own = all[bias.at(0, column)]);
        }
        let (slab, later) = right.split_at(shape.span(task.panels.clone()).len());
        let (later, mut fetched) = (&later[..later.len().min(slab.len())], 0);
        let (all, first_row) = (self.rows(), task.batch * self.rows());
        let all = first_row + task.tiles.start * TILE_ROWS
            ..first_row + all.min(task.tiles.end * TILE_ROWS);
        let (chain_panels, panel_words) = (CHAIN_COLUMNS / shape.width, shape.span(0..1).len());
        let affine =
            self.affine.each_ref().map(|row| row.as_ref().map_or(&[][..], |row| row.row(reads, 0)));
        let varies = |zeros: &Matrix| zeros.rows.dims().iter().any(|dim| dim.stride != 0);
        let shared_zero = (!self.codings[0].zeros.as_ref().is_some_and(varies))
            .then(|| self.codings[0].zero(reads, 0, 0, false));
        for top in all.clone().step_by(BLOCK_TILES * TILE_ROWS) {
            let block = top..all.end.min(top + BLOCK_TILES * TILE_ROWS);
            let places = match &self.left {
                IntegerRows::Matrix(_) => None,
                IntegerRows::Windows(sliding) => {
                    Some((TapOffsets::new(sliding, block.clone(), places), top))
                }
            };
            for first in block.clone().step_by(height) {
                let rows = first..block.end.min(first + height);
                let mut a = Strip::new();
                if let Some(zero) = shared_zero.filter(|_| zeros.is_empty()) {
                    self.rows_in_place(reads, rows.clone(), zero, &mut a);
                }
                let rooms = bytemuck::cast_slice_mut(staged).chunks_mut(room_words * QUAD);
                for (row, room) in (first + a.len()..rows.end).zip(rooms) {
                    let zero =
                        shared_zero.unwrap_or_else(|| self.codings[0].zero(reads, row, 0, false));
                    let source = reads[self.left_slot()];
                    a.push(self.row(
                        simd,
                        source,
                        (row, zero),
                        places.as_ref(),
                        room,
                        !zeros.is_empty(),
                    ));
                }
                for start in task.panels.clone().step_by(chain_panels) {
                    let panels = start..task.panels.end.min(start + chain_panels);
                    let (number, columns) = (start - task.panels.start, shape.columns_of(panels));
                    let mut tile = IntegerTile {
                        a: &a,
                        shape,
                        columns: simd.padded(columns.len()),
                        b: &slab[number * panel_words..],
                        b_zeros: zeros.get(number * shape.width..).unwrap_or(&[]),
                        biases: &biases[number * shape.width..],
                        c: sums,
                        c_stride,
                        converts: self.chain.is_some(),
                        affine: affine.map(|row| row.get(columns.start..).unwrap_or(&[])),
                        scale: self.scale,
                        upcoming: &later[fetched..],
                    };
                    tile.run(simd);
                    fetched = later.len() - tile.upcoming.len();
                    let block = Block { rows: rows.clone(), columns };
                    match destination {
                        // SAFETY: the block lies in this task's own batch, rows and panels.
                        Destination::Chain(chain, target) => unsafe {
                            chain.run(simd, reads, (sums, c_stride), registers, block, target);
                        },
                        Destination::Sums(result) => {
                            let (first, len) = (block.columns.start, block.columns.len());
                            for (row, sums) in block.rows.zip(sums.chunks(c_stride)) {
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

    /// Adds as many of `rows` as can be read where they lie, evenly spaced.
    #[inline]
    fn rows_in_place<'a>(
        &self,
        reads: &[&'a [u8]],
        rows: Range<usize>,
        zero: i32,
        a: &mut Strip<'a>,
    ) {
        let (IntegerRows::Matrix(matrix), false) = (&self.left, self.codings[0].signed) else {
            return;
        };
        let (source, stride, len) =
            (reads[matrix.slot], matrix.row_stride(), self.shape.quads() * QUAD);
        let mut start = matrix.at(rows.start, 0);
        for _ in 0..rows.len().min(matrix.even_rows(rows.start)) {
            let Some(bytes) = source.get(start..start + len) else { return };
            a.push(IntegerRow { bytes, zero, sum: 0 });
            start = start.wrapping_add_signed(stride);
        }
    }

    /// A row as a tile reads it: where it lies if it can be, and else copied into `room`. For
    /// windows, `places` are those of a block, with the number of its first.
    #[inline]
    fn row<'a>(
        &self,
        simd: Simd,
        source: &'a [u8],
        (row, zero): (usize, i32),
        places: Option<&(TapOffsets<'_>, usize)>,
        room: &'a mut [u8],
        needs_sum: bool,
    ) -> IntegerRow<'a> {
        let (coding, depth) = (&self.codings[0], self.shape.depth);
        let flip = if coding.signed { 0x80 } else { 0 };
        let start = match (&self.left, places) {
            (IntegerRows::Windows(sliding), Some((places, first))) => {
                let start = places.lone_tap(row - first);
                if start.is_none() {
                    places.copy(sliding, row - first, source, zero as u8 ^ flip, room);
                }
                start
            }
            (IntegerRows::Matrix(matrix), _) => Some(matrix.at(row, 0)),
            _ => unreachable!("windows have their places"),
        };
        let mut bytes: &[u8] = &[];
        if let Some(from) = start.map(|start| &source[start..]) {
            // The weights' padding is zero, so what follows a row may stand for its own.
            match from.get(..depth.next_multiple_of(QUAD)).filter(|_| !coding.signed) {
                Some(own) => bytes = own,
                None => room[..depth].copy_from_slice(&from[..depth]),
            }
        }
        if !needs_sum && !coding.signed {
            return IntegerRow { bytes: if bytes.is_empty() { room } else { bytes }, zero, sum: 0 };
        }
        simd.run_loops(
            #[inline(always)]
            move || {
                if bytes.is_empty() {
                    if coding.signed {
                        room[..depth].iter_mut().for_each(|byte| *byte ^= flip);
                    }
                    bytes = room;
                }
                let summed = &bytes[..if needs_sum { depth } else { 0 }];
                let sum = summed.iter().fold(0i32, |sum, &byte| sum.wrapping_add(byte.into()));
                IntegerRow { bytes, zero, sum: sum.wrapping_sub(zero.wrapping_mul(depth as i32)) }
            },
        )
    }
}
