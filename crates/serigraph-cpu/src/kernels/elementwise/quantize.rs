//! Dynamic quantisation: the range of a tensor, the scale that covers it, and the rounding to integers.

use std::ops::Range;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};

use crate::kernels::Scheduler;
use crate::kernels::scheduler::share;

/// Elements that these loops get through while a chain does one.
const SPEED_UP: usize = 2;

/// Adjacent `float32` elements of one of a step's buffers.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Floats {
    pub(crate) slot: usize,
    pub(crate) range: Range<usize>,
}

impl Floats {
    pub(crate) fn of<'a>(&self, reads: &[&'a [u8]]) -> &'a [f32] {
        &bytemuck::cast_slice(reads[self.slot])[self.range.clone()]
    }
}

/// Gives the least element and the greatest, or two NaNs if any element is one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Extremes(pub(crate) Floats);

/// Maps a float's bits to an integer of the same order, and back. NaNs lie beyond the infinities,
/// and -0 below 0, so the order in which threads finish cannot matter.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

impl Extremes {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, source) = (scheduler.simd, self.0.of(reads));
        let tasks = scheduler.tasks_for(source.len() / SPEED_UP);
        let (least, greatest) = (AtomicI32::new(i32::MAX), AtomicI32::new(i32::MIN));
        scheduler.run(tasks, |task, _| {
            let [low, high] = simd.run(Ends(&source[share(source.len(), tasks, task)]));
            least.fetch_min(low, Relaxed);
            greatest.fetch_max(high, Relaxed);
        });
        let ends = [least, greatest].map(|end| f32::from_bits(ordered(end.into_inner()) as u32));
        let ends = if ends.iter().any(|end| end.is_nan()) { [f32::NAN; 2] } else { ends };
        result.copy_from_slice(bytemuck::cast_slice(&ends));
    }
}

struct Ends<'a>(&'a [f32]);

impl SimdOp for Ends<'_> {
    type Output = [i32; 2];

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) -> [i32; 2] {
        let (mut least, mut greatest) = (i32::MAX, i32::MIN);
        for x in self.0 {
            let key = ordered(x.to_bits() as i32);
            (least, greatest) = (least.min(key), greatest.max(key));
        }
        [least, greatest]
    }
}

/// One element of one of a step's buffers.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OneElement {
    pub(crate) slot: usize,
    pub(crate) at: usize,
}

impl OneElement {
    fn float(&self, reads: &[&[u8]]) -> f32 {
        f32::from_ne_bytes(reads[self.slot].as_chunks().0[self.at])
    }
}

/// From the least and the greatest of a range, it gives a `float32` scale and a `uint8` zero point.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grid(pub(crate) [OneElement; 2]);

impl Grid {
    pub(crate) const ZERO_POINT: usize = size_of::<f32>();
    pub(crate) const BYTES: usize = 2 * size_of::<f32>();

    pub(crate) fn run(&self, reads: &[&[u8]], result: &mut [u8]) {
        let [least, greatest] = self.0.each_ref().map(|end| end.float(reads));
        // Unlike `min` and `max`, these keep a NaN.
        let low = if least > 0.0 { 0.0 } else { least };
        let range = if greatest < 0.0 { 0.0 } else { greatest } - low;
        let scale = if range == 0.0 { 1.0 } else { range / 255.0 };
        result[..Self::ZERO_POINT].copy_from_slice(&scale.to_ne_bytes());
        result[Self::ZERO_POINT..].fill((-low / scale).round_ties_even() as u8);
    }
}

/// Rounds floats to 8 bits, by one scale and one zero point that a run works out.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Quantize {
    pub(crate) source: Floats,
    pub(crate) grid: [OneElement; 2],
    pub(crate) signed: bool,
}

impl Quantize {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, source, signed) = (scheduler.simd, self.source.of(reads), self.signed);
        let (scale, zero) = (self.grid[0].float(reads), reads[self.grid[1].slot][self.grid[1].at]);
        let grid = [scale, if signed { zero.cast_signed().into() } else { zero.into() }];
        scheduler.run_chunks(
            result,
            source.len(),
            source.len() / SPEED_UP,
            |range, integers, _| {
                simd.run(ToIntegers { source: &source[range], grid, signed, integers });
            },
        );
    }
}

struct ToIntegers<'a> {
    source: &'a [f32],
    grid: [f32; 2],
    signed: bool,
    integers: &'a mut [u8],
}

/// As `x as u8` or `x as i8`, which the compiler does not vectorise.
#[inline(always)]
fn saturate(x: f32, signed: bool) -> u8 {
    let (lowest, highest) = if signed { (-128.0, 127.0) } else { (0.0, 255.0) };
    let x = if x.is_nan() { 0.0 } else { x };
    let x = if x > lowest { x } else { lowest };
    let x = if x < highest { x } else { highest };
    // SAFETY: it is a number within the range of 8 bits.
    unsafe { x.to_int_unchecked::<i32>() as u8 }
}

impl SimdOp for ToIntegers<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let [scale, zero] = self.grid;
        for (integer, x) in self.integers.iter_mut().zip(self.source) {
            *integer = saturate((x / scale).round_ties_even() + zero, self.signed);
        }
    }
}
