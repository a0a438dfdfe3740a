//! The chain that ends a quantised layer, as a loop of its own. It has so little arithmetic that
//! decoding its instructions would take longer.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::hint::black_box;

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;

use super::convert::{load_bytes, store_bytes, store_four};
use super::instruction::{Action, Instruction, Source};
use super::strip::{Place, TAME, at_least, quotient};
use crate::kernels::simd::{load_or, store_up_to};
use crate::matrix::Matrix;

/// What is the same for every row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Setting {
    Number(f32),
    /// One of the chain's operands.
    Row(u16),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Requantize {
    /// The bytes that it dequantises, in place of what is fed.
    bytes: Option<Instruction>,
    /// What is fed is multiplied by the first, added to the second, and multiplied by the third.
    affine: [Option<Setting>; 3],
    /// It multiplies the third, in place of the first grid's division.
    inverse: f32,
    /// A first grid to round to, and what its steps are multiplied by.
    own: Option<(Grid, f32)>,
    /// The bytes that it then adds.
    residual: Option<Instruction>,
    grid: Grid,
    /// The result is the level times `factor`, plus `zero`. It is stored as a byte or a float.
    factor: f32,
    zero: f32,
}

/// Brings a value to steps of a grid, less its zero point, that are yet to be rounded.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Grid {
    /// The values of its lowest level and its highest.
    bounds: [f32; 2],
    /// Its scale and the inverse, unless those are 1.
    divisor: Option<[f32; 2]>,
    /// The level of a NaN, unless that is the lowest.
    nan: Option<f32>,
}

impl Grid {
    /// That of an [`Action::Quantize`], whose operand is first brought `within` these bounds.
    fn of(step: &Instruction, within: [f32; 2]) -> Option<Self> {
        let [by, zero, low, _] = step.numbers;
        if step.action != Action::Quantize || !TAME.contains(&by) || zero.is_nan() {
            return None;
        }
        // Rounding keeps order, so bounds before it become bounds after it.
        let levels =
            within.map(|x| (x / by).round_ties_even().clamp(low - zero, low + 255.0 - zero));
        Some(Self {
            bounds: levels.map(|level| level * by),
            divisor: (by != 1.0).then_some([by, by.recip()]),
            nan: Some(-zero).filter(|&nan| nan != levels[0]),
        })
    }
}

const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

impl Requantize {
    /// If `code` has this form. It then gives the very bits that the instructions do.
    pub(super) fn of(
        code: &[Instruction],
        loads: &[(Matrix, DType)],
        dtype: DType,
    ) -> Option<Self> {
        // A depthwise layer takes its input as floats, less their zero point.
        let (code, offset) = match code {
            [rest @ .., last] if (last.action, last.source) == (Action::Sub, Source::Number) => {
                (rest, last.numbers[0])
            }
            _ => (code, 0.0),
        };
        let [first, middle @ .., last] = code else { return None };
        let is_stored = matches!(dtype, DType::U8 | DType::I8 | DType::F32);
        let is_bytes =
            |load: &Instruction| matches!(load.source, Source::Unsigned | Source::Signed);
        let bytes = Some(*first).filter(is_bytes);
        if bytes.is_none() && (first.source, first.index) != (Source::Floats, 0) || !is_stored {
            return None;
        }
        let [_, own_zero, _, factor] = last.numbers;
        let [factor, zero] = match factor {
            0.0 if offset.fract() == 0.0 && offset.abs() < 256.0 => [1.0, own_zero - offset],
            _ if offset == 0.0 && dtype == DType::F32 => [factor, 0.0],
            _ => return None,
        };
        let (mut middle, grid) = match middle {
            [
                rest @ ..,
                Instruction { action: Action::Clamp, numbers: [floor, ceiling, ..], .. },
            ] => (rest, Grid::of(last, [*floor, *ceiling])?),
            _ => (middle, Grid::of(last, UNBOUNDED)?),
        };
        let is_row = |index: u16| {
            let load = usize::from(index).checked_sub(1).map(|at| &loads[at].0);
            load.is_some_and(|load| {
                load.rows.dims().iter().all(|dim| dim.len == 1 || dim.stride == 0)
            })
        };
        let affine = [Action::Mul, Action::Add, Action::Mul].map(|by| {
            let setting =
                middle.first().filter(|step| step.action == by).and_then(|step| {
                    match step.source {
                        Source::Number => Some(Setting::Number(step.numbers[0])),
                        Source::Floats if is_row(step.index) => Some(Setting::Row(step.index)),
                        _ => None,
                    }
                });
            middle = &middle[usize::from(setting.is_some())..];
            setting
        });
        let (own, middle) = match middle {
            [own, rest @ ..] if own.action == Action::Quantize && own.numbers[3] != 0.0 => {
                (Some((Grid::of(own, UNBOUNDED)?, own.numbers[3])), rest)
            }
            _ => (None, middle),
        };
        let residual = match middle {
            [] => None,
            [load] if load.action == Action::Add && is_bytes(load) => Some(*load),
            _ => return None,
        };
        Some(Self { bytes, affine, inverse: 1.0, own, residual, grid, factor, zero })
    }

    /// For sums of integers, which are never NaN. Where the operands that scale them are all
    /// `stored`, one for each column, the division joins those scales.
    pub(super) fn of_integers(mut self, is_stored: impl Fn(u16) -> bool) -> Self {
        let row =
            |setting| if let Some(Setting::Row(index)) = setting { Some(index) } else { None };
        let [first, _, last] = self.affine.map(row);
        let is_rounded_first = self.own.is_some() || self.residual.is_none();
        let joins = is_rounded_first
            && first.or(last).is_some()
            && self.affine.into_iter().filter_map(row).all(is_stored);
        self.grid.nan = None;
        let grid = self.own.as_mut().map_or(&mut self.grid, |own| &mut own.0);
        grid.nan = None;
        if let Some([by, inverse]) = grid.divisor.take_if(|_| joins) {
            (grid.bounds, self.inverse) =
                (grid.bounds.map(|x| (x / by).round_ties_even()), inverse);
            self.affine[2] = self.affine[2].or(Some(Setting::Number(1.0)));
        }
        self
    }

    /// The loop over `extent`.
    ///
    /// # Safety
    ///
    /// As for [`Strips::new`](super::strip::Strips::new).
    #[inline]
    pub(super) unsafe fn over<'a>(
        &'a self,
        places: &'a [Place],
        out: Place,
        extent: [usize; 2],
    ) -> impl SimdOp<Output = ()> {
        Rows { form: self, places, out, extent }
    }
}

struct Rows<'a> {
    form: &'a Requantize,
    places: &'a [Place],
    out: Place,
    extent: [usize; 2],
}

impl SimdOp for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (lanes, columns, mut left) = (isa.f32().len(), self.extent[1], 0);
        while left + 4 * lanes <= columns {
            self.down::<I, 4>(isa, left, lanes);
            left += 4 * lanes;
        }
        if left + 2 * lanes <= columns {
            self.down::<I, 2>(isa, left, lanes);
            left += 2 * lanes;
        }
        if left + lanes <= columns {
            self.down::<I, 1>(isa, left, lanes);
            left += lanes;
        }
        if left < columns {
            self.down::<I, 1>(isa, left, columns - left);
        }
    }
}

impl Rows<'_> {
    /// `N` vectors of `len` bytes each, as `load` reads them.
    #[inline(always)]
    fn dequantized<I: Isa, const N: usize>(
        &self,
        isa: I,
        load: &Instruction,
        [row, left]: [usize; 2],
        len: usize,
    ) -> [I::F32; N] {
        let (ops, place) = (isa.f32(), &self.places[usize::from(load.index)]);
        let (mut x, mut spare) = ([ops.zero(); N], [0; 16]);
        let mut start = place.start.wrapping_offset(row as isize * place.down).wrapping_add(left);
        // SAFETY: the place holds the extent, and `spare` the widest vector.
        unsafe {
            if len < ops.len() {
                start.copy_to(spare.as_mut_ptr(), len);
                start = spare.as_mut_ptr();
            }
            if load.source == Source::Signed {
                for at in 0..N {
                    x[at] = load_bytes::<I, true>(isa, start.add(at * ops.len()));
                }
            } else {
                for at in 0..N {
                    x[at] = load_bytes::<I, false>(isa, start.add(at * ops.len()));
                }
            }
        }
        let [zero, step, ..] = load.numbers;
        for at in 0..N {
            x[at] = ops.mul(ops.sub(x[at], ops.splat(zero)), ops.splat(step));
        }
        x
    }

    /// `N` vectors of `len` columns each from column `left` on, in every row. Each part that is
    /// there is done for all of them, so that they share the test for it.
    #[inline(always)]
    fn down<I: Isa, const N: usize>(&self, isa: I, left: usize, len: usize) {
        let (ops, form, out) = (isa.f32(), self.form, self.out);
        let (lanes, fed) = (ops.len(), self.places[0]);
        macro_rules! each {
            ($x:ident[$at:ident] = $value:expr) => {
                for $at in 0..N {
                    $x[$at] = $value;
                }
            };
        }
        macro_rules! floats {
            ($start:expr) => {{
                let (start, mut x) = ($start.cast::<f32>().wrapping_add(left), [ops.zero(); N]);
                for at in 0..N {
                    // SAFETY: each place holds the extent.
                    let own = unsafe { std::slice::from_raw_parts(start.add(at * lanes), len) };
                    x[at] = load_or(isa, own, 0.0);
                }
                x
            }};
        }
        let mut affine = [[ops.zero(); N]; 3];
        for part in 0..3 {
            match form.affine[part] {
                Some(Setting::Number(number)) => affine[part] = [ops.splat(number); N],
                Some(Setting::Row(index)) => {
                    affine[part] = floats!(self.places[usize::from(index)].start)
                }
                None => {}
            }
        }
        let [first, bias, mut last] = affine;
        each!(last[at] = ops.mul(last[at], ops.splat(form.inverse)));
        let has = [form.affine[0].is_some(), form.affine[1].is_some(), form.affine[2].is_some()];
        for row in 0..self.extent[0] as isize {
            let mut x = match &form.bytes {
                Some(load) => self.dequantized::<I, N>(isa, load, [row as usize, left], len),
                None => floats!(fed.start.wrapping_offset(row * fed.down)),
            };
            if has[0] {
                each!(x[at] = ops.mul(x[at], first[at]));
            }
            if has[1] {
                each!(x[at] = ops.add(x[at], bias[at]));
            }
            if has[2] {
                each!(x[at] = ops.mul(x[at], last[at]));
            }
            if let Some((grid, factor)) = &form.own {
                x = grid.steps(isa, x);
                each!(x[at] = ops.mul(ops.round_ties_even(x[at]), ops.splat(*factor)));
            }
            if let Some(load) = &form.residual {
                let y = self.dequantized::<I, N>(isa, load, [row as usize, left], len);
                each!(x[at] = ops.add(x[at], y[at]));
            }
            x = form.grid.steps(isa, x);
            let (line, zero) = (out.start.wrapping_offset(row * out.down), ops.splat(form.zero));
            // SAFETY: the result's place holds the extent, and nothing else uses it.
            unsafe {
                if out.dtype == DType::F32 {
                    for at in 0..N {
                        let y =
                            ops.mul_add(ops.round_ties_even(x[at]), ops.splat(form.factor), zero);
                        let start = line.cast::<f32>().add(left + at * lanes);
                        store_up_to(isa, y, std::slice::from_raw_parts_mut(start, len));
                    }
                    continue;
                }
                let (mut words, zero) = ([ops.to_int_trunc(zero); N], ops.to_int_trunc(zero));
                each!(words[at] = isa.i32().add(ops.to_int_round(x[at]), zero));
                if let Some(&four) = words.first_chunk() {
                    store_four(isa, four, out.dtype == DType::I8, line.add(left));
                } else if len == lanes {
                    for at in 0..N {
                        store_bytes(isa, words[at], line.add(left + at * lanes));
                    }
                } else {
                    let mut spare = [0; 16];
                    store_bytes(isa, words[0], spare.as_mut_ptr());
                    line.add(left).copy_from(spare.as_ptr(), len);
                }
            }
        }
    }
}

impl Grid {
    #[inline(always)]
    fn steps<I: Isa, const N: usize>(&self, isa: I, x: [I::F32; N]) -> [I::F32; N] {
        let (ops, mut steps) = (isa.f32(), x);
        for at in 0..N {
            steps[at] =
                ops.min(at_least(isa, x[at], ops.splat(self.bounds[0])), ops.splat(self.bounds[1]));
        }
        if let Some([by, inverse]) = &self.divisor {
            for at in 0..N {
                steps[at] = quotient(isa, steps[at], ops.splat(*by), ops.splat(*inverse));
            }
        }
        if let Some(nan) = self.nan {
            // Or the compiler would do this for every chain, and then choose.
            let nan = ops.splat(black_box(nan));
            for at in 0..N {
                steps[at] = ops.select(steps[at], nan, ops.eq(x[at], x[at]));
            }
        }
        steps
    }
}
