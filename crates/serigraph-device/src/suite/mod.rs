//! The tests that hold any backend against the reference evaluator.
//!
//! ```
//! use serigraph_device::{ReferenceBackend, suite::Suite};
//!
//! let report = Suite::new(&ReferenceBackend::new()).seeds(0..20).run()?;
//! assert!(report.failures.is_empty(), "{report}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backward;
mod case;
pub mod collectives;
mod decoding;
mod endings;
mod fixed;
mod large;
mod loops;
mod moves;
mod quantized;
mod random;
mod training;

use std::error::Error;
use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use case::{Case, compare};
pub use random::random_case;
use serigraph_core::Tensor;
use serigraph_engine_options::{EngineOptions, EngineOptionsError};
use serigraph_graph::{ByteSource, GraphError, SharedBytes};
use serigraph_options::{ComputePrecision, SessionOptions};

use crate::internal::lower_for;
use crate::{
    ALIGNMENT, Backend, BackendError, Context, Device, DeviceError, DeviceManager, DeviceRequest,
    Environment, LoadedProgram, Lowered, Packing, Place, Program, Worker,
};

/// Fixed cases at the edges of tiles and blocks, and seeded random small graphs.
///
/// Each runs with and without `constantWeights`, on one thread and on three, and twice on each, on
/// a worker that other programs have used and into outputs that hold rubbish.
#[must_use]
pub struct Suite<'a> {
    backend: &'a dyn Backend,
    options: SessionOptions,
    seeds: Range<u64>,
    manager: DeviceManager,
    /// Which of how many interleaved parts of the cases to run.
    part: (usize, usize),
    /// The threads of each run of a program.
    runs: &'static [usize],
}

/// Why the [`Suite`] could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SuiteError {
    /// The options name a device that cannot be had.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The options hold a bad engine flag.
    #[error(transparent)]
    EngineOptions(#[from] EngineOptionsError),
    /// A case could not be built.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

/// What a run of the [`Suite`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// How many cases gave the reference's answer, or its refusal.
    pub passed: usize,
    /// The cases that need a primitive which the backend does not declare.
    pub skipped: Vec<String>,
    /// Each case that failed, and how.
    pub failures: Vec<String>,
}

impl Report {
    /// Adds the findings of another [part](Suite::part).
    pub fn merge(&mut self, other: Self) {
        self.passed += other.passed;
        self.skipped.extend(other.skipped);
        self.failures.extend(other.failures);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (skipped, failed) = (self.skipped.len(), self.failures.len());
        write!(f, "{} cases agree, {skipped} were skipped and {failed} differ", self.passed)?;
        self.failures.iter().try_for_each(|failure| write!(f, "\n{failure}"))
    }
}

impl<'a> Suite<'a> {
    /// The whole suite, on the default device.
    pub fn new(backend: &'a dyn Backend) -> Self {
        let manager = DeviceManager::new(Environment::default());
        Self {
            backend,
            options: SessionOptions::default(),
            seeds: 0..1000,
            manager,
            part: (0, 1),
            runs: &[1, 1, 3, 3],
        }
    }

    /// Sets the manager that grants the device.
    pub fn manager(self, manager: DeviceManager) -> Self {
        Self { manager, ..self }
    }

    /// Runs only every `count`th case, from the one at `first`, so that threads can share them.
    pub fn part(self, first: usize, count: usize) -> Self {
        Self { part: (first, count.max(1)), ..self }
    }

    /// Runs each program only once, for a slow backend that keeps no state and has no threads.
    pub fn once(self) -> Self {
        Self { runs: &[1], ..self }
    }

    /// Sets the options, and with them the device.
    pub fn options(self, options: SessionOptions) -> Self {
        Self { options, ..self }
    }

    /// Sets the seeds of the random graphs. A failure names its seed.
    pub fn seeds(self, seeds: Range<u64>) -> Self {
        Self { seeds, ..self }
    }

    /// Runs every case. It fails only if it cannot start, as when the device is missing.
    pub fn run(self) -> Result<Report, SuiteError> {
        let (device, engine, option_sets) = self.set_up()?;
        let (mut report, mut worker) = (Report::default(), Worker::new());
        for case in self.cases()? {
            let expected = case.evaluate();
            let mut attempt = |options| {
                let run = || {
                    try_case(
                        &self,
                        &case,
                        &expected,
                        Context::new(&device, options, &engine),
                        &mut worker,
                    )
                };
                catch_unwind(AssertUnwindSafe(run))
                    .unwrap_or(Err(Outcome::Failed("it panicked".into())))
            };
            match option_sets.iter().try_for_each(&mut attempt) {
                Ok(()) => report.passed += 1,
                Err(Outcome::Skipped) => report.skipped.push(case.name),
                Err(Outcome::Failed(how)) => report.failures.push(format!("{}: {how}", case.name)),
            }
        }
        Ok(report)
    }

    /// Only lowers each case, for a backend that compiles quicker in bulk. A run reports failures.
    pub fn lower(self) -> Result<(), SuiteError> {
        let (device, engine, option_sets) = self.set_up()?;
        for case in self.cases()? {
            for options in &option_sets {
                let _ =
                    lower_for(self.backend, &case.graph, Context::new(&device, options, &engine));
            }
        }
        Ok(())
    }

    fn set_up(&self) -> Result<(Device, EngineOptions, [SessionOptions; 2]), SuiteError> {
        let device = self.manager.acquire(&DeviceRequest::from_options(&self.options))?;
        let engine = EngineOptions::derive(&self.options, device.target())?;
        let options = |constant| self.options.clone().set_constant_weights(constant).clone();
        Ok((device, engine, [true, false].map(options)))
    }

    fn cases(&self) -> Result<impl Iterator<Item = Case>, GraphError> {
        let cases = fixed::cases()?.into_iter().chain(self.seeds.clone().map(random_case));
        Ok(cases.skip(self.part.0).step_by(self.part.1))
    }
}

enum Outcome {
    Skipped,
    Failed(String),
}

impl<E: Error> From<E> for Outcome {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Bytes that start at a multiple of [`ALIGNMENT`] within a vector, or just after one.
struct Packed(Vec<u8>, Range<usize>);

impl ByteSource for Packed {
    fn bytes(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

/// Gives each buffer its own space, so that a fault is the backend's and not the compiler's.
pub fn side_by_side(lowered: Lowered) -> Program {
    let mut end = 0;
    let offsets = lowered.buffers.iter().map(|buffer| {
        let start = end;
        end +=
            if buffer.place == Place::Arena { buffer.bytes.next_multiple_of(ALIGNMENT) } else { 0 };
        start
    });
    let offsets = offsets.collect();
    Program::new(lowered, offsets)
}

fn load(
    backend: &dyn Backend,
    program: Program,
    case: &Case,
    context: Context<'_>,
) -> Result<Box<dyn LoadedProgram>, BackendError> {
    let mut weights = Vec::new();
    for spec in program.weights() {
        let mut bytes = vec![0; spec.bytes + ALIGNMENT];
        let mut start = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        backend.pack(spec, &case.weights, &mut bytes[start..start + spec.bytes])?;
        if spec.packing == Packing::Unaligned {
            bytes.rotate_right(1);
            start += 1;
        }
        weights.push(SharedBytes::new(Packed(bytes, start..start + spec.bytes)));
    }
    let code = backend.assemble(&program, context)?;
    backend.load(Arc::new(program.with_code(code)), weights, context)
}

fn run(
    loaded: &dyn LoadedProgram,
    case: &Case,
    worker: &mut Worker,
) -> Result<Vec<Tensor>, BackendError> {
    let inputs: Vec<_> = case.inputs.iter().map(Tensor::bytes).collect();
    let infos = case.graph.outputs().iter().map(|output| case.graph.info(output.value));
    let outputs = infos.cloned().map(Tensor::zeros).collect::<Result<Vec<_>, _>>();
    let mut outputs = outputs.map_err(GraphError::from)?;
    let mut buffers: Vec<_> = outputs.iter_mut().map(Tensor::bytes_mut).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(0x7d));
    loaded.run(worker, &inputs, &mut buffers)?;
    Ok(outputs)
}

/// Packs the weights of a program for `case`, and runs it once.
pub fn run_program(
    backend: &dyn Backend,
    program: Program,
    case: &Case,
    context: Context<'_>,
    worker: &mut Worker,
) -> Result<Vec<Tensor>, BackendError> {
    run(&*load(backend, program, case, context)?, case, worker)
}

fn try_case(
    &Suite { backend, runs, .. }: &Suite<'_>,
    case: &Case,
    expected: &Result<Vec<Tensor>, GraphError>,
    context: Context<'_>,
    worker: &mut Worker,
) -> Result<(), Outcome> {
    let lowered = match lower_for(backend, &case.graph, context) {
        Err(BackendError::Unsupported { .. }) => return Err(Outcome::Skipped),
        lowered => lowered?,
    };
    let loaded = load(backend, side_by_side(lowered), case, context)?;
    let reduced = context.options.compute_precision() != ComputePrecision::Float32;
    for &threads in runs {
        worker.set_threads(threads);
        let verdict = match (run(&*loaded, case, worker), expected) {
            // Products of 11 significant bits, several in a row.
            (Ok(outputs), Ok(expected)) if reduced => {
                case::compare_within(&outputs, expected, 1e-2)
            }
            (Ok(outputs), Ok(expected)) => compare(&outputs, expected),
            (Err(BackendError::Graph(error)), Err(expected)) if error == *expected => Ok(()),
            (Ok(_), Err(expected)) => {
                Err(format!("it ran, where the reference reports: {expected}"))
            }
            (Err(error), _) => Err(error.to_string()),
        };
        let constant = context.options.constant_weights();
        verdict.map_err(|how| {
            Outcome::Failed(format!("{how} ({threads} threads, constantWeights = {constant})"))
        })?;
    }
    Ok(())
}
