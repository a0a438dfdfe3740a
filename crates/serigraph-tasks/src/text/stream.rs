//! Turns tokens into text as they come: whole characters only, and nothing of a stop string.

use super::Tokenizer;
use crate::TaskError;

/// The tokens that may wait for the rest of a character.
const MOST_WAITING: usize = 8;

#[derive(Default)]
pub(crate) struct TextStream {
    /// Some that are already text, on which the spelling of the next may depend, and then those that wait.
    tokens: Vec<u32>,
    known: usize,
    pub(crate) text: String,
    /// The bytes of it that have been given out.
    given: usize,
    stops: Vec<String>,
    pub(crate) is_stopped: bool,
}

impl TextStream {
    /// One that goes on from the tokens `before`.
    pub(crate) fn new(before: &[u32], stops: &[String]) -> Self {
        let tokens = before[before.len().saturating_sub(MOST_WAITING)..].to_vec();
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { known: tokens.len(), tokens, stops, ..Self::default() }
    }

    pub(crate) fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> Result<(), TaskError> {
        self.tokens.push(token);
        self.settle(self.tokens.len() - self.known >= MOST_WAITING, tokenizer)
    }

    /// Makes text of the tokens that wait, if they end a character or if it `must`.
    pub(crate) fn settle(&mut self, must: bool, tokenizer: &Tokenizer) -> Result<(), TaskError> {
        let (old, all) =
            (tokenizer.decode(&self.tokens[..self.known])?, tokenizer.decode(&self.tokens)?);
        if self.is_stopped || !must && (all.ends_with(char::REPLACEMENT_CHARACTER) || all == old) {
            return Ok(());
        }
        let alone = || tokenizer.decode(&self.tokens[self.known..]);
        self.text += &all.strip_prefix(&old).map_or_else(alone, |new| Ok(new.into()))?;
        self.tokens.drain(..self.known);
        self.known = self.tokens.len();
        let stop = self.stops.iter().filter_map(|stop| self.text[self.given..].find(stop)).min();
        self.is_stopped = stop.inspect(|at| self.text.truncate(self.given + at)).is_some();
        Ok(())
    }

    /// The new text, but for what may become a stop string unless this `is_end`.
    pub(crate) fn take(&mut self, is_end: bool) -> String {
        let new = &self.text[self.given..];
        let may_stop =
            |&at: &usize| !is_end && self.stops.iter().any(|stop| stop.starts_with(&new[at..]));
        let safe = new.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(new.len());
        self.given += safe;
        new[..safe].into()
    }
}
