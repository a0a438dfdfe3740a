//! Lowers products of 8-bit integers, and the quantisation that feeds them.

use serigraph_core::DType;
use serigraph_device::BufferId;
use serigraph_device::lowering::{Dim, Source, View, row_major};
use serigraph_graph::{Graph, Node, Op, ReduceOp, Value};

use super::{Group, Lowering, Reads, Result, touches_nothing};
use crate::kernels::{
    Coding, Extremes, FastKernel, Floats, Grid, IntegerGemm, OneElement, Panels, Quantize,
};

fn is_8_bit(graph: &Graph, value: Value) -> bool {
    matches!(graph.info(value).dtype(), DType::I8 | DType::U8)
}

/// The shape of `value` before it was broadcast.
fn own_shape(graph: &Graph, value: Value) -> &[usize] {
    let node = graph.producer(value);
    graph.shape(if matches!(node.op(), Op::Broadcast(_)) { node.inputs()[0] } else { value })
}

pub(super) fn quantizes(graph: &Graph, node: &Node) -> bool {
    matches!(node.op(), Op::Cast(_))
        && is_8_bit(graph, node.result())
        && graph.info(node.inputs()[0]).dtype() == DType::F32
        && !touches_nothing(graph, node)
}

/// Whether a kernel takes this form of quantisation: it has one scale, and one zero point.
pub(super) fn has_one_grid(graph: &Graph, node: &Node) -> bool {
    let is_one = |shape: &[usize]| shape.iter().all(|&len| len == 1);
    let x = node.inputs();
    match node.op() {
        _ if touches_nothing(graph, node) => false,
        Op::Quantize => x[1..].iter().all(|&setting| is_one(own_shape(graph, setting))),
        _ => graph.info(x[0]).dtype() == DType::F32 && is_one(graph.shape(x[0])),
    }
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
        zeros: Option<&View>,
    ) -> Result<(BufferId, Panels)> {
        let (graph, simd) = (self.graph, self.simd);
        let (dtype, rank) = (graph.info(right).dtype(), graph.info(right).rank());
        let repeats =
            |dims: &[Dim]| dims[..rank - 2].iter().all(|dim| dim.len == 1 || dim.stride == 0);
        let describe = |start: usize, dims: &[Dim]| {
            // A matrix that is only repeated is packed once.
            let shared = repeats(dims) && zeros.is_none_or(|zeros| repeats(&zeros.dims));
            let batch = if shared { &[] } else { &dims[..rank - 2] };
            Panels::new(simd, start, batch, &[dims[rank - 2]], dims[rank - 1]).of_integers(dtype)
        };
        if self.constant_weights && self.sources[right.index()] == Source::Weight {
            return self.packed(right, describe);
        }
        let view = self.view(right)?;
        let panels = describe(view.start, &view.dims);
        let (kernel, reads) = (FastKernel::PackPanels(panels.clone()), Reads(vec![view.buffer]));
        Ok((self.step(graph.producer(right).origin(), kernel, reads, panels.bytes())?.0, panels))
    }

    /// Where zero points lie, unless they are all 0.
    fn zero_points(&mut self, zeros: Value) -> Result<Option<View>> {
        let are_idle = self.graph.splat(zeros).is_some_and(|number| !number.is_true());
        (!are_idle).then(|| self.view(zeros)).transpose()
    }

    pub(super) fn quantized_matmul(&mut self, group: Group<'_>, node: &Node) -> Result<()> {
        let (graph, [a, b, a_zero, b_zero]) =
            (self.graph, [0, 1, 2, 3].map(|at| node.inputs()[at]));
        let order = row_major(graph.info(a).rank());
        let last = order.len() - 1;
        let left = self.arranged(a, &order, |view| view.is_adjacent(&[last]))?;
        let (a_zero, b_zero) = (self.zero_points(a_zero)?, self.zero_points(b_zero)?);
        let ((right, panels), mut reads) =
            (self.packed_integers(b, b_zero.as_ref())?, Reads::default());
        let mut coding = |operand: Value, zeros: Option<View>| {
            let last = graph.info(operand).rank() - 1;
            let zeros = zeros.map(|view| reads.matrix(&view, &row_major(last), &[last]));
            Coding { signed: graph.info(operand).dtype().is_signed(), zeros }
        };
        let gives_integers = graph.info(group.result()).dtype() == DType::I32;
        let gemm = IntegerGemm {
            codings: [coding(a, a_zero), coding(b, b_zero)],
            left: reads.matrix(&left, &order[..last], &[last]),
            right: reads.slot(right),
            batches: panels.batches(),
            shape: panels.shape,
            chain: (!gives_integers)
                .then(|| self.chain(group, &mut reads, &order, last))
                .transpose()?,
        };
        self.finish(group, FastKernel::IntegerGemm(Box::new(gemm)), reads, &order)
    }

    /// All of `value`, and the order of its axes in memory.
    fn floats(&mut self, value: Value, reads: &mut Reads) -> Result<(Floats, Vec<usize>)> {
        let info = self.graph.info(value);
        let order = self.view(value)?.memory_order(row_major(info.rank()));
        let View { buffer, start, .. } = self.arranged(value, &order, |x| x.is_adjacent(&order))?;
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
        let grid = match *node.inputs() {
            [_, scale, zero] => Some(self.elements([scale, zero], &mut reads)?),
            _ => None,
        };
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
