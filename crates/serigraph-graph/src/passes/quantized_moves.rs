//! Keeps 8-bit tensors at their width through the joins and the max pools that an exporter spelled
//! in floats.

use std::borrow::Cow;

use serigraph_core::{DType, Scalar};

use super::rewrite::{Rewriter, one, prune, rewrite};
use crate::{BinaryOp, Graph, GraphError, Node, Op, ReduceOp, Value};

/// Deeper moves are left in floats, which keeps the pass linear.
const DEEPEST: usize = 3;

/// Quantises the dequantised operands of such moves in place of their results, which changes no bit.
pub fn quantized_moves(graph: &Graph) -> Result<Cow<'_, Graph>, GraphError> {
    let grid = |node: &Node| {
        let (Op::Quantize, &[x, scale, zero]) = (&node.op, &node.inputs[..]) else { return None };
        let grid = Grid {
            scale: graph.splat(scale)?.to_f64(),
            zero: graph.splat(zero)?.to_f64(),
            dtype: graph.info(zero).dtype(),
        };
        let suits = graph.info(x).dtype() == DType::F32 && grid.is_ordinary();
        (suits && moved(graph, x, node, DEEPEST) && Grid::beneath(graph, x).is_none())
            .then_some(grid)
    };
    if !graph.nodes.iter().any(|node| grid(node).is_some()) {
        return Ok(Cow::Borrowed(graph));
    }
    let rewritten = rewrite(graph, |new, node| match grid(node) {
        Some(grid) => one(grid.apply(graph, new, node.inputs[0])?),
        None => new.keep(node),
    })?;
    Ok(Cow::Owned(prune(rewritten)))
}

/// Whether `value` is dequantised, or made of such by at most `depth` moves beside `reader`.
fn moved(graph: &Graph, value: Value, reader: &Node, depth: usize) -> bool {
    let node = graph.producer(value);
    node.origin.placement == reader.origin.placement
        && match node.op {
            Op::Concat { .. } | Op::WindowReduce { op: ReduceOp::Max, .. } => {
                depth > 0 && node.inputs.iter().all(|&x| moved(graph, x, reader, depth - 1))
            }
            _ => Grid::beneath(graph, value).is_some(),
        }
}

/// `(integers - zero) · scale`.
#[derive(Clone, Copy, PartialEq)]
struct Grid {
    scale: f64,
    zero: f64,
    dtype: DType,
}

impl Grid {
    /// Whether it keeps order, and its own values come back from floats as they went.
    fn is_ordinary(self) -> bool {
        (1e-18..1e18).contains(&self.scale) && self.zero.fract() == 0.0 && self.zero.abs() < 256.0
    }

    /// The grid and the integers that `value` is dequantised from.
    fn beneath(graph: &Graph, value: Value) -> Option<(Self, Value)> {
        let without = |value: Value, op: BinaryOp| match graph.producer(value) {
            Node { op: Op::Binary(own), inputs, .. } if *own == op => {
                Some((inputs[0], graph.splat(inputs[1])?.to_f64()))
            }
            _ => None,
        };
        let (centered, scale) = without(value, BinaryOp::Mul)?;
        let (cast, zero) = without(centered, BinaryOp::Sub).unwrap_or((centered, 0.0));
        let integers =
            Some(graph.producer(cast)).filter(|it| it.op == Op::Cast(DType::F32))?.inputs[0];
        let grid = Self { scale, zero, dtype: graph.info(integers).dtype() };
        (matches!(grid.dtype, DType::I8 | DType::U8) && grid.is_ordinary())
            .then_some((grid, integers))
    }

    /// A value that is [`moved`], on this grid.
    fn apply(
        self,
        graph: &Graph,
        new: &mut Rewriter<'_>,
        value: Value,
    ) -> Result<Value, GraphError> {
        match Self::beneath(graph, value) {
            Some((own, integers)) if own == self => Ok(new.get(integers)),
            Some(_) => {
                let (floats, b) = (new.get(value), &mut new.builder);
                let scale = b.scalar(DType::F32, Scalar::Float(self.scale))?;
                let zero = b.scalar(self.dtype, Scalar::Int(self.zero as i128))?;
                b.elementwise(Op::Quantize, &[floats, scale, zero])
            }
            None => {
                let node = graph.producer(value);
                let parts = node.inputs.iter().map(|&part| self.apply(graph, new, part));
                let parts = parts.collect::<Result<Vec<_>, _>>()?;
                new.builder.push(node.op.clone(), &parts)
            }
        }
    }
}
