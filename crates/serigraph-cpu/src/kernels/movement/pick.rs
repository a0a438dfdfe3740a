//! A gather on one axis, whose indices are known when compiling.

use serde::{Deserialize, Serialize};

use crate::kernels::Scheduler;

/// Source and result are dense. Each is `blocks` blocks of runs, and a run is `run` floats.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Pick {
    pub(crate) start: usize,
    pub(crate) blocks: usize,
    /// The runs in a block of the source.
    pub(crate) len: usize,
    pub(crate) run: usize,
    /// Those that make a block of the result.
    pub(crate) picks: Vec<usize>,
}

impl Pick {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let source: &[f32] = &bytemuck::cast_slice(source)[self.start..];
        let (result, count): (&mut [f32], _) = (bytemuck::cast_slice_mut(result), self.picks.len());
        scheduler.run_chunks(result, self.blocks * count, result.len(), |runs, result, _| {
            let (mut block, mut at) = (runs.start / count, runs.start % count);
            for out in result.chunks_exact_mut(self.run) {
                let first = (block * self.len + self.picks[at]) * self.run;
                match out {
                    [only] => *only = source[first],
                    _ => out.copy_from_slice(&source[first..][..self.run]),
                }
                (block, at) = if at + 1 < count { (block, at + 1) } else { (block + 1, 0) };
            }
        });
    }
}
