//! Runs one replica's micro-batches, and adds their gradients to its accumulators.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use serigraph_compiler::{TrainingRoute, TrainingStage};
use serigraph_core::{Element, Tensor, TensorId};
use serigraph_device::threads::{lock, side_by_side};
use serigraph_device::{BackendError, LoadedProgram, Worker};
use serigraph_sharding::{FIRST_ROW, Port};
use serigraph_train::{DRAWS, Part, SEED};

use super::batch::{Batch, Feed};
use super::planning::Planned;
use super::queue::{OnPanic, Queue};
use super::state::{Addend, State};
use crate::Error;

/// What all replicas are told for one step.
#[derive(Clone, Copy)]
pub(super) struct Orders<'a> {
    pub(super) planned: &'a Planned,
    pub(super) batch: &'a Batch<'a>,
    /// The files in which some weights are read.
    pub(super) source: &'a serigraph_onnx::Source,
    /// What each loss counts in the mean, if that depends on which targets are ignored.
    pub(super) scale: Option<f64>,
    /// What the gradient of that mean is multiplied by, before the backward pass and after it.
    pub(super) gains: (f64, f64),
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

/// What a replica keeps from step to step.
#[derive(Default)]
pub(super) struct Benches {
    /// One for each lane, or in a pipeline for each device.
    workers: Vec<Mutex<Worker>>,
    /// For each lane, the results of its stages.
    results: Vec<Mutex<Vec<Option<Tensor>>>>,
    /// The next running statistics: the sum of each micro-batch's, times its share of the rows.
    pub(super) statistics: Vec<f64>,
}

pub(super) fn mix(a: u64, b: u64) -> u64 {
    twox_hash::XxHash3_128::oneshot(&[a.to_le_bytes(), b.to_le_bytes()].concat()) as u64
}

fn scalar<'a, T: Element>(value: T) -> Result<Feed<'a>, Error> {
    Ok(Feed::Owned(Tensor::new([], vec![value])?))
}

pub(super) struct Pass<'a> {
    orders: Orders<'a>,
    share: &'a [Range<usize>],
    /// The stages of each route that the share takes.
    programs: &'a [Vec<Box<dyn LoadedProgram>>],
    state: &'a State,
    /// Its points are a pipeline's stages and its end, or else the variables.
    queue: Queue,
    is_pipeline: bool,
    /// Where replicas share accumulators, how many gradients this one has given them.
    given: Option<AtomicUsize>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        orders: Orders<'a>,
        share: &'a [Range<usize>],
        programs: &'a [Vec<Box<dyn LoadedProgram>>],
        state: &'a State,
    ) -> Self {
        let Planned { schedule, learns, .. } = orders.planned;
        let stages = schedule.routes.iter().map(|route| route.stages.len()).max().unwrap_or(0);
        let is_pipeline = schedule.topology.pipelined && stages > 1;
        let queue = Queue::new(if is_pipeline { stages + 1 } else { state.variables().len() });
        let shares = state.variables().iter().any(|own| own.accumulator.shared_by.is_some());
        let given = (shares && *learns).then(AtomicUsize::default);
        Self { orders, share, programs, state, queue, is_pipeline, given }
    }

    pub(super) fn run(&self, benches: &mut Benches) -> Result<Tally, Error> {
        let schedule = &self.orders.planned.schedule;
        let lanes = schedule.lanes.min(self.share.len()).max(1);
        let (workers, threads) =
            (if self.is_pipeline { schedule.topology.devices } else { lanes }, schedule.threads);
        benches.workers.resize_with(workers, Default::default);
        benches.results.resize_with(lanes, Default::default);
        for (number, worker) in benches.workers.iter().enumerate() {
            lock(worker).set_threads(threads / workers + usize::from(number < threads % workers));
        }
        let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
        let tallies = Mutex::new(vec![Tally::default(); self.share.len()]);
        let statistics = Mutex::new(BTreeMap::new());
        let ran = side_by_side(lanes, |lane| {
            let _guard = OnPanic(|| self.queue.close());
            let results = &mut *lock(&benches.results[lane]);
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for number in numbers.take_while(|&n| n < self.share.len() && !self.queue.is_closed()) {
                match self.micro_batch(number, (&benches.workers, lane), results) {
                    Ok(tally) => {
                        lock(&tallies)[number] = tally;
                        let own = schedule.routes[self.route_of(number)].statistics;
                        lock(&statistics)
                            .extend(own.and_then(|at| Some((number, results[at].clone()?))));
                    }
                    Err(error) => {
                        lock(&failure).get_or_insert(error);
                        self.queue.close();
                    }
                }
            }
            Ok(())
        });
        // The others wait for this replica's gradients, even if it has failed or has no rows.
        let caught_up = self.catch_up(schedule.cut.rounds(), 0);
        lock(&failure).take().map_or(ran, Err).and(caught_up)?;
        for (&number, own) in lock(&statistics).iter() {
            let share = self.share[number].len() as f64 / self.orders.batch.rows as f64;
            let sums = benches.statistics.iter_mut().zip(own.scalars());
            sums.for_each(|(sum, value)| *sum += share * value.to_f64());
        }
        Ok(lock(&tallies).iter().fold(Tally::default(), |sum, own| Tally {
            loss: sum.loss + own.loss,
            hits: sum.hits + own.hits,
            upper: sum.upper + own.upper,
            watched: sum.watched + own.watched,
            failures: 0.0,
        }))
    }

    fn feed(&self, name: &TensorId, rows: &Range<usize>, scale: f64) -> Result<Feed<'a>, Error> {
        let Orders { planned, batch, gains, draws, .. } = self.orders;
        match name.as_str() {
            SEED => scalar(scale * gains.0),
            FIRST_ROW => scalar(rows.start as i64),
            // The positions in a micro-batch that was imported by itself start again from 0.
            DRAWS if planned.is_apart => scalar(mix(draws, rows.start as u64) as i64),
            DRAWS => scalar(draws as i64),
            _ => {
                let column = batch.columns.iter().find(|column| column.name == *name);
                column.expect("a batch has all the model's inputs").rows(rows.clone())
            }
        }
    }

    fn route_of(&self, number: usize) -> usize {
        let mut routes = self.orders.planned.schedule.routes.iter();
        let at = routes.position(|route| route.rows == self.share[number].len());
        at.expect("each size of micro-batch has a route")
    }

    fn micro_batch(
        &self,
        number: usize,
        (workers, lane): (&[Mutex<Worker>], usize),
        results: &mut Vec<Option<Tensor>>,
    ) -> Result<Tally, Error> {
        let (rows, routes) = (&self.share[number], &self.orders.planned.schedule.routes);
        let at = self.route_of(number);
        let (route, scale) = (&routes[at], self.orders.scale.unwrap_or(routes[at].scale));
        let feeds = route.inputs.iter().map(|name| self.feed(name, rows, scale));
        let feeds = feeds.collect::<Result<Vec<_>, _>>()?;
        if !results
            .iter()
            .map(|own| own.as_ref().map(Tensor::info))
            .eq(route.results.iter().map(Option::as_ref))
        {
            results.clear();
            for info in &route.results {
                results.push(info.clone().map(Tensor::zeros).transpose()?);
            }
        }

        let mut inbox = Inbox::new(self, route, number);
        let last = routes.iter().map(|route| route.stages.len()).max().unwrap_or(0);
        for point in 0..=last {
            if self.is_pipeline {
                self.queue.wait(point, number)?;
            }
            if let Some(stage) = route.stages.get(point) {
                let worker =
                    &mut *lock(&workers[if self.is_pipeline { stage.device } else { lane }]);
                run_stage(
                    (stage, &*self.programs[at][point]),
                    worker,
                    &feeds,
                    results,
                    &mut inbox,
                )?;
            } else if point == last {
                inbox.finish(results)?;
            }
            if self.is_pipeline {
                self.queue.pass(point);
            }
        }
        let read =
            |at: usize| results[at].iter().flat_map(Tensor::scalars).map(|x| x.to_f64()).sum();
        let (upper, watched) = route.watched.map_or((0.0, 0.0), |(at, all)| (read(at), all as f64));
        let hits =
            route.hits.map_or(0.0, read) * if self.orders.planned.divides { scale } else { 1.0 };
        Ok(Tally { loss: read(0) * scale, hits, upper, watched, failures: 0.0 })
    }

    /// Gives shared accumulators a zero for each gradient that was left out, up to `variable` of
    /// the micro-batch with this number.
    fn catch_up(&self, number: usize, variable: usize) -> Result<(), Error> {
        let (Some(given), count) = (&self.given, self.state.variables().len()) else {
            return Ok(());
        };
        let due = number * count + variable;
        (given.fetch_max(due, Ordering::Relaxed)..due)
            .try_for_each(|turn| self.state.add(turn % count, Addend::Zero, self.orders.gains.1))
    }
}

fn run_stage(
    (stage, program): (&TrainingStage, &dyn LoadedProgram),
    worker: &mut Worker,
    feeds: &[Feed<'_>],
    results: &mut [Option<Tensor>],
    inbox: &mut Inbox<'_>,
) -> Result<(), Error> {
    let mut written = Vec::from_iter(stage.writes.iter().map(|&at| results[at].take()));
    let outputs = written.iter_mut().map(|own| own.as_mut().map_or(&mut [][..], Tensor::bytes_mut));
    let inputs = stage.reads.iter().map(|port| match *port {
        Port::Input(at) => feeds[at].bytes(),
        Port::Result(at) => results[at].as_ref().map_or(&[][..], Tensor::bytes),
    });
    let mut failure = None;
    let mut send = |outputs: &[usize], bytes: &[&[u8]]| {
        let result = stage.writes[outputs[0]];
        let part = inbox.route.parts.iter().find(|part| part.output == result);
        let part = part.expect("only gradients are sent");
        inbox.take(part, bytes[0], part.rows.map(|_| bytes[1])).map_err(|error| {
            failure = Some(error);
            BackendError::Cancelled
        })
    };
    let ran = program.run_sending(
        worker,
        &Vec::from_iter(inputs),
        &mut Vec::from_iter(outputs),
        &mut send,
    );
    stage.writes.iter().zip(written).for_each(|(&at, tensor)| results[at] = tensor);
    failure.map_or(ran.map_err(Error::from), Err)
}

/// Takes the gradients of one micro-batch.
struct Inbox<'a> {
    pass: &'a Pass<'a>,
    route: &'a TrainingRoute,
    number: usize,
    /// For each variable, the parts that are yet to come.
    awaited: Vec<usize>,
}

impl<'a> Inbox<'a> {
    fn new(pass: &'a Pass<'a>, route: &'a TrainingRoute, number: usize) -> Self {
        let mut awaited = vec![0; pass.state.variables().len()];
        route.parts.iter().for_each(|part| awaited[part.weight] += 1);
        Self { pass, route, number, awaited }
    }

    fn take(&mut self, part: &Part, bytes: &[u8], indices: Option<&[u8]>) -> Result<(), Error> {
        let Pass { queue, is_pipeline, state, given, orders, .. } = self.pass;
        if !is_pipeline {
            queue.wait(part.weight, self.number)?;
        }
        self.pass.catch_up(self.number, part.weight)?;
        given.iter().for_each(|given| _ = given.fetch_add(1, Ordering::Relaxed));
        let addend = match indices {
            Some([]) => Addend::Zero,
            Some(indices) => Addend::Rows { indices: bytemuck::cast_slice(indices), rows: bytes },
            None => Addend::Dense(bytes),
        };
        state.add(part.weight, addend, orders.gains.1)?;
        self.awaited[part.weight] -= 1;
        if !is_pipeline && self.awaited[part.weight] == 0 {
            queue.pass(part.weight);
        }
        Ok(())
    }

    /// Takes the gradients that were not sent, and lets the next micro-batch past all the variables.
    fn finish(&mut self, results: &[Option<Tensor>]) -> Result<(), Error> {
        let bytes = |at: usize| results[at].as_ref().map(Tensor::bytes);
        for part in &self.route.parts {
            if let Some(own) = bytes(part.output) {
                self.take(part, own, part.rows.and_then(bytes))?;
            }
        }
        let mut absent =
            vec![!self.pass.is_pipeline && self.pass.orders.planned.learns; self.awaited.len()];
        self.route.parts.iter().for_each(|part| absent[part.weight] = false);
        for variable in (0..absent.len()).filter(|&variable| absent[variable]) {
            self.pass.queue.wait(variable, self.number)?;
            self.pass.queue.pass(variable);
        }
        Ok(())
    }
}
