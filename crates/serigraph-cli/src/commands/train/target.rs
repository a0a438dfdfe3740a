//! Reads a target as its loss needs it, and checks all its values before any training.

use std::path::Path;

use serigraph::onnx::Dropout;
use serigraph::{DType, Dim, Model, TensorInfo, class_axis};

use super::data::{Column, Data};
use super::error::TrainingError;
use crate::args::LossName;
use crate::error::CliError;
use crate::inputs::Supplied;

/// The class that cross-entropy leaves out.
const IGNORED: f64 = -100.0;

/// The output that the loss is on.
pub(super) struct Scored {
    /// Its type for a batch of `rows`.
    info: TensorInfo,
    rows: usize,
}

impl Scored {
    /// The output at `position`, for inputs like those of `data`.
    pub(super) fn new(
        model: &Model,
        position: usize,
        data: &Data,
        batch: usize,
    ) -> Result<Self, CliError> {
        let mut declared = model.inputs().iter().zip(&data.inputs);
        let fixed = declared.find_map(|(spec, input)| match spec.dims()?.get(input.axis?)? {
            Dim::Fixed(rows) => Some(*rows).filter(|&rows| rows > 0),
            _ => None,
        });
        let rows = fixed.unwrap_or(batch);
        let inputs = data.to_import(rows)?;
        let graph = model.import_with(&inputs, Dropout::Off).map_err(serigraph::Error::from)?.graph;
        Ok(Self { info: graph.info(graph.outputs()[position].value).clone(), rows })
    }

    fn float_type(&self) -> DType {
        if self.info.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// A made-up target for `rows`.
    pub(super) fn synthetic(&self, loss: LossName, rows: usize) -> Result<Column, CliError> {
        let (mut shape, mut dtype) = (self.info.shape().to_vec(), self.float_type());
        if loss == LossName::CrossEntropy {
            class_axis(&shape, None).into_iter().for_each(|axis| _ = shape.remove(axis));
            dtype = DType::I64;
        }
        // An output may have its rows merged with its tokens.
        match shape.first_mut().filter(|first| first.is_multiple_of(self.rows)) {
            Some(first) => *first /= self.rows,
            None => shape.clear(),
        }
        shape.insert(0, rows);
        let data = Supplied::synthetic("target", TensorInfo::new(dtype, shape)?);
        Ok(Column { data, axis: Some(0) })
    }

    /// The target in `path`, which must have `rows`.
    pub(super) fn read(
        &self,
        path: &Path,
        loss: LossName,
        rows: usize,
    ) -> Result<Column, CliError> {
        let given = Supplied::lone("target", path)?;
        let info = given.info().clone();
        if info.shape().first() != Some(&rows) {
            return Err(TrainingError::TargetRows { path: path.into(), info, rows }.into());
        }
        let (shape, labels) = (self.info.shape(), [&[self.rows], &info.shape()[1..]].concat());
        let classes = class_axis(shape, Some(&labels)).map_or(1, |axis| shape[axis]);
        let (given_each, own_each) = (info.elements() / rows, self.info.elements() / self.rows);
        let (is_dense, has_classes) = (given_each == own_each, loss == LossName::CrossEntropy);
        if has_classes && classes < 2 {
            // The trainer refuses such an output.
            return Ok(Column { data: given, axis: Some(0) });
        }
        let names_classes = has_classes && given_each == own_each / classes;
        if !is_dense && !names_classes {
            let (path, output, or) = (
                path.into(),
                self.info.clone(),
                if has_classes { ", or a class for each line of its scores" } else { "" },
            );
            return Err(
                TrainingError::TargetShape { path, info, output, rows: self.rows, or }.into()
            );
        }
        let is_class =
            |x: f64| x == IGNORED || x.fract() == 0.0 && (0.0..classes as f64).contains(&x);
        let (dtype, fits, wanted): (_, &dyn Fn(f64) -> bool, _) = match loss {
            LossName::CrossEntropy if is_dense => {
                let wanted =
                    "a target of the output's shape holds each class's probability, from 0 to 1";
                (self.float_type(), &|x| (0.0..=1.0).contains(&x), wanted.into())
            }
            LossName::CrossEntropy if given.find(|x| x != IGNORED)?.is_none() => {
                (DType::I64, &|_| false, "every class is ignored; correct the data".into())
            }
            LossName::CrossEntropy => {
                let wanted = format!(
                    "the model's classes are 0 to {}, and {IGNORED} is ignored; correct the data, or \
                     give the model your own classes with --new-head",
                    classes - 1
                );
                (DType::I64, &is_class, wanted)
            }
            _ => (
                self.float_type(),
                &f64::is_finite,
                "a target must be finite; correct the data".into(),
            ),
        };
        if let Some(value) = given.find(|x| !fits(x))? {
            return Err(TrainingError::TargetValue { path: path.into(), value, wanted }.into());
        }
        Ok(Column { data: given.converted(dtype)?, axis: Some(0) })
    }
}
