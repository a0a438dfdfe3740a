//! Rewrites where a model keeps its tensors' data, and nothing else of it.

use std::ops::Range;

use prost::Message;
use serigraph_core::DType;
use serigraph_graph::{SharedBytes, Weight};

use crate::edit::chunks::{Chunks, Data};
use crate::file::pages::PageReleaser;
use crate::file::proto::TensorProto;
use crate::file::survey::Kind;
use crate::file::tensor::{self, EXTERNAL};
use crate::file::wire::{self, Field, fields, text};
use crate::{Model, OnnxError};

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
    /// Its name in the main graph, if it is an initializer or a `Constant` there.
    pub(crate) name: Option<String>,
    /// Where its elements lie in the file, if they lie there as they do in memory.
    pub(crate) raw: Option<Range<usize>>,
}

impl Found {
    /// The weight that `model` made of it.
    pub(crate) fn weight<'m>(&self, model: &'m Model) -> Option<&'m Weight> {
        let weight = model.weights().get(self.name.as_ref()?)?;
        tensor::info(&self.header).is_ok_and(|info| info == *weight.info()).then_some(weight)
    }
}

/// Where in the file a message lies.
#[derive(Clone, Copy)]
enum Within<'a> {
    Model,
    MainGraph,
    /// The main graph's `Constant` node of this result.
    Constant(&'a str),
    Other,
}

impl<'a> Within<'a> {
    /// Where the message `body` lies, which is a field of this one.
    fn enter(self, kind: Kind, body: &'a [u8]) -> Self {
        match (self, kind) {
            (Self::Model, Kind::Graph) => Self::MainGraph,
            (Self::MainGraph, Kind::Node) if text(body, 4) == "Constant" => {
                Self::Constant(text(body, 2))
            }
            (Self::Constant(_), Kind::Attribute) => self,
            _ => Self::Other,
        }
    }
}

/// Where a tensor's data goes.
pub(crate) enum Location {
    Inside(Data),
    Outside { location: String, offset: u64, length: u64 },
}

type Placer<'a> = dyn FnMut(&Found) -> Result<Option<Location>, OnnxError> + 'a;

/// The model in `file`, with each tensor where `place` says, or else as it was.
pub(crate) fn relocate(file: &SharedBytes, place: &mut Placer<'_>) -> Result<Chunks, OnnxError> {
    let chunks = Relocator { file, pages: PageReleaser::new(file), place }.message(
        Kind::Model,
        file,
        Within::Model,
    );
    file.release();
    chunks
}

struct Relocator<'a, 'p> {
    file: &'a SharedBytes,
    pages: PageReleaser<'a>,
    place: &'a mut Placer<'p>,
}

impl Relocator<'_, '_> {
    fn range(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.file.as_ptr().addr();
        start..start + part.len()
    }

    fn message(
        &mut self,
        kind: Kind,
        bytes: &[u8],
        within: Within<'_>,
    ) -> Result<Chunks, OnnxError> {
        let mut chunks = Chunks::default();
        for Field { tag, whole, body } in fields(bytes) {
            self.pages.reach(body);
            let changed = match kind.field(tag).map(|(inner, _)| inner) {
                Some(Kind::Tensor) => self.tensor(body, within)?,
                Some(inner @ (Kind::Function | Kind::Graph | Kind::Node | Kind::Attribute)) => {
                    Some(self.message(inner, body, within.enter(inner, body))?)
                }
                _ => None,
            };
            match changed.filter(|inner| !inner.is_just(&self.range(body))) {
                Some(inner) => {
                    chunks.add(wire::prefix(tag, inner.len()));
                    chunks.append(inner);
                }
                None => chunks.keep(self.range(whole)),
            }
        }
        Ok(chunks)
    }

    fn tensor(&mut self, bytes: &[u8], within: Within<'_>) -> Result<Option<Chunks>, OnnxError> {
        let (mut header, mut lists, mut chunks) = (Vec::new(), Vec::new(), Chunks::default());
        for Field { tag, whole, body } in fields(bytes) {
            self.pages.reach(body);
            if HEADER.contains(&tag) {
                header.extend_from_slice(whole);
            }
            if !CONTENTS.contains(&tag) {
                chunks.keep(self.range(whole));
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
        let name = match within {
            Within::MainGraph => Some(header.name.clone()),
            Within::Constant(name) => Some(name.into()),
            Within::Model | Within::Other => None,
        };
        match (self.place)(&Found { header, name, raw })? {
            None => return Ok(None),
            Some(Location::Inside(data)) => {
                chunks.add(wire::prefix(9, data.len()));
                chunks.add_data(data);
            }
            Some(Location::Outside { location, offset, length }) => {
                let (offset, length) = (offset.to_string(), length.to_string());
                for (key, value) in [("location", location), ("offset", offset), ("length", length)]
                {
                    let entry = [wire::nested(1, key), wire::nested(2, value)].concat();
                    chunks.add(wire::nested(13, entry));
                }
                chunks.add(wire::number(14, EXTERNAL.into()));
            }
        }
        Ok(Some(chunks))
    }
}
