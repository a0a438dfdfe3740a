//! The memory that runs leave for the next.

use std::sync::Mutex;

use serigraph_device::threads::lock;
use serigraph_device::{AlignedBytes, Worker};

/// What a [lane](crate::lanes) holds.
#[derive(Default)]
pub(crate) struct Lane {
    /// One where the host computes, and else one for each member of the device group.
    pub(crate) workers: Vec<Worker>,
    /// Dense copies of the inputs that are not one run of bytes in the caller's memory.
    pub(crate) inputs: Vec<AlignedBytes>,
    /// The same for the outputs, and then the tensors that pass between stages.
    pub(crate) results: Vec<AlignedBytes>,
}

#[derive(Default)]
pub(crate) struct Idle {
    pub(crate) lanes: Mutex<Vec<Lane>>,
    /// For each pipeline whose lanes share them, the workers of its devices.
    pub(crate) pipelines: Mutex<Vec<Vec<Mutex<Worker>>>>,
}

impl Idle {
    pub(super) fn clear(&self) {
        lock(&self.lanes).clear();
        lock(&self.pipelines).clear();
    }
}
