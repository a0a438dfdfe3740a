//! Lowers matrix products and attention.

use serigraph_core::DType;
use serigraph_device::lowering::{Dim, Source, View, Walk, dense_dims, pick, row_major};
use serigraph_device::{BufferId, Packing};
use serigraph_graph::{Node, Op, Origin, Value, Window};

use super::{Group, Lowering, Reads, Result, encode};
use crate::kernels::{
    Attention, FastKernel, Gemm, InnerProducts, Layout, Left, Panels, Sliding, SlidingAxis,
    Unpacked,
};

/// The distance between rows, if they are evenly spaced and go forwards, with adjacent columns.
pub(super) fn row_stride(view: &View, rows: &[usize], column: usize) -> Option<usize> {
    let stride = view.walk(rows).single().filter(|_| view.is_adjacent(&[column]))?.stride;
    usize::try_from(stride).ok()
}

impl Lowering<'_> {
    /// Packs a right-hand operand that is a constant weight. `describe` says how to read its
    /// matrices, from its start and its strides.
    pub(super) fn packed(
        &mut self,
        value: Value,
        describe: impl Fn(usize, &[Dim]) -> Panels,
    ) -> Result<(BufferId, Panels)> {
        let graph = self.graph;
        // Packing can read across a transpose, so that need not be computed first.
        let (stored, order) = match (graph.producer(value).op(), graph.producer(value).inputs()) {
            (Op::Transpose(order), &[stored]) => (stored, order.clone()),
            _ => (value, row_major(graph.info(value).rank())),
        };
        let dims = dense_dims(graph.shape(stored), &row_major(order.len()));
        let panels = describe(0, &pick(&dims, &order));
        let packing = Packing::Custom(encode(&Layout::Panels(panels.clone()))?);
        Ok((self.weight(stored, packing, panels.bytes())?, panels))
    }

    /// Adds a step that packs what lies in `buffer`.
    pub(super) fn pack_in_run(
        &mut self,
        origin: &Origin,
        buffer: BufferId,
        panels: &Panels,
    ) -> Result<BufferId> {
        let kernel = FastKernel::PackPanels(panels.clone());
        Ok(self.step(origin, kernel, Reads(vec![buffer]), panels.bytes())?.0)
    }

    /// Packs a weight that was stored as 16-bit floats at that width.
    fn packed_halves(
        &mut self,
        value: Value,
        describe: impl Fn(usize, &[Dim]) -> Panels,
    ) -> Option<Result<(BufferId, Panels, DType)>> {
        let (graph, mut node) = (self.graph, self.graph.producer(value));
        let mut order = row_major(graph.info(value).rank());
        if let Op::Transpose(own) = node.op() {
            (node, order) = (graph.producer(node.inputs()[0]), own.clone());
        }
        let (Op::Cast(_), &[stored]) = (node.op(), node.inputs()) else { return None };
        let dtype =
            Some(graph.info(stored).dtype()).filter(|it| it.is_float() && it.size() == 2)?;
        // Packing rounds sooner than a recipe does.
        let source = match graph.producer(stored).inputs() {
            &[wide]
                if *graph.producer(stored).op() == Op::Cast(dtype)
                    && graph.info(wide).dtype() == DType::F32
                    && matches!(graph.producer(wide).op(), Op::Parameter { .. }) =>
            {
                wide
            }
            _ => stored,
        };
        let packed = self.packed(source, |start, dims| {
            describe(start, &pick(dims, &order)).of_halves(dtype, graph.info(source).dtype())
        });
        Some(packed.map(|(buffer, panels)| (buffer, panels, dtype)))
    }

    /// A right-hand operand that is no constant weight is packed by the product itself, or by a step
    /// before it if the rows are many.
    pub(super) fn matmul(&mut self, group: Group<'_>, node: &Node) -> Result<()> {
        let (a, b, simd) = (node.inputs()[0], node.inputs()[1], self.simd);
        let order = row_major(self.graph.info(a).rank());
        let (rows, last) = (&order[..order.len() - 1], order.len() - 1);
        let a = self.arranged(a, &order, |view| row_stride(view, rows, last).is_some())?;
        let (len, mut reads) = (a.walk(rows).len(), Reads::default());
        let stride = row_stride(&a, rows, last).expect("it was arranged so");
        if let &[_, columns] = self.graph.shape(b) {
            let (window, input) = (Window::of_size(1), Dim { len, stride: stride as isize });
            let axes = vec![SlidingAxis { window, input, outputs: len }];
            let sliding = Sliding {
                slot: reads.slot(a.buffer),
                start: a.start,
                axes,
                channels: a.dims[last],
            };
            if InnerProducts::suit(simd, &sliding, columns) {
                return self.inner_products(group, (sliding, reads), (b, &[1, 0]), &order);
            }
        }
        let describe = |start, dims: &[Dim]| {
            let (batch, matrix) = dims.split_at(dims.len() - 2);
            // A matrix that is only repeated is packed once.
            let shared = batch.iter().all(|dim| dim.len == 1 || dim.stride == 0);
            Panels::new(simd, start, if shared { &[] } else { batch }, &matrix[..1], matrix[1])
        };
        let is_packed = self.constant_weights && self.sources[b.index()] == Source::Weight;
        let narrow = is_packed.then(|| self.packed_halves(b, describe)).flatten().transpose()?;
        let halves = narrow.as_ref().map(|narrow| narrow.2);
        let (mut right, panels) = match narrow {
            Some((buffer, panels, _)) => (buffer, panels),
            None if is_packed => self.packed(b, describe)?,
            None => self.view(b).map(|view| (view.buffer, describe(view.start, &view.dims)))?,
        };
        let (batches, shape) = (panels.batches(), panels.shape);
        let left = Left { slot: reads.slot(a.buffer), start: a.start, stride, rows: len / batches };
        let chain = self.chain(group, &mut reads, &order, last)?;
        let is_reused = !is_packed && Gemm::packs_often(left.rows, shape);
        if is_reused {
            right = self.pack_in_run(node.origin(), right, &panels)?;
        }
        let unpacked = (!is_packed && !is_reused).then_some(Unpacked::Floats(panels));
        let gemm = Gemm { left, right: reads.slot(right), unpacked, halves, batches, shape, chain };
        self.finish(group, FastKernel::Gemm(gemm), reads, &order)
    }

    /// The result takes the queries' layout, so merging the heads again is usually free.
    pub(super) fn attention(&mut self, node: &Node, scale: f64, guarded: bool) -> Result<()> {
        let (operands, shape) = (node.inputs(), self.graph.shape(node.result()));
        let (all, last) = (row_major(shape.len()), shape.len() - 1);
        let (rows, query) = (&all[..last], [last - 1]);
        let q =
            self.arranged(operands[0], &all, |view| row_stride(view, &query, last).is_some())?;
        let mut reads = Reads::default();
        let mut panels = |operand: Value, [row, column]: [usize; 2]| -> Result<(Panels, usize)> {
            let View { buffer, start, dims } = self.view(operand)?;
            Ok((
                Panels::new(self.simd, start, &dims[..last - 1], &[dims[row]], dims[column]),
                reads.slot(buffer),
            ))
        };
        let (keys, values) =
            (panels(operands[1], [last, last - 1])?, panels(operands[2], [last - 1, last])?);
        let mut masks = [None, None];
        for (mask, &operand) in masks.iter_mut().zip(&operands[3..]) {
            *mask = Some(self.mask(operand, &mut reads)?);
        }
        let [mask, hidden] = masks;
        let mut order = q.memory_order(rows.to_vec());
        let attention = Attention {
            scale: scale as f32,
            guarded,
            queries: reads.matrix(&q, rows, &[last]),
            query_stride: row_stride(&q, &query, last).expect("it was arranged so"),
            keys,
            values,
            mask,
            hidden,
            result_rows: Walk::new(&dense_dims(&shape[..last], &order)),
        };
        order.push(last);
        self.finish(Group::of(&node), FastKernel::Attention(Box::new(attention)), reads, &order)
    }
}
