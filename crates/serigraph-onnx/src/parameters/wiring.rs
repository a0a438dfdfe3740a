//! A model's nodes as one list, with its functions and subgraphs in place, and what flows where.

use std::collections::HashMap;

use crate::Model;
use crate::file::nodes::subgraphs;
use crate::file::proto::{FunctionProto, GraphProto, NodeProto};
use crate::limits::{DEEPEST_NESTING, MOST_NODES};
use crate::model::library::Callee;
use crate::parameters::role::{Role, is_product, reads_values, rearranges, role_of};

/// No exporter puts more nodes between a weight and its layer. Past that, a node is a user.
pub(crate) const LONGEST_DETOUR: usize = 16;

/// The operator of a step that only hands an input to a function or a subgraph.
pub(crate) const ENTER: &str = "(enter)";

/// Past this many operands and results, a function is not looked into.
const MOST_ENDS: usize = 4 * MOST_NODES;

/// A position in [`Wiring::wires`].
pub(crate) type WireId = usize;

/// One input of one step.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(crate) step: usize,
    pub(crate) position: usize,
}

/// A tensor.
#[derive(Default)]
pub(crate) struct Wire<'a> {
    pub(crate) name: &'a str,
    maker: Option<usize>,
    pub(crate) readers: Vec<Port>,
    /// Whether its values depend on those of the model's inputs.
    pub(crate) is_fed: bool,
    /// Whether a layer has worked on it, and whether one will.
    pub(crate) follows_layer: bool,
    pub(crate) precedes_layer: bool,
    pub(crate) is_output: bool,
}

/// Where a node lies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Nesting<'a> {
    pub(crate) depth: usize,
    /// The outermost call of a function that it is in.
    pub(crate) caller: Option<&'a NodeProto>,
}

pub(crate) struct Step<'a> {
    pub(crate) node: &'a NodeProto,
    pub(crate) operator: &'a str,
    /// The node's inputs, and then what its subgraphs give.
    pub(crate) inputs: Vec<Option<WireId>>,
    /// The position among the node's inputs of its own first.
    pub(crate) first: usize,
    pub(crate) outputs: Vec<WireId>,
    pub(crate) place: Nesting<'a>,
}

impl Step<'_> {
    pub(crate) fn input(&self, position: usize) -> Option<WireId> {
        *self.inputs.get(position)?
    }

    /// Whether its result is its one operand, at most converted or rearranged.
    pub(crate) fn passes_on(&self) -> bool {
        (rearranges(self.operator) || self.operator == ENTER) && self.outputs.len() == 1
    }

    fn operands(&self) -> impl Iterator<Item = WireId> {
        let read =
            self.inputs.iter().enumerate().filter(|(at, _)| reads_values(self.operator, *at));
        read.filter_map(|(_, input)| *input)
    }
}

type Names<'a> = HashMap<&'a str, WireId>;

pub(crate) struct Wiring<'a> {
    pub(crate) model: &'a Model,
    pub(crate) steps: Vec<Step<'a>>,
    pub(crate) wires: Vec<Wire<'a>>,
    /// The tensors of the main graph.
    pub(crate) names: Names<'a>,
    ends: usize,
}

impl<'a> Wiring<'a> {
    pub(crate) fn new(model: &'a Model) -> Self {
        let (steps, wires, mut names) = Default::default();
        let mut wiring = Self { model, steps, wires, names: Names::new(), ends: 0 };
        for input in &model.inputs {
            let wire = wiring.named(input.name().as_str(), &mut names);
            wiring.wires[wire].is_fed = true;
        }
        wiring.add_nodes(&model.nodes, &mut names, Nesting::default());
        for output in &model.outputs {
            let wire = wiring.named(output.as_str(), &mut names);
            wiring.wires[wire].is_output = true;
        }
        wiring.names = names;
        for at in (0..wiring.steps.len()).rev() {
            let step = &wiring.steps[at];
            if wiring.is_layer(step) || step.outputs.iter().any(|&x| wiring.wires[x].precedes_layer)
            {
                step.operands().for_each(|x| wiring.wires[x].precedes_layer = true);
            }
        }
        wiring
    }

    pub(crate) fn maker(&self, wire: WireId) -> Option<&Step<'a>> {
        Some(&self.steps[self.wires[wire].maker?])
    }

    /// What made `wire`, behind the steps that only pass it on.
    pub(crate) fn source(&self, wire: WireId) -> Option<&Step<'a>> {
        let earlier = |step: &&Step<'a>| match step.passes_on() || step.operator == "Dropout" {
            true => self.maker(step.operands().next()?),
            false => None,
        };
        std::iter::successors(self.maker(wire), earlier).take(LONGEST_DETOUR).last()
    }

    /// Whether the step has an input at `position` that does not depend on the model's inputs.
    pub(crate) fn is_stored(&self, step: &Step<'_>, position: usize) -> bool {
        step.input(position).is_some_and(|wire| !self.wires[wire].is_fed)
    }

    /// Whether the step is a product, a lookup or a normalisation with weights.
    pub(crate) fn is_layer(&self, step: &Step<'_>) -> bool {
        let is_weight = |at: usize| match role_of(step.operator, at) {
            Role::Matrix | Role::Parameter | Role::Table => true,
            _ => at == 1 && is_product(step.operator),
        };
        step.outputs.iter().any(|&wire| self.wires[wire].is_fed)
            && (0..step.inputs.len()).any(|at| self.is_stored(step, at) && is_weight(at))
    }

    fn add_wire(&mut self, wire: Wire<'a>) -> WireId {
        self.wires.push(wire);
        self.wires.len() - 1
    }

    /// A name that nothing has made is a weight's.
    fn named(&mut self, name: &'a str, names: &mut Names<'a>) -> WireId {
        *names.entry(name).or_insert_with(|| self.add_wire(Wire { name, ..Wire::default() }))
    }

    fn add_step(&mut self, mut step: Step<'a>, results: &[&'a str]) -> Vec<WireId> {
        let (at, is_fed) = (self.steps.len(), step.operands().any(|x| self.wires[x].is_fed));
        for (position, input) in step.inputs.iter().enumerate() {
            input.iter().for_each(|&x| self.wires[x].readers.push(Port { step: at, position }));
        }
        for &name in results {
            let wire = Wire { name, maker: Some(at), is_fed, ..Wire::default() };
            step.outputs.push(self.add_wire(wire));
        }
        let follows = self.is_layer(&step) || step.operands().any(|x| self.wires[x].follows_layer);
        step.outputs.iter().for_each(|&x| self.wires[x].follows_layer = follows);
        self.steps.push(step);
        self.steps[at].outputs.clone()
    }

    /// The wire on which input `position` of `node` arrives within its function or subgraph.
    fn enter(&mut self, outer: &mut Step<'a>, position: usize) -> Option<WireId> {
        let wire = outer.inputs.get_mut(position)?.take()?;
        let (inputs, outputs) = (vec![Some(wire)], Vec::new());
        let step = Step { operator: ENTER, inputs, first: position, outputs, ..*outer };
        self.add_step(step, &[self.wires[wire].name]).pop()
    }

    fn add_nodes(&mut self, nodes: &'a [NodeProto], names: &mut Names<'a>, place: Nesting<'a>) {
        for node in nodes {
            self.ends += 1 + node.input.len() + node.output.len();
            let inputs = node.input.iter().map(|x| (!x.is_empty()).then(|| self.named(x, names)));
            let (inputs, operator) = (inputs.collect(), node.op_type.as_str());
            let mut step = Step { node, operator, inputs, first: 0, outputs: Vec::new(), place };
            let outputs = match self.model.library.find(node) {
                Some(Callee::Function(function))
                    if place.depth < DEEPEST_NESTING && self.ends < MOST_ENDS =>
                {
                    self.add_call(step, function)
                }
                _ => {
                    subgraphs(node).for_each(|graph| self.add_subgraph(&mut step, graph, names));
                    self.add_step(step, &Vec::from_iter(node.output.iter().map(String::as_str)))
                }
            };
            names.extend(node.output.iter().map(String::as_str).zip(outputs));
        }
    }

    fn add_call(&mut self, mut call: Step<'a>, function: &'a FunctionProto) -> Vec<WireId> {
        self.ends += function.input.len() + function.output.len();
        let given = function.input.iter().enumerate();
        let given =
            given.filter_map(|(at, name)| Some((name.as_str(), self.enter(&mut call, at)?)));
        let mut names = Names::from_iter(given);
        let caller = call.place.caller.or(Some(call.node));
        self.add_nodes(&function.node, &mut names, Nesting { depth: call.place.depth + 1, caller });
        function.output.iter().map(|name| self.named(name, &mut names)).collect()
    }

    fn add_subgraph(&mut self, outer: &mut Step<'a>, graph: &'a GraphProto, names: &mut Names<'a>) {
        let results = graph.node.iter().flat_map(|node| &node.output);
        let own = graph.input.iter().map(|input| &input.name).chain(results);
        let hidden = Vec::from_iter(own.map(|name| (name.as_str(), names.get(&**name).copied())));
        self.ends += hidden.len() + graph.output.len();
        // What a `Scan` takes a slice of at a time may be the weights of a stack of layers.
        let scanned = outer.node.attribute.iter().find(|own| own.name == "num_scan_inputs");
        let scanned = scanned.map_or(0, |own| usize::try_from(own.i).unwrap_or(0));
        for (from_end, input) in graph.input.iter().rev().enumerate() {
            let position = outer.node.input.len().checked_sub(from_end + 1);
            let entered =
                position.filter(|_| from_end < scanned).and_then(|at| self.enter(outer, at));
            let name = input.name.as_str();
            let state = Wire { name, is_fed: true, follows_layer: true, ..Wire::default() };
            names.insert(name, entered.unwrap_or_else(|| self.add_wire(state)));
        }
        self.add_nodes(&graph.node, names, Nesting { depth: outer.place.depth + 1, ..outer.place });
        for output in &graph.output {
            let wire = self.named(&output.name, names);
            // A loop's results go round again.
            self.wires[wire].precedes_layer |= !graph.input.is_empty();
            outer.inputs.push(Some(wire));
        }
        for (name, wire) in hidden {
            match wire {
                Some(wire) => names.insert(name, wire),
                None => names.remove(name),
            };
        }
    }
}
