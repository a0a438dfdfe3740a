//! Copies the forward pass, and applies the rules from the loss back to the weights.

use std::collections::HashMap;
use std::mem::take;

use serigraph_core::{DType, TensorId};
use serigraph_graph::{Builder, Graph, Node, Op, Origin, Value};
use serigraph_options::AutodiffStitchStrategy as Stitch;

use super::flow::{activations, carriers, downstream_of, upstream_of};
use super::rules::{Rule, with_insides};
use super::sum::{Addend, Sum};
use super::watch::Watcher;
use super::{Backward, Built, GradientPart};
use crate::TrainError;

/// Both passes in one graph. A backward node has the placement of the node that it differentiates.
pub(super) struct Swept {
    pub(super) graph: Graph,
    /// How many nodes the forward pass has.
    pub(super) forward: usize,
    /// For each backward node, the position in the forward pass that the sweep had got to.
    pub(super) progress: Vec<usize>,
    pub(super) parts: Vec<GradientPart>,
    pub(super) watched: Option<(usize, u64)>,
}

/// Differentiates `graph`, which has no loops, keeping its first `outputs` outputs.
pub(super) fn sweep(
    graph: &Graph,
    outputs: usize,
    backward: &Backward<'_>,
) -> Result<Swept, TrainError> {
    let mut sweep = Sweep::new(graph, backward)?;
    sweep.copy_forward(outputs)?;
    let (forward, mut progress) = (sweep.b.graph().nodes().len(), Vec::new());
    let loss = backward.loss;
    sweep.b.set_origin(origin_of(graph.producer(loss)));
    if sweep.active[loss.index()] {
        sweep.give(loss, Addend::Whole(sweep.copies[backward.seed.index()]))?;
        sweep.settle(loss)?;
    }
    for node in graph.nodes().iter().rev() {
        let at = node.result().index();
        if sweep.active[at] && sweep.is_activation[at] {
            sweep.visit(node)?;
        }
        sweep.visit_ready()?;
        progress.resize(sweep.b.graph().nodes().len() - forward, sweep.copies[at].index());
    }
    let mut watched = None;
    if let Some(watcher) = sweep.watcher.take() {
        let (large, elements) = watcher.finish(&mut sweep.b)?;
        watched = Some((sweep.output("large gradients", large)?, elements));
    }
    progress.resize(sweep.b.graph().nodes().len() - forward, 0);
    Ok(Swept { graph: sweep.b.finish(), forward, progress, parts: sweep.parts, watched })
}

fn origin_of(node: &Node) -> Origin {
    Origin::new(format!("{} (gradient)", node.origin().name), node.origin().placement)
}

/// Tables are indexed by the values of `graph`.
struct Sweep<'a> {
    graph: &'a Graph,
    backward: &'a Backward<'a>,
    b: Builder,
    copies: Vec<Value>,
    insides: HashMap<Value, Value>,
    /// Whether a value lies between a weight and the loss.
    active: Vec<bool>,
    is_activation: Vec<bool>,
    /// The value that collects a value's gradient: itself, or the first node of its weight.
    collector: Vec<Value>,
    weight_numbers: HashMap<&'a TensorId, usize>,
    /// Whether a value is a weight, or only views and casts of one.
    is_weight: Vec<bool>,
    /// How many readers have still to contribute.
    waiting: Vec<usize>,
    sums: Vec<Sum>,
    /// The gradient, once all have, unless they gave parts of a weight's directly.
    totals: Vec<Option<Value>>,
    /// Whether a selection may have left a value unused, so that it need not be finite.
    optional: Vec<bool>,
    /// Values that the batch does not feed, whose readers have all contributed.
    ready: Vec<Value>,
    parts: Vec<GradientPart>,
    watcher: Option<Watcher>,
}

impl<'a> Sweep<'a> {
    fn new(graph: &'a Graph, backward: &'a Backward<'a>) -> Result<Self, TrainError> {
        let count = graph.value_count();
        let mut active = upstream_of(graph, &[backward.loss]);
        let downstream = downstream_of(graph, backward.weights);
        active.iter_mut().zip(downstream).for_each(|(active, downstream)| *active &= downstream);

        let (mut firsts, mut collector) = (HashMap::new(), Vec::new());
        let (mut waiting, mut is_weight) = (vec![0; count], Vec::<bool>::new());
        for node in graph.nodes() {
            let (value, op) = (node.result(), node.op());
            collector.push(match op {
                Op::Parameter { name, .. } if active[value.index()] => {
                    *firsts.entry(name).or_insert(value)
                }
                _ => value,
            });
            let converts = op.is_view() || matches!(op, Op::Cast(_));
            let is_parameter = matches!(op, Op::Parameter { .. });
            is_weight.push(is_parameter || converts && is_weight[node.inputs()[0].index()]);
            for at in carriers(graph, node).filter(|_| active[value.index()]) {
                waiting[collector[node.inputs()[at].index()].index()] += 1;
            }
        }
        waiting[collector[backward.loss.index()].index()] += 1;

        let watcher = backward.watch.as_ref().map(|watch| Watcher::new(watch, graph, &active));
        Ok(Self {
            graph,
            backward,
            b: Builder::new(),
            copies: Vec::new(),
            insides: HashMap::new(),
            active,
            is_activation: activations(graph),
            collector,
            weight_numbers: backward.weights.iter().zip(0..).collect(),
            is_weight,
            waiting,
            sums: vec![Sum::default(); count],
            totals: vec![None; count],
            optional: vec![false; count],
            ready: Vec::new(),
            parts: Vec::new(),
            watcher: watcher.transpose()?,
        })
    }

    fn operands(&self, node: &Node) -> Vec<Value> {
        node.inputs().iter().map(|input| self.copies[input.index()]).collect()
    }

    fn copy_forward(&mut self, outputs: usize) -> Built<()> {
        let keeps_insides =
            matches!(self.backward.stitch, Stitch::AddFwdOutputs | Stitch::SafeAddFwdOutputs);
        for node in self.graph.nodes() {
            self.b.set_origin(node.origin().clone());
            let x = self.operands(node);
            let (copy, inside) = if keeps_insides && self.active[node.result().index()] {
                with_insides(&mut self.b, node.op(), &x)?
            } else {
                (self.b.push(node.op().clone(), &x)?, None)
            };
            self.copies.push(copy);
            self.insides.extend(inside.map(|inside| (node.result(), inside)));
        }
        let outputs = &self.graph.outputs()[..outputs];
        outputs.iter().try_for_each(|o| self.b.copy_output(o, self.copies[o.value.index()]))
    }

    fn rule(&self, node: &'a Node, dy: Value) -> Rule<'a> {
        let at = node.result().index();
        Rule {
            op: node.op(),
            x: self.operands(node),
            y: self.copies[at],
            dy,
            optional: self.optional[at],
            reuses_result: self.backward.stitch != Stitch::RecomputeAllNonInputs,
            inside: self.insides.get(&node.result()).copied(),
            made: Vec::new(),
            wanted: node.inputs().iter().map(|input| self.active[input.index()]).collect(),
        }
    }

    /// Passes the gradient of `node`, whose readers have all contributed, on to its operands.
    fn visit(&mut self, node: &'a Node) -> Built<()> {
        let (graph, value, origin) = (self.graph, node.result(), origin_of(node));
        self.b.set_origin(origin.clone());
        let dy = self.totals[value.index()];
        if let Some(dy) = dy {
            if let Op::Parameter { .. } = node.op() {
                return self.part(value, dy, None);
            }
            self.watch_sum(value, dy)?;
        }
        let mut rule = dy.map(|dy| self.rule(node, dy));
        let mut wanted: Vec<_> = carriers(graph, node).collect();
        wanted.retain(|&at| self.active[node.inputs()[at].index()]);
        // A weight's gradient comes first, so that it can leave at once.
        wanted.sort_by_key(|&at| self.is_activation[node.inputs()[at].index()]);
        for at in wanted {
            let operand = node.inputs()[at];
            self.b.set_origin(origin.clone());
            self.optional[operand.index()] |= *node.op() == Op::Select
                || self.optional[value.index()]
                    && (node.op().is_elementwise() || node.op().is_view());
            if let Some(rule) = &mut rule
                && !self.give_rows(node, rule)?
            {
                let addend = self.apply(rule, at)?;
                self.give(operand, addend)?;
            }
            self.settle(operand)?;
            if self.is_activation[value.index()] {
                self.visit_ready()?;
            }
        }
        Ok(())
    }

    fn visit_ready(&mut self) -> Built<()> {
        while let Some(value) = self.ready.pop() {
            self.visit(self.graph.producer(value))?;
        }
        Ok(())
    }

    fn apply(&mut self, rule: &mut Rule<'_>, operand: usize) -> Built<Addend> {
        let addend = rule.gradient(&mut self.b, operand)?;
        if let Some(watcher) = &mut self.watcher {
            watcher.made(&mut self.b, rule.op, addend.value())?;
        }
        Ok(addend)
    }

    fn watch_sum(&mut self, value: Value, gradient: Value) -> Built<()> {
        self.watcher.as_mut().map_or(Ok(()), |watcher| watcher.summed(&mut self.b, value, gradient))
    }

    /// Adds to the gradient of `value`.
    fn give(&mut self, mut value: Value, mut addend: Addend) -> Built<()> {
        let Backward { decompose_sums, in_parts, .. } = *self.backward;
        while let Addend::Whole(dy) = addend
            && self.is_weight[value.index()]
        {
            let node = self.graph.producer(value);
            match node.op() {
                Op::Parameter { .. } if decompose_sums && in_parts => {
                    return self.part(value, dy, None);
                }
                Op::Parameter { .. } => break,
                // What is repeated, such as a bias, is much smaller than these addends.
                Op::Broadcast(_) => {}
                _ if decompose_sums => {}
                _ => break,
            }
            self.watch_sum(value, dy)?;
            (value, addend) = (node.inputs()[0], self.apply(&mut self.rule(node, dy), 0)?);
        }
        self.sums[self.collector[value.index()].index()].push(&mut self.b, addend, decompose_sums)
    }

    /// Makes a part of only the rows that `node` looks up, if it does so in a weight.
    fn give_rows(&mut self, node: &Node, rule: &Rule<'_>) -> Built<bool> {
        let (Op::Gather { axis: 0 }, &[mut table, _]) = (node.op(), node.inputs()) else {
            return Ok(false);
        };
        if let Op::Cast(_) = self.graph.producer(table).op() {
            table = self.graph.producer(table).inputs()[0];
        }
        let (Op::Parameter { info, .. }, true) =
            (self.graph.producer(table).op(), self.backward.in_parts)
        else {
            return Ok(false);
        };
        let (b, count) = (&mut self.b, self.graph.info(node.inputs()[1]).elements());
        let indices = b.cast(rule.x[1], DType::I64)?;
        let indices = b.push(Op::Reshape(vec![count]), &[indices])?;
        let rows = b.cast(rule.dy, info.dtype())?;
        let rows = b.push(Op::Reshape([&[count], &info.shape()[1..]].concat()), &[rows])?;
        if let Some(watcher) = &mut self.watcher {
            watcher.made(b, node.op(), rows)?;
        }
        self.part(table, rows, Some(indices)).and(Ok(true))
    }

    /// Notes that one more reader of `value` has contributed all that it will.
    fn settle(&mut self, value: Value) -> Built<()> {
        let (value, b) = (self.collector[value.index()], &mut self.b);
        self.waiting[value.index()] -= 1;
        if self.waiting[value.index()] == 0 {
            // Summed here, only one tensor goes on to the stage that made the value.
            let total = take(&mut self.sums[value.index()]).total(b, self.graph.info(value))?;
            self.totals[value.index()] = total;
            self.ready.extend((!self.is_activation[value.index()]).then_some(value));
        }
        Ok(())
    }

    fn part(&mut self, parameter: Value, gradient: Value, rows: Option<Value>) -> Built<()> {
        let Op::Parameter { name, .. } = self.graph.producer(parameter).op() else {
            unreachable!("only parameters have parts")
        };
        self.watch_sum(parameter, gradient)?;
        let rows = rows.map(|rows| self.output(&format!("rows of {name}"), rows)).transpose()?;
        let output = self.output(&format!("gradient of {name}"), gradient)?;
        self.parts.push(GradientPart { weight: self.weight_numbers[name], output, rows });
        Ok(())
    }

    fn output(&mut self, name: &str, value: Value) -> Built<usize> {
        let position = self.b.graph().outputs().len();
        self.b.output(format!("{name} (output {position})"), value).and(Ok(position))
    }
}
