//! Checks the pages of an Ogg file. The library passes over those that are damaged or missing, and
//! their sound would be lost without a word.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Seek};

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

const MAGIC: &[u8] = b"OggS";

/// The flags of a stream's first page and of its last.
const FIRST: u8 = 2;
const LAST: u8 = 4;

/// What is wrong with `file`, if it is Ogg. It is left at its start.
pub(super) fn fault(file: &mut (impl Read + Seek)) -> io::Result<Option<&'static str>> {
    let found = match walk(BufReader::new(&mut *file)) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Some("it is cut short"),
        found => found?,
    };
    file.rewind().map(|()| found)
}

/// The layout of a page is in section 6 of RFC 3533.
fn walk(mut file: impl Read) -> io::Result<Option<&'static str>> {
    // The next page of each open stream. A capture of a broadcast skips some after its headers.
    let (mut open, mut page) = (HashMap::<[u8; 4], Option<u32>>::new(), Vec::new());
    loop {
        page.clear();
        file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut page)?;
        if page != MAGIC {
            // A recorder may never mark the end, and a tag may follow one that is marked.
            let is_whole = page.is_empty() || open.is_empty();
            return Ok((!is_whole).then_some("it is damaged (a page is unreadable)"));
        }
        let mut extend = |page: &mut Vec<u8>, more: usize| {
            let old = page.len();
            page.resize(old + more, 0);
            file.read_exact(&mut page[old..])
        };
        extend(&mut page, 23)?;
        let segments = page[26].into();
        extend(&mut page, segments)?;
        let body = page[27..].iter().map(|&len| usize::from(len)).sum();
        extend(&mut page, body)?;
        let [stream, number, checksum] =
            [14, 18, 22].map(|at| [0, 1, 2, 3].map(|byte| page[at + byte]));
        let (number, mut crc) = (u32::from_le_bytes(number), Crc32::new(0));
        page[22..26].fill(0);
        crc.process_buf_bytes(&page);
        if crc.crc() != u32::from_le_bytes(checksum) {
            return Ok(Some("it is damaged (a page fails its checksum)"));
        }
        let has_sound = page[6..14] != [0; 8];
        let expected = open.insert(stream, has_sound.then(|| number.wrapping_add(1))).flatten();
        if page[5] & FIRST == 0 && expected.is_some_and(|next| next != number) {
            return Ok(Some("it is damaged (a page is missing)"));
        }
        if page[5] & LAST != 0 {
            open.remove(&stream);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(number: u8, flags: u8) -> Vec<u8> {
        let mut page = [MAGIC, &[0; 22], &[1, 3, 7, 8, 9]].concat();
        (page[5], page[6], page[18]) = (flags, number, number);
        let mut crc = Crc32::new(0);
        crc.process_buf_bytes(&page);
        page[22..26].copy_from_slice(&crc.crc().to_le_bytes());
        page
    }

    #[test]
    fn every_flipped_byte_cut_page_and_lost_page_is_found() {
        let is_whole = |bytes: &[u8]| fault(&mut io::Cursor::new(bytes)).unwrap().is_none();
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
        assert!(!is_whole(&[&pages[..2], &pages[3..]].concat().concat()));
    }
}
