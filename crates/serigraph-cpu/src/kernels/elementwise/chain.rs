//! Fused elementwise work: a short program, run over one small block of a matrix at a time.
//!
//! Each instruction is one vector loop over a block that sits in the first-level cache, so a
//! chain of any length reads its operands and writes its result just once. Matrix products and
//! normalisations hand each block that they finish to a chain; a bare chain is a map.

use std::cell::Cell;
use std::ops::Range;

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, Ln, Sigmoid, Tanh};
use serde::{Deserialize, Serialize};
use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, ReduceOp, UnaryOp};

use super::curves::{ERF_TAIL, TANH_TAIL, erf, gelu, gelu_slope};
use super::epilogue::{Epilogue, Finish};
use super::narrow::widen;
use crate::kernels::Simd;
use crate::kernels::matmul::tile::{TILE_ROWS, prefetch};
use crate::kernels::scheduler::Shared;
use crate::kernels::simd::{combine, load_or, store_up_to};
use crate::matrix::Matrix;

/// A block of floats. Booleans are 0 and 1. The kernel that feeds a chain fills register 0.
pub(crate) type Register = usize;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Instruction {
    /// Reads a block of a matrix of any element type, converting it.
    Load(Matrix, DType),
    Splat(f32),
    Unary(UnaryOp, Register),
    Binary(BinaryOp, Register, Register),
    Select(Register, Register, Register),
    IsNonZero(Register),
    GeluSlope(Register),
}

impl Instruction {
    pub(crate) fn has_unary(op: UnaryOp) -> bool {
        use UnaryOp::*;
        matches!(op, Not | Neg | Abs | Floor | Ceil | Round | Sqrt | Exp | Log | Sin | Cos)
            || matches!(op, Tanh | Sigmoid | Erf | Gelu | GeluTanh)
    }

    pub(crate) fn has_binary(op: BinaryOp) -> bool {
        use BinaryOp::*;
        matches!(
            op,
            Add | Sub | Mul | Div | Max | Min | And | Or | Xor | Equal | Less | LessOrEqual
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Chain {
    /// Each instruction, and the register that it writes.
    code: Vec<(Instruction, Register)>,
    registers: usize,
    result: Register,
    /// The result is stored as `bool`, not as `float32`.
    boolean: bool,
    /// The same, where it has a faster form.
    epilogue: Option<Box<Epilogue>>,
}

/// The start of a block of a matrix, and the distance between its rows.
pub(crate) type Rows = (*mut f32, usize);

/// The dense matrix that a chain's results go to.
pub(crate) struct Target<'a> {
    bytes: Shared<'a, u8>,
    columns: usize,
}

impl<'a> Target<'a> {
    pub(crate) fn new(result: &'a mut [u8], columns: usize) -> Self {
        Self { bytes: Shared::new(result), columns }
    }

    /// Where a block of floats starts, and the distance between its rows.
    pub(crate) fn corner(&self, Block { rows, columns }: &Block) -> Rows {
        assert!(columns.end <= self.columns);
        let (first, size) = (rows.start * self.columns + columns.start, size_of::<f32>());
        let len = (rows.len() - 1) * self.columns + columns.len();
        let corner = self.bytes.pointer(first * size, len * size).cast::<f32>();
        assert!(corner.is_aligned());
        (corner, self.columns)
    }

    /// Fetches a block of floats that is about to be stored.
    #[inline]
    pub(crate) fn prefetch(&self, Block { rows, columns }: &Block) {
        const LINE_FLOATS: usize = 16;
        let start = self.bytes.pointer(0, 0).cast::<f32>();
        for row in rows.clone() {
            for column in columns.clone().step_by(LINE_FLOATS) {
                prefetch(start.wrapping_add(row * self.columns + column).cast());
            }
        }
    }

    /// Some columns of a row. Until they are stored, they hold any operand that they go over.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements while the slice is alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches that the slice is unique")]
    pub(crate) unsafe fn floats(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        let (first, size) = (row * self.columns + columns.start, size_of::<f32>());
        // SAFETY: the caller's promise.
        bytemuck::cast_slice_mut(unsafe { self.bytes.slice(first * size, columns.len() * size) })
    }
}

/// Part of the target. In a register, its rows are padded to whole vectors.
#[derive(Clone)]
pub(crate) struct Block {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

/// The floats in a register: one tile of a matrix product.
pub(crate) fn register_floats(simd: Simd) -> usize {
    TILE_ROWS * simd.tile_columns()
}

impl Chain {
    pub(crate) fn new(code: Vec<(Instruction, Register)>, result: Register, boolean: bool) -> Self {
        let registers = 1 + code.iter().map(|&(_, register)| register).max().unwrap_or(0);
        let epilogue = Epilogue::of(&code, result).filter(|_| !boolean).map(Box::new);
        Self { code, registers, result, boolean, epilogue }
    }

    pub(crate) fn code(&self) -> &[(Instruction, Register)] {
        &self.code
    }

    pub(crate) fn epilogue(&self) -> Option<&Epilogue> {
        self.epilogue.as_deref()
    }

    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.registers * register_floats(simd)
    }

    /// Whether the result can go over the operand in `slot`, which is of its size. A block is
    /// stored after its loads, so it is enough that each element is read only for its own place.
    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        let elsewhere = |(instruction, _): &(Instruction, _)| match instruction {
            Instruction::Load(matrix, dtype) if matrix.slot == slot => {
                *dtype != DType::F32 || !matrix.is_dense()
            }
            _ => false,
        };
        !self.boolean && !self.code.iter().any(elsewhere)
    }

    /// As [`run`](Self::run), for a block that is in `values` and not in register 0. A single row
    /// may be longer than a register.
    ///
    /// # Safety
    ///
    /// As for `run`.
    #[inline]
    pub(crate) unsafe fn run_on(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        values: &[f32],
        registers: &mut [f32],
        block: Block,
        target: &Target<'_>,
    ) {
        if let Some(epilogue) = &self.epilogue {
            return simd.run(Finish { epilogue, reads, values, block, target });
        }
        let piece = register_floats(simd);
        for (first, values) in block.columns.clone().step_by(piece).zip(values.chunks(piece)) {
            registers[..values.len()].copy_from_slice(values);
            let columns = first..block.columns.end.min(first + piece);
            let block = Block { rows: block.rows.clone(), columns };
            // SAFETY: this is part of the caller's block.
            unsafe { self.run(simd, reads, registers, block, target) };
        }
    }

    /// Computes and stores one block. An operand that is empty is read from `target`.
    ///
    /// # Safety
    ///
    /// No other thread may be working on an overlapping block of `target`.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        simd: Simd,
        reads: &[&[u8]],
        registers: &mut [f32],
        block: Block,
        target: &Target<'_>,
    ) {
        assert!(block.columns.end <= target.columns);
        if let Some(epilogue) = &self.epilogue {
            return simd.run(Finish { epilogue, reads, values: registers, block, target });
        }
        let registers = Cell::from_mut(registers).as_slice_of_cells();
        let (stride, width) = (register_floats(simd), simd.padded(block.columns.len()));
        simd.run(Evaluation { chain: self, reads, registers, stride, width, block, target });
    }
}

struct Evaluation<'a> {
    chain: &'a Chain,
    reads: &'a [&'a [u8]],
    /// Cells, since an instruction may write the register that it reads.
    registers: &'a [Cell<f32>],
    stride: usize,
    width: usize,
    block: Block,
    target: &'a Target<'a>,
}

#[inline(always)]
fn get<I: Isa>(isa: I, cells: &[Cell<f32>]) -> I::F32 {
    assert!(cells.len() >= isa.f32().len());
    // SAFETY: a cell has the layout of its float, and there is a whole vector of them.
    unsafe { isa.f32().load_ptr(cells.as_ptr().cast()) }
}

#[inline(always)]
fn set<I: Isa>(isa: I, cells: &[Cell<f32>], vector: I::F32) {
    assert!(cells.len() >= isa.f32().len());
    // SAFETY: as in `get`, and cells may be written through a shared reference.
    unsafe { isa.f32().store_ptr(vector, cells.as_ptr().cast::<f32>().cast_mut()) }
}

#[inline(always)]
fn fill<I: Isa>(isa: I, cells: &[Cell<f32>], number: f32) {
    for cells in cells.chunks_exact(isa.f32().len()) {
        set(isa, cells, isa.f32().splat(number));
    }
}

/// Sets each vector of `$out` to `$value`, with each `$name` bound to that vector of its register.
macro_rules! each_vector {
    ($isa:ident, $out:ident, |$($name:ident),*| $value:expr) => {{
        let lanes = $isa.f32().len();
        $(let mut $name = $name.chunks_exact(lanes);)*
        for out in $out.chunks_exact(lanes) {
            $(let Some($name) = $name.next() else { break };
            let $name = get($isa, $name);)*
            set($isa, out, $value);
        }
    }};
}

/// As `each_vector`, for a curve that takes an array of vectors in step.
macro_rules! in_step {
    ($isa:ident, $out:ident, |$x:ident| $curve:expr) => {{
        const STEP: usize = 4;
        let lanes = $isa.f32().len();
        let whole = $out.len() - $out.len() % (STEP * lanes);
        let (out, rest, $x) = (&$out[..whole], &$out[whole..], $x);
        for (out, cells) in out.chunks_exact(STEP * lanes).zip($x.chunks_exact(STEP * lanes)) {
            let mut $x = [$isa.f32().zero(); STEP];
            for (at, vector) in $x.iter_mut().enumerate() {
                *vector = get($isa, &cells[at * lanes..]);
            }
            for (at, vector) in $curve.into_iter().enumerate() {
                set($isa, &out[at * lanes..], vector);
            }
        }
        let $x = &$x[whole..];
        each_vector!($isa, rest, |$x| {
            let $x = [$x];
            $curve[0]
        });
    }};
}

impl SimdOp for Evaluation<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        for (instruction, out) in &self.chain.code {
            let out = self.register(*out);
            match *instruction {
                Instruction::Load(ref matrix, dtype) => self.load(isa, matrix, dtype, out),
                Instruction::Splat(number) => fill(isa, out, number),
                Instruction::Unary(op, x) => unary(isa, op, self.register(x), out),
                Instruction::Binary(op, a, b) => {
                    binary(isa, op, self.register(a), self.register(b), out)
                }
                Instruction::Select(condition, a, b) => {
                    let (condition, a, b) =
                        (self.register(condition), self.register(a), self.register(b));
                    each_vector!(isa, out, |condition, a, b| ops.select(
                        b,
                        a,
                        ops.eq(condition, ops.zero())
                    ));
                }
                Instruction::GeluSlope(x) => {
                    let x = self.register(x);
                    in_step!(isa, out, |x| gelu_slope(isa, x));
                }
                Instruction::IsNonZero(x) => {
                    let x = self.register(x);
                    each_vector!(isa, out, |x| ops.select(
                        ops.zero(),
                        ops.one(),
                        ops.eq(x, ops.zero())
                    ));
                }
            }
        }
        self.store(isa, self.register(self.chain.result));
    }
}

impl<'a> Evaluation<'a> {
    #[inline(always)]
    fn register(&self, register: Register) -> &'a [Cell<f32>] {
        &self.registers[register * self.stride..][..self.block.rows.len() * self.width]
    }

    #[inline(always)]
    fn load<I: Isa>(&self, isa: I, matrix: &Matrix, dtype: DType, out: &[Cell<f32>]) {
        let (ops, bytes) = (isa.f32(), self.reads[matrix.slot]);
        let (stride, len) = (matrix.columns.stride, self.block.columns.len());
        let is_float = dtype == DType::F32 && !bytes.is_empty();
        let floats: &[f32] = if is_float { bytemuck::cast_slice(bytes) } else { &[] };
        let mut rest = out;
        for row in self.block.rows.clone() {
            let out;
            (out, rest) = rest.split_at(self.width);
            let first = matrix.at(row, self.block.columns.start);
            let at = |column: usize| first.wrapping_add_signed(column as isize * stride);
            match (dtype, stride) {
                (DType::F32, 1) => {
                    let source = match bytes {
                        // SAFETY: the caller of `Chain::run` holds this block alone, and it is
                        // stored only after its loads.
                        [] => unsafe { &*self.target.floats(row, self.block.columns.clone()) },
                        _ => &floats[first..][..len],
                    };
                    for (out, source) in out.chunks_exact(ops.len()).zip(source.chunks(ops.len())) {
                        set(isa, out, load_or(isa, source, 0.0));
                    }
                }
                (DType::F32, 0) => fill(isa, out, floats[first]),
                (DType::F32, _) => (0..len).for_each(|column| out[column].set(floats[at(column)])),
                (DType::F16 | DType::BF16, 1) => {
                    let out = out[..len].as_ptr().cast::<f32>().cast_mut();
                    // SAFETY: cells have the layout of their floats, and nothing else uses these
                    // until the slice is gone.
                    widen(dtype, bytes, first, unsafe { std::slice::from_raw_parts_mut(out, len) });
                }
                (DType::Bool, 1) => {
                    let flags = &bytes[first..][..len];
                    out.iter().zip(flags).for_each(|(out, &x)| out.set(x.min(1).into()))
                }
                (DType::Bool, _) => {
                    (0..len).for_each(|column| out[column].set(bytes[at(column)].min(1).into()))
                }
                (DType::U8, 1) => {
                    out.iter().zip(&bytes[first..][..len]).for_each(|(out, &x)| out.set(x.into()))
                }
                (DType::I8, 1) => {
                    let integers: &[i8] = bytemuck::cast_slice(&bytes[first..][..len]);
                    out.iter().zip(integers).for_each(|(out, &x)| out.set(x.into()))
                }
                (DType::I32, 1) => {
                    let integers = bytes.as_chunks().0[first..][..len].iter().copied();
                    out.iter()
                        .zip(integers)
                        .for_each(|(out, x)| out.set(i32::from_ne_bytes(x) as f32))
                }
                _ => (0..len).for_each(|column| {
                    out[column].set(match Scalar::read(dtype, bytes, at(column)) {
                        Scalar::Int(int) => int as f32,
                        Scalar::Float(float) => float as f32,
                    });
                }),
            }
        }
    }

    #[inline(always)]
    fn store<I: Isa>(&self, isa: I, mut register: &[Cell<f32>]) {
        let (lanes, Block { rows, columns }) = (isa.f32().len(), self.block.clone());
        let size = if self.chain.boolean { 1 } else { size_of::<f32>() };
        for row in rows {
            let values;
            (values, register) = register.split_at(self.width);
            let first = row * self.target.columns + columns.start;
            // SAFETY: this is one row of the block, which the caller of `Chain::run` holds alone.
            let out = unsafe { self.target.bytes.slice(first * size, columns.len() * size) };
            if self.chain.boolean {
                out.iter_mut()
                    .zip(values)
                    .for_each(|(out, value)| *out = (value.get() != 0.0).into());
                continue;
            }
            for (out, values) in
                bytemuck::cast_slice_mut(out).chunks_mut(lanes).zip(values.chunks_exact(lanes))
            {
                store_up_to(isa, get(isa, values), out);
            }
        }
    }
}

#[inline(always)]
fn unary<I: Isa>(isa: I, op: UnaryOp, x: &[Cell<f32>], out: &[Cell<f32>]) {
    let ops = isa.f32();
    macro_rules! each_float {
        ($function:path) => {
            // A whole vector is read first, or the loop is scalar wherever `out` may be `x`.
            each_vector!(isa, out, |x| {
                let mut lanes = rten_simd::Simd::to_array(x);
                (0..ops.len()).for_each(|at| lanes[at] = $function(lanes[at]));
                ops.load(lanes.as_ref())
            })
        };
    }
    match op {
        UnaryOp::Not => each_vector!(isa, out, |x| ops.sub(ops.one(), x)),
        UnaryOp::Neg => each_vector!(isa, out, |x| ops.xor(x, ops.splat(-0.0))),
        UnaryOp::Abs => each_vector!(isa, out, |x| ops.and(x, ops.not(ops.splat(-0.0)))),
        UnaryOp::Round => each_vector!(isa, out, |x| ops.round_ties_even(x)),
        UnaryOp::Exp => each_vector!(isa, out, |x| Exp {}.eval(isa, x)),
        UnaryOp::Log => each_vector!(isa, out, |x| Ln {}.eval(isa, x)),
        // The library's gives zero the wrong sign.
        UnaryOp::Tanh => {
            each_vector!(isa, out, |x| ops.select(x, Tanh {}.eval(isa, x), ops.eq(x, ops.zero())))
        }
        UnaryOp::Sigmoid => each_vector!(isa, out, |x| Sigmoid {}.eval(isa, x)),
        UnaryOp::Erf => each_vector!(isa, out, |x| erf(isa, x)),
        UnaryOp::Gelu => in_step!(isa, out, |x| gelu(isa, x, &ERF_TAIL)),
        UnaryOp::GeluTanh => in_step!(isa, out, |x| gelu(isa, x, &TANH_TAIL)),
        UnaryOp::Floor => each_float!(f32::floor),
        UnaryOp::Ceil => each_float!(f32::ceil),
        UnaryOp::Sqrt => each_float!(f32::sqrt),
        UnaryOp::Sin => each_float!(f32::sin),
        UnaryOp::Cos => each_float!(f32::cos),
        _ => unreachable!("lowering asks `has_unary` first"),
    }
}

#[inline(always)]
fn binary<I: Isa>(isa: I, op: BinaryOp, a: &[Cell<f32>], b: &[Cell<f32>], out: &[Cell<f32>]) {
    let ops = isa.f32();
    let (yes, no) = (ops.one(), ops.zero());
    match op {
        BinaryOp::Add => each_vector!(isa, out, |a, b| ops.add(a, b)),
        BinaryOp::Sub => each_vector!(isa, out, |a, b| ops.sub(a, b)),
        BinaryOp::Mul => each_vector!(isa, out, |a, b| ops.mul(a, b)),
        BinaryOp::Div => each_vector!(isa, out, |a, b| ops.div(a, b)),
        BinaryOp::Max => each_vector!(isa, out, |a, b| combine(isa, ReduceOp::Max, a, b)),
        BinaryOp::Min => each_vector!(isa, out, |a, b| combine(isa, ReduceOp::Min, a, b)),
        BinaryOp::And => each_vector!(isa, out, |a, b| ops.and(a, b)),
        BinaryOp::Or => each_vector!(isa, out, |a, b| ops.or(a, b)),
        BinaryOp::Xor => each_vector!(isa, out, |a, b| ops.xor(a, b)),
        BinaryOp::Equal => each_vector!(isa, out, |a, b| ops.select(yes, no, ops.eq(a, b))),
        BinaryOp::Less => each_vector!(isa, out, |a, b| ops.select(yes, no, ops.lt(a, b))),
        BinaryOp::LessOrEqual => each_vector!(isa, out, |a, b| ops.select(yes, no, ops.le(a, b))),
        _ => unreachable!("lowering asks `has_binary` first"),
    }
}
