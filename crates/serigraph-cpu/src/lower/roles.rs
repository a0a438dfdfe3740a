//! Chooses how each node is fused: in a chain of `float32`, in a typed map, or not at all.

use serigraph_core::{DType, Scalar};
use serigraph_graph::passes::Fusion;
use serigraph_graph::{BinaryOp, Graph, Node, Op, UnaryOp, Value};

use super::{int8, is_fast, touches_nothing};

/// `float32` holds every integer below this.
const EXACT: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

/// Larger constants are not searched for their range.
const LARGEST_SEARCHED: usize = 1 << 10;

/// What a chain can do with the values of a graph.
pub(super) struct Ranges<'g> {
    graph: &'g Graph,
    /// For each integer or boolean value, a bound on its magnitude.
    bounds: Vec<f32>,
}

impl<'g> Ranges<'g> {
    pub(super) fn new(graph: &'g Graph) -> Self {
        let mut bounds = vec![f32::INFINITY; graph.value_count()];
        for node in graph.nodes() {
            let (dtype, of) =
                (graph.info(node.result()).dtype(), |at: usize| bounds[node.inputs()[at].index()]);
            if dtype.is_float() {
                continue;
            }
            // Narrower or unsigned sums may wrap.
            let is_wide = matches!(dtype, DType::I32 | DType::I64);
            bounds[node.result().index()] = match node.op() {
                _ if dtype == DType::Bool => 1.0,
                _ if dtype.size() == 1 => 255.0,
                Op::Iota { info, axis } if is_wide => info.shape()[*axis] as f32,
                Op::Constant(tensor) if tensor.info().elements() <= LARGEST_SEARCHED => {
                    tensor.scalars().fold(0.0, |most, x| (x.to_f64() as f32).abs().max(most))
                }
                op if op.is_view() => of(0),
                Op::Cast(_) | Op::Unary(UnaryOp::Abs) if is_wide => of(0),
                Op::Binary(BinaryOp::Add | BinaryOp::Sub) if is_wide => of(0) + of(1),
                _ => f32::INFINITY,
            };
        }
        Self { graph, bounds }
    }

    /// Whether `value` has only integers that `float32` holds.
    pub(super) fn is_small(&self, value: Value) -> bool {
        self.bounds[value.index()] < EXACT
    }

    /// Whether a chain, which holds every value as `float32`, gives exactly the result of `node`.
    pub(super) fn can_chain(&self, node: &Node) -> bool {
        let (x, result) = (node.inputs(), node.result());
        let dtype = |value: Value| self.graph.info(value).dtype();
        let is_held = |&value: &Value| dtype(value) == DType::F32 || self.is_small(value);
        let is_plain = || matches!(dtype(x[0]), DType::F32 | DType::Bool);
        match *node.op() {
            // Rounding keeps a large integer on its side of a small one.
            Op::Binary(op) if op.is_comparison() => x.iter().any(is_held),
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Unary(UnaryOp::Abs) => {
                is_plain() || dtype(result).size() > 1 && self.is_small(result)
            }
            Op::Unary(_) | Op::Binary(_) | Op::GeluSlope => is_plain(),
            Op::Select => x.iter().all(is_held),
            // Loading converts any type, but a tiny `float64` would become zero, and so `false`.
            Op::Cast(DType::F32 | DType::Bool) => dtype(x[0]) != DType::F64,
            Op::Cast(DType::F16 | DType::U8 | DType::I8) => is_plain(),
            Op::Cast(_) => self.is_small(x[0]) && self.is_small(result),
            Op::Quantize => !int8::has_computed_grid(self.graph, node),
            _ => false,
        }
    }
}

/// Whether the elementwise `node` may fault. The message names its step, so it stands alone.
fn may_fault(graph: &Graph, node: &Node) -> bool {
    match node.op() {
        Op::Binary(BinaryOp::Pow) if graph.splat(node.inputs()[0]).is_some_and(Scalar::is_true) => {
            false
        }
        Op::Binary(BinaryOp::Div | BinaryOp::Rem | BinaryOp::Pow) => {
            graph.info(node.result()).dtype().is_integer()
                && graph.splat(node.inputs()[1]).is_none_or(|by| by.to_f64() <= 0.0)
        }
        op => matches!(op, Op::Checked(_)),
    }
}

/// The role of each node that `runs`, by the index of its result.
///
/// Work that either kind of step can do joins a chain that is next to it. Alone, it is faster in
/// its own type.
pub(super) fn roles(ranges: &Ranges<'_>, runs: impl Fn(&Node) -> bool) -> Vec<Fusion> {
    let graph = ranges.graph;
    let mut roles = vec![Fusion::Alone; graph.value_count()];
    let mut is_open = vec![false; graph.value_count()];
    for node in graph.nodes().iter().filter(|node| runs(node) && !touches_nothing(graph, node)) {
        let (at, x) = (node.result().index(), node.inputs());
        roles[at] = match node.op() {
            Op::QuantizedMatMul(_) | Op::QuantizedConv { .. } | Op::BlockMatMul(_) => {
                Fusion::Anchor
            }
            Op::MatMul | Op::Conv { .. } | Op::Softmax { .. } | Op::Normalize { .. }
                if is_fast(graph, node) =>
            {
                Fusion::Anchor
            }
            op if !op.is_elementwise() => Fusion::Alone,
            op if ranges.can_chain(node) => {
                let has_floats = x.iter().any(|&x| graph.info(x).dtype() == DType::F32);
                let follows =
                    x.iter().any(|x| matches!(roles[x.index()], Fusion::Member | Fusion::Anchor));
                is_open[at] = !follows && (!has_floats || *op == Op::Cast(DType::F16));
                if is_open[at] { Fusion::Apart } else { Fusion::Member }
            }
            Op::Random { .. } => Fusion::Alone,
            op if op.primitive().is_quantized() || may_fault(graph, node) => Fusion::Alone,
            _ => Fusion::Apart,
        };
    }
    for node in graph.nodes().iter().rev() {
        if roles[node.result().index()] == Fusion::Member {
            let open = node.inputs().iter().filter(|x| is_open[x.index()]);
            open.for_each(|x| roles[x.index()] = Fusion::Member);
        }
    }
    roles
}
