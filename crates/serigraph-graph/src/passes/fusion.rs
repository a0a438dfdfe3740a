//! Groups the nodes that a backend can run as one step.

use smallvec::SmallVec;

use crate::{Graph, Node, Value};

/// Most groups have one node.
type Nodes<'g> = SmallVec<[&'g Node; 2]>;

/// What a backend can do with a node in a fused step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// An elementwise node, which can stand anywhere in a group.
    Member,
    /// An elementwise node that joins only others of its kind.
    Apart,
    /// A heavy node that can apply a group's members to its results as it makes them.
    Anchor,
    /// A node that runs by itself.
    Alone,
}

/// Partitions the nodes into groups of at most `max_nodes`, in execution order.
///
/// A group's last node makes its only result that is used outside it. A group has at most one
/// anchor, whose operands all come from outside, and all its nodes have one shape and placement.
pub fn fusion_groups(
    graph: &Graph,
    max_nodes: usize,
    role: impl Fn(&Node) -> Fusion,
) -> Vec<Nodes<'_>> {
    fusion_groups_keeping(graph, max_nodes, role, [])
}

/// The same, where each of the values `kept` must end a group, as one that a later kernel reaches back for.
#[doc(hidden)]
pub fn fusion_groups_keeping(
    graph: &Graph,
    max_nodes: usize,
    role: impl Fn(&Node) -> Fusion,
    kept: impl IntoIterator<Item = Value>,
) -> Vec<Nodes<'_>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Readers {
        None,
        MembersOf(usize),
        Others,
    }
    let mut readers = vec![Readers::None; graph.nodes.len()];
    for value in graph.outputs.iter().map(|output| output.value).chain(kept) {
        readers[graph.position(value)] = Readers::Others;
    }
    let is_apart = |node: &Node| role(node) == Fusion::Apart;
    let follows = anchors_followed(graph, &role);
    // The nodes, whether one is an anchor, and the anchor that any of them follow.
    let mut groups: Vec<(Nodes<'_>, bool, Option<usize>)> = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let role = role(node);
        let admits = |(nodes, anchored, followed): &(Nodes<'_>, bool, Option<usize>)| {
            // What follows another anchor, such as its bias, stays with that one.
            let belongs =
                follows[position].zip(*followed).is_none_or(|(own, theirs)| own == theirs);
            nodes.len() < max_nodes
                && nodes[0].origin.placement == node.origin.placement
                && is_apart(nodes[0]) == is_apart(node)
                && match role {
                    Fusion::Member => belongs,
                    Fusion::Anchor => !anchored,
                    other => other == Fusion::Apart,
                }
        };
        let group = match readers[position] {
            Readers::MembersOf(group) if admits(&groups[group]) => group,
            _ => {
                groups.push((Nodes::new(), false, None));
                groups.len() - 1
            }
        };
        groups[group].0.push(node);
        groups[group].1 |= role == Fusion::Anchor;
        groups[group].2 = groups[group].2.or(follows[position]);
        let reader = match role {
            Fusion::Member | Fusion::Apart => Readers::MembersOf(group),
            _ => Readers::Others,
        };
        for &input in &node.inputs {
            let known = &mut readers[graph.position(input)];
            *known = if [Readers::None, reader].contains(known) { reader } else { Readers::Others };
        }
    }
    groups.iter_mut().for_each(|(nodes, ..)| nodes.reverse());
    groups.into_iter().rev().map(|(nodes, ..)| nodes).collect()
}

/// For each node, the position of the latest anchor whose result passes from member to member, with
/// no other use, until it gets there.
fn anchors_followed(graph: &Graph, role: impl Fn(&Node) -> Fusion) -> Vec<Option<usize>> {
    let (uses, mut follows) = (graph.use_counts(), Vec::with_capacity(graph.nodes.len()));
    for (position, node) in graph.nodes.iter().enumerate() {
        let passed_on = node.inputs.iter().filter(|&&input| {
            // Where a step has to end, it is best to hand on bytes.
            let widens = graph.info(input).dtype().size() == 1
                && graph.info(node.result()).dtype().size() > 1;
            uses[input.0] == 1
                && !widens
                && graph.producer(input).origin.placement == node.origin.placement
        });
        follows.push(match role(node) {
            Fusion::Anchor => Some(position),
            Fusion::Member => passed_on.filter_map(|&input| follows[graph.position(input)]).max(),
            Fusion::Apart | Fusion::Alone => None,
        });
    }
    follows
}
