//! Outputs that are sequences of a fixed length.

use foldhash::{HashMap, HashSet};

use crate::file::nodes::is_standard;
use crate::file::order::reads;
use crate::file::proto::{GraphProto, NodeProto, ValueInfoProto};

/// Replaces each output `y` that a `SequenceConstruct` makes by the outputs `y.0`, `y.1` and so on.
pub(crate) fn number_sequences(graph: &mut GraphProto) {
    let constructs =
        |node: &NodeProto| node.op_type == "SequenceConstruct" && is_standard(&node.domain);
    if !graph.node.iter().any(constructs) {
        return;
    }
    let read = HashSet::from_iter(graph.node.iter().flat_map(reads));
    let outputs = graph.output.iter().map(|output| &output.name);
    let unread = HashSet::from_iter(outputs.filter(|name| !read.contains(name)).cloned());
    let ends = |node: &mut NodeProto| {
        constructs(node) && matches!(&node.output[..], [y] if unread.contains(y))
    };
    let mut parts = HashMap::from_iter(
        graph.node.extract_if(.., ends).map(|it| (it.output[0].clone(), it.input)),
    );
    for output in std::mem::take(&mut graph.output) {
        let Some(parts) = parts.remove(&output.name) else {
            graph.output.push(output);
            continue;
        };
        for (number, part) in parts.into_iter().enumerate() {
            let (name, op_type) = (format!("{}.{number}", output.name), "Identity".into());
            let (input, output) = (vec![part], vec![name.clone()]);
            graph.node.push(NodeProto { op_type, input, output, ..NodeProto::default() });
            graph.output.push(ValueInfoProto { name, ..ValueInfoProto::default() });
        }
    }
}
