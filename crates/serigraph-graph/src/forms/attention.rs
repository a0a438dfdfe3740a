//! Attention and its gradients. They are spelled out in `float32` for 16-bit floats.

use serigraph_core::Scalar;

use super::{Built, lines};
use crate::{AttentionOperand, BinaryOp, Builder, GraphError, Op, UnaryOp, Value};

pub(super) struct Attention {
    pub(super) scale: f64,
    pub(super) guarded: bool,
    pub(super) keeps_softmax: bool,
}

fn widened(b: &mut Builder, operands: &[Value]) -> Result<Vec<Value>, GraphError> {
    operands.iter().map(|&x| b.widened(x)).collect()
}

impl Attention {
    /// How much of each key's value each query takes. `masks` has the mask, if there is one, and
    /// then perhaps what it hides.
    fn shares(&self, b: &mut Builder, q: Value, k: Value, masks: &[Value]) -> Built {
        let keys = b.transpose_matrices(k)?;
        let product = b.push(Op::MatMul, &[q, keys])?;
        let mut scores = b.with_scalar(BinaryOp::Mul, product, self.scale)?;
        if let Some(&mask) = masks.first() {
            scores = b.binary(BinaryOp::Add, scores, mask)?;
        }
        if let &[mask, hidden] = masks {
            scores = b.push(Op::Select, &[hidden, mask, scores])?;
        }
        let axis = b.info(scores)?.rank() - 1;
        let shares = match self.keeps_softmax {
            true => b.push(Op::Softmax { axis, log: false }, &[scores])?,
            false => lines::softmax(b, scores, axis, false)?,
        };
        if !self.guarded {
            return Ok(shares);
        }
        let is_number = b.binary(BinaryOp::Equal, shares, shares)?;
        let is_nan = b.unary(UnaryOp::Not, is_number)?;
        let zero = b.scalar(b.info(shares)?.dtype(), Scalar::Float(0.0))?;
        b.elementwise(Op::Select, &[is_nan, zero, shares])
    }

    pub(super) fn result(&self, b: &mut Builder, operands: &[Value]) -> Built {
        let x = widened(b, operands)?;
        let shares = self.shares(b, x[0], x[1], &x[3..])?;
        let mixed = b.push(Op::MatMul, &[shares, x[2]])?;
        b.converted(mixed, b.info(operands[0])?.dtype())
    }

    /// Simplifying merges what the gradients of one attention have in common.
    pub(super) fn gradient(
        &self,
        b: &mut Builder,
        operands: &[Value],
        of: AttentionOperand,
    ) -> Built {
        let x = widened(b, operands)?;
        let (q, k, v, dy, expected) = (x[0], x[1], x[2], x[3], x[4]);
        let shares = self.shares(b, q, k, &x[5..])?;
        let gradient = if of == AttentionOperand::Values {
            let shares = b.transpose_matrices(shares)?;
            b.push(Op::MatMul, &[shares, dy])?
        } else {
            let values = b.transpose_matrices(v)?;
            let gains = b.push(Op::MatMul, &[dy, values])?;
            let excess = b.binary(BinaryOp::Sub, gains, expected)?;
            let slopes = b.binary(BinaryOp::Mul, shares, excess)?;
            let factors = match of {
                AttentionOperand::Queries => [slopes, k],
                _ => [b.transpose_matrices(slopes)?, q],
            };
            let product = b.push(Op::MatMul, &factors)?;
            b.with_scalar(BinaryOp::Mul, product, self.scale)?
        };
        b.converted(gradient, b.info(operands[0])?.dtype())
    }
}
