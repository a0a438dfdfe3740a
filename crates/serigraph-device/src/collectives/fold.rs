//! Reducing the members' bytes, in their order.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use serigraph_core::{DType, Scalar};
use serigraph_graph::ReduceOp;

/// Fills `out` with the reduction of the start of each of `members`, of which there is at least one.
pub(super) fn fold(op: ReduceOp, dtype: DType, members: &[Vec<u8>], out: &mut [u8]) {
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => sum::<f32>(members, out),
        (ReduceOp::Sum, DType::F64) => sum::<f64>(members, out),
        _ => {
            for index in 0..out.len() / dtype.size() {
                let values = members.iter().map(|bytes| Scalar::read(dtype, bytes, index));
                if let Some(total) = values.reduce(|total, value| combine(op, total, value)) {
                    total.write(dtype, out, index);
                }
            }
        }
    }
}

fn sum<T: Pod + std::ops::Add<Output = T>>(members: &[Vec<u8>], out: &mut [u8]) {
    out.copy_from_slice(&members[0][..out.len()]);
    for member in &members[1..] {
        let totals = out.chunks_exact_mut(size_of::<T>());
        for (total, value) in totals.zip(member.chunks_exact(size_of::<T>())) {
            let sum = pod_read_unaligned::<T>(total) + pod_read_unaligned::<T>(value);
            total.copy_from_slice(bytes_of(&sum));
        }
    }
}

fn combine(op: ReduceOp, a: Scalar, b: Scalar) -> Scalar {
    match (op, a, b) {
        (ReduceOp::Sum, Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(a.wrapping_add(b)),
        (ReduceOp::Product, Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(a.wrapping_mul(b)),
        (ReduceOp::Sum, ..) => Scalar::Float(a.to_f64() + b.to_f64()),
        (ReduceOp::Product, ..) => Scalar::Float(a.to_f64() * b.to_f64()),
        _ if b.to_f64().is_nan() => b,
        (ReduceOp::Max, ..) if b > a => b,
        (ReduceOp::Min, ..) if b < a => b,
        _ => a,
    }
}
