//! Holds a file to the limits before it is decoded, since two bytes may decode to hundreds.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serigraph_graph::SharedBytes;

use crate::OnnxError;
use crate::file::pages::PageReleaser;
use crate::limits::{DEEPEST_NESTING, MOST_NODES};

/// The names, attributes, tensors and axes in a file: eight for each node that it may have.
const MOST_ENTRIES: usize = 8 * MOST_NODES;

/// A message of `proto` that holds lists, or messages that do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// A tensor's sizes, packed into as little as a byte each.
    Dims,
    /// A string, or a message of numbers and strings.
    Leaf,
}

impl Kind {
    /// What the field with `tag` holds, and whether it is an item of a list.
    pub(crate) fn field(self, tag: u32) -> Option<(Self, bool)> {
        use Kind::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => (Graph, false),
            (Model, 25) => (Function, true),
            (Function, 7) | (Graph, 1) => (Node, true),
            (Function, 11) | (Node, 5) => (Attribute, true),
            (Graph, 5) => (Tensor, true),
            (Attribute, 5) | (Sparse, 1 | 2) => (Tensor, false),
            (Graph, 15) => (Sparse, true),
            (Attribute, 22) => (Sparse, false),
            (Graph, 11 | 12) => (ValueInfo, true),
            (ValueInfo, 2) => (Type, false),
            (Type, 1) => (TensorType, false),
            (TensorType, 2) => (Shape, false),
            (Tensor, 1) | (Sparse, 3) => (Dims, true),
            (Model, 8 | 14) | (Function, 4 | 5 | 9) | (Node, 1 | 2) => (Leaf, true),
            (Attribute, 9) | (Tensor, 6 | 13) | (Shape, 1) => (Leaf, true),
            _ => return None,
        })
    }
}

struct Survey<'a> {
    nodes: usize,
    entries: usize,
    pages: PageReleaser<'a>,
    damaged: &'a dyn Fn(&str) -> OnnxError,
}

/// The next field's tag and the length of what follows. `None` is the end, or damage that the
/// decoder will meet at the same place.
fn next_field(bytes: &mut &[u8]) -> Option<(u32, u64)> {
    match decode_key(bytes).ok()? {
        (tag, WireType::LengthDelimited) => Some((tag, decode_varint(bytes).ok()?)),
        (tag, wire) => {
            skip_field(wire, tag, bytes, DecodeContext::default()).ok().and(Some((tag, 0)))
        }
    }
}

impl Survey<'_> {
    fn message(&mut self, kind: Kind, mut bytes: &[u8], depth: usize) -> Result<(), OnnxError> {
        let exceeded = |what, limit| Err(OnnxError::Limit { what, limit: limit as u64 });
        while let Some((tag, len)) = next_field(&mut bytes) {
            // The decoder would read on past the end of the message, into what was not surveyed.
            let Some(body) = usize::try_from(len).ok().and_then(|len| bytes.split_off(..len))
            else {
                return Err((self.damaged)("it is cut short or damaged"));
            };
            self.pages.reach(body);
            let Some((inner, listed)) = kind.field(tag) else { continue };
            let depth = depth + usize::from(kind == Kind::Attribute && inner == Kind::Graph);
            self.nodes += usize::from(inner == Kind::Node);
            self.entries += if inner == Kind::Dims { body.len().max(1) } else { listed.into() };
            match inner {
                _ if depth > DEEPEST_NESTING => {
                    return exceeded("subgraphs within each other", DEEPEST_NESTING);
                }
                _ if self.nodes > MOST_NODES => return exceeded("nodes", MOST_NODES),
                _ if self.entries > MOST_ENTRIES => {
                    return exceeded("names, attributes, tensors and axes", MOST_ENTRIES);
                }
                Kind::Dims | Kind::Leaf => {}
                _ => self.message(inner, body, depth)?,
            }
        }
        Ok(())
    }
}

/// Refuses a message of `kind` that is past a limit. It allocates nothing.
pub(crate) fn check(
    kind: Kind,
    bytes: &SharedBytes,
    damaged: &dyn Fn(&str) -> OnnxError,
) -> Result<(), OnnxError> {
    let mut survey = Survey { nodes: 0, entries: 0, pages: PageReleaser::new(bytes), damaged };
    survey.message(kind, bytes, 0).inspect(|()| bytes.release())
}
