//! Devices (the host's CPU, simulated and offline IPUs, IPU cards and GPUs), and the backends that run
//! programs on them.
//!
//! # Acquiring a device
//!
//! A [`DeviceRequest`] says what is wanted. The [`DeviceManager`] grants exactly that kind of
//! [`Device`], or says why it cannot.
//!
//! ```
//! use serigraph_core::{DeviceType, IpuVersion};
//! use serigraph_device::{DeviceManager, DeviceRequest, Environment};
//!
//! // A program would use `Environment::from_process()`.
//! let manager = DeviceManager::new(Environment::from_pairs([("POPLAR_IPUMODEL", "1")]));
//!
//! // With no type in the request, that switch selects a simulated IPU.
//! let device = manager.acquire(&DeviceRequest::new().count(2).ipu_version(IpuVersion::Ipu1))?;
//! assert_eq!(device.id(), 0);
//! assert_eq!(device.target().to_string(), "2 × ipu-model (ipu1, 1216 tiles, 304 MiB)");
//!
//! // A type in the request wins.
//! let cpu = manager.acquire(&DeviceRequest::new().device_type(DeviceType::Cpu).threads(4))?;
//! assert_eq!((cpu.target().device_type(), cpu.host_threads()), (DeviceType::Cpu, 4));
//! # Ok::<(), serigraph_device::DeviceError>(())
//! ```
//!
//! # Writing a backend
//!
//! Implement [`Backend`]. This crate re-exports all that it takes, as [`core`], [`graph`],
//! [`options`] and [`engine_options`]. With the default lowering each step is one primitive over
//! dense buffers, so a backend can start with one kernel of its own and leave the rest to
//! [`HostProgram::run_plainly`]:
//!
//! ```
#![doc = include_str!("../examples/backend.rs")]
//! ```
//!
//! The feature `reference` adds `ReferenceBackend`. The feature `suite` adds the module `suite`,
//! which holds any backend against the reference evaluator.

mod backend;
mod cards;
mod claim;
mod collectives;
mod device;
mod discovery;
mod environment;
mod error;
mod host;
#[doc(hidden)]
pub mod lowering;
mod manager;
#[cfg(feature = "reference")]
mod reference;
mod request;
#[cfg(feature = "suite")]
pub mod suite;
#[doc(hidden)]
pub mod threads;

pub use backend::{
    ALIGNMENT, Activation, AlignedBytes, Backend, BackendConfig, BackendError, Buffer, BufferId,
    Context, Effort, Footprint, Granularity, HostProgram, Kernel, LoadedProgram, Lowered, Packing,
    Place, Program, Sender, Step, StepClock, WeightPart, WeightSpec, Worker,
};
pub use cards::round_up_ipus;
pub use collectives::{COLLECTIVE_BYTES, CollectiveError, Collectives, in_process};
pub use device::{Device, DeviceInfo};
pub use discovery::Discovery;
pub use environment::Environment;
pub use error::DeviceError;
pub use manager::DeviceManager;
#[cfg(feature = "reference")]
pub use reference::ReferenceBackend;
pub use request::{ConnectionType, DeviceRequest, Selection, SyncPattern};
pub use serigraph_core as core;
pub use serigraph_engine_options as engine_options;
pub use serigraph_graph as graph;
pub use serigraph_options as options;
pub use threads::Team;

/// What Serigraph's other crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::{PackingMemory, Portion, lower_for};
    pub use crate::collectives::{Message, Network, over_network};
}
