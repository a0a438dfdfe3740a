//! Files of texts: one a line, or a column of a CSV, TSV or JSON Lines table. They are read a row at a
//! time, so their length takes no memory.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde_json::Value;

use crate::files::has_extension;

/// The most bytes of a row.
pub const MOST_ROW_BYTES: usize = 1 << 20;

/// A table's header is within so many lines of its start.
const HEADER_LINES: usize = 20;

/// It follows the last line of a table, where an open quote would swallow it.
const END: &str = "\u{fdd0}";

const NO_TABLE: &str = "a table must be a .csv, .tsv or .jsonl file; save it as one";

/// Why a file of texts was refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot read `{}`{}: {cause}", path.display(), line.map(|it| format!(" at line {it}")).unwrap_or_default())]
pub struct TextsError {
    path: PathBuf,
    line: Option<u64>,
    cause: String,
}

/// The texts of a file, in order. An empty line is an empty text, except at the end of a table.
pub struct Texts {
    table: Table,
    /// The text that follows the empty lines which are due.
    held: Option<String>,
}

/// Some columns of a table, a row at a time. It passes over empty lines.
pub struct Table {
    path: PathBuf,
    rows: Rows,
    columns: Vec<String>,
    /// The lines that have been passed, and the empty ones among them that nobody has taken.
    line: u64,
    blanks: u64,
}

/// A row of a [`Table`].
pub struct Row {
    /// The line that it ends on, from 1.
    pub line: u64,
    /// What it has in each column. That of a CSV or TSV file is a string.
    pub fields: Vec<Option<Value>>,
}

enum Rows {
    Lines(Lines),
    Json(Lines),
    /// With the header, and the bytes of the row so far.
    Table(Box<csv::Reader<Lines>>, Header, Rc<Cell<usize>>),
}

struct Header {
    /// Of each column that is wanted.
    positions: Vec<Option<usize>>,
    len: usize,
}

/// Lines of UTF-8, whatever ends them.
struct Lines {
    file: BufReader<Box<dyn Read>>,
    ahead: VecDeque<String>,
    follows_return: bool,
    /// For a table's reader: the rest of a line, what follows the last, and the bytes of its row.
    rest: VecDeque<u8>,
    end: Option<String>,
    row_bytes: Rc<Cell<usize>>,
}

fn too_long() -> io::Error {
    io::Error::other("the row is longer than 1 MiB; shorten it, or close its quote")
}

impl Lines {
    fn read_line(&mut self) -> io::Result<Option<String>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.file.fill_buf()?;
            let Some(&first) = buffer.first() else {
                if line.is_empty() {
                    return Ok(None);
                }
                break;
            };
            if std::mem::take(&mut self.follows_return) && first == b'\n' {
                self.file.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
            line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            self.follows_return = end.is_some_and(|end| buffer[end] == b'\r');
            let taken = end.map_or(buffer.len(), |end| end + 1);
            self.file.consume(taken);
            if line.len() > MOST_ROW_BYTES {
                return Err(too_long());
            }
            if end.is_some() {
                break;
            }
        }
        let line = String::from_utf8(line).ok().filter(|line| !line.contains('\0'));
        let line = line.ok_or_else(|| io::Error::other("it is not UTF-8 text; save it as that"))?;
        Ok(Some(line.trim_start_matches('\u{feff}').into()))
    }

    fn next(&mut self) -> io::Result<Option<String>> {
        self.ahead.pop_front().map_or_else(|| self.read_line(), |line| Ok(Some(line)))
    }
}

impl Read for Lines {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            let Some(line) = self.next()?.or_else(|| self.end.take()) else { return Ok(0) };
            self.rest = (line + "\n").into_bytes().into();
            self.row_bytes.set(self.row_bytes.get() + self.rest.len());
        }
        if self.row_bytes.get() > MOST_ROW_BYTES { Err(too_long()) } else { self.rest.read(bytes) }
    }
}

fn table<R: Read>(from: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(from)
}

impl Texts {
    /// `.csv`, `.tsv`, `.jsonl` and `.ndjson` are tables, whose texts are in `column`, or else in `text`.
    /// Any other file has a text on each line, and `-` is the standard input.
    pub fn open(path: &Path, column: Option<&str>) -> Result<Self, TextsError> {
        let table = Table::open(path, &[column.unwrap_or("text")])?;
        if column.is_some() && table.is_plain() {
            return Err(TextsError { path: path.into(), line: None, cause: NO_TABLE.into() });
        }
        Ok(Self { table, held: None })
    }
}

impl Table {
    /// As [`Texts::open`], for any of these `columns`. The lines of a file that is no table are the first.
    pub fn open(path: &Path, columns: &[&str]) -> Result<Self, TextsError> {
        let refusal = |line, cause: String| TextsError { path: path.into(), line, cause };
        let is = |extensions: &[&str]| extensions.iter().any(|it| has_extension(path, it));
        let file: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ => Box::new(File::open(path).map_err(|error| refusal(None, error.to_string()))?),
        };
        let (ahead, rest, row_bytes) = Default::default();
        let mut lines = Lines {
            file: BufReader::new(file),
            ahead,
            follows_return: false,
            rest,
            end: Some(END.into()),
            row_bytes,
        };
        let mut line = 0;
        let rows = if is(&["jsonl", "ndjson"]) {
            Rows::Json(lines)
        } else if is(&["csv", "tsv"]) {
            let found = Self::header(&mut lines, columns, has_extension(path, "tsv"), &mut line);
            let (delimiter, place) = found.map_err(|error| refusal(None, error.to_string()))?;
            let row_bytes = lines.row_bytes.clone();
            Rows::Table(table(lines, delimiter).into(), place, row_bytes)
        } else if is(&["json", "xlsx", "xls", "parquet"]) {
            return Err(refusal(None, NO_TABLE.into()));
        } else {
            Rows::Lines(lines)
        };
        let columns = columns.iter().map(|&name| name.into()).collect();
        Ok(Self { path: path.into(), rows, columns, line, blanks: 0 })
    }

    fn is_plain(&self) -> bool {
        matches!(self.rows, Rows::Lines(_))
    }

    /// A refusal of the row that was read last.
    pub fn refusal(&self, cause: impl ToString) -> TextsError {
        TextsError { path: self.path.clone(), line: Some(self.line), cause: cause.to_string() }
    }

    /// Passes the first line that has any of `columns`, and gives it with its delimiter.
    fn header(
        lines: &mut Lines,
        columns: &[&str],
        has_tabs: bool,
        passed: &mut u64,
    ) -> io::Result<(u8, Header)> {
        let (mut seen, delimiters) = (String::new(), if has_tabs { *b"\t,;|" } else { *b",;\t|" });
        while let Some(line) = lines.next()?.filter(|_| *passed < HEADER_LINES as u64) {
            *passed += 1;
            for delimiter in delimiters {
                let names = table(line.as_bytes(), delimiter)
                    .into_records()
                    .next()
                    .transpose()?
                    .unwrap_or_default();
                let position = |column: &&str| {
                    let mut own = (0..names.len())
                        .filter(|&at| names[at].trim().eq_ignore_ascii_case(column));
                    match (own.next(), own.next()) {
                        (at, None) => Ok(at),
                        _ => Err(io::Error::other(format!(
                            "it has two columns `{column}`; rename one"
                        ))),
                    }
                };
                let positions = columns.iter().map(position).collect::<io::Result<Vec<_>>>()?;
                if positions.iter().any(Option::is_some) {
                    return Ok((delimiter, Header { positions, len: names.len() }));
                }
            }
            if seen.is_empty() {
                seen = line.chars().take(100).collect();
            }
        }
        let column = columns[0];
        Err(io::Error::other(format!(
            "it has no column `{column}`, and starts with {seen:?}; name the column, or add a header"
        )))
    }

    /// The next row that is no empty line of a table. It counts those.
    fn read(&mut self) -> io::Result<Option<Vec<Option<Value>>>> {
        self.line += 1;
        match &mut self.rows {
            Rows::Lines(lines) => {
                Ok(lines.next()?.map(|line| alone(line.into(), self.columns.len())))
            }
            Rows::Json(lines) => loop {
                let Some(line) = lines.next()? else { return Ok(None) };
                if !line.trim().is_empty() {
                    return fields(&line, &self.columns).map(Some);
                }
                (self.line, self.blanks) = (self.line + 1, self.blanks + 1);
            },
            Rows::Table(reader, Header { positions, len: count }, row_bytes) => loop {
                let (mut row, before) = (csv::StringRecord::new(), reader.position().line());
                row_bytes.set(0);
                if !reader.read_record(&mut row)? || row.as_slice() == END {
                    return Ok(None);
                }
                let own = 1 + row.as_slice().matches('\n').count() as u64;
                let skipped = (reader.position().line() - before).saturating_sub(own);
                (self.line, self.blanks) = (self.line + skipped, self.blanks + skipped);
                if row.as_slice().ends_with(&format!("{END}\n")) {
                    return Err(io::Error::other("a quote is never closed; close it"));
                }
                if row.as_slice().trim().is_empty() {
                    (self.line, self.blanks) = (self.line + own, self.blanks + 1);
                    continue;
                }
                // A short row may lack later columns, but not all that are wanted.
                let has_any = positions.iter().flatten().any(|&at| at < row.len());
                if !has_any || row.iter().skip(*count).any(|it| !it.is_empty()) {
                    let fix = "put quotes around a text that has the delimiter in it";
                    return Err(io::Error::other(format!(
                        "it has {} fields, and the header has {count}; {fix}",
                        row.len()
                    )));
                }
                self.line += own - 1;
                let field =
                    |at: &Option<usize>| at.map(|at| row.get(at).unwrap_or_default().into());
                return Ok(Some(positions.iter().map(field).collect()));
            },
        }
    }
}

/// A row that has only its first column.
fn alone(value: Value, columns: usize) -> Vec<Option<Value>> {
    std::iter::once(Some(value)).chain(std::iter::repeat_n(None, columns - 1)).collect()
}

/// The `columns` of a `line` of JSON.
fn fields(line: &str, columns: &[String]) -> io::Result<Vec<Option<Value>>> {
    let refusal = |_| io::Error::other("it is not JSON; put one whole object on each line");
    let mut row = match serde_json::from_str(line).map_err(refusal)? {
        Value::Object(row) => row,
        other => return Ok(alone(other, columns.len())),
    };
    let field = |column: &String| {
        let other = row.keys().find(|key| key.eq_ignore_ascii_case(column)).cloned();
        row.remove(column).or_else(|| row.remove(&other?))
    };
    Ok(columns.iter().map(field).collect())
}

/// The text of a field that is a string, a number or null.
pub fn text_of(field: Value) -> Option<String> {
    match field {
        Value::String(text) => Some(text),
        Value::Number(number) => Some(number.to_string()),
        Value::Null => Some(String::new()),
        _ => None,
    }
}

impl Iterator for Table {
    type Item = Result<Row, TextsError>;

    fn next(&mut self) -> Option<Self::Item> {
        let fields = self.read().map_err(|error| self.refusal(error)).transpose()?;
        Some(fields.map(|fields| Row { line: self.line, fields }))
    }
}

impl Iterator for Texts {
    type Item = Result<String, TextsError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.held.is_none() {
            let text = self.table.next()?.and_then(|mut row| {
                let column = &self.table.columns[0];
                let refusal = || {
                    self.table.refusal(format!("it has no text under `{column}`; name the column"))
                };
                row.fields.remove(0).and_then(text_of).ok_or_else(refusal)
            });
            match text {
                Ok(text) => self.held = Some(text),
                error => return Some(error),
            }
        }
        if self.table.blanks > 0 {
            self.table.blanks -= 1;
            return Some(Ok(String::new()));
        }
        self.held.take().map(Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let folder = tempfile::TempDir::new().unwrap();
        std::fs::write(folder.path().join(name), content).unwrap();
        Texts::open(&folder.path().join(name), None)
            .and_then(Iterator::collect)
            .map_err(|it| it.to_string())
    }

    #[test]
    fn every_form_gives_the_same_texts_and_an_empty_line_keeps_its_place() {
        for (name, content) in [
            ("a.txt", "a, \"b\"\n\né\n"),
            ("a.txt", "\u{feff}a, \"b\"\r\n\r\né"),
            ("a", "a, \"b\"\r\ré\r"),
            ("a.csv", "text\n\"a, \"\"b\"\"\"\n\né\n\n\n"),
            ("a.CSV", "\u{feff}Reviews\r\n\r\nid; Text \r\n1;a, \"b\"\r\n;\r\n3;é;\r\n;\r\n"),
            ("a.tsv", "text\tlabel\na, \"b\"\t\"x\n\ny\"\n\né\tz"),
            ("a.jsonl", "{\"text\": \"a, \\\"b\\\"\"}\n\n\"é\"\n\n"),
        ] {
            assert_eq!(read(name, content).unwrap(), ["a, \"b\"", "", "é"], "{content:?}");
        }
    }

    #[test]
    fn each_refusal_names_its_line_and_its_cause() {
        for (name, content, cause) in [
            ("a.txt", &b"a\ncaf\xe9\n"[..], "line 2: it is not UTF-8"),
            ("a.txt", b"a\0\n\0", "not UTF-8"),
            ("a.txt", &[b'a'; MOST_ROW_BYTES + 1], "longer than 1 MiB"),
            ("a.csv", b"body,label\na,b\n", "no column `text`, and starts with \"body,label\""),
            ("a.csv", b"text,label\n\"a\nb\",c\n\nd, e,f\n", "line 5: it has 3 fields"),
            ("a.csv", b"text\na\n\"b\nc\n", "line 3: a quote is never closed"),
            ("a.jsonl", b"{\"text\": \"a\"}\n{\"body\": \"b\"}\n", "line 2: it has no text under"),
            ("a.json", b"[]", "must be a .csv"),
        ] {
            let message = read(name, content).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
