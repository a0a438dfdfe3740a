//! Lowers draws whose counters are made of positions.

use serigraph_device::lowering::row_major;
use serigraph_graph::{BinaryOp, Distribution, Graph, Node, Op, Value};

use super::{Group, Lowering, Reads, Result, is_fast};
use crate::kernels::{Counter, Draw, FastKernel};

/// Far more than the positions of any tensor and a few offsets take.
const MOST_TERMS: usize = 96;

/// Spells `value` as a counter. Parts that are the same along each row are added to `given`.
fn counter(
    graph: &Graph,
    value: Value,
    terms: &mut usize,
    given: &mut Vec<Value>,
) -> Option<Counter> {
    let (node, shape) = (graph.producer(value), graph.shape(value));
    let last = shape.len().checked_sub(1)?;
    *terms = terms.checked_sub(1)?;
    Some(match (node.op(), node.inputs()) {
        (&Op::Iota { axis, .. }, _) if axis == last => Counter::Column,
        (&Op::Iota { axis, .. }, _) => {
            Counter::Position { every: shape[axis + 1..last].iter().product(), len: shape[axis] }
        }
        (Op::Broadcast(_), &[x]) if graph.shape(x)[last] == 1 => {
            given.push(value);
            Counter::Given(given.len() - 1)
        }
        (Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul)), &[a, b]) => {
            let parts =
                Box::new([counter(graph, a, terms, given)?, counter(graph, b, terms, given)?]);
            match op {
                BinaryOp::Add => Counter::Sum(parts),
                _ if parts.iter().all(Counter::changes_along_rows) => return None,
                _ => Counter::Product(parts),
            }
        }
        _ => return None,
    })
}

/// If the kernel can make `node`: its seed, its counter, and the values that the counter is given.
pub(super) fn drawn(graph: &Graph, node: &Node) -> Option<(u64, Counter, Vec<Value>)> {
    let &Op::Random { seed, .. } = node.op() else { return None };
    let (mut terms, mut given) = (MOST_TERMS, Vec::new());
    let counter = counter(graph, node.inputs()[0], &mut terms, &mut given)?;
    is_fast(graph, node).then_some((seed, counter, given))
}

impl Lowering<'_> {
    pub(super) fn draw(&mut self, node: &Node) -> Result<()> {
        let Some((seed, counter, given)) = drawn(self.graph, node) else {
            return self.typed(Group::of(&node));
        };
        let (shape, mut reads) = (self.graph.shape(node.result()), Reads::default());
        let (order, last) = (row_major(shape.len()), shape.len() - 1);
        let column = |value| Ok(reads.matrix(&self.view(value)?, &order[..last], &[]));
        let given = given.into_iter().map(column).collect::<Result<_>>()?;
        let is_normal = matches!(node.op(), Op::Random { distribution: Distribution::Normal, .. });
        let draw = FastKernel::Draw(Draw { seed, is_normal, counter, given, columns: shape[last] });
        self.finish(Group::of(&node), draw, reads, &order)
    }
}
