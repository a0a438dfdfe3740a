//! Adds up an anchor over the batches of a run, in their order, so that its bits are always the same.

use std::sync::Mutex;

use serigraph_core::{DType, Scalar, Tensor, TensorInfo};
use serigraph_device::threads::lock;

use crate::Error;
use crate::flow::sum_info;

/// The running sum of an anchor. Floats are kept in 64 bits, and rounded once.
pub(crate) struct Total {
    dtype: DType,
    sums: Mutex<Tensor>,
}

impl Total {
    pub(crate) fn new(info: &TensorInfo) -> Result<Self, Error> {
        Ok(Self { dtype: info.dtype(), sums: Mutex::new(Tensor::zeros(sum_info(info)?)?) })
    }

    /// Adds the elements that lie from byte `at` of the anchor on.
    pub(crate) fn add(&self, at: usize, piece: &[u8]) {
        let (mut sums, size) = (lock(&self.sums), self.dtype.size());
        let running = sums.dtype();
        let sums = &mut sums.bytes_mut()[at / size * running.size()..];
        if self.dtype == DType::F32 {
            let terms = piece.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
            let sums: &mut [f64] = bytemuck::cast_slice_mut(sums);
            return sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += f64::from(term));
        }
        for i in 0..piece.len() / size {
            let sum = match (Scalar::read(running, sums, i), Scalar::read(self.dtype, piece, i)) {
                (Scalar::Int(sum), Scalar::Int(term)) => Scalar::Int(sum + term),
                (sum, term) => Scalar::Float(sum.to_f64() + term.to_f64()),
            };
            sum.write(running, sums, i);
        }
    }

    /// Gives `take` the sum, in the anchor's own type.
    pub(crate) fn finish<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T {
        let mut sums = lock(&self.sums);
        let (running, count) = (sums.dtype(), sums.info().elements());
        let bytes = sums.bytes_mut();
        (0..count).for_each(|i| Scalar::read(running, bytes, i).write(self.dtype, bytes, i));
        take(&bytes[..count * self.dtype.size()])
    }
}
