//! Verifies a training plan's memory by counting what it holds. It shares nothing with the planner.

use std::collections::HashSet;

use serigraph_device::{Context, Place};

use super::TrainingSchedule;
use crate::CompileError;

/// Checks that no device holds more arena, resident weights and accumulators than `schedule` says,
/// and that this is within its budget.
pub(crate) fn check_memory(
    schedule: &TrainingSchedule,
    context: Context<'_>,
) -> Result<(), CompileError> {
    let is_shared = context.device.target().memory_bytes().is_none();
    let stages = || schedule.routes.iter().flat_map(|route| &route.stages);
    for (tenant, footprint) in schedule.footprints.iter().enumerate() {
        let own = || stages().filter(|stage| is_shared || stage.device == tenant);
        let mut weights = HashSet::new();
        for program in own().map(|stage| &stage.program) {
            for buffer in program.buffers() {
                if let Place::Weight(at) = buffer.place {
                    weights
                        .extend(program.weights()[at].parameter().map(|name| (name, buffer.bytes)));
                }
            }
        }
        let mut held: u128 = weights.into_iter().map(|(_, bytes)| bytes as u128).sum();
        let arena = own().map(|stage| stage.program.arena_bytes()).max().unwrap_or(0) as u128;
        if is_shared {
            let lanes = if schedule.routes[0].stages.len() > 1 { 1 } else { schedule.lanes };
            let whole =
                schedule.homes.variables.iter().filter(|own| own.accumulator == Default::default());
            let sums: u128 = whole.map(|own| 4 * own.info.elements() as u128).sum();
            held += (arena * lanes as u128 + sums) * schedule.topology.replicas as u128;
        } else {
            held += arena;
        }
        let (planned, limit) = (footprint.total(), context.memory_limit.unwrap_or(u64::MAX));
        if held.min(u64::MAX.into()) > planned.into() || planned > limit {
            let what =
                format!("device {tenant} holds {held} bytes, and is planned {planned} of {limit}");
            return Err(CompileError::Unsound(what));
        }
    }
    Ok(())
}
