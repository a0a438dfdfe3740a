//! A graph as a backend's steps over buffers that have no addresses yet.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serigraph_core::{DType, Tensor, TensorId, TensorInfo};
use serigraph_graph::passes::subgraph;
use serigraph_graph::{Graph, Node, Op, Origin, Value, Weight, Weights, reference};

use super::BackendError;

/// The position of a buffer in [`Lowered::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BufferId(pub usize);

/// Where a buffer's bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Place {
    /// In the caller's input at this position.
    Input(usize),
    /// In the caller's output at this position.
    Output(usize),
    /// In the weight at this position of [`Lowered::weights`].
    Weight(usize),
    /// In the weight at this position, which is off chip: it stays in a file, or in the host's
    /// memory. Only a [`Kernel::Load`] reads it, or a step that has it among its
    /// [`Step::sparse_reads`].
    Remote(usize),
    /// In the program itself.
    Constant(Arc<Tensor>),
    /// In the worker's arena, from the step that writes it to the last that reads it.
    Arena,
    /// In the caller's output at this position, until a step [writes over](Step::may_overwrite) it.
    InOutput(usize),
    /// In the run's temporary file. A [`Kernel::Store`] writes it, and only a [`Kernel::Reload`]
    /// reads it.
    Spilled,
}

impl Place {
    /// The position of the output that it is, or lies in.
    pub fn output(&self) -> Option<usize> {
        match *self {
            Self::Output(position) | Self::InOutput(position) => Some(position),
            _ => None,
        }
    }
}

/// Memory that steps read or write.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// Where it is.
    pub place: Place,
    /// Its size.
    pub bytes: usize,
    /// Whether the options forbid spilling it.
    pub stays_on_chip: bool,
}

/// A tensor that lies in a buffer of the arena, or that is a view of one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activation {
    /// Where it lies.
    pub buffer: BufferId,
    /// Its element type.
    pub dtype: DType,
    /// The source node that it is a result of, unless it is one of that node's intermediates.
    pub node: Option<Arc<str>>,
}

/// What a step computes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kernel {
    /// One primitive. Each buffer that the step reads is a dense operand of the listed type.
    Primitive(Op, Vec<TensorInfo>),
    /// Copies a [`Place::Remote`] buffer into the arena. The copy may start once all earlier steps
    /// have ended, and go on until a step reads its result.
    Load,
    /// Whatever the backend encoded.
    Custom(Vec<u8>),
    /// Copies a buffer of the arena to a [`Place::Spilled`] one. Only a backend that computes on
    /// the host's threads is given it.
    Store,
    /// Copies it back.
    Reload,
    /// Hands the outputs at these positions, which are the first buffers that it reads, to the
    /// caller. Only a backend that [sends outputs](super::Backend::sends_outputs) is given it.
    Send(Vec<usize>),
}

/// One kernel applied to buffers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The source node that it mainly stands for.
    pub origin: Origin,
    /// The names of the others.
    pub fused: Vec<Arc<str>>,
    /// What it computes.
    pub kernel: Kernel,
    /// The buffers that it reads.
    pub reads: Vec<BufferId>,
    /// Those of them that it can read off chip, since it needs little of them at a time, as a
    /// gather does of its table. An input that only such steps read may have any length in a run,
    /// as a cache does.
    pub sparse_reads: Vec<BufferId>,
    /// If not 0, it reads all of those, and off chip it does so in pieces of this size. Each thread
    /// then needs as much more scratch, which the compiler adds.
    pub piece_bytes: usize,
    /// The buffers that it fills. No other step writes them.
    pub writes: Vec<BufferId>,
    /// The operands that it can write its one result over. If the layout puts the result on one,
    /// that operand's bytes are in the result when the step starts.
    pub may_overwrite: Vec<BufferId>,
    /// The memory that each of its threads needs while it runs.
    pub scratch_bytes: usize,
    /// Its arithmetic cost.
    pub flops: u64,
}

impl Step {
    /// A step with no scratch and no cost.
    pub fn new(origin: Origin, kernel: Kernel, reads: Vec<BufferId>, write: BufferId) -> Self {
        Self {
            origin,
            fused: Vec::new(),
            kernel,
            reads,
            sparse_reads: Vec::new(),
            piece_bytes: 0,
            writes: vec![write],
            may_overwrite: Vec::new(),
            scratch_bytes: 0,
            flops: 0,
        }
    }

    /// Notes that it also stands for the source of `node`.
    pub fn fuse(&mut self, node: &Node) {
        let name = &node.origin().name;
        if *name != self.origin.name && !self.fused.contains(name) {
            self.fused.push(name.clone());
        }
    }

    /// The off-chip weight among `buffers` that it reads piece by piece, if it does so.
    pub fn pieces(&self, buffers: &[Buffer]) -> Option<&BufferId> {
        let is_remote = |id: &&BufferId| {
            matches!(buffers.get(id.0), Some(Buffer { place: Place::Remote(_), .. }))
        };
        self.sparse_reads.iter().find(is_remote).filter(|_| self.piece_bytes > 0)
    }

    /// The step that applies `node`'s primitive to the dense buffers `reads`.
    pub fn primitive(graph: &Graph, node: &Node, reads: Vec<BufferId>, write: BufferId) -> Self {
        let operands = node.inputs().iter().map(|&input| graph.info(input).clone()).collect();
        let kernel = Kernel::Primitive(node.op().clone(), operands);
        Self {
            flops: graph.node_flops(node),
            ..Self::new(node.origin().clone(), kernel, reads, write)
        }
    }
}

/// How a weight's elements are arranged for the kernels that read it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Packing {
    /// Row-major, and aligned.
    Dense,
    /// Row-major, at any address, so that a parameter can stay in its model's file.
    Unaligned,
    /// Whatever the backend encoded.
    Custom(Vec<u8>),
}

/// A weight as kernels want it. Equal specs share their bytes, so a spec should not depend on
/// the input shapes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WeightSpec {
    /// A graph without inputs whose one output is the weight: a parameter, or work pending on some.
    pub recipe: Arc<Graph>,
    /// How that output is arranged.
    pub packing: Packing,
    /// The size once it is.
    pub bytes: usize,
}

/// Each new shape looks up every weight several times, so this takes only what tells them apart.
impl Hash for WeightSpec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
        for node in self.recipe.nodes() {
            match node.op() {
                Op::Parameter { name, .. } => name.hash(state),
                op => (op, node.inputs()).hash(state),
            }
        }
    }
}

impl WeightSpec {
    /// The weight that is `value`, which must not depend on any input of `graph`.
    pub fn new(
        graph: &Graph,
        value: Value,
        packing: Packing,
        bytes: usize,
    ) -> Result<Self, BackendError> {
        Ok(Self { recipe: subgraph(graph, value)?.into(), packing, bytes })
    }

    /// The type of the recipe's result.
    pub fn info(&self) -> Option<&TensorInfo> {
        self.recipe.outputs().first().map(|output| self.recipe.info(output.value))
    }

    /// The parameters that it is made of.
    pub fn parameters(&self) -> impl Iterator<Item = (&TensorId, &TensorInfo)> {
        self.recipe.nodes().iter().filter_map(|node| match node.op() {
            Op::Parameter { name, info } => Some((name, info)),
            _ => None,
        })
    }

    /// The parameter that it is, byte for byte.
    pub fn parameter(&self) -> Option<&TensorId> {
        let is_bare = self.recipe.nodes().len() == 1 && !matches!(self.packing, Packing::Custom(_));
        self.parameters().next().map(|(name, _)| name).filter(|_| is_bare)
    }

    /// Whether it is read where the model keeps it, and so needs no packing.
    pub fn stays_in_place(&self) -> bool {
        self.packing == Packing::Unaligned && self.parameter().is_some()
    }

    /// The recipe's dense result. A bare parameter is not copied.
    pub fn evaluate(&self, weights: &Weights) -> Result<Weight, BackendError> {
        if let [node] = self.recipe.nodes()
            && let Op::Parameter { name, info } = node.op()
        {
            return Ok(weights.parameter(name, info)?.clone());
        }
        let result = reference::evaluate(&self.recipe, weights, &[])?.pop();
        Ok(result.ok_or_else(|| BackendError::Mismatch("a weight has no recipe".into()))?.into())
    }

    /// Packs a weight that is row-major.
    pub fn write_dense(&self, weights: &Weights, packed: &mut [u8]) -> Result<(), BackendError> {
        let weight = self.evaluate(weights)?;
        if matches!(self.packing, Packing::Custom(_)) || weight.bytes().len() != packed.len() {
            return Err(BackendError::Mismatch("a weight is not row-major".into()));
        }
        packed.copy_from_slice(weight.bytes());
        Ok(())
    }
}

/// The steps that compute a graph, in an order in which they can run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lowered {
    /// Every buffer that a step names.
    pub buffers: Vec<Buffer>,
    /// The weights that the buffers name.
    pub weights: Vec<WeightSpec>,
    /// The steps.
    pub steps: Vec<Step>,
    /// What the buffers hold, for the options that place activations. A program has none.
    pub activations: Vec<Activation>,
}

impl Lowered {
    /// No steps and no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// One [`Kernel::Primitive`] step for each node of a graph without loops, over dense buffers.
    pub fn plain(graph: &Graph) -> Result<Self, BackendError> {
        let mut lowered = Self::new();
        let mut buffers: Vec<BufferId> = Vec::with_capacity(graph.value_count());
        let mut inputs = 0..;
        for node in graph.nodes() {
            let bytes = graph.info(node.result()).bytes();
            buffers.push(match node.op() {
                Op::Input { .. } => {
                    lowered.add_buffer(Place::Input(inputs.next().unwrap_or(0)), bytes)
                }
                Op::Constant(tensor) => lowered.add_buffer(Place::Constant(tensor.clone()), bytes),
                Op::Parameter { .. } => lowered.add_weight(WeightSpec::new(
                    graph,
                    node.result(),
                    Packing::Dense,
                    bytes,
                )?),
                Op::Loop { .. } => {
                    return Err(BackendError::Mismatch("a loop needs its own lowering".into()));
                }
                _ => {
                    let reads = node.inputs().iter().map(|input| buffers[input.index()]).collect();
                    let write = lowered.add_buffer(Place::Arena, bytes);
                    lowered.steps.push(Step::primitive(graph, node, reads, write));
                    write
                }
            });
        }
        lowered.name_activations(
            graph,
            graph.nodes().iter().map(Node::result).zip(buffers.iter().copied()),
        );
        for (position, output) in graph.outputs().iter().enumerate() {
            lowered.add_output(graph, output.value, position, buffers[output.value.index()]);
        }
        Ok(lowered)
    }

    /// Adds a buffer.
    pub fn add_buffer(&mut self, place: Place, bytes: usize) -> BufferId {
        self.buffers.push(Buffer { place, bytes, stays_on_chip: false });
        BufferId(self.buffers.len() - 1)
    }

    /// Records which of the arena's buffers each value of `held` lies in.
    pub fn name_activations(
        &mut self,
        graph: &Graph,
        held: impl IntoIterator<Item = (Value, BufferId)>,
    ) {
        let name = |value| &graph.producer(value).origin().name;
        let mut is_result = vec![false; graph.value_count()];
        for node in graph.nodes() {
            for &input in node.inputs() {
                is_result[input.index()] |= *name(input) != node.origin().name;
            }
        }
        let in_arena = held.into_iter().filter(|(_, id)| self.buffers[id.0].place == Place::Arena);
        self.activations.extend(in_arena.map(|(value, buffer)| Activation {
            buffer,
            dtype: graph.info(value).dtype(),
            node: is_result[value.index()].then(|| name(value).clone()),
        }));
    }

    /// Adds a weight, and a buffer for it.
    pub fn add_weight(&mut self, spec: WeightSpec) -> BufferId {
        let buffer = self.add_buffer(Place::Weight(self.weights.len()), spec.bytes);
        self.weights.push(spec);
        buffer
    }

    /// Makes `buffer`, which is exactly the dense `value`, the output at `position`. An arena
    /// buffer moves there, so that its step writes the caller's memory; any other is copied.
    pub fn add_output(&mut self, graph: &Graph, value: Value, position: usize, buffer: BufferId) {
        if let Some(Buffer { place: place @ Place::Arena, .. }) = self.buffers.get_mut(buffer.0) {
            *place = Place::Output(position);
            return;
        }
        let info = graph.info(value);
        let copy = Kernel::Primitive(Op::Reshape(info.shape().to_vec()), vec![info.clone()]);
        let output = self.add_buffer(Place::Output(position), info.bytes());
        self.steps.push(Step::new(
            graph.producer(value).origin().clone(),
            copy,
            vec![buffer],
            output,
        ));
    }
}
