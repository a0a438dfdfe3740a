//! Cuts each batch of a run as its sharding plans say, and puts each micro-batch's outputs in place.

use std::sync::Mutex;

use serigraph_core::TensorId;
use serigraph_device::threads::lock;

use super::semaphore::Semaphore;
use super::total::Total;
use crate::callback::guarded;
use crate::cancel::Cancel;
use crate::executor::Running;
use crate::flow::Flow;
use crate::input::Values;
use crate::outputs::Destination;
use crate::plans::{Compiled, DeviceProgram};
use crate::profile::{Recorder, Visit};
use crate::runner::{Cut, Feed, MicroBatch, Sequence, Slot, StageCall, Work};
use crate::{Error, Sink};

/// A whole input.
#[derive(Clone, Copy)]
pub(super) struct WholeInput<'a> {
    pub(super) values: Values<'a>,
    pub(super) batch_bytes: usize,
    /// The bytes from one batch to the next: none where they all read the same.
    pub(super) stride: usize,
}

/// Where all of an output goes.
pub enum WholeOutput<'a> {
    /// Micro-batches that write straight into it take their bytes off its front.
    Memory(Mutex<&'a mut [u8]>),
    Sink(&'a dyn Sink),
}

impl<'a> WholeOutput<'a> {
    pub fn new(destination: Destination<'a>) -> Self {
        match destination {
            Destination::Slice(_, bytes) => Self::Memory(Mutex::new(bytes)),
            Destination::Tensor(tensor) => Self::Memory(Mutex::new(tensor.bytes_mut())),
            Destination::Sink(sink) => Self::Sink(sink),
        }
    }

    /// Takes `pieces`, each after its offset.
    pub fn write<'p>(
        &self,
        name: &TensorId,
        mut pieces: impl Iterator<Item = (usize, &'p [u8])>,
    ) -> Result<(), Error> {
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
pub(super) struct Anchor<'a> {
    pub(super) name: TensorId,
    pub(super) whole: WholeOutput<'a>,
    pub(super) batch_bytes: usize,
    pub(super) total: Option<Total>,
}

/// The micro-batches of a run, from the `next` up to `end`.
pub(super) struct Batches<'r, 'a, 'w, 'p> {
    pub(super) compiled: &'a Compiled,
    pub(super) flow: Flow<'a>,
    pub(super) inputs: &'a [WholeInput<'a>],
    pub(super) outputs: &'a [Anchor<'w>],
    /// The micro-batches of each batch.
    pub(super) shards: usize,
    pub(super) next: Mutex<usize>,
    pub(super) end: usize,
    /// Set if it may stop early, to make way for others.
    pub(super) running: Option<&'r Running<'r>>,
    /// Where some output is a total, the order in which they add to it.
    pub(super) sequence: Option<&'r Sequence>,
    /// One for each member, where its lanes must wait for each other.
    pub(super) devices: &'r [Semaphore],
    pub(super) cancel: &'r Cancel,
    pub(super) recorder: Option<&'r Recorder<'p>>,
    pub(super) finished: &'r (dyn Fn() -> Result<(), Error> + Sync),
}

pub(super) struct Job<'a> {
    number: usize,
    lane: usize,
    programs: &'a [std::sync::Arc<DeviceProgram>],
    /// The outputs that are staged, by position, and their cuts of the output or of its total.
    staged: Vec<(usize, Cut)>,
}

impl<'a> Work<'a> for Batches<'_, 'a, '_, '_> {
    type Job = Job<'a>;

    fn take(&self, lane: usize) -> Option<MicroBatch<'a, Job<'a>>> {
        let (Compiled { schedule, lanes, programs, .. }, mut next) =
            (self.compiled, lock(&self.next));
        if *next >= self.end || self.running.is_some_and(Running::should_make_way) {
            return None;
        }
        let (number, cuts) = (*next, &schedule.batch);
        let (batch, shard, mut staged) = (number / self.shards, number % self.shards, Vec::new());
        // An output goes nowhere if its batch is not returned, or if the first micro-batch gives all of it.
        let slot = |(position, anchor): (usize, &'a Anchor<'_>)| {
            let start = self.flow.slot(&anchor.name, batch)? * anchor.batch_bytes;
            let whole = || (shard == 0).then(|| Cut::whole(anchor.batch_bytes));
            let cut = Cut::of(&cuts.outputs, &anchor.name, shard).or_else(whole)?;
            if let (WholeOutput::Memory(rest), None, 1) = (&anchor.whole, &anchor.total, cut.runs) {
                return lock(rest).split_off_mut(..cut.bytes.len()).map(Slot::Direct);
            }
            staged.push((position, cut.after(start)));
            None
        };
        let slots = self
            .outputs
            .iter()
            .enumerate()
            .map(slot)
            .map(|it| it.unwrap_or(Slot::Staged))
            .collect();
        *next += 1;
        drop(next);

        let rows = cuts.rows.range(shard).unwrap_or_default();
        let mut routes = schedule.routes.iter().zip(programs);
        let (route, replicas) =
            routes.find(|(route, _)| route.rows == rows.len()).expect("each size has a route");
        let feed = |(name, input): (&'a TensorId, &WholeInput<'a>)| {
            let cut = Cut::of(&cuts.inputs, name, shard);
            let is_common = cut.is_none() && input.stride == 0;
            let cut = cut.unwrap_or(Cut::whole(input.batch_bytes)).after(batch * input.stride);
            Feed::Tensor { name, values: input.values, cut, is_common }
        };
        let first_row = Feed::Scalar(((cuts.first_row + rows.start) as i64).to_ne_bytes());
        let feeds =
            route.split.inputs.iter().zip(self.inputs).map(feed).chain([first_row]).collect();
        let replica = lane % lanes.replicas;
        let first_member = (!lanes.compute).then_some(replica * schedule.topology.devices);
        let job = Job { number, lane, programs: &replicas[replica], staged };
        Some(MicroBatch { split: &route.split, feeds, slots, first_member, job })
    }

    fn stage(&self, job: &mut Job<'a>, call: StageCall<'_, '_>) -> Result<(), Error> {
        let StageCall { stage, worker, inputs, outputs } = call;
        let DeviceProgram { program, member, loaded } = &*job.programs[stage];
        let _permit = self.devices.get(*member).map(Semaphore::enter);
        self.cancel.check()?;
        let mut run = |worker: &mut _| loaded.run(worker, inputs, outputs);
        let visit = Visit { lane: job.lane, micro_batch: job.number % self.shards, stage, program };
        Ok(match self.recorder {
            None => run(worker),
            Some(recorder) => recorder.time(visit, worker, run),
        }?)
    }

    fn finish(&self, job: Job<'a>, results: &[&mut [u8]]) -> Result<(), Error> {
        self.sequence.iter().try_for_each(|sequence| sequence.wait(0, job.number))?;
        for (position, cut) in &job.staged {
            let anchor = &self.outputs[*position];
            let pieces = cut.pieces().map(|(at, range)| (at, &results[*position][range]));
            match &anchor.total {
                None => anchor.whole.write(&anchor.name, pieces)?,
                Some(total) => pieces.for_each(|(at, piece)| total.add(at, piece)),
            }
        }
        self.sequence.iter().for_each(|sequence| sequence.pass(0));
        (self.finished)()
    }

    fn abort(&self) {
        self.sequence.iter().for_each(|sequence| sequence.close());
    }
}
