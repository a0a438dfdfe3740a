//! The file in which a run keeps the activations that are off chip.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serigraph_core::scratch;

use super::BackendError;

/// It is made in the temporary folder when it is first used, and has no name, so nothing is left
/// of it however the run ends. It is never mapped: its pages would count as resident.
#[derive(Default)]
pub(super) struct SpillFile(Option<File>);

impl SpillFile {
    pub(super) fn store(&mut self, offset: usize, bytes: &[u8]) -> Result<(), BackendError> {
        self.at(offset).and_then(|file| file.write_all(bytes)).map_err(BackendError::Spill)
    }

    pub(super) fn reload(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), BackendError> {
        self.at(offset).and_then(|file| file.read_exact(bytes)).map_err(BackendError::Spill)
    }

    fn at(&mut self, offset: usize) -> io::Result<&mut File> {
        let file = self.0.take().map_or_else(|| tempfile::tempfile_in(scratch::folder()), Ok)?;
        let file = self.0.insert(file);
        file.seek(SeekFrom::Start(offset as u64))?;
        Ok(file)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_an_error_of_its_own() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let error = SpillFile(Some(full)).store(0, &[1]).unwrap_err();
        assert!(error.to_string().contains("make room"), "{error}");
    }
}
