//! Finds the bytes of a `TensorProto`, wherever the model keeps them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use bytemuck::cast_slice;
use serigraph_core::{DType, OnnxDType, Tensor, TensorInfo};
use serigraph_graph::{SharedBytes, Weight};

use crate::error::{Refusal, refuse};
use crate::file::decode::LFS_POINTER;
use crate::file::proto::TensorProto;
use crate::file::{ParseMemory, mapped};

/// The `data_location` of a tensor whose data is in another file.
pub(crate) const EXTERNAL: i32 = 1;

/// Some exporters write a file for each tensor, and a process may often open only 1,024.
const MOST_OPEN_FILES: usize = 256;

pub(crate) fn dtype(wire: i64) -> Result<DType, Refusal> {
    let Some(onnx) = i32::try_from(wire).ok().and_then(OnnxDType::from_wire) else {
        refuse!("{wire} is not an ONNX element type");
    };
    DType::try_from(onnx).or_else(|_| refuse!("Serigraph does not compute with {onnx}"))
}

pub(crate) fn sizes(dims: &[i64]) -> Result<Vec<usize>, Refusal> {
    let sizes: Result<_, _> = dims.iter().map(|&dim| usize::try_from(dim)).collect();
    sizes.or_else(|_| refuse!("{dims:?} holds a negative size"))
}

pub(crate) fn info(proto: &TensorProto) -> Result<TensorInfo, Refusal> {
    Ok(TensorInfo::new(dtype(proto.data_type.into())?, sizes(&proto.dims)?)?)
}

/// Copies a tensor that is stored inside its message.
pub(crate) fn inline(proto: &TensorProto) -> Result<Tensor, Refusal> {
    let info = info(proto)?;
    let (fields, width): (&[u8], usize) = match info.dtype() {
        dtype if !proto.raw_data.is_empty() => (&proto.raw_data, dtype.size()),
        DType::F32 => (cast_slice(&proto.float_data), 4),
        DType::F64 => (cast_slice(&proto.double_data), 8),
        DType::I64 => (cast_slice(&proto.int64_data), 8),
        DType::U32 | DType::U64 => (cast_slice(&proto.uint64_data), 8),
        _ => (cast_slice(&proto.int32_data), 4),
    };
    // A narrow element, 16-bit floats included, is the low bytes of a wider field.
    let size = info.dtype().size();
    if width == size || fields.len() / width != info.elements() {
        let len = if width == size { fields.len() } else { fields.len() / width * size };
        return Ok(Tensor::from_bytes(info, &fields[..len])?);
    }
    let (mut tensor, fields) = (Tensor::zeros(info)?, fields.chunks(width));
    let is_bool = tensor.dtype() == DType::Bool;
    for (element, field) in tensor.bytes_mut().chunks_mut(size).zip(fields) {
        element.copy_from_slice(&field[..size]);
        if is_bool {
            element[0] = element[0].min(1);
        }
    }
    Ok(tensor)
}

fn entry<'p>(proto: &'p TensorProto, key: &str) -> Option<&'p str> {
    proto.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

/// The external file that holds the tensor's data, if any does.
pub(crate) fn data_file(proto: &TensorProto) -> Option<&str> {
    entry(proto, "location").filter(|_| proto.data_location == EXTERNAL)
}

/// The folders that a link beside `model` may lead into.
fn own_folders(model: &Path) -> io::Result<Vec<PathBuf>> {
    let folder = Path::new(".").join(model).with_file_name("").canonicalize()?;
    // Hugging Face's cache keeps `models--NAME/snapshots/…` as links into stores of blobs.
    let is_snapshots = |folder: &&Path| {
        let repository = folder.parent().and_then(Path::file_name).unwrap_or_default();
        folder.ends_with("snapshots") && repository.as_encoded_bytes().starts_with(b"models--")
    };
    let cache = folder.ancestors().find(is_snapshots).and_then(|found| found.ancestors().nth(2));
    // A model that was given as bytes has a folder, but no file.
    let real_folder = model.canonicalize().map(|real| real.with_file_name(""));
    Ok([cache.unwrap_or(&folder).into()].into_iter().chain(real_folder).collect())
}

/// Maps the data file `location`. A model must not be able to give away a file that is not its own.
fn open_beside(model: &Path, location: &str, keep_open: bool) -> Result<SharedBytes, Refusal> {
    let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(inside) {
        refuse!("its data file `{location}` is outside the model's folder; move it there");
    }
    let path = model.with_file_name(location);
    let unreadable = |error| {
        Refusal(format!("cannot read `{}`: {error}; put it beside the model", path.display()))
    };
    let real = path.canonicalize().map_err(unreadable)?;
    if !own_folders(model).map_err(unreadable)?.iter().any(|folder| real.starts_with(folder)) {
        refuse!(
            "its data file `{location}` is a link to `{}`, which is outside the model's folder; \
             move it there",
            real.display()
        );
    }
    let file = mapped::map(&real, keep_open).map_err(unreadable)?;
    if file.len() < 1024 && file.starts_with(LFS_POINTER) {
        refuse!("its data file `{location}` is a Git LFS pointer; run `git lfs pull`");
    }
    Ok(file)
}

/// The model's own bytes and the external files beside it.
pub(crate) struct Storage {
    model: SharedBytes,
    /// The model's file, unless it is in memory.
    path: Option<PathBuf>,
    pub(crate) external: BTreeMap<String, SharedBytes>,
    /// Of the weights that it has given.
    pub(crate) memory: ParseMemory,
}

impl Storage {
    pub(crate) fn new(model: SharedBytes, path: Option<&Path>) -> Self {
        let (path, external) = (path.map(Path::to_path_buf), BTreeMap::new());
        Self { model, path, external, memory: ParseMemory::default() }
    }

    /// The tensor, in place where its bytes are stored raw.
    pub(crate) fn weight(&mut self, proto: &TensorProto) -> Result<Weight, Refusal> {
        let info = info(proto)?;
        let start = proto.raw_data.as_ptr().addr().checked_sub(self.model.as_ptr().addr());
        let bytes = match start.and_then(|at| self.model.slice(at..at + proto.raw_data.len())) {
            _ if proto.data_location == EXTERNAL => self.external(proto, info.bytes())?,
            Some(bytes) if !bytes.is_empty() => bytes,
            _ => {
                let tensor = inline(proto)?;
                self.memory.add_copy(proto, info.bytes());
                return Ok(tensor.into());
            }
        };
        Ok(Weight::new(info, bytes)?)
    }

    fn external(&mut self, proto: &TensorProto, expected: usize) -> Result<SharedBytes, Refusal> {
        let number = |key: &str| match entry(proto, key) {
            Some(text) => text.parse().or_else(|_| refuse!("its {key} `{text}` is not a number")),
            None => Ok(0usize),
        };
        let (offset, length) = (number("offset")?, number("length")?);
        let length = if length == 0 { expected } else { length };
        let Some(location) = data_file(proto) else { refuse!("its external data has no location") };
        if !self.external.contains_key(location) {
            let Some(model) = &self.path else {
                refuse!("its data is in the file `{location}`; open the model by its path");
            };
            let file = open_beside(model, location, self.external.len() < MOST_OPEN_FILES)?;
            self.external.insert(location.into(), file);
        }
        match self.external[location].slice(offset..offset.saturating_add(length)) {
            Some(bytes) => Ok(bytes),
            None => refuse!("its data runs past the end of `{location}`; fetch that file again"),
        }
    }
}
