//! Matrix products and determinants.

use serigraph_core::DType;
use serigraph_graph::index::broadcast_shapes;
use serigraph_graph::{BinaryOp, Graph, Op, ReduceOp, Value};

use super::reduction::count_to_extreme;
use super::{Results, Table, blocks, one};
use crate::error::{Refusal, refuse};
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("Det", determinant),
    ("Einsum", super::einsum::einsum),
    ("Gemm", gemm),
    ("GroupedMatMul", grouped_matmul),
    ("MatMul", matmul),
];

fn matmul(n: &mut Node<'_, '_>) -> Results {
    let [a, b] = n.inputs()?;
    let Some((masked, shares)) = zeroed_rows(n, a).filter(|_| n.rank(b) > 1) else {
        return one(product(n, a, b));
    };
    let mixed = product(n, shares, b)?;
    one(n.formula([mixed, masked], |[mixed, masked]| mixed.unless(masked, 0)))
}

/// The flags and the softmax, if `x` is a softmax with flagged rows set to zero. ONNX's function
/// body for `Attention` does that before its last product. Done after it, the whole form is found.
fn zeroed_rows(n: &Node<'_, '_>, x: Value) -> Option<(Value, Value)> {
    let graph = n.graph();
    let (Op::Select, &[flags, zero, shares]) = (graph.producer(x).op(), graph.producer(x).inputs())
    else {
        return None;
    };
    let spread = graph.producer(flags);
    let flags = *spread.inputs().first().filter(|_| matches!(spread.op(), Op::Broadcast(_)))?;
    let is_softmax = matches!(graph.producer(shares).op(), Op::Softmax { log: false, .. });
    let by_row = graph.shape(flags).len() > 1 && graph.shape(flags).ends_with(&[1]);
    (is_softmax && by_row && is_zero(graph, zero)).then_some((flags, shares))
}

fn is_zero(graph: &Graph, mut x: Value) -> bool {
    // The zero is a `CastLike` of a constant, and then broadcast.
    for _ in 0..4 {
        match graph.producer(x).op() {
            Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_) => x = graph.producer(x).inputs()[0],
            _ => break,
        }
    }
    graph.splat(x).is_some_and(|number| !number.is_true())
}

/// NumPy's `matmul`.
pub(super) fn product(n: &mut Node<'_, '_>, a: Value, b: Value) -> Result<Value, Refusal> {
    if let Some(product) = blocks::product(n, a, b)? {
        return Ok(product);
    }
    product_by(n, a, b, |n, operands| Ok(n.push(Op::MatMul, &operands)?))
}

/// The same, where `multiply` stands for [`Op::MatMul`].
pub(super) fn product_by(
    n: &mut Node<'_, '_>,
    a: Value,
    b: Value,
    multiply: impl FnOnce(&mut Node<'_, '_>, [Value; 2]) -> Result<Value, Refusal>,
) -> Result<Value, Refusal> {
    let (a_shape, b_shape) = (n.shape(a), n.shape(b));
    // A vector is a matrix of one row on the left and of one column on the right.
    let (a_batch, rows, a_depth) = match a_shape[..] {
        [] => refuse!("it cannot multiply a scalar"),
        [depth] => (&[][..], None, depth),
        [ref batch @ .., rows, depth] => (batch, Some(rows), depth),
    };
    let (b_batch, b_depth, columns) = match b_shape[..] {
        [] => refuse!("it cannot multiply a scalar"),
        [depth] => (&[][..], depth, None),
        [ref batch @ .., depth, columns] => (batch, depth, Some(columns)),
    };
    let Some(batch) = broadcast_shapes([a_batch, b_batch]) else {
        refuse!("the leading axes of {a_shape:?} and {b_shape:?} do not broadcast together");
    };
    let a = n.broadcast(a, &[&batch[..], &[rows.unwrap_or(1), a_depth]].concat())?;
    let matrix = [b_depth, columns.unwrap_or(1)];
    let b = match b_batch.iter().all(|&len| len == 1) && b_batch.len() < batch.len().max(1) {
        true => n.reshape(b, &matrix)?,
        false => n.broadcast(b, &[&batch[..], &matrix].concat())?,
    };
    let product = multiply(n, [a, b])?;
    Ok(n.reshape(product, &batch.into_iter().chain(rows).chain(columns).collect::<Vec<_>>())?)
}

fn scaled(n: &mut Node<'_, '_>, x: Value, attribute: &str) -> Result<Value, Refusal> {
    let factor = n.float(attribute, 1.0);
    let dtype = n.dtype(x);
    if dtype.is_integer() && (factor.fract() != 0.0 || factor < 0.0 && !dtype.is_signed()) {
        refuse!("its `{attribute}` is {factor}, but its operands are {dtype}");
    }
    Ok(n.with_scalar(BinaryOp::Mul, x, factor)?)
}

fn gemm(n: &mut Node<'_, '_>) -> Results {
    let [a, b] = n.inputs()?;
    if n.rank(b) != 2 {
        refuse!("its second input must be a matrix, not of shape {:?}", n.shape(b));
    }
    let mut operands = [a, b];
    for (operand, transposed) in operands.iter_mut().zip(["transA", "transB"]) {
        if n.flag(transposed, false) && n.rank(*operand) > 1 {
            *operand = n.transpose_matrices(*operand)?;
        }
        // The product may fit 16 bits only once it is scaled.
        if n.float("alpha", 1.0) != 1.0 {
            *operand = n.widened(*operand)?;
        }
    }
    let product = product(n, operands[0], operands[1])?;
    let product = scaled(n, product, "alpha")?;
    let product = n.cast_like(product, a)?;
    let Some(bias) = n.optional(2).filter(|_| n.float("beta", 1.0) != 0.0) else {
        return Ok(vec![product]);
    };
    let (bias, shape) = (scaled(n, bias, "beta")?, n.shape(product));
    let bias = n.broadcast(bias, &shape)?;
    one(n.binary(BinaryOp::Add, product, bias))
}

/// Every row meets every group, and the wanted results are picked. Picking the weights first
/// would copy a whole matrix for each row.
fn grouped_matmul(n: &mut Node<'_, '_>) -> Results {
    let [x, weights, chosen] = n.inputs()?;
    let order = if n.flag("transB", false) { [2, 0, 1] } else { [1, 0, 2] };
    let weights = n.permute(weights, &order)?;
    let ([_, groups, columns], [rows, _], [_, picks]) =
        (n.dims(weights)?, n.dims(x)?, n.dims(chosen)?);
    let (weights, chosen) =
        (n.merge_axes(weights, 1)?, n.expect("group_indices", chosen, &[rows, picks])?);
    let all = n.formula([x], |[x]| x.matmul(weights).reshape(&[rows, groups, columns]))?;
    let row = n.iota(DType::I64, &[rows, picks], 0)?;
    let y = n.take(all, 0, &[row, chosen])?;
    let Some(bias) = n.optional(3) else { return Ok(vec![y]) };
    let bias = n.take(n.expect("bias", bias, &[groups, columns])?, 0, &[chosen])?;
    one(n.binary(BinaryOp::Add, y, bias))
}

/// Gaussian elimination with partial pivoting. Each step drops a row and a column.
fn determinant(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let shape = n.shape(x);
    let (batch, size) = match shape[..] {
        [ref batch @ .., rows, columns] if rows == columns => (batch, rows),
        _ => refuse!("it needs square matrices, not shape {shape:?}"),
    };
    let (mut rest, mut down) = (n.widened(x)?, batch.len());
    // Many small matrices are laid side by side, so that vectors run across them.
    if size > 1 && batch.iter().product::<usize>() > size {
        let turned =
            n.permute(rest, &Vec::from_iter([down, down + 1].into_iter().chain(0..down)))?;
        let rows = (0..size).map(|row| n.part(turned, 0, row, 1)).collect::<Result<Vec<_>, _>>()?;
        (rest, down) = (n.join(&rows, 0)?, 0);
    }
    let (across, mut each) = (down + 1, n.shape(rest));
    each[down..=across].fill(1);
    let mut product = n.filled(n.dtype(rest), 1.0, &each)?;
    for left in (0..size).rev() {
        n.spend(1)?;
        let (top, column) = (n.part(rest, down, 0, 1)?, n.part(rest, across, 0, 1)?);
        let magnitudes = n.formula([column], |[column]| column.abs())?;
        let [best, row] = count_to_extreme(n, ReduceOp::Max, magnitudes, down, false)?;
        let [pivot_row, swapped] = n.formulas([rest, row], |[rest, row]| {
            let is_best = row.equals(best);
            [rest.unless(!is_best, 0).sum(&[down]), rest.unless(is_best, top)]
        })?;
        let (pivot, others) = (n.part(pivot_row, across, 0, 1)?, n.part(swapped, down, 1, left)?);
        let (heads, tails) = (n.part(others, across, 0, 1)?, n.part(others, across, 1, left)?);
        let pivot_tail = n.part(pivot_row, across, 1, left)?;
        [product, rest] =
            n.formulas([pivot, best, heads, tails], |[pivot, best, heads, tails]| {
                let factors = heads / pivot.unless(pivot.equals(0), 1);
                [pivot.unless(best.gt(0), -pivot) * product, tails - factors * pivot_tail]
            })?;
    }
    one(n.formula([product], |[product]| product.reshape(batch).like(x)))
}
