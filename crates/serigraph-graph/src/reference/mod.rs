//! The plain evaluator that defines each primitive.
//!
//! It works an element at a time, in `f64` or `i128`, and rounds each primitive's results once.
//! It is slow on purpose: fast paths are tested against it.

mod arithmetic;
mod checked;
mod evaluate;
mod movement;
mod reduction;
mod whole;

use std::iter::StepBy;
use std::ops::Range;

pub use arithmetic::{GOLDEN, draw, identity, mix, normal, sort_key};
pub use evaluate::evaluate;
use serigraph_core::{Scalar, TensorError, TensorInfo};
use smallvec::SmallVec;

use crate::ir::shape;
use crate::{Fault, Op, forms, index};

#[derive(Clone, Copy)]
struct Source<'a> {
    info: &'a TensorInfo,
    bytes: &'a [u8],
}

impl<'a> Source<'a> {
    #[inline]
    fn at(self, position: usize) -> Scalar {
        Scalar::read(self.info.dtype(), self.bytes, position)
    }

    fn shape(self) -> &'a [usize] {
        self.info.shape()
    }
}

struct Sink<'a> {
    info: &'a TensorInfo,
    bytes: &'a mut [u8],
}

impl Sink<'_> {
    #[inline]
    fn set(&mut self, position: usize, value: Scalar) {
        value.write(self.info.dtype(), self.bytes, position);
    }

    /// Moves `count` elements bit for bit, so that a NaN keeps its payload.
    #[inline]
    fn copy(&mut self, to: usize, source: Source<'_>, from: usize, count: usize) {
        let size = self.info.dtype().size();
        let bytes = count * size;
        self.bytes[to * size..][..bytes].copy_from_slice(&source.bytes[from * size..][..bytes]);
    }

    /// Copies the tensor that is to be updated, unless it is here already.
    fn start_from(&mut self, source: Source<'_>) {
        if source.bytes.len() == self.bytes.len() {
            self.bytes.copy_from_slice(source.bytes);
        }
    }

    fn fill(&mut self, element: impl Fn(usize) -> Scalar) {
        (0..self.info.elements()).for_each(|position| self.set(position, element(position)));
    }
}

/// Calls `visit(in_result, in_table)` with the bytes of each run that a gather on `axis` copies.
pub fn gathered_runs(
    table: &TensorInfo,
    indices: &[(&TensorInfo, &[u8])],
    axis: usize,
    mut visit: impl FnMut(Range<usize>, usize),
) -> Result<(), Fault> {
    let indices: Vec<_> = indices.iter().map(|&(info, bytes)| Source { info, bytes }).collect();
    let size = table.dtype().size();
    movement::for_each_run(table.shape(), &indices, axis, |to, from, count| {
        visit(to * size..(to + count) * size, from * size);
    })
}

/// Applies one primitive to dense `operands`, each a type and its bytes, and fills `result`.
///
/// The bytes need no alignment, and about [`line_bytes`] are allocated. Inputs,
/// parameters and loops need more than operands, so only [`evaluate`] runs them. An
/// empty result reads nothing, so it never faults.
pub fn apply(op: &Op, operands: &[(&TensorInfo, &[u8])], result: &mut [u8]) -> Result<(), Fault> {
    apply_with(op, operands, result, false)
}

/// What [`apply`] allocates: one line along an axis, or the values of a form's expansion.
pub fn line_bytes(op: &Op, operands: &[TensorInfo]) -> usize {
    let len = match (op, operands) {
        (Op::Sort { axis, .. } | Op::Softmax { axis, .. }, [x]) if x.elements() > 0 => {
            x.shape()[*axis]
        }
        (Op::Normalize { axis, .. }, [x]) if x.elements() > 0 => {
            x.shape()[*axis..].iter().product()
        }
        _ if whole::runs_expanded(op) => {
            let Ok(graph) = forms::expansion(op, &Vec::from_iter(operands)) else { return 0 };
            return graph.values.iter().fold(0, |sum, (info, _)| sum.saturating_add(info.bytes()));
        }
        (Op::Attention { .. }, [_, keys, ..]) => keys.shape()[keys.rank() - 2],
        _ => 0,
    };
    len.saturating_mul(size_of::<f64>())
}

/// [`apply`] for a scatter or a dynamic update whose first operand is given as empty, since
/// `result` holds it already.
pub fn apply_in_place(
    op: &Op,
    operands: &[(&TensorInfo, &[u8])],
    result: &mut [u8],
) -> Result<(), Fault> {
    apply_with(op, operands, result, matches!(op, Op::Scatter { .. } | Op::DynamicUpdate { .. }))
}

fn apply_with(
    op: &Op,
    operands: &[(&TensorInfo, &[u8])],
    result: &mut [u8],
    in_place: bool,
) -> Result<(), Fault> {
    let infos: SmallVec<[_; 4]> = operands.iter().map(|&(info, _)| info).collect();
    let info = &shape::infer(op, &infos)?[0];
    for &(info, bytes) in operands.iter().skip(in_place.into()).chain([&(info, &*result)]) {
        if info.bytes() != bytes.len() {
            return Err(TensorError::Length { info: info.clone(), bytes: bytes.len() }.into());
        }
    }
    if result.is_empty() {
        return Ok(());
    }
    let x: SmallVec<[_; 4]> =
        operands.iter().map(|&(info, bytes)| Source { info, bytes }).collect();
    let out = &mut Sink { info, bytes: result };
    match op {
        Op::Input { .. } | Op::Parameter { .. } | Op::Loop { .. } => {
            return Err(shape::refuse(op, &infos, "it runs only as part of a graph"));
        }
        Op::Constant(tensor) => out.bytes.copy_from_slice(tensor.bytes()),
        Op::Iota { axis, .. } => {
            index::for_each(info.shape(), |flat, at| out.set(flat, Scalar::Int(at[*axis] as i128)));
        }
        Op::Unary(op) => out.fill(|i| arithmetic::unary(*op, info.dtype(), x[0].at(i))),
        Op::Binary(op) => {
            for i in 0..info.elements() {
                out.set(i, arithmetic::binary(*op, x[0].at(i), x[1].at(i))?);
            }
        }
        Op::Cast(_) => out.fill(|i| x[0].at(i)),
        Op::Checked(check) => checked::apply(*check, &x, out)?,
        Op::Select => {
            for i in 0..info.elements() {
                out.copy(i, if x[0].at(i).is_true() { x[1] } else { x[2] }, i, 1);
            }
        }
        Op::Random { distribution, dtype, seed } => {
            out.fill(|i| arithmetic::draw(*distribution, *dtype, *seed, x[0].at(i)));
        }
        Op::Reshape(_) | Op::BitCast(_) => out.bytes.copy_from_slice(x[0].bytes),
        Op::Transpose(order) => movement::transpose(x[0], order, out),
        Op::Broadcast(_) => movement::broadcast(x[0], out),
        Op::Slice(axes) => movement::slice(x[0], axes, out),
        Op::Pad(paddings) => movement::pad(x[0], x[1], paddings, out),
        Op::Concat { axis } => movement::concat(&x, *axis, out),
        Op::Gather { axis } => movement::gather(x[0], &x[1..], *axis, out)?,
        Op::Scatter { axis, combine } => {
            out.start_from(x[0]);
            movement::scatter(x[0], x[1], &x[2..], *axis, *combine, out)?;
        }
        Op::DynamicSlice { axis, .. } => movement::dynamic_slice(x[0], x[1], *axis, out)?,
        Op::DynamicUpdate { axis } => {
            out.start_from(x[0]);
            movement::dynamic_update(x[0], x[1], x[2], *axis, out)?;
        }
        Op::Reduce { op, axes } => reduction::reduce(x[0], *op, axes, out),
        Op::Scan { op, axis, reverse } => reduction::scan(x[0], *op, *axis, *reverse, out),
        Op::WindowReduce { op, windows } => reduction::window_reduce(x[0], *op, windows, out),
        Op::MatMul => reduction::matmul(x[0], x[1], out),
        Op::Conv { windows, groups } => reduction::conv(x[0], x[1], windows, *groups, out),
        Op::Sort { axis, descending } => reduction::sort(x[0], *axis, *descending, out)?,
        Op::Softmax { axis, log } => whole::softmax(x[0], *axis, *log, out)?,
        Op::Normalize { axis, epsilon, centered } => {
            whole::normalize(x[0], *axis, epsilon.0, *centered, out)?;
        }
        Op::Attention { scale, guarded } => whole::attention(&x, scale.0, *guarded, out)?,
        Op::GeluSlope => out.fill(|i| Scalar::Float(arithmetic::gelu_slope(x[0].at(i).to_f64()))),
        Op::Quantize => out.fill(|i| {
            let [x, scale, zero] = [0, 1, 2].map(|operand| x[operand].at(i).to_f64() as f32);
            Scalar::Float(((x / scale).round_ties_even() + zero).into())
        }),
        Op::QuantizedMatMul(_)
        | Op::QuantizedConv { .. }
        | Op::MaskedAttention { .. }
        | Op::BlockMatMul(_)
        | Op::CachedAttention(_)
        | Op::Fourier { .. }
        | Op::QuantizationScale
        | Op::QuantizationZero
        | Op::Recurrent { .. }
        | Op::TreeEnsemble { .. }
        | Op::AttentionGradient { .. }
        | Op::FilterGradient { .. }
        | Op::MaxPoolGradient { .. } => whole::expanded(op, &x, out)?,
    }
    Ok(())
}

/// The flat positions of the elements of each line along `axis`.
fn lines(shape: &[usize], axis: usize) -> impl Iterator<Item = Line> {
    let [outer, len, inner] = index::around(shape, axis);
    (0..outer * inner).map(move |line| {
        let first = line / inner * len * inner + line % inner;
        (first..first + (len - 1) * inner + 1).step_by(inner)
    })
}

type Line = StepBy<Range<usize>>;

/// Room for `len` items, or a fault where the memory cannot be had.
fn room<T>(len: usize, of: &TensorInfo) -> Result<Vec<T>, Fault> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| TensorError::OutOfMemory { info: of.clone() })?;
    Ok(items)
}
