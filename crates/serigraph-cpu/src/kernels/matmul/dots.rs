//! The dot product of four bytes in each 32-bit lane, on each instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

use rten_simd::Isa;
#[cfg(target_arch = "x86_64")]
use rten_simd::isa::{Avx2Isa, Avx512Isa};
use rten_simd::ops::{BitOps, IntOps, NumOps};

use crate::kernels::Simd;
use crate::kernels::simd::Vectors;

pub(super) type Words<D> = <<D as Dots>::Isa as Isa>::I32;

pub(super) trait Dots: Copy {
    type Isa: Isa;
    /// Whether neighbouring products are first added in 16 bits.
    const SATURATES: bool = false;

    fn isa(self) -> Self::Isa;

    /// `sums`, plus the dot products of quads of unsigned integers and quads of signed ones.
    fn add(self, sums: Words<Self>, unsigned: Words<Self>, signed: Words<Self>) -> Words<Self>;

    /// The same for two quads, whose neighbouring products may all be added in 16 bits.
    #[inline(always)]
    fn add_two(
        self,
        sums: Words<Self>,
        unsigned: [Words<Self>; 2],
        signed: [Words<Self>; 2],
    ) -> Words<Self> {
        self.add(self.add(sums, unsigned[0], signed[0]), unsigned[1], signed[1])
    }

    /// As [`add`](Self::add), for up to eight quads of unsigned integers below 16. Where it
    /// [saturates](Self::SATURATES), the sums are pairs of 16 bits until they are [`joined`](Self::joined).
    #[inline(always)]
    fn add_small(
        self,
        sums: Words<Self>,
        unsigned: Words<Self>,
        signed: Words<Self>,
    ) -> Words<Self> {
        self.add(sums, unsigned, signed)
    }

    #[inline(always)]
    fn joined(self, sums: Words<Self>) -> Words<Self> {
        sums
    }
}

/// Work that is written once for all the dot products.
pub(super) trait DotsOp {
    /// It, and all that it calls with vectors, must be `#[inline(always)]`.
    fn eval<D: Dots>(&mut self, dots: D);

    #[inline]
    fn run(&mut self, simd: Simd) {
        macro_rules! with {
            ($features:literal, $dots:ty, $make:expr) => {{
                #[target_feature(enable = $features)]
                fn run(dots: $dots, op: &mut (impl DotsOp + ?Sized)) {
                    op.eval(dots);
                }
                // SAFETY: `simd` proves these features.
                unsafe { run($make, self) }
            }};
        }
        match simd.parts() {
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(isa), true) => {
                with!(
                    "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni",
                    Vnni<Avx512Isa>,
                    Vnni::new(isa)
                )
            }
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx512(isa), false) => {
                with!("avx512f,avx512vl,avx512bw,avx512dq", Bytes<Avx512Isa>, Bytes(isa))
            }
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2(isa), true) => with!("avx2,fma,avxvnni", Vnni<Avx2Isa>, Vnni::new(isa)),
            #[cfg(target_arch = "x86_64")]
            (Vectors::Avx2(isa), false) => with!("avx2,fma", Bytes<Avx2Isa>, Bytes(isa)),
            #[cfg(target_arch = "aarch64")]
            (Vectors::Neon(isa), true) => with!("dotprod", SignedDots, SignedDots::new(isa)),
            #[cfg(target_arch = "aarch64")]
            (Vectors::Neon(isa), false) => self.eval(Singles(isa)),
            (Vectors::Portable(isa), _) => self.eval(Singles(isa)),
        }
    }
}

/// x86's own dot product.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Vnni<I>(I);

#[cfg(target_arch = "x86_64")]
impl<I> Vnni<I> {
    /// # Safety
    ///
    /// The processor must have VNNI for these vectors.
    pub(super) unsafe fn new(isa: I) -> Self {
        Self(isa)
    }
}

/// x86's byte multiply.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Bytes<I>(pub(super) I);

#[cfg(target_arch = "x86_64")]
macro_rules! on_x86 {
    ($isa:ident, $dot:ident, $multiply:ident, $add:ident, $widen:ident, $splat:ident) => {
        impl Dots for Vnni<$isa> {
            type Isa = $isa;

            #[inline(always)]
            fn isa(self) -> $isa {
                self.0
            }

            #[inline(always)]
            fn add(self, sums: Words<Self>, a: Words<Self>, b: Words<Self>) -> Words<Self> {
                // SAFETY: `self` proves the instruction.
                unsafe { x86::$dot(sums.0, a.0, b.0) }.into()
            }
        }

        impl Dots for Bytes<$isa> {
            type Isa = $isa;
            const SATURATES: bool = true;

            #[inline(always)]
            fn isa(self) -> $isa {
                self.0
            }

            #[inline(always)]
            fn add(self, sums: Words<Self>, a: Words<Self>, b: Words<Self>) -> Words<Self> {
                // SAFETY: the token proves the instructions.
                let dots = unsafe { x86::$widen(x86::$multiply(a.0, b.0), x86::$splat(1)) };
                self.0.i32().add(sums, dots.into())
            }

            #[inline(always)]
            fn add_two(
                self,
                sums: Words<Self>,
                a: [Words<Self>; 2],
                b: [Words<Self>; 2],
            ) -> Words<Self> {
                // SAFETY: as above.
                let dots = unsafe {
                    let fours =
                        x86::$add(x86::$multiply(a[0].0, b[0].0), x86::$multiply(a[1].0, b[1].0));
                    x86::$widen(fours, x86::$splat(1))
                };
                self.0.i32().add(sums, dots.into())
            }

            #[inline(always)]
            fn add_small(self, sums: Words<Self>, a: Words<Self>, b: Words<Self>) -> Words<Self> {
                // SAFETY: as above.
                unsafe { x86::$add(sums.0, x86::$multiply(a.0, b.0)) }.into()
            }

            #[inline(always)]
            fn joined(self, sums: Words<Self>) -> Words<Self> {
                // SAFETY: as above.
                unsafe { x86::$widen(sums.0, x86::$splat(1)) }.into()
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
on_x86!(
    Avx512Isa,
    _mm512_dpbusd_epi32,
    _mm512_maddubs_epi16,
    _mm512_add_epi16,
    _mm512_madd_epi16,
    _mm512_set1_epi16
);
#[cfg(target_arch = "x86_64")]
on_x86!(
    Avx2Isa,
    _mm256_dpbusd_avx_epi32,
    _mm256_maddubs_epi16,
    _mm256_add_epi16,
    _mm256_madd_epi16,
    _mm256_set1_epi16
);

/// Arm's dot product. It takes signed integers on both sides, so the unsigned ones go 128 lower.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
pub(super) struct SignedDots(rten_simd::isa::ArmNeonIsa);

#[cfg(target_arch = "aarch64")]
impl SignedDots {
    /// # Safety
    ///
    /// The processor must have the dot product extension.
    pub(super) unsafe fn new(isa: rten_simd::isa::ArmNeonIsa) -> Self {
        Self(isa)
    }
}

#[cfg(target_arch = "aarch64")]
impl Dots for SignedDots {
    type Isa = rten_simd::isa::ArmNeonIsa;

    #[inline(always)]
    fn isa(self) -> Self::Isa {
        self.0
    }

    #[inline(always)]
    fn add(self, sums: Words<Self>, unsigned: Words<Self>, signed: Words<Self>) -> Words<Self> {
        // Its intrinsic is not yet stable.
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn dot(
            mut sums: Words<SignedDots>,
            a: Words<SignedDots>,
            b: Words<SignedDots>,
        ) -> Words<SignedDots> {
            // SAFETY: it touches only these registers.
            unsafe {
                std::arch::asm!(
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        let ops = self.0.i32();
        // SAFETY: `self` proves the instruction.
        unsafe { dot(sums, ops.xor(unsigned, ops.splat(0x8080_8080_u32.cast_signed())), signed) }
    }
}

/// Each integer as a 32-bit number.
#[derive(Clone, Copy)]
pub(super) struct Singles<I>(pub(super) I);

impl<I: Isa> Dots for Singles<I> {
    type Isa = I;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn add(self, mut sums: I::I32, mut unsigned: I::I32, signed: I::I32) -> I::I32 {
        let ops = self.0.i32();
        let raised = [
            ops.shift_left::<24>(signed),
            ops.shift_left::<16>(signed),
            ops.shift_left::<8>(signed),
            signed,
        ];
        for raised in raised {
            sums = ops.add(
                sums,
                ops.mul(ops.and(unsigned, ops.splat(0xff)), ops.shift_right::<24>(raised)),
            );
            unsigned = ops.shift_right::<8>(unsigned);
        }
        sums
    }
}
