//! Cross-entropy over a vocabulary, a part of it at a time, so that the logits are never whole.

use serigraph_core::{DType, Scalar};
use serigraph_graph::BinaryOp::{Add, Equal, LessOrEqual, Max, Mul, Sub};
use serigraph_graph::{Builder, GraphError, Op, Origin, ReduceOp, SliceAxis, UnaryOp, Value};

type Built = Result<Value, GraphError>;

/// The name of the nodes that make a part's logits. The backward pass makes them again.
pub(crate) const LOGITS: &str = "serigraph::logits";

/// A part has so many tokens, unless that would make more parts than this.
const PART: usize = 2048;
const MOST_PARTS: usize = 32;

/// No head has more nodes after its product.
const DEEPEST: usize = 12;

/// Makes `range` of `x`'s `axis`, from as little as the nodes behind `x` allow.
fn part(b: &mut Builder, x: Value, axis: usize, range: SliceAxis, depth: usize) -> Built {
    let (graph, mut shape) = (b.graph(), b.graph().shape(x).to_vec());
    let (op, operands) = (graph.producer(x).op().clone(), graph.producer(x).inputs().to_vec());
    let own = Vec::from_iter(operands.iter().map(|&x| graph.shape(x).to_vec()));
    let (len, is_last) = (shape[axis], axis + 1 == shape.len());
    shape[axis] = range.len;
    let (op, axes) = match op {
        _ if depth == DEEPEST => return b.slice_axis(x, axis, range),
        op if op.is_elementwise() => (op, vec![Some(axis); own.len()]),
        Op::Broadcast(_) => (Op::Broadcast(shape), vec![(own[0][axis] == len).then_some(axis)]),
        Op::Transpose(ref order) => (op.clone(), vec![Some(order[axis])]),
        Op::Reshape(_) if is_last && own[0].last() == Some(&len) => {
            (Op::Reshape(shape), vec![Some(own[0].len() - 1)])
        }
        Op::MatMul if is_last => (op, vec![None, Some(own[1].len() - 1)]),
        Op::BlockMatMul(how) if is_last && !how.by_depth && !how.is_transposed => {
            (op, vec![None, Some(0), Some(0), Some(0)])
        }
        _ => return b.slice_axis(x, axis, range),
    };
    let cut = |(x, axis): (Value, Option<usize>)| {
        axis.map_or(Ok(x), |axis| part(b, x, axis, range, depth + 1))
    };
    let operands = operands.into_iter().zip(axes).map(cut).collect::<Result<Vec<_>, _>>()?;
    b.push(op, &operands)
}

/// The loss and the hit of each line of `logits`. `right` has each line's token, or a negative number to
/// ignore it, as a float and with an axis of 1 for the vocabulary.
pub(crate) fn cross_entropy(
    b: &mut Builder,
    logits: Value,
    right: Value,
    origin: &Origin,
) -> Result<[Value; 2], GraphError> {
    let (axis, dtype): (usize, DType) =
        (b.graph().info(logits).rank() - 1, b.graph().info(right).dtype());
    let count = b.graph().shape(logits)[axis];
    let (size, zero) = (
        PART.max(count.div_ceil(MOST_PARTS).next_multiple_of(64)),
        b.scalar(dtype, Scalar::Int(0))?,
    );
    let mut columns = [const { Vec::new() }; 4];
    for start in (0..count).step_by(size) {
        let range = SliceAxis::range(start, size.min(count - start));
        let mut thin = vec![1; axis + 1];
        thin[axis] = range.len;
        b.set_origin(Origin::new(LOGITS, origin.placement));
        let own = part(b, logits, axis, range, 0)?;
        let own = b.cast(own, dtype)?;
        b.set_origin(origin.clone());
        let greatest = b.reduce(ReduceOp::Max, own, &[axis])?;
        // Any level near the greatest will do, and a whole number has no gradient.
        let level = b.unary(UnaryOp::Floor, greatest)?;
        let level = b.with_scalar(Max, level, f32::MIN.into())?;
        let token = b.with_scalar(Sub, right, start as f64)?;
        b.set_origin(Origin::new(LOGITS, origin.placement));
        let (shifted, numbers) = (b.binary(Sub, own, level)?, b.iota(dtype, &thin, axis)?);
        let (powers, is_right) =
            (b.unary(UnaryOp::Exp, shifted)?, b.binary(Equal, numbers, token)?);
        let picked = b.elementwise(Op::Select, &[is_right, own, zero])?;
        b.set_origin(origin.clone());
        let [sum, picked] = [powers, picked].map(|x| b.reduce(ReduceOp::Sum, x, &[axis]));
        columns
            .iter_mut()
            .zip([greatest, level, sum?, picked?])
            .for_each(|(all, own)| all.push(own));
    }
    let [greatest, levels, sums, picked] = columns.map(|parts| b.push(Op::Concat { axis }, &parts));
    let (levels, picked) = (levels?, b.reduce(ReduceOp::Sum, picked?, &[axis])?);
    let level = b.reduce(ReduceOp::Max, levels, &[axis])?;
    let below = b.binary(Sub, levels, level)?;
    let shares = b.unary(UnaryOp::Exp, below)?;
    let sums = b.binary(Mul, sums?, shares)?;
    let total = b.reduce(ReduceOp::Sum, sums, &[axis])?;
    let (log, lack) = (b.unary(UnaryOp::Log, total)?, b.binary(Sub, level, picked)?);
    let (loss, counts) = (b.binary(Add, log, lack)?, b.binary(LessOrEqual, zero, right)?);
    let greatest = b.reduce(ReduceOp::Max, greatest?, &[axis])?;
    let is_hit = b.binary(LessOrEqual, greatest, picked)?;
    let hit = b.cast(is_hit, dtype)?;
    let [loss, hit] = [loss, hit].map(|x| b.elementwise(Op::Select, &[counts, x, zero]));
    Ok([loss?, hit?])
}
