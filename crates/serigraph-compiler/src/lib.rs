//! Plans how a graph runs or trains: how its rows are split, which device runs what, which tensors
//! stay on chip, and where each buffer lies.
//!
//! A [`Compiler`] tidies an imported graph, and searches for the fastest way to run it that fits. It
//! gives a checked program for each stage and size of micro-batch. Each phase is a function from
//! plain values to a plain value, and none reads a weight but to fold a scalar.
//!
//! This crate is a part of `serigraph`. Only what that re-exports is stable.

mod check;
mod compiler;
mod config;
pub mod cost;
mod error;
mod memory;
mod optimize;
mod plan;
mod schedule;
mod search;
mod topology;

pub use check::check;
pub use compiler::{Compiler, Earlier, HostShare};
pub use config::Config;
pub use error::{CompileError, Shortfall};
pub use memory::{Needs, Workforce};
pub use optimize::placed_devices;
pub use plan::{HostUse, Route, Schedule};
pub use schedule::{
    arena_lower_bound, lay_out, live_bytes, loaded_bytes, spill, spilled_bytes, stream,
};
pub use search::Method;
pub use search::run::{Batch, RunSchedule, SplitReason, count_rows, mixed_rows, rank_rows};
#[cfg(feature = "train")]
pub use search::step::{
    Cut, Forward, Homes, Results, StepSchedule, Task, TrainingBatch, mixes_rows,
};
pub use topology::Topology;
