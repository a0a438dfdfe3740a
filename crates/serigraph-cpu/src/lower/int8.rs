//! Lowers products and convolutions of 8-bit integers, and the quantisation that feeds them.

use serigraph_core::DType;
use serigraph_device::lowering::{Dim, Source, View, row_major};
use serigraph_device::{BufferId, Place};
use serigraph_graph::{Graph, Node, Op, ReduceOp, Value, Window};

use super::conv::sliding;
use super::{Group, Lowering, Reads, Result};
use crate::kernels::{
    Before, Coding, Extremes, FastKernel, Floats, Grid, IntegerGemm, IntegerRows, OneElement,
    Panels, Quantize,
};
use crate::matrix::Matrix;

/// The shape of `value` before it was broadcast.
fn own_shape(graph: &Graph, value: Value) -> &[usize] {
    let node = graph.producer(value);
    graph.shape(if matches!(node.op(), Op::Broadcast(_)) { node.inputs()[0] } else { value })
}

fn is_one(shape: &[usize]) -> bool {
    shape.iter().all(|&len| len == 1)
}

/// Whether `node` quantises by one scale and one zero point, which are not constants.
pub(super) fn has_computed_grid(graph: &Graph, node: &Node) -> bool {
    let grid = &node.inputs()[1..];
    grid.iter().all(|&setting| is_one(own_shape(graph, setting)))
        && grid.iter().any(|&setting| graph.splat(setting).is_none())
}

/// Whether the scale or the zero point that `node` makes is for one range of `float32`.
pub(super) fn has_one_range(graph: &Graph, node: &Node) -> bool {
    let least = graph.info(node.inputs()[0]);
    least.dtype() == DType::F32 && is_one(least.shape())
}

/// Whether `node` is the least or the greatest of a whole tensor.
pub(super) fn is_extreme(graph: &Graph, node: &Node) -> bool {
    matches!(node.op(), Op::Reduce { op: ReduceOp::Min | ReduceOp::Max, .. })
        && graph.info(node.result()).elements() == 1
}

impl Lowering<'_> {
    /// Packs a right-hand operand: once, if it is a constant weight, and else in each run.
    fn packed_integers(
        &mut self,
        right: Value,
        describe: impl Fn(usize, &[Dim]) -> Panels,
    ) -> Result<(BufferId, Panels)> {
        let (graph, simd) = (self.graph, self.simd);
        let describe = |start, dims: &[Dim]| {
            describe(start, dims).of_integers(simd, graph.info(right).dtype())
        };
        if self.constant_weights && self.sources[right.index()] == Source::Weight {
            return self.packed(right, describe);
        }
        let view = self.view(right)?;
        let panels = describe(view.start, &view.dims);
        Ok((self.pack_in_run(graph.producer(right).origin(), view.buffer, &panels)?, panels))
    }

    /// Where zero points lie, unless they are all 0.
    fn zero_points(&mut self, zeros: Value) -> Result<Option<View>> {
        let are_idle = self.graph.splat(zeros).is_some_and(|number| !number.is_true());
        (!are_idle).then(|| self.view(zeros)).transpose()
    }

    pub(super) fn quantized_matmul(&mut self, group: Group<'_>, node: &Node) -> Result<()> {
        let (simd, [a, b, a_zero, b_zero]) = (self.simd, [0, 1, 2, 3].map(|at| node.inputs()[at]));
        let (order, mut reads) = (row_major(self.graph.info(a).rank()), Reads::default());
        let last = order.len() - 1;
        let left = self.arranged(a, &order, |view| view.is_adjacent(&[last]))?;
        let left = IntegerRows::Matrix(reads.matrix(&left, &order[..last], &[last]));
        let zeros = [self.zero_points(a_zero)?, self.zero_points(b_zero)?];
        let repeats =
            |dims: &[Dim]| dims.iter().rev().skip(2).all(|dim| dim.len == 1 || dim.stride == 0);
        let right = self.packed_integers(b, |start, dims| {
            let (batch, &[rows, columns]) = dims.split_last_chunk().expect("it takes matrices");
            // A matrix that is only repeated is packed once.
            let shared =
                repeats(dims) && zeros[1].as_ref().is_none_or(|zeros| repeats(&zeros.dims));
            Panels::new(simd, start, if shared { &[] } else { batch }, &[rows], columns)
        })?;
        let zeros = zeros.map(|view| {
            let last = view.as_ref()?.dims.len() - 1;
            Some(reads.matrix(&view?, &row_major(last), &[last]))
        });
        self.integer_gemm(group, (left, right), zeros, reads, &order)
    }

    /// It has one group. Like a convolution of floats, it leaves its channels innermost.
    pub(super) fn quantized_conv(
        &mut self,
        group: Group<'_>,
        node: &Node,
        windows: &[Window],
    ) -> Result<()> {
        let (simd, [x, w, x_zero, w_zero]) = (self.simd, [0, 1, 2, 3].map(|at| node.inputs()[at]));
        let ((x, order), mut reads) = (self.image(x)?, Reads::default());
        let sliding = sliding(&x, windows, self.graph.shape(node.result()), &mut reads);
        let left = match &sliding.axes[..] {
            axes if axes.iter().all(|axis| axis.window == Window::of_size(1)) => {
                IntegerRows::Matrix(reads.matrix(&x, &order[..order.len() - 1], &[1]))
            }
            _ => IntegerRows::Windows(sliding),
        };
        let right = self.packed_integers(w, |start, dims| {
            Panels::new(simd, start, &[], &[&dims[2..], &dims[1..2]].concat(), dims[0])
        })?;
        let zeros = [self.zero_points(x_zero)?, self.zero_points(w_zero)?];
        let zeros = zeros.map(|view| Some(reads.matrix(&view?, &[], &[0])));
        self.integer_gemm(group, (left, right), zeros, reads, &order)
    }

    fn integer_gemm(
        &mut self,
        group: Group<'_>,
        (left, (right, panels)): (IntegerRows, (BufferId, Panels)),
        mut zeros: [Option<Matrix>; 2],
        mut reads: Reads,
        order: &[usize],
    ) -> Result<()> {
        let (graph, node) = (self.graph, group.anchor.unwrap_or(group.nodes[0]));
        let coding = |at: usize| Coding {
            signed: graph.info(node.inputs()[at]).dtype().is_signed(),
            zeros: zeros[at].take(),
        };
        let gives_integers =
            group.nodes.len() == 1 && graph.info(node.result()).dtype() == DType::I32;
        let chain = (!gives_integers)
            .then(|| self.chain(group, &mut reads, order, order.len() - 1))
            .transpose()?;
        let place = |slot: usize| &self.lowered.buffers[reads.0[slot].0].place;
        let is_stored = |slot| matches!(place(slot), Place::Weight(_) | Place::Constant(_));
        let chain = chain.map(|chain| chain.of_integers(is_stored));
        let bias = node.inputs().get(4).map(|&bias| self.view(bias)).transpose()?;
        let gemm = IntegerGemm {
            bias: bias.map(|view| reads.matrix(&view, &[], &[0])),
            codings: [0, 1].map(coding),
            left,
            right: reads.slot(right),
            batches: panels.batches(),
            shape: panels.shape,
            chain,
        };
        if matches!(node.op(), Op::QuantizedConv { .. }) {
            return self.finish_conv(
                group,
                Vec::new(),
                Before::Integers(gemm.into()),
                reads,
                order,
            );
        }
        self.finish(group, FastKernel::IntegerGemm(gemm.into()), reads, order)
    }

    /// All of `value`, and the order of its axes in memory.
    fn floats(&mut self, value: Value, reads: &mut Reads) -> Result<(Floats, Vec<usize>)> {
        let (info, (View { buffer, start, .. }, order)) =
            (self.graph.info(value), self.compact(value)?);
        Ok((Floats { slot: reads.slot(buffer), range: start..start + info.elements() }, order))
    }

    /// The first element of each of `values`.
    fn elements(&mut self, values: [Value; 2], reads: &mut Reads) -> Result<[OneElement; 2]> {
        let views = [self.view(values[0])?, self.view(values[1])?];
        Ok(views.map(|view| OneElement { slot: reads.slot(view.buffer), at: view.start }))
    }

    /// One step finds both the scale and the zero point of a range.
    pub(super) fn grid(&mut self, node: &Node) -> Result<()> {
        let ends = [node.inputs()[0], node.inputs()[1]];
        let buffer = match self.grids.get(&ends) {
            Some(&buffer) => buffer,
            None => {
                let mut reads = Reads::default();
                let kernel = FastKernel::Grid(Grid(self.elements(ends, &mut reads)?));
                let buffer = self.step(node.origin(), kernel, reads, Grid::BYTES)?.0;
                *self.grids.entry(ends).or_insert(buffer)
            }
        };
        let start = if *node.op() == Op::QuantizationZero { Grid::ZERO_POINT } else { 0 };
        self.define_element(node.result(), buffer, start);
        Ok(())
    }

    fn define_element(&mut self, value: Value, buffer: BufferId, start: usize) {
        let shape = self.graph.shape(value);
        let view = View::dense(buffer, shape, &row_major(shape.len()));
        self.views[value.index()] = Some(View { start, ..view });
    }

    pub(super) fn quantize(&mut self, node: &Node) -> Result<()> {
        let mut reads = Reads::default();
        let (source, order) = self.floats(node.inputs()[0], &mut reads)?;
        let grid = self.elements([node.inputs()[1], node.inputs()[2]], &mut reads)?;
        let signed = self.graph.info(node.result()).dtype().is_signed();
        let kernel = FastKernel::Quantize(Quantize { source, grid, signed });
        self.finish(Group::of(&node), kernel, reads, &order)
    }

    /// One step finds both ends of a tensor's range, for whichever nodes want them.
    pub(super) fn extreme(&mut self, node: &Node, op: ReduceOp) -> Result<()> {
        let (graph, x) = (self.graph, node.inputs()[0]);
        let buffer = match self.extremes.get(&x) {
            Some(&buffer) => buffer,
            None => {
                let mut reads = Reads::default();
                let kernel = FastKernel::Extremes(Extremes(self.floats(x, &mut reads)?.0));
                let (buffer, step) =
                    self.step(node.origin(), kernel, reads, size_of::<[f32; 2]>())?;
                step.flops = graph.node_flops(node).saturating_mul(2);
                *self.extremes.entry(x).or_insert(buffer)
            }
        };
        self.define_element(node.result(), buffer, usize::from(op == ReduceOp::Max));
        Ok(())
    }
}
