//! One engine flag, and where it came from.

use std::fmt;

/// What gave a flag its value. It displays as the option's or the variable's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FlagSource {
    /// Every session starts with it.
    Default,
    /// It follows from the session option with this key.
    Derived(&'static str),
    /// It is an entry of `engineOptions`.
    EngineOptions,
    /// It is an entry of the `POPLAR_ENGINE_OPTIONS` object.
    Override,
}

impl fmt::Display for FlagSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Derived(option) => option,
            Self::EngineOptions => "engineOptions",
            Self::Override => "POPLAR_ENGINE_OPTIONS",
        })
    }
}

/// One engine flag.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flag {
    pub(crate) key: String,
    pub(crate) value: String,
    pub(crate) source: FlagSource,
}

impl Flag {
    /// Its name, such as `target.syncMethod`.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Its value, exactly as it was given.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// What gave it that value.
    pub fn source(&self) -> FlagSource {
        self.source
    }
}
