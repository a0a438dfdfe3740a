//! What the allocator and Serigraph's own records take of the host's memory, beside tensors.
//!
//! A budget rests on these numbers, in bytes unless they say otherwise. They were fitted to the
//! resident memory of processes on Linux, for transformers and for chains of 300 to 60,000 nodes,
//! and rounded up. `tests/overhead.rs` holds them against a counting allocator.

/// A node of a graph, without the names that its copies share.
pub const NODE: u64 = 256;
/// A node of a graph that is being rewritten or lowered: a few copies, the tables over them, and
/// the gaps that they leave.
pub const WORKED_NODE: u64 = 1700;
/// A step, with its result's buffer.
pub const STEP: u64 = 400;
/// Its kernel, once it is loaded.
pub const LOADED_STEP: u64 = 250;
/// The name, type and place of a weight in a parsed model.
pub const PARSED_WEIGHT: u64 = 500;
/// A weight's recipe and buffer in a program.
pub const WEIGHT: u64 = 650;
/// What finds its packed bytes.
pub const PACKED_WEIGHT: u64 = 750;
/// A plan, for each node of a model that has not been compiled yet.
pub const PLAN_PER_MODEL_NODE: u64 = 4000;
/// The plans of a model's segments, of which a session has room for one set, and the same for each
/// of the model's nodes.
pub const SEGMENT_PLANS: u64 = 512 << 10;
pub const SEGMENT_PLANS_PER_NODE: u64 = 1000;
/// What a run of segments may have freed, and the allocator not yet given back.
pub const FREED: u64 = 1 << 20;
/// The search for a run's or a step's plan, for each imported node, until its like has been planned.
pub const PLANNING_PER_NODE: u64 = 8000;

/// One byte in this many of what planning took cannot be given back, since it shares pages with
/// what is kept.
pub const PINNED_PART: u64 = 6;
/// The same for each other plan, which may have been made in another thread's heap.
pub const PINNED_BY_ANOTHER: u64 = 4;

/// What a thread touches of its stack and its allocator.
pub const THREAD: u64 = 96 << 10;

/// A training replica's programs for every length of block, and the buffers of a checkpoint.
pub const REPLICA: u64 = 768 << 10;
/// A weight that trains: its places, and its lines in a checkpoint.
pub const VARIABLE: u64 = 2 << 10;
/// Each block in which it is updated.
pub const VARIABLE_BLOCK: u64 = 192;

/// What Open MPI holds in a process: its components, its heap, and its own shared memory.
pub const MPI: u64 = 12 << 20;
/// What it may touch of each other rank's.
pub const MPI_RANK: u64 = 512 << 10;
/// The most that a rank holds back before it sends.
pub const MPI_MESSAGE: usize = 1 << 20;

/// From this size on, a buffer comes straight from the system. An allocator would keep it once it
/// is freed, and a budget counts what the process keeps.
pub const OWN_PAGES: usize = 64 << 10;
/// From this size on, the allocator takes fresh pages for a block, which the system must clear.
pub const FRESH_PAGES: usize = 128 << 10;
/// A block of this size is sure to go back to the system when it is freed.
pub const RETURNED: usize = 256 << 10;

const PAGE: u64 = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };

/// What the allocator takes for a small block of `bytes`.
pub fn allocation(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 8).next_multiple_of(16).max(32) }
}

/// What an aligned buffer of `bytes` takes.
pub fn buffer(bytes: usize) -> u64 {
    match bytes {
        ..OWN_PAGES => bytes as u64 + 128,
        _ => (bytes as u64).div_ceil(PAGE).saturating_mul(PAGE),
    }
}
