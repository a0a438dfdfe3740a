//! Reductions and scans.

use serigraph_core::DType;
use serigraph_graph::{Op, ReduceOp, Value};

use super::shapes::drop_axes;
use super::transcendental::log1p;
use super::{Results, Table, one};
use crate::error::{Refusal, refuse};
use crate::node::formula::Term;
use crate::node::{Node, resolve_axes, resolve_axis};

pub(super) const TABLE: Table = &[
    ("ReduceMax", |n| reduce(n, |x, axes| x.reduce(ReduceOp::Max, axes))),
    ("ReduceMin", |n| reduce(n, |x, axes| x.reduce(ReduceOp::Min, axes))),
    ("ReduceProd", |n| reduce(n, |x, axes| x.reduce(ReduceOp::Product, axes))),
    ("ReduceSum", |n| reduce(n, |x, axes| x.sum(axes))),
    ("ReduceMean", |n| reduce(n, |x, axes| x.mean(axes))),
    ("ReduceL1", |n| reduce(n, |x, axes| x.abs().sum(axes))),
    ("ReduceL2", |n| reduce(n, |x, axes| sum_of_squares(x.real(), axes).sqrt())),
    ("ReduceSumSquare", |n| reduce(n, |x, axes| sum_of_squares(x.widened(), axes))),
    ("ReduceLogSum", |n| reduce(n, |x, axes| x.real().sum(axes).log())),
    ("ReduceLogSumExp", |n| reduce(n, |x, axes| log_sum_exp(x.real(), axes))),
    ("ArgMax", |n| arg(n, ReduceOp::Max)),
    ("ArgMin", |n| arg(n, ReduceOp::Min)),
    ("CumProd", |n| cumulative(n, ReduceOp::Product, 1.0)),
    ("CumSum", |n| cumulative(n, ReduceOp::Sum, 0.0)),
    ("LogCumSumExp", cumulative_log_sum_exp),
];

pub(super) fn sum_of_squares<'s>(x: Term<'s>, axes: &[usize]) -> Term<'s> {
    (x * x).sum(axes)
}

fn log_sum_exp<'s>(x: Term<'s>, axes: &[usize]) -> Term<'s> {
    let peak = x.reduce(ReduceOp::Max, axes);
    let shift = peak.unless(peak.is_infinite(), 0);
    (x - shift).exp().sum(axes).log() + shift
}

fn reduce(n: &mut Node<'_, '_>, reduction: for<'s> fn(Term<'s>, &[usize]) -> Term<'s>) -> Results {
    let x = n.input(0)?;
    let mut axes = resolve_axes(&n.list("axes", 1)?.unwrap_or_default(), n.rank(x))?;
    if axes.is_empty() && !n.flag("noop_with_empty_axes", false) {
        axes = (0..n.rank(x)).collect();
    }
    let reduced = n.formula([x], |[x]| reduction(x, &axes).like(x))?;
    one(drop_axes(n, reduced, if n.flag("keepdims", true) { &[] } else { &axes }))
}

/// Where the first or `last` extreme of each line along `axis` lies. A NaN counts as extreme.
pub(super) fn position_of(
    n: &mut Node<'_, '_>,
    extreme: ReduceOp,
    x: Value,
    axis: usize,
    last: bool,
) -> Result<Value, Refusal> {
    let [best, _] = count_to_extreme(n, extreme, x, axis, last)?;
    Ok(n.cast(best, DType::I64)?)
}

/// That position, and those of the whole axis, in a type that is quick to compare.
pub(super) fn count_to_extreme(
    n: &mut Node<'_, '_>,
    extreme: ReduceOp,
    x: Value,
    axis: usize,
    last: bool,
) -> Result<[Value; 2], Refusal> {
    let len = n.len(x, axis);
    // Backends are fastest at float32, which counts this far exactly.
    let counter = if len <= 1 << f32::MANTISSA_DIGITS { DType::F32 } else { DType::I64 };
    let positions = n.positions(counter, len, axis, n.rank(x))?;
    let (never, choose) = if last { (-1, ReduceOp::Max) } else { (len as i64, ReduceOp::Min) };
    n.formulas([x, positions], |[x, positions]| {
        let misses = !x.equals(x.reduce(extreme, &[axis])) & x.equals(x);
        [positions.unless(misses, never).reduce(choose, &[axis]), positions]
    })
}

fn arg(n: &mut Node<'_, '_>, extreme: ReduceOp) -> Results {
    let x = n.input(0)?;
    let axis = n.axis(0, x)?;
    if n.len(x, axis) == 0 {
        refuse!("axis {axis} of shape {:?} has no element to choose", n.shape(x));
    }
    let position = position_of(n, extreme, x, axis, n.flag("select_last_index", false))?;
    let position = if n.flag("keepdims", true) { position } else { n.remove_axis(position, axis)? };
    n.set_bound(position, n.len(x, axis));
    Ok(vec![position])
}

/// `x` moved along `axis`, backwards if `reverse`, with `fill` taking the places that it leaves.
pub(super) fn shifted(
    n: &mut Node<'_, '_>,
    x: Value,
    axis: usize,
    by: usize,
    reverse: bool,
    fill: f64,
) -> Result<Value, Refusal> {
    let pads = if reverse { [0, by] } else { [by, 0] };
    let padded = n.pad_axis(x, axis, pads, fill)?;
    n.part(padded, axis, pads[1], n.len(x, axis))
}

fn cumulative(n: &mut Node<'_, '_>, op: ReduceOp, identity: f64) -> Results {
    let mut x = n.input(0)?;
    let axis = resolve_axis(n.known_scalar(1)?.to_i128() as i64, n.rank(x))?;
    let reverse = n.flag("reverse", false);
    if n.flag("exclusive", false) {
        x = shifted(n, x, axis, 1, reverse, identity)?;
    }
    one(n.push(Op::Scan { op, axis, reverse }, &[x]))
}

/// Each step doubles the span that an element covers. One shift for a whole line would flush its
/// early sums to zero.
fn cumulative_log_sum_exp(n: &mut Node<'_, '_>) -> Results {
    let x = n.input(0)?;
    let (axis, mut sums, mut span) = (n.axis(0, x)?, n.widened(x)?, 1);
    while span < n.len(x, axis) {
        let earlier = shifted(n, sums, axis, span, false, f64::NEG_INFINITY)?;
        sums = n.formula([sums, earlier], |[a, b]| {
            let gap = (a - b).abs().unless(a.equals(b), 0);
            a.max(b) + log1p((-gap).exp())
        })?;
        span *= 2;
    }
    one(n.cast_like(sums, x))
}
