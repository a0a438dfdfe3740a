//! The epoch that has done best on the held-out rows, which waits in a checkpoint of its own.

use std::path::{Path, PathBuf};

use serigraph::Trainer;
use serigraph::core::scratch;
use serigraph::onnx::internal::AtomicFile;
use tempfile::TempDir;

use super::notes::Found;
use super::{Score, TuningError};
use crate::TaskError;

/// Its note in the run's own checkpoints.
const KEY: &str = "best";

/// The file in which it waits beside the checkpoint at `path`.
pub(super) fn beside(path: &Path) -> PathBuf {
    let mut name = AtomicFile::target(path).into_os_string();
    name.push(".best");
    name.into()
}

#[derive(Default)]
pub(super) struct Best {
    /// The steps that had been taken, and the score then.
    pub(super) found: Option<(u64, Score)>,
    /// A hash of the held-out rows.
    pub(super) rows: u64,
    /// Its file, which is in a folder of its own if the run has no checkpoint.
    pub(super) path: Option<PathBuf>,
    folder: Option<TempDir>,
}

impl Best {
    pub(super) fn new(checkpoint: Option<&Path>) -> Self {
        Self { path: checkpoint.map(beside), ..Self::default() }
    }

    /// Whether it lasts only as long as the run.
    pub(super) fn is_passing(&self) -> bool {
        self.path.is_none() || self.folder.is_some()
    }

    pub(super) fn path(&mut self) -> Result<&Path, TuningError> {
        if self.path.is_none() {
            let folder = tempfile::tempdir_in(scratch::folder()).map_err(TuningError::Scratch)?;
            (self.path, self.folder) = (Some(folder.path().join("best")), Some(folder));
        }
        Ok(self.path.as_deref().unwrap_or(Path::new("")))
    }

    /// Takes `score` for the best if it is, by its accuracy first if that `counts`.
    pub(super) fn offer(&mut self, steps: u64, score: Score, counts: bool) -> bool {
        let merit = |it: Score| (it.accuracy.filter(|_| counts), -it.loss);
        let is_best =
            score.loss.is_finite() && self.found.is_none_or(|(_, best)| merit(score) > merit(best));
        if is_best {
            self.found = Some((steps, score));
        }
        is_best
    }

    pub(super) fn note(&self) -> Option<(String, String)> {
        let (steps, Score { loss, accuracy }) = self.found?;
        Some((
            KEY.into(),
            format!("{steps} {loss:?} {:?} {}", accuracy.unwrap_or(f64::NAN), self.rows),
        ))
    }

    pub(super) fn read(&mut self, notes: &Found) {
        let read = |note: &String| {
            let [steps, loss, accuracy, rows] = Vec::from_iter(note.split(' '))[..] else {
                return None;
            };
            rows.parse().ok().filter(|&it: &u64| it == self.rows)?;
            let accuracy = accuracy.parse().ok().filter(|it: &f64| !it.is_nan());
            Some((steps.parse().ok()?, Score { loss: loss.parse().ok()?, accuracy }))
        };
        self.found = notes.get(KEY).and_then(read);
    }

    /// Takes `trainer` back to it, unless it is there.
    pub(super) fn restore(&mut self, trainer: &mut Trainer) -> Result<(), TaskError> {
        let Some((steps, _)) = self.found.filter(|it| it.0 != trainer.steps()) else {
            return Ok(());
        };
        let path = self.path()?;
        trainer.resume_anyway(path)?;
        if trainer.steps() == steps {
            Ok(())
        } else {
            Err(TuningError::LostBest(path.into()).into())
        }
    }
}
