//! Lowers attention to the kernels of attention.cuh.

use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::row_major;
use serigraph_graph::{Graph, Node, Op};
use serigraph_options::ComputePrecision;

use super::formula::Formula;
use super::source::{Indexing, Source, code, literal};
use super::{Lowering, Result};

const THREADS: usize = 128;
/// The widest head whose tiles fit in shared memory.
const WIDEST: usize = 128;
/// What every GPU gives a block without being asked.
const SHARED_BYTES: usize = 48 << 10;

/// Whether `node`, if it is an attention, need not be spelled out.
pub(super) fn has_kernel(graph: &Graph, node: &Node) -> bool {
    let fits = |&operand| {
        let info = graph.info(operand);
        info.dtype() != DType::F64 && info.elements() > 0 && info.shape()[info.rank() - 1] <= WIDEST
    };
    !matches!(node.op(), Op::Attention { .. }) || node.inputs()[..3].iter().all(fits)
}

impl Lowering<'_> {
    /// The result takes the queries' layout, so merging the heads again is usually free.
    pub(super) fn attention(&mut self, node: &Node, scale: f64, guarded: bool) -> Result<()> {
        let q = self.formula(node.inputs()[0])?;
        let (k, v) = (self.cheap(node.inputs()[1])?, self.cheap(node.inputs()[2])?);
        let (axes, last) = (row_major(q.shape.len()), q.shape.len() - 1);
        let (heads, queries, keys) =
            (q.count(&axes[..last - 1]), q.shape[last - 1], k.shape[last - 1]);
        let (depth, width) = (q.shape[last], v.shape[last]);
        let mask = match node.inputs().get(3) {
            Some(&mask) => self.formula(mask)?,
            None => {
                Formula::filled(Scalar::Int(0), DType::F32, &[&q.shape[..last], &[keys]].concat())
            }
        };
        let mut order = q.order();
        order.retain(|&axis| axis != last);
        order.push(last);
        let sink = self.sink(node, &order, DType::F32)?;

        let half = q.dtype() == DType::F16
            || q.dtype() == DType::F32 && self.precision == ComputePrecision::Float16;
        let sizes = format!("I, {queries}, {keys}, {depth}, {width}");
        let (kernel, per_block, [read, written]) =
            if half && self.tensor_cores && (depth | width).is_multiple_of(8) {
                // A model's own float16 is held to the reference; a lower precision was asked for.
                let parts = if self.precision == ComputePrecision::Float16 { 1 } else { 2 };
                (format!("attend_in_half<{sizes}, {parts}, {guarded}>"), 64, [8, 2])
            } else {
                let lanes = if (depth | width).is_multiple_of(4) { 4 } else { 1 };
                let rows = self.rows_per_thread(heads, queries, depth, width);
                (format!("attend<{sizes}, {rows}, {lanes}, {guarded}>"), 16 * rows, [lanes; 2])
            };
        let indexing = Indexing::by(&[&axes[..last - 1], &[last - 1], &[last]]);
        let mut source = Source::new("attention");
        source.set_cooperative(true);
        for (name, operand) in [("q", &q), ("k", &k), ("values", &v)] {
            source.reader(name, operand, &indexing.clone().last_lanes(read));
        }
        source.reader("mask", &mask, &indexing);
        source.writer(&sink, &indexing.last_lanes(written));
        code!(
            source,
            "{kernel}({}, q, k, values, mask, put);",
            literal(Scalar::Float(scale), DType::F32)
        );
        self.launch(node, source, &sink, heads * queries.div_ceil(per_block) * THREADS, THREADS)
    }

    /// More queries for each thread reuse more of what it reads, so long as the GPU stays full.
    fn rows_per_thread(&self, heads: usize, queries: usize, depth: usize, width: usize) -> usize {
        let (pitch, span) = ((depth.div_ceil(4) | 1) * 4, width.next_multiple_of(32));
        let suits = |&rows: &usize| {
            let floats = 16 * rows * (pitch + 40) + 32 * (pitch + span);
            4 * floats <= SHARED_BYTES
                && 8 * rows < queries
                && heads * queries.div_ceil(16 * rows) >= 2 * self.multiprocessors
        };
        [4, 2].into_iter().find(suits).unwrap_or(1)
    }
}
