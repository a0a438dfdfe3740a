//! Hands outputs over as soon as they exist, so that a program never holds them all.

use serigraph_device::{BufferId, Kernel, Lowered, Place, Step};

/// `lowered` with each of the `groups` of outputs kept in the arena, and given to one
/// [`Kernel::Send`]. If `ordered`, no order of the steps can make one send pass another.
pub(crate) fn send(mut lowered: Lowered, groups: &[Vec<usize>], ordered: bool) -> Lowered {
    let mut sent = vec![None; groups.iter().flatten().max().map_or(0, |last| last + 1)];
    let mut is_sent = vec![false; lowered.buffers.len()];
    let wanted = std::collections::HashSet::<_>::from_iter(groups.iter().flatten());
    for (id, buffer) in lowered.buffers.iter_mut().enumerate() {
        if let Place::Output(position) = buffer.place
            && wanted.contains(&position)
        {
            (buffer.place, sent[position], is_sent[id]) = (Place::Arena, Some(BufferId(id)), true);
        }
    }

    // A backend may copy its outputs into their layout last of all. Those steps go as early as they
    // can. A step's rank is the position that it follows, and then its place in that queue.
    let mut steps = Vec::new();
    let mut ready = vec![None::<usize>; lowered.buffers.len()];
    for (position, step) in std::mem::take(&mut lowered.steps).into_iter().enumerate() {
        let after = step.reads.iter().filter_map(|id| ready[id.0]).max();
        let only_copies = step.flops == 0 && step.writes.iter().all(|id| is_sent[id.0]);
        let rank = after.filter(|_| only_copies).unwrap_or(position);
        step.writes.iter().for_each(|id| ready[id.0] = Some(rank));
        steps.push((rank, step));
    }
    let origins = Vec::from_iter(steps.iter().map(|(_, step)| step.origin.clone()));
    let mut previous = None::<(usize, BufferId)>;
    for group in groups {
        let mut reads = Vec::from_iter(group.iter().filter_map(|&position| sent[position]));
        let mut rank = reads.iter().filter_map(|id| ready[id.0]).max().unwrap_or(0);
        if let Some((earlier, token)) = previous.filter(|_| ordered) {
            rank = rank.max(earlier);
            reads.push(token);
        }
        let token = lowered.add_buffer(Place::Arena, 0);
        let origin = origins.get(rank).cloned().unwrap_or_default();
        steps.push((rank, Step::new(origin, Kernel::Send(group.clone()), reads, token)));
        previous = Some((rank, token));
    }
    steps.sort_by_key(|&(rank, _)| rank);
    lowered.steps.extend(steps.into_iter().map(|(rank, mut step)| {
        // A change of phase would stand in the scheduler's way.
        step.origin.placement = origins.get(rank).map(|own| own.placement).unwrap_or_default();
        step
    }));
    lowered
}
