//! Cases for the ways in which a parallel device divides its work: long sorts and scans, many
//! writes to one place, whole layers, and every element type.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{BinaryOp, GraphError, Op, Padding, Real, ReduceOp, UnaryOp, Value, Window};

use super::case::{Built, CaseBuilder};
use super::fixed::Cases;
use super::random::{ARITHMETIC, COMPARISONS};

fn typed(d: &mut CaseBuilder, dtype: DType, shape: &[usize]) -> Built {
    d.data(dtype, shape).and_then(|x| d.given(x))
}

pub(super) fn long_lines(cases: &mut Cases) -> Result<(), GraphError> {
    for (shape, axis, flag) in [([3, 1100], 1, false), ([700, 40], 0, true), ([2, 65], 1, true)] {
        cases.add(format!("a sort of {shape:?}, with ties and NaNs"), |d| {
            let x = d.input(&shape).and_then(|x| d.b.unary(UnaryOp::Floor, x))?;
            let x =
                d.b.binary(BinaryOp::Rem, x, x)
                    .and_then(|zero| d.b.binary(BinaryOp::Add, x, zero))?;
            d.b.push(Op::Sort { axis, descending: flag }, &[x])
        })?;
        for (op, dtype) in
            [(ReduceOp::Sum, DType::F32), (ReduceOp::Sum, DType::I8), (ReduceOp::Max, DType::F16)]
        {
            cases.add(format!("a scan by {op:?} of {dtype} {shape:?}"), |d| {
                let x = typed(d, dtype, &shape)?;
                d.b.push(Op::Scan { op, axis, reverse: flag }, &[x])
            })?;
        }
    }
    for (op, dtype) in [
        (ReduceOp::Sum, DType::U8),
        (ReduceOp::Min, DType::I64),
        (ReduceOp::Max, DType::Bool),
        (ReduceOp::Sum, DType::BF16),
    ] {
        cases.add(format!("{op:?} of all of a large {dtype}"), |d| {
            let x = typed(d, dtype, &[301, 257])?;
            d.b.reduce(op, x, &[0, 1])
        })?;
    }
    for shape in [[2100, 136], [1, 40_000]] {
        cases.add(format!("a normalisation of {shape:?}"), |d| {
            let x = d.input(&shape)?;
            d.b.push(Op::Normalize { axis: 1, epsilon: Real(1e-5), centered: true }, &[x])
        })?;
    }
    for combine in [None, Some(ReduceOp::Sum), Some(ReduceOp::Min)] {
        cases.add(format!("300 writes to 7 places, combined by {combine:?}"), |d| {
            let operands = [
                typed(d, DType::F16, &[2, 9, 3])?,
                typed(d, DType::F16, &[2, 300, 3])?,
                typed(d, DType::I32, &[300])?,
            ];
            d.b.push(Op::Scatter { axis: 1, combine }, &operands)
        })?;
    }
    cases.add("a sum of three operands of each type".into(), |d| {
        let mut sum = d.input(&[6])?;
        for &dtype in DType::ALL.iter().cycle().take(3 * DType::ALL.len()) {
            let term = typed(d, dtype, &[6]).and_then(|x| d.b.cast(x, DType::F32))?;
            sum = d.b.binary(BinaryOp::Add, sum, term)?;
        }
        Ok(sum)
    })?;
    cases.add("70 parts joined".into(), |d| {
        let parts =
            (0..70).map(|part| d.input(&[2, part % 3, 4])).collect::<Result<Vec<_>, _>>()?;
        d.b.push(Op::Concat { axis: 1 }, &parts)
    })
}

/// `x · w + bias`, with a weight that is stored transposed if `transposed`.
fn linear(d: &mut CaseBuilder, x: Value, depth: usize, width: usize, transposed: bool) -> Built {
    let mut weight = d.weight(&if transposed { [width, depth] } else { [depth, width] })?;
    if transposed {
        weight = d.b.transpose_matrices(weight)?;
    }
    let (product, bias) = (d.b.push(Op::MatMul, &[x, weight])?, d.weight(&[width])?);
    d.b.binary(BinaryOp::Add, product, bias)
}

pub(super) fn layers(cases: &mut Cases) -> Result<(), GraphError> {
    for (transposed, [tokens, heads, depth]) in
        [(false, [70, 2, 24]), (true, [9, 1, 128]), (false, [5, 1, 136])]
    {
        cases.add(
            format!("self-attention of {heads} heads of {depth}, weights transposed: {transposed}"),
            |d| {
                let (x, width) = (d.input(&[2, tokens, 16])?, heads * depth);
                let mut operands = Vec::new();
                for _ in 0..3 {
                    let projected = linear(d, x, 16, width, transposed)?;
                    let split = d.b.reshape(projected, &[2, tokens, heads, depth])?;
                    operands.push(d.b.push(Op::Transpose(vec![0, 2, 1, 3]), &[split])?);
                }
                let mixed =
                    d.b.push(Op::Attention { scale: Real(0.004), guarded: transposed }, &operands)?;
                let mixed = d.b.push(Op::Transpose(vec![0, 2, 1, 3]), &[mixed])?;
                let mixed = d.b.reshape(mixed, &[2 * tokens, width])?;
                let out = linear(d, mixed, width, 16, transposed)?;
                let out = d.b.reshape(out, &[2, tokens, 16])?;
                d.b.binary(BinaryOp::Add, out, x)
            },
        )?;
    }
    for [rows, depth, width] in [[3, 5, 7], [128, 96, 128]] {
        for dtype in [DType::F32, DType::F16] {
            cases.add(
                format!("a ReLU after a {dtype} product of {rows} rows keeps a NaN"),
                |d| {
                    let info = TensorInfo::new(dtype, [rows, depth])?;
                    let element = |at| {
                        Scalar::Float(if at == depth { f64::NAN } else { (at % 3) as f64 - 1.0 })
                    };
                    let x = d.given(Tensor::from_fn(info, element)?)?;
                    let (weight, bias) =
                        (typed(d, dtype, &[depth, width])?, typed(d, dtype, &[width])?);
                    let product = d.b.push(Op::MatMul, &[x, weight])?;
                    let sum = d.b.binary(BinaryOp::Add, product, bias)?;
                    d.b.with_scalar(BinaryOp::Max, sum, 0.0)
                },
            )?;
        }
    }
    for (groups, side) in [(1, 5), (1, 11), (2, 5), (16, 5)] {
        cases.add(format!("two residual convolutions of side {side} in {groups} groups"), |d| {
            let padding = Padding { before: 1, between: 0, after: 1 };
            let windows = vec![Window { padding, ..Window::of_size(3) }; 2];
            let mut x = d.input(&[2, 16, side + 1, side])?;
            for _ in 0..2 {
                let filters = d.weight(&[16, 16 / groups, 3, 3])?;
                let filters = d.b.with_scalar(BinaryOp::Mul, filters, 0.0625)?;
                let y = d.b.push(Op::Conv { windows: windows.clone(), groups }, &[x, filters])?;
                let y =
                    d.weight(&[16, 1, 1]).and_then(|bias| d.b.binary(BinaryOp::Add, y, bias))?;
                x =
                    d.b.binary(BinaryOp::Add, y, x)
                        .and_then(|y| d.b.with_scalar(BinaryOp::Max, y, 0.0))?;
            }
            Ok(x)
        })?;
    }
    for dtype in [DType::I32, DType::U8, DType::BF16] {
        cases.add(format!("a product and a convolution of {dtype}"), |d| {
            let operands = [typed(d, dtype, &[2, 3, 5])?, typed(d, dtype, &[5, 8])?];
            let operands = [d.b.push(Op::MatMul, &operands)?, typed(d, dtype, &[4, 3, 2])?];
            d.b.push(Op::Conv { windows: vec![Window::of_size(2)], groups: 1 }, &operands)
        })?;
    }
    Ok(())
}

/// Values at the edges of each type, as far as `dtype` can hold them.
fn extremes(d: &mut CaseBuilder, dtype: DType, row: bool) -> Built {
    let powers = [7, 8, 15, 16, 24, 31, 32, 63, 64].map(|bits| 1i128 << bits);
    let integers = powers.into_iter().flat_map(|power| [power - 1, -power]).chain([
        0,
        1,
        -1,
        2049,
        (1 << 40) + (1 << 32) + 1,
    ]);
    let floats = [f64::NAN, f64::INFINITY, -1e300, -0.5, 1.000_488_281_3, 1e-300];
    let values: Vec<_> = integers.map(Scalar::Int).chain(floats.map(Scalar::Float)).collect();
    let info = TensorInfo::new(dtype, if row { [1, values.len()] } else { [values.len(), 1] })?;
    d.given(Tensor::from_fn(info, |at| values[at])?)
}

pub(super) fn types(cases: &mut Cases) -> Result<(), GraphError> {
    for &dtype in DType::ALL {
        cases.add_many(format!("extremes of {dtype} as each type"), |d| {
            let x = extremes(d, dtype, true)?;
            DType::ALL.iter().map(|&to| d.b.cast(x, to)).collect()
        })?;
    }
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_integer()) {
        cases.add_many(format!("arithmetic on extremes of {dtype}"), |d| {
            let (a, b) = (extremes(d, dtype, true)?, extremes(d, dtype, false)?);
            let [odd_a, odd_b] = [a, b].map(|x| d.b.with_scalar(BinaryOp::Or, x, 1.0));
            let mut results = vec![d.b.binary(BinaryOp::Pow, odd_a?, b)?];
            for op in
                ARITHMETIC.into_iter().chain(COMPARISONS).chain([BinaryOp::And, BinaryOp::Xor])
            {
                results.push(d.b.binary(op, a, b)?);
            }
            for op in [BinaryOp::Div, BinaryOp::Rem] {
                results.push(d.b.binary(op, a, odd_b.clone()?)?);
            }
            for op in [UnaryOp::Not, UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Sign] {
                results.push(d.b.unary(op, a)?);
            }
            Ok(results)
        })?;
    }
    Ok(())
}
