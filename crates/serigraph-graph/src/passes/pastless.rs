//! Takes the cache out of a decoder that is given no past.

use serigraph_core::{DType, Scalar};

use super::rewrite::{one, rewrite};
use crate::{Attending, BinaryOp, Builder, Graph, GraphError, Op, Value};

/// Drops the empty parts of concatenations, and makes attention over an empty cache a plain one.
pub fn without_past(graph: Graph) -> Result<Graph, GraphError> {
    let is_empty = |value: Value| graph.info(value).elements() == 0;
    if !graph.nodes.iter().any(|node| node.inputs.iter().any(|&input| is_empty(input))) {
        return Ok(graph);
    }
    let rewritten = rewrite(&graph, |new, node| match (&node.op, &node.inputs[..]) {
        (Op::Concat { .. }, parts) if !is_empty(node.result()) => {
            let parts = parts.iter().filter(|&&part| !is_empty(part));
            let parts = Vec::from_iter(parts.map(|&part| new.get(part)));
            one(new.builder.push(node.op.clone(), &parts)?)
        }
        (&Op::CachedAttention(how), &[q, _, _, _, _, k, v, bias, sinks])
            if (how.longest, how.cap.0) == (0, 0.0)
                && is_empty(bias)
                && is_empty(sinks)
                && graph.shape(q)[2] == graph.shape(k)[2] =>
        {
            let operands = [q, k, v].map(|x| new.get(x));
            one(causal(&mut new.builder, operands, how)?)
        }
        _ => new.keep(node),
    });
    rewritten?.simplified()
}

fn causal(b: &mut Builder, [q, k, v]: [Value; 3], how: Attending) -> Result<Value, GraphError> {
    let [rows, heads, tokens] = [0, 1, 2].map(|axis| b.graph().shape(q)[axis]);
    let mut shared = |x: Value| {
        let [groups, width] = [1, 3].map(|axis| b.graph().shape(x)[axis]);
        let x = b.reshape(x, &[rows, groups, 1, tokens, width])?;
        let x = b.broadcast(x, &[rows, groups, heads / groups, tokens, width])?;
        b.reshape(x, &[rows, heads, tokens, width])
    };
    let (k, v) = (shared(k)?, shared(v)?);
    let query = b.iota(DType::I64, &[1, 1, tokens, tokens], 2)?;
    let key = b.iota(DType::I64, &[1, 1, tokens, tokens], 3)?;
    let mut is_seen = b.binary(BinaryOp::LessOrEqual, key, query)?;
    if let Some(window) = how.window {
        let distance = b.binary(BinaryOp::Sub, query, key)?;
        let is_near = b.with_scalar(BinaryOp::Less, distance, window as f64)?;
        is_seen = b.binary(BinaryOp::And, is_seen, is_near)?;
    }
    let dtype = b.info(q)?.dtype();
    let [seen, hidden] = [0.0, f64::NEG_INFINITY].map(|bias| b.scalar(dtype, Scalar::Float(bias)));
    let mask = b.elementwise(Op::Select, &[is_seen, seen?, hidden?])?;
    let mask = b.broadcast(mask, &[rows, heads, tokens, tokens])?;
    b.push(Op::Attention { scale: how.scale, guarded: false }, &[q, k, v, mask])
}
