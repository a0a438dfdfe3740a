//! Imports a model so that each row is a batch of its own, if `independentRows` accepts that.

use serigraph_compiler::{CompileError, mixed_rows};
use serigraph_core::TensorInfo;
use serigraph_graph::passes::simplify;
use serigraph_onnx::{Given, Imported, Model};
use serigraph_sharding::internal::lift_rows;

use crate::Error;
use crate::config::Config;
use crate::input::Inputs;

/// The model for `inputs`. Where rows that mix are to be independent, it is imported again for one
/// row, since a count of rows may be among its constants.
pub fn import(model: &Model, config: &Config, inputs: &Inputs<'_>) -> Result<Imported, Error> {
    let (mut one_row, options) = (inputs.given(), &config.options);
    let mut whole = model.import_further(&one_row, &inputs.further)?;
    if !options.independent_rows() {
        return Ok(whole);
    }
    let optimized = config.compiler(0, 0).optimize(&whole.graph, model.weights())?;
    let Some(rows) = mixed_rows(&optimized, &config.planner)? else { return Ok(whole) };
    for (given, (name, _)) in one_row.iter_mut().zip(whole.graph.inputs()) {
        let mut shape = given.info().shape().to_vec();
        let len = options.row_axis(name.as_str()).and_then(|axis| shape.get_mut(axis));
        if let Some(len) = len.filter(|len| **len == rows) {
            *len = 1;
            *given = Given::Shape(TensorInfo::new(given.info().dtype(), shape)?);
        }
    }
    let single = model
        .import_further(&one_row, &inputs.further)
        .map_err(|error| Error::NoSingleRow(error.into()))?;
    let simplified = simplify(&single.graph).map_err(CompileError::from)?;
    whole.graph = lift_rows(&simplified, &whole.graph, rows).map_err(CompileError::from)?;
    whole.shape_inputs.extend(single.shape_inputs);
    whole.shape_weights.extend(single.shape_weights);
    Ok(whole)
}
