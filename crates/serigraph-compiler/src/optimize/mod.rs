//! Tidies an imported graph, before its rows are split.

mod numerics;
mod placement;

use serigraph_graph::passes::{expand, fold_parameters, recenter, recognize, widen};
use serigraph_graph::{Graph, Node, Op, Primitive, Weights};

pub use self::placement::placed_devices;
use crate::compiler::Compiler;
use crate::error::CompileError;

impl Compiler<'_> {
    /// Simplifies `graph`, recognises the whole forms that its exporter spelled out, and applies the
    /// options that change how numbers are computed or checked.
    ///
    /// Weights of one element become constants unless they can change, since exporters keep the
    /// numbers of those formulas among the weights.
    pub fn optimize(&self, graph: &Graph, weights: &Weights) -> Result<Graph, CompileError> {
        let Self { backend, config, .. } = self;
        // What must be unrolled is unrolled now, so that its steps are tidied too.
        let keeps = |kind: Primitive| !kind.is_loop() || backend.supports(kind);
        let is_whole =
            |node: &Node| keeps(node.op().primitive()) && !matches!(node.op(), Op::Loop { .. });
        let mut graph = match graph.nodes().iter().all(is_whole) {
            true => graph.clone(),
            false => expand(graph, &keeps)?,
        };
        // Each graph goes once the next is made, since a memory budget counts them.
        graph = numerics::guard(placement::place(graph, &config.placement)?, weights, self)?;
        graph = fold_parameters(graph, weights, |name, info| {
            info.elements() == 1
                && !config.is_variable(name.as_str())
                && !config.storage.overrides.contains_key(name)
        })?;
        if backend.widens_floats() {
            graph = widen(graph)?;
        }
        graph = recenter(recognize(graph.simplified()?)?)?;
        placement::phase(numerics::destabilize(graph, self)?, &config.placement)
    }
}
