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
            | Op::BitCast(_)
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
            Op::MatMul | Op::QuantizedMatMul(_) | Op::BlockMatMul(_) => {
                (results, last(operand(0)).saturating_mul(2))
            }
            Op::Conv { .. } | Op::QuantizedConv { .. } => {
                (results, count(&operand(1)[1..]).saturating_mul(2))
            }
            Op::WindowReduce { windows, .. } => {
                (results, count(&windows.iter().map(|window| window.size).collect::<Vec<_>>()))
            }
            Op::Attention { .. } | Op::MaskedAttention { .. } => {
                let keys = operand(1)[operand(1).len() - 2] as u64;
                (elements(node.inputs[0]).saturating_add(results), keys.saturating_mul(2))
            }
            Op::CachedAttention(how) => {
                let keys = how.longest.saturating_add(operand(5)[2]);
                let keys = keys.min(how.window.unwrap_or(keys)) as u64;
                (elements(node.inputs[0]).saturating_add(results), keys.saturating_mul(2))
            }
            Op::AttentionGradient { guarded, of, .. } => {
                let [depth, width] = [0, 2].map(|index| last(operand(index)));
                let keys = operand(1)[operand(1).len() - 2] as u64;
                // All three gradients share two products and a softmax, so each counts a third.
                let softmax = 8 + 2 * u64::from(*guarded) + u64::from(node.inputs.len() > 5);
                let shared = depth.saturating_add(width).saturating_mul(2).saturating_add(softmax);
                let own = last(operand(of.position())).saturating_mul(2);
                (elements(node.inputs[4]).saturating_mul(keys), own.saturating_add(shared / 3))
            }
            Op::FilterGradient { .. } => {
                (elements(node.inputs[1]), count(&self.shape(node.result())[1..]).saturating_mul(2))
            }
            Op::MaxPoolGradient { windows } => {
                let taps =
                    windows.iter().zip(operand(0)).map(|(window, &len)| window.size.min(len));
                (elements(node.inputs[1]), count(&Vec::from_iter(taps)))
            }
            Op::Fourier { len, .. } => {
                let lines = count(&operand(0)[..operand(0).len() - 2]);
                (lines.saturating_mul(*len as u64), 5 * u64::from(len.max(&2).ilog2()))
            }
            Op::GeluSlope => (results, 10),
            Op::Quantize | Op::QuantizationScale | Op::QuantizationZero => (results, 5),
            Op::Recurrent { .. } => {
                (elements(node.inputs[0]), last(operand(1)).saturating_mul(2).saturating_add(10))
            }
            Op::TreeEnsemble { depth, .. } => (
                count(&[operand(0)[0], operand(3)[0]]),
                last(operand(5)).saturating_add(*depth as u64),
            ),
            Op::Loop { trips, body } => (*trips as u64, body.flops()),
        };
        times.saturating_mul(each)
    }

    /// The sum of [`node_flops`](Self::node_flops) over the graph.
    pub fn flops(&self) -> u64 {
        self.nodes.iter().fold(0, |sum, node| sum.saturating_add(self.node_flops(node)))
    }
}
