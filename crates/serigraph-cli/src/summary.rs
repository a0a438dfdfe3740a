//! The range and mean of an output, gathered as it passes.

use std::fmt;
use std::sync::Mutex;

use serigraph::core::Scalar;
use serigraph::device::threads::lock;
use serigraph::{DType, Labels, TensorInfo};

/// The labels that are shown of an output.
const SHOWN: usize = 5;

/// What has passed of an output.
pub(crate) struct Summary {
    info: TensorInfo,
    labels: Option<Labels>,
    numbers: Mutex<Numbers>,
    /// Its first elements, if they stand for strings.
    first: Mutex<[usize; SHOWN]>,
}

/// Of the elements that are not NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Numbers {
    count: usize,
    sum: f64,
    min: f64,
    max: f64,
}

impl Numbers {
    const NONE: Self = Self { count: 0, sum: 0.0, min: f64::INFINITY, max: f64::NEG_INFINITY };

    fn and(self, other: Self) -> Self {
        let (count, sum) = (self.count + other.count, self.sum + other.sum);
        Self { count, sum, min: self.min.min(other.min), max: self.max.max(other.max) }
    }

    fn of(dtype: DType, bytes: &[u8]) -> Self {
        let values =
            (0..bytes.len() / dtype.size()).map(|i| Scalar::read(dtype, bytes, i).to_f64());
        let one = |value| Self { count: 1, sum: value, min: value, max: value };
        values.filter(|value| !value.is_nan()).map(one).fold(Self::NONE, Self::and)
    }

    /// The same for `float32`, in lanes that vectorise: logits can be gigabytes.
    fn of_floats(bytes: &[u8]) -> Self {
        const LANES: usize = 8;
        let (blocks, rest) = bytes.as_chunks::<{ 4 * LANES }>();
        let (mut sum, mut min, mut max) =
            ([0.0; LANES], [f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
        for block in blocks {
            for (lane, &value) in block.as_chunks().0.iter().enumerate() {
                let value = f32::from_ne_bytes(value);
                sum[lane] += f64::from(value);
                min[lane] = if value < min[lane] { value } else { min[lane] };
                max[lane] = if value > max[lane] { value } else { max[lane] };
            }
        }
        if sum.iter().any(|sum| sum.is_nan()) {
            return Self::of(DType::F32, bytes);
        }
        let count = blocks.len();
        let lane = |i: usize| Self { count, sum: sum[i], min: min[i].into(), max: max[i].into() };
        (0..LANES).map(lane).fold(Self::of(DType::F32, rest), Self::and)
    }
}

impl Summary {
    pub(crate) fn new(info: &TensorInfo, labels: Option<&Labels>) -> Self {
        Self {
            info: info.clone(),
            labels: labels.cloned(),
            numbers: Mutex::new(Numbers::NONE),
            first: Mutex::default(),
        }
    }

    /// Takes in the elements from byte `offset` on.
    pub(crate) fn add(&self, offset: u64, bytes: &[u8]) {
        let more = match self.info.dtype() {
            DType::F32 => Numbers::of_floats(bytes),
            dtype => Numbers::of(dtype, bytes),
        };
        let mut numbers = lock(&self.numbers);
        *numbers = numbers.and(more);
        if let Some(Labels::Strings(_)) = self.labels {
            let mut first = lock(&self.first);
            let places = first.iter_mut().skip(offset as usize / size_of::<i64>());
            places
                .zip(bytes.as_chunks().0)
                .for_each(|(place, &at)| *place = i64::from_ne_bytes(at) as usize);
        }
    }
}

/// The first few of `count` labels.
fn listed(labels: impl Iterator<Item = impl fmt::Debug>, count: usize) -> String {
    let shown = labels.take(count.min(SHOWN)).map(|label| format!("{label:?}"));
    Vec::from_iter(shown.chain((count > SHOWN).then(|| "…".into()))).join(", ")
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(Labels::Strings(all)) = &self.labels {
            let first = *lock(&self.first);
            let labels = listed(first.iter().filter_map(|&at| all.get(at)), self.info.elements());
            return write!(f, "string{:?}: {labels}", self.info.shape());
        }
        let Numbers { count, sum, min, max } = *lock(&self.numbers);
        let digits = if self.info.dtype().is_float() { 4 } else { 0 };
        write!(f, "{}", self.info)?;
        if count > 0 {
            write!(f, ", min {min:.digits$}, mean {:.4}, max {max:.digits$}", sum / count as f64)?;
        }
        if count < self.info.elements() {
            write!(f, ", {} NaN", self.info.elements() - count)?;
        }
        match &self.labels {
            Some(Labels::StringKeys(keys)) => {
                write!(f, "; its columns are {}", listed(keys.iter(), keys.len()))
            }
            Some(Labels::IntegerKeys(keys)) => {
                write!(f, "; its columns are {}", listed(keys.iter(), keys.len()))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_of_floats_agree_with_one_element_at_a_time() {
        for odd in [2.5, f32::NAN, f32::NEG_INFINITY] {
            for len in 0..30 {
                let value = |i: i16| if i % 11 == 3 { odd } else { f32::from(i * i % 13 - 6) };
                let bytes: Vec<_> = (0..len).map(value).flat_map(f32::to_ne_bytes).collect();
                assert_eq!(Numbers::of_floats(&bytes), Numbers::of(DType::F32, &bytes));
            }
        }
    }
}
