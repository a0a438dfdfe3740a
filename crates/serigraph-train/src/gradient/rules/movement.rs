//! Rules for the primitives that move elements without computing.

use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, Builder, Op, Padding, ReduceOp, SliceAxis, Value};

use super::{Addend, Built, Rule, number, only, shape_of, zeros, zeros_like};

impl Rule<'_> {
    pub(super) fn movement(&self, b: &mut Builder, at: usize) -> Built {
        let (x, dy, shape) = (&self.x, self.dy, shape_of(b, self.x[at]));
        match (self.op, at) {
            (Op::Reshape(_), _) => b.reshape(dy, &shape),
            (Op::Transpose(order), _) => {
                let mut back = Vec::from_iter(0..order.len());
                back.sort_unstable_by_key(|&axis| order[axis]);
                b.push(Op::Transpose(back), &[dy])
            }
            (Op::Broadcast(to), _) => {
                let axes: Vec<_> = (0..to.len()).filter(|&axis| to[axis] != shape[axis]).collect();
                b.reduce(ReduceOp::Sum, dy, &axes)
            }
            (Op::Pad(paddings), 0) => unpad(b, dy, paddings, &shape),
            (Op::Pad(paddings), _) => {
                let inside = zeros(b, DType::Bool, &shape_of(b, x[0]))?;
                let outside = b.scalar(DType::Bool, Scalar::Int(1))?;
                let is_padding = b.push(self.op.clone(), &[inside, outside])?;
                let padding = only(b, is_padding, dy)?;
                let sum = b.reduce(ReduceOp::Sum, padding, &Vec::from_iter(0..paddings.len()))?;
                b.reshape(sum, &[])
            }
            (&Op::Concat { axis }, _) => {
                let start = x[..at].iter().map(|&part| b.graph().shape(part)[axis]).sum();
                b.slice_axis(dy, axis, SliceAxis::range(start, shape[axis]))
            }
            (&Op::Gather { axis }, _) => {
                let operands = [&[zeros_like(b, x[0])?, dy], &x[1..]].concat();
                b.push(Op::Scatter { axis, combine: Some(ReduceOp::Sum) }, &operands)
            }
            (Op::Scatter { .. } | Op::DynamicUpdate { .. }, 0) => {
                let operands = [&[dy, zeros_like(b, x[1])?], &x[2..]].concat();
                b.push(self.op.clone(), &operands)
            }
            (&Op::Scatter { axis, .. }, _) => {
                let written = b.push(Op::Gather { axis }, &[&[dy], &x[2..]].concat())?;
                let last = last_writes(b, x[0], axis, &x[2..])?;
                only(b, last, written)
            }
            (&Op::DynamicUpdate { axis }, _) => {
                b.push(Op::DynamicSlice { axis, len: shape[axis] }, &[dy, x[2]])
            }
            (&Op::DynamicSlice { axis, .. }, _) => {
                let rest = zeros_like(b, x[0])?;
                b.push(Op::DynamicUpdate { axis }, &[rest, dy, x[1]])
            }
            (op, _) => unreachable!("{} does not only move", op.label()),
        }
    }
}

pub(super) fn slice(b: &mut Builder, x: Value, axes: &[SliceAxis], dy: Value) -> Built<Addend> {
    let shape = shape_of(b, x);
    let cut: Vec<_> = (0..axes.len()).filter(|&axis| axes[axis].len < shape[axis]).collect();
    if let [axis] = cut[..]
        && axes.iter().all(|axis| axis.step == 1 || axis.len == 1)
    {
        return Ok(Addend::Range { axis, start: axes[axis].start, value: dy });
    }
    unslice(b, dy, axes, &shape).map(Addend::Whole)
}

/// Zeros of `shape`, with `part` at the positions of `axes`.
fn unslice(b: &mut Builder, part: Value, axes: &[SliceAxis], shape: &[usize]) -> Built {
    let (mut ascending, mut paddings) = (Vec::new(), Vec::new());
    for (&SliceAxis { start, step, len }, whole) in axes.iter().zip(shape) {
        let spacing = if len == 1 { 1 } else { step.unsigned_abs() };
        let span = (len - 1) * spacing;
        let before = if step < 0 { start - span } else { start };
        paddings.push(Padding { before, between: spacing - 1, after: whole - before - span - 1 });
        ascending.push(if step < 0 { reversed(len) } else { SliceAxis::range(0, len) });
    }
    let (part, zero) = (b.push(Op::Slice(ascending), &[part])?, number(b, part, 0.0)?);
    b.push(Op::Pad(paddings), &[part, zero])
}

pub(super) fn reversed(len: usize) -> SliceAxis {
    SliceAxis { start: len - 1, step: -1, len }
}

/// What `padded` holds in the places of a tensor of `shape` that was padded.
fn unpad(b: &mut Builder, padded: Value, paddings: &[Padding], shape: &[usize]) -> Built {
    let inside = |(padding, &len): (&Padding, &usize)| {
        let step = if len == 1 { 1 } else { padding.between as isize + 1 };
        SliceAxis { start: padding.before, step, len }
    };
    b.push(Op::Slice(paddings.iter().zip(shape).map(inside).collect()), &[padded])
}

/// Which of a scatter's updates no later one overwrites, in a shape that broadcasts to theirs.
fn last_writes(b: &mut Builder, data: Value, axis: usize, indices: &[Value]) -> Built {
    let (shape, picks) = (shape_of(b, data), shape_of(b, indices[0]));
    let (addressed, inner) = shape[axis..].split_at(indices.len());
    let numbers = b.iota(DType::I64, &[picks.iter().product()], 0)?;
    let numbers = b.reshape(numbers, &picks)?;
    let operands = [&[zeros(b, DType::I64, addressed)?, numbers], indices].concat();
    let latest = b.push(Op::Scatter { axis: 0, combine: None }, &operands)?;
    let latest = b.push(Op::Gather { axis: 0 }, &[&[latest], indices].concat())?;
    let is_last = b.binary(BinaryOp::Equal, latest, numbers)?;
    b.reshape(is_last, &[picks, vec![1; inner.len()]].concat())
}
