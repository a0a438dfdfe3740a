//! Gradients, losses and optimizers, as transforms from graph to graph.
//!
//! They serve `serigraph::Trainer`. Only the types that it shows are stable.

mod classes;
mod error;
mod footprint;
mod gradient;
mod loss;
mod optimizer;
mod rule;
mod totals;
mod variable;

#[doc(hidden)]
pub use classes::{class_axis, ends_in_sigmoid};
pub use error::TrainError;
#[doc(hidden)]
pub use footprint::{BLOCK, MESSAGE, UpdateBytes, work_type};
#[doc(hidden)]
pub use gradient::{Backward, Gradients, Part, Watch, differentiate, reached};
pub use loss::Loss;
#[doc(hidden)]
pub use loss::{Aim, Classes, IGNORED, LOSS, Objective, STATISTICS, TARGET};
pub use optimizer::Optimizer;
#[doc(hidden)]
pub use rule::Rule;
#[doc(hidden)]
pub use totals::{DRAWS, SEED, Totals};
#[doc(hidden)]
pub use variable::{Home, Variable};
