//! The container of a `.serigraph` file, written again from `docs/reference/executables.md` alone.

use xxhash_rust::xxh3::xxh3_128;

pub(crate) type Sections = Vec<(String, Vec<u8>)>;

/// The sections of a file, with nothing verified.
pub(crate) fn unpack(file: &[u8]) -> Option<Sections> {
    let number =
        |at: usize| usize::try_from(u64::from_le_bytes(*file.get(at..)?.first_chunk()?)).ok();
    let count = u32::from_le_bytes(*file.get(20..)?.first_chunk()?) as usize;
    let section = |entry: usize| {
        let kind = str::from_utf8(file.get(entry..entry + 16)?).ok()?.trim_end_matches('\0');
        Some((kind.into(), file.get(number(entry + 16)?..)?.get(..number(entry + 24)?)?.to_vec()))
    };
    (0..count).map(|n| section(32 + 48 * n)).collect()
}

/// A file of `sections`, with the right checksums.
pub(crate) fn pack(sections: &Sections) -> Vec<u8> {
    let table_end = 32 + 48 * sections.len();
    let mut file = b"\x89serigraph\r\n\x1a\n\0\0\x01\0\0\0".to_vec();
    file.extend((sections.len() as u32).to_le_bytes());
    file.resize(table_end + 16, 0);
    for (n, (kind, bytes)) in sections.iter().enumerate() {
        file.resize(file.len().next_multiple_of(64), 0);
        let blocks = Vec::from_iter(bytes.chunks(1 << 20).flat_map(|b| xxh3_128(b).to_le_bytes()));
        let place = [file.len(), bytes.len()].map(|number| (number as u64).to_le_bytes());
        let entry = &mut file[32 + 48 * n..][..48];
        entry[..kind.len()].copy_from_slice(kind.as_bytes());
        entry[16..32].copy_from_slice(place.as_flattened());
        entry[32..].copy_from_slice(&xxh3_128(&blocks).to_le_bytes());
        file.extend(bytes);
    }
    let len = file.len() as u64;
    file[24..32].copy_from_slice(&len.to_le_bytes());
    let checksum = xxh3_128(&file[..table_end]);
    file[table_end..][..16].copy_from_slice(&checksum.to_le_bytes());
    file
}
