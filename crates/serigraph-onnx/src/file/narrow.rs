//! Weights of 2 and 4 bits, which are kept as the bytes that they are stored in.

use serigraph_core::{DType, OnnxDType, TensorInfo};

use crate::error::Refusal;
use crate::file::proto::TensorProto;
use crate::file::tensor::sizes;

/// What such bytes stand for. Their elements follow one another, the lowest bits first.
#[derive(Clone, Debug)]
pub(crate) struct Narrow {
    pub(crate) bits: usize,
    pub(crate) is_signed: bool,
    pub(crate) shape: Vec<usize>,
}

impl Narrow {
    /// If `tensor` is of such a type: what it stands for, and the same as a vector of bytes.
    pub(crate) fn of(tensor: &TensorProto) -> Result<Option<(Self, TensorProto)>, Refusal> {
        let (bits, is_signed) = match OnnxDType::from_wire(tensor.data_type) {
            Some(OnnxDType::Uint2) => (2, false),
            Some(OnnxDType::Int2) => (2, true),
            Some(OnnxDType::Uint4) => (4, false),
            Some(OnnxDType::Int4) => (4, true),
            _ => return Ok(None),
        };
        let shape = sizes(&tensor.dims)?;
        let bytes = TensorInfo::of_shape(DType::U8, &shape)?.elements().div_ceil(8 / bits);
        let (dims, data_type) = (vec![bytes as i64], OnnxDType::from(DType::U8).wire());
        Ok(Some((
            Self { bits, is_signed, shape },
            TensorProto { dims, data_type, ..tensor.clone() },
        )))
    }

    /// The code that stands for zero, once that of a signed number has its highest bit flipped.
    pub(crate) fn origin(&self) -> i64 {
        i64::from(self.is_signed) << (self.bits - 1)
    }
}
