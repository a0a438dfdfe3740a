//! One step of a recurrent layer, with all the settings that ONNX has for it.

use serigraph_graph::{BinaryOp, Cell, Value};

use super::Built;
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::Term;
use crate::ops::Results;
use crate::ops::activations::{Activation, OF_RECURRENT_LAYERS};
use crate::ops::quantization::Quantized;

/// An activation with its `alpha` and `beta`.
type Function = (Activation, Vec<f64>);

#[derive(Clone, Copy)]
pub(super) enum Matrix {
    Floats(Value),
    /// What it multiplies is quantised over its own range.
    Integers(Quantized),
}

impl Matrix {
    pub(super) fn times(self, n: &mut Node<'_, '_>, x: Value) -> Built {
        match self {
            Self::Floats(matrix) => n.formula([x], |[x]| x.matmul(matrix)),
            Self::Integers(matrix) => Quantized::dynamic(n, x)?.times(n, matrix),
        }
    }
}

/// What the steps of one direction share.
pub(super) struct Direction {
    pub(super) cell: Cell,
    /// Of all the gates, side by side.
    pub(super) matrix: Matrix,
    pub(super) bias: Value,
    pub(super) peepholes: Vec<Value>,
    pub(super) functions: Vec<Function>,
    pub(super) clip: Option<f64>,
    pub(super) is_coupled: bool,
}

/// `count` equal parts of the last axis.
pub(super) fn parts(n: &mut Node<'_, '_>, x: Value, count: usize) -> Results {
    let last = n.rank(x) - 1;
    let len = n.len(x, last) / count;
    (0..count).map(|part| n.part(x, last, part * len, len)).collect()
}

impl Direction {
    /// Each gate's share of `state`.
    fn recall(&self, n: &mut Node<'_, '_>, state: Value) -> Results {
        let product = self.matrix.times(n, state)?;
        let all = n.binary(BinaryOp::Add, product, self.bias)?;
        parts(n, all, self.cell.gates())
    }

    fn function<'s>(&self, position: usize, x: Term<'s>) -> Term<'s> {
        let (activation, parameters) = &self.functions[position];
        (activation.function)(x, parameters)
    }

    fn gate<'s>(&self, function: usize, x: Term<'s>) -> Term<'s> {
        self.function(function, self.clip.map_or(x, |limit| x.clamp(-limit, limit)))
    }

    /// The next states, from the input's `shares` of the gates.
    pub(super) fn step(&self, n: &mut Node<'_, '_>, shares: Value, old: &[Value]) -> Results {
        let (x, r) = (parts(n, shares, self.cell.gates())?, self.recall(n, old[0])?);
        Ok(match self.cell {
            Cell::Rnn => vec![n.formula([r[0]], |[r]| self.gate(0, r + x[0]))?],
            Cell::Gru { resets_last } => {
                let [update, reset] = n.formulas([r[0], r[1]], |r| {
                    [0, 1].map(|gate| self.gate(0, r[gate] + x[gate]))
                })?;
                let reset =
                    n.binary(BinaryOp::Mul, reset, if resets_last { r[2] } else { old[0] })?;
                let recalled = if resets_last { reset } else { self.recall(n, reset)?[2] };
                vec![n.formula([update, recalled], |[update, recalled]| {
                    (1.0 - update) * self.gate(1, recalled + x[2]) + update * old[0]
                })?]
            }
            Cell::Lstm => {
                Vec::from(n.formulas([r[0], r[1], r[2], r[3], old[1]], |[r @ .., c]| {
                    let gate = |gate: usize, cell| {
                        let sum = r[gate] + x[gate];
                        self.gate(
                            0,
                            self.peepholes.get(gate).map_or(sum, |&peephole| {
                                sum + Term::binary(cell, BinaryOp::Mul, peephole)
                            }),
                        )
                    };
                    let input = gate(0, c);
                    let forget = if self.is_coupled { 1.0 - input } else { gate(2, c) };
                    let cell = forget * c + input * self.gate(1, r[3] + x[3]);
                    [gate(1, cell) * self.function(2, cell), cell]
                })?)
            }
        })
    }
}

/// The activations that a layer has unless it names its own.
pub(super) fn defaults(cell: Cell) -> &'static [&'static str] {
    match cell {
        Cell::Rnn => &["Tanh"],
        Cell::Gru { .. } => &["Sigmoid", "Tanh"],
        Cell::Lstm => &["Sigmoid", "Tanh", "Tanh"],
    }
}

/// The functions of each direction in turn. Those that take an `alpha` or a `beta` use them up in
/// order.
pub(super) fn functions(
    n: &Node<'_, '_>,
    cell: Cell,
    directions: usize,
) -> Result<Vec<Function>, Refusal> {
    let count = defaults(cell).len() * directions;
    let names: Vec<&[u8]> = match n.attribute("activations") {
        Some(given) => given.strings.iter().take(count).map(Vec::as_slice).collect(),
        None => defaults(cell).iter().cycle().take(count).map(|name| name.as_bytes()).collect(),
    };
    if names.len() != count {
        refuse!("it needs {count} `activations`");
    }
    let mut parameters = ["activation_alpha", "activation_beta"]
        .map(|name| n.attribute(name).map_or(&[][..], |given| &given.floats).iter());
    let function = |name: &[u8]| {
        let mut known = OF_RECURRENT_LAYERS.iter();
        let Some(&(_, activation)) = known.find(|row| row.0.as_bytes().eq_ignore_ascii_case(name))
        else {
            refuse!("`{}` is not an activation of recurrent layers", String::from_utf8_lossy(name));
        };
        let given = activation.defaults.iter().zip(&mut parameters);
        Ok((
            activation,
            given.map(|(default, all)| f64::from(*all.next().unwrap_or(default))).collect(),
        ))
    };
    names.into_iter().map(function).collect()
}
