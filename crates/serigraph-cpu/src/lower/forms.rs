//! Expands the whole forms whose types or sizes their kernels do not take.

use std::borrow::Cow;
use std::cell::LazyCell;

use serigraph_core::DType;
use serigraph_graph::forms::INT32_DEPTH;
use serigraph_graph::passes::{expand_nodes, from_inputs};
use serigraph_graph::{Graph, Node, Op, Value};

use super::{Result, int8, is_fast, touches_nothing};
use crate::kernels::has_runs;

/// A task holds a sum for each tap of the filters, and 31×31 is the largest in use.
const MOST_FILTER_TAPS: usize = 1 << 10;

/// A float holds the number of each tap of a pooling.
const MOST_POOLING_TAPS: usize = 1 << f32::MANTISSA_DIGITS;

/// Up to here a Fourier transform is quickest as a product with its matrix.
const LONGEST_MATRIX: usize = 32;

/// Whether `node` is a product in blocks whose weights are packed ahead.
pub(super) fn packs_blocks(node: &Node, is_stored: &dyn Fn(Value) -> bool) -> bool {
    matches!(node.op(), Op::BlockMatMul(blocks) if !blocks.is_transposed)
        && node.inputs()[1..].iter().all(|&x| is_stored(x))
}

fn lacks_kernel(graph: &Graph, node: &Node, is_stored: &dyn Fn(Value) -> bool) -> bool {
    let operand = |at: usize| graph.shape(node.inputs()[at]);
    match node.op() {
        Op::QuantizedMatMul(dtype) => {
            let may_wrap = operand(0).last().is_some_and(|&depth| depth > INT32_DEPTH);
            touches_nothing(graph, node) || *dtype == DType::F32 && may_wrap
        }
        Op::QuantizedConv { groups, dtype, .. } => {
            let may_wrap = operand(1)[1..].iter().product::<usize>() > INT32_DEPTH;
            touches_nothing(graph, node) || *groups > 1 || *dtype == DType::F32 && may_wrap
        }
        Op::Fourier { len, .. } => *len <= LONGEST_MATRIX || touches_nothing(graph, node),
        Op::QuantizationScale | Op::QuantizationZero => !int8::has_one_range(graph, node),
        Op::Softmax { .. }
        | Op::Normalize { .. }
        | Op::Attention { .. }
        | Op::MaskedAttention { .. } => {
            !is_fast(graph, node) && graph.info(node.result()).elements() > 0
        }
        Op::BlockMatMul(blocks) => {
            !is_fast(graph, node)
                || !has_runs(*blocks)
                || blocks.by_depth && !packs_blocks(node, is_stored)
        }
        Op::CachedAttention(_) => {
            let (info, cache) = (graph.info(node.result()), graph.info(node.inputs()[1]));
            info.elements() > 0
                && (info.dtype() != DType::F32 || cache.dtype().size() > 4 || operand(0)[3] == 0)
        }
        Op::Recurrent { .. } => !is_fast(graph, node),
        Op::TreeEnsemble { .. } => {
            touches_nothing(graph, node) || graph.info(node.result()).dtype().size() < 4
        }
        op if !op.primitive().is_gradient() => false,
        _ if !is_fast(graph, node) => true,
        // With no more windows than taps, the plain convolution is the quicker.
        Op::FilterGradient { groups, .. } => {
            let [taps, windows] = [graph.shape(node.result()), operand(1)]
                .map(|shape| shape[2..].iter().product::<usize>());
            let images = if *groups > 1 { operand(1)[0] } else { 1 };
            taps >= windows * images || taps > MOST_FILTER_TAPS
        }
        Op::MaxPoolGradient { windows } => {
            let taps = windows.iter().zip(operand(0)).map(|(window, &len)| window.size.min(len));
            taps.product::<usize>() > MOST_POOLING_TAPS
        }
        _ => false,
    }
}

/// `graph`, in which each whole form has a kernel.
pub(super) fn with_kernels(graph: &Graph, constant_weights: bool) -> Result<Cow<'_, Graph>> {
    let mut graph = Cow::Borrowed(graph);
    // An expansion may hold another form.
    loop {
        let varies = LazyCell::new(|| from_inputs(&graph));
        let is_stored = |value: Value| constant_weights && !varies[value.index()];
        let lacks = |node: &Node| lacks_kernel(&graph, node, &is_stored);
        if !graph.nodes().iter().any(lacks) {
            break;
        }
        let expanded = expand_nodes(&graph, lacks)?.simplified()?;
        drop(varies);
        graph = Cow::Owned(expanded);
    }
    Ok(graph)
}
