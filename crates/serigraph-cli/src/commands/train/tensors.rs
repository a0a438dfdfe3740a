//! Tensor files, as the examples of a run.

use clap::ValueEnum;
use serigraph::{Outcome, Trainer};
use serigraph_tasks::TaskError;
use serigraph_tasks::internal::{Examples, Note, Part, mix};

use super::data::{Batch, Column};
use super::job::Course;
use crate::args::Training;
use crate::error::CliError;

pub(super) struct Tensors<'a> {
    course: &'a Course,
    batch: Batch,
}

fn own(error: CliError) -> TaskError {
    TaskError::Data(error.into())
}

/// A hash of its shape and values, whatever file holds them. Checkpoints rely on it, so it must
/// never change.
fn hash(column: &Column) -> Result<u64, CliError> {
    let mut hash = column.data.info().shape().iter().fold(0, |hash, &len| mix(hash ^ len as u64));
    column.scan(|bytes| {
        let (words, rest) = bytes.as_chunks();
        let words = words.iter().map(|word| u64::from_le_bytes(*word));
        hash =
            words.chain(rest.iter().map(|&byte| byte.into())).fold(hash, |hash, x| mix(hash ^ x));
    })?;
    Ok(hash)
}

impl<'a> Tensors<'a> {
    pub(super) fn new(course: &'a Course) -> Self {
        Self { course, batch: Batch::default() }
    }

    /// A hash of the held-out data, where that has files of its own.
    pub(super) fn held_out_hash(&self) -> Result<u64, CliError> {
        let mut columns =
            self.course.other.iter().flat_map(|it| it.inputs.iter().chain(&it.target));
        columns.try_fold(0, |all, column| Ok(mix(all ^ hash(column)?)))
    }

    /// What tells its run from another. It reads all the data that is trained on.
    pub(super) fn notes(&self, flags: &Training) -> Result<Vec<Note>, TaskError> {
        let (data, loss) = (&self.course.data, flags.loss.to_possible_value());
        let mut notes = vec![
            Note::of_course(
                "loss",
                "--loss",
                loss.map_or(String::new(), |it| it.get_name().into()),
            ),
            Note::of_course("output", "the output of the loss", self.course.output.clone()),
        ];
        let inputs = data
            .inputs
            .iter()
            .map(|it| (format!("input/{}", it.data.name), format!("input `{}`", it.data.name), it));
        for (key, what, column) in
            inputs.chain(data.target.iter().map(|it| ("target".into(), "the target".into(), it)))
        {
            notes.push(Note::of_data(&key, what, column.path(), hash(column).map_err(own)?));
        }
        Ok(notes)
    }
}

impl Examples for Tensors<'_> {
    fn take(
        &mut self,
        trainer: &mut Trainer,
        part: Part,
        rows: &[usize],
        learns: bool,
    ) -> Result<Outcome, TaskError> {
        let held_out = self.course.held_out().filter(|_| part == Part::HeldOut);
        let (data, first) = held_out.map_or((&self.course.data, 0), |it| (it.data, it.rows.start));
        self.batch.read(data, &Vec::from_iter(rows.iter().map(|row| first + row))).map_err(own)?;
        let (inputs, target) = (self.batch.inputs(data), self.batch.target(data));
        Ok(if learns { trainer.step(inputs, target) } else { trainer.evaluate(inputs, target) }?)
    }

    fn flaw(&self, rows: &[usize]) -> Option<String> {
        let (input, value, place) = self.batch.flaw(&self.course.data)?;
        let row = place.map(|place| format!(" in row {}", rows[place])).unwrap_or_default();
        Some(format!("input `{}` holds {value}{row}", input.data.name))
    }

    fn has_other_shapes(&self) -> bool {
        let mut pairs = self
            .course
            .other
            .iter()
            .flat_map(|other| self.course.data.columns().zip(other.columns()));
        pairs.any(|(own, held)| own.info(1).ok() != held.info(1).ok())
    }
}
