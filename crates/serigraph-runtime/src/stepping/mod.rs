//! Turns a decoder, however it was exported, into graphs that each take one step over a cache of any
//! length.
//!
//! The model is imported for its longest past. Each attention over a past and new keys then becomes
//! an [`Op::CachedAttention`](serigraph_graph::Op), whose mask is found by evaluating the model's own.

mod interface;
mod last;
mod masks;
mod probe;
mod rebuild;
mod sites;
mod span;

use std::sync::Arc;

pub use self::interface::{Interface, Past, PastKind, Role};
pub use self::probe::Sizes;
pub use self::rebuild::{PLACE_COLUMNS, Place, Places};
pub use self::span::Span;

/// The results that a step gives, beside the new keys, values and states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gives {
    /// The `float32` logits of one token of its one row.
    OneToken,
    EveryToken,
    /// All the model's own outputs.
    Outputs,
}

/// One of the programs of a decoder.
#[derive(Clone, Debug)]
pub struct Step {
    pub span: Arc<Span>,
    pub rows: usize,
    pub tokens: usize,
    pub gives: Gives,
}

impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        let sizes = |step: &Self| (step.rows, step.tokens, step.gives);
        Arc::ptr_eq(&self.span, &other.span) && sizes(self) == sizes(other)
    }
}

/// Why a decoder cannot be stepped, and has to be compiled for each length.
#[derive(Clone, Debug)]
pub struct Unsuited(pub String);

impl<E: std::error::Error> From<E> for Unsuited {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

fn unsuited<T>(reason: impl Into<String>) -> Result<T, Unsuited> {
    Err(Unsuited(reason.into()))
}
