//! Generates text.

mod batch;
mod guessing;
mod request;
mod sampling;
mod sequence;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use self::batch::Batch;
pub use self::request::{
    Finish, Generation, GenerationSettings, Message, Prompt, SequenceId, Update,
};
pub(crate) use self::sampling::sample;
use self::sequence::{Rules, Sequence};
use crate::folder::Folder;
use crate::stepper::{SLOTS, Stepper};
use crate::text::{Escapes, Template, Tokenizer};
use crate::{Loader, TaskError};

/// A budget must have room for this many tokens.
const LEAST_TOKENS: usize = 32;

/// The least for one that is served, unless another length is asked for.
const SERVED_TOKENS: usize = 512;

/// For each token of the vocabulary: a logit in every row, and what sampling takes.
const LOGIT_BYTES: u64 = 4 * SLOTS as u64 + 20;

/// No text has longer tokens on average. A longer prompt is refused without being tokenised.
const BYTES_PER_TOKEN: usize = 32;

/// Generates text with a language model, for one sequence or for several together.
///
/// It keeps the cache of a sequence that has ended, so a prompt that starts in the same way, such as the
/// next turn of a conversation, is only read from where it differs.
pub struct Generator {
    batch: Batch,
    tokenizer: Tokenizer,
    template: Option<Template>,
    settings: GenerationSettings,
    model: PathBuf,
    /// The tokens that a decoder with an encoder starts from, and those that end a text.
    starts: Vec<u32>,
    ends: Vec<u32>,
    vocabulary: usize,
    started: u64,
    /// Those of other sequences, which came while one was generated alone.
    updates: Vec<Update>,
}

impl Loader {
    /// The same as [`Generator::open`].
    pub fn generator(&self, folder: impl AsRef<Path>) -> Result<Generator, TaskError> {
        Generator::load(self, &self.folder(folder.as_ref())?)
    }
}

impl Generator {
    /// Opens a folder, an `.onnx` file within one, or `hf:OWNER/REPO[@REVISION][/PATH]`. A [`Loader`] takes options.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, TaskError> {
        Loader::default().generator(folder)
    }

    fn load(loader: &Loader, folder: &Folder) -> Result<Self, TaskError> {
        let config =
            folder.config(&["generation_config.json", "genai_config.json", "config.json"])?;
        let (models, path) = (folder.models(&config)?, folder.require("tokenizer.json")?);
        let (tokenizer, stepper) = loader.both(
            || Tokenizer::open(&path),
            || Stepper::open(loader, &models, &config, SLOTS, None),
        );
        let (mut stepper, tokenizer, template) = (stepper?, tokenizer?, Template::of(folder)?);
        let mut starts = Vec::new();
        if let Some(encoder) = &stepper.encoder {
            if !encoder.takes_tokens() {
                return Err(folder.unsuited(
                    "generate",
                    "its encoder takes no text; to write down speech, transcribe",
                ));
            }
            starts = config.tokens(&["/decoder_start_token_id"])?;
            if starts.is_empty() {
                return Err(folder
                    .unsuited("generate", "its `config.json` has no `decoder_start_token_id`"));
            }
            starts.extend(config.tokens(&["/forced_bos_token_id"])?);
        }
        let mut ends = config.tokens(&[
            "/eos_token_id",
            "/model/eos_token_id",
            "/text_config/eos_token_id",
        ])?;
        ends.extend(template.as_ref().and_then(|it| tokenizer.id(it.tokens.get("eos_token")?)));
        let stated =
            config.get(&["/vocab_size", "/model/vocab_size", "/text_config/vocab_size"])?;
        let vocabulary: usize = stated.unwrap_or_else(|| tokenizer.len()).min(u32::MAX as usize);
        let (held, encoded) =
            (vocabulary as u64 * LOGIT_BYTES, if starts.is_empty() { 0 } else { stepper.longest });
        // A server can give it more of the budget.
        let served = loader.neighbours.as_ref().map(|_| loader.context.unwrap_or(SERVED_TOKENS));
        stepper.fit(&tokenizer, held, [served.unwrap_or(LEAST_TOKENS), encoded])?;
        Ok(Self {
            vocabulary,
            settings: GenerationSettings::of(&config)?,
            batch: Batch::new(stepper),
            tokenizer,
            template,
            model: models.decoder,
            starts,
            ends,
            started: 0,
            updates: Vec::new(),
        })
    }

    /// The model's own settings, to clone and change.
    pub fn settings(&self) -> &GenerationSettings {
        &self.settings
    }

    /// The file of the decoder that it chose.
    pub fn model(&self) -> &Path {
        &self.model
    }

    /// The most tokens of a prompt and its answer together, within the model's limit and the budget.
    pub fn context(&self) -> usize {
        self.batch.stepper.context
    }

    /// The memory that the cache takes for a sequence that fills the context.
    pub fn cache_bytes(&self) -> u64 {
        let Stepper { cache, context, longest, .. } = &self.batch.stepper;
        cache.bytes(*context, if self.starts.is_empty() { 0 } else { *longest })
    }

    /// Whether the model has a chat template.
    pub fn can_chat(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens that the model is given for `prompt`.
    pub fn tokenize(&mut self, prompt: impl Into<Prompt>) -> Result<Vec<u32>, TaskError> {
        let prompt = prompt.into();
        let bytes = match &prompt {
            Prompt::Text(text) | Prompt::Plain(text) | Prompt::Raw(text) => text.len(),
            Prompt::Chat(messages) => messages.iter().map(|it| it.content.len()).sum(),
            Prompt::Tokens(tokens) => tokens.len(),
        };
        let most = self.most();
        let messages = match prompt {
            _ if bytes == 0 => return Err(TaskError::EmptyPrompt),
            Prompt::Tokens(tokens) => return Ok(tokens),
            _ if bytes / BYTES_PER_TOKEN > self.batch.stepper.longest.max(1 << 12) => {
                return Err(TaskError::HugePrompt { bytes, most });
            }
            Prompt::Raw(text) => {
                self.check_length(self.tokenizer.excess(&text, true, most)?)?;
                return self.tokenizer.encode_raw(&text, true);
            }
            Prompt::Text(text) if self.can_chat() => vec![Message::new("user", text)],
            Prompt::Text(text) | Prompt::Plain(text) => {
                self.check_length(self.tokenizer.excess(&text, true, most)?)?;
                return self.tokenizer.encode_text(&text, true);
            }
            Prompt::Chat(messages) => messages,
        };
        let mut escapes = Escapes::default();
        let escape = |it: &Message| {
            [&it.role, &it.content].map(|text| self.tokenizer.escape(text, &mut escapes))
        };
        let messages = Vec::from_iter(messages.iter().map(escape));
        let text = self.template.as_ref().ok_or(TaskError::NoTemplate)?.render(&messages, true)?;
        self.check_length(self.tokenizer.excess(&text, false, most)?)?;
        self.tokenizer.encode_escaped(&text, &escapes)
    }

    /// The text of `tokens`, without the special ones.
    pub fn text_of(&self, tokens: &[u32]) -> Result<String, TaskError> {
        self.tokenizer.decode(tokens)
    }

    /// The most tokens of a prompt.
    fn most(&self) -> usize {
        if self.starts.is_empty() { self.context() - 1 } else { self.batch.stepper.longest }
    }

    fn check_length(&self, tokens: Option<usize>) -> Result<(), TaskError> {
        let (most, longest) = (self.most(), self.batch.stepper.longest);
        let refusal = |tokens| TaskError::LongPrompt { tokens, most, by_budget: tokens < longest };
        tokens.filter(|&tokens| tokens > most).map(refusal).map_or(Ok(()), Err)
    }

    /// Answers `prompt`, and gives each new piece of the text to `on_text`.
    pub fn generate(
        &mut self,
        prompt: impl Into<Prompt>,
        settings: &GenerationSettings,
        mut on_text: impl FnMut(&str),
    ) -> Result<Generation, TaskError> {
        let id = self.start(prompt, settings)?;
        loop {
            self.advance().inspect_err(|_| self.cancel(id))?;
            for update in self.updates.extract_if(.., |update| update.sequence == id) {
                if !update.text.is_empty() {
                    on_text(&update.text);
                }
                if let Some(generation) = update.finished {
                    return Ok(generation);
                }
            }
        }
    }

    /// Adds a sequence to those that [`step`](Self::step) takes further. Eight advance at once, and any more take turns.
    pub fn start(
        &mut self,
        prompt: impl Into<Prompt>,
        settings: &GenerationSettings,
    ) -> Result<SequenceId, TaskError> {
        settings.check()?;
        let (prompt, start) = (prompt.into(), Instant::now());
        let is_chat = matches!(prompt, Prompt::Text(_) | Prompt::Chat(_)) && self.can_chat();
        let tokens = self.tokenize(prompt)?;
        self.check_length(Some(tokens.len()))?;
        let highest = tokens.iter().copied().max().ok_or(TaskError::EmptyPrompt)?;
        if highest as usize >= self.vocabulary {
            return Err(TaskError::UnknownToken { token: highest, count: self.vocabulary });
        }
        let both = if self.starts.is_empty() {
            [tokens, Vec::new()]
        } else {
            [self.starts.clone(), tokens]
        };
        self.started += 1;
        let id = SequenceId(self.started);
        self.batch.sequences.push(Sequence::new(id, both, !is_chat, settings, start));
        Ok(id)
    }

    /// Takes the sequences a step further, and gives what is new. A step that is cancelled loses
    /// nothing. Any other error ends them all.
    pub fn step(&mut self) -> Result<Vec<Update>, TaskError> {
        self.advance()?;
        Ok(std::mem::take(&mut self.updates))
    }

    fn advance(&mut self) -> Result<(), TaskError> {
        let rules = Rules { tokenizer: &self.tokenizer, ends: &self.ends, context: self.context() };
        let (outcome, sequences) = (self.batch.step(&rules), &mut self.batch.sequences);
        self.updates.extend(sequences.iter_mut().filter_map(Sequence::update));
        let goes_on =
            outcome.as_ref().err().is_none_or(|it| it.kind() == serigraph::ErrorKind::Cancelled);
        sequences.retain(|sequence| goes_on && sequence.finish.is_none());
        outcome
    }

    /// Ends a sequence, of which no more is told.
    pub fn cancel(&mut self, sequence: SequenceId) {
        self.batch.sequences.retain(|own| own.id != sequence);
        self.updates.retain(|update| update.sequence != sequence);
    }

    /// Makes its work fail as cancelled for as long as `flag` is true.
    pub fn cancel_on(&mut self, flag: Arc<AtomicBool>) {
        self.batch.stepper.cancel.0 = Some(flag);
    }

    /// Whether a step would have nothing to give.
    pub fn is_idle(&self) -> bool {
        self.batch.sequences.is_empty() && self.updates.is_empty()
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("model", &self.model).finish_non_exhaustive()
    }
}
