//! The tensors whose gradient would have to pass a quantiser.

use std::collections::HashSet;

use crate::Model;
use crate::file::nodes::subgraphs;
use crate::file::order::reads;
use crate::file::proto::NodeProto;
use crate::model::library::Callee;
use crate::parameters::role::reads_values;

/// Whether the node rounds its first input to integers. Every other integer operator that takes a
/// computed tensor gets it from one of these.
fn quantizes(node: &NodeProto) -> bool {
    ["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"].contains(&&*node.op_type)
}

/// Whether an input only decides something, so that its true gradient is zero.
fn is_flat(operator: &str, position: usize) -> bool {
    match (operator, position) {
        (
            "ArgMax" | "ArgMin" | "Hardmax" | "NonZero" | "IsNaN" | "IsInf" | "Sign" | "Detach",
            _,
        )
        | ("Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual", _)
        | ("Gather" | "GatherElements" | "GatherND", 1)
        | ("Where", 0) => true,
        _ => !reads_values(operator, position),
    }
}

#[doc(hidden)]
impl Model {
    /// Whether a quantiser is in the subgraphs of `node`, or in the function that it calls.
    fn holds_quantizer(&self, node: &NodeProto) -> bool {
        let is_call = matches!(self.library.find(node), Some(Callee::Function(_)));
        (is_call || subgraphs(node).next().is_some())
            && self.library.reachable(std::slice::from_ref(node)).into_iter().any(quantizes)
    }

    /// The tensors of the main graph that get to `output` through a quantiser, whatever other
    /// ways they have. A function or a subgraph that holds one counts as one.
    pub fn before_quantizers<'a>(&'a self, output: &'a str) -> HashSet<&'a str> {
        let (mut live, mut before) = (HashSet::from([output]), HashSet::new());
        if !self.library.reachable(&self.nodes).into_iter().any(quantizes) {
            return before;
        }
        for node in self.nodes.iter().rev() {
            let is_in = |set: &HashSet<&str>| node.output.iter().any(|x| set.contains(x.as_str()));
            if !is_in(&live) {
                continue;
            }
            let are_all_before = is_in(&before) || self.holds_quantizer(node);
            for (position, name) in reads(node).into_iter().enumerate() {
                if name.is_empty() || is_flat(&node.op_type, position) {
                    continue;
                }
                live.insert(name);
                if are_all_before || position == 0 && quantizes(node) {
                    before.insert(name.as_str());
                }
            }
        }
        before
    }
}
