//! Makes a graph for many rows of a graph for one, so that each row is a batch of its own.

use std::collections::{HashMap, HashSet};

use serigraph_core::{DType, Scalar, TensorId, TensorInfo};
use serigraph_graph::{
    BinaryOp, Builder, Graph, GraphError, Node, Op, Padding, SliceAxis, Value, Window,
};

use crate::copy::{Copies, copy_node};

/// Why a graph cannot be run row by row.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum LiftError {
    #[error("output `{0}` has no axis that holds the rows")]
    NoRows(TensorId),
    #[error("`{node}` ({operation}) cannot be given operands of each row's own")]
    Unsupported { node: String, operation: String },
    #[error(transparent)]
    Graph(#[from] GraphError),
}

type Built = Result<Value, GraphError>;

/// A graph with the inputs and outputs of `whole`, which has `rows` rows, that gives each row what
/// `single` gives it. `single` is the same model for one row, without loops.
///
/// Every value that depends on the rows gets a leading axis for them, which nothing mixes.
pub fn lift_rows(single: &Graph, whole: &Graph, rows: usize) -> Result<Graph, LiftError> {
    let (b, copies, lifted) = (Builder::new(), Copies::new(), HashSet::new());
    let mut lift = Lift { single, rows, b, copies, lifted };
    for ((name, old), (_, given)) in single.inputs().iter().zip(whole.inputs()) {
        lift.b.set_origin(single.producer(*old).origin().clone());
        let mut new = lift.b.input(name.clone(), whole.info(*given).clone())?;
        if let Some(axis) = lift.row_axis(*old, whole.info(*given)) {
            let mut shape = single.shape(*old).to_vec();
            shape.insert(axis, rows);
            new = lift.b.reshape(new, &shape).and_then(|new| lift.moved(new, axis, 0))?;
            lift.lifted.insert(*old);
        }
        lift.copies.insert(*old, new);
    }
    let draws =
        HashMap::<_, _>::from_iter(whole.nodes().iter().filter_map(|node| match *node.op() {
            Op::Random { seed, .. } => Some((seed, whole.shape(node.result()))),
            _ => None,
        }));
    for node in single.nodes().iter().filter(|node| !matches!(node.op(), Op::Input { .. })) {
        if let &Op::Random { seed, .. } = node.op()
            && draws.get(&seed).is_some_and(|&shape| shape != single.shape(node.result()))
        {
            lift.b.set_origin(node.origin().clone());
            let new = lift.draws(node)?;
            lift.copies.insert(node.result(), new);
            lift.lifted.insert(node.result());
            continue;
        }
        if !node.inputs().iter().any(|input| lift.lifted.contains(input)) {
            copy_node(&mut lift.b, node, node.origin().placement, &mut lift.copies)?;
            continue;
        }
        lift.b.set_origin(node.origin().clone());
        let new = lift.node(node)?;
        lift.copies.insert(node.result(), new);
        lift.lifted.insert(node.result());
    }
    for (output, wanted) in single.outputs().iter().zip(whole.outputs()) {
        let (old, wanted) = (output.value, whole.info(wanted.value));
        lift.b.set_origin(single.producer(old).origin().clone());
        let new = match lift.row_axis(old, wanted) {
            Some(axis) => {
                let new = lift.spread(old).and_then(|new| lift.moved(new, 0, axis))?;
                lift.b.reshape(new, wanted.shape())?
            }
            None if !lift.lifted.contains(&old) && single.info(old) == wanted => lift.copies[&old],
            None => return Err(LiftError::NoRows(output.name.clone())),
        };
        lift.b.copy_output(output, new)?;
    }
    Ok(lift.b.finish())
}

struct Lift<'g> {
    single: &'g Graph,
    rows: usize,
    b: Builder,
    copies: Copies,
    /// The values whose copies have the leading axis.
    lifted: HashSet<Value>,
}

fn behind<T: Clone>(first: T, rest: &[T]) -> Vec<T> {
    [&[first], rest].concat()
}

impl Lift<'_> {
    /// The one axis on which `whole` is as long as `old` is for all the rows together.
    fn row_axis(&self, old: Value, whole: &TensorInfo) -> Option<usize> {
        let mut shape = self.single.shape(old).to_vec();
        let axis = shape.iter().zip(whole.shape()).position(|(one, all)| one != all)?;
        shape[axis] = shape[axis].checked_mul(self.rows)?;
        (shape == whole.shape()).then_some(axis)
    }

    fn moved(&mut self, x: Value, from: usize, to: usize) -> Built {
        let mut order = Vec::from_iter((0..self.b.graph().info(x).rank()).filter(|&a| a != from));
        order.insert(to, from);
        if from == to { Ok(x) } else { self.b.push(Op::Transpose(order), &[x]) }
    }

    /// `old` with the leading axis, which repeats it if all rows share it.
    fn spread(&mut self, old: Value) -> Built {
        let (new, shape) = (self.copies[&old], behind(self.rows, self.single.shape(old)));
        let node = self.b.graph().producer(new);
        match node.op() {
            _ if self.lifted.contains(&old) => Ok(new),
            &Op::Iota { ref info, axis } => self.b.iota(info.dtype(), &shape, axis + 1),
            Op::Broadcast(_) => self.b.broadcast(node.inputs()[0], &shape),
            _ => self.b.broadcast(new, &shape),
        }
    }

    fn all_spread(&mut self, old: &[Value]) -> Result<Vec<Value>, GraphError> {
        old.iter().map(|&old| self.spread(old)).collect()
    }

    fn node(&mut self, node: &Node) -> Result<Value, LiftError> {
        let (x, rows) = (node.inputs(), self.rows);
        let next = |axes: &[usize]| Vec::from_iter(axes.iter().map(|axis| axis + 1));
        let mut op = node.op().clone();
        // The operands from this one on must be the same for all rows.
        let mut shared = x.len();
        match &mut op {
            Op::Reshape(shape) | Op::Broadcast(shape) => shape.insert(0, rows),
            Op::Transpose(order) => *order = behind(0, &next(order)),
            Op::Reduce { axes, .. } => *axes = next(axes),
            Op::Slice(axes) => axes.insert(0, SliceAxis::range(0, rows)),
            Op::WindowReduce { windows, .. } | Op::MaxPoolGradient { windows } => {
                windows.insert(0, Window::of_size(1))
            }
            Op::Scan { axis, .. }
            | Op::Sort { axis, .. }
            | Op::Softmax { axis, .. }
            | Op::Normalize { axis, .. }
            | Op::Concat { axis } => *axis += 1,
            Op::DynamicSlice { axis, .. } | Op::DynamicUpdate { axis } => {
                (*axis, shared) = (*axis + 1, x.len() - 1);
            }
            Op::Pad(paddings) => (*paddings, shared) = (behind(Padding::default(), paddings), 1),
            Op::MatMul | Op::QuantizedMatMul(_) if self.single.info(x[1]).rank() == 2 => {
                return Ok(self.product(node)?);
            }
            Op::BlockMatMul(_) => shared = 1,
            Op::Conv { .. } | Op::QuantizedConv { .. }
                if !x[1..].iter().any(|x| self.lifted.contains(x)) =>
            {
                return Ok(self.conv(node)?);
            }
            &mut Op::Gather { axis } => return Ok(self.gather(x, axis)?),
            &mut Op::Scatter { axis, .. } => return Ok(self.indexed(node.op(), x, 2, axis)?),
            Op::MatMul
            | Op::BitCast(_)
            | Op::QuantizedMatMul(_)
            | Op::Attention { .. }
            | Op::MaskedAttention { .. }
            | Op::Fourier { .. }
            | Op::AttentionGradient { .. } => {}
            op if op.is_elementwise() => {}
            _ => shared = 0,
        }
        if x[shared..].iter().any(|x| self.lifted.contains(x)) {
            let (node, operation) = (node.origin().name.to_string(), op.label());
            return Err(LiftError::Unsupported { node, operation });
        }
        let mut operands = self.all_spread(&x[..shared])?;
        operands.extend(x[shared..].iter().map(|x| self.copies[x]));
        Ok(self.b.push(op, &operands)?)
    }

    /// Draws that grow with the rows. Each row's counters follow those of the row before.
    fn draws(&mut self, node: &Node) -> Built {
        let (counter, each) = (self.spread(node.inputs()[0])?, self.single.info(node.result()));
        let row = self.b.iota(DType::I64, &behind(self.rows, each.shape()), 0)?;
        let each = self.b.scalar(DType::I64, Scalar::Int(each.elements() as i128))?;
        let first = self.b.binary(BinaryOp::Mul, row, each)?;
        let counter = self.b.binary(BinaryOp::Add, counter, first)?;
        self.b.push(node.op().clone(), &[counter])
    }

    /// A product with a matrix, which stays one matrix if all rows share it.
    ///
    /// The operands alternate between the left and the right, since zero points follow them.
    fn product(&mut self, node: &Node) -> Built {
        let (x, left) = (node.inputs(), self.single.shape(node.inputs()[0]));
        let is_shared = !x[1..].iter().step_by(2).any(|right| self.lifted.contains(right));
        let batch = behind(self.rows, &left[..left.len() - 2]);
        let ones = behind(self.rows, &vec![1; left.len() - 2]);
        let mut operands = Vec::new();
        for (position, &old) in x.iter().enumerate() {
            operands.push(match position % 2 {
                0 => self.spread(old)?,
                _ if is_shared => self.copies[&old],
                _ => {
                    let (own, matrix) = (self.spread(old)?, self.single.shape(old));
                    let own = self.b.reshape(own, &[&ones, matrix].concat())?;
                    self.b.broadcast(own, &[&batch, matrix].concat())?
                }
            });
        }
        self.b.push(node.op().clone(), &operands)
    }

    /// The rows join the convolution's own batch.
    fn conv(&mut self, node: &Node) -> Built {
        let mut operands = Vec::from_iter(node.inputs().iter().map(|x| self.copies[x]));
        let mut merged = self.single.shape(node.inputs()[0]).to_vec();
        merged[0] *= self.rows;
        operands[0] = self.b.reshape(operands[0], &merged)?;
        let y = self.b.push(node.op().clone(), &operands)?;
        self.b.reshape(y, &behind(self.rows, self.single.shape(node.result())))
    }

    fn gather(&mut self, x: &[Value], axis: usize) -> Built {
        let data = self.copies[&x[0]];
        if !self.lifted.contains(&x[0]) {
            let indices = self.all_spread(&x[1..])?;
            let picked = self.b.push(Op::Gather { axis }, &behind(data, &indices))?;
            return self.moved(picked, axis, 0);
        }
        if x[1..].iter().any(|index| self.lifted.contains(index)) {
            return self.indexed(&Op::Gather { axis }, x, 1, axis);
        }
        self.b
            .push(Op::Gather { axis: axis + 1 }, &Vec::from_iter(x.iter().map(|x| self.copies[x])))
    }

    /// A gather or scatter whose indices follow `data` operands. A first index picks each row's own.
    fn indexed(&mut self, op: &Op, x: &[Value], data: usize, axis: usize) -> Built {
        let mut operands = self.all_spread(x)?;
        for operand in &mut operands[..data] {
            *operand = self.moved(*operand, 0, axis)?;
        }
        let picks = behind(self.rows, self.single.shape(x[data]));
        operands.insert(data, self.b.iota(DType::I64, &picks, 0)?);
        let result = self.b.push(op.clone(), &operands)?;
        self.moved(result, axis, 0)
    }
}
