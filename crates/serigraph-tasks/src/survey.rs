//! Tells which task a model is for, without loading it.

use std::path::{Path, PathBuf};

use serigraph::Error;
use serigraph::onnx::Contents;

use crate::{Loader, TaskError};

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// An [`Embedder`](crate::Embedder) opens it.
    Embed,
    /// A [`Classifier`](crate::Classifier) does.
    Classify,
    /// A [`Generator`](crate::Generator) does.
    Generate,
    /// A [`Transcriber`](crate::Transcriber) does.
    Transcribe,
    /// No task does.
    Other,
}

/// What a folder or a file holds.
#[derive(Debug)]
pub struct Survey {
    /// What it is for.
    pub purpose: Purpose,
    /// Its model, or its decoder.
    pub file: PathBuf,
    /// What that file declares. It has no weights.
    pub contents: Contents,
    /// The size of its models' files.
    pub bytes: u64,
}

impl Loader {
    /// Looks at a folder or a file, and downloads its model if it is on the hub.
    #[doc(hidden)]
    pub fn survey(&self, path: &Path) -> Result<Survey, TaskError> {
        let mut folder = self.folder(path)?;
        let config = folder.config(&["genai_config.json", "config.json"])?;
        let has = |folder: &crate::folder::Folder, name| folder.find(name).map(|it| it.is_some());
        let (has_tokenizer, is_embedder) =
            (has(&folder, "tokenizer.json")?, has(&folder, "modules.json")?);
        let kinds: Vec<String> = config.get(&["/architectures"])?.unwrap_or_default();
        let generates = has_tokenizer
            && !is_embedder
            && !kinds.iter().any(|it| it.ends_with("Classification"))
            && (config.get(&["/is_encoder_decoder"])?.unwrap_or(false)
                || has(&folder, "genai_config.json")?
                || kinds
                    .iter()
                    .any(|it| it.ends_with("ForCausalLM") || it.ends_with("LMHeadModel")));
        folder.is_quiet = true;
        let (file, encoder) = match generates {
            true => {
                folder.models(&config).map(|it| (it.decoder, it.encoder.map(|[own, _]| own)))?
            }
            false => (folder.text_model()?, None),
        };
        let mut contents = Contents::read(&file).map_err(Error::from)?;
        contents.weights = Vec::new();
        let data = contents.data_files.iter().map(|name| file.with_file_name(name));
        let files = data.chain([file.clone()]).chain(encoder.clone());
        let bytes = files.map(|it| it.metadata().map_or(0, |it| it.len())).sum();
        let takes = |start: &str| contents.inputs.iter().any(|it| it.name.starts_with(start));
        let logits = contents.outputs.iter().find(|it| it.name == "logits");
        let purpose = match logits.map(|it| it.dims.as_ref().map_or(0, Vec::len)) {
            _ if !has_tokenizer || !takes("input_ids") => Purpose::Other,
            _ if encoder.is_some() && has(&folder, "preprocessor_config.json")? => {
                Purpose::Transcribe
            }
            None => Purpose::Embed,
            Some(2) => Purpose::Classify,
            Some(_) if takes("past") => Purpose::Generate,
            Some(0) => Purpose::Classify,
            Some(_) => Purpose::Other,
        };
        Ok(Survey { purpose, file, contents, bytes })
    }
}
