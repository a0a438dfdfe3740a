//! The backend without a GPU, for tests: its own lowering and packing, with the kernels compiled
//! as host C++ and the library's calls evaluated by their documented meaning.

mod kernels;
mod product;

use std::sync::Arc;

use serigraph_core::DeviceType;
use serigraph_device::threads::lock;
use serigraph_device::{
    AlignedBytes, Backend, BackendError, Context, DeviceError, DeviceInfo, Discovery, Footprint,
    Granularity, HostProgram, LoadedProgram, Lowered, Program, WeightSpec, Worker,
};
use serigraph_graph::{Graph, Primitive, SharedBytes, Weights};

use self::kernels::Kernels;
use crate::assemble::assemble;
use crate::ffi::driver::Properties;
use crate::step::{Work, check_fault};
use crate::{CudaBackend, CudaError};

/// Both the backend and the discovery of a made-up GPU.
#[derive(Debug)]
pub struct Simulator {
    cuda: CudaBackend,
    capability: (usize, usize),
    kernels: Arc<Kernels>,
}

fn failed(error: impl ToString) -> BackendError {
    BackendError::Device(error.to_string().into())
}

impl Simulator {
    /// A GPU of this compute capability, with two multiprocessors and 16 GiB.
    pub fn new(capability: (usize, usize)) -> Self {
        Self { cuda: CudaBackend::new(), capability, kernels: Arc::default() }
    }

    /// Compiles every kernel lowered so far with NVRTC, and counts them.
    pub fn compile_for(&self, architecture: &str, threads: usize) -> Result<usize, CudaError> {
        let kernels = lock(&self.kernels.lowered);
        let kernels: Vec<_> = kernels.values().map(|(launch, _)| launch).collect();
        Ok(assemble(&kernels, architecture, threads)?.iter().map(|image| image.names.len()).sum())
    }
}

impl Discovery for Simulator {
    fn device_type(&self) -> DeviceType {
        DeviceType::Cuda
    }

    fn discover(&self) -> Result<Vec<DeviceInfo>, DeviceError> {
        let gpu = Properties {
            name: "simulator".into(),
            pci_address: "0000:00:00.0".into(),
            capability: self.capability,
            multiprocessors: 2,
            threads_each: 2048,
            memory_bytes: 16 << 30,
        };
        Ok(vec![crate::discovery::describe(0, gpu)])
    }
}

impl Backend for Simulator {
    fn name(&self) -> &str {
        "cuda-simulator"
    }

    fn version(&self) -> &str {
        self.cuda.version()
    }

    fn supports(&self, primitive: Primitive) -> bool {
        self.cuda.supports(primitive)
    }

    fn granularity(&self, context: Context<'_>) -> Granularity {
        self.cuda.granularity(context)
    }

    fn lower(&self, graph: &Graph, context: Context<'_>) -> Result<Lowered, BackendError> {
        let lowered = self.cuda.lower(graph, context)?;
        for step in &lowered.steps {
            if let Work::Launch(launch) = Work::of(step)? {
                lock(&self.kernels.lowered).insert(launch.name.clone(), (launch, step.reads.len()));
            }
        }
        Ok(lowered)
    }

    fn footprint(&self, program: &Program, context: Context<'_>) -> Footprint {
        self.cuda.footprint(program, context)
    }

    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        self.cuda.pack(spec, weights, packed)
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        _: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        let (works, kernels) = (Work::of_steps(&program)?, self.kernels.clone());
        Ok(Box::new(Simulated { host: HostProgram::new(program, weights), works, kernels }))
    }
}

struct Simulated {
    host: HostProgram,
    works: Vec<Work>,
    kernels: Arc<Kernels>,
}

impl LoadedProgram for Simulated {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError> {
        let arena = worker.state::<AlignedBytes>().get(self.host.program().arena_bytes())?;
        self.host.run(arena, inputs, outputs, |position, reads, write| {
            match &self.works[position] {
                Work::Launch(launch) => {
                    let record = self.kernels.launch(launch, reads, write)?;
                    Ok(check_fault(&self.host.program().steps()[position], &record)?)
                }
                Work::Product(product) => product::evaluate(product, reads, write).map_err(failed),
                Work::Load => Err(failed("a load has buffers of two sizes")),
            }
        })
    }
}
