//! Turns a graph into steps: chooses each node's kernel and the layout of its result.

mod attention_gradient;
mod backward;
mod chain;
mod concat;
mod conv;
mod decoding;
mod draw;
mod forms;
mod formula;
mod indexed;
mod int8;
mod lines;
mod loops;
mod masks;
mod moves;
mod products;
mod roles;
mod sort;
mod tables;
#[cfg(test)]
mod tests;
mod typed;
mod weighted;

use foldhash::HashMap;
use serde::Serialize;
use serigraph_core::{DType, Scalar};
use serigraph_device::lowering::{
    Dim, Source, View, computed_from, row_major, sources, weights_are_constant,
};
use serigraph_device::{BackendError, BufferId, Kernel, Lowered, Packing, Place, Step, WeightSpec};
use serigraph_graph::passes::from_inputs;
use serigraph_graph::passes::{Fusion, fusion_groups_keeping, integer_products, quantized_moves};
use serigraph_graph::reference::identity;
use serigraph_graph::{Graph, Node, Op, Origin, Value};

use self::formula::Formula;
use self::masks::Masks;
use self::roles::Ranges;
use self::weighted::Weighted;
use crate::kernels::{Copy, FastKernel, Pieces, Runs, Simd};
use crate::matrix::Matrix;
use crate::strided::Strided;

type Result<T> = std::result::Result<T, BackendError>;

/// Longer chains gain nothing, and their registers would leave the first-level cache.
const LONGEST_CHAIN: usize = 48;

pub(crate) fn lower(
    graph: &Graph,
    simd: Simd,
    constant_weights: bool,
    allows_winograd: bool,
) -> Result<Lowered> {
    let constant_weights = weights_are_constant(graph, constant_weights);
    let graph = forms::with_kernels(graph, constant_weights)?;
    let graph = quantized_moves(&graph)?;
    let graph = &*integer_products(&graph)?;
    let sources = sources(graph, constant_weights);
    let ranges = Ranges::new(graph);
    let masks = Masks { graph, ranges: &ranges, sources: &sources };
    let is_stored =
        Vec::from_iter(from_inputs(graph).iter().map(|varies| constant_weights && !varies));
    let reads = |node: &Node| {
        if forms::packs_blocks(node, &|x| is_stored[x.index()]) {
            return Some(node.inputs()[..1].to_vec());
        }
        if let Some(bytes) = typed::summed_bytes(graph, node) {
            return Some(vec![bytes]);
        }
        let weighted = || Some(Weighted::of(graph, &sources, node)?.reads());
        masks.reads(node).or_else(|| Some(draw::drawn(graph, node)?.2)).or_else(weighted)
    };
    let computed = computed_from(graph, &sources, reads);
    let runs =
        |node: &Node| computed[node.result().index()] && !matches!(node.op(), Op::Input { .. });
    let mut kept = tables::table_ends(graph);
    kept.extend(graph.nodes().iter().filter(|node| runs(node)).filter_map(reads).flatten());
    let is_attention_gradient =
        |node: &&Node| matches!(node.op(), Op::AttentionGradient { .. }) && runs(node);
    let roles = roles::roles(&ranges, runs);
    let views = vec![None; graph.value_count()];
    let (sole_readers, lowered) = (graph.sole_readers(), Lowered::new());
    let mut lowering = Lowering {
        graph,
        simd,
        constant_weights,
        is_stored,
        sources,
        ranges,
        sole_readers,
        exact: conv::exact_values(graph, allows_winograd),
        views,
        copied_from: Vec::new(),
        weights: HashMap::default(),
        extremes: HashMap::default(),
        grids: HashMap::default(),
        streamed: HashMap::default(),
        prepared: HashMap::default(),
        attention_gradients: graph.nodes().iter().filter(is_attention_gradient).collect(),
        lowered,
    };
    for (position, &(_, input)) in graph.inputs().iter().enumerate() {
        let buffer = lowering.lowered.add_buffer(Place::Input(position), graph.info(input).bytes());
        lowering.define_dense(input, buffer);
    }
    let role = |node: &Node| roles[node.result().index()];
    for nodes in fusion_groups_keeping(graph, LONGEST_CHAIN, role, kept) {
        let root = nodes[nodes.len() - 1];
        let anchor = nodes.iter().copied().find(|node| role(node) == Fusion::Anchor);
        match role(root) {
            _ if !runs(root) => {}
            Fusion::Alone => lowering.alone(root)?,
            Fusion::Apart => lowering.typed(Group { nodes: &nodes, anchor })?,
            _ => lowering.fused(Group { nodes: &nodes, anchor })?,
        }
    }
    let values = graph.nodes().iter().map(Node::result);
    let held =
        values.filter_map(|value| Some((value, lowering.views[value.index()].as_ref()?.buffer)));
    lowering.lowered.name_activations(graph, held.chain(lowering.copied_from.drain(..)));
    for (position, output) in graph.outputs().iter().enumerate() {
        lowering.output(output.value, position)?;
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

    fn strided(&mut self, view: &View, order: &[usize]) -> Strided {
        Strided { slot: self.slot(view.buffer), start: view.start, walk: view.walk(order) }
    }

    /// `view` as a matrix. Its `columns` must walk as one axis.
    fn matrix(&mut self, view: &View, rows: &[usize], columns: &[usize]) -> Matrix {
        let columns = view.walk(columns).single().expect("the caller chose columns that merge");
        Matrix { slot: self.slot(view.buffer), start: view.start, rows: view.walk(rows), columns }
    }
}

/// How many of the leading axes of `order` must be rows, for the rest to be one axis of every view.
fn row_axes<'v>(views: impl IntoIterator<Item = &'v View> + Clone, order: &[usize]) -> usize {
    let merges = |&rows: &usize| {
        views.clone().into_iter().all(|view| view.walk(&order[rows..]).single().is_some())
    };
    (0..order.len()).find(merges).unwrap_or(0)
}

struct Lowering<'g> {
    graph: &'g Graph,
    simd: Simd,
    constant_weights: bool,
    /// For each value, whether it can be made when the weights are packed.
    is_stored: Vec<bool>,
    sources: Vec<Source>,
    ranges: Ranges<'g>,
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
    streamed: HashMap<Value, conv::Streamed<'g>>,
    /// The buffer that holds a value's rows as a product with blocks takes them.
    prepared: HashMap<(Value, Runs), BufferId>,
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
        if let Op::Iota { info, .. } = self.graph.producer(value).op() {
            let view = self.iota(value, info.dtype())?;
            return Ok(self.views[value.index()].insert(view).clone());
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
        self.finish_as(group, kernel, reads, self.graph.shape(group.result()), order)
    }

    /// The same, for a kernel that fills only `shape`, which repeats to make the result.
    fn finish_as(
        &mut self,
        group: Group<'_>,
        kernel: FastKernel,
        reads: Reads,
        shape: &[usize],
        order: &[usize],
    ) -> Result<()> {
        let (graph, result) = (self.graph, group.result());
        let origin = group.anchor.unwrap_or(graph.producer(result)).origin();
        let bytes = shape.iter().product::<usize>() * graph.info(result).dtype().size();
        let (buffer, step) = self.step(origin, kernel, reads, bytes)?;
        group.nodes.iter().for_each(|node| step.fuse(node));
        step.flops =
            group.nodes.iter().fold(0, |sum, node| sum.saturating_add(graph.node_flops(node)));
        let mut view = View::dense(buffer, shape, order);
        for (dim, &len) in
            view.dims.iter_mut().zip(graph.shape(result)).filter(|(dim, len)| dim.len != **len)
        {
            *dim = Dim { len, stride: 0 };
        }
        self.views[result.index()] = Some(view);
        Ok(())
    }

    /// Copies `source` for `node`, with its axes in `order`.
    fn copy(
        &mut self,
        node: &Node,
        source: &View,
        order: &[usize],
        dtype: DType,
    ) -> Result<BufferId> {
        let (rows, columns) = order.split_at(row_axes([source], order));
        let mut reads = Reads::default();
        let parts = vec![reads.matrix(source, rows, columns)];
        let copy = FastKernel::Copy(Copy { parts, blocks: 1, element_size: dtype.size() });
        Ok(self.step(node.origin(), copy, reads, source.walk(order).len() * dtype.size())?.0)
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
        let buffer = self.copy(self.graph.producer(value), source, order, info.dtype())?;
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

    /// Makes the step that computes `value` write the output at `position`, or else copies it there.
    fn output(&mut self, value: Value, position: usize) -> Result<()> {
        let (mut buffer, info) = (self.whole_buffer(value)?, self.graph.info(value));
        if self.lowered.buffers[buffer.0].place != Place::Arena {
            let mut reads = Reads::default();
            let parts =
                vec![reads.matrix(&View::dense(buffer, &[info.elements()], &[0]), &[], &[0])];
            let copy =
                FastKernel::Copy(Copy { parts, blocks: 1, element_size: info.dtype().size() });
            buffer = self.step(self.graph.producer(value).origin(), copy, reads, info.bytes())?.0;
        }
        self.lowered.add_output(self.graph, value, position, buffer);
        Ok(())
    }

    fn fused(&mut self, group: Group<'_>) -> Result<()> {
        let Some(anchor) = group.anchor else { return self.map(group, Formula::default(), None) };
        match anchor.op() {
            Op::QuantizedMatMul(_) => self.quantized_matmul(group, anchor),
            Op::QuantizedConv { windows, .. } => self.quantized_conv(group, anchor, windows),
            Op::MatMul => self.matmul(group, anchor),
            Op::BlockMatMul(blocks)
                if forms::packs_blocks(anchor, &|x| self.is_stored[x.index()]) =>
            {
                self.block_matmul(group, anchor, *blocks)
            }
            Op::BlockMatMul(blocks) => self.expanding_matmul(group, anchor, *blocks),
            Op::Conv { windows, groups } => self.conv(group, anchor, windows, *groups),
            _ => self.lines(group, anchor),
        }
    }

    fn alone(&mut self, node: &Node) -> Result<()> {
        let (result, info) = (node.result(), self.graph.info(node.result()));
        let fast = is_fast(self.graph, node);
        if let Some(sum) = Weighted::of(self.graph, &self.sources, node) {
            return self.weighted_sum(node, sum);
        }
        match node.op() {
            Op::Constant(tensor) => {
                let buffer = self.lowered.add_buffer(Place::Constant(tensor.clone()), info.bytes());
                self.define_dense(result, buffer);
            }
            // Nothing reads an empty tensor but through `whole_buffer`.
            _ if info.elements() == 0 => {}
            op if op.is_view() => self.as_view(node)?,
            // It is counted when something reads it.
            Op::Iota { .. } => {}
            Op::BitCast(_) => self.views[result.index()] = Some(self.view(node.inputs()[0])?),
            &Op::Gather { axis } => self.gather(node, axis)?,
            &Op::Scatter { axis, combine } => self.scatter(node, axis, combine)?,
            &Op::DynamicSlice { axis, len } => self.dynamic_slice(node, axis, len)?,
            &Op::DynamicUpdate { axis } => self.dynamic_update(node, axis)?,
            &Op::Concat { axis } => self.concat(node, axis)?,
            Op::Pad(paddings) => self.pad(node, paddings)?,
            &Op::CachedAttention(how) => self.cached_attention(node, how)?,
            // What is left of these reduces nothing.
            op if touches_nothing(self.graph, node) => {
                let number = match *op {
                    Op::Reduce { op, .. } | Op::WindowReduce { op, .. } => {
                        identity(op, info.dtype())
                    }
                    _ => Scalar::Int(0),
                };
                self.views[result.index()] = Some(self.filled(result, number)?);
            }
            &Op::Sort { axis, descending } => self.sort(node, axis, descending)?,
            &Op::Scan { op, axis, reverse } => self.scan(node, op, axis, reverse)?,
            Op::MatMul => self.typed_matmul(node)?,
            Op::Conv { windows, groups } => self.typed_conv(node, windows, *groups)?,
            &Op::Fourier { len, inverse, one_sided } => {
                self.fourier(node, len, inverse, one_sided)?
            }
            Op::Random { .. } => self.draw(node)?,
            Op::Attention { scale, guarded } | Op::MaskedAttention { scale, guarded } => {
                self.attention(node, scale.0, *guarded)?
            }
            Op::Quantize => self.quantize(node)?,
            Op::QuantizationScale | Op::QuantizationZero => self.grid(node)?,
            Op::Reduce { op, .. } if fast && int8::is_extreme(self.graph, node) => {
                self.extreme(node, *op)?
            }
            Op::Reduce { op, axes } if fast => self.reduce(node, *op, axes)?,
            Op::Reduce { op, axes } => self.typed_reduce(node, *op, axes)?,
            Op::WindowReduce { op, windows } => self.pool(node, *op, windows)?,
            Op::AttentionGradient { scale, guarded, .. } => {
                self.attention_gradient(node, scale.0, *guarded)?
            }
            Op::FilterGradient { windows, groups } => {
                self.filter_gradient(node, windows, *groups)?
            }
            Op::MaxPoolGradient { windows } => self.max_pool_gradient(node, windows)?,
            Op::Recurrent { cell, reversed } => self.recurrent(node, *cell, reversed)?,
            &Op::TreeEnsemble { op, depth, .. } => self.trees(node, op, depth)?,
            op if op.is_elementwise() => self.typed(Group::of(&node))?,
            op => {
                let (backend, what) = (self.simd.backend_name().into(), op.label());
                let node = node.origin().name.to_string();
                return Err(BackendError::Unsupported { backend, node, what });
            }
        }
        Ok(())
    }
}
