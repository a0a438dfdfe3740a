//! What every import would work out again of the main graph.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serigraph_core::Tensor;
use serigraph_graph::Origin;

use super::library::Library;
use crate::file::nodes::{is_standard, origin};
use crate::file::proto::NodeProto;
use crate::file::tensor;

pub(crate) struct Resolved {
    /// Of each node.
    pub(crate) origins: Vec<Origin>,
    /// The tensor and the position of each `Constant` node, which is imported where it is read.
    pub(crate) constants: HashMap<Box<str>, (Arc<Tensor>, usize)>,
    /// The positions of the other nodes.
    pub(crate) steps: Vec<u32>,
    /// The operators that Serigraph lacks.
    pub(crate) lacking: Vec<String>,
}

fn constant(node: &NodeProto) -> Option<(&str, Tensor)> {
    let is_constant = node.op_type == "Constant" && is_standard(&node.domain);
    let ([name], true) = (&node.output[..], is_constant) else { return None };
    let value = node.attribute.iter().find(|attribute| attribute.name == "value")?;
    Some((name, tensor::inline(value.t.as_deref()?).ok()?))
}

impl Resolved {
    pub(super) fn new(nodes: &[NodeProto], library: &Library) -> Self {
        let (mut constants, mut steps) = (HashMap::default(), Vec::new());
        let mut distinct = HashSet::<Arc<Tensor>>::default();
        for (position, node) in nodes.iter().enumerate() {
            let Some((name, tensor)) = constant(node) else {
                steps.push(position as u32);
                continue;
            };
            let tensor = distinct.get(&tensor).cloned().unwrap_or_else(|| tensor.into());
            distinct.insert(tensor.clone());
            constants.insert(name.into(), (tensor, position));
        }
        let census = library.census(nodes).into_iter();
        Self {
            origins: nodes.iter().map(|node| origin(node, &Origin::default())).collect(),
            constants,
            steps,
            lacking: census
                .filter_map(|(name, usage)| (!usage.supported).then_some(name))
                .collect(),
        }
    }
}
