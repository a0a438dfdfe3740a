//! Conversions between a vector of floats and elements of other types.

use half::{bf16, f16};
use rten_simd::ops::BitOps;
use rten_simd::{Isa, Simd as _, SimdOp};
use serigraph_core::{DType, Scalar};

/// The floats of the widest vector.
pub(super) type Lanes = [f32; 16];

/// Returns `$wide` on AVX-512 and `$narrow` on AVX2, as the function's own type of the same size.
macro_rules! on_x86 {
    ($isa:ident, $wide:expr, $narrow:expr) => {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, unused_imports, reason = "it depends on the expressions")]
        // SAFETY: only those two instruction sets have so many lanes, and the token proves them.
        // Pointers are as the caller promised.
        unsafe {
            use std::arch::x86_64::*;
            use std::mem::transmute_copy;
            match $isa.f32().len() {
                16 => return transmute_copy(&$wide),
                8 => return transmute_copy(&$narrow),
                _ => {}
            }
        }
    };
}

/// # Safety
///
/// A vector's worth of bytes must be readable at `start`.
#[inline(always)]
pub(crate) unsafe fn load_bytes<I: Isa, const SIGNED: bool>(isa: I, start: *const u8) -> I::F32 {
    on_x86!(
        isa,
        {
            let bytes = _mm_loadu_si128(start.cast());
            let words =
                if SIGNED { _mm512_cvtepi8_epi32(bytes) } else { _mm512_cvtepu8_epi32(bytes) };
            _mm512_cvtepi32_ps(words)
        },
        {
            let bytes = _mm_loadl_epi64(start.cast());
            let words =
                if SIGNED { _mm256_cvtepi8_epi32(bytes) } else { _mm256_cvtepu8_epi32(bytes) };
            _mm256_cvtepi32_ps(words)
        }
    );
    let mut lanes = Lanes::default();
    for (at, lane) in lanes[..isa.f32().len()].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let byte = unsafe { *start.add(at) };
        *lane = if SIGNED { byte.cast_signed().into() } else { byte.into() };
    }
    isa.f32().load(&lanes)
}

/// Stores the lowest byte of each integer.
///
/// # Safety
///
/// A vector's worth of bytes must be writable at `start`.
#[inline(always)]
pub(super) unsafe fn store_bytes<I: Isa>(isa: I, x: I::I32, start: *mut u8) {
    on_x86!(isa, _mm_storeu_si128(start.cast(), _mm512_cvtepi32_epi8(transmute_copy(&x))), {
        let bytes = _mm256_shuffle_epi8(transmute_copy(&x), _mm256_set1_epi32(0x0c08_0400));
        let halves = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
        _mm_storel_epi64(start.cast(), _mm_unpacklo_epi32(halves.0, halves.1))
    });
    let lanes = x.to_array();
    for at in 0..isa.f32().len() {
        // SAFETY: the caller's promise.
        unsafe { *start.add(at) = lanes[at] as u8 };
    }
}

/// Stores four vectors of integers that are in the range of `int8`, or else of `uint8`.
///
/// # Safety
///
/// Four vectors' worth of bytes must be writable at `start`.
#[inline(always)]
pub(super) unsafe fn store_four<I: Isa>(isa: I, x: [I::I32; 4], signed: bool, start: *mut u8) {
    // Packing works within each 128 bits, so the words are then put back in order.
    on_x86!(
        isa,
        {
            let [a, b, c, d]: [__m512i; 4] = transmute_copy(&x);
            let (low, high) = (_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
            let bytes =
                if signed { _mm512_packs_epi16(low, high) } else { _mm512_packus_epi16(low, high) };
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_storeu_si512(start.cast(), _mm512_permutexvar_epi32(order, bytes))
        },
        {
            let [a, b, c, d]: [__m256i; 4] = transmute_copy(&x);
            let (low, high) = (_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let bytes =
                if signed { _mm256_packs_epi16(low, high) } else { _mm256_packus_epi16(low, high) };
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_storeu_si256(start.cast(), _mm256_permutevar8x32_epi32(bytes, order))
        }
    );
    let _ = signed;
    for (at, x) in x.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { store_bytes(isa, x, start.add(at * isa.f32().len())) };
    }
}

/// # Safety
///
/// A vector's worth of `float16` must be readable at `start`.
#[inline(always)]
pub(crate) unsafe fn load_halves<I: Isa>(isa: I, start: *const u8) -> I::F32 {
    on_x86!(
        isa,
        _mm512_cvtph_ps(_mm256_loadu_si256(start.cast())),
        _mm256_cvtph_ps(_mm_loadu_si128(start.cast()))
    );
    let mut lanes = Lanes::default();
    // SAFETY: the caller's promise.
    unsafe { read(DType::F16, start, 2, &mut lanes[..isa.f32().len()]) };
    isa.f32().load(&lanes)
}

/// # Safety
///
/// A vector's worth of `bfloat16` must be readable at `start`.
#[inline(always)]
pub(crate) unsafe fn load_brain_floats<I: Isa>(isa: I, start: *const u8) -> I::F32 {
    on_x86!(
        isa,
        _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(start.cast()))),
        _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(start.cast())))
    );
    let mut lanes = Lanes::default();
    for (at, lane) in lanes[..isa.f32().len()].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        let upper = unsafe { start.cast::<u16>().add(at).read_unaligned() };
        *lane = f32::from_bits(u32::from(upper) << 16);
    }
    isa.f32().load(&lanes)
}

/// # Safety
///
/// A vector's worth of `float16` must be writable at `start`.
#[inline(always)]
pub(super) unsafe fn store_halves<I: Isa>(isa: I, x: I::F32, start: *mut u8) {
    on_x86!(
        isa,
        _mm256_storeu_si256(start.cast(), _mm512_cvtps_ph::<0>(transmute_copy(&x))),
        _mm_storeu_si128(start.cast(), _mm256_cvtps_ph::<0>(transmute_copy(&x)))
    );
    // SAFETY: the caller's promise.
    unsafe { write(DType::F16, &x.to_array().as_ref()[..isa.f32().len()], start) };
}

/// Fills `out` with `float32` from `float16` if it `widens`, and else the reverse.
pub(super) struct Halves<'a> {
    pub(super) x: &'a [u8],
    pub(super) out: &'a mut [u8],
    pub(super) widens: bool,
}

impl SimdOp for Halves<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { x, out, widens }, ops) = (self, isa.f32());
        let [from, to] = if widens { [DType::F16, DType::F32] } else { [DType::F32, DType::F16] };
        let count = out.len() / to.size();
        let (x, whole) = (&x[..count * from.size()], count - count % ops.len());
        for at in (0..whole).step_by(ops.len()) {
            // SAFETY: both hold `count` elements, and these loads and stores need no alignment.
            unsafe {
                let (x, out) = (x.as_ptr(), out.as_mut_ptr());
                match widens {
                    true => out
                        .add(4 * at)
                        .cast::<I::F32>()
                        .write_unaligned(load_halves(isa, x.add(2 * at))),
                    false => store_halves(
                        isa,
                        x.add(4 * at).cast::<I::F32>().read_unaligned(),
                        out.add(2 * at),
                    ),
                }
            }
        }
        (whole..count).for_each(|at| Scalar::read(from, x, at).write(to, out, at));
    }
}

/// Fills `out` from elements of any type that lie `step` bytes apart.
///
/// # Safety
///
/// They must be readable.
#[inline(never)]
pub(super) unsafe fn read(dtype: DType, start: *const u8, step: isize, out: &mut [f32]) {
    macro_rules! each {
        (|$x:ident: $from:ty| $value:expr) => {{
            let convert = |at: usize| {
                let place = start.wrapping_offset(at as isize * step).cast::<$from>();
                // SAFETY: the caller's promise.
                let $x = unsafe { place.read_unaligned() };
                $value
            };
            match step {
                0 => out.fill(convert(0)),
                _ => out.iter_mut().enumerate().for_each(|(at, out)| *out = convert(at)),
            }
        }};
    }
    match dtype {
        DType::Bool => each!(|x: u8| f32::from(x.min(1))),
        DType::U8 => each!(|x: u8| f32::from(x)),
        DType::I8 => each!(|x: i8| f32::from(x)),
        DType::U16 => each!(|x: u16| f32::from(x)),
        DType::I16 => each!(|x: i16| f32::from(x)),
        DType::U32 => each!(|x: u32| x as f32),
        DType::I32 => each!(|x: i32| x as f32),
        DType::U64 => each!(|x: u64| x as f32),
        DType::I64 => each!(|x: i64| x as f32),
        DType::F16 => each!(|x: f16| x.to_f32()),
        DType::BF16 => each!(|x: bf16| x.to_f32()),
        DType::F32 => each!(|x: f32| x),
        _ => each!(|x: f64| x as f32),
    }
}

/// Stores `values` as adjacent elements of any type.
///
/// # Safety
///
/// They must be writable, and nothing else may use them meanwhile.
#[inline(never)]
pub(super) unsafe fn write(dtype: DType, values: &[f32], start: *mut u8) {
    // SAFETY: the caller's promise.
    let out = unsafe { std::slice::from_raw_parts_mut(start, values.len() * dtype.size()) };
    if dtype.size() == 1 {
        return out.iter_mut().zip(values).for_each(|(out, &x)| *out = x as i32 as u8);
    }
    values.iter().enumerate().for_each(|(at, &x)| Scalar::Float(x.into()).write(dtype, out, at));
}
