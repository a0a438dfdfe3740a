//! Finds what a decoder's masks come to, by evaluating them. One that can be stepped depends only on
//! the distance from a query to a key.

use std::sync::Arc;

use serigraph_core::{Scalar, Tensor};
use serigraph_graph::passes::subgraph;
use serigraph_graph::{Graph, Op, Value, reference};
use serigraph_onnx::Model;

use super::interface::{Interface, Role};
use super::probe::Sizes;
use super::sites::Site;
use super::{Unsuited, unsuited};

/// Older exports hide a key by adding no less than this.
const HIDDEN: f32 = -1e4;

const MISMATCH: &str = "a mask depends on more than the distance between tokens";

/// A mask of one row: for each head, or for all, and for each query, a line of keys.
pub(super) struct Lines {
    sizes: Sizes,
    heads: usize,
    keys: usize,
    numbers: Vec<f32>,
}

/// One import of a decoder.
#[derive(Clone, Copy)]
pub(super) struct Probe<'a> {
    pub(super) model: &'a Model,
    pub(super) interface: &'a Interface,
    pub(super) graph: &'a Graph,
    pub(super) sizes: Sizes,
}

impl Probe<'_> {
    /// `value`, which no token may feed, with the first `padding` keys masked out.
    fn evaluate(self, mut value: Value, padding: usize) -> Result<Tensor, Unsuited> {
        while let (Op::Broadcast(_), &[x]) =
            (self.graph.producer(value).op(), self.graph.producer(value).inputs())
        {
            value = x;
        }
        let (part, mut inputs) = (subgraph(self.graph, value)?, Vec::new());
        for (name, value) in part.inputs() {
            let input = self.graph.inputs().iter().position(|(own, _)| own == name);
            let is_data = |&at: &usize| {
                matches!(
                    self.interface.roles[at],
                    Role::Tokens | Role::EncoderStates | Role::Past(_)
                )
            };
            let Some(input) = input.filter(|at| !is_data(at)) else {
                return unsuited(format!("a mask depends on `{name}`"));
            };
            let (info, Sizes { tokens, past, .. }) = (part.info(*value).clone(), self.sizes);
            inputs.push(self.interface.values(input, info, tokens, &[past - padding])?);
        }
        let inputs = Vec::from_iter(inputs.iter().map(Tensor::view));
        Ok(reference::evaluate(&part, self.model.weights(), &inputs)?.remove(0))
    }

    /// The mask of a spelled-out `site`, with −∞ for each key that it hides.
    pub(super) fn lines(self, site: &Site<'_>, padding: usize) -> Result<Lines, Unsuited> {
        let (x, tokens) = (site.node.inputs(), self.sizes.tokens);
        let keys = *self.graph.shape(x[1]).iter().nth_back(1).expect("it obeys the shape rule");
        let parts = x[3..].iter().map(|&mask| self.evaluate(mask, padding));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let lens = |part: &Tensor| {
            let [queries, keys] = *part.shape().last_chunk().unwrap_or(&[1; 2]);
            [part.info().elements() / (queries * keys).max(1), queries, keys]
        };
        let heads = parts.iter().map(|part| lens(part)[0]).max().unwrap_or(1);
        let mut numbers = Vec::with_capacity(heads * tokens * keys);
        let sizes = Vec::from_iter(parts.iter().map(lens));
        for at in 0..heads * tokens * keys {
            let read = |number: usize| {
                let (part, [h, q, k]) = (parts.get(number)?, sizes[number]);
                let at = (at / keys / tokens % h * q + at / keys % tokens % q) * k + at % keys % k;
                Some(Scalar::read(part.dtype(), part.bytes(), at).to_f64() as f32)
            };
            numbers.push(match (read(0).unwrap_or(0.0), read(1).unwrap_or(0.0)) {
                (..=HIDDEN, _) => f32::NEG_INFINITY,
                (bias, 0.0) if bias.is_finite() => bias,
                _ => return unsuited(MISMATCH),
            });
        }
        Ok(Lines { sizes: self.sizes, heads, keys, numbers })
    }
}

impl Lines {
    /// Whether it changes no score.
    pub(super) fn is_blank(&self) -> bool {
        self.numbers.iter().all(|&bias| bias == 0.0)
    }

    pub(super) fn hides_first_key(&self) -> bool {
        self.numbers.iter().step_by(self.keys).all(|bias| bias.is_infinite())
    }

    /// For a head and a query: its biases up to its own key, less that one, if it hides the later keys.
    fn line(
        &self,
        head: usize,
        token: usize,
    ) -> Option<impl DoubleEndedIterator<Item = f32> + ExactSizeIterator> {
        let line = &self.numbers[(head % self.heads * self.sizes.tokens + token) * self.keys..]
            [..self.keys];
        let (seen, later) = line.split_at_checked(self.sizes.past + token + 1)?;
        let own = *seen.last().filter(|own| own.is_finite())?;
        later.iter().all(|bias| bias.is_infinite()).then(|| seen.iter().map(move |bias| bias - own))
    }
}

/// A mask as an attention over a cache takes it.
#[derive(Clone, Debug, Default)]
pub(super) struct ByDistance {
    pub(super) window: Option<usize>,
    pub(super) bias: Option<Arc<Tensor>>,
}

impl ByDistance {
    /// From the `lines` of one query that has the longest past.
    pub(super) fn new(lines: &Lines) -> Result<Self, Unsuited> {
        let (mut table, len) = (Vec::new(), lines.sizes.total());
        for head in 0..lines.heads {
            table.extend(lines.line(head, 0).ok_or(Unsuited(MISMATCH.into()))?);
        }
        let hidden = |line: &[f32]| line.iter().take_while(|bias| bias.is_infinite()).count();
        let first = table.chunks(len).map(hidden).min().unwrap_or(0);
        let is_flat = table.chunks(len).all(|line| line[first..].iter().all(|&bias| bias == 0.0));
        let bias = (!is_flat).then(|| Tensor::new([lines.heads, len], table)).transpose()?;
        Ok(Self { window: (first > 0).then_some(len - first), bias: bias.map(Arc::new) })
    }

    /// Refuses `lines` that it would not give.
    pub(super) fn check(&self, lines: &Lines) -> Result<(), Unsuited> {
        let table = self.bias.as_ref().map(|bias| bias.as_slice::<f32>()).transpose()?;
        let [heads, len] = self.bias.as_ref().map_or([1, 0], |it| [it.shape()[0], it.shape()[1]]);
        let expected = |head: usize, distance: usize| match table {
            _ if self.window.is_some_and(|window| distance >= window) => Some(f32::NEG_INFINITY),
            Some(table) => Some(table[head % heads * len + len.checked_sub(distance + 1)?]),
            None => Some(0.0),
        };
        // A bias that grows with a key's position has lost digits at the longest past.
        let is_near =
            |a: f32, b: f32| a == b || (a - b).abs() <= 2e-3 * (1.0 + a.abs().min(b.abs()));
        let holds = |head: usize, token: usize| {
            lines.line(head, token).is_some_and(|line| {
                line.rev()
                    .enumerate()
                    .all(|(at, own)| expected(head, at).is_some_and(|it| is_near(own, it)))
            })
        };
        let all = (0..heads.max(lines.heads))
            .all(|head| (0..lines.sizes.tokens).all(|token| holds(head, token)));
        if all { Ok(()) } else { unsuited(MISMATCH) }
    }
}
