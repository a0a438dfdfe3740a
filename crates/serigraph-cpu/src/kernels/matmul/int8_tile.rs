//! The innermost 8-bit product: a tile of `int32` sums that stays in registers.
//!
//! Each lane multiplies a quad of unsigned integers by a quad of signed ones. The sums are exact on
//! every instruction set: x86's byte multiply, which saturates, is only given what
//! [packing has shown](Headroom) to be safe.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, ToFloat};
use rten_simd::{Isa, Simd as _};

use super::dots::{Dots, DotsOp, Words};
use super::panels::{Headroom, PanelShape, QUAD};
use super::tile::TILE_ROWS;
use crate::kernels::Simd;
use crate::kernels::simd::prefetch;

pub(super) const WORDS_PER_CACHE_LINE: usize = 16;

const LINE_BYTES: usize = size_of::<[i32; WORDS_PER_CACHE_LINE]>();

/// Evenly spaced rows of unsigned integers, each of which has whole quads.
#[derive(Clone, Copy)]
pub(super) struct ByteRows<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) stride: usize,
    pub(super) count: usize,
}

/// `c = starts + a · b`, where `b` is some packed panels. Sums wrap.
pub(super) struct IntegerTile<'a> {
    /// They go through each panel [`TILE_ROWS`] at a time, less what the dot product [takes
    /// off](crate::kernels::Simd::lowers_bytes_by) them.
    pub(super) a: ByteRows<'a>,
    pub(super) shape: PanelShape,
    /// Those of all the panels, in whole vectors.
    pub(super) columns: usize,
    pub(super) b: &'a [i32],
    /// One for each column.
    pub(super) starts: &'a [i32],
    pub(super) c: &'a mut [f32],
    pub(super) c_stride: usize,
    /// Whether `c` gets the sums' values, or their bits.
    pub(super) converts: bool,
    /// Memory to fetch for later meanwhile, at about a cache line for each quad. What is left stays.
    pub(super) upcoming: &'a [i32],
}

/// What the tiles of one panel share.
struct Panel<'a> {
    quads: usize,
    b: *const i32,
    headrooms: &'a [u8],
    starts: &'a [i32],
    /// The next line to prefetch.
    fetch: *const u8,
    /// The next row of each, and the distance to the one after.
    a: (*const u8, usize),
    c: (*mut f32, usize),
    converts: bool,
}

impl DotsOp for IntegerTile<'_> {
    #[inline(always)]
    fn eval<D: Dots>(&mut self, dots: D) {
        let (lanes, quads, rows) = (dots.isa().i32().len(), self.shape.quads(), self.a.count);
        assert!((rows - 1) * self.a.stride + quads * QUAD <= self.a.bytes.len());
        assert!((rows - 1) * self.c_stride + self.columns <= self.c.len());
        let (mut rest, lines) = (self.b, quads * rows.div_ceil(TILE_ROWS));
        for column in (0..self.columns).step_by(self.shape.width) {
            let width = self.shape.width.min(self.columns - column);
            let b = rest.split_off(..self.shape.packed_rows() * width).expect("it has its panels");
            let fetched = self.upcoming.len().min(lines * WORDS_PER_CACHE_LINE);
            let upcoming = self.upcoming.split_off(..fetched).filter(|own| !own.is_empty());
            let panel = Panel {
                quads,
                b: b.as_ptr(),
                headrooms: &bytemuck::cast_slice(&b[(quads + 1) * width..])[..quads.div_ceil(2)],
                starts: &self.starts[column..][..width],
                fetch: upcoming.unwrap_or(b).as_ptr().cast(),
                a: (self.a.bytes.as_ptr(), self.a.stride),
                c: (self.c[column..].as_mut_ptr(), self.c_stride),
                converts: self.converts,
            };
            // SAFETY: `a` and `c` were seen to hold the rows, and `b` the quads.
            unsafe {
                match width / lanes {
                    1 => panel.by_rows::<D, 1>(dots, rows),
                    3 if lanes != 8 => panel.by_rows::<D, 3>(dots, rows),
                    4 if lanes != 8 => panel.by_rows::<D, 4>(dots, rows),
                    _ => panel.by_rows::<D, 2>(dots, rows),
                }
            }
        }
    }
}

impl Panel<'_> {
    /// # Safety
    ///
    /// `a` must have so many `rows` of its quads, and `c` of its columns. `b` must have its quads.
    #[inline(always)]
    unsafe fn by_rows<D: Dots, const VECTORS: usize>(mut self, dots: D, rows: usize) {
        assert!(self.starts.len() == VECTORS * dots.isa().i32().len());
        // SAFETY: the caller's promise. The tiles add up to its rows.
        unsafe {
            // Two quads at a time leave registers for only half a tile.
            let most = if D::SATURATES { TILE_ROWS / 2 } else { TILE_ROWS };
            for _ in 0..rows / most {
                match D::SATURATES {
                    true => self.multiply::<D, 3, VECTORS>(dots),
                    false => self.multiply::<D, TILE_ROWS, VECTORS>(dots),
                }
            }
            match rows % most {
                0 => {}
                1 => self.multiply::<D, 1, VECTORS>(dots),
                2 => self.multiply::<D, 2, VECTORS>(dots),
                3 => self.multiply::<D, 3, VECTORS>(dots),
                4 => self.multiply::<D, 4, VECTORS>(dots),
                _ => self.multiply::<D, 5, VECTORS>(dots),
            }
        }
    }

    /// Does the next `ROWS` rows.
    ///
    /// # Safety
    ///
    /// As for [`by_rows`](Self::by_rows).
    #[inline(always)]
    unsafe fn multiply<D: Dots, const ROWS: usize, const VECTORS: usize>(&mut self, dots: D) {
        let (ops, floats, quads) = (dots.isa().i32(), dots.isa().f32(), self.quads);
        let (lanes, width) = (ops.len(), VECTORS * ops.len());
        let mut a = [std::ptr::null::<i32>(); ROWS];
        for row in 0..ROWS {
            (a[row], self.a.0) = (self.a.0.cast(), self.a.0.wrapping_add(self.a.1));
        }
        let (mut sums, mut fetch) = ([ops.load_many::<VECTORS>(self.starts); ROWS], self.fetch);

        // These take the number of one of the quads.
        macro_rules! left {
            ($row:expr, $quad:expr) => {
                // SAFETY: the caller's promise.
                ops.splat(unsafe { a[$row].add($quad).read_unaligned() })
            };
        }
        macro_rules! right {
            ($quad:expr) => {
                // SAFETY: as above.
                ops.load_many::<VECTORS>(unsafe {
                    std::slice::from_raw_parts(self.b.add($quad * width), width)
                })
            };
        }
        macro_rules! add {
            ($quad:expr, $b:expr) => {{
                let b: [Words<D>; VECTORS] = $b;
                for row in 0..ROWS {
                    let a = left!(row, $quad);
                    for vector in 0..VECTORS {
                        sums[row][vector] = dots.add(sums[row][vector], a, b[vector]);
                    }
                }
            }};
        }
        macro_rules! fetch {
            () => {
                prefetch(fetch);
                fetch = fetch.wrapping_add(LINE_BYTES);
            };
        }
        let mut quad = 0;
        while D::SATURATES && quad < quads {
            let headroom = self.headrooms[quad / 2];
            let fours = usize::from(headroom.saturating_sub(Headroom::PAIRS));
            if fours > 0 && quad + 1 < quads {
                let end = (quad + 2 * fours).min(quads & !1);
                while quad != end {
                    fetch!();
                    let b = [right!(quad), right!(quad + 1)];
                    for row in 0..ROWS {
                        let own = [left!(row, quad), left!(row, quad + 1)];
                        for vector in 0..VECTORS {
                            let b = [b[0][vector], b[1][vector]];
                            sums[row][vector] = dots.add_two(sums[row][vector], own, b);
                        }
                    }
                    quad += 2;
                }
                continue;
            }
            fetch!();
            if headroom != Headroom::SINGLES && quad + 1 < quads {
                add!(quad, right!(quad));
                add!(quad + 1, right!(quad + 1));
                quad += 2;
                continue;
            }
            for quad in quad..quads.min(quad + 2) {
                // The odd integers go first, and then the even ones.
                let [mut even, mut odd] = [right!(quad); 2];
                for vector in 0..VECTORS {
                    even[vector] = ops.and(even[vector], ops.splat(0x00ff_00ff));
                    odd[vector] = ops.xor(odd[vector], even[vector]);
                }
                add!(quad, odd);
                add!(quad, even);
            }
            quad += 2;
        }
        for quad in quad..if D::SATURATES { 0 } else { quads } {
            fetch!();
            add!(quad, right!(quad));
        }
        self.fetch = fetch;

        macro_rules! store {
            (|$sum:ident| $value:expr) => {
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let $sum = sums[row][vector];
                        // SAFETY: the caller's promise.
                        unsafe { floats.store_ptr($value, self.c.0.add(vector * lanes)) };
                    }
                    self.c.0 = self.c.0.wrapping_add(self.c.1);
                }
            };
        }
        match self.converts {
            true => store!(|sum| ops.to_float(sum)),
            false => store!(|sum| sum.reinterpret_cast()),
        }
    }
}

/// What a row's sums still hold of the zero points, once a shared one of the rows has been taken off.
pub(super) struct Correction<'a> {
    pub(super) row: &'a [u8],
    pub(super) zero: i32,
    pub(super) shared_zero: i32,
    pub(super) column_zeros: &'a [i32],
    pub(super) column_totals: &'a [i32],
}

impl Correction<'_> {
    /// `sums` hold the bits of integers, and get their values if it `converts`.
    pub(super) fn apply(self, simd: Simd, sums: &mut [f32], converts: bool) {
        simd.run_loops(
            #[inline(always)]
            || {
                let total = self.row.iter().fold(0i32, |sum, &byte| sum.wrapping_add(byte.into()));
                let total = total.wrapping_sub(self.zero.wrapping_mul(self.row.len() as i32));
                let columns = self.column_zeros.iter().zip(self.column_totals);
                let more = self.zero - self.shared_zero;
                for (sum, (zero, own)) in sums.iter_mut().zip(columns) {
                    let excess = match more {
                        0 => zero.wrapping_mul(total),
                        _ => zero.wrapping_mul(total).wrapping_add(own.wrapping_mul(more)),
                    };
                    let exact = sum.to_bits().cast_signed().wrapping_sub(excess);
                    *sum =
                        if converts { exact as f32 } else { f32::from_bits(exact.cast_unsigned()) };
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::{Capabilities, DType};
    use serigraph_device::lowering::Dim;

    use super::*;
    use crate::kernels::Panels;

    #[test]
    fn every_multiplier_is_exact_at_each_headroom_and_where_sums_wrap() {
        let vectors = [Capabilities::AVX512, Capabilities::AVX2, Capabilities::NEON];
        let sets = vectors.into_iter().flat_map(|set| [set, set | Capabilities::BYTE_DOTS]);
        let mixed: fn(usize) -> u8 = |at| (at * at / 3 + at * 89) as u8;
        // Each weight is the largest that leaves one headroom, or the next.
        let edges = [32i8, 33, 64, 65, 127].into_iter().flat_map(|weight| [weight, -weight]);
        let edges = edges.chain([-128]).map(|weight| (21, Some(weight)));
        let cases = Vec::from_iter(edges.chain([(23, None), (70_001usize, Some(-128))]));
        for simd in sets.chain([Capabilities::empty()]).map(Simd::widest) {
            for &(depth, weight) in &cases {
                let (width, padded) = (simd.tile_columns(), depth.next_multiple_of(QUAD));
                let a = Vec::from_iter(
                    (0..TILE_ROWS * padded).map(|at| weight.map_or(mixed(at), |_| 255)),
                );
                // One column alone is large.
                let element = |at| {
                    weight.map_or(
                        mixed(at + 7),
                        |large| if at % width == 5 { large as u8 } else { 1 },
                    )
                };
                let b = Vec::from_iter((0..depth * width).map(element));
                let dims =
                    [Dim { len: depth, stride: width as isize }, Dim { len: width, stride: 1 }];
                let panels =
                    Panels::new(simd, 0, &[], &dims[..1], dims[1]).of_integers(simd, DType::I8);
                let mut panel = vec![0i32; panels.shape.words()];
                panels.pack_all(&b, bytemuck::cast_slice_mut(&mut panel));
                let (shape, mut c) = (panels.shape, vec![0.0; TILE_ROWS * width]);
                IntegerTile {
                    a: ByteRows { bytes: &a, stride: padded, count: TILE_ROWS },
                    shape,
                    columns: width,
                    b: &panel,
                    starts: &Vec::from_iter(0..width as i32),
                    c: &mut c,
                    c_stride: width,
                    converts: false,
                    upcoming: &[],
                }
                .run(simd);
                for (at, sum) in c.iter().enumerate() {
                    let (row, column) = (at / width, at % width);
                    let term = |k: usize| {
                        i64::from(i32::from(a[row * padded + k]) - simd.lowers_bytes_by())
                            * i64::from(b[k * width + column] as i8)
                    };
                    let expected = (column as i64 + (0..depth).map(term).sum::<i64>()) as u32;
                    assert_eq!(sum.to_bits(), expected, "{simd:?}, {weight:?}");
                }
            }
        }
    }
}
