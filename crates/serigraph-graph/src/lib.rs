//! Serigraph's intermediate representation: a graph of primitives over static shapes.
//!
//! A [`Builder`] checks each node as it is added, so every [`Graph`] is well typed and in
//! execution order. A graph is plain data. It names its parameters, and their bytes live apart,
//! in [`Weights`]. The [`reference`](mod@reference) evaluator defines what each [`Op`] means.
//!
//! ```
//! use serigraph_core::{DType, Tensor, TensorInfo};
//! use serigraph_graph::{BinaryOp, Builder, Weights, reference};
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorInfo::new(DType::F32, [2])?)?;
//! let doubled = builder.with_scalar(BinaryOp::Mul, x, 2.0)?;
//! builder.output("y", doubled)?;
//! let graph = builder.finish();
//!
//! let x = Tensor::new([2], vec![1.0f32, 2.5])?;
//! let outputs = reference::evaluate(&graph, &Weights::new(), &[x.view()])?;
//! assert_eq!(outputs[0].as_slice::<f32>()?, [2.0, 5.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
pub mod forms;
pub mod index;
mod ir;
#[doc(hidden)]
pub mod overhead;
pub mod passes;
pub mod reference;
mod weights;

pub use error::{Fault, GraphError};
pub use ir::{
    Attending, AttentionOperand, BinaryOp, Blocks, Builder, Cell, Check, Distribution, Graph, Node,
    Op, Origin, Output, Padding, Placement, Primitive, Real, ReduceOp, SliceAxis, UnaryOp, Value,
    Window,
};
pub use weights::{ByteSource, FileChanged, SharedBytes, Weight, Weights};
