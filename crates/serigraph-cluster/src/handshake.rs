//! Ranks confirm that they are about to do the same.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serigraph_core::TensorInfo;
use serigraph_onnx::Model;
use serigraph_runtime::config::Config;
use serigraph_runtime::store::checksum::checksums;
use serigraph_runtime::store::executable::{BUILD, RELEASE, key};
use serigraph_runtime::words::printable;
use serigraph_runtime::{ClusterError, Error};

use super::Ranks;

/// What must agree, by a name that can start a sentence.
type Facts = BTreeMap<String, String>;

/// The options that say where a rank lies and where it keeps files. The engine flags are compared
/// as they are derived.
const OWN_OPTIONS: [&str; 6] = [
    "globalReplicaOffset",
    "engineOptions",
    "enableEngineCaching",
    "cachePath",
    "cacheLimit",
    "logDir",
];
const OWN_FLAG: &str = "target.firstRuntimeReplica";

/// The differences that an error spells out.
const MOST_LISTED: usize = 6;

impl Ranks {
    /// Refuses, on every rank, unless all have the same `facts`: pairs of a name and a value.
    pub fn confirm(&self, facts: impl IntoIterator<Item = (String, String)>) -> Result<(), Error> {
        if self.transport.is_none() {
            return Ok(());
        }
        let own = key(&Facts::from_iter(facts));
        let hashes = self.trade(blake3::hash(&own).as_bytes())?;
        let Some(rank) = hashes.iter().position(|hash| *hash != hashes[0]) else { return Ok(()) };
        let all = self.share(&own)?;
        let [first, other] = [0, rank].map(|at| postcard::from_bytes(&all[at]).unwrap_or_default());
        Err(ClusterError::Mismatch { rank, differences: differences(&first, &other) }.into())
    }

    /// Confirms the build, the model's files, the options and the engine flags.
    pub fn confirm_config(&self, model: &Model, config: &Config) -> Result<(), Error> {
        if self.transport.is_none() {
            return Ok(());
        }
        let sums = checksums(model.source().files()).map_err(ClusterError::Unreadable)?;
        let bytes: usize = model.source().files().map(|file| file.len()).sum();
        let device_type = config.device.target().device_type();
        let general = [
            ("the build of Serigraph", format!("{RELEASE} ({BUILD})")),
            ("the model", format!("{bytes} bytes that hash to {}", digest(&sums))),
            ("the type of device", device_type.to_string()),
        ];
        self.confirm(general.map(|(name, value)| (name.into(), value)))?;
        let options = config.options.list(device_type, &|_| None).into_iter();
        let options = options.filter(|it| it.is_set && !OWN_OPTIONS.contains(&it.key.as_str()));
        self.confirm(options.map(|it| (format!("the option `{}`", it.key), it.value.to_string())))?;
        let flags = config.engine.flags().filter(|flag| flag.key() != OWN_FLAG);
        self.confirm(flags.map(|it| (format!("the engine flag `{}`", it.key()), it.value().into())))
    }
}

/// A value that is too long to show, as a fact.
pub fn digest(value: &impl Serialize) -> String {
    blake3::hash(&key(value)).to_hex()[..32].into()
}

/// The type and shape of each tensor of one `kind`, such as "input".
pub fn tensor_facts<'a>(
    kind: &'a str,
    tensors: impl Iterator<Item = (&'a str, &'a TensorInfo)>,
) -> impl Iterator<Item = (String, String)> {
    tensors.map(move |(name, info)| (format!("{kind} `{name}`"), info.to_string()))
}

fn differences(first: &Facts, other: &Facts) -> Vec<String> {
    let names = BTreeSet::from_iter(first.keys().chain(other.keys()));
    let differing = names.into_iter().filter(|&name| first.get(name) != other.get(name));
    let describe = |name: &String| {
        let [wanted, given] = [first, other].map(|it| it.get(name).map_or("unset", String::as_str));
        printable(&format!("{name} is {given}, where rank 0 has {wanted}"))
    };
    let mut all = Vec::from_iter(differing.map(describe));
    if all.len() > MOST_LISTED {
        let rest = all.split_off(MOST_LISTED);
        all.push(format!("and {} more", rest.len()));
    }
    all
}
