//! Tells from a file's metadata whether it has been written to since it was opened.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use serigraph_graph::FileChanged;

/// Writes within one tick of the system's clock, of at most 10 ms, may get the same time.
const TICK: Duration = Duration::from_millis(11);

/// The same on a file system that keeps whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// What the system records of a file beside its contents. It is all zeros but on Unix.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Inode {
    /// The device and the number on it.
    identity: [u64; 2],
    /// When anything changed last. No program can set it back.
    changed: [i64; 2],
    links: u64,
    mode: u32,
}

impl Inode {
    #[cfg(unix)]
    fn of(file: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self {
            identity: [file.dev(), file.ino()],
            changed: [file.ctime(), file.ctime_nsec()],
            links: file.nlink(),
            mode: file.mode(),
        }
    }

    #[cfg(not(unix))]
    fn of(_: &Metadata) -> Self {
        Self::default()
    }
}

/// The file as it was last seen.
#[derive(Clone, Copy)]
struct Seen {
    modified: Option<SystemTime>,
    inode: Inode,
    /// Whether its path still led to it.
    is_at_path: bool,
}

/// An open file that tells whether it has been written to.
///
/// A system stamps a file before it changes the bytes. So bytes that were read before a look that
/// found the old stamp are those of the file as it was opened.
pub struct Watch {
    /// As the user gave it.
    name: PathBuf,
    /// The same, whatever the working folder is by now.
    path: PathBuf,
    /// Without it, the file is looked up by its path.
    file: Option<Arc<File>>,
    len: u64,
    /// `None` if only the length is watched.
    seen: Option<Mutex<Seen>>,
}

impl Watch {
    /// Watches the file called `name`, which was `opened` just now. Without `file` it holds no descriptor.
    pub fn new(file: Option<Arc<File>>, name: &Path, opened: &Metadata) -> io::Result<Self> {
        let seen =
            Seen { modified: opened.modified().ok(), inode: Inode::of(opened), is_at_path: true };
        // Nothing is read of a file that was just written until a further write would show.
        let [seconds, nanoseconds] = seen.inode.changed;
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let tick = if nanoseconds == 0 { COARSE_TICK } else { TICK };
        thread::sleep(changed.elapsed().map_or(Duration::ZERO, |age| tick.saturating_sub(age)));
        let (path, len) = (std::path::absolute(name)?, opened.len());
        Ok(Self { name: name.into(), path, file, len, seen: Some(Mutex::new(seen)) })
    }

    pub(super) fn of_length(file: Arc<File>, name: &Path, len: u64) -> Self {
        Self { name: name.into(), path: name.into(), file: Some(file), len, seen: None }
    }

    pub(super) fn mode(&self) -> Option<u32> {
        let seen = self.seen.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        cfg!(unix).then_some(seen.inode.mode)
    }

    pub(super) fn changed(&self) -> FileChanged {
        FileChanged(self.name.clone())
    }

    /// A copy can keep the length and the time of the last write, so any other change to the file
    /// counts as one too, unless it was moved, linked or deleted. New permissions are no excuse,
    /// since `cp -p` brings those too.
    pub fn check(&self) -> Result<(), FileChanged> {
        let mut seen =
            self.seen.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner));
        let identity = seen.as_ref().map(|seen| seen.inode.identity);
        let at_path =
            || self.path.metadata().ok().filter(|it| Some(Inode::of(it).identity) == identity);
        let now = match &self.file {
            Some(file) => Some(file.metadata().map_err(|_| self.changed())?),
            None => at_path(),
        };
        let Some(now) = now else { return Ok(()) };
        if now.len() != self.len {
            return Err(self.changed());
        }
        let Some(seen) = &mut seen else { return Ok(()) };
        let inode = Inode::of(&now);
        let is_at_path = if inode == seen.inode { seen.is_at_path } else { at_path().is_some() };
        // Away from its path it can be moved again unseen, but nobody writes to it by that name.
        let is_explained = inode.links != seen.inode.links || !is_at_path || !seen.is_at_path;
        if now.modified().ok() != seen.modified || inode != seen.inode && !is_explained {
            // No later look can then find it unchanged.
            seen.modified = None;
            return Err(self.changed());
        }
        (seen.inode, seen.is_at_path) = (inode, is_at_path);
        Ok(())
    }
}
