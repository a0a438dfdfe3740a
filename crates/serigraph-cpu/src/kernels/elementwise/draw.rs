//! `float32` draws, as for dropout, from counters that are never stored.

use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_graph::reference::{GOLDEN, mix, normal};

use crate::kernels::Scheduler;
use crate::matrix::Matrix;

/// A normal draw takes as long as this many uniform ones.
const NORMAL_COST: usize = 32;

/// `int64` counters that rise evenly along each row.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Counter {
    Column,
    /// The position on an axis of `len`, which moves on after `every` rows.
    Position {
        every: usize,
        len: usize,
    },
    /// The number for this row in one of [`Draw::given`].
    Given(usize),
    Sum(Box<[Counter; 2]>),
    /// At most one of the factors changes along a row.
    Product(Box<[Counter; 2]>),
}

impl Counter {
    pub(crate) fn changes_along_rows(&self) -> bool {
        match self {
            Self::Sum(parts) | Self::Product(parts) => parts.iter().any(Self::changes_along_rows),
            other => matches!(other, Self::Column),
        }
    }

    /// The first counter of a row, and the step to the next.
    fn line(&self, given: &impl Fn(usize) -> u64, row: usize) -> [u64; 2] {
        let both = |parts: &[Self; 2]| [parts[0].line(given, row), parts[1].line(given, row)];
        match self {
            Self::Column => [0, 1],
            Self::Position { every, len } => [(row / every % len) as u64, 0],
            &Self::Given(number) => [given(number), 0],
            Self::Sum(parts) => {
                let [[a, a_step], [b, b_step]] = both(parts);
                [a.wrapping_add(b), a_step.wrapping_add(b_step)]
            }
            Self::Product(parts) => {
                let [[a, a_step], [b, b_step]] = both(parts);
                [a.wrapping_mul(b), a_step.wrapping_mul(b).wrapping_add(a.wrapping_mul(b_step))]
            }
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Draw {
    pub(crate) seed: u64,
    pub(crate) is_normal: bool,
    pub(crate) counter: Counter,
    /// Columns of `int64`.
    pub(crate) given: Vec<Matrix>,
    pub(crate) columns: usize,
}

impl Draw {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, result) = (scheduler.simd, bytemuck::cast_slice_mut::<_, f32>(result));
        let work = result.len().saturating_mul(if self.is_normal { NORMAL_COST } else { 1 });
        scheduler.run_chunks(result, result.len() / self.columns, work, |rows, out, _| {
            for (row, out) in rows.zip(out.chunks_exact_mut(self.columns)) {
                let given = |number: usize| {
                    let given = &self.given[number];
                    u64::from_ne_bytes(reads[given.slot].as_chunks().0[given.at(row, 0)])
                };
                let [first, step] = self.counter.line(&given, row);
                let state = mix(self.seed).wrapping_add(first.wrapping_add(1).wrapping_mul(GOLDEN));
                let step = step.wrapping_mul(GOLDEN);
                if self.is_normal {
                    for (out, at) in out.iter_mut().zip(0..) {
                        *out = normal(mix(state.wrapping_add(step.wrapping_mul(at)))) as f32;
                    }
                } else {
                    simd.run(Row { state, step, out });
                }
            }
        });
    }
}

/// A plain loop, which the compiler vectorises for each instruction set.
struct Row<'a> {
    state: u64,
    step: u64,
    out: &'a mut [f32],
}

impl SimdOp for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, _: I) {
        const DIGITS: u32 = f32::MANTISSA_DIGITS;
        for out in self.out {
            *out = (mix(self.state) >> (64 - DIGITS)) as i32 as f32 / (1 << DIGITS) as f32;
            self.state = self.state.wrapping_add(self.step);
        }
    }
}
