//! Proves that a graph's rows are independent, and plans their shards.

use std::fmt;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::{Graph, Node, Op, ReduceOp, Value};

use crate::rules::{AxisFlow, Link, Split, links};
use crate::{AxisSplit, ShardTensorInfo, ShardingError, ShardingMethod, ShardingPlan};

/// Why a graph cannot be run a few rows at a time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct RowsMix {
    /// The name of the node or output that needs all the rows.
    pub node: String,
    /// Its primitive.
    pub operation: String,
    /// The reduction that would combine its partial results, if any would.
    pub partial: Option<ReduceOp>,
}

impl fmt::Display for RowsMix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let does = if self.partial.is_some() { "reduces over" } else { "needs all" };
        write!(f, "`{}` ({}) {does} the rows", self.node, self.operation)
    }
}

/// The proof that each row of a graph's outputs depends on that row of its inputs alone.
#[derive(Clone, Debug)]
pub struct BatchSplit<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) rows: usize,
    /// Where the rows lie in each value that depends on them.
    pub(crate) splits: Vec<Option<Split>>,
    /// Where they lie in each output, or `None` if each shard gives all of it.
    pub(crate) outputs: Vec<Option<Split>>,
}

/// How each operand of a node is split, and the link that says so.
pub(crate) type Operands = (Vec<Option<Split>>, Option<Link>);

impl<'g> BatchSplit<'g> {
    /// Follows `rows` rows through `graph`, which should be simplified.
    ///
    /// `row_axis` names the axis that holds an input's rows. An input with none, or with another
    /// size there, is given whole to every shard.
    pub fn prove(
        graph: &'g Graph,
        rows: usize,
        row_axis: impl Fn(&TensorId) -> Option<usize>,
    ) -> Result<Self, RowsMix> {
        let mut proof = Self::at_inputs(graph, rows, row_axis);
        for node in graph.nodes() {
            if node.inputs().iter().any(|&input| proof.split(input).is_some()) {
                proof.splits[node.result().index()] = Some(proof.follow(node)?);
            }
        }
        for output in graph.outputs() {
            // An output that only grows with the rows, such as a broadcast, is made in parts too.
            let (node, shape) = (graph.producer(output.value), graph.shape(output.value));
            let axis =
                shape.iter().position(|&len| rows > 1 && len == rows && output.updates.is_none());
            let grown =
                axis.map(Split::of_axis).filter(|&split| proof.operands(node, split).is_some());
            let split = proof.split(output.value);
            if split.is_some_and(|split| split.outer > 1 || output.updates.is_some()) {
                let (node, operation) = (output.name.to_string(), "Output".into());
                return Err(RowsMix { node, operation, partial: None });
            }
            proof.outputs.push(split.or(grown));
        }
        Ok(proof)
    }

    /// The rows as they lie in the inputs, yet to be followed.
    pub(crate) fn at_inputs(
        graph: &'g Graph,
        rows: usize,
        row_axis: impl Fn(&TensorId) -> Option<usize>,
    ) -> Self {
        let mut splits = vec![None; graph.value_count()];
        for (name, value) in graph.inputs() {
            let axis = row_axis(name)
                .filter(|&axis| rows > 1 && graph.shape(*value).get(axis) == Some(&rows));
            splits[value.index()] = axis.map(Split::of_axis);
        }
        Self { graph, rows, splits, outputs: Vec::new() }
    }

    pub(crate) fn split(&self, value: Value) -> Option<Split> {
        self.splits[value.index()]
    }

    /// Whether `link` splits the operands that depend on the rows as they are split.
    fn agrees(&self, node: &Node, link: &Link, outer: usize) -> bool {
        node.inputs().iter().zip(&link.operands).all(|(&input, &axis)| {
            self.split(input)
                .is_none_or(|split| Some(split) == axis.map(|axis| Split { axis, outer }))
        })
    }

    pub(crate) fn follow(&self, node: &Node) -> Result<Split, RowsMix> {
        let mix = |partial| RowsMix {
            node: node.origin().name.to_string(),
            operation: node.op().label(),
            partial,
        };
        let Some(given) = node.inputs().iter().find_map(|&input| self.split(input)) else {
            return Err(mix(None));
        };
        if let Op::Reshape(to) = node.op() {
            let from = self.graph.shape(node.inputs()[0]);
            return given.reshaped(self.rows, from, to).ok_or_else(|| mix(None));
        }
        let link =
            links(self.graph, node).into_iter().find(|link| self.agrees(node, link, given.outer));
        match link.map_or(AxisFlow::Join, |link| link.result) {
            AxisFlow::Axis(axis) => Ok(Split { axis, ..given }),
            AxisFlow::Partial(op) => Err(mix(Some(op))),
            AxisFlow::Join => Err(mix(None)),
        }
    }

    /// What `node` needs to give its result split as `wanted`, unless it must be cut afterwards.
    pub(crate) fn operands(&self, node: &Node, wanted: Split) -> Option<Operands> {
        if let Op::Reshape(to) = node.op() {
            let input = node.inputs()[0];
            let split = self
                .split(input)
                .or_else(|| wanted.reshaped(self.rows, to, self.graph.shape(input)));
            return Some((vec![Some(split?)], None));
        }
        if matches!(node.op(), Op::Iota { axis, .. } if *axis == wanted.axis && wanted.outer > 1) {
            return None;
        }
        let mut links = links(self.graph, node).into_iter();
        let link = links.find(|link| {
            link.result == AxisFlow::Axis(wanted.axis) && self.agrees(node, link, wanted.outer)
        })?;
        let splits = link.operands.iter().map(|axis| axis.map(|axis| Split { axis, ..wanted }));
        Some((splits.collect(), Some(link)))
    }

    /// What `node` needs for a result of its whole shape: whole operands, or else, if it reads
    /// rows, those of a partial result.
    pub(crate) fn whole_operands(&self, node: &Node) -> Vec<Option<Split>> {
        let partial = node.inputs().iter().find_map(|&input| self.split(input)).and_then(|given| {
            let mut links = links(self.graph, node).into_iter();
            let link = links.find(|link| self.agrees(node, link, given.outer))?;
            Some(
                link.operands.iter().map(|axis| axis.map(|axis| Split { axis, ..given })).collect(),
            )
        });
        partial.unwrap_or_else(|| vec![None; node.inputs().len()])
    }

    /// How the inputs are cut when the rows are split as `rows` says. Whole inputs are left out.
    pub fn input_plan(&self, rows: &AxisSplit) -> Result<ShardingPlan, ShardingError> {
        self.plan(rows, self.rows, self.split_inputs())
    }

    /// How the outputs are joined. Those that every shard gives whole are left out.
    pub fn output_plan(&self, rows: &AxisSplit) -> Result<ShardingPlan, ShardingError> {
        self.plan(rows, self.rows, self.split_outputs())
    }

    /// Both plans, for tensors that hold only the `share` of the rows that one process has.
    pub fn plans_of_share(&self, share: &AxisSplit) -> Result<[ShardingPlan; 2], ShardingError> {
        let inputs = self.plan(share, share.axis_len(), self.split_inputs())?;
        Ok([inputs, self.plan(share, share.axis_len(), self.split_outputs())?])
    }

    fn split_inputs(&self) -> impl Iterator<Item = (&TensorId, Value, Option<Split>)> {
        self.graph.inputs().iter().map(|(name, value)| (name, *value, self.split(*value)))
    }

    fn split_outputs(&self) -> impl Iterator<Item = (&TensorId, Value, Option<Split>)> {
        let outputs = self.graph.outputs().iter().zip(&self.outputs);
        outputs.map(|(output, split)| (&output.name, output.value, *split))
    }

    /// The plan for `tensors`, when they hold `held` rows.
    fn plan<'a>(
        &self,
        rows: &AxisSplit,
        held: usize,
        tensors: impl Iterator<Item = (&'a TensorId, Value, Option<Split>)>,
    ) -> Result<ShardingPlan, ShardingError> {
        let method =
            if rows.is_even() { ShardingMethod::DynamicShard } else { ShardingMethod::StaticShard };
        let mut plan = ShardingPlan::new(method);
        plan.set_total_shards(rows.count())?;
        for (name, value, split) in tensors {
            if let Some(Split { axis, .. }) = split {
                let (info, mut shape) = (self.graph.info(value), self.graph.shape(value).to_vec());
                let cut = rows.scaled(shape[axis] / self.rows)?;
                shape[axis] = (shape[axis] / self.rows).saturating_mul(held);
                let whole =
                    TensorInfo::new(info.dtype(), shape).or(Err(ShardingError::Overflow))?;
                plan.insert_info(
                    name.clone(),
                    ShardTensorInfo::split(name.clone(), whole, axis, &cut)?,
                )?;
            }
        }
        Ok(plan)
    }
}
