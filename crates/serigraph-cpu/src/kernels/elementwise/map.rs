//! A fused elementwise chain by itself.

use serde::{Deserialize, Serialize};

use super::strip::PIECES;
use super::target::{Block, Target};
use crate::kernels::scheduler::share;
use crate::kernels::{Chain, Scheduler};

/// The most columns of a block, which are whole strips of any instruction set.
const BLOCK_COLUMNS: usize = 48 * 96;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Map {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) chain: Chain,
}

impl Map {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, width) = (scheduler.simd, self.columns.min(BLOCK_COLUMNS));
        let height = (BLOCK_COLUMNS / width).next_multiple_of(PIECES);
        let height = if self.columns > BLOCK_COLUMNS / 4 { 1 } else { height };
        let across = self.columns.div_ceil(width);
        let blocks = self.rows.div_ceil(height) * across;
        let tasks = scheduler.tasks_for(self.rows * self.columns).min(blocks);
        let target = Target::new(result, self.columns);
        scheduler.run(tasks, |task, registers| {
            for block in share(blocks, tasks, task) {
                let (row, column) = (block / across * height, block % across * width);
                let rows = row..self.rows.min(row + height);
                let block = Block { rows, columns: column..self.columns.min(column + width) };
                // SAFETY: the blocks tile the target, and each is in one task's share.
                unsafe { self.chain.run(simd, reads, (&[], 0), registers, block, &target) };
            }
        });
    }
}
