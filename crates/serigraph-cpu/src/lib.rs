//! Serigraph's CPU backend.
//!
//! Lowering turns views into strides, fuses elementwise chains into the step that feeds them, and
//! asks for constant matrices to be packed. `float32` work then runs on kernels for the widest
//! vectors that the processor has. Every other element type has typed kernels, so no step is left
//! to the reference evaluator.

mod backend;
mod kernels;
mod lower;
mod matrix;
mod pool;
mod strided;

pub use backend::CpuBackend;
#[doc(hidden)]
pub use {kernels::PoolTeam, pool::Pool};
