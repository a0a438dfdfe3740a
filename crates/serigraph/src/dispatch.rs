//! Cuts each batch of a run as its sharding plans say, and takes the micro-batches through their stages.

use std::mem;
use std::ops::Range;
use std::sync::Mutex;

use serigraph_core::{Tensor, TensorId, TensorInfo};
use serigraph_device::threads::{lock, side_by_side};
use serigraph_device::{AlignedBytes, Worker};
use serigraph_graph::index::around;
use serigraph_sharding::{Port, ShardingPlan};

use crate::builder::Setup;
use crate::callback::guarded;
use crate::flow::Flow;
use crate::gate::Gate;
use crate::input::Values;
use crate::loaded::Loaded;
use crate::profile::{Recorder, Visit};
use crate::request::{Cancel, Place, Wishes};
use crate::total::{Total, Turn, Turns};
use crate::{Error, Input, Sink, host, progress};

/// What one of a run's [lanes](crate::lanes) keeps for the next run.
#[derive(Default)]
pub(crate) struct Lane {
    /// One where the host computes, and else one for each member of the device group.
    workers: Vec<Worker>,
    /// Dense copies of the shards that are not one run of bytes in the caller's memory.
    staged_inputs: Vec<AlignedBytes>,
    /// The same for the outputs, and then the tensors that pass between stages.
    staged_results: Vec<AlignedBytes>,
}

/// A lane's part in a run.
#[derive(Clone, Copy)]
struct Duty<'a, 'p> {
    batch: &'a Loaded,
    inputs: &'a [Feed<'a>],
    cancel: &'a Cancel,
    recorder: Option<&'a Recorder<'p>>,
    lane: usize,
    replica: usize,
    threads: usize,
    /// One for each member, where its lanes must take turns.
    gates: &'a [Gate],
}

/// A whole input.
#[derive(Clone, Copy)]
struct Feed<'a> {
    values: Values<'a>,
    batch_bytes: usize,
    /// The bytes from one batch to the next: none where they all read the same.
    stride: usize,
}

/// Where a shard lies in its tensor: the same range of bytes in each of `runs` equal runs.
struct Cut {
    runs: usize,
    run_bytes: usize,
    bytes: Range<usize>,
}

impl Cut {
    /// `None` if the plan leaves the tensor whole, or the tensor is empty.
    fn of(plan: &ShardingPlan, name: &TensorId, shard: usize) -> Option<Self> {
        let info = plan.info(name.as_str()).filter(|info| info.whole().elements() > 0)?;
        let [runs, len, inner] = around(info.whole().shape(), info.axis()?);
        let (range, size) = (info.shard_range(shard)?, inner * info.whole().dtype().size());
        Some(Self { runs, run_bytes: len * size, bytes: range.start * size..range.end * size })
    }

    fn whole(bytes: usize) -> Self {
        Self { runs: 1, run_bytes: bytes, bytes: 0..bytes }
    }

    /// The same shard, of a batch that starts at byte `start`.
    fn after(self, start: usize) -> Self {
        Self { bytes: start + self.bytes.start..start + self.bytes.end, ..self }
    }

    /// Each piece of the shard: its offset in the tensor, and its range in a dense copy.
    fn pieces(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let len = self.bytes.len();
        let piece =
            move |run| (run * self.run_bytes + self.bytes.start, run * len..(run + 1) * len);
        (0..self.runs).map(piece)
    }
}

/// A whole output.
enum End<'a> {
    /// Micro-batches that write straight into it take their bytes off its front.
    Memory(Mutex<&'a mut [u8]>),
    Sink(&'a dyn Sink),
}

impl<'a> End<'a> {
    fn new(place: Place<'a>) -> Self {
        match place {
            Place::Slice(_, bytes) => Self::Memory(Mutex::new(bytes)),
            Place::Tensor(tensor) => Self::Memory(Mutex::new(tensor.bytes_mut())),
            Place::Sink(sink) => Self::Sink(sink),
        }
    }

    /// Takes a dense copy of the shard at `cut`.
    fn write(&self, name: &TensorId, cut: &Cut, staged: &[u8]) -> Result<(), Error> {
        let mut pieces = cut.pieces().map(|(at, range)| (at, &staged[range]));
        match self {
            Self::Memory(whole) => {
                let mut whole = lock(whole);
                pieces.for_each(|(at, piece)| whole[at..][..piece.len()].copy_from_slice(piece));
                Ok(())
            }
            Self::Sink(sink) => guarded(
                || format!("writing `{name}`"),
                || Ok(pieces.try_for_each(|(at, piece)| sink.write_at(at as u64, piece))?),
            ),
        }
    }
}

/// An output, and what each batch gives of it.
struct Anchor<'a> {
    name: &'a TensorId,
    end: End<'a>,
    batch_bytes: usize,
    total: Option<Total>,
}

/// Where a micro-batch puts its part of an output.
enum Part<'a> {
    /// Straight into these bytes.
    Direct(&'a mut [u8]),
    /// Into a staged copy, and from there into its cut of the output or of the output's total.
    Staged(&'a Anchor<'a>, Cut),
    /// Nowhere: the batch is not returned, or its first micro-batch gives all of this output.
    Dropped,
}

struct Job<'a> {
    batch: usize,
    shard: usize,
    outputs: Vec<Part<'a>>,
    turn: Option<Turn<'a>>,
}

/// The micro-batches that are yet to start, and what is left of the outputs.
struct Queue<'a> {
    next: usize,
    /// The micro-batches of each batch.
    shards: usize,
    failed: bool,
    flow: Flow<'a>,
    outputs: &'a [Anchor<'a>],
    /// Where some output is a total.
    turns: Option<&'a Turns>,
}

impl<'a> Queue<'a> {
    fn take(&mut self, plan: &ShardingPlan, end: usize) -> Option<Job<'a>> {
        let number = Some(self.next).filter(|&next| next < end && !self.failed)?;
        self.next += 1;
        let (batch, shard) = (number / self.shards, number % self.shards);
        let part = |anchor: &'a Anchor<'a>| {
            let start = self.flow.slot(anchor.name, batch)? * anchor.batch_bytes;
            let whole = || (shard == 0).then(|| Cut::whole(anchor.batch_bytes));
            let cut = Cut::of(plan, anchor.name, shard).or_else(whole)?;
            match (&anchor.end, &anchor.total, cut.runs) {
                (End::Memory(rest), None, 1) => {
                    lock(rest).split_off_mut(..cut.bytes.len()).map(Part::Direct)
                }
                _ => Some(Part::Staged(anchor, cut.after(start))),
            }
        };
        let outputs = self.outputs.iter().map(|anchor| part(anchor).unwrap_or(Part::Dropped));
        let turn = self.turns.map(|turns| turns.of(number));
        Some(Job { batch, shard, outputs: outputs.collect(), turn })
    }
}

/// Runs `inputs` when its turn has come, and gives each output that had no place.
/// `of_batch` has the types that one batch has of them.
///
/// Threads that each have a micro-batch never wait for each other, so they share one only when
/// there are too few: in a small batch, and at the end of a large one.
pub(crate) fn run<'a>(
    batch: &Loaded,
    (inputs, of_batch): (&'a [Input<'_>], &[Input<'_>]),
    wishes: Wishes<'_>,
    setup: &Setup,
) -> Result<Vec<Option<Tensor>>, Error> {
    let Wishes { mut places, cancel, progress, profile } = wishes;
    let recorder = profile.map(|profile| Recorder::new(profile, &*setup.backend));
    let (cuts, ends) = (&batch.schedule.batch, &batch.schedule.routes[0].split);
    let feed = |((input, one), name): ((&'a Input<'_>, &Input<'_>), _)| {
        let batch_bytes = one.info().bytes();
        let stride = if input.info().bytes() > batch_bytes { batch_bytes } else { 0 };
        Ok::<_, Error>(Feed { values: input.values(name)?, batch_bytes, stride })
    };
    let feeds = inputs.iter().zip(of_batch).zip(&ends.inputs).map(feed);
    let (inputs, flow) = (&feeds.collect::<Result<Vec<_>, _>>()?, Flow(&setup.options));
    places.resize_with(batch.output_infos.len(), || None);
    let infos = batch.own_output_infos();
    let mut tensors = new_outputs(batch, &infos, &places, setup)?;
    let places = places.into_iter().zip(&mut tensors);
    let places = places.filter_map(|(place, new)| new.as_mut().map(Place::Tensor).or(place));
    let mut outputs = Vec::new();
    for ((name, info), place) in ends.outputs.iter().zip(&infos).zip(places) {
        let total = flow.sums(name).then(|| Total::new(info)).transpose()?;
        outputs.push(Anchor { name, end: End::new(place), batch_bytes: info.bytes(), total });
    }
    // Rows that hold nothing can be countless, and then one micro-batch does the work of all.
    let differ = ends.inputs.iter().any(|name| Cut::of(&cuts.inputs, name, 0).is_some())
        || ends.outputs.iter().any(|name| Cut::of(&cuts.outputs, name, 0).is_some());
    let shards = if differ { cuts.rows.count() } else { 1 };
    let turns = outputs.iter().any(|anchor| anchor.total.is_some()).then(Turns::default);
    let (turns, outputs) = (turns.as_ref(), &outputs);
    let queue = Mutex::new(Queue { next: 0, shards, failed: false, flow, outputs, turns });
    let members = batch.lanes.replicas * batch.schedule.topology.devices;
    let gates = batch.lanes.per_device.into_iter().cycle().take(members).map(Gate::new);
    let (gates, threads) = (&gates.collect::<Vec<_>>(), batch.lanes.threads);
    let (_turn, idle) = (batch.take_turn(setup, &cancel)?, &setup.turns.idle);
    let (mut done, total) = (0, shards.saturating_mul(flow.batches()));
    let progress = progress.map(|report| Mutex::new((0, report)));
    let advance = |by: usize| {
        let Some(progress) = &progress else { return Ok(()) };
        let (finished, report) = &mut *lock(progress);
        *finished += by;
        progress::tell(report, *finished, total)
    };
    advance(0)?;
    while done < total {
        let lanes = batch.lanes.count.min(total - done);
        let regroups = batch.lanes.compute && gates.is_empty();
        done = if regroups { total - (total - done) % lanes } else { total };
        // The calling thread takes the last idle lane and returns it last, so it meets the same
        // arena, in its own cache, run after run.
        let own: Vec<_> =
            (0..lanes).map(|_| Mutex::new(lock(idle).pop().unwrap_or_default())).collect();
        let outcome = side_by_side(lanes, |number| {
            let threads = threads / lanes + usize::from(number < threads % lanes);
            let replica = number % batch.lanes.replicas;
            let (cancel, recorder) = (&cancel, recorder.as_ref());
            let duty =
                Duty { batch, inputs, cancel, recorder, lane: number, replica, threads, gates };
            let mut lane = lock(&own[number]);
            let jobs = std::iter::from_fn(|| lock(&queue).take(&cuts.outputs, done));
            let run = |(turn, job)| lane.run(duty, job, turn == 0).and_then(|()| advance(1));
            jobs.enumerate().try_for_each(run).inspect_err(|_| lock(&queue).failed = true)
        });
        lock(idle).extend(own.into_iter().rev().filter_map(|lane| lane.into_inner().ok()));
        batch.check_unchanged().and(outcome)?;
    }
    for Anchor { name, end, batch_bytes, total } in outputs {
        let write = |sum: &[u8]| end.write(name, &Cut::whole(*batch_bytes), sum);
        total.as_ref().map_or(Ok(()), |total| total.finish(write))?;
    }
    Ok(tensors)
}

/// A tensor for each output that has no place, once the places are seen to suit.
pub(crate) fn new_outputs(
    batch: &Loaded,
    of_batch: &[TensorInfo],
    places: &[Option<Place<'_>>],
    setup: &Setup,
) -> Result<Vec<Option<Tensor>>, Error> {
    let ends = &batch.schedule.routes[0].split;
    let infos = Flow(&setup.options).output_infos(&ends.outputs, of_batch)?;
    let (outputs, mut held) = (places.iter().zip(&infos), Vec::new());
    for (position, (place, info)) in outputs.clone().enumerate() {
        if Flow(&setup.options).sums(&ends.outputs[position]) {
            held.push(Total::info(info)?);
        }
        match place {
            None => held.push(info.clone()),
            Some(Place::Sink(_)) => held.push(ends.results[position].clone()),
            Some(place) => place.check(&ends.outputs[position], info)?,
        }
    }
    host::check_memory(&batch.plan, &held, batch.lanes, setup)?;
    Ok(setup.spares.tensors(outputs.map(|(place, info)| place.is_none().then_some(info)))?)
}

impl Lane {
    /// Unless `job` is its `first` in a row, the lane still holds the inputs that every job reads.
    fn run(&mut self, duty: Duty<'_, '_>, job: Job<'_>, first: bool) -> Result<(), Error> {
        let Duty { batch, inputs, cancel, .. } = duty;
        cancel.check()?;
        let cuts = &batch.schedule.batch;
        let rows = cuts.rows.range(job.shard).unwrap_or_default();
        let mut routes = batch.schedule.routes.iter().zip(&batch.residents);
        let (route, replicas) =
            routes.find(|(route, _)| route.rows == rows.len()).expect("each size has a route");
        let split = &route.split;
        if self.staged_results.len() < split.results.len() {
            self.staged_results.resize_with(split.results.len(), Default::default);
        }
        self.staged_inputs.resize_with(inputs.len(), Default::default);

        let mut reads: Vec<&[u8]> = Vec::with_capacity(inputs.len() + 1);
        for ((name, input), staged) in split.inputs.iter().zip(inputs).zip(&mut self.staged_inputs)
        {
            let cut = Cut::of(&cuts.inputs, name, job.shard);
            let is_held = !first && cut.is_none() && input.stride == 0;
            let cut = cut.unwrap_or(Cut::whole(input.batch_bytes)).after(job.batch * input.stride);
            reads.push(match input.values {
                Values::Memory(whole) if cut.runs == 1 => &whole[cut.bytes],
                _ if is_held => staged.get(input.batch_bytes)?,
                values => stage(values, name, &cut, staged)?,
            });
        }
        let first_row = [(cuts.first_row + rows.start) as i64];
        reads.push(bytemuck::cast_slice(&first_row));

        let mut results: Vec<&mut [u8]> = Vec::with_capacity(split.results.len());
        let (mut parts, mut to_write) = (job.outputs.into_iter(), Vec::new());
        for (info, staged) in split.results.iter().zip(&mut self.staged_results) {
            match parts.next() {
                Some(Part::Direct(bytes)) => {
                    results.push(bytes);
                    continue;
                }
                Some(Part::Staged(anchor, cut)) => to_write.push((results.len(), anchor, cut)),
                Some(Part::Dropped) | None => {}
            }
            results.push(staged.get(info.bytes())?);
        }

        let stages = split.stages.iter().zip(&replicas[duty.replica]);
        for (number, (stage, resident)) in stages.enumerate() {
            let own = if batch.lanes.compute { 0 } else { resident.member };
            self.workers.resize_with(self.workers.len().max(own + 1), Worker::new);
            self.workers[own].set_threads(duty.threads);
            self.workers[own].set_cancel(cancel.0.clone());
            let mut writes: Vec<_> =
                stage.writes.iter().map(|&at| mem::take(&mut results[at])).collect();
            let read = |port: &Port| match *port {
                Port::Input(position) => reads[position],
                Port::Result(position) => &*results[position],
            };
            let operands: Vec<_> = stage.reads.iter().map(read).collect();
            let pass = duty.gates.get(resident.member).map(Gate::enter);
            cancel.check()?;
            let mut run = |worker: &mut _| resident.loaded.run(worker, &operands, &mut writes);
            let outcome = match duty.recorder {
                None => run(&mut self.workers[own]),
                Some(recorder) => {
                    let (micro_batch, program) = (job.shard, &resident.program);
                    let visit = Visit { lane: duty.lane, micro_batch, stage: number, program };
                    recorder.time(visit, &mut self.workers[own], run)
                }
            };
            outcome.or_else(|error| cancel.check().and(Err(error.into())))?;
            drop(pass);
            stage.writes.iter().zip(writes).for_each(|(&at, written)| results[at] = written);
        }
        for (position, anchor, cut) in to_write {
            let staged = &*results[position];
            match anchor.total.as_ref().zip(job.turn.as_ref()) {
                None => anchor.end.write(anchor.name, &cut, staged)?,
                Some((total, turn)) => {
                    turn.wait();
                    cut.pieces().for_each(|(at, range)| total.add(at, &staged[range]));
                }
            }
        }
        Ok(())
    }
}

/// A dense copy of the shard of `input` at `cut`.
fn stage<'a>(
    input: Values<'_>,
    name: &TensorId,
    cut: &Cut,
    staged: &'a mut AlignedBytes,
) -> Result<&'a [u8], Error> {
    let staged = staged.get(cut.runs * cut.bytes.len())?;
    cut.pieces().try_for_each(|(at, range)| input.read_at(name, at, &mut staged[range]))?;
    Ok(staged)
}
