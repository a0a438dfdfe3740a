//! Lowers gathers and scatters, and the slices and updates whose place is data.

use serigraph_core::TensorInfo;
use serigraph_device::lowering::{Dim, Dims, Source, View, Walk, dense_dims, pick, row_major};
use serigraph_device::{BufferId, Packing};
use serigraph_graph::{GraphError, Node, Op, Origin, Padding, ReduceOp, Value};

use super::{Group, Lowering, Reads, Result};
use crate::kernels::{Addresses, FastKernel, Gather, Index, Scatter};
use crate::strided::Strided;

impl Lowering<'_> {
    /// Where `value` lies, even if it is empty.
    fn placed(&mut self, value: Value) -> Result<View> {
        let info = self.graph.info(value);
        if info.elements() > 0 {
            return self.view(value);
        }
        let dims = info.shape().iter().map(|&len| Dim { len, stride: 0 }).collect();
        Ok(View { buffer: self.whole_buffer(value)?, start: 0, dims })
    }

    /// The picks that `indices` make on these `axes` of a table. An iota that stays in range is a
    /// stride, and is never read.
    fn picks(
        &mut self,
        indices: &[Value],
        axes: &[Dim],
        reads: &mut Reads,
    ) -> Result<(Walk, Vec<Index>)> {
        let shape = self.graph.shape(indices[0]);
        let mut own = Dims::from_iter(shape.iter().map(|&len| Dim { len, stride: 0 }));
        let mut read = Vec::new();
        for (&index, &Dim { len: size, stride }) in indices.iter().zip(axes) {
            let dtype = self.graph.info(index).dtype();
            match *self.graph.producer(index).op() {
                Op::Iota { axis, .. } if shape[axis] <= size && dtype.size() == 8 => {
                    own[axis].stride += stride
                }
                _ => {
                    let values = reads.strided(&self.view(index)?, &row_major(shape.len()));
                    let allowed = if dtype.is_signed() { -(size as i64) } else { 0 }..size as i64;
                    read.push(Index { values, dtype, size, stride, allowed });
                }
            }
        }
        Ok((Walk::new(&own), read))
    }

    /// The runs of `len` positions on `axis` of a dense tensor, from the scalar `start` on.
    fn part(
        &mut self,
        shape: &[usize],
        (axis, len): (usize, usize),
        start: Value,
        reads: &mut Reads,
    ) -> Result<Addresses> {
        let dims = dense_dims(shape, &row_major(shape.len()));
        let (Dim { len: size, stride }, dtype) = (dims[axis], self.graph.info(start).dtype());
        let (values, allowed) =
            (reads.strided(&self.view(start)?, &[]), 0..(size - len + 1) as i64);
        Ok(Addresses {
            start: 0,
            outer: Walk::new(&dims[..axis]),
            picks: Walk::default(),
            indices: vec![Index { values, dtype, size, stride, allowed }],
            run: len * stride as usize,
        })
    }

    /// A parameter, or one view of it, where the model keeps it. The kernel reads any address, so an
    /// embedding table stays in its file, even if it is another layer's weight in another shape.
    fn in_file(&mut self, table: Value) -> Result<Option<View>> {
        let (graph, node) = (self.graph, self.graph.producer(table));
        let is_view = matches!(node.op(), Op::Reshape(_) | Op::Transpose(_));
        let stored = if is_view { node.inputs()[0] } else { table };
        let Op::Parameter { info, .. } = graph.producer(stored).op() else { return Ok(None) };
        if info.elements() == 0 || self.sources[table.index()] != Source::Weight {
            return Ok(None);
        }
        let buffer = self.weight(stored, Packing::Unaligned, info.bytes())?;
        let view = View::dense(buffer, info.shape(), &row_major(info.rank()));
        Ok(if is_view { view.apply(node.op()) } else { Some(view) })
    }

    /// The result keeps the layout of the table, which is read where it lies.
    pub(super) fn gather(&mut self, node: &Node, axis: usize) -> Result<()> {
        let (graph, (&table, indices)) =
            (self.graph, node.inputs().split_first().expect("a table"));
        let view = match self.views[table.index()] {
            None => self.in_file(table)?,
            Some(_) => None,
        };
        let view = view.map_or_else(|| self.placed(table), Ok)?;
        let (addresses, reads, order) = self.addresses(&view, axis, indices)?;
        let is_index = addresses.indices.iter().any(|index| index.values.slot == 0);
        let element_size = graph.info(table).dtype().size();
        self.finish(
            Group::of(&node),
            FastKernel::Gather(Gather { addresses, element_size }),
            reads,
            &order,
        )?;
        if let Some(step) = self.lowered.steps.last_mut().filter(|_| !is_index) {
            step.sparse_reads.push(view.buffer);
        }
        Ok(())
    }

    /// The runs that `indices` pick from `view`, which is in slot 0, and the order of their axes.
    pub(super) fn addresses(
        &mut self,
        view: &View,
        axis: usize,
        indices: &[Value],
    ) -> Result<(Addresses, Reads, Vec<usize>)> {
        let (indexed, mut reads) = (axis..axis + indices.len(), Reads(vec![view.buffer]));
        let (picks, read) = self.picks(indices, &view.dims[indexed.clone()], &mut reads)?;

        let others =
            view.memory_order((0..view.dims.len()).filter(|at| !indexed.contains(at)).collect());
        let split =
            (0..others.len()).find(|&at| view.is_adjacent(&others[at..])).unwrap_or(others.len());
        // An axis of size 1 may stand anywhere, and is best where it was.
        let split = split
            + others[split..].iter().take_while(|&&at| at < axis && view.dims[at].len == 1).count();
        let (outer, inner) = others.split_at(split);
        let picked = axis..axis + self.graph.info(indices[0]).rank();
        let moved = |&at: &usize| if at < axis { at } else { at - indexed.end + picked.end };
        let order = Vec::from_iter(
            outer.iter().map(moved).chain(picked.clone()).chain(inner.iter().map(moved)),
        );

        let (outer, run) = (view.walk(outer), Walk::new(&pick(&view.dims, inner)).len());
        let addresses = Addresses { start: view.start, outer, picks, indices: read, run };
        Ok((addresses, reads, order))
    }

    pub(super) fn dynamic_slice(&mut self, node: &Node, axis: usize, len: usize) -> Result<()> {
        let (x, info) = (node.inputs()[0], self.graph.info(node.inputs()[0]));
        let order = row_major(info.rank());
        let view = self.arranged(x, &order, |view| view.is_adjacent(&order))?;
        let mut reads = Reads(vec![view.buffer]);
        let addresses = self.part(info.shape(), (axis, len), node.inputs()[1], &mut reads)?;
        let gather = Gather {
            addresses: Addresses { start: view.start, ..addresses },
            element_size: info.dtype().size(),
        };
        self.finish(Group::of(&node), FastKernel::Gather(gather), reads, &order)
    }

    pub(super) fn scatter(
        &mut self,
        node: &Node,
        axis: usize,
        combine: Option<ReduceOp>,
    ) -> Result<()> {
        let (x, shape) = (node.inputs(), self.graph.shape(node.result()));
        if self.graph.info(x[2]).elements() == 0 {
            self.views[node.result().index()] = Some(self.view(x[0])?);
            return Ok(());
        }
        let (dims, end) = (dense_dims(shape, &row_major(shape.len())), axis + x.len() - 2);
        let mut reads = Reads::default();
        let (picks, indices) = self.picks(&x[2..], &dims[axis..end], &mut reads)?;
        let (outer, run) = (Walk::new(&dims[..axis]), shape[end..].iter().product());
        self.write(node, Addresses { start: 0, outer, picks, indices, run }, combine, reads)
    }

    pub(super) fn dynamic_update(&mut self, node: &Node, axis: usize) -> Result<()> {
        let (graph, x, mut reads) = (self.graph, node.inputs(), Reads::default());
        let part = (axis, graph.shape(x[1])[axis]);
        let addresses = self.part(graph.shape(x[0]), part, x[2], &mut reads)?;
        self.write(node, addresses, None, reads)
    }

    /// All of `value` in row-major order, with its elements adjacent.
    fn adjacent(&mut self, value: Value, reads: &mut Reads) -> Result<Strided> {
        let order = row_major(self.graph.info(value).rank());
        let view = match self.graph.info(value).elements() {
            0 => self.placed(value)?,
            _ => self.arranged(value, &order, |view| view.is_adjacent(&order))?,
        };
        Ok(reads.strided(&view, &order))
    }

    /// Writes the second operand of `node` into its first.
    fn write(
        &mut self,
        node: &Node,
        addresses: Addresses,
        combine: Option<ReduceOp>,
        mut reads: Reads,
    ) -> Result<()> {
        let (info, updates) =
            (self.graph.info(node.result()), self.adjacent(node.inputs()[1], &mut reads)?);
        let order = row_major(info.rank());
        let data = reads.strided(&self.view(node.inputs()[0])?, &order);
        let scatter = Scatter { data, updates, addresses, dtype: info.dtype(), combine };
        self.finish(Group::of(&node), FastKernel::Scatter(scatter.into()), reads, &order)
    }

    /// Scatters `x` into a row-major tensor of the one element `fill`, and gives that and its shape.
    pub(super) fn spread(
        &mut self,
        origin: &Origin,
        x: Value,
        fill: &View,
        paddings: &[Padding],
    ) -> Result<(BufferId, Vec<usize>)> {
        let info = self.graph.info(x);
        let padded = |(&len, padding): (&usize, &Padding)| {
            padding.before + (len - 1) * (padding.between + 1) + 1 + padding.after
        };
        let shape = Vec::from_iter(info.shape().iter().zip(paddings).map(padded));
        let whole = TensorInfo::new(info.dtype(), shape.clone());
        let whole = whole.map_err(GraphError::from)?;
        let (mut dims, mut start) = (dense_dims(&shape, &row_major(shape.len())), 0);
        for ((dim, &len), padding) in dims.iter_mut().zip(info.shape()).zip(paddings) {
            start += padding.before * dim.stride as usize;
            *dim = Dim { len, stride: dim.stride.wrapping_mul(padding.between as isize + 1) };
        }
        let mut reads = Reads::default();
        let walk = Walk::new(&[Dim { len: whole.elements(), stride: 0 }]);
        let scatter = Scatter {
            data: Strided { slot: reads.slot(fill.buffer), start: fill.start, walk },
            updates: self.adjacent(x, &mut reads)?,
            addresses: Addresses {
                start,
                outer: Walk::default(),
                picks: Walk::new(&dims),
                indices: Vec::new(),
                run: 1,
            },
            dtype: info.dtype(),
            combine: None,
        };
        Ok((self.step(origin, FastKernel::Scatter(scatter.into()), reads, whole.bytes())?.0, shape))
    }
}
