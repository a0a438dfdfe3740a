//! Runs a product whose packed weight is off chip, reading a piece of it for each task.

use std::io;
use std::ops::Range;

use serigraph_graph::SharedBytes;

use crate::kernels::Scheduler;

impl Scheduler<'_> {
    /// For each task, reads the 32-bit words `span(task)` of `weight` into the start of its
    /// thread's scratch, and calls `run(task, piece, scratch)` with the rest of that scratch.
    pub(crate) fn run_in_pieces(
        &mut self,
        weight: &SharedBytes,
        tasks: usize,
        span: impl Fn(usize) -> Range<usize> + Sync,
        run: impl Fn(usize, &[f32], &mut [f32]) + Sync,
    ) -> io::Result<()> {
        self.try_run(tasks, |task, scratch| {
            let span = span(task);
            let (piece, scratch) = scratch.split_at_mut(span.len());
            weight.read_at(span.start * size_of::<f32>(), bytemuck::cast_slice_mut(piece))?;
            run(task, piece, scratch);
            Ok(())
        })
    }
}
