//! Where a micro-batch's rows lie in a tensor.

use std::ops::Range;

use serigraph_core::{TensorId, TensorInfo};
use serigraph_graph::index::around;
use serigraph_sharding::ShardingPlan;

/// Where a shard lies in its tensor: the same range of bytes in each of `runs` equal runs.
pub struct Cut {
    pub(crate) runs: usize,
    run_bytes: usize,
    pub(crate) bytes: Range<usize>,
}

impl Cut {
    /// The `positions` on `axis` of a tensor of type `whole`, unless that is empty.
    pub fn new(whole: &TensorInfo, axis: usize, positions: Range<usize>) -> Option<Self> {
        let [runs, len, inner] = (whole.elements() > 0).then(|| around(whole.shape(), axis))?;
        let size = inner * whole.dtype().size();
        Some(Self {
            runs,
            run_bytes: len * size,
            bytes: positions.start * size..positions.end * size,
        })
    }

    /// `None` if the plan leaves the tensor whole, or the tensor is empty.
    pub(crate) fn of(plan: &ShardingPlan, name: &TensorId, shard: usize) -> Option<Self> {
        let info = plan.info(name.as_str())?;
        Self::new(info.whole(), info.axis()?, info.shard_range(shard)?)
    }

    pub fn whole(bytes: usize) -> Self {
        Self { runs: 1, run_bytes: bytes, bytes: 0..bytes }
    }

    /// The same shard, of a batch that starts at byte `start`.
    pub(crate) fn after(self, start: usize) -> Self {
        Self { bytes: start + self.bytes.start..start + self.bytes.end, ..self }
    }

    /// Each piece of the shard: its offset in the tensor, and its range in a dense copy.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let len = self.bytes.len();
        let piece =
            move |run| (run * self.run_bytes + self.bytes.start, run * len..(run + 1) * len);
        (0..self.runs).map(piece)
    }
}
