//! What our own backends share in turning a graph into steps.

mod sources;
mod strided;
mod view;

pub use sources::{Source, computed, computed_from, sources, weights_are_constant};
pub use strided::{Dim, Dims, Walk};
pub use view::{View, dense_dims, pick, row_major};
