//! A recurrent layer, a step at a time.

use serigraph_core::{DType, Scalar};

use super::{Built, check_room, zeros};
use crate::BinaryOp::{Add, LessOrEqual, Mul, Sub};
use crate::UnaryOp::{Sigmoid, Tanh};
use crate::{Builder, Cell, GraphError, Op, SliceAxis, Value};

/// The fewest nodes that a step takes for each gate.
const NODES_PER_GATE: usize = 6;

/// The matrix and the bias of each gate of one direction.
struct Direction {
    cell: Cell,
    matrices: Vec<Value>,
    biases: Vec<Value>,
}

impl Direction {
    fn recur(&self, b: &mut Builder, gate: usize, state: Value) -> Built {
        let product = b.push(Op::MatMul, &[state, self.matrices[gate]])?;
        b.binary(Add, product, self.biases[gate])
    }

    /// The next states, from the input's share `x` of each gate.
    fn step(&self, b: &mut Builder, x: &[Value], old: &[Value]) -> Result<Vec<Value>, GraphError> {
        let gate = |b: &mut Builder, gate: usize, function| {
            let recalled = self.recur(b, gate, old[0])?;
            let sum = b.binary(Add, recalled, x[gate])?;
            b.unary(function, sum)
        };
        match self.cell {
            Cell::Rnn => Ok(vec![gate(b, 0, Tanh)?]),
            Cell::Gru { resets_last } => {
                let (update, reset) = (gate(b, 0, Sigmoid)?, gate(b, 1, Sigmoid)?);
                let recalled = match resets_last {
                    true => self.recur(b, 2, old[0]).and_then(|all| b.binary(Mul, reset, all)),
                    false => b.binary(Mul, reset, old[0]).and_then(|kept| self.recur(b, 2, kept)),
                }?;
                let fresh = b.binary(Add, recalled, x[2]).and_then(|sum| b.unary(Tanh, sum))?;
                let change =
                    b.binary(Sub, old[0], fresh).and_then(|it| b.binary(Mul, update, it))?;
                Ok(vec![b.binary(Add, fresh, change)?])
            }
            Cell::Lstm => {
                let [input, output, forget] = [0, 1, 2].map(|number| gate(b, number, Sigmoid));
                let added = gate(b, 3, Tanh).and_then(|fresh| b.binary(Mul, input?, fresh))?;
                let cell =
                    b.binary(Mul, forget?, old[1]).and_then(|it| b.binary(Add, it, added))?;
                let shown = b.unary(Tanh, cell)?;
                Ok(vec![b.binary(Mul, output?, shown)?, cell])
            }
        }
    }
}

/// The matrix at `position` of the first axis.
fn matrix(b: &mut Builder, x: Value, position: usize) -> Built {
    let (one, shape) = (b.slice_axis(x, 0, SliceAxis::range(position, 1))?, b.graph().shape(x));
    b.reshape(one, &[shape[1], shape[2]])
}

pub(super) fn layer(b: &mut Builder, x: &[Value], cell: Cell, reversed: &[bool]) -> Built {
    let (shape, hidden) = (b.graph().shape(x[0]), b.graph().shape(x[1])[1]);
    let (steps, rows, gates) = (shape[0], shape[1], cell.gates());
    check_room(b, steps, reversed.len() * gates * NODES_PER_GATE)?;
    let columns = |b: &mut Builder, x: Value, number: usize| {
        b.slice_axis(x, b.graph().info(x).rank() - 1, SliceAxis::range(number * hidden, hidden))
    };
    let lens = x.get(4).map(|&lens| b.reshape(lens, &[rows, 1])).transpose()?;
    let (nothing, mut directions) = (zeros(b, x[0], &[rows, hidden])?, Vec::new());
    for (number, &reverse) in reversed.iter().enumerate() {
        let own = || number * gates..(number + 1) * gates;
        let direction = Direction {
            cell,
            matrices: own().map(|gate| matrix(b, x[1], gate)).collect::<Result<_, _>>()?,
            biases: own().map(|gate| columns(b, x[2], gate)).collect::<Result<_, _>>()?,
        };
        let first = |state| matrix(b, x[3], state).and_then(|all| columns(b, all, number));
        let mut states = (0..cell.states()).map(first).collect::<Result<Vec<_>, _>>()?;
        let mut outputs = vec![nothing; steps];
        for step in (0..steps).map(|step| if reverse { steps - 1 - step } else { step }) {
            let all = matrix(b, x[0], step)?;
            let shares = own().map(|gate| columns(b, all, gate)).collect::<Result<Vec<_>, _>>()?;
            let mut next = direction.step(b, &shares, &states)?;
            outputs[step] = next[0];
            if let Some(lens) = lens {
                let now = b.scalar(DType::I32, Scalar::Int(step as i128))?;
                let ended = b.binary(LessOrEqual, lens, now)?;
                for (new, &old) in
                    next.iter_mut().zip(&states).chain([(&mut outputs[step], &nothing)])
                {
                    *new = b.elementwise(Op::Select, &[ended, old, *new])?;
                }
            }
            states = next;
        }
        let parts = outputs.into_iter().chain(states).map(|it| b.reshape(it, &[1, rows, hidden]));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        directions.push(b.push(Op::Concat { axis: 0 }, &parts)?);
    }
    b.push(Op::Concat { axis: 2 }, &directions)
}
