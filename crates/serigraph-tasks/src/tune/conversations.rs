//! The tokens that a language model learns from: all of a plain text's, and the assistant's of a conversation.

use serde_json::Value;

use crate::TaskError;
use crate::text::{Escapes, Template, Tokenizer, Tokens};

/// A long text is tokenised in pieces of about this size, since that takes a hundred times as much.
const PIECE_BYTES: usize = 16 << 10;

/// The roles and contents of a `field`, which is a list of messages or the JSON of one.
pub(super) fn messages(field: Value) -> Result<Vec<[String; 2]>, &'static str> {
    let wrong = "its messages are not a list of objects with a `role` and a text as their `content`; correct them";
    let field = match field {
        Value::String(text) => serde_json::from_str(&text).map_err(|_| wrong)?,
        other => other,
    };
    let message = |it: &Value| {
        let parts = || {
            it["content"]
                .as_array()?
                .iter()
                .map(|part| part["text"].as_str())
                .collect::<Option<String>>()
        };
        let content = it["content"].as_str().map(String::from).or_else(parts)?;
        Some([it["role"].as_str()?.into(), content])
            .filter(|_| it["tool_calls"].as_array().is_none_or(Vec::is_empty))
    };
    let all: Vec<[String; 2]> =
        field.as_array().and_then(|all| all.iter().map(message).collect()).ok_or(wrong)?;
    match all.iter().skip(1).any(|[role, _]| role == "assistant") {
        true => Ok(all),
        false => Err(
            "no message of the role `assistant` follows another, so there is nothing to learn; add an answer",
        ),
    }
}

pub(super) struct Learner {
    pub(super) template: Option<Template>,
    /// The token that ends a plain text.
    pub(super) end: Option<u32>,
    pub(super) context: usize,
}

impl Learner {
    /// The rows of a plain `text`. A long one has several, each of which starts with the last token of the one before.
    pub(super) fn of_text(
        &self,
        tokenizer: &mut Tokenizer,
        mut text: &str,
    ) -> Result<Vec<Tokens>, TaskError> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let piece = &text[..text.floor_char_boundary(PIECE_BYTES)];
            let line = piece.rfind('\n').map(|at| at + 1).or(piece.rfind(' '));
            let end = line.filter(|&at| at > 0 && piece.len() < text.len()).unwrap_or(piece.len());
            ids.extend(tokenizer.encode_text(&text[..end], ids.is_empty())?);
            text = &text[end..];
        }
        ids.extend(self.end.filter(|end| ids.last().is_some_and(|last| last != end)));
        let starts = (0..ids.len().saturating_sub(1)).step_by(self.context - 1);
        let rows = starts.map(|start| &ids[start..ids.len().min(start + self.context)]);
        Ok(rows
            .map(|own| Tokens { ids: own.into(), types: vec![1; own.len()], is_cut: false })
            .collect())
    }

    /// The rows of a conversation. It has one, unless its template rewrites earlier turns.
    pub(super) fn of_messages(
        &self,
        tokenizer: &mut Tokenizer,
        messages: &[[String; 2]],
    ) -> Result<Vec<Tokens>, TaskError> {
        let (template, mut escapes) =
            (self.template.as_ref().ok_or(TaskError::NoTemplate)?, Escapes::default());
        // No more of a message can fit.
        let start = |text: &str| text[..text.floor_char_boundary(32 * self.context)].to_owned();
        let escape = |it: &[String; 2]| {
            it.each_ref().map(|text| tokenizer.escape(&start(text), &mut escapes))
        };
        let messages = Vec::from_iter(messages.iter().map(escape));
        let blank = || Tokens { ids: Vec::new(), types: Vec::new(), is_cut: false };
        let (mut rows, mut row, mut read) = (Vec::new(), blank(), String::new());
        for turn in (1..messages.len()).filter(|&at| messages[at][0] == "assistant") {
            let (asked, answered) = (
                template.render(&messages[..turn], true)?,
                template.render(&messages[..=turn], false)?,
            );
            let common = asked.bytes().zip(answered.bytes()).take_while(|(a, b)| a == b).count();
            let (prompt, answer) = answered.split_at(answered.floor_char_boundary(common));
            if !prompt.starts_with(&read) {
                rows.push(std::mem::replace(&mut row, blank()));
                read.clear();
            }
            for (text, is_learnt) in [(&prompt[read.len()..], 0), (answer, 1)] {
                row.ids.extend(tokenizer.encode_escaped(text, &escapes)?);
                row.types.resize(row.ids.len(), is_learnt);
            }
            read = answered;
            if row.ids.len() > self.context {
                row.ids.truncate(self.context);
                row.types.truncate(self.context);
                row.is_cut = true;
                break;
            }
        }
        rows.push(row);
        Ok(rows)
    }
}
