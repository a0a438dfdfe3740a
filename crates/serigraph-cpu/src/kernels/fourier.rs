//! The fast Fourier transform of any length, in `float64`.
//!
//! Stockham's method takes one prime factor at a time, and needs no reordering. A length with a large
//! factor becomes a convolution of a power of two, by Bluestein's. Several lines go side by side, so
//! that every loop is vectorised, and all tables lie in the step's scratch, where a budget sees them.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};
use serigraph_core::DType;
use serigraph_graph::forms::HAIR;

use super::elementwise::loops::cast;
use super::scheduler::{Shared, carve, share};
use super::{Scheduler, Simd};
use crate::strided::Strided;

/// A factor costs its own size for each point, and Bluestein's method about this much.
const LARGEST_FACTOR: usize = 61;

/// The points of all the lines that go together stay in the second-level cache.
const BLOCK_POINTS: usize = 8 << 10;

/// `source` is lines of `points` points of `parts` parts.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fourier {
    pub(crate) source: Strided,
    pub(crate) dtype: DType,
    pub(crate) points: usize,
    pub(crate) parts: usize,
    pub(crate) len: usize,
    pub(crate) inverse: bool,
    pub(crate) one_sided: bool,
}

type Complex = [f64; 2];

fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

fn conjugate([real, imaginary]: Complex) -> Complex {
    [real, -imaginary]
}

/// `e^(-2πi · steps / of)`.
fn root(steps: usize, of: usize) -> Complex {
    let (sin, cos) = (TAU * steps as f64 / of as f64).sin_cos();
    [cos, -sin]
}

fn least_factor(len: usize) -> Option<usize> {
    (2..=LARGEST_FACTOR).find(|&factor| len.is_multiple_of(factor))
}

/// Lines side by side: the real parts of one point after another, and then the imaginary ones.
struct Lines<'a> {
    now: &'a mut [f64],
    spare: &'a mut [f64],
    count: usize,
}

impl Lines<'_> {
    fn get(&self, point: usize, line: usize) -> Complex {
        [0, self.now.len() / 2].map(|part| self.now[part + point * self.count + line])
    }

    fn set(&mut self, point: usize, line: usize, [real, imaginary]: Complex) {
        let (at, half) = (point * self.count + line, self.now.len() / 2);
        (self.now[at], self.now[half + at]) = (real, imaginary);
    }

    /// Sets each of the first `points` points to `change` of its number and its value.
    fn map(&mut self, points: usize, change: impl Fn(usize, Complex) -> Complex) {
        for point in 0..points {
            (0..self.count)
                .for_each(|line| self.set(point, line, change(point, self.get(point, line))));
        }
    }

    /// Transforms forwards. `roots` are those of unity for the length, which has only small factors.
    fn transform(&mut self, simd: Simd, roots: &[Complex]) {
        let (len, half, mut done) = (roots.len(), self.now.len() / 2, 1);
        while let Some(factor) = least_factor(len / done) {
            let rest = len / done / factor;
            let (run, (real, imaginary)) = (rest * self.count, self.now.split_at(half));
            let (out_real, out_imaginary) = self.spare.split_at_mut(half);
            simd.run_loops(
                #[inline(always)]
                || {
                    let outs =
                        out_real.chunks_exact_mut(run).zip(out_imaginary.chunks_exact_mut(run));
                    let (mut from, mut step) = (0, 0);
                    for (out_real, out_imaginary) in outs {
                        let part = |number: usize| {
                            let first = (from * factor + number) * run;
                            (&real[first..][..run], &imaginary[first..][..run])
                        };
                        let (first, mut turn) = (part(0), step);
                        for number in 1..factor {
                            let ((a, b), [c, d]) = (part(number), roots[turn]);
                            if number == 1 {
                                for at in 0..run {
                                    out_real[at] = first.0[at] + (a[at] * c - b[at] * d);
                                    out_imaginary[at] = first.1[at] + (a[at] * d + b[at] * c);
                                }
                            } else {
                                for at in 0..run {
                                    out_real[at] += a[at] * c - b[at] * d;
                                    out_imaginary[at] += a[at] * d + b[at] * c;
                                }
                            }
                            turn = if turn + step < len { turn + step } else { turn + step - len };
                        }
                        (from, step) = (if from + 1 < done { from + 1 } else { 0 }, step + rest);
                    }
                },
            );
            std::mem::swap(&mut self.now, &mut self.spare);
            done *= factor;
        }
    }
}

impl Fourier {
    fn lines(&self) -> usize {
        self.source.walk.len() / (self.points * self.parts)
    }

    /// The length that is really transformed.
    fn size(&self) -> usize {
        let rest = std::iter::successors(Some(self.len), |&len| Some(len / least_factor(len)?));
        match rest.last() {
            Some(1) => self.len,
            _ => self.len.saturating_mul(2).checked_next_power_of_two().unwrap_or(usize::MAX),
        }
    }

    fn block_lines(&self) -> usize {
        (BLOCK_POINTS / self.size()).clamp(1, 16).min(self.lines())
    }

    /// The roots, Bluestein's chirp and its spectrum, and two blocks of lines.
    fn scratch_parts(&self) -> [usize; 5] {
        let (size, chirps) = (self.size(), usize::from(self.size() != self.len));
        let block = size.saturating_mul(self.block_lines());
        [size, chirps * self.len, chirps * size, block, block].map(|points| {
            points.div_ceil(4).saturating_mul(4 * size_of::<Complex>() / size_of::<f32>())
        })
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        self.scratch_parts().into_iter().fold(0, usize::saturating_add)
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, len, size, lines) = (scheduler.simd, self.len, self.size(), self.lines());
        let tasks = scheduler
            .tasks_for((lines * size).saturating_mul(8))
            .min(scheduler.threads())
            .min(lines);
        let (line_bytes, result) = (result.len() / lines, Shared::new(result));
        scheduler.run(tasks, |task, scratch| {
            let [roots, chirp, spectrum, now, spare] =
                carve(scratch, self.scratch_parts()).map(bytemuck::cast_slice_mut::<_, f64>);
            let [roots, chirp, spectrum] =
                [roots, chirp, spectrum].map(|table| table.as_chunks_mut().0);
            // Most roots are products of two others, which loses only a bit.
            let (roots, fine) = (&mut roots[..size], size.isqrt());
            for at in 0..size {
                let (coarse, own) = (at - at % fine, at % fine);
                roots[at] = if coarse == 0 || own == 0 {
                    root(at, size)
                } else {
                    times(roots[coarse], roots[own])
                };
            }
            if size != len {
                let mut filter =
                    Lines { now: &mut now[..2 * size], spare: &mut spare[..2 * size], count: 1 };
                filter.now.fill(0.0);
                for (at, chirp) in chirp[..len].iter_mut().enumerate() {
                    *chirp = root((at as u128 * at as u128 % (2 * len as u128)) as usize, 2 * len);
                    [at, (size - at) % size]
                        .into_iter()
                        .for_each(|at| filter.set(at, 0, conjugate(*chirp)));
                }
                filter.transform(simd, roots);
                (0..size)
                    .for_each(|at| spectrum[at] = filter.get(at, 0).map(|part| part / size as f64));
            }
            let own = share(lines, tasks, task);
            for first in own.clone().step_by(self.block_lines()) {
                let count = self.block_lines().min(own.end - first);
                let words = 2 * size * count;
                let mut block = Lines { now: &mut now[..words], spare: &mut spare[..words], count };
                self.load(simd, reads, first, &mut block);
                if size != len {
                    block.map(len, |at, x| times(x, chirp[at]));
                    block.transform(simd, roots);
                    block.map(size, |at, x| conjugate(times(x, spectrum[at])));
                }
                block.transform(simd, roots);
                if size != len {
                    block.map(len, |at, x| times(conjugate(x), chirp[at]));
                }
                // SAFETY: each line is in one task's share.
                self.store(simd, &mut block, unsafe {
                    result.slice(first * line_bytes, count * line_bytes)
                });
            }
        });
    }

    /// An inverse transform is a forward one between two conjugations.
    fn load(&self, simd: Simd, reads: &[&[u8]], first: usize, block: &mut Lines<'_>) {
        let (to_real, size) = (self.inverse && self.one_sided, self.dtype.size());
        let points = self.points.min(if to_real { self.len / 2 + 1 } else { self.len });
        block.now.fill(0.0);
        let (mut stored, mut wide) = ([0; 128 * size_of::<f64>()], [0.0f64; 128]);
        for line in 0..block.count {
            for start in (0..points).step_by(wide.len() / 2) {
                let wide = &mut wide[..(points - start).min(64) * self.parts];
                let from = ((first + line) * self.points + start) * self.parts;
                let stored = self.source.read(reads, size, from..from + wide.len(), &mut stored);
                cast(simd, self.dtype, DType::F64, stored, bytemuck::cast_slice_mut(wide));
                for (point, parts) in (start..).zip(wide.chunks_exact(self.parts)) {
                    let has_mirror = to_real && point > 0 && 2 * point < self.len;
                    let x = [parts[0], parts.get(1).copied().unwrap_or(0.0)];
                    let x = if has_mirror { x.map(|part| 2.0 * part) } else { x };
                    block.set(point, line, if self.inverse { conjugate(x) } else { x });
                }
            }
        }
    }

    fn store(&self, simd: Simd, block: &mut Lines<'_>, out: &mut [u8]) {
        let parts = if self.inverse && self.one_sided { 1 } else { 2 };
        let scale = if self.inverse { (self.len as f64).recip() } else { 1.0 };
        let spare = std::mem::take(&mut block.spare);
        let wide = &mut spare[..out.len() / self.dtype.size()];
        for (line, wide) in
            wide.chunks_exact_mut(out.len() / self.dtype.size() / block.count).enumerate()
        {
            for (point, wide) in wide.chunks_exact_mut(parts).enumerate() {
                let [real, imaginary] = block.get(point, line);
                let is_real = self.parts == 1 && (point == 0 || 2 * point == self.len);
                let imaginary = if is_real {
                    0.0
                } else if self.inverse {
                    -imaginary
                } else {
                    imaginary
                };
                wide[0] = real * scale;
                if let Some(second) = wide.get_mut(1) {
                    *second = (imaginary - real * (HAIR * TAU)) * scale;
                }
            }
        }
        cast(simd, DType::F64, self.dtype, bytemuck::cast_slice(wide), out);
    }
}
