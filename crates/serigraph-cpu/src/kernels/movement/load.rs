//! Copies an off-chip weight into the arena, on all of a run's threads.

use std::io;
use std::sync::OnceLock;

use serigraph_graph::SharedBytes;

use crate::kernels::Scheduler;

/// Counting this many bytes as one element keeps each read far longer than its system call.
const BYTES_PER_WORK: usize = 16;

pub(crate) fn load(
    scheduler: &mut Scheduler<'_>,
    weight: &SharedBytes,
    into: &mut [u8],
) -> io::Result<()> {
    let (bytes, failure) = (into.len(), OnceLock::new());
    if bytes > 0 {
        scheduler.run_chunks(into, bytes, bytes / BYTES_PER_WORK, |range, part, _| {
            let _ = weight.read_at(range.start, part).map_err(|error| failure.set(error));
        });
    }
    failure.into_inner().map_or(Ok(()), Err)
}
