//! Counts the large elements of chosen gradients, for automatic loss scaling.

use std::collections::{HashMap, HashSet};

use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, Builder, Graph, Op, ReduceOp, UnaryOp, Value};
use serigraph_options::GradientTensorTrackingMethod as Method;

use super::{Built, Watch};
use crate::TrainError;

pub(super) struct Watcher {
    method: Method,
    edge: f64,
    /// The forward values that were asked for by name.
    named: HashSet<Value>,
    seen: HashSet<Value>,
    large: Option<Value>,
    elements: u64,
}

impl Watcher {
    /// `active` says which values of `graph` get a gradient.
    pub(super) fn new(
        watch: &Watch<'_>,
        graph: &Graph,
        active: &[bool],
    ) -> Result<Self, TrainError> {
        let mut named = HashSet::new();
        if watch.method == Method::GradientsOfUserSpecifiedTensors {
            let mut values: HashMap<&str, Vec<Value>> = HashMap::new();
            let (weights, others): (Vec<_>, Vec<_>) = (graph.nodes().iter())
                .filter(|node| active[node.result().index()])
                .partition(|node| matches!(node.op(), Op::Parameter { .. }));
            // Of the nodes that one source node became, the last makes its result.
            values.extend(others.iter().map(|node| (&*node.origin().name, vec![node.result()])));
            for node in weights {
                if let Op::Parameter { name, .. } = node.op() {
                    values.entry(name.as_str()).or_default().push(node.result());
                }
            }
            for name in watch.names {
                let unknown = || TrainError::NothingToWatch { name: name.to_string() };
                named.extend(values.get(&**name).ok_or_else(unknown)?);
            }
        }
        let Watch { method, edge, .. } = *watch;
        Ok(Self { method, edge, named, seen: HashSet::new(), large: None, elements: 0 })
    }

    /// The rule of `op` has given `gradient` to one of its operands.
    pub(super) fn made(&mut self, b: &mut Builder, op: &Op, gradient: Value) -> Built<()> {
        let watched = match self.method {
            Method::GradientsOfUserSpecifiedTensors => false,
            Method::ConvAndMatmulGradients => {
                matches!(op, Op::MatMul | Op::Conv { .. } | Op::Attention { .. })
            }
            _ => {
                let mut source = gradient;
                while b.graph().producer(source).op().is_view() {
                    source = b.graph().producer(source).inputs()[0];
                }
                return self.count(b, source);
            }
        };
        if watched { self.count(b, gradient) } else { Ok(()) }
    }

    /// `gradient` is that of the forward `value`, or a part of a weight's.
    pub(super) fn summed(&mut self, b: &mut Builder, value: Value, gradient: Value) -> Built<()> {
        if self.named.contains(&value) { self.count(b, gradient) } else { Ok(()) }
    }

    fn count(&mut self, b: &mut Builder, gradient: Value) -> Built<()> {
        if !self.seen.insert(gradient) {
            return Ok(());
        }
        let info = b.graph().info(gradient).clone();
        self.elements += info.elements() as u64;
        let wide = b.widened(gradient)?;
        let magnitude = b.unary(UnaryOp::Abs, wide)?;
        let small = b.with_scalar(BinaryOp::Less, magnitude, self.edge)?;
        let large = b.unary(UnaryOp::Not, small)?;
        let ones = b.cast(large, DType::F32)?;
        let count = b.reduce(ReduceOp::Sum, ones, &Vec::from_iter(0..info.rank()))?;
        let count = b.reshape(count, &[])?;
        self.large = Some(self.large.map_or(Ok(count), |sum| b.binary(BinaryOp::Add, sum, count))?);
        Ok(())
    }

    /// How many elements were large, and how many were watched.
    pub(super) fn finish(self, b: &mut Builder) -> Built<(Value, u64)> {
        let large = self.large.map_or_else(|| b.scalar(DType::F32, Scalar::Float(0.0)), Ok)?;
        Ok((large, self.elements))
    }
}
