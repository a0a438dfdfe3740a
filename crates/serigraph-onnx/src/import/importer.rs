//! Turns nodes into primitives, and keeps the names that they define.

use foldhash::HashMap;
use serigraph_core::{Scalar, Tensor, TensorId};
use serigraph_graph::passes::prune;
use serigraph_graph::{Builder, Graph, Op, Origin, Value};

use super::fold::Folder;
use super::sources::Sources;
use super::{Given, Imported, work};
use crate::error::{Refusal, refuse};
use crate::file::narrow::Narrow;
use crate::file::nodes::{is_standard, origin};
use crate::file::proto::{FunctionProto, GraphProto, NodeProto};
use crate::host::Call;
use crate::limits::{DEEPEST_NESTING, LARGEST_RANK, MOST_NODES, OPSETS};
use crate::model::library::Callee;
use crate::node::context::{Body, Context, Dropout, Request, Source, State, Waiting};
use crate::node::item::{Item, Items};
use crate::node::{Attributes, Node};
use crate::ops::{self, Operator};
use crate::{Model, OnnxError, TensorSpec};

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
pub(super) struct Scope<'a> {
    opset: i64,
    /// The calling node's attributes, and then the function's defaults.
    pub(super) attributes: Attributes<'a>,
    /// One map for the graph or function itself, and one for each subgraph entered within it.
    values: Vec<HashMap<&'a str, Item>>,
}

impl<'a> Scope<'a> {
    fn new(opset: i64, attributes: Attributes<'a>) -> Self {
        Self { opset, attributes, values: vec![HashMap::default()] }
    }
}

pub(super) struct Importer<'a> {
    pub(super) model: &'a Model,
    pub(super) given: &'a [Given<'a>],
    pub(super) state: State,
    pub(super) folder: Folder<'a>,
    pub(super) sources: Sources,
    scopes: Vec<Scope<'a>>,
    /// Of the node at hand.
    pub(super) origin: Origin,
    pub(super) most_nodes: usize,
    /// The work so far, and the size of the graph's first `counted` primitives, both in nodes.
    visited: usize,
    built: usize,
    counted: usize,
}

impl<'a> Importer<'a> {
    pub(super) fn new(
        model: &'a Model,
        given: &'a [Given<'a>],
        dropout: Dropout,
        waiting: Option<Waiting>,
    ) -> Result<Self, OnnxError> {
        model.check_operators()?;
        Ok(Self {
            model,
            given,
            folder: Folder::new(model.weights(), given, waiting.is_some()),
            state: State { waiting, ..State::new(dropout) },
            sources: Sources::default(),
            scopes: vec![Scope::new(model.opset, Attributes::default())],
            origin: Origin::default(),
            most_nodes: MOST_NODES,
            visited: 0,
            built: 0,
            counted: 0,
        })
    }

    /// Adds the input at `position` of those that are given.
    pub(super) fn input(
        &mut self,
        name: TensorId,
        position: usize,
        may_be_shape: bool,
    ) -> Result<Value, OnnxError> {
        self.state.builder.set_origin(Origin::new(name.as_str(), Default::default()));
        let value = self.state.builder.input(name, self.given[position].info().clone())?;
        self.folder.positions.insert(value, position);
        self.sources.add_input(self.state.builder.graph(), value, may_be_shape);
        Ok(value)
    }

    /// Adds the model's own inputs, and the `further` ones.
    pub(super) fn declare(&mut self, further: &'a [TensorSpec]) -> Result<(), OnnxError> {
        let (specs, given) = (self.model.inputs(), self.given);
        if given.len() != specs.len() + further.len() {
            return Err(OnnxError::InputCount {
                expected: specs.len() + further.len(),
                given: given.len(),
            });
        }
        let nodes = self.model.resolved().steps.len();
        self.state.builder = Builder::with_capacity(2 * nodes);
        self.scopes[0].values[0].reserve(2 * nodes);
        for (position, spec) in specs.iter().chain(further).enumerate() {
            let given = given[position].info();
            if !spec.accepts(given) {
                return Err(OnnxError::Input { expected: spec.clone(), given: given.clone() });
            }
            let (name, value) =
                (spec.name().as_str(), self.input(spec.name().clone(), position, true)?);
            self.define(name, value.into());
            if let Some(which) = ops::OFFSETS.iter().position(|offset| *offset == name) {
                self.state.offsets[which] = Some(value);
            }
        }
        Ok(())
    }

    /// The model's outputs.
    pub(super) fn outputs(&mut self) -> Result<Vec<Value>, OnnxError> {
        let model = self.model;
        let output = |name: &'a TensorId| {
            self.state.builder.set_origin(Origin::new(name.as_str(), Default::default()));
            self.item(name.as_str())
                .and_then(|it| it.tensor())
                .map_err(|why| why.of_tensor(name.as_str()))
        };
        model.outputs().iter().map(output).collect()
    }

    /// The graph of the whole model, once all its nodes are imported.
    pub(super) fn into_whole(mut self) -> Result<Imported, OnnxError> {
        for (name, value) in self.model.outputs().iter().zip(self.outputs()?) {
            self.state.builder.output(name.clone(), value)?;
        }
        let graph = prune(std::mem::take(&mut self.state.builder).finish());
        self.finish(graph)
    }

    pub(super) fn finish(self, graph: Graph) -> Result<Imported, OnnxError> {
        work::check(&graph, self.model.weights())?;
        let shape_inputs = self.folder.inputs_read.into_iter().collect();
        Ok(Imported {
            graph,
            shape_inputs,
            shape_weights: self.folder.weights_read.into_iter().collect(),
        })
    }

    pub(super) fn scope(&self) -> &Scope<'a> {
        &self.scopes[self.scopes.len() - 1]
    }

    pub(super) fn define(&mut self, name: &'a str, item: Item) {
        if let Some(values) = self.scopes.last_mut().and_then(|scope| scope.values.last_mut()) {
            values.insert(name, item);
        }
    }

    /// What `name` has been defined as, so far.
    pub(super) fn defined(&self, name: &str) -> Option<&Item> {
        self.scope().values.iter().rev().find_map(|values| values.get(name))
    }

    /// Imports a node. `resumed` has the results of the call that it waited for.
    pub(super) fn visit(
        &mut self,
        node: &'a NodeProto,
        origin: Origin,
        resumed: Option<Vec<Item>>,
    ) -> Result<(), OnnxError> {
        self.state.builder.set_origin(origin.clone());
        let outer = std::mem::replace(&mut self.origin, origin);
        let outcome = self.node(node, resumed);
        let origin = std::mem::replace(&mut self.origin, outer);
        outcome.map_err(|why| OnnxError::Node {
            node: origin.name.to_string(),
            operator: node.op_type.clone(),
            reason: why.0,
        })
    }

    fn node(&mut self, proto: &'a NodeProto, resumed: Option<Vec<Item>>) -> Result<(), Refusal> {
        let early = ops::find_early(proto, self.opset()).map(Callee::Operator);
        let Some(callee) = early.or_else(|| self.model.library.find(proto)) else {
            refuse!("Serigraph lacks this operator");
        };
        self.spend(visiting(proto, self.scope().attributes.count()))?;
        let inputs = proto.input.iter().map(|name| self.item(name));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
        let rank = |&x: &Value| self.state.builder.graph().info(x).rank();
        if inputs.iter().any(|item| matches!(item, Item::Tensor(x) if rank(x) > LARGEST_RANK)) {
            refuse!("one of its inputs has over {LARGEST_RANK} axes");
        }
        let is_narrow = |item: &Item| matches!(item, Item::Tensor(x) if self.narrow(*x).is_some());
        if !self.model.narrow.is_empty()
            && !ops::takes_narrow(proto)
            && inputs.iter().any(is_narrow)
        {
            refuse!(
                "Serigraph only dequantises weights of fewer than 8 bits; store this one wider"
            );
        }
        let attributes = Attributes::of(proto, &self.scope().attributes)?;
        let results = match callee {
            Callee::Operator(Operator::Tensors(import)) => {
                let mut given = inputs.iter().filter(|item| !matches!(item, Item::Absent));
                given.try_for_each(|item| item.tensor().map(drop))?;
                let results = import(&mut Node::new(self, proto, attributes, inputs, resumed))?;
                results.into_iter().map(Item::Tensor).collect()
            }
            Callee::Operator(Operator::Items(import)) => {
                import(&mut Node::new(self, proto, attributes, inputs, resumed))?
            }
            Callee::Function(function) => match resumed {
                Some(results) => results,
                None => self.call(function, attributes, inputs)?,
            },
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

    /// Starts the scope of a `function` that is called with `attributes`.
    pub(super) fn enter(
        &mut self,
        function: &'a FunctionProto,
        attributes: Attributes<'a>,
    ) -> Result<(), Refusal> {
        let own = function.opset_import.iter().find(|opset| is_standard(&opset.domain));
        let opset = own.map_or(self.opset(), |opset| opset.version);
        if !OPSETS.contains(&opset) {
            refuse!("{}", OnnxError::Opset { version: opset });
        }
        let names = function.input.iter().chain(&function.output);
        let names = names.chain(function.attribute_proto.iter().map(|default| &default.name));
        let names = names.chain(function.opset_import.iter().map(|opset| &opset.domain));
        self.spend(reading(names.map(String::len)))?;
        self.scopes.push(Scope::new(opset, attributes.or(&function.attribute_proto)));
        Ok(())
    }

    /// Inlines `function`, unless a node within it must wait.
    fn call(
        &mut self,
        function: &'a FunctionProto,
        attributes: Attributes<'a>,
        mut inputs: Vec<Item>,
    ) -> Items {
        if inputs.len() > function.input.len() {
            refuse!("its function takes {} inputs, not {}", function.input.len(), inputs.len());
        }
        inputs.resize(function.input.len(), Item::Absent);
        self.enter(function, attributes)?;
        function
            .input
            .iter()
            .zip(&inputs)
            .for_each(|(name, input)| self.define(name, input.clone()));
        let results = self.body(&function.node, &mut function.output.iter());
        self.scopes.pop();
        if let Some(waiting) = self.state.waiting.as_mut().filter(|waiting| waiting.is_blocked) {
            let (results, body) = (function.output.len(), Some(Body::Function));
            waiting.request = Some(Request { call: Call::Once, operands: inputs, results, body });
        }
        results
    }

    /// Imports the nodes of a function or a subgraph, whose inputs are defined. If one must wait,
    /// what it asked for is forgotten: the whole body is then run by itself.
    fn body(
        &mut self,
        nodes: &'a [NodeProto],
        outputs: &mut dyn Iterator<Item = &'a String>,
    ) -> Items {
        if self.scopes.iter().map(|scope| scope.values.len()).sum::<usize>() > DEEPEST_NESTING + 1 {
            refuse!("functions and subgraphs lie over {DEEPEST_NESTING} deep; flatten the model");
        }
        let unknowns = self.state.waiting.as_ref().map_or(0, |waiting| waiting.unknowns.len());
        let outcome =
            nodes.iter().try_for_each(|node| self.visit(node, origin(node, &self.origin), None));
        self.state.builder.set_origin(self.origin.clone());
        if let Some(waiting) = &mut self.state.waiting {
            waiting.unknowns.truncate(unknowns);
            waiting.request = None;
        }
        outcome.map_err(|error| Refusal(error.to_string()))?;
        outputs.map(|name| self.item(name)).collect()
    }

    pub(super) fn item(&mut self, name: &'a str) -> Result<Item, Refusal> {
        if name.is_empty() {
            return Ok(Item::Absent);
        }
        if let Some(item) = self.defined(name) {
            return Ok(item.clone());
        }
        let (resolved, builder) = (self.model.resolved(), &mut self.state.builder);
        let value = if let Some((tensor, position)) = resolved.constants.get(name) {
            builder.set_origin(resolved.origins[*position].clone());
            let constant = builder.push(Op::Constant(tensor.clone()), &[])?;
            builder.set_origin(self.origin.clone());
            constant
        } else if let Some((name, weight)) = self.model.weights().entry(name) {
            builder.push(Op::Parameter { name: name.clone(), info: weight.info().clone() }, &[])?
        } else {
            refuse!("`{name}` is no input, no weight and no output of an earlier node");
        };
        self.define(name, value.into());
        Ok(value.into())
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
        if self.visited.max(self.built) > self.most_nodes {
            refuse!(
                "with its functions inlined and its loops unrolled, the model has over \
                 {} nodes; use fewer steps, or a smaller model",
                self.most_nodes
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

    fn source(&mut self, value: Value) -> Source {
        self.sources.of(self.state.builder.graph(), value)
    }

    fn narrow(&self, value: Value) -> Option<&'a Narrow> {
        match self.state.builder.graph().producer(value).op() {
            Op::Parameter { name, .. } => self.model.narrow.get(name),
            _ => None,
        }
    }

    fn known(&mut self, value: Value) -> Result<Tensor, Refusal> {
        let graph = self.state.builder.graph();
        if let Some(waiting) = &mut self.state.waiting {
            let wanted = self.sources.unknowns(graph, value, |input| self.folder.can_read(input));
            if !wanted.is_empty() {
                waiting
                    .unknowns
                    .extend(wanted.into_iter().map(|it| (it, self.origin.name.clone())));
                return Err(waiting.block());
            }
        }
        self.folder.fold(graph, value)
    }
}
