//! Gradients, losses and optimizers, as transforms from graph to graph.
//!
//! They serve `serigraph::Trainer`. Only the types that it shows are stable.

mod error;
mod gradient;

mod variable;

pub use error::TrainError;
#[doc(hidden)]
pub use gradient::{Backward, Gradients, Part, Watch, differentiate, reached};

#[doc(hidden)]
pub use variable::{Home, Variable};
