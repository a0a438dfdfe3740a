//! A model's tensors and nodes by name, and the pruning that anchors some of them as outputs.

use std::collections::HashSet;
use std::sync::Arc;

use serigraph_core::TensorId;
use serigraph_graph::Origin;

use crate::file::nodes::origin;
use crate::file::order::reads;
use crate::{Model, OnnxError, TensorSpec};

/// Names are compared by this many of their last characters, since the cost is quadratic.
const COMPARED: usize = 96;

#[doc(hidden)]
impl Model {
    /// The model that gives `anchors`, without the nodes and inputs that they do not need. With no
    /// anchors, it keeps its own outputs and all its inputs.
    pub fn anchored(mut self, anchors: Vec<TensorId>) -> Result<Self, OnnxError> {
        let chosen = !anchors.is_empty();
        if chosen {
            self.check_names(&anchors)?;
            self.pruned.extend(std::mem::replace(&mut self.outputs, anchors));
        }
        let mut needed: HashSet<_> = self.outputs.iter().map(TensorId::as_str).collect();
        let mut live = Vec::with_capacity(self.nodes.len());
        for node in self.nodes.iter().rev() {
            let wanted = node.output.iter().any(|name| needed.contains(name.as_str()));
            if wanted {
                needed
                    .extend(reads(node).into_iter().map(String::as_str).filter(|n| !n.is_empty()));
            }
            live.push(wanted);
        }
        let unread = |input: &mut TensorSpec| chosen && !needed.contains(input.name().as_str());
        let pruned = self.inputs.extract_if(.., unread).map(|input| input.name().clone());
        self.pruned.extend(pruned);
        self.pruned.retain(|name| !self.outputs.contains(name));
        self.nodes.retain(|_| live.pop() == Some(true));
        self.resolved.take();
        Ok(self)
    }

    /// Whether `name` is an input or an output of the file that the anchors left out.
    pub fn is_pruned(&self, name: &str) -> bool {
        let inputs = || self.inputs.iter().map(|input| input.name().as_str());
        self.pruned.iter().any(|end| end.as_str() == name) && inputs().all(|input| input != name)
    }

    /// The name that a graph gives the node which makes each tensor of the main graph.
    pub fn makers(&self) -> impl Iterator<Item = (&str, Arc<str>)> {
        self.nodes.iter().flat_map(|node| {
            let name = origin(node, &Origin::default()).name;
            node.output.iter().map(move |tensor| (tensor.as_str(), name.clone()))
        })
    }

    /// The name and the placement attributes of every node, in subgraphs and functions too.
    pub fn origins(&self) -> Vec<Origin> {
        let nodes = self.library.reachable(&self.nodes).into_iter();
        nodes.map(|node| origin(node, &Origin::default())).collect()
    }

    /// The operator of the first node that a graph calls `name`.
    pub fn operator_of(&self, name: &str) -> Option<&str> {
        let mut nodes = self.library.reachable(&self.nodes).into_iter();
        nodes.find(|node| *origin(node, &Origin::default()).name == *name).map(|it| &*it.op_type)
    }

    /// Whether any of its nodes is of the operator `name`.
    pub fn has_operator(&self, name: &str) -> bool {
        self.library.reachable(&self.nodes).iter().any(|node| node.op_type == name)
    }

    fn check_names(&self, anchors: &[TensorId]) -> Result<(), OnnxError> {
        let given = self.inputs.iter().map(TensorSpec::name);
        let given = given.chain(self.weights().iter().map(|(name, _)| name)).map(TensorId::as_str);
        let computed = self.nodes.iter().flat_map(|node| &node.output).map(String::as_str);
        let known: HashSet<_> = given.chain(computed).filter(|name| !name.is_empty()).collect();
        let Some(name) = anchors.iter().map(TensorId::as_str).find(|name| !known.contains(name))
        else {
            return Ok(());
        };
        let end = |name: &str| String::from_iter(name.chars().rev().take(COMPARED));
        let distance = |other: &&str| strsim::levenshtein(&end(name), &end(other));
        // A viewer shows the names of nodes more readily than those of their results.
        let node = self.nodes.iter().find(|node| node.name == name);
        let nearest = node.and_then(|node| node.output.first()).map(String::as_str);
        let nearest = nearest.or_else(|| known.into_iter().min_by_key(|&n| (distance(&n), n)));
        Err(OnnxError::UnknownAnchor { name: name.into(), nearest: nearest.unwrap_or("").into() })
    }
}
