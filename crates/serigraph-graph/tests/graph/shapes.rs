//! What the shape rules refuse.

use serigraph_core::DType;
use serigraph_graph::ReduceOp::{Max, Product, Sum};
use serigraph_graph::{AttentionOperand, BinaryOp, Distribution, Op, Real, UnaryOp, Window};

use crate::expression::{fibonacci, graph, graph_of, padding, run, single, slice, window};
use crate::primitives::{Case, cases};
use crate::table::{each, info, refused, same, tensors};

const HUGE: usize = usize::MAX;

#[rustfmt::skip]
fn refusals() -> Vec<Case> {
    let conv = |window, groups| Op::Conv { windows: vec![window], groups };
    let pool = |op, window| Op::WindowReduce { op, windows: vec![window] };
    let random = |dtype| Op::Random { distribution: Distribution::Normal, dtype, seed: 0 };
    let gradient = || Op::AttentionGradient { scale: Real(1.0), guarded: false, of: AttentionOperand::Keys };
    let looped = |body: serigraph_graph::Graph| Op::Loop { trips: 1, body: body.into() };
    let (one, attention) = (Window::of_size(1), || Op::Attention { scale: Real(1.0), guarded: false });
    vec![
        (Op::Iota { info: info("[]"), axis: 0 }, "", "no such axis"),
        (Op::QuantizedMatMul(DType::I8), "u8[1,2]; u8[2,1]; u8[1,1]; u8[1,1]", "int32 or float32"),
        (Op::QuantizedMatMul(DType::I32), "i32[1,2]; u8[2,1]; i32[1,1]; u8[1,1]", "8-bit integers"),
        (Op::QuantizedMatMul(DType::I32), "u8[1,2]; u8[2,1]; u8[1,2]; u8[1,1]", "size 1 on the summed axis"),
        (Op::QuantizedMatMul(DType::I32), "u8[1,2]; u8[2,1]; u8[1,1]; i8[1,1]", "like their operand"),
        (gradient(), "[1,1]; [2,1]; [2,3]; [1,2]; [1,1]", "shape of the forward result"),
        (gradient(), "[1,1]; [2,1]; [2,3]; [1,3]; [1,3]", "one expected sum"),
        (Op::FilterGradient { windows: vec![one], groups: 0 }, "[1,2,3]; [1,2,3]", "groups must divide"),
        (Op::FilterGradient { windows: vec![one], groups: 1 }, "[1,2,3]; [1,2,2]", "shape of the forward result"),
        (Op::MaxPoolGradient { windows: vec![one] }, "[3]; [2]", "shape of the forward result"),
        (Op::GeluSlope, "i32[1]", "floats"),
        (Op::Quantize, "[2]; [2]; i32[2]", "8-bit zero point"),
        (Op::QuantizationScale, "[2]; [1]", "one type and shape"),
        (Op::Unary(UnaryOp::Not), "[1]", "booleans or integers"),
        (Op::Unary(UnaryOp::Neg), "bool[1]", "numbers"),
        (Op::Unary(UnaryOp::Exp), "i32[1]", "Exp cannot take (int32[1]): it takes floats"),
        (Op::Binary(BinaryOp::Add), "[2]; [1]", "one type and shape"),
        (Op::Binary(BinaryOp::Less), "[2]; f64[2]", "one type and shape"),
        (Op::Binary(BinaryOp::Add), "bool[1]; bool[1]", "numbers"),
        (Op::Binary(BinaryOp::Xor), "[1]; [1]", "booleans or integers"),
        (Op::Binary(BinaryOp::Add), "[1]", "wrong number of operands"),
        (Op::Cast(DType::F64), "u8[4611686018427387904]", "too large"),
        (Op::Select, "u8[1]; [1]; [1]", "must be bool"),
        (Op::Select, "bool[2]; [1]; [1]", "alike"),
        (Op::Reduce { op: Sum, axes: vec![0, 0] }, "[2,2]", "ascend"),
        (Op::Reduce { op: Sum, axes: vec![HUGE] }, "[2]", "no such axis"),
        (Op::Reduce { op: Sum, axes: vec![0] }, "bool[2]", "numbers"),
        (Op::Scan { op: Product, axis: 0, reverse: false }, "bool[2]", "numbers"),
        (Op::Scan { op: Sum, axis: 1, reverse: false }, "[2]", "no such axis"),
        (Op::Reshape(vec![3]), "[2]", "element count"),
        (Op::Reshape(vec![1 << 63, 2]), "[0]", "element count"),
        (Op::Reshape(vec![0, HUGE]), "[0]", "too large"),
        (Op::Transpose(vec![0, 0]), "[2,2]", "each axis once"),
        (Op::Transpose(vec![HUGE]), "[2]", "each axis once"),
        (Op::Broadcast(vec![4]), "[2]", "only size 1"),
        (Op::Broadcast(vec![1, 2]), "[2]", "each axis"),
        (Op::Broadcast(vec![HUGE]), "[1]", "too large"),
        (slice(&[(0, 0, 1)]), "[3]", "does not fit"),
        (slice(&[(2, 1, 2)]), "[3]", "does not fit"),
        (slice(&[(0, -1, 2)]), "[3]", "does not fit"),
        (slice(&[(3, -1, 2)]), "[3]", "does not fit"),
        (slice(&[(HUGE, isize::MAX, HUGE)]), "[3]", "does not fit"),
        (slice(&[(0, isize::MIN, 3)]), "[3]", "does not fit"),
        (Op::Pad(vec![padding([0; 3])]), "[2]; [1]", "scalar"),
        (Op::Pad(vec![padding([HUGE, 0, 0])]), "[2]; []", "overflows"),
        (Op::Pad(vec![padding([0, HUGE, 0])]), "[1]; []", "overflows"),
        (Op::Pad(vec![padding([0, HUGE / 2, 0])]), "[3]; []", "overflows"),
        (Op::Concat { axis: 0 }, "", "wrong number"),
        (Op::Concat { axis: 0 }, "[1,2]; [1,3]", "only on the axis"),
        (Op::Concat { axis: 1 }, "[1,2]; [1]", "only on the axis"),
        (Op::Concat { axis: 0 }, "u8[9223372036854775807]; u8[9223372036854775807]; u8[2]", "overflows"),
        (Op::Gather { axis: 0 }, "[2]", "needs an index"),
        (Op::Gather { axis: 0 }, "[2]; [1]", "integers"),
        (Op::Gather { axis: 0 }, "[2,2]; i64[1]; i64[2]", "one shape"),
        (Op::Gather { axis: HUGE }, "[2]; i64[1]", "no such axis"),
        (Op::Scatter { axis: 0, combine: None }, "[2]; [2]; i64[1]", "do not match"),
        (Op::Scatter { axis: 0, combine: Some(Sum) }, "bool[2]; bool[1]; i64[1]", "numbers"),
        (Op::MatMul, "[2]; [2,2]", "matrices"),
        (Op::MatMul, "[2,3]; [2,3]", "inner sizes"),
        (Op::MatMul, "[2,1,1]; [1,1,1]", "leading axes"),
        (Op::MatMul, "[1,1]; f16[1,1]", "one type"),
        (Op::MatMul, "[4294967296,0]; [0,4294967296]", "too large"),
        (conv(one, 1), "[1]; [1]", "channel axis"),
        (conv(one, 0), "[1,0,1]; [0,1,1]", "groups"),
        (conv(one, 2), "[1,2,1]; [3,1,1]", "groups"),
        (conv(one, HUGE), "[1,2,1]; [0,2,1]", "channel counts"),
        (conv(one, 1), "[1,1,4]; [1,1,2]", "filters' size"),
        (conv(one, 1), "[1,1,4,4]; [1,1,1]", "each axis"),
        (pool(Max, window(1, 0, 1, [0; 3])), "[2]", "start at 1"),
        (pool(Max, window(0, 1, 1, [0; 3])), "[2]", "start at 1"),
        (pool(Max, window(3, 1, HUGE, [0; 3])), "[2]", "overflows"),
        (pool(Sum, one), "bool[2]", "numbers"),
        (Op::Sort { axis: 0, descending: false }, "[]", "no such axis"),
        (random(DType::F32), "i32[1]", "int64"),
        (random(DType::I32), "i64[1]", "floats"),
        (Op::DynamicSlice { axis: 0, len: 3 }, "[2]; i64[]", "longer than the axis"),
        (Op::DynamicSlice { axis: 0, len: 1 }, "[2]; i64[1]", "integer scalar"),
        (Op::DynamicUpdate { axis: 1 }, "[2]; [2]; i64[]", "no such axis"),
        (Op::DynamicUpdate { axis: 0 }, "[2,2]; [1,1]; i64[]", "only on the axis"),
        (fibonacci(1), "i64[]; i64[]", "trip number"),
        (looped(graph("i64[]; [2]", |x| x[0])), "[2]", "leading operands"),
        (looped(graph_of("i64[]; [2]", |_| vec![])), "[2]", "leading operands"),
        (looped(graph("i64[]; [2]", |x| x[1].parameter("w", "[2]"))), "[2]", "weights as operands"),
        (Op::Softmax { axis: 0, log: false }, "i32[2]", "floats"),
        (Op::Normalize { axis: 1, epsilon: Real(0.0), centered: true }, "[2]", "no such axis"),
        (attention(), "[1,2]; [3,2]; f16[3,1]", "types differ"),
        (attention(), "[1,2]; [3,2]; [4,1]", "inner sizes"),
        (attention(), "[2,1,2]; [3,2]; [3,1]", "leading axes"),
        (attention(), "[2,2]; [3,2]; [3,1]; [1,3]", "mask"),
    ]
}

#[test]
fn bad_operands_are_refused_with_the_reason() {
    each(&refusals(), |(op, operands, reason)| refused(single(op, operands), reason));
}

/// Crosses every primitive of both tables with every small set of operands in them.
#[test]
fn whatever_a_rule_accepts_evaluates_to_the_promised_types() {
    let rows = [cases(), refusals()].concat();
    let small =
        |text: &&str| text.split_terminator(';').all(|x| info(x).shape().iter().all(|&d| d < 9));
    let operand_sets: Vec<_> = rows.iter().map(|row| row.1).filter(small).collect();
    each(&rows, |(op, ..)| {
        operand_sets.iter().try_for_each(|operands| {
            let Ok(graph) = single(op, operands) else { return Ok(()) };
            let Ok(results) = run(&graph, &tensors(operands)) else { return Ok(()) };
            let promised = graph.outputs().iter().map(|output| graph.info(output.value));
            same(results.iter().map(|y| y.info()).collect::<Vec<_>>(), promised.collect())
        })
    });
}
