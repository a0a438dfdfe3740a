//! The files that a model was read from, so that another file can carry it.

use std::collections::BTreeMap;
use std::path::Path;

use serigraph_graph::SharedBytes;

use crate::{Bulk, Model, OnnxError, decode};

/// A model's files, as they are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The `.onnx` file.
    pub model: SharedBytes,
    /// Each file of external data, by the name that the model gives it.
    pub data: BTreeMap<String, SharedBytes>,
}

impl Source {
    /// A model with no external data yet.
    pub fn new(model: SharedBytes) -> Self {
        Self { model, data: BTreeMap::new() }
    }

    /// The model, and then its data.
    pub fn files(&self) -> impl Iterator<Item = &SharedBytes> + Clone {
        std::iter::once(&self.model).chain(self.data.values())
    }

    /// Fails if any of the files has been written to since it was opened.
    pub fn check_unchanged(&self) -> Result<(), OnnxError> {
        Ok(self.files().try_for_each(SharedBytes::check_unchanged)?)
    }
}

/// Maps a regular file. Whoever reads it must then [check](SharedBytes::check_unchanged) it.
pub fn map_file(path: &Path) -> Result<SharedBytes, OnnxError> {
    decode::map(path)
}

impl Model {
    /// Parses `source`, and opens no file. `file` names it in a refusal.
    #[doc(hidden)]
    pub fn from_source(source: Source, file: String) -> Result<Self, OnnxError> {
        Self::parse(source, None, file)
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

    /// The files that it was read from.
    #[doc(hidden)]
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// What parsing it took of the memory.
    #[doc(hidden)]
    pub fn bulk(&self) -> Bulk {
        self.bulk
    }
}
