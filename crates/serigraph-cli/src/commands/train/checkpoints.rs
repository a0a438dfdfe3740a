//! `--checkpoint` and `--resume`.
//!
//! Weights can be finite and still give no finite loss. So a new checkpoint waits beside the old
//! one, and takes its place only when its weights have been seen to work.

use std::fs;
use std::path::{Path, PathBuf};

use serigraph::Trainer;
use serigraph::onnx::internal::AtomicFile;

use super::job::Course;
use super::notes::Notes;
use crate::args::Training;
use crate::error::{CliError, TrainingError};
use crate::files;

fn is_same(path: &Path, other: &Path) -> bool {
    let whole = |path| std::path::absolute(AtomicFile::target(path)).ok();
    whole(path) == whole(other)
}

pub(super) struct Checkpoints<'a> {
    flags: &'a Training,
    /// The file of `--checkpoint`, behind any link, and the one in which the next waits.
    files: Option<(PathBuf, PathBuf)>,
    /// What they say of this run.
    notes: Notes,
    /// After how many steps each of the two was written.
    kept: Option<u64>,
    waiting: Option<u64>,
    /// Whether the files are this rank's to touch. The others only take part.
    writes: bool,
}

impl<'a> Checkpoints<'a> {
    /// Refuses a file that cannot be written, that is the `output` or one of the `sources`, or that
    /// holds another run's work.
    pub(super) fn new(
        flags: &'a Training,
        output: &Path,
        sources: &[PathBuf],
        writes: bool,
    ) -> Result<Self, CliError> {
        let files = flags.checkpoint.as_deref().map(|path| {
            let mut waiting = AtomicFile::target(path).into_os_string();
            waiting.push(".new");
            (AtomicFile::target(path), PathBuf::from(waiting))
        });
        let written = flags.checkpoint.iter().chain(files.iter().map(|(_, waiting)| waiting));
        if written.clone().chain(&flags.resume).any(|path| is_same(path, output)) {
            return Err(TrainingError::SamePath(output.into()).into());
        }
        written.filter(|_| writes).try_for_each(|path| files::stage(path, sources).map(drop))?;
        if let Some((path, (_, waiting))) = flags.checkpoint.as_ref().zip(files.as_ref())
            && writes
            && !flags.resume.as_ref().is_some_and(|resumed| is_same(resumed, path))
            && !flags.overwrite_checkpoint
        {
            let holds_work = |path: &Path| path.metadata().is_ok_and(|file| file.len() > 0);
            if flags.epochs > 0 && holds_work(path) {
                return Err(TrainingError::CheckpointExists(path.clone()).into());
            }
            if holds_work(waiting) {
                return Err(TrainingError::WaitingExists(waiting.clone()).into());
            }
        }
        Ok(Self { flags, files, notes: Notes::default(), kept: None, waiting: None, writes })
    }

    /// Takes `trainer` to where `--resume` left off. Without data there is no `course` to hold the
    /// checkpoint against.
    pub(super) fn resume(
        &mut self,
        trainer: &mut Trainer,
        course: Option<&Course<'_>>,
    ) -> Result<(), CliError> {
        let Training { resume, resume_anyway, checkpoint, .. } = self.flags;
        if let Some(course) = course.filter(|_| resume.is_some() || checkpoint.is_some()) {
            self.notes = Notes::new(course)?;
        }
        let Some(path) = resume else { return Ok(()) };
        let is_own = self.files.as_ref().is_some_and(|(own, _)| is_same(own, path));
        // Only a run that takes steps can start from the beginning.
        if is_own && !path.exists() && course.is_some() {
            return Ok(());
        }
        let found =
            if *resume_anyway { trainer.resume_anyway(path) } else { trainer.resume(path) }?;
        self.notes.check(&found, path, *resume_anyway)?;
        let taken = trainer.steps();
        // The command that wrote the checkpoint may be run again, since it may have been killed
        // before it wrote its model. Any other would pass off old work as its own.
        if let Some(wanted) = course.map(|own| own.schedule.steps()).filter(|&own| own <= taken) {
            let doubt = self.notes.difference(&found);
            let is_other_model = *resume_anyway && trainer.resume(path).is_err();
            let doubt = doubt.or(is_other_model.then(|| "it is of another backbone".into()));
            if wanted < taken || doubt.is_some() {
                return Err(
                    TrainingError::Finished { path: path.clone(), taken, wanted, doubt }.into()
                );
            }
        }
        self.kept = is_own.then_some(taken);
        Ok(())
    }

    /// Removes what a killed run left beside the checkpoint.
    pub(super) fn tidy(&self) {
        if let Some((_, waiting)) = self.files.as_ref().filter(|_| self.writes) {
            AtomicFile::remove_leftovers(waiting);
            let _ = fs::remove_file(waiting);
        }
    }

    /// Writes a checkpoint, which then waits for [`approve`](Self::approve).
    pub(super) fn write(&mut self, trainer: &mut Trainer) -> Result<(), serigraph::Error> {
        let Some((_, waiting)) = &self.files else { return Ok(()) };
        trainer.checkpoint(waiting, &self.notes.to_map())?;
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
