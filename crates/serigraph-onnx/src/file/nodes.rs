//! What a node says of itself, whatever its operator.

use serigraph_graph::Origin;

use crate::OnnxError;
use crate::error::Refusal;
use crate::file::proto::{AttributeProto, GraphProto, NodeProto};

/// The domain of classical machine learning.
pub(crate) const ML: &str = "ai.onnx.ml";

pub(crate) fn attribute<'a>(node: &'a NodeProto, name: &str) -> Option<&'a AttributeProto> {
    node.attribute.iter().find(|attribute| attribute.name == name)
}

/// What is wrong with `node`, as an error.
pub(crate) fn blame(node: &NodeProto, why: Refusal) -> OnnxError {
    let name = origin(node, &Origin::default()).name.to_string();
    OnnxError::Node { node: name, operator: node.op_type.clone(), reason: why.0 }
}

pub(crate) fn is_standard(domain: &str) -> bool {
    domain.is_empty() || domain == "ai.onnx"
}

/// The operator's name, after its domain unless that is the standard one.
pub(crate) fn qualified_name(node: &NodeProto) -> String {
    match is_standard(&node.domain) {
        true => node.op_type.clone(),
        false => format!("{}.{}", node.domain, node.op_type),
    }
}

/// The graphs in a node's attributes, such as a loop's body.
pub(crate) fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &GraphProto> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
}

/// The node's name, or else its first output's, and the placement that PopART's builder wrote.
/// Within a function or a subgraph, what it leaves unplaced goes with the `outer` node.
pub(crate) fn origin(proto: &NodeProto, outer: &Origin) -> Origin {
    let number = |name| attribute(proto, name).and_then(|a| u32::try_from(a.i).ok());
    let mut placement = outer.placement;
    placement.device = number("__ipu_number").or(placement.device);
    placement.stage = number("__pipeline_stage").or(placement.stage);
    placement.phase = number("__execution_phase").or(placement.phase);
    let name = proto.output.first().filter(|_| proto.name.is_empty()).unwrap_or(&proto.name);
    Origin::new(name.as_str(), placement)
}
