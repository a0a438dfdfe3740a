//! An `.npy` file of `float32` rows, whose count is only known at the end.

use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use serigraph::onnx::internal::AtomicFile;

use super::destination::cannot_write;
use super::{FileError, stage};

/// It has room for any two sizes.
const HEADER_BYTES: usize = 128;

/// It appears whole, at [`finish`](Self::finish), or not at all.
pub struct Matrix {
    path: PathBuf,
    staged: AtomicFile,
    rows: u64,
    columns: usize,
}

impl Matrix {
    /// One with so many `columns`, which may not replace any of the `sources`.
    pub fn new(path: &Path, columns: usize, sources: &[PathBuf]) -> Result<Self, FileError> {
        let own = Self { path: path.into(), staged: stage(path, sources)?, rows: 0, columns };
        own.write_header().map(|()| own)
    }

    fn write_header(&self) -> Result<(), FileError> {
        let (mut file, len) = (self.staged.file(), HEADER_BYTES - 10);
        let text = format!(
            "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}",
            self.rows, self.columns
        );
        let header = [
            &b"\x93NUMPY\x01\0"[..],
            &(len as u16).to_le_bytes(),
            format!("{text:0$}\n", len - 1).as_bytes(),
        ]
        .concat();
        file.rewind().and_then(|()| file.write_all(&header)).map_err(cannot_write(&self.path))
    }

    /// Adds `rows`, each as long as it has columns.
    pub fn extend<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = &'a [f32]>,
    ) -> Result<(), FileError> {
        self.rows += rows.len() as u64;
        let mut file = BufWriter::new(self.staged.file());
        let written = rows.flatten().try_for_each(|value| file.write_all(&value.to_le_bytes()));
        written.and_then(|()| file.flush()).map_err(cannot_write(&self.path))
    }

    /// Puts the file in place, and gives its count of rows.
    pub fn finish(self) -> Result<u64, FileError> {
        self.write_header()?;
        self.staged.close().and_then(|commit| commit()).map_err(cannot_write(&self.path))?;
        Ok(self.rows)
    }
}
