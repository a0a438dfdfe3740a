//! An ensemble of decision trees. Several walks advance together and without branching, so that
//! none waits for its loads or for a wrong guess.

use std::hint::select_unpredictable;
use std::ops::{Add, Mul};

use bytemuck::{Pod, cast_slice};
use serde::{Deserialize, Serialize};
use serigraph_graph::ReduceOp;
use serigraph_graph::forms::outcome::{EQUAL, GREATER, LESS, UNORDERED};

use super::Scheduler;
use super::simd::identity;

const WALKS: usize = 8;

/// The rows that go through a tree while it is in the cache.
const BLOCK_ROWS: usize = 128;

/// Its operands are dense, in the buffers at `slots`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Trees {
    pub(crate) op: ReduceOp,
    pub(crate) is_double: bool,
    pub(crate) features: usize,
    pub(crate) targets: usize,
    pub(crate) depth: usize,
    pub(crate) slots: [usize; 6],
}

trait Float:
    Pod + Send + Sync + PartialOrd + From<f32> + Add<Output = Self> + Mul<Output = Self>
{
}
impl Float for f32 {}
impl Float for f64 {}

#[inline(always)]
fn clamped(index: i32, last: usize) -> usize {
    (index.max(0) as usize).min(last)
}

impl Trees {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        match self.is_double {
            true => self.run_as::<f64>(scheduler, reads, bytemuck::cast_slice_mut(result)),
            false => self.run_as::<f32>(scheduler, reads, bytemuck::cast_slice_mut(result)),
        }
    }

    fn run_as<T: Float>(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [T]) {
        let reads = self.slots.map(|slot| reads[slot]);
        let (x, rows): (&[T], _) = (cast_slice(reads[0]), result.len() / self.targets);
        let work = (rows * reads[3].len()).saturating_mul(self.depth.max(1));
        scheduler.run_chunks(result, rows, work, |rows, result, _| {
            result.fill(identity(self.op).into());
            let x = x[rows.start * self.features..].chunks(BLOCK_ROWS * self.features);
            for (x, result) in x.zip(result.chunks_mut(BLOCK_ROWS * self.targets)) {
                self.block(x, &reads, result);
            }
        });
    }

    fn block<T: Float>(&self, x: &[T], reads: &[&[u8]; 6], result: &mut [T]) {
        let branches: &[[i32; 4]] = cast_slice(reads[1]);
        let (thresholds, votes): (&[T], &[T]) = (cast_slice(reads[2]), cast_slice(reads[5]));
        let (roots, firsts): (&[i32], &[i32]) = (cast_slice(reads[3]), cast_slice(reads[4]));
        let (rows, width) = (result.len() / self.targets, votes.len() / firsts.len());
        assert!(!branches.is_empty() && thresholds.len() == branches.len() && self.features > 0);
        let (mut tree, mut row) = (0, 0);
        while tree < roots.len() {
            let (mut nodes, mut own_rows, mut count) = ([-1; WALKS], [0; WALKS], 0);
            while count < WALKS && tree < roots.len() {
                (nodes[count], own_rows[count], count) = (roots[tree], row, count + 1);
                (tree, row) = if row + 1 == rows { (tree + 1, 0) } else { (tree, row + 1) };
            }
            let features = own_rows.map(|row| &x[row * self.features..][..self.features]);
            for _ in 0..self.depth {
                let mut all = -1;
                for (node, features) in nodes.iter_mut().zip(features) {
                    let at = clamped(*node, branches.len() - 1);
                    let [feature, set, inside, outside] = branches[at];
                    let (x, limit) =
                        (features[clamped(feature, self.features - 1)], thresholds[at]);
                    let found = select_unpredictable(x < limit, LESS, UNORDERED);
                    let found = select_unpredictable(x > limit, GREATER, found);
                    let found = select_unpredictable(x == limit, EQUAL, found);
                    let next = select_unpredictable(found & set != 0, inside, outside);
                    *node = select_unpredictable(*node < 0, *node, next);
                    all &= *node;
                }
                if all < 0 {
                    break;
                }
            }
            for (node, row) in nodes.into_iter().zip(own_rows).take(count) {
                let leaf = clamped(!node, firsts.len() - 1);
                let first = row * self.targets + clamped(firsts[leaf], self.targets - width);
                let pairs =
                    result[first..][..width].iter_mut().zip(&votes[leaf * width..][..width]);
                let is_nan = |x: T| x.partial_cmp(&x).is_none();
                match self.op {
                    ReduceOp::Max => pairs
                        .filter(|(old, new)| **new > **old || is_nan(**new))
                        .for_each(|(old, new)| *old = *new),
                    ReduceOp::Min => pairs
                        .filter(|(old, new)| **new < **old || is_nan(**new))
                        .for_each(|(old, new)| *old = *new),
                    ReduceOp::Product => pairs.for_each(|(old, new)| *old = *old * *new),
                    _ => pairs.for_each(|(old, new)| *old = *old + *new),
                }
            }
        }
    }
}
