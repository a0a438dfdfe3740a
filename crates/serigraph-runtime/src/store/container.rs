//! The outer form of an executable and of a cache entry: a table of aligned, checksummed sections.
//!
//! `docs/reference/executables.md` specifies it. Version 1 must stay readable. Nothing here
//! touches a mapping, so a file of any size is written and verified in little memory.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use serigraph_graph::SharedBytes;
use twox_hash::XxHash3_128;

use crate::error::{Defect, EXECUTABLE_VERSION as VERSION};
use crate::store::checksum::{checksums, for_each_chunk};

pub(crate) const MAGIC: &[u8; 16] = b"\x89serigraph\r\n\x1a\n\0\0";

const HEADER: usize = 32;
const ENTRY: usize = 48;
const CHECKSUM: usize = 16;
const ALIGNMENT: usize = 64;
const _: () = assert!(ALIGNMENT.is_multiple_of(serigraph_device::ALIGNMENT));

/// Contents, by the bytes that describe them.
pub(crate) type SectionMap = HashMap<Vec<u8>, SharedBytes>;

/// A kind, and contents.
pub(crate) type Section<'a> = (&'a str, SharedBytes);

pub(crate) fn section(kind: &str, bytes: impl Into<Vec<u8>>) -> Section<'_> {
    (kind, SharedBytes::new(bytes.into()))
}

/// Where sections of these sizes lie in their file.
pub(crate) fn places(sizes: impl ExactSizeIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = HEADER + sizes.len() * ENTRY + CHECKSUM;
    let place = |size: usize| {
        let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        end = start.saturating_add(size);
        start..end
    };
    sizes.map(place).collect()
}

/// All that comes before the first of `sections`.
pub(crate) fn head(sections: &[Section<'_>]) -> io::Result<Vec<u8>> {
    let places = places(sections.iter().map(|section| section.1.len()));
    let count = u32::try_from(sections.len()).map_err(io::Error::other)?;
    let end = places.last().map_or(HEADER + CHECKSUM, |last| last.end) as u64;
    let mut head =
        [&MAGIC[..], &VERSION.to_le_bytes(), &count.to_le_bytes(), &end.to_le_bytes()].concat();
    let checksums = checksums(sections.iter().map(|section| &section.1))?;
    for (((kind, _), place), checksum) in sections.iter().zip(places).zip(checksums) {
        head.extend(format!("{kind:\0<16}").bytes());
        head.extend([place.start, place.len()].map(|n| (n as u64).to_le_bytes()).as_flattened());
        head.extend(checksum.to_le_bytes());
    }
    head.extend(XxHash3_128::oneshot(&head).to_le_bytes());
    Ok(head)
}

/// Writes a whole file, in one pass.
pub(crate) fn write(sections: &[Section<'_>], mut writer: impl Write) -> io::Result<()> {
    let (head, mut buffer) = (head(sections)?, Vec::new());
    writer.write_all(&head)?;
    let mut written = head.len();
    for (_, bytes) in sections {
        let padding = written.next_multiple_of(ALIGNMENT) - written;
        writer.write_all(&[0; ALIGNMENT][..padding])?;
        for_each_chunk(bytes, &mut buffer, |chunk| writer.write_all(chunk))?;
        written += padding + bytes.len();
    }
    writer.flush()
}

/// The little-endian number in up to 16 bytes.
fn number(bytes: &[u8]) -> u128 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u128::from(byte))
}

fn size(bytes: &[u8]) -> usize {
    number(bytes).try_into().unwrap_or(usize::MAX)
}

fn damaged(what: &str) -> Defect {
    Defect::Damaged(what.into())
}

fn unreadable(error: io::Error) -> Defect {
    damaged(&format!("it cannot be read: {error}"))
}

fn copy(bytes: &SharedBytes) -> Result<Vec<u8>, Defect> {
    let mut copy = vec![0; bytes.len()];
    bytes.read_at(0, &mut copy).map_err(unreadable)?;
    Ok(copy)
}

/// A file whose table is sound.
pub(crate) struct Container {
    /// Each one's kind, contents and checksum.
    sections: Vec<(String, SharedBytes, u128)>,
    /// What lies between and after them.
    gaps: Vec<SharedBytes>,
}

impl Container {
    /// Verifies every byte of `file`.
    pub(crate) fn read(file: &SharedBytes) -> Result<Self, Defect> {
        let container = Self::skim(file)?;
        let zeros = |chunk: &[u8]| match chunk.iter().all(|&byte| byte == 0) {
            true => Ok(()),
            false => Err(io::Error::other("something lies outside its sections")),
        };
        let mut buffer = Vec::new();
        for gap in &container.gaps {
            for_each_chunk(gap, &mut buffer, zeros).map_err(|error| damaged(&error.to_string()))?;
        }
        let found = checksums(container.sections.iter().map(|section| &section.1));
        let mut found = container.sections.iter().zip(found.map_err(unreadable)?);
        match found.find(|((.., expected), found)| expected != found) {
            Some(((kind, ..), _)) => {
                Err(damaged(&format!("its section {kind:?} fails its checksum")))
            }
            None => Ok(container),
        }
    }

    /// Verifies only the table.
    pub(crate) fn skim(file: &SharedBytes) -> Result<Self, Defect> {
        let start = |len: usize, short: Defect| copy(&file.slice(0..len).ok_or(short)?);
        if start(MAGIC.len(), Defect::NotAnExecutable)? != MAGIC {
            return Err(Defect::NotAnExecutable);
        }
        let header = start(HEADER, damaged("it ends within its header"))?;
        let version = number(&header[16..20]) as u32;
        if version != VERSION {
            return Err(Defect::Version(version));
        }
        let mut end = size(&header[20..24]).saturating_mul(ENTRY).saturating_add(HEADER + CHECKSUM);
        let head = start(end, damaged("it ends within its table of sections"))?;
        let (head, checksum) = head.split_at(end - CHECKSUM);
        if XxHash3_128::oneshot(head) != number(checksum) {
            return Err(damaged("its table of sections fails its checksum"));
        }
        let len = size(&header[24..]);
        if len != file.len() {
            return Err(damaged(&format!("it has {} bytes, not {len}", file.len())));
        }

        let (mut sections, mut gaps) = (Vec::new(), Vec::new());
        for entry in head[HEADER..].chunks_exact(ENTRY) {
            let kind = String::from_utf8_lossy(&entry[..16]).trim_end_matches('\0').to_owned();
            let offset = size(&entry[16..24]);
            let gap = file.slice(end..offset).filter(|_| offset.is_multiple_of(ALIGNMENT));
            end = offset.saturating_add(size(&entry[24..32]));
            let Some((gap, bytes)) = gap.zip(file.slice(offset..end)) else {
                return Err(damaged(&format!("its section {kind:?} is out of place")));
            };
            gaps.push(gap);
            sections.push((kind, bytes, number(&entry[32..])));
        }
        gaps.extend(file.slice(end..len));
        Ok(Self { sections, gaps })
    }

    /// The sections of one kind, in order.
    pub(crate) fn all(&self, kind: &str) -> impl Iterator<Item = &SharedBytes> {
        self.sections.iter().filter(move |section| section.0 == kind).map(|section| &section.1)
    }

    pub(crate) fn first(&self, kind: &str) -> Result<&SharedBytes, Defect> {
        self.all(kind).next().ok_or_else(|| damaged(&format!("its section {kind:?} is missing")))
    }

    /// A copy of the first section of a kind.
    pub(crate) fn text(&self, kind: &str) -> Result<Vec<u8>, Defect> {
        copy(self.first(kind)?)
    }

    /// Each section of the kind `value` that follows one of the kind `key`.
    pub(crate) fn contents(&self, key: &str, value: &str) -> Result<SectionMap, Defect> {
        let pairs = self.sections.windows(2).filter(|pair| pair[0].0 == key && pair[1].0 == value);
        pairs.map(|pair| Ok((copy(&pair[0].1)?, pair[1].1.clone()))).collect()
    }
}
