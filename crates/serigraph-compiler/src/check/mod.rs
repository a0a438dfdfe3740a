//! Verifies programs and schedules. It shares no logic with the planner.

mod memory;
mod program;

#[cfg(feature = "train")]
pub(crate) use self::memory::check_step;
pub use self::program::check;
