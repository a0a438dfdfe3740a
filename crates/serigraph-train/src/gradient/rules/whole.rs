//! Rules for softmax, normalisation and attention. For 16-bit floats they work in `float32`.

use serigraph_graph::BinaryOp::{Add, Div, Equal, Mul, Sub};
use serigraph_graph::{AttentionOperand, Builder, Op, Real, ReduceOp, UnaryOp, Value};

use super::{Built, Rule, number, only, times, transposed_times};

/// Adds a forward node. For a whole form, it also gives what its rule would compute again.
pub(in super::super) fn with_insides(
    b: &mut Builder,
    op: &Op,
    x: &[Value],
) -> Built<(Value, Option<Value>)> {
    match *op {
        Op::Normalize { axis, epsilon, centered } => {
            let inverse = inverse_deviation(b, x[0], axis, epsilon.0, centered)?;
            Ok((b.push(op.clone(), x)?, Some(inverse)))
        }
        Op::Attention { scale, guarded } => {
            let (shares, values) = (probabilities(b, x, scale.0, guarded)?, b.widened(x[2])?);
            let mixed = b.push(Op::MatMul, &[shares, values])?;
            Ok((b.cast_like(mixed, x[0])?, Some(shares)))
        }
        _ => Ok((b.push(op.clone(), x)?, None)),
    }
}

fn inverse_deviation(
    b: &mut Builder,
    x: Value,
    axis: usize,
    epsilon: f64,
    centered: bool,
) -> Built {
    let (axes, mut deviation) = (Vec::from_iter(axis..b.graph().info(x).rank()), b.widened(x)?);
    if centered {
        deviation = b.centered(deviation, &axes)?;
    }
    let squares = times(b, deviation, deviation)?;
    let variance = b.mean(squares, &axes)?;
    let padded = b.with_scalar(Add, variance, epsilon)?;
    let (one, root) = (number(b, padded, 1.0)?, b.unary(UnaryOp::Sqrt, padded)?);
    b.binary(Div, one, root)
}

fn times_transposed(b: &mut Builder, left: Value, right: Value) -> Built {
    let (left, right) = (b.widened(left)?, b.widened(right)?);
    let right = b.transpose_matrices(right)?;
    b.push(Op::MatMul, &[left, right])
}

fn probabilities(b: &mut Builder, x: &[Value], scale: f64, guarded: bool) -> Built {
    let product = times_transposed(b, x[0], x[1])?;
    let mut scores = b.with_scalar(Mul, product, scale)?;
    if let Some(&mask) = x.get(3) {
        let mask = b.widened(mask)?;
        scores = b.binary(Add, scores, mask)?;
    }
    let axis = b.graph().info(scores).rank() - 1;
    let shares = b.push(Op::Softmax { axis, log: false }, &[scores])?;
    if !guarded {
        return Ok(shares);
    }
    let is_number = b.binary(Equal, shares, shares)?;
    only(b, is_number, shares)
}

fn dot(b: &mut Builder, x: Value, y: Value, axis: usize) -> Built {
    let products = times(b, x, y)?;
    b.reduce(ReduceOp::Sum, products, &[axis])
}

impl Rule<'_> {
    pub(super) fn whole(&mut self, b: &mut Builder, at: usize) -> Built {
        if let Some(&Some(gradient)) = self.made.get(at) {
            return b.cast_like(gradient, self.x[at]);
        }
        let dy = b.widened(self.dy)?;
        let gradient = match *self.op {
            Op::Softmax { axis, log: false } => {
                let y = self.result(b)?;
                let expected = dot(b, dy, y, axis)?;
                let excess = b.binary(Sub, dy, expected)?;
                times(b, y, excess)?
            }
            Op::Softmax { axis, log: true } => {
                let (total, y) = (b.reduce(ReduceOp::Sum, dy, &[axis])?, self.result(b)?);
                let shares = b.unary(UnaryOp::Exp, y)?;
                let expected = times(b, shares, total)?;
                b.binary(Sub, dy, expected)?
            }
            Op::Normalize { axis, epsilon, centered } => {
                let inverse = (self.inside).map_or_else(
                    || inverse_deviation(b, self.x[0], axis, epsilon.0, centered),
                    Ok,
                )?;
                let (axes, y) = (Vec::from_iter(axis..b.graph().info(dy).rank()), self.result(b)?);
                let products = times(b, dy, y)?;
                let along = b.mean(products, &axes)?;
                let mean = centered.then(|| b.mean(dy, &axes)).transpose()?;
                let along = times(b, y, along)?;
                let across = b.binary(Sub, dy, along)?;
                let across = mean.map_or(Ok(across), |mean| b.binary(Sub, across, mean))?;
                times(b, across, inverse)?
            }
            Op::Attention { scale, guarded } => {
                self.made = self.attention(b, dy, scale.0, guarded)?;
                self.made[at].expect("the operand is wanted")
            }
            _ => unreachable!("{} is no whole form", self.op.label()),
        };
        b.cast_like(gradient, self.x[at])
    }

    fn result(&self, b: &mut Builder) -> Built {
        let y = if self.reuses_result { self.y } else { b.push(self.op.clone(), &self.x)? };
        b.widened(y)
    }

    /// All the wanted gradients, one after another, so that a backend can make them in one step.
    fn attention(
        &self,
        b: &mut Builder,
        dy: Value,
        scale: f64,
        guarded: bool,
    ) -> Built<Vec<Option<Value>>> {
        // The whole form makes the shares again, and gives no gradient of the mask. The values'
        // gradient alone needs neither the result nor the values.
        let wants_mask = self.wanted.get(3) == Some(&true);
        if self.inside.is_none()
            && self.reuses_result
            && !wants_mask
            && self.wanted[..2].contains(&true)
        {
            return self.whole_attention(b, dy, scale, guarded);
        }
        let shares = self.inside.map_or_else(|| probabilities(b, &self.x, scale, guarded), Ok)?;
        let mut gradients = vec![None; self.x.len()];
        if self.wanted.iter().enumerate().any(|(at, &wanted)| wanted && at != 2) {
            let scores = self.through_softmax(b, shares, dy)?;
            for at in (0..2).filter(|&at| self.wanted[at]) {
                let other = b.widened(self.x[1 - at])?;
                let product = match at {
                    0 => b.push(Op::MatMul, &[scores, other])?,
                    _ => transposed_times(b, scores, other)?,
                };
                gradients[at] = Some(b.with_scalar(Mul, product, scale)?);
            }
            gradients[3..].fill(Some(scores));
        }
        gradients[2] = self.wanted[2].then(|| transposed_times(b, shares, dy)).transpose()?;
        Ok(gradients)
    }

    fn whole_attention(
        &self,
        b: &mut Builder,
        dy: Value,
        scale: f64,
        guarded: bool,
    ) -> Built<Vec<Option<Value>>> {
        let mut operands = self.x.iter().map(|&x| b.widened(x)).collect::<Built<Vec<_>>>()?;
        let (y, last) = (b.widened(self.y)?, b.graph().info(dy).rank() - 1);
        operands.splice(3..3, [dy, dot(b, dy, y, last)?]);
        let gradient = |of: AttentionOperand| {
            let op = Op::AttentionGradient { scale: Real(scale), guarded, of };
            self.wanted[of.position()].then(|| b.push(op, &operands)).transpose()
        };
        AttentionOperand::ALL.into_iter().map(gradient).collect()
    }

    /// The gradient of attention's scores.
    fn through_softmax(&self, b: &mut Builder, shares: Value, dy: Value) -> Built {
        let last = b.graph().info(dy).rank() - 1;
        // The same sum over the result is much shorter than over the keys.
        let result = self.reuses_result.then(|| b.widened(self.y)).transpose()?;
        let expected = result.map(|y| dot(b, dy, y, last)).transpose()?;
        let gains = times_transposed(b, dy, self.x[2])?;
        let expected = expected.map_or_else(|| dot(b, gains, shares, last), Ok)?;
        let excess = b.binary(Sub, gains, expected)?;
        times(b, shares, excess)
    }
}
