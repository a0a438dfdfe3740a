//! Attention in its several forms, and rotary positions.

use serigraph_core::{DType, Tensor};
use serigraph_graph::{Op, Real, ReduceOp, SliceAxis, UnaryOp, Value};

use super::normalization::softmax;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("Attention", attention),
    ("LinearAttention", linear_attention),
    ("RotaryEmbedding", rotary_embedding),
];

pub(super) const PREVIEW: Table = &[("FlexAttention", flex_attention)];

type Built = Result<Value, Refusal>;

const MASKED: f64 = f64::NEG_INFINITY;

/// `[rows, heads, tokens, size]`, from that or from `[rows, tokens, heads × size]`. The attribute
/// `count` gives the heads.
pub(super) fn by_head(n: &mut Node<'_, '_>, x: Value, count: &str) -> Built {
    if n.rank(x) == 4 {
        return Ok(x);
    }
    n.dims::<3>(x)?;
    let heads = n.split_axis(x, 2, n.count(count, None, 1)?)?;
    n.move_axis(heads, 2, 1)
}

/// Undoes [`by_head`], if it changed `like`.
pub(super) fn by_token(n: &mut Node<'_, '_>, x: Value, like: Value) -> Built {
    if n.rank(like) == 4 {
        return Ok(x);
    }
    let tokens = n.move_axis(x, 1, 2)?;
    n.merge_axes(tokens, 2)
}

/// Repeats each head of `x` for the neighbouring heads that share it, until there are `heads`.
pub(super) fn shared(n: &mut Node<'_, '_>, x: Value, heads: usize) -> Built {
    match heads.checked_div(n.len(x, 1)) {
        Some(times) if times * n.len(x, 1) == heads => n.repeat_each(x, 1, times),
        _ => refuse!("{heads} heads cannot share {} evenly", n.len(x, 1)),
    }
}

pub(super) fn scale_of(n: &Node<'_, '_>, q: Value) -> f64 {
    let given = n.attribute("scale").map(|scale| f64::from(scale.f));
    // ONNX Runtime's own operator takes 0 for none.
    let given = given.filter(|&scale| scale != 0.0 || n.operator() != "GroupQueryAttention");
    given.unwrap_or_else(|| (n.len(q, 3) as f64).sqrt().recip())
}

/// `scale · q kᵀ`. Each operand takes a root of the scale, so that 16-bit products stay in range.
pub(super) fn scores(n: &mut Node<'_, '_>, q: Value, k: Value) -> Built {
    let (scale, k) = (scale_of(n, q), n.transpose_matrices(k)?);
    let root = scale.abs().sqrt();
    n.formula([q, k], |[q, k]| (q * root.copysign(scale)).matmul(k * root))
}

/// What is added to the scores: the given mask, and −∞ for the keys that a query may not see.
fn bias(
    n: &mut Node<'_, '_>,
    q: Value,
    keys: usize,
    past: usize,
) -> Result<Option<Value>, Refusal> {
    let [rows, _, queries, _] = n.dims(q)?;
    let (zero, mut bias) = (n.number(q, 0.0)?, None);
    if let Some(mask) = n.optional(3) {
        let mut mask = n.formula([mask, zero], |[mask, zero]| match mask.dtype() {
            DType::Bool => zero.unless(!mask, MASKED),
            _ => mask.like(zero),
        })?;
        // From opset 24 a short mask is padded. Before, one of size 1 broadcasts.
        if let Some(&len) = n.shape(mask).last().filter(|&&len| len > 1 || n.opset() > 23) {
            mask = n.pad_axis(mask, n.rank(mask) - 1, [0, keys.saturating_sub(len)], MASKED)?;
        }
        bias = Some(mask);
    }
    let lens =
        n.optional(6).map(|lens| n.along(n.expect("nonpad_kv_seqlen", lens, &[rows])?, 0, 4));
    let lens = lens.transpose()?;
    let (query, key) =
        (n.positions(DType::I64, queries, 2, 4)?, n.positions(DType::I64, keys, 3, 4)?);
    let window = |name| Some(n.int(name, -1)).filter(|&size| size >= 0);
    let left = window("left_window_size");
    let right = if n.flag("is_causal", false) { Some(0) } else { window("right_window_size") };
    if lens.is_none() && left.is_none() && right.is_none() {
        return Ok(bias);
    }
    let masked = n.formula([bias.unwrap_or(zero), query, key], |[bias, query, key]| {
        // The arithmetic is on the queries alone, so that only comparisons have the mask's size.
        let own = lens.map_or(query + past as i64, |lens| query + lens - queries as i64);
        let hidden = [
            left.map(|size| key.lt(own - size.min(i64::MAX / 2))),
            right.map(|size| key.gt(own + size.min(i64::MAX / 2))),
            lens.map(|lens| key.ge(lens)),
        ];
        hidden.into_iter().flatten().fold(bias, |bias, hidden| bias.unless(hidden, MASKED))
    })?;
    Ok(Some(masked))
}

fn attention(n: &mut Node<'_, '_>) -> Results {
    let [packed, k, v] = n.inputs()?;
    let q = by_head(n, packed, "q_num_heads")?;
    let mut present = [by_head(n, k, "kv_num_heads")?, by_head(n, v, "kv_num_heads")?];
    let new_keys = n.len(present[0], 2);
    match (n.optional(4), n.optional(5)) {
        (None, None) => {}
        (Some(k), Some(v)) if n.optional(6).is_none() => {
            present = [n.join(&[k, present[0]], 2)?, n.join(&[v, present[1]], 2)?];
        }
        _ => {
            refuse!("it takes both `past_key` and `past_value`, or `nonpad_kv_seqlen`, or neither")
        }
    }
    let ([rows, heads, queries, _], keys) = (n.dims(q)?, n.len(present[0], 2));
    let (k, v) = (shared(n, present[0], heads)?, shared(n, present[1], heads)?);
    let (v, bias) = (n.cast_like(v, q)?, bias(n, q, keys, keys - new_keys)?);
    let bias = bias.map(|bias| n.broadcast(bias, &[rows, heads, queries, keys])).transpose()?;
    let (cap, precision) =
        (n.float("softcap", 0.0), n.element_type("softmax_precision", n.dtype(q))?);

    // The whole form takes its softmax in at least float32.
    if !n.wants(3) && cap <= 0.0 && (precision == n.dtype(q) || precision == DType::F32) {
        let op = Op::Attention { scale: Real(scale_of(n, q)), guarded: bias.is_some() };
        let y = n.push(op, &[q, k, v].into_iter().chain(bias).collect::<Vec<_>>())?;
        return Ok(vec![by_token(n, y, packed)?, present[0], present[1]]);
    }
    let raw = scores(n, q, k)?;
    let [capped, biased, cast] = n.formulas([raw], |[raw]| {
        let capped = if cap > 0.0 { (raw / cap).tanh() * cap } else { raw };
        let biased = bias.map_or(capped, |bias| capped + bias);
        [capped, biased, biased.cast(precision)]
    })?;
    let shares = softmax(n, cast, 3, false)?;
    let [shares, y] = n.formulas([shares, cast], |[shares, cast]| {
        let shares = shares.unless(cast.reduce(ReduceOp::Max, &[3]).equals(MASKED), 0).like(q);
        [shares, shares.matmul(v)]
    })?;
    let stages = [raw, capped, biased, shares];
    let Some(&stage) = stages.get(n.count("qk_matmul_output_mode", Some(0), 0)?) else {
        refuse!("its `qk_matmul_output_mode` must be from 0 to 3");
    };
    Ok(vec![by_token(n, y, packed)?, present[0], present[1], stage])
}

/// `x`, changed by the subgraph called `name` if there is one.
fn modified(n: &mut Node<'_, '_>, name: &str, x: Value) -> Built {
    if n.attribute(name).is_none() {
        return Ok(x);
    }
    match &n.subgraph(name, vec![x.into()])?[..] {
        [result] => n.expect(name, result.tensor()?, &n.shape(x)),
        _ => refuse!("its `{name}` must give one tensor"),
    }
}

fn flex_attention(n: &mut Node<'_, '_>) -> Results {
    let [q, k, v] = n.inputs()?;
    let ([_, heads, _, _], _, _) = (n.dims(q)?, n.dims::<4>(k)?, n.dims::<4>(v)?);
    let (k, v) = (shared(n, k, heads)?, shared(n, v, heads)?);
    let usual = if n.dtype(q) == DType::F64 { DType::F64 } else { DType::F32 };
    let (scores, precision) = (scores(n, q, k)?, n.element_type("softmax_precision", usual)?);
    let scores = n.cast(scores, precision)?;
    let scores = modified(n, "score_mod", scores)?;
    let shares = softmax(n, scores, 3, false)?;
    let shares = modified(n, "prob_mod", shares)?;
    one(n.formula([shares, v], |[shares, v]| shares.matmul(v.cast(precision)).like(q)))
}

/// Unrolled over the tokens, in float32. Each token is a row vector, and the state a matrix.
fn linear_attention(n: &mut Node<'_, '_>) -> Results {
    let [packed, k, v] = n.inputs()?;
    let [rows, tokens, _] = n.dims(packed)?;
    let (key_heads, own_heads) =
        (n.count("kv_num_heads", None, 1)?, n.count("v_num_heads", Some(0), 0)?);
    let (query_heads, heads) =
        (n.count("q_num_heads", None, 1)?, if own_heads > 0 { own_heads } else { key_heads });
    let out_heads = query_heads.max(heads);
    let unpack = |n: &mut Node<'_, '_>, x: Value, count: usize, wanted: usize| {
        let x = n.expect("sequences", x, &[rows, tokens, n.dims::<3>(x)?[2]])?;
        let x = n.cast(x, DType::F32)?;
        let x = n.split_axis(x, 2, count)?;
        let x = n.move_axis(x, 2, 1)?;
        shared(n, x, wanted)
    };
    let (q, k) = (unpack(n, packed, query_heads, out_heads)?, unpack(n, k, key_heads, heads)?);
    let (k, v) = (n.transpose_matrices(k)?, unpack(n, v, heads, heads)?);
    let rule = n.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    if rule.contains("gated") != n.optional(4).is_some()
        || rule.contains("delta") != n.optional(5).is_some()
    {
        refuse!(
            "the rule `{rule}` takes `decay` only if it is gated, and `beta` only if it is delta"
        );
    }
    let mut decay = None;
    if let Some(logs) = n.optional(4) {
        let logs = unpack(n, logs, heads, heads)?;
        let logs = n.transpose_matrices(logs)?;
        decay = Some(n.formula([logs], |[logs]| logs.exp())?);
    }
    let rate =
        n.optional(5).map(|rate| unpack(n, rate, n.dims::<3>(rate)?[2], heads)).transpose()?;

    let (shape, past) = ([rows, heads, n.len(q, 3), n.len(v, 3)], n.optional(3));
    let mut state = match past {
        Some(past) => n.expect("past_state", past, &shape)?,
        None => n.filled(n.dtype(packed), 0.0, &shape)?,
    };
    let state_type = n.dtype(state);
    state = n.cast(state, DType::F32)?;
    let mut scanned = Vec::new();
    for (x, axis) in [(Some(q), 2), (Some(k), 3), (Some(v), 2), (decay, 3), (rate, 2)] {
        let Some(x) = x else { continue };
        let x = n.insert_axis(x, axis + 1)?;
        scanned.push(n.move_axis(x, axis, 0)?);
    }
    let keeps_states = n.wants(2);
    let results = n.steps(&[state], &scanned, |n, operands| {
        let (decay, rate) = (decay.map(|_| operands[4]), rate.and(operands.last().copied()));
        let next = n.formula([operands[0], operands[2], operands[3]], |[state, key, value]| {
            let kept = decay.map_or(state, |decay| state * decay);
            kept + key * rate.map_or(value, |rate| (value - (kept * key).sum(&[2])) * rate)
        })?;
        let read = shared(n, n.expect("state", next, &shape)?, out_heads)?;
        let output = n.push(Op::MatMul, &[operands[1], read])?;
        Ok([next, n.remove_axis(output, 2)?]
            .into_iter()
            .chain(keeps_states.then_some(next))
            .collect())
    })?;
    let scale = Some(n.float("scale", 0.0)).filter(|&scale| scale != 0.0);
    let scale = scale.unwrap_or_else(|| (shape[2] as f64).sqrt().recip());
    let y = n.move_axis(results[1], 0, 2)?;
    let y = n.formula([y], |[y]| (y * scale).like(packed))?;
    let mut outputs = vec![by_token(n, y, packed)?, n.cast(results[0], state_type)?];
    if keeps_states {
        let states = n.move_axis(results[2], 0, 1)?;
        outputs.push(n.cast(states, state_type)?);
    }
    Ok(outputs)
}

fn rotary_embedding(n: &mut Node<'_, '_>) -> Results {
    let [packed, cos, sin] = n.inputs()?;
    let x = by_head(n, packed, "num_heads")?;
    let size = n.len(x, 3);
    let turned =
        Some(n.count("rotary_embedding_dim", Some(0), 0)?).filter(|&len| len > 0).unwrap_or(size);
    if turned > size || !turned.is_multiple_of(2) {
        refuse!("it cannot turn {turned} of each head's {size} elements in pairs");
    }
    let (pairs, interleaved) = (turned / 2, n.flag("interleaved", false));
    let mut table = |cache: Value| {
        let picked = n.optional(3).map_or(Ok(cache), |positions| n.take(cache, 0, &[positions]))?;
        let [rows, tokens, _] = n.dims(picked)?;
        n.insert_axis(n.expect("cache", picked, &[rows, tokens, pairs])?, 1)
    };
    let angles = [table(cos)?, table(sin)?];
    let y = rotated(n, x, angles, interleaved)?;
    one(by_token(n, y, packed))
}

/// Turns the first elements of each head of `x` in pairs, one for each of the cosines and sines.
pub(super) fn rotated(
    n: &mut Node<'_, '_>,
    x: Value,
    angles: [Value; 2],
    interleaved: bool,
) -> Built {
    let ([cos, sin], pairs, size) = (angles, n.len(angles[0], 3), n.len(x, 3));
    if 2 * pairs > size {
        refuse!("it cannot turn {} of each head's {size} elements", 2 * pairs);
    }
    let turned = n.part(x, 3, 0, 2 * pairs)?;
    let mut y = if interleaved {
        let mut half = |start| n.slice_axis(x, 3, SliceAxis { start, step: 2, len: pairs });
        let (a, b, lowered) = (half(0)?, half(1)?, n.unary(UnaryOp::Neg, sin)?);
        let mut paired = |halves: [Value; 2]| {
            let pairs = n.stack(&halves, 4)?;
            n.merge_axes(pairs, 3)
        };
        let (swapped, cos, sin) = (paired([b, a])?, paired([cos; 2])?, paired([lowered, sin])?);
        n.formula([turned, swapped], |[x, swapped]| x * cos + swapped * sin)?
    } else {
        // The halves are an axis, so that swapping them copies nothing.
        let halves = n.split_axis(turned, 3, 2)?;
        let swapped = n.reverse_if(true, halves, 3)?;
        let signs = n.constant(Tensor::new([2, 1], vec![-1.0f32, 1.0])?)?;
        let (signs, cos, sin) =
            (n.cast_like(signs, x)?, n.insert_axis(cos, 3)?, n.insert_axis(sin, 3)?);
        let y = n.formula([halves, swapped], |[x, swapped]| x * cos + swapped * sin * signs)?;
        n.merge_axes(y, 3)?
    };
    if 2 * pairs < size {
        let rest = n.part(x, 3, 2 * pairs, size - 2 * pairs)?;
        y = n.join(&[y, rest], 3)?;
    }
    n.expect("result", y, &n.shape(x))
}
