//! Brings one file into the cache. It gets its name there only once it has been verified.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use super::client::{Listing, failure};
use super::retry::Retries;
use super::store::{Store, cannot_write};
use super::verify::{difference, is_hash};
use super::{Fault, Hub, Reference};

pub(super) struct Download<'a> {
    pub(super) hub: &'a Hub,
    /// Its revision is the commit, so a push in the meantime changes nothing.
    pub(super) file: &'a Reference,
    pub(super) listing: &'a Listing,
}

impl Download<'_> {
    pub(super) fn keep_in(&self, store: &Store<'_>) -> Result<(), Fault> {
        let (etag, commit) = (&self.listing.etag, &self.file.revision);
        let is_there = || {
            store.snapshot(commit, self.file).metadata().is_ok_and(|about| {
                about.is_file() && self.listing.size.is_none_or(|size| size == about.len())
            })
        };
        if is_there() {
            return Ok(());
        }
        let (blob, lock) = (store.blob(etag)?, store.lock(etag)?);
        if is_there() {
            return Ok(());
        }
        if !matches!(File::open(&blob).and_then(|it| difference(&it, self.listing)), Ok(None)) {
            tracing::info!("downloading `{}` from {}", self.file.path, self.file.repository);
            if lock.is_some() {
                let path = blob.with_added_extension("incomplete");
                let mut options = File::options();
                let partial = options.read(true).write(true).create(true).open(&path);
                self.complete(&partial.map_err(cannot_write(&path))?, &path)?;
                fs::rename(&path, &blob).map_err(cannot_write(&blob))?;
            } else {
                // Without a lock, processes can share no partial file.
                let staged = serigraph::onnx::internal::AtomicFile::new(&blob)
                    .map_err(cannot_write(&blob))?;
                self.fill_verified(staged.file(), &blob)?;
                staged.close().and_then(|rename| rename()).map_err(cannot_write(&blob))?;
            }
        }
        store.link(&blob, commit, self.file)
    }

    /// What is left at `path` after a failure is worth resuming.
    fn complete(&self, partial: &File, path: &Path) -> Result<(), Fault> {
        self.fill_verified(partial, path).inspect_err(|_| {
            if partial.metadata().is_ok_and(|about| about.len() == 0) {
                let _ = fs::remove_file(path);
            }
        })
    }

    /// Leaves `partial` empty if it comes out wrong.
    fn fill_verified(&self, partial: &File, path: &Path) -> Result<(), Fault> {
        let unwritable = cannot_write(path);
        let differs = || difference(partial, self.listing).map_err(&unwritable);
        // A process may have ended between the last byte and the rename.
        let had = partial.metadata().map_err(&unwritable)?.len();
        let can_tell = self.listing.size.is_some() || is_hash(&self.listing.etag);
        if had > 0 && can_tell && differs()?.is_none() {
            return partial.sync_data().map_err(&unwritable);
        }
        let attempt = || {
            self.fill(partial, path)?;
            let Some(what) = differs()? else { return partial.sync_data().map_err(&unwritable) };
            partial.set_len(0).map_err(&unwritable)?;
            Err(Fault::Altered(what))
        };
        match attempt() {
            // The fault may have been in the part that was already there.
            Err(Fault::Altered(_)) => attempt(),
            outcome => outcome,
        }
    }

    /// Adds what `partial` lacks, in as many transfers as it takes.
    fn fill(&self, partial: &File, path: &Path) -> Result<(), Fault> {
        let len = || partial.metadata().map(|about| about.len()).map_err(cannot_write(path));
        let (mut retries, mut most) = (Retries::new(self.hub.settings.first_wait), len()?);
        loop {
            let have = len()?;
            let start = if self.listing.size.is_some_and(|size| have >= size) { 0 } else { have };
            let Err(fault) = self.transfer(start, partial, path) else { return Ok(()) };
            if len()? > most {
                most = len()?;
                retries.renew();
            }
            retries.wait_after(fault)?;
        }
    }

    fn transfer(&self, start: u64, mut partial: &File, path: &Path) -> Result<(), Fault> {
        let transfer = self.hub.client().open(self.file, start)?;
        let (size, mut got) = (self.listing.size.or(transfer.size), transfer.start);
        if transfer.size.is_some_and(|own| Some(own) != size) {
            partial.set_len(0).map_err(cannot_write(path))?;
            return Err(Fault::Altered("size"));
        }
        let placed = partial.set_len(got).and_then(|()| partial.seek(SeekFrom::Start(got)));
        placed.map_err(cannot_write(path))?;
        // One byte too many shows that it is wrong, and a body with no end must not fill the disk.
        let most = size.map_or(u64::MAX, |size| size.saturating_sub(got).saturating_add(1));
        let (mut body, mut buffer) = (transfer.body.take(most), vec![0; 1 << 16]);
        let report =
            |done: u64| size.iter().for_each(|&all| (self.hub.progress)(done.min(all), all));
        report(0);
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(failure(error.into(), transfer.host)),
            };
            partial.write_all(&buffer[..count]).map_err(cannot_write(path))?;
            got += count as u64;
            report(got);
        }
        size.filter(|&size| got < size).map_or(Ok(()), |size| Err(Fault::Cut { got, size }))
    }
}
