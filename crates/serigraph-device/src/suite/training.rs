//! Cases for what training asks of a transformer's kernels.

use serigraph_core::{DType, Scalar, Tensor};
use serigraph_graph::BinaryOp::{Add, Equal, Mul, Sub};
use serigraph_graph::{Distribution, GraphError, Op, SliceAxis, UnaryOp, Value};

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

fn product(d: &mut CaseBuilder, operands: [Value; 2], transposed: Option<usize>) -> Built {
    let mut operands = operands;
    if let Some(at) = transposed {
        operands[at] = d.b.transpose_matrices(operands[at])?;
    }
    d.b.push(Op::MatMul, &operands)
}

/// The gradients of the queries, keys and values. `form` has a letter for each departure.
fn attention_gradient(
    d: &mut CaseBuilder,
    [heads, queries, keys, depth, width]: [usize; 5],
    form: &str,
) -> Result<Vec<Value>, GraphError> {
    let (q, k) = (by_heads(d, heads, queries, depth)?, by_heads(d, heads, keys, depth)?);
    let (v, dy) = (by_heads(d, heads, keys, width)?, by_heads(d, heads, queries, width)?);
    let mut scores = product(d, [q, k], Some(1))?;
    if !form.contains('u') {
        scores = d.b.with_scalar(Mul, scores, 0.25)?;
    }
    if form.contains('m') {
        // The second row hides some keys, or all if there is a guard.
        let hides = |key: usize| key >= keys && (key % 3 == 1 || form.contains('g'));
        let mask = (0..2 * keys).map(|key| if hides(key) { f32::NEG_INFINITY } else { 0.5 });
        let mask = d.given(Tensor::new([2, 1, 1, keys], mask.collect())?)?;
        scores = d.b.binary(Add, scores, mask)?;
    }
    let mut shares = d.b.push(Op::Softmax { axis: 3, log: false }, &[scores])?;
    if form.contains('g') {
        let (is_number, zero) = (d.b.binary(Equal, shares, shares)?, Scalar::Float(0.0));
        let zero = d.b.scalar(DType::F32, zero)?;
        shares = d.b.elementwise(Op::Select, &[is_number, shares, zero])?;
    }
    let (gains, expected) = (product(d, [dy, v], Some(1))?, d.input(&[2, heads, queries, 1])?);
    let slopes = d.b.binary(Sub, gains, expected).and_then(|x| d.b.binary(Mul, shares, x))?;
    let mut results = vec![product(d, [slopes, k], None)?];
    if form.contains('e') {
        results.push(d.b.unary(UnaryOp::Abs, results[0])?);
    }
    if !form.contains('q') {
        results.push(product(d, [slopes, q], Some(0)).and_then(|x| d.b.with_scalar(Mul, x, 0.25))?);
        results.push(product(d, [shares, dy], Some(0))?);
    }
    results.extend(form.contains('s').then_some(slopes));
    Ok(results)
}

pub(super) fn training(cases: &mut Cases) -> Result<(), GraphError> {
    // Unscaled, masked, guarded, for the queries alone, with an early reader, and with the slopes.
    for (size, form) in [
        ([3, 20, 20, 8, 8], "m"),
        ([1, 140, 70, 17, 5], ""),
        ([1, 7, 130, 66, 70], "mg"),
        ([2, 1, 2, 1, 1], "u"),
        ([2, 9, 33, 4, 3], "qm"),
        ([2, 9, 33, 4, 3], "e"),
        ([2, 9, 33, 4, 3], "s"),
    ] {
        let name = format!("the gradient of an attention of {size:?}, in the form `{form}`");
        cases.add_many(name, |d| attention_gradient(d, size, form))?;
    }
    for [m, k, n] in [[37, 420, 70], [530, 18, 83], [3, 3100, 20]] {
        for transposed in [[false, false], [true, false], [false, true]] {
            cases.add(
                format!("inputs of {m}×{k}×{n}, transposed {transposed:?}, by GELU's slope"),
                |d| {
                    let operands =
                        [matrix(d, m, k, transposed[0])?, matrix(d, k, n, transposed[1])?];
                    let (product, x) = (product(d, operands, None)?, d.input(&[m, n])?);
                    let slope = d.b.gelu_slope(x)?;
                    d.b.binary(Mul, product, slope)
                },
            )?;
        }
    }
    cases.add("GELU's slope, far and wide".into(), |d| {
        let far = [1e-30, 40.0, -1e30, f32::INFINITY, f32::NAN];
        let x = Vec::from_iter((-400..400).map(|step| step as f32 / 47.0).chain(far));
        d.given(Tensor::new([x.len()], x)?).and_then(|x| d.b.gelu_slope(x))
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
