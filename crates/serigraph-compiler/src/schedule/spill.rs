//! Keeps activations in a file while they wait for their readers.

use std::collections::BTreeSet;

use serigraph_device::{BufferId, Kernel, Lowered, Place, Program, Step};

use super::liveness::{Liveness, is_well_formed, move_into_outputs, overwritten, room};

/// `lowered` with activations spilled wherever more than `limit` bytes would be live, those that
/// are read latest first. A step's own buffers stay, and so do those that the options keep on chip,
/// so the limit may not be met.
pub fn spill(mut lowered: Lowered, limit: usize) -> Lowered {
    // What lies in an output would free nothing.
    move_into_outputs(&mut lowered.buffers, &Vec::from_iter(&lowered.steps));
    spill_with(lowered, |_| false, limit)
}

/// The most bytes of the arena that `lowered` needs at once.
pub(crate) fn live_peak(lowered: &Lowered) -> usize {
    Liveness::new(&lowered.buffers, &Vec::from_iter(&lowered.steps), &Place::Arena).peak()
}

/// The bytes that each run of `program` writes to its file.
pub fn spilled_bytes(program: &Program) -> u64 {
    let spilled = program.buffers().iter().filter(|buffer| buffer.place == Place::Spilled);
    spilled.fold(0, |total, buffer| total.saturating_add(buffer.bytes as u64))
}

/// What has become of one of the backend's buffers.
#[derive(Clone, Default)]
struct Activation {
    /// The positions of the steps that are yet to read it, the last first.
    readers: Vec<usize>,
    in_arena: Option<BufferId>,
    in_file: Option<BufferId>,
}

/// [`spill`], where a buffer that is `off_chip` also leaves before any step that does not use it.
pub(crate) fn spill_with(
    mut lowered: Lowered,
    off_chip: impl Fn(usize) -> bool,
    limit: usize,
) -> Lowered {
    if !is_well_formed(&lowered.buffers, &lowered.steps) {
        return lowered;
    }
    let steps = std::mem::take(&mut lowered.steps);
    let sizes = Vec::from_iter(lowered.buffers.iter().map(|b| room(b, &Place::Arena) as u128));
    let mut all = vec![Activation::default(); sizes.len()];
    for (position, step) in steps.iter().enumerate().rev() {
        step.reads.iter().for_each(|id| all[id.0].readers.push(position));
    }
    all.iter_mut().for_each(|activation| activation.readers.dedup());

    // Those in the arena that may leave, the first to go at the end.
    let (mut waiting, mut live) = (BTreeSet::new(), 0u128);
    for (position, mut step) in steps.into_iter().enumerate() {
        let mut operands = Vec::new();
        for &BufferId(id) in &step.reads {
            let is_made = all[id].in_arena.or(all[id].in_file).is_some();
            if all[id].readers.pop_if(|&mut reader| reader == position).is_some() && is_made {
                waiting.remove(&(off_chip(id), position, id));
                operands.push(id);
            }
        }
        let missing =
            Vec::from_iter(operands.iter().copied().filter(|&id| all[id].in_arena.is_none()));
        let results = Vec::from_iter(step.writes.iter().map(|id| id.0).filter(|&id| sizes[id] > 0));
        live += missing.iter().chain(&results).map(|&id| sizes[id]).sum::<u128>();
        let is_last = |id: BufferId| all[id.0].readers.is_empty();
        let shared = overwritten(&lowered.buffers, &step, is_last).map_or(0, |id| sizes[id.0]);

        let mut transfer = |kernel, from: BufferId, place| {
            let to = lowered.add_buffer(place, lowered.buffers[from.0].bytes);
            lowered.steps.push(Step::new(step.origin.clone(), kernel, vec![from], to));
            to
        };
        while let Some(&(must, _, id)) = waiting.last()
            && (must || live.saturating_sub(shared) > limit as u128)
        {
            waiting.pop_last();
            live -= sizes[id];
            if let (Some(copy), None) = (all[id].in_arena.take(), all[id].in_file) {
                all[id].in_file = Some(transfer(Kernel::Store, copy, Place::Spilled));
            }
        }
        for id in missing {
            all[id].in_arena =
                all[id].in_file.map(|file| transfer(Kernel::Reload, file, Place::Arena));
        }
        for id in step.reads.iter_mut().chain(&mut step.sparse_reads).chain(&mut step.may_overwrite)
        {
            *id = all.get(id.0).and_then(|activation| activation.in_arena).unwrap_or(*id);
        }
        lowered.steps.push(step);

        results.iter().for_each(|&id| all[id].in_arena = Some(BufferId(id)));
        for id in operands.into_iter().chain(results) {
            match all[id].readers.last() {
                None => live -= sizes[id],
                Some(_) if lowered.buffers[id].stays_on_chip => {}
                Some(&next) => _ = waiting.insert((off_chip(id), next, id)),
            }
        }
    }
    lowered
}
