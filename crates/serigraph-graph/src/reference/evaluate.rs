//! Runs whole graphs.

use serigraph_core::{Tensor, TensorInfo, TensorView};

use super::apply;
use crate::{Fault, Graph, GraphError, Op, Weight, Weights};

/// Computes the outputs of `graph` from `inputs`, both in the graph's order.
pub fn evaluate(
    graph: &Graph,
    weights: &Weights,
    inputs: &[TensorView<'_>],
) -> Result<Vec<Tensor>, GraphError> {
    let expected = graph.inputs.iter().map(|&(_, value)| graph.info(value));
    let given = inputs.iter().map(TensorView::info);
    if !given.clone().eq(expected.clone()) {
        let (expected, given) = (expected.cloned().collect(), given.cloned().collect());
        return Err(GraphError::Inputs { expected, given });
    }
    let inputs = inputs.iter().map(|view| view.to_tensor().map(Weight::from));
    let outputs = run(graph, weights, inputs.collect::<Result<_, _>>()?)?;
    Ok(outputs.iter().map(Weight::to_tensor).collect::<Result<_, _>>()?)
}

pub(super) fn run(
    graph: &Graph,
    weights: &Weights,
    inputs: Vec<Weight>,
) -> Result<Vec<Weight>, GraphError> {
    let mut inputs = inputs.into_iter();
    let mut uses = graph.use_counts();
    // Each is dropped after its last use.
    let mut values: Vec<Option<Weight>> = Vec::with_capacity(graph.value_count());
    for node in &graph.nodes {
        let mut operands = Vec::from_iter(node.inputs.iter().filter_map(|x| values[x.0].clone()));
        match &node.op {
            Op::Input { .. } => values.push(inputs.next()),
            Op::Parameter { name, info } => {
                values.push(Some(weights.parameter(name, info)?.clone()));
            }
            Op::Loop { trips, body } => {
                for trip in 0..*trips {
                    let trip = Tensor::new([], vec![trip as i64])?.into();
                    let inputs = std::iter::once(trip).chain(operands.iter().cloned()).collect();
                    let carried = run(body, weights, inputs)?;
                    operands.splice(..carried.len(), carried);
                }
                values.extend(operands.into_iter().take(body.outputs.len()).map(Some));
            }
            op => {
                let result = compute(op, &operands, graph.info(node.result()));
                values.push(Some(result.map_err(|fault| node.origin.blame(fault))?));
            }
        }
        for input in &node.inputs {
            uses[input.0] -= 1;
            if uses[input.0] == 0 {
                values[input.0] = None;
            }
        }
    }
    Ok(graph.outputs.iter().filter_map(|output| values[output.value.0].clone()).collect())
}

fn compute(op: &Op, operands: &[Weight], info: &TensorInfo) -> Result<Weight, Fault> {
    let operands: Vec<_> = operands.iter().map(|x| (x.info(), &x.bytes()[..])).collect();
    let mut result = Tensor::zeros(info.clone())?;
    apply(op, &operands, result.bytes_mut())?;
    Ok(result.into())
}
