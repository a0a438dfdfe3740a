//! Applies the options that change how numbers are computed or checked.

use serigraph_graph::passes::numerics::{
    check_finite, first_wide_integer, narrow_integers, softmax_without_maximum,
    variance_in_one_pass,
};
use serigraph_graph::{Graph, Primitive, Weights};
use serigraph_sharding::{AxisFlow, axis_flow};

use crate::compiler::Compiler;
use crate::error::CompileError;

/// Narrows an IPU's integers, and adds the floating-point checks. Both go by the model's own
/// nodes, so `graph` must be as it was imported.
pub(crate) fn guard(
    mut graph: Graph,
    weights: &Weights,
    compiler: &Compiler<'_>,
) -> Result<Graph, CompileError> {
    let Compiler { backend, context, config, .. } = compiler;
    if context.device.target().ipu_version().is_some()
        && let Some(node) = first_wide_integer(&graph)
    {
        if !config.narrows_integers {
            return Err(CompileError::WideIntegers { node: node.origin().name.to_string() });
        }
        // Unchecked, a large value would wrap into a wrong answer.
        if backend.supports(Primitive::Checked) {
            graph = narrow_integers(&graph, weights, &|name| config.is_variable(name))?;
        }
    }
    if config.checks_floats {
        graph = check_finite(&graph, |graph, node, operand, axis| {
            match axis_flow(graph, node, operand, axis) {
                AxisFlow::Axis(axis) => Some(axis),
                _ => None,
            }
        })?;
    }
    Ok(graph)
}

/// Spells out the unstable forms that the options ask for, unless the backend has its own.
pub(crate) fn destabilize(
    mut graph: Graph,
    compiler: &Compiler<'_>,
) -> Result<Graph, CompileError> {
    if compiler.backend.has_unstable_forms() {
        return Ok(graph);
    }
    if compiler.context.config.unstable_softmax {
        graph = softmax_without_maximum(&graph)?;
    }
    if compiler.context.config.one_pass_variance {
        graph = variance_in_one_pass(&graph)?;
    }
    Ok(graph)
}
