//! Keeps 8-bit tensors at their width through the joins, the max pools and the sums that an exporter
//! spelled in floats.

use std::borrow::Cow;
use std::cell::LazyCell;

use serigraph_core::{DType, Scalar};

use super::rewrite::{Rewriter, one, prune, rewrite};
use crate::{BinaryOp, Graph, GraphError, Node, Op, ReduceOp, Value};

/// Deeper moves are left in floats. So are shared ones, which keeps the pass linear.
const DEEPEST: usize = 3;

/// A sum of more bytes might not fit `int32`.
const MOST_SUMMED: usize = 1 << 22;

/// Quantises the dequantised operands of such moves in place of their results, which changes no bit,
/// and dequantises a sum in place of its terms, which only saves roundings.
pub fn quantized_moves(graph: &Graph) -> Result<Cow<'_, Graph>, GraphError> {
    let uses = LazyCell::new(|| graph.use_counts());
    let grid = |node: &Node| {
        let (Op::Quantize, &[x, scale, zero]) = (&node.op, &node.inputs[..]) else { return None };
        let grid = Grid {
            scale: graph.splat(scale)?.to_f64(),
            zero: graph.splat(zero)?.to_f64(),
            dtype: graph.info(zero).dtype(),
        };
        let suits = graph.info(x).dtype() == DType::F32 && grid.is_ordinary();
        (suits && moved(graph, &uses, x, node, DEEPEST) && Grid::beneath(graph, x).is_none())
            .then_some(grid)
    };
    let sum = |node: &Node| {
        let Op::Reduce { op: ReduceOp::Sum, axes } = &node.op else { return None };
        let (grid, integers) = Grid::beneath(graph, node.inputs[0])?;
        let count: usize = axes.iter().map(|&axis| graph.shape(integers)[axis]).product();
        ((2..=MOST_SUMMED).contains(&count) && moved(graph, &uses, node.inputs[0], node, 0))
            .then_some((grid, integers, count))
    };
    if !graph.nodes.iter().any(|node| grid(node).is_some() || sum(node).is_some()) {
        return Ok(Cow::Borrowed(graph));
    }
    let rewritten = rewrite(graph, |new, node| match (grid(node), sum(node)) {
        (Some(grid), _) => one(grid.apply(graph, new, node.inputs[0])?),
        (_, Some((grid, integers, count))) => {
            let (integers, b) = (new.get(integers), &mut new.builder);
            let wide = b.cast(integers, DType::I32)?;
            let sums = b.push(node.op.clone(), &[wide])?;
            let centered = b.with_scalar(BinaryOp::Sub, sums, grid.zero * count as f64)?;
            let floats = b.cast(centered, DType::F32)?;
            one(b.with_scalar(BinaryOp::Mul, floats, grid.scale)?)
        }
        _ => new.keep(node),
    })?;
    Ok(Cow::Owned(prune(rewritten)))
}

/// Whether `value` is dequantised, or made of such by at most `depth` moves beside `reader`.
fn moved(graph: &Graph, uses: &[usize], value: Value, reader: &Node, depth: usize) -> bool {
    let node = graph.producer(value);
    node.origin.placement == reader.origin.placement
        && match node.op {
            Op::Concat { .. } | Op::WindowReduce { op: ReduceOp::Max, .. } => {
                depth > 0
                    && uses[value.0] == 1
                    && node.inputs.iter().all(|&x| moved(graph, uses, x, reader, depth - 1))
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
