//! Transcribes one request's sound each turn, the shortest first.

use std::collections::VecDeque;
use std::path::Path;

use bytes::Bytes;
use serigraph_tasks::{Audio, Loader, TaskError, Transcriber, Transcript};

use super::Reply;
use super::worker::{Context, Engine};
use crate::refusal::Refusal;

pub(crate) struct Job {
    pub(crate) sound: Bytes,
    pub(crate) language: Option<String>,
    /// How often a later job has gone before it.
    pub(crate) passed: usize,
    pub(crate) reply: Reply<Transcript>,
}

/// A job is passed no more often.
const MOST_PASSED: usize = 8;

pub(crate) struct Listening(Transcriber);

impl Engine for Listening {
    type Job = Job;
    type Facts = ();

    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        loader.transcriber(path).map(Self)
    }

    fn facts(&self) {}

    fn turn(&mut self, jobs: &mut VecDeque<Job>, _: Context<'_>) -> Option<u64> {
        jobs.retain(Self::is_awaited);
        let size =
            |at: &usize| if jobs[*at].passed < MOST_PASSED { jobs[*at].sound.len() } else { 0 };
        let at = (0..jobs.len()).min_by_key(size)?;
        jobs.iter_mut().take(at).for_each(|job| job.passed += 1);
        let Job { sound, language, reply, .. } = jobs.remove(at)?;
        self.0.cancel_on(reply.is_gone.clone());
        let transcribe = |audio| self.0.transcribe(audio, language.as_deref(), |_| {});
        reply.send(Audio::from_bytes(sound).and_then(transcribe).map_err(Refusal::from));
        None
    }

    fn is_awaited(job: &Job) -> bool {
        job.reply.is_awaited()
    }

    fn refuse(job: Job, refusal: Refusal) {
        job.reply.send(Err(refusal));
    }
}
