//! What a node says of itself, whatever its operator.

use serigraph_graph::Origin;

use crate::file::proto::{GraphProto, NodeProto};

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
    let attribute = |name| proto.attribute.iter().find(|attribute| attribute.name == name);
    let number = |name| attribute(name).and_then(|a| u32::try_from(a.i).ok());
    let mut placement = outer.placement;
    placement.device = number("__ipu_number").or(placement.device);
    placement.stage = number("__pipeline_stage").or(placement.stage);
    placement.phase = number("__execution_phase").or(placement.phase);
    let name = proto.output.first().filter(|_| proto.name.is_empty()).unwrap_or(&proto.name);
    Origin::new(name.as_str(), placement)
}
