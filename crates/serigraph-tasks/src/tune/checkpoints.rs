//! Writes a run's checkpoints, and resumes from one.
//!
//! Weights can be finite and still give no finite loss. So a new checkpoint waits beside the old
//! one, and takes its place only when its weights have been seen to work.

use std::fs;
use std::path::{Path, PathBuf};

use serigraph::onnx::internal::AtomicFile;
use serigraph::{Cluster, Trainer};
use serigraph_cluster::Ranks;
use serigraph_io::files;

use super::best::{self, Best};
use super::notes::Notes;
use super::{Schedule, Tuning, TuningError};
use crate::TaskError;

fn is_same(path: &Path, other: &Path) -> bool {
    let whole = |path| std::path::absolute(AtomicFile::target(path)).ok();
    whole(path) == whole(other)
}

/// Those of one run.
pub struct Checkpoints<'a> {
    tuning: &'a Tuning,
    /// The file of `--checkpoint`, behind any link, and the one in which the next waits.
    files: Option<(PathBuf, PathBuf)>,
    /// What they say of this run.
    notes: Notes,
    /// After how many steps each of the two was written.
    kept: Option<u64>,
    waiting: Option<u64>,
    /// Whether the files are this rank's to touch. The others only take part.
    pub(super) writes: bool,
    pub(super) best: Best,
    cluster: &'a Cluster,
}

impl<'a> Checkpoints<'a> {
    /// Refuses a file that cannot be written, that is the `output` or one of the `sources`, or that
    /// holds another run's work.
    pub fn new(
        tuning: &'a Tuning,
        output: &Path,
        sources: &[PathBuf],
        cluster: &'a Cluster,
    ) -> Result<Self, TaskError> {
        let (writes, best) = (cluster.rank() == 0, Best::new(tuning.checkpoint.as_deref()));
        let files = tuning.checkpoint.as_deref().map(|path| {
            let mut waiting = AtomicFile::target(path).into_os_string();
            waiting.push(".new");
            (AtomicFile::target(path), PathBuf::from(waiting))
        });
        let written = tuning
            .checkpoint
            .iter()
            .chain(files.iter().map(|(_, waiting)| waiting))
            .chain(&best.path);
        if written.clone().chain(&tuning.resume).any(|path| is_same(path, output)) {
            return Err(TuningError::SamePath(output.into()).into());
        }
        written.filter(|_| writes).try_for_each(|path| files::stage(path, sources).map(drop))?;
        if let Some((path, (_, waiting))) = tuning.checkpoint.as_ref().zip(files.as_ref())
            && writes
            && !tuning.resume.as_ref().is_some_and(|resumed| is_same(resumed, path))
            && !tuning.overwrite_checkpoint
        {
            let holds_work = |path: &Path| path.metadata().is_ok_and(|file| file.len() > 0);
            if tuning.epochs != Some(0) && holds_work(path) {
                return Err(TuningError::CheckpointExists(path.clone()).into());
            }
            if let Some(other) = best.path.iter().chain([waiting]).find(|it| holds_work(it)) {
                return Err(TuningError::WaitingExists(other.clone()).into());
            }
        }
        Ok(Self {
            tuning,
            files,
            notes: Notes::default(),
            kept: None,
            waiting: None,
            writes,
            best,
            cluster,
        })
    }

    /// The rows that are held out have this `hash`. A best epoch that others chose does not count.
    pub fn hold_out(&mut self, hash: u64) {
        self.best.rows = hash;
    }

    /// Takes `trainer` to where `--resume` left off. Without data there is no `schedule` to hold the
    /// checkpoint against.
    pub fn resume(
        &mut self,
        trainer: &mut Trainer,
        schedule: Option<Schedule>,
        notes: impl FnOnce(Schedule) -> Result<Notes, TaskError>,
    ) -> Result<(), TaskError> {
        let outcome = self.go_back(trainer, schedule, notes);
        let step =
            outcome.map(|()| [("the step to resume from".into(), trainer.steps().to_string())])?;
        Ok(Ranks::of(self.cluster).confirm(step)?)
    }

    fn go_back(
        &mut self,
        trainer: &mut Trainer,
        course: Option<Schedule>,
        notes: impl FnOnce(Schedule) -> Result<Notes, TaskError>,
    ) -> Result<(), TaskError> {
        let Tuning { resume, resume_anyway, checkpoint, .. } = self.tuning;
        if let Some(schedule) = course.filter(|_| resume.is_some() || checkpoint.is_some()) {
            self.notes = notes(schedule)?;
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
        if let Some(wanted) = course.map(Schedule::steps).filter(|&own| own <= taken) {
            let doubt = self.notes.difference(&found);
            let is_other_model = *resume_anyway && trainer.resume(path).is_err();
            let doubt = doubt.or(is_other_model.then(|| "it is of another backbone".into()));
            if wanted < taken || doubt.is_some() {
                return Err(
                    TuningError::Finished { path: path.clone(), taken, wanted, doubt }.into()
                );
            }
        }
        self.kept = is_own.then_some(taken);
        // Scores on other data say nothing of these.
        if course.is_some() && self.notes.check(&found, path, false).is_ok() {
            self.best.read(&found);
            self.bring_best(&best::beside(path))?;
        }
        Ok(())
    }

    /// Puts the best epoch of the run that is resumed, which is at `old`, where this run keeps its own.
    fn bring_best(&mut self, old: &Path) -> Result<(), TaskError> {
        if self.best.found.is_none() || self.tuning.keep_last || !self.writes {
            return Ok(());
        }
        let mut file = fs::File::open(old).map_err(|_| TuningError::LostBest(old.into()))?;
        let own = self.best.path()?;
        if !is_same(old, own) {
            let write = |to: &mut dyn std::io::Write| std::io::copy(&mut file, to).map(drop);
            files::write_with(own, &[], write)?;
            let mode = file.metadata().and_then(|it| fs::set_permissions(own, it.permissions()));
            mode.map_err(|error| TuningError::Write { path: own.into(), error })?;
        }
        Ok(())
    }

    /// Removes what a killed run left beside the checkpoint.
    pub fn tidy(&self) {
        if let Some((_, waiting)) = self.files.as_ref().filter(|_| self.writes) {
            AtomicFile::remove_leftovers(waiting);
            let _ = fs::remove_file(waiting);
        }
    }

    /// Writes a checkpoint, which then waits for [`approve`](Self::approve).
    pub(super) fn write(&mut self, trainer: &mut Trainer) -> Result<(), serigraph::Error> {
        let Some((_, waiting)) = &self.files else { return Ok(()) };
        let mut notes = self.notes.to_map();
        notes.extend(self.best.note());
        trainer.checkpoint(waiting, &notes)?;
        self.waiting = Some(trainer.steps());
        Ok(())
    }

    /// Puts a waiting checkpoint in place.
    pub(super) fn approve(&mut self) -> Result<(), TaskError> {
        let (Some((path, waiting)), Some(steps)) = (&self.files, self.waiting.take()) else {
            return Ok(());
        };
        if self.writes {
            fs::rename(waiting, path)
                .map_err(|error| TuningError::Write { path: path.clone(), error })?;
        }
        self.kept = Some(steps);
        Ok(())
    }

    /// Ends a run whose weights no longer work, and drops a checkpoint of them.
    pub(super) fn stop(&mut self, cause: String) -> TaskError {
        self.waiting = None;
        self.tidy();
        TuningError::Stopped { cause, kept: self.tuning.checkpoint.clone().zip(self.kept) }.into()
    }
}
