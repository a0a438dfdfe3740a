//! What need not be made again: executables, the cache, and the weights that have been packed.

pub mod cache;
pub mod checksum;
pub(crate) mod container;
pub mod executable;
pub(crate) mod packed;
pub(crate) mod replaced;

use std::path::PathBuf;

use serigraph_onnx::Model;

use self::cache::{Cache, cache_folder};
use self::executable::{Executable, Precompiled};
use crate::config::Config;

/// Where a session looks for programs and packed weights before it makes them.
#[derive(Default)]
pub struct Stores {
    /// What it can use of the executable that it was loaded from.
    pub(crate) precompiled: Option<Precompiled>,
    pub(crate) cache: Option<Cache>,
}

/// Where a model came from.
pub enum Origin {
    /// In words.
    Model(String),
    Executable(Box<Executable>),
}

impl Stores {
    /// `default_cache` is used unless the options or the environment say otherwise.
    pub fn new(
        model: &Model,
        origin: Origin,
        default_cache: Option<PathBuf>,
        config: &Config,
    ) -> Self {
        let (label, precompiled) = match origin {
            Origin::Model(label) => (label, None),
            Origin::Executable(it) => (it.file().into(), Some(it.into_precompiled(config))),
        };
        let folder = cache_folder(&config.options, &config.environment, default_cache);
        let cache = folder
            .map(|folder| Cache::new(folder, &config.options, &*config.backend, model, label));
        Self { precompiled, cache }
    }
}
