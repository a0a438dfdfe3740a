//! Why a run of training was refused or stopped.

use std::path::PathBuf;

use serigraph::{TensorInfo, TensorSpec};

#[derive(Debug, thiserror::Error)]
pub(crate) enum TrainingError {
    #[error("training needs data; give it with -i, or only write the model with --epochs 0")]
    NoData,
    #[error("`{}` is a folder, which learns from a table; give one with --data, or name an .onnx file", .0.display())]
    Folder(PathBuf),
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
    #[error(
        "--validate {fraction} holds out the last rows, but the target is sorted by class, so class \
         {class} would never be trained on; shuffle the files' rows, or give the held-out rows as files"
    )]
    SortedClasses { fraction: f64, class: i64 },
}
