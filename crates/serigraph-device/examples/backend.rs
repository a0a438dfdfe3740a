//! A backend with one kernel of its own.

use std::sync::Arc;

use serigraph_device::core::DType;
use serigraph_device::graph::{BinaryOp, Op, Primitive, SharedBytes};
use serigraph_device::{
    AlignedBytes, Backend, BackendError, Context, HostProgram, Kernel, LoadedProgram, Program,
    Worker,
};

/// Adds floats itself, with this function.
pub(crate) struct Adder(pub(crate) fn(f32, f32) -> f32);

struct ExampleProgram(HostProgram, fn(f32, f32) -> f32);

impl Backend for Adder {
    fn name(&self) -> &str {
        "adder"
    }

    fn version(&self) -> &str {
        "1"
    }

    fn supports(&self, primitive: Primitive) -> bool {
        use Primitive::{Attention, Loop, Sort};
        !matches!(primitive, Attention | Loop | Sort)
    }

    fn load(
        &self,
        program: Arc<Program>,
        weights: Vec<SharedBytes>,
        _: Context<'_>,
    ) -> Result<Box<dyn LoadedProgram>, BackendError> {
        Ok(Box::new(ExampleProgram(HostProgram::new(program, weights), self.0)))
    }
}

impl LoadedProgram for ExampleProgram {
    fn run(
        &self,
        worker: &mut Worker,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), BackendError> {
        let (Self(host, add), go_on) = (self, worker.cancel_check());
        let arena = worker.state::<AlignedBytes>().get(host.program().arena_bytes())?;
        host.run(arena, inputs, outputs, |step, reads, write| {
            go_on()?;
            match &host.program().steps()[step].kernel {
                Kernel::Primitive(Op::Binary(BinaryOp::Add), x) if x[0].dtype() == DType::F32 => {
                    let [a, b] = [0, 1].map(|operand| reads[operand].as_chunks().0);
                    for ((to, a), b) in write.as_chunks_mut().0.iter_mut().zip(a).zip(b) {
                        *to = add(f32::from_ne_bytes(*a), f32::from_ne_bytes(*b)).to_ne_bytes();
                    }
                    Ok(())
                }
                _ => host.run_plainly(step, reads, write),
            }
        })
    }
}

fn main() {
    // Give it to a session with `Session::builder().backend(backend)`.
    let backend: Arc<dyn Backend> = Arc::new(Adder(|a, b| a + b));
    println!("{} {}", backend.name(), backend.version());
}
