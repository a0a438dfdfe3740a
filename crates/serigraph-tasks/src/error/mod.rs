//! Why a task was refused.

mod tuning;

use std::io;
use std::path::{Path, PathBuf};

use serigraph::{CompileError, Error, ErrorKind};
use serigraph_io::hub::HubError;
use serigraph_runtime::words::printable;

pub use self::tuning::TuningError;

/// Why a task was refused. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TaskError {
    #[error("cannot read `{}`: {error}", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error("`{}` is damaged: {cause}; get the file again", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "`{0}` has no `model.onnx` or `decoder_model_merged.onnx`, in itself or in `onnx`; name the .onnx file, or export the model to ONNX"
    )]
    NoModel(String),
    #[error("`{folder}` has no `{name}`; copy it there from the model's repository")]
    NoFile { folder: String, name: String },
    #[error("the cache lacks files of `{0}`, and HF_HUB_OFFLINE is set; unset that")]
    Offline(String),
    #[error("`{folder}` cannot {task}: {cause}")]
    Unsuited { folder: String, task: &'static str, cause: String },
    #[error("the prompt is empty; give some text")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, and only {most} fit {}", room(*by_budget))]
    LongPrompt { tokens: usize, most: usize, by_budget: bool },
    #[error("the prompt has {bytes} bytes, too many for the {most} tokens that fit; shorten it")]
    HugePrompt { bytes: usize, most: usize },
    #[error("the token {token} is not among the model's {count}; use its own tokenizer")]
    UnknownToken { token: u32, count: usize },
    #[error("the tokenizer failed: {0}; check `tokenizer.json`")]
    Tokenizer(String),
    #[error("the model has no chat template; give plain text instead of messages")]
    NoTemplate,
    #[error("the chat template failed: {0}; check it and the messages, or give raw text")]
    Template(String),
    #[error("`{name}` is {value}, and must be {range}")]
    Setting { name: &'static str, value: f32, range: &'static str },
    #[error("the model gave values that are not numbers; try a variant of higher precision")]
    NotANumber,
    #[error(
        "the model needs {needed} bytes to start, and the budget is {limit}; raise `memory` to that"
    )]
    Budget { needed: u64, limit: u64 },
    #[error("cannot decode `{}`: {cause}; give a whole WAV, FLAC, MP3 or Ogg file", path.display())]
    Sound { path: PathBuf, cause: String },
    #[error("the sound {0}")]
    Samples(&'static str),
    #[error("the model knows no language `{asked}`; give one of: {known}")]
    Language { asked: String, known: String },
    #[error("the model has no prompt `{asked}`; it has: {known}")]
    UnknownPrompt { asked: String, known: String },
    #[error(transparent)]
    Tuning(#[from] TuningError),
    #[error(transparent)]
    Table(#[from] serigraph_io::texts::TextsError),
    #[error(transparent)]
    File(#[from] serigraph_io::files::FileError),
    /// That of a front end's own data.
    #[doc(hidden)]
    #[error(transparent)]
    Data(serigraph::CallbackError),
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Session(#[from] serigraph::Error),
}

fn room(by_budget: bool) -> &'static str {
    match by_budget {
        true => "in the budget beside an answer; shorten it, or raise `memory`",
        false => "in the context beside an answer; shorten it",
    }
}

impl TaskError {
    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        use TaskError::*;
        match self {
            Read { .. } | Hub(_) | Offline(_) | File(_) => ErrorKind::Io,
            Tuning(error) => error.kind(),
            Damaged { .. } | NoModel(_) | NoFile { .. } | Unsuited { .. } => ErrorKind::Model,
            Tokenizer(_) | Template(_) | NotANumber => ErrorKind::Model,
            Budget { .. } | LongPrompt { by_budget: true, .. } => ErrorKind::Memory,
            Setting { .. } => ErrorKind::Options,
            Session(error) => error.kind(),
            _ => ErrorKind::Input,
        }
    }

    /// The budget that would do, if the one it had was too small.
    #[doc(hidden)]
    pub fn needed_bytes(&self) -> Option<u64> {
        match self {
            Self::Budget { needed, .. } => Some(*needed),
            Self::Session(Error::Compile(CompileError::DeviceMemory(short))) => Some(short.needed),
            _ => None,
        }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Read { path: path.into(), error }
    }

    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: printable(&cause.to_string()) }
    }
}

impl From<serigraph::core::TensorError> for TaskError {
    fn from(error: serigraph::core::TensorError) -> Self {
        Self::Session(error.into())
    }
}

impl From<serigraph::onnx::OnnxError> for TaskError {
    fn from(error: serigraph::onnx::OnnxError) -> Self {
        Self::Session(error.into())
    }
}
