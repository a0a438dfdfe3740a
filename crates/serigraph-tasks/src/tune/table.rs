//! Reads a table of text: finds its columns, and tokenises its rows into a store.

use std::path::{Path, PathBuf};

use serde_json::Value;
use serigraph_io::texts::{Row, Table, text_of};
use serigraph_runtime::words::counted;

use super::conversations::{self, Learner};
use super::labels::Labels;
use super::store::{Example, Store};
use super::{Columns, Goal, TuningError};
use crate::TaskError;
use crate::text::Tokenizer;

/// The usual names of the columns, the likeliest first.
const TEXT: [&str; 5] = ["messages", "text", "anchor", "query", "sentence1"];
const PAIR: [&str; 3] = ["text_pair", "positive", "sentence2"];
const LABEL: [&str; 3] = ["label", "labels", "score"];

/// A row by what its columns are for.
pub(super) struct Fields {
    pub(super) line: u64,
    pub(super) text: Value,
    pub(super) pair: Option<Value>,
    pub(super) label: Option<Value>,
}

/// A table whose columns are known.
pub(super) struct Rows {
    pub(super) table: Table,
    pub(super) path: PathBuf,
    /// The positions of the text, and of any second text and label.
    text: usize,
    pair: Option<usize>,
    label: Option<usize>,
    /// Those at which the first row has no second text or no label, by any of their names.
    absent: Vec<usize>,
    is_chat: bool,
    first: Option<Row>,
}

impl Rows {
    /// The first row says which columns it has.
    pub(super) fn open(path: &Path, columns: &Columns) -> Result<Self, TaskError> {
        let refusal =
            |cause: String| TaskError::from(TuningError::Table { path: path.into(), cause });
        let given = [&columns.text, &columns.pair, &columns.label].map(Option::as_deref);
        let usual = [&TEXT[..], &PAIR, &LABEL];
        let mut wanted =
            [0, 1, 2].map(|at| given[at].map_or(usual[at].to_vec(), |name| vec![name]));
        // A file of lines has only the first column, and a refusal names that one.
        wanted[0].rotate_left(given[0].is_none().into());
        let names = wanted.concat();
        let mut table = Table::open(path, &names)?;
        let first =
            table.next().transpose()?.ok_or_else(|| refusal("it has no rows; give some".into()))?;
        let (mut found, mut start, mut absent) = ([None; 3], 0, Vec::new());
        for at in 0..3 {
            let mut own =
                (start..start + wanted[at].len()).filter(|&it| first.fields[it].is_some());
            found[at] = own.clone().find(|&it| names[it] == TEXT[0]).or(own.next());
            if found[at].is_none() && (at == 0 || given[at].is_some()) {
                let flag = ["--column", "--pair-column", "--label-column"][at];
                return Err(refusal(format!(
                    "it has no column `{}`; name its own with {flag}",
                    names[start]
                )));
            }
            absent.extend((start..start + wanted[at].len()).filter(|_| found[at].is_none()));
            start += wanted[at].len();
        }
        let [text, pair, label] = found;
        let text = text.unwrap_or(0);
        let is_chat =
            names[text] == TEXT[0] || first.fields[text].as_ref().is_some_and(Value::is_array);
        Ok(Self {
            table,
            path: path.into(),
            text,
            pair,
            label,
            absent,
            is_chat,
            first: Some(first),
        })
    }

    pub(super) fn has_labels(&self) -> bool {
        self.label.is_some()
    }

    pub(super) fn has_pairs(&self) -> bool {
        self.pair.is_some()
    }

    pub(super) fn refusal(&self, cause: impl Into<String>) -> TaskError {
        TuningError::Table { path: self.path.clone(), cause: cause.into() }.into()
    }

    pub(super) fn next(&mut self) -> Result<Option<Fields>, TaskError> {
        let Some(Row { line, mut fields }) =
            self.first.take().map(Ok).or_else(|| self.table.next()).transpose()?
        else {
            return Ok(None);
        };
        if self.absent.iter().any(|&at| fields[at].is_some()) {
            let cause = "it has a label or a second text, which the first row lacks; give the first row one too";
            return Err(self.table.refusal(cause).into());
        }
        let mut take = |at: Option<usize>| at.and_then(|at| fields[at].take());
        let (text, pair, label) = (take(Some(self.text)), take(self.pair), take(self.label));
        match text.filter(|_| pair.is_some() == self.pair.is_some()) {
            Some(text) => Ok(Some(Fields { line, text, pair, label })),
            None => {
                Err(self.table.refusal("it lacks a text that the first row has; add it").into())
            }
        }
    }

    /// The text of a `field` of the row that was read last.
    pub(super) fn text(&self, field: Value) -> Result<String, TaskError> {
        Ok(text_of(field)
            .ok_or_else(|| self.table.refusal("its text is not a string; name the right column"))?)
    }
}

/// Turns rows into examples.
pub(super) struct Reader {
    pub(super) tokenizer: Tokenizer,
    /// It is only unknown where there are labels.
    pub(super) goal: Option<Goal>,
    pub(super) learner: Learner,
    /// What an embedder does to a text first: its prompt, and whether it takes lower case.
    pub(super) prompt: String,
    pub(super) is_lowercase: bool,
    pub(super) labels: Labels,
}

impl Reader {
    fn examples(
        &mut self,
        rows: &Rows,
        Fields { line, text, pair, label }: Fields,
    ) -> Result<Vec<Example>, TaskError> {
        let (tokenizer, context) = (&mut self.tokenizer, self.learner.context);
        let refusal = |cause: &str| rows.table.refusal(cause);
        if self.goal == Some(Goal::Generate) {
            let texts = match rows.is_chat {
                true => self
                    .learner
                    .of_messages(tokenizer, &conversations::messages(text).map_err(refusal)?)?,
                false => self.learner.of_text(tokenizer, &rows.text(text)?)?,
            };
            return Ok(texts
                .into_iter()
                .map(|it| Example { texts: vec![it], ..Example::default() })
                .collect());
        }
        let (text, pair) = (rows.text(text)?, pair.map(|it| rows.text(it)).transpose()?);
        if self.goal != Some(Goal::Embed) {
            let (labels, number) = self.labels.add(label, line, self.goal).map_err(refusal)?;
            return Ok(vec![Example {
                texts: vec![tokenizer.encode_cut(&text, pair.as_deref(), context)?],
                labels,
                number,
            }]);
        }
        let texts = [text, pair.unwrap_or_default()].into_iter().map(|text| {
            if text.trim().is_empty() {
                return Err(
                    refusal("one of its two texts is empty; add it, or take the row out").into()
                );
            }
            let text = [&*self.prompt, &text].concat();
            tokenizer.encode_cut(
                &if self.is_lowercase { text.to_lowercase() } else { text },
                None,
                context,
            )
        });
        Ok(vec![Example { texts: texts.collect::<Result<_, _>>()?, ..Example::default() }])
    }

    pub(super) fn read(&mut self, mut rows: Rows) -> Result<Store, TaskError> {
        let (mut store, mut cut, mut lost) =
            (Store::new().map_err(TuningError::Scratch)?, Vec::new(), Vec::new());
        let count = |lines: &mut Vec<u64>, line| match &mut lines[..] {
            [_, count] => *count += 1,
            _ => lines.extend([line, 1]),
        };
        while let Some(fields) = rows.next()? {
            let line = fields.line;
            for example in self.examples(&rows, fields)? {
                if self.goal == Some(Goal::Generate)
                    && !example.texts[0].types.iter().skip(1).any(|&it| it == 1)
                {
                    count(&mut lost, line);
                    continue;
                }
                if example.texts.iter().any(|it| it.is_cut) {
                    count(&mut cut, line);
                }
                store.push(&example).map_err(TuningError::Scratch)?;
            }
        }
        let (context, path) = (self.learner.context, rows.path.display());
        for (lines, fate) in [(cut, "cut at"), (lost, "left out, for having no answer within")] {
            if let [first, count] = lines[..] {
                let count = counted(count as usize, "row was", "rows were");
                tracing::warn!(
                    "{count} {fate} {context} tokens; the first ends on line {first} of `{path}`"
                );
            }
        }
        if store.rows == 0 {
            Err(rows.refusal("no row has anything to learn; give some text, or raise --context"))
        } else {
            Ok(store)
        }
    }
}
