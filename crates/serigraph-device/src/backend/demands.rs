//! What a backend asks of the planner: work in large enough pieces, and memory.

use super::{Place, Program};

/// The sizes of work that suit a backend. The default suits a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Granularity {
    /// The fewest operations that make a micro-batch worth handing over.
    pub least_flops: u64,
    /// Each micro-batch reads the weights of every product from memory. With this many operations
    /// for each such byte, the reading hides behind the arithmetic.
    pub flops_per_weight_byte: u64,
    /// For a device that computes by itself: how many runs it takes at once, so that the
    /// transfers of some overlap the arithmetic of another. They share one arena, and further
    /// runs wait. `None` where the host's threads compute, each worker in an arena of its own.
    pub runs_in_flight: Option<usize>,
}

impl Default for Granularity {
    fn default() -> Self {
        // The least work is about 100 µs of one core.
        Self { least_flops: 16 << 20, flops_per_weight_byte: 64, runs_in_flight: None }
    }
}

/// The bytes of a device's own memory that a program takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// What the driver and its libraries take, whatever the program.
    pub reserved: u64,
    /// The weights and constants that stay on the device.
    pub weights: u64,
    /// The arena, scratch, inputs and outputs.
    pub working: u64,
}

impl Footprint {
    /// The resident weights, the arena, one piece of an off-chip weight, and one micro-batch's
    /// inputs and outputs.
    pub fn plain(program: &Program) -> Self {
        let in_pieces = program.steps().iter().filter(|s| s.pieces(program.buffers()).is_some());
        let piece = in_pieces.map(|step| step.piece_bytes).max().unwrap_or(0);
        let working = program.arena_bytes().saturating_add(piece) as u64;
        let mut footprint = Self { working, ..Self::default() };
        for buffer in program.buffers() {
            let total = match buffer.place {
                Place::Weight(_) | Place::Constant(_) => &mut footprint.weights,
                Place::Input(_) | Place::Output(_) => &mut footprint.working,
                Place::Remote(_) | Place::Arena | Place::InOutput(_) | Place::Spilled => continue,
            };
            *total = total.saturating_add(buffer.bytes as u64);
        }
        footprint
    }

    /// All of it.
    pub fn total(&self) -> u64 {
        self.reserved.saturating_add(self.weights).saturating_add(self.working)
    }
}
