//! Lowers sorts, and finds only as much of the order as is read.

use serigraph_device::lowering::{View, row_major};
use serigraph_graph::{Node, Op, SliceAxis};

use super::{Lowering, Reads, Result};
use crate::kernels::{FastKernel, Sort};

/// Each thread holds 32 bytes for each position that is wanted. So where more than this many are,
/// and over a sixteenth of the line, sorting all of it takes less memory.
const MOST_WANTED: usize = 2048;

impl Lowering<'_> {
    pub(super) fn sort(&mut self, node: &Node, axis: usize, descending: bool) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.inputs()[0]));
        let (mut shape, len) = (info.shape().to_vec(), info.shape()[axis]);
        if let Some(Op::Slice(axes)) = self.sole_readers[node.result().index()].map(Node::op)
            && let SliceAxis { start, step: 1, len: taken @ 1.. } = axes[axis]
        {
            shape[axis] = start + taken;
        }
        if shape[axis] > MOST_WANTED.max(len / 16) || 4 * shape[axis] > len {
            shape[axis] = len;
        }
        let count = shape[axis];
        let (mut order, mut reads) = (row_major(shape.len()), Reads::default());
        order[axis..].rotate_left(1);
        let source = reads.matrix(&self.view(x)?, &order[..order.len() - 1], &[axis]);
        let bytes = info.elements() / len * count * size_of::<i64>();
        let kernel = FastKernel::Sort(Sort { source, dtype: info.dtype(), descending, count });
        let flops = self.graph.node_flops(node);
        let (buffer, step) = self.step(node.origin(), kernel, reads, bytes)?;
        step.flops = flops;
        // The slice is all that looks at this view, so it may end where that does.
        self.views[node.result().index()] = Some(View::dense(buffer, &shape, &order));
        Ok(())
    }
}
