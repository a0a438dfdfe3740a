//! A fused elementwise chain by itself.

use serde::{Deserialize, Serialize};

use super::strip::PIECES;
use super::target::{Block, Target};
use crate::kernels::scheduler::share;
use crate::kernels::{Chain, Scheduler, Simd};

/// The most columns of a block, which are whole strips of any instruction set.
const BLOCK_COLUMNS: usize = 48 * 96;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Map {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// Each fills so many columns, side by side. They differ only in where their operands lie.
    pub(crate) chains: Vec<Chain>,
}

impl Map {
    pub(crate) fn scratch_floats(&self, simd: Simd) -> usize {
        self.chains[0].scratch_floats(simd)
    }

    pub(crate) fn can_overwrite(&self, slot: usize) -> bool {
        matches!(&self.chains[..], [chain] if chain.can_overwrite(slot))
    }

    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, reads: &[&[u8]], result: &mut [u8]) {
        let (simd, width) = (scheduler.simd, self.columns.min(BLOCK_COLUMNS));
        let all_columns = self.columns * self.chains.len();
        let height = (BLOCK_COLUMNS / width / self.chains.len()).next_multiple_of(PIECES);
        let height = if all_columns > BLOCK_COLUMNS / 4 { 1 } else { height };
        let across = self.columns.div_ceil(width);
        let blocks = self.rows.div_ceil(height) * across;
        let tasks = scheduler.tasks_for(self.rows * all_columns).min(blocks);
        let target = Target::new(result, all_columns);
        scheduler.run(tasks, |task, registers| {
            for block in share(blocks, tasks, task) {
                let (row, column) = (block / across * height, block % across * width);
                let rows = row..self.rows.min(row + height);
                let block = Block { rows, columns: column..self.columns.min(column + width) };
                for (number, chain) in self.chains.iter().enumerate() {
                    let target = target.beyond(number * self.columns);
                    // SAFETY: the blocks tile the target, and each is in one task's share.
                    unsafe { chain.run(simd, reads, (&[], 0), registers, block.clone(), &target) };
                }
            }
        });
    }
}
