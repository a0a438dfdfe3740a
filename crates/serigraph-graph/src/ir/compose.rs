//! Short compositions of primitives that importers and transforms share.

use std::sync::Arc;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use smallvec::SmallVec;

use crate::index::strides;
use crate::ir::narrowing::is_narrow;
use crate::ir::{Operands, shape};
use crate::{BinaryOp, Builder, Distribution, GraphError, Op, ReduceOp, SliceAxis, UnaryOp, Value};

type Built = Result<Value, GraphError>;

impl Builder {
    /// Adds a constant.
    pub fn constant(&mut self, tensor: Tensor) -> Built {
        self.push(Op::Constant(Arc::new(tensor)), &[])
    }

    /// Applies `op` to each element.
    pub fn unary(&mut self, op: UnaryOp, x: Value) -> Built {
        self.push(Op::Unary(op), &[x])
    }

    /// Applies `op` to each pair of elements, broadcasting as NumPy does.
    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Built {
        self.elementwise(Op::Binary(op), &[a, b])
    }

    /// Applies `op` to each element of `x` and `scalar`, which is converted to `x`'s type.
    pub fn with_scalar(&mut self, op: BinaryOp, x: Value, scalar: f64) -> Built {
        let scalar = self.scalar(self.info(x)?.dtype(), Scalar::Float(scalar))?;
        self.binary(op, x, scalar)
    }

    /// Repeats `x` to fill `shape`, adding leading axes as NumPy does.
    pub fn broadcast(&mut self, x: Value, shape: &[usize]) -> Built {
        let own = self.info(x)?.shape();
        if own == shape {
            return Ok(x);
        }
        let mut aligned = SmallVec::<[_; 8]>::from_elem(1, shape.len().saturating_sub(own.len()));
        aligned.extend_from_slice(own);
        let x = self.reshape(x, &aligned)?;
        if *aligned == *shape { Ok(x) } else { self.push(Op::Broadcast(shape.to_vec()), &[x]) }
    }

    /// Gives `x` another shape.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Built {
        if self.info(x)?.shape() == shape {
            return Ok(x);
        }
        self.push(Op::Reshape(shape.to_vec()), &[x])
    }

    /// Draws a tensor whose counters are its elements' row-major positions.
    pub fn random(&mut self, distribution: Distribution, info: &TensorInfo, seed: u64) -> Built {
        let first = self.scalar(DType::I64, Scalar::Int(0))?;
        self.random_from(first, distribution, info, seed)
    }

    /// As [`random`](Self::random), with the counters starting at the `int64` scalar `first`.
    pub fn random_from(
        &mut self,
        first: Value,
        distribution: Distribution,
        info: &TensorInfo,
        seed: u64,
    ) -> Built {
        let mut counter = first;
        for (axis, stride) in strides(info.shape()).into_iter().enumerate() {
            let position = self.iota(DType::I64, info.shape(), axis)?;
            let stride = self.scalar(DType::I64, Scalar::Int(stride as i128))?;
            let offset = self.binary(BinaryOp::Mul, position, stride)?;
            counter = self.binary(BinaryOp::Add, counter, offset)?;
        }
        self.push(Op::Random { distribution, dtype: info.dtype(), seed }, &[counter])
    }

    /// Adds a constant of rank 0: `value`, converted to `dtype`.
    pub fn scalar(&mut self, dtype: DType, value: Scalar) -> Built {
        self.constant(Tensor::from_fn(TensorInfo::scalar(dtype), |_| value)?)
    }

    /// Adds a tensor of each element's position along `axis`.
    pub fn iota(&mut self, dtype: DType, shape: &[usize], axis: usize) -> Built {
        let info = TensorInfo::new(dtype, shape).map_err(|error| self.origin().blame(error))?;
        self.push(Op::Iota { info, axis }, &[])
    }

    /// Converts `x` to `dtype`, unless it has that type.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Built {
        if self.info(x)?.dtype() == dtype { Ok(x) } else { self.push(Op::Cast(dtype), &[x]) }
    }

    /// `x` as float32 if it is a 16-bit float, whose sums would overflow or lose digits.
    pub fn widened(&mut self, x: Value) -> Built {
        if is_narrow(self.info(x)?.dtype()) { self.cast(x, DType::F32) } else { Ok(x) }
    }

    /// Converts `x` to the element type of `like`.
    pub fn cast_like(&mut self, x: Value, like: Value) -> Built {
        self.cast(x, self.info(like)?.dtype())
    }

    /// Applies an elementwise primitive, broadcasting as NumPy does.
    pub fn elementwise(&mut self, op: Op, operands: &[Value]) -> Built {
        let shape = |&x: &Value| self.info(x).map(TensorInfo::shape).ok();
        if operands.windows(2).all(|pair| shape(&pair[0]) == shape(&pair[1])) {
            return self.push(op, operands);
        }
        let operands = self.broadcast_for(&op, operands)?;
        self.push(op, &operands)
    }

    fn broadcast_for(&mut self, op: &Op, operands: &[Value]) -> Result<Operands, GraphError> {
        let infos = self.infos(operands)?;
        let Some(shape) = crate::index::broadcast_shapes(infos.iter().map(|info| info.shape()))
        else {
            let fault = shape::refuse(op, &infos, "the shapes do not broadcast together");
            return Err(self.origin().blame(fault));
        };
        drop(infos);
        operands.iter().map(|&x| self.broadcast(x, &shape)).collect()
    }

    /// Broadcasts `operands` to one shape, as NumPy does.
    pub fn broadcast_together(&mut self, operands: &[Value]) -> Result<Vec<Value>, GraphError> {
        self.broadcast_for(&Op::Broadcast(Vec::new()), operands).map(Operands::into_vec)
    }

    /// Takes `range` of one axis, and all of the others.
    pub fn slice_axis(&mut self, x: Value, axis: usize, range: SliceAxis) -> Built {
        let info = self.info(x)?;
        let mut axes: Vec<_> = info.shape().iter().map(|&len| SliceAxis::range(0, len)).collect();
        let Some(chosen) = axes.get_mut(axis) else {
            let fault = shape::refuse(&Op::Slice(axes), &[info], "no such axis");
            return Err(self.origin().blame(fault));
        };
        *chosen = range;
        self.push(Op::Slice(axes), &[x])
    }

    /// Reduces each of the ascending `axes` to size 1.
    pub fn reduce(&mut self, op: ReduceOp, x: Value, axes: &[usize]) -> Built {
        self.push(Op::Reduce { op, axes: axes.to_vec() }, &[x])
    }

    /// The mean of no elements is zero, as in ONNX Runtime.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Built {
        // The sum and the count may not fit the type that the mean does.
        let dtype = self.info(x)?.dtype();
        let narrow_integer = dtype.is_integer() && dtype.size() < 8;
        let wide = if narrow_integer { self.cast(x, DType::I64) } else { self.widened(x) }?;
        let sum = self.reduce(ReduceOp::Sum, wide, axes)?;
        let count: usize = axes.iter().map(|&axis| self.graph().shape(x)[axis]).product();
        let mean = self.with_scalar(BinaryOp::Div, sum, count.max(1) as f64)?;
        self.converted(mean, dtype)
    }

    /// `x` less its mean. What the mean's rounding leaves is taken off too: in a flat line that
    /// is all there is, and a normalisation would magnify it.
    pub fn centered(&mut self, x: Value, axes: &[usize]) -> Built {
        (0..2).try_fold(x, |x, _| {
            let mean = self.mean(x, axes)?;
            self.binary(BinaryOp::Sub, x, mean)
        })
    }

    /// Swaps the last two axes.
    pub fn transpose_matrices(&mut self, x: Value) -> Built {
        let rank = self.info(x)?.rank().max(2);
        let mut order: Vec<usize> = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.push(Op::Transpose(order), &[x])
    }
}
