//! The largest inputs that a caller has declared.

use std::collections::BTreeSet;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_onnx::{Dim, Model, TensorSpec};
use serigraph_runtime::Error;

pub(super) fn named_axes(inputs: &[TensorSpec]) -> BTreeSet<String> {
    let dims = inputs.iter().flat_map(|input| input.dims().unwrap_or_default());
    dims.filter(|dim| matches!(dim, Dim::Named(_))).map(Dim::to_string).collect()
}

/// Refuses a `name` that no node and no operator of the model has.
pub(super) fn check_node(model: &Model, name: &str) -> Result<(), Error> {
    if model.operator_of(name).is_some() || model.has_operator(name) {
        return Ok(());
    }
    Err(Error::UnknownAxis {
        name: name.into(),
        named: named_axes(model.inputs()).into_iter().map(TensorId::from).collect(),
    })
}

/// The type of each of `inputs`, with the last size that `largest` gives each named axis, or 1.
pub(super) fn shapes(
    inputs: &[TensorSpec],
    largest: &[(String, usize)],
) -> Result<Vec<TensorInfo>, Error> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => *size,
        Dim::Named(name) => largest.iter().rfind(|own| own.0 == *name).map_or(1, |own| own.1),
        _ => 1,
    };
    let info = |input: &TensorSpec| {
        let shape = Vec::from_iter(input.dims().unwrap_or_default().iter().map(size));
        Ok(TensorInfo::new(input.dtype(), shape)?)
    };
    inputs.iter().map(info).collect()
}
