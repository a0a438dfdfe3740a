//! Puts each node after those that it reads. Tools that edit models often leave them otherwise.

use std::collections::{HashMap, HashSet};

use crate::OnnxError;
use crate::file::nodes::{origin, subgraphs};
use crate::file::proto::{GraphProto, NodeProto};

/// The names that `node` reads, with those that its subgraphs take from outside.
pub(crate) fn reads(node: &NodeProto) -> Vec<&String> {
    let mut names = Vec::from_iter(&node.input);
    names.extend(subgraphs(node).flat_map(captures));
    names
}

/// The names that a subgraph takes from outside.
pub(crate) fn captures(graph: &GraphProto) -> Vec<&String> {
    let results = graph.node.iter().flat_map(|node| &node.output);
    let own: HashSet<_> = graph.input.iter().map(|input| &input.name).chain(results).collect();
    let outputs = graph.output.iter().map(|output| &output.name);
    graph.node.iter().flat_map(reads).chain(outputs).filter(|name| !own.contains(name)).collect()
}

/// The nodes' positions in an order that can run: their own, wherever that can.
fn runnable_order(nodes: &[NodeProto]) -> Result<Vec<usize>, OnnxError> {
    let mut producers = HashMap::new();
    for (position, node) in nodes.iter().enumerate().rev() {
        producers.extend(node.output.iter().filter(|name| !name.is_empty()).map(|n| (n, position)));
    }
    let (mut entered, mut placed) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    let mut order = Vec::with_capacity(nodes.len());
    for first in 0..nodes.len() {
        if std::mem::replace(&mut entered[first], true) {
            continue;
        }
        // Each node that waits, and what it has yet to read. Recursion would overflow the stack.
        let mut waiting = vec![(first, reads(&nodes[first]).into_iter())];
        while let Some((reader, unread)) = waiting.last_mut() {
            let pending = |name| Some((name, *producers.get(name).filter(|&&at| !placed[at])?));
            let Some((name, producer)) = unread.find_map(pending) else {
                placed[*reader] = true;
                order.push(*reader);
                waiting.pop();
                continue;
            };
            if std::mem::replace(&mut entered[producer], true) {
                return Err(OnnxError::Node {
                    node: origin(&nodes[*reader], &Default::default()).name.to_string(),
                    operator: nodes[*reader].op_type.clone(),
                    reason: format!(
                        "it is in a cycle: it reads `{name}`, which is computed from its own \
                         result; export the model again"
                    ),
                });
            }
            waiting.push((producer, reads(&nodes[producer]).into_iter()));
        }
    }
    Ok(order)
}

/// Sorts `nodes`, and those of their subgraphs.
pub(crate) fn sort(nodes: &mut Vec<NodeProto>) -> Result<(), OnnxError> {
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
        attribute.g.iter_mut().try_for_each(|graph| sort(&mut graph.node))?;
    }
    let order = runnable_order(nodes)?;
    if !order.is_sorted() {
        *nodes = order.into_iter().map(|position| std::mem::take(&mut nodes[position])).collect();
    }
    Ok(())
}
