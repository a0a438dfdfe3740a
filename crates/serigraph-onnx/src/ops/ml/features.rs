//! The steps of a pipeline that prepare its features.

use serigraph_core::{DType, Scalar};
use serigraph_graph::{Op, ReduceOp, Value};

use super::{Built, optional, required};
use crate::error::refuse;
use crate::file::tensor::sizes;
use crate::node::Node;
use crate::ops::shapes::as_matrix;
use crate::ops::{Results, apply, one};

fn last_axis(n: &Node<'_, '_>, x: Value) -> Result<usize, crate::error::Refusal> {
    crate::node::resolve_axis(-1, n.rank(x))
}

pub(super) fn extract(n: &mut Node<'_, '_>) -> Results {
    let [x, indices] = n.inputs()?;
    let x = if n.rank(x) == 1 { n.insert_axis(x, 0)? } else { x };
    let indices = n.flatten(indices)?;
    one(n.take(x, last_axis(n, x)?, &[indices]))
}

pub(super) fn binarize(n: &mut Node<'_, '_>) -> Results {
    let threshold = n.float("threshold", 0.0);
    apply(n, |[x]| x.real().gt(threshold).like(x))
}

pub(super) fn vectorize(n: &mut Node<'_, '_>) -> Results {
    let (widths, mut parts) = (sizes(&n.required("inputdimensions")?.ints)?, n.variadic()?);
    if widths.len() != parts.len() {
        refuse!("it has {} inputs, but {} `inputdimensions`", parts.len(), widths.len());
    }
    for (part, width) in parts.iter_mut().zip(widths) {
        let rows = as_matrix(n, *part, usize::from(n.rank(*part) > 1))?;
        let rows = n.cast(rows, DType::F32)?;
        *part = n.fit_axis(rows, 1, width)?;
    }
    one(n.join(&parts, 1))
}

pub(super) fn impute(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let fills = required(n, &["imputed_value_floats", "imputed_value_int64s"])?;
    let (float, integer) = (n.float("replaced_value_float", 0.0), n.int("replaced_value_int64", 0));
    one(n.formula([x, fills], |[x, fills]| {
        let is_missing = match fills.dtype().is_float() {
            true if float.is_nan() => x.is_nan(),
            true => x.equals(float),
            false => x.equals(integer),
        };
        x.unless(is_missing, fills.like(x))
    }))
}

pub(super) fn normalize(n: &mut Node<'_, '_>) -> Results {
    let (axes, norm) = ([last_axis(n, n.input(0)?)?], n.choice("norm", &["MAX", "L1", "L2"])?);
    apply(n, |[x]| {
        let x = x.real();
        let size = match norm {
            "MAX" => x.reduce(ReduceOp::Max, &axes),
            "L1" => x.abs().sum(&axes),
            _ => (x * x).sum(&axes).sqrt(),
        };
        (x / size.unless(size.equals(0), 1)).cast(DType::F32)
    })
}

pub(super) fn scale(n: &mut Node<'_, '_>) -> Results {
    let operands = [n.input(0)?, required(n, &["offset"])?, required(n, &["scale"])?];
    one(n.formula(operands, |[x, offset, scale]| {
        let x = x.real();
        ((x - offset.like(x)) * scale.like(x)).cast(DType::F32)
    }))
}

/// The position of each element of `x` among the `keys`, or -1, by a binary search.
fn search(n: &mut Node<'_, '_>, x: Value, keys: Value) -> Built {
    let (x, mut left) = (n.cast_like(x, keys)?, n.len(keys, 0));
    let order = n.push(Op::Sort { axis: 0, descending: false }, &[keys])?;
    let sorted = n.take(keys, 0, &[order])?;
    let shape = n.shape(x);
    let mut at = n.filled(DType::I32, 0.0, &shape)?;
    while left > 1 {
        let probe = n.formula([at], |[at]| at + (left / 2) as i64)?;
        let key = n.take(sorted, 0, &[probe])?;
        // NaNs are sorted last.
        at = n.formula([at, key, x], |[at, key, x]| at.unless(key.le(x) | x.is_nan(), probe))?;
        left -= left / 2;
    }
    let (key, position) = (n.take(sorted, 0, &[at])?, n.take(order, 0, &[at])?);
    n.formula([position, key, x], |[position, key, x]| {
        position.unless(!(x.equals(key) | x.is_nan() & key.is_nan()), -1)
    })
}

/// Of equal keys, the last counts.
pub(super) fn encode(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (at, count) = if let Some(positions) = optional(n, &["key_positions"])? {
        let (before, [len]) = (n.int("before_keys", 0), n.dims(positions)?);
        let after = before.saturating_add(len as i64 - 1);
        let place = n.formula([x], |[x]| x.cast(DType::I64).clamp(before, after) - before)?;
        (n.take(positions, 0, &[place])?, n.int("key_count", 0) as usize)
    } else {
        let keys = required(n, &["keys_int64s", "keys_floats", "keys_tensor", "cats_int64s"])?;
        let keys = n.flatten(keys)?;
        (search(n, x, keys)?, n.len(keys, 0))
    };
    let values = required(n, &["values_int64s", "values_floats", "values_tensor"])?;
    let (values, dtype) = (n.expect("values", values, &[count])?, n.dtype(values));
    let usual = if dtype.is_float() {
        Scalar::Float(n.float("default_float", -0.0))
    } else {
        Scalar::Int(n.int("default_int64", -1).into())
    };
    let default = optional(n, &["default_tensor"])?.map_or_else(|| n.scalar(dtype, usual), Ok)?;
    let default = n.reshape(default, &[1])?;
    // An index of -1 is the default's.
    let table = n.join(&[values, default], 0)?;
    one(n.take(table, 0, &[at]))
}

pub(super) fn one_hot(n: &mut Node<'_, '_>) -> Results {
    let (x, keys) = (n.input(0)?, required(n, &["cats_int64s"])?);
    let column = n.insert_axis(x, n.rank(x))?;
    // Floats compare soonest, and rounding brings no other integer to a small one.
    let are_small =
        n.known(keys)?.scalars().all(|key| key.to_i128().abs() < 1 << f32::MANTISSA_DIGITS);
    let dtype = if are_small { DType::F32 } else { DType::I64 };
    let found =
        n.formula([column, keys], |[x, keys]| x.like(keys).cast(dtype).equals(keys.cast(dtype)))?;
    let hot = n.cast(found, DType::F32)?;
    if n.flag("zeros", true) {
        return Ok(vec![hot]);
    }
    // An unknown category must fail, as an index of 1 does here.
    let (axis, unit) = (n.rank(x), n.filled(DType::F32, 1.0, &[1])?);
    let is_unknown =
        n.formula([found], |[found]| (!found.reduce(ReduceOp::Max, &[axis])).cast(DType::I32))?;
    let unit = n.take(unit, 0, &[is_unknown])?;
    one(n.formula([hot], |[hot]| hot * unit))
}
