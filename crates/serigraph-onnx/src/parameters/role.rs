//! What an operator takes each of its inputs as.

use crate::Reason;

/// What a node takes a tensor as. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// The weight of a product, a convolution or a recurrent layer.
    Matrix,
    /// A layer's bias, scale or slope.
    Parameter,
    /// A normalisation's scale or bias, where an exporter writes ones or zeros if there is none.
    MaybeStandIn,
    /// What is looked up in, or contracted. From here on, a single element is a constant.
    Table,
    /// The scale or bias after a normalisation that is spelled out.
    Affine,
    /// Any other operand.
    Operand,
    /// A statistic, a scale of quantisation, an initial state or a setting.
    Fixed,
}

/// Whether the operator's result is its first input, at most converted or rearranged.
pub(crate) fn rearranges(operator: &str) -> bool {
    let shapes = ["Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand"];
    ["Identity", "Cast", "CastLike"].contains(&operator) || shapes.contains(&operator)
}

/// Whether the operator is a matrix product or a convolution, of floats or of integers.
pub(crate) fn is_product(operator: &str) -> bool {
    let is_named = ["MatMul", "Gemm", "Conv", "Einsum"].iter().any(|part| operator.contains(part));
    is_named || operator == "QAttention"
}

/// Whether the values of an input get into the operator's result.
pub(crate) fn reads_values(operator: &str, position: usize) -> bool {
    !matches!(
        (operator, position),
        ("Shape" | "Size" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _)
            | ("CastLike", 1)
    )
}

/// The role that an operator gives an input whose values it reads.
pub(crate) fn role_of(operator: &str, position: usize) -> Role {
    match (operator, position) {
        ("BatchNormalization", 3 | 4)
        | ("RNN" | "GRU" | "LSTM", 5 | 6)
        | ("Resize" | "Upsample" | "Clip" | "Dropout" | "Pad" | "OneHot", 1..)
        | ("RotaryEmbedding" | "STFT" | "RoiAlign" | "MaxRoiPool", 1..)
        | ("Range" | "MelWeightMatrix" | "Bernoulli" | "Multinomial" | "NonZero" | "Detach", _)
        | ("NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 2)
        | ("QuantizeLinear" | "DequantizeLinear", 1..)
        | ("QLinearConv" | "QLinearMatMul", _)
        | ("MatMulIntegerToFloat", 2..=5)
        | ("DynamicQuantizeMatMul" | "MatMulNBits", 2 | 3)
        | ("GatherBlockQuantized", 2 | 3)
        | ("GroupQueryAttention", 7 | 8)
        | ("QAttention", 3 | 4)
        | ("QEmbedLayerNormalization", 8..) => Role::Fixed,
        ("MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm", 0 | 1)
        | ("Conv" | "FusedConv" | "ConvTranspose" | "DeformConv", 1)
        | ("RNN" | "GRU" | "LSTM", 1 | 2) => Role::Matrix,
        ("Gather", 0) | ("Einsum", _) | ("Attention", 1) | ("EmbedLayerNormalization", 2..=4) => {
            Role::Table
        }
        ("Gemm" | "FusedGemm" | "Conv" | "FusedConv" | "ConvTranspose" | "DeformConv", 2..)
        | ("PRelu" | "RNN" | "GRU" | "LSTM", 1..) => Role::Parameter,
        (_, 1..) if operator.ends_with("Normalization") => Role::Parameter,
        _ => Role::Operand,
    }
}

/// Whether an operand, which may also be computed, is a fused layer's bias, or its queries, keys or
/// values.
pub(crate) fn is_fused_parameter(operator: &str, position: usize) -> bool {
    matches!(
        (operator, position),
        ("BiasGelu" | "FastGelu", 1)
            | ("Attention", 0 | 2)
            | ("QAttention", 2)
            | ("MultiHeadAttention", 0..=3)
            | ("DynamicQuantizeMatMul", 4)
            | ("MatMulNBits", 5)
            | ("MatMulIntegerToFloat", 6)
    )
}

/// What an operator's [`Role::Fixed`] inputs are.
pub(crate) fn why_fixed(operator: &str) -> Reason {
    match operator {
        "BatchNormalization" => Reason::Statistic,
        "RNN" | "GRU" | "LSTM" => Reason::InitialState,
        _ if is_product(operator) || operator.starts_with('Q') => Reason::Quantization,
        "DequantizeLinear" => Reason::Quantization,
        _ => Reason::Setting,
    }
}
