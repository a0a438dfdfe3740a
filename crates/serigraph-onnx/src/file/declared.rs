//! Reads the types that a file declares.

use crate::error::{Refusal, refuse};
use crate::file::proto::{DimProto, ValueInfoProto};
use crate::file::tensor;
use crate::{Dim, TensorSpec};

impl Dim {
    pub(crate) fn read(proto: &DimProto) -> Self {
        match proto.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Self::Fixed(size),
            _ if proto.dim_param.is_empty() => Self::Unnamed,
            _ => Self::Named(proto.dim_param.clone()),
        }
    }
}

impl TensorSpec {
    pub(crate) fn read(proto: &ValueInfoProto) -> Result<Self, Refusal> {
        let Some(declared) = proto.r#type.as_ref().and_then(|t| t.tensor_type.as_ref()) else {
            refuse!("Serigraph takes tensors, not sequences, maps or optional values");
        };
        Ok(Self {
            name: proto.name.as_str().into(),
            dtype: tensor::dtype(declared.elem_type.into())?,
            dims: declared.shape.as_ref().map(|shape| shape.dim.iter().map(Dim::read).collect()),
        })
    }
}
