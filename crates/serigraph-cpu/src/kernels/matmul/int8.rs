//! Exact products and convolutions of 8-bit integers, with a fused chain on each finished tile.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_graph::SharedBytes;

use super::dots::DotsOp;
use super::int8_tile::{ByteRows, Correction, IntegerTile, WORDS_PER_CACHE_LINE};
use super::panels::{PanelShape, QUAD};
use super::tile::TILE_ROWS;
use crate::kernels::elementwise::target::{Block, Target};
use crate::kernels::scheduler::{Shared, carve, share};
use crate::kernels::{Chain, Scheduler, Simd, Sliding};
use crate::matrix::Matrix;
use crate::strided::copy_run;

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
}

/// Some rows of one product, against a slab of its panels.
struct Task {
    batch: usize,
    rows: Range<usize>,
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

    /// The [cost](crate::kernels::cost) of its sums.
    pub(crate) fn cost(&self, simd: Simd) -> f64 {
        let vectors = self.shape.quads() * self.shape.padded_columns() / simd.lanes();
        (self.batches * self.rows()) as f64
            * vectors as f64
            * if simd.parts().1 { 1.0 } else { 2.0 }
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

    /// A strip's rows of sums, the chain's registers, three numbers for each column of a slab, the rows
    /// that are copied, and the starts of a window's lines. Whole cache lines keep the next thread's
    /// scratch aligned.
    fn scratch_parts(&self, simd: Simd) -> [usize; 5] {
        let lines = match &self.left {
            IntegerRows::Matrix(_) => 0,
            IntegerRows::Windows(sliding) => sliding.window_lines(),
        };
        let [sums, copied] = self.row_words().map(|words| words.saturating_mul(self.strip_rows()));
        [
            sums,
            self.chain.as_ref().map_or(0, |chain| chain.scratch_floats(simd)),
            3 * self.slab_panels() * self.shape.width,
            copied,
            lines.saturating_mul(2),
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
        let rows = self.bias.iter().map(|row| row.slot);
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
            rows: 0..self.rows(),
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
            let mut tiles = share(tiles, blocks, task / slabs % blocks);
            let mut panels = share(self.shape.count(), slabs, task % slabs);
            let cut = if tiles.len() >= part.count { &mut tiles } else { &mut panels };
            *cut = part.of(cut.clone());
            if panels.is_empty() {
                return;
            }
            let rows = tiles.start * TILE_ROWS..self.rows().min(tiles.end * TILE_ROWS);
            let task = Task { batch: task / (blocks * slabs), rows, panels };
            let first = self.shape.span_in_batch(task.batch, task.panels.clone()).start;
            let right = &bytemuck::cast_slice(reads[self.right])[first..];
            // SAFETY: tasks differ in their batch, their rows or their panels.
            unsafe { self.run_task(simd, reads, right, task, scratch, &destination) };
        });
    }

    /// Computes some `rows` of a lone product on this thread, and gives them to its chain.
    ///
    /// # Safety
    ///
    /// No other thread may be working on those rows of `target`.
    pub(crate) unsafe fn run_rows(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        rows: Range<usize>,
        scratch: &mut [f32],
        target: Target<'_>,
    ) {
        let destination = Destination::Chain(self.chain.as_ref().expect("it gives floats"), target);
        let (right, slabs): (&[i32], _) = (bytemuck::cast_slice(reads[self.right]), self.slabs(1));
        for panels in (0..slabs).map(|slab| share(self.shape.count(), slabs, slab)) {
            let right = &right[self.shape.span(panels.clone()).start..];
            let task = Task { batch: 0, rows: rows.clone(), panels };
            // SAFETY: the caller's promise.
            unsafe { self.run_task(simd, reads, right, task, scratch, &destination) };
        }
    }

    /// Fills `zeros` for the task's columns, and says whether any is other than 0.
    fn column_zeros(&self, reads: &[&[u8]], task: &Task, zeros: &mut [i32]) -> bool {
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
        own.iter().fold(0, |any, zero| any | zero) != 0
    }

    /// Fills in the sum of each column of the task's `slab`, and where its products start: at its
    /// bias, less what the rows' `zero` point adds to them.
    fn column_starts(
        &self,
        (simd, reads): (Simd, &[&[u8]]),
        (task, mut slab): (&Task, &[i32]),
        zero: i32,
        [totals, starts]: [&mut [i32]; 2],
    ) {
        let (shape, columns) = (self.shape, self.shape.columns_of(task.panels.clone()));
        let factor = simd.lowers_bytes_by().wrapping_sub(zero);
        simd.run_loops(
            #[inline(always)]
            || {
                for (panel, totals) in task.panels.clone().zip(totals.chunks_mut(shape.width)) {
                    let width = shape.panel(panel).1;
                    totals[..width].copy_from_slice(&slab[shape.quads() * width..][..width]);
                    slab = &slab[shape.packed_rows() * width..];
                }
                let starts = &mut starts[..columns.len()];
                match &self.bias {
                    Some(bias) => {
                        let all = bytemuck::cast_slice(reads[bias.slot]);
                        copy_run::<i32>(
                            all,
                            bias.at(0, columns.start),
                            bias.columns.stride,
                            starts,
                        );
                    }
                    None => starts.fill(0),
                }
                for (start, total) in starts.iter_mut().zip(&*totals) {
                    *start = start.wrapping_add(total.wrapping_mul(factor));
                }
            },
        );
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
        let (shape, height, [c_stride, _]) = (self.shape, self.strip_rows(), self.row_words());
        let [sums, registers, settings, room, lines] = carve(scratch, self.scratch_parts(simd));
        let [zeros, totals, starts] = carve(settings, [self.slab_panels() * shape.width; 3])
            .map(bytemuck::cast_slice_mut::<_, i32>);
        let (slab, later) = right.split_at(shape.span(task.panels.clone()).len());
        let (later, mut fetched) = (&later[..later.len().min(slab.len())], 0);
        let row_zero = |row: usize| self.codings[0].zero(reads, row, 0, false);
        let varies = |zeros: &Matrix| zeros.rows.dims().iter().any(|dim| dim.stride != 0);
        let (shared_zero, rows_differ) =
            (row_zero(0), self.codings[0].zeros.as_ref().is_some_and(varies));
        let is_corrected = self.column_zeros(reads, &task, zeros) || rows_differ;
        self.column_starts((simd, reads), (&task, slab), shared_zero, [totals, starts]);
        let (first_row, converts) = (task.batch * self.rows(), self.chain.is_some());
        let (chain_panels, panel_words) = (CHAIN_COLUMNS / shape.width, shape.span(0..1).len());
        for top in task.rows.clone().step_by(height) {
            let rows = first_row + top..first_row + task.rows.end.min(top + height);
            let a = self.strip(simd, reads, rows.clone(), shared_zero, [room, lines]);
            for start in task.panels.clone().step_by(chain_panels) {
                let panels = start..task.panels.end.min(start + chain_panels);
                let (number, columns) = (start - task.panels.start, shape.columns_of(panels));
                let own = number * shape.width..number * shape.width + simd.padded(columns.len());
                let mut tile = IntegerTile {
                    a,
                    shape,
                    columns: own.len(),
                    b: &slab[number * panel_words..],
                    starts: &starts[own.clone()],
                    c: sums,
                    c_stride,
                    converts: converts && !is_corrected,
                    upcoming: &later[fetched..],
                };
                tile.run(simd);
                fetched = later.len() - tile.upcoming.len();
                for at in 0..if is_corrected { a.count } else { 0 } {
                    let zero = if rows_differ { row_zero(rows.start + at) } else { shared_zero };
                    let correction = Correction {
                        row: &a.bytes[at * a.stride..][..shape.depth],
                        zero,
                        shared_zero,
                        column_zeros: &zeros[own.clone()],
                        column_totals: &totals[own.clone()],
                    };
                    correction.apply(simd, &mut sums[at * c_stride..][..own.len()], converts);
                }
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

    /// Some `rows` as a tile reads them: where they lie if they can be, and else copied into `room`.
    /// The padding of windows is `zero`.
    #[inline]
    fn strip<'a>(
        &self,
        simd: Simd,
        reads: &[&'a [u8]],
        rows: Range<usize>,
        zero: i32,
        [room, lines]: [&'a mut [f32]; 2],
    ) -> ByteRows<'a> {
        let (source, depth, count) = (reads[self.left_slot()], self.shape.depth, rows.len());
        let (flip, stride) =
            (if self.codings[0].signed { 0x80 } else { 0 }, self.row_words()[1] * QUAD);
        let room: &mut [u8] = bytemuck::cast_slice_mut(room);
        match &self.left {
            IntegerRows::Matrix(matrix) => {
                if let Ok(stride) = usize::try_from(matrix.row_stride())
                    && (flip == 0 && count <= matrix.even_rows(rows.start))
                    // The weights' padding is zero, so what follows a row may stand for its own.
                    && let Some(bytes) = source[matrix.at(rows.start, 0)..]
                        .get(..(count - 1) * stride + depth.next_multiple_of(QUAD))
                {
                    return ByteRows { bytes, stride, count };
                }
                for (row, room) in rows.zip(room.chunks_mut(stride)) {
                    room[..depth].copy_from_slice(&source[matrix.at(row, 0)..][..depth]);
                }
            }
            IntegerRows::Windows(sliding) => {
                let (fill, lines) = (zero as u8 ^ flip, bytemuck::cast_slice_mut(lines));
                simd.run_loops(
                    #[inline(always)]
                    || sliding.copy_windows(rows, (source, fill), lines, (room, stride)),
                );
            }
        }
        if flip != 0 {
            simd.run_loops(
                #[inline(always)]
                || room[..count * stride].iter_mut().for_each(|byte| *byte ^= flip),
            );
        }
        ByteRows { bytes: room, stride, count }
    }
}
