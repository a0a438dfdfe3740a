//! Decodes a file, or says what it is instead.

use std::path::Path;

use prost::Message;
use serigraph_graph::{SharedBytes, Weight};

use crate::OnnxError;
use crate::file::pages::Reader;
use crate::file::proto::{GraphProto, ModelProto, TensorProto};
use crate::file::survey::{self, Kind};
use crate::file::tensor::Storage;
use crate::file::{ParseMemory, mapped};

pub(crate) const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What people are left with in place of a model, by its first bytes, in lower case.
const LOOKALIKES: [(&[u8], &str); 9] = [
    (LFS_POINTER, "it is a Git LFS pointer, which `git lfs pull` replaces"),
    (b"/annex/objects/", "it is a git-annex pointer, which `git annex get` replaces"),
    (b"<", "it is a web page, not the file that the page links to"),
    (b"{", "it is JSON, such as a server's error message"),
    (b"ir_version", "it is in ONNX's text format, not the binary one"),
    (b"pk\x03\x04", "it is a zip archive, such as a PyTorch checkpoint or an .npz file"),
    (b"\x1f\x8b", "it is compressed with gzip"),
    (b"\x93numpy", "it is a NumPy array"),
    (b"gguf", "it is a GGUF file"),
];

fn lookalike(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(1024)];
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    let text = text.to_ascii_lowercase();
    match (start.get(4..8), start.get(8..10)) {
        _ if bytes.is_empty() => Some("it is empty"),
        (Some(b"ORTM"), _) => Some("it is in ONNX Runtime's own .ort format"),
        (Some(b"TFL3"), _) => Some("it is a TensorFlow Lite model"),
        (Some([0, 0, 0, 0]), Some(b"{\"")) => Some("it is a .safetensors file, with no graph"),
        _ => LOOKALIKES.iter().find(|(magic, _)| text.starts_with(magic)).map(|(_, what)| *what),
    }
}

fn message<T: Message + Default>(
    kind: Kind,
    bytes: &SharedBytes,
    damaged: &dyn Fn(&str) -> OnnxError,
) -> Result<T, OnnxError> {
    survey::check(kind, bytes, damaged)?;
    T::decode(Reader::new(bytes)).map_err(|error| {
        // The cause comes after the path to the field, which means nothing to the reader.
        let error = error.to_string();
        damaged(&format!("it is damaged: {}", error.rsplit(": ").next().unwrap_or_default()))
    })
}

pub(crate) fn map(path: &Path) -> Result<SharedBytes, OnnxError> {
    mapped::map(path, true).map_err(|error| OnnxError::Read { path: path.into(), error })
}

/// The model in `bytes`, and its graph, taken out of it. `file` names them in a refusal.
pub(crate) fn model(
    bytes: &SharedBytes,
    file: &str,
) -> Result<(ModelProto, GraphProto), OnnxError> {
    let damaged = |reason: &str| OnnxError::NotOnnx {
        file: file.into(),
        reason: lookalike(bytes).unwrap_or(reason).into(),
    };
    let mut model: ModelProto = message(Kind::Model, bytes, &damaged)?;
    let graph = model.graph.take().ok_or_else(|| damaged("it holds no graph"))?;
    Ok((model, graph))
}

/// Opens a `TensorProto` file, as ONNX's test data comes, and gives its name, which may be empty.
/// Raw data and floats stay in the file.
pub fn open_tensor(path: &Path) -> Result<(String, Weight, ParseMemory), OnnxError> {
    let bytes = map(path)?;
    let damaged = |reason: &str| {
        let reason = lookalike(&bytes).unwrap_or(reason);
        let reason = format!("{reason}; save a tensor with `onnx.save_tensor`");
        OnnxError::Tensor { name: path.display().to_string(), reason }
    };
    let proto = message::<TensorProto>(Kind::Tensor, &bytes, &damaged);
    let proto = bytes.check_unchanged().map_err(Into::into).and(proto)?;
    let mut storage = Storage::new(bytes.clone(), Some(path));
    let weight = storage.weight(&proto).map_err(|why| damaged(&why.0))?;
    bytes.release();
    bytes.check_unchanged()?;
    Ok((proto.name, weight, storage.memory))
}
