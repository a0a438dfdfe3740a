//! Packs filters that change from run to run, reading them in the order that they lie in.

use serde::{Deserialize, Serialize};
use serigraph_device::lowering::{Dim, Walk};

use super::transpose::{SQUARE_SIDE, put, transposed};
use crate::kernels::Scheduler;
use crate::kernels::matmul::panels::PanelShape;
use crate::kernels::scheduler::Shared;

/// Makes what [`Conv::filters`](super::Conv::filters) holds.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PackFilters {
    pub(crate) start: usize,
    pub(crate) groups: Dim,
    /// Those of one group.
    pub(crate) filters: Dim,
    pub(crate) channels: Dim,
    pub(crate) taps: Walk,
    pub(crate) shape: PanelShape,
}

fn moved(start: usize, dim: Dim, steps: usize) -> usize {
    start.wrapping_add_signed(steps as isize * dim.stride)
}

impl PackFilters {
    pub(crate) fn run(&self, scheduler: &mut Scheduler<'_>, source: &[u8], result: &mut [u8]) {
        let (source, shape): (&[f32], _) = (bytemuck::cast_slice(source), self.shape);
        let panels = self.groups.len * shape.count();
        let tasks = scheduler.tasks_for(result.len() / size_of::<f32>()).min(panels);
        let result = Shared::new(bytemuck::cast_slice_mut::<_, f32>(result));
        let whole = Walk::new(&[&[self.channels], self.taps.dims()].concat());
        let are_dense = whole.single().is_some_and(|dim| dim.stride == 1);
        scheduler.run(tasks, |task, _| {
            for panel in (task..panels).step_by(tasks) {
                let (group, panel) = (panel / shape.count(), panel % shape.count());
                let ((columns, width), span) = (shape.panel(panel), shape.span(panel..panel + 1));
                let start =
                    moved(moved(self.start, self.groups, group), self.filters, columns.start);
                // SAFETY: panels do not overlap, and each is in one task.
                let packed =
                    unsafe { result.slice(group * shape.words() + span.start, span.len()) };
                match are_dense {
                    true => self.transpose(source, start, columns.len(), width, packed),
                    false => self.gather(source, start, columns.len(), width, packed),
                }
            }
        });
    }

    /// For filters that each lie in one piece, channel after channel.
    fn transpose(
        &self,
        source: &[f32],
        start: usize,
        columns: usize,
        width: usize,
        packed: &mut [f32],
    ) {
        let (depth, taps) = (self.shape.depth, self.taps.len());
        for first in (0..width).step_by(SQUARE_SIDE) {
            let (mut channel, mut tap) = (0, 0);
            for at in (0..depth).step_by(SQUARE_SIDE) {
                let len = SQUARE_SIDE.min(depth - at);
                let filter =
                    |number| &source[moved(start, self.filters, first + number) + at..][..len];
                for line in
                    &transposed(SQUARE_SIDE.min(columns.saturating_sub(first)), filter)[..len]
                {
                    let row = tap * self.channels.len + channel;
                    put(&mut packed[row * width..][first..width], line);
                    (channel, tap) =
                        if tap + 1 < taps { (channel, tap + 1) } else { (channel + 1, 0) };
                }
            }
        }
    }

    /// For any others, such as the transposed ones of an input's gradient.
    fn gather(
        &self,
        source: &[f32],
        start: usize,
        columns: usize,
        width: usize,
        packed: &mut [f32],
    ) {
        for channel in 0..self.channels.len {
            for tap in 0..self.taps.len() {
                let first = self.taps.at(moved(start, self.channels, channel), tap);
                let row = &mut packed[(tap * self.channels.len + channel) * width..][..width];
                let (row, padding) = row.split_at_mut(columns);
                match self.filters.stride {
                    1 => row.copy_from_slice(&source[first..][..columns]),
                    _ => row.iter_mut().enumerate().for_each(|(number, element)| {
                        *element = source[moved(first, self.filters, number)];
                    }),
                }
                if !padding.is_empty() {
                    padding.fill(0.0);
                }
            }
        }
    }
}
