//! Why a model cannot be trained as asked.

use serigraph_graph::GraphError;

/// Why a model cannot be trained as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TrainError {
    #[error(transparent)]
    Graph(#[from] GraphError),
}
