//! The inputs that a decoder has at given sizes, and its graph for them.

use serigraph_core::{Scalar, Tensor, TensorInfo};
use serigraph_graph::Graph;
use serigraph_onnx::{Given, Model};

use super::interface::{Interface, PastKind, Role, fixed};
use crate::Error;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub rows: usize,
    /// The new tokens, those before them, and those of the encoder.
    pub tokens: usize,
    pub past: usize,
    pub encoded: usize,
}

impl Sizes {
    /// Of one row, whose encoder's length is unlike other small sizes.
    pub(super) fn new(tokens: usize, past: usize) -> Self {
        Self { rows: 1, tokens, past, encoded: 7 }
    }

    pub(super) fn total(self) -> usize {
        self.past + self.tokens
    }
}

impl Interface {
    /// The type of input number `input`.
    pub fn info(&self, model: &Model, input: usize, sizes: Sizes) -> Result<TensorInfo, Error> {
        let (spec, Sizes { rows, tokens, past, encoded }) = (&model.inputs()[input], sizes);
        let cross = self.of_kind(PastKind::Cross).find_map(|past| past.capacity);
        let (rank, encoded) = (spec.dims().map(<[_]>::len), cross.unwrap_or(encoded));
        let shape = match self.roles[input] {
            Role::Positions if rank == Some(1) => vec![tokens],
            Role::Tokens | Role::Positions => vec![rows, tokens],
            Role::Mask => vec![rows, fixed(spec, 1).unwrap_or(sizes.total())],
            Role::Length | Role::Total => vec![rows],
            Role::Kept | Role::HasPast => vec![1; rank.unwrap_or(0)],
            Role::EncoderMask => vec![rows, encoded],
            Role::EncoderStates => {
                vec![rows, fixed(spec, 1).unwrap_or(encoded), fixed(spec, 2).unwrap_or(1)]
            }
            Role::Past(at) => {
                let (own, mut shape) = (&self.pasts[at], self.pasts[at].shape.clone());
                shape[0] = rows;
                match own.kind {
                    PastKind::Growing if self.writes_in_place() => {
                        shape[2] = own.capacity.unwrap_or(sizes.total())
                    }
                    PastKind::Growing => shape[2] = past,
                    PastKind::Cross => shape[2] = encoded,
                    PastKind::State => {}
                }
                shape
            }
        };
        Ok(TensorInfo::new(spec.dtype(), shape)?)
    }

    /// The values of an input of type `info` that follow from the `lengths` of the rows' pasts, or
    /// else zeros. A mask is padded on the left, unless the cache is written in place.
    pub fn values(
        &self,
        input: usize,
        info: TensorInfo,
        tokens: usize,
        lengths: &[usize],
    ) -> Result<Tensor, Error> {
        let (columns, role) = (info.shape().last().copied().unwrap_or(1), self.roles[input]);
        let in_place = self.writes_in_place();
        let number = |at: usize| match role {
            Role::Positions => lengths[at / columns] + at % columns,
            Role::Mask if in_place => usize::from(at % columns < lengths[at / columns] + tokens),
            Role::Mask => usize::from(at % columns + lengths[at / columns] + tokens >= columns),
            Role::Length => lengths[at],
            Role::Total => lengths[at] + tokens,
            Role::Kept => tokens,
            _ => 1,
        };
        Ok(match role {
            Role::Tokens | Role::EncoderStates | Role::Past(_) => Tensor::zeros(info)?,
            _ => Tensor::from_fn(info, |at| Scalar::Int(number(at) as i128))?,
        })
    }

    pub(crate) fn import(&self, model: &Model, sizes: Sizes) -> Result<Graph, Error> {
        let mut known = Vec::new();
        for (input, role) in self.roles.iter().enumerate() {
            let (info, decides) =
                (self.info(model, input, sizes)?, matches!(role, Role::Kept | Role::HasPast));
            let values = decides.then(|| self.values(input, info.clone(), sizes.tokens, &[]));
            known.push((info, values.transpose()?));
        }
        let given = known.iter().map(|(info, values)| match values {
            Some(values) => Given::Values(values.view()),
            None => Given::Shape(info.clone()),
        });
        Ok(model.import(&Vec::from_iter(given))?.graph)
    }

    /// Learns the sizes of heads that the model leaves open, from what it gives for no past.
    pub(super) fn with_widths(mut self, model: &Model) -> Result<Self, Error> {
        let is_open =
            |input: usize| [1, 3].iter().any(|&axis| fixed(&model.inputs()[input], axis).is_none());
        if self.of_kind(PastKind::Growing).any(|past| is_open(past.input)) {
            let graph = self.import(model, Sizes::new(1, 0))?;
            for past in self.pasts.iter_mut().filter(|past| past.kind == PastKind::Growing) {
                let present = past.output.map(|at| graph.shape(graph.outputs()[at].value));
                if let Some(&[_, heads, _, width]) = present {
                    (past.shape[1], past.shape[3]) = (heads, width);
                }
            }
        }
        Ok(self)
    }
}
