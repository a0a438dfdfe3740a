//! Kernels that move elements without computing.

pub(super) mod copy;
pub(super) mod indexed;
pub(super) mod load;
pub(super) mod transpose;
