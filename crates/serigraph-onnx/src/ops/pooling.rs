//! Pooling over windows, and over whole images.

use serigraph_core::DType;
use serigraph_graph::index::strides;
use serigraph_graph::{BinaryOp, Op, Padding, ReduceOp, Value, Window};

use super::scatter::scatter_flat;
use super::windows::{reach, setting, spatial, tap_positions, windows};
use super::{Results, Table, apply, map, one};
use crate::error::{Refusal, refuse};
use crate::file::tensor::sizes;
use crate::node::Node;
use crate::node::formula::{Operand, Term};

pub(super) const TABLE: Table = &[
    ("AveragePool", average_pool),
    ("GlobalAveragePool", |n| global(n, |x, axes| x.mean(axes))),
    ("GlobalLpPool", global_lp_pool),
    ("GlobalMaxPool", |n| global(n, |x, axes| x.reduce(ReduceOp::Max, axes))),
    ("LpPool", lp_pool),
    ("MaxPool", max_pool),
    ("MaxUnpool", max_unpool),
];

fn spatial_axes(n: &Node<'_, '_>) -> Result<Vec<usize>, Refusal> {
    Ok((2..n.rank(n.input(0)?)).collect())
}

fn global(n: &mut Node<'_, '_>, pool: for<'s> fn(Term<'s>, &[usize]) -> Term<'s>) -> Results {
    let axes = spatial_axes(n)?;
    apply(n, |[x]| pool(x, &axes))
}

fn norm_order(n: &Node<'_, '_>) -> Result<f64, Refusal> {
    if n.opset() < 2 { Ok(n.float("p", 2.0)) } else { Ok(n.count("p", Some(2), 1)? as f64) }
}

fn global_lp_pool(n: &mut Node<'_, '_>) -> Results {
    let (axes, p) = (spatial_axes(n)?, norm_order(n)?);
    map(n, |x| {
        // Powers of the elements themselves could overflow where their norm does not.
        let peak = x.abs().reduce(ReduceOp::Max, &axes);
        let unit = peak.unless(peak.equals(0) | peak.is_infinite(), 1);
        (x.abs() / unit).pow(p).sum(&axes).pow(1.0 / p) * unit
    })
}

/// A window for every axis of `x`, and the padding that the model itself asked for. `ceil_mode`
/// adds more, for a last window that starts inside the input and hangs over its end.
fn pooling(n: &Node<'_, '_>, x: Value) -> Result<(Vec<Window>, Vec<Padding>), Refusal> {
    n.required("kernel_shape")?;
    let kernel = setting(n, "kernel_shape", spatial(n, x)?.len(), 1)?;
    let mut windows = [vec![Window::of_size(1); 2], windows(n, x, &kernel)?].concat();
    let asked = windows.iter().map(|window| window.padding).collect();
    for (window, len) in windows.iter_mut().zip(n.shape(x)) {
        let padded = len + window.padding.before + window.padding.after;
        let last_start = padded.saturating_sub(reach(window)).next_multiple_of(window.stride);
        if n.flag("ceil_mode", false) && last_start < len + window.padding.before {
            window.padding.after += (last_start + reach(window)).saturating_sub(padded);
        }
    }
    Ok((windows, asked))
}

fn max_pool(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (windows, _) = pooling(n, x)?;
    let peaks = n.push(Op::WindowReduce { op: ReduceOp::Max, windows: windows.clone() }, &[x])?;
    if !n.wants(1) {
        return Ok(vec![peaks]);
    }
    Ok(vec![peaks, peak_positions(n, x, peaks, &windows[2..])?])
}

fn average_pool(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (mut windows, asked) = pooling(n, x)?;
    let wide = n.widened(x)?;
    let sums = n.push(Op::WindowReduce { op: ReduceOp::Sum, windows: windows.clone() }, &[wide])?;
    // The divisors are the same pooling of ones, over whatever counts as input.
    let mut counted = [vec![1, 1], spatial(n, x)?].concat();
    if n.flag("count_include_pad", false) {
        for ((len, window), asked) in counted.iter_mut().zip(&mut windows).zip(asked) {
            // ONNX's own cases count a dilated window's overhang. Without dilation, PyTorch, whose
            // models these are, and ONNX Runtime do not.
            let asked = if window.dilation > 1 { window.padding } else { asked };
            *len += asked.before + asked.after;
            window.padding =
                Padding { after: window.padding.after - asked.after, ..Padding::default() };
        }
    }
    let unit = n.number(wide, 1.0)?;
    let ones = n.broadcast(unit, &counted)?;
    let may_miss = |window: &Window| {
        window.dilation > 1 || window.padding.before.max(window.padding.after) >= window.size
    };
    let may_be_empty = windows.iter().any(may_miss);
    let mut counts = n.push(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[ones])?;
    // The mean of nothing is zero.
    if may_be_empty {
        counts = n.with_scalar(BinaryOp::Max, counts, 1.0)?;
    }
    let means = n.binary(BinaryOp::Div, sums, counts)?;
    one(n.cast_like(means, x))
}

fn lp_pool(n: &mut Node<'_, '_>) -> Results {
    let (x, p) = (n.input(0)?, norm_order(n)?);
    let (windows, _) = pooling(n, x)?;
    let powers = n.formula([x], |[x]| x.widened().abs().pow(p))?;
    let sums = n.push(Op::WindowReduce { op: ReduceOp::Sum, windows }, &[powers])?;
    one(n.formula([sums], |[sums]| sums.pow(1.0 / p).like(x)))
}

/// The flat position in `x` of the first element of each window that equals its `peaks`.
fn peak_positions(
    n: &mut Node<'_, '_>,
    x: Value,
    peaks: Value,
    windows: &[Window],
) -> Result<Value, Refusal> {
    let (lens, shape) = (spatial(n, x)?, n.shape(peaks));
    let (mut flat, mut indices) = (n.filled(DType::I64, 0.0, &[])?, Vec::new());
    let mut outside = n.filled(DType::Bool, 0.0, &[])?;
    for (position, &len) in tap_positions(n, windows, &lens)?.into_iter().zip(&lens) {
        let index;
        [index, flat, outside] = n.formulas([position, flat], |[position, flat]| {
            let index = position.clamp(0, len as i64 - 1);
            [index, flat * len as i64 + index, !index.equals(position) | outside]
        })?;
        indices.push(index);
    }
    let (read, taps) = (n.take(x, 2, &indices)?, Vec::from_iter(2..2 + lens.len()));
    let peaks = n.regroup(peaks, 2..2, &vec![1; lens.len()])?;
    let row = n.positions(DType::I64, shape[0], 0, shape.len())?;
    let channel = n.positions(DType::I64, shape[1], 1, shape.len())?;
    let (area, by_column) = (lens.iter().product::<usize>() as i64, n.flag("storage_order", false));
    n.formula([read, flat, row], |[read, flat, row]| {
        let misses = !(read.equals(peaks) | read.is_nan()) | outside;
        let mut first = flat.unless(misses, area).reduce(ReduceOp::Min, &taps).reshape(&shape);
        if by_column {
            let axes = lens.iter().zip(strides(&lens)).rev();
            first = axes.fold(0.beside(first), |flat, (&len, stride)| {
                flat * len as i64 + first / stride as i64 % len as i64
            });
        }
        (row * shape[1] as i64 + channel) * area + first
    })
}

fn max_unpool(n: &mut Node<'_, '_>) -> Results {
    let [x, indices] = n.inputs()?;
    let (mut shape, rank) = (n.shape(x), spatial(n, x)?.len());
    if n.optional(2).is_some() {
        shape = sizes(&n.known_ints(2)?)?;
    } else {
        n.required("kernel_shape")?;
        let (kernel, strides) =
            (setting(n, "kernel_shape", rank, 1)?, setting(n, "strides", rank, 1)?);
        let pads = setting(n, "pads", 2 * rank, 0)?;
        for (axis, len) in shape[2..].iter_mut().enumerate() {
            let full = len.saturating_mul(strides[axis]).saturating_add(kernel[axis]);
            match full.checked_sub(strides[axis] + pads[axis] + pads[rank + axis]) {
                Some(size) => *len = size,
                None => refuse!("its padding is larger than its output"),
            }
        }
    }
    let zeros = n.filled(n.dtype(x), 0.0, &shape)?;
    one(scatter_flat(n, zeros, n.expect("I", indices, &n.shape(x))?, x))
}
