//! Local rewrites that keep the result and make the graph smaller or more regular.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use super::rewrite::{Taken, consume, prune};
use crate::index::{around, broadcast_shapes};
use crate::ir::Operands;
use crate::{
    BinaryOp, Builder, Graph, GraphError, Node, Op, ReduceOp, SliceAxis, Value, reference,
};

type Rewritten = Result<Option<Value>, GraphError>;

/// Constants are joined only up to this many elements, or repeated joins would double without end.
const LARGEST_JOINED_CONSTANT: usize = 1 << 12;

/// Merges equal nodes, composes views, folds constants and drops what does nothing.
///
/// An iota or a broadcast is never materialised, and no large constant grows, so the result's
/// size does not depend on the input shapes. Nodes of different placements stay apart, but a
/// constant or an iota, which reads nothing, may be made again where it is used.
pub fn simplify(graph: &Graph) -> Result<Graph, GraphError> {
    graph.clone().simplified()
}

impl Graph {
    /// As [`simplify`](crate::passes::simplify()), for a graph that is not needed again.
    pub fn simplified(self) -> Result<Self, GraphError> {
        let mut seen = HashMap::with_capacity_and_hasher(self.nodes.len(), Default::default());
        let mut ends = HashMap::default();
        let simplified = consume(self, |builder, Taken { op, operands, info, .. }| {
            Simplifier { builder, seen: &mut seen, ends: &mut ends }.emit_as(op, &operands, info)
        })?;
        drop((seen, ends));
        let mut simplified = prune(simplified);
        simplified.is_simplified.0 = true;
        Ok(simplified)
    }
}

struct Simplifier<'a> {
    builder: &'a mut Builder,
    /// The nodes so far, by a hash of what they compute and where.
    seen: &'a mut HashMap<u64, Value>,
    /// Where each part ends, for the concatenations that have been sliced.
    ends: &'a mut HashMap<Value, Vec<usize>>,
}

impl Simplifier<'_> {
    fn graph(&self) -> &Graph {
        self.builder.graph()
    }

    /// Adds the simplest equivalent of a node whose operands are already simple.
    fn emit(&mut self, op: Op, operands: &[Value]) -> Result<Value, GraphError> {
        let info = self.builder.infer(&op, operands)?.remove(0);
        self.emit_as(op, operands, info)
    }

    /// The same, where its result is known to have the type `info`.
    fn emit_as(&mut self, op: Op, x: &[Value], info: TensorInfo) -> Result<Value, GraphError> {
        if let Some(simpler) = self.simpler(&op, x, &info)? {
            return Ok(simpler);
        }
        let placement = self.builder.origin().placement;
        let hash = FixedState::default().hash_one((&op, x, placement));
        let next = Value(self.graph().value_count());
        let first = *self.seen.entry(hash).or_insert(next);
        let is_same = |node: &Node| node.op == op && *node.inputs == *x;
        if first != next && self.local(first).is_some_and(is_same) {
            return Ok(first);
        }
        self.builder.append(op, x, [info], self.builder.origin().clone())
    }

    fn simpler(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        macro_rules! first_of {
            ($($rule:ident),*) => {$(
                if let Some(simpler) = self.$rule(op, x, info)? {
                    return Ok(Some(simpler));
                }
            )*};
        }
        if !x.is_empty() {
            first_of!(identity, fold, compose, move_iota, shrink, power);
        }
        Ok(None)
    }

    /// The node that makes `value`, if it has the placement of the node at hand.
    fn local(&self, value: Value) -> Option<&Node> {
        let node = self.graph().producer(value);
        (node.origin.placement == self.builder.origin().placement).then_some(node)
    }

    fn is_number(&self, value: Value, number: f64) -> bool {
        self.graph().splat(value).map(Scalar::to_f64) == Some(number)
    }

    fn identity(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        let Some(&first) = x.first().filter(|&&first| self.graph().info(first) == info) else {
            return Ok(None);
        };
        let unchanged = match op {
            // Adding zero to a float, as a sum starts by doing, is not idle: it turns -0 into 0.
            Op::Binary(BinaryOp::Add) => info.dtype().is_integer() && self.is_number(x[1], 0.0),
            Op::Reduce { op: ReduceOp::Sum, .. } => info.dtype().is_integer(),
            Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Pad(_) | Op::Reduce { .. } => {
                true
            }
            Op::Concat { .. } => true,
            Op::Transpose(order) => order.is_sorted(),
            Op::Slice(axes) => axes.iter().all(|axis| axis.step > 0 || axis.len <= 1),
            Op::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow) => self.is_number(x[1], 1.0),
            _ => false,
        };
        Ok(unchanged.then_some(first))
    }

    fn fold(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        let constant = |&value: &Value| match &self.graph().producer(value).op {
            Op::Constant(tensor) => Some((tensor.info(), tensor.bytes())),
            _ => None,
        };
        if !x.iter().all(|x| constant(x).is_some()) {
            return Ok(None);
        }
        let operands = Vec::from_iter(x.iter().filter_map(constant));
        let sizes = operands.iter().map(|(info, _)| info.elements());
        let limit = sizes.clone().fold(LARGEST_JOINED_CONSTANT, usize::max).min(sizes.sum());
        let costly = matches!(
            op,
            Op::MatMul
                | Op::QuantizedMatMul(_)
                | Op::Conv { .. }
                | Op::QuantizedConv { .. }
                | Op::Attention { .. }
                | Op::MaskedAttention { .. }
                | Op::Fourier { .. }
                | Op::WindowReduce { .. }
        ) || op.primitive().is_loop()
            || op.primitive().is_decoding()
            || op.primitive().is_gradient() && !op.is_elementwise();
        if info.elements() > limit || costly {
            return Ok(None);
        }
        let mut result = Tensor::zeros(info.clone())?;
        if reference::apply(op, &operands, result.bytes_mut()).is_err() {
            // The run reports the fault, if it needs this node.
            return Ok(None);
        }
        self.emit(Op::Constant(Arc::new(result)), &[]).map(Some)
    }

    /// A view of a view, or a slice within one part of a concatenation.
    fn compose(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        let Some(inner) = op.is_view().then(|| self.local(x[0])).flatten() else {
            return Ok(None);
        };
        let graph = self.graph();
        let (op, source) = match (op, &inner.op) {
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                (op.clone(), inner.inputs[0])
            }
            (Op::Transpose(second), Op::Transpose(first)) => {
                (Op::Transpose(second.iter().map(|&axis| first[axis]).collect()), inner.inputs[0])
            }
            (_, Op::Broadcast(_)) if graph.info(inner.inputs[0]).elements() == 1 => {
                let source = inner.inputs[0];
                let one = self.emit(Op::Reshape(vec![1; info.rank()]), &[source])?;
                (Op::Broadcast(info.shape().to_vec()), one)
            }
            (Op::Slice(axes), Op::Concat { .. }) => {
                // A loop, since concatenations can nest deeper than the stack allows.
                let (mut axes, mut source) = (axes.clone(), x[0]);
                while let Some(part) = self.holder(source, &mut axes) {
                    source = part;
                }
                if source == x[0] {
                    return Ok(None);
                }
                (Op::Slice(axes), source)
            }
            _ => return Ok(None),
        };
        self.emit(op, &[source]).map(Some)
    }

    /// The part of the concatenation `joined` that holds all of `axes`, which then address it.
    fn holder(&mut self, joined: Value, axes: &mut [SliceAxis]) -> Option<Value> {
        let Op::Concat { axis } = self.local(joined)?.op else { return None };
        let SliceAxis { start, step: 1, len } = axes[axis] else { return None };
        let graph = self.builder.graph();
        let parts = &graph.producer(joined).inputs;
        let ends = self.ends.entry(joined).or_insert_with(|| {
            let extend = |end: &mut usize, &part: &Value| {
                *end += graph.shape(part)[axis];
                Some(*end)
            };
            parts.iter().scan(0, extend).collect()
        });
        let first = ends.partition_point(|&end| end < start + len);
        let part = *parts.get(first)?;
        axes[axis].start = start.checked_sub(ends[first] - graph.shape(part)[axis])?;
        Some(part)
    }

    /// A view or a widening of an iota that is itself an iota. Gathers are split by this form.
    fn move_iota(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        let &[x] = x else { return Ok(None) };
        let Op::Iota { info: old, axis } = &self.graph().producer(x).op else { return Ok(None) };
        let (axis, len) = (*axis, old.shape()[*axis]);
        let wide = |dtype| dtype == DType::I64 || dtype == DType::I32 && len <= i32::MAX as usize;
        let moved = match op {
            Op::Broadcast(shape) => (shape[axis] == len).then_some(axis),
            Op::Transpose(order) => order.iter().position(|&from| from == axis),
            Op::Slice(axes) => (axes[axis].start == 0 && axes[axis].step == 1).then_some(axis),
            Op::Reshape(shape) => {
                (0..shape.len()).find(|&to| around(shape, to) == around(old.shape(), axis))
            }
            Op::Cast(dtype) => (wide(old.dtype()) && wide(*dtype)).then_some(axis),
            _ => None,
        };
        moved.map(|axis| self.emit(Op::Iota { info: info.clone(), axis }, &[])).transpose()
    }

    /// Computes on broadcast operands before they are repeated, not after.
    fn shrink(&mut self, op: &Op, x: &[Value], info: &TensorInfo) -> Rewritten {
        let graph = self.graph();
        let source = |&value: &Value| {
            let node = self.local(value)?;
            matches!(node.op, Op::Broadcast(_)).then(|| node.inputs[0])
        };
        // An empty result must not start to compute, and perhaps fault.
        if !op.is_elementwise() || info.elements() == 0 || x.iter().any(|x| source(x).is_none()) {
            return Ok(None);
        }
        let sources = Operands::from_iter(x.iter().filter_map(source));
        let small = broadcast_shapes(sources.iter().map(|&source| graph.shape(source)));
        let Some(small) = small.filter(|small| small != info.shape()) else { return Ok(None) };
        let operands = sources.iter().map(|&x| self.emit(Op::Broadcast(small.clone()), &[x]));
        let operands = operands.collect::<Result<Operands, _>>()?;
        let computed = self.emit(op.clone(), &operands)?;
        self.emit(Op::Broadcast(info.shape().to_vec()), &[computed]).map(Some)
    }

    fn power(&mut self, op: &Op, x: &[Value], _: &TensorInfo) -> Rewritten {
        if !matches!(op, Op::Binary(BinaryOp::Pow)) {
            return Ok(None);
        }
        let Some(exponent) = [2, 3].into_iter().find(|&n| self.is_number(x[1], n.into())) else {
            return Ok(None);
        };
        let multiply = |power, _| self.emit(Op::Binary(BinaryOp::Mul), &[power, x[0]]);
        (1..exponent).try_fold(x[0], multiply).map(Some)
    }
}
