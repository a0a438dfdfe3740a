//! Moves weights off chip, and loads each into the arena ahead of the steps that read it.

use std::collections::HashMap;

use serigraph_device::{BufferId, Kernel, Lowered, Place, Program, Step};

/// A loaded weight is not held for a reader that comes more steps than this after the last.
const FAR: usize = 64;

/// A copy into the arena, and the position of the first step that reads it.
struct Load {
    step: Step,
    bytes: usize,
    due: usize,
}

/// `lowered` with the weights at the positions that are `off_chip` made [`Place::Remote`].
///
/// A load starts as early as keeps the bytes that wait for their first reader within `window`, and
/// at the latest just before that reader. A step that reads little of a weight reads it where it
/// is, and so does one that can read it `in_pieces`.
pub fn stream(
    mut lowered: Lowered,
    off_chip: impl Fn(usize) -> bool,
    window: usize,
    in_pieces: bool,
) -> Lowered {
    for buffer in &mut lowered.buffers {
        if let Place::Weight(position) = buffer.place
            && off_chip(position)
        {
            buffer.place = Place::Remote(position);
        }
    }
    let mut steps = std::mem::take(&mut lowered.steps);
    for step in steps.iter_mut().filter(|step| step.pieces(&lowered.buffers).is_some()) {
        if in_pieces {
            step.scratch_bytes = step.scratch_bytes.saturating_add(step.piece_bytes);
        } else {
            (step.sparse_reads, step.piece_bytes) = (Vec::new(), 0);
        }
    }
    let loads = redirect_reads(&mut steps, &mut lowered, window);

    lowered.buffers.shrink_to_fit();
    lowered.steps.reserve_exact(steps.len() + loads.len());
    let mut arriving = vec![0usize; steps.len()];
    let (mut loads, mut waiting) = (loads.into_iter().peekable(), 0usize);
    for (position, step) in steps.into_iter().enumerate() {
        waiting -= arriving[position];
        while let Some(load) =
            loads.next_if(|load| load.due == position || load.bytes <= window - waiting)
        {
            if load.due > position {
                waiting += load.bytes;
                arriving[load.due] += load.bytes;
            }
            lowered.steps.push(load.step);
        }
        lowered.steps.push(step);
    }
    lowered
}

/// Makes `steps` read arena copies of the remote weights, and returns the loads that fill those.
fn redirect_reads(steps: &mut [Step], lowered: &mut Lowered, window: usize) -> Vec<Load> {
    let (mut loads, mut loaded) = (Vec::new(), 0usize);
    // Each weight's latest copy, its latest reader, and the bytes that had been loaded by then.
    let mut copies: HashMap<BufferId, (BufferId, usize, usize)> = HashMap::new();
    for (position, step) in steps.iter_mut().enumerate() {
        for read in step.reads.iter_mut().filter(|read| !step.sparse_reads.contains(read)) {
            let remote =
                lowered.buffers.get(read.0).filter(|b| matches!(b.place, Place::Remote(_)));
            let Some(bytes) = remote.map(|buffer| buffer.bytes) else { continue };
            let near = |&&(_, reader, then): &&(BufferId, usize, usize)| {
                reader == position || position - reader <= FAR && loaded - then <= window
            };
            let copy = copies.get(read).filter(near).map(|held| held.0).unwrap_or_else(|| {
                let copy = lowered.add_buffer(Place::Arena, bytes);
                let step = Step::new(step.origin.clone(), Kernel::Load, vec![*read], copy);
                loads.push(Load { step, bytes, due: position });
                loaded = loaded.saturating_add(bytes);
                copy
            });
            copies.insert(std::mem::replace(read, copy), (copy, position, loaded));
        }
    }
    loads
}

/// The bytes that each run of `program` loads from off chip, whole or in pieces.
pub fn loaded_bytes(program: &Program) -> u64 {
    let loaded = program.steps().iter().filter_map(|step| match step.kernel {
        Kernel::Load => step.writes.first(),
        _ => step.pieces(program.buffers()),
    });
    let buffers = loaded.filter_map(|id| program.buffers().get(id.0));
    buffers.fold(0, |total, buffer| total.saturating_add(buffer.bytes as u64))
}
