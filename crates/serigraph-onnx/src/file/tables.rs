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

/// If an encoder's integer keys lie close together, this takes them out and sets `before_keys` and `key_count`. It
/// gives the position among them, or -1, of each number from that one to the one after the last key.
fn key_positions(node: &mut NodeProto) -> Option<Vec<i32>> {
    let is_keys = |it: &AttributeProto| matches!(&*it.name, "keys_int64s" | "cats_int64s");
    let at = node.attribute.iter().position(is_keys).filter(|_| node.op_type != "OneHotEncoder")?;
    let keys = &node.attribute[at].ints;
    let (before, after) = (keys.iter().min()?.checked_sub(1)?, keys.iter().max()?.checked_add(1)?);
    let span =
        usize::try_from(after.checked_sub(before)?).ok().filter(|&span| span / 8 <= keys.len())?;
    let mut positions = vec![-1; span + 1];
    keys.iter().zip(0..).for_each(|(key, position)| positions[(key - before) as usize] = position);
    let count = AttributeProto { i: keys.len() as i64, ..AttributeProto::named("key_count") };
    node.attribute[at] = AttributeProto { i: before, ..AttributeProto::named("before_keys") };
    node.attribute.push(count);
    Some(positions)
}

/// Takes the large tables out of a node of `ai.onnx.ml`, and gives each with its name.
pub(crate) fn take(node: &mut NodeProto) -> Result<Vec<(String, Tensor)>, Refusal> {
    let is_forest = node.op_type.starts_with("TreeEnsemble");
    let mut tables = if is_forest { forest::take(node)? } else { Vec::new() };
    if let Some(positions) = key_positions(node) {
        tables.push(("key_positions".into(), Tensor::new([positions.len()], positions)?));
    }
    let is_large = |it: &mut AttributeProto| {
        it.floats.len().max(it.ints.len()) > LARGEST_INLINE_CONSTANT
            && TABLES.iter().any(|start| it.name.starts_with(start))
    };
    for attribute in node.attribute.extract_if(.., is_large) {
        tables.extend(numbers(&attribute)?.map(|tensor| (attribute.name, tensor)));
    }
    Ok(tables)
}
