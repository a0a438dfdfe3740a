//! Kernels that move elements without computing.

pub(super) mod copy;
pub(super) mod load;
pub(super) mod pick;
pub(super) mod transpose;
