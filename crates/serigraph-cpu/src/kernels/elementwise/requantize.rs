//! The chain that ends a quantised layer, as a loop of its own. It has so little arithmetic that
//! decoding its instructions would take longer.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;

use super::convert::{load_bytes, store_bytes};
use super::instruction::{Action, Instruction, Source};
use super::strip::{Place, TAME, at_least, quotient};
use crate::kernels::simd::{load_or, store_up_to};
use crate::matrix::Matrix;

/// A floor and a ceiling, which are whole numbers.
type Levels = [f32; 2];

/// What is the same for every row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Setting {
    Number(f32),
    /// One of the chain's operands.
    Row(u16),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Requantize {
    /// What is fed is multiplied by the first, added to the second, and multiplied by the third.
    affine: [Setting; 3],
    /// It multiplies the third.
    scale: f32,
    middle: Middle,
    levels: Levels,
    /// The result is the level times `factor`, plus `zero`. It is stored as a byte or a float.
    factor: f32,
    zero: f32,
}

/// How that is brought to steps of the result's grid.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Middle {
    /// The scale has done it.
    Nothing,
    /// Exactly, for floats. A NaN goes to the level `nan`.
    Divide { by: f32, nan: f32 },
    /// `round(x within levels) · factor + bytes · step + offset`.
    Add { levels: Levels, factor: f32, bytes: u16, step: f32, offset: f32 },
}

/// The levels of a [`Action::Quantize`], less its zero point.
fn levels(step: &Instruction) -> Levels {
    let [_, zero, low, _] = step.numbers;
    [low - zero, low + 255.0 - zero]
}

impl Requantize {
    /// If `code` has this form. Where it is fed sums of integers, it multiplies in place of dividing.
    pub(super) fn of(
        code: &[Instruction],
        loads: &[(Matrix, DType)],
        dtype: DType,
        are_integers: bool,
    ) -> Option<Self> {
        // A depthwise layer takes its input as floats, less their zero point.
        let (code, offset) = match code {
            [rest @ .., last] if (last.action, last.source) == (Action::Sub, Source::Number) => {
                (rest, last.numbers[0])
            }
            _ => (code, 0.0),
        };
        let [first, middle @ .., last] = code else { return None };
        let is_grid =
            |step: &Instruction| step.action == Action::Quantize && TAME.contains(&step.numbers[0]);
        let is_stored = matches!(dtype, DType::U8 | DType::I8 | DType::F32);
        if (first.source, first.index) != (Source::Floats, 0) || !is_grid(last) || !is_stored {
            return None;
        }
        let [divisor, own_zero, _, factor] = last.numbers;
        let [factor, zero] = match factor {
            0.0 if offset.fract() == 0.0 && offset.abs() < 256.0 => [1.0, own_zero - offset],
            _ if offset == 0.0 && dtype == DType::F32 => [factor, 0.0],
            _ => return None,
        };
        // Rounding keeps order, so bounds before it become bounds after it.
        let (mut middle, levels) = match middle.split_last() {
            Some((clamp, rest)) if clamp.action == Action::Clamp => {
                let ([low, high], [floor, ceiling, ..]) = (levels(last), clamp.numbers);
                (rest, [floor, ceiling].map(|x| (x / divisor).round_ties_even().clamp(low, high)))
            }
            _ => (middle, levels(last)),
        };
        let is_row = |index: u16| {
            let load = usize::from(index).checked_sub(1).map(|at| &loads[at].0);
            load.is_some_and(|load| {
                load.rows.dims().iter().all(|dim| dim.len == 1 || dim.stride == 0)
            })
        };
        let affine =
            [(Action::Mul, 1.0), (Action::Add, 0.0), (Action::Mul, 1.0)].map(|(by, idle)| {
                let setting = middle.first().filter(|step| step.action == by).and_then(|step| {
                    match step.source {
                        Source::Number => Some(Setting::Number(step.numbers[0])),
                        Source::Floats if is_row(step.index) => Some(Setting::Row(step.index)),
                        _ => None,
                    }
                });
                middle = &middle[usize::from(setting.is_some())..];
                setting.unwrap_or(Setting::Number(idle))
            });
        let (scale, middle) = match (middle, are_integers) {
            ([], false) => (1.0, Middle::Divide { by: divisor, nan: -own_zero }),
            ([], true) => (divisor.recip(), Middle::Nothing),
            ([own, load], true)
                if is_grid(own)
                    && load.action == Action::Add
                    && matches!(load.source, Source::Unsigned | Source::Signed)
                    && TAME.contains(&own.numbers[3])
                    && TAME.contains(&load.numbers[1]) =>
            {
                let (levels, bytes) = (self::levels(own), load.index);
                let [factor, step] = [own.numbers[3], load.numbers[1]].map(|own| own / divisor);
                let offset = -load.numbers[0] * step;
                (own.numbers[0].recip(), Middle::Add { levels, factor, bytes, step, offset })
            }
            _ => return None,
        };
        Some(Self { affine, scale, middle, levels, factor, zero })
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
        while left + 2 * lanes <= columns {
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
    /// `N` vectors of `len` columns each from column `left` on, in every row.
    #[inline(always)]
    fn down<I: Isa, const N: usize>(&self, isa: I, left: usize, len: usize) {
        let (ops, ints, form, out) = (isa.f32(), isa.i32(), *self.form, self.out);
        let (lanes, fed) = (ops.len(), self.places[0]);
        macro_rules! floats {
            ($start:expr, $vector:expr) => {{
                let start = $start.cast::<f32>().wrapping_add(left + $vector * lanes);
                // SAFETY: each place holds the extent.
                load_or(isa, unsafe { std::slice::from_raw_parts(start, len) }, 0.0)
            }};
        }
        let mut affine = [[ops.zero(); N]; 3];
        for part in 0..3 {
            for vector in 0..N {
                affine[part][vector] = match form.affine[part] {
                    Setting::Number(number) => ops.splat(number),
                    Setting::Row(index) => floats!(self.places[usize::from(index)].start, vector),
                };
            }
        }
        for vector in 0..N {
            affine[2][vector] = ops.mul(affine[2][vector], ops.splat(form.scale));
        }
        let (factor, zero) = (ops.splat(form.factor), ops.splat(form.zero));
        let (whole_zero, gives_floats) = (ops.to_int_trunc(zero), out.dtype == DType::F32);
        macro_rules! within {
            ($x:expr, $bounds:expr) => {
                ops.min(at_least(isa, $x, ops.splat($bounds[0])), ops.splat($bounds[1]))
            };
        }
        // `$steps` must lie within the levels.
        macro_rules! each {
            (|$x:ident, $row:ident, $column:ident| $steps:expr) => {
                for $row in 0..self.extent[0] as isize {
                    let line = out.start.wrapping_offset($row * out.down);
                    for vector in 0..N {
                        let $column = left + vector * lanes;
                        let x = floats!(fed.start.wrapping_offset($row * fed.down), vector);
                        let x = ops.mul_add(x, affine[0][vector], affine[1][vector]);
                        let $x = ops.mul(x, affine[2][vector]);
                        let steps = $steps;
                        // SAFETY: the result's place holds the extent, and nothing else uses it.
                        unsafe {
                            if gives_floats {
                                let y = ops.mul_add(ops.round_ties_even(steps), factor, zero);
                                let start = line.cast::<f32>().add($column);
                                store_up_to(isa, y, std::slice::from_raw_parts_mut(start, len));
                                continue;
                            }
                            let (y, mut spare) =
                                (ints.add(ops.to_int_round(steps), whole_zero), [0; 16]);
                            if len == lanes {
                                store_bytes(isa, y, line.add($column));
                            } else {
                                store_bytes(isa, y, spare.as_mut_ptr());
                                line.add($column).copy_from(spare.as_ptr(), len);
                            }
                        }
                    }
                }
            };
        }
        match form.middle {
            Middle::Nothing => each!(|x, _row, column| within!(x, form.levels)),
            Middle::Divide { by, nan } => {
                let (bounds, is_floor) =
                    (form.levels.map(|level| level * by), nan == form.levels[0]);
                let [by, inverse, nan] = [ops.splat(by), ops.splat(by.recip()), ops.splat(nan)];
                each!(|x, _row, column| {
                    let steps = quotient(isa, within!(x, bounds), by, inverse);
                    if is_floor { steps } else { ops.select(steps, nan, ops.eq(x, x)) }
                })
            }
            Middle::Add { levels, factor, bytes, step, offset } => {
                let other = self.places[usize::from(bytes)];
                let [factor, step, offset] =
                    [ops.splat(factor), ops.splat(step), ops.splat(offset)];
                let is_signed = other.dtype == DType::I8;
                each!(|x, row, column| {
                    let mut spare = [0; 16];
                    let mut start =
                        other.start.wrapping_offset(row * other.down).wrapping_add(column);
                    // SAFETY: the place holds the extent, and `spare` the widest vector.
                    let bytes = unsafe {
                        if len < lanes {
                            start.copy_to(spare.as_mut_ptr(), len);
                            start = spare.as_mut_ptr();
                        }
                        match is_signed {
                            true => load_bytes::<I, true>(isa, start),
                            false => load_bytes::<I, false>(isa, start),
                        }
                    };
                    let own = ops.round_ties_even(within!(x, levels));
                    within!(ops.mul_add(own, factor, ops.mul_add(bytes, step, offset)), form.levels)
                })
            }
        }
    }
}
