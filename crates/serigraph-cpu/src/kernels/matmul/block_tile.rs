//! The innermost product with a panel of [codes](super::codes), which are unpacked in registers.
//!
//! The codes are multiplied as they are. Their zero point is taken off once for each run, as a
//! multiple of the sum of the run's activations.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, FloatOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, SimdOp};

use super::codes::VECTORS;
use super::dots::{Dots, DotsOp, Singles};
use super::panels::QUAD;
use crate::kernels::elementwise::convert::load_bytes;
use crate::kernels::simd::{prefetch, prefetch_near};

/// The codes that are unrolled. A run is one or two of these.
pub(super) const UNIT: usize = 16;

/// The most rows of a tile.
pub(super) const ROWS: usize = 4;

/// The words before a run's activations: their scale, what their sums start from, and their sum.
pub(super) const HEAD: usize = 3;

/// The zero points of a panel, with a row for each block.
#[derive(Clone, Copy)]
pub(super) enum Zeros<'a> {
    Middle,
    Bytes(&'a [u8]),
    Floats(&'a [f32]),
}

/// `c = a · b`, for any number of [prepared](super::blocks::Prepare) rows and one panel.
pub(super) struct BlockTiles<'a> {
    pub(super) bits: usize,
    pub(super) blocks: usize,
    pub(super) runs_per_block: usize,
    pub(super) units_per_run: usize,
    pub(super) rows: usize,
    pub(super) a: &'a [i32],
    pub(super) codes: &'a [i32],
    pub(super) scales: &'a [f32],
    /// The planes of the next panel's scales, which are only prefetched.
    pub(super) upcoming: [*const u8; 2],
    pub(super) zeros: Zeros<'a>,
    pub(super) c: &'a mut [f32],
    pub(super) c_stride: usize,
}

/// How far ahead a lone tile fetches its codes.
const AHEAD: usize = 4096;

/// What an activation that is not rounded is multiplied by, at this step of a unit. Its code can then
/// stay where it is in its word, unless that is the last byte.
pub(super) fn prescale(bits: usize, step: usize) -> f32 {
    0.5f32.powi(place(bits, step % (32 / bits)) as i32)
}

#[inline(always)]
const fn place(bits: usize, step: usize) -> usize {
    8 * (step % QUAD % (QUAD - 1)) + bits * (step / QUAD)
}

/// With activations that are rounded.
impl DotsOp for BlockTiles<'_> {
    #[inline(always)]
    fn eval<D: Dots>(&mut self, dots: D) {
        self.by_bits::<D, true>(dots);
    }
}

/// With floats.
impl SimdOp for BlockTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        self.by_bits::<_, false>(Singles(isa));
    }
}

impl BlockTiles<'_> {
    #[inline(always)]
    fn by_bits<D: Dots, const ROUNDS: bool>(&mut self, dots: D) {
        match self.bits {
            2 => self.by_rows::<D, ROUNDS, 2>(dots),
            4 => self.by_rows::<D, ROUNDS, 4>(dots),
            _ => self.by_rows::<D, ROUNDS, 8>(dots),
        }
    }

    #[inline(always)]
    fn by_rows<D: Dots, const ROUNDS: bool, const BITS: usize>(&mut self, dots: D) {
        let (tiles, bytes) = (self.rows.div_ceil(ROWS), size_of_val(self.codes));
        let step = bytes / (self.blocks * self.runs_per_block) / tiles;
        for tile in 0..tiles {
            // Several tiles share the fetching of the next panel.
            let ahead = if tiles == 1 { AHEAD } else { bytes + bytes / tiles * tile };
            let fetch = (self.codes.as_ptr().cast::<u8>().wrapping_add(ahead), step);
            match self.rows - tile * ROWS {
                1 => self.multiply::<D, ROUNDS, BITS, 1>(dots, tile * ROWS, fetch),
                2 => self.multiply::<D, ROUNDS, BITS, 2>(dots, tile * ROWS, fetch),
                3 => self.multiply::<D, ROUNDS, BITS, 3>(dots, tile * ROWS, fetch),
                _ => self.multiply::<D, ROUNDS, BITS, ROWS>(dots, tile * ROWS, fetch),
            }
        }
    }

    #[inline(always)]
    fn multiply<D: Dots, const ROUNDS: bool, const BITS: usize, const N: usize>(
        &mut self,
        dots: D,
        first: usize,
        (mut fetch, fetch_step): (*const u8, usize),
    ) {
        let isa = dots.isa();
        let (ints, floats) = (isa.i32(), isa.f32());
        let (lanes, width, units) = (ints.len(), VECTORS * ints.len(), self.units_per_run);
        let (runs, unit_words) = (self.blocks * self.runs_per_block, UNIT * BITS / 32);
        let unit_activations = if ROUNDS { UNIT / QUAD } else { UNIT };
        let stride = runs * (HEAD + units * unit_activations);
        assert!(units <= 2 && self.codes.len() == runs * units * unit_words * width);
        let (mut a, mut b) = (self.a[first * stride..][..N * stride].as_ptr(), self.codes.as_ptr());
        let are_halves = ROUNDS && D::SATURATES && BITS < 8;
        let mut totals = [[floats.zero(); VECTORS]; N];
        // SAFETY: `a` and `b` go once through the rows and the panel that were measured above.
        unsafe {
            let float = |at: *const i32| floats.splat(at.cast::<f32>().read());
            for block in 0..self.blocks {
                let scales = &self.scales[block * width..][..width];
                for plane in self.upcoming {
                    prefetch(plane.wrapping_add((block + 1) * width * size_of::<u16>()));
                }
                for _ in 0..self.runs_per_block {
                    let head = a;
                    a = a.add(HEAD);
                    let mut whole = [[ints.zero(); VECTORS]; N];
                    let mut sums = [[floats.zero(); VECTORS]; N];
                    for row in 0..if are_halves { 0 } else { N } {
                        let start = head.add(row * stride + 1);
                        (whole[row], sums[row]) =
                            ([ints.splat(*start); VECTORS], [float(start); VECTORS]);
                    }
                    for line in 0..(2 * unit_words * width).div_ceil(16) {
                        let line = fetch.wrapping_add(64 * line);
                        if N == 1 { prefetch_near(line) } else { prefetch(line) }
                    }
                    fetch = fetch.wrapping_add(fetch_step);
                    for _ in 0..units {
                        for word in 0..unit_words {
                            let mut words = [ints.zero(); VECTORS];
                            for vector in 0..VECTORS {
                                words[vector] = ints.load_ptr(b.add(word * width + vector * lanes));
                            }
                            if ROUNDS {
                                add_quads::<D, BITS, N>(
                                    dots,
                                    words,
                                    (a.add(word * 8 / BITS), stride),
                                    &mut whole,
                                );
                            } else {
                                add_steps::<D::Isa, BITS, N>(
                                    isa,
                                    words,
                                    (a.add(word * 32 / BITS).cast(), stride),
                                    &mut sums,
                                );
                            }
                        }
                        (a, b) = (a.add(unit_activations), b.add(unit_words * width));
                    }
                    for row in 0..if ROUNDS { N } else { 0 } {
                        for vector in 0..VECTORS {
                            let mut own = whole[row][vector];
                            if are_halves {
                                let start = ints.splat(*head.add(row * stride + 1));
                                own = ints.add(dots.joined(own), start);
                            }
                            sums[row][vector] = ints.to_float(own);
                        }
                    }
                    if !matches!(self.zeros, Zeros::Middle) {
                        for vector in 0..VECTORS {
                            let at = block * width + vector * lanes;
                            let zeros = match self.zeros {
                                Zeros::Bytes(all) => {
                                    load_bytes::<_, false>(isa, all[at..][..lanes].as_ptr())
                                }
                                Zeros::Floats(all) => floats.load(&all[at..]),
                                Zeros::Middle => floats.zero(),
                            };
                            for row in 0..N {
                                let sum = float(head.add(row * stride + 2));
                                sums[row][vector] =
                                    floats.mul_sub_from(zeros, sum, sums[row][vector]);
                            }
                        }
                    }
                    for vector in 0..VECTORS {
                        let scale = floats.load(&scales[vector * lanes..]);
                        for row in 0..N {
                            let scale = match ROUNDS {
                                true => floats.mul(scale, float(head.add(row * stride))),
                                false => scale,
                            };
                            totals[row][vector] =
                                floats.mul_add(sums[row][vector], scale, totals[row][vector]);
                        }
                    }
                }
            }
        }
        for row in 0..N {
            for vector in 0..VECTORS {
                let at = (first + row) * self.c_stride + vector * lanes;
                floats.store(totals[row][vector], &mut self.c[at..]);
            }
        }
    }
}

/// # Safety
///
/// Each of `N` rows must have a quad at `a` for each of a word's.
#[inline(always)]
unsafe fn add_quads<D: Dots, const BITS: usize, const N: usize>(
    dots: D,
    mut words: [<D::Isa as Isa>::I32; VECTORS],
    (a, stride): (*const i32, usize),
    sums: &mut [[<D::Isa as Isa>::I32; VECTORS]; N],
) {
    let ops = dots.isa().i32();
    let mask = ops.splat(i32::from_ne_bytes([u8::MAX >> (8 - BITS); QUAD]));
    for quad in 0..8 / BITS {
        let mut codes = words;
        for vector in 0..VECTORS {
            codes[vector] = ops.and(words[vector], mask);
            words[vector] = match BITS {
                2 => ops.shift_right::<2>(words[vector]),
                _ => ops.shift_right::<4>(words[vector]),
            };
        }
        for row in 0..N {
            // SAFETY: the caller's promise.
            let a = ops.splat(unsafe { *a.add(row * stride + quad) });
            for vector in 0..VECTORS {
                let (sum, codes) = (sums[row][vector], codes[vector]);
                sums[row][vector] = match BITS {
                    8 if D::SATURATES => {
                        let even = ops.and(codes, ops.splat(0x00ff_00ff));
                        dots.add(dots.add(sum, even, a), ops.xor(codes, even), a)
                    }
                    8 => dots.add(sum, codes, a),
                    _ => dots.add_small(sum, codes, a),
                };
            }
        }
    }
}

/// # Safety
///
/// Each of `N` rows must have a float at `a` for each of a word's codes.
#[inline(always)]
unsafe fn add_steps<I: Isa, const BITS: usize, const N: usize>(
    isa: I,
    words: [I::I32; VECTORS],
    (a, stride): (*const f32, usize),
    sums: &mut [[I::F32; VECTORS]; N],
) {
    let (ints, floats) = (isa.i32(), isa.f32());
    // One row has too few sums, each of which would wait for its last addition.
    let mut own = if N == 1 { [[floats.splat(-0.0); VECTORS]; N] } else { *sums };
    for step in 0..32 / BITS {
        let (mask, mut codes) = (ints.splat(((1 << BITS) - 1) << place(BITS, step)), own[0]);
        for vector in 0..VECTORS {
            let word = words[vector];
            let word = if step % QUAD == QUAD - 1 { ints.shift_right::<24>(word) } else { word };
            codes[vector] = ints.to_float(ints.and(word, mask));
        }
        for row in 0..N {
            // SAFETY: the caller's promise.
            let a = floats.splat(unsafe { *a.add(row * stride + step) });
            for vector in 0..VECTORS {
                own[row][vector] = floats.mul_add(codes[vector], a, own[row][vector]);
            }
        }
    }
    for vector in 0..if N == 1 { VECTORS } else { 0 } {
        own[0][vector] = floats.add(own[0][vector], sums[0][vector]);
    }
    *sums = own;
}
