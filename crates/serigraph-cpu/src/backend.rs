//! The backend trait, implemented over the lowering and the kernels.

use std::ops::Range;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serigraph_core::Capabilities;
use serigraph_device::{
    AlignedBytes, Backend, BackendError, Context, Effort, HostProgram, Kernel, LoadedProgram,
    Lowered, Packing, Place, Program, Sender, Step, WeightPart, WeightSpec, Worker,
};
use serigraph_graph::{Graph, GraphError, Primitive, SharedBytes, Weights};

use crate::kernels::{
    Failure, FastKernel, Layout, PanelRange, PoolTeam, Scheduler, Simd, TASK_COST, Unstable,
    calibrate, load,
};
use crate::lower::lower;

/// Runs programs on the host's threads.
#[derive(Clone, Copy, Debug)]
pub struct CpuBackend {
    simd: Simd,
}

impl CpuBackend {
    /// The backend for the widest vectors that this processor has.
    pub fn new() -> Self {
        Self::limited_to(Capabilities::all())
    }

    /// The backend for the widest vectors among `allowed` that this processor has, or for
    /// portable code if there are none.
    pub fn limited_to(allowed: Capabilities) -> Self {
        Self { simd: Simd::widest(allowed) }
    }
}

impl Default for CpuBackend {
    fn default() -> Self {
        Self::new()
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BackendError> {
    postcard::from_bytes(bytes).map_err(|error| BackendError::Mismatch(error.to_string()))
}

impl Backend for CpuBackend {
    /// Programs and packed weights are laid out for one vector width, so the name includes it.
    fn name(&self) -> &str {
        self.simd.backend_name()
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn supports(&self, primitive: Primitive) -> bool {
        primitive != Primitive::Loop
    }

    fn widens_floats(&self) -> bool {
        true
    }

    fn has_unstable_forms(&self) -> bool {
        true
    }

    fn sends_outputs(&self) -> bool {
        true
    }

    fn lower(&self, graph: &Graph, context: Context<'_>) -> Result<Lowered, BackendError> {
        lower(graph, self.simd, context.packs_ahead, context.config.winograd)
    }

    fn effort(&self, program: &Program, step: &Step) -> Effort {
        let bytes = step.writes.iter().map(|id| program.buffers()[id.0].bytes).sum();
        let mut effort = Effort::plain(step);
        effort.beats = match &step.kernel {
            Kernel::Custom(kernel) => {
                decode::<(String, FastKernel)>(kernel).ok().map(|(_, kernel)| {
                    let name = format!("{kernel:?}");
                    effort.kind = name.chars().take_while(char::is_ascii_alphanumeric).collect();
                    let cost = kernel.cost(self.simd, step.flops, bytes);
                    effort.threads = (cost / TASK_COST).max(1.0) as usize;
                    cost
                })
            }
            _ => None,
        };
        effort
    }

    fn calibrate(&self) -> Option<f64> {
        calibrate(self.simd)
    }

    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        let Packing::Custom(layout) = &spec.packing else {
            return spec.write_dense(weights, packed);
        };
        let source = spec.evaluate(weights)?;
        match decode(layout)? {
            Layout::Panels(it) => it.pack_all(source.bytes(), bytemuck::cast_slice_mut(packed)),
            Layout::Codes(codes) => codes.pack(source.bytes(), packed),
            Layout::Scales(scales) => scales.pack(source.bytes(), packed),
        }
        Ok(())
    }

    fn weight_parts(&self, spec: &WeightSpec) -> Vec<WeightPart> {
        let Packing::Custom(layout) = &spec.packing else { return WeightPart::of_dense(spec) };
        let part = |axis, range, bytes, layout: Layout| {
            let packing = Packing::Custom(postcard::to_stdvec(&layout).ok()?);
            Some(WeightPart { axis, range, packing, bytes })
        };
        let parts = || match decode(layout).ok()? {
            Layout::Panels(panels) => {
                let (axis, parts) = panels.parts(spec.info()?.shape())?;
                let parts = parts.into_iter().map(|PanelRange { range, panels }| {
                    part(axis, range, panels.bytes(), Layout::Panels(panels))
                });
                parts.collect::<Option<_>>()
            }
            Layout::Codes(codes) => {
                let (axis, parts) = codes.parts();
                let parts = parts.into_iter();
                parts
                    .map(|(range, own)| part(axis, range, own.bytes(), Layout::Codes(own)))
                    .collect()
            }
            Layout::Scales(scales) => scales
                .parts()
                .map(|(range, own)| part(0, range, own.bytes(), Layout::Scales(own)))
                .collect(),
        };
        parts().unwrap_or_default()
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        context: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        let mut kernels = Vec::with_capacity(program.steps().len());
        for step in program.steps() {
            let Kernel::Custom(bytes) = &step.kernel else {
                kernels.push(None);
                continue;
            };
            let (backend, kernel): (String, FastKernel) = decode(bytes)?;
            if backend != self.name() {
                return Err(BackendError::Mismatch(format!("it was lowered for {backend}")));
            }
            kernels.push(Some(kernel));
        }
        let (mut upcoming, mut next) = (vec![0..0; kernels.len()], 0..0);
        for ((own, kernel), step) in upcoming.iter_mut().zip(&kernels).zip(program.steps()).rev() {
            own.clone_from(&next);
            if let Some(slot) = kernel.as_ref().and_then(FastKernel::waits_on)
                && let Place::Weight(weight) = program.buffers()[step.reads[slot].0].place
                && let Some(weight) = weights.get(weight)
            {
                let Range { start, end } = weight.as_ptr_range();
                next = start.addr()..end.addr();
            }
        }
        Ok(Box::new(CpuProgram {
            upcoming,
            arena_bytes: program.arena_bytes(),
            scratch_bytes: program.scratch_bytes(),
            host: HostProgram::new(program, weights).without_loads(),
            kernels,
            simd: self.simd,
            polls: context.config.polls,
            unstable: Unstable {
                softmax: context.config.unstable_softmax,
                variance: context.config.one_pass_variance,
            },
        }))
    }
}

struct CpuProgram {
    host: HostProgram,
    /// For each step, its fast kernel if it has one.
    kernels: Vec<Option<FastKernel>>,
    /// For each step, the addresses of the next weights that a later one waits on.
    upcoming: Vec<Range<usize>>,
    arena_bytes: usize,
    scratch_bytes: usize,
    simd: Simd,
    polls: bool,
    unstable: Unstable,
}

impl LoadedProgram for CpuProgram {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError> {
        let nobody =
            &mut |_: &_, _: &[&[u8]]| Err(BackendError::Mismatch("it sends its outputs".into()));
        self.run_sending(worker, inputs, outputs, nobody)
    }

    fn run_sending(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        send: Sender<'_>,
    ) -> Result<(), BackendError> {
        let (threads, go_on) = (worker.threads(), worker.cancel_check());
        let clock = worker.clock().clone();
        worker.ensure_team(|| Box::new(PoolTeam::default()));
        let (memory, team) = worker.state_and_team::<AlignedBytes>();
        let bytes = self.scratch_bytes.saturating_mul(threads).saturating_add(self.arena_bytes);
        let (arena, scratch) = memory.get(bytes)?.split_at_mut(self.arena_bytes);
        let mut scheduler = Scheduler::new(team, self.simd, threads, scratch, self.polls);
        scheduler.unstable = self.unstable;
        self.host.run_timed(&clock, arena, inputs, outputs, |step, reads, write| {
            go_on()?;
            match &self.host.program().steps()[step].kernel {
                Kernel::Send(outputs) => send(outputs, reads),
                _ => self.step(&mut scheduler, step, reads, write),
            }
        })
    }
}

impl CpuProgram {
    fn step(
        &self,
        scheduler: &mut Scheduler<'_>,
        position: usize,
        reads: &[&[u8]],
        write: &mut [u8],
    ) -> Result<(), BackendError> {
        scheduler.expect(self.upcoming[position].clone());
        let off_chip = |slot| self.host.off_chip(position, slot);
        let step = &self.host.program().steps()[position];
        let outcome = match (&self.kernels[position], &step.kernel, off_chip(0)) {
            (Some(kernel), ..) => kernel.run(scheduler, reads, off_chip, write),
            (_, Kernel::Load, Some(weight)) => {
                load(scheduler, weight, write).map_err(Failure::Read)
            }
            _ => return Err(BackendError::Mismatch(format!("step {position} has no kernel"))),
        };
        outcome.map_err(|failure| match failure {
            Failure::Read(error) => BackendError::Read(error),
            Failure::Fault(fault) => {
                GraphError::Node { node: step.origin.name.to_string(), fault }.into()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use serigraph_core::{DType, Tensor, TensorInfo};
    use serigraph_device::{DeviceManager, DeviceRequest, Environment};
    use serigraph_engine_options::EngineOptions;
    use serigraph_graph::{Builder, UnaryOp};
    use serigraph_options::SessionOptions;

    use super::*;

    /// A team that notes whether it was polling in its last job.
    struct Watched {
        polling: bool,
        polled: Arc<AtomicBool>,
    }

    impl serigraph_device::Team for Watched {
        fn run(&mut self, _: usize, work: &(dyn Fn(usize) + Sync)) {
            self.polled.store(self.polling, SeqCst);
            work(0);
        }

        fn set_polling(&mut self, polling: bool) {
            self.polling = polling;
        }
    }

    #[test]
    fn the_sync_method_reaches_the_team_and_a_cancellation_the_steps() {
        let (info, mut b) = (TensorInfo::new(DType::F32, [1 << 16]).unwrap(), Builder::new());
        let y = b.input("x", info.clone()).and_then(|x| b.unary(UnaryOp::Neg, x)).unwrap();
        b.output("y", y).unwrap();
        let (graph, x) = (b.finish(), Tensor::zeros(info).unwrap());
        let device =
            DeviceManager::new(Environment::default()).acquire(&DeviceRequest::new()).unwrap();
        let (backend, mut worker) = (CpuBackend::new(), Worker::new());
        let polled = Arc::new(AtomicBool::new(false));
        worker.set_threads(2);
        worker.ensure_team(|| Box::new(Watched { polling: false, polled: polled.clone() }));
        for (method, polls) in [("polling", true), ("default", false), ("hybrid", false)] {
            let flag = format!("engineOptions = {{ 'target.syncMethod' = '{method}' }}");
            let options = SessionOptions::from_toml(&flag).unwrap();
            let engine = EngineOptions::derive(&options, device.target()).unwrap();
            let context = Context::new(&device, &options, &engine);
            let program = Program::new(backend.lower(&graph, context).unwrap(), Vec::new());
            let loaded = backend.load(Arc::new(program), Vec::new(), context).unwrap();
            loaded.run(&mut worker, &[x.bytes()], &mut [x.clone().bytes_mut()]).unwrap();
            assert_eq!(polled.load(SeqCst), polls, "{method}");
            let mut cancelled = Worker::new();
            cancelled.set_cancel(Some(Arc::new(true.into())));
            let outcome = loaded.run(&mut cancelled, &[x.bytes()], &mut [x.clone().bytes_mut()]);
            assert!(matches!(outcome, Err(BackendError::Cancelled)));
        }
    }
}
