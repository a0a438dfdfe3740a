//! Turns a backend's steps into a program: their order, their loads and spills, and the arena's layout.

mod layout;
mod liveness;
mod order;
mod phases;
#[cfg(feature = "train")]
mod send;
mod spill;
mod stream;

use serigraph_device::Lowered;
use serigraph_options::TensorStorage;

pub use self::layout::lay_out;
use self::liveness::is_well_formed;
pub use self::liveness::{arena_lower_bound, live_bytes};
use self::order::reorder;
pub(crate) use self::phases::{has_phases, load_by_phase};
#[cfg(feature = "train")]
pub(crate) use self::send::send;
pub(crate) use self::spill::live_peak;
use self::spill::spill_with;
pub use self::spill::{spill, spilled_bytes};
pub use self::stream::{loaded_bytes, stream};
use crate::compiler::Compiler;
use crate::config::StorageConfig;
use crate::error::CompileError;

impl Compiler<'_> {
    /// `lowered` in an order with a low peak, with the steps that its off-chip activations need.
    pub fn arrange(&self, mut lowered: Lowered) -> Result<Lowered, CompileError> {
        if !is_well_formed(&lowered.buffers, &lowered.steps) {
            return Ok(lowered);
        }
        let storage = storage(&lowered, &self.config.storage);
        lowered.activations = Vec::new();
        for (buffer, storage) in lowered.buffers.iter_mut().zip(&storage) {
            buffer.stays_on_chip = *storage == Some(TensorStorage::OnChip);
        }
        let lowered = reorder(lowered, self.config.order);
        if !storage.contains(&Some(TensorStorage::OffChip)) {
            return Ok(lowered);
        }
        if self.granularity().runs_in_flight.is_some() {
            return Err(CompileError::CannotSpill);
        }
        Ok(spill_with(lowered, |id| storage[id] == Some(TensorStorage::OffChip), usize::MAX))
    }
}

/// Where the options put each buffer, if it is in the arena. One that several overrides name, since
/// they name views of it, leaves only if they all say so.
fn storage(lowered: &Lowered, config: &StorageConfig) -> Vec<Option<TensorStorage>> {
    let by_size = |elements: usize| config.activations.of(elements);
    let mut storage = Vec::from_iter(lowered.buffers.iter().map(|buffer| by_size(buffer.bytes)));
    let mut overridden = vec![None; storage.len()];
    for activation in &lowered.activations {
        let id = activation.buffer.0;
        let Some(buffer) = lowered.buffers.get(id) else { continue };
        let named = activation.node.as_ref().and_then(|node| config.nodes.get(&**node));
        if overridden[id] != Some(TensorStorage::OnChip) {
            overridden[id] = named.copied().or(overridden[id]);
        }
        storage[id] = overridden[id].or(by_size(buffer.bytes / activation.dtype.size()));
    }
    storage
}
