//! Trains a model.

#![allow(dead_code, unused_imports)]

mod state;

pub use self::state::CheckpointFault;
