//! An open input file that notices when it is written.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serigraph::onnx::internal::Watch;

use super::FileError;

pub(super) struct Watched {
    file: Arc<File>,
    watch: Watch,
    pub(super) len: u64,
}

impl Watched {
    /// `file` is the regular file at `path`, of which nothing has been read.
    pub(super) fn new(file: File, path: &Path) -> io::Result<Self> {
        let (opened, file) = (file.metadata()?, Arc::new(file));
        Ok(Self { watch: Watch::new(Some(file.clone()), path, &opened)?, file, len: opened.len() })
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        #[cfg(unix)]
        let outcome = std::os::unix::fs::FileExt::read_exact_at(&*self.file, bytes, offset);
        #[cfg(not(unix))]
        let outcome = {
            static SEEKING: std::sync::Mutex<()> = std::sync::Mutex::new(());
            let (_alone, mut file) = (SEEKING.lock(), &*self.file);
            io::Seek::seek(&mut file, io::SeekFrom::Start(offset))
                .and_then(|_| io::Read::read_exact(&mut file, bytes))
        };
        self.check().and(outcome)
    }

    /// Fails if the file has been written since it was opened.
    pub(super) fn check(&self) -> io::Result<()> {
        self.watch.check().map_err(|changed| FileError::Changed(changed.0).into())
    }
}
