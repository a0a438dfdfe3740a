//! Makes one micro-batch of an objective ready to be differentiated.

use std::collections::{HashMap, HashSet};

use serigraph_core::{DType, TensorId, TensorInfo};
use serigraph_graph::{BinaryOp, Builder, Graph, GraphError, Op, ReduceOp, Value};

use crate::loss::{COUNT, STATISTICS};

/// The `float64` input by which the gradients are multiplied.
pub const SEED: &str = "serigraph::seed";

/// The `int64` input that moves every random draw on, so that each step has its own.
pub const DRAWS: &str = "serigraph::draws";

/// A micro-batch whose first output is the sum of its losses. A second is its hits, or its divisor.
/// Any [`STATISTICS`] come last.
#[derive(Clone, Debug)]
pub struct Totals {
    /// The micro-batch with its sums.
    pub graph: Graph,
    /// The sum of its losses.
    pub loss: Value,
    /// The input [`SEED`], in the type of the loss.
    pub seed: Value,
}

impl Totals {
    /// Sums the outputs of `graph`, each times its `share`. The `halved` parameters, which are
    /// `float32` in `graph`, become `float16`.
    pub fn new(
        graph: &Graph,
        share: impl Fn(&TensorId) -> f64,
        halved: &HashSet<&TensorId>,
    ) -> Result<Self, GraphError> {
        let (mut builder, copies) = copy(graph, halved)?;
        let is_double = |value| graph.info(value).dtype() == DType::F64;
        let doubles = graph.outputs().iter().any(|output| is_double(output.value));
        let dtype = if doubles { DType::F64 } else { DType::F32 };
        // The sums belong to the last stage.
        let last = graph.outputs().iter().map(|output| graph.producer(output.value).origin());
        let last = last.max_by_key(|origin| (origin.placement.stage, origin.placement.phase));
        builder.set_origin(last.cloned().unwrap_or_default());
        let (mut loss, mut hits) = (None, None);
        let (statistics, summed): (Vec<_>, Vec<_>) =
            graph.outputs().iter().partition(|output| output.name.as_str() == STATISTICS);
        for output in summed {
            let terms = builder.cast(copies[output.value.index()], dtype)?;
            let axes = Vec::from_iter(0..graph.info(output.value).rank());
            let sum = if axes.is_empty() {
                terms
            } else {
                builder.reduce(ReduceOp::Sum, terms, &axes)?
            };
            let sum = builder.reshape(sum, &[])?;
            let sum = builder.with_scalar(BinaryOp::Mul, sum, share(&output.name))?;
            let total = if output.name.as_str().starts_with(COUNT) { &mut hits } else { &mut loss };
            *total = Some(total.map_or(Ok(sum), |rest| builder.binary(BinaryOp::Add, rest, sum))?);
        }
        let loss = loss.expect("an objective has a term");
        builder.output("serigraph::loss", loss)?;
        hits.map(|hits| builder.output(COUNT, hits)).transpose()?;
        statistics
            .iter()
            .try_for_each(|own| builder.output(STATISTICS, copies[own.value.index()]))?;
        let seed = builder.input(SEED, TensorInfo::scalar(DType::F64))?;
        let seed = builder.cast(seed, dtype)?;
        Ok(Self { graph: builder.finish(), loss, seed })
    }
}

/// The nodes of `graph` in a builder, and what each value has become there.
fn copy(graph: &Graph, halved: &HashSet<&TensorId>) -> Result<(Builder, Vec<Value>), GraphError> {
    let mut builder = Builder::new();
    let draws = builder.input(DRAWS, TensorInfo::scalar(DType::I64))?;
    let (mut copies, mut stored) = (Vec::<Value>::new(), HashMap::new());
    for node in graph.nodes() {
        builder.set_origin(node.origin().clone());
        let mut operands = Vec::from_iter(node.inputs().iter().map(|input| copies[input.index()]));
        let copy = match node.op() {
            Op::Parameter { name, info } if halved.contains(name) => {
                let info = TensorInfo::new(DType::F16, info.shape())?;
                let half = builder.push(Op::Parameter { name: name.clone(), info }, &[])?;
                stored.insert(node.result(), half);
                builder.cast(half, DType::F32)?
            }
            // Only the rows that are read of a table are converted.
            op @ Op::Gather { .. } if stored.contains_key(&node.inputs()[0]) => {
                operands[0] = stored[&node.inputs()[0]];
                let rows = builder.push(op.clone(), &operands)?;
                builder.cast(rows, DType::F32)?
            }
            op @ Op::Random { .. } => {
                let counter = builder.binary(BinaryOp::Add, operands[0], draws)?;
                builder.push(op.clone(), &[counter])?
            }
            op => builder.push(op.clone(), &operands)?,
        };
        copies.extend(builder.graph().producer(copy).results());
    }
    Ok((builder, copies))
}
