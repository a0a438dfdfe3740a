//! The one place where the process's environment is read.

use std::collections::BTreeMap;
use std::env::{self, VarError};

use serigraph_core::{Capabilities, DeviceType};

use crate::DeviceError;

const IPU_MODEL: &str = "POPLAR_IPUMODEL";
const COMPILE_ONLY: &str = "IPU_COMPILE_ONLY";
const POPART_CACHE_DIR: &str = "POPART_CACHE_DIR";
const POPXL_CACHE_DIR: &str = "POPXL_CACHE_DIR";
const ENGINE_OPTIONS: &str = "POPLAR_ENGINE_OPTIONS";
const INSTRUCTIONS: &str = "SERIGRAPH_INSTRUCTIONS";
const NAMES: [&str; 6] =
    [IPU_MODEL, COMPILE_ONLY, POPART_CACHE_DIR, POPXL_CACHE_DIR, ENGINE_OPTIONS, INSTRUCTIONS];

/// The values of `SERIGRAPH_INSTRUCTIONS`, and what each allows.
const INSTRUCTION_SETS: [(&str, Capabilities); 7] = {
    use Capabilities as Set;
    [
        ("portable", Set::empty()),
        ("avx2", Set::AVX2),
        ("avx-vnni", Set::AVX2.union(Set::BYTE_DOTS)),
        ("avx512", Set::AVX2.union(Set::AVX512)),
        ("avx512-vnni", Set::AVX2.union(Set::AVX512).union(Set::BYTE_DOTS)),
        ("neon", Set::NEON),
        ("neon-dot", Set::NEON.union(Set::BYTE_DOTS)),
    ]
};

/// A snapshot of the environment variables that Serigraph obeys. The default has none set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment {
    values: BTreeMap<&'static str, String>,
}

impl Environment {
    /// Reads the process's environment. A value that is not Unicode is left out, with a warning.
    pub fn from_process() -> Self {
        Self::from_pairs(NAMES.into_iter().filter_map(|name| match env::var(name) {
            Ok(value) => Some((name, value)),
            Err(VarError::NotPresent) => None,
            Err(VarError::NotUnicode(_)) => {
                tracing::warn!("{name} is ignored because it is not Unicode; set it in UTF-8");
                None
            }
        }))
    }

    /// An environment of these names and values. Names that mean nothing here are dropped.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<String>)>,
    ) -> Self {
        let known = pairs.into_iter().filter_map(|(name, value)| {
            Some((NAMES.into_iter().find(|&known| known == name.as_ref())?, value.into()))
        });
        Self { values: known.collect() }
    }

    /// The device type that `POPLAR_IPUMODEL`, or failing that `IPU_COMPILE_ONLY`, selects. A
    /// switch is on for exactly `1`, `true`, `True` and `TRUE`.
    pub fn device_type(&self) -> Option<DeviceType> {
        [(IPU_MODEL, DeviceType::IpuModel), (COMPILE_ONLY, DeviceType::OfflineIpu)]
            .into_iter()
            .find(|(name, _)| matches!(self.get(name), Some("1" | "true" | "True" | "TRUE")))
            .map(|(_, device_type)| device_type)
    }

    /// `POPART_CACHE_DIR`, if it is set, even to nothing.
    pub fn popart_cache_dir(&self) -> Option<&str> {
        self.get(POPART_CACHE_DIR)
    }

    /// `POPXL_CACHE_DIR`, if it is set, even to nothing.
    pub fn popxl_cache_dir(&self) -> Option<&str> {
        self.get(POPXL_CACHE_DIR)
    }

    /// `POPLAR_ENGINE_OPTIONS`, unparsed.
    pub fn poplar_engine_options(&self) -> Option<&str> {
        self.get(ENGINE_OPTIONS)
    }

    /// The instructions that `SERIGRAPH_INSTRUCTIONS` lets the host's processor use: all, if it is
    /// unset or empty.
    pub fn instructions(&self) -> Result<Capabilities, DeviceError> {
        let Some(given) = self.get(INSTRUCTIONS).map(str::trim).filter(|given| !given.is_empty())
        else {
            return Ok(Capabilities::all());
        };
        let known = INSTRUCTION_SETS.iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
        known.map(|&(_, set)| set).ok_or_else(|| DeviceError::UnknownInstructions {
            given: given.into(),
            known: INSTRUCTION_SETS.map(|(name, _)| name).join(", "),
        })
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }
}
