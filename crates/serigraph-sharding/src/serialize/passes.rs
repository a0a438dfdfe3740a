//! Divides a graph into passes over the rows, and the work on whole tensors between them.

use std::collections::BTreeSet;

use serigraph_core::{DType, TensorId};
use serigraph_graph::{Builder, Graph, GraphError, Node, Op, Placement, ReduceOp, Value};

use crate::copy::{Copies, copy_node};
use crate::roots::Roots;
use crate::rules::Split;
use crate::{BatchSplit, RowsMix};

/// How a value is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Again wherever it is read, since it is a broadcast or no input feeds it.
    Repeated,
    /// Once, from whole operands.
    Whole,
    /// In pieces.
    Pieces,
    /// As a partial result of each piece, which this reduction combines.
    Partial(ReduceOp),
}

pub(super) enum Item<'g> {
    Whole(&'g Node),
    /// Nodes that one piece goes through before the next piece starts.
    Pass(Vec<&'g Node>),
}

pub(super) struct Passes<'g> {
    /// Where the rows lie in each value that is, or may be, taken in pieces.
    pub(super) rows: BatchSplit<'g>,
    pub(super) roles: Vec<Role>,
    pub(super) joins: Vec<RowsMix>,
    /// The last node that reads each value's pieces, by its result. `None` is after all of them.
    read_until: Vec<Option<Value>>,
}

/// One pass as a graph of its own, for all the rows.
pub(super) struct Region {
    pub(super) graph: Graph,
    splits: Vec<Option<Split>>,
    /// Its inputs and its outputs, as values of the whole graph.
    pub(super) reads: Vec<Value>,
    pub(super) writes: Vec<Value>,
}

impl Region {
    /// The graph for a piece of `len` of the `rows`. See [`BatchSplit::shard_graph`].
    pub(super) fn piece(&self, len: usize, rows: usize) -> Result<Graph, GraphError> {
        let (graph, splits) = (&self.graph, self.splits.clone());
        let outputs = graph.outputs().iter().map(|output| splits[output.value.index()]).collect();
        BatchSplit { graph, rows, splits, outputs }.shard_graph(len)
    }
}

impl<'g> Passes<'g> {
    pub(super) fn new(
        graph: &'g Graph,
        count: usize,
        row_axis: impl Fn(&TensorId) -> Option<usize>,
    ) -> Self {
        let (roots, mut rows) = (Roots::new(graph), BatchSplit::at_inputs(graph, count, row_axis));
        let (mut roles, mut joins) = (vec![Role::Repeated; graph.value_count()], Vec::new());
        for node in graph.nodes() {
            let given = node.inputs().iter().find_map(|&input| Some((input, rows.split(input)?)));
            let is_work = roots.is_work(node);
            let role = match given.map(|given| (given, rows.follow(node))) {
                None if is_work || matches!(node.op(), Op::Input { .. }) => Role::Whole,
                None => Role::Repeated,
                Some((_, Ok(split))) => {
                    rows.splits[node.result().index()] = Some(split);
                    if is_work { Role::Pieces } else { Role::Repeated }
                }
                Some(((operand, split), Err(mut mix))) => {
                    mix.partial = mix.partial.filter(|&op| combines_well(graph, node, op));
                    if mix.partial.is_none() {
                        rows.splits[node.result().index()] =
                            resumed(graph, node, operand, split, count);
                    }
                    let role = mix.partial.map_or(Role::Whole, Role::Partial);
                    joins.push(mix);
                    role
                }
            };
            node.results().for_each(|result| roles[result.index()] = role);
        }
        joins.dedup_by(|a, b| a.node == b.node);
        let read_until = read_until(graph, &roles);
        Self { rows, roles, joins, read_until }
    }

    pub(super) fn role(&self, value: Value) -> Role {
        self.roles[value.index()]
    }

    pub(super) fn is_read_whole(&self, value: Value) -> bool {
        self.read_until[value.index()].is_none()
    }

    /// The graph's work in order. A pass goes on for as long as it can: work on whole tensors
    /// that needs its results is put off until some piece needs that work.
    pub(super) fn items(&self) -> Vec<Item<'g>> {
        /// The pass that a value depends on, by its place among the items, and whether on its end.
        type Wait = Option<(usize, bool)>;
        let graph = self.rows.graph;
        let mut waits: Vec<Wait> = vec![None; graph.value_count()];
        let (mut items, mut open, mut placement) = (Vec::new(), None, Placement::default());
        for node in graph.nodes() {
            let mut wait = node.inputs().iter().filter_map(|input| waits[input.index()]).max();
            let role = self.role(node.result());
            let is_work = role != Role::Repeated && !node.inputs().is_empty();
            if is_work && node.origin().placement != placement {
                (open, placement) = (None, node.origin().placement);
            }
            match role {
                Role::Repeated => {}
                Role::Whole => {
                    wait = Some((items.len(), true));
                    items.push(Item::Whole(node));
                }
                Role::Pieces | Role::Partial(_) => {
                    let pass = open.filter(|&pass| wait <= Some((pass, false)));
                    let pass = *open.insert(pass.unwrap_or(items.len()));
                    match items.get_mut(pass) {
                        Some(Item::Pass(nodes)) => nodes.push(node),
                        _ => items.push(Item::Pass(vec![node])),
                    }
                    wait = Some((pass, role != Role::Pieces));
                }
            }
            node.results().for_each(|result| waits[result.index()] = wait);
        }
        items
    }

    /// The graph of the pass `nodes`, with all that is repeated for it. A loop takes weights only
    /// as operands, so they are among its inputs.
    pub(super) fn region(&self, nodes: &[&Node]) -> Result<Region, GraphError> {
        let graph = self.rows.graph;
        // Each node stands for itself by its first result.
        let mut computed: BTreeSet<_> = nodes.iter().map(|node| node.result()).collect();
        let mut pending: Vec<_> = nodes.iter().flat_map(|node| node.inputs()).collect();
        let mut reads = BTreeSet::new();
        while let Some(&value) = pending.pop() {
            let node = graph.producer(value);
            if self.role(value) == Role::Repeated && !matches!(node.op(), Op::Parameter { .. }) {
                if computed.insert(node.result()) {
                    pending.extend(node.inputs());
                }
            } else if !computed.contains(&value) {
                reads.insert(value);
            }
        }
        let last = nodes.last().map(|node| node.result());
        let outlives =
            |value: &Value| self.read_until[value.index()].is_none_or(|by| Some(by) > last);
        let writes: Vec<_> = nodes.iter().map(|node| node.result()).filter(outlives).collect();

        let (mut builder, mut copies) = (Builder::new(), Copies::new());
        for (position, &value) in reads.iter().enumerate() {
            builder.set_origin(graph.producer(value).origin().clone());
            copies
                .insert(value, builder.input(format!("in{position}"), graph.info(value).clone())?);
        }
        for result in computed {
            copy_node(&mut builder, graph.producer(result), Placement::default(), &mut copies)?;
        }
        for (position, value) in writes.iter().enumerate() {
            builder.output(format!("out{position}"), copies[value])?;
        }
        let mut splits = vec![None; builder.graph().value_count()];
        copies.iter().for_each(|(&old, new)| splits[new.index()] = self.rows.split(old));
        Ok(Region { graph: builder.finish(), splits, reads: Vec::from_iter(reads), writes })
    }
}

/// Partial sums and products of 16-bit floats would each be rounded, and might overflow.
fn combines_well(graph: &Graph, node: &Node, op: ReduceOp) -> bool {
    let narrow = matches!(graph.info(node.result()).dtype(), DType::F16 | DType::BF16);
    !narrow || matches!(op, ReduceOp::Max | ReduceOp::Min)
}

/// Where to cut the result of `node`, which was given the joined `operand`. Any cut of a whole
/// tensor is right, so this only looks for the rows where they most likely are.
fn resumed(graph: &Graph, node: &Node, operand: Value, split: Split, rows: usize) -> Option<Split> {
    let shape = graph.shape(node.result());
    if shape.get(split.axis) == graph.shape(operand).get(split.axis) {
        return Some(split);
    }
    shape.iter().position(|&len| len == rows).map(Split::of_axis)
}

fn read_until(graph: &Graph, roles: &[Role]) -> Vec<Option<Value>> {
    let own = graph.nodes().iter().flat_map(Node::results);
    let mut until: Vec<_> = own.map(Some).collect();
    graph.outputs().iter().for_each(|output| until[output.value.index()] = None);
    let later = |a: Option<Value>, b: Option<Value>| Some(a?.max(b?));
    for node in graph.nodes().iter().rev() {
        let read = match roles[node.result().index()] {
            Role::Repeated => until[node.result().index()],
            Role::Whole => None,
            Role::Pieces | Role::Partial(_) => Some(node.result()),
        };
        node.inputs().iter().for_each(|x| until[x.index()] = later(until[x.index()], read));
    }
    until
}
