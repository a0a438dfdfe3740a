//! What a replica asks for, in a form that can be compared with what the others ask for.

use std::fmt;

use serigraph_core::DType;
use serigraph_graph::ReduceOp;
use serigraph_options::ReplicaGrouping;

use super::CollectiveError;

/// The length of a call's description, as it goes to other processes.
const DESCRIPTION_BYTES: usize = 160;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) name: &'static str,
    pub(super) group: ReplicaGrouping,
    pub(super) reduction: Option<(ReduceOp, DType)>,
    /// The length of each member's contribution.
    pub(super) bytes: usize,
}

impl Call {
    /// Checks the call of one of `replicas` replicas. `split` is the length of a whole and of one
    /// member's part of it, where the call has both.
    pub(super) fn check(
        &self,
        replicas: usize,
        split: Option<(usize, usize)>,
    ) -> Result<(), CollectiveError> {
        let ReplicaGrouping { stride, size, .. } = self.group;
        let element = self.reduction.map_or(1, |(_, dtype)| dtype.size());
        let (whole, part) = split.unwrap_or((0, self.bytes));
        let reason = if !stride.checked_mul(size).is_some_and(|span| replicas.is_multiple_of(span))
        {
            format!("{replicas} replicas do not divide into such groups")
        } else if split.is_some() && part.checked_mul(size) != Some(whole) {
            format!("{size} parts of {part} bytes do not make {whole}")
        } else if !part.is_multiple_of(element) {
            format!("{part} bytes are not a whole number of elements")
        } else {
            return Ok(());
        };
        Err(CollectiveError::Invalid { call: self.to_string(), reason })
    }

    pub(super) fn description(&self) -> Vec<u8> {
        let mut bytes = self.to_string().into_bytes();
        bytes.resize(DESCRIPTION_BYTES, b' ');
        bytes
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, group, reduction, bytes } = self;
        f.write_str(name)?;
        if let Some((op, dtype)) = reduction {
            write!(f, " ({op:?}, {dtype})")?;
        }
        write!(f, " of {bytes} bytes in groups of {} with stride {}", group.size, group.stride)
    }
}
