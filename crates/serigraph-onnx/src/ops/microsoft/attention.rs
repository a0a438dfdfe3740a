//! Multi-head attention, with or without its input projection.

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Op, Real, SliceAxis, Value};

use super::plus_optional;
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::ops::Results;
use crate::ops::linear::product;
use crate::ops::quantization::Quantized;

/// `[rows, tokens, width]` as `[rows, heads, tokens, width / heads]`.
fn by_head(n: &mut Node<'_, '_>, x: Value) -> Result<Value, Refusal> {
    let heads = n.count("num_heads", None, 1)?;
    n.dims::<3>(x)?;
    let split = n.split_axis(x, 2, heads)?;
    n.move_axis(split, 2, 1)
}

/// Which keys `mask` hides, shaped to broadcast against the scores. It holds each row's end, then
/// perhaps each row's start, or else a flag for each key.
fn hidden(n: &mut Node<'_, '_>, mask: Value, rows: usize, keys: usize) -> Result<Value, Refusal> {
    let flags = match n.shape(mask)[..] {
        [len] if len == rows || len == 2 * rows => {
            let (mask, positions) = (n.cast(mask, DType::I64)?, n.iota(DType::I64, &[keys], 0)?);
            let mut bounds = |first| {
                let bounds = n.slice_axis(mask, 0, SliceAxis::range(first, rows))?;
                n.reshape(bounds, &[rows, 1, 1, 1])
            };
            let (ends, starts) = (bounds(0)?, bounds(len - rows)?);
            let late = n.binary(BinaryOp::LessOrEqual, ends, positions)?;
            if len == rows {
                return Ok(late);
            }
            let early = n.binary(BinaryOp::Less, positions, starts)?;
            return Ok(n.binary(BinaryOp::Or, early, late)?);
        }
        // One column stands for no mask at all.
        [_, 1] if keys > 1 => n.filled(DType::I32, 1.0, &[1; 4])?,
        [rows, keys] => n.reshape(mask, &[rows, 1, 1, keys])?,
        [rows, queries, keys] => n.reshape(mask, &[rows, 1, queries, keys])?,
        ref other => refuse!("Serigraph cannot read a mask of shape {other:?}; use one flag a key"),
    };
    Ok(n.with_scalar(BinaryOp::LessOrEqual, flags, 0.0)?)
}

/// What an attention node is given beside its queries, keys and values.
struct Extras {
    mask: Option<Value>,
    bias: Option<Value>,
    past: Option<[Value; 2]>,
}

/// What is added to the scores of `q` against `keys` keys, of which `earlier` are past ones.
fn addend(
    n: &mut Node<'_, '_>,
    q: Value,
    [earlier, keys]: [usize; 2],
    extras: &Extras,
) -> Result<Option<Value>, Refusal> {
    let ([rows, _, queries, _], zero) = (n.dims(q)?, n.number(q, 0.0)?);
    let mut sum = extras.bias;
    let mut penalize = |n: &mut Node<'_, '_>, hidden, penalty| -> Result<(), Refusal> {
        let penalty = n.number(q, penalty)?;
        let term = n.elementwise(Op::Select, &[hidden, penalty, zero])?;
        sum = Some(sum.map_or(Ok(term), |sum| n.binary(BinaryOp::Add, sum, term))?);
        Ok(())
    };
    if let Some(mask) = extras.mask {
        // A row with every key hidden must not turn into NaN.
        let least = if n.dtype(q) == DType::F16 { -65504.0 } else { f64::MIN };
        let (hidden, penalty) = (hidden(n, mask, rows, keys)?, n.float("mask_filter_value", -1e4));
        penalize(n, hidden, penalty.max(least))?;
    }
    if n.flag("unidirectional", false) && queries > 1 {
        let (query, key) = (n.iota(DType::I64, &[queries, 1], 0)?, n.iota(DType::I64, &[keys], 0)?);
        // ONNX Runtime lets the last query see every key, even with more new keys than queries.
        let future = n.formula([query, key], |[query, key]| {
            let future = (query + earlier as i64).lt(key);
            if keys > earlier + queries { future & query.lt(queries as i64 - 1) } else { future }
        })?;
        penalize(n, future, f64::NEG_INFINITY)?;
    }
    Ok(sum)
}

/// The result with its heads joined, and the keys and values after any past ones.
fn attend(n: &mut Node<'_, '_>, parts: [Value; 3], extras: Extras) -> Result<[Value; 3], Refusal> {
    let [q, mut k, mut v] = parts;
    for attribute in ["do_rotary", "past_present_share_buffer"] {
        if n.flag(attribute, false) {
            refuse!("Serigraph lacks its `{attribute}`; optimise the model without that");
        }
    }
    let ([.., depth], [_, _, new, _]) = (n.dims::<4>(q)?, n.dims(k)?);
    if let Some([past_keys, past_values]) = extras.past {
        k = n.push(Op::Concat { axis: 2 }, &[past_keys, k])?;
        v = n.push(Op::Concat { axis: 2 }, &[past_values, v])?;
    }
    let (keys, scale) = (n.shape(k)[2], n.float("scale", 0.0));
    let scale = if scale == 0.0 { (depth as f64).sqrt().recip() } else { scale };
    let (mut operands, shape) = (vec![q, k, v], [&n.shape(q)[..3], &[keys]].concat());
    if let Some(addend) = addend(n, q, [keys - new, keys], &extras)? {
        operands.push(n.broadcast(addend, &shape)?);
    }
    let mixed = n.push(Op::Attention { scale: Real(scale), guarded: false }, &operands)?;
    let by_token = n.move_axis(mixed, 1, 2)?;
    Ok([n.merge_axes(by_token, 2)?, k, v])
}

/// Attends within `qkv`, whose last axis holds the queries, keys and values in turn. The past and
/// the present are each one tensor of keys and then values.
fn from_joined(
    n: &mut Node<'_, '_>,
    qkv: Value,
    mask: usize,
    past: usize,
    bias: Option<Value>,
) -> Results {
    let [.., width] = n.dims::<3>(qkv)?;
    let given = n.ints("qkv_hidden_sizes").map(crate::file::tensor::sizes).transpose()?;
    let widths = given.unwrap_or(vec![width / 3; 3]);
    if widths.len() != 3 || widths.iter().fold(0, |sum, w| w.saturating_add(sum)) != width {
        refuse!("its queries, keys and values are {widths:?} wide, but its weights give {width}");
    }
    let (mut parts, mut start) = ([qkv; 3], 0);
    for (part, width) in parts.iter_mut().zip(widths) {
        let columns = n.part(qkv, 2, start, width)?;
        (*part, start) = (by_head(n, columns)?, start + width);
    }
    let mut extras = Extras { mask: n.optional(mask), bias, past: None };
    if let Some(past) = n.optional(past) {
        n.dims::<5>(past)?;
        extras.past = Some([n.at(past, 0, 0)?, n.at(past, 0, 1)?]);
    }
    let [y, k, v] = attend(n, parts, extras)?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    Ok(vec![y, n.stack(&[k, v], 0)?])
}

pub(super) fn projected(n: &mut Node<'_, '_>) -> Results {
    let [x, weights] = n.inputs()?;
    let qkv = product(n, x, weights)?;
    let (qkv, bias) = (plus_optional(n, qkv, 2)?, n.optional(5));
    from_joined(n, qkv, 3, 4, bias)
}

pub(super) fn quantized(n: &mut Node<'_, '_>) -> Results {
    let [x, weights] = n.inputs()?;
    let (x, weights) = (Quantized::new(n, x, 3, 6)?, Quantized::new(n, weights, 4, 7)?);
    let qkv = x.times(n, weights)?;
    let qkv = super::plus_optional(n, qkv, 2)?;
    from_joined(n, qkv, 5, 8, None)
}

pub(super) fn multi_head(n: &mut Node<'_, '_>) -> Results {
    if n.optional(2).is_none() || n.optional(8).or(n.optional(9)).is_some() {
        refuse!(
            "its inputs are packed or share a buffer, as for a GPU; optimise the model for the CPU"
        );
    }
    let (mut parts, mut start) = (n.inputs::<3>()?, 0);
    for (position, part) in parts.iter_mut().enumerate() {
        // Keys and values that come by head have their bias already.
        if position > 0 && n.rank(*part) == 4 {
            continue;
        }
        if let Some(bias) = n.optional(3) {
            let [.., width] = n.dims::<3>(*part)?;
            let bias = n.slice_axis(bias, 0, SliceAxis::range(start, width))?;
            (*part, start) = (n.binary(BinaryOp::Add, *part, bias)?, start + width);
        }
        *part = by_head(n, *part)?;
    }
    let past = n.optional(6).map(|keys| n.input(7).map(|values| [keys, values])).transpose()?;
    Ok(attend(n, parts, Extras { mask: n.optional(4), bias: n.optional(5), past })?.into())
}
