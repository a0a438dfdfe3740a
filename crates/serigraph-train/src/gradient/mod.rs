//! Reverse-mode differentiation, from graph to graph.
//!
//! The `sweep` applies each primitive's rule as if every forward value were at hand. Then `keep`
//! decides which of them are, and `assemble` makes the others again where they are read.

mod assemble;
mod flow;
mod keep;
mod rules;
mod sum;
mod sweep;
mod watch;

use std::sync::Arc;

use serigraph_core::{DType, TensorId};
use serigraph_graph::{Graph, GraphError, Value};
use serigraph_options::{AutodiffStitchStrategy, GradientTensorTrackingMethod, RecomputationType};

pub use flow::reached;

use crate::TrainError;

type Built<T = Value> = Result<T, GraphError>;

/// What to differentiate, and how.
#[derive(Clone, Debug)]
pub struct Backward<'a> {
    /// A float scalar.
    pub loss: Value,
    /// The objective's derivative by the loss: a scalar of the same type.
    pub seed: Value,
    /// The parameters to differentiate by.
    pub weights: &'a [TensorId],
    /// Which activations are computed again instead of kept.
    pub recomputation: RecomputationType,
    /// The same, for the insides of attention, normalisation and softmax.
    pub stitch: AutodiffStitchStrategy,
    /// Whether each addend of a gradient is added as it arrives, and not when the last does.
    pub decompose_sums: bool,
    /// Whether a weight may have several parts, or sparse ones.
    pub in_parts: bool,
    /// The narrower type in which activations wait for the backward pass.
    pub stash_type: Option<DType>,
    /// The gradients whose magnitude steers the loss scale.
    pub watch: Option<Watch<'a>>,
}

/// Which gradients are compared with a magnitude.
#[derive(Clone, Debug)]
pub struct Watch<'a> {
    /// How they are chosen.
    pub method: GradientTensorTrackingMethod,
    /// The magnitude.
    pub edge: f64,
    /// For a method that goes by name: weights, or source nodes whose result is meant.
    pub names: &'a [Arc<str>],
}

/// An addend of one weight's gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GradientPart {
    /// The position in [`Backward::weights`].
    pub weight: usize,
    /// The output that holds it, in the weight's type.
    pub output: usize,
    /// If it has only some rows of the weight, the output that holds their `int64` indices. They
    /// may be negative, or repeat.
    pub rows: Option<usize>,
}

/// A graph that also computes its gradients.
#[derive(Clone, Debug)]
pub struct Gradients {
    /// The original's inputs and outputs, and then more outputs.
    pub graph: Graph,
    /// In the order in which the graph makes them.
    pub parts: Vec<GradientPart>,
    /// The `float32` output that counts the watched elements that are NaN or reach the edge, and
    /// how many were watched.
    pub watched: Option<(usize, u64)>,
}

/// Appends the backward pass to `graph`, in the order in which it should run.
///
/// Its nodes are in phases after the forward ones, and in the forward stages' mirror images.
pub fn differentiate(graph: &Graph, backward: &Backward<'_>) -> Result<Gradients, TrainError> {
    let [loss, seed] = [backward.loss, backward.seed].map(|value| graph.info(value));
    if loss.rank() != 0 || !loss.dtype().is_float() || loss != seed {
        return Err(TrainError::NotAScalar { loss: loss.clone(), seed: seed.clone() });
    }
    let (unrolled, ends) =
        flow::unrolled(graph, &[backward.loss, backward.seed], backward.weights)?;
    let backward = &Backward { loss: ends[0], seed: ends[1], ..backward.clone() };
    let swept = sweep::sweep(&unrolled, graph.outputs().len(), backward)?;
    let graph = assemble::assemble(&swept, backward)?;
    Ok(Gradients { graph, parts: swept.parts, watched: swept.watched })
}
