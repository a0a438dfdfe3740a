//! Where a program's memory lies on the GPU, and how much it is.

use std::ops::Range;

use serigraph_device::{Context, Footprint, Place, Program};

/// Buffers that we place start at multiples of this, as cuBLASLt's workspace must.
const ALIGNMENT: usize = 256;
/// The driver hands out memory in pages of this size.
const PAGE: usize = 2 << 20;

/// The driver keeps a stack of this size for each thread that the GPU can hold.
const STACK_BYTES: u64 = 1 << 10;
/// The rest of its context, with the code of cuBLASLt and of our kernels, and the graphs.
const CONTEXT_BYTES: u64 = 436 << 20;

pub(super) fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// What an allocation of `bytes` takes.
pub(super) fn paged(bytes: usize) -> u64 {
    bytes.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX) as u64
}

/// The slots of each device: one for the run that computes, and with prefetching one more for
/// each buffer of the deepest stream.
pub(crate) fn runs_in_flight(context: Context<'_>) -> usize {
    context.config.prefetch_depth.saturating_add(1)
}

/// One allocation holds the library's workspace, the arena, and then each slot.
pub(crate) struct Layout {
    pub(super) arena: usize,
    first_slot: usize,
    pub(super) slots: usize,
    /// Where each input and each output lies within a slot. The inputs come first.
    pub(super) inputs: Vec<Range<usize>>,
    pub(super) outputs: Vec<Range<usize>>,
    pub(super) slot_bytes: usize,
    pub(crate) footprint: Footprint,
}

impl Layout {
    pub(crate) fn new(program: &Program, context: Context<'_>) -> Self {
        let (mut inputs, mut outputs, mut weights) = (Vec::new(), Vec::new(), 0usize);
        for buffer in program.buffers() {
            match buffer.place {
                Place::Input(position) => inputs.push((position, buffer.bytes)),
                Place::Output(position) => outputs.push((position, buffer.bytes)),
                Place::Weight(_) | Place::Constant(_) => {
                    weights = weights.saturating_add(aligned(buffer.bytes))
                }
                _ => {}
            }
        }
        let mut slot_bytes = 0usize;
        let [inputs, outputs] = [inputs, outputs].map(|mut sizes| {
            sizes.sort_unstable();
            let place = |(_, bytes)| {
                let start = slot_bytes;
                slot_bytes = start.saturating_add(aligned(bytes));
                start..start.saturating_add(bytes)
            };
            sizes.into_iter().map(place).collect()
        });
        let (arena, slots) = (aligned(program.scratch_bytes()), runs_in_flight(context));
        let first_slot = arena.saturating_add(aligned(program.arena_bytes()));
        let target = context.device.target();
        let mut footprint = Footprint::default();
        footprint.reserved =
            CONTEXT_BYTES + STACK_BYTES * (target.tiles() * target.workers()) as u64;
        footprint.weights = paged(weights);
        footprint.working = paged(first_slot.saturating_add(slots.saturating_mul(slot_bytes)));
        Self { arena, first_slot, slots, inputs, outputs, slot_bytes, footprint }
    }

    pub(super) fn slot(&self, slot: usize) -> usize {
        self.first_slot + slot * self.slot_bytes
    }
}
