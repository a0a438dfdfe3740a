//! A recurrent layer. Each task takes a few rows of one direction through all the steps, so the
//! threads never wait for each other, and the matrices stay in their caches.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp, SimdUnaryOp};
use rten_vecmath::Sigmoid;
use serde::{Deserialize, Serialize};
use serigraph_graph::Cell;

use super::matmul::panels::PanelShape;
use super::matmul::tile::{TILE_ROWS, Tile, Wide};
use super::scheduler::{Shared, share};
use super::simd::load_or;
use super::{Scheduler, Simd};
use crate::matrix::Matrix;

struct Tanh;

impl SimdUnaryOp<f32> for Tanh {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        super::elementwise::curves::tanh(isa, [x])[0]
    }
}

/// The rows of a task. They share each panel while it is in the first-level cache.
const MOST_ROWS: usize = 4 * TILE_ROWS;

/// The operands have their rows in the order of the steps, and adjacent columns.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Recurrent {
    pub(crate) cell: Cell,
    pub(crate) reversed: Vec<bool>,
    pub(crate) rows: usize,
    pub(crate) x: Matrix,
    /// The buffer of the packed matrices, and the shape of each.
    pub(crate) matrices: usize,
    pub(crate) shape: PanelShape,
    pub(crate) bias: Matrix,
    pub(crate) states: Matrix,
    pub(crate) lens: Option<usize>,
}

/// What a step does to one row, after its products.
#[derive(Clone, Copy)]
enum Phase {
    /// Leaves the state, scaled by a GRU's reset gate, as the second state.
    Reset,
    Update,
}

/// `sums` and `states` have whole vectors for each gate and state, and `x` and `bias` do not.
struct Gates<'a> {
    cell: Cell,
    phase: Phase,
    x: &'a [f32],
    bias: &'a [f32],
    sums: &'a [f32],
    states: &'a mut [f32],
}

impl SimdOp for Gates<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { cell, phase, x, bias, sums, states }, ops) = (self, isa.f32());
        let (hidden, padded) = (x.len() / cell.gates(), states.len() / 2);
        let (first, second) = states.split_at_mut(padded);
        for at in (0..hidden).step_by(ops.len()) {
            // A closure would not be compiled for the instruction set.
            macro_rules! recalled {
                ($gate:expr) => {{
                    let bias = load_or(isa, &bias[$gate * hidden..][at..hidden], 0.0);
                    ops.add(ops.load(&sums[$gate * padded + at..]), bias)
                }};
            }
            macro_rules! gate {
                ($function:ident, $gate:expr, $recalled:expr) => {{
                    let own = load_or(isa, &x[$gate * hidden..][at..hidden], 0.0);
                    $function {}.eval(isa, ops.add($recalled, own))
                }};
                ($function:ident, $gate:expr) => {
                    gate!($function, $gate, recalled!($gate))
                };
            }
            let old = ops.load(&first[at..]);
            let new = match (phase, cell) {
                (Phase::Reset, _) => {
                    ops.store(ops.mul(gate!(Sigmoid, 1), old), &mut second[at..]);
                    continue;
                }
                (_, Cell::Rnn) => gate!(Tanh, 0),
                (_, Cell::Gru { resets_last }) => {
                    let reset = if resets_last { gate!(Sigmoid, 1) } else { ops.one() };
                    let fresh = gate!(Tanh, 2, ops.mul(reset, recalled!(2)));
                    ops.mul_add(gate!(Sigmoid, 0), ops.sub(old, fresh), fresh)
                }
                (_, Cell::Lstm) => {
                    let added = ops.mul(gate!(Sigmoid, 0), gate!(Tanh, 3));
                    let cell = ops.mul_add(gate!(Sigmoid, 2), ops.load(&second[at..]), added);
                    ops.store(cell, &mut second[at..]);
                    ops.mul(gate!(Sigmoid, 1), Tanh.eval(isa, cell))
                }
            };
            ops.store(new, &mut first[at..]);
        }
    }
}

impl Recurrent {
    pub(crate) fn scratch_floats(&self) -> usize {
        self.rows.min(MOST_ROWS) * (self.cell.gates() + 2) * self.shape.padded_columns()
    }

    /// Multiplies a state of each row by `matrix`, into the row's sums for one gate.
    fn multiply(&self, simd: Simd, rows: usize, state: &[f32], matrix: &[f32], sums: &mut [f32]) {
        let (shape, tiles) = (self.shape, rows.div_ceil(TILE_ROWS));
        let (a_stride, c_stride) =
            (2 * shape.padded_columns(), self.cell.gates() * shape.padded_columns());
        let mut panel = 0;
        while panel < shape.count() {
            let (columns, width) = shape.panel(panel);
            let fits =
                |panels: &usize| columns.start + panels * shape.width <= shape.padded_columns();
            let wide = Wide::panels(simd, rows).filter(fits);
            for rows in (0..tiles).map(|tile| share(rows, tiles, tile)) {
                let tile = Tile {
                    rows: rows.len(),
                    columns: width,
                    depth: shape.depth,
                    a: &state[rows.start * a_stride..],
                    a_stride,
                    b: &matrix[shape.span(panel..shape.count())],
                    c: &mut sums[rows.start * c_stride + columns.start..],
                    c_stride,
                    accumulate: false,
                    upcoming: &[],
                };
                if wide.is_some() { simd.run(Wide(tile, width)) } else { simd.run(tile) }
            }
            panel += wide.unwrap_or(1);
        }
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, cell, directions) = (scheduler.simd, self.cell, self.reversed.len());
        let (hidden, padded, gates) = (self.shape.depth, self.shape.padded_columns(), cell.gates());
        let (steps, width) = (self.x.rows.len() / self.rows, gates * hidden);
        let wanted = scheduler.tasks_for(self.x.rows.len() * width).min(scheduler.threads());
        let blocks = self.rows.div_ceil(MOST_ROWS).next_multiple_of(wanted.div_ceil(directions));
        let (blocks, result) =
            (blocks.min(self.rows), Shared::new(bytemuck::cast_slice_mut(result)));
        let lens = self.lens.map(|slot| bytemuck::cast_slice::<_, i32>(reads[slot]));
        scheduler.run(directions * blocks, |task, scratch| {
            let (direction, rows) = (task / blocks, share(self.rows, blocks, task % blocks));
            let put = |step: usize, row: usize, values: Option<&[f32]>| {
                let start = ((step * self.rows + row) * directions + direction) * hidden;
                // SAFETY: tasks differ in their direction or their rows.
                let place: &mut [f32] = unsafe { result.slice(start, hidden) };
                match values {
                    Some(values) => place.copy_from_slice(&values[..hidden]),
                    None => place.fill(0.0),
                }
            };
            let (states, sums) = scratch.split_at_mut(rows.len() * 2 * padded);
            states.fill(0.0);
            for (row, own) in rows.clone().zip(states.chunks_mut(2 * padded)) {
                for (state, own) in own.chunks_mut(padded).enumerate().take(cell.states()) {
                    let given = self.states.row(reads, state * self.rows + row);
                    own[..hidden].copy_from_slice(&given[direction * hidden..][..hidden]);
                }
            }
            let matrices: &[f32] = bytemuck::cast_slice(reads[self.matrices]);
            let matrix = |gate: usize| &matrices[(direction * gates + gate) * self.shape.words()..];
            let bias = &self.bias.row(reads, 0)[direction * width..][..width];
            for count in 0..steps {
                let step = if self.reversed[direction] { steps - 1 - count } else { count };
                let lasts = |row: usize| lens.is_none_or(|lens| (step as i64) < lens[row].into());
                let finish = |phase, sums: &[f32], states: &mut [f32]| {
                    let each = sums.chunks(gates * padded).zip(states.chunks_mut(2 * padded));
                    for (row, (sums, states)) in rows.clone().zip(each).filter(|it| lasts(it.0)) {
                        let x = &self.x.row(reads, step * self.rows + row)[direction * width..]
                            [..width];
                        simd.run(Gates { cell, phase, x, bias, sums, states });
                    }
                };
                let resets_first = cell == Cell::Gru { resets_last: false };
                // Going to and fro, a step starts with the matrices that are still in the cache.
                let goes_back = count % 2 == 1 && !resets_first;
                for gate in (0..gates).map(|gate| if goes_back { gates - 1 - gate } else { gate }) {
                    let is_reset = gate == 2 && resets_first;
                    if is_reset {
                        finish(Phase::Reset, sums, states);
                    }
                    let state = &states[if is_reset { padded } else { 0 }..];
                    self.multiply(
                        simd,
                        rows.len(),
                        state,
                        matrix(gate),
                        &mut sums[gate * padded..],
                    );
                }
                finish(Phase::Update, sums, states);
                for (row, own) in rows.clone().zip(states.chunks(2 * padded)) {
                    put(step, row, lasts(row).then_some(own));
                }
            }
            for (row, own) in rows.zip(states.chunks(2 * padded)) {
                (0..cell.states()).for_each(|it| put(steps + it, row, Some(&own[it * padded..])));
            }
        });
    }
}
