//! Makes a run stop at the source node that turns finite operands into a NaN or an infinity.
//!
//! Only a source node's results, products and softmaxes are checked: the rest of its composition
//! may overflow in a branch that it then discards. Beside each value goes its excuse, which is true
//! where an operand that was already not finite may have reached it. Excuses keep to their rows,
//! so a split changes no verdict.

use serigraph_core::{DType, Scalar};

use super::boundary::{between_source_nodes, from_inputs};
use super::expand;
use super::rewrite::{Rewriter, one, prune, rewrite};
use crate::{
    BinaryOp, Builder, Check, Graph, GraphError, Node, Op, Primitive, ReduceOp, UnaryOp, Value,
};

type Built = Result<Value, GraphError>;

/// A boolean tensor of its value's shape, or `None` for one that is all false.
type Excuse = Option<Value>;

/// The axis of a node's result whose positions are those of an operand's axis, if there is one.
type AxisMap = fn(&Graph, &Node, usize, usize) -> Option<usize>;

/// Adds a [`Check::Finite`] after each source node of an imported graph.
pub fn check_finite(graph: &Graph, axis_map: AxisMap) -> Result<Graph, GraphError> {
    // A guarded attention would turn its own overflow into zeros.
    let is_spelled = |kind: Primitive| {
        matches!(kind, Primitive::Attention | Primitive::MaskedAttention | Primitive::Fourier)
            || kind.is_loop()
            || kind == Primitive::CachedAttention
            || kind.is_quantized()
                && !matches!(kind, Primitive::QuantizedMatMul | Primitive::QuantizedConv)
    };
    let graph = &expand(graph, &|kind| !is_spelled(kind))?;
    let between = between_source_nodes(graph);
    let mut excuses = Excuses {
        graph,
        axis_map,
        varies: from_inputs(graph),
        known: vec![None; graph.value_count()],
    };
    let mut unchecked = vec![false; graph.value_count()];
    let checked = rewrite(graph, |new, node| {
        let (old, mut result) = (node.result(), new.keep(node)?[0]);
        let dtype = graph.info(old).dtype();
        if !dtype.is_float() || node.inputs.is_empty() {
            return one(result);
        }
        unchecked[old.0] = can_fail(graph, node) || node.inputs.iter().any(|x| unchecked[x.0]);
        // What cannot have failed is its own excuse.
        excuses.known[old.0] =
            unchecked[old.0].then(|| excuses.of_result(new, node)).transpose()?;
        let b = &mut new.builder;
        let watched = between[old.0] || matches!(node.op, Op::MatMul | Op::Softmax { .. });
        if watched && std::mem::take(&mut unchecked[old.0]) {
            let excuse = or_false(b, excuses.known[old.0].flatten())?;
            result = b.elementwise(Op::Checked(Check::Finite), &[result, excuse])?;
        }
        // A backend may compute 16-bit floats in 32 bits, and overflow only when it stores them.
        if dtype.size() == 2 && graph.outputs.iter().any(|output| output.value == old) {
            let (wide, excuse) = (b.widened(result)?, not_finite(b, result)?);
            let stored = b.cast(wide, dtype)?;
            result = b.push(Op::Checked(Check::Finite), &[stored, excuse])?;
        }
        one(result)
    })?;
    Ok(prune(checked))
}

fn can_fail(graph: &Graph, node: &Node) -> bool {
    let adds = |op: ReduceOp| matches!(op, ReduceOp::Sum | ReduceOp::Product);
    match node.op {
        Op::Unary(op) => matches!(op, UnaryOp::Sqrt | UnaryOp::Exp | UnaryOp::Log),
        Op::Binary(op) => !matches!(op, BinaryOp::Max | BinaryOp::Min),
        Op::Cast(to) => {
            let from = graph.info(node.inputs[0]).dtype();
            from.size() > 1 && (to.size() == 2 || from == DType::F64)
        }
        Op::Reduce { op, .. } | Op::Scan { op, .. } | Op::WindowReduce { op, .. } => adds(op),
        Op::Scatter { combine, .. } => combine.is_some_and(adds),
        Op::MatMul | Op::Conv { .. } => true,
        Op::Softmax { .. } | Op::Normalize { .. } => true,
        Op::AttentionGradient { .. } | Op::FilterGradient { .. } | Op::MaxPoolGradient { .. } => {
            true
        }
        _ => false,
    }
}

/// Exporters write a type's lowest number for minus infinity, and add such masks together, so it
/// counts as infinite.
fn not_finite(b: &mut Builder, x: Value) -> Built {
    let dtype = b.info(x)?.dtype();
    let lowest = match dtype {
        DType::F16 => -65504.0,
        DType::BF16 => f32::from_bits(0xff7f_0000).into(),
        DType::F32 => f32::MIN.into(),
        _ => f64::MIN,
    };
    let lowest = b.scalar(dtype, Scalar::Float(lowest))?;
    let above = b.binary(BinaryOp::Less, lowest, x)?;
    let below = b.with_scalar(BinaryOp::Less, x, f64::INFINITY)?;
    let finite = b.binary(BinaryOp::And, above, below)?;
    b.unary(UnaryOp::Not, finite)
}

fn or_false(b: &mut Builder, excuse: Excuse) -> Built {
    excuse.map_or_else(|| b.scalar(DType::Bool, false.into()), Ok)
}

/// Whether any element along `axes` is true. Backends reduce floats faster than booleans.
fn any(b: &mut Builder, excuse: Value, axes: &[usize]) -> Built {
    let numbers = b.cast(excuse, DType::F32)?;
    let most = b.reduce(ReduceOp::Max, numbers, axes)?;
    b.with_scalar(BinaryOp::Equal, most, 1.0)
}

/// A softmax is sound with some scores at minus infinity. Only its greatest score can spoil it.
fn spoilt_lines(b: &mut Builder, scores: Value, excuse: Value, axis: usize) -> Built {
    let greatest = b.reduce(ReduceOp::Max, scores, &[axis])?;
    let (spoilt, excused) = (not_finite(b, greatest)?, any(b, excuse, &[axis])?);
    b.binary(BinaryOp::And, spoilt, excused)
}

struct Excuses<'a> {
    graph: &'a Graph,
    axis_map: AxisMap,
    varies: Vec<bool>,
    /// Those of the old graph's values that may have failed, for the rest of their source node.
    known: Vec<Option<Excuse>>,
}

impl Excuses<'_> {
    fn of_operand(
        &self,
        new: &mut Rewriter<'_>,
        node: &Node,
        x: Value,
    ) -> Result<Excuse, GraphError> {
        let producer = self.graph.producer(x);
        let multiplies = matches!(node.op, Op::MatMul | Op::Conv { .. });
        // No mask is multiplied by, and a bad weight is best reported at the node that uses it.
        if !self.graph.info(x).dtype().is_float() || multiplies && !self.varies[x.0] {
            return Ok(None);
        }
        if let Some(excuse) = self.known[x.0].filter(|_| producer.origin.name == node.origin.name) {
            return Ok(excuse);
        }
        let operand = new.get(x);
        not_finite(&mut new.builder, operand).map(Some)
    }

    fn of_result(&self, new: &mut Rewriter<'_>, node: &Node) -> Result<Excuse, GraphError> {
        let given = node.inputs.iter().map(|&x| self.of_operand(new, node, x));
        let given = given.collect::<Result<Vec<_>, _>>()?;
        let (x, b) = (new.operands(node), &mut new.builder);
        if node.op == Op::Select {
            let choices = [x[0], or_false(b, given[1])?, or_false(b, given[2])?];
            return b.elementwise(Op::Select, &choices).map(Some);
        }
        let mut all = None;
        for (operand, excuse) in given.into_iter().enumerate() {
            let Some(excuse) = excuse else { continue };
            let reached = match node.op {
                ref op if op.is_elementwise() => excuse,
                ref op if op.is_view() => b.push(op.clone(), &[excuse])?,
                Op::Softmax { axis, .. } => {
                    let lines = spoilt_lines(b, x[0], excuse, axis)?;
                    b.binary(BinaryOp::Or, lines, excuse)?
                }
                _ => self.spread(b, node, operand, excuse)?,
            };
            let reached = b.broadcast(reached, self.graph.shape(node.result()))?;
            all = Some(all.map_or(Ok(reached), |all| b.binary(BinaryOp::Or, all, reached))?);
        }
        Ok(all)
    }

    /// An operand's excuse, for all of the result along each axis that does not line up with it.
    fn spread(&self, b: &mut Builder, node: &Node, operand: usize, excuse: Value) -> Built {
        let (from, to) = (self.graph.shape(node.inputs[operand]), self.graph.shape(node.result()));
        let (mut shape, mut mixed, mut next) = (vec![1; to.len()], Vec::new(), 0);
        for (axis, &len) in from.iter().enumerate() {
            match (self.axis_map)(self.graph, node, operand, axis) {
                Some(kept) if kept >= next && to[kept] == len => {
                    (shape[kept], next) = (len, kept + 1)
                }
                _ => mixed.push(axis),
            }
        }
        let reduced = any(b, excuse, &mixed)?;
        b.reshape(reduced, &shape)
    }
}
