//! The graph, its primitives and its builder, which are defined in terms of each other.

mod builder;
mod compose;
mod cost;
mod graph;
pub(crate) mod narrowing;
mod op;
pub(crate) mod shape;

pub use builder::Builder;
pub(crate) use builder::Operands;
pub use graph::{Graph, Node, Origin, Output, Placement, Sensitivity, Value};
pub use op::{
    Attending, AttentionOperand, BinaryOp, Blocks, Cell, Check, Distribution, Op, Padding,
    Primitive, Real, ReduceOp, SliceAxis, UnaryOp, Window,
};
