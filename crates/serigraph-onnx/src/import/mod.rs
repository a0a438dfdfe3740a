//! Specialises a model for its inputs, node by node.

mod fold;
mod open;
mod work;

use std::collections::HashMap;

use serigraph_core::{Scalar, Tensor, TensorId, TensorInfo, TensorView};
use serigraph_graph::passes::prune;
use serigraph_graph::{Graph, Op, Origin, Value};

use self::fold::Folder;
use crate::error::{Refusal, refuse};
use crate::file::nodes::{is_standard, origin};
use crate::file::proto::{FunctionProto, GraphProto, NodeProto};
use crate::limits::{DEEPEST_NESTING, LARGEST_RANK, MOST_NODES, OPSETS};
use crate::model::library::Callee;
use crate::node::context::{Context, Dropout, State};
use crate::node::item::{Item, Items};
use crate::node::{Attributes, Node};
use crate::ops::{self, Operator};
use crate::{Model, OnnxError, TensorSpec};

/// What is known of one input at import.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Given<'a> {
    /// Its type and shape.
    Shape(TensorInfo),
    /// Its values too. They are read only if they decide a shape.
    Values(TensorView<'a>),
}

impl Given<'_> {
    /// The input's type and shape.
    pub fn info(&self) -> &TensorInfo {
        match self {
            Self::Shape(info) => info,
            Self::Values(view) => view.info(),
        }
    }
}

/// A model specialised for its inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The graph. It has the model's inputs and outputs, in the model's order.
    pub graph: Graph,
    /// The positions of the inputs whose values decided a shape. The graph holds only for those
    /// values.
    pub shape_inputs: Vec<usize>,
    /// Likewise, the weights.
    pub shape_weights: Vec<TensorId>,
}

impl Model {
    /// Imports the model for `inputs`, given in the order of [`inputs`](Self::inputs).
    pub fn import(&self, inputs: &[Given<'_>]) -> Result<Imported, OnnxError> {
        self.import_with(inputs, Dropout::AsExported)
    }

    /// As [`import`](Self::import), with dropout turned on or off.
    pub fn import_with(
        &self,
        inputs: &[Given<'_>],
        dropout: Dropout,
    ) -> Result<Imported, OnnxError> {
        self.reading(|| self.specialize(inputs, &[], dropout))
    }

    /// As [`import`](Self::import), where `inputs` goes on with one for each of `further`: some of
    /// the [optional inputs](Self::optional_inputs), or the [random ones](Self::random_inputs).
    pub fn import_further(
        &self,
        inputs: &[Given<'_>],
        further: &[TensorSpec],
    ) -> Result<Imported, OnnxError> {
        self.reading(|| self.specialize(inputs, further, Dropout::AsExported))
    }

    /// If the model can draw random numbers, two `float64` scalars that are whole numbers: where the
    /// draws of the nodes without a `seed` start, and where those of the others do. An import that
    /// is not given them starts at 0.
    pub fn random_inputs(&self) -> Vec<TensorSpec> {
        ops::random_inputs(&self.library.reachable(&self.nodes))
    }

    fn specialize<'a>(
        &'a self,
        inputs: &'a [Given<'a>],
        further: &'a [TensorSpec],
        dropout: Dropout,
    ) -> Result<Imported, OnnxError> {
        self.check_operators()?;
        let expected = self.inputs().len() + further.len();
        if inputs.len() != expected {
            return Err(OnnxError::InputCount { expected, given: inputs.len() });
        }
        let mut importer = Importer {
            model: self,
            state: State::new(dropout),
            folder: Folder::new(self.weights(), inputs),
            scopes: vec![Scope::new(self.opset, Attributes::default())],
            origin: Origin::default(),
            visited: 0,
            built: 0,
            counted: 0,
        };
        for (spec, given) in self.inputs().iter().chain(further).zip(inputs.iter().map(Given::info))
        {
            if !spec.accepts(given) {
                return Err(OnnxError::Input { expected: spec.clone(), given: given.clone() });
            }
            importer
                .state
                .builder
                .set_origin(Origin::new(spec.name().as_str(), Default::default()));
            let value = importer.state.builder.input(spec.name().clone(), given.clone())?;
            importer.define(spec.name().as_str(), value.into());
        }
        importer.nodes(&self.nodes)?;
        for name in self.outputs() {
            importer.state.builder.set_origin(Origin::new(name.as_str(), Default::default()));
            let value =
                importer.value(name.as_str()).map_err(|why| why.of_tensor(name.as_str()))?;
            importer.state.builder.output(name.clone(), value)?;
        }
        let shape_inputs = importer.folder.inputs_read.into_iter().collect();
        let shape_weights = importer.folder.weights_read.into_iter().collect();
        let graph = prune(&importer.state.builder.finish())?;
        work::check(&graph, self.weights())?;
        Ok(Imported { graph, shape_inputs, shape_weights })
    }
}

/// The work of reading names and lists of these lengths, counted in nodes of ordinary size.
fn reading(lens: impl Iterator<Item = usize>) -> usize {
    lens.map(|len| 32 + len).sum::<usize>() / 512
}

/// The work of visiting a node within a function that was called with `given` attributes.
fn visiting(node: &NodeProto, given: usize) -> usize {
    let own = [&node.name, &node.op_type, &node.domain, &node.overload];
    let names = node.input.iter().chain(&node.output).chain(own).map(String::len);
    let attributes = node.attribute.iter().map(|a| {
        let searched = a.name.len() + (1 + a.ref_attr_name.len()) * given;
        searched + a.ints.len() + a.floats.len() + a.s.len()
    });
    1 + reading(names.chain(attributes))
}

/// The names of the main graph, or of one call of a function.
struct Scope<'a> {
    opset: i64,
    /// The calling node's attributes, and then the function's defaults.
    attributes: Attributes<'a>,
    /// One map for the graph or function itself, and one for each subgraph entered within it.
    values: Vec<HashMap<&'a str, Item>>,
}

impl<'a> Scope<'a> {
    fn new(opset: i64, attributes: Attributes<'a>) -> Self {
        Self { opset, attributes, values: vec![HashMap::new()] }
    }
}

struct Importer<'a> {
    model: &'a Model,
    state: State,
    folder: Folder<'a>,
    scopes: Vec<Scope<'a>>,
    /// Of the node at hand.
    origin: Origin,
    /// The work so far, and the size of the graph's first `counted` primitives, both in nodes.
    visited: usize,
    built: usize,
    counted: usize,
}

impl<'a> Importer<'a> {
    fn scope(&self) -> &Scope<'a> {
        &self.scopes[self.scopes.len() - 1]
    }

    fn define(&mut self, name: &'a str, item: Item) {
        if let Some(values) = self.scopes.last_mut().and_then(|scope| scope.values.last_mut()) {
            values.insert(name, item);
        }
    }

    fn nodes(&mut self, nodes: &'a [NodeProto]) -> Result<(), OnnxError> {
        let outer = self.origin.clone();
        for node in nodes {
            let origin = origin(node, &outer);
            self.origin = origin.clone();
            self.node(node).map_err(|why| OnnxError::Node {
                node: origin.name.to_string(),
                operator: node.op_type.clone(),
                reason: why.0,
            })?;
        }
        self.state.builder.set_origin(outer.clone());
        self.origin = outer;
        Ok(())
    }

    fn node(&mut self, proto: &'a NodeProto) -> Result<(), Refusal> {
        let Some(callee) = self.model.library.find(proto) else {
            refuse!("Serigraph lacks this operator");
        };
        self.state.builder.set_origin(self.origin.clone());
        self.spend(visiting(proto, self.scope().attributes.count()))?;
        let inputs = proto.input.iter().map(|name| self.item(name));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
        let rank = |&x: &Value| self.state.builder.graph().info(x).rank();
        if inputs.iter().any(|item| matches!(item, Item::Tensor(x) if rank(x) > LARGEST_RANK)) {
            refuse!("one of its inputs has over {LARGEST_RANK} axes");
        }
        let attributes = Attributes::of(proto, &self.scope().attributes)?;
        let results = match callee {
            Callee::Operator(Operator::Tensors(import)) => {
                let mut given = inputs.iter().filter(|item| !matches!(item, Item::Absent));
                given.try_for_each(|item| item.tensor().map(drop))?;
                let results = import(&mut Node::new(self, proto, attributes, inputs))?;
                results.into_iter().map(Item::Tensor).collect()
            }
            Callee::Operator(Operator::Items(import)) => {
                import(&mut Node::new(self, proto, attributes, inputs))?
            }
            Callee::Function(function) => self.call(function, attributes, &inputs)?,
        };
        for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty())
        {
            let Some(result) = results.get(position) else {
                refuse!("Serigraph cannot compute its output `{name}`; export it without that one");
            };
            self.define(name, result.clone());
        }
        self.spend(0)
    }

    fn call(
        &mut self,
        function: &'a FunctionProto,
        attributes: Attributes<'a>,
        inputs: &[Item],
    ) -> Items {
        let own = function.opset_import.iter().find(|opset| is_standard(&opset.domain));
        let opset = own.map_or(self.opset(), |opset| opset.version);
        if !OPSETS.contains(&opset) {
            refuse!("{}", OnnxError::Opset { version: opset });
        }
        if inputs.len() > function.input.len() {
            refuse!("its function takes {} inputs, not {}", function.input.len(), inputs.len());
        }
        let names = function.input.iter().chain(&function.output);
        let names = names.chain(function.attribute_proto.iter().map(|default| &default.name));
        let names = names.chain(function.opset_import.iter().map(|opset| &opset.domain));
        self.spend(reading(names.map(String::len)))?;
        self.scopes.push(Scope::new(opset, attributes.or(&function.attribute_proto)));
        for (position, name) in function.input.iter().enumerate() {
            self.define(name, inputs.get(position).cloned().unwrap_or(Item::Absent));
        }
        let results = self.body(&function.node, &mut function.output.iter());
        self.scopes.pop();
        results
    }

    /// Imports the nodes of a function or a subgraph, whose inputs are defined.
    fn body(
        &mut self,
        nodes: &'a [NodeProto],
        outputs: &mut dyn Iterator<Item = &'a String>,
    ) -> Items {
        if self.scopes.iter().map(|scope| scope.values.len()).sum::<usize>() > DEEPEST_NESTING + 1 {
            refuse!("functions and subgraphs lie over {DEEPEST_NESTING} deep; flatten the model");
        }
        self.nodes(nodes).map_err(|error| Refusal(error.to_string()))?;
        outputs.map(|name| self.item(name)).collect()
    }

    fn item(&mut self, name: &'a str) -> Result<Item, Refusal> {
        if name.is_empty() {
            return Ok(Item::Absent);
        }
        if let Some(item) = self.scope().values.iter().rev().find_map(|values| values.get(name)) {
            return Ok(item.clone());
        }
        let Some(weight) = self.model.weights().get(name) else {
            refuse!("`{name}` is no input, no weight and no output of an earlier node");
        };
        let value = self
            .state
            .builder
            .push(Op::Parameter { name: name.into(), info: weight.info().clone() }, &[])?;
        self.define(name, value.into());
        Ok(value.into())
    }

    fn value(&mut self, name: &'a str) -> Result<Value, Refusal> {
        self.item(name)?.tensor()
    }
}

impl<'a> Context<'a> for Importer<'a> {
    fn state(&self) -> &State {
        &self.state
    }

    fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    fn opset(&self) -> i64 {
        self.scope().opset
    }

    fn spend(&mut self, steps: usize) -> Result<(), Refusal> {
        self.visited = self.visited.saturating_add(steps);
        let graph = self.state.builder.graph();
        for node in &graph.nodes()[self.counted..] {
            let info = graph.info(node.result());
            let bytes = if matches!(node.op(), Op::Constant(_)) { info.bytes() } else { 0 };
            self.built += 1 + info.rank() / 8 + node.inputs().len() / 32 + bytes / 256;
        }
        self.counted = graph.nodes().len();
        if self.visited.max(self.built) > MOST_NODES {
            refuse!(
                "with its functions inlined and its loops unrolled, the model has over \
                 {MOST_NODES} nodes; use fewer steps, or a smaller model"
            );
        }
        Ok(())
    }

    fn subgraph(&mut self, graph: &'a GraphProto, inputs: Vec<Item>) -> Items {
        if inputs.len() != graph.input.len() {
            refuse!("its subgraph takes {} inputs, not {}", graph.input.len(), inputs.len());
        }
        self.spend(1 + reading(graph.input.iter().chain(&graph.output).map(|x| x.name.len())))?;
        let names = graph.input.iter().map(|input| input.name.as_str());
        let innermost = self.scopes.len() - 1;
        self.scopes[innermost].values.push(names.zip(inputs).collect());
        let results = self.body(&graph.node, &mut graph.output.iter().map(|output| &output.name));
        self.scopes[innermost].values.pop();
        results
    }

    fn fixed(&mut self, value: Value) -> Option<Scalar> {
        self.folder.fixed(self.state.builder.graph(), value)
    }

    fn known(&mut self, value: Value) -> Result<Tensor, Refusal> {
        self.folder.fold(self.state.builder.graph(), value)
    }
}
