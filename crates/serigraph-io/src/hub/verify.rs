//! Holds a file against what the hub says of it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use super::client::Listing;

/// What `file` does not have in common with its `listing`, if anything.
///
/// The tag of a large file is its SHA-256. That of a small one is the SHA-1 that Git knows it by, or
/// on a mirror that of its bytes alone. Any other tag proves nothing.
pub(super) fn difference(file: &File, listing: &Listing) -> io::Result<Option<&'static str>> {
    let (len, tag) = (file.metadata()?.len(), &listing.etag);
    if listing.size.is_some_and(|size| size != len) {
        return Ok(Some("size"));
    }
    let has_tag = |algorithm, prefix: &str| {
        hash(file, algorithm, prefix).map(|hash| hash.eq_ignore_ascii_case(tag))
    };
    Ok(match tag.len() {
        _ if !is_hash(tag) => None,
        64 => (!has_tag(&SHA256, "")?).then_some("SHA-256"),
        _ => {
            (!has_tag(&SHA1, &format!("blob {len}\0"))? && !has_tag(&SHA1, "")?).then_some("SHA-1")
        }
    })
}

pub(super) fn is_hash(tag: &str) -> bool {
    matches!(tag.len(), 40 | 64) && tag.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn hash(mut file: &File, algorithm: &'static Algorithm, prefix: &str) -> io::Result<String> {
    let mut context = Context::new(algorithm);
    context.update(prefix.as_bytes());
    file.rewind()?;
    let mut reader = BufReader::with_capacity(1 << 16, file);
    while let part @ [_, ..] = reader.fill_buf()? {
        context.update(part);
        let count = part.len();
        reader.consume(count);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
