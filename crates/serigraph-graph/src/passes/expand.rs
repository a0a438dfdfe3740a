//! Spells out the primitives that are compositions of the others.

use serigraph_core::{DType, Scalar};

use super::rewrite::rewrite;
use crate::{BinaryOp, Builder, Graph, GraphError, Op, Primitive, ReduceOp, UnaryOp, Value};

/// Unrolling stops here, far above any real model and well below exhausting memory.
const MAX_NODES: usize = 1 << 19;

/// Expands each softmax, normalisation, attention and loop whose primitive `keep` declines.
///
/// The first three are spelled out in float32 for 16-bit floats, in which sums and squares would
/// overflow and a usual epsilon would vanish.
pub fn expand(graph: &Graph, keep: &dyn Fn(Primitive) -> bool) -> Result<Graph, GraphError> {
    rewrite(graph, |new, node| {
        let operands = new.operands(node);
        Expander { builder: &mut new.builder, keep }.emit(&node.op, &operands)
    })
}

struct Expander<'a> {
    builder: &'a mut Builder,
    keep: &'a dyn Fn(Primitive) -> bool,
}

impl Expander<'_> {
    fn emit(&mut self, op: &Op, x: &[Value]) -> Result<Vec<Value>, GraphError> {
        let op = match op {
            Op::Loop { trips, body } if (self.keep)(Primitive::Loop) => {
                &Op::Loop { trips: *trips, body: expand(body, self.keep)?.into() }
            }
            op => op,
        };
        let kept = (self.keep)(op.primitive());
        let value = match *op {
            Op::Softmax { axis, log } if !kept => self.softmax(x[0], axis, log)?,
            Op::Normalize { axis, epsilon, centered } if !kept => {
                self.normalize(x[0], axis, epsilon.0, centered)?
            }
            Op::Attention { scale, guarded } if !kept => self.attention(x, scale.0, guarded)?,
            Op::Loop { trips, ref body } if !kept => return self.unroll(trips, body, x),
            _ => {
                let first = self.builder.push(op.clone(), x)?;
                return Ok(self.builder.graph().producer(first).results().collect());
            }
        };
        Ok(vec![value])
    }

    fn softmax(&mut self, x: Value, axis: usize, log: bool) -> Result<Value, GraphError> {
        let b = &mut *self.builder;
        let wide = b.widened(x)?;
        let max = b.reduce(ReduceOp::Max, wide, &[axis])?;
        let shifted = b.binary(BinaryOp::Sub, wide, max)?;
        let powers = b.unary(UnaryOp::Exp, shifted)?;
        let sum = b.reduce(ReduceOp::Sum, powers, &[axis])?;
        let shares = if log {
            let log_sum = b.unary(UnaryOp::Log, sum)?;
            b.binary(BinaryOp::Sub, shifted, log_sum)?
        } else {
            b.binary(BinaryOp::Div, powers, sum)?
        };
        b.converted(shares, b.info(x)?.dtype())
    }

    fn normalize(
        &mut self,
        x: Value,
        axis: usize,
        epsilon: f64,
        centered: bool,
    ) -> Result<Value, GraphError> {
        let b = &mut *self.builder;
        let axes: Vec<_> = (axis..b.info(x)?.rank()).collect();
        let mut deviation = b.widened(x)?;
        if centered {
            deviation = b.centered(deviation, &axes)?;
        }
        let squares = b.binary(BinaryOp::Mul, deviation, deviation)?;
        let variance = b.mean(squares, &axes)?;
        let padded = b.with_scalar(BinaryOp::Add, variance, epsilon)?;
        let root = b.unary(UnaryOp::Sqrt, padded)?;
        let normalized = b.binary(BinaryOp::Div, deviation, root)?;
        b.converted(normalized, b.info(x)?.dtype())
    }

    fn attention(
        &mut self,
        operands: &[Value],
        scale: f64,
        guarded: bool,
    ) -> Result<Value, GraphError> {
        let b = &mut *self.builder;
        let x = operands.iter().map(|&x| b.widened(x)).collect::<Result<Vec<_>, _>>()?;
        let keys = b.transpose_matrices(x[1])?;
        let product = b.push(Op::MatMul, &[x[0], keys])?;
        let mut scores = b.with_scalar(BinaryOp::Mul, product, scale)?;
        if let Some(&mask) = x.get(3) {
            scores = b.binary(BinaryOp::Add, scores, mask)?;
        }
        let axis = b.info(scores)?.rank() - 1;
        let mut shares = self.emit(&Op::Softmax { axis, log: false }, &[scores])?[0];
        if guarded {
            let b = &mut *self.builder;
            let is_number = b.binary(BinaryOp::Equal, shares, shares)?;
            let is_nan = b.unary(UnaryOp::Not, is_number)?;
            let zero = b.scalar(b.info(shares)?.dtype(), Scalar::Float(0.0))?;
            shares = b.elementwise(Op::Select, &[is_nan, zero, shares])?;
        }
        let mixed = self.builder.push(Op::MatMul, &[shares, x[2]])?;
        self.builder.converted(mixed, self.builder.info(operands[0])?.dtype())
    }

    fn unroll(
        &mut self,
        trips: usize,
        body: &Graph,
        x: &[Value],
    ) -> Result<Vec<Value>, GraphError> {
        let origin = self.builder.origin().clone();
        let mut state = x.to_vec();
        for trip in 0..trips {
            let to_come = (trips - trip).saturating_mul(body.nodes.len());
            if to_come.saturating_add(self.builder.graph().nodes.len()) > MAX_NODES {
                let node = origin.name.to_string();
                return Err(GraphError::TooManyNodes { node, limit: MAX_NODES });
            }
            self.builder.set_origin(origin.clone());
            let trip = self.builder.scalar(DType::I64, Scalar::Int(trip as i128))?;
            let mut inputs = std::iter::once(trip).chain(state.clone());
            let mut values = Vec::with_capacity(body.value_count());
            for node in &body.nodes {
                if let Op::Input { .. } = node.op {
                    values.extend(inputs.next());
                } else {
                    let operands: Vec<_> = node.inputs.iter().map(|x| values[x.0]).collect();
                    self.builder.set_origin(node.origin.within(&origin));
                    values.extend(self.emit(&node.op, &operands)?);
                }
            }
            for (carried, output) in state.iter_mut().zip(&body.outputs) {
                *carried = values[output.value.0];
            }
        }
        state.truncate(body.outputs.len());
        Ok(state)
    }
}
