//! A run over several ranks. Each sees the tensors through a window on its own rows, and streams
//! its results to rank 0, which puts them where one process would have.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, thread};

use serigraph_compiler::rank_rows;
use serigraph_core::{Tensor, TensorId, TensorInfo};
use serigraph_device::CollectiveError;
use serigraph_device::threads::lock;
use serigraph_graph::index::around;
use serigraph_sharding::ShardingPlan;

use super::{Cluster, ClusterError, Wire, tensor_facts};
use crate::builder::Setup;
use crate::callback::guarded;
use crate::input::Values;
use crate::loaded::Loaded;
use crate::request::{Place, Wishes};
use crate::{Error, Input, Sink, Source, dispatch};

/// The most that a rank holds back before it sends. A message is a series of pieces, each after
/// three words: its output's position, its offset there, and its length. An empty one is the last.
pub(super) const MESSAGE_BYTES: usize = 1 << 20;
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
    fn of(batch: &Loaded, plan: &ShardingPlan, name: &TensorId) -> Option<Self> {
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

/// A whole output, on rank 0.
enum Whole<'a> {
    Memory(Mutex<&'a mut [u8]>),
    Sink(&'a dyn Sink),
}

impl<'a> Whole<'a> {
    fn new(place: Place<'a>) -> Self {
        match place {
            Place::Slice(_, bytes) => Self::Memory(Mutex::new(bytes)),
            Place::Tensor(tensor) => Self::Memory(Mutex::new(tensor.bytes_mut())),
            Place::Sink(sink) => Self::Sink(sink),
        }
    }

    fn write(&self, at: usize, piece: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(whole) => lock(whole)[at..][..piece.len()].copy_from_slice(piece),
            Self::Sink(sink) => sink.write_at(at as u64, piece)?,
        }
        Ok(())
    }
}

/// What one run is made of, on any rank.
struct Run<'a> {
    batch: &'a Loaded,
    inputs: &'a [Input<'a>],
    of_batch: &'a [Input<'a>],
    setup: &'a Setup,
    wire: &'a dyn Wire,
    /// Whether a delivery failed only because the job has.
    is_lost: AtomicBool,
}

impl Cluster {
    /// Does `run`, once the ranks have confirmed that they have such `inputs`.
    pub(crate) fn one_run<'a, T>(
        &self,
        inputs: impl Iterator<Item = (&'a str, &'a TensorInfo)>,
        run: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.wire.is_none() {
            return run();
        }
        let _floor = lock(&self.floor);
        self.confirm(tensor_facts("input", inputs))?;
        self.together(run)
    }

    /// As [`dispatch::run`]. Ranks other than the first give nothing, and fill no place.
    pub(crate) fn dispatch(
        &self,
        batch: &Loaded,
        (inputs, of_batch): (&[Input<'_>], &[Input<'_>]),
        wishes: Wishes<'_>,
        setup: &Setup,
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let Some(wire) = self.wire.as_deref() else {
            return dispatch::run(batch, (inputs, of_batch), wishes, setup);
        };
        // The values of a small input can decide these.
        let names = batch.schedule.routes[0].split.outputs.iter().map(TensorId::as_str);
        self.confirm(tensor_facts("output", names.zip(&batch.output_infos)))?;
        let run = Run { batch, inputs, of_batch, setup, wire, is_lost: AtomicBool::new(false) };
        let outputs = match self.rank() {
            0 => run.collect(wishes)?,
            _ => run.contribute(wishes).map(|()| Vec::new())?,
        };
        // No rank reports success before rank 0 has everything.
        self.trade(&[])?;
        Ok(outputs)
    }
}

impl Run<'_> {
    fn lose(&self) -> io::Error {
        self.is_lost.store(true, Ordering::Relaxed);
        io::ErrorKind::BrokenPipe.into()
    }

    /// Runs this rank's rows.
    fn compute(&self, wishes: Wishes<'_>, deliver: Deliver<'_>) -> Result<(), Error> {
        let Self { batch, setup, .. } = *self;
        let (cuts, ends) = (&batch.schedule.batch, &batch.schedule.routes[0].split);
        let (rank, ranks) = setup.engine.rank();
        if rank > 0 && rank_rows(cuts.all_rows, rank, ranks).is_empty() {
            return Ok(());
        }
        let mut sources = Vec::new();
        for (name, input) in ends.inputs.iter().zip(self.inputs) {
            let values = input.values(name)?;
            sources.push(Window::of(batch, &cuts.inputs, name).map(|own| OwnInput(own, values)));
        }
        let (mut inputs, mut of_batch) = (Vec::new(), Vec::new());
        for ((source, input), one) in sources.iter().zip(self.inputs).zip(self.of_batch) {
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
        let Wishes { cancel, progress, profile, .. } = wishes;
        let places = sinks.iter().map(|sink| Some(Place::Sink(sink))).collect();
        let wishes = Wishes { places, cancel, progress: progress.map(|it| it as _), profile };
        match dispatch::run(batch, (&inputs, &of_batch), wishes, setup) {
            Ok(_) => Ok(()),
            Err(_) if self.is_lost.load(Ordering::Relaxed) => {
                Err(CollectiveError::Abandoned.into())
            }
            Err(error) => Err(error),
        }
    }

    /// The part of a rank other than the first.
    fn contribute(&self, wishes: Wishes<'_>) -> Result<(), Error> {
        let message = Mutex::new(Vec::with_capacity(MESSAGE_BYTES));
        self.compute(wishes, &|position, mut at, mut bytes| {
            let mut message = lock(&message);
            while !bytes.is_empty() {
                if message.len() + HEADER_BYTES + GRAIN > MESSAGE_BYTES {
                    self.wire.send(&mut message).map_err(|_| self.lose())?;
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
            self.wire.send(&mut rest)?;
        }
        Ok(self.wire.send(&mut Vec::new())?)
    }

    /// The part of rank 0, which takes the others' rows on a thread while it computes its own.
    fn collect(&self, mut wishes: Wishes<'_>) -> Result<Vec<Option<Tensor>>, Error> {
        let mut places = std::mem::take(&mut wishes.places);
        places.resize_with(self.batch.output_infos.len(), || None);
        let infos = &self.batch.output_infos;
        let mut tensors = dispatch::new_outputs(self.batch, infos, &places, self.setup)?;
        let places = places.into_iter().zip(&mut tensors);
        let places = places.filter_map(|(place, new)| new.as_mut().map(Place::Tensor).or(place));
        let (wholes, has_failed) = (Vec::from_iter(places.map(Whole::new)), AtomicBool::new(false));
        let fail = |_: &Error| {
            has_failed.store(true, Ordering::Relaxed);
            self.wire.abandon();
        };
        let (wire, names) = (self.wire, &self.batch.schedule.routes[0].split.outputs);
        thread::scope(|scope| {
            let receiver = thread::Builder::new()
                .spawn_scoped(scope, || receive(wire, names, &wholes).inspect_err(fail))
                .map_err(ClusterError::Thread)?;
            let own = self.compute(wishes, &|position, at, piece| match has_failed
                .load(Ordering::Relaxed)
            {
                true => Err(self.lose()),
                false => wholes[position].write(at, piece),
            });
            let own = own.inspect_err(fail);
            let theirs = receiver.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            if self.is_lost.load(Ordering::Relaxed) { theirs.and(own) } else { own.and(theirs) }
        })?;
        drop(wholes);
        Ok(tensors)
    }
}

/// Writes what the other ranks send, until each has sent its last.
fn receive(wire: &dyn Wire, names: &[TensorId], wholes: &[Whole<'_>]) -> Result<(), Error> {
    let (mut message, mut senders) = (vec![0; MESSAGE_BYTES], wire.processes() - 1);
    while senders > 0 {
        let len = wire.receive(&mut message)?;
        senders -= usize::from(len == 0);
        let mut rest = &message[..len];
        while let Some(header) = rest.split_off(..HEADER_BYTES) {
            let words = bytemuck::pod_read_unaligned::<[u64; 3]>(header);
            let [position, at, len] = words.map(|word| word.to_le() as usize);
            let (piece, whole) =
                rest.split_off(..len).zip(wholes.get(position)).ok_or(ClusterError::Garbled)?;
            guarded(|| format!("writing `{}`", names[position]), || Ok(whole.write(at, piece)?))?;
        }
    }
    Ok(())
}
