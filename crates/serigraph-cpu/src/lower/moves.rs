//! Lowers views, gathers and roundings so that they keep the layout of their source, where they can.

use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::{Source, View, row_major};
use serigraph_graph::{Node, Op};

use super::{Group, Lowering, Reads, Result};
use crate::kernels::{FastKernel, Floats, Narrow, Pick};

/// A longer list of indices stays a constant, and out of the kernel's description.
const MOST_PICKS: usize = 1 << 14;

impl Lowering<'_> {
    pub(super) fn as_view(&mut self, node: &Node) -> Result<()> {
        let (input, op) = (node.inputs()[0], node.op());
        let (view, shape) = (self.view(input)?, self.graph.shape(input));
        let mut order = row_major(shape.len());
        // Where a copy is needed, channels that are innermost stay so.
        if let Some(inner) = view.dims.iter().position(|dim| dim.len > 1 && dim.stride == 1) {
            order[inner..].rotate_left(1);
            if View::dense(view.buffer, shape, &order).apply(op).is_none() {
                order.sort_unstable();
            }
        }
        self.views[node.result().index()] =
            self.arranged(input, &order, |view| view.apply(op).is_some())?.apply(op);
        Ok(())
    }

    pub(super) fn narrow(&mut self, node: &Node, dtype: DType) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.inputs()[0]));
        if info.dtype() != DType::F32 {
            return self.plain(node);
        }
        let order = self.view(x)?.memory_order(row_major(info.rank()));
        let view = self.arranged(x, &order, |view| view.is_adjacent(&order))?;
        let floats = Floats { slot: 0, range: view.start..view.start + info.elements() };
        let kernel = FastKernel::Narrow(Narrow(floats, dtype));
        self.finish(Group::of(&node), kernel, Reads(vec![view.buffer]), &order)
    }

    /// The indices of a gather from a computed tensor, if they are one constant list in range.
    fn picks(&self, node: &Node, axis: usize) -> Option<Vec<usize>> {
        let &[x, indices] = node.inputs() else { return None };
        let Op::Constant(indices) = self.graph.producer(indices).op() else { return None };
        let (info, len) = (indices.info(), self.graph.shape(x)[axis] as i128);
        let suits = self.sources[x.index()] == Source::Run
            && info.rank() == 1
            && info.elements() <= MOST_PICKS;
        let pick = |at| {
            let index = Scalar::read(info.dtype(), indices.bytes(), at).to_i128();
            (-len..len).contains(&index).then(|| index.rem_euclid(len) as usize)
        };
        suits.then(|| (0..info.elements()).map(pick).collect())?
    }

    pub(super) fn gather(&mut self, node: &Node, axis: usize) -> Result<()> {
        let Some(picks) = self.picks(node, axis) else { return self.plain(node) };
        let (x, shape) = (node.inputs()[0], self.graph.shape(node.inputs()[0]));
        let order = self.view(x)?.memory_order(row_major(shape.len()));
        let view = self.arranged(x, &order, |view| view.is_adjacent(&order))?;
        let outer = order.iter().take_while(|&&other| other != axis).count();
        let [blocks, run] = [&order[..outer], &order[outer + 1..]]
            .map(|axes| axes.iter().map(|&axis| shape[axis]).product());
        let pick = Pick { start: view.start, blocks, len: shape[axis], run, picks };
        self.finish(Group::of(&node), FastKernel::Pick(pick), Reads(vec![view.buffer]), &order)
    }
}
