//! Lowers the reductions, scans, transforms and products that have no kernel of `float32` vectors.

use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::{Dim, View, Walk, row_major};
use serigraph_graph::{Graph, Node, Op, Padding, ReduceOp, Value, Window};

use super::{Group, Lowering, Reads, Result};
use crate::kernels::{ByteSums, FastKernel, Fold, Fourier, Span, TypedProduct};
use crate::strided::Strided;

/// A fold of `view`, which is dense in `order`, along `axes`, which are neighbours there.
fn fold(
    op: ReduceOp,
    dtype: DType,
    view: &View,
    order: &[usize],
    axes: &[usize],
    span: Span,
) -> (FastKernel, Reads) {
    let first = order.iter().position(|axis| axes.contains(axis)).unwrap_or(order.len());
    let parts = [&order[..first], axes, &order[first + axes.len()..]];
    let sizes = parts.map(|axes| axes.iter().map(|&axis| view.dims[axis].len).product());
    (FastKernel::Fold(Fold { op, dtype, start: view.start, sizes, span }), Reads(vec![view.buffer]))
}

/// The 8-bit integers that `node` sums as `int32`, which then need not be widened first.
pub(super) fn summed_bytes(graph: &Graph, node: &Node) -> Option<Value> {
    let (Op::Reduce { op: ReduceOp::Sum, .. }, &[wide]) = (node.op(), node.inputs()) else {
        return None;
    };
    let cast = Some(graph.producer(wide)).filter(|cast| *cast.op() == Op::Cast(DType::I32))?;
    let info = graph.info(cast.inputs()[0]);
    (matches!(info.dtype(), DType::U8 | DType::I8) && info.elements() > 0).then(|| cast.inputs()[0])
}

impl Lowering<'_> {
    /// `value`, dense in its own layout, and the order of that.
    pub(super) fn compact(&mut self, value: Value) -> Result<(View, Vec<usize>)> {
        let order = self.view(value)?.memory_order(row_major(self.graph.info(value).rank()));
        Ok((self.arranged(value, &order, |view| view.is_adjacent(&order))?, order))
    }

    pub(super) fn typed_reduce(&mut self, node: &Node, op: ReduceOp, axes: &[usize]) -> Result<()> {
        let bytes = summed_bytes(self.graph, node);
        let x = bytes.unwrap_or(node.inputs()[0]);
        let info = self.graph.info(x);
        let mut order = self.view(x)?.memory_order(row_major(info.rank()));
        // The reduced axes gather at the innermost of them.
        let end = order.iter().rposition(|axis| axes.contains(axis)).map_or(0, |last| last + 1);
        order[..end].sort_by_key(|axis| axes.contains(axis));
        let view = self.arranged(x, &order, |view| view.is_adjacent(&order))?;
        let span = Span::Windows(Window::of_size(view.walk(axes).len()), 1);
        let (mut kernel, reads) = fold(op, info.dtype(), &view, &order, axes, span);
        if let (Some(_), FastKernel::Fold(Fold { start, sizes, .. })) = (bytes, &kernel) {
            let signed = info.dtype().is_signed();
            kernel = FastKernel::ByteSums(ByteSums { start: *start, sizes: *sizes, signed });
        }
        self.finish(Group::of(&node), kernel, reads, &order)
    }

    pub(super) fn scan(
        &mut self,
        node: &Node,
        op: ReduceOp,
        axis: usize,
        reverse: bool,
    ) -> Result<()> {
        let ((view, order), dtype) =
            (self.compact(node.inputs()[0])?, self.graph.info(node.result()).dtype());
        let (kernel, reads) = fold(op, dtype, &view, &order, &[axis], Span::Scan { reverse });
        self.finish(Group::of(&node), kernel, reads, &order)
    }

    /// Slides the windows along one axis after another. Those that grow the tensor come last.
    pub(super) fn typed_pool(
        &mut self,
        node: &Node,
        op: ReduceOp,
        windows: &[Window],
    ) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.result()));
        let ((mut view, order), mut shape) = (self.compact(x)?, self.graph.shape(x).to_vec());
        let mut axes = order.clone();
        axes.retain(|&axis| windows[axis] != Window::of_size(1));
        axes.sort_by_key(|&axis| info.shape()[axis] > shape[axis]);
        let along = |view: &View, axis: Option<usize>| {
            let span =
                axis.map_or((Window::of_size(1), 1), |axis| (windows[axis], info.shape()[axis]));
            fold(op, info.dtype(), view, &order, axis.as_slice(), Span::Windows(span.0, span.1))
        };
        let last = axes.pop();
        for axis in axes {
            let (kernel, reads) = along(&view, Some(axis));
            shape[axis] = info.shape()[axis];
            let bytes = shape.iter().product::<usize>() * info.dtype().size();
            view = View::dense(self.step(node.origin(), kernel, reads, bytes)?.0, &shape, &order);
        }
        let (kernel, reads) = along(&view, last);
        self.finish(Group::of(&node), kernel, reads, &order)
    }

    pub(super) fn fourier(
        &mut self,
        node: &Node,
        len: usize,
        inverse: bool,
        one_sided: bool,
    ) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.inputs()[0]));
        let (order, mut reads) = (row_major(info.rank()), Reads::default());
        let &[points, parts] = info.shape().last_chunk().expect("it obeys the shape rule");
        let source = reads.strided(&self.view(x)?, &order);
        let kernel =
            Fourier { source, dtype: info.dtype(), points, parts, len, inverse, one_sided };
        self.finish(Group::of(&node), FastKernel::Fourier(kernel), reads, &order)
    }

    pub(super) fn typed_matmul(&mut self, node: &Node) -> Result<()> {
        let (a, b) = (self.view(node.inputs()[0])?, self.view(node.inputs()[1])?);
        let (order, info, mut reads) =
            (row_major(a.dims.len()), self.graph.info(node.result()), Reads::default());
        let (batch, &[depth, columns]) = b.dims.split_last_chunk().expect("it takes matrices");
        let matrices = Walk::new(batch).len();
        let product = TypedProduct {
            left: reads.strided(&a, &order),
            right: reads.strided(&b, &order[..b.dims.len()]),
            dtype: info.dtype(),
            matrices,
            sizes: [info.elements() / matrices / columns.len, depth.len, columns.len],
            are_joined: false,
        };
        self.finish(Group::of(&node), FastKernel::TypedProduct(product.into()), reads, &order)
    }

    /// Once the input is padded, its windows are a view of it.
    pub(super) fn typed_conv(
        &mut self,
        node: &Node,
        windows: &[Window],
        groups: usize,
    ) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.result()));
        let mut order = row_major(info.rank());
        let paddings =
            [Padding::default(); 2].into_iter().chain(windows.iter().map(|it| it.padding));
        let paddings = Vec::from_iter(paddings);
        let x = if paddings.iter().all(|padding| *padding == Padding::default()) {
            self.view(x)?
        } else {
            let zero = self.filled(x, Scalar::Int(0))?;
            let (buffer, shape) = self.spread(node.origin(), x, &zero, &paddings)?;
            View::dense(buffer, &shape, &order)
        };
        let w = self.view(node.inputs()[1])?;
        let split = |all: Dim| {
            let own = Dim { len: all.len / groups, ..all };
            (Dim { len: groups, stride: own.stride * own.len as isize }, own)
        };
        let every = |len, step: usize, dim: &Dim| Dim {
            len,
            stride: dim.stride.wrapping_mul(step as isize),
        };
        let spatial = || windows.iter().zip(&x.dims[2..]).zip(&info.shape()[2..]);
        let places = spatial().map(|((window, dim), &len)| every(len, window.stride, dim));
        let taps = spatial().map(|((window, dim), _)| every(window.size, window.dilation, dim));
        let ((x_groups, channels), (w_groups, filters)) = (split(x.dims[1]), split(w.dims[0]));
        let left = [x_groups, x.dims[0]].into_iter().chain(places).chain([channels]).chain(taps);
        let right = [&[w_groups], &w.dims[1..], &[filters]].concat();
        let mut reads = Reads::default();
        let mut operand = |view: &View, dims: &[Dim]| Strided {
            slot: reads.slot(view.buffer),
            start: view.start,
            walk: Walk::new(dims),
        };
        let product = TypedProduct {
            left: operand(&x, &Vec::from_iter(left)),
            right: operand(&w, &right),
            dtype: info.dtype(),
            matrices: groups,
            sizes: [info.elements() / info.shape()[1], Walk::new(&w.dims[1..]).len(), filters.len],
            are_joined: true,
        };
        order[1..].rotate_left(1);
        self.finish(Group::of(&node), FastKernel::TypedProduct(product.into()), reads, &order)
    }
}
