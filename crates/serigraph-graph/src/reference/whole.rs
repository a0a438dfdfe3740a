//! The whole forms: softmax, normalisation and attention from their formulas, and others expanded.

use serigraph_core::{Scalar, Tensor};

use super::{Sink, Source, evaluate, lines, room};
use crate::ir::shape;
use crate::{Fault, GraphError, Op, Weight, Weights, forms};

/// Whether `op` is evaluated by [`expanded`].
pub(super) fn runs_expanded(op: &Op) -> bool {
    matches!(op, Op::QuantizedMatMul(_) | Op::Recurrent { .. } | Op::TreeEnsemble { .. })
        || matches!(op, Op::QuantizationScale | Op::QuantizationZero)
        || matches!(op, Op::QuantizedConv { .. } | Op::MaskedAttention { .. } | Op::Fourier { .. })
        || op.primitive().is_decoding()
        || op.primitive().is_gradient() && !op.is_elementwise()
}

pub(super) fn expanded(op: &Op, x: &[Source<'_>], out: &mut Sink<'_>) -> Result<(), Fault> {
    let infos = Vec::from_iter(x.iter().map(|x| x.info));
    let inputs = x.iter().map(|x| Tensor::from_bytes(x.info.clone(), x.bytes).map(Weight::from));
    let inputs = inputs.collect::<Result<_, _>>()?;
    let graph = forms::expansion(op, &infos);
    match graph.and_then(|graph| evaluate::run(&graph, &Weights::new(), inputs)) {
        Ok(results) => out.bytes.copy_from_slice(results[0].bytes()),
        Err(GraphError::Node { fault, .. }) => return Err(fault),
        Err(other) => return Err(shape::refuse(op, &infos, &other.to_string())),
    }
    Ok(())
}

fn softmax_in_place(line: &mut [f64], log: bool) {
    let max = line.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    // The sum less the 1 that the maximum gives, which would swamp a small logarithm.
    let peak = line.iter().position(|x| x - max == 0.0);
    let others = line.iter().enumerate().filter(|&(i, _)| Some(i) != peak);
    let rest: f64 = others.map(|(_, x)| (x - max).exp()).sum();
    for x in line {
        *x = if log { *x - max - rest.ln_1p() } else { (*x - max).exp() / (1.0 + rest) };
    }
}

fn map_lines(
    x: Source<'_>,
    shape: &[usize],
    axis: usize,
    out: &mut Sink<'_>,
    map: impl Fn(&mut [f64]),
) -> Result<(), Fault> {
    let mut values = room(shape[axis], x.info)?;
    for line in lines(shape, axis) {
        values.extend(line.clone().map(|at| x.at(at).to_f64()));
        map(&mut values);
        line.zip(values.drain(..)).for_each(|(at, value)| out.set(at, Scalar::Float(value)));
    }
    Ok(())
}

pub(super) fn softmax(
    x: Source<'_>,
    axis: usize,
    log: bool,
    out: &mut Sink<'_>,
) -> Result<(), Fault> {
    map_lines(x, x.shape(), axis, out, |line| softmax_in_place(line, log))
}

pub(super) fn normalize(
    x: Source<'_>,
    axis: usize,
    epsilon: f64,
    centered: bool,
    out: &mut Sink<'_>,
) -> Result<(), Fault> {
    let len: usize = x.shape()[axis..].iter().product();
    map_lines(x, &[x.info.elements() / len, len], 1, out, |line| {
        // The second round takes off what the rounding of the mean left.
        for _ in 0..if centered { 2 } else { 0 } {
            let mean = line.iter().sum::<f64>() / len as f64;
            line.iter_mut().for_each(|x| *x -= mean);
        }
        let variance = line.iter().map(|x| x * x).sum::<f64>() / len as f64;
        line.iter_mut().for_each(|x| *x /= (variance + epsilon).sqrt());
    })
}

pub(super) fn attention(
    operands: &[Source<'_>],
    scale: f64,
    guarded: bool,
    out: &mut Sink<'_>,
) -> Result<(), Fault> {
    let (q, k, v, mask) = (operands[0], operands[1], operands[2], operands.get(3));
    let last = q.info.rank() - 1;
    let (queries, depth) = (q.shape()[last - 1], q.shape()[last]);
    let (keys, width) = (v.shape()[last - 1], v.shape()[last]);
    let mut shares = room(keys, k.info)?;
    for row in 0..out.info.elements() / width {
        let first_key = row / queries * keys;
        let score = |key: usize| {
            let product =
                |i| q.at(row * depth + i).to_f64() * k.at((first_key + key) * depth + i).to_f64();
            let bias = mask.map_or(0.0, |mask| mask.at(row * keys + key).to_f64());
            scale * (0..depth).map(product).sum::<f64>() + bias
        };
        shares.clear();
        shares.extend((0..keys).map(score));
        softmax_in_place(&mut shares, false);
        shares.iter_mut().filter(|share| guarded && share.is_nan()).for_each(|share| *share = 0.0);
        for column in 0..width {
            let part = |key: usize| shares[key] * v.at((first_key + key) * width + column).to_f64();
            let sum = (0..keys).fold(0.0, |sum, key| sum + part(key));
            out.set(row * width + column, Scalar::Float(sum));
        }
    }
    Ok(())
}
