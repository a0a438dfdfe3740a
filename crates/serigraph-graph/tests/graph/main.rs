//! The crate, through its public API. Expected values are worked out by hand or in Python.

mod building;
mod evaluating;
mod expanding;
mod expression;
mod fusing;
mod halving;
mod merging;
mod primitives;
mod recognizing;
mod sensitivity;
mod shapes;
mod simplifying;
mod table;
mod widening;
