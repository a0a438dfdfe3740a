//! Turns a graph into steps: chooses each node's kernel and the layout of its result.

mod attention_gradient;
mod backward;
mod chain;
mod concat;
mod conv;
mod draw;
mod forms;
mod int8;
mod lines;
mod loops;
mod moves;
mod products;
mod sort;
#[cfg(test)]
mod tests;

use foldhash::HashMap;
use serde::Serialize;
use serigraph_core::{DType, TensorInfo};
use serigraph_device::lowering::{
    Source, View, computed_from, row_major, sources, weights_are_constant,
};
use serigraph_device::{BackendError, BufferId, Kernel, Lowered, Packing, Place, Step, WeightSpec};
use serigraph_graph::passes::{Fusion, fusion_groups, integer_products};
use serigraph_graph::{Graph, Node, Op, Origin, Value};

use crate::kernels::{Copy, FastKernel, Pieces, Simd};
use crate::matrix::Matrix;

type Result<T> = std::result::Result<T, BackendError>;

/// Longer chains gain nothing, and their registers would leave the first-level cache.
const LONGEST_CHAIN: usize = 24;

pub(crate) fn lower(
    graph: &Graph,
    simd: Simd,
    constant_weights: bool,
    allows_winograd: bool,
) -> Result<Lowered> {
    let graph = forms::with_kernels(graph)?;
    let graph = &*integer_products(&graph)?;
    let constant_weights = weights_are_constant(graph, constant_weights);
    let sources = sources(graph, constant_weights);
    let computed = computed_from(graph, &sources, |node| Some(draw::drawn(graph, node)?.2));
    let runs =
        |node: &Node| computed[node.result().index()] && !matches!(node.op(), Op::Input { .. });
    let is_attention_gradient =
        |node: &&Node| matches!(node.op(), Op::AttentionGradient { .. }) && runs(node);
    let views = vec![None; graph.value_count()];
    let (sole_readers, lowered) = (graph.sole_readers(), Lowered::new());
    let mut lowering = Lowering {
        graph,
        simd,
        constant_weights,
        sources,
        sole_readers,
        exact: conv::exact_values(graph, allows_winograd),
        views,
        copied_from: Vec::new(),
        weights: HashMap::default(),
        extremes: HashMap::default(),
        grids: HashMap::default(),
        attention_gradients: graph.nodes().iter().filter(is_attention_gradient).collect(),
        lowered,
    };
    for (position, &(_, input)) in graph.inputs().iter().enumerate() {
        let buffer = lowering.lowered.add_buffer(Place::Input(position), graph.info(input).bytes());
        lowering.define_dense(input, buffer);
    }
    let role = |node: &Node| if runs(node) { role(graph, node) } else { Fusion::Alone };
    let mut roles = vec![Fusion::Alone; graph.value_count()];
    graph.nodes().iter().for_each(|node| roles[node.result().index()] = role(node));
    let role = |node: &Node| roles[node.result().index()];
    for nodes in fusion_groups(graph, LONGEST_CHAIN, role) {
        let root = nodes[nodes.len() - 1];
        let anchor = nodes.iter().copied().find(|node| role(node) == Fusion::Anchor);
        match role(root) {
            _ if !runs(root) => {}
            Fusion::Alone => lowering.alone(root)?,
            _ => lowering.fused(Group { nodes: &nodes, anchor })?,
        }
    }
    let values = graph.nodes().iter().map(Node::result);
    let held =
        values.filter_map(|value| Some((value, lowering.views[value.index()].as_ref()?.buffer)));
    lowering.lowered.name_activations(graph, held.chain(lowering.copied_from.drain(..)));
    for (position, output) in graph.outputs().iter().enumerate() {
        let buffer = lowering.whole_buffer(output.value)?;
        lowering.lowered.add_output(graph, output.value, position, buffer);
    }
    Ok(lowering.lowered)
}

fn touches_nothing(graph: &Graph, node: &Node) -> bool {
    node.results()
        .chain(node.inputs().iter().copied())
        .any(|value| graph.info(value).elements() == 0)
}

fn is_fast(graph: &Graph, node: &Node) -> bool {
    graph.info(node.result()).dtype() == DType::F32 && !touches_nothing(graph, node)
}

fn role(graph: &Graph, node: &Node) -> Fusion {
    match node.op() {
        _ if touches_nothing(graph, node) => Fusion::Alone,
        _ if chain::can_compute(graph, node) => Fusion::Member,
        Op::QuantizedMatMul(_) => Fusion::Anchor,
        Op::MatMul | Op::Conv { .. } | Op::Softmax { .. } | Op::Normalize { .. }
            if is_fast(graph, node) =>
        {
            Fusion::Anchor
        }
        _ => Fusion::Alone,
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| BackendError::Mismatch(error.to_string()))
}

/// Nodes that run as one step, in order. All but the anchor are elementwise.
#[derive(Clone, Copy)]
struct Group<'a> {
    nodes: &'a [&'a Node],
    anchor: Option<&'a Node>,
}

impl<'a> Group<'a> {
    fn of(node: &'a &'a Node) -> Self {
        Self { nodes: std::slice::from_ref(node), anchor: Some(node) }
    }

    fn result(self) -> Value {
        self.nodes[self.nodes.len() - 1].result()
    }
}

/// The buffers that a step reads, gathered while its kernel is described.
#[derive(Default)]
struct Reads(Vec<BufferId>);

impl Reads {
    fn slot(&mut self, buffer: BufferId) -> usize {
        self.0.iter().position(|&known| known == buffer).unwrap_or_else(|| {
            self.0.push(buffer);
            self.0.len() - 1
        })
    }

    /// `view` as a matrix. Its `columns` must walk as one axis.
    fn matrix(&mut self, view: &View, rows: &[usize], columns: &[usize]) -> Matrix {
        let columns = view.walk(columns).single().expect("the caller chose columns that merge");
        Matrix { slot: self.slot(view.buffer), start: view.start, rows: view.walk(rows), columns }
    }
}

/// How many of the leading axes of `order` must be rows, for the rest to be one axis of every view.
fn row_axes(views: &[View], order: &[usize]) -> usize {
    let merges =
        |&rows: &usize| views.iter().all(|view| view.walk(&order[rows..]).single().is_some());
    (0..order.len()).find(merges).unwrap_or(0)
}

struct Lowering<'g> {
    graph: &'g Graph,
    simd: Simd,
    constant_weights: bool,
    sources: Vec<Source>,
    sole_readers: Vec<Option<&'g Node>>,
    exact: Vec<bool>,
    /// Where each value is, once it has been computed or, for a weight, asked for.
    views: Vec<Option<View>>,
    /// Where values lay before a copy took their place.
    copied_from: Vec<(Value, BufferId)>,
    /// One buffer serves all the readers of a weight.
    weights: HashMap<WeightSpec, BufferId>,
    /// The buffer that holds a value's least and greatest elements.
    extremes: HashMap<Value, BufferId>,
    /// The buffer that holds the scale and the zero point of a range.
    grids: HashMap<[Value; 2], BufferId>,
    /// The attention gradients that a run needs.
    attention_gradients: Vec<&'g Node>,
    lowered: Lowered,
}

impl Lowering<'_> {
    fn define_dense(&mut self, value: Value, buffer: BufferId) -> View {
        let shape = self.graph.shape(value);
        self.views[value.index()]
            .insert(View::dense(buffer, shape, &row_major(shape.len())))
            .clone()
    }

    fn weight(&mut self, value: Value, packing: Packing, bytes: usize) -> Result<BufferId> {
        let known = self.weights.entry(WeightSpec::new(self.graph, value, packing, bytes)?);
        Ok(*known.or_insert_with_key(|spec| self.lowered.add_weight(spec.clone())))
    }

    fn view(&mut self, value: Value) -> Result<View> {
        if let Some(view) = &self.views[value.index()] {
            return Ok(view.clone());
        }
        let buffer = self.weight(value, Packing::Dense, self.graph.info(value).bytes())?;
        Ok(self.define_dense(value, buffer))
    }

    /// Adds a step, and the arena buffer of `bytes` bytes that it fills.
    fn step(
        &mut self,
        origin: &Origin,
        kernel: FastKernel,
        reads: Reads,
        bytes: usize,
    ) -> Result<(BufferId, &mut Step)> {
        let buffer = self.lowered.add_buffer(Place::Arena, bytes);
        let encoded = Kernel::Custom(encode(&(self.simd.backend_name(), &kernel))?);
        let mut step = Step::new(origin.clone(), encoded, reads.0, buffer);
        for (slot, &read) in step.reads.iter().enumerate() {
            if self.lowered.buffers[read.0].bytes == bytes && kernel.can_overwrite(slot) {
                step.may_overwrite.push(read);
            }
        }
        step.scratch_bytes = kernel.scratch_floats(self.simd).saturating_mul(size_of::<f32>());
        if let Some(Pieces { slot, bytes }) = kernel.pieces(self.simd)
            && matches!(self.lowered.buffers[step.reads[slot].0].place, Place::Weight(_))
        {
            step.sparse_reads.push(step.reads[slot]);
            step.piece_bytes = bytes;
        }
        self.lowered.steps.push(step);
        let last = self.lowered.steps.len() - 1;
        Ok((buffer, &mut self.lowered.steps[last]))
    }

    /// Adds the step that computes `group`, leaving its result dense with its axes in `order`.
    fn finish(
        &mut self,
        group: Group<'_>,
        kernel: FastKernel,
        reads: Reads,
        order: &[usize],
    ) -> Result<()> {
        let (graph, result) = (self.graph, group.result());
        let origin = group.anchor.unwrap_or(graph.producer(result)).origin();
        let (buffer, step) = self.step(origin, kernel, reads, graph.info(result).bytes())?;
        group.nodes.iter().for_each(|node| step.fuse(node));
        step.flops =
            group.nodes.iter().fold(0, |sum, node| sum.saturating_add(graph.node_flops(node)));
        self.views[result.index()] = Some(View::dense(buffer, graph.shape(result), order));
        Ok(())
    }

    /// `value` as it lies if that `suits` the kernel, or else a copy with its axes in `order`.
    fn arranged(
        &mut self,
        value: Value,
        order: &[usize],
        suits: impl Fn(&View) -> bool,
    ) -> Result<View> {
        let (view, info) = (self.view(value)?, self.graph.info(value));
        if suits(&view) {
            return Ok(view);
        }
        // What is only repeated is copied once, if the kernel can repeat the copy.
        let repeat = Op::Broadcast(info.shape().to_vec());
        let copied = |buffer, source: &View| {
            let shape = Vec::from_iter(source.dims.iter().map(|dim| dim.len));
            View::dense(buffer, &shape, order).apply(&repeat).expect("a broadcast is a view")
        };
        let mut once = view.clone();
        for &axis in order.iter().rev().skip(1).filter(|&&axis| view.dims[axis].stride == 0) {
            once.dims[axis].len = 1;
        }
        let source = if suits(&copied(view.buffer, &once)) { &once } else { &view };
        let (rows, columns) = order.split_at(row_axes(std::slice::from_ref(source), order));
        let mut reads = Reads::default();
        let parts = vec![reads.matrix(source, rows, columns)];
        let element_size = info.dtype().size();
        let bytes = source.walk(order).len() * element_size;
        let copy = FastKernel::Copy(Copy { parts, blocks: 1, element_size });
        let (buffer, _) = self.step(self.graph.producer(value).origin(), copy, reads, bytes)?;
        // Later readers take the copy too, unless the original is the smaller.
        if !view.repeats() {
            self.copied_from.push((value, view.buffer));
            self.views[value.index()] = Some(copied(buffer, source));
        }
        Ok(copied(buffer, source))
    }

    /// A buffer that is exactly `value`, in row-major order.
    fn whole_buffer(&mut self, value: Value) -> Result<BufferId> {
        let info = self.graph.info(value);
        if info.elements() == 0 {
            return Ok(self.lowered.add_buffer(Place::Arena, 0));
        }
        let buffer = self.view(value)?.buffer;
        let (all, fills) =
            (row_major(info.rank()), self.lowered.buffers[buffer.0].bytes == info.bytes());
        Ok(self.arranged(value, &all, |view| fills && view.is_adjacent(&all))?.buffer)
    }

    fn fused(&mut self, group: Group<'_>) -> Result<()> {
        let Some(anchor) = group.anchor else { return self.map(group) };
        match anchor.op() {
            Op::QuantizedMatMul(_) => self.quantized_matmul(group, anchor),
            Op::MatMul => self.matmul(group, anchor),
            Op::Conv { windows, groups } => self.conv(group, anchor, windows, *groups),
            _ => self.lines(group, anchor),
        }
    }

    fn alone(&mut self, node: &Node) -> Result<()> {
        let (result, info) = (node.result(), self.graph.info(node.result()));
        let fast = is_fast(self.graph, node);
        match node.op() {
            Op::Constant(tensor) => {
                let buffer = self.lowered.add_buffer(Place::Constant(tensor.clone()), info.bytes());
                self.define_dense(result, buffer);
            }
            // Nothing reads an empty tensor but through `whole_buffer`.
            _ if info.elements() == 0 => {}
            op if op.is_view() => self.as_view(node)?,
            &Op::Gather { axis } if fast => self.gather(node, axis)?,
            &Op::Concat { axis } => self.concat(node, axis)?,
            Op::Pad(paddings) if !touches_nothing(self.graph, node) => self.pad(node, paddings)?,
            &Op::Sort { axis, descending } => self.sort(node, axis, descending)?,
            Op::Random { .. } => self.draw(node)?,
            &Op::Cast(narrow @ (DType::F16 | DType::BF16)) => self.narrow(node, narrow)?,
            &Op::Iota { axis, .. } => self.iota(node, axis)?,
            Op::Attention { scale, guarded } if fast => self.attention(node, scale.0, *guarded)?,
            Op::Quantize => self.quantize(node)?,
            Op::QuantizationScale | Op::QuantizationZero => self.grid(node)?,
            _ if int8::quantizes(self.graph, node) => self.quantize(node)?,
            Op::Reduce { op, .. } if fast && int8::is_extreme(self.graph, node) => {
                self.extreme(node, *op)?
            }
            Op::Reduce { op, axes } if fast => self.reduce(node, *op, axes)?,
            Op::WindowReduce { op, windows } if fast => self.pool(node, *op, windows)?,
            Op::AttentionGradient { scale, guarded, .. } => {
                self.attention_gradient(node, scale.0, *guarded)?
            }
            Op::FilterGradient { windows, groups } => {
                self.filter_gradient(node, windows, *groups)?
            }
            Op::MaxPoolGradient { windows } => self.max_pool_gradient(node, windows)?,
            Op::Recurrent { cell, reversed } => self.recurrent(node, *cell, reversed)?,
            &Op::TreeEnsemble { op, depth, .. } => self.trees(node, op, depth)?,
            op if op.is_elementwise() => self.typed(node)?,
            _ => self.plain(node)?,
        }
        Ok(())
    }

    /// Counts along one line, and repeats it by strides.
    fn iota(&mut self, node: &Node, axis: usize) -> Result<()> {
        let info = self.graph.info(node.result());
        let mut line = vec![1; info.rank()];
        line[axis] = info.shape()[axis];
        let line =
            TensorInfo::new(info.dtype(), line).map_err(serigraph_graph::GraphError::from)?;
        let buffer = self.lowered.add_buffer(Place::Arena, line.bytes());
        let view = View::dense(buffer, line.shape(), &row_major(info.rank()));
        self.views[node.result().index()] = view.apply(&Op::Broadcast(info.shape().to_vec()));
        let kernel = Kernel::Primitive(Op::Iota { info: line, axis }, Vec::new());
        self.lowered.steps.push(Step::new(node.origin().clone(), kernel, Vec::new(), buffer));
        Ok(())
    }

    /// Leaves `node` to the reference evaluator.
    fn plain(&mut self, node: &Node) -> Result<()> {
        let mut reads = Vec::new();
        for &input in node.inputs() {
            // The evaluator reads any address, so an embedding table stays in its file.
            reads.push(match self.graph.producer(input).op() {
                Op::Parameter { info, .. } if self.views[input.index()].is_none() => {
                    self.weight(input, Packing::Unaligned, info.bytes())?
                }
                _ => self.whole_buffer(input)?,
            });
        }
        let buffer = self.lowered.add_buffer(Place::Arena, self.graph.info(node.result()).bytes());
        let mut step = Step::primitive(self.graph, node, reads, buffer);
        if let [first, others @ ..] = &step.reads[..]
            && !others.contains(first)
        {
            match node.op() {
                Op::Gather { .. } => step.sparse_reads.push(*first),
                Op::Scatter { .. } | Op::DynamicUpdate { .. } => step.may_overwrite.push(*first),
                _ => {}
            }
        }
        self.lowered.steps.push(step);
        self.define_dense(node.result(), buffer);
        Ok(())
    }
}
