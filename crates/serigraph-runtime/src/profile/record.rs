//! Adds a run to a profile.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serigraph_device::threads::lock;
use serigraph_device::{Backend, Program, StepClock, Worker};

use super::{Profile, Span, StepTime, Subject};

/// They take 2 MiB. A longer job adds only to the totals.
const MOST_SPANS: usize = 1 << 16;

pub(super) const WHOLE_STAGE: &str = "whole stage";

/// A micro-batch's time in one stage.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub(crate) lane: usize,
    pub(crate) micro_batch: usize,
    pub(crate) stage: usize,
    pub(crate) program: &'a Arc<Program>,
}

/// A run in progress. It ends when this is dropped.
pub(crate) struct Recorder<'a> {
    profile: Mutex<&'a mut Profile>,
    backend: &'a dyn Backend,
    start: Instant,
    /// Whether it ends the run, as only its last segment does.
    is_last: bool,
}

impl<'a> Recorder<'a> {
    pub(crate) fn new(profile: &'a mut Profile, backend: &'a dyn Backend, is_last: bool) -> Self {
        let start = Instant::now();
        profile.epoch.get_or_insert(start);
        Self { profile: Mutex::new(profile), backend, start, is_last }
    }

    /// Times `run`, and the steps that it tells the worker's clock of.
    pub(crate) fn time<T>(
        &self,
        visit: Visit<'_>,
        worker: &mut Worker,
        run: impl FnOnce(&mut Worker) -> T,
    ) -> T {
        *worker.clock() = StepClock::running();
        let (start, outcome, end) = (Instant::now(), run(worker), Instant::now());
        let laps = std::mem::take(worker.clock()).into_laps();
        let Visit { lane, micro_batch, stage, program } = visit;
        let (profile, steps) = (&mut **lock(&self.profile), program.steps());
        profile.lanes = profile.lanes.max(lane + 1);
        let what = Subject::Visit { micro_batch: micro_batch as u32, stage: stage as u32 };
        profile.span(what, lane + 1, start..end);
        if laps.is_empty() && !steps.is_empty() {
            let position = profile.position(stage, WHOLE_STAGE.into(), Vec::new());
            let flops = steps.iter().map(|step| step.flops).fold(0, u64::saturating_add);
            profile.steps[position].add(1, end - start, flops);
        }
        let known = profile.learn(program, stage, self.backend);
        for (step, when) in laps {
            let position = profile.programs[known].2[step];
            profile.steps[position].add(1, when.end - when.start, steps[step].flops);
            profile.span(Subject::Step(position as u32), lane + 1, when);
        }
        outcome
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        let (profile, end) = (&mut **lock(&self.profile), Instant::now());
        profile.span(Subject::Run(profile.runs as u32), 0, self.start..end);
        profile.runs += usize::from(self.is_last);
        profile.elapsed += end - self.start;
    }
}

impl StepTime {
    pub(super) fn none(stage: usize, kind: String, nodes: Vec<String>) -> Self {
        Self { kind, nodes, stage, calls: 0, time: Default::default(), flops: 0 }
    }

    pub(super) fn add(&mut self, calls: u64, time: std::time::Duration, flops: u64) {
        self.calls += calls;
        self.time += time;
        self.flops = self.flops.saturating_add(flops);
    }
}

impl Profile {
    /// Where `programs` has `program`.
    fn learn(&mut self, program: &Arc<Program>, stage: usize, backend: &dyn Backend) -> usize {
        let same = |known: &(_, _, _)| Arc::ptr_eq(&known.0, program) && known.1 == stage;
        self.programs.iter().position(same).unwrap_or_else(|| {
            let positions = Vec::from_iter(program.steps().iter().map(|step| {
                let nodes = [&step.origin.name].into_iter().chain(&step.fused);
                let kind = backend.effort(program, step).kind;
                self.position(stage, kind, nodes.map(ToString::to_string).collect())
            }));
            self.programs.push((program.clone(), stage, positions));
            self.programs.len() - 1
        })
    }

    fn position(&mut self, stage: usize, kind: String, nodes: Vec<String>) -> usize {
        *self.positions.entry((stage, kind, nodes)).or_insert_with_key(|(_, kind, nodes)| {
            self.steps.push(StepTime::none(stage, kind.clone(), nodes.clone()));
            self.steps.len() - 1
        })
    }

    fn span(&mut self, what: Subject, track: usize, when: Range<Instant>) {
        if self.spans.len() == MOST_SPANS {
            self.spans_left_out += 1;
            return;
        }
        let since = |at: Instant| (at - self.epoch.unwrap_or(at)).as_nanos() as u64;
        let nanoseconds = since(when.start)..since(when.end);
        self.spans.push(Span { what, track: track as u32, nanoseconds });
    }
}
