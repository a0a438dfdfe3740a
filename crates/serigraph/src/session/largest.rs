//! The largest inputs that a caller has declared.

use std::collections::BTreeSet;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_onnx::{Dim, TensorSpec};
use serigraph_runtime::Error;

/// The type of each of `inputs`, with the last size that `largest` gives each named axis, or 1.
pub(crate) fn shapes(
    inputs: &[TensorSpec],
    largest: &[(String, usize)],
) -> Result<Vec<TensorInfo>, Error> {
    let dims = inputs.iter().flat_map(|input| input.dims().unwrap_or_default());
    let named = dims.filter(|dim| matches!(dim, Dim::Named(_))).map(Dim::to_string);
    let named = BTreeSet::from_iter(named);
    if let Some((name, _)) = largest.iter().find(|(name, _)| !named.contains(name)) {
        let named = named.into_iter().map(TensorId::from).collect();
        return Err(Error::UnknownAxis { name: name.clone(), named });
    }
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
