//! Tells a model's parameters, which train, from its other stored tensors, by how they are used.

mod constant_weights;
mod evidence;
mod quantized;
pub(crate) mod reason;
pub(crate) mod role;
pub(crate) mod ties;
pub(crate) mod trainable;
pub(crate) mod uses;
mod values;
pub(crate) mod wiring;
