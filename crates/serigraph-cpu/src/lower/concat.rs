//! Lowers concatenations, copying each element once, and padding, which is a kind of them.

use serigraph_device::lowering::{Dim, Dims, Source, View, row_major};
use serigraph_graph::{Node, Op, Padding, Value};

use super::{Group, Lowering, Reads, Result, row_axes};
use crate::kernels::{Copy, FastKernel};

impl Lowering<'_> {
    /// Whether `value` is a concatenation that a longer one takes in. Appending part after part
    /// then copies each once.
    fn is_extended(&self, value: Value) -> bool {
        let op = self.graph.producer(value).op();
        matches!(op, Op::Concat { .. })
            && self.sources[value.index()] == Source::Run
            && self.sole_readers[value.index()].is_some_and(|reader| reader.op() == op)
    }

    pub(super) fn concat(&mut self, node: &Node, axis: usize) -> Result<()> {
        let (graph, info) = (self.graph, self.graph.info(node.result()));
        if self.is_extended(node.result()) {
            return Ok(());
        }
        let (mut views, mut pending) = (Vec::new(), Vec::from_iter(node.inputs().iter().rev()));
        while let Some(&part) = pending.pop() {
            if self.is_extended(part) {
                pending.extend(graph.producer(part).inputs().iter().rev());
            } else if graph.info(part).elements() > 0 {
                views.push(self.view(part)?);
            }
        }
        let Joined { copy, reads, order } = Joined::new(&views, axis, info.dtype().size());
        self.finish(Group::of(&node), copy, reads, &order)
    }

    /// Joins the filling to one axis after another.
    pub(super) fn pad(&mut self, node: &Node, paddings: &[Padding]) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.result()));
        let axes =
            Vec::from_iter((0..info.rank()).filter(|&at| paddings[at] != Padding::default()));
        let fill = self.view(node.inputs()[1])?;
        if self.graph.info(x).elements() == 0 {
            let dims = info.shape().iter().map(|&len| Dim { len, stride: 0 }).collect();
            self.views[node.result().index()] = Some(View { dims, ..fill });
            return Ok(());
        }
        let is_at_ends = paddings.iter().all(|padding| padding.between == 0);
        let Some((&last, others)) = axes.split_last().filter(|_| is_at_ends) else {
            let (buffer, _) = self.spread(node.origin(), x, &fill, paddings)?;
            self.define_dense(node.result(), buffer);
            return Ok(());
        };
        let mut view = self.view(x)?;
        let padded = |view: View, axis: usize| {
            let side = |len| {
                let mut dims =
                    Dims::from_iter(view.dims.iter().map(|&dim| Dim { stride: 0, ..dim }));
                dims[axis].len = len;
                View { dims, ..fill }
            };
            let mut parts = vec![side(paddings[axis].before), side(paddings[axis].after)];
            parts.insert(1, view);
            parts.retain(|part| part.dims[axis].len > 0);
            Joined::new(&parts, axis, info.dtype().size())
        };
        let mut shape = self.graph.shape(x).to_vec();
        for &axis in others {
            let Joined { copy, reads, order } = padded(view, axis);
            shape[axis] = info.shape()[axis];
            let bytes = shape.iter().product::<usize>() * info.dtype().size();
            view = View::dense(self.step(node.origin(), copy, reads, bytes)?.0, &shape, &order);
        }
        let Joined { copy, reads, order } = padded(view, last);
        self.finish(Group::of(&node), copy, reads, &order)
    }
}

/// A step that joins tensors, and the order of its result's axes.
struct Joined {
    copy: FastKernel,
    reads: Reads,
    order: Vec<usize>,
}

impl Joined {
    /// Reads each of the `views` as it lies, and keeps the layout of the longest.
    fn new(views: &[View], axis: usize, element_size: usize) -> Self {
        let mut order = row_major(views[0].dims.len());
        let has_layout = |view: &&View| !view.repeats() && view.dims[axis].len > 1;
        if let Some(leader) = views.iter().filter(has_layout).max_by_key(|view| view.dims[axis].len)
        {
            order = leader.memory_order(order);
        }
        let outer = order.iter().take_while(|&&other| other != axis).count();
        let part = |view: &View| {
            let inner = row_axes([view], &order[outer..]);
            let (rows, columns) = order.split_at(outer + inner);
            Reads::default().matrix(view, rows, columns)
        };
        let mut parts: Vec<_> = views.iter().map(part).collect();
        // Each part has a slot of its own: looking for shared ones would take quadratic time.
        parts.iter_mut().enumerate().for_each(|(slot, part)| part.slot = slot);
        let reads = Reads(views.iter().map(|view| view.buffer).collect());
        let blocks = order[..outer].iter().map(|&axis| views[0].dims[axis].len).product();
        Self { copy: FastKernel::Copy(Copy { parts, blocks, element_size }), reads, order }
    }
}
