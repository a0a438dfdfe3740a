//! A program on its GPU, and the way of one run's data through it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serigraph_core::Tensor;
use serigraph_device::threads::lock;
use serigraph_device::{
    BackendError, BufferId, Context, LoadedProgram, Place, Program, Step, Worker,
};
use serigraph_graph::SharedBytes;

use super::gpu::Staging;
use super::residency::Datum;
use super::{Gpu, Layout, Result};
use crate::assemble::Image;
use crate::ffi::driver::{Address, Function, Module, supports};
use crate::step::{FAULT_BYTES, Work, check_fault, decode};

/// Large tensors are copied in pieces of this size, which threads share.
const PIECE: usize = 1 << 20;
/// More threads than this do not copy faster.
const MOST_THREADS: usize = 8;
const HOST_PAGE: usize = 4096;

/// A program with its kernels on the GPU.
pub(super) struct Resolved {
    pub(super) id: u64,
    pub(super) program: Arc<Program>,
    pub(super) works: Vec<Work>,
    pub(super) functions: HashMap<String, Function>,
    pub(super) data: Vec<(BufferId, Datum)>,
    pub(super) layout: Layout,
    pub(super) memory_limit: u64,
    /// Whether algorithms may be chosen by timing, which can choose differently each time.
    pub(super) timed: bool,
}

impl Resolved {
    pub(super) fn steps(&self) -> impl ExactSizeIterator<Item = (&Step, &Work)> {
        self.program.steps().iter().zip(&self.works)
    }
}

pub(crate) struct GpuProgram {
    gpu: Arc<Gpu>,
    resolved: Resolved,
}

impl GpuProgram {
    pub(crate) fn new(
        gpu: Arc<Gpu>,
        program: Arc<Program>,
        weights: &[SharedBytes],
        context: Context<'_>,
    ) -> std::result::Result<Self, BackendError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut functions = HashMap::new();
        for image in decode::<Vec<Image>>(program.code())? {
            supports("the kernels' machine code", image.cuda_major)?;
            // SAFETY: a program's code is what `assemble` gave.
            let module = unsafe { Module::load(&gpu.card, &image.cubin)? };
            for name in image.names {
                functions.insert(name.clone(), module.function(&name)?);
            }
        }
        let works = Work::of_steps(&program)?;
        if works.iter().filter_map(Work::launch).any(|launch| !functions.contains_key(&launch.name))
        {
            return Err(BackendError::Mismatch("a kernel has no code".into()));
        }
        let mut data = Vec::new();
        for (id, buffer) in program.buffers().iter().enumerate() {
            let bytes = match &buffer.place {
                Place::Weight(position) | Place::Remote(position) => {
                    weights.get(*position).cloned()
                }
                Place::Constant(tensor) => Some(SharedBytes::new(Tensor::clone(tensor))),
                _ => continue,
            };
            let bytes = bytes.filter(|bytes| bytes.len() == buffer.bytes);
            let bytes =
                bytes.ok_or_else(|| BackendError::Mismatch("a weight is missing".into()))?;
            data.push((
                BufferId(id),
                Datum { bytes, off_chip: matches!(buffer.place, Place::Remote(_)) },
            ));
        }
        let resolved = Resolved {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            layout: Layout::new(&program, context),
            memory_limit: context.memory_limit.unwrap_or(u64::MAX),
            timed: !context.config.deterministic,
            program,
            works,
            functions,
            data,
        };
        let loaded = Self { gpu, resolved };
        // This uploads the weights and captures the graph, so that the first run is like the rest.
        loaded.gpu.lease(&loaded.resolved)?;
        Ok(loaded)
    }
}

impl Drop for GpuProgram {
    fn drop(&mut self) {
        self.gpu.forget(self.resolved.id);
    }
}

impl LoadedProgram for GpuProgram {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> std::result::Result<(), BackendError> {
        let layout = &self.resolved.layout;
        let given =
            inputs.iter().map(|input| input.len()).chain(outputs.iter().map(|output| output.len()));
        let planned = layout.inputs.iter().chain(&layout.outputs).map(Range::len);
        if inputs.len() != layout.inputs.len() || !given.eq(planned) {
            return Err(BackendError::Mismatch("the inputs or outputs have other sizes".into()));
        }
        let mut lease = self.gpu.lease(&self.resolved)?;
        let slot = lease.address;
        upload(lease.parts().0, slot, &layout.inputs, inputs, worker)?;
        lease.compute()?;
        let (staging, replay) = lease.parts();
        download(staging, slot, &layout.outputs, outputs, worker)?;
        let Some(faults) = &mut replay.faults else { return Ok(()) };
        let mut records =
            self.resolved.program.steps().iter().zip(faults.bytes().as_chunks::<FAULT_BYTES>().0);
        let checked = records.try_for_each(|(step, record)| check_fault(step, record));
        Ok(checked.inspect_err(|_| faults.bytes().fill(0))?)
    }
}

/// Calls `work` on each piece, on as many threads as their `span` of bytes is worth.
fn share<T>(
    pieces: impl Iterator<Item = T> + Send,
    span: &Range<usize>,
    worker: &mut Worker,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(pieces);
    let threads = worker.threads().min(MOST_THREADS).min(span.len() / PIECE);
    let (_, team) = worker.state_and_team::<()>();
    team.try_run(threads, |_| std::iter::from_fn(|| lock(&queue).next()).try_for_each(&work))
}

fn span(ranges: &[Range<usize>]) -> Range<usize> {
    ranges.first().zip(ranges.last()).map_or(0..0, |(first, last)| first.start..last.end)
}

/// Each piece starts on its way as soon as it is pinned. Small inputs go as one.
fn upload(
    staging: &mut Staging,
    slot: Address,
    places: &[Range<usize>],
    inputs: &[&[u8]],
    worker: &mut Worker,
) -> Result<()> {
    let (Staging { stream, pinned }, span) = (staging, span(places));
    let host = pinned.address();
    let pieces = pinned.bytes()[span.clone()].chunks_mut(PIECE).zip((span.start..).step_by(PIECE));
    share(pieces, &span, worker, |(piece, first)| {
        for (place, input) in places.iter().zip(inputs) {
            let (start, end) = (place.start.max(first), place.end.min(first + piece.len()));
            if start < end {
                piece[start - first..end - first]
                    .copy_from_slice(&input[start - place.start..end - place.start]);
            }
        }
        // SAFETY: the lease holds both sides, and the host is done with this piece.
        unsafe { stream.copy(slot + first as Address, host + first as Address, piece.len()) }
    })
}

/// Waits for the slot's work, and takes its outputs.
fn download(
    staging: &mut Staging,
    slot: Address,
    places: &[Range<usize>],
    outputs: &mut [&mut [u8]],
    worker: &mut Worker,
) -> Result<()> {
    let (Staging { stream, pinned }, span) = (staging, span(places));
    let first = span.start as Address;
    // SAFETY: the lease holds both sides, and the copy is waited for.
    unsafe { stream.copy(pinned.address() + first, slot + first, span.len())? };
    // New memory gets its pages when it is first written, which can be while the GPU computes.
    share(
        outputs.iter_mut().flat_map(|output| output.chunks_mut(PIECE)),
        &span,
        worker,
        |piece| {
            piece.iter_mut().step_by(HOST_PAGE).for_each(|byte| *byte = 0);
            Ok(())
        },
    )?;
    stream.synchronize()?;
    let staged = &*pinned.bytes();
    let pieces = outputs.iter_mut().zip(places).flat_map(|(output, place)| {
        output.chunks_mut(PIECE).zip(staged[place.clone()].chunks(PIECE))
    });
    share(pieces, &span, worker, |(to, from)| {
        to.copy_from_slice(from);
        Ok(())
    })
}
