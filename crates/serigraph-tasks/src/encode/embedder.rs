//! Turns texts into vectors.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::model::{Answer, FILES, Reading, TextModel};
use super::pooling::Pooling;
use crate::{Loader, TaskError};

/// Turns texts into vectors, as sentence-transformers does. Any number of threads may use it at once.
pub struct Embedder {
    model: TextModel,
    pooling: Pooling,
    width: usize,
    prompts: BTreeMap<String, String>,
    usual_prompt: Option<String>,
    is_lowercase: bool,
}

impl Loader {
    /// The same as [`Embedder::open`].
    pub fn embedder(&self, folder: impl AsRef<Path>) -> Result<Embedder, TaskError> {
        let folder = self.folder(folder.as_ref())?;
        let (config, mut pooling) = (folder.config(&FILES)?, Pooling::of(&folder)?);
        let mut outputs = ["sentence_embedding", "token_embeddings", "last_hidden_state"];
        // A model that pools for itself cannot leave the prompt out.
        outputs.rotate_left((!pooling.includes_prompt).into());
        let model = TextModel::open(self, &folder, &config, "embed", &outputs)?;
        let width = match model.shape[..] {
            [1, width @ 1..=usize::MAX] if model.output != "logits" => width,
            [1, 2, width @ 1..=usize::MAX] if model.output != "logits" => {
                pooling.load(&folder, width)?
            }
            _ => {
                return Err(folder
                    .unsuited("embed", "it gives no vectors; export it for feature extraction"));
            }
        };
        Ok(Embedder {
            model,
            pooling,
            width,
            prompts: config.get(&["/prompts"])?.unwrap_or_default(),
            usual_prompt: config.get(&["/default_prompt_name"])?,
            is_lowercase: folder.config(&FILES[..1])?.get(&["/do_lower_case"])?.unwrap_or(false),
        })
    }
}

impl Embedder {
    /// Opens a folder, an `.onnx` file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`. A [`Loader`] takes options.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TaskError> {
        Loader::default().embedder(folder)
    }

    /// The length of an embedding.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The tokens at which a text is cut.
    pub fn context(&self) -> usize {
        self.model.most_tokens
    }

    /// The files of its model.
    pub fn files(&self) -> Vec<PathBuf> {
        self.model.files()
    }

    /// The embedding of each of `texts`. `prompt` names one of the model's, such as `query`, to put before them.
    pub fn embed(
        &self,
        texts: &[impl AsRef<str>],
        prompt: Option<&str>,
    ) -> Result<Vec<Answer>, TaskError> {
        self.prompt(prompt)?;
        let texts = texts.iter().map(|text| self.read(text.as_ref(), prompt));
        self.answer(&texts.collect::<Result<Vec<_>, _>>()?)
    }

    /// The text of the prompt of this name, or of the usual one.
    fn prompt(&self, prompt: Option<&str>) -> Result<&str, TaskError> {
        let unknown = |asked: &str| {
            let known = Vec::from_iter(self.prompts.keys().map(String::as_str)).join(", ");
            TaskError::UnknownPrompt {
                asked: asked.into(),
                known: if known.is_empty() { "none".into() } else { known },
            }
        };
        let prompt = prompt.or(self.usual_prompt.as_deref());
        prompt.map_or(Ok(""), |name| {
            self.prompts.get(name).map(|it| &**it).ok_or_else(|| unknown(name))
        })
    }

    /// Tokenises one text.
    #[doc(hidden)]
    pub fn read(&self, text: &str, prompt: Option<&str>) -> Result<Reading, TaskError> {
        let prompt = self.prompt(prompt)?;
        let tokens = |text: &str| {
            let text = [prompt, text].concat();
            let text = if self.is_lowercase { text.to_lowercase() } else { text };
            self.model.tokenizer.encode_cut(&text, None, self.context())
        };
        let skipped = match self.pooling.includes_prompt || prompt.is_empty() {
            true => 0,
            false => self.model.tokenizer.unclosed_len(&tokens("")?),
        };
        Ok(Reading { tokens: tokens(text)?, skipped, is_raw: false })
    }

    /// Embeds what it has [read](Self::read).
    #[doc(hidden)]
    pub fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError> {
        self.model.run(texts, |text, output| {
            let embedding = match self.model.shape[..] {
                [_, _, width] => self.pooling.apply(&output, width, text.skipped),
                _ => output,
            };
            if text.is_raw { embedding } else { self.pooling.finish(embedding) }
        })
    }
}

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder").field("model", &self.model.path).finish_non_exhaustive()
    }
}
