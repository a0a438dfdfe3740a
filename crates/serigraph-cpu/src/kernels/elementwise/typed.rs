//! Fused elementwise work on types that a chain's `float32` cannot hold.
//!
//! Each primitive is one [loop](super::loops) over a block that sits in the first-level cache.

use serde::{Deserialize, Serialize};
use serigraph_core::{DType, Scalar};
use serigraph_graph::Op;

use super::loops;
use crate::kernels::scheduler::{Shared, share};
use crate::kernels::{Failure, Scheduler};
use crate::strided::Strided;

const BLOCK: usize = 1024;

/// Its values are the loads and then the results of the steps, of which the last is its own.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TypedMap {
    pub(crate) loads: Vec<(Strided, DType)>,
    pub(crate) steps: Vec<TypedStep>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TypedStep {
    pub(crate) op: Op,
    /// The numbers of some earlier values. The last is repeated to make three.
    pub(crate) operands: [usize; 3],
    /// That of the result.
    pub(crate) dtype: DType,
}

impl TypedMap {
    pub(crate) fn elements(&self) -> usize {
        self.loads[0].0.walk.len()
    }

    fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.loads.iter().map(|load| load.1).chain(self.steps.iter().map(|step| step.dtype))
    }

    fn block(&self) -> usize {
        BLOCK.min(self.elements().next_multiple_of(64))
    }

    pub(crate) fn scratch_floats(&self) -> usize {
        self.dtypes().map(|dtype| self.block() * dtype.size()).sum::<usize>() / size_of::<f32>()
    }

    /// About how many simple loops it takes.
    pub(crate) fn weight(&self) -> usize {
        use serigraph_graph::BinaryOp::{Div, Pow, Rem};
        let weight = |step: &TypedStep| match step.op {
            Op::Binary(Div | Pow | Rem) | Op::Random { .. } | Op::Checked(_) => 8,
            Op::Unary(_) if step.dtype.is_float() => 8,
            _ => 1,
        };
        self.steps.iter().map(weight).sum()
    }

    pub(crate) fn run(
        &self,
        scheduler: &mut Scheduler<'_>,
        reads: &[&[u8]],
        result: &mut [u8],
    ) -> Result<(), Failure> {
        let (simd, elements, block) = (scheduler.simd, self.elements(), self.block());
        let (blocks, size) = (elements.div_ceil(block), result.len() / elements);
        let tasks = scheduler.tasks_for(elements.saturating_mul(self.weight()) / 2).min(blocks);
        let result = Shared::new(result);
        scheduler.try_run(tasks, |task, scratch| {
            for (done, number) in share(blocks, tasks, task).enumerate() {
                let first = number * block;
                let (own, mut free) =
                    (first..elements.min(first + block), bytemuck::cast_slice_mut(scratch));
                let mut room = |dtype: DType| -> &mut [u8] {
                    let room = free.split_off_mut(..block * dtype.size());
                    &mut room.expect("scratch as declared")[..own.len() * dtype.size()]
                };
                let mut values = smallvec::SmallVec::<[(&[u8], DType); 16]>::new();
                for (load, dtype) in &self.loads {
                    let room = room(*dtype);
                    // A repeated number is still there from the first block.
                    let bytes = match load.walk.single() {
                        Some(dim) if dim.stride == 0 && done > 0 => room,
                        _ => load.read(reads, dtype.size(), own.clone(), room),
                    };
                    values.push((bytes, *dtype));
                }
                for (number, TypedStep { op, operands, dtype }) in (1..).zip(&self.steps) {
                    let out = match number == self.steps.len() {
                        // SAFETY: each block is in one task's share.
                        true => unsafe { result.slice(first * size, own.len() * size) },
                        false => room(*dtype),
                    };
                    let of = values[operands[usize::from(*op == Op::Select)]].1;
                    loops::apply(simd, op, of, operands.map(|at| values[at].0), out)?;
                    values.push((out, *dtype));
                }
            }
            Ok(())
        })
    }
}

/// The numbers from 0 on, in some type.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Iota(pub(crate) DType);

impl Iota {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, result: &mut [u8]) {
        let (dtype, len) = (self.0, result.len() / self.0.size());
        scheduler.run_chunks(result, len, len, |positions, out, _| match dtype {
            DType::I64 => {
                let pairs = out.as_chunks_mut().0.iter_mut().zip(positions);
                pairs.for_each(|(out, at)| *out = (at as i64).to_ne_bytes());
            }
            _ => {
                for (at, position) in positions.enumerate() {
                    let number = match dtype.is_float() {
                        true => Scalar::Float(position as f64),
                        false => Scalar::Int(position as i128),
                    };
                    number.write(dtype, out, at);
                }
            }
        });
    }
}
