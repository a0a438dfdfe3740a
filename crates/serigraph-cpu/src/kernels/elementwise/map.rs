//! A fused elementwise chain by itself.

use serde::{Deserialize, Serialize};

use super::chain::{Block, Target, register_floats};
use crate::kernels::scheduler::share;
use crate::kernels::{Chain, Scheduler};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Map {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) chain: Chain,
}

impl Map {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let simd = scheduler.simd;
        let width = simd.padded(self.columns).min(register_floats(simd));
        let height = register_floats(simd) / width;
        let across = self.columns.div_ceil(width);
        let blocks = self.rows.div_ceil(height) * across;
        let tasks = scheduler.tasks_for(self.rows * self.columns).min(blocks);
        let target = Target::new(result, self.columns);
        scheduler.run(tasks, |task, registers| {
            for block in share(blocks, tasks, task) {
                let (row, column) = (block / across * height, block % across * width);
                let rows = row..self.rows.min(row + height);
                let columns = column..self.columns.min(column + width);
                // SAFETY: the blocks tile the target, and each is in one task's share.
                unsafe { self.chain.run(simd, reads, registers, Block { rows, columns }, &target) };
            }
        });
    }
}
