//! What an operator may ask of the import that it is a part of.

use std::collections::HashMap;

use serigraph_core::{Scalar, Tensor};
use serigraph_graph::{Builder, Value};

use super::item::{Item, Items};
use crate::error::Refusal;
use crate::file::proto::GraphProto;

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
}

impl State {
    pub(crate) fn new(dropout: Dropout) -> Self {
        Self { builder: Builder::new(), draws: 0, dropout, bounds: HashMap::new() }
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

    /// Computes a value that decides a shape.
    fn known(&mut self, value: Value) -> Result<Tensor, Refusal>;
}
