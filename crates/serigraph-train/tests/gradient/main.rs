//! Gradients, against central differences in `float64` on the reference evaluator.

mod case;
mod random;
mod rules;
mod settings;
