//! The product with weights of a few bits, as one with the floats that they stand for.

use serigraph_core::{DType, Tensor};

use super::Built;
use crate::{BinaryOp, Blocks, Builder, Op, SliceAxis, UnaryOp, Value};

/// The first `len` codes of `bits` bits along the last axis of `bytes`, as `float32`, whose
/// arithmetic is fast and here exact. A code that `is_signed` has its highest bit flipped.
pub fn unpacked(b: &mut Builder, bytes: Value, bits: usize, is_signed: bool, len: usize) -> Built {
    let (mut shape, levels) = (b.info(bytes)?.shape().to_vec(), f64::from(1 << bits));
    let bytes = b.reshape(bytes, &[&shape[..], &[1]].concat())?;
    let units = Vec::from_iter((0..8).step_by(bits).map(|shift| 0.5f32.powi(shift)));
    let (bytes, units) = (b.cast(bytes, DType::F32)?, b.constant(Tensor::new([8 / bits], units)?)?);
    let lowered = b.binary(BinaryOp::Mul, bytes, units)?;
    let mut codes = b.unary(UnaryOp::Floor, lowered)?;
    if is_signed {
        codes = b.with_scalar(BinaryOp::Add, codes, levels / 2.0)?;
    }
    let higher = b.with_scalar(BinaryOp::Mul, codes, levels.recip())?;
    let higher = b.unary(UnaryOp::Floor, higher)?;
    let higher = b.with_scalar(BinaryOp::Mul, higher, levels)?;
    let codes = b.binary(BinaryOp::Sub, codes, higher)?;
    let last = shape.len().saturating_sub(1);
    shape.last_mut().into_iter().for_each(|len| *len *= 8 / bits);
    let codes = b.reshape(codes, &shape)?;
    b.slice_axis(codes, last, SliceAxis::range(0, len))
}

pub(super) fn product(b: &mut Builder, x: &[Value], how: Blocks) -> Built {
    let (a, scales) = (b.widened(x[0])?, b.widened(x[2])?);
    let [columns, blocks] = [0, 1].map(|axis| b.graph().shape(scales)[axis]);
    let depth = match (how.is_transposed, how.by_depth) {
        (false, _) => b.graph().shape(a)[b.info(a)?.rank() - 1],
        (true, false) => blocks * how.size,
        (true, true) => b.graph().shape(x[1])[0],
    };
    let each = |b: &mut Builder, setting: Value| {
        let setting = b.reshape(setting, &[columns, blocks, 1])?;
        let spread = b.broadcast(setting, &[columns, blocks, how.size])?;
        let spread = b.reshape(spread, &[columns, blocks * how.size])?;
        let spread = b.slice_axis(spread, 1, SliceAxis::range(0, depth))?;
        b.cast_like(spread, a)
    };
    let len = if how.by_depth { columns } else { depth };
    let mut codes = unpacked(b, x[1], how.bits, how.is_signed, len)?;
    if how.by_depth {
        codes = b.transpose_matrices(codes)?;
    }
    let codes = b.cast_like(codes, a)?;
    let centered = match x.get(3) {
        None => b.with_scalar(BinaryOp::Sub, codes, f64::from(1 << (how.bits - 1)))?,
        Some(&zeros) => {
            let is_packed = b.info(zeros)?.dtype() == DType::U8;
            let zeros =
                if is_packed { unpacked(b, zeros, how.bits, false, blocks)? } else { zeros };
            let zeros = each(b, zeros)?;
            b.binary(BinaryOp::Sub, codes, zeros)?
        }
    };
    let scales = each(b, scales)?;
    let weights = b.binary(BinaryOp::Mul, centered, scales)?;
    let weights = if how.is_transposed { weights } else { b.transpose_matrices(weights)? };
    let product = b.push(Op::MatMul, &[a, weights])?;
    b.converted(product, b.info(x[0])?.dtype())
}
