//! The inputs and the target of one step.

use std::ops::Range;

use serigraph_compiler::Config;
use serigraph_core::{Scalar, TensorId, TensorInfo, TensorView};
use serigraph_onnx::{Given, Model};
use serigraph_runtime::bins::Bins;
use serigraph_runtime::input::{Values, by_position, missing};
use serigraph_runtime::runner::{Cut, Feed};
use serigraph_runtime::{Error, Source};
use serigraph_sharding::internal::InputRole;
use serigraph_train::{Classes, IGNORED, TARGET};

/// How far from 1 the sum of probabilities may be that were written with few digits.
const ROUNDED_CHANCES: f64 = 0.05;

/// A tensor of a batch.
#[derive(Clone)]
pub(super) struct Column<'a> {
    pub(super) name: TensorId,
    pub(super) given: Given<'a>,
    /// The axis that holds the rows, unless each micro-batch gets all of it.
    pub(super) axis: Option<usize>,
    /// Where its values are read, if they are not in memory.
    pub(super) source: Option<&'a dyn Source>,
}

/// The model's inputs in its own order, and then any target.
pub(super) struct Batch<'a> {
    pub(super) columns: Vec<Column<'a>>,
    pub(super) inputs: usize,
    pub(super) rows: usize,
    /// Set if its rows are bins, whose tables then follow the other columns.
    pub(super) packing: Option<Packing<'a>>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        inputs: impl IntoIterator<Item = (impl AsRef<str>, Given<'a>)>,
        target: Option<Given<'a>>,
        model: &Model,
        config: &Config,
    ) -> Result<Self, Error> {
        let mut columns = Vec::new();
        for (given, spec) in by_position(model, inputs)?.into_iter().zip(model.inputs()) {
            let given = given.ok_or_else(|| missing(spec, model))?;
            let axis = config.row_axis(spec.name().as_str());
            columns.push(Column { name: spec.name().clone(), given, axis, source: None });
        }
        let shapes = columns.iter().map(|own| (own.name.as_str(), own.given.info().shape()));
        let (rows, inputs) = (serigraph_compiler::count_rows(shapes, config)?, columns.len());
        for column in &mut columns {
            column.axis.take_if(|axis| column.given.info().shape().get(*axis) != Some(&rows));
        }
        if rows == 0 {
            return Err(Error::EmptyBatch);
        }
        if let Some(given) = target {
            if given.info().shape().first() != Some(&rows) {
                return Err(Error::TargetRows { target: given.info().clone(), rows });
            }
            columns.push(Column { name: TARGET.into(), given, axis: Some(0), source: None });
        }
        Ok(Self { columns, inputs, rows, packing: None })
    }

    /// The same inputs, with another target.
    pub(super) fn with_target<'b>(&self, given: Given<'b>) -> Batch<'b>
    where
        'a: 'b,
    {
        let mut columns: Vec<Column<'b>> = self.columns[..self.inputs].to_vec();
        columns.push(Column { name: TARGET.into(), given, axis: Some(0), source: None });
        Batch { columns, inputs: self.inputs, rows: self.rows, packing: None }
    }

    /// The rows that the caller gave.
    pub(super) fn given_rows(&self) -> usize {
        self.packing.as_ref().map_or(self.rows, |it| it.padded.rows)
    }

    /// The shapes of `rows` of its rows.
    pub(super) fn resized(&self, rows: usize) -> Result<Vec<Given<'a>>, Error> {
        let resized = |column: &Column<'a>| match column.axis.filter(|_| rows != self.rows) {
            Some(axis) => Ok(Given::Shape(with_len(column.given.info(), axis, rows)?)),
            None => Ok(column.given.clone()),
        };
        self.columns.iter().map(resized).collect()
    }

    /// Checks the target's classes, and where it names them, counts those that are not ignored. If
    /// the loss goes `by_token`, those of padding are.
    pub(super) fn count_classes(
        &self,
        classes: Classes,
        by_token: bool,
    ) -> Result<Option<usize>, Error> {
        let padded = self.packing.as_ref().map_or(self, |it| it.padded);
        let Some(target) = padded.columns.get(padded.inputs) else { return Ok(None) };
        let (info, bytes, mut count) = (target.given.info(), target.bytes(), 0);
        let (read, row) =
            (|at| Scalar::read(info.dtype(), bytes, at), info.elements() / padded.rows);
        let bins = self.packing.as_ref().filter(|_| by_token).map(|it| it.bins);
        let counts = |&at: &usize| {
            bins.is_none_or(|it| it.tokens_of(at / row)[at % row * it.shape.positions / row])
        };
        let classes = match classes {
            Classes::Named(classes) => classes,
            Classes::Binary => {
                let values = (0..info.elements()).filter(counts).map(|at| (at, read(at).to_f64()));
                for (at, value) in values.filter(|(_, value)| *value != IGNORED as f64) {
                    if !(0.0..=1.0).contains(&value) {
                        return Err(Error::NoProbability { value, row: at / row });
                    }
                    count += 1;
                }
                return Ok(Some(count));
            }
            Classes::Chances(classes, apart) => {
                for line in 0..info.elements() / classes {
                    let first = line / apart * apart * classes + line % apart;
                    let sum: f64 = (0..classes).map(|at| read(first + at * apart).to_f64()).sum();
                    if sum != 0.0 && (sum - 1.0).abs() > ROUNDED_CHANCES {
                        return Err(Error::Chances { sum, row: first / row, classes });
                    }
                }
                return Ok(None);
            }
        };
        for at in (0..info.elements()).filter(counts) {
            match read(at).to_i128() {
                IGNORED => {}
                class if (0..classes as i128).contains(&class) => count += 1,
                class => return Err(Error::NoSuchClass { class, row: at / row, classes }),
            }
        }
        Ok(Some(count))
    }
}

fn with_len(info: &TensorInfo, axis: usize, len: usize) -> Result<TensorInfo, Error> {
    let mut shape = info.shape().to_vec();
    shape[axis] = len;
    Ok(TensorInfo::new(info.dtype(), shape)?)
}

impl<'a> Column<'a> {
    /// Its values. A batch that is only planned has none.
    pub(super) fn bytes(&self) -> &'a [u8] {
        self.view().map_or(&[], TensorView::bytes)
    }

    fn view(&self) -> Option<&TensorView<'a>> {
        match &self.given {
            Given::Values(view) => Some(view),
            _ => None,
        }
    }

    /// Some of its rows.
    pub(super) fn rows(&self, rows: Range<usize>) -> Feed<'_> {
        let info = self.given.info();
        let values =
            self.source.map_or(Values::Memory(self.bytes()), |own| Values::Source(info, own));
        let cut = self.axis.and_then(|axis| Cut::new(info, axis, rows));
        Feed::Tensor {
            name: &self.name,
            values,
            cut: cut.unwrap_or(Cut::whole(info.bytes())),
            is_common: false,
        }
    }
}

/// What a batch in bins has of the padded one.
pub(super) struct Packing<'a> {
    pub(super) padded: &'a Batch<'a>,
    pub(super) bins: &'a Bins,
    /// Those of its columns, but for the tables.
    pub(super) roles: Vec<InputRole>,
}

impl Packing<'_> {
    /// What the padded graph's count of rows, or of tokens, is over the true one.
    pub(super) fn excess(&self, by_token: bool) -> f64 {
        let shape = self.bins.shape;
        match by_token {
            true => (shape.rows() * shape.positions) as f64 / self.bins.tokens() as f64,
            false => shape.rows() as f64 / self.padded.rows as f64,
        }
    }
}
