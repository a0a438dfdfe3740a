//! Recurrent layers, unrolled. The inputs of all the steps go through one matrix product.

use serigraph_core::DType;
use serigraph_graph::Value;

use super::activations::{Activation, OF_RECURRENT_LAYERS};
use super::{Results, Table};
use crate::error::{Refusal, refuse};
use crate::node::Node;
use crate::node::formula::Term;

pub(super) const TABLE: Table =
    &[("GRU", |n| layer(n, &GRU)), ("LSTM", |n| layer(n, &LSTM)), ("RNN", |n| layer(n, &RNN))];

/// A kind of layer.
struct Cell {
    gates: usize,
    activations: &'static [&'static str],
    /// The names of its initial states, which are inputs 5 and on.
    states: &'static [&'static str],
    /// The next states, from each gate's share of the input and the old states.
    step: fn(&mut Node<'_, '_>, &Direction, &[Value], &[Value]) -> Results,
}

const RNN: Cell =
    Cell { gates: 1, activations: &["Tanh"], states: &["initial_h"], step: plain_step };
const GRU: Cell =
    Cell { gates: 3, activations: &["Sigmoid", "Tanh"], states: &["initial_h"], step: gru_step };
const LSTM: Cell = Cell {
    gates: 4,
    activations: &["Sigmoid", "Tanh", "Tanh"],
    states: &["initial_h", "initial_c"],
    step: lstm_step,
};

/// An activation with its `alpha` and `beta`.
type Function = (Activation, Vec<f64>);

/// What the steps of one direction share. Each list of values has an entry for each gate.
struct Direction {
    /// Every step's input, through the input weights of all the gates.
    inputs: Value,
    matrices: Vec<Value>,
    biases: Vec<Value>,
    peepholes: Vec<Value>,
    functions: Vec<Function>,
    clip: Option<f64>,
}

impl Direction {
    fn recur<'s>(&self, gate: usize, state: Term<'s>) -> Term<'s> {
        let product = state.matmul(self.matrices[gate]);
        self.biases.get(gate).map_or(product, |&bias| product + bias)
    }

    fn peep<'s>(&self, gate: usize, sum: Term<'s>, cell: Term<'s>) -> Term<'s> {
        self.peepholes.get(gate).map_or(sum, |&peephole| sum + cell * peephole)
    }

    fn function<'s>(&self, position: usize, x: Term<'s>) -> Term<'s> {
        let (activation, parameters) = &self.functions[position];
        (activation.function)(x, parameters)
    }

    fn gate<'s>(&self, function: usize, x: Term<'s>) -> Term<'s> {
        self.function(function, self.clip.map_or(x, |limit| x.clamp(-limit, limit)))
    }
}

fn plain_step(n: &mut Node<'_, '_>, d: &Direction, x: &[Value], old: &[Value]) -> Results {
    Ok(vec![n.formula([old[0]], |[h]| d.gate(0, d.recur(0, h) + x[0]))?])
}

fn gru_step(n: &mut Node<'_, '_>, d: &Direction, x: &[Value], old: &[Value]) -> Results {
    let resets_last = n.flag("linear_before_reset", false);
    Ok(vec![n.formula([old[0]], |[h]| {
        let [update, reset] = [0, 1].map(|gate| d.gate(0, d.recur(gate, h) + x[gate]));
        let recalled = if resets_last { reset * d.recur(2, h) } else { d.recur(2, reset * h) };
        (1.0 - update) * d.gate(1, recalled + x[2]) + update * h
    })?])
}

fn lstm_step(n: &mut Node<'_, '_>, d: &Direction, x: &[Value], old: &[Value]) -> Results {
    let coupled = n.flag("input_forget", false);
    let states = n.formulas([old[0], old[1]], |[h, c]| {
        let sum = |gate: usize| d.recur(gate, h) + x[gate];
        let gate = |gate: usize, cell| d.gate(0, d.peep(gate, sum(gate), cell));
        let input = gate(0, c);
        let forget = if coupled { 1.0 - input } else { gate(2, c) };
        let cell = forget * c + input * d.gate(1, sum(3));
        [gate(1, cell) * d.function(2, cell), cell]
    })?;
    Ok(states.to_vec())
}

/// The functions of each direction in turn. Those that take an `alpha` or a `beta` use them up in
/// order.
fn functions(n: &Node<'_, '_>, cell: &Cell, directions: usize) -> Result<Vec<Function>, Refusal> {
    let count = cell.activations.len() * directions;
    let names: Vec<&[u8]> = match n.attribute("activations") {
        Some(given) => given.strings.iter().take(count).map(Vec::as_slice).collect(),
        None => cell.activations.iter().cycle().take(count).map(|name| name.as_bytes()).collect(),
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

/// `count` equal parts of the last axis.
fn gates(n: &mut Node<'_, '_>, x: Value, count: usize) -> Results {
    let last = n.rank(x) - 1;
    let len = n.len(x, last) / count;
    (0..count).map(|gate| n.part(x, last, gate * len, len)).collect()
}

/// A layer's sizes, and what all its directions read.
struct Layer<'c> {
    cell: &'c Cell,
    /// The input, as at least float32.
    x: Value,
    /// Which of the input's first two axes counts the steps. The other counts the rows.
    time_axis: usize,
    rows: usize,
    hidden: usize,
    directions: usize,
    /// Each row's number of steps, as a column.
    lens: Option<Value>,
}

impl Layer<'_> {
    /// One direction's part of an input, which has sizes `lens` besides its `axis` of directions.
    fn part(
        &self,
        n: &mut Node<'_, '_>,
        position: usize,
        name: &str,
        axis: usize,
        direction: usize,
        lens: &[usize],
    ) -> Result<Option<Value>, Refusal> {
        let Some(all) = n.optional(position) else { return Ok(None) };
        let shape = [&lens[..axis], &[self.directions], &lens[axis..]].concat();
        let part = n.at(n.expect(name, all, &shape)?, axis, direction)?;
        Ok(Some(n.widened(part)?))
    }

    fn direction(&self, n: &mut Node<'_, '_>, index: usize) -> Result<Direction, Refusal> {
        let Self { cell, hidden, .. } = *self;
        let width = hidden.saturating_mul(cell.gates);
        let matrix = |n: &mut Node<'_, '_>, position, name: &str, depth| match self.part(
            n,
            position,
            name,
            0,
            index,
            &[width, depth],
        )? {
            Some(matrix) => n.permute(matrix, &[1, 0]),
            None => refuse!("its `{name}` is missing"),
        };
        let (w, r) = (matrix(n, 1, "W", n.len(self.x, 2))?, matrix(n, 2, "R", hidden)?);
        let mut direction = Direction {
            inputs: n.formula([self.x], |[x]| x.matmul(w))?,
            matrices: gates(n, r, cell.gates)?,
            biases: Vec::new(),
            peepholes: Vec::new(),
            functions: functions(n, cell, self.directions)?
                .split_off(index * cell.activations.len()),
            clip: n.attribute("clip").map(|clip| clip.f.into()),
        };
        if let Some(biases) = self.part(n, 3, "B", 0, index, &[width.saturating_mul(2)])? {
            let halves = gates(n, biases, 2)?;
            direction.inputs = n.formula([direction.inputs], |[x]| x + halves[0])?;
            direction.biases = gates(n, halves[1], cell.gates)?;
        }
        if let Some(all) = self.part(n, 7, "P", 0, index, &[hidden.saturating_mul(3)])? {
            direction.peepholes = gates(n, all, 3)?;
        }
        Ok(direction)
    }

    /// One direction's output at every step, and then its last states.
    fn unroll(&self, n: &mut Node<'_, '_>, index: usize, reverse: bool) -> Results {
        let Self { cell, x, time_axis, rows, hidden, .. } = *self;
        let (direction, steps) = (self.direction(n, index)?, n.len(x, time_axis));
        let zeros = n.filled(n.dtype(x), 0.0, &[rows, hidden])?;
        let (mut states, mut outputs) = (Vec::new(), Vec::new());
        for (position, name) in (5..).zip(cell.states.iter().copied()) {
            states.push(
                self.part(n, position, name, time_axis, index, &[rows, hidden])?.unwrap_or(zeros),
            );
        }
        for step in (0..steps).map(|step| if reverse { steps - 1 - step } else { step }) {
            n.spend(1)?;
            let input = n.at(direction.inputs, time_axis, step)?;
            let input = gates(n, input, cell.gates)?;
            let mut new = (cell.step)(n, &direction, &input, &states)?;
            let mut output = new[0];
            // A row past its end keeps its states, and gives zeros.
            if let Some(lens) = self.lens {
                let ended = n.formula([lens], |[lens]| lens.cast(DType::I64).le(step as i64))?;
                for (new, &old) in new.iter_mut().zip(&states).chain([(&mut output, &zeros)]) {
                    *new = n.formula([*new, ended], |[new, ended]| new.unless(ended, old))?;
                }
            }
            outputs.push(output);
            states = new;
        }
        // As in ONNX Runtime, a row of no steps ends in zeros, and not in its initial states.
        for state in &mut states {
            *state = match self.lens {
                _ if steps == 0 => zeros,
                Some(lens) => {
                    n.formula([*state, lens], |[state, lens]| state.unless(lens.le(0), 0))?
                }
                None => *state,
            };
        }
        if reverse {
            outputs.reverse();
        }
        let all = match steps {
            0 => n.filled(n.dtype(x), 0.0, &[n.len(x, 0), n.len(x, 1), hidden])?,
            _ => n.stack(&outputs, time_axis)?,
        };
        Ok([vec![all], states].concat())
    }
}

fn layer(n: &mut Node<'_, '_>, cell: &Cell) -> Results {
    let [x, _, r] = n.inputs()?;
    let time_axis = usize::from(n.flag("layout", false));
    let (rows, [_, _, hidden]) = (n.dims::<3>(x)?[1 - time_axis], n.dims(r)?);
    let reversed: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let lens = n.optional(4).map(|lens| n.along(n.expect("sequence_lens", lens, &[rows])?, 0, 2));
    let (lens, directions) = (lens.transpose()?, reversed.len());
    let layer = Layer { cell, x: n.widened(x)?, time_axis, rows, hidden, directions, lens };
    let results = (0..directions).map(|index| layer.unroll(n, index, reversed[index]));
    let results = results.collect::<Result<Vec<_>, _>>()?;
    let join = |output: usize| {
        let parts: Vec<_> = results.iter().map(|results| results[output]).collect();
        let joined = n.stack(&parts, time_axis + usize::from(output == 0))?;
        Ok(n.cast_like(joined, x)?)
    };
    (0..=cell.states.len()).map(join).collect()
}
