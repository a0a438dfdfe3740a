//! Rewrites where a model keeps its tensors' data, and nothing else of it.

use std::ops::Range;

use prost::Message;
use serigraph_core::DType;
use serigraph_graph::SharedBytes;

use crate::OnnxError;
use crate::proto::TensorProto;
use crate::rope::{Data, Rope};
use crate::survey::Kind;
use crate::tensor::{self, EXTERNAL};
use crate::trail::Trail;
use crate::wire::{self, Field, fields};

/// Smaller tensors stay in the model's own file: tools read shapes and settings from them.
pub(crate) const LARGEST_KEPT: usize = 1024;

/// The tags of a tensor's sizes, type, name and location.
const HEADER: [u32; 5] = [1, 2, 8, 13, 14];
/// Those that hold or locate its data.
const CONTENTS: [u32; 8] = [4, 5, 7, 9, 10, 11, 13, 14];

/// A tensor in the file.
pub(crate) struct Found {
    /// Without its data.
    pub(crate) header: TensorProto,
    /// Whether it is one of the main graph's initializers.
    pub(crate) is_initializer: bool,
    /// Where its elements lie in the file, if they lie there as they do in memory.
    pub(crate) raw: Option<Range<usize>>,
}

/// Where a tensor's data goes.
pub(crate) enum Place {
    Inside(Data),
    Outside { location: String, offset: u64, length: u64 },
}

type Placer<'a> = dyn FnMut(&Found) -> Result<Option<Place>, OnnxError> + 'a;

/// The model in `file`, with each tensor where `place` says, or else as it was.
pub(crate) fn relocate(file: &SharedBytes, place: &mut Placer<'_>) -> Result<Rope, OnnxError> {
    let rope = Relocator { file, trail: Trail::new(file), place }.message(Kind::Model, file, 0);
    file.release();
    rope
}

struct Relocator<'a, 'p> {
    file: &'a SharedBytes,
    trail: Trail<'a>,
    place: &'a mut Placer<'p>,
}

impl Relocator<'_, '_> {
    fn range(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.file.as_ptr().addr();
        start..start + part.len()
    }

    fn message(&mut self, kind: Kind, bytes: &[u8], depth: usize) -> Result<Rope, OnnxError> {
        let mut rope = Rope::default();
        for Field { tag, whole, body } in fields(bytes) {
            self.trail.reach(body);
            let changed = match kind.field(tag).map(|(inner, _)| inner) {
                Some(Kind::Tensor) => self.tensor(body, depth == 1 && kind == Kind::Graph)?,
                Some(inner @ (Kind::Function | Kind::Graph | Kind::Node | Kind::Attribute)) => {
                    Some(self.message(inner, body, depth + 1)?)
                }
                _ => None,
            };
            match changed.filter(|inner| !inner.is_just(&self.range(body))) {
                Some(inner) => {
                    rope.add(wire::prefix(tag, inner.len()));
                    rope.append(inner);
                }
                None => rope.keep(self.range(whole)),
            }
        }
        Ok(rope)
    }

    fn tensor(&mut self, bytes: &[u8], is_initializer: bool) -> Result<Option<Rope>, OnnxError> {
        let (mut header, mut lists, mut rope) = (Vec::new(), Vec::new(), Rope::default());
        for Field { tag, whole, body } in fields(bytes) {
            self.trail.reach(body);
            if HEADER.contains(&tag) {
                header.extend_from_slice(whole);
            }
            if !CONTENTS.contains(&tag) {
                rope.keep(self.range(whole));
            } else if !body.is_empty() {
                lists.push((tag, self.range(body)));
            }
        }
        let Ok(header) = TensorProto::decode(&header[..]) else { return Ok(None) };
        let raw = tensor::info(&header).ok().filter(|_| header.data_location != EXTERNAL);
        let raw = raw.and_then(|info| {
            let is_raw =
                |tag| matches!((tag, info.dtype()), (9, _) | (4, DType::F32) | (10, DType::F64));
            let mut whole = lists.into_iter().filter(|(_, range)| range.len() == info.bytes());
            whole.rfind(|&(tag, _)| is_raw(tag)).map(|(_, range)| range)
        });
        match (self.place)(&Found { header, is_initializer, raw })? {
            None => return Ok(None),
            Some(Place::Inside(data)) => {
                rope.add(wire::prefix(9, data.len()));
                rope.add_data(data);
            }
            Some(Place::Outside { location, offset, length }) => {
                let (offset, length) = (offset.to_string(), length.to_string());
                for (key, value) in [("location", location), ("offset", offset), ("length", length)]
                {
                    let entry = [wire::nested(1, key), wire::nested(2, value)].concat();
                    rope.add(wire::nested(13, entry));
                }
                rope.add(wire::number(14, EXTERNAL.into()));
            }
        }
        Ok(Some(rope))
    }
}
