//! The whole forms: primitives that are compositions of the others, but that a kernel wants whole.
//!
//! Each has one expansion here, which is its definition, what its kernels are tested against, and
//! what [`expand`](super::passes::expand()) gives a backend that has no such kernel.

mod attention;
mod blocks;
mod cached;
mod filters;
mod fourier;
mod gelu;
mod lines;
mod pooling;
mod quantized;
mod recurrent;
mod trees;

pub use blocks::unpacked;
pub use fourier::HAIR;
pub use pooling::WindowTable;
pub use quantized::{EXACT_DEPTH, INT32_DEPTH};
use serigraph_core::{Scalar, TensorInfo};
pub use trees::outcome;

use crate::{Builder, Graph, GraphError, Op, Value};

type Built = Result<Value, GraphError>;

/// Unrolling stops here, well below exhausting memory.
const MAX_NODES: usize = 1 << 19;

/// Refuses to unroll `steps` more steps of `each` nodes.
pub(crate) fn check_room(b: &Builder, steps: usize, each: usize) -> Result<(), GraphError> {
    if steps.saturating_mul(each).saturating_add(b.graph().nodes().len()) > MAX_NODES {
        return Err(GraphError::TooManyNodes {
            node: b.origin().name.to_string(),
            limit: MAX_NODES,
        });
    }
    Ok(())
}

/// Adds the expansion of `op`, if it is a whole form. The operands `x` must obey its shape rule.
///
/// The softmax within an attention stays whole if `keeps_softmax`.
pub(crate) fn expand(
    b: &mut Builder,
    op: &Op,
    x: &[Value],
    keeps_softmax: bool,
) -> Result<Option<Value>, GraphError> {
    let attention = |scale, guarded| attention::Attention { scale, guarded, keeps_softmax };
    let value = match *op {
        Op::Softmax { axis, log } => lines::softmax(b, x[0], axis, log),
        Op::Normalize { axis, epsilon, centered } => {
            lines::normalize(b, x[0], axis, epsilon.0, centered)
        }
        Op::Attention { scale, guarded } | Op::MaskedAttention { scale, guarded } => {
            attention(scale.0, guarded).result(b, x)
        }
        Op::Fourier { len, inverse, one_sided } => {
            fourier::transform(b, x[0], len, inverse, one_sided)
        }
        Op::QuantizedConv { ref windows, groups, dtype } => {
            quantized::convolution(b, x, (windows, groups), dtype)
        }
        Op::AttentionGradient { scale, guarded, of } => {
            attention(scale.0, guarded).gradient(b, x, of)
        }
        Op::BlockMatMul(how) => blocks::product(b, x, how),
        Op::CachedAttention(how) => cached::attention(b, x, how, keeps_softmax),
        Op::QuantizedMatMul(dtype) => quantized::product(b, x, dtype),
        Op::Quantize => quantized::nearest(b, x[0], x[1], x[2]),
        Op::QuantizationScale => quantized::scale(b, x[0], x[1]),
        Op::QuantizationZero => quantized::zero_point(b, x[0], x[1]),
        Op::FilterGradient { ref windows, groups } => {
            filters::gradient(b, x[0], x[1], windows, groups)
        }
        Op::MaxPoolGradient { ref windows } => pooling::gradient(b, x[0], x[1], windows),
        Op::GeluSlope => gelu::slope(b, x[0]),
        Op::Recurrent { cell, ref reversed } => recurrent::layer(b, x, cell, reversed),
        Op::TreeEnsemble { op, targets, depth } => trees::votes(b, x, op, targets, depth),
        _ => return Ok(None),
    };
    value.map(Some)
}

/// `op` as a graph of plain primitives, whose inputs are operands that obey its shape rule.
pub(crate) fn expansion(op: &Op, operands: &[&TensorInfo]) -> Result<Graph, GraphError> {
    let mut b = Builder::new();
    let inputs =
        operands.iter().enumerate().map(|(at, &info)| b.input(format!("x{at}"), info.clone()));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let result = match expand(&mut b, op, &inputs, false)? {
        Some(result) => result,
        None => b.push(op.clone(), &inputs)?,
    };
    b.output("result", result)?;
    Ok(b.finish())
}

/// Zeros of `like`'s type.
fn zeros(b: &mut Builder, like: Value, shape: &[usize]) -> Built {
    let zero = b.scalar(b.info(like)?.dtype(), Scalar::Float(0.0))?;
    b.broadcast(zero, shape)
}
