//! A parsed model: its signature, weights and nodes.

mod anchors;
pub(crate) mod contents;
pub(crate) mod library;
mod resolved;

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use foldhash::HashMap;
use serigraph_core::TensorId;
use serigraph_graph::Weights;

use self::library::Library;
use self::resolved::Resolved;
use crate::file::narrow::Narrow;
use crate::file::proto::NodeProto;
use crate::file::{ParseMemory, Source};
use crate::{Labels, Metadata, OnnxError, TensorSpec};

/// An ONNX model, parsed but not yet specialised for any input shape.
pub struct Model {
    pub(crate) metadata: Metadata,
    pub(crate) opset: i64,
    pub(crate) nodes: Vec<NodeProto>,
    pub(crate) library: Library,
    /// Whatever changes the nodes must clear it.
    pub(crate) resolved: OnceLock<Resolved>,
    pub(crate) labels: Vec<(TensorId, Labels)>,
    pub(crate) inputs: Vec<TensorSpec>,
    pub(crate) optional_inputs: Vec<TensorSpec>,
    /// The inputs and outputs that the anchors left out.
    pub(crate) pruned: Vec<TensorId>,
    pub(crate) outputs: Vec<TensorId>,
    pub(crate) weights: Weights,
    /// Those of the weights that have fewer than 8 bits, and are held as bytes.
    pub(crate) narrow: HashMap<TensorId, Narrow>,
    /// Those of the weights that are the main graph's initializers, in the file's order.
    pub(crate) initializers: Vec<TensorId>,
    /// Those that are its `Constant` nodes, if the exporter kept the layers' weights there.
    pub(crate) constants: Vec<TensorId>,
    /// The file that it was opened from.
    pub(crate) path: Option<PathBuf>,
    pub(crate) source: Source,
    /// Whom the files that its weights came from were hidden from.
    pub(crate) privacy: crate::file::Privacy,
    pub(crate) memory: ParseMemory,
}

impl Model {
    /// What the file says about itself: its producer, its versions and its author's own keys.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The inputs that a run must be given.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    /// The inputs that a run may be given. Each has an initializer as its default.
    pub fn optional_inputs(&self) -> &[TensorSpec] {
        &self.optional_inputs
    }

    /// The names of the outputs. One that the model lists twice is here once.
    pub fn outputs(&self) -> &[TensorId] {
        &self.outputs
    }

    /// What the numbers of an output stand for, if the model declares it as strings or as maps.
    pub fn labels(&self, output: &str) -> Option<&Labels> {
        self.labels.iter().find(|(name, _)| name.as_str() == output).map(|(_, labels)| labels)
    }

    pub(crate) fn resolved(&self) -> &Resolved {
        self.resolved.get_or_init(|| Resolved::new(&self.nodes, &self.library))
    }

    /// The weights, which every imported graph refers to by name.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Does `work`, which reads the model's files. If one of them changes before it ends, that is the
    /// error, whatever else came of it.
    pub fn reading<T, E: From<OnnxError>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.source.check_unchanged()?;
        let outcome = work();
        self.source.check_unchanged()?;
        outcome
    }

    /// Refuses a model with operators that cannot be imported, naming them all.
    pub fn check_operators(&self) -> Result<(), OnnxError> {
        match &self.resolved().lacking[..] {
            [] => Ok(()),
            lacking => Err(OnnxError::UnsupportedOperators { operators: lacking.into() }),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model.field("inputs", &self.inputs).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
