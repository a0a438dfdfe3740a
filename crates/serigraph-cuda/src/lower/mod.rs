//! Turns a graph into kernels and library calls.
//!
//! Views and elementwise nodes become [formulas](Formula), which are computed inside the kernels
//! that read them. Every other node is a step, which also takes in the elementwise nodes that
//! follow it. A formula is stored only if it has several readers, or a library needs it.

mod attention;
mod formula;
mod lines;
mod movement;
mod order;
mod products;
mod source;
mod weights;
mod windows;

use std::collections::HashMap;

use serigraph_core::{Capabilities, DType, Scalar};
use serigraph_device::lowering::{
    Source as Provenance, View, computed, row_major, sources, weights_are_constant,
};
use serigraph_device::{BackendError, BufferId, Context, Kernel, Lowered, Place, Step, WeightSpec};
use serigraph_graph::passes::{Fusion, expand, fusion_groups, merge_products, simplify};
use serigraph_graph::{Graph, Node, Op, Primitive, Value};
use serigraph_options::ComputePrecision;

use self::formula::{Formula, Term};
use self::source::{BLOCK, Indexing, Sink, Source, code, divides_integers};
pub(crate) use self::weights::Arrangement;
use crate::step::{Work, encode};

type Result<T> = std::result::Result<T, BackendError>;

/// A longer formula is stored, which bounds a kernel's source and arguments.
const LONGEST_FORMULA: usize = 64;
/// A longer one is stored before a kernel reads each of its elements many times.
const CHEAP_FORMULA: usize = 5;

pub(crate) fn lower(graph: &Graph, context: Context<'_>) -> Result<Lowered> {
    let constant_weights = weights_are_constant(graph, context.packs_ahead);
    let fused = graph.nodes().iter().all(|node| attention::has_kernel(graph, node));
    let graph = expand(graph, &|primitive| fused || primitive != Primitive::Attention)?;
    let graph = &if constant_weights { merge_products(&graph)? } else { simplify(&graph)? };

    let target = context.device.target();
    let precision = context.config.precision;
    let mut lowering = Lowering {
        graph,
        precision,
        multiprocessors: target.tiles(),
        tensor_cores: target.capabilities().contains(Capabilities::TF32),
        constant_weights,
        provenance: sources(graph, constant_weights),
        halved: halved(graph, precision),
        sole_readers: graph.sole_readers(),
        formulas: vec![None; graph.value_count()],
        taken_in: vec![false; graph.value_count()],
        weights: HashMap::new(),
        lowered: Lowered::new(),
    };
    lowering.nodes()?;
    lowering.outputs()?;
    lowering.drop_unread_weights();
    Ok(lowering.lowered)
}

/// Which `float32` values are stored as `float16`: those that a product reads. Masks, sums and
/// the like keep their range.
fn halved(graph: &Graph, precision: ComputePrecision) -> Vec<bool> {
    let mut halved = vec![false; graph.value_count()];
    for node in graph.nodes().iter().rev().filter(|_| precision == ComputePrecision::Float16) {
        let multiplied = match node.op() {
            _ if products::is_outer_product(graph, node) => 0,
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } => 3,
            op => usize::from(op.is_view() && halved[node.result().index()]),
        };
        for &operand in node.inputs().iter().take(multiplied) {
            halved[operand.index()] = graph.info(operand).dtype() == DType::F32;
        }
    }
    for output in graph.outputs() {
        let viewed = |&value: &Value| {
            let node = graph.producer(value);
            node.op().is_view().then(|| node.inputs()[0])
        };
        std::iter::successors(Some(output.value), viewed)
            .for_each(|value| halved[value.index()] = false);
    }
    halved
}

struct Lowering<'g> {
    graph: &'g Graph,
    precision: ComputePrecision,
    multiprocessors: usize,
    /// Whether the GPU has the matrix instructions of compute capability 8.0.
    tensor_cores: bool,
    constant_weights: bool,
    provenance: Vec<Provenance>,
    halved: Vec<bool>,
    sole_readers: Vec<Option<&'g Node>>,
    formulas: Vec<Option<Formula>>,
    /// The values whose nodes are part of an earlier node's step.
    taken_in: Vec<bool>,
    weights: HashMap<WeightSpec, BufferId>,
    lowered: Lowered,
}

impl<'g> Lowering<'g> {
    fn nodes(&mut self) -> Result<()> {
        let graph = self.graph;
        for (position, &(_, input)) in graph.inputs().iter().enumerate() {
            let buffer = self.lowered.add_buffer(Place::Input(position), graph.info(input).bytes());
            self.define_dense(input, buffer);
        }
        // A value whose readers all end in one formula need not be stored, however many they are.
        let mut shared: Vec<_> = graph.use_counts().into_iter().map(|uses| uses > 1).collect();
        let role = |node: &Node| if self.is_fusible(node) { Fusion::Member } else { Fusion::Alone };
        for group in fusion_groups(graph, LONGEST_FORMULA / 2, role) {
            group.iter().rev().skip(1).for_each(|node| shared[node.result().index()] = false);
        }
        let runs = computed(graph, &self.provenance);
        // Data and its views come first, so that a step can take in a bias that is declared later.
        for data_only in [true, false] {
            for node in graph.nodes() {
                let (result, op) = (node.result(), node.op());
                let is_data = node.inputs().iter().all(|&x| op.is_view() && self.is_known(x));
                let pending = !self.is_known(result) && !self.taken_in[result.index()];
                if runs[result.index()] && pending && (is_data || !data_only) {
                    self.node(node, shared[result.index()])?;
                }
            }
        }
        Ok(())
    }

    fn node(&mut self, node: &'g Node, shared: bool) -> Result<()> {
        let (result, op, info) = (node.result(), node.op(), self.graph.info(node.result()));
        let (dtype, shape) = (info.dtype(), info.shape());
        let formula = match op {
            _ if info.elements() == 0 => Formula::filled(Scalar::Int(0), dtype, shape),
            Op::Constant(tensor) => match self.graph.splat(result) {
                Some(number) => Formula::filled(number, dtype, shape),
                None => {
                    let buffer =
                        self.lowered.add_buffer(Place::Constant(tensor.clone()), info.bytes());
                    self.define_dense(result, buffer);
                    return Ok(());
                }
            },
            &Op::Iota { axis, .. } => {
                Formula::of(Term::Position(counting(shape, axis)), dtype, shape)
            }
            Op::BitCast(_) => {
                let (operand, order) = (node.inputs()[0], row_major(shape.len()));
                let stored = self.store(operand, &order, self.graph.info(operand).dtype())?;
                Formula::load(stored, dtype, dtype)
            }
            _ if op.is_view() => self.viewed(node)?,
            _ if op.is_elementwise() => Formula::apply(op, &self.operands(node)?, dtype),
            _ => {
                let earlier = self.lowered.steps.len();
                self.step(node)?;
                if let Some(last) = self.lowered.steps[earlier..].last_mut() {
                    last.flops = self.graph.node_flops(node);
                }
                return Ok(());
            }
        };
        let costly = shared && !formula.is_plain() || formula.terms.len() > LONGEST_FORMULA;
        self.formulas[result.index()] = Some(formula);
        if costly || info.elements() > 0 && self.can_fault(node) {
            self.store_naturally(result)?;
        }
        Ok(())
    }

    fn step(&mut self, node: &'g Node) -> Result<()> {
        match *node.op() {
            Op::Reduce { op, ref axes } => self.reduce(node, op, axes),
            Op::Scan { op, axis, reverse } => self.scan(node, op, axis, reverse),
            Op::Softmax { .. } | Op::Normalize { .. } => self.whole_lines(node),
            Op::Pad(ref paddings) => self.pad(node, paddings),
            Op::Concat { axis } => self.concat(node, axis),
            Op::Gather { axis } => self.gather(node, axis),
            Op::DynamicSlice { axis, .. } | Op::DynamicUpdate { axis } => self.dynamic(node, axis),
            Op::Scatter { axis, combine } => self.scatter(node, axis, combine),
            Op::Sort { axis, descending } => self.sort(node, axis, descending),
            Op::WindowReduce { op, ref windows } => self.pool(node, op, windows),
            Op::Conv { ref windows, groups } => self.conv(node, windows, groups),
            Op::MatMul => self.matmul(node),
            Op::Attention { scale, guarded } => self.attention(node, scale.0, guarded),
            ref op => Err(unsupported(node, op.label())),
        }
    }

    fn outputs(&mut self) -> Result<()> {
        for (position, output) in self.graph.outputs().iter().enumerate() {
            let (value, info) = (output.value, self.graph.info(output.value));
            let (order, formula) = (row_major(info.rank()), self.formula(value)?);
            let movable = formula.stored().filter(|&(view, stored)| {
                let buffer = &self.lowered.buffers[view.buffer.0];
                let whole = stored == info.dtype() && buffer.bytes == info.bytes();
                whole && buffer.place == Place::Arena && view.is_adjacent(&order)
            });
            let buffer = match movable {
                _ if info.elements() == 0 => self.lowered.add_buffer(Place::Arena, 0),
                Some((view, _)) => view.buffer,
                None => self.store(value, &order, info.dtype())?.buffer,
            };
            self.lowered.add_output(self.graph, value, position, buffer);
        }
        Ok(())
    }

    /// Such a node is stored at once, so that it faults even on elements that nothing reads.
    fn can_fault(&self, node: &Node) -> bool {
        divides_integers(node.op(), self.graph.info(node.result()).dtype())
            && self.graph.splat(node.inputs()[1]).is_none_or(|by| by.to_f64() <= 0.0)
    }

    fn is_fusible(&self, node: &Node) -> bool {
        node.op().is_elementwise() && !self.can_fault(node)
    }

    fn is_known(&self, value: Value) -> bool {
        self.formulas[value.index()].is_some()
            || self.provenance[value.index()] == Provenance::Weight
    }

    fn define_dense(&mut self, value: Value, buffer: BufferId) {
        let info = self.graph.info(value);
        self.formulas[value.index()] = Some(match info.elements() {
            0 => Formula::filled(Scalar::Int(0), info.dtype(), info.shape()),
            _ => {
                let view = View::dense(buffer, info.shape(), &row_major(info.rank()));
                Formula::load(view, info.dtype(), info.dtype())
            }
        });
    }

    fn define(&mut self, value: Value, view: View, stored: DType) {
        let dtype = self.graph.info(value).dtype();
        self.formulas[value.index()] = Some(Formula::load(view, stored, dtype));
    }

    fn formula(&mut self, value: Value) -> Result<Formula> {
        if self.formulas[value.index()].is_none() {
            let buffer = self.dense_weight(value)?;
            self.define_dense(value, buffer);
        }
        Ok(self.formulas[value.index()].clone().expect("it was just defined"))
    }

    fn operands(&mut self, node: &Node) -> Result<Vec<Formula>> {
        node.inputs().iter().map(|&operand| self.formula(operand)).collect()
    }

    /// A formula for `value` that is cheap enough to compute many times.
    fn cheap(&mut self, value: Value) -> Result<Formula> {
        if self.formula(value)?.terms.len() > CHEAP_FORMULA {
            self.store_naturally(value)?;
        }
        self.formula(value)
    }

    fn viewed(&mut self, node: &Node) -> Result<Formula> {
        let (op, operand, shape) = (node.op(), node.inputs()[0], self.graph.shape(node.result()));
        if matches!(op, Op::Broadcast(_)) && !self.formula(operand)?.is_plain() {
            self.store_naturally(operand)?;
        }
        if let Some(viewed) = self.formula(operand)?.viewed(op, shape) {
            return Ok(viewed);
        }
        let (info, stored) = (self.graph.info(operand), self.storage(operand));
        let copy = self.store(operand, &row_major(info.rank()), stored)?;
        let copy = Formula::load(copy, stored, info.dtype());
        Ok(copy.viewed(op, shape).expect("a row-major tensor takes any shape"))
    }

    /// The type that `value` has in memory.
    fn storage(&self, value: Value) -> DType {
        if self.halved[value.index()] { DType::F16 } else { self.graph.info(value).dtype() }
    }

    fn store_naturally(&mut self, value: Value) -> Result<View> {
        let order = self.formula(value)?.order();
        self.store(value, &order, self.storage(value))
    }

    /// Computes `value` into a buffer, with its axes in `order`.
    fn store(&mut self, value: Value, order: &[usize], stored: DType) -> Result<View> {
        let (formula, node) = (self.formula(value)?, self.graph.producer(value));
        let mut source = Source::new("map");
        if self.can_fault(node) {
            source.may_fault();
        }
        // Later readers take the copy, unless they would lose by it.
        let keep = !formula.is_plain() && stored == self.storage(value);
        let count = formula.count(order);
        let lanes = formula.lanes(count);
        let sink = self.scratch_sink(formula, order, stored)?;
        source.writer(&sink, &Indexing::by(&[order]).last_lanes(lanes));
        let threads = source.coordinates(&[count], &[0], lanes);
        code!(source, "put(c0);");
        self.launch(node, source, &sink, threads, BLOCK)?;
        if keep {
            self.define(value, sink.view.clone(), stored);
        }
        Ok(sink.view)
    }

    /// A new dense buffer, with its axes in `order`.
    fn buffer(&mut self, shape: &[usize], order: &[usize], stored: DType) -> Result<View> {
        let bytes = shape.iter().try_fold(stored.size(), |bytes, &len| bytes.checked_mul(len));
        let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes.ok_or(BackendError::OutOfMemory { bytes: usize::MAX })?;
        Ok(View::dense(self.lowered.add_buffer(Place::Arena, bytes), shape, order))
    }

    fn scratch_sink(&mut self, formula: Formula, order: &[usize], stored: DType) -> Result<Sink> {
        Ok(Sink { view: self.buffer(&formula.shape, order, stored)?, formula, stored })
    }

    /// A sink for row-major values that pass between the kernels of one node, and their formula.
    fn intermediate(&mut self, shape: &[usize], dtype: DType) -> Result<(Sink, Formula)> {
        let own = Formula::of(Term::Own, dtype, shape);
        let sink = self.scratch_sink(own, &row_major(shape.len()), dtype)?;
        let formula = Formula::load(sink.view.clone(), dtype, dtype);
        Ok((sink, formula))
    }

    /// The sink for `node`, whose kernel gives values of type `own`. It takes in the elementwise
    /// nodes that follow, as far as their other operands are known.
    fn sink(&mut self, node: &Node, order: &[usize], own: DType) -> Result<Sink> {
        let (mut value, info) = (node.result(), self.graph.info(node.result()));
        let mut formula = Formula::of(Term::Own, own, info.shape()).cast(info.dtype());
        while let Some(next) = self.sole_readers[value.index()]
            && self.is_fusible(next)
            && next.inputs().iter().all(|&x| x == value || self.is_known(x))
            && formula.terms.len() < LONGEST_FORMULA
        {
            self.formulas[value.index()] = Some(formula);
            value = next.result();
            self.taken_in[value.index()] = true;
            let dtype = self.graph.info(value).dtype();
            formula = Formula::apply(next.op(), &self.operands(next)?, dtype);
        }
        let sink = self.scratch_sink(formula, order, self.storage(value))?;
        self.define(value, sink.view.clone(), sink.stored);
        Ok(sink)
    }

    /// Makes every element of `node`'s result `number`, with no step.
    fn fill(&mut self, node: &Node, number: Scalar) -> Result<()> {
        let info = self.graph.info(node.result());
        self.formulas[node.result().index()] =
            Some(Formula::filled(number, info.dtype(), info.shape()));
        Ok(())
    }

    fn launch(
        &mut self,
        node: &Node,
        source: Source,
        sink: &Sink,
        threads: usize,
        block: usize,
    ) -> Result<()> {
        let too_large = || unsupported(node, format!("a kernel of {threads} threads"));
        let (launch, reads) = source.finish(threads, block).ok_or_else(too_large)?;
        self.push(node, &Work::Launch(launch), reads, sink.view.buffer).map(drop)
    }

    fn push(
        &mut self,
        node: &Node,
        work: &Work,
        reads: Vec<BufferId>,
        write: BufferId,
    ) -> Result<&mut Step> {
        let kernel = Kernel::Custom(encode(work)?);
        let steps = &mut self.lowered.steps;
        steps.push(Step::new(node.origin().clone(), kernel, reads, write));
        let last = steps.len() - 1;
        Ok(&mut steps[last])
    }
}

/// The view whose positions count along one axis of `shape`.
fn counting(shape: &[usize], axis: usize) -> View<()> {
    let mut view = View::dense((), shape, &[]);
    view.dims[axis].stride = 1;
    view
}

fn unsupported(node: &Node, what: String) -> BackendError {
    BackendError::Unsupported { backend: "cuda".into(), node: node.origin().name.to_string(), what }
}
