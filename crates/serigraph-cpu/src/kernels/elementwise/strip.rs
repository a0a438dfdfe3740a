//! Runs a chain's instructions on six vectors at a time, which stay in registers throughout.
//!
//! The six follow one another along a long row, and else lie one below another. That shares the
//! decoding of each instruction, and keeps the processor busy through long dependent sequences.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::hint::black_box;

use rten_simd::ops::{BitOps, FloatOps, MaskOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd as _, SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, Ln, Sigmoid};
use serigraph_core::DType;
use serigraph_graph::ReduceOp;

use super::convert::{self, Lanes};
use super::curves::{ERF_TAIL, SINE_REACH, TANH_TAIL, erf, gelu, gelu_slope, silu, sine, tanh};
use super::instruction::{Action, Instruction, Source};
use crate::kernels::simd::{bounded, combine, first_lanes};

pub(super) const PIECES: usize = 6;

type Vectors<I> = [<I as Isa>::F32; PIECES];

/// Repeats `$body` for each piece. A loop that was not unrolled would leave the vectors in memory.
macro_rules! each_piece {
    ($piece:ident => $body:block) => {
        each_piece!($piece => $body, 0 1 2 3 4 5)
    };
    ($piece:ident => $body:block, $($number:literal)*) => {{
        $({
            let $piece: usize = $number;
            $body
        })*
    }};
}

/// The running values and an operand, in memory. A call keeps no register, so they wait here.
type Parked = [[Lanes; PIECES]; 2];

/// Marks work that needs many registers, so that the compiler frees them there and nowhere else.
#[cold]
#[inline(always)]
fn spills() {}

#[inline(always)]
fn park<I: Isa>(isa: I, x: Vectors<I>, pieces: &mut [Lanes; PIECES]) {
    each_piece!(piece => { isa.f32().store(x[piece], &mut pieces[piece]) });
}

#[inline(always)]
fn unpark<I: Isa>(isa: I, pieces: &[Lanes; PIECES]) -> Vectors<I> {
    let mut x = [isa.f32().zero(); PIECES];
    each_piece!(piece => { x[piece] = isa.f32().load(&pieces[piece]) });
    x
}

/// A block of an operand, with its strides in bytes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) start: *mut u8,
    pub(super) down: isize,
    pub(super) across: isize,
    pub(super) dtype: DType,
}

impl Place {
    #[inline]
    pub(super) fn dense(start: *mut u8, columns: usize, dtype: DType) -> Self {
        let size = dtype.size() as isize;
        Self { start, down: columns as isize * size, across: size, dtype }
    }

    /// The rows and columns of `extent` from element `first` on, which must all lie in `bytes`.
    #[inline]
    pub(super) fn within(
        bytes: &[u8],
        dtype: DType,
        first: usize,
        strides: [isize; 2],
        extent: [usize; 2],
    ) -> Self {
        let size = dtype.size() as isize;
        let [down, across] = [0, 1].map(|axis| strides[axis] * (extent[axis] as isize - 1));
        let lowest = first as isize + down.min(0) + across.min(0);
        let highest = first as isize + down.max(0) + across.max(0);
        assert!(lowest >= 0 && (highest + 1) * size <= bytes.len() as isize);
        let start = bytes.as_ptr().wrapping_offset(first as isize * size).cast_mut();
        let [down, across] = strides.map(|stride| stride.wrapping_mul(size));
        Self { start, down, across, dtype }
    }
}

/// Up to six pieces of `len` columns, which is a vector or less.
#[derive(Clone, Copy)]
struct Strip {
    row: usize,
    column: usize,
    pieces: usize,
    len: usize,
    is_along: bool,
}

impl Strip {
    /// Where its first piece lies in `place`, and the distance to each next one.
    #[inline(always)]
    fn locate(self, place: &Place, lanes: usize) -> (*mut u8, isize) {
        let offset = self.row as isize * place.down + self.column as isize * place.across;
        let step =
            if self.is_along { place.across.wrapping_mul(lanes as isize) } else { place.down };
        (place.start.wrapping_offset(offset), step)
    }
}

/// All the strips of one block.
pub(super) struct Strips<'a> {
    code: &'a [Instruction],
    places: &'a [Place],
    registers: &'a mut [f32],
    out: Place,
    extent: [usize; 2],
}

impl<'a> Strips<'a> {
    /// # Safety
    ///
    /// Each place must hold the rows and columns of `extent`, with the type and the spacing that the
    /// instructions that read it name. Nothing else may use those of `out` until it has run.
    #[inline]
    pub(super) unsafe fn new(
        code: &'a [Instruction],
        places: &'a [Place],
        registers: &'a mut [f32],
        out: Place,
        extent: [usize; 2],
    ) -> Self {
        Self { code, places, registers, out, extent }
    }
}

impl SimdOp for Strips<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let (lanes, [rows, columns]) = (isa.f32().len(), self.extent);
        let (whole, rest) = (columns / lanes, columns / lanes % PIECES);
        // The vectors of each row that are taken along it.
        let along = if rest > rows { whole } else { whole - rest };
        for top in (0..rows).step_by(PIECES) {
            let (end, mut row, mut at) = (rows.min(top + PIECES), top, 0);
            loop {
                let column = at * lanes;
                let strip = if at < along {
                    let pieces = PIECES.min(along - at);
                    let strip = Strip { row, column, pieces, len: lanes, is_along: true };
                    at += pieces;
                    if at == along && row + 1 < end {
                        (row, at) = (row + 1, 0);
                    }
                    strip
                } else if column < columns {
                    at += 1;
                    let len = lanes.min(columns - column);
                    Strip { row: top, column, pieces: end - top, len, is_along: false }
                } else {
                    break;
                };
                let mut x = [isa.f32().zero(); PIECES];
                for instruction in self.code {
                    let y = self.fetch(isa, instruction, strip, &mut x);
                    x = self.apply(isa, instruction, x, y);
                }
                self.store(isa, x, strip);
            }
        }
    }
}

impl Strips<'_> {
    #[inline(always)]
    fn register<I: Isa>(&self, isa: I, register: u16) -> Vectors<I> {
        let len = PIECES * isa.f32().len();
        let (saved, mut x) =
            (&self.registers[usize::from(register) * len..][..len], [isa.f32().zero(); PIECES]);
        each_piece!(piece => { x[piece] = isa.f32().load(&saved[piece * isa.f32().len()..]) });
        x
    }

    #[inline(always)]
    fn fetch<I: Isa>(
        &self,
        isa: I,
        instruction: &Instruction,
        strip: Strip,
        x: &mut Vectors<I>,
    ) -> Vectors<I> {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let (mut y, place) =
            ([ops.zero(); PIECES], || &self.places[usize::from(instruction.index)]);
        let is_whole = strip.len == lanes;
        // Pieces that the strip lacks repeat its last.
        macro_rules! each {
            (|$at:ident| $value:expr) => {{
                let (start, step) = strip.locate(place(), lanes);
                if strip.pieces == PIECES {
                    each_piece!(piece => {
                        let $at = start.wrapping_offset(piece as isize * step);
                        // SAFETY: the strip lies in the place.
                        y[piece] = unsafe { $value };
                    });
                } else {
                    // Or every strip would work these out in advance.
                    let last = black_box(strip.pieces - 1);
                    each_piece!(piece => {
                        let $at = start.wrapping_offset(piece.min(last) as isize * step);
                        // SAFETY: as above.
                        y[piece] = unsafe { $value };
                    });
                }
            }};
        }
        macro_rules! scaled {
            ($y:expr) => {{
                let [zero, scale, ..] = instruction.numbers;
                ops.mul(ops.sub($y, ops.splat(zero)), ops.splat(scale))
            }};
        }
        match instruction.source {
            Source::Nothing => {}
            Source::Number => y = [ops.splat(instruction.numbers[0]); PIECES],
            Source::Saved => y = self.register(isa, instruction.index),
            Source::Floats if is_whole => each!(|at| ops.load_ptr(at.cast())),
            Source::Floats => {
                let mask = first_lanes(isa, black_box(strip.len));
                each!(|at| ops.load_ptr_mask(at.cast(), mask));
            }
            Source::Repeated => each!(|at| ops.splat(at.cast::<f32>().read_unaligned())),
            Source::Unsigned if is_whole => {
                each!(|at| scaled!(convert::load_bytes::<I, false>(isa, at)))
            }
            Source::Signed if is_whole => {
                each!(|at| scaled!(convert::load_bytes::<I, true>(isa, at)))
            }
            Source::Flags if is_whole => {
                each!(|at| ops.min(convert::load_bytes::<I, false>(isa, at), ops.one()));
            }
            Source::Halves if is_whole => each!(|at| convert::load_halves(isa, at)),
            _ => {
                spills();
                let mut parked = Parked::default();
                park(isa, *x, &mut parked[0]);
                gather(place(), strip, lanes, &mut parked);
                let parked = black_box(&parked);
                (*x, y) = (unpark(isa, &parked[0]), unpark(isa, &parked[1]));
                each_piece!(piece => { y[piece] = scaled!(y[piece]) });
            }
        }
        y
    }

    #[inline(always)]
    fn apply<I: Isa>(
        &mut self,
        isa: I,
        instruction: &Instruction,
        mut x: Vectors<I>,
        mut y: Vectors<I>,
    ) -> Vectors<I> {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let (yes, no) = (ops.one(), ops.zero());
        macro_rules! number {
            ($at:literal) => {
                ops.splat(instruction.numbers[$at])
            };
        }
        macro_rules! each {
            (|$x:ident $(, $y:ident)?| $value:expr) => {
                each_piece!(piece => {
                    let $x = x[piece];
                    $(let $y = y[piece];)?
                    x[piece] = $value;
                })
            };
        }
        // Compilers make one instruction of these.
        macro_rules! each_lane {
            ($function:expr) => {
                each!(|x| {
                    let mut values = x.to_array();
                    for at in 0..lanes {
                        values[at] = $function(values[at]);
                    }
                    ops.load(values.as_ref())
                })
            };
        }
        macro_rules! long {
            (|$x:ident| $value:expr) => {{
                spills();
                each!(|$x| $value)
            }};
        }
        // In threes, since sixteen registers hold no more.
        macro_rules! curve {
            (|$x:ident| $value:expr) => {{
                spills();
                let $x = [x[0], x[1], x[2]];
                [x[0], x[1], x[2]] = $value;
                let $x = [x[3], x[4], x[5]];
                [x[3], x[4], x[5]] = $value;
            }};
        }
        macro_rules! by_library {
            ($function:expr) => {{
                spills();
                let mut parked = Parked::default();
                park(isa, x, &mut parked[0]);
                park(isa, y, &mut parked[1]);
                one_by_one(&mut parked, lanes, $function);
                x = unpark(isa, &parked[0]);
            }};
        }
        macro_rules! clamp {
            ($x:expr, $low:expr, $high:expr) => {
                bounded(isa, ReduceOp::Min, bounded(isa, ReduceOp::Max, $x, $low), $high)
            };
        }
        match instruction.action {
            Action::Set => x = y,
            Action::Save => {
                let first = usize::from(instruction.register) * PIECES * lanes;
                let register = &mut self.registers[first..][..PIECES * lanes];
                each_piece!(piece => {
                    ops.store(x[piece], &mut register[piece * lanes..]);
                });
            }
            Action::Add => each!(|x, y| ops.add(x, y)),
            Action::Sub => each!(|x, y| ops.sub(x, y)),
            Action::SubFrom => each!(|x, y| ops.sub(y, x)),
            Action::Mul => each!(|x, y| ops.mul(x, y)),
            Action::Div => each!(|x, y| ops.div(x, y)),
            Action::DivInto => each!(|x, y| ops.div(y, x)),
            Action::Rem => by_library!(remainder),
            Action::Pow => by_library!(f32::powf),
            Action::Max => each!(|x, y| combine(isa, ReduceOp::Max, x, y)),
            Action::Min => each!(|x, y| combine(isa, ReduceOp::Min, x, y)),
            Action::And => each!(|x, y| ops.and(x, y)),
            Action::Or => each!(|x, y| ops.or(x, y)),
            Action::Xor => each!(|x, y| ops.xor(x, y)),
            Action::Equal => each!(|x, y| ops.select(yes, no, ops.eq(x, y))),
            Action::Less => each!(|x, y| ops.select(yes, no, ops.lt(x, y))),
            Action::LessOrEqual => each!(|x, y| ops.select(yes, no, ops.le(x, y))),
            Action::Greater => each!(|x, y| ops.select(yes, no, ops.lt(y, x))),
            Action::GreaterOrEqual => each!(|x, y| ops.select(yes, no, ops.le(y, x))),
            Action::KeepIf | Action::TakeIf => {
                let conditions = self.register(isa, instruction.register);
                let keeps = if instruction.action == Action::KeepIf { yes } else { no };
                each_piece!(piece => {
                    x[piece] = ops.select(x[piece], y[piece], ops.eq(conditions[piece], keeps));
                });
            }
            Action::Leak => each!(|x, y| ops.select(ops.mul(x, y), x, ops.lt(x, no))),
            Action::Not => each!(|x| ops.sub(yes, x)),
            Action::Neg => each!(|x| ops.xor(x, ops.splat(-0.0))),
            Action::Abs => each!(|x| ops.and(x, ops.not(ops.splat(-0.0)))),
            Action::Sign => each!(|x| {
                let below = ops.select(ops.splat(-1.0), ops.add(x, no), ops.lt(x, no));
                ops.select(yes, below, ops.lt(no, x))
            }),
            Action::Floor => each_lane!(f32::floor),
            Action::Ceil => each_lane!(f32::ceil),
            Action::Round => each!(|x| ops.round_ties_even(x)),
            Action::Sqrt => each_lane!(f32::sqrt),
            Action::Exp => long!(|x| Exp {}.eval(isa, x)),
            Action::Log => long!(|x| Ln {}.eval(isa, x)),
            Action::Sin | Action::Cos => {
                let (is_cosine, mut are_near) = (instruction.action == Action::Cos, true);
                each_piece!(piece => {
                    are_near &= isa.m32().all(ops.le(ops.abs(x[piece]), ops.splat(SINE_REACH)));
                });
                y = x;
                curve!(|x| sine(isa, x, is_cosine));
                if !are_near {
                    // A result must not depend on its neighbours, so those in reach are kept.
                    by_library!(if is_cosine { far_sine::<true> } else { far_sine::<false> });
                }
            }
            Action::Tanh => curve!(|x| tanh(isa, x)),
            Action::Sigmoid => long!(|x| Sigmoid {}.eval(isa, x)),
            Action::Erf => long!(|x| erf(isa, x)),
            Action::Gelu | Action::GeluTanh => {
                let tail = if instruction.action == Action::Gelu { &ERF_TAIL } else { &TANH_TAIL };
                spills();
                x = gelu(isa, x, tail);
            }
            Action::GeluSlope => curve!(|x| gelu_slope(isa, x)),
            Action::IsNonZero => each!(|x| ops.select(no, yes, ops.eq(x, no))),
            Action::Halve => each!(|x| {
                let mut halves = [0u16; 16];
                // SAFETY: that holds the widest vector.
                unsafe {
                    convert::store_halves(isa, x, halves.as_mut_ptr().cast());
                    convert::load_halves(isa, halves.as_ptr().cast())
                }
            }),
            Action::Saturate => {
                let ceiling = ops.add(number!(0), ops.splat(255.0));
                each!(|x| clamp!(ops.select(x, no, ops.eq(x, x)), number!(0), ceiling));
                each!(|x| isa.i32().to_float(ops.to_int_trunc(x)).reinterpret_cast());
            }
            Action::Clamp => each!(|x| clamp!(x, number!(0), number!(1))),
            Action::Affine => each!(|x| ops.add(ops.mul(x, number!(0)), number!(1))),
            Action::Dequantize => each!(|x| ops.mul(ops.sub(x, number!(0)), number!(1))),
            Action::Quantize => {
                let [scale, zero, low, factor] = instruction.numbers;
                if scale != 1.0 && TAME.contains(&scale) && (low..low + 256.0).contains(&zero) {
                    let (reach, inverse) = (256.0 * scale, ops.splat(scale.recip()));
                    each!(|x| clamp!(x, ops.splat(-reach), ops.splat(reach)));
                    each!(|x| quotient(isa, x, number!(0), inverse));
                } else if scale != 1.0 {
                    each!(|x| ops.div(x, number!(0)));
                }
                let (floor, ceiling) = (ops.sub(number!(2), number!(1)), ops.splat(low + 255.0));
                let ceiling = ops.sub(ceiling, number!(1));
                // A NaN becomes 0. The lowest of the unsigned integers is that anyway.
                if low != 0.0 {
                    let lowered = ops.splat(-black_box(zero));
                    each!(|x| ops.select(x, lowered, ops.eq(x, x)));
                }
                each!(|x| ops.round_ties_even(ops.min(at_least(isa, x, floor), ceiling)));
                let [zero, factor] = if factor == 0.0 { [zero, 1.0] } else { [0.0, factor] };
                each!(|x| ops.mul_add(x, ops.splat(factor), ops.splat(zero)));
            }
            Action::Silu => {
                spills();
                x = silu(isa, x);
            }
            Action::HardSwish => each!(|x| {
                let line = ops.add(ops.mul(x, number!(0)), number!(1));
                ops.mul(x, clamp!(line, number!(2), number!(3)))
            }),
        }
        x
    }

    #[inline(always)]
    fn store<I: Isa>(&self, isa: I, x: Vectors<I>, strip: Strip) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let (start, step) = strip.locate(&self.out, lanes);
        macro_rules! each {
            (|$x:ident, $at:ident| $store:expr) => {
                each_piece!(piece => {
                    if piece == 0 || piece < strip.pieces {
                        let ($x, $at) = (x[piece], start.wrapping_offset(piece as isize * step));
                        // SAFETY: the strip lies in the place, which nothing else uses.
                        unsafe { $store };
                    }
                })
            };
        }
        match (self.out.dtype, strip.len == lanes) {
            (DType::F32, true) => each!(|x, at| ops.store_ptr(x, at.cast())),
            (DType::F32, false) => {
                each!(|x, at| ops.store_ptr_mask(x, at.cast(), first_lanes(isa, strip.len)));
            }
            (DType::Bool | DType::U8 | DType::I8, true) => {
                each!(|x, at| convert::store_bytes(isa, ops.to_int_trunc(x), at))
            }
            (DType::F16, true) => each!(|x, at| convert::store_halves(isa, x, at)),
            (dtype, _) => {
                let mut pieces = [Lanes::default(); PIECES];
                park(isa, x, &mut pieces);
                for (number, piece) in (0..).zip(&pieces[..strip.pieces]) {
                    // SAFETY: as above.
                    unsafe {
                        convert::write(
                            dtype,
                            &piece[..strip.len],
                            start.wrapping_offset(number * step),
                        )
                    };
                }
            }
        }
    }
}

/// The greater of `x` and `floor`, or `floor` for a NaN.
#[inline(always)]
pub(super) fn at_least<I: Isa>(isa: I, x: I::F32, floor: I::F32) -> I::F32 {
    let ops = isa.f32();
    let is_avx = cfg!(target_arch = "x86_64") && ops.len() >= 8;
    if is_avx { ops.max(x, floor) } else { ops.select(x, floor, ops.gt(x, floor)) }
}

/// Scales that can be multiplied, divided and inverted with no overflow or underflow.
pub(super) const TAME: std::ops::Range<f32> = 1e-18..1e18;

/// `x / by`, for a [tame](TAME) divisor and a small quotient. With fused multiply-adds, one
/// correction of the product with its `inverse` gives the same, and sooner.
#[inline(always)]
pub(super) fn quotient<I: Isa>(isa: I, x: I::F32, by: I::F32, inverse: I::F32) -> I::F32 {
    let ops = isa.f32();
    if ops.len() < 8 {
        return ops.div(x, by);
    }
    let guess = ops.mul(x, inverse);
    ops.mul_add(ops.mul_sub_from(guess, by, x), inverse, guess)
}

/// Reads a strip of any type and spacing.
#[cold]
#[inline(never)]
fn gather(place: &Place, strip: Strip, lanes: usize, [_, pieces]: &mut Parked) {
    let (mut at, step) = strip.locate(place, lanes);
    for piece in 0..strip.pieces {
        if step == 0 && piece > 0 {
            pieces[piece] = pieces[0];
            continue;
        }
        // SAFETY: the strip lies in the place.
        unsafe { convert::read(place.dtype, at, place.across, &mut pieces[piece][..strip.len]) };
        at = at.wrapping_offset(step);
    }
}

#[cold]
#[inline(never)]
fn one_by_one([x, y]: &mut Parked, lanes: usize, function: fn(f32, f32) -> f32) {
    for (x, y) in x.iter_mut().zip(y) {
        x[..lanes].iter_mut().zip(y).for_each(|(x, y)| *x = function(*x, *y));
    }
}

/// `near`, unless `x` is out of its reach.
fn far_sine<const IS_COSINE: bool>(near: f32, x: f32) -> f32 {
    match (x.abs() <= SINE_REACH, IS_COSINE) {
        (true, _) => near,
        (_, true) => x.cos(),
        (_, false) => x.sin(),
    }
}

/// `a % b`. With a small quotient, `float64` gives it exactly and several times sooner.
fn remainder(a: f32, b: f32) -> f32 {
    let quotient = f64::from(a) / f64::from(b);
    if quotient.abs() < f64::from(1 << 24) && b.is_finite() {
        return ((f64::from(a) - f64::from(quotient as i32) * f64::from(b)) as f32).copysign(a);
    }
    a % b
}
