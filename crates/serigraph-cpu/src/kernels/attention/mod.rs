//! Attention and its gradient, neither of which stores a matrix of scores.

pub(super) mod cached;
pub(super) mod forward;
pub(super) mod gradient;
mod running;
