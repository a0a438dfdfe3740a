//! Reads a target as its loss needs it, and checks all its values before any training.

use std::collections::HashSet;
use std::path::Path;

use serigraph::onnx::Dropout;
use serigraph::{DType, Dim, Model, TensorInfo};
use serigraph_train::{class_axis, ends_in_sigmoid};

use super::data::{Column, Data};
use crate::args::LossName;
use crate::error::{CliError, TrainingError};
use crate::inputs::Supplied;

/// The class that cross-entropy leaves out.
const IGNORED: f64 = -100.0;

/// How far from 1 the sum of probabilities may be that were written with few digits.
const ROUNDED_CHANCES: f64 = 0.01;

/// Fewer rows of each class than this may be in order by chance.
const LEAST_RUN: usize = 4;

/// A class that only the rows from `first_held` on have, if `target` is sorted by class.
pub(super) fn class_only_held_out(
    target: &Column,
    first_held: usize,
) -> Result<Option<i64>, CliError> {
    let info = target.data.info();
    if info.dtype() != DType::I64 || info.shape().first() != Some(&info.elements()) {
        return Ok(None);
    }
    let (mut seen, mut is_sorted, mut lost) = (HashSet::new(), true, None);
    let (mut row, mut last) = (0, None);
    target.values(|class| {
        if is_sorted && class != IGNORED && last.replace(class) != Some(class) {
            is_sorted = seen.insert(class as i64);
            lost = lost.or((row >= first_held).then_some(class as i64));
        }
        row += 1;
    })?;
    Ok(lost.filter(|_| is_sorted && row >= LEAST_RUN * seen.len()))
}

/// The output that the loss is on.
pub(super) struct Scored {
    /// Its type for a batch of `rows`.
    info: TensorInfo,
    rows: usize,
    is_sigmoid: bool,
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
        let output = graph.outputs()[position].value;
        Ok(Self {
            info: graph.info(output).clone(),
            rows,
            is_sigmoid: ends_in_sigmoid(&graph, output),
        })
    }

    /// Whether `target` has a probability for each of several classes, and each line's add up to 1.
    pub(super) fn is_exclusive(&self, target: &Column) -> Result<bool, CliError> {
        let shape = self.info.shape();
        let axis = class_axis(shape, None).filter(|_| shape.len() > 1);
        let Some(axis) = axis.filter(|_| target.data.info().dtype().is_float()) else {
            return Ok(false);
        };
        let apart: usize = shape[axis + 1..].iter().product();
        let (mut sums, mut at, mut is_exclusive) = (vec![0.0; apart], 0, true);
        target.values(|chance| {
            sums[at % apart] += chance;
            at = (at + 1) % (apart * shape[axis]);
            if at == 0 {
                is_exclusive &= sums.iter().all(|sum| (sum - 1.0).abs() < ROUNDED_CHANCES);
                sums.fill(0.0);
            }
        })?;
        Ok(is_exclusive)
    }

    fn float_type(&self) -> DType {
        if self.info.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// A made-up target for `rows`.
    pub(super) fn synthetic(&self, loss: LossName, rows: usize) -> Result<Column, CliError> {
        let (mut shape, mut dtype) = (self.info.shape().to_vec(), self.float_type());
        let is_one_label = self.is_sigmoid && self.info.elements() == self.rows;
        if loss == LossName::CrossEntropy && !is_one_label {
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
        let is_dense = given_each == own_each;
        let loss = match loss {
            LossName::CrossEntropy if is_dense && self.is_sigmoid => LossName::BinaryCrossEntropy,
            loss => loss,
        };
        let has_classes = loss == LossName::CrossEntropy;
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
            LossName::CrossEntropy | LossName::BinaryCrossEntropy
                if given.find(|x| x != IGNORED)?.is_none() =>
            {
                (DType::I64, &|_| false, "every class is ignored; correct the data".into())
            }
            LossName::BinaryCrossEntropy => {
                let wanted = format!(
                    "binary cross-entropy needs each label's probability, from 0 to 1, or {IGNORED} to \
                     ignore it; correct the data, or choose another --loss"
                );
                (self.float_type(), &|x| x == IGNORED || (0.0..=1.0).contains(&x), wanted)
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
