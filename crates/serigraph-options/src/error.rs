//! Why options could not be read or set.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use serigraph_core::TensorId;

/// Everything that was wrong with a file, a text or a value given for an option.
#[derive(Debug, thiserror::Error)]
pub struct OptionsError {
    path: Option<PathBuf>,
    problems: Vec<Problem>,
}

impl OptionsError {
    pub(crate) fn new(problems: Vec<Problem>) -> Self {
        Self { path: None, problems }
    }

    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..self }
    }

    /// The file that was being read, if any.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The problems, in the order of their lines. There is at least one.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

impl From<Problem> for OptionsError {
    fn from(problem: Problem) -> Self {
        Self::new(vec![problem])
    }
}

impl fmt::Display for OptionsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        write_problems(f, &self.problems)
    }
}

/// One problem as it is, or several as a list.
pub(crate) fn write_problems(
    f: &mut fmt::Formatter<'_>,
    problems: &[impl fmt::Display],
) -> fmt::Result {
    if let [only] = problems {
        return write!(f, "{only}");
    }
    write!(f, "{} problems with the options:", problems.len())?;
    problems.iter().try_for_each(|problem| write!(f, "\n  - {problem}"))
}

/// One thing that was wrong, and where.
#[derive(Debug)]
#[non_exhaustive]
pub struct Problem {
    /// Its line, from 1, if it came from a text.
    pub line: Option<usize>,
    /// What was wrong.
    pub kind: ProblemKind,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.kind),
            None => write!(f, "{}", self.kind),
        }
    }
}

/// The kinds of [`Problem`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum ProblemKind {
    #[error("cannot read the options ({0}); give a TOML or JSON file saved as UTF-8")]
    Unreadable(io::Error),
    #[error("the options are larger than {} MiB; check that this is the right file", limit >> 20)]
    TooLarge { limit: usize },
    #[error("this is not valid {format}: {message}")]
    Syntax { format: &'static str, message: String },
    #[error("unknown option `{key}`; the nearest is `{nearest}`")]
    UnknownKey { key: String, nearest: String },
    #[error("`{key}` sets the same option as `{first}`{}; keep one of them", on_line(*first_line))]
    Repeated { key: String, first: String, first_line: Option<usize> },
    #[error("`{key}` cannot be {value}; it takes {expected}")]
    BadValue { key: String, value: String, expected: String },
    #[error("reading stopped here; mend the problems above first")]
    TooManyProblems,
}

impl ProblemKind {
    pub(crate) fn at(self, line: Option<usize>) -> Problem {
        Problem { line, kind: self }
    }

    pub(crate) fn bad_value(key: &str, value: &impl fmt::Display, expected: String) -> Self {
        Self::BadValue { key: excerpt(key), value: excerpt(&value.to_string()), expected }
    }
}

fn on_line(line: Option<usize>) -> String {
    line.map(|line| format!(" on line {line}")).unwrap_or_default()
}

/// The start of a user's text, short enough for a message and with invisible characters escaped.
pub(crate) fn excerpt(text: &str) -> String {
    const LENGTH: usize = 120;
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        if index == LENGTH {
            return shown + "…";
        } else if matches!(c, '"' | '\'' | '\\') {
            shown.push(c);
        } else {
            shown.extend(c.escape_debug());
        }
    }
    shown
}

/// Why a [`DataFlow`](crate::DataFlow) could not be built.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum DataFlowError {
    #[error("a step cannot have {batches_per_step} batches; give from 1 to {}", u32::MAX)]
    BatchesPerStep { batches_per_step: usize },
    #[error(
        "\"{tensor}\" cannot be returned every {period} batches of a step of {batches_per_step}; \
         give a period that divides {batches_per_step}"
    )]
    Period { tensor: TensorId, period: usize, batches_per_step: usize },
    #[error("\"{tensor}\" is anchored twice, in different ways; keep one of them")]
    Conflict { tensor: TensorId },
    #[error("`{text}` is not an anchor's return type; use All, Final, Sum or EveryN(period)")]
    UnknownReturnType { text: String },
}
