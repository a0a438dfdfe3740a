//! Turns a program's steps into a CUDA graph, and chooses the algorithms of its products.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serigraph_device::{BufferId, Step};

use super::Result;
use super::loaded::Resolved;
use crate::CudaError;
use crate::ffi::blas::{Algorithm, Blas, Multiplication};
use crate::ffi::driver::{Address, Card, Event, Graph, Pinned, Stream};
use crate::step::{FAULT_BYTES, Product, Work};

/// How many of the library's suggestions are timed.
const CANDIDATES: usize = 8;
/// A product of fewer multiplications takes no longer than its launch, however it is done.
const WORTH_TIMING: usize = 1 << 20;

/// A program's buffers, as one slot sees them.
pub(super) struct Addresses {
    pub(super) buffers: Vec<Address>,
    pub(super) workspace: Address,
}

impl Addresses {
    fn of(&self, buffers: &[BufferId]) -> Vec<Address> {
        buffers.iter().map(|buffer| self.buffers[buffer.0]).collect()
    }
}

/// A program, captured for one slot.
pub(super) struct Replay {
    pub(super) graph: Graph,
    /// A record for each step, if any can fault.
    pub(super) faults: Option<Pinned>,
}

pub(super) struct Recorder {
    card: Arc<Card>,
    pub(super) stream: Stream,
    /// Loads go here, beside the arithmetic.
    copies: Stream,
    blas: Option<Blas>,
    /// For each product, with the size of its workspace.
    algorithms: HashMap<(Product, usize), Algorithm>,
}

impl Recorder {
    pub(super) fn new(card: &Arc<Card>) -> Result<Self> {
        let (stream, copies) = (Stream::new(card)?, Stream::new(card)?);
        Ok(Self { card: card.clone(), stream, copies, blas: None, algorithms: HashMap::new() })
    }

    /// Chooses an algorithm for each product that has none: the fastest if the program allows
    /// timing, and else the library's first choice.
    ///
    /// # Safety
    /// The addresses are the program's, and no run is in flight: this overwrites its memory.
    pub(super) unsafe fn choose_algorithms(
        &mut self,
        program: &Resolved,
        at: &Addresses,
    ) -> Result<()> {
        for (step, work) in program.steps() {
            let Work::Product(product) = work else { continue };
            let key = (product.clone(), step.scratch_bytes);
            if self.algorithms.contains_key(&key) {
                continue;
            }
            if self.blas.is_none() {
                self.blas = Some(Blas::new(&self.card)?);
            }
            let size = [product.m, product.n, product.k, product.batches]
                .into_iter()
                .fold(1, usize::saturating_mul);
            let count = if program.timed && size >= WORTH_TIMING { CANDIDATES } else { 1 };
            let multiplication = self.multiplication(product, step, at)?;
            let candidates = multiplication.algorithms(count)?;
            let status = format!("no algorithm for {product:?}");
            let mut best = Err(CudaError::Call { call: "cublasLtMatmulAlgoGetHeuristic", status });
            for &algorithm in &candidates {
                let enqueue = || {
                    // SAFETY: the caller's promise, and the algorithm was found for this product.
                    unsafe { multiplication.enqueue(algorithm, &self.stream) }
                };
                let time = if candidates.len() > 1 {
                    // SAFETY: the caller's promise.
                    unsafe { self.time(step, enqueue) }
                } else {
                    Ok(Duration::ZERO)
                };
                // A suggestion that fails is passed over, unless they all do.
                best = match (best, time) {
                    (Ok((least, known)), time)
                        if !time.as_ref().is_ok_and(|&time| time < least) =>
                    {
                        Ok((least, known))
                    }
                    (_, time) => time.map(|time| (time, algorithm)),
                };
            }
            let (_, best) = best?;
            drop(multiplication);
            self.algorithms.insert(key, best);
        }
        Ok(())
    }

    /// Logs how long each step takes by itself, on whatever the arena holds.
    ///
    /// # Safety
    /// As for [`choose_algorithms`](Self::choose_algorithms), which has been called.
    pub(super) unsafe fn log_times(&self, program: &Resolved, at: &Addresses) -> Result<()> {
        let record = Pinned::zeroed(&self.card, FAULT_BYTES)?;
        for (position, (step, work)) in program.steps().enumerate() {
            // SAFETY: the caller's promise.
            let time = unsafe {
                self.time(step, || {
                    self.enqueue(program, position, at, record.address(), &self.stream)
                })?
            };
            let kind = match work {
                Work::Launch(launch) => launch.name.split('_').next().unwrap_or_default().into(),
                Work::Product(Product { batches, m, n, k, .. }) => {
                    format!("product {batches}×{n}×{k}×{m}")
                }
                Work::Load => "load".into(),
            };
            let (micros, node) = (time.as_secs_f64() * 1e6, step.origin.name.escape_debug());
            tracing::debug!("step {position}: {micros:.1} µs, {kind}, for `{node}`");
        }
        Ok(())
    }

    /// The time of what `enqueue` gives our stream, within a graph as it will really run.
    ///
    /// # Safety
    /// The stream's contract for that work, until this returns.
    unsafe fn time(&self, step: &Step, enqueue: impl Fn() -> Result<()>) -> Result<Duration> {
        let repeats = ((1 << 33) / step.flops.max(1)).clamp(2, 20) as u32;
        let mut graph = self.stream.capture(|| (0..repeats).try_for_each(|_| enqueue()))?;
        let mut least = Duration::MAX;
        for _ in 0..3 {
            let start = Instant::now();
            // SAFETY: the caller's promise, and the work is waited for.
            unsafe { self.stream.replay(&mut graph)? };
            self.stream.synchronize()?;
            least = least.min(start.elapsed());
        }
        Ok(least / repeats)
    }

    /// The graph of all the steps. Its products must have their algorithms.
    pub(super) fn capture(&self, program: &Resolved, at: &Addresses) -> Result<Replay> {
        let can_fault =
            program.steps().any(|(_, work)| work.launch().is_some_and(|launch| launch.can_fault));
        let records =
            can_fault.then(|| Pinned::zeroed(&self.card, program.steps().len() * FAULT_BYTES));
        let faults = records.transpose()?;
        let graph = self.stream.capture(|| {
            // The loads that no step has waited for yet, by the buffers that they fill.
            let mut loading: HashMap<BufferId, Event> = HashMap::new();
            for (position, (step, work)) in program.steps().enumerate() {
                for loaded in step.reads.iter().filter_map(|buffer| loading.remove(buffer)) {
                    self.stream.wait_for(&loaded)?;
                }
                let record = faults
                    .as_ref()
                    .map_or(0, |faults| faults.address() + (position * FAULT_BYTES) as Address);
                // SAFETY: nothing runs during a capture.
                let enqueue =
                    |stream| unsafe { self.enqueue(program, position, at, record, stream) };
                if let Work::Load = work {
                    // Earlier steps may still be using the room that it fills.
                    let event = Event::new(&self.card)?;
                    self.stream.record(&event)?;
                    self.copies.wait_for(&event)?;
                    enqueue(&self.copies)?;
                    self.copies.record(&event)?;
                    loading.insert(step.writes[0], event);
                } else {
                    enqueue(&self.stream)?;
                }
            }
            loading.values().try_for_each(|loaded| self.stream.wait_for(loaded))
        })?;
        Ok(Replay { graph, faults })
    }

    fn multiplication<'a>(
        &'a self,
        product: &'a Product,
        step: &Step,
        at: &Addresses,
    ) -> Result<Multiplication<'a>> {
        let blas = self.blas.as_ref().expect("choosing the algorithms loaded it");
        blas.describe(
            product,
            &at.of(&step.reads),
            at.of(&step.writes)[0],
            at.workspace,
            step.scratch_bytes,
        )
    }

    /// # Safety
    /// The stream's contract, for the step's buffers and its fault record.
    unsafe fn enqueue(
        &self,
        program: &Resolved,
        position: usize,
        at: &Addresses,
        record: Address,
        stream: &Stream,
    ) -> Result<()> {
        let step = &program.program.steps()[position];
        let (reads, write) = (at.of(&step.reads), at.of(&step.writes)[0]);
        // SAFETY: the caller's promise. The lowering gave each step the buffers that its work takes.
        unsafe {
            match &program.works[position] {
                Work::Launch(launch) => {
                    let pointers = [&reads[..], &[write, record]].concat();
                    stream.launch(
                        &program.functions[&launch.name],
                        launch.blocks,
                        launch.threads,
                        &pointers,
                    )
                }
                Work::Product(product) => {
                    let algorithm = self.algorithms[&(product.clone(), step.scratch_bytes)];
                    self.multiplication(product, step, at)?.enqueue(algorithm, stream)
                }
                Work::Load => {
                    stream.copy(write, reads[0], program.program.buffers()[step.writes[0].0].bytes)
                }
            }
        }
    }
}
