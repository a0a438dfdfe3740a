//! Does the arithmetic of 16-bit floats in `float32`.

use std::collections::HashMap;

use super::rewrite::{one, rewrite};
use crate::ir::narrowing;
use crate::{Graph, GraphError, Op, Value};

fn is_narrow(graph: &Graph, value: Value) -> bool {
    narrowing::is_narrow(graph.info(value).dtype())
}

fn only_moves(op: &Op) -> bool {
    op.is_view()
        || matches!(op, Op::Pad(_) | Op::Concat { .. } | Op::Gather { .. })
        || matches!(op, Op::DynamicSlice { .. } | Op::DynamicUpdate { .. })
}

/// Keeps computed 16-bit floats as `float32`, and rounds them only for an output or a cast.
///
/// Inputs and parameters stay as they are stored until they are computed with, so a table that is
/// gathered from is never converted whole.
///
/// `graph` must not have been simplified: that rounds the constants that it folds, and makes plain
/// casts of conversions.
pub fn widen(graph: Graph) -> Result<Graph, GraphError> {
    if !graph.nodes.iter().any(|node| is_narrow(&graph, node.result())) {
        return Ok(graph);
    }
    // For a rounded value of the new graph, what it was before the rounding.
    let mut unrounded = HashMap::new();
    rewrite(&graph, |new, node| {
        if let Some(wide) = graph.unconverted(node.result()) {
            let kept = new.keep(node)?;
            unrounded.insert(kept[0], new.get(wide));
            return Ok(kept);
        }
        let mut operands = new.operands(node);
        let follows_arithmetic = operands.iter().any(|x| unrounded.contains_key(x));
        let stays = match &node.op {
            Op::Loop { .. } | Op::BitCast(_) => true,
            op if only_moves(op) || matches!(op, Op::Cast(_)) => !follows_arithmetic,
            _ => !node.inputs.iter().any(|&x| is_narrow(&graph, x)),
        };
        if stays {
            return new.keep(node);
        }
        // A cache is widened as it is read.
        let is_cache = |at| matches!(node.op, Op::CachedAttention(_)) && (1..=2).contains(&at);
        for (_, x) in operands.iter_mut().enumerate().filter(|(at, _)| !is_cache(*at)) {
            *x = unrounded.get(x).map_or_else(|| new.builder.widened(*x), |&wide| Ok(wide))?;
        }
        let wide = new.builder.push(node.op.clone(), &operands)?;
        let result = new.builder.cast(wide, graph.info(node.result()).dtype())?;
        if result != wide {
            unrounded.insert(result, wide);
        }
        one(result)
    })
}
