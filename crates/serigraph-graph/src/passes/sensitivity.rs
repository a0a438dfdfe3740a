//! Finds what would become of an error in each value that is small beside its neighbours, but
//! larger than its own rounding.
//!
//! Only the readers listed here are known to keep such an error small. Any other, such as a
//! rounding, a comparison, a root or a normalisation, is taken to magnify it, however far down it
//! lies.

use serigraph_core::DType;

use super::boundary::from_inputs;
use crate::ir::Sensitivity::{self, Blended, Magnified, Shown};
use crate::{BinaryOp, Graph, Node, Op, ReduceOp, UnaryOp, Value};

/// The sensitivity of each value, by its index.
pub fn sensitivities(graph: &Graph) -> Vec<Sensitivity> {
    let rules = Rules { graph, varies: from_inputs(graph) };
    let mut found = vec![Blended; graph.value_count()];
    for output in &graph.outputs {
        let is_verdict = output.sensitivity == Shown && !rules.is_float(output.value);
        let own = if is_verdict { Magnified } else { output.sensitivity };
        found[output.value.0] = found[output.value.0].max(own);
    }
    for node in graph.nodes.iter().rev() {
        let (result, is_trainers) = (found[node.result().0], is_trainers(node));
        if is_trainers {
            found[node.result().0] = Blended;
        }
        for (position, operand) in node.inputs.iter().enumerate() {
            let own = match is_trainers {
                true => rules.in_training(node, position),
                false => rules.in_model(node, position, result),
            };
            found[operand.0] = found[operand.0].max(own);
        }
    }
    found
}

/// `part` of a larger graph, whose outputs have these sensitivities in the whole.
pub fn with_sensitivities(mut part: Graph, outputs: impl Iterator<Item = Sensitivity>) -> Graph {
    part.outputs.iter_mut().zip(outputs).for_each(|(output, own)| output.sensitivity = own);
    part
}

/// Whether `node` belongs to a loss or to a gradient rule. A whole form says so itself, but plain
/// primitives can only be told by the names that they get.
fn is_trainers(node: &Node) -> bool {
    node.op.primitive().is_gradient()
        || node.origin.name.starts_with("serigraph::loss")
        || node.origin.name.ends_with(" (gradient)")
}

struct Rules<'a> {
    graph: &'a Graph,
    /// Whether an input feeds each value.
    varies: Vec<bool>,
}

impl Rules<'_> {
    /// What `node` asks of its operand at `position`, given what is asked of its `result`.
    fn in_model(&self, node: &Node, position: usize, result: Sensitivity) -> Sensitivity {
        use BinaryOp::{Add, Div, Equal, Max, Min, Mul, Sub};
        use UnaryOp::{Abs, Gelu, GeluTanh, Neg, Not, Sigmoid, Tanh};
        let (x, summed) = (&node.inputs[..], if result == Magnified { Magnified } else { Blended });
        let passes_if = |holds: bool| if holds { result } else { Magnified };
        match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Recurrent { .. } => summed,
            Op::MaskedAttention { .. } if position < 4 => summed,
            Op::Fourier { .. } | Op::CachedAttention(_) => summed,
            Op::BlockMatMul(blocks) if !blocks.may_round => summed,
            Op::Reduce { op, .. } | Op::WindowReduce { op, .. } => match op {
                ReduceOp::Sum => summed,
                ReduceOp::Max | ReduceOp::Min => result,
                ReduceOp::Product => Magnified,
            },
            Op::Unary(Not | Neg | Abs | Sigmoid | Tanh | UnaryOp::Erf | Gelu | GeluTanh)
            | Op::Binary(Add | Sub | Max | Min)
            | Op::Softmax { .. }
            | Op::Pad(_)
            | Op::Concat { .. }
            | Op::Gather { .. }
            | Op::Scatter { combine: None, .. }
            | Op::DynamicSlice { .. }
            | Op::DynamicUpdate { .. } => result,
            ref op if op.is_view() => result,
            Op::Cast(dtype) => passes_if(dtype.is_float() && self.is_float(x[0])),
            Op::Binary(Mul) => passes_if(x.iter().any(|&factor| self.is_bounded(factor))),
            Op::Binary(Div) => passes_if(!self.varies[x[1].0]),
            // A test for NaN.
            Op::Binary(Equal) if x[0] == x[1] => Blended,
            // Its result is magnified unless it only chooses between branches that meet.
            Op::Binary(op) if op.is_comparison() => summed,
            Op::Select if position > 0 => result,
            Op::Select => passes_if(self.branches_meet(x)),
            _ => Magnified,
        }
    }

    /// A loss is smooth in the scores, and at a kink the slope of either side is a right one. What
    /// is steep in the model is judged there, but a rule may read a recomputed copy of it.
    fn in_training(&self, node: &Node, position: usize) -> Sensitivity {
        match (&node.op, position) {
            (Op::Binary(BinaryOp::Div), 1) => Magnified,
            (Op::Select, 0) if self.sign_tested(node.inputs[0]).is_none() => Magnified,
            _ => Blended,
        }
    }

    fn is_float(&self, value: Value) -> bool {
        self.graph.info(value).dtype().is_float()
    }

    fn is_zero(&self, value: Value) -> bool {
        self.graph.splat(value).is_some_and(|number| !number.is_true())
    }

    /// Whether no input can make `factor` large: it is a weight, a gate or a mask.
    fn is_bounded(&self, mut factor: Value) -> bool {
        let (mut has_floor, mut has_ceiling) = (false, false);
        while self.varies[factor.0] && !(has_floor && has_ceiling) {
            let Node { op, inputs, .. } = self.graph.producer(factor);
            let is_by_fixed = inputs.len() == 2 && !self.varies[inputs[1].0];
            match op {
                Op::Unary(UnaryOp::Sigmoid | UnaryOp::Tanh) | Op::Softmax { log: false, .. } => {
                    break;
                }
                Op::Cast(_) if self.graph.info(inputs[0]).dtype() == DType::Bool => break,
                Op::Binary(BinaryOp::Max) if is_by_fixed => has_floor = true,
                Op::Binary(BinaryOp::Min) if is_by_fixed => has_ceiling = true,
                Op::Binary(BinaryOp::Mul | BinaryOp::Div) if is_by_fixed => {
                    (has_floor, has_ceiling) = (false, false);
                }
                op if op.is_view() => {}
                _ => return false,
            }
            factor = inputs[0];
        }
        true
    }

    /// The value whose sign `condition` tests.
    fn sign_tested(&self, condition: Value) -> Option<Value> {
        let test = self.graph.producer(condition);
        match (&test.op, &test.inputs[..]) {
            (Op::Binary(BinaryOp::Less | BinaryOp::LessOrEqual), &[a, b]) if self.is_zero(a) => {
                Some(b)
            }
            (Op::Binary(BinaryOp::Less | BinaryOp::LessOrEqual), &[a, b]) if self.is_zero(b) => {
                Some(a)
            }
            _ => None,
        }
    }

    /// Whether a selection's branches are both zero where it switches, as those of a leaky ReLU are.
    fn branches_meet(&self, operands: &[Value]) -> bool {
        let Some(x) = self.sign_tested(operands[0]) else { return false };
        operands[1..].iter().all(|&branch| {
            let Node { op, inputs, .. } = self.graph.producer(branch);
            let is_multiple = *op == Op::Binary(BinaryOp::Mul) && inputs.contains(&x);
            branch == x || is_multiple || self.is_zero(branch)
        })
    }
}
