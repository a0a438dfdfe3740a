//! A range of a file, read and written by position. Nothing is mapped, since mapped pages count as
//! resident memory, and one touched byte can bring in 2 MiB of them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use serigraph::core::scratch;
use serigraph::device::threads::lock;
use serigraph::graph::SharedBytes;

use super::FileError;
use super::watched::Watched;

/// Data that must be copied before it can be read by position stays in memory up to this size.
const MOST_HELD: u64 = 256 << 10;

trait Seekable: Read + Write + Seek + Send {}

impl<T: Read + Write + Seek + Send> Seekable for T {}

#[derive(Clone)]
enum Medium {
    /// Memory, or a file that has no name, so that nobody else can write it.
    Own(Arc<Mutex<dyn Seekable>>),
    Input(Arc<Watched>),
    /// Bytes that the ONNX reader found in an input.
    Parsed(SharedBytes, Arc<Watched>),
}

/// As a reader, it has a position of its own.
#[derive(Clone)]
pub(super) struct Region {
    medium: Medium,
    start: u64,
    position: u64,
    pub(super) len: u64,
    /// The most memory that it has taken.
    pub(super) held: u64,
}

impl Region {
    fn new(medium: Medium, len: u64, held: u64) -> Self {
        Self { medium, start: 0, position: 0, len, held }
    }

    pub(super) fn of_own_file(file: File, len: u64) -> Self {
        Self::new(Medium::Own(Arc::new(Mutex::new(file))), len, 0)
    }

    pub(super) fn in_memory(bytes: Vec<u8>) -> Self {
        let (len, held) = (bytes.len() as u64, bytes.capacity() as u64);
        Self::new(Medium::Own(Arc::new(Mutex::new(Cursor::new(bytes)))), len, held)
    }

    pub(super) fn of_parsed(bytes: SharedBytes, file: Watched, held: u64) -> Self {
        let len = bytes.len() as u64;
        Self::new(Medium::Parsed(bytes, Arc::new(file)), len, held)
    }

    /// All of a file, or of a pipe.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return Self::copy_of(file, path);
        }
        let file = Watched::new(file, path)?;
        let len = file.len;
        Ok(Self::new(Medium::Input(Arc::new(file)), len, 0))
    }

    /// All that `reader` gives of the input at `path`, in a temporary file unless it is little.
    pub(super) fn copy_of(mut reader: impl Read, path: &Path) -> io::Result<Self> {
        let mut head = Vec::new();
        if reader.by_ref().take(MOST_HELD).read_to_end(&mut head)? < MOST_HELD as usize {
            return Ok(Self::in_memory(head));
        }
        let folder = scratch::folder();
        let failed =
            |error| FileError::Temporary { path: path.into(), folder: folder.clone(), error };
        let (mut file, mut len) = (tempfile::tempfile_in(&folder).map_err(failed)?, 0);
        // `io::copy` would not tell which side had failed.
        let mut reader = BufReader::new(head.chain(reader));
        while let part @ [_, ..] = reader.fill_buf()? {
            file.write_all(part).map_err(failed)?;
            let count = part.len();
            reader.consume(count);
            len += count as u64;
        }
        Ok(Self::of_own_file(file, len))
    }

    /// Up to `len` bytes from `offset` on.
    pub(super) fn part(&self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        let (start, len) = (self.start + offset, len.min(self.len - offset));
        Self { start, len, position: 0, ..self.clone() }
    }

    /// What has not been read in sequence.
    pub(super) fn rest(&self) -> Self {
        self.part(self.position, u64::MAX)
    }

    /// Fails if it is of an input that has been written since it was opened.
    pub(super) fn check(&self) -> io::Result<()> {
        match &self.medium {
            Medium::Own(_) => Ok(()),
            Medium::Input(file) | Medium::Parsed(_, file) => file.check(),
        }
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(bytes.len() as u64) > self.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let offset = self.start + offset;
        match &self.medium {
            Medium::Own(medium) => {
                let mut medium = lock(medium);
                medium.seek(SeekFrom::Start(offset))?;
                medium.read_exact(bytes)
            }
            Medium::Input(file) => file.read_at(offset, bytes),
            Medium::Parsed(all, file) => {
                let outcome = all.read_at(offset as usize, bytes);
                // Its data may be in another file.
                let data =
                    all.check_unchanged().map_err(|changed| FileError::Changed(changed.0).into());
                file.check().and(data).and(outcome)
            }
        }
    }

    pub(super) fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Medium::Own(medium) = &self.medium else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let mut medium = lock(medium);
        medium.seek(SeekFrom::Start(self.start + offset))?;
        medium.write_all(bytes)
    }
}

impl Read for Region {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(bytes.len() as u64);
        self.read_at(self.position.min(self.len), &mut bytes[..count as usize])?;
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for Region {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.len.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
