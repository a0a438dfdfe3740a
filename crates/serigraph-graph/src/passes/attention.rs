//! Finds attention in its spelled-out forms.

use serigraph_core::Scalar;

use super::recognize::Matcher;
use super::rewrite::{Taken, consume};
use crate::{BinaryOp, Builder, Graph, GraphError, Node, Op, Real, UnaryOp, Value};

pub(super) fn with_attention(graph: Graph) -> Result<Graph, GraphError> {
    let uses = graph.use_counts();
    let products = graph.nodes.iter().filter(|node| matches!(node.op, Op::MatMul));
    let attention = |node: &Node| {
        Some((node.result(), Matcher::new(&graph, node).attention(node.result(), &uses)?))
    };
    let mut found = Vec::from_iter(products.filter_map(attention)).into_iter().peekable();
    if found.peek().is_none() {
        return Ok(graph);
    }
    consume(graph, |b, Taken { op, operands, info, moved }| {
        let Some((_, Attended { scale, guarded, operands, layers })) =
            found.next_if(|it| it.0.index() == moved.len())
        else {
            return b.append(op, &operands, [info], b.origin().clone());
        };
        let new = |old: Value| moved[old.index()];
        let [q, keys, v] = operands.map(new);
        let batch = &info.shape()[..info.rank() - 2];
        let repeated = |b: &mut Builder, x: Value| {
            let shape = [batch, &b.graph().shape(x)[batch.len()..]].concat();
            if b.graph().shape(x) == shape { Ok(x) } else { b.broadcast(x, &shape) }
        };
        let (q, keys) = (repeated(b, q)?, repeated(b, keys)?);
        let shape =
            [&info.shape()[..=batch.len()], &b.graph().shape(keys)[batch.len() + 1..]].concat();
        let mut operands = vec![q, b.transpose_matrices(keys)?, v];
        // The scores may have had another shape on the way, as for the masks of shifted windows.
        let like_scores = |b: &mut Builder, old: Value| match new(old) {
            x if b.graph().shape(x) == shape => Ok(x),
            x => b.reshape(x, &shape),
        };
        // What the layers make of scores of zero, and where they ignore the scores.
        let (mut mask, mut hidden) = (None, None);
        for layer in layers.into_iter().rev() {
            mask = match layer {
                Layer::Add(term) => {
                    let term = like_scores(b, term)?;
                    Some(mask.map_or(Ok(term), |mask| b.binary(BinaryOp::Add, mask, term))?)
                }
                Layer::Scale(factor) => {
                    mask.map(|mask| b.with_scalar(BinaryOp::Mul, mask, factor)).transpose()?
                }
                Layer::Fill { condition, keeps, fill } => {
                    let (condition, fill) = (like_scores(b, condition)?, like_scores(b, fill)?);
                    let own = if keeps { b.unary(UnaryOp::Not, condition)? } else { condition };
                    hidden =
                        Some(hidden.map_or(Ok(own), |hidden| b.binary(BinaryOp::Or, hidden, own))?);
                    let kept = mask.map_or_else(|| b.scalar(info.dtype(), Scalar::Int(0)), Ok)?;
                    Some(b.elementwise(Op::Select, &[own, fill, kept])?)
                }
            };
        }
        operands.extend(mask.into_iter().chain(hidden));
        match hidden {
            Some(_) => b.push(Op::MaskedAttention { scale, guarded }, &operands),
            None => b.push(Op::Attention { scale, guarded }, &operands),
        }
    })
}

/// What a model does to its scores before their softmax.
enum Layer {
    Add(Value),
    Scale(f64),
    /// They become `fill` where `condition` is not `keeps`.
    Fill {
        condition: Value,
        keeps: bool,
        fill: Value,
    },
}

/// No model does more to its scores.
const MOST_LAYERS: usize = 5;

/// A spelled-out attention.
struct Attended {
    scale: Real,
    guarded: bool,
    /// The queries, the transposed keys and the values. The first two may be yet to be repeated.
    operands: [Value; 3],
    /// The last comes first.
    layers: Vec<Layer>,
}

impl Matcher<'_> {
    /// The `x` of `x is NaN ? 0 : x`, if nothing else reads it.
    fn guarded(&self, value: Value, uses: &[usize]) -> Option<Value> {
        let [is_nan, zero, x] = self.operands(value, Op::Select)?;
        let is_number = self.unary(is_nan, UnaryOp::Not)?;
        let private = [is_nan, is_number, x].map(|value| uses[value.0]) == [1, 1, 3];
        let matches = self.binary(is_number, BinaryOp::Equal)? == [x, x];
        (matches && private && self.number(zero)? == 0.0).then_some(x)
    }

    /// `value` before any change of its shape, if nothing else reads it.
    fn unreshaped(&self, value: Value, uses: &[usize]) -> Option<Value> {
        let source = match self.node(value)? {
            (Op::Reshape(_), &[x]) => x,
            _ => value,
        };
        (uses[value.0] == 1 && uses[source.0] == 1).then_some(source)
    }

    /// The product beneath `scores`, after adding what lies between to `layers`.
    fn unmasked(&self, scores: Value, uses: &[usize], layers: &mut Vec<Layer>) -> Option<Value> {
        // Scores that something else reads would be computed twice.
        let scores = self.unreshaped(scores, uses)?;
        let choices = match self.node(scores)? {
            (Op::MatMul, _) => return Some(scores),
            (Op::Binary(BinaryOp::Add), &[a, b]) => vec![(a, Layer::Add(b)), (b, Layer::Add(a))],
            (Op::Select, &[condition, a, b]) => vec![
                (a, Layer::Fill { condition, keeps: true, fill: b }),
                (b, Layer::Fill { condition, keeps: false, fill: a }),
            ],
            _ => self.scaled(scores).map(|(x, factor)| vec![(x, Layer::Scale(factor))])?,
        };
        if layers.len() == MOST_LAYERS {
            return None;
        }
        for (inner, layer) in choices {
            layers.push(layer);
            if let Some(found) = self.unmasked(inner, uses, layers) {
                return Some(found);
            }
            layers.pop();
        }
        None
    }

    fn attention(&self, value: Value, uses: &[usize]) -> Option<Attended> {
        let rank = self.graph.info(value).rank();
        let [shares, v] = self.operands(value, Op::MatMul)?;
        let (shape, shares) = (self.graph.shape(shares), self.unreshaped(shares, uses)?);
        let (guarded, mut layers) = (self.guarded(shares, uses), Vec::new());
        let softmax =
            Op::Softmax { axis: self.graph.info(shares).rank().checked_sub(1)?, log: false };
        let [scores] = self.operands(guarded.unwrap_or(shares), softmax)?;
        let product = self.unmasked(scores, uses, &mut layers)?;
        if self.graph.shape(product) != shape || self.graph.shape(scores).last() != shape.last() {
            return None;
        }
        // Heads that share their keys repeat them after any scaling.
        let unscaled = |x: Value| {
            let is_batched = |&own: &Value| {
                self.graph.shape(own).last_chunk::<2>() == self.graph.shape(x).last_chunk()
            };
            self.scaled(self.repeated(x).filter(is_batched).unwrap_or(x)).unwrap_or((x, 1.0))
        };
        let [(q, q_scale), (keys, key_scale)] = self.operands(product, Op::MatMul)?.map(unscaled);
        let factors =
            layers.iter().map(|it| if let Layer::Scale(factor) = it { *factor } else { 1.0 });
        let (operands, scale) = ([q, keys, v], factors.product::<f64>() * q_scale * key_scale);
        let same_rank = operands.iter().all(|&x| self.graph.info(x).rank() == rank);
        // Factors that are fine apart may overflow or vanish together.
        let usable = same_rank && (scale as f32).is_normal();
        usable.then_some(Attended {
            scale: Real(scale),
            guarded: guarded.is_some(),
            operands,
            layers,
        })
    }
}
