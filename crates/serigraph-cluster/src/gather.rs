//! A run over several ranks. Each sees the tensors through a window on its own rows, and streams
//! its results to rank 0, which puts them where one process would have.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use serigraph_compiler::rank_rows;
use serigraph_core::{Tensor, TensorId, TensorInfo};
use serigraph_device::CollectiveError;
use serigraph_device::threads::lock;
use serigraph_graph::index::around;
use serigraph_graph::overhead::MPI_MESSAGE as MESSAGE_BYTES;
use serigraph_runtime::input::{ReadInput, Values};
use serigraph_runtime::outputs::Destination;
use serigraph_runtime::plans::Compiled;
use serigraph_runtime::run::{Run, RunInputs, RunOptions, WholeOutput, whole_outputs};
use serigraph_runtime::{ClusterError, Error, Input, Sink, Source};
use serigraph_sharding::ShardingPlan;

use super::{Ranks, Transport, tensor_facts};

/// A message is a series of pieces, each after three words: its output's position, its offset there,
/// and its length. An empty one is the last.
const HEADER_BYTES: usize = 3 * size_of::<u64>();

/// The size of the largest element, so that a piece ends between two of any type.
const GRAIN: usize = 8;

/// A rank's rows of a tensor: the same range of bytes in each of its equal runs.
#[derive(Clone)]
struct Window {
    run_bytes: usize,
    own: Range<usize>,
}

impl Window {
    /// `None` if every rank has all of the tensor, or it is empty.
    fn of(batch: &Compiled, plan: &ShardingPlan, name: &TensorId) -> Option<Self> {
        let (batch, info) = (&batch.schedule.batch, plan.info(name.as_str())?);
        let ([_, len, inner], rows) =
            (around(info.whole().shape(), info.axis()?), batch.rows.axis_len());
        let row_bytes = len / rows * inner * info.whole().dtype().size();
        let own = batch.first_row * row_bytes..(batch.first_row + rows) * row_bytes;
        (info.whole().bytes() > 0).then(|| Self { run_bytes: batch.all_rows * row_bytes, own })
    }

    /// The elements of `whole` that it shows, as a line.
    fn shrink(&self, whole: &TensorInfo) -> Result<TensorInfo, Error> {
        let bytes = whole.bytes() / self.run_bytes * self.own.len();
        Ok(TensorInfo::new(whole.dtype(), [bytes / whole.dtype().size()])?)
    }

    /// Cuts `len` bytes from `offset` of what it shows into pieces: the offset of each in the whole,
    /// and its range among those bytes.
    fn pieces(&self, offset: u64, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (at, start) = (offset as usize + done, done);
            let (run, within) = (at / self.own.len(), at % self.own.len());
            done = len.min(done + self.own.len() - within);
            (start < len).then_some((run * self.run_bytes + self.own.start + within, start..done))
        })
    }
}

struct OwnInput<'a>(Window, Values<'a>);

impl Source for OwnInput<'_> {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        for (at, range) in self.0.pieces(offset, bytes.len()) {
            let piece = &mut bytes[range];
            match self.1 {
                Values::Memory(whole) => piece.copy_from_slice(&whole[at..][..piece.len()]),
                Values::Source(_, source) => source.read_at(at as u64, piece)?,
            }
        }
        Ok(())
    }
}

/// Takes a piece of the output at a position, for an offset in the whole of it.
type Deliver<'a> = &'a (dyn Fn(usize, usize, &[u8]) -> io::Result<()> + Sync);

struct OwnOutput<'a> {
    position: usize,
    window: Option<Window>,
    /// Rank 0 alone gives the outputs that have no rows.
    is_first: bool,
    deliver: Deliver<'a>,
}

impl Sink for OwnOutput<'_> {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let deliver =
            |(at, range): (_, Range<usize>)| (self.deliver)(self.position, at, &bytes[range]);
        match &self.window {
            Some(window) => window.pieces(offset, bytes.len()).try_for_each(deliver),
            None if self.is_first => deliver((offset as usize, 0..bytes.len())),
            None => Ok(()),
        }
    }
}

/// What one run is made of, on any rank.
struct SharedRun<'a, 'r> {
    run: &'a Run<'r>,
    inputs: RunInputs<'a>,
    transport: &'a dyn Transport,
    /// Why the job has failed, if a delivery failed only for that.
    lost: OnceLock<CollectiveError>,
}

impl Ranks {
    /// Does `run`, once the ranks have confirmed that they have such `inputs`.
    pub fn one_run<'a, T>(
        &self,
        inputs: impl Iterator<Item = (&'a str, &'a TensorInfo)>,
        run: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.transport.is_none() {
            return run();
        }
        let _floor = lock(&self.floor);
        self.confirm(tensor_facts("input", inputs))?;
        self.together(run)
    }

    /// As [`Run::execute`]. Ranks other than the first give nothing, and fill no destination.
    pub fn execute(
        &self,
        run: &Run<'_>,
        inputs: RunInputs<'_>,
        request: RunOptions<'_>,
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let (Some(transport), batch) = (self.transport.as_deref(), &*run.compiled) else {
            return run.execute(inputs, request);
        };
        // The values of a small input can decide these.
        let names = batch.schedule.routes[0].split.outputs.iter().map(TensorId::as_str);
        self.confirm(tensor_facts("output", names.zip(&batch.output_infos)))?;
        let run = SharedRun { run, inputs, transport, lost: OnceLock::new() };
        let outputs = match self.rank() {
            0 => run.collect(request)?,
            _ => run.contribute(request).map(|()| Vec::new())?,
        };
        // No rank reports success before rank 0 has everything.
        self.trade(&[])?;
        Ok(outputs)
    }
}

impl SharedRun<'_, '_> {
    fn lose(&self, cause: CollectiveError) -> io::Error {
        self.lost.get_or_init(|| cause);
        io::ErrorKind::BrokenPipe.into()
    }

    /// Runs this rank's rows.
    fn compute(&self, request: RunOptions<'_>, deliver: Deliver<'_>) -> Result<(), Error> {
        let (batch, config) = (&*self.run.compiled, self.run.config);
        let (cuts, ends) = (&batch.schedule.batch, &batch.schedule.routes[0].split);
        let (rank, ranks) = config.engine.rank();
        if rank > 0 && rank_rows(cuts.all_rows, rank, ranks).is_empty() {
            return Ok(());
        }
        let mut sources = Vec::new();
        for (name, input) in ends.inputs.iter().zip(self.inputs.whole) {
            let values = input.values(name)?;
            sources.push(Window::of(batch, &cuts.inputs, name).map(|own| OwnInput(own, values)));
        }
        let (mut inputs, mut of_batch) = (Vec::new(), Vec::new());
        for ((source, input), one) in
            sources.iter().zip(self.inputs.whole).zip(self.inputs.of_batch)
        {
            let (own, info) = match source {
                Some(own) => (
                    Input::from_source(own.0.shrink(input.info())?, own),
                    own.0.shrink(one.info())?,
                ),
                None => (input.borrowed(), one.info().clone()),
            };
            inputs.push(own);
            of_batch.push(Input::from(info));
        }
        let sinks = Vec::from_iter(ends.outputs.iter().enumerate().map(|(position, name)| {
            let window = Window::of(batch, &cuts.outputs, name);
            OwnOutput { position, window, is_first: rank == 0, deliver }
        }));
        let RunOptions { cancel, progress, profile, .. } = request;
        let destinations = sinks.iter().map(|sink| Some(Destination::Sink(sink))).collect();
        let request = RunOptions {
            padding_mask: None,
            destinations,
            cancel,
            progress: progress.map(|it| it as _),
            profile,
            announce: None,
        };
        let outcome = self.run.execute(RunInputs { whole: &inputs, of_batch: &of_batch }, request);
        outcome
            .map(drop)
            .map_err(|error| self.lost.get().map_or(error, |cause| cause.clone().into()))
    }

    /// The part of a rank other than the first.
    fn contribute(&self, request: RunOptions<'_>) -> Result<(), Error> {
        let message = Mutex::new(Vec::with_capacity(MESSAGE_BYTES));
        self.compute(request, &|position, mut at, mut bytes| {
            let mut message = lock(&message);
            while !bytes.is_empty() {
                if message.len() + HEADER_BYTES + GRAIN > MESSAGE_BYTES {
                    self.transport.send(&mut message).map_err(|cause| self.lose(cause))?;
                    message.clear();
                }
                let room = (MESSAGE_BYTES - message.len() - HEADER_BYTES) / GRAIN * GRAIN;
                let piece;
                (piece, bytes) = bytes.split_at(room.min(bytes.len()));
                message.extend(
                    [position, at, piece.len()].map(|n| (n as u64).to_le_bytes()).as_flattened(),
                );
                message.extend_from_slice(piece);
                at += piece.len();
            }
            Ok(())
        })?;
        let mut rest = lock(&message);
        if !rest.is_empty() {
            self.transport.send(&mut rest)?;
        }
        Ok(self.transport.send(&mut Vec::new())?)
    }

    /// The part of rank 0, which takes the others' rows on a thread while it computes its own.
    fn collect(&self, mut request: RunOptions<'_>) -> Result<Vec<Option<Tensor>>, Error> {
        let (batch, mut destinations) =
            (&*self.run.compiled, std::mem::take(&mut request.destinations));
        destinations.resize_with(batch.output_infos.len(), || None);
        let mut tensors = self.run.new_outputs(&batch.output_infos, &destinations)?;
        let wholes = Vec::from_iter(whole_outputs(destinations, &mut tensors));
        let (names, failure) = (&batch.schedule.routes[0].split.outputs, Mutex::new(None));
        let fail = |error| {
            lock(&failure).get_or_insert(error);
            self.transport.abandon();
        };
        let deliver = |position: usize, at, piece: &[u8]| {
            let has_failed = lock(&failure).is_some();
            let written = || wholes[position].write(&names[position], [(at, piece)].into_iter());
            if has_failed || written().map_err(fail).is_err() {
                Err(self.lose(CollectiveError::Abandoned))
            } else {
                Ok(())
            }
        };
        let (request, executor) = (Mutex::new(request), self.run.executor);
        executor.allow_threads(batch.lanes.count.max(batch.lanes.threads) + 1);
        executor.all_at_once(2, &|part| {
            let outcome = match part {
                0 => self.compute(std::mem::take(&mut *lock(&request)), &deliver),
                _ => receive(self.transport, names, &wholes),
            };
            outcome.unwrap_or_else(fail);
        })?;
        drop(wholes);
        lock(&failure).take().map_or(Ok(tensors), Err)
    }
}

/// Writes what the other ranks send, until each has sent its last.
fn receive(
    transport: &dyn Transport,
    names: &[TensorId],
    wholes: &[WholeOutput<'_>],
) -> Result<(), Error> {
    let (mut message, mut senders) = (vec![0; MESSAGE_BYTES], transport.processes() - 1);
    while senders > 0 {
        let len = transport.receive(&mut message)?;
        senders -= usize::from(len == 0);
        let mut rest = &message[..len];
        while let Some(header) = rest.split_off(..HEADER_BYTES) {
            let words = bytemuck::pod_read_unaligned::<[u64; 3]>(header);
            let [position, at, len] = words.map(|word| word.to_le() as usize);
            let (piece, whole) =
                rest.split_off(..len).zip(wholes.get(position)).ok_or(ClusterError::Garbled)?;
            whole.write(&names[position], [(at, piece)].into_iter())?;
        }
    }
    Ok(())
}
