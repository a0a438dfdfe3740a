//! The gathers that lead between padded and packed values.

use serigraph_core::{DType, Scalar};
use serigraph_graph::index::around;
use serigraph_graph::{BinaryOp, Builder, GraphError, Op, SliceAxis, Value};

use super::needs::Layout;
use super::{BinShape, TABLES};

pub(super) type Built = Result<Value, GraphError>;

/// A shape, as its rows, its tokens and any keys, and the stretches before, between and after those.
struct Factors {
    stretches: Vec<usize>,
    /// For each factor, how many of the others come before it.
    ranks: Vec<usize>,
}

impl Factors {
    fn new(shape: &[usize], layout: Layout, lens: [usize; 3]) -> Self {
        let mut sorted = Vec::from_iter(layout.splits().zip(lens).enumerate());
        sorted.sort_by_key(|(_, (split, _))| (split.axis, split.outer));
        let (mut stretches, mut ranks, mut passed) = (Vec::new(), vec![0; sorted.len()], 1);
        for (rank, (factor, (split, len))) in sorted.into_iter().enumerate() {
            let before = around(shape, split.axis)[0] * split.outer;
            stretches.push(before / passed);
            (ranks[factor], passed) = (rank, before * len);
        }
        stretches.push(shape.iter().product::<usize>() / passed);
        Self { stretches, ranks }
    }

    fn rest(&self) -> usize {
        self.stretches.iter().product()
    }

    /// The axes of the factors and then those of the stretches, where they alternate.
    fn order(&self) -> Vec<usize> {
        let stretches = (0..self.stretches.len()).map(|at| 2 * at);
        self.ranks.iter().map(|rank| 2 * rank + 1).chain(stretches).collect()
    }

    /// `x`, whose factors have `lens`, as `front` and one more axis.
    fn gathered(&self, b: &mut Builder, x: Value, lens: &[usize], front: &[usize]) -> Built {
        let (order, mut shape) = (self.order(), vec![0; 2 * self.ranks.len() + 1]);
        let sizes = lens[..self.ranks.len()].iter().chain(&self.stretches);
        order.iter().zip(sizes).for_each(|(&axis, &len)| shape[axis] = len);
        let x = transposed(b, x, &shape, &order)?;
        b.reshape(x, &[front, &[self.rest()]].concat())
    }

    /// The way back, to `shape`.
    fn spread(&self, b: &mut Builder, x: Value, lens: &[usize], shape: &[usize]) -> Built {
        let (order, mut back) = (self.order(), vec![0; 2 * self.ranks.len() + 1]);
        order.iter().enumerate().for_each(|(at, &axis)| back[axis] = at);
        let x = transposed(b, x, &[&lens[..self.ranks.len()], &self.stretches].concat(), &back)?;
        b.reshape(x, shape)
    }
}

/// The elements of `x` in `shape`, as `order` rearranges them. Axes of length 1 need no moving.
fn transposed(b: &mut Builder, x: Value, shape: &[usize], order: &[usize]) -> Built {
    let kept = Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] > 1));
    let order = Vec::from_iter(order.iter().filter_map(|axis| kept.binary_search(axis).ok()));
    if order.is_sorted() {
        return Ok(x);
    }
    let x = b.reshape(x, &Vec::from_iter(kept.iter().map(|&axis| shape[axis])))?;
    b.push(Op::Transpose(order), &[x])
}

/// `shape`, in which the factors of `layout` go from the lengths `old` to `new`.
pub(super) fn resized(shape: &[usize], layout: Layout, [old, new]: [[usize; 3]; 2]) -> Vec<usize> {
    let mut shape = shape.to_vec();
    for (at, split) in layout.splits().enumerate() {
        shape[split.axis] = shape[split.axis] / old[at] * new[at];
    }
    shape
}

/// A builder that has the [`TABLES`].
pub(super) struct Mover {
    pub(super) b: Builder,
    shape: BinShape,
    slots: Value,
    positions: Value,
    tokens: Value,
    owners: Value,
}

impl Mover {
    pub(super) fn new(mut b: Builder, shape: BinShape) -> Result<Self, GraphError> {
        let mut names = TABLES.into_iter();
        let [slots, positions, tokens, owners] =
            shape.tables()?.map(|info| b.input(names.next().unwrap_or_default(), info));
        Ok(Self {
            b,
            shape,
            slots: slots?,
            positions: positions?,
            tokens: tokens?,
            owners: owners?,
        })
    }

    pub(super) fn packed_lens(&self) -> [usize; 3] {
        [self.shape.bins, self.shape.tokens, self.shape.tokens]
    }

    /// A table of each token, along the queries or the keys of `[bins, queries, keys]`.
    fn along(&mut self, table: Value, axis: usize) -> Built {
        let mut shape = [self.shape.bins, 1, 1];
        shape[axis] = self.shape.tokens;
        self.b.reshape(table, &shape)
    }

    /// Packs `x`, whose factors have `lens`. One that it lacks has the length 1, and stays so unless the
    /// result varies along it.
    pub(super) fn pack(&mut self, x: Value, layout: Layout, mut lens: [usize; 3]) -> Built {
        let (BinShape { bins, slots, tokens, .. }, own) =
            (self.shape, self.b.graph().shape(x).to_vec());
        lens[2] = layout.keys.map_or(1, |_| lens[2]);
        let [has_rows, has_queries, has_keys] = lens.map(|len| len > 1);
        if lens == [1; 3] {
            return Ok(x);
        }
        let varies = |does: bool| if does { tokens } else { 1 };
        let picks = [bins, varies(has_queries || !has_keys), varies(has_keys)];
        let (mut front, mut indices) = (Vec::new(), Vec::new());
        if has_rows {
            let slot = self.b.with_scalar(BinaryOp::Rem, self.slots, slots as f64)?;
            front.extend([bins, slots]);
            indices.push(self.b.iota(DType::I64, &picks, 0)?);
            indices.push(self.along(slot, if picks[1] > 1 { 1 } else { 2 })?);
        }
        for axis in (1..3).filter(|&axis| lens[axis] > 1) {
            front.push(lens[axis]);
            indices.push(self.along(self.positions, axis)?);
        }
        let factors = Factors::new(&own, layout, lens);
        let mut operands = vec![factors.gathered(&mut self.b, x, &lens, &front)?];
        for index in indices {
            operands.push(self.b.broadcast(index, &picks)?);
        }
        let picked = self.b.push(Op::Gather { axis: 0 }, &operands)?;
        factors.spread(&mut self.b, picked, &picks, &resized(&own, layout, [lens, picks]))
    }

    /// Makes each row of a packed `x` by `make`, which takes `[bins, tokens, _]` to `len` positions.
    fn by_row(
        &mut self,
        x: Value,
        layout: Layout,
        len: usize,
        make: impl FnOnce(&mut Builder, Value) -> Built,
    ) -> Built {
        let (own, old) = (self.b.graph().shape(x).to_vec(), self.packed_lens());
        let (factors, new) = (Factors::new(&own, layout, old), [self.shape.rows(), len, 1]);
        let x = factors.gathered(&mut self.b, x, &old, &old[..2])?;
        let rows = make(&mut self.b, x)?;
        factors.spread(&mut self.b, rows, &new, &resized(&own, layout, [old, new]))
    }

    /// These `positions` of each row of a packed `x`, with zeros for padding.
    pub(super) fn unpack(&mut self, x: Value, layout: Layout, positions: SliceAxis) -> Built {
        let tokens = self.b.slice_axis(self.tokens, 2, positions)?;
        self.by_row(x, layout, positions.len, |b, x| {
            let shape = b.graph().shape(tokens).to_vec();
            let bin = b.iota(DType::I64, &shape, 0)?;
            let picked = b.push(Op::Gather { axis: 0 }, &[x, bin, tokens])?;
            let is_token = b.with_scalar(BinaryOp::Max, tokens, 0.0)?;
            let is_token = b.binary(BinaryOp::Equal, is_token, tokens)?;
            only(b, is_token, picked)
        })
    }

    /// The sum of each row's tokens in a packed `x`.
    pub(super) fn sum(&mut self, x: Value, layout: Layout) -> Built {
        let owners = self.b.reshape(self.owners, &[self.shape.bins, self.shape.slots, 1])?;
        let slots = self.along(self.slots, 2)?;
        self.by_row(x, layout, 1, |b, x| {
            let is_own = b.binary(BinaryOp::Equal, owners, slots)?;
            let is_own = b.cast_like(is_own, x)?;
            b.push(Op::MatMul, &[is_own, x])
        })
    }

    /// The packed `mask`, if there is one, of an attention of queries `q`, which also hides other rows' keys.
    pub(super) fn keep_apart(&mut self, q: Value, mask: Option<Value>, layout: Layout) -> Built {
        let (BinShape { bins, tokens, .. }, info) = (self.shape, self.b.graph().info(q).clone());
        let (query, key) = (self.along(self.slots, 1)?, self.along(self.slots, 2)?);
        let (b, rows) = (&mut self.b, layout.rows);
        let (mut is_near, mut thin) =
            (b.binary(BinaryOp::Equal, query, key)?, vec![1; info.rank()]);
        thin[info.rank() - 2..].fill(tokens);
        thin[rows.axis] = info.shape()[rows.axis];
        if thin[rows.axis] > bins {
            let inner = thin[rows.axis] / bins / rows.outer;
            is_near = b.reshape(is_near, &[bins, 1, tokens, tokens])?;
            is_near = b.broadcast(is_near, &[rows.outer, bins, inner, tokens, tokens])?;
        }
        let is_near = b.reshape(is_near, &thin)?;
        let mask = mask.map_or_else(|| b.scalar(info.dtype(), Scalar::Int(0)), Ok)?;
        let hidden = b.scalar(info.dtype(), Scalar::Float(f64::NEG_INFINITY))?;
        let mask = b.elementwise(Op::Select, &[is_near, mask, hidden])?;
        b.broadcast(mask, &[&info.shape()[..info.rank() - 1], &[tokens]].concat())
    }

    /// An output `x` with zeros for its fillers if it `has_tokens`, and else for its empty slots.
    pub(super) fn cleared(&mut self, x: Value, has_tokens: bool) -> Built {
        let (b, BinShape { bins, slots, tokens, .. }) = (&mut self.b, self.shape);
        let is_real = if has_tokens {
            let is_real = b.with_scalar(BinaryOp::Less, self.slots, slots as f64)?;
            b.reshape(is_real, &[bins, 1, tokens])?
        } else {
            let own = b.iota(DType::I64, &[bins, slots], 1)?;
            b.binary(BinaryOp::Equal, self.owners, own)?
        };
        only(b, is_real, x)
    }
}

/// `x` where `condition`, which has its leading axes, holds, and zeros elsewhere.
fn only(b: &mut Builder, condition: Value, x: Value) -> Built {
    let (mut shape, info) = (b.graph().shape(condition).to_vec(), b.graph().info(x).clone());
    shape.resize(info.rank(), 1);
    let (condition, zero) =
        (b.reshape(condition, &shape)?, b.scalar(info.dtype(), Scalar::Int(0))?);
    b.elementwise(Op::Select, &[condition, x, zero])
}
