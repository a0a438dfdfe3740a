//! What a checkpoint says of the run that wrote it, so that another run is not taken for that one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::data::Column;
use super::job::{Course, optimizer};
use super::order::mix;
use crate::error::{CliError, TrainingError};

type Found = BTreeMap<String, String>;

/// What it means if a note differs.
enum Kind {
    /// The checkpoint's own value would apply regardless.
    Fixed(&'static str),
    /// The run is another, though it could go on.
    Course(&'static str),
    /// So it is, by the values of a tensor in a file.
    Data { what: String, file: PathBuf },
    /// It only matters to the steps that are left.
    Setting(&'static str),
}

struct Note {
    key: String,
    value: String,
    kind: Kind,
}

#[derive(Default)]
pub(super) struct Notes(Vec<Note>);

/// A hash of its shape and values, whatever file holds them. Checkpoints rely on it, so it must
/// never change.
fn hash(column: &Column) -> Result<String, CliError> {
    let mut hash = column.data.info().shape().iter().fold(0, |hash, &len| mix(hash ^ len as u64));
    column.scan(|bytes| {
        let (words, rest) = bytes.as_chunks();
        let words = words.iter().map(|word| u64::from_le_bytes(*word));
        hash =
            words.chain(rest.iter().map(|&byte| byte.into())).fold(hash, |hash, x| mix(hash ^ x));
    })?;
    Ok(format!("{hash:016x}"))
}

fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or(String::new(), |own| own.get_name().into())
}

impl Notes {
    /// It reads all the data that is trained on.
    pub(super) fn new(course: &Course<'_>) -> Result<Self, CliError> {
        let (schedule, flags) = (course.schedule, course.schedule.flags);
        let note = |key: &str, kind, value| Note { key: key.into(), value, kind };
        let shuffle = flags.shuffle.map_or("not given".into(), |seed| seed.to_string());
        let mut notes = vec![
            note("rows", Kind::Course("the number of rows to train on"), schedule.rows.to_string()),
            note("batch", Kind::Course("--batch"), schedule.batch.to_string()),
            note("shuffle", Kind::Course("--shuffle"), shuffle),
            note("seed", Kind::Fixed("--seed"), schedule.seed.to_string()),
            note("loss", Kind::Course("--loss"), spelling(flags.loss)),
            note("output", Kind::Course("the output of the loss"), course.output.clone()),
            note("optimizer", Kind::Setting("the optimizer"), optimizer(flags).to_string()),
            note("warmup", Kind::Setting("--warmup"), flags.warmup.to_string()),
            note("lr_schedule", Kind::Setting("--lr-schedule"), spelling(flags.lr_schedule)),
            note("no_dropout", Kind::Setting("--no-dropout"), flags.no_dropout.to_string()),
        ];
        let mut add = |key: &str, what, column: &Column| {
            let kind = Kind::Data { what, file: column.path().into() };
            hash(column).map(|hash| notes.push(note(key, kind, hash)))
        };
        for input in &course.data.inputs {
            let name = &input.data.name;
            add(&format!("input/{name}"), format!("input `{name}`"), input)?;
        }
        course.data.target.iter().try_for_each(|own| add("target", "the target".into(), own))?;
        Ok(Self(notes))
    }

    pub(super) fn to_map(&self) -> Found {
        self.0.iter().map(|note| (note.key.clone(), note.value.clone())).collect()
    }

    /// Refuses the checkpoint at `path` if the notes that were `found` there are of another run. To
    /// go on `anyway` leaves only what this run could not obey.
    pub(super) fn check(
        &self,
        found: &Found,
        path: &Path,
        anyway: bool,
    ) -> Result<(), TrainingError> {
        for Note { key, value, kind } in &self.0 {
            let Some(then) = found.get(key).filter(|then| *then != value).cloned() else {
                continue;
            };
            let (path, now) = (path.into(), value.clone());
            return Err(match kind {
                Kind::Fixed(what) => {
                    TrainingError::Changed { path, what, then, now, can_go_on: false }
                }
                Kind::Setting(_) => continue,
                _ if anyway => continue,
                Kind::Course(what) => {
                    TrainingError::Changed { path, what, then, now, can_go_on: true }
                }
                Kind::Data { what, file } => {
                    TrainingError::OtherData { path, what: what.clone(), file: file.clone() }
                }
            });
        }
        Ok(())
    }

    /// Why the notes that were `found` may not be this very run's, in words.
    pub(super) fn difference(&self, found: &Found) -> Option<String> {
        let note = self.0.iter().find(|note| found.get(&note.key) != Some(&note.value))?;
        Some(match (&note.kind, found.get(&note.key)) {
            (_, None) => "it does not say what data and settings it is of".into(),
            (Kind::Data { what, .. }, _) => format!("{what} differs"),
            (Kind::Fixed(what) | Kind::Course(what) | Kind::Setting(what), Some(then)) => {
                format!("{what} was {then}, and now it is {}", note.value)
            }
        })
    }
}
