//! One prompt, and what has been generated from it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::guessing::{Guesser, Patience};
use super::sampling::{penalise, sample};
use super::{Finish, Generation, GenerationSettings, SequenceId, Update};
use crate::TaskError;
use crate::logits::log_sum_exp;
use crate::text::{TextStream, Tokenizer};

pub(super) struct Sequence {
    pub(super) id: SequenceId,
    /// Those of the decoder: the first `given`, and then the new ones.
    pub(super) tokens: Vec<u32>,
    given: usize,
    /// Those of an encoder.
    pub(super) source: Vec<u32>,
    pub(super) settings: GenerationSettings,
    pub(super) slot: Option<usize>,
    /// The tokens that it has generated since it last made way.
    pub(super) turn: usize,
    pub(super) guesser: Guesser,
    /// Its own, if it has a seed and so must not depend on what came before.
    pub(super) patience: Option<Patience>,
    pub(super) cached: usize,
    pub(super) guessed: usize,
    pub(super) finish: Option<Finish>,
    seen: HashSet<u32>,
    random: fastrand::Rng,
    stream: TextStream,
    logprobs: Vec<f32>,
    start: Instant,
    first_token: Duration,
}

/// What all the sequences of a generator go by.
pub(super) struct Rules<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) ends: &'a [u32],
    pub(super) context: usize,
}

impl Sequence {
    /// If it `continues` its tokens, the text of the first new one depends on them.
    pub(super) fn new(
        id: SequenceId,
        [tokens, source]: [Vec<u32>; 2],
        continues: bool,
        settings: &GenerationSettings,
        start: Instant,
    ) -> Self {
        Self {
            id,
            given: tokens.len(),
            source,
            settings: settings.clone(),
            slot: None,
            turn: 0,
            guesser: Guesser::default(),
            patience: settings.seed.map(|_| Patience::default()),
            cached: 0,
            guessed: 0,
            finish: None,
            seen: tokens.iter().copied().filter(|_| settings.repetition_penalty != 1.0).collect(),
            random: settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            stream: TextStream::new(if continues { &tokens } else { &[] }, &settings.stop),
            logprobs: Vec::new(),
            start,
            first_token: Duration::ZERO,
            tokens,
        }
    }

    pub(super) fn is_new(&self) -> bool {
        self.tokens.len() == self.given
    }

    /// Adds the token that it chooses from `logits`, and gives it.
    pub(super) fn choose(&mut self, logits: &[f32], rules: &Rules<'_>) -> Result<u32, TaskError> {
        let (settings, mut shaped) = (&self.settings, Cow::from(logits));
        let penalty = Some(settings.repetition_penalty).filter(|&penalty| penalty != 1.0);
        penalty.inspect(|&penalty| penalise(shaped.to_mut(), self.seen.iter().copied(), penalty));
        let token = sample(&shaped, settings, self.random.f64()).ok_or(TaskError::NotANumber)?;
        self.seen.extend(penalty.map(|_| token));
        self.logprobs
            .extend(settings.logprobs.then(|| logits[token as usize] - log_sum_exp(logits)));
        if self.is_new() {
            self.first_token = self.start.elapsed();
        }
        self.tokens.push(token);
        self.turn += 1;
        let is_end = !settings.ignore_eos && rules.ends.contains(&token);
        if !is_end {
            self.stream.push(token, rules.tokenizer)?;
        }
        self.finish = match () {
            () if is_end => Some(Finish::End),
            () if self.stream.is_stopped => Some(Finish::Stop),
            () if settings.max_tokens == Some(self.tokens.len() - self.given) => {
                Some(Finish::Length)
            }
            () => (self.tokens.len() >= rules.context).then_some(Finish::Context),
        };
        if self.finish.is_some() {
            self.stream.settle(true, rules.tokenizer)?;
        }
        Ok(token)
    }

    /// What is new since the last update.
    pub(super) fn update(&mut self) -> Option<Update> {
        let text = self.stream.take(self.finish.is_some());
        let finished = self.finish.map(|finish| {
            let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64().max(1e-9);
            let prompt_tokens = if self.source.is_empty() { self.given } else { self.source.len() };
            let token_ids = self.tokens[self.given..].to_vec();
            Generation {
                text: std::mem::take(&mut self.stream.text),
                logprobs: std::mem::take(&mut self.logprobs),
                finish,
                prompt_tokens,
                cached_tokens: self.cached,
                guessed_tokens: self.guessed,
                first_token: self.first_token,
                prompt_tokens_per_second: rate(prompt_tokens - self.cached, self.first_token),
                tokens_per_second: rate(
                    token_ids.len() - 1,
                    self.start.elapsed() - self.first_token,
                ),
                token_ids,
            }
        });
        (!text.is_empty() || finished.is_some()).then_some(Update {
            sequence: self.id,
            text,
            finished,
        })
    }
}
