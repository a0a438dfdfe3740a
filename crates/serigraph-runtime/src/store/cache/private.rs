//! Keeps the cache from other users, since its entries hold the weights of private models.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use serigraph_onnx::internal::AtomicFile;

/// How the name of a folder that an entry passes through begins.
pub(super) const PASSING: &str = ".tmp-";

/// An entry that is being written. It has no name yet.
pub(super) struct PrivateDraft {
    draft: AtomicFile,
    /// Some file systems can only name a draft by copying it to a file with the usual permissions.
    /// So it gets its first name here, in a folder that nobody else can enter.
    passing: PathBuf,
    path: PathBuf,
}

impl PrivateDraft {
    pub(super) fn new(folder: &Path, name: &str) -> io::Result<Self> {
        private_folders().recursive(true).create(folder)?;
        let passing = folder.join(format!("{PASSING}{:016x}", RandomState::new().hash_one(name)));
        let draft = AtomicFile::new(&passing.join("entry"))?;
        Ok(Self { draft, passing, path: folder.join(name) })
    }

    pub(super) fn file(&self) -> &File {
        self.draft.file()
    }

    /// Puts it in place.
    pub(super) fn publish(self) -> io::Result<()> {
        let Self { draft, passing, path } = self;
        private_folders().create(&passing)?;
        let entry = passing.join("entry");
        let outcome = draft.close().and_then(|rename| rename()).and_then(|()| {
            restrict(&entry);
            fs::rename(&entry, path)
        });
        let _ = fs::remove_dir_all(passing);
        outcome
    }
}

fn private_folders() -> DirBuilder {
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
}

/// Takes all rights to `path` from other users, if it is this user's and its file system keeps any.
#[cfg(unix)]
pub(super) fn restrict(path: &Path) {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    const OTHERS: u32 = 0o077;
    /// It marks a folder that is meant for everybody, as `/tmp` is.
    const STICKY: u32 = 0o1000;
    if let Ok(about) = path.metadata()
        && about.mode() & OTHERS != 0
        && about.mode() & STICKY == 0
        && about.uid() == rustix::process::geteuid().as_raw()
    {
        let _ = fs::set_permissions(path, fs::Permissions::from_mode(about.mode() & !OTHERS));
    }
}

/// Elsewhere, a user's own folders are private already.
#[cfg(not(unix))]
pub(super) fn restrict(_: &Path) {}
