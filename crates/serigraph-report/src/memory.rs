//! What takes a plan's memory, by kind and over time.

use std::collections::HashMap;

use serigraph_compiler::{HostUse, RunSchedule, live_bytes};
use serigraph_device::{Kernel, Program};
use serigraph_runtime::config::Config;

use super::estimate::Estimate;

/// The samples of all devices together, within [`SAMPLES_EACH`]. They bound the page's size.
const SAMPLES: usize = 2400;
const SAMPLES_EACH: (usize, usize) = (40, 480);

/// Memory that one limit applies to: a device's own, or the host's.
#[derive(Clone, Debug)]
pub(super) struct Pool {
    pub(super) name: String,
    pub(super) limit: Option<u64>,
    pub(super) kinds: Vec<(String, u64)>,
}

impl Pool {
    pub(super) fn total(&self) -> u64 {
        self.kinds.iter().fold(0, |total, kind| total.saturating_add(kind.1))
    }
}

pub(super) fn pools(schedule: &RunSchedule, config: &Config) -> Vec<Pool> {
    let limit = config.context().memory_limit;
    let pool = |name: String, kinds: &[(&str, u64)]| {
        let kinds = kinds.iter().filter(|kind| kind.1 > 0);
        Pool { name, limit, kinds: kinds.map(|&(kind, bytes)| (kind.into(), bytes)).collect() }
    };
    if let Some(HostUse { needs, .. }) = schedule.host {
        let workforce = schedule.workforce;
        let (footprint, beside) = (schedule.footprints[0], config.budget.beside.unwrap_or(0));
        let programs = schedule.routes.iter().flat_map(|route| &route.programs);
        let arena = programs.map(|program| program.arena_bytes() as u64).max().unwrap_or(0);
        let [arenas, lanes] = [arena, needs.lane].map(|n| n.saturating_mul(workforce.lanes as u64));
        let running = workforce.bytes(needs);
        let kinds = [
            ("process", beside),
            ("model", footprint.reserved - beside),
            ("weights", footprint.weights),
            ("arenas", arenas),
            ("inputs and outputs", lanes - arenas),
            ("scratch", running - lanes),
            ("compiling", footprint.working - running),
        ];
        return vec![pool("host".into(), &kinds)];
    }
    let route = &schedule.routes[0];
    let pools = schedule.footprints.iter().enumerate().map(|(device, footprint)| {
        let own = route.split.stages.iter().zip(&route.programs).filter(|s| s.0.device == device);
        let arenas = own.fold(0u64, |sum, (_, p)| sum.saturating_add(p.arena_bytes() as u64));
        let kinds = [
            ("driver", footprint.reserved),
            ("weights", footprint.weights),
            ("arenas", footprint.working.min(arenas)),
            ("inputs and outputs", footprint.working.saturating_sub(arenas)),
        ];
        pool(format!("device {device}"), &kinds)
    });
    pools.collect()
}

/// The bytes of an arena that are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Live {
    pub(super) activations: u64,
    pub(super) streamed: u64,
}

impl Live {
    pub(super) fn total(self) -> u64 {
        self.activations + self.streamed
    }
}

/// A device's arena while the largest micro-batch goes through its stages.
#[derive(Clone, Debug)]
pub(super) struct Usage {
    pub(super) seconds: f64,
    /// The fullest moment of each equal part of that time.
    pub(super) samples: Vec<Live>,
    /// The size of its largest arena.
    pub(super) arena_bytes: u64,
    /// The node at which it is fullest.
    pub(super) fullest: String,
}

pub(super) fn usage(schedule: &RunSchedule, estimate: &Estimate) -> Vec<Usage> {
    let (route, devices) = (&schedule.routes[0], schedule.footprints.len());
    let count = (SAMPLES / devices).clamp(SAMPLES_EACH.0, SAMPLES_EACH.1);
    let usage = (0..devices).map(|device| {
        let stages = route.split.stages.iter().zip(route.programs.iter().zip(&estimate.stages));
        let own = stages.filter(|(stage, _)| stage.device == device).map(|(_, own)| own);
        let seconds: f64 = own.clone().map(|(_, time)| time.total()).sum();
        let sample_at = |time: f64| ((time / seconds * count as f64) as usize).min(count - 1);
        let (mut samples, mut fullest) = (vec![Live::default(); count], (0, ""));
        let (mut begun, mut first) = (0.0, 0);
        for (program, time) in own.clone() {
            for ((live, step), end) in live(program).zip(program.steps()).zip(&time.ends) {
                let last = sample_at(begun + end).max(first);
                for sample in &mut samples[first..=last] {
                    *sample = std::cmp::max_by_key(*sample, live, |live| live.total());
                }
                if live.total() > fullest.0 {
                    fullest = (live.total(), &step.origin.name);
                }
                first = last;
            }
            begun += time.total();
        }
        let arena_bytes = own.map(|(program, _)| program.arena_bytes() as u64).max().unwrap_or(0);
        Usage { seconds, samples, arena_bytes, fullest: fullest.1.into() }
    });
    usage.collect()
}

/// What is in the arena during each step.
fn live(program: &Program) -> impl Iterator<Item = Live> {
    // A loaded weight is there from its load to its last reader.
    let (steps, mut held) = (program.steps(), HashMap::new());
    for (position, step) in steps.iter().enumerate() {
        for id in &step.reads {
            held.entry(id).and_modify(|(_, last)| *last = position);
        }
        if step.kernel == Kernel::Load {
            held.extend(step.writes.iter().map(|id| (id, (position, position))));
        }
    }
    let mut changes = vec![0i128; steps.len() + 1];
    for (id, (first, last)) in held {
        changes[first] += program.buffers()[id.0].bytes as i128;
        changes[last + 1] -= program.buffers()[id.0].bytes as i128;
    }
    live_bytes(program).into_iter().zip(changes).scan(0, |loaded, (total, change)| {
        *loaded += change;
        let streamed = (*loaded as u64).min(total as u64);
        Some(Live { activations: total as u64 - streamed, streamed })
    })
}
