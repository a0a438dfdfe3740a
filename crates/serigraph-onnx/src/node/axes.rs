//! The changes of shape that compositions are written with. Each `axis` must exist.

use serigraph_core::{DType, Scalar};
use serigraph_graph::{Op, Padding, SliceAxis, Value};

use crate::error::{Refusal, refuse};
use crate::node::Node;

type Built = Result<Value, Refusal>;

impl Node<'_, '_> {
    /// The shape of a value that must have `N` axes.
    pub(crate) fn dims<const N: usize>(&self, x: Value) -> Result<[usize; N], Refusal> {
        let shape = self.graph().shape(x);
        shape.try_into().or_else(|_| refuse!("it needs {N} axes where it has shape {shape:?}"))
    }

    pub(crate) fn len(&self, x: Value, axis: usize) -> usize {
        self.graph().shape(x)[axis]
    }

    /// Refuses an operand, called `name`, that has another shape.
    pub(crate) fn expect(&self, name: &str, x: Value, shape: &[usize]) -> Built {
        if self.graph().shape(x) != shape {
            refuse!("its `{name}` has shape {:?}, but needs {shape:?}", self.shape(x));
        }
        Ok(x)
    }

    pub(crate) fn filled(&mut self, dtype: DType, number: f64, shape: &[usize]) -> Built {
        let number = self.scalar(dtype, Scalar::Float(number))?;
        Ok(self.broadcast(number, shape)?)
    }

    /// `0..len` on `axis` of `rank` axes, the others having size 1.
    pub(crate) fn positions(
        &mut self,
        dtype: DType,
        len: usize,
        axis: usize,
        rank: usize,
    ) -> Built {
        let mut shape = vec![1; rank];
        shape[axis] = len;
        Ok(self.iota(dtype, &shape, axis)?)
    }

    /// The elements of `vector` on `axis` of `rank` axes, the others having size 1.
    pub(crate) fn along(&mut self, vector: Value, axis: usize, rank: usize) -> Built {
        let mut shape = vec![1; rank];
        shape[axis] = self.graph().info(vector).elements();
        Ok(self.reshape(vector, &shape)?)
    }

    /// Reshapes `x` so that `lens` stand in place of `axes`.
    pub(crate) fn regroup(
        &mut self,
        x: Value,
        axes: std::ops::Range<usize>,
        lens: &[usize],
    ) -> Built {
        self.spend(0)?;
        let mut shape = self.shape(x);
        shape.splice(axes, lens.iter().copied());
        Ok(self.reshape(x, &shape)?)
    }

    pub(crate) fn insert_axis(&mut self, x: Value, axis: usize) -> Built {
        self.regroup(x, axis..axis, &[1])
    }

    pub(crate) fn remove_axis(&mut self, x: Value, axis: usize) -> Built {
        self.regroup(x, axis..axis + 1, &[])
    }

    /// Makes one axis of `axis` and the next.
    pub(crate) fn merge_axes(&mut self, x: Value, axis: usize) -> Built {
        self.regroup(x, axis..axis + 2, &[self.len(x, axis) * self.len(x, axis + 1)])
    }

    /// Makes two axes of one, the first of which has size `parts`.
    pub(crate) fn split_axis(&mut self, x: Value, axis: usize, parts: usize) -> Built {
        let len = self.len(x, axis);
        if parts == 0 || !len.is_multiple_of(parts) {
            refuse!("axis {axis} of shape {:?} does not divide into {parts} parts", self.shape(x));
        }
        self.regroup(x, axis..axis + 1, &[parts, len / parts])
    }

    pub(crate) fn permute(&mut self, x: Value, order: &[usize]) -> Built {
        if order.iter().copied().eq(0..self.rank(x)) {
            return Ok(x);
        }
        Ok(self.push(Op::Transpose(order.to_vec()), &[x])?)
    }

    pub(crate) fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Built {
        let mut order: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(x, &order)
    }

    /// `len` positions of `axis`, from `start`.
    pub(crate) fn part(&mut self, x: Value, axis: usize, start: usize, len: usize) -> Built {
        if (start, len) == (0, self.len(x, axis)) {
            return Ok(x);
        }
        self.spend(0)?;
        Ok(self.slice_axis(x, axis, SliceAxis::range(start, len))?)
    }

    pub(crate) fn reverse_if(&mut self, reverses: bool, x: Value, axis: usize) -> Built {
        let len = self.len(x, axis);
        if !reverses || len < 2 {
            return Ok(x);
        }
        Ok(self.slice_axis(x, axis, SliceAxis { start: len - 1, step: -1, len })?)
    }

    pub(crate) fn flatten(&mut self, x: Value) -> Built {
        let elements = self.graph().info(x).elements();
        Ok(self.reshape(x, &[elements])?)
    }

    /// One position of `axis`, without that axis.
    pub(crate) fn at(&mut self, x: Value, axis: usize, position: usize) -> Built {
        let part = self.part(x, axis, position, 1)?;
        self.remove_axis(part, axis)
    }

    pub(crate) fn join(&mut self, parts: &[Value], axis: usize) -> Built {
        if let &[only] = parts { Ok(only) } else { Ok(self.push(Op::Concat { axis }, parts)?) }
    }

    /// Joins tensors of one shape along a new axis.
    pub(crate) fn stack(&mut self, parts: &[Value], axis: usize) -> Built {
        if parts.iter().any(|&part| self.graph().info(part) != self.graph().info(parts[0])) {
            refuse!("the tensors that it stacks differ in type or shape");
        }
        let parts = parts.iter().map(|&part| self.insert_axis(part, axis));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        self.join(&parts, axis)
    }

    pub(crate) fn pad_axis(&mut self, x: Value, axis: usize, pads: [usize; 2], fill: f64) -> Built {
        if pads == [0, 0] {
            return Ok(x);
        }
        let mut paddings = vec![Padding::default(); self.rank(x)];
        paddings[axis] = Padding { before: pads[0], between: 0, after: pads[1] };
        let fill = self.number(x, fill)?;
        Ok(self.push(Op::Pad(paddings), &[x, fill])?)
    }

    /// Cuts the end of `axis`, or pads it with zeros, to size `len`.
    pub(crate) fn fit_axis(&mut self, x: Value, axis: usize, len: usize) -> Built {
        match len.checked_sub(self.len(x, axis)) {
            Some(missing) => self.pad_axis(x, axis, [0, missing], 0.0),
            None => self.part(x, axis, 0, len),
        }
    }

    /// Repeats all of `axis`, as in `a b a b`.
    pub(crate) fn tile_axis(&mut self, x: Value, axis: usize, times: usize) -> Built {
        self.repeat(x, axis, axis, times)
    }

    /// Repeats each position of `axis`, as in `a a b b`.
    pub(crate) fn repeat_each(&mut self, x: Value, axis: usize, times: usize) -> Built {
        self.repeat(x, axis, axis + 1, times)
    }

    fn repeat(&mut self, x: Value, axis: usize, new: usize, times: usize) -> Built {
        if times == 1 {
            return Ok(x);
        }
        let x = self.insert_axis(x, new)?;
        let mut shape = self.shape(x);
        shape[new] = times;
        let repeated = self.broadcast(x, &shape)?;
        self.merge_axes(repeated, axis)
    }

    /// Gathers the axes from `axis` on, by indices that broadcast together.
    pub(crate) fn take(&mut self, data: Value, axis: usize, indices: &[Value]) -> Built {
        let indices = self.broadcast_together(indices)?;
        Ok(self.push(Op::Gather { axis }, &[&[data], &indices[..]].concat())?)
    }
}
