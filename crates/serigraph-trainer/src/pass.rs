//! Runs one replica's micro-batches, and adds their gradients to its accumulators.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use serigraph_compiler::{Results, Route};
use serigraph_core::{Scalar, TensorId};
use serigraph_device::threads::lock;
use serigraph_device::{BackendError, LoadedProgram, Worker};
use serigraph_runtime::Error;
use serigraph_runtime::cancel::Cancel;
use serigraph_runtime::executor::Member;
use serigraph_runtime::runner::{Feed, MicroBatch, Runner, Sequence, Slot, StageCall, Work};
use serigraph_sharding::internal::FIRST_ROW;
use serigraph_train::{DRAWS, GradientPart, SEED};

use super::batch::Batch;
use super::planning::Planned;
use super::state::{Addend, State};

/// What all replicas are told for one step.
#[derive(Clone, Copy)]
pub(super) struct StepInputs<'a> {
    pub(super) planned: &'a Planned,
    pub(super) batch: &'a Batch<'a>,
    /// The files in which some weights are read.
    pub(super) source: &'a serigraph_onnx::internal::Source,
    /// What each loss counts in the mean, if that depends on which targets are ignored.
    pub(super) scale: Option<f64>,
    /// What the gradient of that mean is multiplied by before the backward pass, and after it.
    pub(super) seed_gain: f64,
    pub(super) sum_gain: f64,
    /// Stands for the seed and the step.
    pub(super) draws: u64,
}

/// What micro-batches add up to.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Tally {
    pub(super) loss: f64,
    /// The right predictions, or what the loss is yet to be divided by.
    pub(super) hits: f64,
    /// The watched gradients that are large, and all of them.
    pub(super) upper: f64,
    pub(super) watched: f64,
    /// The replicas that failed.
    pub(super) failures: f64,
}

pub(super) fn mix(a: u64, b: u64) -> u64 {
    twox_hash::XxHash3_128::oneshot(&[a.to_le_bytes(), b.to_le_bytes()].concat()) as u64
}

/// A replica's part of a step.
pub(super) struct Pass<'a> {
    step: StepInputs<'a>,
    share: &'a [Range<usize>],
    /// The stages of each route that the share takes.
    programs: &'a [Vec<Box<dyn LoadedProgram>>],
    state: &'a State,
    /// Its points are a pipeline's stages and its end, or else the variables.
    sequence: Sequence,
    /// The stages of a pipeline.
    pipeline: Option<usize>,
    /// Where replicas share accumulators, how many gradients this one has given them.
    given: Option<AtomicUsize>,
    next: AtomicUsize,
    /// What each micro-batch found, by its number.
    found: Mutex<BTreeMap<usize, (Tally, Vec<f64>)>>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        step: StepInputs<'a>,
        share: &'a [Range<usize>],
        programs: &'a [Vec<Box<dyn LoadedProgram>>],
        state: &'a State,
    ) -> Self {
        let Planned { schedule, learns, .. } = step.planned;
        let stages = schedule.routes.iter().map(|route| route.programs.len()).max().unwrap_or(0);
        let pipeline = (schedule.topology.pipelined && stages > 1).then_some(stages);
        let sequence = Sequence::new(pipeline.map_or(state.variables().len(), |stages| stages + 1));
        let shares = state.variables().iter().any(|own| own.accumulator.shared_by.is_some());
        let given = (shares && *learns).then(AtomicUsize::default);
        let (next, found) = Default::default();
        Self { step, share, programs, state, sequence, pipeline, given, next, found }
    }

    /// It adds each micro-batch's running statistics, times its share of the rows, to `statistics`.
    pub(super) fn run(&self, executor: &Member, statistics: &mut [f64]) -> Result<Tally, Error> {
        let schedule = &self.step.planned.schedule;
        let (lanes, threads) =
            (schedule.workforce.lanes.min(self.share.len()).max(1), schedule.workforce.threads);
        let runner = Runner { executor, lanes, threads, cancel: &Cancel::default() };
        let run = |devices: &[Mutex<Worker>]| runner.run(&OnDevices { pass: self, devices });
        let ran = match self.pipeline {
            Some(_) => executor.with_pipeline(schedule.topology.devices, threads, run),
            None => run(&[]),
        };
        // The others wait for this replica's gradients, even if it has failed or has no rows.
        ran.and(self.catch_up(schedule.batch.cut.rounds(), 0))?;
        let mut sum = Tally::default();
        for (&number, (own, values)) in lock(&self.found).iter() {
            let (rows, all) = (&self.share[number], self.step.batch.rows);
            let (first, share) = match self.step.planned.collects {
                true => (rows.start * (statistics.len() / all), 1.0),
                false => (0, rows.len() as f64 / all as f64),
            };
            statistics[first..]
                .iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += share * value);
            (sum.loss, sum.hits) = (sum.loss + own.loss, sum.hits + own.hits);
            (sum.upper, sum.watched) = (sum.upper + own.upper, sum.watched + own.watched);
        }
        Ok(sum)
    }

    fn feed(&self, name: &'a TensorId, rows: &Range<usize>, scale: f64) -> Feed<'a> {
        let StepInputs { planned, batch, seed_gain, draws, .. } = self.step;
        Feed::Scalar(match name.as_str() {
            SEED => (scale * seed_gain).to_ne_bytes(),
            FIRST_ROW => (rows.start as i64).to_ne_bytes(),
            // The positions in a micro-batch that was imported by itself start again from 0.
            DRAWS if planned.is_apart => mix(draws, rows.start as u64).to_ne_bytes(),
            DRAWS => draws.to_ne_bytes(),
            _ => {
                let column = batch.columns.iter().find(|column| column.name == *name);
                return column.expect("a batch has all the model's inputs").rows(rows.clone());
            }
        })
    }

    /// Gives shared accumulators a zero for each gradient that was left out, up to `variable` of
    /// the micro-batch with this number.
    fn catch_up(&self, number: usize, variable: usize) -> Result<(), Error> {
        let (Some(given), count) = (&self.given, self.state.variables().len()) else {
            return Ok(());
        };
        let due = number * count + variable;
        (given.fetch_max(due, Ordering::Relaxed)..due)
            .try_for_each(|at| self.state.add(at % count, Addend::Zero, self.step.sum_gain))
    }

    /// Adds one gradient of `job` to its accumulator. `indices` has the rows that it is of, unless it is dense.
    fn add(
        &self,
        job: &mut Job<'_>,
        part: &GradientPart,
        bytes: &[u8],
        indices: Option<&[u8]>,
    ) -> Result<(), Error> {
        if self.pipeline.is_none() {
            self.sequence.wait(part.weight, job.number)?;
        }
        self.catch_up(job.number, part.weight)?;
        self.given.iter().for_each(|given| _ = given.fetch_add(1, Ordering::Relaxed));
        let addend = match indices {
            Some([]) => Addend::Zero,
            Some(indices) => Addend::Rows { indices: bytemuck::cast_slice(indices), rows: bytes },
            None => Addend::Dense(bytes),
        };
        self.state.add(part.weight, addend, self.step.sum_gain)?;
        job.awaited[part.weight] -= 1;
        if self.pipeline.is_none() && job.awaited[part.weight] == 0 {
            self.sequence.pass(part.weight);
        }
        Ok(())
    }

    /// Does `work` once the earlier micro-batches have passed `point` of a pipeline, if there is one.
    fn at_point(
        &self,
        point: usize,
        number: usize,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.pipeline.is_none() {
            return work();
        }
        self.sequence.wait(point, number).and_then(|()| work()).map(|()| self.sequence.pass(point))
    }

    /// Adds the gradients that were not sent, and lets the next micro-batch past all the variables.
    fn add_rest(&self, job: &mut Job<'_>, results: &[&mut [u8]]) -> Result<(), Error> {
        let Results { gradients, is_sent, .. } = job.meaning;
        for part in gradients.iter().filter(|part| !is_sent[part.output]) {
            self.add(job, part, results[part.output], part.rows.map(|at| &*results[at]))?;
        }
        let mut absent =
            vec![self.pipeline.is_none() && self.step.planned.learns; job.awaited.len()];
        gradients.iter().for_each(|part| absent[part.weight] = false);
        for variable in (0..absent.len()).filter(|&variable| absent[variable]) {
            self.sequence.wait(variable, job.number)?;
            self.sequence.pass(variable);
        }
        Ok(())
    }
}

/// One micro-batch.
struct Job<'a> {
    number: usize,
    route: &'a Route,
    meaning: &'a Results,
    programs: &'a [Box<dyn LoadedProgram>],
    scale: f64,
    /// For each variable, the parts of its gradient that are yet to come.
    awaited: Vec<usize>,
}

/// A pass, with the workers that the lanes of a pipeline share.
struct OnDevices<'p, 'a> {
    pass: &'p Pass<'a>,
    devices: &'p [Mutex<Worker>],
}

impl<'a> Work<'a> for OnDevices<'_, 'a> {
    type Job = Job<'a>;

    fn take(&self, _: usize) -> Option<MicroBatch<'a, Job<'a>>> {
        let (pass, schedule) = (self.pass, &self.pass.step.planned.schedule);
        let number = pass.next.fetch_add(1, Ordering::Relaxed);
        let rows = pass.share.get(number)?;
        let at = schedule.routes.iter().position(|route| route.rows == rows.len());
        let at = at.expect("each size of micro-batch has a route");
        let (route, meaning) = (&schedule.routes[at], &schedule.batch.results[at]);
        let (scale, mut awaited) =
            (pass.step.scale.unwrap_or(meaning.scale), vec![0; pass.state.variables().len()]);
        meaning.gradients.iter().for_each(|part| awaited[part.weight] += 1);
        let slot = |&is_sent: &bool| if is_sent { Slot::Direct(&mut []) } else { Slot::Staged };
        Some(MicroBatch {
            split: &route.split,
            feeds: route.split.inputs.iter().map(|name| pass.feed(name, rows, scale)).collect(),
            slots: meaning.is_sent.iter().map(slot).collect(),
            first_member: None,
            job: Job { number, route, meaning, programs: &pass.programs[at], scale, awaited },
        })
    }

    fn stage(&self, job: &mut Job<'a>, call: StageCall<'_, '_>) -> Result<(), Error> {
        let (stage, program) = (&job.route.split.stages[call.stage], &job.programs[call.stage]);
        self.pass.at_point(call.stage, job.number, || {
            let (mut shared, mut failure) = (self.devices.get(stage.device).map(lock), None);
            let mut send = |outputs: &[usize], bytes: &[&[u8]]| {
                let result = stage.writes[outputs[0]];
                let part = job.meaning.gradients.iter().find(|part| part.output == result);
                let part = part.expect("only gradients are sent");
                self.pass.add(job, part, bytes[0], part.rows.map(|_| bytes[1])).map_err(|error| {
                    failure = Some(error);
                    BackendError::Cancelled
                })
            };
            let worker = shared.as_deref_mut().unwrap_or(call.worker);
            let ran = program.run_sending(worker, call.inputs, call.outputs, &mut send);
            failure.map_or(ran.map_err(Error::from), Err)
        })
    }

    fn finish(&self, mut job: Job<'a>, results: &[&mut [u8]]) -> Result<(), Error> {
        let Job { number, route, meaning, scale, .. } = job;
        let (pass, end) = (self.pass, self.pass.pipeline.unwrap_or(0));
        (route.programs.len()..end)
            .try_for_each(|point| pass.at_point(point, number, || Ok(())))?;
        pass.at_point(end, number, || pass.add_rest(&mut job, results))?;
        let values = |at: usize| {
            let info = &route.split.results[at];
            (0..info.elements()).map(move |i| Scalar::read(info.dtype(), results[at], i).to_f64())
        };
        let read = |at: usize| values(at).sum::<f64>();
        let (upper, watched) =
            meaning.watched.map_or((0.0, 0.0), |(at, all)| (read(at), all as f64));
        let hits =
            meaning.hits.map_or(0.0, read) * if pass.step.planned.divides { scale } else { 1.0 };
        let tally = Tally { loss: read(0) * scale, hits, upper, watched, failures: 0.0 };
        lock(&pass.found)
            .insert(number, (tally, meaning.statistics.into_iter().flat_map(values).collect()));
        Ok(())
    }

    fn abort(&self) {
        self.pass.sequence.close();
    }
}
