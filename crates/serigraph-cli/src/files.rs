//! The tensor files of `serigraph-io`, with the command line's errors.

use std::io;
use std::path::Path;

pub(crate) use serigraph_io::files::{
    Destination, FileError, Named, Stored, has_extension, holds_named_tensors, read_named,
    read_one, stage, write_with,
};

use crate::error::CliError;

pub(crate) fn cannot_read(path: &Path) -> impl Fn(io::Error) -> CliError {
    move |error| FileError::reading(path, error).into()
}
