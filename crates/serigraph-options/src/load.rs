//! Reading options from files, text and `KEY=VALUE` pairs.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serigraph_core::TensorId;

use crate::SessionOptions;
use crate::codec::Expected;
use crate::declare::{Lookup, MemberMut, find, leaves};
use crate::error::{OptionsError, ProblemKind, excerpt};
use crate::input::{Entry, Input, flatten, parse_json, parse_toml};
use crate::paddle::{self, Becomes};

const MAX_BYTES: usize = 4 << 20;
const MAX_PROBLEMS: usize = 20;

/// PopART's old names, in both spellings, and the option that each now means.
const DEPRECATED: [([&str; 2], &str); 2] = [
    (
        ["defaultPrefetchBufferingDepth", "default_prefetch_buffering_depth"],
        "defaultBufferingDepth",
    ),
    (["prefetchBufferingDepthMap", "prefetch_buffering_depth_map"], "bufferingDepthMap"),
];

impl SessionOptions {
    /// Reads a file of at most 4 MiB: JSON if its name ends in `.json` or `.jsonc`, else TOML.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, OptionsError> {
        let path = path.as_ref();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_json = extension == "json" || extension == "jsonc";
        let options = match read_text(path) {
            Ok(text) if is_json => Self::from_json(&text),
            Ok(text) => Self::from_toml(&text),
            Err(kind) => Err(kind.at(None).into()),
        };
        options.map_err(|error| error.in_file(path))
    }

    /// Reads TOML. Keys are PopART's camelCase or Paddle's snake_case, and an `[ipu_strategy]`
    /// table takes Paddle's own keys and brings [its defaults](Self::with_paddle_defaults).
    pub fn from_toml(text: &str) -> Result<Self, OptionsError> {
        Self::from_entries(parse_toml(content(text)?)?)
    }

    /// Reads JSON with the keys of [`from_toml`](Self::from_toml). It may have comments and
    /// trailing commas. An infinity is `"-inf"`, or `-Infinity` as Python writes it.
    pub fn from_json(text: &str) -> Result<Self, OptionsError> {
        Self::from_entries(parse_json(content(text)?)?)
    }

    pub(crate) fn from_entries(entries: Vec<Entry>) -> Result<Self, OptionsError> {
        Self::default().with_entries(entries)
    }

    /// Sets an option from text, over any value that it had. On an error nothing changes.
    ///
    /// The key is dotted, in either spelling, and may go on into a map:
    /// `engineOptions.target.syncMethod`. The value needs no quotes; a list is `a,b`; inline TOML
    /// and JSON work too. A table replaces a map, but changes only the named members of a group.
    pub fn set(&mut self, key: &str, value: &str) -> Result<&mut Self, OptionsError> {
        let (key, input) = (key.trim().to_owned(), Input::from_argument(content(value)?));
        let mut options = self.clone();
        for target in targets(&key) {
            if let Some(Lookup { member: MemberMut::Option(_, slot), entry: None, .. }) =
                find(&mut options, &target.key)
            {
                slot.unset();
            }
        }
        *self = options.with_entries(vec![Entry { key, input, line: None }])?;
        Ok(self)
    }

    /// Sets every option that is set in `other`, over any value that it had. A map is replaced
    /// whole. Paddle's defaults apply if either has them.
    pub fn overlay(&mut self, other: &Self) -> Result<&mut Self, OptionsError> {
        if other.paddle_defaults {
            self.adopt_paddle_defaults();
        }
        for leaf in leaves(other).into_iter().filter(|leaf| leaf.slot.is_set()) {
            self.set(&leaf.key, &leaf.slot.value().to_string())?;
        }
        Ok(self)
    }

    fn with_entries(self, entries: Vec<Entry>) -> Result<Self, OptionsError> {
        let mut loader = Loader {
            earlier_depths: self.buffering_depth_map().clone(),
            options: self,
            old: Self::default(),
            seen: HashMap::new(),
        };
        let mut problems = Vec::new();
        for entry in flatten(entries, 16 * MAX_BYTES).map_err(|kind| kind.at(None))? {
            if let Err(kind) = loader.assign(&entry) {
                if problems.len() == MAX_PROBLEMS {
                    problems.push(ProblemKind::TooManyProblems.at(entry.line));
                    break;
                }
                problems.push(kind.at(entry.line));
            }
        }
        if problems.is_empty() { Ok(loader.finish()) } else { Err(OptionsError::new(problems)) }
    }
}

fn read_text(path: &Path) -> Result<String, ProblemKind> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(ProblemKind::Unreadable)?;
    check_size(&bytes)?;
    io::read_to_string(&bytes[..]).map_err(ProblemKind::Unreadable)
}

fn check_size(bytes: &[u8]) -> Result<(), ProblemKind> {
    if bytes.len() > MAX_BYTES { Err(ProblemKind::TooLarge { limit: MAX_BYTES }) } else { Ok(()) }
}

fn content(text: &str) -> Result<&str, OptionsError> {
    check_size(text.as_bytes()).map_err(|kind| kind.at(None))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// An option that a user's key sets.
pub(crate) struct Target {
    pub(crate) key: String,
    becomes: Becomes,
    /// The deprecated name by which it was reached.
    old_name: Option<&'static str>,
}

fn in_paddle_table(key: &str) -> Option<&str> {
    key.strip_prefix(paddle::TABLE)?.strip_prefix('.')
}

/// What a key stands for, once Paddle's own names and PopART's old ones are resolved.
pub(crate) fn targets(key: &str) -> Vec<Target> {
    let translated = match in_paddle_table(key) {
        Some(key) => paddle::translate(key),
        None => vec![(key.to_owned(), Becomes::Itself)],
    };
    let resolve = |(key, becomes): (String, Becomes)| {
        let (first, rest) = key.split_at(key.find('.').unwrap_or(key.len()));
        match DEPRECATED.iter().find(|(old, _)| old.contains(&first)) {
            Some((old, new)) => {
                Target { key: [new, rest].concat(), becomes, old_name: Some(old[0]) }
            }
            None => Target { key, becomes, old_name: None },
        }
    };
    translated.into_iter().map(resolve).collect()
}

/// Applies the entries of one document, in which no option may be set twice.
struct Loader {
    options: SessionOptions,
    /// What was given under deprecated names. It wins, whatever the order of the lines.
    old: SessionOptions,
    earlier_depths: BTreeMap<TensorId, usize>,
    /// What first set each option or map entry, by old name and by new.
    seen: HashMap<(Option<&'static str>, String), Origin>,
}

/// A key as it was written, and its line.
type Origin = (String, Option<usize>);

impl Loader {
    fn assign(&mut self, entry: &Entry) -> Result<(), ProblemKind> {
        let refuse =
            |Expected(expected)| ProblemKind::bad_value(&entry.key, &entry.input, expected);
        if entry.key == paddle::TABLE || in_paddle_table(&entry.key).is_some() {
            self.options.adopt_paddle_defaults();
        }
        if entry.key == paddle::TABLE {
            return expect_table(&entry.input, "Paddle's options").map_err(refuse);
        }
        for Target { key, becomes, old_name } in targets(&entry.key) {
            let options = if old_name.is_some() { &mut self.old } else { &mut self.options };
            let place = find(options, &key).ok_or_else(|| unknown_key(&entry.key))?;
            let input = becomes.apply(&entry.input).map_err(refuse)?;
            let Some(name) = store(place, &input).map_err(refuse)? else { continue };
            let origin = (excerpt(&entry.key), entry.line);
            if let Some((first, first_line)) = self.seen.insert((old_name, name), origin) {
                return Err(ProblemKind::Repeated { key: excerpt(&entry.key), first, first_line });
            }
        }
        Ok(())
    }

    fn finish(mut self) -> SessionOptions {
        let warn = |([old, _], new): ([&str; 2], &str)| {
            tracing::warn!("`{old}` is deprecated; its value is used for `{new}`, so write that");
        };
        if let Some(depth) = self.old.default_buffering_depth.chosen() {
            warn(DEPRECATED[0]);
            self.options.default_buffering_depth.set(*depth);
        }
        if !self.old.buffering_depth_map().is_empty() {
            warn(DEPRECATED[1]);
            // It replaces what this document gave under the new name, but not an earlier one's.
            let mut depths = self.earlier_depths;
            depths.extend(self.old.buffering_depth_map().clone());
            self.options.buffering_depth_map.set(depths);
        }
        self.options
    }
}

/// Stores a value, and returns the one spelling of what it set, if it set anything.
fn store(place: Lookup<'_, '_>, input: &Input) -> Result<Option<String>, Expected> {
    match (place.member, place.entry) {
        (MemberMut::Group(group), _) => {
            let keys: Vec<_> = group.names().iter().map(|name| name.key).collect();
            expect_table(input, &keys.join(", ")).map(|()| None)
        }
        (MemberMut::Option(declaration, slot), Some(entry)) => {
            let entry = slot.insert(entry, input, declaration.limits)?;
            Ok(Some(format!("{}.{entry}", place.key)))
        }
        // An empty table must not undo the entries that another line gave.
        (MemberMut::Option(_, slot), None)
            if slot.is_map() && slot.is_set() && input.is_empty_table() =>
        {
            Ok(None)
        }
        (MemberMut::Option(declaration, slot), None) => {
            slot.read(input, declaration.limits).map(|()| Some(place.key))
        }
    }
}

/// A table with entries has been flattened by now, so only an empty one is left to accept.
fn expect_table(input: &Input, members: &str) -> Result<(), Expected> {
    if input.is_empty_table() { Ok(()) } else { Err(Expected(format!("a table of {members}"))) }
}

/// Names the nearest key, in the spelling that the user seems to be writing.
fn unknown_key(key: &str) -> ProblemKind {
    let key = excerpt(key);
    let inner = in_paddle_table(&key);
    let plain = |key: &str| key.to_ascii_lowercase().replace(['_', '-'], "");
    let written = plain(inner.unwrap_or(&key));
    let written: Vec<_> = written.split('.').collect();

    let defaults = SessionOptions::default();
    let ours = leaves(&defaults).into_iter().map(|leaf| match inner {
        Some(_) => (true, leaf.snake_case),
        None if key.contains('_') => (false, leaf.snake_case),
        None => (false, leaf.key),
    });
    let paddles = paddle::PADDLE_KEYS.iter().map(|(key, _)| (true, key.clone()));
    let likeness = |candidate: &str| {
        let candidate = plain(candidate);
        let parts: Vec<_> = candidate.split('.').collect();
        let score = |a: &[&str], b: &[&str]| {
            strsim::normalized_damerau_levenshtein(&a.join("."), &b.join("."))
        };
        // The key may also go on into a map, or be a good one in the wrong table.
        let shared = parts.len().min(written.len());
        let start = score(&written[..shared], &parts);
        let end = score(&written[written.len() - shared..], &parts[parts.len() - shared..]);
        score(&written, &parts).max(start.max(end) - 0.05)
    };
    let scored = paddles.chain(ours).map(|(in_table, key)| (likeness(&key), in_table, key));
    let nearest = match scored.min_by(|a, b| b.0.total_cmp(&a.0)) {
        Some((_, true, nearest)) => format!("{}.{nearest}", paddle::TABLE),
        best => best.map(|(.., nearest)| nearest).unwrap_or_default(),
    };
    ProblemKind::UnknownKey { key, nearest }
}
