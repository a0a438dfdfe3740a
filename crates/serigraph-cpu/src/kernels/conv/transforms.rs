//! The three transforms of Winograd's F(4×4, 3×3), each on whole vectors of channels.
//!
//! A line of six inputs and a filter of three are evaluated, as polynomials, at six points: 0, ∞,
//! ±`A` and ±`B`. Their six products there give four outputs. A square has this on both axes.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, FloatOps, MaskOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::tap_offsets::Input;
use crate::kernels::elementwise::lines::greatest;

/// The side of a square of outputs.
pub(super) const SIDE: usize = 4;

/// The side of the square of inputs that it needs.
pub(super) const REACH: usize = SIDE + 2;

pub(super) const POINTS: usize = REACH * REACH;

/// The points of two opposite rows, whose filters are made together.
pub(super) const PAIR_POINTS: usize = 2 * REACH;

/// With nearly reciprocal points, the worst error is a quarter of that with the usual 1 and 2.
/// Their squares and the products of those are exact.
const A: f32 = 0.6875;
const B: f32 = 1.5;

#[inline(always)]
fn add_times<I: Isa>(isa: I, sum: I::F32, factor: f32, x: I::F32) -> I::F32 {
    isa.f32().mul_add(isa.f32().splat(factor), x, sum)
}

#[inline(always)]
fn input_line<I: Isa>(isa: I, d: [I::F32; REACH]) -> [I::F32; REACH] {
    let (product, sum) = (A * A * B * B, A * A + B * B);
    let (even_a, odd_a) = (add_times(isa, d[4], -B * B, d[2]), add_times(isa, d[3], -B * B, d[1]));
    let (even_b, odd_b) = (add_times(isa, d[4], -A * A, d[2]), add_times(isa, d[3], -A * A, d[1]));
    [
        add_times(isa, add_times(isa, d[4], -sum, d[2]), product, d[0]),
        add_times(isa, add_times(isa, d[5], -sum, d[3]), product, d[1]),
        add_times(isa, even_a, A, odd_a),
        add_times(isa, even_a, -A, odd_a),
        add_times(isa, even_b, B, odd_b),
        add_times(isa, even_b, -B, odd_b),
    ]
}

/// A filter at `point` and at its opposite.
#[inline(always)]
fn filter_pair<I: Isa>(isa: I, g: [I::F32; 3], point: f32) -> [I::F32; 2] {
    let even = add_times(isa, g[0], point * point, g[2]);
    [add_times(isa, even, point, g[1]), add_times(isa, even, -point, g[1])]
}

/// It also makes the interpolation's divisions, which the filters are so spared.
#[inline(always)]
fn output_line<I: Isa>(isa: I, m: [I::F32; REACH]) -> [I::F32; SIDE] {
    /// The weight of the product at `point`, in the output whose number is `power`.
    const fn weight(point: f32, other: f32, power: u32) -> f32 {
        let (point, other) = (point as f64, other as f64);
        let powers = [1.0, point, point * point, point * point * point];
        (powers[power as usize] / (2.0 * powers[2] * (powers[2] - other * other))) as f32
    }
    let ops = isa.f32();
    let (even_a, odd_a) = (ops.add(m[2], m[3]), ops.sub(m[2], m[3]));
    let (even_b, odd_b) = (ops.add(m[4], m[5]), ops.sub(m[4], m[5]));
    let of_b = [
        add_times(isa, ops.mul(m[0], ops.splat(1.0 / (A * A * B * B))), weight(B, A, 0), even_b),
        ops.mul(odd_b, ops.splat(weight(B, A, 1))),
        ops.mul(even_b, ops.splat(weight(B, A, 2))),
        add_times(isa, m[1], weight(B, A, 3), odd_b),
    ];
    [
        add_times(isa, of_b[0], weight(A, B, 0), even_a),
        add_times(isa, of_b[1], weight(A, B, 1), odd_a),
        add_times(isa, of_b[2], weight(A, B, 2), even_a),
        add_times(isa, of_b[3], weight(A, B, 3), odd_a),
    ]
}

/// For the filters' gradient: the transpose of `output_line`, without its divisions.
#[inline(always)]
pub(super) fn slope_line<I: Isa>(isa: I, y: [I::F32; SIDE]) -> [I::F32; REACH] {
    let (even_a, odd_a) = (add_times(isa, y[0], A * A, y[2]), add_times(isa, y[1], A * A, y[3]));
    let (even_b, odd_b) = (add_times(isa, y[0], B * B, y[2]), add_times(isa, y[1], B * B, y[3]));
    [
        y[0],
        y[3],
        add_times(isa, even_a, A, odd_a),
        add_times(isa, even_a, -A, odd_a),
        add_times(isa, even_b, B, odd_b),
        add_times(isa, even_b, -B, odd_b),
    ]
}

/// About the most that each point weighs in a [`tap_line`].
pub(super) const TAP_SHARES: [f32; REACH] = [1.0, 1.0, 0.6, 0.6, 0.25, 0.25];

/// The transpose of a filter's evaluation, with those divisions. Its last tap has the product at ∞.
#[inline(always)]
pub(super) fn tap_line<I: Isa>(isa: I, m: [I::F32; REACH]) -> [I::F32; 3] {
    let [first, middle, last, _] = output_line(isa, m);
    [first, middle, isa.f32().add(last, m[1])]
}

/// Evaluates some channels of one square of the input at every point.
pub(super) struct InputTransform<'a> {
    pub(super) input: Input<'a>,
    pub(super) places: &'a [[usize; REACH]; REACH],
    pub(super) channels: usize,
    /// For each point, the channels, padded to whole vectors.
    pub(super) points: &'a mut [f32],
    pub(super) point_step: usize,
}

impl SimdOp for InputTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let lanes = isa.f32().len();
        let mut square = [[std::ptr::null(); REACH]; REACH];
        for (start, &place) in square.as_flattened_mut().iter_mut().zip(self.places.as_flattened())
        {
            *start = self.input.at(place, self.channels);
        }
        let whole = self.channels / lanes * lanes;
        for channel in (0..whole).step_by(lanes) {
            // SAFETY: `channels` floats start at each, and a whole vector of them is left.
            unsafe { self.vector::<I, false>(isa, &square, channel) };
        }
        if whole < self.channels {
            // SAFETY: as above, with a mask for those that are left.
            unsafe { self.vector::<I, true>(isa, &square, whole) };
        }
    }
}

impl InputTransform<'_> {
    /// # Safety
    ///
    /// Each of `square` must have a vector at `channel`, or if `PARTIAL`, the rest of the channels.
    #[inline(always)]
    unsafe fn vector<I: Isa, const PARTIAL: bool>(
        &mut self,
        isa: I,
        square: &[[*const f32; REACH]; REACH],
        channel: usize,
    ) {
        let ops = isa.f32();
        let mask = ops.first_n_mask(if PARTIAL { self.channels - channel } else { 0 });
        let out = self.points[channel..][..(POINTS - 1) * self.point_step + ops.len()].as_mut_ptr();
        let mut columns = [[ops.zero(); REACH]; REACH];
        for column in 0..REACH {
            let mut line = [ops.zero(); REACH];
            for row in 0..REACH {
                // SAFETY: the caller's promise.
                line[row] = unsafe {
                    let at = square[row][column].add(channel);
                    if PARTIAL { ops.load_ptr_mask(at, mask) } else { ops.load_ptr(at) }
                };
            }
            columns[column] = input_line(isa, line);
        }
        for row in 0..REACH {
            let mut line = [ops.zero(); REACH];
            for column in 0..REACH {
                line[column] = columns[column][row];
            }
            let line = input_line(isa, line);
            for column in 0..REACH {
                let at = (row * REACH + column) * self.point_step;
                // SAFETY: `out` was sliced to hold a vector for the last point.
                unsafe { ops.store_ptr(line[column], out.add(at)) };
            }
        }
    }
}

/// Evaluates `len` filters, a whole number of vectors, at the points of one pair of rows.
pub(super) struct FilterTransform<'a> {
    pub(super) pair: usize,
    pub(super) len: usize,
    pub(super) taps: &'a [f32],
    pub(super) tap_step: usize,
    pub(super) points: &'a mut [f32],
    pub(super) point_step: usize,
}

impl SimdOp for FilterTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        match self.pair {
            0 => self.rows_at(isa, None),
            1 => self.rows_at(isa, Some(A)),
            _ => self.rows_at(isa, Some(B)),
        }
    }
}

impl FilterTransform<'_> {
    /// The rows for `point` and its opposite, or else for 0 and ∞.
    #[inline(always)]
    fn rows_at<I: Isa>(self, isa: I, point: Option<f32>) {
        let ops = isa.f32();
        let taps = self.taps[..8 * self.tap_step + self.len].as_ptr();
        let out = self.points[..(PAIR_POINTS - 1) * self.point_step + self.len].as_mut_ptr();
        for at in (0..self.len / ops.len()).map(|vector| vector * ops.len()) {
            let mut rows = [[ops.zero(); 3]; 2];
            for column in 0..3 {
                let mut g = [ops.zero(); 3];
                for row in 0..3 {
                    // SAFETY: `taps` was sliced to hold `len` floats for the last tap.
                    g[row] =
                        unsafe { ops.load_ptr(taps.add((row * 3 + column) * self.tap_step + at)) };
                }
                [rows[0][column], rows[1][column]] = match point {
                    Some(point) => filter_pair(isa, g, point),
                    None => [g[0], g[2]],
                };
            }
            for row in 0..2 {
                let g = rows[row];
                let (a, b) = (filter_pair(isa, g, A), filter_pair(isa, g, B));
                let line = [g[0], g[2], a[0], a[1], b[0], b[1]];
                for column in 0..REACH {
                    let at = (row * REACH + column) * self.point_step + at;
                    // SAFETY: `out` was sliced to hold `len` floats for the last point.
                    unsafe { ops.store_ptr(line[column], out.add(at)) };
                }
            }
        }
    }
}

/// How many times smaller than the largest of its square an output pixel may be. Every pixel gets
/// the rounding of that largest, even one whose window does not hold what made it large.
const WIDEST_RANGE: f32 = 64.0;

/// Makes a square of outputs from the sums at every point. Tells, for each row, how many of its
/// first pixels can be trusted: none if any output is not finite.
pub(super) struct OutputTransform<'a> {
    /// Whole vectors.
    pub(super) columns: usize,
    pub(super) points: &'a [f32],
    pub(super) point_step: usize,
    /// For each row of the square, its outputs one after another.
    pub(super) rows: &'a mut [f32],
    pub(super) row_step: usize,
}

impl SimdOp for OutputTransform<'_> {
    type Output = [usize; SIDE];

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> [usize; SIDE] {
        let ops = isa.f32();
        let points = self.points[..(POINTS - 1) * self.point_step + self.columns].as_ptr();
        let out = self.rows[..(SIDE - 1) * self.row_step + SIDE * self.columns].as_mut_ptr();
        let (mut total, mut sizes) = (ops.zero(), [[ops.zero(); SIDE]; SIDE]);
        for at in (0..self.columns / ops.len()).map(|vector| vector * ops.len()) {
            let mut columns = [[ops.zero(); SIDE]; REACH];
            for column in 0..REACH {
                let mut line = [ops.zero(); REACH];
                for row in 0..REACH {
                    let at = (row * REACH + column) * self.point_step + at;
                    // SAFETY: `points` was sliced to hold all the columns of the last point.
                    line[row] = unsafe { ops.load_ptr(points.add(at)) };
                }
                columns[column] = output_line(isa, line);
            }
            for row in 0..SIDE {
                let mut line = [ops.zero(); REACH];
                for column in 0..REACH {
                    line[column] = columns[column][row];
                }
                let y = output_line(isa, line);
                total = ops.add(total, ops.add(ops.add(y[0], y[1]), ops.add(y[2], y[3])));
                for column in 0..SIDE {
                    let at = row * self.row_step + column * self.columns + at;
                    // SAFETY: `out` was sliced to hold the whole of the last row.
                    unsafe { ops.store_ptr(y[column], out.add(at)) };
                    sizes[row][column] = ops.max(sizes[row][column], ops.abs(y[column]));
                }
            }
        }
        if ops.sum(total).is_finite() { in_range(isa, &sizes) } else { [0; SIDE] }
    }
}

/// For each row, how many of its first pixels have a size within [`WIDEST_RANGE`] in some lane.
#[inline(always)]
fn in_range<I: Isa>(isa: I, sizes: &[[I::F32; SIDE]; SIDE]) -> [usize; SIDE] {
    let (ops, mut largest, mut counts) = (isa.f32(), isa.f32().zero(), [SIDE; SIDE]);
    for &size in sizes.as_flattened() {
        largest = ops.max(largest, size);
    }
    let least = ops.splat(greatest::<I>(largest) / WIDEST_RANGE);
    for row in 0..SIDE {
        for column in (0..SIDE).rev() {
            if !isa.m32().any(ops.ge(sizes[row][column], least)) {
                counts[row] = column;
            }
        }
    }
    counts
}
