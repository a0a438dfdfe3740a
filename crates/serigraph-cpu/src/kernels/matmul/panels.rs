//! Packs the right-hand matrices of products, so that a tile reads them in order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serigraph_core::{Capabilities, DType};
use serigraph_device::WeightPart;
use serigraph_device::lowering::{Dim, Walk};
use serigraph_graph::index::strides;

use super::tile::Runs;
use crate::kernels::elementwise::loops::cast;
use crate::kernels::movement::transpose::{Layout, Word, transpose};
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Scheduler, Simd};
use crate::strided::{copy_row, copy_run};

/// The 8-bit integers in a word: consecutive along the depth, the first in the lowest byte.
pub(crate) const QUAD: usize = 4;

/// How many products with any bytes can be added in 16 bits, in every column of two quads.
///
/// Past [`PAIRS`](Self::PAIRS), it is four: the two neighbours in one quad, and those in the same
/// places of the next. The excess counts how many twos of quads, from these on, are such.
pub(crate) struct Headroom;

impl Headroom {
    pub(crate) const SINGLES: u8 = 0;
    /// Two neighbours.
    pub(crate) const PAIRS: u8 = 1;

    /// `next` is that of the quads that follow.
    fn of(first: &[i32], second: &[i32], next: u8) -> u8 {
        /// Weights of one sign may add up to this: 255 · 128 < 2¹⁵.
        const MOST: i16 = 128;
        // The sizes of the sums of a pair's positive weights and of its negative ones.
        let sides = |pair: &[i8; 2]| {
            let [a, b] = pair.map(i16::from);
            [a.max(0) + b.max(0), -a.min(0) - b.min(0)]
        };
        let [first, second] =
            [first, second].map(|words| bytemuck::cast_slice(words).as_chunks().0);
        let (mut pairs, mut fours) = (0, 0);
        for (a, b) in first.iter().map(sides).zip(second.iter().map(sides)) {
            pairs = a[0].max(a[1]).max(b[0].max(b[1])).max(pairs);
            fours = (a[0] + b[0]).max(a[1] + b[1]).max(fours);
        }
        match (fours, pairs) {
            (..=MOST, _) => next.max(Self::PAIRS).saturating_add(1),
            (_, ..=MOST) => Self::PAIRS,
            _ => Self::SINGLES,
        }
    }
}

/// The packed form of one `depth × columns` matrix: panels of `width` columns, one after another,
/// each made of rows of 32-bit words. The last may be narrower, and is padded with zeros to whole
/// vectors.
///
/// Floats have a row for each step of the depth, or for each two if they stay at 16 bits. Integers are packed as signed ones, with a row for
/// each quad of the depth, which is padded with zeros, then a row of the columns' sums, and then a
/// byte of [`Headroom`] for each two quads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PanelShape {
    pub(crate) depth: usize,
    pub(crate) columns: usize,
    padded_columns: usize,
    pub(crate) width: usize,
    packed_rows: usize,
}

impl PanelShape {
    pub(crate) fn words(self) -> usize {
        self.packed_rows.saturating_mul(self.padded_columns)
    }

    pub(crate) fn packed_rows(self) -> usize {
        self.packed_rows
    }

    pub(crate) fn quads(self) -> usize {
        self.depth.div_ceil(QUAD)
    }

    pub(crate) fn padded_columns(self) -> usize {
        self.padded_columns
    }

    pub(crate) fn count(self) -> usize {
        self.columns.div_ceil(self.width)
    }

    /// Where consecutive panels lie in the packed matrix, in words.
    pub(crate) fn span(self, panels: Range<usize>) -> Range<usize> {
        let at = |panel: usize| {
            self.padded_columns.min(panel * self.width).saturating_mul(self.packed_rows)
        };
        at(panels.start)..at(panels.end)
    }

    /// The same for matrix number `batch`, among matrices that are packed one after another.
    pub(crate) fn span_in_batch(self, batch: usize, panels: Range<usize>) -> Range<usize> {
        let (first, span) = (batch * self.words(), self.span(panels));
        first + span.start..first + span.end
    }

    /// The real columns of consecutive panels.
    pub(crate) fn columns_of(self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.columns.min(panels.end * self.width)
    }

    /// A panel's real columns, and their number with the padding.
    #[inline]
    pub(crate) fn panel(self, panel: usize) -> (Range<usize>, usize) {
        let first = panel * self.width;
        (first..self.columns.min(first + self.width), self.width.min(self.padded_columns - first))
    }
}

/// A batch of strided matrices to be packed, one after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Panels {
    pub(crate) shape: PanelShape,
    /// A float of 16 or 32 bits, `int8` or `uint8`. The last is packed 128 lower.
    dtype: DType,
    start: usize,
    batch: Walk,
    rows: Walk,
    column_stride: isize,
    /// Whether subnormal floats become zeros, in a column that also has ordinary ones.
    flushes: bool,
    /// Whether 16-bit floats are rounded from a source of `float32`.
    narrows: bool,
}

/// Some rows of one panel of one matrix.
pub(crate) struct Slab {
    pub(crate) batch: usize,
    pub(crate) panel: usize,
    pub(crate) rows: Range<usize>,
}

/// A range of a source, and how that alone is packed.
pub(crate) struct PanelRange {
    pub(crate) range: Range<usize>,
    pub(crate) panels: Panels,
}

impl Panels {
    /// For matrices of `float32`.
    pub(crate) fn new(simd: Simd, start: usize, batch: &[Dim], rows: &[Dim], columns: Dim) -> Self {
        let rows = Walk::new(rows);
        let shape = PanelShape {
            depth: rows.len(),
            columns: columns.len,
            padded_columns: simd.padded(columns.len),
            width: simd.tile_columns(),
            packed_rows: rows.len(),
        };
        Self {
            shape,
            dtype: DType::F32,
            start,
            batch: Walk::new(batch),
            rows,
            column_stride: columns.stride,
            flushes: false,
            narrows: false,
        }
    }

    /// The same filters, for sums whose smallest errors are `harmless`. Weight decay leaves many
    /// subnormal ones, and Intel's processors take thirty times as long to multiply by them.
    pub(crate) fn flushed_if(self, harmless: bool) -> Self {
        Self { flushes: harmless, ..self }
    }

    /// The same matrices, made of the 8-bit integers `dtype`.
    pub(crate) fn of_integers(self, simd: Simd, dtype: DType) -> Self {
        let quads = self.shape.quads();
        let headrooms = quads.div_ceil(2).div_ceil(simd.lanes() * size_of::<i32>());
        let shape = PanelShape { packed_rows: quads + 1 + headrooms, ..self.shape };
        Self { shape, dtype, ..self }
    }

    /// The same matrices, packed as the 16-bit floats `dtype`. The source has those, or `float32`.
    pub(crate) fn of_halves(self, dtype: DType, source: DType) -> Self {
        let shape = PanelShape { packed_rows: self.shape.depth.div_ceil(2), ..self.shape };
        Self { shape, dtype, narrows: source == DType::F32, ..self }
    }

    /// The same matrices, in panels that are all `width` columns wide.
    pub(crate) fn of_width(self, width: usize) -> Self {
        let padded_columns = self.shape.columns.next_multiple_of(width);
        Self { shape: PanelShape { width, padded_columns, ..self.shape }, ..self }
    }

    pub(crate) fn batches(&self) -> usize {
        self.batch.len()
    }

    /// The size of all the packed matrices, or `usize::MAX` if it overflows.
    pub(crate) fn bytes(&self) -> usize {
        let factors = [self.batches(), self.shape.words()];
        factors.into_iter().fold(size_of::<f32>(), usize::saturating_mul)
    }

    /// For a dense source of `shape`: an axis, and how to pack each of some ranges on it so that
    /// the results in a row are the whole. A batch is cut between matrices, and a single matrix
    /// between panels.
    pub(crate) fn parts(&self, shape: &[usize]) -> Option<(usize, Vec<PanelRange>)> {
        let (strides, PanelShape { columns, width, .. }) = (strides(shape), self.shape);
        if self.batches() > 1 {
            let (batch, axis) = (self.batch.single()?, shape.iter().position(|&len| len > 1)?);
            let step = shape[axis] / batch.len;
            let part = |range: Range<usize>| {
                let batch = Walk::new(&[Dim { len: range.len() / step, ..batch }]);
                PanelRange { range, panels: Self { batch, ..self.clone() } }
            };
            let outermost =
                step * batch.len == shape[axis] && (step * strides[axis]) as isize == batch.stride;
            let ranges = || WeightPart::ranges(shape[axis], step, self.bytes() / batch.len);
            return outermost.then(|| (axis, ranges().map(part).collect()));
        }
        let is_columns =
            |&axis: &usize| shape[axis] == columns && strides[axis] as isize == self.column_stride;
        let axis = (0..shape.len()).find(is_columns)?;
        let part = |range: Range<usize>| {
            let narrowed = |&dim: &Dim| match dim.stride >= self.column_stride * columns as isize {
                true => Dim { stride: dim.stride / columns as isize * range.len() as isize, ..dim },
                false => dim,
            };
            let rows = Walk::new(&Vec::from_iter(self.rows.dims().iter().map(narrowed)));
            let end = if range.end == columns { self.shape.padded_columns } else { range.end };
            let shape = PanelShape {
                columns: range.len(),
                padded_columns: end - range.start,
                ..self.shape
            };
            PanelRange { range, panels: Self { shape, rows, ..self.clone() } }
        };
        let panel_bytes = self.shape.span(0..1).len().saturating_mul(size_of::<f32>());
        Some((axis, WeightPart::ranges(columns, width, panel_bytes).map(part).collect()))
    }

    /// Packs one matrix. `source` needs no alignment, so that it can be a model's own file.
    pub(crate) fn pack(&self, source: &[u8], batch: usize, packed: &mut [f32]) {
        for panel in 0..self.shape.count() {
            self.pack_panel(source, batch, panel, &mut packed[self.shape.span(panel..panel + 1)]);
        }
    }

    fn pack_panel(&self, source: &[u8], batch: usize, panel: usize, packed: &mut [f32]) {
        let slab = Slab { batch, panel, rows: 0..self.shape.depth };
        match self.dtype {
            DType::F32 => {
                self.pack_slab(source, slab, packed);
                if self.flushes {
                    flush(bytemuck::cast_slice_mut(packed), self.shape.panel(panel).1);
                }
            }
            DType::F16 | DType::BF16 => {
                self.pack_halves(source, slab, bytemuck::cast_slice_mut(packed))
            }
            _ => self.pack_integers(source, slab, bytemuck::cast_slice_mut(packed)),
        }
    }

    /// Where the first row of a slab's panel starts in the source.
    fn corner(&self, slab: &Slab) -> usize {
        let column = self.shape.panel(slab.panel).0.start as isize;
        self.batch.at(self.start, slab.batch).wrapping_add_signed(column * self.column_stride)
    }

    /// Whether each column lies in the source as a row would.
    fn is_transposed(&self) -> bool {
        self.column_stride > 1 && self.rows.single().is_some_and(|rows| rows.stride == 1)
    }

    /// Packs floats.
    pub(crate) fn pack_slab(&self, source: &[u8], slab: Slab, packed: &mut [f32]) {
        let (source, start) = (source.as_chunks().0, self.corner(&slab));
        let (columns, width) = self.shape.panel(slab.panel);
        let packed: &mut [Word] = bytemuck::cast_slice_mut(&mut packed[..slab.rows.len() * width]);
        let columns = columns.len();
        if columns < width {
            packed.chunks_exact_mut(width).for_each(|row| row[columns..].fill([0; 4]));
        }
        if self.is_transposed() {
            let (len, stride) = (slab.rows.len(), self.column_stride as usize);
            let layout = Layout { lines: columns, len, stride, out_stride: width };
            return transpose(&source[start + slab.rows.start..], packed, layout);
        }
        for (row, packed) in slab.rows.zip(packed.chunks_exact_mut(width)) {
            let mut at = self.rows.at(start, row);
            if self.column_stride == 1 {
                copy_row(
                    source[at..at + columns].as_flattened(),
                    packed[..columns].as_flattened_mut(),
                );
                continue;
            }
            for element in &mut packed[..columns] {
                *element = source[at];
                at = at.wrapping_add_signed(self.column_stride);
            }
        }
    }

    /// Packs 16-bit floats. The slab is a whole panel.
    fn pack_halves(&self, source: &[u8], slab: Slab, packed: &mut [[u8; 2]]) {
        let (start, (columns, width)) = (self.corner(&slab), self.shape.panel(slab.panel));
        packed.fill([0; 2]);
        if self.narrows {
            const ROWS: usize = 64;
            let mut wide = vec![0.0; ROWS * width];
            for first in slab.rows.clone().step_by(ROWS) {
                let rows = first..slab.rows.end.min(first + ROWS);
                let wide = &mut wide[..rows.len() * width];
                let out = packed[first * width..][..wide.len()].as_flattened_mut();
                self.pack_slab(source, Slab { rows, ..slab }, wide);
                let simd = Simd::widest(Capabilities::all());
                cast(simd, DType::F32, self.dtype, bytemuck::cast_slice(wide), out);
            }
            return;
        }
        for (row, packed) in slab.rows.zip(packed.chunks_exact_mut(width)) {
            let (first, packed) = (self.rows.at(start, row), &mut packed[..columns.len()]);
            copy_run(source.as_chunks().0, first, self.column_stride, packed);
        }
    }

    /// Packs integers. The slab is a whole panel.
    fn pack_integers(&self, source: &[u8], slab: Slab, packed: &mut [i32]) {
        let (start, (columns, width)) = (self.corner(&slab), self.shape.panel(slab.panel));
        let flip = if self.dtype.is_signed() { 0 } else { 0x80 };
        packed.fill(0);
        let (words, rest) = packed.split_at_mut(self.shape.quads() * width);
        let (sums, headrooms) = rest.split_at_mut(width);
        for row in slab.rows {
            let first = self.rows.at(start, row);
            let targets = words[row / QUAD * width..][..columns.len()].iter_mut().zip(&mut *sums);
            let add = |((word, sum), byte): ((&mut i32, &mut i32), u8)| {
                *word |= i32::from(byte ^ flip) << (8 * (row % QUAD));
                *sum = sum.wrapping_add(((byte ^ flip) as i8).into());
            };
            if self.column_stride == 1 {
                targets.zip(source[first..][..columns.len()].iter().copied()).for_each(add);
            } else {
                let at = |column: isize| first.wrapping_add_signed(column * self.column_stride);
                targets.zip((0..).map(|column| source[at(column)])).for_each(add);
            }
        }
        let (headrooms, mut next) =
            (bytemuck::cast_slice_mut::<_, u8>(headrooms), Headroom::SINGLES);
        for (two, headroom) in words.chunks(2 * width).zip(headrooms).rev() {
            next = Headroom::of(&two[..width], &two[two.len() - width..], next);
            *headroom = next;
        }
    }

    /// The memory that packing `slab` will read, if that is in runs.
    pub(crate) fn runs(&self, source: &[u8], slab: Slab) -> Option<Runs> {
        let columns = self.shape.panel(slab.panel).0.len();
        self.runs_across(source, slab, columns)
    }

    /// The same for a whole matrix, if there is one of that number.
    pub(crate) fn matrix_runs(&self, source: &[u8], batch: usize) -> Option<Runs> {
        let slab =
            (batch < self.batches()).then_some(Slab { batch, panel: 0, rows: 0..self.shape.depth });
        self.runs_across(source, slab?, self.shape.columns)
    }

    fn runs_across(&self, source: &[u8], slab: Slab, columns: usize) -> Option<Runs> {
        let rows = self.rows.single()?;
        let (len, stride, count) = match self.is_transposed() {
            true => (slab.rows.len(), self.column_stride, columns),
            false if self.column_stride == 1 => (columns, rows.stride, slab.rows.len()),
            false => return None,
        };
        let (first, size) = (self.rows.at(self.corner(&slab), slab.rows.start), size_of::<f32>());
        let (start, stride) = (source[first * size..].as_ptr(), stride.wrapping_mul(size as isize));
        Some(Runs { start, bytes: len * size, stride, count })
    }

    pub(crate) fn pack_all(&self, source: &[u8], packed: &mut [f32]) {
        for (batch, packed) in (0..self.batches()).zip(packed.chunks_exact_mut(self.shape.words()))
        {
            self.pack(source, batch, packed);
        }
    }

    /// Packs them all, as a step of a run.
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (each, all) = (self.shape.count(), self.batches() * self.shape.count());
        let tasks = scheduler.tasks_for(result.len()).min(all);
        let result = Shared::new(bytemuck::cast_slice_mut::<_, f32>(result));
        scheduler.run(tasks, |task, _| {
            for (batch, panel) in share(all, tasks, task).map(|at| (at / each, at % each)) {
                let span = self.shape.span_in_batch(batch, panel..panel + 1);
                // SAFETY: each panel is in one task's share.
                self.pack_panel(source, batch, panel, unsafe {
                    result.slice(span.start, span.len())
                });
            }
        });
    }
}

/// Clears the subnormal floats of a panel, given as their bits, in the columns where they are as nothing.
fn flush(panel: &mut [i32], width: usize) {
    const ORDINARY: i32 = 1e-12f32.to_bits().cast_signed();
    let size = |bits: i32| bits & i32::MAX;
    let is_subnormal =
        |bits: i32| (1..f32::MIN_POSITIVE.to_bits().cast_signed()).contains(&size(bits));
    if !panel.iter().fold(false, |any, &bits| any | is_subnormal(bits)) {
        return;
    }
    for column in 0..width {
        if panel[column..].iter().step_by(width).any(|&bits| size(bits) >= ORDINARY) {
            let own = panel[column..].iter_mut().step_by(width);
            own.filter(|bits| is_subnormal(**bits)).for_each(|bits| *bits = 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_subnormal_weights_beside_ordinary_ones_are_flushed() {
        let mut rows = [[1e-39, 1e-39], [-1e-45, 0.0], [f32::MIN_POSITIVE, 1e-30], [-0.5, 0.0]];
        flush(bytemuck::cast_slice_mut(&mut rows), 2);
        assert_eq!(rows, [[0.0, 1e-39], [0.0, 0.0], [f32::MIN_POSITIVE, 1e-30], [-0.5, 0.0]]);
    }
}
