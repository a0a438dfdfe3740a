//! Hashes large files on several threads, holding little of them.

use std::num::NonZero;
use std::sync::Mutex;
use std::{io, thread};

use serigraph_device::threads::{lock, side_by_side};
use serigraph_graph::SharedBytes;
use twox_hash::XxHash3_128;

/// A checksum is made of the hashes of blocks of this size, so that threads can share the work.
const BLOCK: usize = 1 << 20;
const BLOCKS_PER_THREAD: usize = 4;

/// More would only wait for memory.
const MOST_THREADS: usize = 8;

/// What is read at a time stays in the cache, and below the size that an allocator maps.
const CHUNK: usize = 120 << 10;

/// Calls `visit` with all of `bytes`, a chunk at a time.
pub fn for_each_chunk(
    bytes: &SharedBytes,
    buffer: &mut Vec<u8>,
    mut visit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    buffer.resize(buffer.len().max(bytes.len().min(CHUNK)), 0);
    (0..bytes.len()).step_by(CHUNK).try_for_each(|start| {
        let chunk = &mut buffer[..CHUNK.min(bytes.len() - start)];
        bytes.read_at(start, chunk)?;
        visit(chunk)
    })
}

/// The checksum of each of `contents`.
pub fn checksums<'a>(
    contents: impl Iterator<Item = &'a SharedBytes> + Clone + Send,
) -> io::Result<Vec<u128>> {
    let mut hashes =
        Vec::from_iter(contents.clone().map(|bytes| vec![[0; 16]; bytes.len().div_ceil(BLOCK)]));
    let total: usize = contents.clone().map(|bytes| bytes.len()).sum();
    let blocks = contents.flat_map(|bytes| {
        let block = |start: usize| bytes.slice(start..bytes.len().min(start + BLOCK));
        (0..bytes.len()).step_by(BLOCK).filter_map(block)
    });
    let queue = Mutex::new(blocks.zip(hashes.iter_mut().flatten()));
    let threads = match total / BLOCK / BLOCKS_PER_THREAD {
        0 | 1 => 1,
        most => thread::available_parallelism().map_or(1, NonZero::get).min(most).min(MOST_THREADS),
    };
    side_by_side(threads, |_| {
        let mut buffer = Vec::new();
        for (block, hash) in std::iter::from_fn(|| lock(&queue).next()) {
            let mut hasher = XxHash3_128::new();
            for_each_chunk(&block, &mut buffer, |chunk| {
                hasher.write(chunk);
                Ok(())
            })?;
            *hash = hasher.finish_128().to_le_bytes();
        }
        io::Result::Ok(())
    })?;
    Ok(hashes.iter().map(|hashes| XxHash3_128::oneshot(hashes.as_flattened())).collect())
}
