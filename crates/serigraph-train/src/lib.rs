//! Gradients, losses and optimizers, as transforms from graph to graph.
//!
//! They serve `serigraph::Trainer`. Only what the crate `serigraph` re-exports is stable: [`Loss`],
//! [`Optimizer`] and [`TrainError`]. The rest may change in any release.

mod classes;
mod error;
mod footprint;
mod gradient;
mod loss;
mod negatives;
mod optimizer;
mod rule;
mod totals;
mod variable;
mod vocabulary;

pub use classes::{class_axis, ends_in_sigmoid};
pub use error::TrainError;
pub use footprint::{BLOCK, MESSAGE, UpdateBytes, work_type};
pub use gradient::{Backward, GradientPart, Gradients, Watch, differentiate, reached};
pub use loss::Loss;
pub use loss::{Aim, Classes, IGNORED, LOSS, Objective, STATISTICS, TARGET};
pub use negatives::{Ranking, in_batch_negatives};
pub use optimizer::Optimizer;
pub use rule::Rule;
pub use totals::{DRAWS, SEED, Totals};
pub use variable::{Home, Variable};
