//! A value as strides over a buffer, so that views cost nothing.

use std::cmp::Reverse;

use serigraph_graph::Op;

use super::{Dim, Dims, Walk};
use crate::BufferId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View<B = BufferId> {
    pub buffer: B,
    pub start: usize,
    pub dims: Dims,
}

/// The axes `0..rank`, in order.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The strides of a tensor that is dense with its axes in `order`, outermost first.
pub fn dense_dims(shape: &[usize], order: &[usize]) -> Dims {
    let mut dims: Dims = shape.iter().map(|&len| Dim { len, stride: 0 }).collect();
    let mut stride = 1;
    for &axis in order.iter().rev() {
        dims[axis].stride = stride;
        stride *= shape[axis] as isize;
    }
    dims
}

pub fn pick(dims: &[Dim], axes: &[usize]) -> Dims {
    axes.iter().map(|&axis| dims[axis]).collect()
}

impl<B: Clone> View<B> {
    pub fn dense(buffer: B, shape: &[usize], order: &[usize]) -> Self {
        Self { buffer, start: 0, dims: dense_dims(shape, order) }
    }

    /// `axes` walked as one.
    pub fn walk(&self, axes: &[usize]) -> Walk {
        Walk::new(&pick(&self.dims, axes))
    }

    /// Whether the elements of `axes` follow one another in memory.
    pub fn is_adjacent(&self, axes: &[usize]) -> bool {
        self.walk(axes).single().is_some_and(|dim| dim.stride == 1)
    }

    pub fn repeats(&self) -> bool {
        self.dims.iter().any(|dim| dim.len > 1 && dim.stride == 0)
    }

    /// `axes` in the order that they have in memory, outermost first.
    pub fn memory_order(&self, mut axes: Vec<usize>) -> Vec<usize> {
        if !self.repeats() {
            axes.sort_by_key(|&axis| {
                (self.dims[axis].len > 1, Reverse(self.dims[axis].stride.abs()))
            });
        }
        axes
    }

    /// The view that `op` makes of this one, unless it needs a copy. Neither may be empty.
    pub fn apply(&self, op: &Op) -> Option<Self> {
        let mut view = self.clone();
        match op {
            Op::Transpose(order) => view.dims = pick(&self.dims, order),
            Op::Broadcast(shape) => {
                for (dim, &len) in
                    view.dims.iter_mut().zip(shape).filter(|(dim, len)| dim.len != **len)
                {
                    *dim = Dim { len, stride: 0 };
                }
            }
            Op::Slice(axes) => {
                for (dim, axis) in view.dims.iter_mut().zip(axes) {
                    view.start = view.start.wrapping_add_signed(axis.start as isize * dim.stride);
                    let step = if axis.len > 1 { axis.step } else { 1 };
                    *dim = Dim { len: axis.len, stride: dim.stride * step };
                }
            }
            Op::Reshape(shape) => view.dims = Walk::new(&self.dims).divide(shape)?,
            _ => return None,
        }
        Some(view)
    }
}
