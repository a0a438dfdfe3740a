//! Loads off-chip weights phase by phase.

use std::collections::HashMap;

use serigraph_device::{Kernel, Lowered};

use crate::config::StorageConfig;

pub(crate) fn has_phases(lowered: &Lowered) -> bool {
    lowered.steps.iter().any(|step| step.origin.placement.phase.is_some())
}

/// Moves the loads of `lowered`, which each come just before their reader, to where the phases'
/// schedule wants them. A phase loads a weight once, however many pieces of the batch read it.
pub(crate) fn load_by_phase(mut lowered: Lowered, config: &StorageConfig) -> Lowered {
    let (preloads, together) = (config.preloads, config.preloads || !config.interleaves);
    // For each phase, the loads with which it starts and its other steps.
    let (mut phases, mut current) = (Vec::<[Vec<_>; 2]>::new(), None);
    let (mut loaded, mut copies) = (HashMap::new(), HashMap::new());
    for mut step in std::mem::take(&mut lowered.steps) {
        // A step may finish an earlier phase's work late, as a copy for a later reader does.
        let phase = Some(step.origin.placement.phase.unwrap_or(0));
        if phase > current {
            current = phase;
            phases.push(Default::default());
            loaded.clear();
        }
        let last = phases.len() - 1;
        let (&Kernel::Load, &[weight], &[copy]) = (&step.kernel, &step.reads[..], &step.writes[..])
        else {
            step.reads.iter_mut().for_each(|read| *read = *copies.get(read).unwrap_or(read));
            phases[last][1].push(step);
            continue;
        };
        let first = *loaded.entry(weight).or_insert(copy);
        match first == copy {
            true if together => phases[last.saturating_sub(preloads.into())][0].push(step),
            true => phases[last][1].push(step),
            false => drop(copies.insert(copy, first)),
        }
    }
    lowered.steps = phases.into_iter().flatten().flatten().collect();
    lowered
}
