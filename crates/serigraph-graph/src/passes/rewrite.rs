//! The machinery of a rewrite, and the rewrites that only drop or swap nodes.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use serigraph_core::{TensorId, TensorInfo};

use crate::ir::{Operands, Sensitivity};
use crate::{Builder, Graph, GraphError, Node, Op, Origin, Output, Value, Weights};

/// A new graph under construction, and what each value of the old one became in it.
pub(super) struct Rewriter<'g> {
    old: &'g Graph,
    pub(super) builder: Builder,
    new_values: Vec<Value>,
}

/// What a node's results became.
pub(super) type Replacement = Result<Operands, GraphError>;

pub(super) fn one(value: Value) -> Replacement {
    Ok(Operands::from_slice(&[value]))
}

impl Rewriter<'_> {
    /// What an old value became. Its node must already have been visited and kept.
    pub(super) fn get(&self, old: Value) -> Value {
        self.new_values[old.0]
    }

    pub(super) fn operands(&self, old: &Node) -> Operands {
        old.inputs.iter().map(|&value| self.get(value)).collect()
    }

    pub(super) fn keep(&mut self, old: &Node) -> Replacement {
        let first = self.builder.copy(self.old, old, &self.operands(old))?;
        Ok((first.0..first.0 + old.results.len()).map(Value).collect())
    }
}

/// Replaces each live node by the values that `replace` builds for it, under the node's origin.
pub(super) fn rewrite(
    graph: &Graph,
    mut replace: impl FnMut(&mut Rewriter<'_>, &Node) -> Replacement,
) -> Result<Graph, GraphError> {
    let (live, new_values) = (live_nodes(graph), vec![Value(usize::MAX); graph.value_count()]);
    let builder = Builder::with_capacity(live.iter().filter(|&&live| live).count());
    let mut rewriter = Rewriter { old: graph, builder, new_values };
    for (node, live) in graph.nodes.iter().zip(live) {
        if live {
            let (own, last) = (&node.origin, rewriter.builder.origin());
            if !Arc::ptr_eq(&own.name, &last.name) || own.placement != last.placement {
                rewriter.builder.set_origin(own.clone());
            }
            let results = replace(&mut rewriter, node)?;
            debug_assert!(
                node.results()
                    .zip(&results)
                    .all(|(old, &new)| { graph.info(old) == rewriter.builder.graph().info(new) })
            );
            rewriter.new_values[node.results.clone()].copy_from_slice(&results);
        }
    }
    for output in &graph.outputs {
        rewriter.builder.copy_output(output, rewriter.get(output.value))?;
    }
    Ok(rewriter.builder.finish())
}

/// A node that has been taken out of its graph.
pub(super) struct Taken<'a> {
    pub(super) op: Op,
    /// They are values of the new graph.
    pub(super) operands: Operands,
    pub(super) info: TensorInfo,
    /// What each earlier value of the old graph became. Its own result is the next.
    pub(super) moved: &'a [Value],
}

/// As [`rewrite`], but it copies nothing. Inputs and loops are kept.
pub(super) fn consume(
    graph: Graph,
    mut replace: impl FnMut(&mut Builder, Taken<'_>) -> Result<Value, GraphError>,
) -> Result<Graph, GraphError> {
    let (live, mut moved) = (live_nodes(&graph), Vec::with_capacity(graph.value_count()));
    let mut builder = Builder::with_capacity(live.iter().filter(|&&live| live).count());
    let mut infos = graph.values.into_iter().map(|(info, _)| info);
    for (Node { op, inputs: mut operands, results, origin }, live) in
        graph.nodes.into_iter().zip(live)
    {
        let mut infos = infos.by_ref().take(results.len());
        if !live {
            moved.extend(infos.map(|_| Value(usize::MAX)));
            continue;
        }
        operands.iter_mut().for_each(|operand| *operand = moved[operand.0]);
        if matches!(op, Op::Input { .. } | Op::Loop { .. }) {
            let first = builder.append(op, &operands, infos, origin)?.0;
            moved.extend((first..first + results.len()).map(Value));
        } else if let Some(info) = infos.next() {
            builder.set_origin(origin);
            moved.push(replace(&mut builder, Taken { op, operands, info, moved: &moved })?);
        }
    }
    for output in graph.outputs {
        builder.push_output(Output { value: moved[output.value.0], ..output })?;
    }
    Ok(builder.finish())
}

fn updated_parameters(graph: &Graph) -> HashSet<&TensorId> {
    graph.outputs.iter().filter_map(|output| output.updates.as_ref()).collect()
}

fn live_nodes(graph: &Graph) -> Vec<bool> {
    let updated = updated_parameters(graph);
    let mut live = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| live[graph.position(output.value)] = true);
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        live[position] |= match &node.op {
            Op::Input { .. } => true,
            Op::Parameter { name, .. } => updated.contains(name),
            _ => false,
        };
        if live[position] {
            node.inputs.iter().for_each(|&input| live[graph.position(input)] = true);
        }
    }
    live
}

/// Drops the nodes that no output needs. Inputs stay.
pub fn prune(mut graph: Graph) -> Graph {
    let live = live_nodes(&graph);
    if !live.contains(&false) {
        return graph;
    }
    let (mut moved, mut count) = (vec![Value(usize::MAX); graph.value_count()], 0);
    let (mut kept, values) = (live.iter(), &mut graph.values);
    let mut position = 0;
    graph.nodes.retain_mut(|node| {
        if kept.next() != Some(&true) {
            return false;
        }
        node.inputs.iter_mut().for_each(|input| *input = moved[input.0]);
        let first = count;
        for old in node.results.clone() {
            values.swap(count, old);
            (values[count].1, moved[old], count) = (position, Value(count), count + 1);
        }
        (node.results, position) = (first..count, position + 1);
        true
    });
    graph.values.truncate(count);
    graph.inputs.iter_mut().for_each(|(_, value)| *value = moved[value.0]);
    graph.outputs.iter_mut().for_each(|output| output.value = moved[output.value.0]);
    graph.nodes.shrink_to_fit();
    graph.values.shrink_to_fit();
    graph
}

/// Turns the parameters that `fold` chooses into constants, except those that an output updates.
pub fn fold_parameters(
    mut graph: Graph,
    weights: &Weights,
    fold: impl Fn(&TensorId, &TensorInfo) -> bool,
) -> Result<Graph, GraphError> {
    let updated = HashSet::from_iter(updated_parameters(&graph).into_iter().cloned());
    for node in &mut graph.nodes {
        if let Op::Parameter { name, info } = &node.op
            && fold(name, info)
            && !updated.contains(name)
        {
            node.op = Op::Constant(weights.parameter(name, info)?.to_tensor()?.into());
            graph.is_simplified.0 = false;
        }
    }
    Ok(graph)
}

/// The graph that computes `value` alone, from just the inputs that it needs.
///
/// Origins are left out, so that the same computation gives the same graph wherever it stood.
pub fn subgraph(graph: &Graph, value: Value) -> Result<Graph, GraphError> {
    static VALUE: LazyLock<TensorId> = LazyLock::new(|| "value".into());
    let mut needed = BTreeSet::new();
    let mut pending = Operands::from_slice(&[value]);
    while let Some(next) = pending.pop() {
        let node = graph.producer(next);
        if needed.insert(node.results.start) {
            pending.extend_from_slice(&node.inputs);
        }
    }
    // Each new shape asks this for every weight, and the nodes need not be verified again.
    let (nodes, values) = (Vec::with_capacity(needed.len()), Vec::with_capacity(needed.len()));
    let (mut part, mut olds) = (Graph { nodes, values, ..Graph::default() }, Operands::new());
    let copy = |olds: &[Value], old: Value| Value(olds.partition_point(|&other| other < old));
    for node in needed.into_iter().map(|first| graph.producer(Value(first))) {
        let (first, position) = (olds.len(), part.nodes.len());
        if let Op::Input { name, .. } = &node.op {
            part.inputs.push((name.clone(), Value(first)));
        }
        olds.extend(node.results());
        part.values.extend(node.results().map(|old| (graph.info(old).clone(), position)));
        let inputs = node.inputs.iter().map(|&old| copy(&olds, old)).collect();
        let (op, origin) = (node.op.clone(), Origin::default());
        part.nodes.push(Node { op, inputs, results: first..olds.len(), origin });
    }
    let (name, value) = (VALUE.clone(), copy(&olds, value));
    part.outputs = vec![Output { name, value, updates: None, sensitivity: Sensitivity::Shown }];
    Ok(part)
}

/// Whether two graphs compute their outputs in the same way, whatever the order and names of their nodes.
pub fn same_results(a: &Graph, b: &Graph) -> bool {
    let mut numbers = foldhash::HashMap::default();
    let [a, b] = [a, b].map(|graph| {
        let mut values = Vec::new();
        for node in &graph.nodes {
            let operands = Vec::from_iter(node.inputs.iter().map(|x| values[x.0]));
            let next = numbers.len();
            let number = *numbers.entry((&node.op, operands)).or_insert(next);
            values.extend((0..node.results.len()).map(|result| (number, result)));
        }
        Vec::from_iter(graph.outputs.iter().map(|output| values[output.value.0]))
    });
    a == b
}
