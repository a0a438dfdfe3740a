//! The cache's files: which are its own, and which go when it is full.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::ABOUT;
use super::private::{PASSING, restrict};
use crate::Error;
use crate::store::container::Container;

/// The hexadecimal digits of a key.
pub(super) const KEY_DIGITS: usize = 32;

const SUFFIX: &str = "serigraph-";

/// What a file of the cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// Packed weights.
    Weights,
    /// The programs for one set of input shapes.
    Programs,
}

impl EntryKind {
    /// A word for it, which also ends its file's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Programs => "programs",
        }
    }

    /// The kind of the file `MODEL-KEY.serigraph-KIND`. No other file is the cache's.
    fn of(file_name: &str) -> Option<Self> {
        let (model, rest) = file_name.split_once('-')?;
        let (key, kind) = rest.split_once('.')?;
        let is_key = |key: &str| {
            key.len() == KEY_DIGITS && key.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let kind = kind.strip_prefix(SUFFIX).filter(|_| is_key(model) && is_key(key))?;
        [Self::Weights, Self::Programs].into_iter().find(|own| own.name() == kind)
    }

    pub(super) fn file_name(self, model: &str, key: &str) -> String {
        format!("{model}-{key}.{SUFFIX}{}", self.name())
    }
}

/// A file of the cache.
#[derive(Clone, Debug)]
pub struct CacheEntry {
    /// Where it is.
    pub path: PathBuf,
    /// What it holds.
    pub kind: EntryKind,
    /// Its size.
    pub bytes: u64,
    /// When it was last written or used.
    pub used: SystemTime,
}

impl CacheEntry {
    /// What it was made for, in words, unless it is damaged.
    pub fn about(&self) -> Option<String> {
        let container =
            Container::skim(&serigraph_onnx::internal::map_file(&self.path).ok()?).ok()?;
        Some(String::from_utf8_lossy(&container.text(ABOUT).ok()?).into())
    }

    fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            // Another process was first.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

/// The folder of a cache, which may hold other files too.
#[derive(Clone, Debug)]
pub struct CacheFolder(pub PathBuf);

impl CacheFolder {
    /// Its entries, the most recently used first.
    pub fn entries(&self) -> Result<Vec<CacheEntry>, Error> {
        self.list().map_err(|error| Error::Cache { path: self.0.clone(), error })
    }

    /// Removes its entries, and returns them. Sessions that are using one keep its contents.
    pub fn clear(&self) -> Result<Vec<CacheEntry>, Error> {
        let entries = self.entries()?;
        for entry in &entries {
            entry.remove().map_err(|error| Error::Cache { path: entry.path.clone(), error })?;
        }
        Ok(entries)
    }

    /// Takes from other users the entries that they can read, and the folder too unless it holds
    /// anything else.
    pub(super) fn make_private(&self) {
        let Ok(files) = fs::read_dir(&self.0) else { return };
        let mut is_own = true;
        for file in files.flatten() {
            let name = file.file_name().into_string().unwrap_or_default();
            match EntryKind::of(&name) {
                Some(_) if file.file_type().is_ok_and(|it| it.is_file()) => restrict(&file.path()),
                _ => is_own &= name.starts_with(PASSING),
            }
        }
        if is_own {
            restrict(&self.0);
        }
    }

    /// The entries whose names begin with `prefix`, in no order.
    pub(super) fn starting(&self, prefix: &str) -> io::Result<Vec<CacheEntry>> {
        let files = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?,
        };
        let entry = |file: fs::DirEntry| {
            let kind = EntryKind::of(file.file_name().to_str().filter(|n| n.starts_with(prefix))?)?;
            let found = file.metadata().ok().filter(fs::Metadata::is_file)?;
            let (path, bytes) = (file.path(), found.len());
            Some(CacheEntry { path, kind, bytes, used: found.modified().ok()? })
        };
        Ok(files.flatten().filter_map(entry).collect())
    }

    fn list(&self) -> io::Result<Vec<CacheEntry>> {
        let mut entries = self.starting("")?;
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        Ok(entries)
    }

    /// Removes the least recently used entries, until the rest fit `limit`.
    pub(super) fn trim(&self, limit: u64) -> io::Result<()> {
        let mut total = 0u64;
        let is_over = |entry: &&CacheEntry| {
            total = total.saturating_add(entry.bytes);
            total > limit
        };
        self.list()?.iter().filter(is_over).try_for_each(CacheEntry::remove)
    }
}

/// Marks a file as used. A read-only cache cannot be marked, and serves all the same.
pub(super) fn touch(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}
