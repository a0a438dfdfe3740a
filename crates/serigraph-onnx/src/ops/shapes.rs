//! Operators that make constants, or read and change shapes.

use serigraph_core::{DType, Scalar, Tensor};
use serigraph_graph::index::broadcast_shapes;
use serigraph_graph::{BinaryOp, Op, Padding, UnaryOp, Value};

use super::indexing::coordinates;
use super::scatter::{scatter, scatter_flat};
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::proto::SparseTensorProto;
use crate::file::tensor::{self, sizes};
use crate::node::{Node, distinct_axes, resolve_axes, resolve_axis};

pub(super) const TABLE: Table = &[
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("Expand", expand),
    ("EyeLike", eye_like),
    ("Flatten", flatten),
    ("Range", range),
    ("Reshape", reshape),
    ("Shape", shape),
    ("Size", size),
    ("Squeeze", squeeze),
    ("Transpose", transpose),
    ("Unsqueeze", unsqueeze),
];

fn value_attribute(n: &Node<'_, '_>) -> Result<Option<Tensor>, Refusal> {
    n.attribute("value").and_then(|value| value.t.as_deref()).map(tensor::inline).transpose()
}

fn constant(n: &mut Node<'_, '_>) -> Results {
    let tensor = if let Some(tensor) = value_attribute(n)? {
        tensor
    } else if let Some(value) = n.attribute("value_float") {
        Tensor::new([], vec![value.f])?
    } else if let Some(value) = n.attribute("value_int") {
        Tensor::new([], vec![value.i])?
    } else if let Some(value) = n.attribute("value_floats") {
        Tensor::new([value.floats.len()], value.floats.clone())?
    } else if let Some(value) = n.attribute("value_ints") {
        Tensor::new([value.ints.len()], value.ints.clone())?
    } else if let Some(sparse) = n.attribute("sparse_value").and_then(|a| a.sparse_tensor.as_ref())
    {
        return one(sparse_constant(n, sparse));
    } else {
        refuse!("Serigraph reads numeric constants, not strings");
    };
    one(n.constant(tensor))
}

/// Its indices are flat positions, or a row of coordinates for each value.
fn sparse_constant(n: &mut Node<'_, '_>, sparse: &SparseTensorProto) -> Result<Value, Refusal> {
    let (Some(values), Some(indices)) = (&sparse.values, &sparse.indices) else {
        refuse!("its sparse tensor lacks values or indices");
    };
    let (values, shape) = (n.constant(tensor::inline(values)?)?, sizes(&sparse.dims)?);
    let indices = n.constant(tensor::inline(indices)?)?;
    let zeros = n.filled(n.dtype(values), 0.0, &shape)?;
    if n.rank(indices) == 1 {
        return scatter_flat(n, zeros, indices, values);
    }
    let (zeros, indices) = coordinates(n, zeros, indices, 0)?;
    scatter(n, zeros, values, &indices, 0, None)
}

fn constant_of_shape(n: &mut Node<'_, '_>) -> Results {
    let shape = sizes(&n.known_ints(0)?)?;
    let fill = value_attribute(n)?.map_or_else(|| Tensor::new([], vec![0f32]), Ok)?;
    let fill = n.constant(fill)?;
    let fill = n.reshape(fill, &[])?;
    one(n.broadcast(fill, &shape))
}

fn expand(n: &mut Node<'_, '_>) -> Results {
    let (x, wanted) = (n.input(0)?, sizes(&n.known_ints(1)?)?);
    let Some(shape) = broadcast_shapes([&n.shape(x)[..], &wanted]) else {
        refuse!("shape {:?} does not broadcast with {wanted:?}", n.shape(x));
    };
    one(n.broadcast(x, &shape))
}

fn eye_like(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (dtype, diagonal) = (n.element_type("dtype", n.dtype(x))?, n.int("k", 0));
    let [rows, columns] = n.dims(x)?;
    let [top, left] = [diagonal.min(0), diagonal.max(0)].map(|at| at.unsigned_abs() as usize);
    let count = rows.saturating_sub(top).min(columns.saturating_sub(left));
    if count == 0 {
        return one(n.filled(dtype, 0.0, &[rows, columns]));
    }
    // Ones, with a row of zeros between each two.
    let (ones, zero) = (n.filled(dtype, 1.0, &[count])?, n.filled(dtype, 0.0, &[])?);
    let before = top * columns + left;
    let after = rows * columns - 1 - before - (count - 1) * (columns + 1);
    let flat = n.push(Op::Pad(vec![Padding { before, between: columns, after }]), &[ones, zero])?;
    one(n.reshape(flat, &[rows, columns]))
}

/// How far each element of a matrix lies above the main diagonal.
pub(super) fn diagonals(n: &mut Node<'_, '_>, shape: [usize; 2]) -> Result<Value, Refusal> {
    let (row, column) = (n.iota(DType::I64, &shape, 0)?, n.iota(DType::I64, &shape, 1)?);
    Ok(n.binary(BinaryOp::Sub, column, row)?)
}

/// `x` as a matrix whose rows are the axes before `axis`.
pub(super) fn as_matrix(n: &mut Node<'_, '_>, x: Value, axis: usize) -> Result<Value, Refusal> {
    let shape = n.shape(x);
    Ok(n.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])?)
}

fn flatten(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let axis = if n.int("axis", 1) == n.rank(x) as i64 { n.rank(x) } else { n.axis(1, x)? };
    one(as_matrix(n, x, axis))
}

/// A range whose values come from data, so that only their count decides a shape.
fn moving_range(n: &mut Node<'_, '_>) -> Results {
    let [start, limit, delta] = n.inputs()?;
    let count = n.formula([start, limit, delta], |terms| {
        let wide = if terms[0].dtype().is_float() { DType::F64 } else { DType::I64 };
        let [start, limit, delta] = terms.map(|term| term.reshape(&[]).cast(wide));
        match wide {
            DType::I64 => ((limit - start + delta - delta.sign()) / delta).max(0),
            _ => ((limit - start) / delta).unary(UnaryOp::Ceil).cast(DType::I64).max(0),
        }
    })?;
    let (count, wide) = (sizes(&n.measure(count)?)?, n.widened(start)?);
    let dtype = n.dtype(wide);
    let steps = n.iota(dtype, &count, 0)?;
    one(n.precise([start, delta], |[start, delta]| delta.reshape(&[]) * steps + start.reshape(&[])))
}

fn range(n: &mut Node<'_, '_>) -> Results {
    let [like, limit, delta] = n.inputs()?;
    let is_float = n.dtype(limit).is_float();
    if n.is_resumed() || n.is_data(like) || n.is_data(delta) || is_float && n.is_data(limit) {
        return moving_range(n);
    }
    let [start, limit, delta] = [n.known_scalar(0)?, n.known_scalar(1)?, n.known_scalar(2)?];
    let count = match (start, limit, delta) {
        _ if !delta.is_true() => refuse!("its step is zero"),
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(delta)) => {
            (limit - start + delta - delta.signum()) / delta
        }
        _ => ((limit.to_f64() - start.to_f64()) / delta.to_f64()).ceil() as i128,
    };
    let wide = n.widened(like)?;
    let dtype = n.dtype(wide);
    let mut values = n.iota(dtype, &[count.clamp(0, usize::MAX as i128) as usize], 0)?;
    for (op, operand) in [(BinaryOp::Mul, delta), (BinaryOp::Add, start)] {
        let operand = n.scalar(dtype, operand)?;
        values = n.binary(op, values, operand)?;
    }
    one(n.cast_like(values, like))
}

fn reshape(n: &mut Node<'_, '_>) -> Results {
    let (x, asked) = (n.input(0)?, n.known_ints(1)?);
    let old = n.shape(x);
    let keeps_zero = n.flag("allowzero", false);
    let inferred = asked.iter().position(|&dim| dim == -1);
    let resolve = |(axis, &dim): (usize, &i64)| match old.get(axis) {
        _ if Some(axis) == inferred => 1,
        Some(&len) if dim == 0 && !keeps_zero => len as i64,
        _ => dim,
    };
    let mut shape = sizes(&asked.iter().enumerate().map(resolve).collect::<Vec<_>>())?;
    if let Some(axis) = inferred {
        // Empty axes on both sides cancel, so that no rows give the shape that some rows would.
        let least = usize::from(shape.contains(&0));
        let count =
            |dims: &[usize]| dims.iter().fold(1, |n, &dim| dim.max(least).saturating_mul(n));
        shape[axis] = count(&old) / count(&shape);
    }
    one(n.reshape(x, &shape).or_else(|_| refuse!("shape {old:?} cannot become {asked:?}")))
}

fn shape(n: &mut Node<'_, '_>) -> Results {
    let shape = n.shape(n.input(0)?);
    let rank = shape.len() as i64;
    let [start, end] = [n.int("start", 0), n.int("end", rank)]
        .map(|axis| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize);
    let dims: Vec<_> = shape[start..end.max(start)].iter().map(|&dim| dim as i64).collect();
    one(n.int64s(&[dims.len()], dims))
}

fn size(n: &mut Node<'_, '_>) -> Results {
    let count = n.graph().info(n.input(0)?).elements();
    one(n.int64s(&[], vec![count as i64]))
}

/// Drops `axes` of `x`, which must have size 1.
pub(super) fn drop_axes(n: &mut Node<'_, '_>, x: Value, axes: &[usize]) -> Result<Value, Refusal> {
    let shape = n.shape(x);
    if let Some(axis) = axes.iter().find(|&&axis| shape[axis] != 1) {
        refuse!("axis {axis} of shape {shape:?} does not have size 1");
    }
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]);
    Ok(n.reshape(x, &kept.collect::<Vec<_>>())?)
}

fn squeeze(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let axes = match n.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => resolve_axes(&axes, n.rank(x))?,
        None => (0..n.rank(x)).filter(|&axis| n.graph().shape(x)[axis] == 1).collect(),
    };
    one(drop_axes(n, x, &axes))
}

fn unsqueeze(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let Some(given) = n.list("axes", 1)? else { refuse!("it names no axes") };
    let mut shape = n.shape(x);
    let mut axes = distinct_axes(&given, shape.len() + given.len())?;
    axes.sort_unstable();
    n.spend(axes.len() / 8 * axes.len() / 64)?;
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    one(n.reshape(x, &shape))
}

fn transpose(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let order = match n.ints("perm") {
        Some(order) => order.iter().map(|&axis| resolve_axis(axis, n.rank(x))).collect(),
        None => Ok((0..n.rank(x)).rev().collect()),
    }?;
    one(n.push(Op::Transpose(order), &[x]))
}
