//! Moves the large tensors of nodes, subgraphs and functions among the model's weights.

use std::collections::HashSet;

use serigraph_core::{Tensor, TensorId};
use serigraph_graph::{Weight, Weights};

use crate::OnnxError;
use crate::error::Refusal;
use crate::file::nodes::{ML, blame, is_standard, subgraphs};
use crate::file::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto};
use crate::file::tensor::Storage;
use crate::file::{ParseMemory, tables};
use crate::limits::LARGEST_INLINE_CONSTANT;

pub(crate) fn constant(name: String, attribute: AttributeProto) -> NodeProto {
    let (op_type, attribute) = ("Constant".into(), vec![attribute]);
    NodeProto { op_type, output: vec![name], attribute, ..NodeProto::default() }
}

/// Turns a graph's sparse initializers into `Constant` nodes, which fill them in when they run.
pub(crate) fn sparse_initializers_to_nodes(graph: &mut GraphProto) {
    let nodes = graph.sparse_initializer.drain(..).map(|sparse| {
        let name = sparse.values.as_ref().map(|values| values.name.clone()).unwrap_or_default();
        let sparse_tensor = Some(Box::new(sparse));
        let value = AttributeProto { sparse_tensor, ..AttributeProto::named("sparse_value") };
        constant(name, value)
    });
    let nodes: Vec<_> = nodes.collect();
    let names: HashSet<_> = nodes.iter().map(|node| &node.output[0]).collect();
    graph.input.retain(|input| !names.contains(&input.name));
    graph.node.splice(..0, nodes);
}

/// Hoists the tensors of the main graph's nodes and of `functions`. The main graph's own
/// `Constant` nodes give their names to their weights. Elsewhere names may repeat, so a weight
/// there gets a new one.
///
/// It returns the float tensors with axes in the main graph's `Constant` nodes, large or small.
pub(crate) fn hoist(
    graph: &mut GraphProto,
    functions: &mut [FunctionProto],
    storage: &mut Storage,
    weights: &mut Weights,
) -> Result<Vec<(TensorId, Weight)>, OnnxError> {
    let mut hoister = Hoister { storage, weights, taken: HashSet::new(), renamed: 0 };
    hoister.reserve_graph(graph);
    for function in functions.iter() {
        hoister.reserve(function.input.iter(), &function.node);
    }
    let mut floats = Vec::new();
    for mut node in std::mem::take(&mut graph.node) {
        let constant = hoister.constant(&mut node)?;
        if let Some(Constant { weight, .. }) = &constant
            && weight.info().dtype().is_float()
            && weight.info().rank() > 0
            && matches!(&node.attribute[..], [value] if value.t.is_some())
        {
            floats.push((node.output[0].as_str().into(), weight.clone()));
        }
        match constant.and_then(Constant::if_large) {
            Some(weight) => drop(hoister.weights.insert(node.output[0].as_str(), weight)),
            None => {
                hoister.subgraphs(&mut node)?;
                graph.node.push(node);
            }
        }
    }
    functions.iter_mut().try_for_each(|function| hoister.nested(&mut function.node))?;
    Ok(floats)
}

/// The tensor of a `Constant` node.
struct Constant {
    weight: Weight,
    is_large: bool,
}

impl Constant {
    fn if_large(self) -> Option<Weight> {
        self.is_large.then_some(self.weight)
    }
}

struct Hoister<'a> {
    storage: &'a mut Storage,
    weights: &'a mut Weights,
    /// The model's names that a new one could equal.
    taken: HashSet<String>,
    renamed: usize,
}

impl Hoister<'_> {
    fn reserve_graph(&mut self, graph: &GraphProto) {
        let inputs = graph.input.iter().map(|input| &input.name);
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
        let tensors = graph.initializer.iter().chain(sparse).map(|tensor| &tensor.name);
        self.reserve(inputs.chain(tensors), &graph.node);
    }

    fn reserve<'p>(&mut self, given: impl Iterator<Item = &'p String>, nodes: &'p [NodeProto]) {
        let names = given.chain(nodes.iter().flat_map(|node| &node.output));
        self.taken.extend(names.filter(|name| name.contains('#')).cloned());
        nodes.iter().flat_map(subgraphs).for_each(|graph| self.reserve_graph(graph));
    }

    fn constant(&mut self, node: &mut NodeProto) -> Result<Option<Constant>, OnnxError> {
        let ("Constant", [name], true) =
            (node.op_type.as_str(), &node.output[..], is_standard(&node.domain))
        else {
            return Ok(None);
        };
        if let Some(tensor) = node.attribute.iter().find_map(|a| a.t.as_ref()) {
            let weight = self.storage.weight(tensor).map_err(|why| why.of_tensor(name))?;
            let is_large = weight.info().elements() > LARGEST_INLINE_CONSTANT;
            return Ok(Some(Constant { weight, is_large: is_large || tensor.data_location != 0 }));
        }
        let [AttributeProto { name: kind, floats, ints, .. }] = &mut node.attribute[..] else {
            return Ok(None);
        };
        let list = match (kind.as_str(), floats.len(), ints.len()) {
            ("value_floats", len, _) if len > LARGEST_INLINE_CONSTANT => {
                Tensor::new([len], std::mem::take(floats))
            }
            ("value_ints", _, len) if len > LARGEST_INLINE_CONSTANT => {
                Tensor::new([len], std::mem::take(ints))
            }
            _ => return Ok(None),
        };
        let list = list.map_err(|error| Refusal::from(error).of_tensor(name))?;
        self.storage.memory.held += list.bytes().len();
        Ok(Some(Constant { weight: list.into(), is_large: true }))
    }

    /// Adds `weight` under a new name that starts with `stem`, and gives that.
    fn add(&mut self, stem: &str, weight: Weight) -> String {
        loop {
            self.renamed += 1;
            let name = format!("{stem}#{}", self.renamed);
            if !self.taken.contains(&name) {
                self.weights.insert(name.as_str(), weight);
                return name;
            }
        }
    }

    /// Makes the tables of a classical model further inputs of its node.
    fn tables(&mut self, node: &mut NodeProto) -> Result<(), OnnxError> {
        let mut before = ParseMemory::default();
        before.add_nodes(std::slice::from_ref(node));
        for (name, table) in tables::take(node).map_err(|why| blame(node, why))? {
            self.storage.memory.held += table.bytes().len();
            let (i, s) = (node.input.len() as i64, tables::HOISTED.into());
            node.input.push(self.add(&name, table.into()));
            node.attribute.push(AttributeProto { i, s, ..AttributeProto::named(&name) });
        }
        // The lists that it was decoded to, and as much again for the work on them.
        self.storage.memory.passing += 2 * before.held;
        Ok(())
    }

    /// Hoists what a node other than a `Constant` holds.
    fn subgraphs(&mut self, node: &mut NodeProto) -> Result<(), OnnxError> {
        if node.domain == ML {
            self.tables(node)?;
        }
        for graph in node.attribute.iter_mut().filter_map(|a| a.g.as_deref_mut()) {
            sparse_initializers_to_nodes(graph);
            let listed: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
            graph.input.retain(|input| !listed.contains(&input.name));
            let constants = graph.initializer.drain(..).map(|tensor| {
                let (name, t) = (tensor.name.clone(), Some(Box::new(tensor)));
                constant(name, AttributeProto { t, ..AttributeProto::named("value") })
            });
            graph.node.splice(..0, constants);
            self.nested(&mut graph.node)?;
        }
        Ok(())
    }

    fn nested(&mut self, nodes: &mut [NodeProto]) -> Result<(), OnnxError> {
        for node in nodes {
            self.subgraphs(node)?;
            let Some(weight) = self.constant(node)?.and_then(Constant::if_large) else { continue };
            let name = self.add(&node.output[0], weight);
            (node.op_type, node.input, node.attribute) = ("Identity".into(), vec![name], vec![]);
        }
        Ok(())
    }
}
