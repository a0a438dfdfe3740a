//! Dense row-major tensors in host memory.

use std::fmt;

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{DType, Element, Scalar, TensorError, TensorInfo};

/// Words as wide as the elements, so that the data is aligned and a `Vec<T>` moves in uncopied.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Words {
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
}

/// A dense row-major tensor that owns its data.
///
/// Tensors compare by their bits: a NaN equals itself, and `0.0` differs from `-0.0`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    info: TensorInfo,
    words: Words,
}

impl Tensor {
    /// Takes `data`, in row-major order, without copying it.
    pub fn new<T: Element>(
        shape: impl Into<Vec<usize>>,
        data: Vec<T>,
    ) -> Result<Self, TensorError> {
        let info = TensorView::new(shape, &data)?.info;
        let words = match size_of::<T>() {
            1 => Words::One(cast_vec(data)),
            2 => Words::Two(cast_vec(data)),
            4 => Words::Four(cast_vec(data)),
            _ => Words::Eight(cast_vec(data)),
        };
        Ok(Self { info, words })
    }

    /// A tensor of zeros, or an error where the memory cannot be had.
    pub fn zeros(info: TensorInfo) -> Result<Self, TensorError> {
        let count = info.elements();
        let words = match info.dtype().size() {
            1 => try_zeroed_vec(count).map(Words::One),
            2 => try_zeroed_vec(count).map(Words::Two),
            4 => try_zeroed_vec(count).map(Words::Four),
            _ => try_zeroed_vec(count).map(Words::Eight),
        };
        match words {
            Ok(words) => Ok(Self { info, words }),
            Err(()) => Err(TensorError::OutOfMemory { info }),
        }
    }

    /// Copies `bytes`, which are in the host's byte order and need no alignment. In a `bool`
    /// tensor, any byte but zero becomes `true`.
    pub fn from_bytes(info: TensorInfo, bytes: &[u8]) -> Result<Self, TensorError> {
        if bytes.len() != info.bytes() {
            return Err(TensorError::Length { info, bytes: bytes.len() });
        }
        let mut tensor = Self::zeros(info)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        if tensor.dtype() == DType::Bool {
            tensor.bytes_mut().iter_mut().for_each(|byte| *byte = (*byte != 0).into());
        }
        Ok(tensor)
    }

    /// Builds a tensor from each element's flat index, converting to its type.
    pub fn from_fn(
        info: TensorInfo,
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Result<Self, TensorError> {
        let (dtype, count) = (info.dtype(), info.elements());
        let mut tensor = Self::zeros(info)?;
        let bytes = tensor.bytes_mut();
        (0..count).for_each(|index| element(index).write(dtype, bytes, index));
        Ok(tensor)
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.info.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.info.shape()
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        typed(self.dtype(), self.bytes())
    }

    /// The data, in the host's byte order.
    pub fn bytes(&self) -> &[u8] {
        match &self.words {
            Words::One(words) => words,
            Words::Two(words) => cast_slice(words),
            Words::Four(words) => cast_slice(words),
            Words::Eight(words) => cast_slice(words),
        }
    }

    /// The data, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.words {
            Words::One(words) => words,
            Words::Two(words) => cast_slice_mut(words),
            Words::Four(words) => cast_slice_mut(words),
            Words::Eight(words) => cast_slice_mut(words),
        }
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { info: self.info.clone(), bytes: self.bytes() }
    }

    /// The elements, widened, in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.info.elements()).map(|index| Scalar::read(self.dtype(), self.bytes(), index))
    }
}

fn typed<T: Element>(actual: DType, bytes: &[u8]) -> Result<&[T], TensorError> {
    if actual != T::DTYPE {
        return Err(TensorError::WrongType { actual, requested: T::DTYPE });
    }
    if bytes.is_empty() {
        return Ok(&[]);
    }
    // Both tensor types keep their data aligned, so only a bool's value can be at fault.
    bytemuck::checked::try_cast_slice(bytes).map_err(|_| TensorError::InvalidBool)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let show = |value| match value {
            Scalar::Int(value) => value.to_string(),
            Scalar::Float(value) => format!("{value:?}"),
        };
        let values: Vec<String> = self.scalars().take(SHOWN).map(show).collect();
        let more = if self.info.elements() > SHOWN { "…" } else { "" };
        write!(f, "{} [{}]{more}", self.info, values.join(", "))
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.info, self.bytes()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (info, bytes) = <(TensorInfo, Vec<u8>)>::deserialize(deserializer)?;
        Self::from_bytes(info, &bytes).map_err(de::Error::custom)
    }
}

/// A dense row-major tensor that borrows its data.
#[derive(Clone)]
pub struct TensorView<'a> {
    info: TensorInfo,
    bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Borrows `data`, in row-major order.
    pub fn new<T: Element>(
        shape: impl Into<Vec<usize>>,
        data: &'a [T],
    ) -> Result<Self, TensorError> {
        Self::from_bytes(TensorInfo::new(T::DTYPE, shape)?, cast_slice(data))
    }

    /// Borrows `bytes`, which must be aligned to the element size.
    pub fn from_bytes(info: TensorInfo, bytes: &'a [u8]) -> Result<Self, TensorError> {
        if bytes.len() != info.bytes() {
            return Err(TensorError::Length { info, bytes: bytes.len() });
        }
        if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(info.dtype().size()) {
            return Err(TensorError::Misaligned { dtype: info.dtype() });
        }
        Ok(Self { info, bytes })
    }

    /// The element type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T], TensorError> {
        typed(self.info.dtype(), self.bytes)
    }

    /// The data, in the host's byte order.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Copies the data into a tensor of its own.
    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(self.info.clone(), self.bytes)
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "view of {}", self.info)
    }
}
