//! The sharding rule of each primitive: which of its operands' axes go where.

use serigraph_core::DType;
use serigraph_graph::index::around;
use serigraph_graph::{
    AttentionOperand, Graph, Node, Op, Padding, ReduceOp, SliceAxis, Value, Window,
};

/// Where a split operand axis goes in an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AxisFlow {
    /// To this axis of the result, whose shards can be joined along it.
    Axis(usize),
    /// Into partial results of the whole shape, which this reduction combines.
    Partial(ReduceOp),
    /// Nowhere: the operand's shards must be joined first.
    Join,
}

/// Axes that can be split together.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    /// For each operand, the axis that is split, or `None` if every shard reads all of it.
    pub(crate) operands: Vec<Option<usize>>,
    pub(crate) result: AxisFlow,
    /// An index that counts the positions of a split axis, and so restarts in each shard.
    pub(crate) local_iota: Option<usize>,
}

/// Where `axis` of operand number `operand` goes in `node`, if it is split.
///
/// A reshape keeps an axis only if it stays whole and outermost in the axis that it joins.
pub fn axis_flow(graph: &Graph, node: &Node, operand: usize, axis: usize) -> AxisFlow {
    if let (Op::Reshape(to), 0) = (node.op(), operand) {
        let from = graph.shape(node.inputs()[0]);
        let split = from.get(axis).map(|&len| (Split::of_axis(axis), len));
        return match split.and_then(|(split, len)| split.reshaped(len, from, to)) {
            Some(Split { axis, outer: 1 }) => AxisFlow::Axis(axis),
            _ => AxisFlow::Join,
        };
    }
    let mut links = links(graph, node).into_iter();
    let link = links.find(|link| link.operands.get(operand) == Some(&Some(axis)));
    link.map_or(AxisFlow::Join, |link| link.result)
}

/// Where the rows lie in a tensor: `axis` is `outer × rows × inner`, for some `inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    pub(crate) axis: usize,
    pub(crate) outer: usize,
}

impl Split {
    pub(crate) fn of_axis(axis: usize) -> Self {
        Self { axis, outer: 1 }
    }

    /// Where the rows lie once shape `from` becomes `to`, unless that spreads them over two axes.
    pub(crate) fn reshaped(self, rows: usize, from: &[usize], to: &[usize]) -> Option<Self> {
        if from.contains(&0) {
            return None;
        }
        let before = around(from, self.axis)[0] * self.outer;
        (0..to.len()).rev().find_map(|axis| {
            let leading = around(to, axis)[0];
            let outer = before / leading;
            let fits = before.is_multiple_of(leading) && to[axis].is_multiple_of(outer * rows);
            fits.then_some(Self { axis, outer })
        })
    }
}

/// Every way to split `node`. A reshape has none, since it moves factors rather than axes.
pub(crate) fn links(graph: &Graph, node: &Node) -> Vec<Link> {
    use AxisFlow::{Axis, Partial};
    let count = node.inputs().len();
    let operand = |position: usize| graph.shape(node.inputs()[position]);
    let result = graph.shape(node.result());
    let rank = result.len();
    let link = |axes: &[Option<usize>], result| {
        let operands = (0..count).map(|position| axes.get(position).copied().flatten()).collect();
        Link { operands, result, local_iota: None }
    };
    // The same axis of the result and of the first `operands` operands.
    let straight = |operands: usize, free: &dyn Fn(usize) -> bool| -> Vec<Link> {
        let axes = (0..rank).filter(|&axis| free(axis));
        axes.map(|axis| link(&vec![Some(axis); operands], Axis(axis))).collect()
    };
    match node.op() {
        op if op.is_elementwise() => straight(count, &|_| true),
        Op::BitCast(_) => straight(1, &|_| true),
        Op::Iota { .. } => straight(0, &|_| true),
        Op::Recurrent { .. } => vec![link(&[Some(1), None, None, Some(1), Some(0)], Axis(1))],
        Op::TreeEnsemble { .. } => straight(1, &|axis| axis == 0),
        Op::Reduce { op, axes } => {
            let flow = |axis| if axes.contains(&axis) { Partial(*op) } else { Axis(axis) };
            (0..rank).map(|axis| link(&[Some(axis)], flow(axis))).collect()
        }
        Op::Scan { axis, .. }
        | Op::Sort { axis, .. }
        | Op::Softmax { axis, .. }
        | Op::DynamicSlice { axis, .. } => straight(1, &|other| other != *axis),
        Op::DynamicUpdate { axis } => straight(2, &|other| other != *axis),
        Op::Concat { axis } => straight(count, &|other| other != *axis),
        Op::Normalize { axis, .. } => straight(1, &|other| other < *axis),
        Op::Slice(axes) => straight(1, &|i| axes[i] == SliceAxis::range(0, operand(0)[i])),
        Op::Pad(paddings) => straight(1, &|axis| paddings[axis] == Padding::default()),
        Op::WindowReduce { windows, .. } => straight(1, &|i| windows[i] == Window::of_size(1)),
        Op::MaxPoolGradient { windows } => straight(2, &|i| windows[i] == Window::of_size(1)),
        Op::Transpose(order) => (0..rank).map(|to| link(&[Some(order[to])], Axis(to))).collect(),
        Op::Broadcast(_) => {
            let kept = |axis: usize| (operand(0)[axis] == result[axis]).then_some(axis);
            (0..rank).map(|axis| link(&[kept(axis)], Axis(axis))).collect()
        }
        Op::MatMul => {
            let b_rank = operand(1).len();
            let mut links = straight(if b_rank == rank { 2 } else { 1 }, &|axis| axis + 2 < rank);
            links.push(link(&[Some(rank - 2)], Axis(rank - 2)));
            links.push(link(&[None, Some(b_rank - 1)], Axis(rank - 1)));
            links.push(link(&[Some(rank - 1), Some(b_rank - 2)], Partial(ReduceOp::Sum)));
            links
        }
        Op::QuantizedMatMul(_) => {
            let (row, column) = (Some(rank - 2), Some(operand(1).len() - 1));
            let is_batched = operand(1).len() == rank;
            let batch = |axis: usize| {
                let (a, b) = (Some(axis), is_batched.then_some(axis));
                link(&[a, b, a, b], Axis(axis))
            };
            let mut links = Vec::from_iter((0..rank - 2).map(batch));
            links.push(link(&[row, None, row], Axis(rank - 2)));
            links.push(link(&[None, column, None, column], Axis(rank - 1)));
            links.push(link(&[Some(rank - 1), Some(operand(1).len() - 2)], Partial(ReduceOp::Sum)));
            links
        }
        Op::BlockMatMul(_) => straight(1, &|axis| axis + 1 < rank),
        Op::CachedAttention(_) => {
            let row = Some(0);
            vec![link(&[row, None, None, row, row, row, row], Axis(0))]
        }
        Op::FilterGradient { groups, .. } => {
            let mut links = vec![link(&[Some(0), Some(0)], Partial(ReduceOp::Sum))];
            if *groups == 1 {
                links.push(link(&[None, Some(1)], Axis(0)));
                links.push(link(&[Some(1)], Axis(1)));
            }
            links
        }
        Op::AttentionGradient { of, .. } => {
            let (mut links, query) = (straight(count, &|axis| axis + 2 < rank), Some(rank - 2));
            let flow = match of {
                AttentionOperand::Queries => Axis(rank - 2),
                _ => Partial(ReduceOp::Sum),
            };
            links.push(link(&[query, None, None, query, query, query], flow));
            links
        }
        Op::Conv { groups, .. } | Op::QuantizedConv { groups, .. } => {
            let mut links = straight(1, &|axis| axis == 0);
            if *groups == 1 {
                links.push(link(&[None, Some(0), None, Some(0), Some(0)], Axis(1)));
            }
            // Each part would add the bias.
            if *groups == 1 && count < 5 {
                links.push(link(&[Some(1), Some(1)], Partial(ReduceOp::Sum)));
            }
            links
        }
        Op::Fourier { .. } => straight(1, &|axis| axis + 2 < rank),
        Op::Attention { .. } | Op::MaskedAttention { .. } => {
            let (mut links, query) = (straight(count, &|axis| axis + 2 < rank), Some(rank - 2));
            links.push(link(&[query, None, None, query, query], Axis(rank - 2)));
            links.push(link(&[None, None, Some(rank - 1)], Axis(rank - 1)));
            links
        }
        Op::Gather { axis } => {
            let links = indexing(graph, node.inputs()[0], &node.inputs()[1..], *axis);
            let gather = |link: Indexing| Link {
                operands: [vec![link.data], vec![link.indices; count - 1]].concat(),
                result: Axis(link.picked),
                local_iota: link.local_iota.map(|index| index + 1),
            };
            links.into_iter().map(gather).collect()
        }
        Op::Scatter { axis, .. } => {
            let links = indexing(graph, node.inputs()[0], &node.inputs()[2..], *axis);
            let scatter = |link: Indexing| {
                Some(Link {
                    operands: [vec![link.data, Some(link.picked)], vec![link.indices; count - 2]]
                        .concat(),
                    result: Axis(link.data?),
                    local_iota: link.local_iota.map(|index| index + 2),
                })
            };
            links.into_iter().filter_map(scatter).collect()
        }
        // Joining is always right, so it is also the rule for what has none of its own.
        _ => Vec::new(),
    }
}

/// Axes that can be split together in the data, the indices and what they pick.
struct Indexing {
    data: Option<usize>,
    indices: Option<usize>,
    picked: usize,
    local_iota: Option<usize>,
}

fn indexing(graph: &Graph, data: Value, indices: &[Value], first: usize) -> Vec<Indexing> {
    let (data, picks) = (graph.shape(data), graph.shape(indices[0]));
    let untouched = (0..first).map(|axis| (axis, axis));
    let untouched = untouched.chain((first + indices.len()..data.len()).zip(first + picks.len()..));
    let mut links: Vec<_> = untouched
        .map(|(axis, picked)| Indexing {
            data: Some(axis),
            indices: None,
            picked,
            local_iota: None,
        })
        .collect();
    let by_index = |axis, data, local_iota| Indexing {
        data,
        indices: Some(axis),
        picked: first + axis,
        local_iota,
    };
    links.extend((0..picks.len()).map(|axis| by_index(axis, None, None)));
    for (position, &index) in indices.iter().enumerate() {
        if let Op::Iota { info, axis } = graph.producer(index).op()
            && picks[*axis] == data[first + position]
            && (info.dtype() == DType::I64
                || info.dtype() == DType::I32 && picks[*axis] <= i32::MAX as usize)
        {
            links.push(by_index(*axis, Some(first + position), Some(position)));
        }
    }
    links
}
