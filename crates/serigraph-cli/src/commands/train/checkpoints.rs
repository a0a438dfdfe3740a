//! `--checkpoint` and `--resume`.
//!
//! Weights can be finite and still give no finite loss. So a new checkpoint waits beside the old
//! one, and takes its place only when its weights have been seen to work.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serigraph::{Draft, Trainer};

use super::error::TrainingError;
use super::schedule::Schedule;
use crate::args::Training;
use crate::error::CliError;
use crate::files;

/// What decides the rows and the draws of a step: a note's key, its name in a refusal, its value.
type Note = (&'static str, &'static str, String);

fn notes(schedule: Schedule<'_>) -> [Note; 4] {
    let shuffle = schedule.flags.shuffle;
    [
        ("rows", "the number of rows to train on", schedule.rows.to_string()),
        ("batch", "--batch", schedule.batch.to_string()),
        ("shuffle", "--shuffle", shuffle.map_or("not given".into(), |seed| seed.to_string())),
        ("seed", "--seed", schedule.seed.to_string()),
    ]
}

fn is_same(path: &Path, other: &Path) -> bool {
    let whole = |path| std::path::absolute(Draft::target(path)).ok();
    whole(path) == whole(other)
}

pub(super) struct Checkpoints<'a> {
    flags: &'a Training,
    /// The file of `--checkpoint`, behind any link, and the one in which the next waits.
    files: Option<(PathBuf, PathBuf)>,
    /// After how many steps each of the two was written.
    kept: Option<u64>,
    waiting: Option<u64>,
    /// Whether the files are this rank's to touch. The others only take part.
    writes: bool,
}

impl<'a> Checkpoints<'a> {
    /// Refuses a file that cannot be written, or that is the `output` or one of the `sources`.
    pub(super) fn new(
        flags: &'a Training,
        output: &Path,
        sources: &[PathBuf],
        writes: bool,
    ) -> Result<Self, CliError> {
        let files = flags.checkpoint.as_deref().map(|path| {
            let mut waiting = Draft::target(path).into_os_string();
            waiting.push(".new");
            (Draft::target(path), PathBuf::from(waiting))
        });
        let written = flags.checkpoint.iter().chain(files.iter().map(|(_, waiting)| waiting));
        if written.clone().chain(&flags.resume).any(|path| is_same(path, output)) {
            return Err(TrainingError::SamePath(output.into()).into());
        }
        written.filter(|_| writes).try_for_each(|path| files::draft(path, sources).map(drop))?;
        Ok(Self { flags, files, kept: None, waiting: None, writes })
    }

    /// Takes `trainer` to where `--resume` left off. Without data there is no `schedule` to hold
    /// the checkpoint against.
    pub(super) fn resume(
        &mut self,
        trainer: &mut Trainer,
        schedule: Option<Schedule<'_>>,
    ) -> Result<(), CliError> {
        let Some(path) = &self.flags.resume else { return Ok(()) };
        let is_own = self.files.as_ref().is_some_and(|(own, _)| is_same(own, path));
        if is_own && !path.exists() {
            return Ok(());
        }
        let found = trainer.resume(path)?;
        for (key, what, now) in schedule.into_iter().flat_map(notes) {
            if let Some(then) = found.get(key).filter(|then| **then != now).cloned() {
                return Err(TrainingError::Changed { path: path.clone(), what, then, now }.into());
            }
        }
        self.kept = is_own.then(|| trainer.steps());
        Ok(())
    }

    /// Removes what a killed run left beside the checkpoint.
    pub(super) fn tidy(&self) {
        if let Some((_, waiting)) = self.files.as_ref().filter(|_| self.writes) {
            Draft::remove_leftovers(waiting);
            let _ = fs::remove_file(waiting);
        }
    }

    /// Writes a checkpoint, which then waits for [`approve`](Self::approve).
    pub(super) fn write(
        &mut self,
        trainer: &mut Trainer,
        schedule: Schedule<'_>,
    ) -> Result<(), serigraph::Error> {
        let Some((_, waiting)) = &self.files else { return Ok(()) };
        let notes = BTreeMap::from(notes(schedule).map(|(key, _, value)| (key.into(), value)));
        trainer.checkpoint(waiting, &notes)?;
        self.waiting = Some(trainer.steps());
        Ok(())
    }

    /// Puts a waiting checkpoint in place.
    pub(super) fn approve(&mut self) -> Result<(), CliError> {
        let (Some((path, waiting)), Some(steps)) = (&self.files, self.waiting.take()) else {
            return Ok(());
        };
        if self.writes {
            fs::rename(waiting, path)
                .map_err(|error| CliError::Write { path: path.clone(), error })?;
        }
        self.kept = Some(steps);
        Ok(())
    }

    /// Ends a run whose weights no longer work, and drops a checkpoint of them.
    pub(super) fn stop(&mut self, cause: String) -> CliError {
        self.waiting = None;
        self.tidy();
        TrainingError::Stopped { cause, kept: self.flags.checkpoint.clone().zip(self.kept) }.into()
    }
}
