//! Checks the pages of an Ogg file. The library passes over those that are damaged or missing, and
//! their sound would be lost without a word.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

const MAGIC: &[u8] = b"OggS";

/// The flags of a stream's first page and of its last.
const FIRST: u8 = 2;
const LAST: u8 = 4;

/// The bytes of a file. If it is Ogg, a page that is not sound fails as [`io::ErrorKind::InvalidData`].
pub(super) struct Checked<R> {
    file: BufReader<R>,
    page: Cursor<Vec<u8>>,
    /// The next page of each open stream. A capture of a broadcast skips some after its headers.
    open: HashMap<[u8; 4], Option<u32>>,
    /// Whether a stream that can be decoded has begun with those that are open, once any has begun.
    is_known: Option<bool>,
    /// Whether the rest is no pages.
    has_ended: bool,
}

fn fault<T>(cause: &'static str) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// Whether the library takes a stream with this first packet. It passes over the others.
fn is_known(packet: &[u8]) -> bool {
    packet.starts_with(b"OpusHead") && matches!(packet.get(18), Some(0 | 1))
        || packet.starts_with(b"\x01vorbis")
        || packet.starts_with(b"\x7fFLAC")
}

/// Whether a page starts anywhere in `rest`.
fn has_page(rest: impl BufRead) -> io::Result<bool> {
    let mut last = [0; MAGIC.len()];
    for byte in rest.bytes() {
        let byte = byte?;
        if last == MAGIC && byte == 0 {
            return Ok(true);
        }
        last = [last[1], last[2], last[3], byte];
    }
    Ok(false)
}

impl<R: Read> Checked<R> {
    pub(super) fn new(file: R) -> Self {
        let (file, open) = (BufReader::new(file), HashMap::new());
        Self { file, page: Cursor::default(), open, is_known: None, has_ended: false }
    }

    /// Reads all the pages, so that a file is refused before any work is done on it.
    pub(super) fn check(mut self) -> io::Result<()> {
        while !self.has_ended {
            self.next_page()?;
        }
        Ok(())
    }

    /// The layout of a page is in section 6 of RFC 3533.
    fn next_page(&mut self) -> io::Result<()> {
        self.page.set_position(0);
        let page = self.page.get_mut();
        page.clear();
        let mut extend = |page: &mut Vec<u8>, more: usize| {
            Ok::<_, io::Error>(self.file.by_ref().take(more as u64).read_to_end(page)? == more)
        };
        extend(page, MAGIC.len())?;
        if page != MAGIC {
            // A recorder may never mark the end, and a tag may follow one that is marked.
            self.has_ended = true;
            let is_whole = page.is_empty()
                || self.is_known.is_none()
                || self.open.is_empty() && !has_page(page.as_slice().chain(&mut self.file))?;
            return if is_whole { Ok(()) } else { fault("it is damaged (a page is unreadable)") };
        }
        let body = |page: &[u8]| page[27..].iter().map(|&len| usize::from(len)).sum();
        let mut extend_by = |more: &dyn Fn(&[u8]) -> usize| extend(page, more(page));
        if !(extend_by(&|_| 23)? && extend_by(&|page| page[26].into())? && extend_by(&body)?) {
            return fault("it is cut short");
        }
        let [stream, number, checksum] =
            [14, 18, 22].map(|at| [0, 1, 2, 3].map(|byte| page[at + byte]));
        let (number, mut crc) = (u32::from_le_bytes(number), Crc32::new(0));
        [&page[..22], &[0; 4], &page[26..]]
            .into_iter()
            .for_each(|part| crc.process_buf_bytes(part));
        if crc.crc() != u32::from_le_bytes(checksum) {
            return fault("it is damaged (a page fails its checksum)");
        }
        if page[5] & FIRST != 0 {
            let is_beside_one = !self.open.is_empty() && self.is_known == Some(true);
            self.is_known = Some(is_beside_one || is_known(&page[27 + usize::from(page[26])..]));
        } else if self.is_known != Some(true) {
            return fault(
                "a part of it is not Vorbis, FLAC, or Opus in an ordinary layout of up to eight channels",
            );
        }
        let has_sound = page[6..14] != [0; 8];
        let expected =
            self.open.insert(stream, has_sound.then(|| number.wrapping_add(1))).flatten();
        if page[5] & FIRST == 0 && expected.is_some_and(|next| next != number) {
            return fault("it is damaged (a page is missing)");
        }
        if page[5] & LAST != 0 {
            self.open.remove(&stream);
        }
        Ok(())
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.page.fill_buf()?.is_empty() {
            if self.has_ended {
                return self.file.read(into);
            }
            self.next_page()?;
        }
        self.page.read(into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(number: u8, flags: u8) -> Vec<u8> {
        page_of(b"\x01vorbis", number, flags)
    }

    fn page_of(codec: &[u8; 7], number: u8, flags: u8) -> Vec<u8> {
        let mut page = [MAGIC, &[0; 22], &[1, 7], codec].concat();
        (page[5], page[6], page[18]) = (flags, number, number);
        let mut crc = Crc32::new(0);
        crc.process_buf_bytes(&page);
        page[22..26].copy_from_slice(&crc.crc().to_le_bytes());
        page
    }

    #[test]
    fn every_flipped_byte_cut_page_and_lost_page_is_found() {
        let is_whole = |bytes: &[u8]| {
            let mut passed = Vec::new();
            let is_whole = Checked::new(bytes).read_to_end(&mut passed).is_ok();
            assert_eq!(Checked::new(bytes).check().is_ok(), is_whole);
            assert!(!is_whole || passed == bytes);
            is_whole
        };
        let pages = [page(0, FIRST), page(1, 0), page(2, 0), page(3, LAST)];
        let file = pages.concat();
        assert!(
            is_whole(&file.repeat(2))
                && is_whole(&[&file[..], b"TAG"].concat())
                && is_whole(b"RIFF")
        );
        for at in MAGIC.len()..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 16;
            assert!(!is_whole(&flipped), "{at}");
            assert_eq!(is_whole(&file[..at]), at % pages[0].len() == 0, "{at}");
        }
        let other = [page_of(b"Speex  ", 0, FIRST), page(1, LAST)].concat();
        assert!(!is_whole(&[&file[..], &other, &file].concat()));
        assert!(!is_whole(&[&file[..], b"X", &file[1..]].concat()));
        assert!(!is_whole(&[&pages[..2], &pages[3..]].concat().concat()));
    }
}
