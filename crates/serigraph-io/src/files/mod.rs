//! Tensor files, chosen by their extension: `.npy`, `.npz`, `.safetensors` and ONNX's `.pb`.
//!
//! An input's data stays on disk until a run asks for it. Every read gives the bytes of the file as
//! it was opened, or fails with [`FileError::Changed`]. An output appears whole or not at all.

mod destination;
mod error;
mod matrix;
mod npy;
mod npz;
mod region;
mod safetensors;
#[cfg(test)]
mod tests;
mod watched;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serigraph::device::threads::lock;
use serigraph::onnx::internal::open_tensor;
use serigraph::{Source, TensorInfo};

pub use self::destination::{Destination, Output, stage, write_with};
pub use self::error::FileError;
pub use self::matrix::Matrix;
use self::region::Region;
use self::watched::Watched;

/// A tensor in a file. As a [`Source`], it gives its elements by rows, in the host's byte order.
pub struct Stored {
    info: TensorInfo,
    path: PathBuf,
    big_endian: bool,
    data: Region,
    /// For data in Fortran's order, its reordered copy. That is made when it is first read, and so
    /// not before a budget has had its say.
    by_rows: Option<Mutex<Option<Region>>>,
}

/// The tensors of a file, in its order, each with its name.
pub type Named = Vec<(String, Stored)>;

impl Stored {
    fn new(info: TensorInfo, data: Region, path: &Path) -> Self {
        Self { info, path: path.into(), big_endian: false, data, by_rows: None }
    }

    /// Its element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The file that it is in.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The most memory that it takes.
    pub fn held_bytes(&self) -> u64 {
        self.data.held + self.by_rows.as_ref().map_or(0, |_| 2 * self.info.bytes() as u64)
    }

    /// The same values, in whatever order the file has them, which takes no memory.
    pub fn unordered(&self) -> Self {
        let plain = Self::new(self.info.clone(), self.data.clone(), &self.path);
        Self { big_endian: self.big_endian, ..plain }
    }

    fn read_rows(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        match self.by_rows.as_ref().map(lock).as_deref_mut() {
            None => self.data.read_at(offset, bytes),
            Some(Some(rows)) => rows.read_at(offset, bytes),
            Some(rows) => rows.insert(npy::by_rows(&self.data, &self.info)?).read_at(offset, bytes),
        }
    }
}

impl Source for Stored {
    /// An error has a [`FileError`] inside it.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_rows(offset, bytes).map_err(|error| FileError::reading(&self.path, error))?;
        if self.big_endian {
            bytes.chunks_exact_mut(self.info.dtype().size()).for_each(<[u8]>::reverse);
        }
        Ok(())
    }
}

/// Whether `path` ends in `.extension`, in any letter case.
pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// Whether `path` is one for [`read_named`], and not for [`read_one`].
pub fn holds_named_tensors(path: &Path) -> bool {
    has_extension(path, "npz") || has_extension(path, "safetensors")
}

/// The tensor of an `.npy` or `.pb` file, and the name that it has there, if any.
pub fn read_one(path: &Path) -> Result<(Option<String>, Stored), FileError> {
    match has_extension(path, "pb") {
        true => read_proto(path),
        false => parse(path, npy::read).map(|tensor| (None, tensor)),
    }
}

/// The tensors of an `.npz` or `.safetensors` file.
pub fn read_named(path: &Path) -> Result<Named, FileError> {
    parse(path, if has_extension(path, "npz") { npz::read } else { safetensors::read })
}

fn parse<T>(path: &Path, format: fn(Region, &Path) -> io::Result<T>) -> Result<T, FileError> {
    let read = |file: Region| {
        let outcome = format(file.clone(), path);
        // A file that changed meanwhile would only seem to be damaged.
        file.check().and(outcome)
    };
    Region::open(path).and_then(read).map_err(|error| FileError::reading(path, error))
}

fn read_proto(path: &Path) -> Result<(Option<String>, Stored), FileError> {
    let unreadable = |error| FileError::reading(path, error);
    // Asked first, because opening a pipe waits for a writer.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(unreadable(io::Error::other("it is not a regular file")));
    }
    let file = File::open(path).and_then(|file| Watched::new(file, path)).map_err(unreadable)?;
    let outcome = open_tensor(path);
    file.check().map_err(unreadable)?;
    let (name, tensor, memory) = outcome?;
    let data =
        Region::of_parsed(tensor.bytes().clone(), file, (memory.held + memory.passing) as u64);
    let stored = Stored::new(tensor.info().clone(), data, path);
    Ok((Some(name).filter(|name| !name.is_empty()), stored))
}
