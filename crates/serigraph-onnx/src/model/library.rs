//! What a node's operator may mean: one of ours, or a function that the model defines.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::file::nodes::{qualified_name, subgraphs};
use crate::file::proto::{FunctionProto, NodeProto};
use crate::ops::{self, Operator};

pub(crate) enum Callee<'a> {
    Operator(Operator),
    Function(&'a FunctionProto),
}

/// How often a model names an operator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) count: usize,
    pub(crate) supported: bool,
}

/// A model's functions, by domain, name and overload.
pub(crate) struct Library(HashMap<[String; 3], FunctionProto>);

impl Library {
    pub(crate) fn new(functions: Vec<FunctionProto>) -> Self {
        let key = |f: &FunctionProto| [&f.domain, &f.name, &f.overload].map(String::clone);
        Self(functions.into_iter().map(|function| (key(&function), function)).collect())
    }

    pub(crate) fn find(&self, node: &NodeProto) -> Option<Callee<'_>> {
        let key = || [&node.domain, &node.op_type, &node.overload].map(String::clone);
        ops::find(node).map(Callee::Operator).or_else(|| self.0.get(&key()).map(Callee::Function))
    }

    /// `nodes`, those of their subgraphs, and once those of each function that they reach.
    pub(crate) fn reachable<'a>(&'a self, nodes: &'a [NodeProto]) -> Vec<&'a NodeProto> {
        let (mut found, mut entered) = (Vec::new(), HashSet::new());
        let mut pending = vec![nodes];
        while let Some(nodes) = pending.pop() {
            for node in nodes {
                pending.extend(subgraphs(node).map(|graph| &graph.node[..]));
                if let Some(Callee::Function(function)) = self.find(node)
                    && entered.insert(std::ptr::from_ref(function))
                {
                    pending.push(&function.node);
                }
            }
            found.extend(nodes);
        }
        found
    }

    /// The operators of all that is [reachable](Self::reachable) from `nodes`.
    pub(crate) fn census(&self, nodes: &[NodeProto]) -> BTreeMap<String, Usage> {
        let mut census = BTreeMap::new();
        for node in self.reachable(nodes) {
            let unused = Usage { count: 0, supported: true };
            let usage = census.entry(qualified_name(node)).or_insert(unused);
            usage.count += 1;
            usage.supported &= self.find(node).is_some();
        }
        census
    }
}
