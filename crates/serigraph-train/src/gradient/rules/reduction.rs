//! Rules for the primitives that combine many elements by a [`ReduceOp`].
//!
//! Each has its own rule for sums. Products and extremes follow from that. An extreme is found
//! again and not read from the result, which a narrow stash would have rounded differently.

use serigraph_core::{DType, Scalar};
use serigraph_graph::{BinaryOp, Builder, Op, ReduceOp, Value};

use super::{Built, Rule, is_zero, number, only, shape_of, times, window, zeros_like};

impl Rule<'_> {
    pub(super) fn reduction(&self, b: &mut Builder, at: usize) -> Built {
        let reduce = match *self.op {
            Op::Reduce { op, .. } | Op::Scan { op, .. } | Op::WindowReduce { op, .. } => op,
            Op::Scatter { combine: Some(op), .. } => op,
            _ => ReduceOp::Sum,
        };
        match (reduce, self.op) {
            (ReduceOp::Sum, _) => self.through_sum(b, at, self.dy),
            (ReduceOp::Product, _) => self.product(b, at),
            (_, &Op::Scan { axis, reverse, .. }) => self.running_extreme(b, axis, reverse),
            (_, Op::WindowReduce { windows, .. }) => self.window_extreme(b, reduce, windows),
            _ => self.shared_extreme(b, reduce, at),
        }
    }

    /// The operands that are combined.
    fn terms(&self) -> &[Value] {
        &self.x[..if matches!(self.op, Op::Scatter { .. }) { 2 } else { 1 }]
    }

    /// The same primitive with another reduction, on other terms.
    fn combined(&self, b: &mut Builder, by: ReduceOp, terms: &[Value]) -> Built {
        let mut changed = self.op.clone();
        match &mut changed {
            Op::Reduce { op, .. }
            | Op::Scan { op, .. }
            | Op::WindowReduce { op, .. }
            | Op::Scatter { combine: Some(op), .. } => *op = by,
            _ => {}
        }
        b.push(changed, &[terms, &self.x[terms.len()..]].concat())
    }

    /// For each element of an operand, the sum of `results` over those that it went into.
    fn through_sum(&self, b: &mut Builder, at: usize, results: Value) -> Built {
        let sum = ReduceOp::Sum;
        match *self.op {
            Op::Scan { axis, reverse, .. } => {
                b.push(Op::Scan { op: sum, axis, reverse: !reverse }, &[results])
            }
            Op::WindowReduce { ref windows, .. } => window::unsum(b, self.x[0], windows, results),
            Op::Scatter { .. } if at == 0 => Ok(results),
            Op::Scatter { axis, .. } => {
                b.push(Op::Gather { axis }, &[&[results], &self.x[2..]].concat())
            }
            _ => b.broadcast(results, &shape_of(b, self.x[0])),
        }
    }

    /// How many of the terms of each result are `chosen`.
    fn count(&self, b: &mut Builder, chosen: &[Value]) -> Built {
        let ones = chosen.iter().map(|&x| b.cast_like(x, self.y)).collect::<Built<Vec<_>>>()?;
        self.combined(b, ReduceOp::Sum, &ones)
    }

    /// A factor that is zero gets the product of the others, which matters if it is the only one.
    fn product(&self, b: &mut Builder, at: usize) -> Built {
        let (one, mut vanish, mut factors) = (number(b, self.y, 1.0)?, Vec::new(), Vec::new());
        for &term in self.terms() {
            let zero = is_zero(b, term)?;
            vanish.push(zero);
            factors.push(b.elementwise(Op::Select, &[zero, one, term])?);
        }
        let others = self.combined(b, ReduceOp::Product, &factors)?;
        let (weighted, zeros) = (times(b, self.dy, others)?, self.count(b, &vanish)?);
        let mut with_zeros = |count: f64| {
            let has = b.with_scalar(BinaryOp::Equal, zeros, count)?;
            let results = only(b, has, weighted)?;
            self.through_sum(b, at, results)
        };
        let (none, single) = (with_zeros(0.0)?, with_zeros(1.0)?);
        let divided = b.binary(BinaryOp::Div, none, factors[at])?;
        b.elementwise(Op::Select, &[vanish[at], single, divided])
    }

    /// Where each element goes into one result, those that tie for it share its gradient evenly.
    fn shared_extreme(&self, b: &mut Builder, reduce: ReduceOp, at: usize) -> Built {
        let (best, mut winners) = (self.combined(b, reduce, self.terms())?, Vec::new());
        for (position, &term) in self.terms().iter().enumerate() {
            let best = self.through_sum(b, position, best)?;
            winners.push(b.binary(BinaryOp::Equal, term, best)?);
        }
        let ties = self.count(b, &winners)?;
        let shares = b.binary(BinaryOp::Div, self.dy, ties)?;
        let shares = self.through_sum(b, at, shares)?;
        only(b, winners[at], shares)
    }

    /// Each result came from the latest element that equalled the running extreme.
    fn running_extreme(&self, b: &mut Builder, axis: usize, reverse: bool) -> Built {
        let (x, shape) = (self.x[0], shape_of(b, self.x[0]));
        let positions = (0..shape.len()).map(|axis| b.iota(DType::I64, &shape, axis));
        let mut positions = positions.collect::<Built<Vec<_>>>()?;
        let best = b.push(self.op.clone(), &[x])?;
        let leads = b.binary(BinaryOp::Equal, x, best)?;
        let (op, first) =
            if reverse { (ReduceOp::Min, shape[axis] - 1) } else { (ReduceOp::Max, 0) };
        let first = b.scalar(DType::I64, Scalar::Int(first as i128))?;
        let leaders = b.elementwise(Op::Select, &[leads, positions[axis], first])?;
        positions[axis] = b.push(Op::Scan { op, axis, reverse }, &[leaders])?;
        let operands = [vec![zeros_like(b, x)?, self.dy], positions].concat();
        b.push(Op::Scatter { axis: 0, combine: Some(ReduceOp::Sum) }, &operands)
    }
}
