//! Gives sequences their slots in the cache, and takes them a step further together.

use serigraph::Tensor;
use serigraph_runtime::decoder::Row;

use super::guessing::Patience;
use super::sequence::{Rules, Sequence};
use crate::TaskError;
use crate::encoder::Source;
use crate::stepper::{CHUNKS, SLOTS, Stepper};

/// The tokens that a sequence generates before it makes way for one that waits.
const TURN: usize = 64;

/// What a slot holds, which outlasts its sequence.
#[derive(Clone, Default)]
struct Held {
    tokens: Vec<u32>,
    /// How many of them were read in whole chunks from the start, as an empty slot would read them.
    aligned: usize,
    span: usize,
    encoded: usize,
}

pub(super) struct Batch {
    pub(super) stepper: Stepper,
    /// Those that have a slot come before those that wait for one.
    pub(super) sequences: Vec<Sequence>,
    slots: [Held; SLOTS],
    patience: Patience,
}

fn rows_of(logits: &Tensor) -> impl Iterator<Item = &[f32]> {
    let len = logits.shape().last().map_or(1, |&len| len.max(1));
    bytemuck::cast_slice(logits.bytes()).chunks_exact(len)
}

impl Batch {
    pub(super) fn new(stepper: Stepper) -> Self {
        Self {
            stepper,
            sequences: Vec::new(),
            slots: Default::default(),
            patience: Patience::default(),
        }
    }

    fn is_free(&self, slot: usize) -> bool {
        self.sequences.iter().all(|sequence| sequence.slot != Some(slot))
    }

    fn clear(&mut self, slot: usize) {
        self.stepper.cache.clear(slot);
        self.slots[slot] = Held::default();
    }

    fn cut(&mut self, slot: usize, len: usize) {
        self.stepper.cache.cut(slot, len);
        let (held, len) = (&mut self.slots[slot], self.stepper.cache.len(slot));
        held.tokens.truncate(len);
        held.aligned = held.aligned.min(len - len % CHUNKS[0]);
    }

    /// Makes room for all the tokens of the sequences that have a slot, and `more` for each. What no
    /// sequence uses is given up first.
    fn reserve(&mut self, more: usize) -> bool {
        loop {
            let bytes = |slot: usize| {
                let own = self.sequences.iter().find(|it| it.slot == Some(slot));
                let tokens = own.map_or(0, |it| it.tokens.len() + more);
                let cache = &self.stepper.cache;
                cache.bytes_of(slot, tokens).max(cache.bytes(tokens, self.slots[slot].encoded))
            };
            let all = (0..SLOTS).map(bytes).sum();
            if self.stepper.reserve(all) {
                return true;
            }
            let stale = (0..SLOTS)
                .find(|&slot| self.is_free(slot) && self.stepper.cache.bytes_of(slot, 0) > 0);
            let Some(slot) = stale else { return false };
            self.clear(slot);
        }
    }

    /// Gives each sequence that waits the free slot that has most of its tokens, while there is room.
    fn admit(&mut self) -> Result<(), TaskError> {
        while let Some(at) = self.sequences.iter().position(|it| it.slot.is_none()) {
            let Sequence { tokens, source, settings, .. } = &self.sequences[at];
            // The last token is always run, for its logits.
            let common = |slot: usize| {
                let pairs = self.slots[slot].tokens.iter().zip(&tokens[..tokens.len() - 1]);
                let len =
                    if source.is_empty() { pairs.take_while(|(a, b)| a == b).count() } else { 0 };
                // Other chunks would round differently, and a seed promises the same answer.
                settings.seed.map_or(len, |_| self.slots[slot].aligned.min(len - len % CHUNKS[0]))
            };
            let free = (0..SLOTS).rev().filter(|&slot| self.is_free(slot));
            let Some(slot) = free.max_by_key(|&slot| common(slot)) else { break };
            let (len, encoded) = (common(slot), source.len());
            if len == 0 {
                self.clear(slot)
            } else {
                self.cut(slot, len)
            }
            (self.sequences[at].slot, self.slots[slot].encoded) = (Some(slot), encoded);
            // One that joins others leaves them room to go on.
            if !self.reserve(if at == 0 { 0 } else { 16 }) && at > 0 {
                self.sequences[at].slot = None;
                break;
            }
            let sequence = &mut self.sequences[at];
            if sequence.is_new() {
                sequence.cached = self.slots[slot].tokens.len();
            }
            if encoded > 0 {
                let done = self.stepper.encode(slot, Source::Tokens(&sequence.source));
                done.inspect_err(|_| sequence.slot = None)?;
            }
        }
        Ok(())
    }

    /// If a sequence waits, sends one that has had its turn to the back. Its tokens will be read again,
    /// so a long one has a longer turn.
    fn make_way(&mut self) -> bool {
        let is_due = |it: &Sequence| it.slot.is_some() && it.turn >= TURN.max(it.tokens.len() / 4);
        let is_awaited = self.sequences.last().is_some_and(|it| it.slot.is_none());
        let Some(at) = self.sequences.iter().position(is_due).filter(|_| is_awaited) else {
            return false;
        };
        (self.sequences[at].slot, self.sequences[at].turn) = (None, 0);
        self.sequences[at..].rotate_left(1);
        true
    }

    /// Reads a part of one prompt, and adds at least a token to each sequence that has none left to read.
    pub(super) fn step(&mut self, rules: &Rules<'_>) -> Result<(), TaskError> {
        self.admit()?;
        if self.make_way() {
            self.admit()?;
        }
        // The youngest waits, and is read again later.
        while !self.reserve(0) {
            let youngest = self.sequences.iter_mut().skip(1).filter(|it| it.slot.is_some()).last();
            let Some(youngest) = youngest else { break };
            youngest.slot = None;
        }
        let (mut ready, mut reading) = (Vec::new(), None);
        for at in 0..self.sequences.len() {
            let Sequence { slot: Some(slot), ref tokens, finish: None, .. } = self.sequences[at]
            else {
                continue;
            };
            let (total, span) = (tokens.len(), self.stepper.span_of(tokens.len()));
            if std::mem::replace(&mut self.slots[slot].span, span) != span {
                self.cut(slot, 0);
                if self.sequences[at].is_new() {
                    self.sequences[at].cached = 0;
                }
            }
            match total - self.slots[slot].tokens.len() {
                1 => ready.push((span, at, slot)),
                _ => reading = reading.or(Some((at, slot))),
            }
        }
        if let Some((at, slot)) = reading {
            self.feed(at, slot, rules)?;
        }
        ready.sort_unstable();
        for group in ready.chunk_by(|a, b| a.0 == b.0) {
            let is_done = match *group {
                [(span, at, slot)] => self.guess(span, at, slot, rules)?,
                _ => self.feed_together(group, rules)?,
            };
            for &(_, at, slot) in group.iter().filter(|_| !is_done) {
                self.feed(at, slot, rules)?;
            }
        }
        Ok(())
    }

    fn feed(&mut self, at: usize, slot: usize, rules: &Rules<'_>) -> Result<(), TaskError> {
        let (sequence, Held { tokens: held, aligned, .. }) =
            (&mut self.sequences[at], &mut self.slots[slot]);
        let logits = self.stepper.feed(slot, &sequence.tokens[held.len()..])?;
        if [held.len(), self.stepper.cache.len(slot)] == [*aligned, *aligned + CHUNKS[0]] {
            *aligned += CHUNKS[0];
        }
        held.extend(&sequence.tokens[held.len()..self.stepper.cache.len(slot)]);
        if held.len() == sequence.tokens.len() {
            sequence.choose(rows_of(&logits).next().unwrap_or_default(), rules)?;
        }
        Ok(())
    }

    fn feed_together(
        &mut self,
        group: &[(usize, usize, usize)],
        rules: &Rules<'_>,
    ) -> Result<bool, TaskError> {
        let last = |at: usize| &self.sequences[at].tokens[self.sequences[at].tokens.len() - 1..];
        let rows =
            Vec::from_iter(group.iter().map(|&(_, at, slot)| Row { slot, tokens: last(at) }));
        let Some(logits) = self.stepper.feed_all(group[0].0, &rows)? else { return Ok(false) };
        rows.iter().for_each(|row| self.slots[row.slot].tokens.extend(row.tokens));
        for (&(_, at, slot), logits) in group.iter().zip(rows_of(&logits)) {
            debug_assert_eq!(self.slots[slot].tokens, self.sequences[at].tokens);
            self.sequences[at].choose(logits, rules)?;
        }
        Ok(true)
    }

    /// Runs a sequence's last token with a guess of the next ones, and keeps those that it would have chosen.
    fn guess(
        &mut self,
        span: usize,
        at: usize,
        slot: usize,
        rules: &Rules<'_>,
    ) -> Result<bool, TaskError> {
        let Sequence { tokens, source, guesser, settings, patience, .. } = &mut self.sequences[at];
        let guess = if settings.speculation { guesser.guess(tokens, source) } else { Vec::new() };
        let (len, fed) = (tokens.len(), [&tokens[tokens.len() - 1..], &guess].concat());
        if guess.is_empty()
            || !patience.as_mut().unwrap_or(&mut self.patience).allows(&guess)
            || len + guess.len() > rules.context
            || !self.reserve(guess.len())
        {
            return Ok(false);
        }
        let Some(logits) = self.stepper.feed_all(span, &[Row { slot, tokens: &fed }])? else {
            return Ok(false);
        };
        self.slots[slot].tokens.extend(fed);
        let (sequence, mut right) = (&mut self.sequences[at], 0);
        for logits in rows_of(&logits) {
            if Some(&sequence.choose(logits, rules)?) != guess.get(right)
                || sequence.finish.is_some()
            {
                break;
            }
            right += 1;
        }
        sequence.guessed += right;
        sequence.guesser.learn(right);
        self.cut(slot, len + right);
        Ok(true)
    }
}
