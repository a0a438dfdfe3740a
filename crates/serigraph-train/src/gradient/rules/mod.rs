//! The gradient rule of each primitive.

mod elementwise;
mod movement;
mod reduction;
mod whole;
mod window;

use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, Blocks, Builder, Check, Op, SliceAxis, Value};

pub(super) use whole::with_insides;

use super::Built;
use super::sum::Addend;

/// One forward node, `y = op(x…)`, and the gradient `dy` of its result.
pub(super) struct Rule<'a> {
    pub(super) op: &'a Op,
    pub(super) x: Vec<Value>,
    pub(super) y: Value,
    pub(super) dy: Value,
    /// Which operands get a gradient.
    pub(super) wanted: Vec<bool>,
    /// Whether `y` may be unused, and so not finite, where `dy` is zero.
    pub(super) optional: bool,
    /// Whether a whole form may read `y`.
    pub(super) reuses_result: bool,
    /// A whole form's probabilities or inverse deviation, if the forward pass keeps them.
    pub(super) inside: Option<Value>,
    /// The operands' gradients, where they are all made at once.
    pub(super) made: Vec<Option<Value>>,
}

impl Rule<'_> {
    /// The contribution to the operand at position `at`, which a gradient can pass on to.
    pub(super) fn gradient(&mut self, b: &mut Builder, at: usize) -> Built<Addend> {
        let (x, dy) = (self.x[at], self.dy);
        if [x, self.y].iter().any(|&value| b.graph().info(value).elements() == 0) {
            return zeros_like(b, x).map(Addend::Whole);
        }
        let gradient = match self.op {
            &Op::Unary(op) => self.unary(b, op),
            &Op::Binary(op) => self.binary(b, op, at),
            Op::Cast(_) => b.cast_like(dy, x),
            Op::Checked(Check::Finite) => Ok(dy),
            Op::Select if at == 1 => only(b, self.x[0], dy),
            Op::Select => except(b, self.x[0], dy),
            Op::QuantizationScale => {
                let (zero, sign) = (number(b, x, 0.0)?, if at == 0 { -1.0 } else { 1.0 });
                let signed = b.with_scalar(BinaryOp::Mul, x, sign)?;
                let widens = b.binary(BinaryOp::Less, zero, signed)?;
                let share = b.with_scalar(BinaryOp::Mul, dy, sign / 255.0)?;
                only(b, widens, share)
            }
            Op::Slice(axes) => return movement::slice(b, x, axes, dy),
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Pad(_)
            | Op::Concat { .. }
            | Op::Gather { .. }
            | Op::Scatter { combine: None, .. }
            | Op::DynamicSlice { .. }
            | Op::DynamicUpdate { .. } => self.movement(b, at),
            Op::Reduce { .. } | Op::Scan { .. } | Op::Scatter { .. } | Op::WindowReduce { .. } => {
                self.reduction(b, at)
            }
            Op::MatMul => self.matmul(b, at),
            &Op::BlockMatMul(how) => self.block_matmul(b, how),
            Op::Conv { windows, groups } if at == 0 => self.conv_input(b, windows, *groups),
            Op::Conv { windows, groups } => self.conv_filters(b, windows, *groups),
            Op::Softmax { .. } | Op::Normalize { .. } | Op::Attention { .. } => self.whole(b, at),
            op => unreachable!("{} makes no floats from floats", op.label()),
        };
        gradient.map(Addend::Whole)
    }

    fn block_matmul(&self, b: &mut Builder, how: Blocks) -> Built {
        let (shape, mut operands) = (shape_of(b, self.x[0]), self.x.clone());
        operands[0] = self.dy;
        let how = Blocks { may_round: false, is_transposed: !how.is_transposed, ..how };
        let (padded, last) = (b.push(Op::BlockMatMul(how), &operands)?, shape.len() - 1);
        b.slice_axis(padded, last, SliceAxis::range(0, shape[last]))
    }

    fn matmul(&self, b: &mut Builder, at: usize) -> Built {
        let (mut left, right, mut dy) = (self.x[0], self.x[1], self.dy);
        if at == 0 {
            let right = b.transpose_matrices(right)?;
            return b.push(Op::MatMul, &[dy, right]);
        }
        if let &[depth, columns] = b.graph().shape(right) {
            let rows = b.graph().info(dy).elements() / columns;
            (left, dy) = (b.reshape(left, &[rows, depth])?, b.reshape(dy, &[rows, columns])?);
        }
        // The product is made in the order in which the operand is stored.
        let maker = b.graph().producer(right).op();
        if matches!(maker, Op::Transpose(order) if order[order.len() - 2] == order.len() - 1) {
            let product = transposed_times(b, dy, left)?;
            return b.transpose_matrices(product);
        }
        transposed_times(b, left, dy)
    }
}

fn transposed_times(b: &mut Builder, left: Value, right: Value) -> Built {
    let left = b.transpose_matrices(left)?;
    b.push(Op::MatMul, &[left, right])
}

pub(super) fn zeros(b: &mut Builder, dtype: DType, shape: &[usize]) -> Built {
    let zero = b.scalar(dtype, Scalar::Float(0.0))?;
    b.broadcast(zero, shape)
}

fn zeros_like(b: &mut Builder, like: Value) -> Built {
    let info = b.graph().info(like).clone();
    zeros(b, info.dtype(), info.shape())
}

/// A scalar of `like`'s type.
fn number(b: &mut Builder, like: Value, value: f64) -> Built {
    b.scalar(b.graph().info(like).dtype(), Scalar::Float(value))
}

fn shape_of(b: &Builder, value: Value) -> Vec<usize> {
    b.graph().shape(value).to_vec()
}

/// `x` where `condition` holds, and zero elsewhere.
fn only(b: &mut Builder, condition: Value, x: Value) -> Built {
    let zero = number(b, x, 0.0)?;
    b.elementwise(Op::Select, &[condition, x, zero])
}

/// Zero where `condition` holds, and `x` elsewhere.
fn except(b: &mut Builder, condition: Value, x: Value) -> Built {
    let zero = number(b, x, 0.0)?;
    b.elementwise(Op::Select, &[condition, zero, x])
}

fn is_zero(b: &mut Builder, x: Value) -> Built {
    b.with_scalar(BinaryOp::Equal, x, 0.0)
}

fn times(b: &mut Builder, x: Value, y: Value) -> Built {
    b.binary(BinaryOp::Mul, x, y)
}
