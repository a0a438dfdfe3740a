//! Attention over a cache, as one over the longest past, of which a mask hides the rest.

use serigraph_core::{DType, Scalar};

use super::{Built, lines, zeros};
use crate::{Attending, BinaryOp, Builder, Op, SliceAxis, UnaryOp, Value};

pub(super) fn attention(
    b: &mut Builder,
    x: &[Value],
    Attending { scale, cap, window, longest }: Attending,
    keeps_softmax: bool,
) -> Built {
    use BinaryOp::{Add, And, Div, Equal, Less, LessOrEqual, Max, Min, Mul, Or, Sub};
    let &[queries, keys, values, starts, lengths, k, v, bias, sinks] = x else {
        unreachable!("it obeys the shape rule")
    };
    let q = b.widened(queries)?;
    let [rows, heads, tokens] = [0, 1, 2].map(|axis| b.graph().shape(q)[axis]);
    let [groups, new] = [1, 2].map(|axis| b.graph().shape(v)[axis]);
    let (all, zero) = (longest + new, zeros(b, q, &[])?);
    let (length, starts) =
        (b.reshape(lengths, &[rows, 1, 1, 1])?, b.reshape(starts, &[rows, groups, 1, 1])?);

    let offsets = b.iota(DType::I64, &[1, 1, longest, 1], 2)?;
    let (is_held, none) = (b.binary(Less, offsets, length)?, zeros(b, length, &[])?);
    let places = b.binary(Add, starts, offsets)?;
    let places = b.elementwise(Op::Select, &[is_held, places, none])?;
    let places = b.reshape(places, &[rows, groups, longest])?;
    let mut whole = |cache: Value, new: Value| {
        let past = b.push(Op::Gather { axis: 0 }, &[cache, places])?;
        let (past, new) = (b.cast_like(past, q)?, b.widened(new)?);
        let past = b.elementwise(Op::Select, &[is_held, past, zero])?;
        let (joined, len) =
            (b.push(Op::Concat { axis: 2 }, &[past, new])?, b.graph().shape(new)[3]);
        let joined = b.reshape(joined, &[rows, groups, 1, all, len])?;
        let shared = b.broadcast(joined, &[rows, groups, heads / groups, all, len])?;
        b.reshape(shared, &[rows, heads, all, len])
    };
    let (k, v) = (whole(keys, k)?, whole(values, v)?);

    let k = b.transpose_matrices(k)?;
    let product = b.push(Op::MatMul, &[q, k])?;
    let mut scores = b.with_scalar(Mul, product, scale.0)?;
    if cap.0 != 0.0 {
        let share = b.with_scalar(Div, scores, cap.0)?;
        let share = b.unary(UnaryOp::Tanh, share)?;
        scores = b.with_scalar(Mul, share, cap.0)?;
    }

    // A new key follows its row's length, and not the longest.
    let (column, token) =
        (b.iota(DType::I64, &[1, 1, 1, all], 3)?, b.iota(DType::I64, &[1, 1, tokens, 1], 2)?);
    let first_new = b.scalar(DType::I64, Scalar::Int(longest as i128))?;
    let (is_new, gap) =
        (b.binary(LessOrEqual, first_new, column)?, b.binary(Sub, first_new, length)?);
    let gap = b.elementwise(Op::Select, &[is_new, gap, none])?;
    let (key, query) = (b.binary(Sub, column, gap)?, b.binary(Add, length, token)?);
    let (distance, is_past) = (b.binary(Sub, query, key)?, b.binary(Less, column, length)?);
    let (exists, is_earlier) =
        (b.binary(Or, is_past, is_new)?, b.binary(LessOrEqual, none, distance)?);
    let mut is_seen = b.binary(And, exists, is_earlier)?;
    if let Some(window) = window {
        let is_near = b.with_scalar(Less, distance, window as f64)?;
        is_seen = b.binary(And, is_seen, is_near)?;
    }
    if let &[tables, len @ (1..)] = b.graph().shape(bias) {
        let last = b.scalar(DType::I64, Scalar::Int(len as i128 - 1))?;
        let column = b.binary(Sub, last, distance)?;
        let (column, bias) = (b.binary(Max, column, none)?, b.widened(bias)?);
        let (column, table) =
            (b.binary(Min, column, last)?, b.iota(DType::I64, &[1, tables, 1, 1], 1)?);
        let places = b.broadcast_together(&[table, column])?;
        let bias = b.push(Op::Gather { axis: 0 }, &[bias, places[0], places[1]])?;
        scores = b.binary(Add, scores, bias)?;
    }
    let hidden = b.with_scalar(Add, zero, f64::NEG_INFINITY)?;
    scores = b.elementwise(Op::Select, &[is_seen, scores, hidden])?;
    if b.info(sinks)?.elements() > 0 {
        let sinks = b.widened(sinks)?;
        let sinks = b.reshape(sinks, &[1, heads, 1, 1])?;
        let sinks = b.broadcast(sinks, &[rows, heads, tokens, 1])?;
        scores = b.push(Op::Concat { axis: 3 }, &[scores, sinks])?;
    }

    let shares = match keeps_softmax {
        true => b.push(Op::Softmax { axis: 3, log: false }, &[scores])?,
        false => lines::softmax(b, scores, 3, false)?,
    };
    let shares = b.slice_axis(shares, 3, SliceAxis::range(0, all))?;
    let mixed = b.push(Op::MatMul, &[shares, v])?;
    // A query that has no key at all gives zeros.
    let count = b.with_scalar(Add, length, new as f64)?;
    let is_alone = b.binary(Equal, count, none)?;
    let mixed = b.elementwise(Op::Select, &[is_alone, zero, mixed])?;
    b.converted(mixed, b.info(queries)?.dtype())
}
