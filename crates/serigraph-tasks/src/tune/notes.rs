//! What a checkpoint says of the run that wrote it, so that another run is not taken for that one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Schedule, Tuning, TuningError};
use crate::TaskError;

pub(super) type Found = BTreeMap<String, String>;

/// What it means if a note differs.
enum Kind {
    /// The checkpoint's own value would apply regardless.
    Fixed(&'static str),
    /// The run is another, though it could go on.
    Course(&'static str),
    /// So it is, by the values in a file.
    Data { what: String, file: PathBuf },
    /// It only matters to the steps that are left.
    Setting(&'static str),
}

/// One thing that it says.
pub struct Note {
    key: String,
    value: String,
    kind: Kind,
}

/// All that it says.
#[derive(Default)]
pub struct Notes(Vec<Note>);

impl Note {
    /// That the run is another if `what` is not `value`.
    pub fn of_course(key: &str, what: &'static str, value: String) -> Self {
        Self { key: key.into(), value, kind: Kind::Course(what) }
    }

    /// The same, where `what` is in `file`, and has a `hash`.
    pub fn of_data(key: &str, what: String, file: &Path, hash: u64) -> Self {
        Self {
            key: key.into(),
            value: format!("{hash:016x}"),
            kind: Kind::Data { what, file: file.into() },
        }
    }
}

impl Notes {
    /// Those of a run with this `schedule`. The first two of its data's `own` are of its loss.
    pub fn new(schedule: Schedule, tuning: &Tuning, own: Vec<Note>) -> Result<Self, TaskError> {
        let note = |key: &str, kind, value| Note { key: key.into(), value, kind };
        let shuffle = schedule.shuffle.map_or("not given".into(), |seed| seed.to_string());
        let (mut optimizer, mut own) = (tuning.whole_optimizer()?, own.into_iter());
        optimizer.set_learning_rate(schedule.rate).map_err(serigraph::Error::from)?;
        let mut notes = vec![
            note("rows", Kind::Course("the number of rows to train on"), schedule.rows.to_string()),
            note("batch", Kind::Course("--batch"), schedule.batch.to_string()),
            note("shuffle", Kind::Course("--shuffle"), shuffle),
            note("seed", Kind::Fixed("--seed"), schedule.seed.to_string()),
        ];
        notes.extend(own.by_ref().take(2));
        notes.extend([
            note("optimizer", Kind::Setting("the optimizer"), optimizer.to_string()),
            note("warmup", Kind::Setting("--warmup"), schedule.warmup.to_string()),
            note("lr_schedule", Kind::Setting("--lr-schedule"), schedule.decay.name().into()),
            note("no_dropout", Kind::Setting("--no-dropout"), (!tuning.dropout).to_string()),
        ]);
        Ok(Self(notes.into_iter().chain(own).collect()))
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
    ) -> Result<(), TuningError> {
        for Note { key, value, kind } in &self.0 {
            let Some(then) = found.get(key).filter(|then| *then != value).cloned() else {
                continue;
            };
            let (path, now) = (path.into(), value.clone());
            return Err(match kind {
                Kind::Fixed(what) => {
                    TuningError::Changed { path, what, then, now, can_go_on: false }
                }
                Kind::Setting(_) => continue,
                _ if anyway => continue,
                Kind::Course(what) => {
                    TuningError::Changed { path, what, then, now, can_go_on: true }
                }
                Kind::Data { what, file } => {
                    TuningError::OtherData { path, what: what.clone(), file: file.clone() }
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
