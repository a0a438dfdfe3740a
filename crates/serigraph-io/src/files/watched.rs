//! An open input file that notices when it is written.
//!
//! A system stamps a file before it changes the bytes. So bytes that were read before a look that
//! found the old stamp are those of the file as it was opened.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};
use std::{io, thread};

use serigraph::device::threads::lock;

use super::FileError;

/// The clock that stamps files may stand still for this long.
const TICK: Duration = Duration::from_millis(20);

/// The same on a file system that keeps whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    len: u64,
    modified: SystemTime,
    /// When the bytes or the `entry` last changed. A writer can put `modified` back, but not this.
    changed: SystemTime,
    entry: Entry,
}

/// What can change about a file while its bytes stay.
#[derive(Clone, Copy, Default, PartialEq)]
struct Entry {
    links: u64,
    mode: u32,
    user: u32,
    group: u32,
}

impl Stamp {
    #[cfg(unix)]
    fn of(about: &Metadata) -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;
        let since = Duration::new(about.ctime().max(0) as u64, about.ctime_nsec() as u32);
        let (links, mode, user, group) = (about.nlink(), about.mode(), about.uid(), about.gid());
        Ok(Self {
            len: about.len(),
            modified: about.modified()?,
            changed: SystemTime::UNIX_EPOCH + since,
            entry: Entry { links, mode, user, group },
        })
    }

    #[cfg(not(unix))]
    fn of(about: &Metadata) -> io::Result<Self> {
        let modified = about.modified()?;
        Ok(Self { len: about.len(), modified, changed: modified, entry: Entry::default() })
    }

    /// Waits until a write would get another stamp, which takes time only for a file just written.
    fn outwait(&self) {
        let since = self.changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let tick = if since.subsec_nanos() == 0 { COARSE_TICK } else { TICK };
        if let Ok(age) = self.changed.elapsed() {
            thread::sleep(tick.saturating_sub(age));
        }
    }
}

/// What the last look found.
struct Seen {
    stamp: Stamp,
    /// Whether its path still led to it.
    is_in_place: bool,
}

pub(super) struct Watched {
    file: File,
    path: PathBuf,
    /// `None` once it has been written.
    seen: Mutex<Option<Seen>>,
    pub(super) len: u64,
}

impl Watched {
    /// `file` is the regular file at `path`, of which nothing has been read.
    pub(super) fn new(file: File, path: &Path) -> io::Result<Self> {
        let stamp = Stamp::of(&file.metadata()?)?;
        stamp.outwait();
        let seen = Mutex::new(Some(Seen { stamp, is_in_place: true }));
        Ok(Self { file, path: path.into(), seen, len: stamp.len })
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        #[cfg(unix)]
        let outcome = std::os::unix::fs::FileExt::read_exact_at(&self.file, bytes, offset);
        #[cfg(not(unix))]
        let outcome = {
            let (_turn, mut file) = (lock(&self.seen), &self.file);
            io::Seek::seek(&mut file, io::SeekFrom::Start(offset))
                .and_then(|_| io::Read::read_exact(&mut file, bytes))
        };
        self.check().and(outcome)
    }

    /// Fails if the file has been written since it was opened. One that was only renamed, removed,
    /// replaced by another or given other permissions still has its bytes.
    pub(super) fn check(&self) -> io::Result<()> {
        let mut seen = lock(&self.seen);
        let about = self.file.metadata()?;
        let now = Stamp::of(&about)?;
        *seen = seen.take().and_then(|old| {
            if now == old.stamp {
                return Some(old);
            }
            let is_in_place = self.path.metadata().is_ok_and(|named| is_same(&named, &about));
            let is_explained = now.entry != old.stamp.entry || is_in_place != old.is_in_place;
            (is_explained && now.len == old.stamp.len && now.modified == old.stamp.modified)
                .then_some(Seen { stamp: now, is_in_place })
        });
        if seen.is_some() { Ok(()) } else { Err(FileError::Changed(self.path.clone()).into()) }
    }
}

#[cfg(unix)]
fn is_same(a: &Metadata, b: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    a.dev() == b.dev() && a.ino() == b.ino()
}

#[cfg(not(unix))]
fn is_same(_: &Metadata, _: &Metadata) -> bool {
    true
}
