//! What a tensor is called, and its type and shape.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::DType;

/// Why a tensor could not be described, built or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TensorError {
    #[error("a {dtype} tensor of shape {shape:?} is too large to address; use a smaller shape")]
    Overflow { dtype: DType, shape: Vec<usize> },
    #[error("{info} takes {} bytes, but {bytes} were given; make shape and data agree", info.bytes())]
    Length { info: TensorInfo, bytes: usize },
    #[error("the tensor holds {actual}, not {requested}; read it as {actual}")]
    WrongType { actual: DType, requested: DType },
    #[error("the data of a {dtype} tensor must be aligned to {} bytes; copy it into a `Tensor`", dtype.size())]
    Misaligned { dtype: DType },
    #[error("a bool tensor holds a byte other than 0 or 1; convert it with `value != 0`")]
    InvalidBool,
    #[error("the array is not dense and row-major; borrow its `as_standard_layout()`")]
    NotDense,
    #[error("there is not enough memory for {info} ({} bytes); use a smaller shape", info.bytes())]
    OutOfMemory { info: TensorInfo },
}

/// The name of a tensor. Clones share the text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TensorId(Arc<str>);

impl TensorId {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for TensorId {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<String> for TensorId {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl AsRef<str> for TensorId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for TensorId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TensorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An element type and a shape, shown as `float32[2, 3]`.
///
/// Its size in bytes fits an `isize`, and so does the product of any of its dimensions, even
/// when another is zero. Sizes and strides computed from it therefore cannot overflow.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "UncheckedInfo")]
pub struct TensorInfo {
    dtype: DType,
    /// Compiling copies thousands of these, so the usual ranks take no allocation.
    shape: SmallVec<[usize; 4]>,
}

#[derive(Deserialize)]
struct UncheckedInfo {
    dtype: DType,
    shape: Vec<usize>,
}

impl TryFrom<UncheckedInfo> for TensorInfo {
    type Error = TensorError;

    fn try_from(info: UncheckedInfo) -> Result<Self, TensorError> {
        Self::new(info.dtype, info.shape)
    }
}

impl TensorInfo {
    /// Describes a tensor, unless its size overflows.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self, TensorError> {
        Self::of_shape(dtype, &shape.into())
    }

    /// As [`new`](Self::new), from a borrowed shape.
    pub fn of_shape(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        match shape.iter().try_fold(dtype.size(), |bytes, &dim| bytes.checked_mul(dim.max(1))) {
            Some(bytes) if isize::try_from(bytes).is_ok() => {
                Ok(Self { dtype, shape: SmallVec::from_slice(shape) })
            }
            _ => Err(TensorError::Overflow { dtype, shape: shape.into() }),
        }
    }

    /// Describes a single element with no axes.
    pub fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: SmallVec::new() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the data in bytes.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{:?}", self.dtype, self.shape))
    }
}
