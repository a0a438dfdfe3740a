//! An ensemble of decision trees, in which every row goes down every tree a level at a time.

use serigraph_core::{DType, Scalar};

use super::{Built, check_room};
use crate::BinaryOp::{Add, And, Equal, Less, Max, Min};
use crate::{Builder, Op, ReduceOp, SliceAxis, UnaryOp, Value};

/// The outcomes of comparing a feature with a threshold, as the bits of a set.
pub mod outcome {
    /// The feature is the lesser.
    pub const LESS: i32 = 1;
    /// They are equal.
    pub const EQUAL: i32 = 2;
    /// The feature is the greater.
    pub const GREATER: i32 = 4;
    /// One of them is NaN.
    pub const UNORDERED: i32 = 8;
}

const NODES_PER_LEVEL: usize = 32;

/// `index`, within `0..len`.
fn clamped(b: &mut Builder, index: Value, len: usize) -> Built {
    let index = b.with_scalar(Max, index, 0.0)?;
    b.with_scalar(Min, index, (len - 1) as f64)
}

fn pick(b: &mut Builder, table: Value, index: Value) -> Built {
    b.push(Op::Gather { axis: 0 }, &[table, index])
}

pub(super) fn votes(
    b: &mut Builder,
    x: &[Value],
    op: ReduceOp,
    targets: usize,
    depth: usize,
) -> Built {
    check_room(b, depth, NODES_PER_LEVEL)?;
    let &[x, branches, thresholds, roots, firsts, votes] = x else { unreachable!("six operands") };
    let len = |value: Value, axis: usize| b.graph().shape(value)[axis];
    let (shape, features, count) = ([len(x, 0), len(roots, 0)], len(x, 1), len(branches, 0));
    let (leaves, width) = (len(votes, 0), len(votes, 1));
    let mut columns = [branches; 4];
    for (number, column) in columns.iter_mut().enumerate() {
        let own = b.slice_axis(branches, 1, SliceAxis::range(number, 1))?;
        *column = b.reshape(own, &[count])?;
    }
    let (row, mut node) = (b.iota(DType::I64, &shape, 0)?, b.broadcast(roots, &shape)?);
    for _ in 0..depth {
        let branch = clamped(b, node, count)?;
        let [feature, set, inside, outside] = columns.map(|column| pick(b, column, branch));
        let feature = clamped(b, feature?, features)?;
        let (value, threshold) =
            (b.push(Op::Gather { axis: 0 }, &[x, row, feature])?, pick(b, thresholds, branch)?);
        let mut found = b.scalar(DType::I32, Scalar::Int(outcome::UNORDERED.into()))?;
        for (outcome, test, [left, right]) in [
            (outcome::LESS, Less, [value, threshold]),
            (outcome::EQUAL, Equal, [value, threshold]),
            (outcome::GREATER, Less, [threshold, value]),
        ] {
            let holds = b.binary(test, left, right)?;
            let outcome = b.scalar(DType::I32, Scalar::Int(outcome.into()))?;
            found = b.elementwise(Op::Select, &[holds, outcome, found])?;
        }
        let misses = b.binary(And, found, set?).and_then(|both| b.with_scalar(Equal, both, 0.0))?;
        let next = b.elementwise(Op::Select, &[misses, outside?, inside?])?;
        let is_leaf = b.with_scalar(Less, node, 0.0)?;
        node = b.elementwise(Op::Select, &[is_leaf, node, next])?;
    }
    let leaf = b.unary(UnaryOp::Not, node).and_then(|leaf| clamped(b, leaf, leaves))?;
    let first = pick(b, firsts, leaf).and_then(|first| clamped(b, first, targets - width + 1))?;
    let (first, each) = (b.reshape(first, &[shape[0], shape[1], 1])?, [shape[0], shape[1], width]);
    let target = b.iota(DType::I32, &each, 2).and_then(|offset| b.binary(Add, first, offset))?;
    let (row, votes) = (b.iota(DType::I64, &each, 0)?, pick(b, votes, leaf)?);
    let dtype = b.graph().info(x).dtype();
    let none = match op {
        ReduceOp::Sum => 0.0,
        ReduceOp::Product => 1.0,
        ReduceOp::Max => f64::NEG_INFINITY,
        ReduceOp::Min => f64::INFINITY,
    };
    let none = b.scalar(dtype, Scalar::Float(none))?;
    let none = b.broadcast(none, &[shape[0], targets])?;
    b.push(Op::Scatter { axis: 0, combine: Some(op) }, &[none, votes, row, target])
}
