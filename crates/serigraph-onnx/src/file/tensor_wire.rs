//! A tensor's fields on the wire. A packed list of floats is the same bytes as raw data, so it is
//! decoded as that, and stays in its file.

use bytes::{Buf, BufMut};
use prost::encoding::{self as wire, DecodeContext, WireType};
use prost::{DecodeError, Message};
use serigraph_core::DType;

use crate::file::proto::TensorProto;
use crate::file::tensor;
use crate::limits::LARGEST_RANK;

impl TensorProto {
    /// Whether the packed list at the start of `rest` is all the elements, and they are of `dtype`.
    fn is_all(&self, dtype: DType, mut rest: &[u8]) -> bool {
        // A file may alternate sizes and lists, which must not take quadratic time.
        let asked = self.raw_data.is_empty() && self.dims.len() <= LARGEST_RANK;
        let len = wire::decode_varint(&mut rest).ok();
        asked
            && tensor::info(self)
                .is_ok_and(|info| info.dtype() == dtype && len == Some(info.bytes() as u64))
    }
}

impl Message for TensorProto {
    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        buf: &mut impl Buf,
        ctx: DecodeContext,
    ) -> Result<(), DecodeError> {
        let is_raw = |dtype| kind == WireType::LengthDelimited && self.is_all(dtype, buf.chunk());
        match tag {
            4 if is_raw(DType::F32) => wire::bytes::merge(kind, &mut self.raw_data, buf, ctx),
            10 if is_raw(DType::F64) => wire::bytes::merge(kind, &mut self.raw_data, buf, ctx),
            1 => wire::int64::merge_repeated(kind, &mut self.dims, buf, ctx),
            2 => wire::int32::merge(kind, &mut self.data_type, buf, ctx),
            4 => wire::float::merge_repeated(kind, &mut self.float_data, buf, ctx),
            5 => wire::int32::merge_repeated(kind, &mut self.int32_data, buf, ctx),
            6 => wire::bytes::merge_repeated(kind, &mut self.string_data, buf, ctx),
            7 => wire::int64::merge_repeated(kind, &mut self.int64_data, buf, ctx),
            8 => wire::string::merge(kind, &mut self.name, buf, ctx),
            9 => wire::bytes::merge(kind, &mut self.raw_data, buf, ctx),
            10 => wire::double::merge_repeated(kind, &mut self.double_data, buf, ctx),
            11 => wire::uint64::merge_repeated(kind, &mut self.uint64_data, buf, ctx),
            13 => wire::message::merge_repeated(kind, &mut self.external_data, buf, ctx),
            14 => wire::int32::merge(kind, &mut self.data_location, buf, ctx),
            _ => wire::skip_field(kind, tag, buf, ctx),
        }
    }

    fn encode_raw(&self, buf: &mut impl BufMut) {
        wire::int64::encode_packed(1, &self.dims, buf);
        if self.data_type != 0 {
            wire::int32::encode(2, &self.data_type, buf);
        }
        wire::float::encode_packed(4, &self.float_data, buf);
        wire::int32::encode_packed(5, &self.int32_data, buf);
        wire::bytes::encode_repeated(6, &self.string_data, buf);
        wire::int64::encode_packed(7, &self.int64_data, buf);
        if !self.name.is_empty() {
            wire::string::encode(8, &self.name, buf);
        }
        if !self.raw_data.is_empty() {
            wire::bytes::encode(9, &self.raw_data, buf);
        }
        wire::double::encode_packed(10, &self.double_data, buf);
        wire::uint64::encode_packed(11, &self.uint64_data, buf);
        wire::message::encode_repeated(13, &self.external_data, buf);
        if self.data_location != 0 {
            wire::int32::encode(14, &self.data_location, buf);
        }
    }

    /// Only tests write tensors.
    fn encoded_len(&self) -> usize {
        let mut bytes = Vec::new();
        self.encode_raw(&mut bytes);
        bytes.len()
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
