//! The numbers of classical models, which a file keeps in attributes.

use serigraph_core::Tensor;

use crate::error::Refusal;
use crate::file::proto::{AttributeProto, NodeProto};
use crate::file::{forest, tensor};
use crate::limits::LARGEST_INLINE_CONSTANT;

/// The text of an attribute whose numbers have become the node's input `i`.
pub(crate) const HOISTED: &[u8] = b"input";

/// The attributes that are only computed with, by the starts of their names.
const TABLES: [&str; 12] = [
    "cats_int64s",
    "classlabels_int",
    "coefficients",
    "imputed_value",
    "intercepts",
    "keys_",
    "offset",
    "prob_",
    "rho",
    "scale",
    "support_vectors",
    "values_",
];

/// The numbers of an attribute, as a list or as its own tensor.
pub(crate) fn numbers(attribute: &AttributeProto) -> Result<Option<Tensor>, Refusal> {
    let AttributeProto { t, floats, ints, .. } = attribute;
    Ok(match t {
        Some(tensor) => Some(tensor::inline(tensor)?),
        None if !floats.is_empty() => Some(Tensor::new([floats.len()], floats.clone())?),
        None if !ints.is_empty() => Some(Tensor::new([ints.len()], ints.clone())?),
        None => None,
    })
}

/// Takes the large tables out of a node of `ai.onnx.ml`, and gives each with its name.
pub(crate) fn take(node: &mut NodeProto) -> Result<Vec<(String, Tensor)>, Refusal> {
    let is_forest = node.op_type.starts_with("TreeEnsemble");
    let mut tables = if is_forest { forest::take(node)? } else { Vec::new() };
    let is_large = |it: &mut AttributeProto| {
        it.floats.len().max(it.ints.len()) > LARGEST_INLINE_CONSTANT
            && TABLES.iter().any(|start| it.name.starts_with(start))
    };
    for attribute in node.attribute.extract_if(.., is_large) {
        tables.extend(numbers(&attribute)?.map(|tensor| (attribute.name, tensor)));
    }
    Ok(tables)
}
