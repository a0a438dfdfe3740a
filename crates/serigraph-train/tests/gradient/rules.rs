//! Each primitive's rule.

use std::collections::BTreeSet;
use std::sync::Arc;

use serigraph_core::{DType, TensorInfo};
use serigraph_graph::BinaryOp::{self, Add, Div, Less, Max, Min, Mul, Pow, Rem, Sub};
use serigraph_graph::{
    Builder, Cell, Check, Distribution, Op, Padding, Primitive, Real, ReduceOp, SliceAxis, UnaryOp,
    Value, Window,
};
use serigraph_options::AutodiffStitchStrategy as Stitch;
use serigraph_train::{Backward, reached};

use crate::case::{Built, Case, CaseBuilder, SEED, compare};

const REDUCTIONS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min];

fn window(size: usize, stride: usize, dilation: usize, pads: [usize; 3]) -> Window {
    Window { size, stride, dilation, padding: padding(pads) }
}

fn padding([before, between, after]: [usize; 3]) -> Padding {
    Padding { before, between, after }
}

fn slice(start: usize, step: isize, len: usize) -> SliceAxis {
    SliceAxis { start, step, len }
}

#[derive(Default)]
struct Table(Vec<(String, Case)>);

impl Table {
    fn add(&mut self, name: impl Into<String>, build: impl FnOnce(&mut CaseBuilder) -> Built) {
        let mut builder = CaseBuilder::new(DType::F64, self.0.len() as u64);
        let result = build(&mut builder).unwrap();
        self.0.push((name.into(), builder.weigh(result)));
    }

    fn op(&mut self, op: Op, shapes: &[&[usize]]) {
        self.add(format!("{op:?} of {shapes:?}"), |d| d.on(op, shapes));
    }
}

fn elementwise(t: &mut Table) {
    use UnaryOp::*;
    for op in
        [Neg, Abs, Sign, Floor, Ceil, Round, Exp, Sin, Cos, Tanh, Sigmoid, Erf, Gelu, GeluTanh]
    {
        t.add(format!("{op:?}"), |d| {
            let x = d.weight_of(&[6], &[-3.1, -1.2, -0.3, 0.1, 0.8, 2.6]);
            d.b.unary(op, x)
        });
    }
    for op in [Sqrt, Log] {
        t.add(format!("{op:?}"), |d| {
            let x = d.weight_of(&[3], &[0.2, 1.0, 7.0]);
            d.b.unary(op, x)
        });
    }
    for op in [Add, Sub, Mul, Div, Rem, Max, Min] {
        t.op(Op::Binary(op), &[&[2, 4], &[2, 4]]);
        t.add(format!("{op:?} with itself"), |d| {
            let x = d.weight(&[4]);
            d.b.binary(op, x, x)
        });
    }
    for (op, number) in [(Max, 0.0), (Min, 0.1), (Div, 3.0), (Pow, 2.0), (Pow, 3.0), (Pow, 0.0)] {
        t.add(format!("{op:?} with {number}"), |d| {
            let x = d.weight(&[8]);
            d.b.with_scalar(op, x, number)
        });
    }
    t.add("Pow", |d| {
        let (base, exponent) = (d.weight_of(&[3], &[0.3, 1.0, 2.5]), d.weight(&[3]));
        d.b.binary(Pow, base, exponent)
    });
    t.add("Select", |d| {
        let (x, y) = (d.weight(&[8]), d.weight(&[8]));
        let less = d.b.binary(Less, x, y)?;
        d.b.push(Op::Select, &[less, y, x])
    });
    t.add("Checked", |d| {
        let (x, excused) = (d.weight(&[2]), d.input_of(DType::Bool, &[2], &[0.0, 1.0]));
        d.b.push(Op::Checked(Check::Finite), &[x, excused])
    });
    t.add("a cast through integers", |d| {
        let x = d.weight_of(&[2], &[1.5, -2.5]);
        let whole = d.b.cast(x, DType::I32)?;
        let whole = d.b.cast_like(whole, x)?;
        d.b.binary(Mul, whole, x)
    });
    t.add("dropout", |d| {
        let (x, info) = (d.weight(&[2, 4]), TensorInfo::new(DType::F64, [2, 4])?);
        let draws = d.b.random(Distribution::Uniform, &info, 3)?;
        let keeps = d.b.with_scalar(Less, draws, 0.5)?;
        let keeps = d.b.cast_like(keeps, x)?;
        d.b.binary(Mul, x, keeps)
    });
}

fn movement(t: &mut Table) {
    t.op(Op::Reshape(vec![3, 2]), &[&[2, 3]]);
    t.op(Op::Transpose(vec![2, 0, 1]), &[&[2, 3, 4]]);
    t.op(Op::Broadcast(vec![2, 3, 2]), &[&[1, 3, 1]]);
    t.op(Op::Broadcast(vec![0, 3]), &[&[1, 3]]);
    t.op(Op::Slice(vec![slice(4, -2, 2), slice(1, 3, 2)]), &[&[5, 6]]);
    t.op(Op::Slice(vec![slice(2, -1, 3), slice(1, 7, 1)]), &[&[3, 2]]);
    t.op(Op::Slice(vec![slice(0, 1, 2), slice(1, 1, 2)]), &[&[2, 5]]);
    t.add("slices that overlap", |d| {
        let (x, mut parts) = (d.weight(&[2, 7]), Vec::new());
        for (start, len) in [(4, 2), (0, 2), (1, 3), (0, 2)] {
            parts.push(d.b.slice_axis(x, 1, SliceAxis::range(start, len))?);
        }
        d.b.push(Op::Concat { axis: 1 }, &parts)
    });
    t.op(Op::Pad(vec![padding([1, 0, 2]), padding([0, 2, 1])]), &[&[2, 3], &[]]);
    t.op(Op::Pad(vec![padding([1, 0, 2])]), &[&[0], &[]]);
    t.op(Op::Concat { axis: 1 }, &[&[2, 1], &[2, 0], &[2, 3]]);
    t.add("Gather", |d| {
        let (x, picks) = (d.weight(&[4, 2]), d.indices(&[2, 2], &[3.0, -1.0, 0.0, 2.0]));
        d.b.push(Op::Gather { axis: 0 }, &[x, picks])
    });
    t.add("Gather with two indices", |d| {
        let picks = [d.indices(&[3], &[1.0, 0.0, 1.0]), d.indices(&[3], &[2.0, 0.0, -1.0])];
        let x = d.weight(&[2, 2, 3, 2]);
        d.b.push(Op::Gather { axis: 1 }, &[x, picks[0], picks[1]])
    });
    t.add("a gather in sorted order", |d| {
        let x = d.weight(&[5]);
        let order = d.b.push(Op::Sort { axis: 0, descending: true }, &[x])?;
        d.b.push(Op::Gather { axis: 0 }, &[x, order])
    });
    for combine in REDUCTIONS.map(Some).into_iter().chain([None]) {
        t.add(format!("Scatter by {combine:?}"), |d| {
            let picks = d.indices(&[2, 2], &[3.0, 1.0, -1.0, 3.0]);
            let (x, updates) = (d.weight(&[2, 4, 2]), d.weight(&[2, 2, 2, 2]));
            d.b.push(Op::Scatter { axis: 1, combine }, &[x, updates, picks])
        });
    }
    t.add("DynamicSlice", |d| {
        let (x, start) = (d.weight(&[2, 5]), d.indices(&[], &[2.0]));
        d.b.push(Op::DynamicSlice { axis: 1, len: 2 }, &[x, start])
    });
    t.add("DynamicUpdate", |d| {
        let operands = [d.weight(&[2, 5]), d.weight(&[2, 3]), d.indices(&[], &[1.0])];
        d.b.push(Op::DynamicUpdate { axis: 1 }, &operands)
    });
    t.add("Loop", |d| {
        let (mut body, info) = (Builder::new(), TensorInfo::new(DType::F64, [2, 2])?);
        body.input("trip", TensorInfo::scalar(DType::I64))?;
        let operands = [body.input("state", info.clone())?, body.input("w", info)?];
        let product = body.push(Op::MatMul, &operands)?;
        let next = body.unary(UnaryOp::Tanh, product)?;
        body.output("next", next)?;
        d.on(Op::Loop { trips: 3, body: Arc::new(body.finish()) }, &[&[2, 2], &[2, 2]])
    });
}

fn reductions(t: &mut Table) {
    for op in REDUCTIONS {
        t.op(Op::Reduce { op, axes: vec![0, 2] }, &[&[2, 3, 2]]);
        t.op(Op::Scan { op, axis: 1, reverse: false }, &[&[2, 5]]);
        t.op(Op::Scan { op, axis: 0, reverse: true }, &[&[5, 2]]);
        for windows in [
            [window(1, 1, 1, [0; 3]), window(3, 2, 1, [1, 0, 1]), window(3, 2, 1, [1, 0, 1])],
            [window(2, 1, 1, [0; 3]), window(2, 2, 1, [0; 3]), window(1, 3, 1, [0; 3])],
            [window(1, 1, 1, [0; 3]), window(2, 1, 2, [1, 0, 0]), window(3, 2, 1, [0, 1, 2])],
        ] {
            t.op(Op::WindowReduce { op, windows: windows.to_vec() }, &[&[2, 5, 4]]);
        }
    }
    let op = ReduceOp::Product;
    for op in [Op::Reduce { op, axes: vec![1] }, Op::Scan { op, axis: 1, reverse: false }] {
        t.add(format!("{op:?} of zeros"), |d| {
            let x = d.weight_of(&[2, 4], &[0.5, 0.0, 2.0, 3.0, 1.5, 0.0, 4.0, 0.0]);
            d.b.push(op, &[x])
        });
    }
}

fn products(t: &mut Table) {
    t.op(Op::MatMul, &[&[2, 3], &[3, 4]]);
    t.op(Op::MatMul, &[&[2, 2, 3], &[2, 3, 2]]);
    t.op(Op::MatMul, &[&[2, 1, 2, 3], &[3, 2]]);
    t.op(Op::MatMul, &[&[2, 0], &[0, 2]]);
    t.op(Op::GeluSlope, &[&[3]]);
    t.op(Op::QuantizationScale, &[&[8], &[8]]);
    t.op(
        Op::FilterGradient { windows: vec![window(2, 1, 1, [0; 3])], groups: 1 },
        &[&[2, 2, 4], &[2, 1, 3]],
    );
    // The way back from so much padding has more positions than the input.
    t.op(
        Op::Conv { windows: vec![window(2, 1, 1, [1, 1, 4])], groups: 1 },
        &[&[1, 2, 3], &[2, 2, 2]],
    );
    t.add("a transposed right operand", |d| {
        let (x, w) = (d.weight(&[2, 2, 3]), d.weight(&[4, 3]));
        let w = d.b.transpose_matrices(w)?;
        d.b.push(Op::MatMul, &[x, w])
    });
    let windows = vec![window(3, 2, 1, [1, 0, 1]), window(2, 1, 1, [0; 3])];
    t.op(Op::Conv { windows: windows.clone(), groups: 1 }, &[&[2, 2, 4, 3], &[3, 2, 3, 2]]);
    t.op(Op::Conv { windows, groups: 2 }, &[&[2, 2, 4, 3], &[2, 1, 3, 2]]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let [size, stride, dilation, groups, rows] =
            [3, 3, 2, 2, 2].map(|most| rng.usize(1..=most));
        let windows = vec![window(size, stride, dilation, [5, 3, 4].map(|end| rng.usize(..end)))];
        let shapes = [[rows, 2 * groups, rng.usize(1..6)], [rng.usize(1..3) * groups, 2, size]];
        t.op(Op::Conv { windows: windows.clone(), groups }, &[&shapes[0], &shapes[1]]);
        t.op(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[&shapes[0][2..]]);
    }
}

fn whole_forms(t: &mut Table) {
    for flag in [false, true] {
        t.op(Op::Softmax { axis: 1, log: flag }, &[&[2, 3, 2]]);
        t.op(Op::Normalize { axis: 1, epsilon: Real(0.01), centered: flag }, &[&[2, 3, 2]]);
        let op = Op::Attention { scale: Real(0.6), guarded: flag };
        t.op(op.clone(), &[&[2, 2, 3], &[2, 4, 3], &[2, 4, 2]]);
        t.op(op, &[&[2, 3], &[3, 3], &[3, 2], &[2, 3]]);
        t.op(Op::Fourier { len: 6, inverse: flag, one_sided: true }, &[&[2, 4, 2]]);
        t.add("MaskedAttention", |d| {
            let [q, k, v, mask] = [[2, 3], [3, 3], [3, 2], [2, 3]].map(|shape| d.weight(&shape));
            let key = d.b.iota(DType::I64, &[2, 3], 1)?;
            let hidden = d.b.with_scalar(BinaryOp::Less, key, 1.0)?;
            d.b.push(
                Op::MaskedAttention { scale: Real(0.6), guarded: flag },
                &[q, k, v, mask, hidden],
            )
        });
    }
    for cell in
        [Cell::Rnn, Cell::Gru { resets_last: false }, Cell::Gru { resets_last: true }, Cell::Lstm]
    {
        let (op, gates) = (Op::Recurrent { cell, reversed: vec![false, true] }, cell.gates());
        t.op(op, &[&[2, 1, 4 * gates], &[2 * gates, 2, 2], &[4 * gates], &[cell.states(), 1, 4]]);
    }
    t.add("attention with a query that sees no key", |d| {
        let hidden = f64::NEG_INFINITY;
        let mask = d.input_of(DType::F64, &[2, 3], &[hidden, hidden, hidden, 0.0, hidden, 0.0]);
        let operands = [d.weight(&[2, 2]), d.weight(&[3, 2]), d.weight(&[3, 2]), mask];
        d.b.push(Op::Attention { scale: Real(0.6), guarded: true }, &operands)
    });
}

fn table(parts: &[fn(&mut Table)]) -> Vec<(String, Case)> {
    let mut table = Table::default();
    parts.iter().for_each(|part| part(&mut table));
    table.0
}

const ALL: &[fn(&mut Table)] = &[elementwise, movement, reductions, products, whole_forms];

#[test]
fn every_rule_agrees_with_central_differences() {
    let mut failures = Vec::new();
    for (name, case) in table(ALL) {
        let expected = case.differences();
        for in_parts in [false, true] {
            let settings = Backward { in_parts, decompose_sums: in_parts, ..case.settings() };
            let outcome = compare(&case.gradients(&settings), &expected, 1e-7);
            failures.extend(outcome.err().map(|error| format!("{name}: {error}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn whole_forms_agree_under_every_stitch() {
    for (name, case) in table(&[whole_forms]) {
        let expected = case.differences();
        for stitch in [Stitch::RecomputeAllNonInputs, Stitch::AddFwdOutputs] {
            let gradients = case.gradients(&Backward { stitch, ..case.settings() });
            assert_eq!(compare(&gradients, &expected, 1e-7), Ok(()), "{name}, {stitch:?}");
        }
    }
}

#[test]
fn the_table_has_every_primitive_and_every_function_of_floats() {
    let (mut primitives, mut labels) = (BTreeSet::new(), BTreeSet::new());
    for (_, case) in table(ALL) {
        primitives.extend(case.graph.nodes().iter().map(|node| node.op().primitive()));
        labels.extend(case.graph.nodes().iter().map(|node| node.op().label()));
    }
    // A gradient is differentiated through its expansion, and these are flat or take no floats.
    let flat = [
        Primitive::QuantizedMatMul,
        Primitive::QuantizedConv,
        Primitive::Quantize,
        Primitive::QuantizationZero,
        Primitive::BitCast,
        Primitive::TreeEnsemble,
    ];
    let has_rule =
        |kind: &Primitive| !kind.is_gradient() && !kind.is_decoding() && !flat.contains(kind);
    primitives.retain(has_rule);
    assert_eq!(primitives, Primitive::ALL.iter().copied().filter(has_rule).collect());
    let functions = every::<UnaryOp>().into_iter().map(Op::Unary);
    let functions = functions.chain(every::<BinaryOp>().into_iter().map(Op::Binary));
    for op in functions.filter(|op| !labels.contains(&op.label())) {
        let shapes = &[&[1][..]; 2][..1 + usize::from(matches!(op, Op::Binary(_)))];
        let mut builder = CaseBuilder::new(DType::F64, 0);
        let result = builder.on(op.clone(), shapes);
        assert!(!result.is_ok_and(|y| builder.b.graph().info(y).dtype().is_float()), "{op:?}");
    }
}

/// All the variants of a plain enum, by their numbers.
fn every<T: serde::de::DeserializeOwned>() -> Vec<T> {
    use serde::de::value::{Error, U32Deserializer};
    (0..).map_while(|number| T::deserialize(U32Deserializer::<Error>::new(number)).ok()).collect()
}

#[test]
fn exactly_the_weights_that_are_reached_get_one_part_each() {
    for (name, case) in table(ALL) {
        let parts = case.differentiate(&case.settings()).parts;
        let reached = reached(&case.graph, &[case.settings().loss]);
        assert_eq!(parts.len(), reached.len(), "{name}");
        assert_eq!(reached, parts.iter().map(|p| case.names[p.weight].clone()).collect(), "{name}");
        let steps = ["Sign", "Floor", "Ceil", "Round"].contains(&name.as_str());
        assert_eq!(reached.len(), if steps { 0 } else { case.names.len() }, "{name}");
    }
}

/// The gradient of the sum of what `build` makes of one weight.
fn slopes(
    dtype: DType,
    elements: &[f64],
    build: impl FnOnce(&mut Builder, serigraph_graph::Value) -> Built,
) -> Vec<f64> {
    let mut builder = CaseBuilder::new(dtype, 0);
    let x = builder.weight_of(&[elements.len()], elements);
    let result = build(&mut builder.b, x).unwrap();
    let case = builder.sum(result);
    case.gradients(&case.settings())[0].iter().map(|slope| slope / SEED).collect()
}

#[test]
fn ties_follow_pytorch() {
    let relu = slopes(DType::F64, &[-1.0, 0.0, 1.0], |b, x| b.with_scalar(Max, x, 0.0));
    assert_eq!(relu, [0.0, 0.0, 1.0]);
    assert_eq!(slopes(DType::F64, &[-1.0, 0.0], |b, x| b.unary(UnaryOp::Abs, x)), [-1.0, 0.0]);
    let most = slopes(DType::F64, &[2.0, 1.0, 2.0], |b, x| b.reduce(ReduceOp::Max, x, &[0]));
    assert_eq!(most, [0.5, 0.0, 0.5]);
    let pooled = slopes(DType::F64, &[1.0, 5.0, 5.0, 5.0, 5.0, 5.0], |b, x| {
        let (image, windows) = (b.reshape(x, &[2, 3])?, vec![Window::of_size(2); 2]);
        b.push(Op::WindowReduce { op: ReduceOp::Max, windows }, &[image])
    });
    assert_eq!(pooled, [0.0, 2.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn singular_points_that_the_loss_avoids_give_no_nan() {
    let square = slopes(DType::F64, &[-3.0, 0.0], |b, x| b.with_scalar(Pow, x, 2.0));
    assert_eq!(square, [-6.0, 0.0]);
    assert_eq!(slopes(DType::F64, &[0.0], |b, x| b.with_scalar(Pow, x, 0.0)), [0.0]);
    type Branch = fn(&mut Builder, Value) -> Built;
    let branches: [(Branch, f64); 3] = [
        (|b, x| b.unary(UnaryOp::Sqrt, x), 0.5),
        (|b, x| b.binary(Div, x, x), 0.0),
        (|b, x| b.unary(UnaryOp::Log, x).and_then(|log| b.binary(Mul, x, log)), 1.0),
    ];
    for (branch, at_one) in branches {
        let chosen = slopes(DType::F64, &[-1.0, 0.0, 1.0], |b, x| {
            let (untaken, branch) = (b.with_scalar(Less, x, 0.5)?, branch(b, x)?);
            b.push(Op::Select, &[untaken, x, branch])
        });
        assert_eq!(chosen, [1.0, 1.0, at_one]);
    }
}

#[test]
fn a_gradient_comes_back_through_casts_in_the_weight_s_type() {
    let squares = slopes(DType::F16, &[0.5, -3.0], |b, x| {
        let wide = b.cast(x, DType::F64)?;
        let squares = b.binary(Mul, wide, wide)?;
        b.cast_like(squares, x)
    });
    assert_eq!(squares, [1.0, -6.0]);
}
