//! Tells a 16-bit float that only has to be of that type from one that has to be rounded.
//!
//! A cast rounds. An operator that is worked in `float32` must give its result the declared type
//! too, but a backend that computes in `float32` should carry the digits on. That is spelled as a
//! cast followed by a second to the same type, which the pass `widen` finds, and
//! which to everything else is the plain cast.

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};

use crate::{Builder, Graph, GraphError, Op, Value};

pub(crate) fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// The float of `dtype` that is nearest to `number`.
pub(crate) fn nearest(dtype: DType, number: f64) -> Option<f64> {
    let stored = Tensor::from_fn(TensorInfo::scalar(dtype), |_| Scalar::Float(number)).ok()?;
    stored.scalars().next().map(Scalar::to_f64)
}

impl Builder {
    /// `x` as `dtype`. Unlike a cast, it need not be rounded to 16 bits.
    pub fn converted(&mut self, x: Value, dtype: DType) -> Result<Value, GraphError> {
        let from = self.info(x)?.dtype();
        if from == dtype || !is_narrow(dtype) || !(from == DType::F32 || is_narrow(from)) {
            return self.cast(x, dtype);
        }
        let wide = self.widened(x)?;
        let rounded = self.cast(wide, dtype)?;
        self.push(Op::Cast(dtype), &[rounded])
    }

    /// A scalar of `dtype`, which likewise need not be rounded to 16 bits.
    pub fn literal(&mut self, dtype: DType, number: Scalar) -> Result<Value, GraphError> {
        if !is_narrow(dtype) || nearest(dtype, number.to_f64()) == Some(number.to_f64()) {
            return self.scalar(dtype, number);
        }
        let wide = self.scalar(DType::F32, number)?;
        self.converted(wide, dtype)
    }
}

impl Graph {
    /// The `float32` value that `value` was [converted](Builder::converted) from.
    pub fn unconverted(&self, value: Value) -> Option<Value> {
        let dtype = self.info(value).dtype();
        let operand = |value: Value| {
            let node = self.producer(value);
            (is_narrow(dtype) && node.op == Op::Cast(dtype)).then(|| node.inputs[0])
        };
        operand(operand(value)?).filter(|&wide| self.info(wide).dtype() == DType::F32)
    }
}
