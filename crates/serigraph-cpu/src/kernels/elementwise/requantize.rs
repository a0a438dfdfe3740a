//! The chain that ends a quantised layer, as a loop of its own. It has so little arithmetic that
//! decoding its instructions would take longer.

use rten_simd::ops::{BitOps, FloatOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;

use super::convert::{load_bytes, store_bytes};
use super::instruction::{Action, Instruction, Source};
use super::strip::{Place, at_least};

/// `min(max(round(x), floor), ceiling)`.
type Levels = [f32; 2];

/// What is fed is already in steps of its grid.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Requantize {
    residual: Option<Residual>,
    levels: Levels,
    /// The result is the level times `factor`, plus `zero`. It is stored as a byte or a float.
    factor: f32,
    zero: f32,
}

/// Rounds what is fed to `levels`, adds an 8-bit operand, and goes to the result's grid.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Residual {
    levels: Levels,
    factor: f32,
    load: Instruction,
    scale: f32,
}

/// The levels of a [`Action::Quantize`], less its zero point.
fn levels(step: &Instruction) -> Levels {
    let [_, zero, low, _] = step.numbers;
    [low - zero, low + 255.0 - zero]
}

impl Requantize {
    /// If `code` has this form.
    pub(super) fn of(code: &[Instruction]) -> Option<Self> {
        // A depthwise layer takes its input as floats, less their zero point.
        let (code, offset) = match code {
            [rest @ .., last] if (last.action, last.source) == (Action::Sub, Source::Number) => {
                (rest, last.numbers[0])
            }
            _ => (code, 0.0),
        };
        let [first, middle @ .., last] = code else { return None };
        let is_grid = |step: &Instruction| step.action == Action::Quantize && step.numbers[0] > 0.0;
        if (first.source, first.index) != (Source::Floats, 0) || !is_grid(last) {
            return None;
        }
        let [scale, zero, _, factor] = last.numbers;
        let [factor, zero] = match factor {
            0.0 if offset.fract() == 0.0 && offset.abs() < 256.0 => [1.0, zero - offset],
            _ if offset == 0.0 => [factor, 0.0],
            _ => return None,
        };
        // Rounding keeps order, so bounds before it become bounds after it.
        let (middle, levels) = match middle.split_last() {
            Some((clamp, rest)) if clamp.action == Action::Clamp => {
                let ([low, high], [floor, ceiling, ..]) = (levels(last), clamp.numbers);
                (rest, [floor, ceiling].map(|x| (x / scale).round_ties_even().clamp(low, high)))
            }
            _ => (middle, levels(last)),
        };
        let residual = match *middle {
            [] if scale == 1.0 => None,
            [own, load] if is_grid(&own) && load.action == Action::Add => {
                let [divisor, .., factor] = own.numbers;
                let is_bytes = matches!(load.source, Source::Unsigned | Source::Signed);
                let residual = Residual { levels: self::levels(&own), factor, load, scale };
                Some((is_bytes && divisor == 1.0 && factor != 0.0).then_some(residual)?)
            }
            _ => return None,
        };
        Some(Self { residual, levels, factor, zero })
    }

    /// The loop over `extent`, whose columns must be whole vectors.
    ///
    /// # Safety
    ///
    /// As for [`Strips::new`](super::strip::Strips::new).
    #[inline]
    pub(super) unsafe fn over(
        self,
        places: &[Place],
        out: Place,
        extent: [usize; 2],
    ) -> impl SimdOp<Output = ()> {
        let other = self.residual.map_or(out, |own| places[usize::from(own.load.index)]);
        Rows { form: self, places: [places[0], other, out], extent }
    }
}

struct Rows {
    form: Requantize,
    /// What is fed, the residual and the result.
    places: [Place; 3],
    extent: [usize; 2],
}

impl SimdOp for Rows {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, Requantize { residual, levels, factor, zero }) = (isa.f32(), self.form);
        let (factor, zero, gives_floats) =
            (ops.splat(factor), ops.splat(zero), self.places[2].dtype == DType::F32);
        macro_rules! rounded {
            ($x:expr, $levels:expr) => {
                ops.round_ties_even(
                    ops.min(at_least(isa, $x, ops.splat($levels[0])), ops.splat($levels[1])),
                )
            };
        }
        macro_rules! each {
            (|$x:ident, $other:ident| $value:expr) => {
                for row in 0..self.extent[0] as isize {
                    let [fed, other, out] =
                        self.places.map(|place| place.start.wrapping_offset(row * place.down));
                    for vector in 0..self.extent[1] / ops.len() {
                        // SAFETY: each place holds the extent, and nothing else uses the result's.
                        unsafe {
                            let at = vector * ops.len();
                            let ($x, $other) =
                                (ops.load_ptr(fed.cast::<f32>().add(at)), other.add(at));
                            let y = ops.mul_add(rounded!($value, levels), factor, zero);
                            match gives_floats {
                                true => ops.store_ptr(y, out.cast::<f32>().add(at)),
                                false => store_bytes(isa, y, out.add(at)),
                            }
                        }
                    }
                }
            };
        }
        let Some(Residual { levels: own, factor: own_factor, load, scale }) = residual else {
            return each!(|x, _other| x);
        };
        let [own_factor, offset, step, scale] =
            [own_factor, load.numbers[0], load.numbers[1], scale].map(|x| ops.splat(x));
        macro_rules! adding {
            ($signed:literal) => {
                each!(|x, other| {
                    let y = ops.mul(ops.sub(load_bytes::<I, $signed>(isa, other), offset), step);
                    ops.div(ops.add(ops.mul(rounded!(x, own), own_factor), y), scale)
                })
            };
        }
        if load.source == Source::Signed { adding!(true) } else { adding!(false) }
    }
}
