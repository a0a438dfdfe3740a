//! Fuses a gather with the product and the sum that follow it, so that its picks are never stored.

use serigraph_device::lowering::{Source, row_major};
use serigraph_graph::{BinaryOp, Graph, Node, Op, ReduceOp, Value};

use super::{Group, Lowering, Result, is_fast};
use crate::kernels::{FastKernel, WeightedSum};

/// The taps are added one by one, which would lose the digits of a longer sum.
const MOST_TAPS: usize = 256;

/// A sum over the leading axes of a gather's picks, each times a weight of its own.
pub(super) struct Weighted<'g> {
    gather: &'g Node,
    product: &'g Node,
    axis: usize,
    /// The axes that are summed.
    summed: usize,
    /// As they were before any broadcast.
    weights: Value,
}

impl<'g> Weighted<'g> {
    pub(super) fn of(graph: &'g Graph, sources: &[Source], node: &Node) -> Option<Self> {
        let Op::Reduce { op: ReduceOp::Sum, axes } = node.op() else { return None };
        let product = graph.producer(node.inputs()[0]);
        let (Op::Binary(BinaryOp::Mul), &[a, b]) = (product.op(), product.inputs()) else {
            return None;
        };
        [[a, b], [b, a]].into_iter().find_map(|[picked, weights]| {
            let (gather, repeated) = (graph.producer(picked), graph.producer(weights));
            let &Op::Gather { axis } = gather.op() else { return None };
            let weights = if matches!(repeated.op(), Op::Broadcast(_)) {
                repeated.inputs()[0]
            } else {
                weights
            };
            let (table, picks) =
                (gather.inputs()[0], axis..axis + graph.info(gather.inputs()[1]).rank());
            let mut lens = graph.shape(weights).iter().enumerate();
            // A table of weights may be off chip, where only a gather reads it by rows.
            let suits = sources[table.index()] == Source::Run
                && is_fast(graph, gather)
                && axes.iter().copied().eq(picks.clone().take(axes.len()))
                && graph.shape(picked)[axis..][..axes.len()].iter().product::<usize>() <= MOST_TAPS
                && lens.all(|(at, &len)| len == 1 || picks.contains(&at));
            suits.then_some(Self { gather, product, axis, summed: axes.len(), weights })
        })
    }

    pub(super) fn reads(&self) -> Vec<Value> {
        [self.gather.inputs(), &[self.weights]].concat()
    }
}

impl Lowering<'_> {
    pub(super) fn weighted_sum(&mut self, node: &Node, sum: Weighted<'_>) -> Result<()> {
        let (Weighted { gather, product, axis, summed, weights }, graph) = (sum, self.graph);
        let (shape, indices) = (graph.shape(gather.result()), &gather.inputs()[1..]);
        let (table, later) = (gather.inputs()[0], axis + indices.len());
        // Channels are worth turning innermost, unless there are few, or few picks.
        let (lens, all) = (graph.shape(table), row_major(graph.info(table).rank()));
        let pays = lens[later..].iter().product::<usize>() >= self.simd.lanes()
            && graph.info(gather.result()).elements() >= graph.info(table).elements();
        let table = self.arranged(table, &all, |view| {
            let mut others = view.dims[..axis].iter().chain(&view.dims[later..]);
            !pays || others.any(|dim| dim.len > 1 && dim.stride == 1) || view.is_adjacent(&all)
        })?;
        let (addresses, mut reads, order) = self.addresses(&table, axis, indices)?;
        let weights = self
            .view(weights)?
            .apply(&Op::Broadcast(shape.to_vec()))
            .expect("a broadcast is a view");
        let weights =
            reads.strided(&weights, &row_major(axis + graph.info(indices[0]).rank())[axis..]);
        let taps = shape[axis..][..summed].iter().product();
        let kernel = FastKernel::WeightedSum(Box::new(WeightedSum { addresses, weights, taps }));
        self.finish(
            Group { nodes: &[gather, product, node], anchor: Some(gather) },
            kernel,
            reads,
            &order,
        )
    }
}
