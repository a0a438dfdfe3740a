//! Lowers softmax, normalisation, reductions and pooling.

use serigraph_core::DType;
use serigraph_device::lowering::{View, row_major};
use serigraph_graph::{Node, Op, ReduceOp, Window};

use super::formula::{Formula, Term};
use super::{Group, Lowering, Reads, Result};
use crate::kernels::{
    Action, BytePool, FastKernel, LineOp, Lines, Moments, Pool, Sliding, SlidingAxis,
};

/// Pooling adds one element after another, which loses digits over very many.
const MOST_TAPS: usize = 1 << 12;
const BLOCK_TAPS: usize = 1 << 10;

/// An image of this size is pooled in at least so many blocks, which threads can share.
const SHARED_FLOATS: usize = 1 << 16;
const SHARED_BLOCKS: usize = 8;

/// With fewer, so little of each vector is used that a transposed copy costs less.
const FEWEST_CHANNELS: usize = 8;

/// Shorter lines are reduced many at a time, with the vectors across them.
const SHORTEST_LINE: usize = 16;

fn channels_last(rank: usize, channels: usize) -> Vec<usize> {
    let mut order = row_major(rank);
    order[channels..].rotate_left(1);
    order
}

/// Windows on all but the last axis of `order`, which is adjacent. They may pass the end.
fn pooling(
    view: &View,
    windows: &[Window],
    outputs: &[usize],
    order: &[usize],
) -> (Sliding, Reads) {
    let (&channels, others) = order.split_last().expect("the channels are an axis");
    let axis =
        |&i: &usize| SlidingAxis { window: windows[i], input: view.dims[i], outputs: outputs[i] };
    let mut reads = Reads::default();
    let sliding = Sliding {
        slot: reads.slot(view.buffer),
        start: view.start,
        axes: others.iter().map(axis).collect(),
        channels: view.dims[channels],
    };
    (sliding, reads)
}

/// The axes of a dense tensor whose normalised lines run down its columns.
struct Columns {
    images: Vec<usize>,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// The neighbouring columns that make up one line.
    group: usize,
}

impl Columns {
    /// If `view` is such a tensor, for lines made of the axes from `first` on.
    fn of(view: &View, first: usize) -> Option<Self> {
        let mut order = view.memory_order(row_major(view.dims.len()));
        order.retain(|&axis| view.dims[axis].len > 1);
        let is_dense = view.is_adjacent(&order);
        let mut take = |within: bool| {
            let count = order.iter().rev().take_while(|&&axis| (axis >= first) == within).count();
            order.split_off(order.len() - count)
        };
        let (grouped, groups, rows, images) = (take(true), take(false), take(true), take(false));
        let (group, columns) = (view.walk(&grouped).len(), [groups, grouped].concat());
        let suits = is_dense && order.is_empty() && !rows.is_empty();
        (suits && view.walk(&columns).len() >= FEWEST_CHANNELS).then_some(Self {
            images,
            rows,
            columns,
            group,
        })
    }
}

impl Lowering<'_> {
    pub(super) fn lines(&mut self, group: Group<'_>, anchor: &Node) -> Result<()> {
        let rank = self.graph.info(anchor.result()).rank();
        let (op, axes) = match *anchor.op() {
            Op::Softmax { axis, log } => (LineOp::Softmax { log }, vec![axis]),
            Op::Normalize { axis, epsilon, centered } => {
                let view = self.view(anchor.inputs()[0])?;
                if let Some(columns) = Columns::of(&view, axis) {
                    return self.normalize_columns(
                        group,
                        view,
                        columns,
                        epsilon.0 as f32,
                        centered,
                    );
                }
                (LineOp::Normalize { epsilon: epsilon.0 as f32, centered }, (axis..rank).collect())
            }
            _ => unreachable!("`role` makes no other anchors"),
        };
        self.along(group, anchor, op, axes)
    }

    /// Finds the statistics in one step, and applies them at the start of the group's chain.
    fn normalize_columns(
        &mut self,
        group: Group<'_>,
        x: View,
        Columns { images, rows, columns, group: size }: Columns,
        epsilon: f32,
        centered: bool,
    ) -> Result<()> {
        let sizes = [&images, &rows, &columns].map(|axes| x.walk(axes).len());
        let moments = Moments { start: x.start, sizes, group: size, epsilon, centered };
        let (plane, origin) =
            (sizes[0] * sizes[2], group.anchor.unwrap_or(group.nodes[0]).origin());
        let (kernel, reads) = (FastKernel::Moments(moments), Reads(vec![x.buffer]));
        let (buffer, _) = self.step(origin, kernel, reads, 3 * plane * size_of::<f32>())?;
        let shape = Vec::from_iter(x.dims.iter().map(|dim| dim.len));
        let mut statistics = View::dense(buffer, &shape, &[images, columns].concat());
        rows.iter().for_each(|&axis| statistics.dims[axis].stride = 0);

        let mut formula = Formula::default();
        let mut value = formula.push(Term::Load(x, DType::F32));
        for (number, action) in [Action::Sub, Action::Mul, Action::Add].into_iter().enumerate() {
            let view = View { start: number * plane, ..statistics.clone() };
            let operand = formula.push(Term::Load(view, DType::F32));
            value = formula.push(Term::Binary(action, [value, operand]));
        }
        self.map(group, formula, Some(value))
    }

    /// Applies `op` to lines made of `axes`, copying the operand only if they are not adjacent.
    fn along(
        &mut self,
        group: Group<'_>,
        anchor: &Node,
        op: LineOp,
        axes: Vec<usize>,
    ) -> Result<()> {
        let x = anchor.inputs()[0];
        let view = self.view(x)?;
        let rows =
            view.memory_order((0..view.dims.len()).filter(|axis| !axes.contains(axis)).collect());
        let columns = view.memory_order(axes);
        let order = [&rows[..], &columns].concat();
        let view = self.arranged(x, &order, |view| view.is_adjacent(&columns))?;
        let mut reads = Reads::default();
        let source = reads.matrix(&view, &rows, &columns);
        let chain = self.chain(group, &mut reads, &order, rows.len())?;
        self.finish(group, FastKernel::Lines(Lines { op, source, chain }), reads, &order)
    }

    pub(super) fn reduce(&mut self, node: &Node, op: ReduceOp, axes: &[usize]) -> Result<()> {
        let mut view = self.view(node.inputs()[0])?;
        let is_channels = |&axis: &usize| {
            !axes.contains(&axis) && view.dims[axis].len > 1 && view.dims[axis].stride == 1
        };
        let are_many = |view: &View| view.walk(axes).len() > MOST_TAPS;
        let channels = (0..view.dims.len()).find(is_channels).filter(|_| !axes.is_empty());
        let pays = |&axis: &usize| !are_many(&view) || view.dims[axis].len >= FEWEST_CHANNELS;
        let Some(channels) = channels.filter(pays) else {
            if view.walk(axes).len() < SHORTEST_LINE {
                return self.typed_reduce(node, op, axes);
            }
            return self.along(Group::of(&node), node, LineOp::Reduce(op), axes.to_vec());
        };
        let order = channels_last(view.dims.len(), channels);
        loop {
            // Very many are first reduced in blocks, which the threads can share.
            let taps = view.walk(axes).len();
            let is_shared = taps >= SHARED_BLOCKS * SHARED_BLOCKS
                && taps * view.dims[channels].len >= SHARED_FLOATS;
            let (is_last, mut room) =
                (!are_many(&view) && !is_shared, BLOCK_TAPS.min(taps / SHARED_BLOCKS));
            let mut windows = vec![Window::of_size(1); view.dims.len()];
            let mut shape = Vec::from_iter(view.dims.iter().map(|dim| dim.len));
            for &axis in axes.iter().rev() {
                let size = if is_last { shape[axis] } else { room.clamp(1, shape[axis]) };
                windows[axis] = Window { stride: size, ..Window::of_size(size) };
                (shape[axis], room) = (shape[axis].div_ceil(size), room / size);
            }
            let (sliding, reads) = pooling(&view, &windows, &shape, &order);
            let kernel = FastKernel::Pool(Pool { op, sliding });
            if is_last {
                return self.finish(Group::of(&node), kernel, reads, &order);
            }
            let bytes = shape.iter().product::<usize>() * size_of::<f32>();
            view = View::dense(self.step(node.origin(), kernel, reads, bytes)?.0, &shape, &order);
        }
    }

    /// Vectorises along an axis that has no window: the channels.
    pub(super) fn pool(&mut self, node: &Node, op: ReduceOp, windows: &[Window]) -> Result<()> {
        let x = node.inputs()[0];
        let dims = self.view(x)?.dims;
        let unwindowed = (0..dims.len()).filter(|&axis| windows[axis] == Window::of_size(1));
        let best = |&axis: &usize| (dims[axis].len > 1, dims[axis].stride == 1, dims[axis].len);
        let is_inner =
            |&axis: &usize| dims.len() > 1 && dims[axis].len > 1 && dims[axis].stride == 1;
        let dtype = self.graph.info(x).dtype();
        let has_kernel = |&axis: &usize| match dtype {
            DType::I8 | DType::U8 => {
                op == ReduceOp::Max && dims[axis].len >= BytePool::FEWEST_CHANNELS
            }
            _ => dtype == DType::F32,
        };
        let Some(channels) = unwindowed.max_by_key(best).filter(is_inner).filter(has_kernel) else {
            return self.typed_pool(node, op, windows);
        };
        let order = channels_last(dims.len(), channels);
        let view = self.arranged(x, &order, |view| view.is_adjacent(&[channels]))?;
        let (sliding, reads) = pooling(&view, windows, self.graph.shape(node.result()), &order);
        let kernel = match dtype {
            DType::F32 => FastKernel::Pool(Pool { op, sliding }),
            _ => FastKernel::BytePool(BytePool { sliding, signed: dtype.is_signed() }),
        };
        self.finish(Group::of(&node), kernel, reads, &order)
    }
}
