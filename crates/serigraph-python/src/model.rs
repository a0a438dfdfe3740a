//! Opens a model from a path or from bytes, and describes it.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use serde_json::{Value, json};
use serigraph::graph::{ByteSource, SharedBytes, Weights};
use serigraph::onnx::internal::Source;
use serigraph::onnx::{Contents, OnnxError};
use serigraph::{Dim, Executable, Labels, Model, TensorSpec};

use crate::call::call;
use crate::error::Failure;

pub(crate) enum Origin {
    /// With the folder of its external data, if it has one.
    Bytes(PyBackedBytes, Option<PathBuf>),
    Path(PathBuf),
}

struct Bytes(PyBackedBytes);

impl ByteSource for Bytes {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Origin {
    pub(crate) fn new(model: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok((bytes, folder)) = model.extract::<(Bound<'_, PyBytes>, PathBuf)>() {
            return Ok(Self::Bytes(bytes.into(), Some(folder)));
        }
        Ok(match model.cast::<PyBytes>() {
            Ok(bytes) => Self::Bytes(bytes.clone().into(), None),
            Err(_) => Self::Path(model.extract()?),
        })
    }

    /// The model, and the executable that carries it if there is one. If it `copies`, its file may be
    /// overwritten afterwards.
    pub(crate) fn open(self, copies: bool) -> Result<(Model, Option<Executable>), Failure> {
        let model = match self {
            Self::Bytes(bytes, folder) => {
                let (source, path) = (
                    Source::new(SharedBytes::new(Bytes(bytes))),
                    folder.map(|it| it.join("model.onnx")),
                );
                Model::from_source(source, path.as_deref(), "the data".into())
            }
            Self::Path(path) if Executable::is_at(&path) => {
                let executable = Executable::open(path)?;
                return Ok((executable.model()?, Some(executable)));
            }
            Self::Path(path) if copies => Model::open_copy(&path).or_else(|error| match error {
                // With no room for a copy, a later change is still caught, as an error.
                OnnxError::Write { .. } => Model::open(&path),
                _ => Err(error),
            }),
            Self::Path(path) => Model::open(path),
        };
        Ok((model?, None))
    }
}

fn dims(dims: Option<&[Dim]>) -> Value {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => json!(size),
        Dim::Named(name) => json!(name),
        _ => Value::Null,
    };
    dims.map(|dims| Vec::from_iter(dims.iter().map(size))).into()
}

pub(crate) fn specs(specs: &[TensorSpec]) -> Value {
    specs
        .iter()
        .map(|spec| json!([spec.name().as_str(), spec.dtype().name(), dims(spec.dims())]))
        .collect()
}

/// The outputs as the file lists them.
pub(crate) fn declared_outputs(model: &Model) -> Result<Value, Failure> {
    let bytes = &model.source().model;
    let contents = model.reading(|| Contents::of(bytes, Path::new("the model")))?;
    bytes.release();
    Ok(contents
        .outputs
        .iter()
        .map(|it| json!([it.name, it.dtype, dims(it.dims.as_deref())]))
        .collect())
}

pub(crate) fn labels(labels: &Labels) -> Value {
    match labels {
        Labels::Strings(strings) => json!({ "strings": strings }),
        Labels::StringKeys(keys) => json!({ "keys": keys }),
        Labels::IntegerKeys(keys) => json!({ "keys": keys }),
        _ => Value::Null,
    }
}

/// Writes a model again, with any external data.
#[pyfunction]
pub(crate) fn resave(py: Python<'_>, model: &Bound<'_, PyAny>, path: PathBuf) -> PyResult<()> {
    let origin = Origin::new(model)?;
    call(py, || Ok(origin.open(false)?.0.save(path, &Weights::new())?))
}
