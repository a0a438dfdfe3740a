//! Runs programs on a GPU.
//!
//! A run takes a *slot*: pinned host buffers, room on the GPU for its inputs and outputs, and a
//! stream. Its transfers overlap the arithmetic of the runs in other slots, and only the replays
//! of their graphs, which share the arena, take turns.

#![allow(unsafe_code, reason = "it gives the driver addresses, and answers for them")]

mod gpu;
mod layout;
mod loaded;
mod recorder;
mod residency;

pub(crate) use gpu::Gpu;
pub(crate) use layout::{Layout, runs_in_flight};
pub(crate) use loaded::GpuProgram;

type Result<T> = std::result::Result<T, crate::CudaError>;
