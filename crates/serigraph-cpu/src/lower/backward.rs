//! Lowers the forms that only gradients take.

use serigraph_device::lowering::{Dim, View};
use serigraph_graph::{Graph, Node, Op, Unpooling, Window};

use super::conv::goes_forwards;
use super::{Group, Lowering, Reads, Result, is_fast};
use crate::kernels::{FastKernel, FilterGradient, Sliding, SlidingAxis, Unpool};

/// A task holds a sum for each tap of the filters, and 31×31 is the largest in use.
const MOST_TAPS: usize = 1 << 10;

/// Whether `node` convolves by something computed that is larger than its result, as the gradient
/// of a convolution's filters does.
pub(super) fn is_filter_gradient(graph: &Graph, node: &Node) -> bool {
    let (&Op::Conv { groups, .. }, &[_, mut filters]) = (node.op(), node.inputs()) else {
        return false;
    };
    // Groups that each have several images could not have their channels side by side.
    if !is_fast(graph, node) || groups > 1 && graph.shape(filters)[1] > 1 {
        return false;
    }
    let [window, outputs] =
        [filters, node.result()].map(|value| graph.shape(value)[2..].iter().product::<usize>());
    while let producer = graph.producer(filters)
        && (producer.op().is_view() || matches!(producer.op(), Op::Cast(_)))
    {
        filters = producer.inputs()[0];
    }
    let is_stored = matches!(graph.producer(filters).op(), Op::Parameter { .. } | Op::Constant(_));
    !is_stored && outputs < window && outputs <= MOST_TAPS
}

pub(super) fn unpooling(graph: &Graph, node: &Node) -> Option<Unpooling> {
    let counts = |found: &Unpooling| graph.shape(found.table)[1] <= 1 << f32::MANTISSA_DIGITS;
    graph.unpooling(node).filter(|found| is_fast(graph, node) && counts(found))
}

impl Lowering<'_> {
    /// The input's batch axis holds the first convolution's channels, and its taps are that one's
    /// windows. The result lies as filters do, so the transpose that follows costs nothing.
    pub(super) fn filter_gradient(
        &mut self,
        node: &Node,
        windows: &[Window],
        groups: usize,
    ) -> Result<()> {
        let (graph, [x, slopes]) = (self.graph, [0, 1].map(|at| node.inputs()[at]));
        let (images, outputs) = (graph.shape(slopes)[1], graph.shape(node.result()));
        let spatial = Vec::from_iter(2..outputs.len());
        let positions = [&[1], &spatial[..]].concat();
        let slopes_order = [&positions[..], &[0]].concat();
        let slopes = self.arranged(slopes, &slopes_order, |view| view.is_adjacent(&[0]))?;

        let channels: &[usize] = if groups > 1 { &[1, 0] } else { &[0] };
        let order = [if groups > 1 { &spatial } else { &positions }, channels].concat();
        let suits = |view: &View| view.is_adjacent(channels) && goes_forwards(view);
        let x = self.arranged(x, &order, suits)?;

        let batch = Dim { len: images, ..x.dims[1] };
        let mut axes =
            vec![SlidingAxis { window: Window::of_size(1), input: batch, outputs: images }];
        for (&axis, &Window { size, stride, dilation, padding }) in spatial.iter().zip(windows) {
            let window =
                Window { size: outputs[axis], stride: dilation, dilation: stride, padding };
            axes.push(SlidingAxis { window, input: x.dims[axis], outputs: size });
        }
        let mut reads = Reads::default();
        let channels = Dim { len: groups * outputs[0], stride: 1 };
        let gradient = FilterGradient {
            sliding: Sliding { slot: reads.slot(x.buffer), start: x.start, axes, channels },
            groups,
            slopes: reads.matrix(&slopes, &positions, &[0]),
            exact: self.exact[node.result().index()],
        };
        let kernel = FastKernel::FilterGradient(Box::new(gradient));
        self.finish(Group::of(&node), kernel, reads, &[&[1, 0], &spatial[..]].concat())
    }

    pub(super) fn unpool(&mut self, node: &Node, found: Unpooling) -> Result<()> {
        let has_channels = |view: &View| view.is_adjacent(&[1]);
        let source = self.arranged(found.source, &[0, 2, 1], has_channels)?;
        let values = self.arranged(found.values, &[0, 2, 3, 1], has_channels)?;
        let mut reads = Reads::default();
        let unpool = Unpool {
            images: source.dims[0].len,
            source: reads.matrix(&source, &[0, 2], &[1]),
            values: reads.matrix(&values, &[0, 2], &[1]),
            table: reads.slot(self.whole_buffer(found.table)?),
            taps: values.dims[3].len,
        };
        self.finish(Group::of(&node), FastKernel::Unpool(unpool), reads, &[0, 2, 1])
    }
}
