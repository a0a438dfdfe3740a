//! The file in which the off-chip tensors of one kind are kept.

use std::fs::File;
use std::io;
use std::sync::{Mutex, OnceLock};

use serigraph_core::scratch;
use serigraph_device::threads::lock;
use serigraph_graph::SharedBytes;
use serigraph_onnx::internal::map_open_file;
use serigraph_runtime::Error;

/// It is made when it is first used, holds zeros until it is written, and has no name.
#[derive(Debug)]
pub(super) struct Scratch {
    len: usize,
    file: OnceLock<File>,
    mapping: Mutex<Option<SharedBytes>>,
}

impl Scratch {
    pub(super) fn new(len: usize) -> Self {
        Self { len, file: OnceLock::new(), mapping: Mutex::default() }
    }

    fn with_file<T>(&self, act: impl FnOnce(&File) -> io::Result<T>) -> Result<T, Error> {
        let make = || {
            let file = tempfile::tempfile_in(scratch::folder())?;
            file.set_len(self.len as u64)?;
            Ok(self.file.get_or_init(|| file))
        };
        // Elsewhere, threads share the file's position.
        #[cfg(not(unix))]
        let _seeking = {
            static SEEKING: Mutex<()> = Mutex::new(());
            lock(&SEEKING)
        };
        let done = self.file.get().map_or_else(make, Ok).and_then(act);
        done.map_err(|error| Error::OffChip { folder: scratch::folder(), error })
    }

    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        #[cfg(unix)]
        return self.with_file(|file| {
            std::os::unix::fs::FileExt::read_exact_at(file, into, offset as u64)
        });
        #[cfg(not(unix))]
        self.with_file(|mut file| {
            io::Seek::seek(&mut file, io::SeekFrom::Start(offset as u64))?;
            io::Read::read_exact(&mut file, into)
        })
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        #[cfg(unix)]
        return self.with_file(|file| {
            std::os::unix::fs::FileExt::write_all_at(file, bytes, offset as u64)
        });
        #[cfg(not(unix))]
        self.with_file(|mut file| {
            io::Seek::seek(&mut file, io::SeekFrom::Start(offset as u64))?;
            io::Write::write_all(&mut file, bytes)
        })
    }

    /// The whole file. It must be given up, and [forgotten](Self::unmap), before the next write.
    pub(super) fn map(&self) -> Result<SharedBytes, Error> {
        let mut mapping = lock(&self.mapping);
        let map = || self.with_file(|file| map_open_file(file.try_clone()?));
        let bytes = mapping.take().map_or_else(map, Ok)?;
        Ok(mapping.insert(bytes).clone())
    }

    pub(super) fn unmap(&self) {
        *lock(&self.mapping) = None;
    }
}
