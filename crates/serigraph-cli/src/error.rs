//! Why a command was refused.

mod training;

use std::collections::BTreeSet;
use std::io;

use serigraph::DType;
use serigraph::core::{TensorError, TensorId};
use serigraph_io::files::FileError;
use serigraph_io::hub::HubError;

pub(crate) use self::training::TrainingError;

/// Exporters name axes by formulas, which a shell would split.
fn shell_word(text: String) -> String {
    let is_plain = text.chars().all(|it| it.is_alphanumeric() || "_=.-".contains(it));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CliError {
    #[error("`{argument}` names no input; give NAME=FILE, with one of these names: {known}")]
    UnnamedInput { argument: String, known: String },
    #[error("input `{name}` holds {value}, which the model's {wanted} cannot; correct the data")]
    Conversion { name: String, value: String, wanted: DType },
    #[error("no input has an axis called `{name}`; the named axes are: {known}")]
    UnknownDim { name: String, known: String },
    #[error("the model gives no shape for input `{0}`, so it cannot be made up; give it with -i")]
    Shapeless(String),
    #[error(
        "an executable is compiled for given shapes, but the model leaves sizes open; give {}, or sample inputs with -i",
        Vec::from_iter(.0.iter().map(|name| format!("--dim {}", shell_word(format!("{name}=N"))))).join(" ")
    )]
    OpenAxes(BTreeSet<String>),
    #[error(
        "an executable is compiled for given shapes, but input `{0}` has an open axis with no name for --dim; give sample inputs with -i"
    )]
    UnnamedAxis(TensorId),
    #[error("the cache is turned off, or has no folder; name one with --cache")]
    NoCache,
    #[error("cannot write the report: {0}")]
    Report(#[from] io::Error),
    #[error(
        "{count} cases differ from the reference; please report this as a bug, with the list above"
    )]
    SelfTest { count: usize },
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Texts(#[from] serigraph_io::texts::TextsError),
    #[error(transparent)]
    Task(#[from] serigraph_tasks::TaskError),
    #[error(transparent)]
    Serve(#[from] serigraph_server::ServeError),
    #[error("the plan for a folder takes no inputs, axes or page; name an .onnx file within it")]
    FolderPlan,
    #[error("cannot read the standard input: {0}")]
    Stdin(io::Error),
    #[error("subtitles are for one sound file, and {0} were given; transcribe each by itself")]
    Subtitles(usize),
    #[error(transparent)]
    Training(#[from] TrainingError),
    #[error(transparent)]
    Suite(#[from] serigraph::device::suite::SuiteError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Session(#[from] serigraph::Error),
}
