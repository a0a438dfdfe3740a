//! Lowers convolutions.

use serigraph_device::BufferId;
use serigraph_device::lowering::{Dim, Source, View, Walk, row_major};
use serigraph_graph::passes::{Sensitivity, sensitivities};
use serigraph_graph::{Graph, Node, Op, Value, Window};

use super::products::row_stride;
use super::{Group, Lowering, Reads, Result, is_fast};
use crate::kernels::{
    Before, Conv, FastKernel, InnerProducts, PackFilters, Panels, Sliding, SlidingAxis,
};

/// Which values must not get errors that are small only beside their neighbours, as Winograd's are:
/// all but those where they are shown to be harmless.
pub(super) fn exact_values(graph: &Graph, allows_winograd: bool) -> Vec<bool> {
    let is_exact = |sensitivity| !allows_winograd || sensitivity != Sensitivity::Blended;
    sensitivities(graph).into_iter().map(is_exact).collect()
}

pub(super) fn goes_forwards(view: &View) -> bool {
    view.dims.iter().all(|dim| dim.stride >= 0 || dim.len == 1)
}

/// The `windows` over `x`, which is an [image](Lowering::image), for a result of the shape `outputs`.
pub(super) fn sliding(
    x: &View,
    windows: &[Window],
    outputs: &[usize],
    reads: &mut Reads,
) -> Sliding {
    let positions = Vec::from_iter((0..outputs.len()).filter(|&axis| axis != 1));
    let axis = |window, input, outputs| SlidingAxis { window, input, outputs };
    let pointwise = windows.iter().all(|window| *window == Window::of_size(1));
    // Pointwise windows need not stop at the end of a line.
    let axes = match row_stride(x, &positions, 1).filter(|_| pointwise) {
        Some(stride) => {
            let rows = x.walk(&positions).len();
            vec![axis(Window::of_size(1), Dim { len: rows, stride: stride as isize }, rows)]
        }
        None => {
            let windows = std::iter::once(Window::of_size(1)).chain(windows.iter().copied());
            let each = positions.iter().zip(windows);
            each.map(|(&i, window)| axis(window, x.dims[i], outputs[i])).collect()
        }
    };
    Sliding { slot: reads.slot(x.buffer), start: x.start, axes, channels: x.dims[1] }
}

fn channels_last(rank: usize) -> Vec<usize> {
    let mut order = row_major(rank);
    order[1..].rotate_left(1);
    order
}

/// Whether each channel of the convolution `node` has one filter of its own.
fn is_depthwise(graph: &Graph, node: &Node) -> bool {
    let Op::Conv { groups, .. } = *node.op() else { return false };
    groups > 1 && [node.inputs()[0], node.result()].iter().all(|&x| graph.shape(x)[1] == groups)
}

/// A convolution that has no step of its own, since the `next` runs it a line at a time.
pub(super) struct Streamed<'g> {
    conv: Before,
    reads: Reads,
    next: Sliding,
    nodes: Vec<&'g Node>,
}

impl<'g> Lowering<'g> {
    /// `x` as a convolution reads it, and the order of axes that has the channels last.
    pub(super) fn image(&mut self, x: Value) -> Result<(View, Vec<usize>)> {
        let order = channels_last(self.graph.info(x).rank());
        Ok((self.arranged(x, &order, |view| view.is_adjacent(&[1]) && goes_forwards(view))?, order))
    }

    /// A product with so few `filters`, each of whose axes go in `taps`, that they fill no vector.
    pub(super) fn inner_products(
        &mut self,
        group: Group<'_>,
        (sliding, mut reads): (Sliding, Reads),
        (filters, taps): (Value, &[usize]),
        order: &[usize],
    ) -> Result<()> {
        let filters = self.arranged(filters, taps, |view| view.is_adjacent(&taps[1..]))?;
        let filters = reads.matrix(&filters, &taps[..1], &taps[1..]);
        let chain = self.chain(group, &mut reads, order, order.len() - 1)?;
        let kernel = FastKernel::InnerProducts(Box::new(InnerProducts { sliding, filters, chain }));
        self.finish(group, kernel, reads, order)
    }

    /// Packs the filters: once, if they are a constant weight, and else in each run.
    fn packed_filters(
        &mut self,
        value: Value,
        groups: usize,
        exact: bool,
    ) -> Result<(BufferId, Panels)> {
        let simd = self.simd;
        let split = |all: Dim| {
            let filters = Dim { len: all.len / groups, ..all };
            (Dim { len: groups, stride: filters.stride * filters.len as isize }, filters)
        };
        let describe = |start, dims: &[Dim]| {
            let (groups, filters) = split(dims[0]);
            Panels::new(simd, start, &[groups], &[&dims[2..], &dims[1..2]].concat(), filters)
        };
        if self.constant_weights && self.sources[value.index()] == Source::Weight {
            return self.packed(value, |start, dims| describe(start, dims).flushed_if(!exact));
        }
        let View { buffer, start, dims } = self.view(value)?;
        let (panels, (groups, filters)) = (describe(start, &dims), split(dims[0]));
        let (channels, taps, shape) = (dims[1], Walk::new(&dims[2..]), panels.shape);
        let pack = PackFilters { start, groups, filters, channels, taps, shape };
        let (origin, kernel) = (self.graph.producer(value).origin(), FastKernel::PackFilters(pack));
        Ok((self.step(origin, kernel, Reads(vec![buffer]), panels.bytes())?.0, panels))
    }

    /// A convolution is a product of its windows with its filters. The channels come last in the
    /// result, and views carry that layout to the steps that follow.
    pub(super) fn conv(
        &mut self,
        group: Group<'_>,
        node: &Node,
        windows: &[Window],
        groups: usize,
    ) -> Result<()> {
        let (x, w, outputs) = (node.inputs()[0], node.inputs()[1], self.graph.shape(node.result()));
        let (sliding, mut reads, before) = match self.streamed.remove(&x) {
            Some(Streamed { conv, reads, next, nodes }) => (next, reads, Some((conv, nodes))),
            None => {
                let (x, mut reads) = (self.image(x)?.0, Reads::default());
                (sliding(&x, windows, outputs, &mut reads), reads, None)
            }
        };
        let order = channels_last(outputs.len());
        if groups == 1 && InnerProducts::suit(self.simd, &sliding, outputs[1]) {
            return self.inner_products(group, (sliding, reads), (w, &order), &order);
        }
        let depthwise = is_depthwise(self.graph, node);
        let groups = if depthwise { 1 } else { groups };
        let exact = self.exact[node.result().index()];
        let (right, (before, earlier)) = (self.packed_filters(w, groups, exact)?, before.unzip());
        let conv = Box::new(Conv {
            sliding,
            chain: self.chain(group, &mut reads, &order, order.len() - 1)?,
            filters: reads.slot(right.0),
            groups,
            depthwise,
            exact,
            shape: right.1.shape,
            before,
        });
        self.finish_conv(group, earlier.unwrap_or_default(), Before::Floats(conv), reads, &order)
    }

    /// Adds the step of a convolution, which also does the earlier `nodes`, or leaves it to the next.
    pub(super) fn finish_conv(
        &mut self,
        group: Group<'_>,
        mut nodes: Vec<&'g Node>,
        conv: Before,
        reads: Reads,
        order: &[usize],
    ) -> Result<()> {
        nodes.extend(group.nodes.iter().map(|node| self.graph.producer(node.result())));
        if let Some(next) =
            self.next_windows(group).filter(|next| conv.streams_into(self.simd, next))
        {
            self.streamed.insert(group.result(), Streamed { conv, reads, next, nodes });
            return Ok(());
        }
        let kernel = match conv {
            Before::Floats(conv) => FastKernel::Conv(conv),
            Before::Integers(gemm) => FastKernel::IntegerGemm(gemm),
        };
        self.finish(Group { nodes: &nodes, ..group }, kernel, reads, order)
    }

    /// The windows over a group's result, were that dense, if a depthwise convolution alone reads it.
    fn next_windows(&self, group: Group<'_>) -> Option<Sliding> {
        let (graph, result) = (self.graph, group.result());
        let reader = self.sole_readers[result.index()]?;
        let Op::Conv { windows, .. } = reader.op() else { return None };
        let suits = reader.inputs()[0] == result
            && is_depthwise(graph, reader)
            && is_fast(graph, reader)
            && reader.origin().placement == graph.producer(result).origin().placement;
        let shape = graph.shape(result);
        let x = View::dense(BufferId(0), shape, &channels_last(shape.len()));
        suits.then(|| sliding(&x, windows, graph.shape(reader.result()), &mut Reads::default()))
    }
}
