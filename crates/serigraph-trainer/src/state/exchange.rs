//! What the replicas send each other.

use serigraph_device::AlignedBytes;
use serigraph_graph::ReduceOp;
use serigraph_options::ReplicaGrouping;
use serigraph_runtime::Error;

use super::agenda::{Message, Piece, share, sharers};
use super::store::Store;
use super::sweep::Sums;
use super::{DType, State, first_own};

/// Holds one member's part of a message, and those of all.
#[derive(Default)]
pub(super) struct Envelopes(AlignedBytes, AlignedBytes);

impl Envelopes {
    pub(super) fn get(&mut self, bytes: usize, members: usize) -> Result<[&mut [u8]; 2], Error> {
        Ok([self.0.get(bytes)?, self.1.get(bytes * members)?])
    }
}

/// Calls `visit` with each piece of `message`, and its place in one member's `bytes`.
fn for_each_piece(
    message: &Message,
    mut bytes: &mut [u8],
    mut visit: impl FnMut(Piece, &mut [u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    message.pieces.iter().try_for_each(|&piece| {
        let place = bytes.split_off_mut(..piece.len * message.dtype.size());
        visit(piece, place.expect("a message has room for its pieces"))
    })
}

fn copy_in(store: &mut Store, start: usize, bytes: &[u8]) -> Result<(), Error> {
    let dtype = store.coding.dtype;
    store.window(start).take(bytes.len() / dtype.size()).write(dtype, bytes, None)
}

impl State {
    /// Leaves the sum over all replicas in the part of each accumulator that this one updates from.
    pub(super) fn reduce_gradients(&mut self) -> Result<(), Error> {
        let Self { variables, accumulators, agenda, link, envelopes, .. } = self;
        let envelopes = super::own(envelopes);
        let mut sums =
            Vec::from_iter(accumulators.iter_mut().map(|sum| &mut super::own(sum).store));
        let own = |piece: Piece| {
            super::first_own_sum(&variables[piece.variable], link.replica()) + piece.start
        };
        for message @ &Message { group, dtype, .. } in &agenda.scatters {
            let [part, all] = envelopes.get(message.bytes(), group.size)?;
            for (member, bytes) in all.chunks_mut(part.len()).enumerate() {
                for_each_piece(message, bytes, |Piece { variable, start, .. }, bytes| {
                    sums[variable].copy_out(member * share(&variables[variable]) + start, bytes)
                })?;
            }
            link.reduce_scatter(group, ReduceOp::Sum, dtype, all, part)?;
            for_each_piece(message, part, |piece, bytes| {
                copy_in(sums[piece.variable], own(piece), bytes)
            })?;
        }
        for message @ &Message { group, dtype, .. } in &agenda.reductions {
            if let [piece] = message.pieces[..]
                && let Some(bytes) = sums[piece.variable]
                    .window(own(piece))
                    .take(piece.len)
                    .in_place_mut(dtype, piece.len)
            {
                link.all_reduce(group, ReduceOp::Sum, dtype, bytes)?;
                continue;
            }
            let [part, _] = envelopes.get(message.bytes(), 0)?;
            for_each_piece(message, part, |piece, bytes| {
                sums[piece.variable].copy_out(own(piece), bytes)
            })?;
            link.all_reduce(group, ReduceOp::Sum, dtype, part)?;
            for_each_piece(message, part, |piece, bytes| {
                copy_in(sums[piece.variable], own(piece), bytes)
            })?;
        }
        Ok(())
    }

    /// Turns each variable's sums over this replica's share into those over all of it.
    pub(super) fn complete(&self, mut sums: Vec<Sums>) -> Result<Vec<Sums>, Error> {
        if !self.agenda.shares_norms {
            return Ok(sums);
        }
        let (replica, replicas) = (self.link.replica(), self.link.replicas());
        let everyone = ReplicaGrouping::all(replicas);
        for (variable, sums) in self.variables.iter().zip(&mut sums) {
            // Of those that have the same share, the first speaks.
            let alike = sharers(variable).map_or(everyone, |group| group.across(replicas));
            if alike.position(replica) > 0 {
                *sums = Sums::default();
            }
        }
        let bytes = bytemuck::cast_slice_mut(&mut sums);
        self.link.all_reduce(everyone, ReduceOp::Sum, DType::F64, bytes)?;
        Ok(sums)
    }

    /// Fetches the shares of the weights that other replicas updated.
    pub(super) fn gather_weights(&mut self) -> Result<(), Error> {
        let Self { variables, weights, agenda, link, envelopes, .. } = self;
        for message @ &Message { group, .. } in &agenda.gathers {
            let [part, all] = super::own(envelopes).get(message.bytes(), group.size)?;
            for_each_piece(message, part, |Piece { variable, start, .. }, bytes| {
                let first = first_own(&variables[variable], link.replica());
                weights[variable].copy_out(first + start, bytes)
            })?;
            link.all_gather(group, part, all)?;
            let members = all.chunks_mut(part.len()).enumerate();
            for (member, bytes) in members.filter(|&(at, _)| at != group.position(link.replica())) {
                for_each_piece(message, bytes, |Piece { variable, start, .. }, bytes| {
                    let first = member * share(&variables[variable]);
                    copy_in(&mut weights[variable], first + start, bytes)
                })?;
            }
        }
        Ok(())
    }
}
