//! Why a model could not be read or imported.

use std::io;
use std::path::PathBuf;

use serigraph_core::TensorInfo;
use serigraph_graph::{FileChanged, GraphError};

use crate::TensorSpec;
use crate::limits::OPSETS;

/// Why a model could not be read or imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum OnnxError {
    #[error("cannot read `{}`: {error}; check the path", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error(transparent)]
    Changed(#[from] FileChanged),
    #[error("cannot write `{}`: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },
    #[error("{file} is not an ONNX model ({reason}); download or export it again")]
    NotOnnx { file: String, reason: String },
    #[error(
        "the model has opset {version}, but Serigraph reads opsets {} to {}; export it for one of those",
        OPSETS.start(), OPSETS.end()
    )]
    Opset { version: i64 },
    #[error("the model uses operators that Serigraph lacks: {}; export it without them", operators.join(", "))]
    UnsupportedOperators { operators: Vec<String> },
    #[error("the model has over {limit} {what}, which is Serigraph's limit; export a smaller one")]
    Limit { what: &'static str, limit: u64 },
    #[error(
        "the model takes {total} operations, but its inputs and weights warrant only {limit}; check the sizes at node `{node}`"
    )]
    Work { node: String, total: u64, limit: u64 },
    #[error("tensor `{name}`: {reason}")]
    Tensor { name: String, reason: String },
    #[error("the model has no tensor `{name}` to anchor; the nearest name is `{nearest}`")]
    UnknownAnchor { name: String, nearest: String },
    #[error("cannot give the output `{output}` a new head: {reason}")]
    Head { output: String, reason: String },
    #[error("node `{node}` ({operator}): {reason}")]
    Node { node: String, operator: String, reason: String },
    #[error("the model takes {expected} inputs, but {given} were given")]
    InputCount { expected: usize, given: usize },
    #[error("input `{}` is {given}, but the model wants {expected}", expected.name())]
    Input { expected: TensorSpec, given: TensorInfo },
    #[error(transparent)]
    Graph(#[from] GraphError),
}

/// What is wrong with the node or tensor at hand. Whoever knows its name makes it an error.
#[derive(Debug)]
pub(crate) struct Refusal(pub(crate) String);

impl Refusal {
    pub(crate) fn of_tensor(self, name: &str) -> OnnxError {
        OnnxError::Tensor { name: name.into(), reason: self.0 }
    }
}

impl From<GraphError> for Refusal {
    fn from(error: GraphError) -> Self {
        match error {
            GraphError::Node { fault, .. } => Self(fault.to_string()),
            other => Self(other.to_string()),
        }
    }
}

impl From<OnnxError> for Refusal {
    fn from(error: OnnxError) -> Self {
        Self(error.to_string())
    }
}

impl From<serigraph_core::TensorError> for Refusal {
    fn from(error: serigraph_core::TensorError) -> Self {
        Self(error.to_string())
    }
}

macro_rules! refuse {
    ($($reason:tt)*) => { return Err($crate::error::Refusal(format!($($reason)*))) };
}
pub(crate) use refuse;
