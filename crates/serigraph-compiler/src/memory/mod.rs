//! Counts the memory of a plan, and chooses what leaves the chip.

mod heap;
mod residency;
mod workforce;

pub(crate) use self::heap::{Extent, Heap};
pub(crate) use self::residency::{
    Account, Evictable, Holder, Loading, NEVER, Residency, StageSteps, Traffic, Usage, usual_large,
};
pub use self::workforce::{Needs, Workforce};
