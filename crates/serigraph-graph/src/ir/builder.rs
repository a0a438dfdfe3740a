//! Builds a graph, verifying each node as it is added.

use foldhash::{HashMap, HashSet};
use serigraph_core::{TensorId, TensorInfo};
use smallvec::SmallVec;

use super::Sensitivity::Shown;
use crate::ir::shape;
use crate::{Graph, GraphError, Node, Op, Origin, Output, Value};

pub(crate) type Operands = SmallVec<[Value; 2]>;

/// Builds a [`Graph`]. A node that breaks its primitive's shape rule is refused, and leaves the
/// builder as it was.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    origin: Origin,
    input_names: HashSet<TensorId>,
    output_names: HashSet<TensorId>,
    parameters: HashMap<TensorId, Value>,
    updated: HashSet<TensorId>,
}

impl Builder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts one that has room for `nodes`.
    pub fn with_capacity(nodes: usize) -> Self {
        let mut builder = Self::new();
        builder.graph.nodes.reserve(nodes);
        builder.graph.values.reserve(nodes);
        builder
    }

    /// Sets the source name and placement of the nodes that follow.
    pub fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Adds a node, and returns its first result.
    pub fn push(&mut self, op: Op, inputs: &[Value]) -> Result<Value, GraphError> {
        let results = self.infer(&op, inputs)?;
        self.append(op, inputs, results, self.origin.clone())
    }

    /// Adds a `node` of `graph` with its origin, and with `inputs` as its operands.
    pub fn copy(
        &mut self,
        graph: &Graph,
        node: &Node,
        inputs: &[Value],
    ) -> Result<Value, GraphError> {
        let is_like = |(&old, &new): (&Value, &Value)| self.info(new) == Ok(graph.info(old));
        if inputs.len() != node.inputs.len() || !node.inputs.iter().zip(inputs).all(is_like) {
            self.origin = node.origin.clone();
            return self.push(node.op.clone(), inputs);
        }
        // The shape rule has been applied to such operands already.
        let results = node.results().map(|result| graph.info(result).clone());
        self.append(node.op.clone(), inputs, results, node.origin.clone())
    }

    pub(crate) fn infer(
        &self,
        op: &Op,
        inputs: &[Value],
    ) -> Result<SmallVec<[TensorInfo; 1]>, GraphError> {
        shape::infer(op, &self.infos(inputs)?).map_err(|fault| self.origin.blame(fault))
    }

    pub(crate) fn infos(&self, values: &[Value]) -> Result<SmallVec<[&TensorInfo; 4]>, GraphError> {
        let mut infos = SmallVec::new();
        for &value in values {
            infos.push(self.info(value)?);
        }
        Ok(infos)
    }

    /// `results` must be what the shape rule gives.
    pub(crate) fn append(
        &mut self,
        op: Op,
        inputs: &[Value],
        results: impl IntoIterator<Item = TensorInfo>,
        origin: Origin,
    ) -> Result<Value, GraphError> {
        let first = Value(self.graph.values.len());
        match &op {
            Op::Input { name, .. } => {
                if !self.input_names.insert(name.clone()) {
                    return Err(GraphError::DuplicateName { name: name.clone() });
                }
                self.graph.inputs.push((name.clone(), first));
            }
            Op::Parameter { name, info } => {
                if self.parameters.get(name).is_some_and(|&old| self.graph.info(old) != info) {
                    return Err(GraphError::ParameterTypes { name: name.clone() });
                }
                self.parameters.insert(name.clone(), first);
            }
            _ => {}
        }
        let position = self.graph.nodes.len();
        self.graph.values.extend(results.into_iter().map(|info| (info, position)));
        self.graph.nodes.push(Node {
            op,
            inputs: SmallVec::from_slice(inputs),
            results: first.0..self.graph.values.len(),
            origin,
        });
        Ok(first)
    }

    /// Adds an input.
    pub fn input(
        &mut self,
        name: impl Into<TensorId>,
        info: TensorInfo,
    ) -> Result<Value, GraphError> {
        self.push(Op::Input { name: name.into(), info }, &[])
    }

    /// Makes `value` an output.
    pub fn output(&mut self, name: impl Into<TensorId>, value: Value) -> Result<(), GraphError> {
        self.push_output(Output { name: name.into(), value, updates: None, sensitivity: Shown })
    }

    /// Makes `value` an output that is the next value of the parameter called `parameter`.
    pub fn update(
        &mut self,
        name: impl Into<TensorId>,
        value: Value,
        parameter: impl Into<TensorId>,
    ) -> Result<(), GraphError> {
        let updates = Some(parameter.into());
        self.push_output(Output { name: name.into(), value, updates, sensitivity: Shown })
    }

    /// The finished graph.
    pub fn finish(mut self) -> Graph {
        // A session keeps many graphs, most of them of one node.
        self.graph.nodes.shrink_to_fit();
        self.graph.values.shrink_to_fit();
        self.graph.outputs.shrink_to_fit();
        self.graph
    }

    /// Adds another graph's `output`, made of `value` in this one.
    pub fn copy_output(&mut self, output: &Output, value: Value) -> Result<(), GraphError> {
        self.push_output(Output { value, ..output.clone() })
    }

    pub(crate) fn push_output(&mut self, output: Output) -> Result<(), GraphError> {
        let info = self.info(output.value)?;
        if let Some(parameter) = &output.updates
            && (self.updated.contains(parameter)
                || self.parameters.get(parameter).is_none_or(|&old| self.graph.info(old) != info))
        {
            return Err(GraphError::BadUpdate { output: output.name });
        }
        if !self.output_names.insert(output.name.clone()) {
            return Err(GraphError::DuplicateName { name: output.name });
        }
        self.updated.extend(output.updates.clone());
        self.graph.outputs.push(output);
        Ok(())
    }

    pub(crate) fn info(&self, value: Value) -> Result<&TensorInfo, GraphError> {
        match self.graph.values.get(value.0) {
            Some((info, _)) => Ok(info),
            None => Err(GraphError::ForeignValue { name: self.origin.name.to_string() }),
        }
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }
}
