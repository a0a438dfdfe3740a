//! The usual end of a product or a normalisation, computed in one pass with nothing stored between.
//!
//! It is a short cut for a [`Chain`](crate::kernels::Chain) of this form, with every part optional:
//! `activation(min(max(x · factor + bias + residual, floor), ceiling))`.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_graph::{BinaryOp, UnaryOp};

use super::chain::{Block, Instruction, Register, Rows, Target};
use super::curves::{ERF_TAIL, TANH_TAIL, gelu, silu};
use crate::kernels::simd::{load_or, store_up_to};
use crate::matrix::Matrix;

/// A floor and a ceiling.
pub(crate) type Bounds = [Option<f32>; 2];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Epilogue {
    /// The factor and the two terms, each of `float32` with adjacent columns and even rows.
    operands: [Option<Matrix>; 3],
    floor: Option<f32>,
    ceiling: Option<f32>,
    /// A GELU, or the `Sigmoid` that gates `x`.
    activation: Option<UnaryOp>,
}

/// The distance between rows, if they are evenly spaced and do not go backwards.
fn row_stride(matrix: &Matrix) -> Option<usize> {
    matrix.rows.single()?.stride.try_into().ok()
}

impl Epilogue {
    /// The same as `code`, whose `x` is in register 0, if it has the form.
    pub(crate) fn of(code: &[(Instruction, Register)], result: Register) -> Option<Self> {
        let (mut epilogue, mut x, mut next_part) = (Self::default(), 0, 0);
        let mut operand: Option<(&Instruction, Register)> = None;
        for (instruction, out) in code {
            let part = match (instruction, operand.take()) {
                (
                    Instruction::Load(..)
                    | Instruction::Splat(_)
                    | Instruction::Unary(UnaryOp::Sigmoid, _),
                    None,
                ) if *out != x => {
                    operand = Some((instruction, *out));
                    continue;
                }
                (
                    &Instruction::Binary(op, a, b),
                    Some((Instruction::Load(matrix, DType::F32), y)),
                ) if matrix.columns.stride == 1
                    && row_stride(matrix).is_some()
                    && ([a, b] == [x, y] || [a, b] == [y, x]) =>
                {
                    let part = match op {
                        BinaryOp::Mul => 0,
                        BinaryOp::Add => next_part.clamp(1, 2),
                        _ => return None,
                    };
                    epilogue.operands[part] = Some(matrix.clone());
                    part
                }
                (&Instruction::Binary(op, a, b), Some((&Instruction::Splat(bound), y)))
                    if [a, b] == [x, y] && !bound.is_nan() =>
                {
                    let (part, place) = match op {
                        BinaryOp::Max => (3, &mut epilogue.floor),
                        BinaryOp::Min => (4, &mut epilogue.ceiling),
                        _ => return None,
                    };
                    *place = Some(bound);
                    part
                }
                (&Instruction::Unary(op @ (UnaryOp::Gelu | UnaryOp::GeluTanh), a), None)
                    if a == x =>
                {
                    epilogue.activation = Some(op);
                    5
                }
                (
                    &Instruction::Binary(BinaryOp::Mul, a, b),
                    Some((&Instruction::Unary(gate, gated), y)),
                ) if gated == x && ([a, b] == [x, y] || [a, b] == [y, x]) => {
                    epilogue.activation = Some(gate);
                    5
                }
                _ => return None,
            };
            if part < next_part {
                return None;
            }
            (x, next_part) = (*out, part + 1);
        }
        (operand.is_none() && x == result).then_some(epilogue)
    }

    /// The operands and the bounds, unless it has an activation.
    pub(crate) fn linear_parts(&self) -> Option<(&[Option<Matrix>; 3], Bounds)> {
        self.activation.is_none().then_some((&self.operands, [self.floor, self.ceiling]))
    }
}

/// Finishes and stores one block, which its maker must hold alone.
pub(crate) struct Finish<'a> {
    pub(crate) epilogue: &'a Epilogue,
    pub(crate) reads: &'a [&'a [u8]],
    /// The block's `x`, with its rows padded to whole vectors.
    pub(crate) values: &'a [f32],
    pub(crate) block: Block,
    pub(crate) target: &'a Target<'a>,
}

/// One row of a block: where its `x`, its operands and its result start. An operand may be the result.
struct Row {
    x: *const f32,
    operands: [Option<*mut f32>; 3],
    out: *mut f32,
}

impl SimdOp for Finish<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (lanes, Block { rows, columns }) = (isa.f32().len(), self.block.clone());
        let (len, width) = (columns.len(), columns.len().next_multiple_of(lanes));
        let [factor, bias, residual] = &self.epilogue.operands;
        let (values, out) = (&self.values[..rows.len() * width], self.target.corner(&self.block));
        let operands =
            [self.operand(factor, out), self.operand(bias, out), self.operand(residual, out)];
        for number in 0..rows.len() {
            let at = |(start, stride): Rows| start.wrapping_add(number * stride);
            let row = Row {
                x: values[number * width..].as_ptr(),
                operands: [operands[0].map(at), operands[1].map(at), operands[2].map(at)],
                out: at(out),
            };
            let mut at = 0;
            // SAFETY: each pointer starts a row of a block that was seen to lie in its buffer.
            unsafe {
                while at + 4 * lanes <= len {
                    self.strip::<I, 4>(isa, &row, at..at + 4 * lanes);
                    at += 4 * lanes;
                }
                if at + 2 * lanes <= len {
                    self.strip::<I, 2>(isa, &row, at..at + 2 * lanes);
                    at += 2 * lanes;
                }
                while at < len {
                    self.strip::<I, 1>(isa, &row, at..len.min(at + lanes));
                    at += lanes;
                }
            }
        }
    }
}

impl Finish<'_> {
    /// The block of an operand, which is only read. One that is empty lies in the target, at `out`.
    #[inline(always)]
    fn operand(&self, matrix: &Option<Matrix>, out: Rows) -> Option<Rows> {
        let (matrix, Block { rows, columns }) = (matrix.as_ref()?, &self.block);
        let floats: &[f32] = match self.reads[matrix.slot] {
            [] => return Some(out),
            bytes => bytemuck::cast_slice(bytes),
        };
        let stride = row_stride(matrix).expect("an epilogue has no other operands");
        let block = &floats[matrix.start + rows.start * stride + columns.start..];
        Some((block[..(rows.len() - 1) * stride + columns.len()].as_ptr().cast_mut(), stride))
    }

    /// # Safety
    ///
    /// `row` must reach to the end of `columns`, which are `N` vectors, or part of a single one.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    unsafe fn strip<I: Isa, const N: usize>(&self, isa: I, row: &Row, columns: Range<usize>) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let len = if N == 1 { columns.len() } else { lanes };
        let mut x = [ops.zero(); N];
        macro_rules! each {
            (|$i:ident| $value:expr) => {
                for $i in 0..N {
                    x[$i] = $value;
                }
            };
        }
        macro_rules! load {
            ($start:expr, $i:ident) => {{
                // SAFETY: the caller's promise.
                let floats = unsafe {
                    std::slice::from_raw_parts($start.add(columns.start + $i * lanes), len)
                };
                load_or(isa, floats, 0.0)
            }};
        }
        each!(|i| load!(row.x, i));
        if let Some(factor) = row.operands[0] {
            each!(|i| ops.mul(x[i], load!(factor, i)));
        }
        if let Some(bias) = row.operands[1] {
            each!(|i| ops.add(x[i], load!(bias, i)));
        }
        if let Some(residual) = row.operands[2] {
            each!(|i| ops.add(x[i], load!(residual, i)));
        }
        // A NaN fails both comparisons, and stays.
        if let Some(floor) = self.epilogue.floor {
            each!(|i| ops.select(ops.splat(floor), x[i], ops.lt(x[i], ops.splat(floor))));
        }
        if let Some(ceiling) = self.epilogue.ceiling {
            each!(|i| ops.select(ops.splat(ceiling), x[i], ops.gt(x[i], ops.splat(ceiling))));
        }
        x = match self.epilogue.activation {
            None => x,
            Some(UnaryOp::Sigmoid) => silu(isa, x),
            Some(op) => gelu(isa, x, if op == UnaryOp::Gelu { &ERF_TAIL } else { &TANH_TAIL }),
        };
        for i in 0..N {
            // SAFETY: as above, and the operands have been read.
            let out = unsafe {
                std::slice::from_raw_parts_mut(row.out.add(columns.start + i * lanes), len)
            };
            store_up_to(isa, x[i], out);
        }
    }
}
