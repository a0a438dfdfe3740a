//! A table's labels: their names, whether they are classes or numbers, and the outputs that they get.

use std::collections::HashMap;

use serde_json::Value;
use serigraph_io::texts::text_of;
use tokenizers::NormalizedString;

use super::Goal;

/// The most classes, and the most bytes of one's name.
const MOST_CLASSES: usize = 10_000;
const NAME_BYTES: usize = 200;

/// What parts several labels in one field.
const SEPARATORS: [char; 3] = [',', ';', '|'];

/// `text` as a finite number, whose decimal mark may be a comma unless that could part thousands.
pub(super) fn number(text: &str) -> Option<f64> {
    let is_decimal =
        text.split_once(',').is_some_and(|(whole, rest)| rest.len() != 3 || whole == "0");
    let text = if is_decimal { &text.replacen(',', ".", 1) } else { text };
    text.parse().ok().filter(|it: &f64| (*it as f32).is_finite())
}

/// The names in a `field`, which has several if it is a list, or if it `is_split`.
pub(super) fn names(field: Option<Value>, is_split: bool) -> Result<Vec<String>, &'static str> {
    let name = |value: Value| {
        let flag = value.as_bool().map(|it| it.to_string());
        let text = flag
            .or_else(|| text_of(value))
            .ok_or("its label is neither a name nor a number; correct it")?;
        let mut text = NormalizedString::from(text.trim());
        let text = text.nfc().get();
        // A column of whole numbers that once had a gap is saved as 1.0, 2.0.
        let whole = text.strip_suffix(".0").filter(|it| it.parse::<i64>().is_ok());
        Ok::<_, &'static str>(whole.unwrap_or(text).to_owned())
    };
    let missing = "it has no label; give it one, or take the row out";
    let mut all = match field.ok_or(missing)? {
        Value::Array(list) => list.into_iter().map(name).collect::<Result<_, _>>()?,
        Value::String(text) if is_split && !text.trim().is_empty() => {
            let parts = text.trim().trim_matches(['[', ']']).split(SEPARATORS);
            parts
                .map(|it| name(it.trim().trim_matches(['"', '\'']).into()))
                .collect::<Result<_, _>>()?
        }
        one => vec![Some(name(one)?).filter(|it| !it.is_empty()).ok_or(missing)?],
    };
    all.retain(|it: &String| !it.is_empty());
    match all.iter().all(|it| it.len() <= NAME_BYTES) {
        true => Ok(all),
        false => Err("its label is longer than 200 bytes; is that the right column?"),
    }
}

/// What the labels so far have been like.
#[derive(Default)]
pub(super) struct Labels {
    /// The number of each name, in the order of their coming.
    numbers: HashMap<String, u32>,
    /// Once the rows to train on have been read: how many names they have, and the first line of each later name.
    trained: Option<usize>,
    later: Vec<u64>,
    rows: usize,
    has_lists: bool,
    has_fractions: bool,
    /// The first line whose label is not one number.
    first_word: Option<u64>,
    /// The mean of those that are, and the sum of their squared distances from it.
    mean: f64,
    spread: f64,
}

/// A model's last layer, and what the labels mean to it.
pub(super) struct Head {
    pub(super) goal: Goal,
    /// Those of its outputs.
    pub(super) names: Vec<String>,
    pub(super) is_new: bool,
    /// The output of each label's number, if it has one.
    pub(super) outputs: Vec<Option<usize>>,
    /// A number is learnt less this mean, and over this deviation.
    pub(super) mean: f64,
    pub(super) deviation: f64,
}

impl Labels {
    /// The labels that follow are of a table that is held out.
    pub(super) fn close(&mut self) {
        self.trained = Some(self.numbers.len());
    }

    /// Gives the numbers of a `field`'s names, and its value as a number.
    pub(super) fn add(
        &mut self,
        field: Option<Value>,
        line: u64,
        goal: Option<Goal>,
    ) -> Result<(Vec<u32>, f32), &'static str> {
        let is_list = field.as_ref().is_some_and(Value::is_array);
        let names = names(field, goal == Some(Goal::MultiLabel))?;
        if names.len() != 1 && matches!(goal, Some(Goal::Classify | Goal::Regress)) {
            return Err(
                "it does not have exactly one label; correct it, or choose --task multi-label",
            );
        }
        let value = names.first().filter(|_| !is_list).and_then(|it| number(it));
        self.rows += usize::from(self.trained.is_none());
        self.has_lists |= is_list;
        match value {
            Some(_) if self.trained.is_some() => {}
            Some(value) => {
                let distance = value - self.mean;
                self.mean += distance / self.rows as f64;
                self.spread += distance * (value - self.mean);
                self.has_fractions |= value.fract() != 0.0 && !names[0].contains(',');
            }
            None if goal == Some(Goal::Regress) => {
                return Err("its label is not a number; correct it");
            }
            None => _ = self.first_word.get_or_insert(line),
        }
        let number = |name: String| {
            let next = self.numbers.len() as u32;
            if self.numbers.len() > MOST_CLASSES {
                self.numbers.get(&name).copied().unwrap_or(0)
            } else {
                *self.numbers.entry(name).or_insert(next)
            }
        };
        let numbers = names.into_iter().map(number).collect();
        self.later.resize(self.trained.map_or(0, |known| self.numbers.len() - known), line);
        Ok((numbers, value.unwrap_or(0.0) as f32))
    }

    /// A name that reads as several, or as a number with a comma.
    fn doubtful(&self) -> Option<&String> {
        let is_known =
            |part: &str| self.numbers.contains_key(part.trim()) || number(part.trim()).is_some();
        let is_doubtful = |name: &&String| {
            name.starts_with("['")
                || name.starts_with("[\"")
                || name.contains(SEPARATORS) && name.split(SEPARATORS).all(is_known)
        };
        self.numbers.keys().filter(is_doubtful).min()
    }

    /// Two names that are likely one, typed in two ways.
    fn twins(&self) -> Option<[&String; 2]> {
        let plain = |name: &str| {
            NormalizedString::from(name.trim_end_matches('.')).nfkc().get().to_lowercase()
        };
        let mut all = Vec::from_iter(self.numbers.keys().map(|name| (plain(name), name)));
        all.sort();
        all.windows(2).find(|it| it[0].0 == it[1].0).map(|it| [it[0].1, it[1].1])
    }

    fn goal(&self) -> Result<Goal, String> {
        if let Some([a, b]) = self.twins().map(|both| both.map(|it| it.escape_debug())) {
            return Err(format!(
                "its labels `{a}` and `{b}` look like one; spell them alike, or keep both by naming the --task"
            ));
        }
        match self.doubtful() {
            _ if self.has_lists => Ok(Goal::MultiLabel),
            Some(name) => Err(format!(
                "the label `{}` could be one class, several or a number; say which with --task classify, multi-label or regress",
                name.escape_debug()
            )),
            None if self.has_fractions => self.first_word.map_or(Ok(Goal::Regress), |line| {
                Err(format!(
                    "it has numbers to predict, but the label of line {line} is not one; correct it, or choose --task classify"
                ))
            }),
            None if self.numbers.len() > (self.rows / 2).max(20) => Err(format!(
                "its {} rows have {} different labels; name the right column, or choose --task classify or regress",
                self.rows,
                self.numbers.len()
            )),
            None => Ok(Goal::Classify),
        }
    }

    /// The head for them. A model that has `own` labels keeps its head if those are all that it needs.
    pub(super) fn head(
        &self,
        goal: Option<Goal>,
        own: Option<(Goal, Vec<String>)>,
    ) -> Result<Head, String> {
        let known = self.trained.unwrap_or(usize::MAX);
        let names = self.numbers.iter().filter(|it| (*it.1 as usize) < known);
        let mut names = Vec::from_iter(names.map(|it| it.0.clone()));
        let is_score = own.as_ref().is_some_and(|it| it.0 != Goal::Regress && it.1.len() == 1);
        let is_binary = goal.is_none() && is_score && names.iter().all(|it| it == "0" || it == "1");
        let goal = if is_binary { Goal::MultiLabel } else { goal.map_or_else(|| self.goal(), Ok)? };
        let deviation =
            Some((self.spread / self.rows as f64).sqrt()).filter(|it| *it > 0.0).unwrap_or(1.0);
        let mut head = Head {
            goal,
            names: vec!["score".into()],
            is_new: true,
            outputs: Vec::new(),
            mean: self.mean,
            deviation,
        };
        if goal == Goal::Regress {
            return Ok(head);
        }
        if names.len() > MOST_CLASSES {
            return Err("it has more than 10,000 different labels; name the right column, or choose --task regress".into());
        }
        names.sort_by(|a, b| (a.parse::<i64>().ok(), a).cmp(&(b.parse().ok(), b)));
        let kept = own.filter(|(kind, own)| {
            is_binary || *kind == goal && names.iter().all(|it| own.contains(it))
        });
        (head.is_new, head.names) = (kept.is_none(), kept.map_or(names, |it| it.1));
        if head.names.len() < if goal == Goal::Classify { 2 } else { 1 } {
            return Err("all its rows have the same label; give rows of at least two".into());
        }
        let positions = HashMap::<_, _>::from_iter(head.names.iter().zip(0..));
        head.outputs = vec![None; self.numbers.len()];
        for (name, &number) in &self.numbers {
            head.outputs[number as usize] =
                if is_binary { (name == "1").then_some(0) } else { positions.get(name).copied() };
        }
        let mut later = self.later.iter().zip(head.outputs.iter().skip(known));
        if let Some((line, _)) = later.find(|it| it.1.is_none() && !is_binary) {
            return Err(format!(
                "no row has the label of line {line} of the held-out table; correct that, or add rows of it"
            ));
        }
        Ok(head)
    }
}
