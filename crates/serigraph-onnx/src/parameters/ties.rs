//! Finds the weights that an exporter stored twice.

use std::collections::HashMap;

use serigraph_core::TensorId;
use serigraph_graph::Weight;

use crate::error::Refusal;
use crate::parameters::role::Role;
use crate::parameters::trainable::TrainableWeight;
use crate::parameters::values::Values;
use crate::{Model, OnnxError};

/// The mark of a model whose equal weights are meant to part.
pub(crate) const UNTIED: &str = "serigraph.untied";

/// Two matrices are compared in squares of this side.
const TILE: usize = 256;

/// A weight is compared with no more earlier ones that start and end as it does.
const MOST_COMPARED: usize = 64;

/// Two stored tensors that are one weight, such as a language model's embedding and its last layer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tie {
    /// The one that trains.
    pub original: TensorId,
    /// The one that is kept equal to it.
    pub copy: TensorId,
    /// Whether the copy is its transpose.
    pub transposed: bool,
}

fn long_axes(weight: &Weight) -> Vec<usize> {
    weight.info().shape().iter().copied().filter(|&len| len > 1).collect()
}

fn are_equal(a: &Weight, b: &Weight) -> Result<bool, Refusal> {
    let (len, piece) = (a.info().elements(), TILE * TILE / 4);
    if long_axes(a) != long_axes(b) {
        return Ok(false);
    }
    for range in (0..len).step_by(piece).map(|start| start..len.min(start + piece)) {
        if Values(a).bytes(range.clone())? != Values(b).bytes(range)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn are_transposes(a: &Weight, b: &Weight) -> Result<bool, Refusal> {
    let [rows, columns] = long_axes(a)[..] else { return Ok(false) };
    if long_axes(b) != [columns, rows] {
        return Ok(false);
    }
    let size = a.info().dtype().size();
    let spans = |len: usize| (0..len).step_by(TILE).map(move |start| start..len.min(start + TILE));
    for (down, across) in
        spans(rows).flat_map(|down| spans(columns).map(move |x| (down.clone(), x)))
    {
        let line = |row| Values(a).bytes(row * columns + across.start..row * columns + across.end);
        let tile = down.clone().map(line).collect::<Result<Vec<_>, _>>()?;
        for (at, column) in across.enumerate() {
            let other = Values(b).bytes(column * rows + down.start..column * rows + down.end)?;
            if !other.chunks(size).eq(tile.iter().map(|line| &line[at * size..][..size])) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

#[doc(hidden)]
impl Model {
    /// The matrices and tables among `candidates` that are copies of others, bit for bit. Those of
    /// one or two values, such as zeros, are equal by chance.
    pub fn ties(&self, candidates: &[TrainableWeight]) -> Result<Vec<Tie>, OnnxError> {
        let is_a_layers =
            |own: &&TrainableWeight| own.left_alone.is_none() && own.role <= Role::Table;
        let mut own = Vec::from_iter(candidates.iter().filter(is_a_layers));
        // A table is the original, so that it is still read a row at a time.
        own.sort_by_key(|own| own.role != Role::Table);
        let (mut ties, mut originals) =
            (Vec::new(), HashMap::<_, Vec<(&TensorId, &Weight)>>::new());
        for TrainableWeight { name, .. } in own {
            let Some(weight) = self.weights().get(name.as_str()) else { continue };
            let mut find = || {
                let (values, len) = (Values(weight), weight.info().elements());
                if long_axes(weight).len() < 2 || values.variety()? < 3 {
                    return Ok(None);
                }
                let ends = [values.bytes(0..1)?, values.bytes(len - 1..len)?];
                let alike = originals.entry((weight.info().dtype(), len, ends)).or_default();
                for &(original, other) in alike.iter().take(MOST_COMPARED) {
                    let is_equal = are_equal(other, weight)?;
                    if is_equal || are_transposes(other, weight)? {
                        let (original, copy) = (TensorId::clone(original), name.clone());
                        return Ok(Some(Tie { original, copy, transposed: !is_equal }));
                    }
                }
                alike.push((name, weight));
                Ok(None)
            };
            ties.extend(find().map_err(|why: Refusal| why.of_tensor(name.as_str()))?);
        }
        if !ties.is_empty() && self.metadata.custom.contains_key(UNTIED) {
            ties.clear();
        }
        Ok(ties)
    }
}
