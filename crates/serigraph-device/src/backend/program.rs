//! Steps whose buffers have their offsets.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Buffer, BufferId, Lowered, Place, Step, WeightSpec};

/// Arena buffers, scratch and packed weights start at multiples of this: a cache line, and the
/// widest vector.
pub const ALIGNMENT: usize = 64;

/// Lowered steps, with an offset in the arena for each buffer that lives there.
///
/// It is small: it describes its weights, and does not hold them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    lowered: Lowered,
    offsets: Vec<usize>,
    code: Vec<u8>,
}

impl Program {
    /// `offsets` has an entry for each buffer; only those of arena and spilled buffers are read.
    pub fn new(lowered: Lowered, offsets: Vec<usize>) -> Self {
        Self { lowered, offsets, code: Vec::new() }
    }

    /// Adds what [`Backend::assemble`](super::Backend::assemble) gave.
    pub fn with_code(self, code: Vec<u8>) -> Self {
        Self { code, ..self }
    }

    /// The machine code that the backend [assembled](super::Backend::assemble) for the steps.
    pub fn code(&self) -> &[u8] {
        &self.code
    }

    /// The steps, in the order that they run.
    pub fn steps(&self) -> &[Step] {
        &self.lowered.steps
    }

    /// The buffers that the steps name.
    pub fn buffers(&self) -> &[Buffer] {
        &self.lowered.buffers
    }

    /// The weights that the buffers name.
    pub fn weights(&self) -> &[WeightSpec] {
        &self.lowered.weights
    }

    /// The bytes of the arena that `buffer` takes, if it lives there.
    pub fn arena_range(&self, buffer: BufferId) -> Option<Range<usize>> {
        self.range(buffer, &Place::Arena)
    }

    /// The bytes of the temporary file that `buffer` takes, if it is spilled.
    pub fn spill_range(&self, buffer: BufferId) -> Option<Range<usize>> {
        self.range(buffer, &Place::Spilled)
    }

    fn range(&self, buffer: BufferId, place: &Place) -> Option<Range<usize>> {
        let bytes = self.buffers().get(buffer.0).filter(|buffer| buffer.place == *place)?.bytes;
        let offset = *self.offsets.get(buffer.0)?;
        Some(offset..offset.saturating_add(bytes))
    }

    /// Whether two buffers are the very same bytes of the arena or of an output.
    pub fn coincide(&self, a: BufferId, b: BufferId) -> bool {
        let site = |id: BufferId| {
            (
                self.arena_range(id),
                self.buffers().get(id.0).and_then(|buffer| buffer.place.output()),
            )
        };
        site(a) == site(b) && site(a) != (None, None)
    }

    /// The size of the arena.
    pub fn arena_bytes(&self) -> usize {
        let ranges =
            (0..self.buffers().len()).filter_map(|buffer| self.arena_range(BufferId(buffer)));
        aligned(ranges.map(|range| range.end).max())
    }

    /// The scratch that each thread needs beside the arena.
    pub fn scratch_bytes(&self) -> usize {
        aligned(self.steps().iter().map(|step| step.scratch_bytes).max())
    }
}

fn aligned(bytes: Option<usize>) -> usize {
    bytes.unwrap_or(0).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}
