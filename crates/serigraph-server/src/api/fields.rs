//! The parameters of a request. Each is taken by name, and any that is left over is refused.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::refusal::Refusal;

/// No API has more in one object.
const MOST_FIELDS: usize = 64;

/// A JSON object whose values are not yet parsed, so that it takes no more memory than its text.
pub(super) struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if self.0.len() == MOST_FIELDS || self.0.iter().any(|own| own.0 == name) {
                return Err(de::Error::custom("it has too many keys, or one twice"));
            }
            // Clients send null for what is not set.
            self.0.extend((value.get() != "null").then_some((name, value)));
        }
        Ok(self)
    }
}

/// `value`, which is the parameter `name` and should be what `wanted` says.
pub(super) fn parse<'a, T: Deserialize<'a>>(
    name: &str,
    value: &'a RawValue,
    wanted: &str,
) -> Result<T, Refusal> {
    serde_json::from_str(value.get())
        .map_err(|_| Refusal::parameter(name, format!("must be {wanted}")))
}

/// The items of `value` if it is a list, of which there must be from 1 to `most`, or else itself.
pub(super) fn items<'a>(
    name: &str,
    value: &'a RawValue,
    most: usize,
) -> Result<Vec<&'a RawValue>, Refusal> {
    match serde_json::from_str::<Vec<IgnoredAny>>(value.get()).map(|all| all.len()) {
        Ok(0) => Err(Refusal::parameter(name, "is empty")),
        Ok(count) if count > most => Err(Refusal::too_large(format!(
            "`{name}` has {count} items, and the most is {most}; send fewer at a time"
        ))),
        Ok(_) => parse(name, value, "a list"),
        Err(_) => Ok(vec![value]),
    }
}

impl<'a> Fields<'a> {
    pub(super) fn new(body: &'a [u8]) -> Result<Self, Refusal> {
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
            .map_err(|error| Refusal::invalid(format!("the body is not a JSON object: {error}")))
    }

    pub(super) fn raw(&mut self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().position(|own| own.0 == name).map(|at| self.0.remove(at).1)
    }

    pub(super) fn required(&mut self, name: &str) -> Result<&'a RawValue, Refusal> {
        self.raw(name).ok_or_else(|| Refusal::parameter(name, "is missing"))
    }

    pub(super) fn take<T: Deserialize<'a>>(
        &mut self,
        name: &str,
        wanted: &str,
    ) -> Result<Option<T>, Refusal> {
        self.raw(name).map(|value| parse(name, value, wanted)).transpose()
    }

    pub(super) fn text(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        self.take(name, "a string")
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<Option<bool>, Refusal> {
        self.take(name, "true or false")
    }

    pub(super) fn count(&mut self, name: &str) -> Result<Option<usize>, Refusal> {
        let count: Option<std::num::NonZeroUsize> = self.take(name, "a whole number, 1 or more")?;
        Ok(count.map(usize::from))
    }

    /// One string, or a list of at `most` so many.
    pub(super) fn texts(&mut self, name: &str, most: usize) -> Result<Vec<String>, Refusal> {
        let wanted = "a string or a list of strings, not of tokens";
        items(name, self.required(name)?, most)?
            .into_iter()
            .map(|it| parse(name, it, wanted))
            .collect()
    }

    /// Drops parameters that say nothing about the answer.
    pub(super) fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|(name, _)| !names.contains(&name.as_str()));
    }

    /// Refuses each parameter that is left, unless it is `idle`: has one of the values, as JSON, at which
    /// it asks for nothing.
    pub(super) fn finish(self, idle: &[(&str, &str)]) -> Result<(), Refusal> {
        let read = |text: &str| serde_json::from_str::<Value>(text).ok();
        for (name, value) in self.0 {
            let given = Some(value.get()).filter(|it| it.len() < 100).and_then(read);
            let is_same = |own: Value| {
                given
                    .as_ref()
                    .is_some_and(|it| *it == own || it.is_number() && it.as_f64() == own.as_f64())
            };
            let mut allowed = idle.iter().filter(|own| own.0 == name).map(|own| own.1);
            if !allowed.clone().filter_map(read).any(is_same) {
                let fault = allowed.next().map(|only| format!("can only be {only} here"));
                return Err(Refusal::parameter(
                    &name,
                    fault.unwrap_or("is not supported; leave it out".into()),
                ));
            }
        }
        Ok(())
    }
}
