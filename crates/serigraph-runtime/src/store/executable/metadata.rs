//! What an executable says of itself, as JSON. Keys may be added, but none may change or go.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serigraph_core::{Target, TensorId, TensorInfo};

use crate::config::Config;

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A hash of the sources that this was built from.
pub const BUILD: &str = env!("SERIGRAPH_BUILD");

/// The release that wrote `metadata`, whatever else it holds.
pub(super) fn release(metadata: &[u8]) -> Option<String> {
    let metadata: serde_json::Value = serde_json::from_slice(metadata).ok()?;
    Some(metadata.get("release")?.as_str()?.into())
}

/// What programs are compiled by and for, beside the options.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Maker {
    pub(super) release: String,
    #[serde(default)]
    pub(super) build: String,
    pub(super) backend: String,
    pub(super) backend_version: String,
    pub(super) target: Target,
    pub(super) engine_flags: BTreeMap<String, String>,
}

impl Maker {
    pub(super) fn of(config: &Config) -> Self {
        Self {
            release: RELEASE.into(),
            build: BUILD.into(),
            backend: config.backend.name().into(),
            backend_version: config.backend.version().into(),
            target: config.device.target().clone(),
            engine_flags: config
                .engine
                .flags()
                .map(|f| (f.key().into(), f.value().into()))
                .collect(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Metadata {
    #[serde(flatten)]
    pub(super) maker: Maker,
    pub(super) inputs: Vec<Described>,
    pub(super) outputs: Vec<Described>,
    /// The name of each section of external data, in order.
    pub(super) data_files: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Described {
    name: String,
    #[serde(rename = "type")]
    dtype: String,
    shape: Vec<usize>,
}

impl Described {
    pub(super) fn new((name, info): (&TensorId, &TensorInfo)) -> Self {
        Self { name: name.to_string(), dtype: info.dtype().to_string(), shape: info.shape().into() }
    }

    pub(super) fn parse(self) -> Option<(TensorId, TensorInfo)> {
        Some((self.name.into(), TensorInfo::new(self.dtype.parse().ok()?, self.shape).ok()?))
    }
}
