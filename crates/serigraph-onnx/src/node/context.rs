//! What an operator may ask of the import that it is a part of.

use foldhash::HashMap;
use serigraph_core::{Scalar, Tensor};
use serigraph_graph::{Blocks, Builder, Value};
use std::sync::Arc;

use super::item::{Item, Items};
use crate::error::Refusal;
use crate::file::narrow::Narrow;
use crate::file::proto::GraphProto;
use crate::host::Call;

/// Whether `Dropout` nodes drop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dropout {
    /// Those do whose `training_mode` says so.
    #[default]
    AsExported,
    /// All do, each at its own ratio and with draws of its own.
    On,
    /// None does.
    Off,
}

/// The graph so far, and what its operators note for those that follow.
pub(crate) struct State {
    pub(crate) builder: Builder,
    /// How many random tensors have been drawn.
    pub(crate) draws: u64,
    pub(crate) dropout: Dropout,
    /// The computed positions whose elements are known to lie from zero to below a bound.
    pub(crate) bounds: HashMap<Value, usize>,
    /// The matrices that were dequantised in blocks.
    pub(crate) blocked: HashMap<Value, Blocked>,
    /// The inputs that say where the draws start, without a `seed` and with one.
    pub(crate) offsets: [Option<Value>; 2],
    /// Set if a node may wait for the next segment.
    pub(crate) waiting: Option<Waiting>,
}

/// A matrix as the operands of a [`serigraph_graph::Op::BlockMatMul`], from the second on.
#[derive(Clone)]
pub(crate) struct Blocked {
    pub(crate) blocks: Blocks,
    pub(crate) operands: Vec<Value>,
}

/// What the nodes of a segment wait for.
#[derive(Default)]
pub(crate) struct Waiting {
    /// Whether the refusal that is on its way up only means that the node at hand must wait.
    pub(crate) is_blocked: bool,
    /// The values that must be read, each with the node that needs it.
    pub(crate) unknowns: Vec<(Value, Arc<str>)>,
    /// What the node at hand has asked for.
    pub(crate) request: Option<Request>,
    pub(crate) has_recurrent_kernel: bool,
    pub(crate) follows_a_segment: bool,
}

pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) operands: Vec<Item>,
    pub(crate) results: usize,
    pub(crate) body: Option<Body>,
}

/// What a call runs.
pub(crate) enum Body {
    /// The graph in this attribute.
    Attribute(&'static str),
    /// The function that the node names.
    Function,
    /// The values from `inputs[0]` on, which the node has just built.
    Built { inputs: Vec<Value>, results: Vec<Value> },
}

/// What a value is computed from, at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    /// Constants and shapes.
    Constants,
    Weights,
    /// Inputs that are like shapes themselves, by a few steps that lose little of them.
    SmallInputs,
    Data,
}

impl Waiting {
    pub(crate) fn block(&mut self) -> Refusal {
        self.is_blocked = true;
        Refusal("it depends on data in a way that Serigraph cannot follow here".into())
    }
}

impl State {
    pub(crate) fn new(dropout: Dropout) -> Self {
        let (builder, draws, bounds, blocked, offsets, waiting) = Default::default();
        Self { builder, draws, dropout, bounds, blocked, offsets, waiting }
    }

    /// Tells whether a refusal was only a wait, which is then forgotten.
    pub(crate) fn unblock(&mut self) -> bool {
        self.waiting.as_mut().is_some_and(|waiting| std::mem::take(&mut waiting.is_blocked))
    }
}

/// The importer, as an operator sees it. It calls the operators, and they call back through this.
pub(crate) trait Context<'a> {
    fn state(&self) -> &State;

    fn state_mut(&mut self) -> &mut State;

    fn opset(&self) -> i64;

    /// Counts `steps` of work, and refuses a model that has grown too large.
    fn spend(&mut self, steps: usize) -> Result<(), Refusal>;

    /// Imports `graph`, which also sees the names around the node at hand.
    fn subgraph(&mut self, graph: &'a GraphProto, inputs: Vec<Item>) -> Items;

    /// A scalar that a few steps give from constants and shapes alone.
    fn fixed(&mut self, value: Value) -> Option<Scalar>;

    fn source(&mut self, value: Value) -> Source;

    /// What `value` stands for, if it is the bytes of a weight of fewer than 8 bits.
    fn narrow(&self, value: Value) -> Option<&'a Narrow>;

    /// Computes a value that decides a shape, or makes the node wait for it.
    fn known(&mut self, value: Value) -> Result<Tensor, Refusal>;
}
