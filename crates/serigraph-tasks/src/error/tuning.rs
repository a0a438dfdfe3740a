//! Why fine-tuning was refused or stopped.

use std::io;
use std::path::PathBuf;

use serigraph::ErrorKind;
use serigraph::core::scratch;

/// Why fine-tuning was refused or stopped. A message names a setting by its flag on the command line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TuningError {
    #[error("cannot learn from `{}`: {cause}", path.display())]
    Table { path: PathBuf, cause: String },
    #[error("{0}")]
    Setting(String),
    #[error(
        "`{}` holds another model, which this one would replace; write to a new or an empty folder",
        .0.display()
    )]
    Occupied(PathBuf),
    #[error("cannot write `{}`: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },
    #[error("cannot keep a file in `{folder}`: {0}; {fix}", folder = scratch::folder().display(), fix = scratch::fix(.0))]
    Scratch(io::Error),
    #[error(
        "`{}` does not hold the best epoch of the run that is resumed; put that file back, or save the \
         last epoch with --keep last",
        .0.display()
    )]
    LostBest(PathBuf),
    #[error("`{}` is both the model to write and a checkpoint; give each its own path", .0.display())]
    SamePath(PathBuf),
    #[error(
        "the checkpoint `{}` is of a run in which {what} was {then}, but now it is {now}; resume \
         with the same, {}or start anew with another --checkpoint",
        path.display(),
        if *can_go_on { "go on regardless with --resume-anyway, " } else { "" }
    )]
    Changed { path: PathBuf, what: &'static str, then: String, now: String, can_go_on: bool },
    #[error(
        "the checkpoint `{}` is of a run on other data: {what} in `{}` differs; give the same data, \
         go on with this by --resume-anyway, or start anew with another --checkpoint",
        path.display(), file.display()
    )]
    OtherData { path: PathBuf, what: String, file: PathBuf },
    #[error(
        "the checkpoint `{}` has already taken {taken} steps and this run has {wanted}, so the model \
         would be the old one{}; raise --epochs to go on, write it as it is with --epochs 0, or start \
         anew with another --checkpoint",
        path.display(),
        doubt.as_ref().map_or(String::new(), |doubt| format!(", although {doubt}"))
    )]
    Finished { path: PathBuf, taken: u64, wanted: u64, doubt: Option<String> },
    #[error(
        "`{}` exists, and this run's checkpoint would replace it; go on from it with --resume {}, \
         choose another --checkpoint, or replace it with --overwrite-checkpoint",
        .0.display(), .0.display()
    )]
    CheckpointExists(PathBuf),
    #[error(
        "`{}` exists, and this run's checkpoints would pass through it; rename it, choose another \
         --checkpoint, or replace it with --overwrite-checkpoint",
        .0.display()
    )]
    WaitingExists(PathBuf),
    #[error("{cause}. No model was written{}", kept.as_ref().map_or(String::new(), |(path, steps)| {
        format!(", and `{}` has the checkpoint after step {steps}", path.display())
    }))]
    Stopped { cause: String, kept: Option<(PathBuf, u64)> },
}

impl TuningError {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Table { .. } => ErrorKind::Input,
            Self::Write { .. } | Self::Scratch(_) | Self::Occupied(_) | Self::LostBest(_) => {
                ErrorKind::Io
            }
            Self::Stopped { .. } => ErrorKind::Training,
            _ => ErrorKind::Options,
        }
    }
}
