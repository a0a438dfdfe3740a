//! The attention of decoders, whose heads share those of a cache, and their rotary positions.

use serigraph_core::{DType, Tensor, TensorInfo};
use serigraph_graph::{Attending, Op, Real, Value};

use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::ops::attention::{by_head, by_token, rotated, scale_of, scores, shared};
use crate::ops::normalization::softmax;
use crate::ops::scatter::scatter;
use crate::ops::{Results, one};

type Built = Result<Value, Refusal>;

const REFUSED: [(usize, &str); 3] = [(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")];

/// Turns `x` by the rows at `positions` of the tables that are the inputs from `first` on.
fn turned(n: &mut Node<'_, '_>, x: Value, positions: Value, first: usize, flag: &str) -> Built {
    let mut angles = [n.input(first)?, n.input(first + 1)?];
    let shape = n.dims::<2>(angles[0])?;
    n.dims::<2>(positions)?;
    for table in &mut angles {
        let rows = n.take(n.expect("tables", *table, &shape)?, 0, &[positions])?;
        let rows = n.cast_like(rows, x)?;
        *table = n.insert_axis(rows, 1)?;
    }
    rotated(n, x, angles, n.flag(flag, false))
}

pub(super) fn rotary_embedding(n: &mut Node<'_, '_>) -> Results {
    let [packed, mut positions, cos] = n.inputs()?;
    let [_, pairs] = n.dims(cos)?;
    if n.flag("is_packed_batching", false) || n.float("scale", 1.0) != 1.0 {
        refuse!("Serigraph lacks its `is_packed_batching` and its `scale`");
    }
    let x = match n.shape(packed)[..] {
        [_, _, width] if n.int("num_heads", 0) == 0 => {
            let heads = n.split_axis(packed, 2, width.checked_div(2 * pairs).unwrap_or(0))?;
            n.move_axis(heads, 2, 1)?
        }
        _ => by_head(n, packed, "num_heads")?,
    };
    if let turned @ 1.. = n.count("rotary_embedding_dim", Some(0), 0)? {
        for position in [2, 3] {
            let table = n.input(position)?;
            n.dims::<2>(table)?;
            let table = n.part(table, 1, 0, turned / 2)?;
            n.replace_input(position, table);
        }
    }
    // One position is that of the first token.
    if n.rank(positions) < 2 {
        let tokens = n.positions(n.dtype(positions), n.len(x, 2), 1, 2)?;
        positions = n.formula([positions], |[first]| first.reshape(&[1, 1]) + tokens)?;
    }
    let y = turned(n, x, positions, 2, "interleaved")?;
    one(by_token(n, y, packed))
}

fn empty(n: &mut Node<'_, '_>, like: Value, shape: &[usize]) -> Built {
    let info = TensorInfo::new(n.dtype(like), shape)?;
    Ok(n.constant(Tensor::zeros(info)?)?)
}

/// The queries, the new keys and the new values, by head.
fn projections(n: &mut Node<'_, '_>) -> Result<[Value; 3], Refusal> {
    let (packed, heads, groups) =
        (n.input(0)?, n.count("num_heads", None, 1)?, n.count("kv_num_heads", None, 1)?);
    n.dims::<3>(packed)?;
    let mut all = match n.optional(1) {
        Some(k) => {
            let v = n.input(2)?;
            [
                by_head(n, packed, "num_heads")?,
                by_head(n, k, "kv_num_heads")?,
                by_head(n, v, "kv_num_heads")?,
            ]
        }
        None => {
            let x = n.split_axis(packed, 2, heads + 2 * groups)?;
            let x = n.move_axis(x, 2, 1)?;
            [
                n.part(x, 1, 0, heads)?,
                n.part(x, 1, heads, groups)?,
                n.part(x, 1, heads + groups, groups)?,
            ]
        }
    };
    for (x, (position, own)) in all.iter_mut().zip([(14, "q_norm_epsilon"), (15, "k_norm_epsilon")])
    {
        let Some(gain) = n.optional(position) else { continue };
        let epsilon = Real(n.float(own, n.float("qk_norm_epsilon", 1e-6) as f32));
        let normalized = n.push(Op::Normalize { axis: 3, epsilon, centered: false }, &[*x])?;
        *x = n.formula([normalized, gain], |[x, gain]| x * gain.like(x))?;
    }
    Ok(all)
}

/// The cache once `new` is at `positions`, which follow each row's `lengths`. The rest is zeros.
fn present(n: &mut Node<'_, '_>, past: Value, new: Value, len: usize, places: [Value; 2]) -> Built {
    let ([lengths, positions], [rows, groups, tokens, _]) = (places, n.dims(new)?);
    let (past, keys) = (n.fit_axis(past, 2, len)?, n.positions(DType::I64, len, 2, 4)?);
    let lengths = n.along(lengths, 0, 4)?;
    let kept = n.formula([past, keys], |[past, keys]| past.unless(keys.ge(lengths), 0))?;
    let (shape, positions) = ([rows, groups, tokens], n.insert_axis(positions, 1)?);
    let indices = [
        n.iota(DType::I64, &shape, 0)?,
        n.iota(DType::I64, &shape, 1)?,
        n.broadcast(positions, &shape)?,
    ];
    scatter(n, kept, new, &indices, 0, None)
}

/// How many of `all` tokens a sliding cache holds. When it overflows, it goes back to its `window`.
fn resident(n: &mut Node<'_, '_>, all: Value, capacity: usize, window: usize) -> Built {
    let (capacity, freed) = (capacity as i64, (capacity - window + 1) as i64);
    n.formula([all], |[all]| all - ((all - capacity).max(0) + (freed - 1)) / freed * freed)
}

/// A sliding cache with the last `kept` of the `held` tokens of `past` and the `new` ones.
fn slid(n: &mut Node<'_, '_>, past: Value, new: Value, [held, kept]: [Value; 2]) -> Built {
    let ([rows, groups, capacity, _], tokens) = (n.dims(past)?, n.len(new, 2) as i64);
    let (shape, both) = ([rows, groups, capacity], n.join(&[past, new], 2)?);
    let [row, group, place] = [0, 1, 2].map(|axis| n.iota(DType::I64, &shape, axis));
    let (held, kept, place) = (n.along(held, 0, 3)?, n.along(kept, 0, 3)?, place?);
    let source = n.formula([place, held, kept], |[place, held, kept]| {
        let age = (kept - place).max(1);
        (held + tokens - age).unless(age.le(tokens), -age + (tokens + capacity as i64))
    })?;
    Ok(n.push(Op::Gather { axis: 0 }, &[both, row?, group?, source])?)
}

pub(super) fn attention(n: &mut Node<'_, '_>) -> Results {
    if let Some((_, name)) = REFUSED.iter().find(|(position, _)| n.optional(*position).is_some()) {
        refuse!("Serigraph lacks its input `{name}`; export the model without it");
    }
    let ([mut q, mut k, v], total) = (projections(n)?, n.known_size(6)?);
    let ([rows, heads, tokens, _], groups) = (n.dims(q)?, n.len(k, 1));
    let mut pasts = [k, v];
    for (past, (position, new)) in pasts.iter_mut().zip([(3, k), (4, v)]) {
        // An empty past says nothing, so its open sizes may be any.
        *past = match n.optional(position).filter(|&past| n.graph().info(past).elements() > 0) {
            Some(past) => {
                n.expect("past", past, &[rows, groups, n.dims::<4>(past)?[2], n.len(new, 3)])?
            }
            None => empty(n, new, &[rows, groups, 0, n.len(new, 3)])?,
        };
    }
    let held = n.len(pasts[0], 2);
    let window = usize::try_from(n.int("local_window_size", -1)).ok().filter(|&size| size > 0);
    let is_plain = n.optional(10).is_none() && n.flag("causal", true);
    // A cache that is too small to slide grows like any other.
    let sliding = window.filter(|&size| size <= held && n.flag("sliding_window_cache", false));
    if sliding.is_some() && !is_plain {
        refuse!(
            "Serigraph lacks a bias over its `sliding_window_cache`; export the model without that"
        );
    }
    if total < tokens || total > held + tokens && sliding.is_none() {
        refuse!("its total length is {total}, but it has {tokens} new tokens and a past of {held}");
    }
    // In a first prompt, shorter rows are padded on the right.
    let mut lengths = match total == tokens {
        true => n.filled(DType::I64, 0.0, &[rows])?,
        false => n.formula([n.input(5)?], |[last]| {
            last.reshape(&[rows]).cast(DType::I64) + (1 - tokens as i64)
        })?,
    };
    let (column, token) = (n.along(lengths, 0, 2)?, n.positions(DType::I64, tokens, 1, 2)?);
    let positions = n.formula([column], |[first]| first + token)?;
    if n.flag("do_rotary", false) {
        let own = n.optional(9).unwrap_or(positions);
        (q, k) = (
            turned(n, q, own, 7, "rotary_interleaved")?,
            turned(n, k, own, 7, "rotary_interleaved")?,
        );
    }
    let presents = if let Some(size) = sliding {
        let all = n.formula([lengths], |[past]| past + tokens as i64)?;
        let kept = resident(n, all, held, size)?;
        if total > held + tokens {
            lengths = resident(n, lengths, held, size)?;
        }
        [slid(n, pasts[0], k, [lengths, kept])?, slid(n, pasts[1], v, [lengths, kept])?]
    } else {
        let (len, places) = (held.max(total), [lengths, positions]);
        [present(n, pasts[0], k, len, places)?, present(n, pasts[1], v, len, places)?]
    };

    let cap = Real(n.float("softcap", 0.0).max(0.0));
    let how = Attending { scale: Real(scale_of(n, q)), cap, window, longest: held };
    let sinks = match n.optional(11) {
        Some(sinks) => n.cast_like(sinks, q)?,
        None if n.int("smooth_softmax", -1) == 1 => n.filled(n.dtype(q), 0.0, &[heads])?,
        None => empty(n, q, &[0])?,
    };
    let y = if !is_plain {
        biased(n, q, presents, [positions, sinks], how)?
    } else {
        let head = n.iota(DType::I64, &[rows, groups], 1)?;
        let row = n.iota(DType::I64, &[rows, groups], 0)?;
        let starts = n.formula([row], |[row]| (row * groups as i64 + head) * held as i64)?;
        let mut flat = |past: Value| n.regroup(past, 0..3, &[rows * groups * n.len(past, 2)]);
        let (keys, values, none) = (flat(pasts[0])?, flat(pasts[1])?, empty(n, q, &[1, 0])?);
        n.push(Op::CachedAttention(how), &[q, keys, values, starts, lengths, k, v, none, sinks])?
    };
    Ok(vec![by_token(n, y, n.input(0)?)?, presents[0], presents[1]])
}

/// Attention over the whole present, for a bias that may be anything.
fn biased(
    n: &mut Node<'_, '_>,
    q: Value,
    [k, v]: [Value; 2],
    [positions, sinks]: [Value; 2],
    how: Attending,
) -> Built {
    let ([rows, heads, tokens, _], len) = (n.dims(q)?, n.len(k, 2));
    let (k, v, key) =
        (shared(n, k, heads)?, shared(n, v, heads)?, n.positions(DType::I64, len, 3, 4)?);
    let bias = match n.optional(10) {
        Some(bias) => n.dims::<4>(bias).and_then(|_| n.fit_axis(bias, 3, len))?,
        None => n.number(q, 0.0)?,
    };
    let is_causal = n.flag("causal", true);
    let mask = n.formula([bias, key, positions, n.input(5)?], |[bias, key, own, last]| {
        let own = own.reshape(&[rows, 1, tokens, 1]);
        let later = key.gt(if is_causal { own } else { last.reshape(&[rows, 1, 1, 1]).like(own) });
        let hidden = how.window.map_or(later, |size| later | key.le(own - size as i64));
        bias.like(q).unless(hidden, f64::NEG_INFINITY)
    })?;
    let (mask, has_sinks) =
        (n.broadcast(mask, &[rows, heads, tokens, len])?, n.graph().info(sinks).elements() > 0);
    if how.cap.0 == 0.0 && !has_sinks {
        return Ok(n.push(Op::Attention { scale: how.scale, guarded: false }, &[q, k, v, mask])?);
    }
    let (raw, cap) = (scores(n, q, k)?, how.cap.0);
    let mut all =
        n.formula(
            [raw],
            |[raw]| if cap > 0.0 { (raw / cap).tanh() * cap + mask } else { raw + mask },
        )?;
    if has_sinks {
        let sinks = n.along(sinks, 1, 4)?;
        let sinks = n.broadcast(sinks, &[rows, heads, tokens, 1])?;
        all = n.join(&[all, sinks], 3)?;
    }
    let shares = softmax(n, all, 3, false)?;
    let shares = n.part(shares, 3, 0, len)?;
    Ok(n.push(Op::MatMul, &[shares, v])?)
}
