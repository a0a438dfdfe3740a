//! Plans how a graph runs: how its rows are split, which device runs what, which weights stay on
//! chip, and where each buffer lies.
//!
//! `optimize` tidies an imported graph. `plan` searches for the fastest way to run it that fits, and
//! gives a checked program for each stage and size of micro-batch. Each is a function from plain
//! values to a plain value, and neither reads a weight but to fold a scalar.
//!
//! They serve `serigraph::Session`. Only the errors and the reasons that it shows are stable.

mod arrange;
mod batch;
mod check;
mod cost;
mod draft;
mod error;
mod heap;
mod layout;
mod liveness;
mod numerics;
mod order;
mod phases;
mod placement;
mod residency;
mod search;
mod sharing;
mod sketch;
mod spill;
mod stream;
mod topology;
#[doc(hidden)]
mod training;

#[doc(hidden)]
pub use arrange::arrange;
pub use batch::SplitReason;
#[doc(hidden)]
pub use batch::{Batch, count_rows, mixed_rows, rank_rows};
#[doc(hidden)]
pub use check::{check, check_memory};
pub use error::{CompileError, Shortfall};
#[doc(hidden)]
pub use layout::lay_out;
#[doc(hidden)]
pub use liveness::{arena_lower_bound, live_bytes};
#[doc(hidden)]
pub use placement::placed_devices;
#[doc(hidden)]
pub use residency::loaded_bytes;
#[doc(hidden)]
pub use search::{Earlier, Route, Schedule, plan};
use serigraph_device::{Backend, Context, Program, lower_for};
use serigraph_graph::passes::{expand, fold_parameters, recenter, recognize, simplify, widen};
use serigraph_graph::{Graph, Primitive, Weights};
#[doc(hidden)]
pub use sharing::{Needs, Workforce};
#[doc(hidden)]
pub use spill::{spill, spilled_bytes};
#[doc(hidden)]
pub use stream::stream;
#[doc(hidden)]
pub use topology::Topology;
#[doc(hidden)]
pub use training::{
    Cut, Forward, Homes, Method, Task, TrainingRoute, TrainingSchedule, TrainingStage, mixes_rows,
    plan_training,
};

/// Simplifies `graph`, recognises its softmaxes, normalisations and attentions, and applies the
/// options that change how numbers are computed or checked.
///
/// Weights of one element become constants unless they can be replaced, since exporters keep the
/// numbers of those formulas among the weights.
#[doc(hidden)]
pub fn optimize(
    graph: &Graph,
    weights: &Weights,
    backend: &dyn Backend,
    context: Context<'_>,
) -> Result<Graph, CompileError> {
    let options = context.options;
    // Rows cannot be followed into a loop, so one that must be unrolled is unrolled now.
    let mut graph = expand(graph, &|kind| kind != Primitive::Loop || backend.supports(kind))?;
    // Each graph goes once the next is made, since a memory budget counts them.
    graph = numerics::guard(placement::place(graph, options)?, weights, backend, context)?;
    graph = fold_parameters(&graph, weights, |name, info| {
        let located = options.tensor_location_settings_override().contains_key(name);
        !options.is_replaceable(name.as_str()) && info.elements() == 1 && !located
    })?;
    if backend.widens_floats() {
        graph = widen(graph)?;
    }
    graph = simplify(&graph)?;
    graph = recognize(&graph)?;
    graph = recenter(graph)?;
    placement::phase(numerics::destabilize(graph, backend, options)?, options)
}

/// Lowers `graph` for `backend`, gives its buffers their offsets, and checks the result.
#[doc(hidden)]
pub fn compile(
    graph: &Graph,
    backend: &dyn Backend,
    context: Context<'_>,
) -> Result<Program, CompileError> {
    let program = lay_out(arrange(lower_for(backend, graph, context)?, backend, context)?)?;
    check(&program, graph)?;
    let code = backend.assemble(&program, context)?;
    Ok(program.with_code(code))
}
