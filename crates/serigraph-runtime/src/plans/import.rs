//! Imports what a plan is wanted for: a segment, or the whole model where the options need that.

use serigraph_compiler::{CompileError, count_rows, mixed_rows};
use serigraph_core::TensorInfo;
use serigraph_graph::passes::{expand, without_past};
use serigraph_graph::{Graph, Primitive, overhead};
use serigraph_onnx::internal::{Position, Segment};
use serigraph_onnx::{Given, Imported, Model, TensorSpec};
use serigraph_sharding::internal::lift_rows;

use crate::Error;
use crate::bins;
use crate::config::Config;
use crate::input::{Inputs, Packed};
use crate::stepping::Step;

/// What a plan is for, beside the types in its slots.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variant {
    pub position: Position,
    /// The inputs beside those that the model requires, if it is at the start.
    pub further: Vec<TensorSpec>,
    /// Whether it is the whole model with its loops unrolled, because its segments did not fit.
    pub is_unrolled: bool,
    /// Set for a step of a decoder, which has no slots.
    pub step: Option<Step>,
    pub packed: Option<Packed>,
}

impl Variant {
    /// The start of the model.
    pub(crate) fn first(inputs: &Inputs<'_>, is_unrolled: bool) -> Self {
        let (further, packed) = (inputs.further.clone(), inputs.packed.clone());
        Self { further, is_unrolled, packed, ..Self::default() }
    }
}

/// A segment, by where it starts and what it finds there.
#[derive(Clone, Copy)]
pub struct SegmentQuery<'a> {
    pub variant: &'a Variant,
    pub slots: &'a [Given<'a>],
    /// The bytes that its run holds from earlier segments.
    pub live: u64,
}

impl SegmentQuery<'_> {
    pub fn is_first(&self) -> bool {
        self.variant.position.cursor.is_none()
    }

    /// An `error` in compiling what was `imported`, in the words of the `model`.
    pub fn explain(&self, error: Error, model: &Model, imported: &Imported) -> Error {
        if !self.is_first() {
            return error.in_a_later_segment(&imported.graph);
        }
        let error = error.in_terms_of(model);
        if imported.shape_inputs.is_empty() {
            error
        } else {
            error.of_a_given_size(&imported.graph)
        }
    }

    pub fn import(&self, model: &Model, config: &Config) -> Result<Segment, Error> {
        let Variant { position, further, is_unrolled, step, packed } = self.variant;
        if let Some((shape, roles)) = packed {
            let mut imported = whole(model, config, bins::padded(self.slots, roles)?, further)?;
            let graph = config.compiler(0, 0).optimize(&imported.graph, model.weights())?;
            let graph = without_past(graph).map_err(CompileError::from)?;
            imported.graph = bins::pack(&graph, *shape, roles, false)?;
            return Ok(Segment { imported, reads: (0..self.slots.len()).collect(), rest: None });
        }
        if let Some(step) = step {
            let imported = Imported::from(step.graph(model, config)?);
            return Ok(Segment { imported, reads: Vec::new(), rest: None });
        }
        if *is_unrolled || !config.allows_segments() {
            let room = config.budget.limit.map(|all| all.saturating_sub(config.budget.reserved()));
            let most_nodes =
                room.map_or(usize::MAX, |room| (room / overhead::PLANNING_PER_NODE) as usize);
            let imported = match is_unrolled {
                true => model.import_within(self.slots, further, most_nodes)?,
                false => whole(model, config, self.slots.to_vec(), further)?,
            };
            return Ok(Segment { imported, reads: (0..self.slots.len()).collect(), rest: None });
        }
        let segment = model.import_segment(
            position,
            self.slots,
            further,
            config.backend.supports(Primitive::Recurrent),
        )?;
        // The compiler checks `rowAxes` only against a graph that has all the inputs.
        if self.is_first() && segment.rest.is_some() {
            let inputs = model.inputs().iter().chain(further).zip(self.slots);
            count_rows(
                inputs.map(|(spec, given)| (spec.name().as_str(), given.info().shape())),
                &config.planner,
            )?;
        }
        Ok(segment)
    }
}

/// Where rows that mix are to be independent, the model is imported again for one row, since a
/// count of rows may be among its constants.
fn whole(
    model: &Model,
    config: &Config,
    mut one_row: Vec<Given<'_>>,
    further: &[TensorSpec],
) -> Result<Imported, Error> {
    let (mut whole, options) = (model.import_further(&one_row, further)?, &config.options);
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
        .import_further(&one_row, further)
        .map_err(|error| Error::NoSingleRow(error.into()))?;
    let unrolled = expand(&single.graph, &|primitive| !primitive.is_loop());
    let simplified = unrolled.and_then(Graph::simplified).map_err(CompileError::from)?;
    whole.graph = lift_rows(&simplified, &whole.graph, rows).map_err(CompileError::from)?;
    whole.shape_inputs.extend(single.shape_inputs);
    whole.shape_weights.extend(single.shape_weights);
    Ok(whole)
}
