//! Cases that random small graphs would miss: sizes past tiles, cache blocks and the thresholds
//! of threading, special values, and faults.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{
    BinaryOp, GraphError, Op, Padding, Real, ReduceOp, SliceAxis, UnaryOp, Value, Window,
};

use super::backward::backward;
use super::case::{Built, Case, CaseBuilder};
use super::decoding::decoding;
use super::endings::endings;
use super::large::{layers, long_lines, types};
use super::loops::loops;
use super::moves::moves;
use super::quantized::quantized;
use super::random::{ARITHMETIC, COMPARISONS, REDUCTIONS, ROUNDINGS, SMOOTH};
use super::training::training;

#[derive(Default)]
pub(super) struct Cases(Vec<Case>);

impl Cases {
    pub(super) fn add(
        &mut self,
        name: String,
        build: impl FnOnce(&mut CaseBuilder) -> Built,
    ) -> Result<(), GraphError> {
        self.add_many(name, |builder| Ok(vec![build(builder)?]))
    }

    pub(super) fn add_many(
        &mut self,
        name: String,
        build: impl FnOnce(&mut CaseBuilder) -> Result<Vec<Value>, GraphError>,
    ) -> Result<(), GraphError> {
        let mut builder = CaseBuilder::new(self.0.len() as u64);
        let outputs = build(&mut builder)?;
        self.0.push(builder.finish(name, &outputs)?);
        Ok(())
    }
}

pub(super) fn cases() -> Result<Vec<Case>, GraphError> {
    let mut cases = Cases::default();
    for group in [
        products,
        convolutions,
        attentions,
        lines,
        operands,
        long_sums,
        special_values,
        faults,
        long_lines,
        layers,
        endings,
        moves,
        training,
        types,
        backward,
        loops,
        quantized,
        decoding,
    ] {
        group(&mut cases)?;
    }
    Ok(cases.0)
}

/// A bias, a residual and an activation, as follow most heavy nodes.
fn epilogue(d: &mut CaseBuilder, x: Value, bias_shape: &[usize]) -> Built {
    let shape = d.b.graph().shape(x).to_vec();
    let (bias, residual) = (d.weight(bias_shape)?, d.input(&shape)?);
    let x = d.b.binary(BinaryOp::Add, bias, x)?;
    let x = d.b.binary(BinaryOp::Sub, x, residual)?;
    d.b.unary(UnaryOp::Gelu, x)
}

fn products(cases: &mut Cases) -> Result<(), GraphError> {
    let edges = (1..=7).flat_map(|m| [1, 9, 16, 31, 48, 64, 65].map(|n| [m, 5, n]));
    for [m, k, n] in edges.chain([
        [1, 1700, 130],
        [13, 3100, 17],
        [430, 9, 70],
        [50, 64, 200],
        [3, 0, 4],
        [0, 3, 4],
    ]) {
        cases.add(format!("matmul {m}×{k}×{n}"), |d| {
            let (a, mut b) =
                (d.input(&[m, k])?, d.weight(&if m % 2 == 0 { [n, k] } else { [k, n] })?);
            if m % 2 == 0 {
                b = d.b.transpose_matrices(b)?;
            }
            let product = d.b.push(Op::MatMul, &[a, b])?;
            epilogue(d, product, &[n])
        })?;
    }
    cases.add("batched matmul".into(), |d| {
        let (a, b) = (d.input(&[2, 3, 40, 25])?, d.input(&[2, 3, 40, 70])?);
        let a = d.b.transpose_matrices(a)?;
        let product = d.b.push(Op::MatMul, &[a, b])?;
        epilogue(d, product, &[3, 1, 1])
    })
}

fn convolutions(cases: &mut Cases) -> Result<(), GraphError> {
    // The channels, filters, groups, window size, stride and image size.
    for [c, f, groups, size, stride, len] in [
        [3, 20, 1, 3, 1, 16],
        [8, 8, 8, 3, 2, 21],
        [6, 140, 2, 1, 1, 9],
        [50, 5, 1, 3, 2, 7],
        [70, 70, 70, 5, 1, 7],
        [6, 12, 6, 3, 1, 8],
    ] {
        cases.add(
            format!(
                "conv {c}→{f}, {groups} groups, size {size}, stride {stride}, then 1×1 and pooling"
            ),
            |d| {
                let padding = Padding { before: size / 2, between: 0, after: size / 2 };
                let window = Window { stride, padding, ..Window::of_size(size) };
                let (x, w) = (d.input(&[2, c, len, len])?, d.weight(&[f, c / groups, size, size])?);
                let x = d.b.push(Op::Conv { windows: vec![window; 2], groups }, &[x, w])?;
                let (x, w) = (d.b.with_scalar(BinaryOp::Max, x, 0.0)?, d.weight(&[18, f, 1, 1])?);
                let x = d
                    .b
                    .push(Op::Conv { windows: vec![Window::of_size(1); 2], groups: 1 }, &[x, w])?;
                let x = epilogue(d, x, &[18, 1, 1])?;
                let windows = vec![Window::of_size(1), Window::of_size(1), window, window];
                d.b.push(Op::WindowReduce { op: ReduceOp::Max, windows }, &[x])
            },
        )?;
    }
    Ok(())
}

fn attentions(cases: &mut Cases) -> Result<(), GraphError> {
    for [heads, queries, keys, depth] in
        [[3, 20, 20, 8], [1, 70, 90, 17], [2, 1, 130, 66], [8, 33, 16, 4]]
    {
        cases.add(
            format!("attention of {heads} heads, {queries} queries, {keys} keys, depth {depth}"),
            |d| {
                let mut operands = Vec::new();
                for len in [queries, keys, keys] {
                    let tokens = d.input(&[2, len, heads, depth])?;
                    operands.push(d.b.push(Op::Transpose(vec![0, 2, 1, 3]), &[tokens])?);
                }
                // The second row hides all its keys but the first.
                let hidden = |key| {
                    if key > keys {
                        f32::NEG_INFINITY
                    } else if key % 3 == 1 {
                        f32::MIN
                    } else {
                        0.0
                    }
                };
                let mask =
                    d.given(Tensor::new([2, 1, 1, keys], (0..2 * keys).map(hidden).collect())?)?;
                operands.push(d.b.broadcast(mask, &[2, heads, queries, keys])?);
                let mixed =
                    d.b.push(Op::Attention { scale: Real(0.25), guarded: false }, &operands)?;
                let tokens = d.b.push(Op::Transpose(vec![0, 2, 1, 3]), &[mixed])?;
                d.b.reshape(tokens, &[2, queries, heads * depth])
            },
        )?;
    }
    // The first query sees no key, and the last key is no number.
    for fill in [-1e4f32, 3.0, f32::NEG_INFINITY] {
        cases.add(format!("attention whose hidden scores become {fill}"), |d| {
            let (q, v, bias) = (d.input(&[2, 7, 4])?, d.input(&[2, 90, 3])?, d.input(&[2, 7, 90])?);
            let (known, unknown) =
                (d.input(&[2, 89, 4])?, d.given(Tensor::new([2, 1, 4], vec![f32::NAN; 8])?)?);
            let k = d.b.push(Op::Concat { axis: 1 }, &[known, unknown])?;
            let flags = (0..2 * 7 * 90).map(|at| !(70..70 + at / 90 % 7).contains(&(at % 90)));
            let hidden = d.given(Tensor::new([2, 7, 90], flags.collect())?)?;
            let fill = d.given(Tensor::new([1], vec![fill])?)?;
            let mask = d.b.elementwise(Op::Select, &[hidden, fill, bias])?;
            d.b.push(
                Op::MaskedAttention { scale: Real(0.5), guarded: true },
                &[q, k, v, mask, hidden],
            )
        })?;
    }
    cases.add("the spectra of real signals".into(), |d| {
        let x = d.input(&[3, 48, 1])?;
        d.b.push(Op::Fourier { len: 48, inverse: false, one_sided: true }, &[x])
    })?;
    // A backend may skip hidden keys only where they cannot count.
    for (hidden, last_key, last_value) in [
        (f32::MIN, 1.0, 1.0),
        (-1e4, 1.0, 1.0),
        (-200.0, 1e3, 1.0),
        (f32::NEG_INFINITY, f32::NAN, 1.0),
        (f32::NEG_INFINITY, 1.0, f32::INFINITY),
    ] {
        let name = format!("causal attention that hides {last_key} and {last_value} by {hidden}");
        cases.add(name, |d| {
            const LEN: usize = 75;
            let mut operands = vec![d.input(&[LEN, 8])?];
            for last in [last_key, last_value] {
                let parts =
                    [d.input(&[LEN - 1, 8])?, d.given(Tensor::new([1, 8], vec![last; 8])?)?];
                operands.push(d.b.push(Op::Concat { axis: 0 }, &parts)?);
            }
            // No row sees the last key.
            let bias = |at: usize| if at % LEN > (at / LEN).min(LEN - 2) { hidden } else { 0.0 };
            operands.push(d.given(Tensor::new([LEN, LEN], (0..LEN * LEN).map(bias).collect())?)?);
            d.b.push(Op::Attention { scale: Real(0.5), guarded: false }, &operands)
        })?;
    }
    for (dtype, guarded) in
        [DType::F32, DType::F16].into_iter().flat_map(|t| [(t, false), (t, true)])
    {
        for [queries, keys, depth] in [[5, 3, 4], [70, 131, 64]] {
            let name = format!(
                "attention of {dtype} to {keys} keys, in rows without a softmax, guarded: {guarded}"
            );
            cases.add(name, |d| {
                let mut operands = Vec::new();
                for len in [queries, keys, keys] {
                    operands.push(d.data(dtype, &[2, len, depth]).and_then(|x| d.given(x))?);
                }
                let bias = |at: usize| match (at / keys % 5, at % keys) {
                    (0, _) => f64::NEG_INFINITY,
                    (1, 1) => f64::NAN,
                    (2, 2) => f64::INFINITY,
                    (3, key) if key + 2 < keys => f64::NEG_INFINITY,
                    _ => 0.0,
                };
                let info = TensorInfo::new(dtype, [2, queries, keys])?;
                operands.push(d.given(Tensor::from_fn(info, |at| Scalar::Float(bias(at)))?)?);
                d.b.push(Op::Attention { scale: Real(0.125), guarded }, &operands)
            })?;
        }
    }
    Ok(())
}

fn line_ops(axis: usize) -> impl Iterator<Item = Op> {
    let whole = [true, false].map(|flag| {
        [
            Op::Softmax { axis, log: flag },
            Op::Normalize { axis, epsilon: Real(1e-5), centered: flag },
        ]
    });
    whole.into_iter().flatten().chain(REDUCTIONS.map(|op| Op::Reduce { op, axes: vec![axis] }))
}

fn lines(cases: &mut Cases) -> Result<(), GraphError> {
    for (shape, axis) in [([70, 385], 1), ([3, 5000], 1), ([5000, 3], 0), ([40, 500], 0)] {
        for op in
            line_ops(axis).filter(|op| !matches!(op, Op::Reduce { op: ReduceOp::Product, .. }))
        {
            cases.add(format!("{op:?} of {shape:?}"), |d| {
                let x = d.input(&shape)?;
                let y = d.b.push(op, &[x])?;
                epilogue(d, y, &[1])
            })?;
        }
    }
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        cases.add(format!("a large strided copy of {dtype}"), |d| {
            let x = d.data(dtype, &[150, 160]).and_then(|x| d.given(x))?;
            let x = d.b.slice_axis(x, 0, SliceAxis { start: 149, step: -1, len: 140 })?;
            d.b.transpose_matrices(x)
        })?;
    }
    cases.add("a long chain with many live values".into(), |d| {
        let mut values = vec![d.input(&[20_000])?];
        for op in SMOOTH.into_iter().cycle().take(30) {
            let last = values[values.len() - 1];
            let squashed = d.b.unary(UnaryOp::Tanh, last)?;
            values.push(d.b.unary(op, squashed)?);
        }
        values[1..].iter().try_fold(values[0], |sum, &value| d.b.binary(BinaryOp::Add, sum, value))
    })
}

/// An input of `shape` that is a view: `axis` starts late and has `step`, and may lie innermost.
fn viewed(
    d: &mut CaseBuilder,
    shape: &[usize],
    axis: usize,
    step: isize,
    innermost: bool,
) -> Built {
    let (mut stored, len) = (shape.to_vec(), shape[axis]);
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.swap(axis, if innermost { shape.len() - 1 } else { axis });
    stored[axis] = 2 * len + 1;
    let x = d.input(&order.iter().map(|&i| stored[i]).collect::<Vec<_>>())?;
    let x = d.b.push(Op::Transpose(order), &[x])?;
    d.b.slice_axis(x, axis, SliceAxis { start: if step < 0 { len } else { 1 }, step, len })
}

/// Each heavy primitive, on operands of other layouts and types.
fn operands(cases: &mut Cases) -> Result<(), GraphError> {
    let (one, padding) = (Window::of_size(1), Padding { before: 2, between: 1, after: 2 });
    let wide = Window { padding, ..Window::of_size(5) };
    let heavy: [(Op, &[&[usize]]); 9] = [
        (Op::MatMul, &[&[7, 3], &[3, 5]]),
        (Op::MatMul, &[&[2, 7, 3], &[2, 3, 5]]),
        (Op::Conv { windows: vec![one], groups: 1 }, &[&[1, 4, 3], &[6, 4, 1]]),
        (Op::Conv { windows: vec![wide], groups: 2 }, &[&[2, 4, 3], &[6, 2, 5]]),
        (Op::WindowReduce { op: ReduceOp::Sum, windows: vec![wide, one] }, &[&[3, 5]]),
        (Op::Reduce { op: ReduceOp::Max, axes: vec![0, 2] }, &[&[2, 3, 5]]),
        (Op::Softmax { axis: 1, log: false }, &[&[2, 3, 5]]),
        (Op::Normalize { axis: 1, epsilon: Real(0.25), centered: true }, &[&[2, 3, 5]]),
        (
            Op::Attention { scale: Real(0.5), guarded: false },
            &[&[2, 7, 3], &[2, 5, 3], &[2, 5, 4], &[2, 7, 5]],
        ),
    ];
    for (op, shapes) in heavy {
        let layouts = [1, -1, 2].into_iter().flat_map(|step| [(step, false), (step, true)]);
        for (axis, (step, inner)) in layouts.flat_map(|l| (0..shapes[0].len()).map(move |i| (i, l)))
        {
            cases.add(
                format!("{op:?} of steps of {step} on axis {axis}, innermost: {inner}"),
                |d| {
                    let x = shapes.iter().map(|shape| viewed(d, shape, axis, step, inner));
                    let x = x.collect::<Result<Vec<_>, _>>()?;
                    let y = d.b.push(op.clone(), &x)?;
                    let shape = d.b.graph().shape(y).to_vec();
                    let addend = viewed(d, &shape, axis, step, !inner)?;
                    d.b.binary(BinaryOp::Add, y, addend)
                },
            )?;
        }
        for dtype in [DType::F64, DType::F16] {
            cases.add(format!("{op:?} of {dtype}"), |d| {
                let x = shapes.iter().map(|shape| d.data(dtype, shape).and_then(|x| d.given(x)));
                let x = x.collect::<Result<Vec<_>, _>>()?;
                d.b.push(op.clone(), &x)
            })?;
        }
    }
    // Products of sixteenths are exact, so they may be compared.
    cases.add("a product that ends as bool".into(), |d| {
        let operands = [d.input(&[7, 3])?, d.weight(&[3, 70])?];
        let product = d.b.push(Op::MatMul, &operands)?;
        d.b.with_scalar(BinaryOp::Less, product, 0.5)
    })?;
    cases.add("a table that is gathered from, added and multiplied by".into(), |d| {
        let (table, index) = (d.weight(&[3, 3])?, d.given(Tensor::new([3], vec![2i64, 0, 0])?)?);
        let rows = d.b.push(Op::Gather { axis: 0 }, &[table, index])?;
        let sum = d.b.binary(BinaryOp::Add, rows, table)?;
        d.b.push(Op::MatMul, &[sum, table])
    })
}

/// Small terms that vanish if each in turn is added to a large total.
fn long_sums(cases: &mut Cases) -> Result<(), GraphError> {
    const LEN: usize = 1 << 15;
    let sum = |axis| Op::Reduce { op: ReduceOp::Sum, axes: vec![axis] };
    for (op, shape, [first, rest]) in [
        (Op::Softmax { axis: 1, log: false }, [1, LEN], [0f32, -16.7]),
        (sum(1), [1, LEN], [1.0, 5.5e-8]),
        (sum(0), [LEN / 2, 2], [1.0, 5.5e-8]),
    ] {
        cases.add(format!("{op:?} of one large and very many small terms"), |d| {
            let terms = (0..LEN).map(|i| if i == 0 { first } else { rest }).collect();
            let x = d.given(Tensor::new(shape, terms)?)?;
            d.b.push(op, &[x])
        })?;
    }
    Ok(())
}

fn special_values(cases: &mut Cases) -> Result<(), GraphError> {
    const SPECIAL: [f32; 14] = [
        f32::NAN,
        f32::INFINITY,
        f32::NEG_INFINITY,
        0.0,
        -0.0,
        0.5,
        -1.5,
        2.5,
        1e-40,
        88.0,
        -88.0,
        200.0,
        1e30,
        -1e30,
    ];
    let special =
        |d: &mut CaseBuilder, shape: [usize; 2]| d.given(Tensor::new(shape, SPECIAL.to_vec())?);
    for op in SMOOTH.into_iter().chain(ROUNDINGS).chain([UnaryOp::Exp, UnaryOp::Log, UnaryOp::Sqrt])
    {
        cases.add(format!("{op:?} of special values"), |d| {
            let x = special(d, [1, SPECIAL.len()])?;
            d.b.unary(op, x)
        })?;
    }
    for op in ARITHMETIC.into_iter().chain(COMPARISONS).chain([BinaryOp::Div]) {
        cases.add(format!("{op:?} of special values"), |d| {
            let (a, b) = (special(d, [1, SPECIAL.len()])?, special(d, [SPECIAL.len(), 1])?);
            d.b.binary(op, a, b)
        })?;
    }
    for (dtype, tiny) in [(DType::F64, 1e-300), (DType::BF16, 1e-40), (DType::I64, -3.0)] {
        cases.add(format!("{tiny:e} as {dtype} is true, beside its own value"), |d| {
            let info = TensorInfo::new(dtype, [2])?;
            let x = d.given(Tensor::from_fn(info, |i| Scalar::Float(tiny * i as f64))?)?;
            let (truth, number) = (d.b.cast(x, DType::Bool)?, d.b.cast(x, DType::F32)?);
            let one = d.b.cast(truth, DType::F32)?;
            d.b.binary(BinaryOp::Sub, one, number)
        })?;
    }
    for axis in [0, 1] {
        for op in line_ops(axis) {
            cases.add(format!("{op:?} with a NaN or an infinity in each place"), |d| {
                let element =
                    |i: usize| if i / 19 % 19 == i % 19 { SPECIAL[i / (19 * 19)] } else { 1.0 };
                let x =
                    d.given(Tensor::new([3 * 19, 19], (0..3 * 19 * 19).map(element).collect())?)?;
                let x = if axis == 0 { d.b.transpose_matrices(x)? } else { x };
                d.b.push(op, &[x])
            })?;
        }
    }
    Ok(())
}

fn faults(cases: &mut Cases) -> Result<(), GraphError> {
    for index in [5i64, -6, i64::MIN] {
        cases.add(format!("gather at {index} of 5"), |d| {
            let (table, index) = (d.weight(&[5, 3])?, d.given(Tensor::new([2], vec![0, index])?)?);
            d.b.push(Op::Gather { axis: 0 }, &[table, index])
        })?;
    }
    for op in [BinaryOp::Div, BinaryOp::Rem, BinaryOp::Pow] {
        for (source, place) in
            [("input", CaseBuilder::given as fn(&mut _, _) -> _), ("weight", CaseBuilder::stored)]
        {
            cases.add(format!("integer {op:?} of {source}s that divides by zero"), |d| {
                let a = place(d, Tensor::new([2], vec![1i32, 0])?)?;
                let b = place(d, Tensor::new([2], vec![0i32, -1])?)?;
                d.b.binary(op, a, b)
            })?;
        }
    }
    Ok(())
}
