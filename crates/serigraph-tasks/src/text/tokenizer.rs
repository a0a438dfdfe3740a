//! A folder's tokenizer, which tells a user's text from the special tokens around it.

use std::cell::Cell;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use serigraph_runtime::words::printable;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, Encoding, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential,
    OffsetType, PostProcessor, PostProcessorWrapper, PreTokenizerWrapper, Token, TokenizerImpl,
};

use crate::TaskError;
use crate::folder::read_text;

/// What a loaded tokenizer holds for each token, with its merges, as words or as a trie, and beside those.
const MERGED_BYTES: u64 = 260;
const WORD_BYTES: u64 = 160;
const TRIE_BYTES: u64 = 1100;
const OTHER_BYTES: u64 = 3 << 20;

/// What loading holds for each byte of the file.
const LOADING_BYTES: u64 = 12;

const PIECE_BYTES: usize = 8 << 10;

/// Noncharacters, between which an escape has its number.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What it holds, and what it held while it was loaded.
    pub(crate) bytes: [u64; 2],
}

/// What a model reads for one text, or for a pair.
pub(crate) struct Tokens {
    pub(crate) ids: Vec<u32>,
    pub(crate) types: Vec<u8>,
    pub(crate) is_cut: bool,
}

/// The spellings of special tokens that were taken out of a user's text.
#[derive(Default)]
pub(crate) struct Escapes(Vec<String>);

impl Escapes {
    fn add(&mut self, spelling: &str) -> String {
        self.0.push(spelling.into());
        format!("{OPEN}{}{CLOSE}", self.0.len() - 1)
    }

    fn restore(&self, text: &str) -> String {
        let mut parts = text.split(OPEN);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |all, part| {
            let (number, rest) = part.split_once(CLOSE).unwrap_or(("", part));
            all + number.parse().ok().and_then(|at: usize| self.0.get(at)).map_or("", |it| it)
                + rest
        })
    }
}

fn failed(error: tokenizers::Error) -> TaskError {
    TaskError::Tokenizer(printable(&error.to_string()))
}

impl Tokenizer {
    pub(crate) fn open(path: &Path) -> Result<Self, TaskError> {
        #[derive(Deserialize)]
        struct File {
            model: Kind,
        }
        #[derive(Deserialize)]
        struct Kind {
            r#type: Option<String>,
        }
        type Merging = TokenizerImpl<
            BPE,
            NormalizerWrapper,
            PreTokenizerWrapper,
            PostProcessorWrapper,
            DecoderWrapper,
        >;

        let size = std::fs::metadata(path).map_err(TaskError::reading(path))?.len();
        let parse = |text: String| {
            // Read as any kind of model, it would be copied three times.
            Ok(match serde_json::from_str::<File>(&text)?.model.r#type.as_deref() {
                Some("BPE") => (serde_json::from_str::<Merging>(&text)?.into(), MERGED_BYTES),
                Some("WordPiece" | "WordLevel") => (serde_json::from_str(&text)?, WORD_BYTES),
                _ => (serde_json::from_str::<tokenizers::Tokenizer>(&text)?, TRIE_BYTES),
            })
        };
        let text = read_text(path)?;
        // The library panics at some damaged files.
        let parsed = std::panic::catch_unwind(|| parse(text));
        let parsed = parsed.map_err(|_| TaskError::damaged(path, "it is no tokenizer"))?;
        let (mut inner, each) =
            parsed.map_err(|error: serde_json::Error| TaskError::damaged(path, error))?;
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        serigraph_runtime::host::trim_heap();
        let held = inner.get_vocab_size(false) as u64 * each + OTHER_BYTES;
        Ok(Self { bytes: [held, size * LOADING_BYTES], inner })
    }

    pub(crate) fn len(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    pub(crate) fn id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    pub(crate) fn spelling(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    fn is_special(&self, token: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token).is_some_and(|token| token.special)
    }

    /// The special tokens that `text` spells.
    fn specials(&self, text: &str) -> Vec<(Range<usize>, u32)> {
        let parts = self
            .inner
            .get_added_vocabulary()
            .extract_and_normalize(self.inner.get_normalizer(), text);
        let parts = parts.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let added = parts.filter_map(|(_, (start, end), tokens)| {
            Some((start..end, tokens.as_ref()?.first()?.id))
        });
        let mut end = 0;
        added
            .filter(|(at, token)| {
                self.is_special(*token) && std::mem::replace(&mut end, at.end) <= at.start
            })
            .collect()
    }

    /// Tokens in which special ones may be spelt. If `is_framed`, they have the model's own around them.
    pub(crate) fn encode_raw(&self, text: &str, is_framed: bool) -> Result<Vec<u32>, TaskError> {
        Ok(self.inner.encode_fast(text, is_framed).map_err(failed)?.get_ids().into())
    }

    /// How many tokens a long `text` has, if that is clearly more than `most`. Tokenising takes a hundred
    /// times a text's size, so this goes a piece at a time.
    pub(crate) fn excess(
        &self,
        text: &str,
        is_framed: bool,
        most: usize,
    ) -> Result<Option<usize>, TaskError> {
        let (mut rest, mut tokens, mut pieces) = (text, 0, 0);
        while !rest.is_empty() && text.len() > PIECE_BYTES {
            let piece = &rest[..rest.floor_char_boundary(PIECE_BYTES)];
            let word =
                piece.rfind(' ').filter(|&at| at > PIECE_BYTES / 2 && piece.len() < rest.len());
            let (piece, later) = rest.split_at(word.unwrap_or(piece.len()));
            tokens += self.encode_raw(piece, is_framed && pieces == 0)?.len();
            (rest, pieces) = (later, pieces + 1);
        }
        // A cut may add a few.
        Ok((tokens > most + 4 * pieces).then_some(tokens))
    }

    /// The tokens of text that may spell no special one.
    pub(crate) fn encode_text(
        &mut self,
        text: &str,
        is_framed: bool,
    ) -> Result<Vec<u32>, TaskError> {
        self.inner.set_encode_special_tokens(true);
        let encoding = self.inner.encode(text, is_framed);
        self.inner.set_encode_special_tokens(false);
        Ok(self.spelt_out(text, &encoding.map_err(failed)?))
    }

    /// The tokens of an `encoding` of `text`, with letters in place of each special one that it spells.
    fn spelt_out(&self, text: &str, encoding: &Encoding) -> Vec<u32> {
        let mut tokens = Vec::new();
        for (&token, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            // A unigram model has the special tokens among its own.
            let spelling = self.is_special(token).then(|| self.spelling(token)).flatten();
            let is_spelt = |spelling: &String| {
                let mut own = NormalizedString::from(text.get(start..end).unwrap_or_default());
                let _ = self.inner.get_normalizer().map(|it| it.normalize(&mut own));
                own.get().contains(spelling)
            };
            match spelling.filter(is_spelt) {
                None => tokens.push(token),
                Some(spelling) => {
                    let letters =
                        spelling.chars().filter_map(|letter| self.id(&letter.to_string()));
                    tokens.extend(letters.filter(|&letter| !self.is_special(letter)));
                }
            }
        }
        tokens
    }

    /// From now on, no text spells a special token.
    pub(crate) fn spell_no_specials(&mut self) {
        self.inner.set_encode_special_tokens(true);
    }

    /// At `most` tokens of one text or two, with the model's own around them. The longer text is cut first.
    pub(crate) fn encode_cut(
        &self,
        first: &str,
        second: Option<&str>,
        most: usize,
    ) -> Result<Tokens, TaskError> {
        let lacks_end = Cell::new(false);
        let encode = |text: &str| {
            // Only as much of a long text is tokenised as is needed.
            let mut end = PIECE_BYTES.max(8 * most);
            loop {
                let part = &text[..text.floor_char_boundary(end)];
                let ids = self.spelt_out(part, &self.inner.encode(part, false).map_err(failed)?);
                if part.len() == text.len()
                    || ids.len() > most + most / 4
                    || end >= 32 * most.max(1024)
                {
                    lacks_end.set(lacks_end.get() || part.len() < text.len());
                    return Ok::<_, TaskError>(ids);
                }
                end *= 2;
            }
        };
        let (mut first, mut second) = (encode(first)?, second.map(encode).transpose()?);
        let frame =
            self.inner.get_post_processor().map_or(0, |it| it.added_tokens(second.is_some()));
        let (room, lens) =
            (most.saturating_sub(frame), [first.len(), second.as_ref().map_or(0, Vec::len)]);
        let half = (room + usize::from(lens[0] > lens[1])) / 2;
        first.truncate(half.max(room.saturating_sub(lens[1])));
        second.iter_mut().for_each(|second| second.truncate(room - first.len()));
        let encoding = |ids: Vec<u32>, kind| {
            Encoding::from_tokens(
                ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect(),
                kind,
            )
        };
        let all = self
            .inner
            .post_process(encoding(first, 0), second.map(|it| encoding(it, 1)), true)
            .map_err(failed)?;
        let types = all.get_type_ids().iter().map(|&kind| kind as u8).collect();
        Ok(Tokens {
            ids: all.get_ids().into(),
            types,
            is_cut: lacks_end.get() || lens[0] + lens[1] > room,
        })
    }

    /// How many `tokens` there are before a special one that closes them.
    pub(crate) fn unclosed_len(&self, tokens: &Tokens) -> usize {
        tokens.ids.len() - usize::from(tokens.ids.last().is_some_and(|&last| self.is_special(last)))
    }

    /// A user's `text`, with nothing left in it that spells a special token.
    pub(crate) fn escape(&self, text: &str, escapes: &mut Escapes) -> String {
        let text = match text.contains(OPEN) {
            true => &text.replace(OPEN, &escapes.add(&OPEN.to_string())),
            false => text,
        };
        let (mut escaped, mut end) = (String::new(), 0);
        for (at, _) in self.specials(text) {
            escaped.extend([&text[end..at.start], &escapes.add(&text[at.clone()])]);
            end = at.end;
        }
        escaped + &text[end..]
    }

    /// The tokens of what a template made of [escaped](Self::escape) texts.
    pub(crate) fn encode_escaped(
        &mut self,
        text: &str,
        escapes: &Escapes,
    ) -> Result<Vec<u32>, TaskError> {
        if escapes.0.is_empty() {
            return self.encode_raw(text, false);
        }
        let (mut tokens, mut end) = (Vec::new(), 0);
        for (at, token) in self.specials(text) {
            tokens.extend(self.encode_text(&escapes.restore(&text[end..at.start]), false)?);
            tokens.push(token);
            end = at.end;
        }
        tokens.extend(self.encode_text(&escapes.restore(&text[end..]), false)?);
        Ok(tokens)
    }

    /// Without the special tokens.
    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String, TaskError> {
        self.inner.decode(tokens, true).map_err(failed)
    }
}
