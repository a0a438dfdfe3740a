//! The special tokens of a Whisper model, and the rules for where each may come.

use std::collections::BTreeMap;

use crate::TaskError;
use crate::folder::Config;
use crate::logits::{log_sum_exp, max};
use crate::text::Tokenizer;

pub(super) struct Vocabulary {
    pub(super) start: u32,
    /// Text comes before it, and special tokens after.
    pub(super) end: u32,
    /// The first of the times, which are the last tokens.
    pub(super) zero: u32,
    pub(super) no_speech: Option<u32>,
    /// By their codes. A model of English alone has none, and no token for its task.
    pub(super) languages: BTreeMap<String, u32>,
    pub(super) transcribe: Option<u32>,
    suppressed: Vec<u32>,
    /// The latest time at which a window's speech may start.
    latest_start: usize,
}

impl Vocabulary {
    /// That of the model, if it has Whisper's tokens.
    pub(super) fn of(config: &Config, tokenizer: &Tokenizer) -> Result<Option<Self>, TaskError> {
        let tokens = ["<|startoftranscript|>", "<|endoftext|>", "<|notimestamps|>"]
            .map(|it| tokenizer.id(it));
        let [Some(start), Some(end), Some(no_times)] = tokens else { return Ok(None) };
        let is_multilingual = config.get(&["/is_multilingual"])?.unwrap_or(true);
        let language = |token: u32| {
            let spelling = tokenizer.spelling(token)?;
            let code =
                spelling.strip_prefix("<|")?.strip_suffix("|>").filter(|code| code.len() <= 3)?;
            is_multilingual.then(|| (code.into(), token))
        };
        Ok((end < start && start < no_times).then_some(Self {
            start,
            end,
            zero: no_times + 1,
            no_speech: tokenizer.id("<|nospeech|>").or(tokenizer.id("<|nocaptions|>")),
            languages: (start..no_times).filter_map(language).collect(),
            transcribe: tokenizer.id("<|transcribe|>").filter(|_| is_multilingual),
            suppressed: config.tokens(&["/suppress_tokens"])?,
            latest_start: config.get(&["/max_initial_timestamp_index"])?.unwrap_or(50),
        }))
    }

    pub(super) fn time(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.zero).map(|steps| steps as usize)
    }

    /// Hides the tokens that cannot follow `tokens`. Each stretch of text stands between two times, which
    /// never go back.
    pub(super) fn restrict(&self, logits: &mut [f32], tokens: &[u32]) {
        let (end, zero, len) = (self.end as usize, self.zero as usize, logits.len());
        let mut hide =
            |from: usize, to: usize| logits[from.min(len)..to.min(len)].fill(f32::NEG_INFINITY);
        self.suppressed.iter().for_each(|&token| hide(token as usize, token as usize + 1));
        hide(end + 1, zero);
        let is_time =
            |back: usize| tokens.len().checked_sub(back).is_none_or(|at| tokens[at] >= self.zero);
        let latest = tokens.iter().rev().find_map(|&token| self.time(token));
        match latest {
            None => {
                [(0, zero), (zero.saturating_add(self.latest_start).saturating_add(1), usize::MAX)]
            }
            Some(_) if is_time(1) && is_time(2) => [(zero, len.max(zero)), (0, 0)],
            Some(latest) if is_time(1) => [(0, end), (zero, zero + latest)],
            Some(latest) => [(zero, zero + latest + 1), (0, 0)],
        }
        .into_iter()
        .for_each(|(from, to)| hide(from, to));
        // The times share their chance, so they compete with text together.
        let (text, times) = logits.split_at_mut(zero.min(len));
        if log_sum_exp(times) > max(text) {
            text.fill(f32::NEG_INFINITY);
        }
    }
}
