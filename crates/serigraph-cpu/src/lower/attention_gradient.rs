//! Lowers the gradients of one attention as one step.

use serigraph_device::lowering::{View, Walk, dense_dims, row_major};
use serigraph_graph::{AttentionOperand, Node, Op, Value};

use super::products::row_stride;
use super::{Lowering, Reads, Result};
use crate::kernels::{AttentionGradient, FastKernel, Mixture, Panels, Scores};

impl<'g> Lowering<'g> {
    /// The nodes that differ from `node` at most in the operand that they are the gradient of.
    fn siblings(
        &self,
        node: &Node,
        scale: f64,
        guarded: bool,
    ) -> Vec<(&'g Node, AttentionOperand)> {
        let sibling = |&other: &&'g Node| {
            let Op::AttentionGradient { scale: own, guarded: is_guarded, of } = *other.op() else {
                return None;
            };
            let alike = (own.0.to_bits(), is_guarded) == (scale.to_bits(), guarded)
                && other.inputs() == node.inputs()
                && other.origin().placement == node.origin().placement;
            alike.then_some((other, of))
        };
        self.attention_gradients.iter().filter_map(sibling).collect()
    }

    /// Each head's matrix of `value`, or its transpose, and the slot of their buffer.
    fn heads(
        &mut self,
        value: Value,
        transposed: bool,
        reads: &mut Reads,
    ) -> Result<(Panels, usize)> {
        let View { buffer, start, dims } = self.view(value)?;
        let (batch, matrix) = dims.split_at(dims.len() - 2);
        let [rows, columns] = [transposed, !transposed].map(|second| matrix[usize::from(second)]);
        Ok((Panels::new(self.simd, start, batch, &[rows], columns), reads.slot(buffer)))
    }

    /// Makes `node` and its siblings, whose results share a buffer. Each takes the layout of the
    /// operand that it is the gradient of, so that merging the heads is free.
    pub(super) fn attention_gradient(
        &mut self,
        node: &Node,
        scale: f64,
        guarded: bool,
    ) -> Result<()> {
        if self.views[node.result().index()].is_some() {
            return Ok(());
        }
        let (graph, x, siblings) = (self.graph, node.inputs(), self.siblings(node, scale, guarded));
        let (q, k, v, dy, scale) = (x[0], x[1], x[2], x[3], scale as f32);
        let all = row_major(graph.info(q).rank());
        let (last, mut reads) = (all.len() - 1, Reads::default());
        let (rows, query) = (&all[..last], [last - 1]);
        let mut scores = |left: Value, right: Value| -> Result<Scores> {
            let left =
                self.arranged(left, &all, |view| row_stride(view, &query, last).is_some())?;
            Ok(Scores {
                left: reads.matrix(&left, rows, &[last]),
                stride: row_stride(&left, &query, last).expect("it was arranged so"),
                right: self.heads(right, true, &mut reads)?,
            })
        };
        let (scores, gains) = (scores(q, k)?, scores(dy, v)?);
        let mask =
            x.get(5).map(|&mask| self.arranged(mask, &all, |view| view.is_adjacent(&[last])));
        let mask = mask.transpose()?.map(|mask| reads.matrix(&mask, rows, &[last]));
        let expected = reads.matrix(&self.view(x[4])?, rows, &[]);

        let (mut mixtures, mut orders) = (Vec::new(), Vec::new());
        for &(sibling, of) in &siblings {
            let order = self.view(x[of.position()])?.memory_order(rows.to_vec());
            let of_slopes = of != AttentionOperand::Values;
            mixtures.push(Mixture {
                of_slopes,
                transposed: of != AttentionOperand::Queries,
                right: self.heads([k, q, dy][of.position()], false, &mut reads)?,
                scale: if of_slopes { scale } else { 1.0 },
                rows: Walk::new(&dense_dims(&graph.shape(sibling.result())[..last], &order)),
            });
            orders.push([order, vec![last]].concat());
        }
        let bytes = mixtures.iter().map(Mixture::floats).fold(0, usize::saturating_add);
        let bytes = bytes.saturating_mul(size_of::<f32>());
        let kernel = AttentionGradient { scores, scale, mask, guarded, gains, expected, mixtures };
        let kernel = FastKernel::AttentionGradient(Box::new(kernel));
        let (buffer, step) = self.step(node.origin(), kernel, reads, bytes)?;
        for (sibling, _) in &siblings {
            step.fuse(sibling);
            step.flops = step.flops.saturating_add(graph.node_flops(sibling));
        }
        let mut start = 0;
        for ((sibling, _), order) in siblings.iter().zip(orders) {
            let result = sibling.result();
            self.views[result.index()] =
                Some(View { start, ..View::dense(buffer, graph.shape(result), &order) });
            start += graph.info(result).elements();
        }
        Ok(())
    }
}
