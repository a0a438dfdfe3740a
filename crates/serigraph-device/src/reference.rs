//! The backend that runs one primitive at a time on the reference evaluator.

use std::sync::Arc;

use serigraph_graph::{Primitive, SharedBytes};

use crate::{
    AlignedBytes, Backend, BackendError, Context, HostProgram, LoadedProgram, Program, Worker,
};

/// A slow, plain backend for the host: no fusion, no packing, no threads.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReferenceBackend;

impl ReferenceBackend {
    /// The backend.
    pub fn new() -> Self {
        Self
    }
}

impl Backend for ReferenceBackend {
    fn name(&self) -> &str {
        "reference"
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn supports(&self, primitive: Primitive) -> bool {
        !matches!(primitive, Primitive::MaskedAttention | Primitive::Fourier)
            && !primitive.is_quantized()
            && !primitive.is_loop()
            && !primitive.is_decoding()
            && !primitive.is_gradient()
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        _: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        Ok(Box::new(ReferenceProgram(HostProgram::new(program, weights))))
    }
}

struct ReferenceProgram(HostProgram);

impl LoadedProgram for ReferenceProgram {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError> {
        let clock = worker.clock().clone();
        let arena = worker.state::<AlignedBytes>().get(self.0.program().arena_bytes())?;
        self.0.run_timed(&clock, arena, inputs, outputs, |step, reads, write| {
            self.0.run_plainly(step, reads, write)
        })
    }
}
