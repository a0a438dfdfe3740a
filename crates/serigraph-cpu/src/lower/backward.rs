//! Lowers the gradients of filters and of max pooling.

use std::sync::Arc;

use serigraph_core::Tensor;
use serigraph_device::lowering::{Dim, View, row_major};
use serigraph_device::{BufferId, Place};
use serigraph_graph::forms::WindowTable;
use serigraph_graph::{GraphError, Node, Window};

use super::conv::goes_forwards;
use super::{Group, Lowering, Reads, Result};
use crate::kernels::{FastKernel, FilterGradient, Sliding, SlidingAxis, Unpool};

impl Lowering<'_> {
    /// The operands have their channels innermost, and the result lies as filters are stored.
    pub(super) fn filter_gradient(
        &mut self,
        node: &Node,
        windows: &[Window],
        groups: usize,
    ) -> Result<()> {
        let [x, dy] = [0, 1].map(|at| node.inputs()[at]);
        let outputs = self.graph.shape(dy);
        let mut order = row_major(outputs.len());
        order[1..].rotate_left(1);
        let positions = &order[..order.len() - 1];
        let slopes = self.arranged(dy, &order, |view| view.is_adjacent(&[1]))?;
        let x = self.arranged(x, &order, |view| view.is_adjacent(&[1]) && goes_forwards(view))?;

        let windows = std::iter::once(Window::of_size(1)).chain(windows.iter().copied());
        let axis = |(&i, window): (&usize, Window)| SlidingAxis {
            window,
            input: x.dims[i],
            outputs: outputs[i],
        };
        let axes = positions.iter().zip(windows).map(axis).collect();
        let (channels, mut reads) = (Dim { stride: 1, ..x.dims[1] }, Reads::default());
        let gradient = FilterGradient {
            sliding: Sliding { slot: reads.slot(x.buffer), start: x.start, axes, channels },
            groups,
            slopes: reads.matrix(&slopes, positions, &[1]),
            exact: self.exact[node.result().index()],
        };
        let kernel = FastKernel::FilterGradient(Box::new(gradient));
        self.finish(Group::of(&node), kernel, reads, &row_major(outputs.len()))
    }

    /// The channels are the last axis before the first that has windows.
    pub(super) fn max_pool_gradient(&mut self, node: &Node, windows: &[Window]) -> Result<()> {
        let [x, dy] = [0, 1].map(|at| node.inputs()[at]);
        let shape = self.graph.shape(x);
        let table = WindowTable::new(shape, self.graph.shape(dy), windows);
        let channels = Vec::from_iter(table.first_axis.checked_sub(1));
        let rows = Vec::from_iter((0..shape.len()).filter(|axis| !channels.contains(axis)));
        let order = [&rows[..], &channels].concat();
        let has_channels = |view: &View| view.is_adjacent(&channels);
        let source = self.arranged(x, &order, has_channels)?;
        let values = self.arranged(dy, &order, has_channels)?;
        let mut reads = Reads::default();
        let unpool = Unpool {
            images: shape[..table.first_axis.saturating_sub(1)].iter().product(),
            source: reads.matrix(&source, &rows, &channels),
            values: reads.matrix(&values, &rows, &channels),
            taps: table.taps,
            table: reads.slot(self.table_buffer(table)?),
        };
        self.finish(Group::of(&node), FastKernel::Unpool(unpool), reads, &order)
    }

    /// Layers that pool alike share their table.
    fn table_buffer(&mut self, table: WindowTable) -> Result<BufferId> {
        let WindowTable { taps, mut positions, filled, .. } = table;
        for (listed, _) in positions.chunks_mut(taps).zip(filled).filter(|(_, filled)| !filled) {
            listed.fill(Unpool::NOWHERE);
        }
        let table = Tensor::new([positions.len()], positions).map_err(GraphError::from)?;
        let (bytes, place) = (table.info().bytes(), Place::Constant(Arc::new(table)));
        let known = self.lowered.buffers.iter().position(|buffer| buffer.place == place);
        Ok(known.map_or_else(|| self.lowered.add_buffer(place, bytes), BufferId))
    }
}
