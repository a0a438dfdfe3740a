//! Lowers products of 8-bit integers, and the quantisation that feeds them.

use serigraph_core::DType;
use serigraph_device::BufferId;
use serigraph_device::lowering::{Dim, Source, View, row_major};
use serigraph_graph::{BinaryOp, Graph, Node, Op, ReduceOp, UnaryOp, Value};

use super::{Group, Lowering, Reads, Result, touches_nothing};
use crate::kernels::{Coding, Extremes, FastKernel, Floats, IntegerGemm, Panels, Quantize};

fn is_8_bit(graph: &Graph, value: Value) -> bool {
    matches!(graph.info(value).dtype(), DType::I8 | DType::U8)
}

fn operands<const N: usize>(graph: &Graph, value: Value, op: Op) -> Option<[Value; N]> {
    let node = graph.producer(value);
    node.inputs().try_into().ok().filter(|_| *node.op() == op)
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

/// `[x, scale, zero]`, if `cast` quantises `round(x / scale) + zero` with one scale and one zero
/// point. The clamp between them is idle, since a cast saturates.
fn on_a_grid(graph: &Graph, cast: &Node) -> Option<[Value; 3]> {
    let lowest = if graph.info(cast.result()).dtype().is_signed() { -128.0 } else { 0.0 };
    let binary = |value, op| {
        let is_here = graph.producer(value).origin().placement == cast.origin().placement;
        operands::<2>(graph, value, Op::Binary(op)).filter(|_| is_here)
    };
    let unclamped = |value, op, limit: f64| {
        let [x, bound] = binary(value, op)?;
        (graph.splat(bound)?.to_f64() == limit).then_some(x)
    };
    let clamped = *cast.inputs().first().filter(|_| quantizes(graph, cast))?;
    let sum = unclamped(unclamped(clamped, BinaryOp::Min, lowest + 255.0)?, BinaryOp::Max, lowest)?;
    let [steps, zero] = binary(sum, BinaryOp::Add)?;
    let [quotient] = operands(graph, steps, Op::Unary(UnaryOp::Round))?;
    let [x, scale] = binary(quotient, BinaryOp::Div)?;
    let is_one = |value| own_shape(graph, value).iter().all(|&len| len == 1);
    (is_one(scale) && is_one(zero)).then_some([x, scale, zero])
}

/// What `node`'s step reads, if it also does the work that makes its operand.
pub(super) fn reads(graph: &Graph, node: &Node) -> Option<Vec<Value>> {
    on_a_grid(graph, node).map(Vec::from)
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

    pub(super) fn quantize(&mut self, node: &Node) -> Result<()> {
        let (grid, mut reads) = (on_a_grid(self.graph, node), Reads::default());
        let (source, order) =
            self.floats(grid.map_or(node.inputs()[0], |[x, ..]| x), &mut reads)?;
        let mut one = |value| -> Result<Floats> {
            let View { buffer, start, .. } = self.view(value)?;
            Ok(Floats { slot: reads.slot(buffer), range: start..start + 1 })
        };
        let grid = match grid {
            Some([_, scale, zero]) => Some([one(scale)?, one(zero)?]),
            None => None,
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
        let shape = graph.shape(node.result());
        let view = View::dense(buffer, shape, &row_major(shape.len()));
        self.views[node.result().index()] =
            Some(View { start: usize::from(op == ReduceOp::Max), ..view });
        Ok(())
    }
}
