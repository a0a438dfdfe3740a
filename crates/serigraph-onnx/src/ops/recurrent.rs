//! Recurrent layers. The inputs of all the steps go through one matrix product, and the steps are
//! one whole form unless the layer has settings that the form lacks.

mod step;

use serigraph_core::DType;
use serigraph_graph::{BinaryOp, Cell, Op, Value};

use self::step::{Direction, Matrix, defaults, functions};
use super::quantization::{Integers, Quantized};
use super::{Results, Table};
use crate::error::Refusal;
use crate::node::Node;

pub(super) const TABLE: Table = &[
    ("GRU", |n| layer(n, Cell::Gru { resets_last: n.flag("linear_before_reset", false) }, false)),
    ("LSTM", |n| layer(n, Cell::Lstm, false)),
    ("RNN", |n| layer(n, Cell::Rnn, false)),
];

/// A backend that has no kernel for the form unrolls it, which is better than a loop up to here.
const MOST_UNROLLED_STEPS: usize = 512;

type Built = Result<Value, Refusal>;

pub(super) fn quantized_lstm(n: &mut Node<'_, '_>) -> Results {
    layer(n, Cell::Lstm, true)
}

/// A layer's sizes, and what its steps start from.
struct Layer {
    cell: Cell,
    reversed: &'static [bool],
    hidden: usize,
    /// `[steps, rows, directions · gates · hidden]`: the input's share of each gate.
    shares: Value,
    /// `[directions, gates · hidden]`: what is added to the products of the state.
    biases: Value,
    /// Each is `[rows, directions · hidden]`.
    states: Vec<Value>,
    /// Each row's number of steps.
    lens: Option<Value>,
}

/// One direction's `[depth, width]` part of the 8-bit matrices at `position`.
fn integers(
    n: &mut Node<'_, '_>,
    position: usize,
    direction: usize,
    shape: [usize; 3],
) -> Result<Matrix, Refusal> {
    let values = n.expect(["W", "R"][position - 1], n.input(position)?, &shape)?;
    let mut of_direction = |position: usize| {
        let all = n.flatten(n.input(position)?)?;
        let all = n.split_axis(all, 0, shape[0])?;
        n.at(all, 0, direction)
    };
    let (scale, zero) = (of_direction(6 + 2 * position)?, Some(of_direction(7 + 2 * position)?));
    let integers = Integers { values: n.at(values, 0, direction)?, zero };
    Ok(Matrix::Integers(Quantized { integers, scale }))
}

/// The float matrices at `position`, as `[depth, directions · width]`.
fn floats(n: &mut Node<'_, '_>, position: usize, [directions, depth, width]: [usize; 3]) -> Built {
    let all =
        n.expect(["W", "R"][position - 1], n.input(position)?, &[directions, width, depth])?;
    let all = n.merge_axes(all, 0)?;
    let all = n.widened(all)?;
    n.permute(all, &[1, 0])
}

impl Layer {
    /// The output of every step, and then the last states, each with the directions side by side.
    fn whole(&self, n: &mut Node<'_, '_>) -> Results {
        let Self { cell, hidden, shares, .. } = *self;
        let (directions, steps) = (self.reversed.len(), n.len(shares, 0));
        let r = n.expect("R", n.input(2)?, &[directions, cell.gates() * hidden, hidden])?;
        let r = n.formula([r], |[r]| {
            r.widened().reshape(&[directions * cell.gates(), hidden, hidden])
        })?;
        let mut operands = vec![
            shares,
            n.transpose_matrices(r)?,
            n.flatten(self.biases)?,
            n.stack(&self.states, 0)?,
        ];
        operands.extend(self.lens);
        let all = n.push(Op::Recurrent { cell, reversed: self.reversed.into() }, &operands)?;
        let outputs = n.part(all, 0, 0, steps);
        [outputs]
            .into_iter()
            .chain((0..cell.states()).map(|state| n.at(all, 0, steps + state)))
            .collect()
    }

    fn direction(
        &self,
        n: &mut Node<'_, '_>,
        number: usize,
        is_quantized: bool,
    ) -> Result<Direction, Refusal> {
        let Self { cell, hidden, .. } = *self;
        let (directions, width) = (self.reversed.len(), cell.gates() * hidden);
        let matrix = match is_quantized {
            true => integers(n, 2, number, [directions, hidden, width])?,
            false => {
                let all = floats(n, 2, [directions, hidden, width])?;
                Matrix::Floats(n.part(all, 1, number * width, width)?)
            }
        };
        let mut peepholes = Vec::new();
        if let Some(all) = n.optional(7) {
            let own = n.at(n.expect("P", all, &[directions, 3 * hidden])?, 0, number)?;
            let own = n.widened(own)?;
            peepholes = step::parts(n, own, 3)?;
        }
        Ok(Direction {
            cell,
            matrix,
            bias: n.at(self.biases, 0, number)?,
            peepholes,
            functions: functions(n, cell, directions)?.split_off(number * defaults(cell).len()),
            clip: n.attribute("clip").map(|clip| clip.f.into()),
            is_coupled: n.flag("input_forget", false),
        })
    }

    /// As [`whole`](Self::whole), by a step that is written out.
    fn stepwise(&self, n: &mut Node<'_, '_>, is_quantized: bool) -> Results {
        let (count, each) = (self.reversed.len(), self.cell.states());
        let (mut directions, mut states, mut scanned) = (Vec::new(), Vec::new(), Vec::new());
        let now = n.positions(DType::I32, n.len(self.shares, 0), 0, 3)?;
        let ended = self.lens.map(|lens| {
            let lens = n.along(lens, 1, 3)?;
            n.formula([lens], |[lens]| lens.le(now))
        });
        let (ended, shares) = (ended.transpose()?, step::parts(n, self.shares, count)?);
        for (number, &reverses) in self.reversed.iter().enumerate() {
            directions.push(self.direction(n, number, is_quantized)?);
            for &state in &self.states {
                states.push(n.part(state, 1, number * self.hidden, self.hidden)?);
            }
            for x in [shares[number]].into_iter().chain(ended) {
                scanned.push(n.reverse_if(reverses, x, 0)?);
            }
        }
        let results = n.steps(&states, &scanned, |n, operands| {
            let (old, now) = operands.split_at(count * each);
            let (mut states, mut outputs) = (Vec::new(), Vec::new());
            for ((direction, old), now) in
                directions.iter().zip(old.chunks(each)).zip(now.chunks(now.len() / count))
            {
                let mut new = direction.step(n, now[0], old)?;
                let mut output = new[0];
                // A row past its end keeps its states, and gives zeros.
                if let Some(&ended) = now.get(1) {
                    output =
                        n.formula([output, ended], |[output, ended]| output.unless(ended, 0))?;
                    for (new, &old) in new.iter_mut().zip(old) {
                        *new = n.formula([*new, ended], |[new, ended]| new.unless(ended, old))?;
                    }
                }
                states.extend(new);
                outputs.push(output);
            }
            Ok([states, outputs].concat())
        })?;
        let (states, outputs) = results.split_at(count * each);
        let outputs =
            outputs.iter().zip(self.reversed).map(|(&y, &reverses)| n.reverse_if(reverses, y, 0));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let mut results = vec![n.join(&outputs, 2)?];
        for state in 0..each {
            results
                .push(n.join(&Vec::from_iter(states[state..].iter().copied().step_by(each)), 1)?);
        }
        Ok(results)
    }
}

fn layer(n: &mut Node<'_, '_>, cell: Cell, is_quantized: bool) -> Results {
    let [given, _, r] = n.inputs()?;
    let by_row = n.flag("layout", false);
    let (hidden, depth) =
        (n.dims::<3>(r)?[if is_quantized { 1 } else { 2 }], n.dims::<3>(given)?[2]);
    let reversed: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let (directions, width, x) =
        (reversed.len(), hidden.saturating_mul(cell.gates()), n.widened(given)?);
    let (dtype, shape) = (n.dtype(x), [directions, depth, width]);
    let mut shares = match is_quantized {
        true => {
            let each = (0..directions).map(|number| integers(n, 1, number, shape)?.times(n, x));
            let each = each.collect::<Result<Vec<_>, _>>()?;
            n.join(&each, 2)?
        }
        false => Matrix::Floats(floats(n, 1, shape)?).times(n, x)?,
    };
    let mut biases = n.filled(dtype, 0.0, &[directions, width])?;
    if let Some(all) = n.optional(3) {
        let all = n.expect("B", all, &[directions, width.saturating_mul(2)])?;
        let all = n.widened(all)?;
        let halves = step::parts(n, all, 2)?;
        let own = n.flatten(halves[0])?;
        (shares, biases) = (n.binary(BinaryOp::Add, shares, own)?, halves[1]);
    }
    let shares = n.move_axis(shares, usize::from(by_row), 0)?;
    let (steps, rows, mut states) = (n.len(shares, 0), n.len(shares, 1), Vec::new());
    // Where a state has its axis of directions.
    let axis = usize::from(by_row);
    for (position, name) in (5..).zip(["initial_h", "initial_c"]).take(cell.states()) {
        let shape = if by_row { [rows, directions, hidden] } else { [directions, rows, hidden] };
        let state = n.optional(position).map_or_else(|| n.filled(dtype, 0.0, &shape), Ok)?;
        let state = n.move_axis(n.expect(name, state, &shape)?, axis, 1)?;
        states.push(
            n.formula([state], |[state]| state.widened().reshape(&[rows, directions * hidden]))?,
        );
    }
    let lens = n.optional(4).map(|lens| n.expect("sequence_lens", lens, &[rows])).transpose()?;
    let lens = lens.map(|lens| n.cast(lens, DType::I32)).transpose()?;
    let layer = Layer { cell, reversed, hidden, shares, biases, states, lens };

    let names =
        n.attribute("activations").iter().flat_map(|given| &given.strings).collect::<Vec<_>>();
    let usual = defaults(cell).iter().cycle().take(defaults(cell).len() * directions);
    let has_defaults = names.is_empty()
        || names.len() >= usual.clone().count()
            && usual.zip(names).all(|(usual, name)| usual.as_bytes().eq_ignore_ascii_case(name));
    let is_plain = has_defaults
        && n.optional(7).is_none()
        && n.attribute("clip").is_none()
        && !n.flag("input_forget", false);
    let is_whole = is_plain
        && !is_quantized
        && dtype == DType::F32
        && steps > 0
        && hidden > 0
        && (n.keeps_recurrent_layers() || steps <= MOST_UNROLLED_STEPS);
    let mut results = if is_whole { layer.whole(n) } else { layer.stepwise(n, is_quantized) }?;

    for (position, result) in results.iter_mut().enumerate() {
        // As in ONNX Runtime, a row of no steps ends in zeros, and not in its initial states.
        if position > 0 && steps == 0 {
            *result = n.filled(dtype, 0.0, &n.shape(*result))?;
        } else if let Some(lens) = lens.filter(|_| position > 0) {
            *result = n.formula([*result, lens], |[state, lens]| {
                state.unless(lens.reshape(&[rows, 1]).le(0), 0)
            })?;
        }
        let last = n.rank(*result) - 1;
        let apart = n.regroup(*result, last..last + 1, &[directions, hidden])?;
        let arranged = match (position, by_row) {
            (0, false) => n.move_axis(apart, 2, 1),
            (0, true) => n.move_axis(apart, 0, 1),
            _ => n.move_axis(apart, 1, axis),
        }?;
        *result = n.cast_like(arranged, given)?;
    }
    Ok(results)
}
