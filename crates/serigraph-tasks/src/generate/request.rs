//! What a generator is asked, and what it answers.

use std::time::Duration;

use crate::TaskError;
use crate::folder::Config;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// Its text.
    pub content: String,
}

impl Message {
    /// What `role` says.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// What to go on from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// A user's message, or text to continue if the model has no chat template. A string becomes this.
    Text(String),
    /// A conversation, for the chat template.
    Chat(Vec<Message>),
    /// Text to continue, without the template.
    Plain(String),
    /// Text to continue, without the template. Only here can text spell a special token.
    Raw(String),
    /// Tokens, as they are.
    Tokens(Vec<u32>),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<Message>> for Prompt {
    fn from(messages: Vec<Message>) -> Self {
        Self::Chat(messages)
    }
}

/// How tokens are chosen, and when that ends. [`Generator::settings`](super::Generator::settings)
/// has the model's own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerationSettings {
    /// The most new tokens.
    pub max_tokens: Option<usize>,
    /// What logits are divided by. At 0, the likeliest token is taken.
    pub temperature: f32,
    /// Only so many of the likeliest tokens are drawn from, or all at 0.
    pub top_k: usize,
    /// Only the likeliest whose chances reach this sum are.
    pub top_p: f32,
    /// Only those with at least this part of the best chance are.
    pub min_p: f32,
    /// Above 1, tokens that the sequence already has become less likely.
    pub repetition_penalty: f32,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
    /// The text ends before the first of these.
    pub stop: Vec<String>,
    /// Whether to go on after the model's end token.
    pub ignore_eos: bool,
    /// Whether to guess ahead from the text so far, which only changes the speed.
    pub speculation: bool,
    /// Whether to give each token's log-probability.
    pub logprobs: bool,
}

impl GenerationSettings {
    pub(crate) fn of(config: &Config) -> Result<Self, TaskError> {
        fn get<T: serde::de::DeserializeOwned>(
            config: &Config,
            key: &str,
        ) -> Result<Option<T>, TaskError> {
            config.get(&[&format!("/{key}"), &format!("/search/{key}")])
        }
        let samples = get(config, "do_sample")?.unwrap_or(false);
        let number = |key, usual: f32| get(config, key).map(|own| own.unwrap_or(usual));
        Ok(Self {
            max_tokens: get(config, "max_new_tokens")?,
            temperature: if samples { number("temperature", 1.0)? } else { 0.0 },
            top_k: number("top_k", 50.0)? as usize,
            top_p: number("top_p", 1.0)?,
            min_p: number("min_p", 0.0)?,
            repetition_penalty: number("repetition_penalty", 1.0)?,
            seed: None,
            stop: Vec::new(),
            ignore_eos: false,
            speculation: true,
            logprobs: false,
        })
    }

    pub(super) fn check(&self) -> Result<(), TaskError> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0, "from 0.01 to 100"),
            ("max_tokens", self.max_tokens.unwrap_or(1) as f32, 1.0..=f32::MAX, "1 or more"),
        ];
        let wrong = ranges.into_iter().find(|(_, value, range, _)| !range.contains(value));
        wrong.map_or(Ok(()), |(name, value, _, range)| {
            Err(TaskError::Setting { name, value, range })
        })
    }
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave its end token.
    End,
    /// The text reached a stop string.
    Stop,
    /// It has `max_tokens`.
    Length,
    /// The context is full.
    Context,
}

impl Finish {
    /// `end`, `stop`, `length` or `context`.
    pub fn name(self) -> &'static str {
        match self {
            Self::End => "end",
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
        }
    }
}

/// A whole answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// Without special tokens and the stop string.
    pub text: String,
    /// The new tokens, with the end token if it came.
    pub token_ids: Vec<u32>,
    /// For each, if they were asked for: the model's own, before any setting.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish: Finish,
    /// The tokens of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that the cache already had.
    pub cached_tokens: usize,
    /// The new tokens that were guessed right, and so took no step of their own.
    pub guessed_tokens: usize,
    /// The time from the start to the first new token.
    pub first_token: Duration,
    /// The prompt's tokens that were not cached, over that time.
    pub prompt_tokens_per_second: f64,
    /// The new tokens after the first, over the time after it.
    pub tokens_per_second: f64,
}

/// Names a sequence that a generator has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub u64);

/// What a step added to one sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its new text, which may be empty.
    pub text: String,
    /// Its whole answer, if it has ended.
    pub finished: Option<Generation>,
}
