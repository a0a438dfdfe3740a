//! The memory that a replica holds for its weights, and for updating them.

use serigraph_core::DType;
use serigraph_graph::overhead;

use crate::{Home, Variable};

/// The most elements in one run of an optimizer's program. Its operands stay in a core's cache.
pub const BLOCK: usize = 16 << 10;

/// The most elements in one collective. A larger one would be no faster for each byte.
pub const MESSAGE: usize = 256 << 10;

/// A thread's blocks: four operands, three results, a program's arena, and those in which
/// gradients are added and types converted.
const BLOCKS_PER_THREAD: usize = 20;

/// The type of the accumulators, and of an update's arithmetic.
pub fn work_type(variables: &[Variable]) -> DType {
    let is_wide = variables.iter().any(|variable| variable.info.dtype() == DType::F64);
    if is_wide { DType::F64 } else { DType::F32 }
}

/// The most bytes that an update takes beside the variables.
#[derive(Clone, Copy, Debug)]
pub struct UpdateBytes {
    /// For each replica.
    pub replica: u64,
    /// For each thread.
    pub thread: u64,
}

impl UpdateBytes {
    /// For arithmetic in the type `work`, among this many `replicas`.
    pub fn new(work: DType, replicas: usize) -> Self {
        // One is sent and one received, and collectives take up to 1 MiB of their own.
        let messages = if replicas > 1 { 3 * MESSAGE.max(replicas) * work.size() } else { 0 };
        let thread = (BLOCKS_PER_THREAD * BLOCK * work.size()) as u64;
        Self { replica: overhead::REPLICA + messages as u64, thread }
    }
}

impl Home {
    /// How many of a tensor's `elements` each replica keeps. The last shares may end in padding.
    pub fn share(&self, elements: usize) -> usize {
        self.shared_by.map_or(elements, |group| elements.div_ceil(group.size))
    }

    fn on_chip_bytes(&self, elements: usize, dtype: DType) -> u64 {
        let bytes = self.share(elements).saturating_mul(dtype.size());
        if self.off_chip { 0 } else { overhead::buffer(bytes) }
    }
}

impl Variable {
    /// What one replica holds of it in memory: the weight, its accumulator and the optimizer's state.
    pub fn on_chip_bytes(&self, work: DType, state_types: &[DType]) -> u64 {
        let elements = self.info.elements();
        let weight = Home { off_chip: self.off_chip, shared_by: None };
        let tensors = [(weight, self.info.dtype()), (self.accumulator, work)].into_iter();
        let tensors = tensors.chain(state_types.iter().map(|&dtype| (self.state, dtype)));
        let records = overhead::VARIABLE + (elements / BLOCK) as u64 * overhead::VARIABLE_BLOCK;
        let bytes = tensors.map(|(home, dtype)| home.on_chip_bytes(elements, dtype));
        bytes.fold(records, u64::saturating_add)
    }
}
