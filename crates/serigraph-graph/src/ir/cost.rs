//! The arithmetic cost of each primitive.

use crate::{Graph, Node, Op, Value};

impl Graph {
    /// Roughly how many arithmetic operations `node` takes. A multiply-add is two, and moving
    /// data is none.
    pub fn node_flops(&self, node: &Node) -> u64 {
        let count = |dims: &[usize]| dims.iter().fold(1u64, |n, &d| n.saturating_mul(d as u64));
        let elements = |value: Value| count(self.shape(value));
        let operand = |index: usize| self.shape(node.inputs[index]);
        let last = |shape: &[usize]| shape.last().map_or(1, |&len| len as u64);
        let results = elements(node.result());
        let (times, each) = match &node.op {
            Op::Input { .. }
            | Op::Parameter { .. }
            | Op::Constant(_)
            | Op::Iota { .. }
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Pad(_)
            | Op::Concat { .. }
            | Op::Gather { .. }
            | Op::DynamicSlice { .. }
            | Op::DynamicUpdate { .. } => (0, 0),
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Cast(_)
            | Op::Select
            | Op::Scan { .. }
            | Op::Checked(_) => (results, 1),
            Op::Reduce { .. } => (elements(node.inputs[0]), 1),
            Op::Scatter { .. } => (elements(node.inputs[1]), 1),
            Op::Random { .. } | Op::Softmax { .. } | Op::Normalize { .. } => (results, 5),
            Op::Sort { axis, .. } => (results, operand(0)[*axis].max(2).ilog2().into()),
            Op::MatMul => (results, last(operand(0)).saturating_mul(2)),
            Op::Conv { .. } => (results, count(&operand(1)[1..]).saturating_mul(2)),
            Op::WindowReduce { windows, .. } => {
                (results, count(&windows.iter().map(|window| window.size).collect::<Vec<_>>()))
            }
            Op::Attention { .. } => {
                let keys = operand(1)[operand(1).len() - 2] as u64;
                (elements(node.inputs[0]).saturating_add(results), keys.saturating_mul(2))
            }
            Op::Loop { trips, body } => (*trips as u64, body.flops()),
        };
        times.saturating_mul(each)
    }

    /// The sum of [`node_flops`](Self::node_flops) over the graph.
    pub fn flops(&self) -> u64 {
        self.nodes.iter().fold(0, |sum, node| sum.saturating_add(self.node_flops(node)))
    }
}
