//! Holds a model's 64-bit integers in 32 bits, and faults where one would not fit.
//!
//! What passes between source nodes is narrowed. Within one node's composition, arithmetic keeps
//! 64 bits, which a random counter or the sum of a mean needs. So does a stored number that is too
//! large, such as the greatest `int64` for "no bound", and only the results of its readers must fit.

use std::collections::HashMap;

use serigraph_core::{DType, Scalar, TensorInfo};

use super::boundary::{between_source_nodes, from_inputs};
use super::rewrite::{one, prune, rewrite};
use crate::{BinaryOp, Builder, Check, Graph, GraphError, Node, Op, ReduceOp, Value, Weights};

fn narrow_type(dtype: DType) -> Option<DType> {
    match dtype {
        DType::I64 => Some(DType::I32),
        DType::U64 => Some(DType::U32),
        _ => None,
    }
}

/// The first node that gives a 64-bit integer tensor of the source model, not of a composition.
pub fn first_wide_integer(graph: &Graph) -> Option<&Node> {
    let between = between_source_nodes(graph);
    graph.nodes.iter().find(|node| {
        let given = matches!(node.op, Op::Input { .. } | Op::Parameter { .. });
        node.results()
            .any(|x| narrow_type(graph.info(x).dtype()).is_some() && (given || between[x.0]))
    })
}

/// Narrows an imported graph. Its inputs and outputs keep their types. Each run checks
/// the replaceable weights that it narrows.
pub fn narrow_integers(
    graph: &Graph,
    weights: &Weights,
    is_replaceable: &dyn Fn(&str) -> bool,
) -> Result<Graph, GraphError> {
    let (between, varies) = (between_source_nodes(graph), from_inputs(graph));
    // For a wide value of the new graph, its narrow twin. Whichever goes unread is pruned.
    let mut twins = HashMap::new();
    let narrowed = rewrite(graph, |new, node| {
        if matches!(node.op, Op::Loop { .. }) {
            return new.keep(node);
        }
        let (old, wide, b) = (node.result(), new.operands(node), &mut new.builder);
        let (operands, all_narrow) = operands(b, &node.op, &wide, &twins);
        let Some(dtype) = narrow_type(graph.info(old).dtype()) else {
            return one(b.push(node.op.clone(), &operands)?);
        };
        let leaves = between[old.0] || matches!(node.op, Op::Input { .. });
        let in_32_bits = match node.op {
            _ if !varies[old.0] => {
                let result = b.push(node.op.clone(), &wide)?;
                let twin = match &node.op {
                    op if op.is_view() && all_narrow => Some(b.push(op.clone(), &operands)?),
                    op if !is_stored_and_fits(op, dtype, weights)? => None,
                    Op::Parameter { name, .. } if is_replaceable(name.as_str()) => {
                        Some(exact_cast(b, result, dtype)?)
                    }
                    _ => Some(b.cast(result, dtype)?),
                };
                twins.extend(twin.map(|twin| (result, twin)));
                return one(result);
            }
            ref op if all_narrow && stays_in_range(op) => b.push(op.clone(), &operands)?,
            // The greatest of no elements is the type's least number.
            Op::Reduce { op: ReduceOp::Max | ReduceOp::Min, .. }
                if all_narrow && graph.info(node.inputs[0]).elements() > 0 =>
            {
                b.push(node.op.clone(), &operands)?
            }
            Op::Cast(_) if leaves => exact_cast(b, operands[0], dtype)?,
            Op::Binary(op) if leaves && all_narrow && Check::takes(op) => {
                b.push(Op::Checked(Check::Binary(op)), &operands)?
            }
            ref op => {
                let takes_any = matches!(op, Op::Cast(_) | Op::Sort { .. });
                let result = b.push(op.clone(), if takes_any { &operands } else { &wide })?;
                if !leaves {
                    return one(result);
                }
                exact_cast(b, result, dtype)?
            }
        };
        let result = b.cast(in_32_bits, graph.info(old).dtype())?;
        twins.insert(result, in_32_bits);
        one(result)
    })?;
    Ok(prune(narrowed))
}

fn exact_cast(b: &mut Builder, x: Value, dtype: DType) -> Result<Value, GraphError> {
    b.push(Op::Checked(Check::Cast(dtype)), &[x])
}

/// The narrowest operands that `op` can take, and whether they hold no 64-bit integer but indices.
///
/// Indices may each have a type of their own. The other operands are all narrowed, or none is.
fn operands(
    b: &Builder,
    op: &Op,
    wide: &[Value],
    twins: &HashMap<Value, Value>,
) -> (Vec<Value>, bool) {
    let data = match op {
        Op::Gather { .. } | Op::DynamicSlice { .. } => 1,
        Op::Scatter { .. } | Op::DynamicUpdate { .. } => 2,
        _ => wide.len(),
    };
    let narrow =
        |x: &Value| twins.contains_key(x) || narrow_type(b.graph().info(*x).dtype()).is_none();
    let all_narrow = !matches!(op, Op::Random { .. }) && wide[..data].iter().all(narrow);
    let first = if all_narrow { 0 } else { data };
    let twin =
        |(position, x): (usize, &Value)| *twins.get(x).filter(|_| position >= first).unwrap_or(x);
    (wide.iter().enumerate().map(twin).collect(), all_narrow)
}

/// Whether `op` gives in 32 bits what it gives in 64, for operands that fit.
fn stays_in_range(op: &Op) -> bool {
    use BinaryOp::{And, Max, Min, Or, Rem, Xor};
    let picks = |op: ReduceOp| matches!(op, ReduceOp::Max | ReduceOp::Min);
    match *op {
        Op::Binary(op) => matches!(op, Max | Min | And | Or | Xor | Rem),
        Op::Scan { op, .. } => picks(op),
        Op::Scatter { combine, .. } => combine.is_none_or(picks),
        Op::Select | Op::Pad(_) | Op::Concat { .. } | Op::Gather { .. } => true,
        Op::DynamicSlice { .. } | Op::DynamicUpdate { .. } => true,
        _ => op.is_view(),
    }
}

fn is_stored_and_fits(op: &Op, narrow: DType, weights: &Weights) -> Result<bool, GraphError> {
    let range = match narrow {
        DType::I32 => i32::MIN.into()..=i32::MAX.into(),
        _ => 0..=i128::from(u32::MAX),
    };
    let fit = |info: &TensorInfo, bytes: &[u8]| {
        (0..info.elements())
            .all(|i| range.contains(&Scalar::read(info.dtype(), bytes, i).to_i128()))
    };
    Ok(match op {
        Op::Iota { info, axis } => range.contains(&(info.shape()[*axis] as i128)),
        Op::Constant(tensor) => fit(tensor.info(), tensor.bytes()),
        Op::Parameter { name, info } => fit(info, weights.parameter(name, info)?.bytes()),
        _ => false,
    })
}
