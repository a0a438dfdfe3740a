//! Advances the generations of all requests together, a step each turn.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use serigraph_tasks::{
    Generation, GenerationSettings, Generator, Loader, Prompt, SequenceId, TaskError,
};
use tokio::sync::mpsc::UnboundedSender;

use super::worker::{Context, Engine};
use crate::memory::Charge;
use crate::refusal::Refusal;

/// What a request hears. Each of its sequences has a number.
pub(crate) enum Event {
    /// All its prompts are accepted.
    Started,
    Text(usize, String),
    /// With the text of each token, if log-probabilities were asked for.
    Finished(usize, Box<Generation>, Vec<String>),
    Refused(Refusal),
}

#[derive(Clone)]
pub(crate) struct Listener {
    pub(crate) events: UnboundedSender<Event>,
    pub(crate) is_streamed: bool,
    #[expect(dead_code, reason = "it is only dropped")]
    pub(crate) charge: Charge,
}

impl Listener {
    fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }
}

pub(crate) struct Job {
    pub(crate) sequences: Vec<(Prompt, GenerationSettings)>,
    pub(crate) listener: Listener,
}

pub(crate) struct Facts {
    pub(crate) settings: GenerationSettings,
    pub(crate) context: usize,
}

pub(crate) struct Generating {
    generator: Generator,
    begun: BTreeMap<SequenceId, (usize, Listener)>,
}

impl Generating {
    fn begin(&mut self, Job { sequences, listener }: Job) {
        let mut ids = Vec::new();
        for (prompt, settings) in sequences {
            match self.generator.start(prompt, &settings) {
                Ok(id) => ids.push(id),
                Err(error) => {
                    ids.into_iter().for_each(|id| self.generator.cancel(id));
                    return listener.tell(Event::Refused(error.into()));
                }
            }
        }
        listener.tell(Event::Started);
        self.begun.extend(ids.into_iter().enumerate().map(|(at, id)| (id, (at, listener.clone()))));
    }
}

impl Engine for Generating {
    type Job = Job;
    type Facts = Facts;

    fn open(loader: &Loader, path: &Path) -> Result<Self, TaskError> {
        Ok(Self { generator: loader.generator(path)?, begun: BTreeMap::new() })
    }

    fn facts(&self) -> Facts {
        Facts { settings: self.generator.settings().clone(), context: self.generator.context() }
    }

    fn turn(&mut self, jobs: &mut VecDeque<Job>, context: Context<'_>) -> Option<u64> {
        jobs.drain(..).filter(Self::is_awaited).for_each(|job| self.begin(job));
        for (id, _) in self.begun.extract_if(.., |_, (_, listener)| listener.events.is_closed()) {
            self.generator.cancel(id);
        }
        let updates = self.generator.step().unwrap_or_else(|error| {
            let refusal = Refusal::from(error);
            for (id, (_, listener)) in std::mem::take(&mut self.begun) {
                self.generator.cancel(id);
                listener.tell(Event::Refused(refusal.clone()));
            }
            Vec::new()
        });
        for update in updates {
            let Some((at, listener)) = self.begun.get(&update.sequence) else { continue };
            if listener.is_streamed && !update.text.is_empty() {
                listener.tell(Event::Text(*at, update.text));
            }
            if let Some(generation) = update.finished {
                context.metrics.read.inc_by(generation.prompt_tokens as u64);
                context.metrics.generated.inc_by(generation.token_ids.len() as u64);
                let tokens = generation.token_ids.chunks(1).take(generation.logprobs.len());
                let texts =
                    tokens.map(|it| self.generator.text_of(it).unwrap_or_default()).collect();
                listener.tell(Event::Finished(*at, generation.into(), texts));
                self.begun.remove(&update.sequence);
            }
        }
        None
    }

    fn is_busy(&self) -> bool {
        !self.begun.is_empty()
    }

    fn is_awaited(job: &Job) -> bool {
        !job.listener.events.is_closed()
    }

    fn refuse(job: Job, refusal: Refusal) {
        job.listener.tell(Event::Refused(refusal));
    }
}
