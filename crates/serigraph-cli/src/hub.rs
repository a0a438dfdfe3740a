//! Finds the file that MODEL names, downloading an `hf:` reference into Hugging Face's cache.

use std::path::{Path, PathBuf};

use serigraph_io::hub::Hub;

use crate::error::CliError;
use crate::progress;

/// The file of `model`, with any external data beside it.
pub(crate) fn resolve(model: &Path) -> Result<PathBuf, CliError> {
    let Some(reference) = model.to_str().and_then(|text| text.strip_prefix("hf:")) else {
        return Ok(model.into());
    };
    let bar = progress::bar("downloading");
    let hub = Hub::from_env()?.progress(move |done, total| bar(done as usize, total as usize));
    Ok(hub.model(&reference.parse()?)?)
}
