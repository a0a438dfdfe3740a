//! Why a command was refused.

use std::io;
use std::path::PathBuf;

use serigraph::DType;
use serigraph::core::TensorError;

use crate::commands::TrainingError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CliError {
    #[error("cannot read `{}`: {error}", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error("cannot write `{}`: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },
    #[error("the outputs would overwrite `{}`, which this run reads; choose another path", .0.display())]
    Overwrite(PathBuf),
    #[error("`{argument}` names no input; give NAME=FILE, with one of these names: {known}")]
    UnnamedInput { argument: String, known: String },
    #[error("input `{name}` holds {value}, which the model's {wanted} cannot; correct the data")]
    Conversion { name: String, value: String, wanted: DType },
    #[error("no input has an axis called `{name}`; the named axes are: {known}")]
    UnknownDim { name: String, known: String },
    #[error("the model gives no shape for input `{0}`, so it cannot be made up; give it with -i")]
    Shapeless(String),
    #[error(
        "`hf:{0}` names no file; give hf:OWNER/REPO/PATH, with the model's path in its repository"
    )]
    HubReference(String),
    #[error("cannot download `hf:{reference}`: {reason}")]
    Download { reference: String, reason: String },
    #[error("the cache is turned off, or has no folder; name one with --cache")]
    NoCache,
    #[error("cannot write the report: {0}")]
    Report(#[from] io::Error),
    #[error(
        "{count} cases differ from the reference; please report this as a bug, with the list above"
    )]
    SelfTest { count: usize },
    #[error(transparent)]
    Training(#[from] TrainingError),
    #[error(transparent)]
    Suite(#[from] serigraph::device::suite::SuiteError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Session(#[from] serigraph::Error),
}
