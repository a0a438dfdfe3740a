//! The backend trait, implemented over the lowering and the runtime.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, Mutex, Once};

use serigraph_core::DeviceType;
use serigraph_device::threads::lock;
use serigraph_device::{
    Backend, BackendError, Context, Footprint, Granularity, LoadedProgram, Lowered, Packing,
    Program, WeightSpec,
};
use serigraph_graph::{Graph, Primitive, SharedBytes, Weights};
use serigraph_options::Effect;

use crate::assemble::{assemble, distinct};
use crate::lower::{Arrangement, lower};
use crate::runtime::{Gpu, GpuProgram, Layout, runs_in_flight};
use crate::step::{Work, decode, encode};

/// Runs programs on NVIDIA GPUs. The programs that it loads on one device share that device's
/// weights and arena, and its memory limit.
#[derive(Default)]
pub struct CudaBackend {
    /// By their cards' ids, and their places in their groups.
    gpus: Mutex<HashMap<(usize, usize), Arc<Gpu>>>,
}

impl CudaBackend {
    /// The backend. It loads each library when it first needs it.
    pub fn new() -> Self {
        Self::default()
    }

    fn gpu(&self, context: Context<'_>) -> Result<Arc<Gpu>, BackendError> {
        let is_gpu = context.device.target().device_type() == DeviceType::Cuda;
        let Some(card) = context.device.card(context.member).filter(|_| is_gpu) else {
            return Err(BackendError::Mismatch("the device is not a GPU".into()));
        };
        static UNMEASURED: Once = Once::new();
        UNMEASURED.call_once(|| {
            tracing::warn!(
                "the CUDA backend's speed and memory targets have not been checked on a GPU, so \
                 leave a margin in a memory budget"
            );
        });
        Ok(match lock(&self.gpus).entry((card, context.member)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Arc::new(Gpu::open(card)?)).clone(),
        })
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> &str {
        "cuda"
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn supports(&self, primitive: Primitive) -> bool {
        !matches!(primitive, Primitive::Checked | Primitive::MaskedAttention | Primitive::Fourier)
            && !primitive.is_quantized()
            && !primitive.is_loop()
            && !primitive.is_decoding()
            && !primitive.is_gradient()
    }

    fn option_effect(&self, key: &str) -> Option<Effect> {
        let unchecked = Effect::NotSupported("a GPU's results are not checked");
        (key == "enableFloatingPointChecks").then_some(unchecked)
    }

    fn granularity(&self, context: Context<'_>) -> Granularity {
        let mut appetite = Granularity::default();
        appetite.least_flops = 16 << 30;
        appetite.flops_per_weight_byte = 1536;
        appetite.runs_in_flight = Some(runs_in_flight(context));
        appetite
    }

    fn lower(&self, graph: &Graph, context: Context<'_>) -> Result<Lowered, BackendError> {
        lower(graph, context)
    }

    fn footprint(&self, program: &Program, context: Context<'_>) -> Footprint {
        Layout::new(program, context).footprint
    }

    fn assemble(&self, program: &Program, context: Context<'_>) -> Result<Vec<u8>, BackendError> {
        let works = Work::of_steps(program)?;
        let most = context.config.compile_threads;
        let (kernels, target) =
            (distinct(works.iter().filter_map(Work::launch)), context.device.target());
        encode(&assemble(&kernels, target.architecture(), context.device.host_threads().min(most))?)
    }

    fn pack(
        &self,
        spec: &WeightSpec,
        weights: &Weights,
        packed: &mut [u8],
    ) -> Result<(), BackendError> {
        let Packing::Custom(arrangement) = &spec.packing else {
            return spec.write_dense(weights, packed);
        };
        let done =
            decode::<Arrangement>(arrangement)?.pack(spec.evaluate(weights)?.bytes(), packed);
        done.ok_or_else(|| BackendError::Mismatch("a weight is not of its planned size".into()))
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        context: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        Ok(Box::new(GpuProgram::new(self.gpu(context)?, program, &weights, context)?))
    }
}

impl fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBackend").finish_non_exhaustive()
    }
}
