//! Why a run of training was refused or stopped.

use std::path::PathBuf;

use serigraph::{TensorInfo, TensorSpec};

#[derive(Debug, thiserror::Error)]
pub(crate) enum TrainingError {
    #[error("training needs data; give it with -i, or only write the model with --epochs 0")]
    NoData,
    #[error("this loss needs a target; give it with {0}")]
    NoTarget(&'static str),
    #[error("{flag} has no use {when}; leave it out")]
    Needless { flag: &'static str, when: &'static str },
    #[error("the data has no rows; give at least one, along the axes that `rowAxes` names")]
    NoRows,
    #[error("`rowAxes` puts the rows of `{name}` on axis {axis}, but it is {info}; correct that")]
    RowAxis { name: String, axis: usize, info: TensorInfo },
    #[error(
        "input `{first}` has {rows} rows, but `{other}` has {found}; give as many of each, or name \
         an input's axis with `--set rowAxes.NAME=AXIS`, which is -1 if it has no rows"
    )]
    InputRows { first: String, rows: usize, other: String, found: usize },
    #[error(
        "the target in `{}` is {info}, but the inputs have {rows} rows; give it as many, on its first axis",
        path.display()
    )]
    TargetRows { path: PathBuf, info: TensorInfo, rows: usize },
    #[error(
        "the target in `{}` is {info}, but the output for {rows} rows is {output}; give a number \
         for each element of the output{or}",
        path.display()
    )]
    TargetShape {
        path: PathBuf,
        info: TensorInfo,
        output: TensorInfo,
        rows: usize,
        or: &'static str,
    },
    #[error("the target in `{}` holds {value}, but {wanted}", path.display())]
    TargetValue { path: PathBuf, value: f64, wanted: String },
    #[error(
        "input `{}` is {spec}, so it cannot take a batch of {rows} rows; export the model with an \
         open axis for its rows, or make each batch, the last too, a multiple of that axis",
        spec.name()
    )]
    FixedRows { spec: TensorSpec, rows: usize },
    #[error(
        "--validate {fraction} leaves none of the {rows} rows to train on or none to hold out; give \
         a fraction between 0 and 1, or a file"
    )]
    Fraction { fraction: f64, rows: usize },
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
    #[error(
        "--validate {fraction} holds out the last rows, but the target is sorted by class, so class \
         {class} would never be trained on; shuffle the files' rows, or give the held-out rows as files"
    )]
    SortedClasses { fraction: f64, class: i64 },
    #[error("{cause}. No model was written{}", kept.as_ref().map_or(String::new(), |(path, steps)| {
        format!(", and `{}` has the checkpoint after step {steps}", path.display())
    }))]
    Stopped { cause: String, kept: Option<(PathBuf, u64)> },
}
