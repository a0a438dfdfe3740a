//! Gradients, losses and optimizers, as transforms from graph to graph.
//!
//! They serve `serigraph::Trainer`. Only the types that it shows are stable.

mod error;

mod variable;

pub use error::TrainError;

#[doc(hidden)]
pub use variable::{Home, Variable};
