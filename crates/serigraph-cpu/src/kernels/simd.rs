//! Chooses the vector instructions at run time, and wraps what every kernel needs of them.

use rten_simd::isa::{self, GenericIsa};
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd as _, SimdOp};
use serigraph_core::Capabilities;
use serigraph_graph::ReduceOp;

/// A set of vector instructions. Holding one proves that this processor has it.
#[derive(Clone, Copy)]
pub(super) enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx512(isa::Avx512Isa),
    #[cfg(target_arch = "x86_64")]
    Avx2(isa::Avx2Isa),
    #[cfg(target_arch = "aarch64")]
    Neon(isa::ArmNeonIsa),
    Portable(GenericIsa),
}

impl Vectors {
    /// Whether this processor has dot products of bytes on these vectors.
    fn have_dots(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => std::arch::is_aarch64_feature_detected!("dotprod"),
            Self::Portable(_) => false,
        }
    }
}

/// The instructions that kernels use.
#[derive(Clone, Copy)]
pub(crate) struct Simd {
    vectors: Vectors,
    has_dots: bool,
}

impl Simd {
    pub(crate) fn widest(allowed: Capabilities) -> Self {
        let candidates: [(Capabilities, Option<Vectors>); _] = [
            #[cfg(target_arch = "x86_64")]
            (Capabilities::AVX512, isa::Avx512Isa::new().map(Vectors::Avx512)),
            #[cfg(target_arch = "x86_64")]
            (Capabilities::AVX2, isa::Avx2Isa::new().map(Vectors::Avx2)),
            #[cfg(target_arch = "aarch64")]
            (Capabilities::NEON, isa::ArmNeonIsa::new().map(Vectors::Neon)),
        ];
        let mut usable = candidates.into_iter().filter(|(needs, _)| allowed.contains(*needs));
        let vectors =
            usable.find_map(|(_, found)| found).unwrap_or(Vectors::Portable(GenericIsa::new()));
        Self { vectors, has_dots: allowed.contains(Capabilities::BYTE_DOTS) && vectors.have_dots() }
    }

    /// Its vectors, and whether this processor's dot products of bytes may be used on them.
    #[inline]
    pub(super) fn parts(self) -> (Vectors, bool) {
        (self.vectors, self.has_dots)
    }

    /// What its dot product takes off each unsigned byte.
    #[inline]
    pub(super) fn lowers_bytes_by(self) -> i32 {
        if cfg!(target_arch = "aarch64") && self.has_dots { 128 } else { 0 }
    }

    /// The backend's name, the floats in a vector, and how many vectors wide a tile can be with
    /// all its sums in registers.
    fn facts(self) -> (&'static str, usize, usize) {
        match self.vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(isa) => ("cpu-avx512", isa.f32().len(), 4),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(isa) => ("cpu-avx2", isa.f32().len(), 2),
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(isa) => ("cpu-neon", isa.f32().len(), 4),
            Vectors::Portable(isa) => ("cpu-portable", isa.f32().len(), 2),
        }
    }

    pub(crate) fn backend_name(self) -> &'static str {
        self.facts().0
    }

    #[inline]
    pub(crate) fn lanes(self) -> usize {
        self.facts().1
    }

    /// The columns of a full tile, and so of a packed panel.
    #[inline]
    pub(crate) fn tile_columns(self) -> usize {
        self.facts().1 * self.facts().2
    }

    /// `len`, rounded up to whole vectors.
    #[inline]
    pub(crate) fn padded(self, len: usize) -> usize {
        (len + self.lanes() - 1) & !(self.lanes() - 1)
    }

    /// Runs `op` compiled for this instruction set. Its `eval`, and all that it calls with
    /// vectors, must be `#[inline(always)]` to be compiled so.
    #[inline]
    pub(crate) fn run<Op: SimdOp>(self, op: Op) -> Op::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c")]
        fn avx512<Op: SimdOp>(isa: isa::Avx512Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<Op: SimdOp>(isa: isa::Avx2Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        #[inline(never)]
        fn baseline<Op: SimdOp>(isa: impl Isa, op: Op) -> Op::Output {
            op.eval(isa)
        }
        match self.vectors {
            // SAFETY: the token is only made on a processor with these features.
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(isa) => unsafe { avx512(isa, op) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(isa) => unsafe { avx2(isa, op) },
            #[cfg(target_arch = "aarch64")]
            Vectors::Neon(isa) => baseline(isa, op),
            Vectors::Portable(isa) => baseline(isa, op),
        }
    }

    /// Runs plain loops, which the compiler vectorises. `loops` must be `#[inline(always)]`. They
    /// mostly wait on memory, so AVX-512 shares AVX2's copy.
    #[inline(always)]
    pub(crate) fn run_loops<T>(self, loops: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<T>(loops: impl FnOnce() -> T) -> T {
            loops()
        }
        #[cfg(target_arch = "x86_64")]
        if self.lanes() >= 8 {
            // SAFETY: both instruction sets with so many lanes have these features.
            return unsafe { avx2(loops) };
        }
        loops()
    }
}

impl std::fmt::Debug for Simd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.backend_name())
    }
}

/// A mask of the first `count` lanes, by one comparison and not by a loop.
#[inline(always)]
pub(super) fn first_lanes<I: Isa>(isa: I, count: usize) -> I::M32 {
    const NUMBERS: [i32; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    let ops = isa.i32();
    ops.gt(ops.splat(count as i32), ops.load(&NUMBERS))
}

/// The first vector of `values`, filled up with `fill` if there are too few.
#[inline(always)]
pub(super) fn load_or<I: Isa>(isa: I, values: &[f32], fill: f32) -> I::F32 {
    let ops = isa.f32();
    if values.len() >= ops.len() {
        return ops.load(values);
    }
    let present = first_lanes(isa, values.len());
    // SAFETY: the mask covers only the elements of `values`.
    ops.select(unsafe { ops.load_ptr_mask(values.as_ptr(), present) }, ops.splat(fill), present)
}

/// Stores as much of `vector` as fits.
#[inline(always)]
pub(super) fn store_up_to<I: Isa>(isa: I, vector: I::F32, values: &mut [f32]) {
    let ops = isa.f32();
    if values.len() >= ops.len() {
        return ops.store(vector, values);
    }
    // SAFETY: the mask covers only the elements of `values`.
    unsafe { ops.store_ptr_mask(vector, values.as_mut_ptr(), first_lanes(isa, values.len())) }
}

/// `op` on each pair of lanes. Unlike the processor's own maximum, it keeps a NaN of either side.
#[inline(always)]
pub(super) fn combine<I: Isa>(isa: I, op: ReduceOp, a: I::F32, b: I::F32) -> I::F32 {
    let ops = isa.f32();
    let a_wins = match op {
        ReduceOp::Max => ops.ge(a, b),
        ReduceOp::Min => ops.le(a, b),
        ReduceOp::Product => return ops.mul(a, b),
        _ => return ops.add(a, b),
    };
    ops.select(ops.select(a, b, a_wins), a, ops.eq(a, a))
}

/// `op` over the lanes of one vector.
#[inline(always)]
pub(super) fn across<I: Isa>(_: I, op: ReduceOp, vector: I::F32) -> f32 {
    let mut lanes = [identity(op); 16];
    lanes.iter_mut().zip(vector.to_array()).for_each(|(lane, value)| *lane = value);
    for half in [8, 4, 2, 1] {
        for at in 0..half {
            let (a, b) = (lanes[at], lanes[at + half]);
            lanes[at] = match op {
                ReduceOp::Max => std::hint::select_unpredictable(a >= b || a.is_nan(), a, b),
                ReduceOp::Min => std::hint::select_unpredictable(a <= b || a.is_nan(), a, b),
                ReduceOp::Product => a * b,
                _ => a + b,
            };
        }
    }
    lanes[0]
}

pub(super) fn identity(op: ReduceOp) -> f32 {
    match op {
        ReduceOp::Max => f32::NEG_INFINITY,
        ReduceOp::Min => f32::INFINITY,
        ReduceOp::Product => 1.0,
        _ => 0.0,
    }
}

/// The greater or the lesser of `x` and `bound`. A NaN stays, and so does the sign of a zero.
#[inline(always)]
pub(super) fn bounded<I: Isa>(isa: I, op: ReduceOp, x: I::F32, bound: I::F32) -> I::F32 {
    let ops = isa.f32();
    // AVX's own instructions give their second operand in both cases.
    match (op, cfg!(target_arch = "x86_64") && ops.len() >= 8) {
        (ReduceOp::Max, true) => ops.max(bound, x),
        (ReduceOp::Max, false) => ops.select(bound, x, ops.gt(bound, x)),
        (_, true) => ops.min(bound, x),
        (_, false) => ops.select(bound, x, ops.lt(bound, x)),
    }
}

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is a hint that never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As [`prefetch`], into the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
