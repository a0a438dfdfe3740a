//! Files, mapped so that their weights are used in place.
//!
//! Another process may write to such a file, or cut it short, at any time. Reading it then gives
//! arbitrary bytes, but no signal, and whoever has read it asks afterwards whether it changed.

#![allow(unsafe_code, reason = "maps files")]

#[cfg(unix)]
mod guard;
mod watch;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use serigraph_graph::{ByteSource, FileChanged, SharedBytes};

pub use self::watch::Watch;

/// Touching one byte of a mapping may bring this many into memory.
pub const LARGE_PAGE: usize = 2 << 20;

struct MappedFile {
    /// Declared first, so that it ends before the mapping does. Windows cuts no mapped file short.
    #[cfg(unix)]
    guard: guard::Guard,
    map: Mmap,
    /// Kept to read without touching the mapping.
    file: Option<Arc<File>>,
    watch: Arc<Watch>,
}

impl MappedFile {
    fn share(map: Mmap, file: Option<Arc<File>>, watch: Arc<Watch>) -> SharedBytes {
        SharedBytes::new(Self {
            #[cfg(unix)]
            guard: guard::Guard::new(&map),
            map,
            file,
            watch,
        })
    }
}

impl ByteSource for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        let start = range.start / LARGE_PAGE * LARGE_PAGE;
        let len = range.end.next_multiple_of(LARGE_PAGE).min(self.map.len()) - start;
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is a read-only view of a file, so dropped pages come back with the
        // file's contents on their next use. A failure only leaves them resident.
        let _ = unsafe { self.map.unchecked_advise_range(advice, start, len) };
    }

    fn mode(&self) -> Option<u32> {
        self.watch.mode()
    }

    fn is_mapped(&self) -> bool {
        true
    }

    #[cfg(unix)]
    fn read_at(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        if let Some(file) = &self.file {
            return std::os::unix::fs::FileExt::read_exact_at(&**file, into, start as u64);
        }
        for (start, part) in (start..).step_by(LARGE_PAGE).zip(into.chunks_mut(LARGE_PAGE)) {
            part.copy_from_slice(&self.map[start..start + part.len()]);
            self.release(start..start + part.len());
        }
        Ok(())
    }

    fn apart(&self, range: Range<usize>) -> io::Result<Option<SharedBytes>> {
        let Some(file) = self.file.as_ref().filter(|_| !range.is_empty()) else { return Ok(None) };
        let map = map_range(file, range)?;
        Ok(Some(Self::share(map, None, self.watch.clone())))
    }

    fn check_unchanged(&self) -> Result<(), FileChanged> {
        #[cfg(unix)]
        if self.guard.has_faulted() {
            return Err(self.watch.changed());
        }
        self.watch.check()
    }
}

fn map_range(file: &File, range: Range<usize>) -> io::Result<Mmap> {
    // SAFETY: the caller guards the mapping, so its pages stay readable. If another process changes
    // them, they are only ever read as numbers, with every index checked, and `check_unchanged`
    // discards what was made of them.
    unsafe { MmapOptions::new().offset(range.start as u64).len(range.len()).map(file) }
}

fn share(file: Arc<File>, len: u64, watch: Watch, keep_open: bool) -> io::Result<SharedBytes> {
    let map = map_range(&file, 0..usize::try_from(len).map_err(io::Error::other)?)?;
    Ok(MappedFile::share(map, keep_open.then_some(file), Arc::new(watch)))
}

/// Maps a temporary file that will not be written again.
pub fn map_open_file(file: File) -> io::Result<SharedBytes> {
    map_own_file(file, &serigraph_core::scratch::folder())
}

/// Maps a file that Serigraph wrote whole and will not write again. Its times are not watched, since
/// a cache keeps in them when each entry was used. `path` names it, or its folder, in an error.
pub fn map_own_file(file: File, path: &Path) -> io::Result<SharedBytes> {
    let (len, file) = (file.metadata()?.len(), Arc::new(file));
    share(file.clone(), len, Watch::of_length(file, path, len), true)
}

pub(crate) fn map(path: &Path, keep_open: bool) -> io::Result<SharedBytes> {
    // Asked first, because opening a pipe waits for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = Arc::new(File::open(path)?);
    let opened = file.metadata()?;
    let watch = Watch::new(keep_open.then(|| file.clone()), path, &opened)?;
    share(file, opened.len(), watch, keep_open)
}
