//! Matrix products of every type but `float32` and the quantised ones.

#![allow(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use bytemuck::Pod;
use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};
use serde::{Deserialize, Serialize};
use serigraph_core::DType;

use super::tile::TILE_ROWS;
use crate::kernels::Scheduler;
use crate::kernels::elementwise::loops::cast;
use crate::kernels::scheduler::{Shared, share};
use crate::strided::Strided;

/// The most rows, depth and columns that a task holds at a time.
const BLOCK: [usize; 3] = [16 * TILE_ROWS, 128, 96];

/// The columns of the widest tile.
const WIDTH: usize = 16;

/// `left` is `[matrices, rows, depth]`, and `right` is `[matrices, depth, columns]`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TypedProduct {
    pub(crate) left: Strided,
    pub(crate) right: Strided,
    pub(crate) dtype: DType,
    pub(crate) matrices: usize,
    /// The rows, the depth and the columns.
    pub(crate) sizes: [usize; 3],
    /// Whether the products lie side by side in the result, and not one below another.
    pub(crate) are_joined: bool,
}

trait Number: Pod {
    /// `self + a · b`, which is rounded once if `fused`.
    fn add_product(self, a: Self, b: Self, fused: bool) -> Self;
}

impl Number for f64 {
    #[inline(always)]
    fn add_product(self, a: Self, b: Self, fused: bool) -> Self {
        if fused { a.mul_add(b, self) } else { self + a * b }
    }
}

macro_rules! integers {
    ($($t:ty),*) => {$(
        impl Number for $t {
            #[inline(always)]
            fn add_product(self, a: Self, b: Self, _: bool) -> Self {
                self.wrapping_add(a.wrapping_mul(b))
            }
        }
    )*};
}
integers!(i32, i64);

/// `c += a · b`, for dense blocks that are padded to whole tiles.
struct Blocks<'a> {
    work: DType,
    a: &'a [u8],
    b: &'a [u8],
    c: &'a mut [u8],
    /// The depth and the columns.
    sizes: [usize; 2],
}

impl SimdOp for Blocks<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let lanes = isa.f32().len();
        let fused = lanes >= 8 || cfg!(target_arch = "aarch64");
        match self.work {
            DType::F64 if lanes == 16 => self.multiply::<f64, WIDTH>(fused),
            DType::F64 => self.multiply::<f64, 8>(fused),
            DType::I64 => self.multiply::<i64, 8>(fused),
            _ => self.multiply::<i32, WIDTH>(fused),
        }
    }
}

impl Blocks<'_> {
    #[inline(always)]
    fn multiply<T: Number, const COLUMNS: usize>(self, fused: bool) {
        let ([depth, columns], b) = (self.sizes, bytemuck::cast_slice::<_, T>(self.b));
        let a = bytemuck::cast_slice::<_, T>(self.a).chunks_exact(TILE_ROWS * depth);
        let c = bytemuck::cast_slice_mut::<_, T>(self.c).chunks_exact_mut(TILE_ROWS * columns);
        for (a, c) in a.zip(c) {
            let a: [&[T]; TILE_ROWS] = std::array::from_fn(|row| &a[row * depth..][..depth]);
            for first in (0..columns).step_by(COLUMNS) {
                let mut sums = [[T::zeroed(); COLUMNS]; TILE_ROWS];
                for row in 0..TILE_ROWS {
                    sums[row].copy_from_slice(&c[row * columns + first..][..COLUMNS]);
                }
                for k in 0..depth {
                    let b = &b[k * columns + first..][..COLUMNS];
                    macro_rules! rows {
                        ($($row:literal)*) => {$(
                            for at in 0..COLUMNS {
                                sums[$row][at] = sums[$row][at].add_product(a[$row][k], b[at], fused);
                            }
                        )*};
                    }
                    rows!(0 1 2 3 4 5);
                }
                for row in 0..TILE_ROWS {
                    c[row * columns + first..][..COLUMNS].copy_from_slice(&sums[row]);
                }
            }
        }
    }
}

impl TypedProduct {
    fn block(&self) -> [usize; 3] {
        let steps = [TILE_ROWS, 1, WIDTH];
        std::array::from_fn(|axis| BLOCK[axis].min(self.sizes[axis].next_multiple_of(steps[axis])))
    }

    /// In 64-bit words: a block of each operand and of the sums, and a line as it is stored.
    fn scratch_parts(&self) -> [usize; 4] {
        let [rows, depth, columns] = self.block();
        [rows * depth, depth * columns, rows * columns, depth.max(columns)]
            .map(|words| words.next_multiple_of(8))
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        2 * self.scratch_parts().iter().sum::<usize>()
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, dtype, [rows, depth, columns]) = (scheduler.simd, self.dtype, self.sizes);
        let work = match dtype {
            _ if dtype.is_float() => DType::F64,
            DType::I64 | DType::U64 => DType::I64,
            _ => DType::I32,
        };
        let ([height, slab, width], size, wide) = (self.block(), dtype.size(), work.size());
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        let (blocks, elements) = (self.matrices * down * across, result.len() / size);
        let tasks = scheduler.tasks_for(elements.saturating_mul(depth) / 8).min(blocks);
        let result = Shared::new(result);
        scheduler.run(tasks, |task, scratch| {
            let mut free: &mut [u8] = bytemuck::cast_slice_mut(scratch);
            let [a, b, c, line] = self.scratch_parts().map(|words| {
                free.split_off_mut(..words * size_of::<u64>()).expect("scratch as declared")
            });
            let mut stage = |x: &Strided, first: usize, count: usize, out: &mut [u8]| {
                let stored = x.read(reads, size, first..first + count, line);
                cast(simd, dtype, work, stored, &mut out[..count * wide]);
            };
            for block in share(blocks, tasks, task) {
                let (matrix, top, left) = (
                    block / (down * across),
                    block / across % down * height,
                    block % across * width,
                );
                let (own_rows, own_columns) = (height.min(rows - top), width.min(columns - left));
                let (tall, broad) =
                    (own_rows.next_multiple_of(TILE_ROWS), own_columns.next_multiple_of(WIDTH));
                let c = &mut c[..tall * broad * wide];
                c.fill(0);
                for first in (0..depth).step_by(slab) {
                    let len = slab.min(depth - first);
                    let (a, b) = (&mut a[..tall * len * wide], &mut b[..len * broad * wide]);
                    a[own_rows * len * wide..].fill(0);
                    for (row, out) in (top..top + own_rows).zip(a.chunks_mut(len * wide)) {
                        stage(&self.left, (matrix * rows + row) * depth + first, len, out);
                    }
                    for (k, out) in (first..).zip(b.chunks_mut(broad * wide)) {
                        stage(&self.right, (matrix * depth + k) * columns + left, own_columns, out);
                        out[own_columns * wide..].fill(0);
                    }
                    simd.run(Blocks { work, a, b, c, sizes: [len, broad] });
                }
                for (row, sums) in (top..top + own_rows).zip(c.chunks(broad * wide)) {
                    let line = if self.are_joined {
                        row * self.matrices + matrix
                    } else {
                        matrix * rows + row
                    };
                    // SAFETY: the blocks tile the result, and each is in one task's share.
                    let out =
                        unsafe { result.slice((line * columns + left) * size, own_columns * size) };
                    cast(simd, work, dtype, &sums[..own_columns * wide], out);
                }
            }
        });
    }
}
