//! The innermost 8-bit product: a tile of `int32` sums that stays in registers.
//!
//! Each lane multiplies a quad of unsigned integers by a quad of signed ones. The sums are exact on
//! every instruction set: x86's byte multiply, which saturates, is only given what
//! [packing has shown](Headroom) to be safe.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use rten_simd::ops::{BitOps, NumOps, ToFloat};
use rten_simd::{Isa, Simd as _};

use super::dots::{Dots, DotsOp, Words};
use super::panels::{Headroom, PanelShape, QUAD};
use super::tile::{TILE_ROWS, prefetch};
use crate::kernels::simd::load_or;

pub(super) const WORDS_PER_CACHE_LINE: usize = 16;

const LINE_BYTES: usize = size_of::<[i32; WORDS_PER_CACHE_LINE]>();

/// A row of the left matrix, as unsigned integers.
#[derive(Clone, Copy)]
pub(crate) struct IntegerRow<'a> {
    /// Whole quads.
    pub(crate) bytes: &'a [u8],
    pub(crate) zero: i32,
    /// The sum of its integers, each less `zero`. Only the columns' zero points need it.
    pub(crate) sum: i32,
}

/// `c = (a - a's zeros) · (b - b's zeros) + biases`, where `b` is some packed panels. Sums wrap.
pub(crate) struct IntegerTile<'a> {
    /// They go through each panel [`TILE_ROWS`] at a time.
    pub(crate) a: &'a [IntegerRow<'a>],
    pub(crate) shape: PanelShape,
    /// Those of all the panels, in whole vectors.
    pub(crate) columns: usize,
    pub(crate) b: &'a [i32],
    /// Empty if all are zero.
    pub(crate) b_zeros: &'a [i32],
    pub(crate) biases: &'a [i32],
    pub(crate) c: &'a mut [f32],
    pub(crate) c_stride: usize,
    /// Whether `c` gets the sums' values, or their bits.
    pub(crate) converts: bool,
    /// For the values: a factor, a bias and a last factor for each column from the first on, or none.
    pub(crate) affine: [&'a [f32]; 3],
    /// It multiplies the last factor.
    pub(crate) scale: f32,
    /// Memory to fetch for later meanwhile, at about a cache line for each quad. What is left stays.
    pub(crate) upcoming: &'a [i32],
}

struct Panel<'a> {
    column: usize,
    b: &'a [i32],
    /// The next line to prefetch.
    fetch: *const u8,
}

impl DotsOp for IntegerTile<'_> {
    #[inline(always)]
    fn eval<D: Dots>(&mut self, dots: D) {
        let (lanes, quads) = (dots.isa().i32().len(), self.shape.quads());
        assert!(self.a.iter().all(|row| row.bytes.len() >= quads * QUAD));
        let (mut rest, rows) = (self.b, self.shape.packed_rows());
        let lines = quads * self.a.len().div_ceil(TILE_ROWS);
        for column in (0..self.columns).step_by(self.shape.width) {
            let width = self.shape.width.min(self.columns - column);
            let b = rest.split_off(..rows * width).expect("it has its panels");
            let fetched = self.upcoming.len().min(lines * WORDS_PER_CACHE_LINE);
            let upcoming = self.upcoming.split_off(..fetched).filter(|own| !own.is_empty());
            let panel = Panel { column, b, fetch: upcoming.unwrap_or(b).as_ptr().cast() };
            match width / lanes {
                1 => self.by_rows::<D, 1>(dots, panel),
                3 if lanes != 8 => self.by_rows::<D, 3>(dots, panel),
                4 if lanes != 8 => self.by_rows::<D, 4>(dots, panel),
                _ => self.by_rows::<D, 2>(dots, panel),
            }
        }
    }
}

impl IntegerTile<'_> {
    /// Two quads at a time leave registers for only half a tile.
    #[inline(always)]
    fn by_rows<D: Dots, const VECTORS: usize>(&mut self, dots: D, mut panel: Panel<'_>) {
        let most = if D::SATURATES { TILE_ROWS / 2 } else { TILE_ROWS };
        for first in (0..self.a.len()).step_by(most) {
            match most.min(self.a.len() - first) {
                1 => self.multiply::<D, 1, VECTORS>(dots, first, &mut panel),
                2 => self.multiply::<D, 2, VECTORS>(dots, first, &mut panel),
                4 if !D::SATURATES => self.multiply::<D, 4, VECTORS>(dots, first, &mut panel),
                5 if !D::SATURATES => self.multiply::<D, 5, VECTORS>(dots, first, &mut panel),
                6 if !D::SATURATES => self.multiply::<D, 6, VECTORS>(dots, first, &mut panel),
                _ => self.multiply::<D, 3, VECTORS>(dots, first, &mut panel),
            }
        }
    }

    /// The rows of `a` must have been seen to hold every quad.
    #[inline(always)]
    fn multiply<D: Dots, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        dots: D,
        first: usize,
        panel: &mut Panel<'_>,
    ) {
        let (ops, quads, rows) = (dots.isa().i32(), self.shape.quads(), &self.a[first..][..ROWS]);
        let (lanes, width, column) = (ops.len(), VECTORS * ops.len(), panel.column);
        let (b, rest) = panel.b.split_at(quads * width);
        let (column_sums, headrooms) = rest.split_at(width);
        let a: [*const i32; ROWS] = std::array::from_fn(|row| rows[row].bytes.as_ptr().cast());
        let mut fetch = panel.fetch;

        let mut sums = [ops.load_many::<VECTORS>(&self.biases[column..]); ROWS];
        let column_sums = ops.load_many::<VECTORS>(column_sums);
        for row in 0..ROWS {
            if row > 0 && rows[row].zero == rows[0].zero {
                sums[row] = sums[0];
            } else if rows[row].zero != D::LOWERED_BY {
                for vector in 0..VECTORS {
                    let zero = ops.splat(D::LOWERED_BY.wrapping_sub(rows[row].zero));
                    sums[row][vector] =
                        ops.add(sums[row][vector], ops.mul(column_sums[vector], zero));
                }
            }
        }
        if !self.b_zeros.is_empty() {
            let zeros = ops.load_many::<VECTORS>(&self.b_zeros[column..]);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let excess = ops.mul(zeros[vector], ops.splat(rows[row].sum));
                    sums[row][vector] = ops.sub(sums[row][vector], excess);
                }
            }
        }

        // These take the number of a quad that `a` and `b` were seen to hold.
        macro_rules! left {
            ($row:expr, $quad:expr) => {
                // SAFETY: as above.
                ops.splat(unsafe { a[$row].add($quad).read_unaligned() })
            };
        }
        macro_rules! right {
            ($quad:expr) => {
                // SAFETY: as above.
                ops.load_many::<VECTORS>(unsafe {
                    b.get_unchecked($quad * width..($quad + 1) * width)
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
        if D::SATURATES {
            let headrooms = &bytemuck::cast_slice::<_, u8>(headrooms)[..quads.div_ceil(2)];
            let mut quad = 0;
            while quad < quads {
                let headroom = headrooms[quad / 2];
                let fours =
                    usize::from(headroom.saturating_sub(Headroom::PAIRS)).min((quads - quad) / 2);
                let run = b[quad * width..][..2 * fours * width].as_ptr_range();
                let (mut a, mut two) = (a.map(|row| row.wrapping_add(quad)), run.start);
                // SAFETY: `two` stays within `run`, and `a` at the same quads of each row.
                unsafe {
                    while two != run.end {
                        prefetch(fetch);
                        let b = std::slice::from_raw_parts(two, 2 * width);
                        let b = [ops.load_many::<VECTORS>(b), ops.load_many(&b[width..])];
                        for row in 0..ROWS {
                            let own = [
                                ops.splat(a[row].read_unaligned()),
                                ops.splat(a[row].add(1).read_unaligned()),
                            ];
                            for vector in 0..VECTORS {
                                let b = [b[0][vector], b[1][vector]];
                                sums[row][vector] = dots.add_two(sums[row][vector], own, b);
                            }
                            a[row] = a[row].add(2);
                        }
                        (two, fetch) = (two.add(2 * width), fetch.wrapping_add(LINE_BYTES));
                    }
                }
                quad += 2 * fours;
                for _ in 0..if fours == 0 { 2.min(quads - quad) } else { 0 } {
                    prefetch(fetch);
                    fetch = fetch.wrapping_add(LINE_BYTES / 2);
                    let mut b = right!(quad);
                    if headroom == Headroom::SINGLES {
                        // The odd integers go first, and then the even ones.
                        let mut odd = b;
                        for vector in 0..VECTORS {
                            b[vector] = ops.and(b[vector], ops.splat(0x00ff_00ff));
                            odd[vector] = ops.xor(odd[vector], b[vector]);
                        }
                        add!(quad, odd);
                    }
                    add!(quad, b);
                    quad += 1;
                }
            }
        } else {
            for quad in 0..quads {
                prefetch(fetch);
                fetch = fetch.wrapping_add(LINE_BYTES);
                add!(quad, right!(quad));
            }
        }
        panel.fetch = fetch;

        let (isa, floats, stride) = (dots.isa(), dots.isa().f32(), self.c_stride);
        let c = self.c[first * stride + column..][..(ROWS - 1) * stride + width].as_mut_ptr();
        macro_rules! store {
            (|$sum:ident, $vector:ident| $value:expr) => {
                for row in 0..ROWS {
                    for $vector in 0..VECTORS {
                        let ($sum, at) = (sums[row][$vector], row * stride + $vector * lanes);
                        // SAFETY: `c` was sliced to hold the last row.
                        unsafe { floats.store_ptr($value, c.add(at)) };
                    }
                }
            };
        }
        if !self.converts {
            store!(|sum, vector| sum.reinterpret_cast());
            return;
        }
        let mut affine =
            [[floats.one(); VECTORS], [floats.splat(-0.0); VECTORS], [floats.one(); VECTORS]];
        for part in 0..3 {
            match self.affine[part].get(column..) {
                Some(row) if row.len() >= width => affine[part] = floats.load_many(row),
                Some([]) | None => {}
                Some(row) => {
                    for vector in 0..VECTORS {
                        affine[part][vector] =
                            load_or(isa, &row[row.len().min(vector * lanes)..], 0.0);
                    }
                }
            }
        }
        for vector in 0..VECTORS {
            affine[2][vector] = floats.mul(affine[2][vector], floats.splat(self.scale));
        }
        store!(|sum, vector| {
            let scaled = floats.mul(ops.to_float(sum), affine[0][vector]);
            floats.mul(floats.add(scaled, affine[1][vector]), affine[2][vector])
        });
    }
}

#[cfg(test)]
mod tests {
    use serigraph_core::{Capabilities, DType};
    use serigraph_device::lowering::Dim;

    use super::*;
    use crate::kernels::{Panels, Simd};

    #[test]
    fn every_multiplier_is_exact_at_each_headroom_and_where_sums_wrap() {
        let vectors = [Capabilities::AVX512, Capabilities::AVX2, Capabilities::NEON];
        let sets = vectors.into_iter().flat_map(|set| [set, set | Capabilities::BYTE_DOTS]);
        let mixed: fn(usize) -> u8 = |at| (at * at / 3 + at * 89) as u8;
        // Each weight is the largest that leaves one headroom, or the next.
        let edges = [32i8, 33, 64, 65, 127].into_iter().flat_map(|weight| [weight, -weight]);
        let edges = edges.chain([-128]).map(|weight| (21, Some(weight)));
        let cases = Vec::from_iter(edges.chain([(23, None), (40_001usize, Some(-128))]));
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
                let rows = a.chunks(padded).zip(0..).map(|(bytes, zero)| {
                    let sum = bytes[..depth].iter().map(|&byte| i32::from(byte) - zero).sum();
                    IntegerRow { bytes, zero, sum }
                });
                let (rows, mut c) = (Vec::from_iter(rows), vec![0.0; TILE_ROWS * width]);
                let b_zeros = Vec::from_iter((0..width as i32).map(|column| 127 - column));
                let (shape, c_stride) = (panels.shape, width);
                let (a_rows, converts, upcoming) = (&rows, false, &[][..]);
                IntegerTile {
                    a: a_rows,
                    shape,
                    columns: width,
                    b: &panel,
                    b_zeros: &b_zeros,
                    biases: &vec![0; width],
                    c: &mut c,
                    c_stride,
                    converts,
                    affine: [&[]; 3],
                    scale: 1.0,
                    upcoming,
                }
                .run(simd);
                for (at, sum) in c.iter().enumerate() {
                    let (row, column) = (at / width, at % width);
                    let term = |k: usize| {
                        (i64::from(a[row * padded + k]) - row as i64)
                            * i64::from(i32::from(b[k * width + column] as i8) - b_zeros[column])
                    };
                    let expected = (0..depth).map(term).sum::<i64>() as u32;
                    assert_eq!(sum.to_bits(), expected, "{simd:?}, {weight:?}");
                }
            }
        }
    }
}
