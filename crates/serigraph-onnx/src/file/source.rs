//! The files that a model was read from, so that another file can carry it.

use std::collections::BTreeMap;
use std::path::Path;

use serigraph_graph::SharedBytes;

use crate::OnnxError;
use crate::file::decode;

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
