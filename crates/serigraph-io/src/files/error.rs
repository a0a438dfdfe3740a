//! Why a tensor file could not be read or written.

use std::io;
use std::path::{Path, PathBuf};

use serigraph::core::scratch;
use serigraph::onnx::OnnxError;

/// Why a tensor file could not be read or written. Each message names the file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum FileError {
    #[error("cannot read `{}`: {error}", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error("`{}` changed while it was being read; run again once it is written", .0.display())]
    Changed(PathBuf),
    #[error(
        "cannot unpack `{}` into a temporary file in `{}`: {error}; {}",
        path.display(), folder.display(), scratch::fix(error)
    )]
    Temporary { path: PathBuf, folder: PathBuf, error: io::Error },
    #[error("cannot write `{}`: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },
    #[error("the outputs would overwrite `{}`, which this run reads; choose another path", .0.display())]
    Overwrite(PathBuf),
    #[error(transparent)]
    Proto(#[from] OnnxError),
}

impl FileError {
    /// An `error` from reading `path`. Those of a [`Stored`](super::Stored) tensor have one of this
    /// type inside them, which is kept.
    pub fn reading(path: &Path, error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Read { path: path.into(), error })
    }
}

impl From<FileError> for io::Error {
    fn from(error: FileError) -> Self {
        Self::other(error)
    }
}

/// Puts the `error` in other `words`, unless it is a [`FileError`], which says all there is to say.
pub(super) fn reworded(error: io::Error, words: impl FnOnce(io::Error) -> String) -> io::Error {
    match error.downcast::<FileError>() {
        Ok(own) => own.into(),
        Err(error) => io::Error::other(words(error)),
    }
}
