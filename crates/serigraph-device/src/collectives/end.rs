//! The three collectives, as rounds in which each member hands a message to each other member.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serigraph_core::DType;
use serigraph_graph::ReduceOp;
use serigraph_options::ReplicaGrouping;

use super::call::Call;
use super::fold::fold;
use super::hub::Hub;
use super::{COLLECTIVE_BYTES, CollectiveError, Collectives};

/// The size of the largest element, so that a message ends between two of any type.
const GRAIN: usize = 8;

pub(super) struct End {
    hub: Arc<Hub>,
    replica: usize,
    /// One for each member of the group, kept between calls for their memory.
    messages: Mutex<Vec<Vec<u8>>>,
}

/// One call under way.
struct Rounds<'a> {
    end: &'a End,
    call: Call,
    messages: MutexGuard<'a, Vec<Vec<u8>>>,
    first: bool,
}

impl End {
    pub(super) fn new(hub: Arc<Hub>, replica: usize) -> Self {
        Self { hub, replica, messages: Mutex::default() }
    }

    /// Gives none where the replica is alone in its group.
    fn begin(
        &self,
        call: Call,
        split: Option<(usize, usize)>,
    ) -> Result<Option<Rounds<'_>>, CollectiveError> {
        call.check(self.replicas(), split).inspect_err(|_| self.abandon())?;
        if call.group.size == 1 {
            return Ok(None);
        }
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        if messages.len() != call.group.size {
            *messages = vec![Vec::new(); call.group.size];
        }
        Ok(Some(Rounds { end: self, call, messages, first: true }))
    }
}

impl Rounds<'_> {
    /// The most bytes in a message. Half of the memory is left for what a network receives.
    fn parcel_bytes(&self) -> usize {
        (COLLECTIVE_BYTES / 2 / self.call.group.size / GRAIN).max(1) * GRAIN
    }

    /// Hands each member `len` bytes that start with `bytes(its position)`, and returns theirs.
    fn trade<'b>(
        &mut self,
        len: usize,
        bytes: impl Fn(usize) -> &'b [u8],
    ) -> Result<&[Vec<u8>], CollectiveError> {
        for (position, message) in self.messages.iter_mut().enumerate() {
            message.clear();
            message.reserve_exact(len);
            message.extend_from_slice(bytes(position));
            message.resize(len, 0);
        }
        let first = std::mem::take(&mut self.first);
        self.end.hub.meet(self.end.replica, self.call, first, &mut self.messages)?;
        Ok(&self.messages)
    }
}

/// Cuts `0..len` into pieces of `most`. Nothing is one empty piece, so that empty calls meet too.
fn pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(most).map(move |start| start..len.min(start + most))
}

impl Collectives for End {
    fn replica(&self) -> usize {
        self.replica
    }

    fn replicas(&self) -> usize {
        self.hub.replicas()
    }

    fn all_reduce(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &mut [u8],
    ) -> Result<(), CollectiveError> {
        let call =
            Call { name: "all-reduce", group, reduction: Some((op, dtype)), bytes: data.len() };
        let Some(mut rounds) = self.begin(call, None)? else { return Ok(()) };
        for piece in pieces(data.len(), rounds.parcel_bytes() * group.size) {
            // Each member reduces one share of the piece, and hands it round.
            let piece = &mut data[piece];
            let (total, len) = (piece.len(), piece.len().div_ceil(group.size * GRAIN) * GRAIN);
            let share =
                |position: usize| total.min(position * len)..total.min((position + 1) * len);
            let own = share(group.position(self.replica));
            let theirs = rounds.trade(len, |position| &piece[share(position)])?;
            fold(op, dtype, theirs, &mut piece[own.clone()]);
            let reduced = rounds.trade(len, |_| &piece[own.clone()])?;
            for (position, bytes) in reduced.iter().enumerate() {
                piece[share(position)].copy_from_slice(&bytes[..share(position).len()]);
            }
        }
        Ok(())
    }

    fn reduce_scatter(
        &self,
        group: ReplicaGrouping,
        op: ReduceOp,
        dtype: DType,
        data: &[u8],
        part: &mut [u8],
    ) -> Result<(), CollectiveError> {
        let call =
            Call { name: "reduce-scatter", group, reduction: Some((op, dtype)), bytes: data.len() };
        let len = part.len();
        let Some(mut rounds) = self.begin(call, Some((data.len(), len)))? else {
            part.copy_from_slice(data);
            return Ok(());
        };
        for piece in pieces(len, rounds.parcel_bytes()) {
            let theirs =
                rounds.trade(piece.len(), |position| &data[position * len..][piece.clone()])?;
            fold(op, dtype, theirs, &mut part[piece]);
        }
        Ok(())
    }

    fn all_gather(
        &self,
        group: ReplicaGrouping,
        part: &[u8],
        all: &mut [u8],
    ) -> Result<(), CollectiveError> {
        let call = Call { name: "all-gather", group, reduction: None, bytes: part.len() };
        let Some(mut rounds) = self.begin(call, Some((all.len(), part.len())))? else {
            all.copy_from_slice(part);
            return Ok(());
        };
        for piece in pieces(part.len(), rounds.parcel_bytes()) {
            let theirs = rounds.trade(piece.len(), |_| &part[piece.clone()])?;
            for (position, bytes) in theirs.iter().enumerate() {
                all[position * part.len()..][piece.clone()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    fn abandon(&self) {
        self.hub.abandon();
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.hub.leave();
    }
}
