//! Fine-tunes a model: the epochs, their schedule and their checkpoints for any data, and all that leads
//! from a table of text to a folder that is ready to use.

mod adapters;
mod best;
mod checkpoints;
mod conversations;
mod evaluate;
mod examples;
mod job;
mod labels;
mod notes;
mod order;
mod progress;
mod run;
mod saving;
mod schedule;
mod settings;
mod store;
mod table;

pub use self::adapters::Adapted;
pub use self::checkpoints::Checkpoints;
pub use self::evaluate::{ClassScore, Evaluation};
pub use self::notes::{Note, Notes};
pub use self::order::mix;
pub use self::progress::{Epoch, Outline, Progress, Score, Step, Tuned};
pub use self::run::{Examples, Part, Run};
pub use self::schedule::Schedule;
pub use self::settings::{Columns, Decay, Goal, HeldOut, Tuning};
pub use crate::error::TuningError;
