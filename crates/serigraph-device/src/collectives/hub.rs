//! Where a process's replicas meet. The last to arrive delivers everybody's messages.

use std::mem::{swap, take};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use serigraph_options::ReplicaGrouping;

use super::call::Call;
use super::{CollectiveError, Message, Network};

pub(super) struct Hub {
    local: Range<usize>,
    replicas: usize,
    network: Option<Arc<dyn Network>>,
    round: Mutex<Round>,
    changed: Condvar,
}

struct Round {
    /// How many rounds have been delivered.
    number: u64,
    /// The local replicas that have arrived, and what they called.
    calls: Vec<(usize, Call)>,
    /// Each local replica's messages, by the position of the member that they go to or came from.
    messages: Vec<Vec<Vec<u8>>>,
    /// Whether an end has been dropped, so that no further round can be complete.
    deserted: bool,
    failure: Option<CollectiveError>,
}

impl Hub {
    pub(super) fn new(
        local: Range<usize>,
        replicas: usize,
        network: Option<Arc<dyn Network>>,
    ) -> Self {
        let messages = vec![Vec::new(); local.len()];
        let round =
            Round { number: 0, calls: Vec::new(), messages, deserted: false, failure: None };
        Self { local, replicas, network, round: Mutex::new(round), changed: Condvar::new() }
    }

    pub(super) fn local(&self) -> Range<usize> {
        self.local.clone()
    }

    pub(super) fn replicas(&self) -> usize {
        self.replicas
    }

    fn lock(&self) -> MutexGuard<'_, Round> {
        self.round.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the message for each member of `replica`'s group with that member's message for it.
    /// The `first` round of a call also compares it with the other processes' calls.
    pub(super) fn meet(
        &self,
        replica: usize,
        call: Call,
        first: bool,
        messages: &mut Vec<Vec<u8>>,
    ) -> Result<(), CollectiveError> {
        let mut round = self.lock();
        if let Some(failure) = &round.failure {
            return Err(failure.clone());
        }
        let (seat, number) = (replica - self.local.start, round.number);
        round.messages[seat] = take(messages);
        round.calls.push((replica, call));
        if round.calls.len() == self.local.len() {
            let delivered = self.compare(&mut round.calls, first);
            match delivered.and_then(|()| self.deliver(call.group, &mut round.messages)) {
                Ok(()) => round.number += 1,
                Err(failure) => round.failure = Some(failure),
            }
            round.calls.clear();
            self.changed.notify_all();
        }
        let pending = |round: &mut Round| {
            round.number == number && round.failure.is_none() && !round.deserted
        };
        round = self.changed.wait_while(round, pending).unwrap_or_else(PoisonError::into_inner);
        if round.number == number {
            let failure = round.failure.get_or_insert(CollectiveError::Abandoned).clone();
            self.network.iter().for_each(|network| network.abandon());
            return Err(failure);
        }
        *messages = take(&mut round.messages[seat]);
        Ok(())
    }

    fn compare(&self, calls: &mut [(usize, Call)], first: bool) -> Result<(), CollectiveError> {
        calls.sort_unstable_by_key(|(replica, _)| *replica);
        let (other, ours) = calls[0];
        let mismatch = |replica, call| {
            Err(CollectiveError::Mismatch { replica, call, other, other_call: ours.to_string() })
        };
        if let Some((replica, call)) = calls.iter().find(|(_, call)| *call != ours) {
            return mismatch(*replica, call.to_string());
        }
        let Some(network) = self.network.as_ref().filter(|_| first) else { return Ok(()) };
        let description = ours.description();
        let mut theirs = vec![description.clone(); network.processes()];
        let others = theirs.iter_mut().enumerate().filter(|(at, _)| *at != network.process());
        let mut messages: Vec<_> =
            others.map(|(process, bytes)| Message { process, bytes }).collect();
        network.trade(&mut messages)?;
        match theirs.iter().position(|theirs| *theirs != description) {
            Some(process) => {
                let call = String::from_utf8_lossy(&theirs[process]).trim_end().to_owned();
                mismatch(process * self.local.len(), call)
            }
            None => Ok(()),
        }
    }

    fn deliver(
        &self,
        group: ReplicaGrouping,
        messages: &mut [Vec<Vec<u8>>],
    ) -> Result<(), CollectiveError> {
        for (seat, replica) in self.local().enumerate() {
            let own = group.position(replica);
            for position in own + 1..group.size {
                let member = group.member(replica, position);
                if self.local.contains(&member) {
                    let (before, after) = messages.split_at_mut(member - self.local.start);
                    swap(&mut before[seat][position], &mut after[0][own]);
                }
            }
        }
        let Some(network) = &self.network else { return Ok(()) };
        let mut remote = Vec::new();
        for (replica, messages) in self.local().zip(messages) {
            for (position, bytes) in messages.iter_mut().enumerate() {
                let member = group.member(replica, position);
                if !self.local.contains(&member) {
                    let pair = (replica.min(member), replica.max(member));
                    remote.push((pair, Message { process: member / self.local.len(), bytes }));
                }
            }
        }
        // Both processes list the pairs between them in this order.
        remote.sort_unstable_by_key(|(pair, _)| *pair);
        network.trade(&mut remote.into_iter().map(|(_, message)| message).collect::<Vec<_>>())
    }

    pub(super) fn abandon(&self) {
        // First, since a replica that waits for the network holds the lock.
        self.network.iter().for_each(|network| network.abandon());
        self.lock().failure.get_or_insert(CollectiveError::Abandoned);
        self.changed.notify_all();
    }

    pub(super) fn leave(&self) {
        self.lock().deserted = true;
        self.changed.notify_all();
    }
}
