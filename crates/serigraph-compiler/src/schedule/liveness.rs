//! When each buffer of the arena is in use, for steps in a given order.

use serigraph_device::{ALIGNMENT, Buffer, BufferId, Place, Program, Step};

/// Bytes that are in use over a run of steps: one buffer, or several that are each written over
/// the one before.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) bytes: usize,
    pub(crate) first: usize,
    pub(crate) last: usize,
}

/// What `buffer` takes of `place`.
pub(crate) fn room(buffer: &Buffer, place: &Place) -> usize {
    let bytes = if buffer.place == *place { buffer.bytes } else { 0 };
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// Whether every buffer that the steps name exists, and is written at most once, before its reads.
/// Steps that are not are left as they are, for the checker to refuse.
pub(crate) fn is_well_formed(buffers: &[Buffer], steps: &[Step]) -> bool {
    let mut used = vec![false; buffers.len()];
    let mut mark = |id: &BufferId| used.get_mut(id.0).map(|used| std::mem::replace(used, true));
    steps.iter().all(|step| {
        step.reads.iter().all(|id| mark(id).is_some())
            && step.writes.iter().all(|id| mark(id) == Some(false))
    })
}

/// The operand that `step` writes its result over, among those of which it is the last reader.
pub(crate) fn overwritten(
    buffers: &[Buffer],
    step: &Step,
    is_last_reader: impl Fn(BufferId) -> bool,
) -> Option<BufferId> {
    let [result] = step.writes[..] else { return None };
    let bytes = buffers.get(result.0)?.bytes;
    let fits = |buffer: &Buffer| buffer.place == Place::Arena && buffer.bytes == bytes && bytes > 0;
    let mut candidates = step.may_overwrite.iter().copied();
    candidates.find(|&id| buffers.get(id.0).is_some_and(fits) && is_last_reader(id))
}

/// For each buffer, the position of the last step that reads it.
pub(crate) fn last_reads(buffers: usize, steps: &[&Step]) -> Vec<Option<usize>> {
    let mut last = vec![None; buffers];
    for (position, step) in steps.iter().enumerate() {
        step.reads.iter().filter(|id| id.0 < buffers).for_each(|id| last[id.0] = Some(position));
    }
    last
}

/// Takes out of the arena each buffer that steps turn into an output by writing over it.
pub(crate) fn move_into_outputs(buffers: &mut [Buffer], steps: &[&Step]) {
    let last = last_reads(buffers.len(), steps);
    for (position, step) in steps.iter().enumerate().rev() {
        let place = |id: &BufferId| buffers.get(id.0).map(|buffer| &buffer.place);
        if let Some(output) = step.writes.first().and_then(place).and_then(Place::output)
            && !step.reads.iter().any(|id| place(id) == Some(&Place::InOutput(output)))
            && let Some(operand) = overwritten(buffers, step, |id| last[id.0] == Some(position))
        {
            buffers[operand.0].place = Place::InOutput(output);
        }
    }
}

/// The blocks of one place, in the order of their first steps.
pub(crate) struct Liveness {
    pub(crate) blocks: Vec<Block>,
    /// For each buffer, its position among them.
    pub(crate) block_of: Vec<Option<usize>>,
    steps: usize,
}

impl Liveness {
    pub(crate) fn new(buffers: &[Buffer], steps: &[&Step], place: &Place) -> Self {
        let last = last_reads(buffers.len(), steps);
        let (mut blocks, mut block_of) = (Vec::new(), vec![None::<usize>; buffers.len()]);
        for (position, step) in steps.iter().enumerate() {
            let operand = overwritten(buffers, step, |id| last[id.0] == Some(position));
            for &BufferId(id) in &step.writes {
                let bytes = buffers.get(id).map_or(0, |buffer| room(buffer, place));
                if bytes == 0 {
                    continue;
                }
                let block = operand.and_then(|operand| block_of[operand.0]).unwrap_or_else(|| {
                    blocks.push(Block { bytes, first: position, last: position });
                    blocks.len() - 1
                });
                blocks[block].last = last[id].unwrap_or(position).max(position);
                block_of[id] = Some(block);
            }
        }
        Self { blocks, block_of, steps: steps.len() }
    }

    /// The bytes that are in use during each step.
    pub(crate) fn profile(&self) -> impl Iterator<Item = usize> + use<> {
        let mut changes = vec![0i128; self.steps + 1];
        for block in &self.blocks {
            changes[block.first] += block.bytes as i128;
            changes[block.last + 1] -= block.bytes as i128;
        }
        changes.into_iter().take(self.steps).scan(0, |live, change| {
            *live += change;
            Some(usize::try_from(*live).unwrap_or(usize::MAX))
        })
    }

    pub(crate) fn peak(&self) -> usize {
        self.profile().max().unwrap_or(0)
    }
}

/// The bytes of the arena that are in use during each step.
pub fn live_bytes(program: &Program) -> Vec<usize> {
    let steps = Vec::from_iter(program.steps());
    Liveness::new(program.buffers(), &steps, &Place::Arena).profile().collect()
}

/// The most bytes that are live at once. No layout of these steps can have a smaller arena.
pub fn arena_lower_bound(program: &Program) -> usize {
    live_bytes(program).into_iter().max().unwrap_or(0)
}
