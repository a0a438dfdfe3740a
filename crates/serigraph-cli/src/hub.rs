//! Finds the file that MODEL names, downloading an `hf:` reference into Hugging Face's cache.

use std::path::{Path, PathBuf};

use serigraph_io::hub::Hub;

use crate::error::CliError;
use crate::progress;

/// What follows `hf:`, if `model` is on the hub.
pub(crate) fn reference(model: &Path) -> Option<&str> {
    model.to_str()?.strip_prefix("hf:")
}

/// The file of `model`, with any external data beside it.
pub(crate) fn resolve(model: &Path) -> Result<PathBuf, CliError> {
    let Some(reference) = reference(model) else { return Ok(model.into()) };
    let bar = progress::bar("downloading");
    let hub = Hub::from_env()?.progress(move |done, total| bar(done as usize, total as usize));
    Ok(hub.model(&reference.parse()?)?)
}
