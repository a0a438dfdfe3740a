//! Fills the planner's model of time with the seconds of each step, and draws up a timeline.

use std::ops::Range;

use serigraph_compiler::RunSchedule;
use serigraph_compiler::cost::Pace;
use serigraph_core::DeviceType;
use serigraph_device::{BufferId, Kernel, Place, Program, Step};
use serigraph_runtime::config::Config;
use serigraph_runtime::lanes::Lanes;
use serigraph_sharding::{Port, Stage, Stages};

use super::rates::Rates;

/// The intervals that are played out, about. Later micro-batches follow at the steady beat.
const MOST_INTERVALS: usize = 1024;
const MOST_MICRO_BATCHES: usize = 48;

/// The share of its time in which a host thread waits for neither memory nor another thread.
const BUSY: f64 = 0.9;

/// What time goes to.
#[derive(Clone, Copy)]
pub(super) enum TimeUse {
    Arithmetic,
    Traffic,
    Streaming,
    Transfers,
    Overhead,
    Fill,
}

impl TimeUse {
    pub(super) const NAMES: [&str; 6] = [
        "arithmetic",
        "memory traffic",
        "streaming",
        "transfers",
        "starting steps",
        "pipeline fill",
    ];
}

type TimeUses = [f64; TimeUse::NAMES.len()];

/// One micro-batch in one stage.
#[derive(Clone, Debug, Default)]
pub(super) struct StageTime {
    parts: TimeUses,
    /// When each step ends.
    pub(super) ends: Vec<f64>,
}

impl StageTime {
    /// `computing` gives a step's time where its backend knows better than the rates.
    fn new(
        (split, stage): (&Stages, &Stage),
        program: &Program,
        rates: Rates,
        computing: impl Fn(&Step) -> Option<f64>,
    ) -> Self {
        let (mut time, buffers) = (Self::default(), program.buffers());
        let bytes = |id: &BufferId| buffers[id.0].bytes as f64;
        let transfer = |port: Port, bytes: usize| match port {
            Port::Result(at) if at >= split.outputs.len() => bytes as f64 / rates.device_link,
            _ => bytes as f64 / rates.host_link,
        };
        let (mut arriving, mut leaving) = (0.0, 0.0);
        for buffer in buffers {
            match buffer.place {
                Place::Input(at) => arriving += transfer(stage.reads[at], buffer.bytes),
                Place::Output(at) => {
                    leaving += transfer(Port::Result(stage.writes[at]), buffer.bytes);
                }
                _ => {}
            }
        }
        time.spend(TimeUse::Transfers, arriving);
        let is_weight = |id: &BufferId| matches!(buffers[id.0].place, Place::Weight(_));
        // The bytes of weights read so far, and that count at each one's last use, in the run before.
        let (mut read_so_far, mut last_use) = (0.0, vec![0.0; buffers.len()]);
        let mut since_last_use = |id: &BufferId| {
            read_so_far += bytes(id);
            read_so_far - std::mem::replace(&mut last_use[id.0], read_so_far)
        };
        let reads = program.steps().iter().flat_map(|step| &step.reads);
        reads.filter(|id| is_weight(id)).for_each(|id| _ = since_last_use(id));
        let mut is_far = |id: &&BufferId| {
            (if is_weight(id) { since_last_use(id) } else { bytes(id) }) > rates.cached as f64
        };
        let (mut link_free, mut arrivals) = (0f64, vec![0f64; buffers.len()]);
        for step in program.steps() {
            let written: f64 = step.writes.iter().map(bytes).sum();
            let mut start = step.reads.iter().map(|id| arrivals[id.0]).fold(0.0, f64::max);
            if step.kernel == Kernel::Load {
                link_free = link_free.max(time.total()) + written / rates.streaming;
                step.writes.iter().for_each(|id| arrivals[id.0] = link_free);
                start = if rates.overlaps { start } else { link_free };
            }
            time.spend(TimeUse::Streaming, start - time.total());
            if matches!(step.kernel, Kernel::Store | Kernel::Reload) {
                time.spend(TimeUse::Streaming, written / rates.streaming);
            } else if step.kernel != Kernel::Load {
                // A gather reads as much of its table as it writes.
                let read = |id| match step.sparse_reads.contains(id) && step.piece_bytes == 0 {
                    true => written,
                    false => bytes(id),
                };
                let remote = |id: &&BufferId| matches!(buffers[id.0].place, Place::Remote(_));
                let fetched: f64 = step.reads.iter().filter(remote).map(read).sum();
                time.spend(TimeUse::Streaming, fetched / rates.streaming);
                let moved = step.writes.iter().filter(&mut is_far).map(bytes).sum::<f64>()
                    + step.reads.iter().filter(&mut is_far).map(read).sum::<f64>();
                let arithmetic = computing(step).unwrap_or(step.flops as f64 / rates.flops);
                time.spend(TimeUse::Arithmetic, arithmetic);
                time.spend(TimeUse::Traffic, moved / rates.memory - arithmetic);
                time.spend(TimeUse::Overhead, 1.0 / rates.steps);
            }
            time.ends.push(time.total());
        }
        time.spend(TimeUse::Transfers, leaving);
        time
    }

    /// Time that hides behind something else comes as less than none.
    fn spend(&mut self, part: TimeUse, seconds: f64) {
        self.parts[part as usize] += seconds.max(0.0);
    }

    pub(super) fn total(&self) -> f64 {
        self.parts.iter().sum()
    }
}

/// A micro-batch's interval on the device of one stage.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Interval {
    pub(super) micro_batch: usize,
    pub(super) stage: usize,
    pub(super) device: usize,
    pub(super) seconds: Range<f64>,
}

/// The batch on the first replica, which has the most micro-batches.
#[derive(Clone, Debug)]
pub(super) struct Estimate {
    /// They add up to the batch's time.
    parts: TimeUses,
    /// For the largest micro-batch.
    pub(super) stages: Vec<StageTime>,
    /// The replica's micro-batches.
    pub(super) depth: usize,
    /// The intervals of the first few.
    pub(super) intervals: Vec<Interval>,
}

impl Estimate {
    pub(super) fn new(schedule: &RunSchedule, lanes: Lanes, config: &Config) -> Self {
        let (topology, rows) = (schedule.topology, &schedule.batch.rows);
        let lanes_each = if topology.pipelined { lanes.count.div_ceil(lanes.replicas) } else { 1 };
        let at_work = lanes.replicas * lanes_each.min(schedule.footprints.len());
        let threads = lanes.threads as f64 / at_work as f64;
        let rates = Rates::new(config.device.target(), config.options.compute_precision(), threads);
        let on_host = config.device.target().device_type() == DeviceType::Cpu;
        let beat = on_host.then(|| config.backend.calibrate()).flatten();
        let computing = |program: &Program, step: &Step| {
            let (beat, effort) = (beat?, config.backend.effort(program, step));
            // Lanes that work side by side each have a step of their own to share out.
            let takers = effort.threads as f64 * (lanes.count as f64 / at_work as f64).max(1.0);
            Some(effort.beats? * beat / threads.min(takers) / BUSY)
        };
        let mut routes = Vec::from_iter(schedule.routes.iter().map(|route| {
            let stages = route.split.stages.iter().zip(&route.programs);
            Vec::from_iter(stages.map(|(stage, program)| {
                (
                    stage.device,
                    StageTime::new((&route.split, stage), program, rates, |step| {
                        computing(program, step)
                    }),
                )
            }))
        }));

        let depth =
            rows.count().saturating_mul(config.options.batches_per_step()).div_ceil(lanes.replicas);
        let played = (MOST_INTERVALS / routes[0].len()).clamp(1, MOST_MICRO_BATCHES).min(depth);
        let played = Vec::from_iter((0..played).map(|number| {
            let size = rows.range(number * lanes.replicas % rows.count()).unwrap_or_default().len();
            &routes[schedule.routes.iter().position(|route| route.rows == size).unwrap_or(0)]
        }));
        let lengths = |route: &&Vec<(usize, StageTime)>| {
            Vec::from_iter(route.iter().map(|(device, time)| (*device, time.total())))
        };
        let intervals = play(&Vec::from_iter(played.iter().map(lengths)), lanes_each);

        // A pipeline's pace is that of its busiest device. Otherwise every stage counts.
        let load = |device: usize| -> f64 {
            routes[0].iter().filter(|stage| stage.0 == device).map(|stage| stage.1.total()).sum()
        };
        let (devices, pipelined) = (0..schedule.footprints.len(), lanes_each > 1);
        let busiest = devices.clone().max_by(|&a, &b| load(a).total_cmp(&load(b)));
        let add = |parts: &mut TimeUses, route: &[(usize, StageTime)], times: usize| {
            for (_, time) in route.iter().filter(|s| !pipelined || Some(s.0) == busiest) {
                parts.iter_mut().zip(time.parts).for_each(|(sum, own)| *sum += own * times as f64);
            }
        };
        let (mut parts, mut one) = (TimeUses::default(), TimeUses::default());
        played.iter().for_each(|route| add(&mut parts, route, 1));
        add(&mut parts, &routes[0], depth - played.len());
        add(&mut one, &routes[0], 1);
        // The rates are those of all a device's threads together.
        let busy: f64 = parts.iter().sum();
        let rounds = busy / one.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let total = Pace { rounds, pipelined, threads: 1.0 }.time(devices.map(load));
        parts[TimeUse::Fill as usize] = if pipelined { (total - busy).max(0.0) } else { 0.0 };
        let stages = routes.swap_remove(0).into_iter().map(|(_, time)| time).collect();
        Self { parts, stages, depth, intervals }
    }

    pub(super) fn total(&self) -> f64 {
        self.parts.iter().sum()
    }

    /// What the time goes to, by name.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&'static str, f64)> {
        TimeUse::NAMES.into_iter().zip(self.parts)
    }
}

/// Takes micro-batches through their stages, each a device and a length of time. A device works on
/// one at a time, the earliest first, and no more than `lanes` are under way.
fn play(micro_batches: &[Vec<(usize, f64)>], lanes: usize) -> Vec<Interval> {
    let devices = micro_batches.iter().flatten().map(|&(device, _)| device + 1).max();
    let mut free = vec![0f64; devices.unwrap_or(0)];
    let mut waiting = 0..micro_batches.len();
    // Each lane's micro-batch, its next stage, and when that could start.
    let mut under_way = Vec::from_iter(waiting.by_ref().take(lanes).map(|number| (number, 0, 0.0)));
    let mut intervals = Vec::new();
    loop {
        let start = |&(number, stage, ready): &(usize, usize, f64)| {
            free[micro_batches[number][stage].0].max(ready)
        };
        let starts = under_way.iter().map(start).enumerate();
        let Some((lane, start)) = starts.min_by(|a, b| a.1.total_cmp(&b.1)) else {
            return intervals;
        };
        let (micro_batch, stage, _) = under_way[lane];
        let (device, length) = micro_batches[micro_batch][stage];
        let end = start + length;
        intervals.push(Interval { micro_batch, stage, device, seconds: start..end });
        free[device] = end;
        under_way[lane] = (micro_batch, stage + 1, end);
        if stage + 1 == micro_batches[micro_batch].len() {
            under_way.remove(lane);
            under_way.extend(waiting.next().map(|number| (number, 0, end)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(stages: &[(usize, f64)], micro_batches: usize, lanes: usize) -> f64 {
        let intervals = play(&vec![stages.to_vec(); micro_batches], lanes);
        assert_eq!(intervals.len(), stages.len() * micro_batches);
        intervals.iter().map(|interval| interval.seconds.end).fold(0.0, f64::max)
    }

    #[test]
    fn a_pipeline_fills_and_then_keeps_its_slowest_stages_beat() {
        let stages = [(0, 1.0), (1, 3.0), (2, 2.0)];
        assert_eq!(end(&stages, 5, 3), 6.0 + 4.0 * 3.0);
        assert_eq!(end(&stages, 5, 1), 5.0 * 6.0);
    }

    #[test]
    fn a_device_with_two_stages_works_while_the_one_between_does() {
        assert_eq!(end(&[(0, 1.0), (1, 1.0), (0, 1.0)], 2, 2), 4.0);
    }
}
