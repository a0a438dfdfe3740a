//! Seeded random small graphs over every primitive that one replica can run.
//!
//! Rounding must not change their results by more than rounding. So a step such as a comparison
//! or a sort only ever sees values that every backend has exactly, and the others stay small.

use std::sync::Arc;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_graph::{
    BinaryOp, Builder, Distribution, GraphError, Op, Padding, Real, ReduceOp, SliceAxis, UnaryOp,
    Value, Window,
};

use super::case::{Built, Case, CaseBuilder};

pub(super) const SMOOTH: [UnaryOp; 9] = {
    use UnaryOp::{Abs, Cos, Erf, Gelu, GeluTanh, Neg, Sigmoid, Sin, Tanh};
    [Neg, Abs, Sin, Cos, Tanh, Sigmoid, Erf, Gelu, GeluTanh]
};
pub(super) const ROUNDINGS: [UnaryOp; 4] =
    [UnaryOp::Sign, UnaryOp::Floor, UnaryOp::Ceil, UnaryOp::Round];
pub(super) const ARITHMETIC: [BinaryOp; 5] =
    [BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Max, BinaryOp::Min];
pub(super) const COMPARISONS: [BinaryOp; 3] =
    [BinaryOp::Equal, BinaryOp::Less, BinaryOp::LessOrEqual];
pub(super) const REDUCTIONS: [ReduceOp; 4] =
    [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min, ReduceOp::Product];

const SIZES: [usize; 10] = [1, 1, 2, 2, 3, 4, 5, 6, 8, 17];
const MOST_ELEMENTS: usize = 3000;

/// A `float32` value, and whether every backend has it exactly.
#[derive(Clone, Copy)]
struct Known {
    value: Value,
    exact: bool,
}

/// What a step does to a `float32` value, and whether it keeps it exact.
type Step = (fn(&mut Generator, Known) -> Built, bool);

const STEPS: [Step; 24] = [
    (Generator::reshape, true),
    (Generator::reshape, true),
    (Generator::transpose, true),
    (Generator::broadcast, true),
    (Generator::slice, true),
    (Generator::pad, true),
    (Generator::concat, true),
    (Generator::gather, true),
    (Generator::dynamic, true),
    (Generator::discontinuous, true),
    (Generator::other_type, true),
    (Generator::scatter, false),
    (Generator::unary, false),
    (Generator::binary, false),
    (Generator::binary, false),
    (Generator::reduce, false),
    (Generator::matmul, false),
    (Generator::conv, false),
    (Generator::whole, false),
    (Generator::attention, false),
    (Generator::positions, false),
    (Generator::counted_loop, false),
    (Generator::scalar, false),
    (Generator::empty, false),
];

/// The graph for `seed`. Its first input has at least two rows, on axis 0.
pub fn random_case(seed: u64) -> Case {
    generate(seed).expect("the generator builds only what the shape rules allow")
}

fn generate(seed: u64) -> Result<Case, GraphError> {
    let mut g = Generator { d: CaseBuilder::new(seed), pool: Vec::new(), extras: Vec::new() };
    let mut shape = vec![g.d.rng.usize(2..=7)];
    (0..g.below(4)).for_each(|_| shape.push(g.pick(&SIZES)));
    g.pool.push(Known { value: g.d.input(&shape)?, exact: true });
    for _ in 0..=g.below(7) {
        let back = if g.below(4) == 0 { g.below(g.pool.len()) } else { 0 };
        let (x, (step, keeps_exact)) = (g.pool[g.pool.len() - 1 - back], g.pick(&STEPS));
        let value = step(&mut g, x)?;
        let info = g.d.b.graph().info(value);
        if info.elements() <= MOST_ELEMENTS && (1..=5).contains(&info.rank()) && info.elements() > 0
        {
            g.pool.push(Known { value, exact: x.exact && keeps_exact });
        }
    }
    let mut outputs = vec![g.pool[g.pool.len() - 1].value];
    (0..g.below(3)).for_each(|_| outputs.push(g.pick(&g.pool.clone()).value));
    outputs.extend(g.extras);
    g.d.finish(format!("seed {seed}"), &outputs)
}

struct Generator {
    d: CaseBuilder,
    pool: Vec<Known>,
    /// Scalars and empty tensors that are outputs too.
    extras: Vec<Value>,
}

impl Generator {
    fn below(&mut self, bound: usize) -> usize {
        self.d.rng.usize(..bound)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn shape(&self, x: Known) -> Vec<usize> {
        self.d.b.graph().shape(x.value).to_vec()
    }

    /// Any axis, but seldom the first, so that many graphs keep their rows apart.
    fn axis(&mut self, x: Known) -> usize {
        let rank = self.shape(x).len();
        self.below(rank).max(self.below(rank))
    }

    fn push(&mut self, op: Op, operands: &[Value]) -> Built {
        self.d.b.push(op, operands)
    }

    /// `tensor` as an input, a weight or a constant.
    fn place(&mut self, tensor: Tensor) -> Built {
        match self.below(5) {
            0 | 1 => self.d.given(tensor),
            2 | 3 => self.d.stored(tensor),
            _ => self.d.b.constant(tensor),
        }
    }

    /// New exact data, which may be stored with its axes reversed, or be work on other data.
    fn fresh(&mut self, shape: &[usize]) -> Built {
        match self.below(6) {
            0 => {
                let stored = self.fresh(&shape.iter().rev().copied().collect::<Vec<_>>())?;
                self.push(Op::Transpose((0..shape.len()).rev().collect()), &[stored])
            }
            1 => self.fresh(shape).and_then(|x| self.d.b.with_scalar(BinaryOp::Min, x, 1.5)),
            _ => self.d.data(DType::F32, shape).and_then(|tensor| self.place(tensor)),
        }
    }

    /// New exact data of `shape` that repeats along some axes.
    fn repeated(&mut self, shape: &[usize]) -> Built {
        let small: Vec<_> =
            shape.iter().map(|&len| if self.d.rng.bool() { len } else { 1 }).collect();
        self.fresh(&small).and_then(|x| self.d.b.broadcast(x, shape))
    }

    /// Positions in an axis of `len` elements, some counted from its end.
    fn indices(&mut self, shape: &[usize], len: usize) -> Built {
        let (info, len) =
            (TensorInfo::new(self.pick(&[DType::I32, DType::I64]), shape)?, len as i128);
        let tensor = Tensor::from_fn(info, |_| Scalar::Int(self.d.rng.i128(-len..len)))?;
        self.place(tensor)
    }

    /// Keeps the sum of `terms` terms about as large as each.
    fn tamed(&mut self, sum: Value, terms: usize) -> Built {
        self.d.b.with_scalar(BinaryOp::Mul, sum, 1.0 / (terms as f64).sqrt().max(2.0))
    }

    fn reshape(&mut self, x: Known) -> Built {
        let (mut shape, axis) = (self.shape(x), self.below(self.shape(x).len()));
        let len = shape[axis];
        if axis + 1 < shape.len() && self.d.rng.bool() {
            let merged = len * shape[axis + 1];
            shape.splice(axis..axis + 2, [merged]);
        } else {
            let factor =
                self.pick(&(1..=len).filter(|&factor| len % factor == 0).collect::<Vec<_>>());
            shape.splice(axis..=axis, [factor, len / factor]);
        }
        self.d.b.reshape(x.value, &shape)
    }

    fn transpose(&mut self, x: Known) -> Built {
        let mut order: Vec<_> = (0..self.shape(x).len()).collect();
        self.d.rng.shuffle(&mut order);
        self.push(Op::Transpose(order), &[x.value])
    }

    fn broadcast(&mut self, x: Known) -> Built {
        let (mut shape, axis) = (self.shape(x), self.below(self.shape(x).len() + 1));
        shape.insert(axis, 1);
        let x = self.d.b.reshape(x.value, &shape)?;
        shape[axis] = self.pick(&SIZES);
        self.d.b.broadcast(x, &shape)
    }

    fn slice(&mut self, x: Known) -> Built {
        let axis = self.axis(x);
        let (len, step) = (self.shape(x)[axis], self.pick(&[1isize, 1, 2, -1, -2]));
        let start = self.below(len);
        let room = (if step > 0 { len - start } else { start + 1 }).div_ceil(step.unsigned_abs());
        let range = SliceAxis { start, step, len: 1 + self.below(room) };
        self.d.b.slice_axis(x.value, axis, range)
    }

    fn padding(&mut self) -> Padding {
        Padding { before: self.below(3), between: self.below(4) / 3, after: self.below(3) }
    }

    fn pad(&mut self, x: Known) -> Built {
        let (axis, mut paddings) = (self.axis(x), vec![Padding::default(); self.shape(x).len()]);
        paddings[axis] = self.padding();
        let fill = self.fresh(&[])?;
        self.push(Op::Pad(paddings), &[x.value, fill])
    }

    fn concat(&mut self, x: Known) -> Built {
        let (axis, mut shape) = (self.axis(x), self.shape(x));
        shape[axis] = self.below(3);
        let other = self.repeated(&shape)?;
        self.push(Op::Concat { axis }, &[x.value, other, x.value])
    }

    /// An axis of `x`, and indices from there on: for that axis alone, or for it and all before it.
    fn addressing(&mut self, x: Known) -> Result<(usize, Vec<Value>), GraphError> {
        let (shape, axis, count) = (self.shape(x), self.axis(x), 1 + self.below(3));
        if self.d.rng.bool() {
            return Ok((axis, vec![self.indices(&[count], shape[axis])?]));
        }
        let picks = [&shape[..axis], &[count]].concat();
        let mut indices = (0..axis)
            .map(|i| self.d.b.iota(DType::I64, &picks, i))
            .collect::<Result<Vec<_>, _>>()?;
        indices.push(self.indices(&picks, shape[axis])?);
        Ok((0, indices))
    }

    fn gather(&mut self, x: Known) -> Built {
        let (axis, indices) = self.addressing(x)?;
        self.push(Op::Gather { axis }, &[&[x.value], &indices[..]].concat())
    }

    fn scatter(&mut self, x: Known) -> Built {
        let (axis, indices) = self.addressing(x)?;
        let picked = self.push(Op::Gather { axis }, &[&[x.value], &indices[..]].concat())?;
        let updates = self.d.b.unary(UnaryOp::Cos, picked)?;
        let combine = self.pick(&[None, Some(ReduceOp::Sum), Some(ReduceOp::Max)]);
        self.push(Op::Scatter { axis, combine }, &[&[x.value, updates], &indices[..]].concat())
    }

    fn dynamic(&mut self, x: Known) -> Built {
        let axis = self.axis(x);
        let whole = self.shape(x)[axis];
        let len = 1 + self.below(whole);
        let starts = [(); 2].map(|()| Tensor::new([], vec![self.below(whole - len + 1) as i64]));
        let [from, to] = starts.map(|start| self.place(start?));
        let part = self.push(Op::DynamicSlice { axis, len }, &[x.value, from?])?;
        self.push(Op::DynamicUpdate { axis }, &[x.value, part, to?])
    }

    fn discontinuous(&mut self, x: Known) -> Built {
        let shape = self.shape(x);
        let exact = if x.exact { x.value } else { self.fresh(&shape)? };
        let (other, rounding, comparison) =
            (self.repeated(&shape)?, self.pick(&ROUNDINGS), self.pick(&COMPARISONS));
        let mut condition = self.d.b.binary(comparison, exact, other)?;
        match self.below(5) {
            0 => return self.d.b.unary(rounding, exact),
            1 => {
                let (axis, descending) = (self.axis(x), self.d.rng.bool());
                let order = self.push(Op::Sort { axis, descending }, &[exact])?;
                let order = self.d.b.with_scalar(BinaryOp::Rem, order, 3.0)?;
                return self.d.b.cast(order, DType::F32);
            }
            2 => condition = self.d.b.unary(UnaryOp::Not, condition)?,
            _ => {
                let (logic, truth) = (
                    self.pick(&[BinaryOp::And, BinaryOp::Or, BinaryOp::Xor]),
                    self.d.b.cast(other, DType::Bool)?,
                );
                condition = self.d.b.binary(logic, condition, truth)?;
            }
        }
        self.push(Op::Select, &[condition, x.value, other])
    }

    /// Works in another element type, and comes back.
    fn other_type(&mut self, x: Known) -> Built {
        let (dtype, shape) = (self.pick(DType::ALL), self.shape(x));
        let own = if x.exact { x.value } else { self.fresh(&shape)? };
        let (own, other) =
            (self.d.b.cast(own, dtype)?, self.d.data(dtype, &shape).and_then(|t| self.place(t))?);
        let op = self.pick(if dtype == DType::Bool {
            &[BinaryOp::Max, BinaryOp::Xor]
        } else {
            &[BinaryOp::Add, BinaryOp::Min]
        });
        let value = self.d.b.binary(op, own, other)?;
        let value = self.transpose(Known { value, exact: true })?;
        self.d.b.cast(value, DType::F32)
    }

    fn unary(&mut self, x: Known) -> Built {
        if self.below(3) > 0 {
            let op = self.pick(&SMOOTH);
            return self.d.b.unary(op, x.value);
        }
        let wave = self.d.b.unary(UnaryOp::Sin, x.value)?;
        let positive = self.d.b.with_scalar(BinaryOp::Add, wave, 1.5)?;
        match self.pick(&[Some(UnaryOp::Exp), Some(UnaryOp::Log), Some(UnaryOp::Sqrt), None, None])
        {
            Some(op) => self.d.b.unary(op, positive),
            None if self.d.rng.bool() => self.d.b.binary(BinaryOp::Div, x.value, positive),
            None => {
                let exponent = self.pick(&[0.5, 1.0, 2.0, 3.0]);
                self.d.b.with_scalar(BinaryOp::Pow, positive, exponent)
            }
        }
    }

    fn binary(&mut self, x: Known) -> Built {
        let (shape, op, earlier) =
            (self.shape(x), self.pick(&ARITHMETIC), self.pick(&self.pool.clone()));
        let reusable = self.shape(earlier) == shape && op != BinaryOp::Mul;
        let other = if reusable { earlier.value } else { self.repeated(&shape)? };
        let mut operands = [x.value, other];
        self.d.rng.shuffle(&mut operands);
        self.push(Op::Binary(op), &operands)
    }

    fn window(&mut self, len: usize) -> Window {
        let (padding, dilation) = (self.padding(), 1 + self.below(2));
        let size = 1 + self.below(3).min((len + padding.before + padding.after - 1) / dilation);
        Window { size, stride: 1 + self.below(2), dilation, padding }
    }

    fn reduce(&mut self, x: Known) -> Built {
        let (op, shape, axis) = (self.pick(&REDUCTIONS), self.shape(x), self.axis(x));
        let small =
            if op == ReduceOp::Product { self.d.b.unary(UnaryOp::Cos, x.value)? } else { x.value };
        let mut axes = vec![axis, self.axis(x)];
        axes.sort_unstable();
        axes.dedup();
        let terms = axes.iter().map(|&axis| shape[axis]).product();
        let reduced = match self.below(4) {
            0 => {
                let reverse = self.d.rng.bool();
                self.push(Op::Scan { op, axis, reverse }, &[small])?
            }
            1 => {
                let mut windows = vec![Window::of_size(1); shape.len()];
                axes.iter().for_each(|&axis| windows[axis] = self.window(shape[axis]));
                // A window that is all padding gives an infinity.
                let pooled = self.push(Op::WindowReduce { op, windows }, &[small])?;
                self.d.b.unary(UnaryOp::Tanh, pooled)?
            }
            _ => self.d.b.reduce(op, small, &axes)?,
        };
        self.tamed(reduced, terms)
    }

    fn matmul(&mut self, x: Known) -> Built {
        let (shape, size) = (self.shape(x), self.pick(&SIZES));
        let [batch @ .., rows, depth] = &shape[..] else { return self.broadcast(x) };
        let (operands, terms) = match self.below(4) {
            0 => ([self.repeated(&[batch, &[size, *rows]].concat())?, x.value], *rows),
            1 => ([x.value, self.repeated(&[batch, &[*depth, size]].concat())?], *depth),
            _ => ([x.value, self.fresh(&[*depth, size])?], *depth),
        };
        let product = self.push(Op::MatMul, &operands)?;
        self.tamed(product, terms)
    }

    fn conv(&mut self, x: Known) -> Built {
        let [_, channels, spatial @ ..] = &self.shape(x)[..] else { return self.broadcast(x) };
        let groups = self.pick(&[1, 1, *channels, 2 - channels % 2]);
        let windows: Vec<_> = spatial.iter().map(|&len| self.window(len)).collect();
        let mut filters = vec![groups * (1 + self.below(3)), channels / groups];
        filters.extend(windows.iter().map(|window| window.size));
        let w = self.fresh(&filters)?;
        let y = self.push(Op::Conv { windows, groups }, &[x.value, w])?;
        self.tamed(y, filters[1..].iter().product())
    }

    fn whole(&mut self, x: Known) -> Built {
        let (axis, flag) = (self.axis(x), self.d.rng.bool());
        match self.d.rng.bool() {
            true => self.push(Op::Softmax { axis, log: flag }, &[x.value]),
            false => {
                self.push(Op::Normalize { axis, epsilon: Real(0.25), centered: flag }, &[x.value])
            }
        }
    }

    fn attention(&mut self, x: Known) -> Built {
        let shape = self.shape(x);
        let [batch @ .., queries, depth] = &shape[..] else { return self.broadcast(x) };
        let (keys, width) = (self.pick(&SIZES), self.pick(&SIZES));
        let mut operands = vec![x.value];
        for matrix in &[[keys, *depth], [keys, width], [*queries, keys]][..2 + self.below(2)] {
            operands.push(self.repeated(&[batch, matrix].concat())?);
        }
        self.push(
            Op::Attention { scale: Real(0.5 / (*depth as f64).sqrt()), guarded: false },
            &operands,
        )
    }

    /// Adds something that depends on each element's position.
    fn positions(&mut self, x: Known) -> Built {
        let (info, axis) =
            (self.d.b.graph().info(x.value).clone(), self.below(self.shape(x).len()));
        let term =
            match self.pick(&[None, None, Some(Distribution::Uniform), Some(Distribution::Normal)])
            {
                Some(distribution) => self.d.b.random(distribution, &info, 7)?,
                None => self
                    .d
                    .b
                    .iota(DType::F32, info.shape(), axis)
                    .and_then(|at| self.d.b.unary(UnaryOp::Sin, at))?,
            };
        self.d.b.binary(BinaryOp::Add, x.value, term)
    }

    /// Works on a tensor without axes, and adds it.
    fn scalar(&mut self, x: Known) -> Built {
        let (shape, op) = (self.shape(x), self.pick(&ARITHMETIC));
        let source = if self.d.rng.bool() { x.value } else { self.fresh(&shape)? };
        let corner = shape.iter().map(|&len| SliceAxis::range(self.below(len), 1)).collect();
        let one = self.push(Op::Slice(corner), &[source])?;
        let (one, other) = (self.d.b.reshape(one, &[])?, self.fresh(&[])?);
        let one = match self.below(4) {
            0 => one,
            1 => self.push(Op::Reduce { op: ReduceOp::Sum, axes: Vec::new() }, &[one])?,
            _ => self.d.b.binary(op, one, other)?,
        };
        self.extras.extend(self.d.rng.bool().then_some(one));
        self.d.b.binary(BinaryOp::Add, x.value, one)
    }

    /// Works on none of an axis, and adds the sum of that.
    fn empty(&mut self, x: Known) -> Built {
        let (axis, mut shape) = (self.axis(x), self.shape(x));
        let none = self.d.b.slice_axis(x.value, axis, SliceAxis::range(0, 0))?;
        shape[axis] = 0;
        let none = match self.below(3) {
            0 => self.whole(Known { value: none, ..x })?,
            1 => self.unary(Known { value: none, ..x })?,
            _ => self.repeated(&shape).and_then(|y| self.d.b.binary(BinaryOp::Add, none, y))?,
        };
        self.extras.extend(self.d.rng.bool().then_some(none));
        let zeros = self.push(Op::Reduce { op: ReduceOp::Sum, axes: vec![axis] }, &[none])?;
        self.d.b.binary(BinaryOp::Add, x.value, zeros)
    }

    fn counted_loop(&mut self, x: Known) -> Built {
        let info = self.d.b.graph().info(x.value).clone();
        let mut body = Builder::new();
        let trip = body.input("trip", TensorInfo::scalar(DType::I64))?;
        let [a, b, fixed] = ["a", "b", "fixed"].map(|name| body.input(name, info.clone()));
        let (trip, sum) = (body.cast(trip, DType::F32)?, body.binary(BinaryOp::Add, a?, fixed?)?);
        let next =
            body.binary(BinaryOp::Sub, sum, trip).and_then(|x| body.unary(UnaryOp::Tanh, x))?;
        body.output("a", b?).and_then(|()| body.output("b", next))?;
        let (op, other) = (
            Op::Loop { trips: self.below(4), body: Arc::new(body.finish()) },
            self.fresh(info.shape())?,
        );
        let first = self.push(op, &[x.value, other, x.value])?;
        let results: Vec<_> = self.d.b.graph().producer(first).results().collect();
        Ok(self.pick(&results))
    }
}
