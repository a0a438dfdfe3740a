//! Verifies a schedule by counting what its programs hold.

use foldhash::HashSet;
use serigraph_device::Place;

use crate::compiler::Compiler;
use crate::error::CompileError;
use crate::plan::Schedule;

impl Compiler<'_> {
    /// Checks that no device holds more than the `schedule` of a run says, and that this is within its budget.
    pub fn check_memory<B>(&self, schedule: &Schedule<B>) -> Result<(), CompileError> {
        let Self { backend, context, .. } = self;
        let fault = |what: String| Err(CompileError::Unsound(what));
        let mut held = vec![0u128; schedule.footprints.len()];
        for route in &schedule.routes {
            let mut taken = vec![(0, 0, 0); held.len()];
            for (stage, program) in route.split.stages.iter().zip(&route.programs) {
                let Some((reserved, weights, working)) = taken.get_mut(stage.device) else {
                    return fault(format!("the memory of device {} is not planned", stage.device));
                };
                if schedule.host.is_none() {
                    let footprint = backend.footprint(program, context.on_member(stage.device));
                    *reserved = u128::from(footprint.reserved).max(*reserved);
                    *weights += u128::from(footprint.weights);
                    let own = u128::from(footprint.working);
                    *working = if self.config.placement.runs_phases_in_series() {
                        own.max(*working)
                    } else {
                        own + *working
                    };
                }
            }
            held.iter_mut()
                .zip(taken)
                .for_each(|(most, own)| *most = (own.0 + own.1 + own.2).max(*most));
        }
        if schedule.host.is_some() {
            // What a plan sets aside for the compiler is no room for its runs.
            let reserved = schedule.footprints.iter().map(|footprint| footprint.reserved);
            let reserved = reserved.fold(self.host.reserved, u64::max);
            held.fill(u128::from(reserved) + host_bytes(schedule));
        }
        let mut devices = held.into_iter().zip(&schedule.footprints).enumerate();
        devices.try_for_each(|(device, (held, planned))| {
            verdict(device, held, planned.total(), self.limit())
        })
    }
}

/// Each resident weight once, an arena for each lane, and scratch for each thread.
fn host_bytes<B>(schedule: &Schedule<B>) -> u128 {
    let (lanes, threads) = (schedule.workforce.lanes, schedule.workforce.threads);
    let (mut weights, mut arena, mut scratch) = (HashSet::default(), 0, 0);
    for program in schedule.routes.iter().flat_map(|route| &route.programs) {
        weights.extend(program.buffers().iter().filter_map(|buffer| match buffer.place {
            Place::Weight(position) => program.weights().get(position),
            _ => None,
        }));
        (arena, scratch) = (program.arena_bytes().max(arena), program.scratch_bytes().max(scratch));
    }
    let weights: u128 = weights.into_iter().map(|spec| spec.bytes as u128).sum();
    weights + arena as u128 * lanes as u128 + scratch as u128 * threads as u128
}

/// Checks that no device holds more arena, resident weights and `accumulators` than the `schedule` of
/// a training step says, and that this is within its budget.
#[cfg(feature = "train")]
pub(crate) fn check_step<B>(
    schedule: &Schedule<B>,
    accumulators: u128,
    limit: u64,
) -> Result<(), CompileError> {
    let stages =
        || schedule.routes.iter().flat_map(|route| route.split.stages.iter().zip(&route.programs));
    for (device, footprint) in schedule.footprints.iter().enumerate() {
        let own = stages().filter(|(stage, _)| schedule.host.is_some() || stage.device == device);
        let (mut weights, mut arena) = (HashSet::default(), 0);
        for (_, program) in own {
            arena = arena.max(program.arena_bytes() as u128);
            for buffer in program.buffers() {
                if let Place::Weight(at) = buffer.place {
                    weights
                        .extend(program.weights()[at].parameter().map(|name| (name, buffer.bytes)));
                }
            }
        }
        let lanes =
            if schedule.routes[0].programs.len() > 1 { 1 } else { schedule.workforce.lanes };
        let working = match schedule.host {
            Some(_) => (arena * lanes as u128 + accumulators) * schedule.topology.replicas as u128,
            None => arena,
        };
        let held = working + weights.into_iter().map(|(_, bytes)| bytes as u128).sum::<u128>();
        verdict(device, held, footprint.total(), limit)?;
    }
    Ok(())
}

fn verdict(device: usize, held: u128, planned: u64, limit: u64) -> Result<(), CompileError> {
    let fault = |what: String| Err(CompileError::Unsound(what));
    match u64::try_from(held).unwrap_or(u64::MAX) {
        held if held > planned => {
            fault(format!("device {device} holds {held} bytes, not {planned}"))
        }
        _ if planned > limit => fault(format!("device {device} takes {planned} bytes, of {limit}")),
        _ => Ok(()),
    }
}
