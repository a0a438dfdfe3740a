//! A file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use super::Privacy;

const RANDOM_LETTERS: usize = 6;

/// A file that is to replace `path`. It has no name while it is written, so however the process
/// ends, nothing of it is left.
#[derive(Debug)]
pub struct AtomicFile {
    file: File,
    path: PathBuf,
    privacy: Privacy,
}

impl AtomicFile {
    /// The file that `path` leads to, so that a link is written through rather than replaced.
    pub fn target(path: &Path) -> PathBuf {
        fs::canonicalize(path).unwrap_or_else(|_| Path::new(".").join(path))
    }

    /// An empty file, unless `path` could not be written.
    pub fn new(path: &Path) -> io::Result<Self> {
        let path = Self::target(path);
        if let Ok(old) = path.metadata()
            && (!old.is_file() || old.permissions().readonly())
        {
            let kind = if old.is_file() { "read-only" } else { "not a file" };
            return Err(io::Error::other(format!("it is {kind}; choose another path")));
        }
        // Missing folders will be made, but not to climb out of: `new/../x` could be any file.
        let mut folders = path.ancestors().skip(1);
        let folder = folders.find(|folder| folder.exists() || folder.ends_with(".."));
        Ok(Self {
            file: tempfile::tempfile_in(folder.unwrap_or(&path))?,
            path,
            privacy: Privacy::default(),
        })
    }

    /// Limits who may read it. As with `cp`, a file that is already there keeps its permissions.
    #[must_use]
    pub fn with_privacy(self, privacy: Privacy) -> Self {
        Self { privacy, ..self }
    }

    /// Replaces `path` by a file of `bytes`.
    pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
        let staged = Self::new(path)?;
        staged.file().write_all(bytes)?;
        staged.close()?()
    }

    /// The file to write.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Closes it beside its path, with the permissions of the file there. What it gives is the
    /// rename that puts it in place, and dropping that removes it.
    pub fn close(self) -> io::Result<impl FnOnce() -> io::Result<()>> {
        let Self { mut file, path, privacy } = self;
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let keep_permissions = |file: &File| match path.metadata() {
            Ok(old) => file.set_permissions(old.permissions()),
            Err(_) => privacy.apply(file),
        };
        keep_permissions(&file)?;
        let (prefix, mut names) = (passing_prefix(&path), tempfile::Builder::new());
        names.prefix(&prefix).rand_bytes(RANDOM_LETTERS);
        let named = match names.make_in(folder, |name| link(&file, name)) {
            Ok(linked) => linked.into_temp_path(),
            Err(_) => {
                let mut copy = names.make_in(folder, |to| File::create_new(to))?;
                keep_permissions(copy.as_file())?;
                file.rewind()?;
                io::copy(&mut file, copy.as_file_mut())?;
                copy.into_temp_path()
            }
        };
        Ok(move || Ok(named.persist(path)?))
    }

    /// Removes the replacements of `path` whose process was killed between closing and renaming them.
    /// No other process may be writing `path`.
    pub fn remove_leftovers(path: &Path) {
        let path = Self::target(path);
        let (prefix, entries) = (passing_prefix(&path), path.parent().map(fs::read_dir));
        for entry in entries.into_iter().flatten().flatten().flatten() {
            let name = entry.file_name();
            let rest = name.to_str().and_then(|name| name.strip_prefix(&prefix));
            if rest.is_some_and(|rest| rest.len() == RANDOM_LETTERS) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// The name that a closed replacement of `path` has for a moment is this, and some random letters.
fn passing_prefix(path: &Path) -> String {
    const MOST_BYTES: usize = 200;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    format!(".tmp-{}-", &name[..name.floor_char_boundary(MOST_BYTES)])
}

/// Names a file that has no name, where the system and the file system allow it.
#[cfg(target_os = "linux")]
fn link(file: &File, name: &Path) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, linkat};

    let open = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(linkat(CWD, open, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(not(target_os = "linux"))]
fn link(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_killed_process_left_is_removed_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let [own, other] = ["file", "file-2"].map(|name| folder.path().join(name));
        for path in [&own, &own, &other] {
            std::mem::forget(AtomicFile::new(path).unwrap().close().unwrap());
        }
        AtomicFile::write(&own, b"whole").unwrap();
        AtomicFile::remove_leftovers(&own);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        assert!(own.exists());
    }

    #[test]
    fn nothing_shows_until_the_end_whether_it_is_linked_or_copied() {
        for links in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("new/file");
            let mut staged = AtomicFile::new(&path).unwrap();
            if !links {
                // A file that has lost its name cannot be given another.
                staged.file = tempfile::NamedTempFile::new_in(&folder).unwrap().into_file();
            }
            staged.file().write_all(b"whole").unwrap();
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
            staged.close().unwrap()().unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"whole");
            assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        }
    }
}
