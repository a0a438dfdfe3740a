//! Cases for what training asks of a transformer's kernels.

use serigraph_core::{DType, Tensor};
use serigraph_graph::BinaryOp::{Add, Mul};
use serigraph_graph::{
    AttentionOperand, Distribution, GraphError, Op, Real, SliceAxis, UnaryOp, Value,
};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;

/// An input of `shape`, stored transposed if `transposed`.
fn matrix(d: &mut CaseBuilder, rows: usize, columns: usize, transposed: bool) -> Built {
    match transposed {
        true => d.input(&[columns, rows]).and_then(|x| d.b.transpose_matrices(x)),
        false => d.input(&[rows, columns]),
    }
}

/// An input of `[2, heads, len, width]`, with the heads side by side in memory.
fn by_heads(d: &mut CaseBuilder, heads: usize, len: usize, width: usize) -> Built {
    let tokens = d.input(&[2, len, heads, width])?;
    d.b.push(Op::Transpose(vec![0, 2, 1, 3]), &[tokens])
}

struct Sizes {
    heads: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    width: usize,
}

/// The gradients of the queries, keys and values. `form` has a letter for each departure.
fn attention_gradient(
    d: &mut CaseBuilder,
    sizes: Sizes,
    form: &str,
) -> Result<Vec<Value>, GraphError> {
    let Sizes { heads, queries, keys, depth, width } = sizes;
    let (q, k) = (by_heads(d, heads, queries, depth)?, by_heads(d, heads, keys, depth)?);
    let (v, dy) = (by_heads(d, heads, keys, width)?, by_heads(d, heads, queries, width)?);
    let (scale, guarded) = (Real(if form.contains('u') { 1.0 } else { 0.25 }), form.contains('g'));
    let mut mask = None;
    if form.contains('m') {
        // The second row hides some keys, or all if there is a guard.
        let hides = |key: usize| key >= keys && (key % 3 == 1 || guarded);
        let biases = (0..2 * keys).map(|key| if hides(key) { f32::NEG_INFINITY } else { 0.5 });
        let biases = d.given(Tensor::new([2, 1, 1, keys], biases.collect())?)?;
        mask = Some(d.b.broadcast(biases, &[2, heads, queries, keys])?);
    }
    if form.contains('c') {
        // The last keys are hidden from every query.
        let bias = |at: usize| if at % keys > at / keys + 2 { f32::MIN } else { 0.25 };
        let biases =
            d.given(Tensor::new([queries, keys], (0..queries * keys).map(bias).collect())?)?;
        mask = Some(d.b.broadcast(biases, &[2, heads, queries, keys])?);
    }
    let mut operands = vec![q, k, v, dy, d.input(&[2, heads, queries, 1])?];
    operands.extend(mask);
    let mut results = Vec::new();
    for of in AttentionOperand::ALL.into_iter().take(if form.contains('q') { 1 } else { 3 }) {
        let gradient = d.b.push(Op::AttentionGradient { scale, guarded, of }, &operands)?;
        results.push(gradient);
        if form.contains('e') {
            results.push(d.b.unary(UnaryOp::Abs, gradient)?);
        }
    }
    Ok(results)
}

pub(super) fn training(cases: &mut Cases) -> Result<(), GraphError> {
    // Unscaled, masked, causal, guarded, for the queries alone, and with early readers.
    for (size @ [heads, queries, keys, depth, width], form) in [
        ([3, 20, 20, 8, 8], "m"),
        ([1, 140, 70, 17, 5], ""),
        ([1, 140, 165, 5, 3], "c"),
        ([1, 7, 130, 66, 70], "mg"),
        ([2, 1, 2, 1, 1], "u"),
        ([2, 9, 33, 4, 3], "qm"),
        ([2, 9, 33, 4, 3], "e"),
    ] {
        let name = format!("the gradient of an attention of {size:?}, in the form `{form}`");
        let sizes = Sizes { heads, queries, keys, depth, width };
        cases.add_many(name, |d| attention_gradient(d, sizes, form))?;
    }
    for [m, k, n] in [[37, 420, 70], [530, 18, 83], [3, 3100, 20]] {
        for transposed in [[false, false], [true, false], [false, true]] {
            cases.add(
                format!("inputs of {m}×{k}×{n}, transposed {transposed:?}, by GELU's slope"),
                |d| {
                    let operands =
                        [matrix(d, m, k, transposed[0])?, matrix(d, k, n, transposed[1])?];
                    let (product, x) = (d.b.push(Op::MatMul, &operands)?, d.input(&[m, n])?);
                    let slope = d.b.push(Op::GeluSlope, &[x])?;
                    d.b.binary(Mul, product, slope)
                },
            )?;
        }
    }
    cases.add("GELU's slope, far and wide".into(), |d| {
        let far = [1e-30, 40.0, -1e30, f32::INFINITY, f32::NAN];
        let x = Vec::from_iter((-400..400).map(|step| step as f32 / 47.0).chain(far));
        d.given(Tensor::new([x.len()], x)?).and_then(|x| d.b.push(Op::GeluSlope, &[x]))
    })?;
    for shape in [&[3, 70, 45][..], &[40, 1], &[19]] {
        cases.add_many(format!("draws of {shape:?}, from an offset and from squares"), |d| {
            let (offset, mut counter) = (d.given(Tensor::new([], vec![i64::MAX - 99])?)?, None);
            for axis in 0..shape.len() {
                let position = d.b.iota(DType::I64, shape, axis)?;
                let before = d.b.with_scalar(Mul, counter.unwrap_or(offset), shape[axis] as f64)?;
                counter = Some(d.b.binary(Add, before, position)?);
            }
            let counter = counter.unwrap_or(offset);
            let squares = d.b.binary(Mul, counter, counter)?;
            let op = Op::Random { distribution: Distribution::Uniform, dtype: DType::F32, seed: 5 };
            [counter, squares].iter().map(|&counter| d.b.push(op.clone(), &[counter])).collect()
        })?;
    }
    for dtype in [DType::F16, DType::BF16] {
        cases.add_many(format!("part of a transposed matrix, stashed as {dtype}"), |d| {
            let edges = [1e-8, 6e-8, 65519.0, 65520.0, f32::MIN, f32::NAN, 2049.0, 257.0];
            let x = (0..150 * 131 - edges.len()).map(|at| (at as f32).sin()).chain(edges);
            let x = d.given(Tensor::new([150, 131], x.collect())?)?;
            let x = d.b.slice_axis(x, 0, SliceAxis::range(1, 149))?;
            let stash = d.b.transpose_matrices(x).and_then(|x| d.b.cast(x, dtype))?;
            Ok(vec![stash, d.b.cast(stash, DType::F32)?])
        })?;
    }
    Ok(())
}
