//! Where a tensor's elements lie in a buffer.

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

/// One axis: its size, and the distance in elements between neighbours on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dim {
    pub len: usize,
    pub stride: isize,
}

/// The axes of a tensor. Each new shape makes thousands of these, so most take no allocation.
pub type Dims = SmallVec<[Dim; 4]>;

/// Axes walked as one, in row-major order. Those that can be are merged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Walk(SmallVec<[Dim; 1]>);

impl Walk {
    pub fn new(dims: &[Dim]) -> Self {
        let mut merged = SmallVec::<[Dim; 1]>::new();
        for &dim in dims.iter().filter(|dim| dim.len != 1) {
            match merged.last_mut() {
                Some(outer) if continues(*outer, dim) => {
                    *outer = Dim { len: outer.len * dim.len, ..dim }
                }
                _ => merged.push(dim),
            }
        }
        Self(merged)
    }

    /// The merged axes, outermost first.
    pub fn dims(&self) -> &[Dim] {
        &self.0
    }

    #[allow(clippy::len_without_is_empty, reason = "empty tensors are never walked")]
    pub fn len(&self) -> usize {
        self.0.iter().map(|dim| dim.len).product()
    }

    /// The one axis that the walk is, unless it jumps.
    pub fn single(&self) -> Option<Dim> {
        match self.0[..] {
            [] => Some(Dim { len: 1, stride: 1 }),
            [dim] => Some(dim),
            _ => None,
        }
    }

    /// The same walk as axes of `shape`, unless one of them would span a jump.
    pub fn divide(mut self, shape: &[usize]) -> Option<Dims> {
        let mut dims: Dims = smallvec![Dim { len: 1, stride: 0 }; shape.len()];
        for (dim, &len) in dims.iter_mut().zip(shape).rev().filter(|(_, len)| **len != 1) {
            let run = self.0.pop().filter(|run| run.len.is_multiple_of(len))?;
            *dim = Dim { len, ..run };
            if run.len > len {
                self.0.push(Dim { len: run.len / len, stride: run.stride * len as isize });
            }
        }
        Some(dims)
    }

    /// Whether the walk visits each of `0..len` once.
    pub fn is_order_of(&self, len: usize) -> bool {
        let mut dims = self.0.clone();
        dims.sort_by_key(|dim| std::cmp::Reverse(dim.stride));
        Self::new(&dims).single() == Some(Dim { len, stride: 1 })
    }

    /// The position of step `index`, for a walk that starts at `start`.
    #[inline]
    pub fn at(&self, start: usize, mut index: usize) -> usize {
        let Some((outermost, inner)) = self.0.split_first() else { return start };
        let mut offset = 0;
        for dim in inner.iter().rev() {
            offset += (index % dim.len) as isize * dim.stride;
            index /= dim.len;
        }
        start.wrapping_add_signed(offset + index as isize * outermost.stride)
    }
}

/// Whether `inner`, once past its end, arrives where `outer` goes next.
fn continues(outer: Dim, inner: Dim) -> bool {
    Some(outer.stride) == inner.stride.checked_mul(inner.len as isize)
}
