//! Finds the backward pass of an attention among its primitives, and lowers it as one step.

use std::collections::HashMap;

use serigraph_device::lowering::{View, Walk, dense_dims, row_major};
use serigraph_graph::{BinaryOp, Graph, Node, Op, Value};

use super::products::row_stride;
use super::{Lowering, Reads, Result, is_fast};
use crate::kernels::{AttentionGradient, FastKernel, Mixture, Panels, Scores};

/// A product whose left operand is the shares or the slopes.
struct Mix {
    of_slopes: bool,
    transposed: bool,
    right: Value,
    scale: f64,
    result: Value,
}

/// See [`AttentionGradient`].
pub(super) struct Found<'g> {
    scores: &'g Node,
    scale: f64,
    mask: Option<Value>,
    guarded: bool,
    gains: &'g Node,
    expected: Value,
    /// In the graph's order.
    mixes: Vec<Mix>,
    nodes: Vec<&'g Node>,
}

impl Found<'_> {
    pub(super) fn reads(&self) -> Vec<Value> {
        let operands = [self.scores.inputs(), self.gains.inputs(), &[self.expected]].concat();
        let rights = self.mixes.iter().map(|mix| mix.right);
        operands.into_iter().chain(self.mask).chain(rights).collect()
    }

    /// The step stands where the last result does.
    pub(super) fn last(&self) -> Value {
        self.mixes[self.mixes.len() - 1].result
    }
}

/// The gradients of attentions in a graph.
#[derive(Default)]
pub(super) struct AttentionGradients<'g> {
    found: Vec<Found<'g>>,
    by_result: HashMap<Value, usize>,
}

impl<'g> AttentionGradients<'g> {
    /// `computed` gives the values that a run needs.
    pub(super) fn new(graph: &'g Graph, computed: impl FnOnce() -> Vec<bool>) -> Self {
        let mut slopes =
            graph.nodes().iter().filter(|node| slopes(graph, node).is_some()).peekable();
        let mut all = Self::default();
        if slopes.peek().is_none() {
            return all;
        }
        let mut readers = vec![Vec::new(); graph.value_count()];
        for node in graph.nodes() {
            node.inputs().iter().for_each(|input| readers[input.index()].push(node));
        }
        let finder = Finder { graph, uses: graph.use_counts(), readers, computed: computed() };
        for found in slopes.filter_map(|node| finder.find(node)) {
            all.by_result.extend(found.mixes.iter().map(|mix| (mix.result, all.found.len())));
            all.found.push(found);
        }
        all
    }

    /// The one that has `node`'s result among its own.
    pub(super) fn making(&self, node: &Node) -> Option<&Found<'g>> {
        self.by_result.get(&node.result()).map(|&number| &self.found[number])
    }
}

fn operands(node: &Node, op: BinaryOp) -> Option<[Value; 2]> {
    node.inputs().try_into().ok().filter(|_| *node.op() == Op::Binary(op))
}

/// For `shares · (a × b - expected)`: the shares, the difference, and the softmax.
fn slopes<'g>(graph: &'g Graph, node: &Node) -> Option<[&'g Node; 3]> {
    let [shares, excess] = operands(node, BinaryOp::Mul)?.map(|value| graph.producer(value));
    let [gains, expected] = operands(excess, BinaryOp::Sub)?.map(|value| graph.producer(value));
    let softmax = match *shares.op() {
        Op::Select => graph.producer(shares.inputs()[1]),
        _ => shares,
    };
    let last = graph.info(node.result()).rank().checked_sub(1)?;
    let fits = *softmax.op() == Op::Softmax { axis: last, log: false }
        && *gains.op() == Op::MatMul
        && matches!(expected.op(), Op::Broadcast(_))
        && graph.shape(expected.inputs()[0])[last] == 1;
    fits.then_some([shares, excess, softmax])
}

struct Finder<'g> {
    graph: &'g Graph,
    uses: Vec<usize>,
    readers: Vec<Vec<&'g Node>>,
    computed: Vec<bool>,
}

impl<'g> Finder<'g> {
    fn sole_reader(&self, value: Value) -> Option<&'g Node> {
        self.readers[value.index()].first().copied().filter(|_| self.uses[value.index()] == 1)
    }

    /// The number by which `node` multiplies its first operand.
    fn factor(&self, node: &Node) -> Option<f64> {
        Some(self.graph.splat(operands(node, BinaryOp::Mul)?[1])?.to_f64())
    }

    fn is_product(&self, node: &Node) -> bool {
        let rank = |at: usize| self.graph.info(node.inputs()[at]).rank();
        *node.op() == Op::MatMul && rank(0) == rank(1) && is_fast(self.graph, node)
    }

    fn find(&self, node: &'g Node) -> Option<Found<'g>> {
        let (graph, [shares, excess, softmax]) = (self.graph, slopes(self.graph, node)?);
        let first = |node: &Node| graph.producer(node.inputs()[0]);
        // Nothing else may read these.
        let mut private = vec![excess, first(excess)];
        let guarded = *shares.op() == Op::Select;
        if guarded {
            let is_guard = operands(first(shares), BinaryOp::Equal)? == [softmax.result(); 2]
                && graph.splat(shares.inputs()[2])?.to_f64() == 0.0
                && self.uses[softmax.result().index()] == 3;
            private.push(is_guard.then(|| first(shares))?);
        }
        let mut scores = first(softmax);
        let mask = operands(scores, BinaryOp::Add).map(|[_, mask]| mask);
        if mask.is_some() {
            private.push(scores);
            scores = first(scores);
        }
        let scale = self.factor(scores);
        if scale.is_some() {
            private.push(scores);
            scores = first(scores);
        }
        private.push(scores);
        let is_private = private.iter().all(|node| self.uses[node.result().index()] == 1);
        if !(is_private && self.is_product(scores) && self.is_product(first(excess))) {
            return None;
        }

        let (mut nodes, mut mixes) = (private, Vec::new());
        nodes.extend([node, softmax].into_iter().chain(guarded.then_some(shares)));
        for (of_slopes, matrix) in [(false, shares.result()), (true, node.result())] {
            let readers = &self.readers[matrix.index()];
            if readers.len() != self.uses[matrix.index()] {
                return None;
            }
            for &reader in readers.iter().filter(|reader| reader.result() != node.result()) {
                mixes.push(self.mix(matrix, of_slopes, reader, &mut nodes)?);
            }
        }
        mixes.sort_by_key(|mix| mix.result);
        let last = mixes.last()?.result;
        let can_wait = |mix: &Mix| {
            self.computed[mix.result.index()]
                && self.readers[mix.result.index()].iter().all(|reader| reader.result() > last)
        };
        let together = |other: &&Node| other.origin().placement == node.origin().placement;
        (mixes.iter().all(can_wait) && nodes.iter().all(together)).then(|| Found {
            scores,
            scale: scale.unwrap_or(1.0),
            mask,
            guarded,
            gains: first(excess),
            expected: excess.inputs()[1],
            mixes,
            nodes,
        })
    }

    /// What `reader` makes of `matrix`. Its nodes are added to `nodes`.
    fn mix(
        &self,
        matrix: Value,
        of_slopes: bool,
        reader: &'g Node,
        nodes: &mut Vec<&'g Node>,
    ) -> Option<Mix> {
        let rank = self.graph.info(matrix).rank();
        let mut swapped = row_major(rank);
        swapped.swap(rank - 2, rank - 1);
        let transposed = *reader.op() == Op::Transpose(swapped);
        let (left, product) = match transposed {
            true => (reader.result(), self.sole_reader(reader.result())?),
            false => (matrix, reader),
        };
        let right = *product.inputs().get(1).filter(|&&right| right != left)?;
        let scaling = self.sole_reader(product.result()).filter(|node| self.factor(node).is_some());
        nodes.extend([product].into_iter().chain(scaling));
        self.is_product(product).then(|| Mix {
            of_slopes,
            transposed,
            right,
            scale: scaling.and_then(|node| self.factor(node)).unwrap_or(1.0),
            result: scaling.unwrap_or(product).result(),
        })
    }
}

impl Lowering<'_> {
    fn heads(&mut self, value: Value, reads: &mut Reads) -> Result<(Panels, usize)> {
        let View { buffer, start, dims } = self.view(value)?;
        let (batch, matrix) = dims.split_at(dims.len() - 2);
        Ok((Panels::new(self.simd, start, batch, &matrix[..1], matrix[1]), reads.slot(buffer)))
    }

    /// The results share a buffer. Each takes the layout of the operand that it is the gradient
    /// of, so that merging the heads is free.
    pub(super) fn attention_gradient(&mut self, found: &Found<'_>) -> Result<()> {
        let graph = self.graph;
        let all = row_major(graph.info(found.expected).rank());
        let (last, mut reads) = (all.len() - 1, Reads::default());
        let (rows, query) = (&all[..last], [last - 1]);
        let mut scores = |product: &Node| -> Result<Scores> {
            let suits = |view: &View| row_stride(view, &query, last).is_some();
            let left = self.arranged(product.inputs()[0], &all, suits)?;
            Ok(Scores {
                left: reads.matrix(&left, rows, &[last]),
                stride: row_stride(&left, &query, last).expect("it was arranged so"),
                right: self.heads(product.inputs()[1], &mut reads)?,
            })
        };
        let (scores, gains) = (scores(found.scores)?, scores(found.gains)?);
        let mask =
            found.mask.map(|mask| self.arranged(mask, &all, |view| view.is_adjacent(&[last])));
        let mask = mask.transpose()?.map(|mask| reads.matrix(&mask, rows, &[last]));
        let expected = reads.matrix(&self.view(found.expected)?, rows, &[]);

        let (mut mixtures, mut orders) = (Vec::new(), Vec::new());
        for &Mix { of_slopes, transposed, right, scale, result } in &found.mixes {
            let operands = if of_slopes { found.scores } else { found.gains }.inputs();
            let mut like = self.view(operands[usize::from(transposed)])?;
            if transposed {
                like.dims.swap(last - 1, last);
            }
            let order = like.memory_order(rows.to_vec());
            let rows = Walk::new(&dense_dims(&graph.shape(result)[..last], &order));
            let right = self.heads(right, &mut reads)?;
            mixtures.push(Mixture { of_slopes, transposed, right, scale: scale as f32, rows });
            orders.push([order, vec![last]].concat());
        }
        let bytes = mixtures.iter().map(Mixture::floats).fold(0, usize::saturating_add);
        let bytes = bytes.saturating_mul(size_of::<f32>());
        let (scale, guarded) = (found.scale as f32, found.guarded);
        let kernel = AttentionGradient { scores, scale, mask, guarded, gains, expected, mixtures };
        let kernel = FastKernel::AttentionGradient(Box::new(kernel));
        let (buffer, step) = self.step(found.gains.origin(), kernel, reads, bytes)?;
        for node in &found.nodes {
            step.fuse(node);
            step.flops = step.flops.saturating_add(graph.node_flops(node));
        }
        let mut start = 0;
        for (Mix { result, .. }, order) in found.mixes.iter().zip(orders) {
            let view = View { start, ..View::dense(buffer, graph.shape(*result), &order) };
            self.views[result.index()] = Some(view);
            start += graph.info(*result).elements();
        }
        Ok(())
    }
}
