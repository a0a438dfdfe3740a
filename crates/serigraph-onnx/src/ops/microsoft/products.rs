//! Products fused with a transpose, an activation or quantisation.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Value};

use super::{as_standard, plus_optional};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::ops::activations::OF_RECURRENT_LAYERS;
use crate::ops::linear::product;
use crate::ops::quantization::Quantized;
use crate::ops::{Results, one};

fn activated(n: &mut Node<'_, '_>, x: Value, parameters: &[f64]) -> Results {
    let name = n.attribute("activation").map_or(&[][..], |attribute| &attribute.s);
    let named = OF_RECURRENT_LAYERS.iter().find(|(known, _)| known.as_bytes() == name);
    match (name, parameters, named) {
        (b"", ..) => Ok(vec![x]),
        (b"Clip", &[least, most], _) => one(n.formula([x], |[x]| x.clamp(least, most))),
        (b"HardSwish", ..) => one(n.precise([x], |[x]| x * (x / 6 + 0.5).clamp(0, 1))),
        (.., Some((_, activation))) => {
            let defaults = activation.defaults.iter().skip(parameters.len()).map(|&p| p.into());
            let parameters = Vec::from_iter(parameters.iter().copied().chain(defaults));
            one(n.precise([x], |[x]| (activation.function)(x, &parameters)))
        }
        _ => refuse!(
            "Serigraph cannot fuse `{}` with {} parameters; use the model as it was before ONNX \
             Runtime optimised it",
            name.escape_ascii(),
            parameters.len()
        ),
    }
}

pub(super) fn fused_conv(n: &mut Node<'_, '_>) -> Results {
    let convolved = as_standard(n, "Conv")?[0];
    let sum = plus_optional(n, convolved, 3)?;
    let parameters = n.attribute("activation_params").map_or(&[][..], |given| &given.floats);
    activated(n, sum, &Vec::from_iter(parameters.iter().map(|&parameter| parameter.into())))
}

pub(super) fn fused_gemm(n: &mut Node<'_, '_>) -> Results {
    let product = as_standard(n, "Gemm")?[0];
    let given =
        ["activation_alpha", "activation_beta"].into_iter().map_while(|name| n.attribute(name));
    let parameters = Vec::from_iter(given.map(|parameter| parameter.f.into()));
    activated(n, product, &parameters)
}

pub(super) fn fused_matmul(n: &mut Node<'_, '_>) -> Results {
    let mut operands = n.inputs::<2>()?;
    for (operand, letter) in operands.iter_mut().zip(["A", "B"]) {
        let mut order = Vec::from_iter(0..n.rank(*operand));
        let Some(last) = order.len().checked_sub(1).filter(|&last| last > 0) else { continue };
        if n.flag(&format!("transBatch{letter}"), false) {
            order[..last].rotate_left(1);
        }
        if n.flag(&format!("trans{letter}"), false) {
            order.swap(last - 1, last);
        }
        *operand = n.permute(*operand, &order)?;
    }
    let (product, alpha) = (product(n, operands[0], operands[1])?, n.float("alpha", 1.0));
    one(n.with_scalar(BinaryOp::Mul, product, alpha))
}

pub(super) fn matmul_integer_to_float(n: &mut Node<'_, '_>) -> Results {
    let [a, b] = n.inputs()?;
    let (a, b) = (Quantized::new(n, a, 2, 4)?, Quantized::new(n, b, 3, 5)?);
    let product = a.times(n, b)?;
    one(plus_optional(n, product, 6))
}

pub(super) fn dynamic_quantize_matmul(n: &mut Node<'_, '_>) -> Results {
    let [a, b] = n.inputs()?;
    let product = Quantized::dynamic(n, a)?.times(n, Quantized::new(n, b, 2, 3)?)?;
    one(plus_optional(n, product, 4))
}

/// The first `len` numbers of `bits` bits in each of the `rows` of `bytes`, low bits first.
fn unpacked(
    n: &mut Node<'_, '_>,
    bytes: Value,
    bits: u32,
    rows: usize,
    len: usize,
) -> Result<Value, Refusal> {
    let (per_row, per_byte) = (n.graph().info(bytes).elements() / rows, 8 / bits);
    let bytes = n.reshape(bytes, &[rows, per_row, 1])?;
    let places = (0..per_byte).map(|place| 1 << (place * bits)).collect();
    let places = n.int64s(&[per_byte as usize], places)?;
    // The integers are exact in float32, whose arithmetic is fast.
    let numbers = n.formula([bytes, places], |[bytes, places]| {
        let shifted = (bytes.cast(DType::F32) / places.cast(DType::F32)).floor();
        shifted - (shifted / (1i64 << bits)).floor() * (1i64 << bits)
    })?;
    let numbers = n.merge_axes(numbers, 1)?;
    n.part(numbers, 1, 0, len)
}

pub(super) fn matmul_bits(n: &mut Node<'_, '_>) -> Results {
    let [a, packed, scales] = n.inputs()?;
    let size = |name| n.count(name, None, 1);
    let (depth, columns, block) = (size("K")?, size("N")?, size("block_size")?);
    let bits = match n.int("bits", 4) {
        bits @ (2 | 4 | 8) => bits as u32,
        other => refuse!("its `bits` is {other}, not 2, 4 or 8"),
    };
    if n.optional(4).is_some() || n.flag("weight_prepacked", false) {
        refuse!("its weights are reordered for one kernel; quantise the model without that");
    }
    let blocks = depth.div_ceil(block);
    let numbers = unpacked(n, packed, bits, columns, blocks * block)?;
    let numbers = n.reshape(numbers, &[columns, blocks, block])?;
    let zeros = match n.optional(3) {
        Some(zeros) if n.dtype(zeros) == DType::U8 => unpacked(n, zeros, bits, columns, blocks)?,
        Some(zeros) => zeros,
        None => n.filled(DType::F32, f64::from(1 << (bits - 1)), &[columns, blocks])?,
    };
    let mut weights = n.cast_like(numbers, a)?;
    for (op, per_block) in [(BinaryOp::Sub, zeros), (BinaryOp::Mul, scales)] {
        let per_block = n.reshape(per_block, &[columns, blocks, 1])?;
        let per_block = n.cast_like(per_block, a)?;
        weights = n.binary(op, weights, per_block)?;
    }
    let weights = n.merge_axes(weights, 1)?;
    let weights = n.part(weights, 1, 0, depth)?;
    let weights = n.transpose_matrices(weights)?;
    let product = product(n, a, weights)?;
    one(plus_optional(n, product, 5))
}
