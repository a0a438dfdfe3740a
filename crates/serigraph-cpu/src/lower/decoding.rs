//! Lowers products with weights in blocks, and attention over a cache.

use serigraph_core::DType;
use serigraph_device::lowering::{Dim, View, row_major};
use serigraph_device::{BufferId, Packing, Place};
use serigraph_graph::{Attending, Blocks, Node, Value};

use super::products::row_stride;
use super::{Group, Lowering, Reads, Result, encode};
use crate::kernels::{
    BlockGemm, CachedAttention, Codes, Expanding, FastKernel, Gemm, Heads, Layout, Left,
    MergeParts, Panels, Prepare, Runs, Scales, Unpacked, codes,
};

impl Lowering<'_> {
    /// The rows of `a` as `runs`, which the products that share them make once.
    fn prepared(&mut self, node: &Node, a: Value, runs: Runs) -> Result<BufferId> {
        if let Some(&known) = self.prepared.get(&(a, runs)) {
            return Ok(known);
        }
        let order = row_major(self.graph.info(a).rank());
        let (rows, last) = order.split_at(order.len() - 1);
        let (view, mut reads) =
            (self.arranged(a, &order, |view| view.is_adjacent(last))?, Reads::default());
        let source = reads.matrix(&view, rows, last);
        let bytes = source.rows.len() * runs.row_words() * size_of::<i32>();
        let kernel = FastKernel::Prepare(Prepare { source, runs });
        let buffer = self.step(node.origin(), kernel, reads, bytes)?.0;
        Ok(*self.prepared.entry((a, runs)).or_insert(buffer))
    }

    pub(super) fn block_matmul(
        &mut self,
        group: Group<'_>,
        node: &Node,
        blocks: Blocks,
    ) -> Result<()> {
        let (graph, x, simd) = (self.graph, node.inputs(), self.simd);
        let ([columns, count], width) =
            ([0, 1].map(|axis| graph.shape(x[2])[axis]), codes::VECTORS * simd.lanes());
        let runs = Runs { blocks, count, has_zeros: x.len() > 3 };
        let mut reads = Reads(vec![self.prepared(node, x[0], runs)?]);
        let codes = Codes { blocks, columns, depth: count * blocks.size, width, are_zeros: false };
        let mut plane = |is_second: bool| {
            let plane = Scales { columns, blocks: count, width, is_second };
            let packing = Packing::Custom(encode(&Layout::Scales(plane))?);
            Result::Ok(reads.slot(self.weight(x[2], packing, plane.bytes())?))
        };
        let scales = [plane(false)?, plane(true)?];
        let mut packed = |value: Value, codes: Codes| {
            let buffer = match graph.info(value).dtype() {
                DType::U8 => self.weight(
                    value,
                    Packing::Custom(encode(&Layout::Codes(codes))?),
                    codes.bytes(),
                )?,
                _ => {
                    let describe = |start, dims: &[Dim]| {
                        Panels::new(simd, start, &[], &dims[1..], dims[0]).of_width(width)
                    };
                    self.packed(value, describe)?.0
                }
            };
            Result::Ok((reads.slot(buffer), graph.info(value).dtype() == DType::U8))
        };
        let right = packed(x[1], codes)?.0;
        let of_zeros = Codes {
            blocks: Blocks { by_depth: false, ..blocks },
            depth: count,
            are_zeros: true,
            ..codes
        };
        let zeros = x.get(3).map(|&zeros| packed(zeros, of_zeros)).transpose()?;
        let (info, order) = (graph.info(node.result()), row_major(graph.info(x[0]).rank()));
        let (rows, chain) =
            (info.elements() / columns, self.chain(group, &mut reads, &order, order.len() - 1)?);
        let gemm = BlockGemm { rows, runs, codes, right, scales, zeros, chain };
        self.finish(group, FastKernel::BlockGemm(gemm.into()), reads, &order)
    }

    /// A product of floats, whose tasks expand the codes that they need.
    pub(super) fn expanding_matmul(
        &mut self,
        group: Group<'_>,
        node: &Node,
        blocks: Blocks,
    ) -> Result<()> {
        let (graph, x) = (self.graph, node.inputs());
        let order = row_major(graph.info(x[0]).rank());
        let (rows, last) = (&order[..order.len() - 1], order.len() - 1);
        let a = self.arranged(x[0], &order, |view| row_stride(view, rows, last).is_some())?;
        let (stride, mut reads) =
            (row_stride(&a, rows, last).expect("it was arranged so"), Reads::default());
        let left =
            Left { slot: reads.slot(a.buffer), start: a.start, stride, rows: a.walk(rows).len() };
        let mut slot = |value: Value| Result::Ok(reads.slot(self.whole_buffer(value)?));
        let (right, scales) = (slot(x[1])?, slot(x[2])?);
        let zeros =
            x.get(3).map(|&it| Result::Ok((slot(it)?, graph.info(it).dtype() == DType::U8)));
        let codes =
            Expanding { blocks, count: graph.shape(x[2])[1], scales, zeros: zeros.transpose()? };
        let [depth, columns] =
            [x[0], node.result()].map(|it| Dim { len: graph.shape(it)[last], stride: 1 });
        let shape = Panels::new(self.simd, 0, &[], &[depth], columns).shape;
        let (chain, unpacked) =
            (self.chain(group, &mut reads, &order, last)?, Some(Unpacked::Codes(codes)));
        let gemm = Gemm { left, right, unpacked, halves: None, batches: 1, shape, chain };
        self.finish(group, FastKernel::Gemm(gemm), reads, &order)
    }

    pub(super) fn cached_attention(&mut self, node: &Node, how: Attending) -> Result<()> {
        let &[q, keys, values, starts, lengths, k, v, bias, sinks] = node.inputs() else {
            unreachable!("it obeys the shape rule")
        };
        let (graph, order, mut reads) = (self.graph, row_major(4), Reads::default());
        let [rows, all, tokens, depth] = [0, 1, 2, 3].map(|axis| graph.shape(q)[axis]);
        let (groups, width) = (graph.shape(v)[1], graph.shape(v)[3]);
        let panel = self.simd.tile_columns();
        let heads = Heads { rows, groups, each: all / groups, tokens, depth, width, panel };
        let has = |value: Value| graph.info(value).elements() > 0;

        let stride = |view: &View| row_stride(view, &[2], 3);
        let mut matrix = |value: Value| {
            let view = self.arranged(value, &order, |view| stride(view).is_some())?;
            let stride = stride(&view).expect("it was arranged so");
            Result::Ok((reads.matrix(&view, &order[..3], &[3]), stride))
        };
        let queries = matrix(q)?.0;
        let new = if has(k) { Some([matrix(k)?, matrix(v)?]) } else { None };
        let mut slot = |value: Value| Result::Ok(reads.slot(self.whole_buffer(value)?));
        let table = [0, 1].map(|axis| graph.shape(bias)[axis]);
        let attention = CachedAttention {
            how,
            heads,
            queries,
            cache: [slot(keys)?, slot(values)?],
            cache_type: graph.info(keys).dtype(),
            starts: slot(starts)?,
            lengths: slot(lengths)?,
            new,
            bias: if has(bias) { Some((slot(bias)?, table)) } else { None },
        };
        let cache = attention.cache.map(|slot| reads.0[slot]);
        let open = Vec::from_iter(cache.into_iter().filter(|id| self.is_input(*id)));
        let (kernel, bytes) = (
            FastKernel::CachedAttention(attention.into()),
            heads.partial_floats() * size_of::<f32>(),
        );
        let (partial, step) = self.step(node.origin(), kernel, reads, bytes)?;
        (step.sparse_reads, step.flops) = (open, graph.node_flops(node));

        let mut reads = Reads(vec![partial]);
        let sinks = if has(sinks) { Some(reads.slot(self.whole_buffer(sinks)?)) } else { None };
        let (merge, bytes) = (
            FastKernel::MergeParts(MergeParts { heads, sinks }),
            graph.info(node.result()).bytes(),
        );
        let buffer = self.step(node.origin(), merge, reads, bytes)?.0;
        self.views[node.result().index()] =
            Some(View::dense(buffer, graph.shape(node.result()), &[0, 2, 1, 3]));
        Ok(())
    }

    fn is_input(&self, buffer: BufferId) -> bool {
        matches!(self.lowered.buffers[buffer.0].place, Place::Input(_))
    }
}
