//! Lowers views, so that they keep the layout of their source where they can, and what is made of
//! no operand.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_device::lowering::{Dim, View, row_major};
use serigraph_device::{BufferId, Place};
use serigraph_graph::{GraphError, Node, Op, Value};

use super::{Lowering, Reads, Result};
use crate::kernels::{FastKernel, Iota};

/// The one element at the start of `buffer`, repeated to fill `shape`.
fn repeated(buffer: BufferId, shape: &[usize]) -> View {
    View { buffer, start: 0, dims: shape.iter().map(|&len| Dim { len, stride: 0 }).collect() }
}

impl Lowering<'_> {
    pub(super) fn as_view(&mut self, node: &Node) -> Result<()> {
        let (input, op) = (node.inputs()[0], node.op());
        let (view, shape) = (self.view(input)?, self.graph.shape(input));
        let mut order = row_major(shape.len());
        // Where a copy is needed, channels that are innermost stay so.
        if let Some(inner) = view.dims.iter().position(|dim| dim.len > 1 && dim.stride == 1) {
            // They may be several axes for now, as in a shuffle.
            let turned = |&[first, count]: &[usize; 2]| {
                let mut order = order.clone();
                order.get_mut(first..).filter(|rest| count < rest.len())?.rotate_left(count);
                View::dense(view.buffer, shape, &order).apply(op).map(|_| order)
            };
            let groups = [[inner, 1], [inner, 2], [inner.wrapping_sub(1), 2]];
            order = groups.iter().find_map(turned).unwrap_or(order);
        }
        self.views[node.result().index()] =
            self.arranged(input, &order, |view| view.apply(op).is_some())?.apply(op);
        Ok(())
    }

    /// Counts along one line of an iota as `dtype`, and repeats it by strides.
    pub(super) fn iota(&mut self, value: Value, dtype: DType) -> Result<View> {
        let (node, shape) = (self.graph.producer(value), self.graph.shape(value));
        let &Op::Iota { axis, .. } = node.op() else { unreachable!("the caller saw an iota") };
        let (kernel, bytes) = (FastKernel::Iota(Iota(dtype)), shape[axis] * dtype.size());
        let mut view =
            repeated(self.step(node.origin(), kernel, Reads::default(), bytes)?.0, shape);
        view.dims[axis].stride = 1;
        Ok(view)
    }

    /// A tensor of the type and the shape of `like`, which is all `number`.
    pub(super) fn filled(&mut self, like: Value, number: Scalar) -> Result<View> {
        let info = TensorInfo::scalar(self.graph.info(like).dtype());
        let tensor = Tensor::from_fn(info, |_| number).map_err(GraphError::from)?;
        let bytes = tensor.info().bytes();
        let buffer = self.lowered.add_buffer(Place::Constant(tensor.into()), bytes);
        Ok(repeated(buffer, self.graph.shape(like)))
    }
}
