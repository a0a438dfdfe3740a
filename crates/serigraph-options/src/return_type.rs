//! How often an anchored tensor is returned.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::AnchorReturnTypeId;
use crate::choice::by_name;
use crate::codec::{Codec, Limits, MapValue};
use crate::error::{DataFlowError, excerpt};
use crate::input::Input;
use crate::value::Value;

/// Which of a step's values of a tensor are returned.
///
/// It displays as `All`, `Final`, `Sum` or `EveryN(2)`, and parses from those in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AnchorReturnType {
    /// That of the last micro-batch.
    Final,
    /// Those of every Nth batch. N must divide the batches per step.
    EveryN(usize),
    /// Those of every micro-batch. Inputs are laid out like this, too.
    #[default]
    All,
    /// Their sum, over batches and micro-batches.
    Sum,
}

impl AnchorReturnType {
    /// The return type without its period.
    pub fn id(self) -> AnchorReturnTypeId {
        match self {
            Self::Final => AnchorReturnTypeId::Final,
            Self::EveryN(_) => AnchorReturnTypeId::EveryN,
            Self::All => AnchorReturnTypeId::All,
            Self::Sum => AnchorReturnTypeId::Sum,
        }
    }
}

impl fmt::Display for AnchorReturnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EveryN(period) => f.pad(&format!("{}({period})", self.id())),
            _ => self.id().fmt(f),
        }
    }
}

impl FromStr for AnchorReturnType {
    type Err = DataFlowError;

    fn from_str(text: &str) -> Result<Self, DataFlowError> {
        let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
        let period = call.map(|(_, period)| period.trim().parse());
        match (by_name(call.map_or(text, |(name, _)| name)), period) {
            (Some(AnchorReturnTypeId::Final), None) => Ok(Self::Final),
            (Some(AnchorReturnTypeId::EveryN), Some(Ok(period @ 1..))) => Ok(Self::EveryN(period)),
            (Some(AnchorReturnTypeId::All), None) => Ok(Self::All),
            (Some(AnchorReturnTypeId::Sum), None) => Ok(Self::Sum),
            _ => Err(DataFlowError::UnknownReturnType { text: excerpt(text) }),
        }
    }
}

impl Codec for AnchorReturnType {
    fn describe(_: Limits) -> String {
        "All, Final, Sum or EveryN(period)".into()
    }

    fn read(input: &Input) -> Option<Self> {
        input.text()?.parse().ok()
    }

    fn write(&self) -> Value {
        Value::Text(self.to_string())
    }
}

impl MapValue for AnchorReturnType {}
