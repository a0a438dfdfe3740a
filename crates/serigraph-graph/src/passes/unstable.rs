//! Spells out softmax and normalisation in the forms that save a pass and lose range or digits.

use super::expand;
use super::rewrite::{one, rewrite};
use crate::{BinaryOp, Graph, GraphError, Op, Primitive, ReduceOp, UnaryOp};

/// Makes each softmax, also that of an attention, exponentiate its scores as they are.
pub fn softmax_without_maximum(graph: &Graph) -> Result<Graph, GraphError> {
    rewrite(
        &expand(graph, &|kind| !matches!(kind, Primitive::Attention | Primitive::MaskedAttention))?,
        |new, node| {
            let Op::Softmax { axis, log } = node.op else { return new.keep(node) };
            let (x, b) = (new.get(node.inputs[0]), &mut new.builder);
            let wide = b.widened(x)?;
            let powers = b.unary(UnaryOp::Exp, wide)?;
            let sum = b.reduce(ReduceOp::Sum, powers, &[axis])?;
            let shares = if log {
                let log_sum = b.unary(UnaryOp::Log, sum)?;
                b.binary(BinaryOp::Sub, wide, log_sum)?
            } else {
                b.binary(BinaryOp::Div, powers, sum)?
            };
            one(b.cast_like(shares, x)?)
        },
    )
}

/// Takes each variance as the mean of the squares, less the square of the mean.
pub fn variance_in_one_pass(graph: &Graph) -> Result<Graph, GraphError> {
    rewrite(graph, |new, node| {
        let Op::Normalize { axis, epsilon, centered: true } = node.op else {
            return new.keep(node);
        };
        let (x, b) = (new.get(node.inputs[0]), &mut new.builder);
        let (axes, wide) = (Vec::from_iter(axis..b.info(x)?.rank()), b.widened(x)?);
        let squares = b.binary(BinaryOp::Mul, wide, wide)?;
        let (mean, mean_square) = (b.mean(wide, &axes)?, b.mean(squares, &axes)?);
        let squared_mean = b.binary(BinaryOp::Mul, mean, mean)?;
        let difference = b.binary(BinaryOp::Sub, mean_square, squared_mean)?;
        // Rounding can leave it below zero.
        let variance = b.with_scalar(BinaryOp::Max, difference, 0.0)?;
        let padded = b.with_scalar(BinaryOp::Add, variance, epsilon.0)?;
        let root = b.unary(UnaryOp::Sqrt, padded)?;
        let deviation = b.binary(BinaryOp::Sub, wide, mean)?;
        let normalized = b.binary(BinaryOp::Div, deviation, root)?;
        one(b.cast_like(normalized, x)?)
    })
}
