//! Host memory for arenas and staged tensors.

use memmap2::MmapMut;
use serigraph_graph::overhead::OWN_PAGES;

use super::{ALIGNMENT, BackendError};

/// Host memory that starts at a multiple of [`ALIGNMENT`] and grows as needed.
#[derive(Debug, Default)]
pub struct AlignedBytes {
    small: Vec<u8>,
    large: Option<MmapMut>,
}

impl AlignedBytes {
    /// The first `bytes` bytes. They hold zeros, or whatever an earlier use left.
    pub fn get(&mut self, bytes: usize) -> Result<&mut [u8], BackendError> {
        if bytes >= OWN_PAGES && self.large.as_ref().is_none_or(|large| large.len() < bytes) {
            // The old memory goes first, so that the two are never held together.
            *self = Self::default();
            let large = MmapMut::map_anon(bytes);
            self.large = Some(large.map_err(|_| BackendError::OutOfMemory { bytes })?);
        }
        if let Some(large) = &mut self.large {
            return Ok(&mut large[..bytes]);
        }
        if self.small.len() < bytes + ALIGNMENT {
            self.small = vec![0; bytes + ALIGNMENT];
        }
        let start = first_aligned(&self.small);
        Ok(&mut self.small[start..start + bytes])
    }

    /// Asks for large pages, which are quicker to fill and to stream through. It is only a hint.
    pub fn prefer_large_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.large.as_ref().map(|large| large.advise(memmap2::Advice::HugePage));
    }

    /// All that it has.
    pub fn all(&self) -> &[u8] {
        self.large.as_deref().or(self.small.get(first_aligned(&self.small)..)).unwrap_or_default()
    }
}

fn first_aligned(bytes: &[u8]) -> usize {
    bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT
}
