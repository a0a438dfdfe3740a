//! The usual end of a layer, as a loop of its own: scale, shift, add a residual, activate, and add or
//! gate. Decoding a chain's instructions would take longer than this arithmetic does.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_graph::ReduceOp;

use super::curves::{ERF_TAIL, TANH_TAIL, gelu, silu};
use super::instruction::{Action, Instruction, Source};
use super::strip::Place;
use crate::kernels::simd::bounded;

/// A floor and a ceiling.
pub(crate) type Bounds = [Option<f32>; 2];

/// `activation(fed · factor + bias + residual)`, and then one more operand. Every part is optional.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Epilogue {
    /// Which of the chain's operands the factor, the bias and the residual are.
    before: [Option<u16>; 3],
    activation: Option<Instruction>,
    /// The operand that is added last, or else multiplied by.
    after: Option<(u16, bool)>,
}

impl Epilogue {
    /// If `code` has this form.
    pub(super) fn of(code: &[Instruction]) -> Option<Self> {
        use Action::{Add, Clamp, Gelu, GeluTanh, HardSwish, Mul, Silu};
        let (first, rest) = code.split_first()?;
        let mut rest = rest.iter().peekable();
        let is_by = |step: &Instruction, action| {
            (step.action, step.source) == (action, Source::Floats) && step.index > 0
        };
        let before = [Mul, Add, Add].map(|by| Some(rest.next_if(|step| is_by(step, by))?.index));
        let activation =
            rest.next_if(|step| matches!(step.action, Clamp | Gelu | GeluTanh | HardSwish | Silu));
        let after = rest.next_if(|step| is_by(step, Add) || is_by(step, Mul));
        let after = after.map(|step| (step.index, step.action == Add));
        let suits = (first.source, first.index) == (Source::Floats, 0) && rest.next().is_none();
        suits.then_some(Self { before, activation: activation.copied(), after })
    }

    /// The operands before the activation and its bounds, if it has no other parts.
    pub(super) fn linear(self) -> Option<([Option<u16>; 3], Bounds)> {
        let bounds = match (self.activation, self.after) {
            (None, None) => [None; 2],
            (
                Some(Instruction { action: Action::Clamp, numbers: [floor, ceiling, ..], .. }),
                None,
            ) => [
                (floor > f32::NEG_INFINITY).then_some(floor),
                (ceiling < f32::INFINITY).then_some(ceiling),
            ],
            _ => return None,
        };
        Some((self.before, bounds))
    }

    /// The loop over `extent`, whose columns must fill a vector.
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
    form: &'a Epilogue,
    places: &'a [Place],
    out: Place,
    extent: [usize; 2],
}

impl SimdOp for Rows<'_> {
    type Output = ();

    /// Goes down two vectors at a time. The last may overlap the one before, which it then goes with.
    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (lanes, [rows, columns]) = (isa.f32().len(), self.extent);
        assert!(columns >= lanes);
        let lone = columns.div_ceil(lanes) % 2;
        if lone == 1 {
            self.down::<I, 1, 6>(isa, 0..rows - rows % 6, [0]);
            self.down::<I, 2, 2>(isa, rows - rows % 6..rows, [0; 2]);
        }
        for left in (lone * lanes..columns).step_by(2 * lanes) {
            let pair = [left, (left + lanes).min(columns - lanes)];
            self.down::<I, 2, 6>(isa, 0..rows - rows % 3, pair);
            self.down::<I, 2, 2>(isa, rows - rows % 3..rows, pair);
        }
    }
}

impl Rows<'_> {
    /// The vectors at `columns` of some `rows`, `N` at a time.
    #[inline(always)]
    fn down<I: Isa, const ACROSS: usize, const N: usize>(
        &self,
        isa: I,
        rows: Range<usize>,
        columns: [usize; ACROSS],
    ) {
        let (ops, Epilogue { before, activation, after }) = (isa.f32(), self.form);
        for top in rows.step_by(N / ACROSS) {
            let mut x = [ops.zero(); N];
            macro_rules! with {
                ($place:expr, |$x:ident, $at:ident| $work:expr) => {{
                    let Place { start, down, .. } = $place;
                    let mut line = start.wrapping_offset(top as isize * down);
                    for row in 0..N / ACROSS {
                        for vector in 0..ACROSS {
                            let $at = line.cast::<f32>().wrapping_add(columns[vector]);
                            let $x = &mut x[row * ACROSS + vector];
                            // SAFETY: each place holds the extent, and nothing else uses the result's.
                            unsafe { $work };
                        }
                        line = line.wrapping_offset(down);
                    }
                }};
            }
            macro_rules! apply {
                ($op:ident, $index:expr) => {
                    with!(self.places[usize::from($index)], |x, at| {
                        *x = ops.$op(*x, ops.load_ptr(at))
                    })
                };
            }
            with!(self.places[0], |x, at| *x = ops.load_ptr(at));
            if let Some(factor) = before[0] {
                apply!(mul, factor);
            }
            if let Some(bias) = before[1] {
                apply!(add, bias);
            }
            if let Some(residual) = before[2] {
                apply!(add, residual);
            }
            if let Some(activation) = activation {
                x = activated(isa, activation, x);
            }
            match *after {
                Some((index, true)) => apply!(add, index),
                Some((index, false)) => apply!(mul, index),
                None => {}
            }
            with!(self.out, |x, at| ops.store_ptr(*x, at));
        }
    }
}

#[inline(always)]
fn activated<I: Isa, const N: usize>(
    isa: I,
    &Instruction { action, numbers: [a, b, c, d], .. }: &Instruction,
    mut x: [I::F32; N],
) -> [I::F32; N] {
    let ops = isa.f32();
    match action {
        Action::Clamp => {
            for i in 0..N {
                x[i] = clamped(isa, x[i], a, b);
            }
        }
        Action::HardSwish => {
            for i in 0..N {
                let line = ops.add(ops.mul(x[i], ops.splat(a)), ops.splat(b));
                x[i] = ops.mul(x[i], clamped(isa, line, c, d));
            }
        }
        Action::Silu => x = silu(isa, x),
        _ => x = gelu(isa, x, if action == Action::Gelu { &ERF_TAIL } else { &TANH_TAIL }),
    }
    x
}

#[inline(always)]
fn clamped<I: Isa>(isa: I, x: I::F32, floor: f32, ceiling: f32) -> I::F32 {
    let floored = bounded(isa, ReduceOp::Max, x, isa.f32().splat(floor));
    bounded(isa, ReduceOp::Min, floored, isa.f32().splat(ceiling))
}
