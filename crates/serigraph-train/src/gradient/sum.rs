//! Adds up what the readers of a value contribute to its gradient.

use std::collections::BTreeMap;

use serigraph_core::TensorInfo;
use serigraph_graph::{BinaryOp, Builder, Op, Value};

use super::Built;
use super::rules::zeros;

/// One reader's contribution.
#[derive(Clone, Copy)]
pub(super) enum Addend {
    Whole(Value),
    /// Consecutive positions of one axis. The rest is zero.
    Range {
        axis: usize,
        start: usize,
        value: Value,
    },
}

impl Addend {
    pub(super) fn value(self) -> Value {
        let (Self::Whole(value) | Self::Range { value, .. }) = self;
        value
    }
}

/// The addends that have arrived.
#[derive(Clone, Default)]
pub(super) struct Sum {
    whole: Vec<Value>,
    /// By axis, with their starts. They are joined, or each would be padded to the whole.
    ranges: BTreeMap<usize, Vec<(usize, Value)>>,
}

impl Sum {
    pub(super) fn push(&mut self, b: &mut Builder, addend: Addend, at_once: bool) -> Built<()> {
        match (addend, self.whole.last_mut()) {
            (Addend::Whole(value), Some(sum)) if at_once => {
                *sum = b.binary(BinaryOp::Add, *sum, value)?;
            }
            (Addend::Whole(value), _) => self.whole.push(value),
            (Addend::Range { axis, start, value }, _) => {
                self.ranges.entry(axis).or_default().push((start, value));
            }
        }
        Ok(())
    }

    pub(super) fn total(mut self, b: &mut Builder, info: &TensorInfo) -> Built<Option<Value>> {
        for (axis, mut ranges) in self.ranges {
            ranges.sort_unstable();
            while !ranges.is_empty() {
                self.whole.push(join(b, info, axis, &mut ranges)?);
            }
        }
        let Some((&first, rest)) = self.whole.split_first() else { return Ok(None) };
        rest.iter().try_fold(first, |sum, &next| b.binary(BinaryOp::Add, sum, next)).map(Some)
    }
}

/// Concatenates ascending ranges with zeros between them, and leaves those that would overlap.
fn join(
    b: &mut Builder,
    info: &TensorInfo,
    axis: usize,
    ranges: &mut Vec<(usize, Value)>,
) -> Built {
    let (mut parts, mut end, mut shape) = (Vec::new(), 0, info.shape().to_vec());
    let mut gap = |b: &mut Builder, len: usize| {
        shape[axis] = len;
        (len > 0).then(|| zeros(b, info.dtype(), &shape)).transpose()
    };
    for (start, value) in std::mem::take(ranges) {
        if start < end {
            ranges.push((start, value));
            continue;
        }
        parts.extend(gap(b, start - end)?);
        parts.push(value);
        end = start + b.graph().shape(value)[axis];
    }
    parts.extend(gap(b, info.shape()[axis] - end)?);
    b.push(Op::Concat { axis }, &parts)
}
