//! Kernels that move or pick elements.

pub(super) mod copy;
pub(super) mod indexed;
pub(super) mod load;
pub(super) mod transpose;
pub(super) mod weighted;
