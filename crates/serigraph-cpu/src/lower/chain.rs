//! Lowers elementwise nodes: a fusion group into a chain, and others by themselves.

use foldhash::HashMap;
use serigraph_core::DType;
use serigraph_device::lowering::{View, row_major};
use serigraph_graph::{BinaryOp, Graph, Node, Op, Value};

use super::{Group, Lowering, Reads, Result, row_axes};
use crate::kernels::{Chain, FastKernel, Function, Instruction, Map, Register, TypedMap};

/// Whether a chain, whose registers hold `float32` or `bool`, can compute `node`.
pub(super) fn can_compute(graph: &Graph, node: &Node) -> bool {
    let fits = |value: Value| matches!(graph.info(value).dtype(), DType::F32 | DType::Bool);
    let operands_fit = node.inputs().iter().copied().all(fits);
    match *node.op() {
        Op::Unary(op) => operands_fit && Instruction::has_unary(op),
        Op::Binary(BinaryOp::Equal | BinaryOp::Less | BinaryOp::LessOrEqual)
            if node.inputs().iter().all(|&value| counts_exactly(graph, value)) =>
        {
            true
        }
        Op::Binary(op) => operands_fit && Instruction::has_binary(op),
        Op::Select | Op::GeluSlope => operands_fit,
        // Loading converts any type, but a tiny `float64` would become zero, and so `false`.
        Op::Cast(_) => fits(node.result()) && graph.info(node.inputs()[0]).dtype() != DType::F64,
        _ => false,
    }
}

/// Whether `value` counts positions, as causal masks do, and `float32` holds them all.
fn counts_exactly(graph: &Graph, value: Value) -> bool {
    let Op::Iota { info, axis } = graph.producer(value).op() else { return false };
    info.shape()[*axis] <= 1 << f32::MANTISSA_DIGITS
}

impl Group<'_> {
    fn members(&self) -> impl Iterator<Item = &Node> {
        let anchor = self.anchor.map(Node::result);
        self.nodes.iter().copied().filter(move |node| Some(node.result()) != anchor)
    }

    fn makes(&self, value: Value) -> bool {
        self.nodes.iter().any(|node| node.result() == value)
    }
}

/// The order of a result's axes, which is that of the first of its operands' `views` that has one,
/// and how many of them are rows.
fn layout(views: &[View], rank: usize) -> (Vec<usize>, usize) {
    let mut order = row_major(rank);
    if let Some(leader) = views.iter().find(|view| !view.repeats()) {
        order = leader.memory_order(order);
    }
    let split = row_axes(views, &order);
    (order, split)
}

impl Lowering<'_> {
    /// An elementwise node that no chain can compute.
    pub(super) fn typed(&mut self, node: &Node) -> Result<()> {
        let (graph, x) = (self.graph, node.inputs());
        let Some(function) = Function::of(node.op(), graph.info(x[x.len() - 1]).dtype()) else {
            return self.plain(node);
        };
        let views = x.iter().map(|&value| self.view(value)).collect::<Result<Vec<View>>>()?;
        let ((order, split), mut reads) = (layout(&views, views[0].dims.len()), Reads::default());
        let operand = |(view, &value)| {
            (reads.matrix(view, &order[..split], &order[split..]), graph.info(value).dtype())
        };
        let map = TypedMap { function, operands: views.iter().zip(x).map(operand).collect() };
        self.finish(Group::of(&node), FastKernel::TypedMap(map), reads, &order)
    }

    /// A group without an anchor.
    pub(super) fn map(&mut self, group: Group<'_>) -> Result<()> {
        let graph = self.graph;
        let operands = group.members().flat_map(|node| node.inputs().iter().copied());
        let loaded = operands.filter(|&value| !group.makes(value) && graph.splat(value).is_none());
        let views = loaded.map(|value| self.view(value)).collect::<Result<Vec<View>>>()?;
        let shape = graph.shape(group.result());
        let (order, split) = layout(&views, shape.len());
        let [rows, columns] =
            [&order[..split], &order[split..]].map(|axes| axes.iter().map(|&i| shape[i]).product());
        let mut reads = Reads::default();
        let chain = self.chain(group, &mut reads, &order, split)?;
        self.finish(group, FastKernel::Map(Map { rows, columns, chain }), reads, &order)
    }

    /// The chain for a matrix whose rows are the first `row_axes` axes of `order`.
    pub(super) fn chain(
        &mut self,
        group: Group<'_>,
        reads: &mut Reads,
        order: &[usize],
        row_axes: usize,
    ) -> Result<Chain> {
        let graph = self.graph;
        let (rows, columns) = order.split_at(row_axes);
        let members = Vec::from_iter(group.members());
        let mut held: HashMap<Value, Register> =
            group.anchor.map(|node| (node.result(), 0)).into_iter().collect();
        let mut code = Vec::new();
        let free = |held: &HashMap<Value, Register>| {
            (0..).find(|r| held.values().all(|used| used != r)).unwrap_or(0)
        };
        for (position, node) in members.iter().enumerate() {
            for &value in node.inputs() {
                if held.contains_key(&value) {
                    continue;
                }
                let load = match graph.splat(value) {
                    Some(number) => Instruction::Splat(number.to_f64() as f32),
                    None => {
                        let view = self
                            .arranged(value, order, |view| view.walk(columns).single().is_some())?;
                        Instruction::Load(
                            reads.matrix(&view, rows, columns),
                            graph.info(value).dtype(),
                        )
                    }
                };
                let register = free(&held);
                held.insert(value, register);
                code.push((load, register));
            }
            let x: Vec<Register> = node.inputs().iter().map(|value| held[value]).collect();
            let instruction = match *node.op() {
                Op::GeluSlope => Instruction::GeluSlope(x[0]),
                Op::Unary(op) => Instruction::Unary(op, x[0]),
                Op::Binary(op) => Instruction::Binary(op, x[0], x[1]),
                Op::Select => Instruction::Select(x[0], x[1], x[2]),
                Op::Cast(DType::Bool) => Instruction::IsNonZero(x[0]),
                // A register already holds any value as `float32`.
                _ => {
                    held.insert(node.result(), x[0]);
                    continue;
                }
            };
            held.retain(|value, _| {
                members[position + 1..].iter().any(|later| later.inputs().contains(value))
            });
            let register = free(&held);
            held.insert(node.result(), register);
            code.push((instruction, register));
        }
        let boolean = graph.info(group.result()).dtype() == DType::Bool;
        Ok(Chain::new(code, held[&group.result()], boolean))
    }
}
