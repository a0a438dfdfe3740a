//! Serigraph's backend for NVIDIA GPUs.
//!
//! Matrix products and convolutions go to cuBLASLt. Everything else is CUDA C++, generated for
//! its shapes and compiled by NVRTC. A program is captured as a CUDA graph over one arena, and
//! replayed. The driver and both libraries are loaded at run time, so building needs only Rust.
//!
//! ```
//! use std::sync::Arc;
//!
//! use serigraph_core::DeviceType;
//! use serigraph_cuda::CudaDiscovery;
//! use serigraph_device::{DeviceManager, DeviceRequest, Environment};
//!
//! let manager =
//!     DeviceManager::new(Environment::default()).with_discovery(Arc::new(CudaDiscovery::new()));
//! match manager.acquire(&DeviceRequest::new().device_type(DeviceType::Cuda)) {
//!     Ok(device) => println!("{}", device.target()),
//!     Err(why) => println!("{why}"),
//! }
//! ```

mod assemble;
mod backend;
mod discovery;
mod error;
mod ffi;
mod lower;
mod runtime;
#[cfg(feature = "simulator")]
mod simulator;
mod step;

pub use backend::CudaBackend;
pub use discovery::CudaDiscovery;
pub use error::CudaError;
#[cfg(feature = "simulator")]
pub use simulator::Simulator;
