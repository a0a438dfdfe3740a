//! The innermost 8-bit product: a tile of `int32` sums that stays in registers.
//!
//! Each lane multiplies a quad of unsigned integers by a quad of signed ones. An instruction set
//! that cannot do so at once takes the quads in parts, widened, so that nothing ever saturates.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};
use rten_simd::ops::{BitOps, IntOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd as _, SimdOp};

use super::panels::QUAD;
use super::tile::TILE_ROWS;
use crate::kernels::Simd;

/// The instructions that multiply integers. Holding one proves that this processor has them.
#[derive(Clone, Copy)]
pub(crate) struct Multiplier {
    simd: Simd,
    vnni: bool,
}

impl Multiplier {
    pub(crate) fn best(simd: Simd) -> Self {
        match simd {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(_) => Self { simd, vnni: is_x86_feature_detected!("avx512vnni") },
            _ => Self::plainest(simd),
        }
    }

    pub(crate) fn plainest(simd: Simd) -> Self {
        Self { simd, vnni: false }
    }

    /// The parts in which it takes a quad.
    pub(crate) fn parts(self) -> usize {
        match self.simd {
            _ if self.vnni => 1,
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(_) | Simd::Avx2(_) => 2,
            _ => QUAD,
        }
    }

    /// Writes a row as a tile reads it: a plane of words for each part, padded with zeros. Signed
    /// integers become 128 higher.
    pub(crate) fn stage(self, integers: &[u8], signed: bool, planes: &mut [u32]) {
        self.simd.run(Stage { integers, signed, parts: self.parts(), planes });
    }

    /// The sum of a row, as [`stage`](Self::stage) would leave it.
    pub(crate) fn sum(self, integers: &[u8], signed: bool) -> i32 {
        self.simd.run(Sum { integers, signed })
    }

    #[inline]
    pub(crate) fn multiply(self, tile: &mut IntegerTile<'_>) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")]
        fn vnni(isa: Avx512Isa, tile: &mut IntegerTile<'_>) {
            tile.run(Vnni(isa));
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq")]
        fn avx512(isa: Avx512Isa, tile: &mut IntegerTile<'_>) {
            tile.run(Pairs(isa));
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        fn avx2(isa: Avx2Isa, tile: &mut IntegerTile<'_>) {
            tile.run(Pairs(isa));
        }
        match self.simd {
            // SAFETY: the token is only made on a processor with AVX-512, and `best` found VNNI.
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(isa) if self.vnni => unsafe { vnni(isa, tile) },
            // SAFETY: the token is only made on a processor with these features.
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512(isa) => unsafe { avx512(isa, tile) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2(isa) => unsafe { avx2(isa, tile) },
            #[cfg(target_arch = "aarch64")]
            Simd::Neon(isa) => tile.run(Singles(isa)),
            Simd::Portable(isa) => tile.run(Singles(isa)),
        }
    }
}

struct Stage<'a> {
    integers: &'a [u8],
    signed: bool,
    parts: usize,
    planes: &'a mut [u32],
}

impl SimdOp for Stage<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let (quads, rest) = self.integers.as_chunks::<QUAD>();
        let flip = if self.signed { 0x80 } else { 0 };
        let mask = match self.parts {
            1 => u32::MAX,
            2 => 0x00ff_00ff,
            _ => 0xff,
        };
        let mut last = [flip; QUAD];
        last[..rest.len()].copy_from_slice(rest);
        let planes = self.planes.chunks_exact_mut(self.integers.len().div_ceil(QUAD));
        for (part, plane) in planes.take(self.parts).enumerate() {
            let flips = u32::from_le_bytes([flip; QUAD]);
            let word = |quad| (u32::from_le_bytes(quad) ^ flips) >> (8 * part) & mask;
            for (out, &quad) in plane.iter_mut().zip(quads) {
                *out = word(quad);
            }
            plane[quads.len()..].fill(word(last));
        }
    }
}

struct Sum<'a> {
    integers: &'a [u8],
    signed: bool,
}

impl SimdOp for Sum<'_> {
    type Output = i32;

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) -> i32 {
        let (flip, mut sum) = (if self.signed { 0x80 } else { 0 }, 0i32);
        for &integer in self.integers {
            sum = sum.wrapping_add((integer ^ flip).into());
        }
        sum
    }
}

type Words<D> = <<D as Dots>::Isa as Isa>::I32;

/// Dot products within each lane.
trait Dots: Copy {
    type Isa: Isa;
    const PARTS: usize;

    fn isa(self) -> Self::Isa;

    /// One part of each quad of signed integers, widened.
    fn part(self, quads: Words<Self>, part: usize) -> Words<Self>;

    /// `sums`, plus the dot products of a part of unsigned integers and a part of signed ones.
    fn add(self, sums: Words<Self>, unsigned: Words<Self>, signed: Words<Self>) -> Words<Self>;
}

/// A whole quad at a time. It is made only where VNNI has been found.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Vnni(Avx512Isa);

#[cfg(target_arch = "x86_64")]
impl Dots for Vnni {
    type Isa = Avx512Isa;
    const PARTS: usize = 1;

    #[inline(always)]
    fn isa(self) -> Avx512Isa {
        self.0
    }

    #[inline(always)]
    fn part(self, quads: Words<Self>, _: usize) -> Words<Self> {
        quads
    }

    #[inline(always)]
    fn add(self, sums: Words<Self>, unsigned: Words<Self>, signed: Words<Self>) -> Words<Self> {
        // SAFETY: `self` proves the instruction.
        unsafe { x86::_mm512_dpbusd_epi32(sums.0, unsigned.0, signed.0) }.into()
    }
}

/// The even integers as 16-bit numbers, and then the odd ones.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Pairs<I>(I);

#[cfg(target_arch = "x86_64")]
macro_rules! pairs {
    ($($isa:ident $multiply:ident),*) => {$(
        impl Dots for Pairs<$isa> {
            type Isa = $isa;
            const PARTS: usize = 2;

            #[inline(always)]
            fn isa(self) -> $isa {
                self.0
            }

            #[inline(always)]
            fn part(self, quads: Words<Self>, part: usize) -> Words<Self> {
                let (ops, pairs) = (self.0.i16(), quads.reinterpret_cast());
                let high = if part == 0 { ops.shift_left::<8>(pairs) } else { pairs };
                ops.shift_right::<8>(high).reinterpret_cast()
            }

            #[inline(always)]
            fn add(self, sums: Words<Self>, a: Words<Self>, b: Words<Self>) -> Words<Self> {
                // SAFETY: the token proves the instruction.
                self.0.i32().add(sums, unsafe { x86::$multiply(a.0, b.0) }.into())
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pairs!(Avx512Isa _mm512_madd_epi16, Avx2Isa _mm256_madd_epi16);

/// Each integer as a 32-bit number.
#[derive(Clone, Copy)]
struct Singles<I>(I);

impl<I: Isa> Dots for Singles<I> {
    type Isa = I;
    const PARTS: usize = QUAD;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn part(self, quads: I::I32, part: usize) -> I::I32 {
        let ops = self.0.i32();
        ops.shift_right::<24>(match part {
            0 => ops.shift_left::<24>(quads),
            1 => ops.shift_left::<16>(quads),
            2 => ops.shift_left::<8>(quads),
            _ => quads,
        })
    }

    #[inline(always)]
    fn add(self, sums: I::I32, unsigned: I::I32, signed: I::I32) -> I::I32 {
        let ops = self.0.i32();
        ops.add(sums, ops.mul(unsigned, signed))
    }
}

/// A row of the left matrix, as unsigned integers.
#[derive(Clone, Copy, Default)]
pub(crate) struct IntegerRow<'a> {
    /// As [`Multiplier::stage`] leaves it.
    pub(crate) planes: &'a [u8],
    pub(crate) zero: i32,
    /// The sum of its integers, each less `zero`. Only the columns' zero points need it.
    pub(crate) sum: i32,
}

/// `c = (a - a's zeros) · (b - b's zeros)`, where `b` is one packed panel. Sums wrap.
pub(crate) struct IntegerTile<'a> {
    /// 1 to [`TILE_ROWS`].
    pub(crate) a: &'a [IntegerRow<'a>],
    pub(crate) quads: usize,
    /// 1 to 4 whole vectors wide.
    pub(crate) b: &'a [i32],
    /// Empty if all are zero.
    pub(crate) b_zeros: &'a [i32],
    /// Dense rows, as wide as `b`.
    pub(crate) c: &'a mut [f32],
    /// Whether `c` gets the sums' values, or their bits.
    pub(crate) converts: bool,
    /// Memory to fetch for a later tile meanwhile: at most a cache line for each quad.
    pub(crate) upcoming: &'a [i32],
}

impl IntegerTile<'_> {
    #[inline(always)]
    fn run<D: Dots>(&mut self, dots: D) {
        match self.b.len() / (self.quads + 1) / dots.isa().i32().len() {
            1 => self.by_rows::<D, 1>(dots),
            2 => self.by_rows::<D, 2>(dots),
            3 => self.by_rows::<D, 3>(dots),
            _ => self.by_rows::<D, 4>(dots),
        }
    }

    #[inline(always)]
    fn by_rows<D: Dots, const VECTORS: usize>(&mut self, dots: D) {
        match self.a.len() {
            1 => self.multiply::<D, 1, VECTORS>(dots),
            2 => self.multiply::<D, 2, VECTORS>(dots),
            3 => self.multiply::<D, 3, VECTORS>(dots),
            4 => self.multiply::<D, 4, VECTORS>(dots),
            5 => self.multiply::<D, 5, VECTORS>(dots),
            _ => self.multiply::<D, TILE_ROWS, VECTORS>(dots),
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]
    fn multiply<D: Dots, const ROWS: usize, const VECTORS: usize>(&mut self, dots: D) {
        let (ops, quads) = (dots.isa().i32(), self.quads);
        let (lanes, width) = (ops.len(), VECTORS * ops.len());
        assert!(self.a.len() == ROWS && self.b.len() == (quads + 1) * width);
        assert!(self.a.iter().all(|row| row.planes.len() >= D::PARTS * quads * QUAD));
        assert!(self.c.len() >= ROWS * width);
        assert!(self.b_zeros.is_empty() || self.b_zeros.len() >= width);
        let a: [*const i32; ROWS] = std::array::from_fn(|row| self.a[row].planes.as_ptr().cast());
        let (b, c) = (self.b.as_ptr(), self.c.as_mut_ptr());
        let fetch_step = size_of_val(self.upcoming).div_ceil(quads.max(1));
        let mut fetch = if fetch_step == 0 { b } else { self.upcoming.as_ptr() }.cast::<u8>();

        let mut sums = [[ops.zero(); VECTORS]; ROWS];
        // SAFETY: the assertions above cover the furthest element of each slice that is used here.
        unsafe {
            for vector in 0..VECTORS {
                let column_sums = ops.load_ptr(b.add(quads * width + vector * lanes));
                for row in 0..ROWS {
                    let zero = ops.splat(self.a[row].zero.wrapping_neg());
                    sums[row][vector] = ops.mul(column_sums, zero);
                }
            }
            if !self.b_zeros.is_empty() {
                for vector in 0..VECTORS {
                    let zeros = ops.load_ptr(self.b_zeros.as_ptr().add(vector * lanes));
                    for row in 0..ROWS {
                        let excess = ops.mul(zeros, ops.splat(self.a[row].sum));
                        sums[row][vector] = ops.sub(sums[row][vector], excess);
                    }
                }
            }
            for quad in 0..quads {
                super::tile::prefetch(fetch);
                fetch = fetch.wrapping_add(fetch_step);
                for part in 0..D::PARTS {
                    let mut b_row = [ops.zero(); VECTORS];
                    for vector in 0..VECTORS {
                        let integers = ops.load_ptr(b.add(quad * width + vector * lanes));
                        b_row[vector] = dots.part(integers, part);
                    }
                    for row in 0..ROWS {
                        let a = ops.splat(a[row].add(part * quads + quad).read_unaligned());
                        for vector in 0..VECTORS {
                            sums[row][vector] = dots.add(sums[row][vector], a, b_row[vector]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let sums = sums[row][vector];
                    let out =
                        if self.converts { ops.to_float(sums) } else { sums.reinterpret_cast() };
                    dots.isa().f32().store_ptr(out, c.add(row * width + vector * lanes));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::{Capabilities, DType};
    use serigraph_device::lowering::Dim;

    use super::*;
    use crate::kernels::Panels;

    /// The suite reaches only the best multiplier of each instruction set.
    #[test]
    fn every_multiplier_is_exact_even_where_sums_wrap() {
        let sets = [Capabilities::all(), Capabilities::AVX2, Capabilities::empty()];
        let multipliers = sets.map(Simd::widest).into_iter();
        let multipliers =
            multipliers.flat_map(|simd| [Multiplier::best(simd), Multiplier::plainest(simd)]);
        let mixed: fn(usize) -> u8 = |at| (at * at / 3 + at * 89) as u8;
        let cases = [(23usize, mixed), (40_001, |_| 0xff)];
        for (multiplier, (depth, integer)) in multipliers.flat_map(|m| cases.map(|case| (m, case)))
        {
            let (simd, quads) = (multiplier.simd, depth.div_ceil(QUAD));
            let width = simd.tile_columns();
            let a = Vec::from_iter((0..TILE_ROWS * depth).map(integer));
            let b = Vec::from_iter((0..depth * width).map(|at| integer(at + 7) ^ 0x7f));
            let dims = [Dim { len: depth, stride: width as isize }, Dim { len: width, stride: 1 }];
            let mut panel = vec![0i32; (quads + 1) * width];
            Panels::new(simd, 0, &[], &dims[..1], dims[1])
                .of_integers(DType::I8)
                .pack_all(&b, bytemuck::cast_slice_mut(&mut panel));
            let mut planes = vec![vec![0; quads * multiplier.parts()]; TILE_ROWS];
            let rows = planes.iter_mut().zip(a.chunks(depth)).zip(0..).map(|((out, row), zero)| {
                multiplier.stage(row, false, out);
                let sum = multiplier.sum(row, false) - zero * depth as i32;
                IntegerRow { planes: bytemuck::cast_slice(out), zero, sum }
            });
            let (rows, mut c) = (Vec::from_iter(rows), vec![0.0; TILE_ROWS * width]);
            let b_zeros = Vec::from_iter((0..width as i32).map(|column| 127 - column));
            multiplier.multiply(&mut IntegerTile {
                a: &rows,
                quads,
                b: &panel,
                b_zeros: &b_zeros,
                c: &mut c,
                converts: false,
                upcoming: &[],
            });
            for (at, sum) in c.iter().enumerate() {
                let (row, column) = (at / width, at % width);
                let term = |k: usize| {
                    (i64::from(a[row * depth + k]) - row as i64)
                        * i64::from(i32::from(b[k * width + column] as i8) - b_zeros[column])
                };
                let expected = (0..depth).map(term).sum::<i64>() as u32;
                assert_eq!(sum.to_bits(), expected, "{simd:?}, {} parts", multiplier.parts());
            }
        }
    }
}
