//! Fused elementwise work: a short program, run over a [strip](super::strip) of a matrix at a time.
//!
//! The running value stays in registers, so a chain of any length reads its operands and writes its
//! result just once. Products, convolutions and normalisations feed a chain with each block that
//! they finish; a bare chain is a map.

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use smallvec::SmallVec;

use super::epilogue::{Bounds, Epilogue};
use super::instruction::{Action, Instruction, Source, shortened};
use super::requantize::Requantize;
use super::strip::{PIECES, Place, Strips};
use super::target::{Block, Target};
use crate::kernels::{Lookup, Simd};
use crate::matrix::Matrix;

/// An epilogue goes down the rows, so fewer are left to the strips.
const LEAST_ROWS: usize = 3;

/// The block that a chain is fed, and the distance between its rows.
pub(crate) type Fed<'a> = (&'a [f32], usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Chain {
    code: Vec<Instruction>,
    /// Operands 1 and up.
    loads: Vec<(Matrix, DType)>,
    registers: usize,
    /// That of the result, which holds each value that the chain can give.
    dtype: DType,
    epilogue: Option<Epilogue>,
    requantize: Option<Requantize>,
}

impl Instruction {
    /// One whose `y` is what the chain is fed.
    pub(crate) fn with_fed(action: Action) -> Self {
        Self { source: Source::Floats, ..Self::new(action) }
    }

    /// One whose `y` is a matrix, which is added to `loads`.
    pub(crate) fn with_load(
        action: Action,
        load: (Matrix, DType),
        loads: &mut Vec<(Matrix, DType)>,
    ) -> Self {
        let source = match (load.1, load.0.columns.stride) {
            (DType::F32, 1) => Source::Floats,
            (DType::F32, 0) => Source::Repeated,
            (DType::U8, 1) => Source::Unsigned,
            (DType::I8, 1) => Source::Signed,
            (DType::Bool, 1) => Source::Flags,
            (DType::F16, 1) => Source::Halves,
            _ => Source::Other,
        };
        let index = loads.iter().position(|known| *known == load).unwrap_or_else(|| {
            loads.push(load);
            loads.len() - 1
        });
        Self { source, index: index as u16 + 1, ..Self::with_numbers(action, &[0.0, 1.0]) }
    }
}

impl Chain {
    /// `code` starts by setting its running value.
    pub(crate) fn new(code: Vec<Instruction>, loads: Vec<(Matrix, DType)>, dtype: DType) -> Self {
        let code = shortened(code);
        let saves = code.iter().filter(|step| step.action == Action::Save);
        let registers = saves.map(|step| usize::from(step.register) + 1).max().unwrap_or(0);
        let epilogue = Epilogue::of(&code).filter(|_| dtype == DType::F32);
        let requantize = Requantize::of(&code, &loads, dtype);
        Self { code, loads, registers, dtype, epilogue, requantize }
    }

    /// The same, for what is fed sums of integers. Their scales may be moved, where these are in
    /// slots that are `stored`, and so the same for any batch.
    pub(crate) fn of_integers(self, is_stored: impl Fn(usize) -> bool) -> Self {
        let is_stored = |index: u16| is_stored(self.loads[usize::from(index) - 1].0.slot);
        Self { requantize: self.requantize.map(|form| form.of_integers(is_stored)), ..self }
    }

    pub(crate) fn code(&self) -> &[Instruction] {
        &self.code
    }

    /// The factor, the bias, the residual and the bounds, if it has no other parts.
    pub(crate) fn linear_parts(&self) -> Option<([Option<&Matrix>; 3], Bounds)> {
        let (parts, bounds) = self.epilogue?.linear()?;
        Some((parts.map(|part| Some(&self.loads[usize::from(part?) - 1].0)), bounds))
    }

    /// The same work by a table, if it turns the adjacent bytes of one operand into bytes.
    pub(crate) fn as_lookup(&self, simd: Simd) -> Option<Lookup> {
        let [(matrix, dtype @ (DType::U8 | DType::I8))] = &self.loads[..] else { return None };
        if self.dtype.size() != 1 || !(Matrix { start: 0, ..matrix.clone() }).is_dense() {
            return None;
        }
        let (mut all, mut table) = (std::array::from_fn::<_, 256, _>(|at| at as u8), [[0; 16]; 16]);
        let out = Place::dense(table.as_mut_ptr().cast(), all.len(), self.dtype);
        let places = [out, Place::dense(all.as_mut_ptr(), all.len(), *dtype)];
        let registers = &mut vec![0.0; self.scratch_floats(simd)];
        // SAFETY: each place is a row of 256 adjacent bytes.
        simd.run(unsafe { Strips::new(&self.code, &places, registers, out, [1, all.len()]) });
        Some(Lookup { start: matrix.start, table })
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        (self.registers * PIECES * simd.lanes()).next_multiple_of(16)
    }

    /// Whether the result can go over the operand in `slot`, which is of its size. A strip is
    /// stored after its loads, so it is enough that each element is read only for its own place.
    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let mut own = self.loads.iter().filter(|(matrix, _)| matrix.slot == slot);
        own.all(|(matrix, dtype)| dtype.size() == self.dtype.size() && matrix.is_dense())
    }

    /// Computes and stores one block. An operand that is empty is read from `target`.
    ///
    /// # Safety
    ///
    /// No other thread may be working on an overlapping block of `target`.
    pub(crate) unsafe fn run(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        (fed, fed_stride): Fed<'_>,
        registers: &mut [f32],
        Block { mut rows, columns }: Block,
        target: &Target<'_>,
    ) {
        let first_row = rows.start;
        while !rows.is_empty() {
            // As many rows as are evenly spaced in every operand.
            let even = self.loads.iter().map(|(matrix, _)| matrix.even_rows(rows.start));
            let count = even.fold(rows.len(), usize::min);
            let block = Block { rows: rows.start..rows.start + count, columns: columns.clone() };
            let (size, extent) = (self.dtype.size(), [count, columns.len()]);
            let out = Place::dense(target.start(&block, size), target.columns, self.dtype);

            let mut places = SmallVec::<[Place; 8]>::new();
            places.push(match fed {
                [] => out,
                _ => {
                    let first = (rows.start - first_row) * fed_stride;
                    let strides = [fed_stride as isize, 1];
                    Place::within(bytemuck::cast_slice(fed), DType::F32, first, strides, extent)
                }
            });
            for (matrix, dtype) in &self.loads {
                let strides = [matrix.row_stride(), matrix.columns.stride];
                let first = matrix.at(rows.start, columns.start);
                places.push(match reads[matrix.slot] {
                    [] if dtype.size() == size => Place { dtype: *dtype, ..out },
                    bytes => Place::within(bytes, *dtype, first, strides, extent),
                });
            }
            // SAFETY: each place was seen to hold the extent, and the caller holds `out` alone.
            unsafe {
                match (&self.requantize, &self.epilogue) {
                    (Some(form), _) => simd.run(form.over(&places, out, extent)),
                    (_, Some(form)) if count >= LEAST_ROWS && columns.len() >= simd.lanes() => {
                        simd.run(form.over(&places, out, extent))
                    }
                    _ => simd.run(Strips::new(&self.code, &places, registers, out, extent)),
                }
            }
            rows.start += count;
        }
    }
}
