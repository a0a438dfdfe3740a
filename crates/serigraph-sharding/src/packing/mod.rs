//! Rewrites a graph of padded rows for bins, each of which holds the tokens of several rows end to end.
//!
//! A bin has some slots, and each slot a padded row of the inputs. Whatever the sharding rules show to
//! work on each token by itself is done for the bin's tokens alone, and so is attention, under a mask
//! that keeps the rows apart. The rest, such as positions and a classifier's head, is done for the
//! padded rows as before. Gathers lead from either form to the other.

mod build;
mod moves;
mod needs;

use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_graph::{Graph, GraphError};

use self::needs::Needs;
use crate::RowsMix;

/// The sizes of a batch in bins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BinShape {
    /// How many bins there are.
    pub bins: usize,
    /// The rows that each has room for: at least two.
    pub slots: usize,
    /// The length of a padded row: at least two.
    pub positions: usize,
    /// The tokens that each bin has room for.
    pub tokens: usize,
}

/// The inputs that follow a packed graph's own, each of `int64`:
///
/// - each token's slot, or for a filler the number of slots. A filler repeats a token of the first slot;
/// - each token's position in its row;
/// - for each slot and position, the token that is there, or -1;
/// - for each slot, the one that has its tokens. An empty slot repeats the first.
pub const TABLES: [&str; 4] =
    ["serigraph::slots", "serigraph::positions", "serigraph::tokens", "serigraph::owners"];

impl BinShape {
    /// The rows of the padded graph.
    pub fn rows(self) -> usize {
        self.bins * self.slots
    }

    /// The types of the [`TABLES`].
    pub fn tables(self) -> Result<[TensorInfo; 4], GraphError> {
        let Self { bins, slots, positions, tokens } = self;
        let of = |shape: &[usize]| TensorInfo::new(DType::I64, shape);
        let each_token = of(&[bins, tokens])?;
        Ok([each_token.clone(), each_token, of(&[bins, slots, positions])?, of(&[bins, slots])?])
    }
}

/// What an input of the padded graph has on its first axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputRole {
    /// No rows.
    Common,
    /// The rows. The mask is such an input, since its padding does matter.
    Rows,
    /// The rows, and then their tokens.
    Tokens,
}

/// Why a graph's padding cannot be skipped.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum PackError {
    #[error(transparent)]
    Rows(#[from] RowsMix),
    #[error("`{0}` and other nodes need whole padded rows")]
    Tokens(String),
    #[error("output `{0}` does not have the rows on its first axis")]
    Output(TensorId),
    #[error(transparent)]
    Graph(#[from] GraphError),
}

/// `padded`, which is simplified and has [`rows`](BinShape::rows) rows, for bins. `roles` has those of
/// its inputs.
///
/// An input or an output with rows becomes `[bins, slots, …]`, and an output with tokens too
/// `[bins, 1, tokens, …]`. If they `are_summed`, outputs have zeros for empty slots and for fillers.
pub fn pack_rows(
    padded: &Graph,
    shape: BinShape,
    roles: &[InputRole],
    are_summed: bool,
) -> Result<Graph, PackError> {
    Ok(build::build(&Needs::new(padded, shape, roles)?, roles, are_summed)?.simplified()?)
}
