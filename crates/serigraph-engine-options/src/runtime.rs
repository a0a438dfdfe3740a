//! The flags that Serigraph's runtime reads, with their types.

use std::collections::BTreeMap;

use crate::{EngineOptionsError, Flag};

pub(crate) const DETERMINISTIC_WORKERS: &str = "target.deterministicWorkers";
pub(crate) const ENABLE_PREFETCH: &str = "exchange.enablePrefetch";
pub(crate) const FIRST_REPLICA: &str = "target.firstRuntimeReplica";
pub(crate) const REPLICA_COUNT: &str = "target.numberRuntimeReplica";
const SYNC_METHOD: &str = "target.syncMethod";
const MAX_COMPILATION_THREADS: &str = "opt.maxCompilationThreads";

const READ: [&str; 6] = [
    ENABLE_PREFETCH,
    DETERMINISTIC_WORKERS,
    SYNC_METHOD,
    MAX_COMPILATION_THREADS,
    FIRST_REPLICA,
    REPLICA_COUNT,
];

impl Flag {
    /// Whether Serigraph's runtime reads it.
    pub fn is_read(&self) -> bool {
        READ.contains(&self.key())
    }
}

/// How idle worker threads wait for work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SyncMethod {
    /// The runtime chooses.
    #[default]
    Default,
    /// They spin.
    Polling,
    /// They spin for a while, and then sleep.
    Hybrid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RuntimeFlags {
    pub(crate) prefetch: bool,
    pub(crate) deterministic_workers: bool,
    pub(crate) sync_method: SyncMethod,
    pub(crate) max_compilation_threads: usize,
    pub(crate) first_replica: Option<u32>,
    pub(crate) replica_count: Option<u32>,
}

impl RuntimeFlags {
    pub(crate) fn read(flags: &BTreeMap<String, Flag>) -> Result<Self, EngineOptionsError> {
        let workers = |word: &str| if word == "portable" { Some(true) } else { word.parse().ok() };
        let method = |word: &str| match word {
            "default" => Some(SyncMethod::Default),
            "polling" => Some(SyncMethod::Polling),
            "hybrid" => Some(SyncMethod::Hybrid),
            _ => None,
        };
        let replicas =
            |key| read(flags, key, "a whole number", |digits| digits.parse().ok().map(Some));
        Ok(Self {
            first_replica: replicas(FIRST_REPLICA)?,
            replica_count: replicas(REPLICA_COUNT)?,
            prefetch: read(flags, ENABLE_PREFETCH, "true or false", |word| word.parse().ok())?,
            deterministic_workers: read(
                flags,
                DETERMINISTIC_WORKERS,
                "true, false or portable",
                workers,
            )?,
            sync_method: read(flags, SYNC_METHOD, "default, polling or hybrid", method)?,
            max_compilation_threads: read(
                flags,
                MAX_COMPILATION_THREADS,
                "a whole number of threads, or 0 for no limit",
                |digits| digits.parse().ok(),
            )?,
        })
    }
}

/// A flag's value, in any case: Python's `str(True)` has a capital.
fn word(flag: &Flag) -> String {
    flag.value.trim().to_ascii_lowercase()
}

fn read<T: Default>(
    flags: &BTreeMap<String, Flag>,
    key: &'static str,
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
) -> Result<T, EngineOptionsError> {
    let Some(flag) = flags.get(key) else { return Ok(T::default()) };
    parse(&word(flag)).ok_or_else(|| EngineOptionsError::BadValue {
        key,
        value: flag.value.clone(),
        expected,
        set_by: flag.source,
    })
}
