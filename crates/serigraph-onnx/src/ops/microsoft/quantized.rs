//! What ONNX Runtime's quantiser writes in its `QOperator` format. Most are a standard operator
//! between a dequantisation and a quantisation.

use serigraph_core::DType;
use serigraph_graph::Value;

use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::Operand;
use crate::ops::normalization::softmax;
use crate::ops::quantization::{self, Quantized};
use crate::ops::shapes::as_matrix;
use crate::ops::{Results, Table, as_standard, one, recurrent};

pub(in crate::ops) const TABLE: Table = &[
    ("DynamicQuantizeLSTM", recurrent::quantized_lstm),
    ("QGemm", gemm),
    ("QLinearAdd", |n| binary(n, "Add")),
    ("QLinearAveragePool", |n| unary(n, "AveragePool")),
    ("QLinearConcat", concat),
    ("QLinearGlobalAveragePool", |n| unary(n, "GlobalAveragePool")),
    ("QLinearLeakyRelu", |n| unary(n, "LeakyRelu")),
    ("QLinearMul", |n| binary(n, "Mul")),
    ("QLinearReduceMean", |n| unary(n, "ReduceMean")),
    ("QLinearSigmoid", |n| unary(n, "Sigmoid")),
    ("QLinearSoftmax", quantized_softmax),
    ("QLinearWhere", select),
];

/// The input at `position`, whose scale and zero point follow it.
fn quantized(n: &Node<'_, '_>, position: usize) -> Result<Quantized, Refusal> {
    Quantized::new(n, n.input(position)?, position + 1, position + 2)
}

fn floats(n: &mut Node<'_, '_>, position: usize) -> Result<Value, Refusal> {
    let mut x = quantized(n, position)?;
    x.scale = n.reshape(x.scale, &[])?;
    x.integers.zero = x.integers.zero.map(|zero| n.reshape(zero, &[])).transpose()?;
    x.floats(n)
}

/// How a result is quantised.
struct Output {
    scale: Value,
    zero: Value,
}

impl Output {
    /// The scale is at `position`, and then the zero point. Without that, the type is input `like`'s.
    fn new(n: &mut Node<'_, '_>, position: usize, like: usize) -> Result<Self, Refusal> {
        let (scale, dtype) = (n.input(position)?, n.dtype(n.input(like)?));
        let zero = n.optional(position + 1).map_or_else(|| n.filled(dtype, 0.0, &[]), Ok)?;
        if !n.dtype(zero).is_integer() {
            refuse!("its quantised values must be integers, not {}", n.dtype(zero));
        }
        Ok(Self { scale: n.reshape(scale, &[])?, zero: n.reshape(zero, &[])? })
    }

    fn of(self, n: &mut Node<'_, '_>, y: Value) -> Results {
        one(quantization::quantized(n, y, self.scale, self.zero))
    }

    /// Of the standard operator `name`.
    fn of_operator(self, n: &mut Node<'_, '_>, name: &str, operands: Vec<Value>) -> Results {
        n.replace_inputs(operands);
        let y = as_standard(n, name)?[0];
        self.of(n, y)
    }
}

fn unary(n: &mut Node<'_, '_>, name: &str) -> Results {
    let (x, output) = (floats(n, 0)?, Output::new(n, 3, 0)?);
    if !n.flag("channels_last", false) || n.rank(x) < 3 {
        return output.of_operator(n, name, vec![x]);
    }
    let last = n.rank(x) - 1;
    let x = n.move_axis(x, last, 1)?;
    let y = output.of_operator(n, name, vec![x])?[0];
    one(n.move_axis(y, 1, last.min(n.rank(y).saturating_sub(1))))
}

fn binary(n: &mut Node<'_, '_>, name: &str) -> Results {
    let operands = vec![floats(n, 0)?, floats(n, 3)?];
    Output::new(n, 6, 0)?.of_operator(n, name, operands)
}

fn concat(n: &mut Node<'_, '_>) -> Results {
    let parts = (2..n.items(0).len()).step_by(3).map(|position| floats(n, position));
    let parts = parts.collect::<Result<_, _>>()?;
    Output::new(n, 0, 2)?.of_operator(n, "Concat", parts)
}

fn select(n: &mut Node<'_, '_>) -> Results {
    let operands = vec![n.input(0)?, floats(n, 1)?, floats(n, 4)?];
    Output::new(n, 7, 1)?.of_operator(n, "Where", operands)
}

/// Its `opset` is that of the `Softmax` that it stands for.
fn quantized_softmax(n: &mut Node<'_, '_>) -> Results {
    let (x, is_early) = (floats(n, 0)?, n.int("opset", 13) < 13);
    let (axis, shape) = (n.axis(if is_early { 1 } else { -1 }, x)?, n.shape(x));
    let (lines, axis) = if is_early { (as_matrix(n, x, axis)?, 1) } else { (x, axis) };
    let y = softmax(n, lines, axis, false)?;
    let y = n.reshape(y, &shape)?;
    Output::new(n, 3, 0)?.of(n, y)
}

fn gemm(n: &mut Node<'_, '_>) -> Results {
    let [mut a, mut b] = [quantized(n, 0)?, quantized(n, 3)?];
    for (operand, transposed) in [(&mut a, "transA"), (&mut b, "transB")] {
        n.dims::<2>(operand.integers.values)?;
        if n.flag(transposed, false) {
            operand.integers.values = n.transpose_matrices(operand.integers.values)?;
        }
    }
    let (sums, bias) = (a.integers.times(n, b.integers, DType::I32)?, n.optional(6));
    let alpha = n.float("alpha", 1.0);
    let y = n.formula([sums, a.scale], |[sums, scale]| {
        let sums = sums.like(scale);
        bias.map_or(sums, |bias| sums + bias.beside(sums).like(sums)) * (scale * alpha * b.scale)
    })?;
    if n.optional(7).is_none() { Ok(vec![y]) } else { Output::new(n, 7, 0)?.of(n, y) }
}
