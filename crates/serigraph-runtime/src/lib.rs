//! Runs what the compiler planned.
//!
//! A [`Config`](config::Config) says what a session or a trainer runs with, an [`Executor`] owns the
//! threads, the arenas and the budget, and the [stores](store) hold what need not be made again. One
//! [runner] takes the micro-batches of runs and of training steps through their stages.
//!
//! This crate is a part of `serigraph`. Only the items at its root, which that re-exports, are stable.

#![allow(missing_docs, reason = "most of it is public only for the crates above")]

pub mod backends;
pub mod bins;
pub mod budget;
pub mod callback;
pub mod cancel;
pub mod config;
pub mod decoder;
pub mod drawing;
pub mod error;
pub mod executor;
pub mod flow;
pub mod host;
pub mod input;
pub mod lanes;
pub mod outputs;
pub mod packing;
pub mod plan;
pub mod plans;
mod profile;
pub mod progress;
pub mod run;
pub mod runner;
pub mod segments;
pub mod stepping;
pub mod store;
pub mod words;

pub use error::{CallbackError, CheckpointFault, ClusterError, Defect, Error, ErrorKind};
pub use executor::Executor;
pub use input::{Input, Source};
pub use outputs::{Outputs, Sink};
pub use plan::{Plan, RankPlan, Segments, StagePlan, UnknownSize};
pub use profile::{Profile, StepTime};
pub use store::executable::Executable;
