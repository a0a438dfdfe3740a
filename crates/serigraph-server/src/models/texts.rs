//! Embeds and scores the texts of all waiting requests together.

use std::collections::VecDeque;
use std::path::Path;

use hyper::StatusCode;
use serigraph_tasks::internal::Reading;
use serigraph_tasks::{Answer, Classifier, Embedder, Loader, TaskError};

use super::Reply;
use super::worker::{Context, Engine};
use crate::refusal::Refusal;

/// A turn takes about this many tokens, from each request in turn, so that a large one delays the rest little.
const TURN_TOKENS: usize = 2048;

/// Even an empty text counts as so many.
const LEAST_TOKENS: usize = 8;

/// A text, or a pair.
pub(crate) type Text = (String, Option<String>);

/// What a request asks, beside its texts.
#[derive(Default)]
pub(crate) struct Asked {
    /// It goes before each text, as the first of a pair.
    pub(crate) query: Option<String>,
    pub(crate) prompt: Option<String>,
    pub(crate) is_raw: bool,
    pub(crate) refuses_cuts: bool,
}

pub(crate) struct Job {
    texts: std::vec::IntoIter<Text>,
    asked: Asked,
    answers: Vec<Answer>,
    refusal: Option<Refusal>,
    reply: Reply<Vec<Answer>>,
}

impl Job {
    pub(crate) fn new(texts: Vec<Text>, asked: Asked, reply: Reply<Vec<Answer>>) -> Self {
        let answers = Vec::with_capacity(texts.len());
        Self { texts: texts.into_iter(), asked, answers, refusal: None, reply }
    }
}

pub(crate) struct Facts {
    /// The values of an answer.
    pub(crate) width: usize,
    pub(crate) labels: Vec<String>,
    pub(crate) context: usize,
}

/// A task that reads each text once.
pub(crate) trait Reader: Sized + 'static {
    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError>;

    fn facts(&self) -> Facts;

    fn read(&self, text: &Text, asked: &Asked) -> Result<Reading, TaskError>;

    fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError>;
}

impl Reader for Embedder {
    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        loader.embedder(path)
    }

    fn facts(&self) -> Facts {
        Facts { width: self.width(), labels: Vec::new(), context: self.context() }
    }

    fn read(&self, (text, _): &Text, asked: &Asked) -> Result<Reading, TaskError> {
        self.read(text, asked.prompt.as_deref())
    }

    fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError> {
        self.answer(texts)
    }
}

impl Reader for Classifier {
    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        loader.classifier(path)
    }

    fn facts(&self) -> Facts {
        Facts { width: self.labels().len(), labels: self.labels().into(), context: self.context() }
    }

    fn read(&self, (text, second): &Text, asked: &Asked) -> Result<Reading, TaskError> {
        match &asked.query {
            Some(query) => self.read(query, Some(text)),
            None => self.read(text, second.as_deref()),
        }
    }

    fn answer(&self, texts: &[Reading]) -> Result<Vec<Answer>, TaskError> {
        self.answer(texts)
    }
}

pub(crate) struct Texts<R>(R);
pub(crate) type Embedding = Texts<Embedder>;
pub(crate) type Scoring = Texts<Classifier>;

impl<R: Reader> Texts<R> {
    fn read(&self, text: &Text, asked: &Asked) -> Result<Reading, Refusal> {
        let mut reading = self.0.read(text, asked)?;
        if reading.is_cut() && asked.refuses_cuts {
            let most = self.0.facts().context;
            let message =
                format!("a text has more than {most} tokens; shorten it, or let `truncate` cut it");
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        reading.is_raw = asked.is_raw;
        Ok(reading)
    }
}

impl<R: Reader> Engine for Texts<R> {
    type Job = Job;
    type Facts = Facts;

    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        R::open(loader, path).map(Self)
    }

    fn facts(&self) -> Facts {
        self.0.facts()
    }

    fn turn(&mut self, jobs: &mut VecDeque<Job>, context: Context<'_>) -> Option<u64> {
        jobs.retain(Self::is_awaited);
        let (mut owners, mut readings, mut tokens) = (Vec::new(), Vec::new(), 0);
        let (mut next, mut passed) = (0, 0);
        while tokens < TURN_TOKENS && passed < jobs.len() {
            let job = &mut jobs[next];
            let text = job.refusal.is_none().then(|| job.texts.next()).flatten();
            passed = if text.is_some() { 0 } else { passed + 1 };
            match text.map(|text| self.read(&text, &job.asked)) {
                Some(Ok(reading)) => {
                    tokens += reading.tokens().max(LEAST_TOKENS);
                    owners.push(next);
                    readings.push(reading);
                }
                Some(Err(refusal)) => job.refusal = Some(refusal),
                None => {}
            }
            next = (next + 1) % jobs.len();
        }
        context.metrics.read.inc_by(readings.iter().map(|it| it.tokens() as u64).sum());
        // A text that fails must not take its neighbours with it.
        let alone = |text| self.0.answer(std::slice::from_ref(text)).map(|mut it| it.remove(0));
        let answers = match self.0.answer(&readings) {
            Ok(answers) => Vec::from_iter(answers.into_iter().map(Ok)),
            Err(_) => readings.iter().map(alone).collect(),
        };
        for (owner, answer) in owners.into_iter().zip(answers) {
            match answer {
                Ok(answer) => jobs[owner].answers.push(answer),
                Err(error) => jobs[owner].refusal = Some(error.into()),
            }
        }
        jobs.rotate_left(next);
        for job in std::mem::take(jobs) {
            match job.refusal {
                None if job.texts.len() > 0 => jobs.push_back(job),
                refusal => job.reply.send(refusal.map_or(Ok(job.answers), Err)),
            }
        }
        None
    }

    fn is_awaited(job: &Job) -> bool {
        job.reply.is_awaited()
    }

    fn refuse(job: Job, refusal: Refusal) {
        job.reply.send(Err(refusal));
    }
}
