//! What a backend reports.

use serigraph_core::scratch;
use serigraph_graph::GraphError;

/// Why a backend could not lower, load or run a program.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum BackendError {
    #[error("node `{node}`: the {backend} backend cannot run {what}; choose another device")]
    Unsupported { backend: String, node: String, what: String },
    /// The graph, or the data that it ran on, is at fault.
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error("cannot allocate {bytes} bytes; use smaller inputs, or free some memory")]
    OutOfMemory { bytes: usize },
    #[error("cannot read a weight from its file: {0}; keep the file unchanged while it is in use")]
    Read(std::io::Error),
    #[error("cannot keep activations in a file in `{}`: {}; {}", scratch::folder().display(), .0, scratch::fix(.0))]
    Spill(std::io::Error),
    #[error("the program does not fit its backend, weights or tensors ({0}); compile it again")]
    Mismatch(String),
    #[error("the run was cancelled")]
    Cancelled,
    /// The device or its driver failed.
    #[error("the device failed: {0}")]
    Device(Box<dyn std::error::Error + Send + Sync>),
}
