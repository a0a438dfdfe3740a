//! One repository's part of the cache, laid out as `huggingface_hub` does it.
//!
//! ```text
//! models--OWNER--REPO/refs/REVISION            the commit that a branch or a tag was last seen at
//! models--OWNER--REPO/snapshots/COMMIT/PATH    a link to a blob
//! models--OWNER--REPO/blobs/ETAG               a file's contents, with `.incomplete` until they are whole
//! models--OWNER--REPO/.no_exist/COMMIT/PATH    an empty mark of a file that the commit lacks
//! .locks/models--OWNER--REPO/ETAG.lock         locked by whoever writes that blob
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serigraph::onnx::internal::AtomicFile;

use super::reference::is_word;
use super::{Fault, Reference, Settings};

/// What tells backup tools to pass over a folder.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

pub(super) struct Store<'a> {
    settings: &'a Settings,
    folder: PathBuf,
    locks: PathBuf,
}

pub(super) fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Fault {
    move |error| Fault::Cache { path: path.into(), error }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

impl<'a> Store<'a> {
    pub(super) fn new(settings: &'a Settings, repository: &Reference) -> Self {
        let name = format!("models--{}", repository.repository.replace('/', "--"));
        let (folder, locks) =
            (settings.cache.join(&name), settings.cache.join(".locks").join(name));
        Self { settings, folder, locks }
    }

    /// The commit that the revision of `file` was last known to mean.
    pub(super) fn commit(&self, file: &Reference) -> Option<String> {
        if file.is_pinned() {
            return Some(file.revision.clone());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(&file.revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_word(commit))
    }

    /// A cache that cannot be written still serves what it has.
    pub(super) fn set_commit(&self, file: &Reference, commit: &str) {
        if file.revision != commit && self.commit(file).as_deref() != Some(commit) {
            let _ = AtomicFile::write(
                &self.folder.join("refs").join(&file.revision),
                commit.as_bytes(),
            );
        }
    }

    pub(super) fn snapshot(&self, commit: &str, file: &Reference) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(&file.path)
    }

    fn absence(&self, commit: &str, file: &Reference) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(&file.path)
    }

    pub(super) fn is_absent(&self, commit: &str, file: &Reference) -> bool {
        self.absence(commit, file).is_file()
    }

    pub(super) fn set_absent(&self, commit: &str, file: &Reference) {
        let mark = self.absence(commit, file);
        let _ = make_parent(&mark).and_then(|()| File::create(mark));
    }

    /// The place for the contents `etag`, in a folder that exists.
    pub(super) fn blob(&self, etag: &str) -> Result<PathBuf, Fault> {
        let (blob, tag) = (self.folder.join("blobs"), self.settings.cache.join("CACHEDIR.TAG"));
        for folder in [&blob, &self.folder.join("snapshots")] {
            fs::create_dir_all(folder).map_err(cannot_write(folder))?;
        }
        if !tag.exists() {
            let _ = fs::write(tag, CACHE_TAG);
        }
        Ok(blob.join(etag))
    }

    /// Waits until no other process is writing the blob `etag`, and keeps them out for as long as the
    /// file is open. A file system that has no locks gives `None`.
    pub(super) fn lock(&self, etag: &str) -> Result<Option<File>, Fault> {
        let path = self.locks.join(format!("{etag}.lock"));
        let open = || {
            make_parent(&path)?;
            // Another user's can be locked without the right to write it.
            let own = File::options().append(true).create(true).open(&path);
            own.or_else(|error| File::open(&path).or(Err(error)))
        };
        loop {
            let file = open().map_err(cannot_write(&path))?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::Error(_)) => return Ok(None),
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process that is downloading the same file");
                    file.lock().map_err(cannot_write(&path))?;
                }
            }
            // Some clients remove the file as they let go, and a lock on that one keeps nobody out.
            if has_name(&file) {
                return Ok(Some(file));
            }
        }
    }

    /// Makes `blob` the `file` of `commit`.
    pub(super) fn link(&self, blob: &Path, commit: &str, file: &Reference) -> Result<(), Fault> {
        let place = self.snapshot(commit, file);
        // The link is relative, so that the cache can be moved.
        let up = "../".repeat(file.path.split('/').count() + 1);
        let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
        make_parent(&place).map_err(cannot_write(&place))?;
        let is_linked = || fs::read_link(&place).is_ok_and(|old| old == target);
        if self.settings.links && !is_linked() {
            let _ = fs::remove_file(&place);
            let _ = symlink(&target, &place);
        }
        if is_linked() {
            return Ok(());
        }
        // Other commits may have links to the blob, so it stays where a second name can be had.
        let _ = fs::remove_file(&place);
        let copy = || {
            let staged = AtomicFile::new(&place)?;
            io::copy(&mut File::open(blob)?, &mut staged.file())?;
            staged.close()?()
        };
        let named = blob.canonicalize().and_then(|real| fs::hard_link(real, &place));
        named.or_else(|_| copy()).map_err(cannot_write(&place))
    }
}

#[cfg(unix)]
fn has_name(file: &File) -> bool {
    file.metadata().map_or(true, |about| std::os::unix::fs::MetadataExt::nlink(&about) > 0)
}

#[cfg(not(unix))]
fn has_name(_: &File) -> bool {
    true
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
