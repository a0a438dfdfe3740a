//! Makes batches of a table's stored rows.

use serigraph::{DType, Input, Outcome, Tensor, TensorInfo, TensorSpec, Trainer, TrainingPlan};

use super::labels::Head;
use super::order::Order;
use super::store::{Example, Store};
use super::{Examples, Goal, Part, TuningError};
use crate::TaskError;
use crate::encode::padded::{self, Column};

/// What cross-entropy leaves out.
const IGNORED: i64 = -100;

/// Where padding must be computed, a batch's length is a multiple of this.
const LENGTH_STEP: usize = 32;

pub(super) struct Stored {
    pub(super) store: Store,
    /// The held-out rows: another table's, or else so many of the store's.
    pub(super) other: Option<Store>,
    pub(super) held_out: usize,
    pub(super) head: Head,
    pub(super) specs: Vec<TensorSpec>,
    pub(super) padding: u32,
    /// Whether padding is skipped, so that all batches may have one length.
    pub(super) is_packed: bool,
}

impl Stored {
    pub(super) fn training_rows(&self) -> usize {
        self.store.rows - if self.other.is_some() { 0 } else { self.held_out }
    }

    fn longest(&self) -> usize {
        self.other.iter().chain([&self.store]).map(|it| it.longest).fold(2, usize::max)
    }

    fn get(&mut self, part: Part, row: usize) -> Result<Example, TuningError> {
        let place = if part == Part::HeldOut { self.training_rows() + row } else { row };
        // Tables are often sorted, so the last rows would be of one kind.
        let order = Order::new(
            self.store.rows,
            (self.other.is_none() && self.held_out > 0).then_some(0),
            0,
        );
        match &mut self.other {
            Some(other) if part == Part::HeldOut => other.get(row),
            _ => self.store.get(order.rows(place..place + 1)[0]),
        }
        .map_err(TuningError::Scratch)
    }

    /// The texts of a batch of `rows`.
    fn texts(&self, rows: usize) -> usize {
        if self.head.goal == Goal::Embed { 2 * rows } else { rows }
    }

    fn target_info(&self, [rows, len]: [usize; 2]) -> Result<Option<TensorInfo>, TaskError> {
        Ok(Some(match self.head.goal {
            Goal::Embed => return Ok(None),
            Goal::Generate => TensorInfo::new(DType::I64, [rows, len])?,
            Goal::Classify => TensorInfo::new(DType::I64, [rows])?,
            Goal::MultiLabel | Goal::Regress => {
                TensorInfo::new(DType::F32, [rows, self.head.names.len()])?
            }
        }))
    }

    fn target(&self, rows: &[Example], len: usize) -> Result<Option<Tensor>, TaskError> {
        use serigraph::core::Scalar::{Float, Int};
        let Head { goal, names, outputs, mean, deviation, .. } = &self.head;
        let value = |at: usize| match goal {
            Goal::Generate => {
                let own = &rows[at / len].texts[0];
                Int(if own.types.get(at % len) == Some(&1) {
                    own.ids[at % len].into()
                } else {
                    IGNORED.into()
                })
            }
            Goal::Classify => {
                Int(outputs[rows[at].labels[0] as usize].map_or(IGNORED.into(), |it| it as i128))
            }
            Goal::Regress => Float((f64::from(rows[at].number) - mean) / deviation),
            _ => {
                let mut own = rows[at / names.len()].labels.iter();
                Int(own.any(|&it| outputs[it as usize] == Some(at % names.len())).into())
            }
        };
        Ok(self
            .target_info([rows.len(), len])?
            .map(|info| Tensor::from_fn(info, value))
            .transpose()?)
    }

    /// What a batch of `rows` holds of the memory.
    pub(super) fn batch_bytes(&self, rows: usize) -> u64 {
        (self.texts(rows) * self.longest()) as u64 * 64
    }

    /// The plan of the largest step of so many `rows`.
    pub(super) fn plan(
        &self,
        trainer: &mut Trainer,
        rows: usize,
    ) -> Result<TrainingPlan, TaskError> {
        let sizes = [self.texts(rows), self.longest()];
        let input =
            |spec: &TensorSpec| Ok((spec.name().clone(), Input::from(padded::info(spec, sizes)?)));
        let inputs = self.specs.iter().map(input).collect::<Result<Vec<_>, TaskError>>()?;
        Ok(trainer.plan(inputs, self.target_info(sizes)?.as_ref())?)
    }
}

impl Examples for Stored {
    fn take(
        &mut self,
        trainer: &mut Trainer,
        part: Part,
        rows: &[usize],
        learns: bool,
    ) -> Result<Outcome, TaskError> {
        let mut examples =
            rows.iter().map(|&row| self.get(part, row)).collect::<Result<Vec<_>, _>>()?;
        let own =
            examples.iter().flat_map(|it| &it.texts).map(|it| it.ids.len()).fold(1, usize::max);
        let len = if self.is_packed {
            self.longest()
        } else {
            own.next_multiple_of(LENGTH_STEP).min(self.longest())
        };
        let target = self.target(&examples, len)?;
        if self.head.goal == Goal::Generate {
            examples.iter_mut().for_each(|it| it.texts[0].types.clear());
        }
        let texts = (0..self.texts(1)).flat_map(|at| examples.iter().map(move |it| &it.texts[at]));
        let (texts, mut inputs) = (Vec::from_iter(texts), Vec::new());
        for spec in &self.specs {
            let column = Column { spec, rows: &texts, len, padding: self.padding };
            let mut tensor = Tensor::zeros(column.info()?)?;
            column.fill(0, tensor.bytes_mut());
            inputs.push((spec.name(), tensor));
        }
        let (inputs, target) =
            (inputs.iter().map(|(name, it)| (name, it.view())), target.as_ref().map(Tensor::view));
        Ok(if learns { trainer.step(inputs, target) } else { trainer.evaluate(inputs, target) }?)
    }
}
