//! How many micro-batches are in progress at once.
//!
//! A lane is a host thread that takes one micro-batch at a time through all the stages of one
//! replica. Several lanes on a replica make a pipeline, since each device admits only so many.

use serigraph_compiler::{Route, RunSchedule};

use crate::config::Config;

/// As many as a session may have threads. Any further replicas go without work.
const MOST_LANES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Lanes {
    pub count: usize,
    /// The threads that they share.
    pub threads: usize,
    /// The replicas that have work. Lane `n` serves replica `n % replicas`.
    pub replicas: usize,
    /// The most lanes that one device runs at once, if it could be asked to run more.
    pub per_device: Option<usize>,
    /// Whether the lanes' own threads compute, each lane in an arena of its own.
    pub compute: bool,
    /// What they hold of the host's memory: those arenas, and the tensors between stages.
    pub host_bytes: u64,
}

impl Lanes {
    pub fn new(schedule: &RunSchedule, config: &Config) -> Self {
        let (topology, workforce) = (schedule.topology, schedule.host.map(|_| schedule.workforce));
        let threads = workforce.map_or(config.device.host_threads(), |workforce| workforce.threads);
        let (micro_batches, devices) = (schedule.batch.rows.count(), schedule.footprints.len());
        let staged = schedule.routes.iter().any(|route| route.programs.len() > 1);
        let in_flight =
            config.backend.granularity(config.context()).runs_in_flight.map(|n| n.max(1));
        let members = topology.replicas * if staged { devices } else { 1 };
        let wanted = match in_flight {
            _ if staged && !topology.pipelined => topology.replicas,
            Some(runs) => runs.saturating_mul(members),
            None => threads.max(members),
        };
        let count = wanted
            .min(micro_batches.saturating_mul(config.options.batches_per_step()))
            .min(workforce.map_or(usize::MAX, |workforce| workforce.lanes))
            .min(MOST_LANES);
        let most =
            |bytes: fn(&Route) -> usize| schedule.routes.iter().map(bytes).max().unwrap_or(0);
        let carried = most(|route| route.split.carried().fold(0, usize::saturating_add));
        let mut host_bytes = carried.saturating_mul(count);
        if in_flight.is_none() {
            let arena =
                most(|route| route.programs.iter().map(|p| p.arena_bytes()).max().unwrap_or(0));
            let scratch =
                most(|route| route.programs.iter().map(|p| p.scratch_bytes()).max().unwrap_or(0));
            let all = [arena.saturating_mul(count), scratch.saturating_mul(threads.max(count))];
            host_bytes = all.into_iter().fold(host_bytes, usize::saturating_add);
        }
        Self {
            count,
            threads,
            replicas: topology.replicas.min(count),
            per_device: (staged && topology.pipelined)
                .then(|| in_flight.unwrap_or(wanted.div_ceil(members))),
            compute: in_flight.is_none(),
            host_bytes: host_bytes as u64,
        }
    }
}
