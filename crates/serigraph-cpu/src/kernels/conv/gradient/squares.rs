//! The gradient of 3×3 filters by the transpose of Winograd's F(4×4, 3×3).
//!
//! Each square of slopes and its inputs are evaluated at the 36 [points](super::super::transforms).
//! Their products there are summed over all the squares, and only then turned into taps.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::outer::Outer;
use super::{BAND, FilterGradient, Task};
use crate::kernels::Simd;
use crate::kernels::conv::carve;
use crate::kernels::conv::tap_offsets::{Input, OUTSIDE};
use crate::kernels::conv::transforms::{
    InputTransform, POINTS, REACH, SIDE, TAP_SHARES, slope_line, tap_line,
};
use crate::kernels::conv::winograd::{GAP, Grid, SQUARE_COST};
use crate::kernels::simd::load_or;

/// The channels of a task.
pub(super) const BLOCK_CHANNELS: usize = 64;

/// The squares that are multiplied at a time.
const CHUNK: usize = 32;

/// The distance from point to point in the transformed inputs and slopes.
const STEP: usize = CHUNK * BAND + GAP;

pub(super) struct Squares<'a> {
    gradient: &'a FilterGradient,
    grid: Grid<'a>,
}

impl<'a> Squares<'a> {
    pub(super) fn new(gradient: &'a FilterGradient) -> Option<Self> {
        let grid = Grid::new(&gradient.sliding).filter(|_| gradient.groups == 1)?;
        Some(Self { gradient, grid })
    }

    pub(super) fn cost(&self, simd: Simd) -> f64 {
        let (channels, filters) = (self.gradient.channels(), self.gradient.filters());
        let [inputs, outputs] = [channels, filters].map(|len| len.div_ceil(simd.lanes()));
        let products = (channels * outputs) as f64;
        let transforms =
            inputs * filters.div_ceil(BAND) + outputs * channels.div_ceil(BLOCK_CHANNELS);
        let each = 1.2 * POINTS as f64 * products + SQUARE_COST * transforms as f64;
        self.grid.squares() as f64 * each + SQUARE_COST * products
    }

    pub(super) fn is_faster(&self, simd: Simd) -> bool {
        self.cost(simd) < 0.8 * self.gradient.direct_cost(simd)
    }

    /// The zeros, the transformed inputs and slopes of a chunk, and the sums at each point.
    fn scratch_parts(&self) -> [usize; 4] {
        let sums = BLOCK_CHANNELS.min(self.gradient.channels()) * BAND;
        [BAND.max(BLOCK_CHANNELS), POINTS * STEP, POINTS * STEP, POINTS * (sums + GAP)]
    }

    pub(super) fn scratch_floats(&self) -> usize {
        self.scratch_parts().into_iter().sum()
    }

    /// A row of whole vectors for each channel of each tap, and whether all are finite.
    pub(super) fn sum<'s>(&self, task: &Task<'_>, scratch: &'s mut [f32]) -> (&'s [f32], bool) {
        let (simd, channels, filters) = (task.simd, task.channels.len(), task.filters.len());
        let [zeros, inputs, slopes, sums] = carve(scratch, self.scratch_parts());
        let (a_step, width) = (simd.padded(channels), simd.padded(filters));
        let sum_step = channels * width + GAP;
        let sums = &mut sums[..POINTS * sum_step];
        zeros.fill(0.0);
        sums.fill(0.0);
        for first in (0..self.grid.squares()).step_by(CHUNK) {
            let depth = CHUNK.min(self.grid.squares() - first);
            for number in 0..depth {
                simd.run(InputTransform {
                    input: Input { values: task.input, zeros },
                    places: &self.grid.inputs(first + number),
                    channels,
                    points: &mut inputs[number * a_step..],
                    point_step: STEP,
                });
                simd.run(SlopeTransform {
                    slopes: Input { values: task.slopes, zeros },
                    places: self.slope_places(first + number),
                    filters,
                    points: &mut slopes[number * width..],
                });
            }
            for (point, sums) in sums.chunks_exact_mut(sum_step).enumerate() {
                let (a, b) = (&inputs[point * STEP..], &slopes[point * STEP..]);
                simd.run(Outer { depth, rows: channels, a, a_step, width, b, sums });
            }
        }
        let taps = &mut inputs[..9 * channels * width];
        let are_finite = simd.run(TapTransform { points: sums, point_step: sum_step, taps });
        (taps, are_finite)
    }

    fn slope_places(&self, square: usize) -> [[usize; SIDE]; SIDE] {
        let mut places = [[OUTSIDE; SIDE]; SIDE];
        for (places, rows) in places.iter_mut().zip(self.grid.outputs(square)) {
            for (place, row) in places.iter_mut().zip(rows) {
                *place = self.gradient.slopes.at(row, 0);
            }
        }
        places
    }
}

/// Evaluates some filters' slopes in one square at every point.
struct SlopeTransform<'a> {
    slopes: Input<'a>,
    places: [[usize; SIDE]; SIDE],
    filters: usize,
    points: &'a mut [f32],
}

impl SimdOp for SlopeTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let mut square = [[std::ptr::null(); SIDE]; SIDE];
        for (start, &place) in square.as_flattened_mut().iter_mut().zip(self.places.as_flattened())
        {
            *start = self.slopes.at(place, self.filters);
        }
        for first in (0..self.filters).step_by(ops.len()) {
            let out = &mut self.points[first..][..(POINTS - 1) * STEP + ops.len()];
            let mut columns = [[ops.zero(); REACH]; SIDE];
            for column in 0..SIDE {
                let mut line = [ops.zero(); SIDE];
                for row in 0..SIDE {
                    // SAFETY: `filters` floats start at each.
                    let left = unsafe {
                        std::slice::from_raw_parts(
                            square[row][column].add(first),
                            self.filters - first,
                        )
                    };
                    line[row] = load_or(isa, left, 0.0);
                }
                columns[column] = slope_line(isa, line);
            }
            for row in 0..REACH {
                let mut line = [ops.zero(); SIDE];
                for column in 0..SIDE {
                    line[column] = columns[column][row];
                }
                let line = slope_line(isa, line);
                for column in 0..REACH {
                    ops.store(line[column], &mut out[(row * REACH + column) * STEP..]);
                }
            }
        }
    }
}

/// Makes the nine taps from the sums at every point. Tells whether all of them are finite.
///
/// A tap that is below the rounding of those sums becomes zero. After a ReLU many truly are, and Adam
/// would make a whole step of their noise.
struct TapTransform<'a> {
    points: &'a [f32],
    point_step: usize,
    taps: &'a mut [f32],
}

impl SimdOp for TapTransform<'_> {
    type Output = bool;

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> bool {
        let (ops, tap_step) = (isa.f32(), self.taps.len() / 9);
        let mut total = ops.zero();
        for at in (0..tap_step).step_by(ops.len()) {
            let (mut columns, mut noise) = ([[ops.zero(); 3]; REACH], ops.zero());
            for column in 0..REACH {
                let mut line = [ops.zero(); REACH];
                for row in 0..REACH {
                    line[row] =
                        ops.load(&self.points[(row * REACH + column) * self.point_step + at..]);
                    let share = ops.splat(f32::EPSILON * TAP_SHARES[row] * TAP_SHARES[column]);
                    noise = ops.mul_add(ops.abs(line[row]), share, noise);
                }
                columns[column] = tap_line(isa, line);
            }
            let noise = ops.select(noise, ops.zero(), ops.lt(noise, ops.splat(f32::INFINITY)));
            for row in 0..3 {
                let mut line = [ops.zero(); REACH];
                for column in 0..REACH {
                    line[column] = columns[column][row];
                }
                let taps = tap_line(isa, line);
                for column in 0..3 {
                    let tap =
                        ops.select(ops.zero(), taps[column], ops.lt(ops.abs(taps[column]), noise));
                    total = ops.add(total, tap);
                    ops.store(tap, &mut self.taps[(row * 3 + column) * tap_step + at..]);
                }
            }
        }
        ops.sum(total).is_finite()
    }
}
