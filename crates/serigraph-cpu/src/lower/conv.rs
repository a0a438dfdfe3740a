//! Lowers convolutions.

use serigraph_device::BufferId;
use serigraph_device::lowering::{Dim, Source, View, Walk, row_major};
use serigraph_graph::passes::{Sensitivity, sensitivities};
use serigraph_graph::{Graph, Node, Value, Window};

use super::products::row_stride;
use super::{Group, Lowering, Reads, Result};
use crate::kernels::{Conv, FastKernel, PackFilters, Panels, Sliding, SlidingAxis};

/// Which values must not get Winograd's errors: all but those where they are shown to be harmless.
pub(super) fn exact_values(graph: &Graph, allows_winograd: bool) -> Vec<bool> {
    let is_exact = |sensitivity| !allows_winograd || sensitivity != Sensitivity::Blended;
    sensitivities(graph).into_iter().map(is_exact).collect()
}

pub(super) fn goes_forwards(view: &View) -> bool {
    view.dims.iter().all(|dim| dim.stride >= 0 || dim.len == 1)
}

impl Lowering<'_> {
    /// Packs the filters: once, if they are a constant weight, and else in each run.
    fn packed_filters(&mut self, value: Value, groups: usize) -> Result<(BufferId, Panels)> {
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
            return self.packed(value, describe);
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
        let (x, outputs) = (node.inputs()[0], self.graph.shape(node.result()));
        let mut order = row_major(outputs.len());
        order[1..].rotate_left(1);
        let positions = &order[..order.len() - 1];
        let x = self.arranged(x, &order, |view| view.is_adjacent(&[1]) && goes_forwards(view))?;

        let depthwise = groups > 1 && groups == x.dims[1].len && groups == outputs[1];
        let groups = if depthwise { 1 } else { groups };
        let right = self.packed_filters(node.inputs()[1], groups)?;

        let mut reads = Reads::default();
        let (slot, start) = (reads.slot(x.buffer), x.start);
        let axis = |window, input, outputs| SlidingAxis { window, input, outputs };
        let pointwise = windows.iter().all(|window| *window == Window::of_size(1));
        // Pointwise windows need not stop at the end of a line.
        let axes = match row_stride(&x, positions, 1).filter(|_| pointwise) {
            Some(stride) => {
                let rows = x.walk(positions).len();
                vec![axis(Window::of_size(1), Dim { len: rows, stride: stride as isize }, rows)]
            }
            None => {
                let windows = std::iter::once(Window::of_size(1)).chain(windows.iter().copied());
                let each = positions.iter().zip(windows);
                each.map(|(&i, window)| axis(window, x.dims[i], outputs[i])).collect()
            }
        };
        let conv = Conv {
            sliding: Sliding { slot, start, axes, channels: x.dims[1] },
            chain: self.chain(group, &mut reads, &order, order.len() - 1)?,
            filters: reads.slot(right.0),
            groups,
            depthwise,
            exact: self.exact[node.result().index()],
            shape: right.1.shape,
        };
        self.finish(group, FastKernel::Conv(Box::new(conv)), reads, &order)
    }
}
