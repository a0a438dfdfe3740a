//! Takes micro-batches through their stages, on an executor's lanes. Runs and training steps differ
//! only in where a micro-batch comes from, and in what becomes of its results.

mod cut;
mod sequence;

use std::mem;
use std::sync::Mutex;

use serigraph_core::TensorId;
use serigraph_device::threads::lock;
use serigraph_device::{AlignedBytes, Worker};
use serigraph_sharding::{Port, Stages};

pub use self::cut::Cut;
pub use self::sequence::{OnPanic, Sequence};
use crate::Error;
use crate::cancel::Cancel;
use crate::executor::{Lane, Member, share_of};
use crate::input::Values;

/// One input of a micro-batch.
pub enum Feed<'a> {
    /// Its `cut` of a tensor. Every micro-batch of the batch has the same one that `is_common`.
    Tensor { name: &'a TensorId, values: Values<'a>, cut: Cut, is_common: bool },
    /// The bytes of an `int64` or a `float64`.
    Scalar([u8; 8]),
}

/// Where one result of a micro-batch is written.
pub enum Slot<'a> {
    /// In the lane.
    Staged,
    /// In these bytes, which are none for a result that its program sends.
    Direct(&'a mut [u8]),
}

pub struct MicroBatch<'a, Job> {
    pub split: &'a Stages,
    pub feeds: Vec<Feed<'a>>,
    /// For the first of its results. The others are staged.
    pub slots: Vec<Slot<'a>>,
    /// Where devices compute by themselves, the first member of its replica.
    pub first_member: Option<usize>,
    pub job: Job,
}

/// One stage of a micro-batch, ready to run.
pub struct StageCall<'c, 'b> {
    pub stage: usize,
    pub worker: &'c mut Worker,
    pub inputs: &'c [&'c [u8]],
    pub outputs: &'c mut [&'b mut [u8]],
}

/// The micro-batches of a run, or of a replica's part of a training step.
pub trait Work<'a>: Sync {
    /// What it keeps of one micro-batch.
    type Job;

    /// The next one, for `lane`.
    fn take(&self, lane: usize) -> Option<MicroBatch<'a, Self::Job>>;

    /// Runs a stage's program, once it may.
    fn stage(&self, job: &mut Self::Job, call: StageCall<'_, '_>) -> Result<(), Error>;

    /// Takes its results.
    fn finish(&self, job: Self::Job, results: &[&mut [u8]]) -> Result<(), Error>;

    /// One has failed, so none may wait for it.
    fn abort(&self);
}

/// Who takes micro-batches.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub executor: &'a Member,
    pub lanes: usize,
    /// The threads that they share.
    pub threads: usize,
    pub cancel: &'a Cancel,
}

impl Runner<'_> {
    /// Takes micro-batches until `work` gives no more, and gives the first error.
    pub fn run<'a>(self, work: &impl Work<'a>) -> Result<(), Error> {
        let Self { executor, lanes, threads, .. } = self;
        let (idle, failure) = (&executor.idle().lanes, Mutex::new(None));
        let take = || lock(idle).pop().unwrap_or_default();
        // The calling thread takes the last idle lane and returns it last, so it meets the same arena,
        // in its own cache, run after run. A budget counts on the others keeping their places too.
        let is_placed = |number| number == 0 || executor.is_budgeted();
        let own = Vec::from_iter((0..lanes).map(|n| Mutex::new(is_placed(n).then(take))));
        let serve = |number: usize| {
            let (_guard, mut lane) = (OnPanic(|| work.abort()), lock(&own[number]));
            let (threads, mut is_first) = (share_of(threads, lanes, number), true);
            while let Some(next) = { lock(&failure).is_none() }.then(|| work.take(number)).flatten()
            {
                let alone = Self { lanes: 1, threads, ..self };
                let lane = lane.get_or_insert_with(take);
                if let Err(error) = alone.micro_batch(lane, next, mem::take(&mut is_first), work) {
                    lock(&failure).get_or_insert(error);
                    work.abort();
                }
            }
        };
        if lanes > 1 {
            executor.allow_threads(lanes);
            executor.team().run(lanes, &|number| executor.within(|| serve(number)));
        } else {
            serve(0);
        }
        lock(idle).extend(own.into_iter().rev().filter_map(|lane| lane.into_inner().ok()?));
        lock(&failure).take().map_or(Ok(()), Err)
    }

    /// Unless it is the lane's first in a row, the lane still holds the inputs that are common.
    fn micro_batch<'a, W: Work<'a>>(
        self,
        lane: &mut Lane,
        next: MicroBatch<'a, W::Job>,
        is_first: bool,
        work: &W,
    ) -> Result<(), Error> {
        let MicroBatch { split, feeds, slots, first_member, mut job } = next;
        self.cancel.check()?;
        lane.inputs.resize_with(lane.inputs.len().max(feeds.len()), Default::default);
        lane.results.resize_with(lane.results.len().max(split.results.len()), Default::default);
        let reads = feeds
            .into_iter()
            .zip(&mut lane.inputs)
            .map(|(feed, staged)| feed.bytes(staged, is_first));
        let reads = reads.collect::<Result<Vec<_>, _>>()?;
        let (mut slots, mut results) = (slots.into_iter(), Vec::with_capacity(split.results.len()));
        for (info, staged) in split.results.iter().zip(&mut lane.results) {
            results.push(match slots.next() {
                Some(Slot::Direct(bytes)) => bytes,
                Some(Slot::Staged) | None => staged.get(info.bytes())?,
            });
        }
        for (number, stage) in split.stages.iter().enumerate() {
            let own = first_member.map_or(0, |first| first + stage.device);
            lane.workers.resize_with(lane.workers.len().max(own + 1), Worker::new);
            let worker = &mut lane.workers[own];
            self.executor.equip(worker, self.threads, self.cancel);
            let mut outputs =
                Vec::from_iter(stage.writes.iter().map(|&at| mem::take(&mut results[at])));
            let inputs = Vec::from_iter(stage.reads.iter().map(|port| match *port {
                Port::Input(position) => reads[position],
                Port::Result(position) => &*results[position],
            }));
            let call = StageCall { stage: number, worker, inputs: &inputs, outputs: &mut outputs };
            work.stage(&mut job, call).or_else(|error| self.cancel.check().and(Err(error)))?;
            stage.writes.iter().zip(outputs).for_each(|(&at, written)| results[at] = written);
        }
        work.finish(job, &results)
    }
}

impl<'a> Feed<'a> {
    /// Its dense bytes, which are copied only if they do not lie together in memory.
    fn bytes(self, staged: &'a mut AlignedBytes, is_first: bool) -> Result<&'a [u8], Error> {
        match self {
            Self::Tensor { values: Values::Memory(whole), cut, .. } if cut.runs == 1 => {
                Ok(&whole[cut.bytes])
            }
            Self::Tensor { name, values, cut, is_common } => {
                let staged = staged.get(cut.runs * cut.bytes.len())?;
                if is_first || !is_common {
                    cut.pieces()
                        .try_for_each(|(at, range)| values.read_at(name, at, &mut staged[range]))?;
                }
                Ok(staged)
            }
            Self::Scalar(bytes) => {
                let staged = staged.get(bytes.len())?;
                staged.copy_from_slice(&bytes);
                Ok(staged)
            }
        }
    }
}
