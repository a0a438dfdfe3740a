//! The fusions that ONNX Runtime's optimizers and model builders leave in models.

mod attention;
mod grouped;
mod norms;
mod products;
mod quantized;

use serigraph_graph::{BinaryOp, UnaryOp, Value};

pub(super) use self::quantized::TABLE as QUANTIZED;
use super::{Results, Table, as_standard, map, one};
use crate::error::Refusal;
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("Attention", attention::projected),
    ("MultiHeadAttention", attention::multi_head),
    ("GroupQueryAttention", grouped::attention),
    ("RotaryEmbedding", grouped::rotary_embedding),
    ("GatherBlockQuantized", super::blocks::gather),
    ("QAttention", attention::quantized),
    ("EmbedLayerNormalization", |n| norms::embed(n, false)),
    ("QEmbedLayerNormalization", |n| norms::embed(n, true)),
    ("SkipLayerNormalization", |n| norms::skip(n, true)),
    ("SkipSimplifiedLayerNormalization", |n| norms::skip(n, false)),
    ("FusedConv", products::fused_conv),
    ("FusedGemm", products::fused_gemm),
    ("FusedMatMul", products::fused_matmul),
    ("DynamicQuantizeMatMul", products::dynamic_quantize_matmul),
    ("MatMulIntegerToFloat", products::matmul_integer_to_float),
    ("MatMulNBits", products::matmul_bits),
    ("QuantizeLinear", |n| as_standard(n, "QuantizeLinear")),
    ("DequantizeLinear", |n| as_standard(n, "DequantizeLinear")),
    ("Gelu", |n| gelu(n, UnaryOp::Gelu)),
    ("BiasGelu", |n| gelu(n, UnaryOp::Gelu)),
    ("FastGelu", |n| gelu(n, UnaryOp::GeluTanh)),
    ("QuickGelu", quick_gelu),
];

/// ONNX Runtime writes these into the standard domain, which does not define them.
pub(super) const UNOFFICIAL: Table = &[("SimplifiedLayerNormalization", norms::simplified)];

/// `x`, plus the input at `position` if there is one.
fn plus_optional(n: &mut Node<'_, '_>, x: Value, position: usize) -> Result<Value, Refusal> {
    let Some(addend) = n.optional(position) else { return Ok(x) };
    let addend = n.cast_like(addend, x)?;
    Ok(n.binary(BinaryOp::Add, x, addend)?)
}

fn gelu(n: &mut Node<'_, '_>, form: UnaryOp) -> Results {
    let x = n.input(0)?;
    let biased = plus_optional(n, x, 1)?;
    one(n.unary(form, biased))
}

fn quick_gelu(n: &mut Node<'_, '_>) -> Results {
    let alpha = n.float("alpha", 1.702);
    map(n, |x| x * (x * alpha).sigmoid())
}
