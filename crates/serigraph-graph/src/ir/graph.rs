//! The graph and its parts.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serigraph_core::{Scalar, TensorId, TensorInfo};

use super::Operands;
use crate::{Builder, Fault, GraphError, Op};

/// A tensor in a graph: one result of one node. It means nothing in any other graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Value(pub(crate) usize);

impl Value {
    /// A number below [`Graph::value_count`], for tables indexed by value.
    pub fn index(self) -> usize {
        self.0
    }
}

/// Where a node is to run. What is unset is left to the planner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    /// The device within a replica.
    pub device: Option<u32>,
    /// The pipeline stage.
    pub stage: Option<u32>,
    /// The execution phase.
    pub phase: Option<u32>,
}

/// The source node that a node came from. Every rewrite keeps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// Its name in the source model.
    pub name: Arc<str>,
    /// Where it is to run.
    pub placement: Placement,
}

impl Origin {
    /// A source node's name and placement.
    pub fn new(name: impl Into<Arc<str>>, placement: Placement) -> Self {
        Self { name: name.into(), placement }
    }

    /// The origin of a node in the body of a loop that came from `outer`.
    pub(crate) fn within(&self, outer: &Self) -> Self {
        let (own, other) = (self.placement, outer.placement);
        let placement = Placement {
            device: own.device.or(other.device),
            stage: own.stage.or(other.stage),
            phase: own.phase.or(other.phase),
        };
        Self::new(if self.name.is_empty() { &outer.name } else { &self.name }.clone(), placement)
    }

    pub(crate) fn blame(&self, fault: impl Into<Fault>) -> GraphError {
        GraphError::Node { node: self.name.to_string(), fault: fault.into() }
    }
}

/// One primitive applied to earlier values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) inputs: Operands,
    pub(crate) results: std::ops::Range<usize>,
    pub(crate) origin: Origin,
}

impl Node {
    /// What it computes.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// Its operands.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// Its first result. Only a loop can have more.
    pub fn result(&self) -> Value {
        Value(self.results.start)
    }

    /// All its results.
    pub fn results(&self) -> impl ExactSizeIterator<Item = Value> + use<> {
        self.results.clone().map(Value)
    }

    /// Its source name and placement.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }
}

/// What the most demanding path from a value does with an error in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Sensitivity {
    /// It stays small, and is lost in a sum of many elements before any output.
    Blended,
    /// It stays small, but an output shows it, even in an element that should be zero or whole.
    Shown,
    /// It may become a different result.
    Magnified,
}

/// A named result of a graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// The name that callers know it by.
    pub name: TensorId,
    /// The tensor.
    pub value: Value,
    /// The parameter whose next value this is. The two may share their memory.
    pub updates: Option<TensorId>,
    /// It is shown, unless the graph is a stage of a larger one.
    pub(crate) sensitivity: Sensitivity,
}

/// A well-typed graph whose nodes are in execution order. A [`Builder`] makes one.
///
/// Deserialising replays the nodes through a builder, so it verifies the graph too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    /// Each value's type and the position of its node.
    pub(crate) values: Vec<(TensorInfo, usize)>,
    pub(crate) inputs: Vec<(TensorId, Value)>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) is_simplified: Hint,
}

/// What is known of a graph, and is no part of its identity.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Hint(pub(crate) bool);

impl PartialEq for Hint {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Hint {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Graph {
    /// The nodes, each after those that it reads.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The inputs' names and values, in the order that a run takes them.
    pub fn inputs(&self) -> &[(TensorId, Value)] {
        &self.inputs
    }

    /// The outputs, in the order that a run gives them.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Whether it is as [`simplify`](crate::passes::simplify()) gave it.
    pub fn is_simplified(&self) -> bool {
        self.is_simplified.0
    }

    /// How many values the nodes make.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The type and shape of a value of this graph.
    pub fn info(&self, value: Value) -> &TensorInfo {
        &self.values[value.0].0
    }

    /// The shape of a value of this graph.
    pub fn shape(&self, value: Value) -> &[usize] {
        self.info(value).shape()
    }

    /// The node that makes a value of this graph.
    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.position(value)]
    }

    pub(crate) fn position(&self, value: Value) -> usize {
        self.values[value.0].1
    }

    /// How often each value is an operand or an output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.value_count()];
        let operands = self.nodes.iter().flat_map(|node| node.inputs.iter().copied());
        for value in operands.chain(self.outputs.iter().map(|output| output.value)) {
            counts[value.0] += 1;
        }
        counts
    }

    /// For each value, the node that reads it, if that is its only use.
    pub fn sole_readers(&self) -> Vec<Option<&Node>> {
        let (counts, mut readers) = (self.use_counts(), vec![None; self.value_count()]);
        for node in &self.nodes {
            for input in node.inputs.iter().filter(|input| counts[input.0] == 1) {
                readers[input.0] = Some(node);
            }
        }
        readers
    }

    /// The one number that fills `value`, if it is a view of a single constant element.
    pub fn splat(&self, mut value: Value) -> Option<Scalar> {
        loop {
            let node = self.producer(value);
            match &node.op {
                Op::Constant(tensor) if tensor.info().elements() == 1 => {
                    return tensor.scalars().next();
                }
                op if op.is_view() => value = node.inputs[0],
                _ => return None,
            }
        }
    }
}

impl Serialize for Graph {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nodes: Vec<_> = self.nodes.iter().map(|n| (&n.op, &n.inputs, &n.origin)).collect();
        (nodes, &self.outputs).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Graph {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (nodes, outputs) =
            <(Vec<(Op, Vec<Value>, Origin)>, Vec<Output>)>::deserialize(deserializer)?;
        let mut builder = Builder::new();
        for (op, inputs, origin) in nodes {
            builder.set_origin(origin);
            builder.push(op, &inputs).map_err(de::Error::custom)?;
        }
        for output in outputs {
            builder.push_output(output).map_err(de::Error::custom)?;
        }
        Ok(builder.finish())
    }
}
