//! What a name stands for during an import.

use std::rc::Rc;

use serigraph_graph::Value;

use crate::error::{Refusal, refuse};

/// Sequences and optional values are no part of a graph, which sees the tensors within them.
#[derive(Clone, Debug)]
pub(crate) enum Item {
    Tensor(Value),
    Sequence(Rc<[Value]>),
    /// A sequence that a run holds in this slot. Its length is no part of a segment.
    Held(usize),
    /// An input that was left out, or an optional value with nothing in it.
    Absent,
}

pub(crate) type Items = Result<Vec<Item>, Refusal>;

impl Item {
    pub(crate) fn tensor(&self) -> Result<Value, Refusal> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) | Self::Held(_) => {
                refuse!(
                    "a sequence stands where Serigraph needs a tensor; join it with `ConcatFromSequence`"
                )
            }
            Self::Absent => refuse!("an absent value stands where Serigraph needs a tensor"),
        }
    }

    pub(crate) fn sequence(&self) -> Result<Rc<[Value]>, Refusal> {
        match self {
            Self::Sequence(values) => Ok(values.clone()),
            _ => refuse!("it needs a sequence"),
        }
    }
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value)
    }
}

impl From<Vec<Value>> for Item {
    fn from(values: Vec<Value>) -> Self {
        Self::Sequence(values.into())
    }
}
