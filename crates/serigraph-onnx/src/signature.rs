//! The inputs and outputs that a model declares.

use std::fmt;

use serigraph_core::{DType, TensorId, TensorInfo};

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size, known by this name.
    Named(String),
    /// Any size.
    Unnamed,
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unnamed => f.write_str("?"),
        }
    }
}

/// An input of a model. It displays its type alone, as in `int64[batch, 128]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(crate) name: TensorId,
    pub(crate) dtype: DType,
    pub(crate) dims: Option<Vec<Dim>>,
}

impl TensorSpec {
    pub(crate) fn exactly(name: &str, info: &TensorInfo) -> Self {
        let dims = Some(info.shape().iter().copied().map(Dim::Fixed).collect());
        Self { name: name.into(), dtype: info.dtype(), dims }
    }

    /// Its name.
    pub fn name(&self) -> &TensorId {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its axes, unless the model leaves even their number open.
    pub fn dims(&self) -> Option<&[Dim]> {
        self.dims.as_deref()
    }

    /// Whether a tensor of type `info` fits.
    pub fn accepts(&self, info: &TensorInfo) -> bool {
        let fits = |(dim, len): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != len);
        let shaped =
            |dims: &[Dim]| dims.len() == info.rank() && dims.iter().zip(info.shape()).all(fits);
        self.dtype == info.dtype() && self.dims().is_none_or(shaped)
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dims) = self.dims() else { return write!(f, "{} of any shape", self.dtype) };
        let dims: Vec<_> = dims.iter().map(ToString::to_string).collect();
        write!(f, "{}[{}]", self.dtype, dims.join(", "))
    }
}
