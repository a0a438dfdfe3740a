//! Where an import stopped, as plain data. Equal cursors give equal segments, so a loop's body is
//! compiled once.

#![allow(missing_docs, reason = "it is public only for the runtime")]

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use serigraph_core::TensorId;
use serigraph_graph::{Builder, Graph, GraphError, Value, overhead};

use crate::node::item::Item;

/// What a run holds in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    Tensor,
    Sequence,
    Absent,
}

/// Where a segment starts. The default is the start of the model, whose slots are its inputs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub cursor: Option<Arc<Cursor>>,
    /// Of each slot.
    pub kinds: Vec<SlotKind>,
}

/// A step into the body of the node at a position: the graph in an attribute, or else its function.
pub(super) type Descent = (u32, Option<&'static str>);

/// An item, as a later segment finds it again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Saved {
    Slot(usize),
    /// The position of its value among those that are redone.
    Redone(usize),
    Sequence(Vec<Saved>),
    Absent,
}

/// The nodes that are left of the main graph, a subgraph or a function, and all that they read.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Cursor {
    /// Of the rest, so that most comparisons end here.
    digest: u64,
    pub(super) path: Vec<Descent>,
    pub(super) pending: Vec<u32>,
    pub(super) names: Vec<(Box<str>, Saved)>,
    /// For each node that has waited for a call, the results.
    pub(super) resumed: Vec<(u32, Vec<Saved>)>,
    /// The results of a body that has no nodes, since an operator built it.
    pub(super) results: Option<Vec<Saved>>,
    pub(super) offsets: [Option<Saved>; 2],
    pub(super) draws: u64,
    pub(super) is_in_loop: bool,
    /// The work that is redone, the slot of each of its inputs, and the values that are saved of it.
    pub(super) redone: Graph,
    pub(super) ports: Vec<usize>,
    pub(super) roots: Vec<Value>,
}

impl Cursor {
    /// About what it takes of the heap.
    pub fn bytes(&self) -> u64 {
        let entries = self.names.len() + self.resumed.len() + self.redone.nodes().len() + 2;
        entries as u64 * overhead::NODE + size_of_val(&self.pending[..]) as u64
    }
}

/// A part of a graph, down to the values that it is given.
pub(super) struct Excerpt {
    pub(super) builder: Builder,
    /// What it is given, the largest first: that is the input whose rows a planner will split.
    pub(super) given: Vec<Value>,
    pub(super) roots: Vec<Value>,
}

impl Excerpt {
    /// What `roots` need of the values that are `within` it. `name` names each that it is given.
    pub(super) fn new(
        graph: &Graph,
        roots: &[Value],
        within: impl Fn(Value) -> bool,
        name: impl Fn(Value, usize) -> TensorId,
    ) -> Result<Self, GraphError> {
        let (mut given, mut inner, mut copies) = (Vec::new(), Vec::new(), HashMap::default());
        let mut pending = roots.to_vec();
        while let Some(value) = pending.pop() {
            if copies.insert(value, value).is_none() {
                let is_within = within(value);
                if is_within { &mut inner } else { &mut given }.push(value);
                pending.extend(graph.producer(value).inputs().iter().filter(|_| is_within));
            }
        }
        given.sort_unstable_by_key(|&value| (std::cmp::Reverse(graph.info(value).bytes()), value));
        inner.sort_unstable();
        let mut builder = Builder::with_capacity(copies.len());
        for (number, &value) in given.iter().enumerate() {
            builder.set_origin(graph.producer(value).origin().clone());
            copies.insert(value, builder.input(name(value, number), graph.info(value).clone())?);
        }
        let mut operands = Vec::new();
        for node in inner.into_iter().map(|value| graph.producer(value)) {
            operands.clear();
            operands.extend(node.inputs().iter().map(|input| copies[input]));
            copies.insert(node.result(), builder.copy(graph, node, &operands)?);
        }
        Ok(Self { builder, given, roots: roots.iter().map(|root| copies[root]).collect() })
    }
}

pub(super) fn value_name(number: usize) -> TensorId {
    format!("serigraph::value {number}").into()
}

/// Saves items for a cursor, and notes what must fill its slots.
pub(super) struct Saver<'s> {
    graph: &'s Graph,
    is_redone: &'s dyn Fn(Value) -> bool,
    /// The slots that are filled by others, and come before these `items`.
    first: usize,
    items: Vec<Item>,
    slots: HashMap<Value, usize>,
    roots: Vec<Value>,
    /// Whether a sequence takes one slot, as it should where each trip of a loop is given it.
    holds_sequences: bool,
}

impl<'s> Saver<'s> {
    pub(super) fn new(
        graph: &'s Graph,
        is_redone: &'s dyn Fn(Value) -> bool,
        first: usize,
        holds_sequences: bool,
    ) -> Self {
        let (items, slots, roots) = Default::default();
        Self { graph, is_redone, first, items, slots, roots, holds_sequences }
    }

    /// Says that `value` is in one of the first slots.
    pub(super) fn place(&mut self, value: Value, slot: usize) {
        self.slots.insert(value, slot);
    }

    pub(super) fn slot_of(&self, value: Value) -> Option<usize> {
        self.slots.get(&value).copied()
    }

    fn add(&mut self, item: Item) -> usize {
        self.items.push(item);
        self.first + self.items.len() - 1
    }

    fn slot(&mut self, value: Value) -> usize {
        let slot = self.slot_of(value).unwrap_or_else(|| self.add(value.into()));
        self.slots.insert(value, slot);
        slot
    }

    pub(super) fn save(&mut self, item: &Item) -> Saved {
        match item {
            &Item::Tensor(value) if (self.is_redone)(value) => {
                self.roots.push(value);
                Saved::Redone(self.roots.len() - 1)
            }
            &Item::Tensor(value) => Saved::Slot(self.slot(value)),
            Item::Sequence(values) if !self.holds_sequences => {
                Saved::Sequence(values.iter().map(|&value| self.save(&value.into())).collect())
            }
            Item::Sequence(_) | Item::Held(_) => Saved::Slot(self.add(item.clone())),
            Item::Absent => Saved::Absent,
        }
    }

    /// Completes `cursor` with the work that is redone, and gives what must fill its slots.
    pub(super) fn finish(
        &mut self,
        mut cursor: Cursor,
    ) -> Result<(Arc<Cursor>, Vec<Item>), GraphError> {
        let name = |_, number| value_name(number);
        let Excerpt { builder, given, roots } =
            Excerpt::new(self.graph, &self.roots, self.is_redone, name)?;
        cursor.ports = given.into_iter().map(|value| self.slot(value)).collect();
        (cursor.redone, cursor.roots) = (builder.finish(), roots);
        cursor.digest = foldhash::fast::FixedState::default().hash_one(&cursor);
        Ok((cursor.into(), std::mem::take(&mut self.items)))
    }
}
