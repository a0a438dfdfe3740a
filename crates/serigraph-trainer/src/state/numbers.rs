//! Loops over floats that are given as bytes, of any alignment.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use serigraph_core::{DType, bf16, f16};
use serigraph_graph::reference::{GOLDEN, mix};

/// The elements that are converted at a time, on the stack.
const CHUNK: usize = 512;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Coding {
    pub(super) dtype: DType,
    /// What brings an optimizer's state into the range of `float16`.
    pub(super) fit: Option<Fit>,
}

/// A value, or its square root, is multiplied by `scale` and stops at the largest `float16`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fit {
    pub(super) scale: f32,
    pub(super) root: bool,
}

impl From<DType> for Coding {
    fn from(dtype: DType) -> Self {
        Self { dtype, fit: None }
    }
}

impl Fit {
    fn apply(self, values: &mut [f32]) {
        if self.root {
            values.iter_mut().for_each(|x| *x = x.sqrt());
        }
        let most = f16::MAX.to_f32_const();
        values.iter_mut().for_each(|x| *x = (*x * self.scale).clamp(-most, most));
    }

    fn undo(self, values: &mut [f32]) {
        let inverse = self.scale.recip();
        values.iter_mut().for_each(|x| *x *= inverse);
        if self.root {
            values.iter_mut().for_each(|x| *x *= *x);
        }
    }
}

/// The random numbers that round a tensor. Each depends only on the key and an element's position.
#[derive(Clone, Copy, Debug)]
pub(super) struct RoundingNoise {
    key: u64,
    first: usize,
}

impl RoundingNoise {
    pub(super) fn new(identity: [u64; 4], first: usize) -> Self {
        let absorb = |key: u64, word: u64| mix((key ^ word).wrapping_add(GOLDEN));
        Self { key: identity.into_iter().fold(0, absorb), first }
    }

    fn bits_at(self, position: usize) -> u32 {
        let x = (self.first + position) as u32 ^ self.key as u32;
        let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
        let x = (x ^ x >> 15).wrapping_add((self.key >> 32) as u32).wrapping_mul(0x846c_a68b);
        x ^ x >> 16
    }

    /// Moves each value to one of its two neighbours in `dtype`, with odds that keep its mean.
    fn round(self, dtype: DType, start: usize, values: &mut [f32]) {
        let (dropped, least_normal) = match dtype {
            DType::F16 => ((1 << 13) - 1, f16::MIN_POSITIVE.to_f32_const()),
            DType::BF16 => ((1 << 16) - 1, 0.0),
            _ => return,
        };
        for (position, x) in values.iter_mut().enumerate() {
            // Subnormal numbers are as far apart as the smallest normal ones.
            let lift = if x.abs() < least_normal { least_normal } else { 0.0 };
            let bits = (x.abs() + lift).to_bits() + (self.bits_at(start + position) & dropped);
            let rounded = (f32::from_bits(bits & !dropped) - lift).copysign(*x);
            *x = if x.is_nan() { *x } else { rounded };
        }
    }
}

fn widen(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        DType::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        DType::F64 => {
            let pairs = values.iter_mut().zip(bytes.as_chunks().0);
            pairs.for_each(|(value, &bytes)| *value = f64::from_le_bytes(bytes) as f32);
        }
        _ => {
            let bits = &mut [0u16; CHUNK][..values.len()];
            bytemuck::cast_slice_mut(bits).copy_from_slice(bytes);
            match dtype {
                DType::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(values),
                _ => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(values),
            }
        }
    }
}

fn narrow(values: &[f32], dtype: DType, bytes: &mut [u8]) {
    match dtype {
        DType::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        DType::F64 => {
            let pairs = bytes.as_chunks_mut().0.iter_mut().zip(values);
            pairs.for_each(|(bytes, &value)| *bytes = f64::from(value).to_le_bytes());
        }
        _ => {
            let bits = &mut [0u16; CHUNK][..values.len()];
            match dtype {
                DType::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
                _ => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
            }
            bytes.copy_from_slice(bytemuck::cast_slice(bits));
        }
    }
}

/// Stores the values of `source` in another way. Without noise, each goes to the nearest.
pub(super) fn recode(
    from: Coding,
    source: &[u8],
    to: Coding,
    into: &mut [u8],
    noise: Option<RoundingNoise>,
) {
    if from == to {
        return into.copy_from_slice(source);
    }
    let mut values = [0.0; CHUNK];
    let chunks =
        source.chunks(CHUNK * from.dtype.size()).zip(into.chunks_mut(CHUNK * to.dtype.size()));
    for (number, (source, into)) in chunks.enumerate() {
        let values = &mut values[..source.len() / from.dtype.size()];
        widen(from.dtype, source, values);
        from.fit.inspect(|fit| fit.undo(values));
        to.fit.inspect(|fit| fit.apply(values));
        noise.inspect(|noise| noise.round(to.dtype, number * CHUNK, values));
        narrow(values, to.dtype, into);
    }
}

pub(super) fn are_finite(dtype: DType, bytes: &[u8]) -> bool {
    if dtype == DType::F64 {
        return bytes.as_chunks().0.iter().all(|&bytes| f64::from_le_bytes(bytes).is_finite());
    }
    let mut values = [0.0; CHUNK];
    bytes.chunks(CHUNK * dtype.size()).all(|bytes| {
        let values = &mut values[..bytes.len() / dtype.size()];
        widen(dtype, bytes, values);
        values.iter().fold(true, |all, x| all & x.is_finite())
    })
}

/// Evaluates `$body` with `$float` as the Rust type of `$work`.
macro_rules! in_work_type {
    ($work:expr, $float:ident => $body:expr) => {
        if $work == DType::F64 {
            type $float = f64;
            $body
        } else {
            type $float = f32;
            $body
        }
    };
}

/// `factor` times some values.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    pub(super) dtype: DType,
    pub(super) bytes: &'a [u8],
    pub(super) factor: f64,
}

impl Term<'_> {
    pub(super) fn len(self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// As many as there are of `len` values from `start`.
    pub(super) fn part(self, start: usize, len: usize) -> Self {
        let at = |element: usize| element.min(self.len()) * self.dtype.size();
        Self { bytes: &self.bytes[at(start)..at(start + len)], ..self }
    }

    /// Adds it to `sums`, of type `work`. Blank sums count as zeros, whatever they hold.
    pub(super) fn add_to(self, work: DType, sums: &mut [u8], blank: bool) {
        if self.dtype != work {
            let mut wide = [0; CHUNK * size_of::<f64>()];
            for (number, sums) in sums.chunks_mut(CHUNK * work.size()).enumerate() {
                let (part, bytes) = (self.part(number * CHUNK, CHUNK), &mut wide[..sums.len()]);
                recode(self.dtype.into(), part.bytes, work.into(), bytes, None);
                Term { dtype: work, bytes, ..self }.add_to(work, sums, blank);
            }
            return;
        }
        in_work_type!(work, Float => {
            let factor = self.factor as Float;
            let terms = self.bytes.as_chunks().0.iter().map(|&x| factor * Float::from_le_bytes(x));
            let pairs = sums.as_chunks_mut().0.iter_mut().zip(terms);
            match blank {
                // Adding 0 turns -0 into 0, as a sum that started from 0 would.
                true => pairs.for_each(|(sum, x)| *sum = (x + 0.0).to_le_bytes()),
                false => pairs.for_each(|(sum, x)| *sum = (Float::from_le_bytes(*sum) + x).to_le_bytes()),
            }
        })
    }
}

pub(super) fn fill(work: DType, bytes: &mut [u8], value: f64) {
    in_work_type!(work, Float => bytes.as_chunks_mut().0.fill((value as Float).to_le_bytes()))
}

/// The sum of the squares, in an order that depends only on their number.
pub(super) fn squares(work: DType, bytes: &[u8]) -> f64 {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    in_work_type!(work, Float => {
        let mut add = |values: &[[u8; size_of::<Float>()]]| {
            for (sum, &bytes) in sums.iter_mut().zip(values) {
                let x: f64 = Float::from_le_bytes(bytes) as _;
                *sum += x * x;
            }
        };
        let (rows, rest) = bytes.as_chunks().0.as_chunks::<LANES>();
        rows.iter().for_each(|row| add(row));
        add(rest);
    });
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stochastic_rounding_picks_a_neighbour_and_keeps_the_mean() {
        const COUNT: usize = 20_000;
        let tiny = f16::from_bits(1).to_f32();
        let rounded = |dtype: DType, x: f32, seed| {
            let (mut stored, mut back) = (vec![0; 2 * COUNT], vec![0.0f32; COUNT]);
            let (plain, noise) = (DType::F32.into(), Some(RoundingNoise::new([seed, 0, 0, 0], 0)));
            recode(plain, bytemuck::cast_slice(&[x; COUNT]), dtype.into(), &mut stored, noise);
            recode(dtype.into(), &stored, plain, bytemuck::cast_slice_mut(&mut back), None);
            back
        };
        for (dtype, near, gap) in [
            (DType::F16, 1.0, 1.0 / 1024.0),
            (DType::F16, -2047.0, -1.0),
            (DType::F16, 0.0, tiny),
            (DType::F16, -5.0 * tiny, -tiny),
            (DType::BF16, 1.0, 1.0 / 128.0),
            (DType::BF16, -255.0, -1.0),
        ] {
            for share in [0.0, 0.125, 0.5, 0.75] {
                let values = rounded(dtype, near + share * gap, 1);
                assert!(values.iter().all(|&x| x == near || x == near + gap));
                let far = values.iter().filter(|&&x| x != near).count() as f32 / COUNT as f32;
                let deviation = (share * (1.0 - share) / COUNT as f32).sqrt();
                assert!((far - share).abs() <= 4.0 * deviation, "{dtype} {near} {share}: {far}");
            }
            // Two seeds agree only by chance.
            let [a, b] = [1, 2].map(|seed| rounded(dtype, near + gap / 2.0, seed));
            let agreed = a.iter().zip(&b).filter(|(a, b)| a == b).count();
            assert!(agreed.abs_diff(COUNT / 2) < COUNT / 50, "{agreed}");
            assert!(rounded(dtype, f32::NAN, 1).iter().all(|x| x.is_nan()));
            assert!(rounded(dtype, f32::INFINITY, 1).iter().all(|&x| x == f32::INFINITY));
        }
    }

    #[test]
    fn every_fitted_value_survives_a_checkpoint() {
        let stored = Vec::from_iter(0..=f16::MAX.to_bits());
        for (scale, root) in [(1.0, true), (1000.0, true), (1000.0, false), (65536.0, true)] {
            let fitted = Coding { dtype: DType::F16, fit: Some(Fit { scale, root }) };
            let (mut plain, mut back) = (vec![0; 4 * stored.len()], vec![0u16; stored.len()]);
            recode(fitted, bytemuck::cast_slice(&stored), DType::F32.into(), &mut plain, None);
            recode(DType::F32.into(), &plain, fitted, bytemuck::cast_slice_mut(&mut back), None);
            assert!(back == stored, "{scale} {root}");
        }
    }
}
