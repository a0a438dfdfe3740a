//! Products fused with a transpose, an activation or quantisation.

use serigraph_graph::{BinaryOp, Value};

use super::{as_standard, plus_optional};
use crate::error::refuse;
use crate::node::Node;
use crate::ops::activations::OF_RECURRENT_LAYERS;
use crate::ops::linear::product;
use crate::ops::quantization::Quantized;
use crate::ops::{Results, blocks, one};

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

pub(super) fn matmul_bits(n: &mut Node<'_, '_>) -> Results {
    let product = blocks::matmul_bits(n)?;
    one(plus_optional(n, product, 5))
}
