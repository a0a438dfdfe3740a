//! Operators that pick, cut or join elements.

use serigraph_core::DType;
use serigraph_graph::{Op, SliceAxis, Value};

use super::flattened::gather_by_rows;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::{Node, distinct_axes, resolve_axis};

pub(super) const TABLE: Table = &[
    ("Concat", concat),
    ("Gather", gather),
    ("GatherElements", gather_elements),
    ("GatherND", gather_nd),
    ("OneHot", one_hot),
    ("Slice", slice),
    ("Split", split),
    ("TopK", top_k),
];

fn one_hot(n: &mut Node<'_, '_>) -> Results {
    let [indices, _, values] = n.inputs()?;
    let (depth, rank) = (n.known_size(1)?, n.rank(indices) + 1);
    let axis = resolve_axis(n.int("axis", -1), rank)?;
    let (indices, values) = (n.insert_axis(indices, axis)?, n.expect("values", values, &[2])?);
    let (off, on) = (n.at(values, 0, 0)?, n.at(values, 0, 1)?);
    let classes = n.positions(DType::I64, depth, axis, rank)?;
    let from_end = if n.opset() < 11 { 0 } else { depth as i64 };
    one(n.formula([indices, off], |[indices, off]| {
        let indices = indices.cast(DType::I64);
        off.unless(indices.unless(indices.lt(0), indices + from_end).equals(classes), on)
    }))
}

fn top_k(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let k = if n.opset() < 10 { n.count("k", None, 0)? } else { n.known_size(1)? };
    let (axis, descending) = (n.axis(-1, x)?, n.flag("largest", true));
    if k > n.len(x, axis) {
        refuse!("it asks for {k} of {} elements", n.len(x, axis));
    }
    let order = n.push(Op::Sort { axis, descending }, &[x])?;
    let indices = n.part(order, axis, 0, k)?;
    Ok(vec![take_along(n, x, indices, axis)?, indices])
}

fn concat(n: &mut Node<'_, '_>) -> Results {
    let mut parts = n.variadic()?;
    let axis = if n.opset() < 4 { n.int("axis", 1) } else { n.required("axis")?.i };
    let axis = resolve_axis(axis, n.rank(parts[0]))?;
    // As in ONNX Runtime, a part that adds nothing to the axis may have any other sizes.
    let adds_nothing = |&part: &Value| n.graph().shape(part).get(axis) == Some(&0);
    if !parts.iter().all(adds_nothing) {
        parts.retain(|part| !adds_nothing(part));
    }
    one(n.push(Op::Concat { axis }, &parts))
}

fn gather(n: &mut Node<'_, '_>) -> Results {
    let [data, index] = n.inputs()?;
    let axis = n.axis(0, data)?;
    match gather_by_rows(n, data, index, axis)? {
        Some(picked) => Ok(vec![picked]),
        None => one(n.take(data, axis, &[index])),
    }
}

/// One index for each axis of `data`: `index` on `axis`, and its own position on the others.
pub(super) fn element_indices(
    n: &mut Node<'_, '_>,
    data: Value,
    index: Value,
    axis: usize,
) -> Result<Vec<Value>, Refusal> {
    let shape = n.shape(index);
    if shape.len() != n.rank(data) {
        refuse!("its indices {shape:?} do not have its data's {} axes", n.rank(data));
    }
    let of_axis =
        |other| Ok(if other == axis { index } else { n.iota(DType::I64, &shape, other)? });
    (0..shape.len()).map(of_axis).collect()
}

/// NumPy's `take_along_axis`.
pub(super) fn take_along(
    n: &mut Node<'_, '_>,
    data: Value,
    index: Value,
    axis: usize,
) -> Result<Value, Refusal> {
    let indices = element_indices(n, data, index, axis)?;
    n.take(data, 0, &indices)
}

fn gather_elements(n: &mut Node<'_, '_>) -> Results {
    let [data, index] = n.inputs()?;
    one(take_along(n, data, index, n.axis(0, data)?))
}

/// The data, and one index for each of its leading axes: the batch axes, and then those that the
/// last axis of `tuples` addresses. Tuples that address nothing get an axis of size 1 to address.
pub(super) fn coordinates(
    n: &mut Node<'_, '_>,
    data: Value,
    tuples: Value,
    batch_axes: usize,
) -> Result<(Value, Vec<Value>), Refusal> {
    let mut picks = n.shape(tuples);
    let Some(depth) = picks.pop() else { refuse!("its indices need at least one axis") };
    if batch_axes.saturating_add(depth) > n.rank(data) {
        refuse!("its indices address more axes than its data has");
    }
    if !picks.starts_with(&n.shape(data)[..batch_axes]) {
        refuse!("its indices and its data differ on the first {batch_axes} axes");
    }
    let mut indices = Vec::new();
    for axis in 0..batch_axes {
        indices.push(n.iota(DType::I64, &picks, axis)?);
    }
    for component in 0..depth {
        indices.push(n.at(tuples, picks.len(), component)?);
    }
    if indices.is_empty() {
        return Ok((n.insert_axis(data, 0)?, vec![n.filled(DType::I64, 0.0, &picks)?]));
    }
    Ok((data, indices))
}

fn gather_nd(n: &mut Node<'_, '_>) -> Results {
    let [data, tuples] = n.inputs()?;
    let (data, indices) = coordinates(n, data, tuples, n.count("batch_dims", Some(0), 0)?)?;
    one(n.take(data, 0, &indices))
}

/// Python's rule: negative positions count from the end, and both are clamped to the axis.
fn clamped(start: i64, end: i64, step: i64, len: usize) -> SliceAxis {
    if len == 0 {
        return SliceAxis::range(0, 0);
    }
    // Exporters write the largest integer for "to the end" in either direction.
    let end = if step < 0 && [i32::MAX.into(), i64::MAX].contains(&end) { i64::MIN } else { end };
    let (len, step) = (len as i128, i128::from(step).clamp(-(len as i128), len as i128));
    let [start, end] = [start, end].map(|at| i128::from(at) + if at < 0 { len } else { 0 });
    let (start, end) = match step > 0 {
        true => (start.clamp(0, len), end.clamp(0, len)),
        false => (start.clamp(0, len - 1), end.clamp(-1, len - 1)),
    };
    let count = ((end - start + step - step.signum()) / step).max(0);
    SliceAxis { start: start as usize, step: step as isize, len: count as usize }
}

/// A slice whose place comes from data, so that only its size decides a shape.
fn moving_slice(n: &mut Node<'_, '_>) -> Results {
    let [mut x, starts, ends] = n.inputs()?;
    let [count] = n.dims(starts)?;
    let axes = n.list("axes", 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let (axes, ends) = (distinct_axes(&axes, n.rank(x))?, n.expect("ends", ends, &[count])?);
    let lens = axes.iter().map(|&axis| n.len(x, axis) as i64).collect();
    let lens = n.int64s(&[count], lens)?;
    let [starts, counts] = n.formulas([starts, ends], |edges| {
        let edges = edges.map(|edge| edge.cast(DType::I64).min(lens));
        let [start, end] = edges.map(|edge| edge.unless(edge.lt(0), edge + lens).max(0));
        [start, (end - start).max(0)]
    })?;
    for (position, (axis, len)) in axes.into_iter().zip(sizes(&n.measure(counts)?)?).enumerate() {
        let start = n.at(starts, 0, position)?;
        x = n.push(Op::DynamicSlice { axis, len }, &[x, start])?;
    }
    Ok(vec![x])
}

fn slice(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let moves = n.is_resumed() || n.optional(1).is_some_and(|starts| n.is_data(starts));
    if moves && n.list("steps", 4)?.iter().flatten().all(|&step| step == 1) {
        return moving_slice(n);
    }
    let (Some(starts), Some(ends)) = (n.list("starts", 1)?, n.list("ends", 2)?) else {
        refuse!("it needs both starts and ends");
    };
    let axes = n.list("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = n.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
        refuse!("it needs as many ends, axes and non-zero steps as starts");
    }
    let shape = n.shape(x);
    let mut ranges: Vec<_> = shape.iter().map(|&len| SliceAxis::range(0, len)).collect();
    for (i, axis) in distinct_axes(&axes, shape.len())?.into_iter().enumerate() {
        ranges[axis] = clamped(starts[i], ends[i], steps[i], shape[axis]);
    }
    one(n.push(Op::Slice(ranges), &[x]))
}

fn split(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let axis = n.axis(0, x)?;
    let total = n.shape(x)[axis];
    let lens = match n.list("split", 1)?.filter(|lens| !lens.is_empty()) {
        Some(lens) => sizes(&lens)?,
        None => {
            let each = total.div_ceil(n.output_count().max(1));
            (0..n.output_count()).map(|part| each.min(total.saturating_sub(part * each))).collect()
        }
    };
    if lens.len() != n.output_count() {
        refuse!("it has {} parts, but {} outputs", lens.len(), n.output_count());
    }
    cut(n, x, axis, &lens)
}

/// Cuts all of `axis` into parts of sizes `lens`.
pub(super) fn cut(n: &mut Node<'_, '_>, x: Value, axis: usize, lens: &[usize]) -> Results {
    let total = n.len(x, axis);
    if lens.iter().try_fold(0usize, |sum, &len| sum.checked_add(len)) != Some(total) {
        refuse!("its parts {lens:?} do not add up to the axis's size, {total}");
    }
    let mut start = 0;
    let part = |&len| {
        start += len;
        n.spend(1)?;
        n.part(x, axis, start - len, len)
    };
    lens.iter().map(part).collect()
}
