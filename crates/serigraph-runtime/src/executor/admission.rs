//! Makes runs and compilations wait, in order, until the budget has room for them.
//!
//! What a run leaves behind stays for the next: its lanes' arenas, and the pages of its resident
//! weights. So one joins the others only if all of that, and its own, is sure to fit. If not, it
//! waits until it is alone, and all that was left behind is let go.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use serigraph_device::threads::lock;

use super::claim::{Claim, Held};
use super::idle::Idle;
use crate::Error;
use crate::cancel::Cancel;

/// A run that keeps others waiting makes way for them after this long.
const TIME_SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Start,
    /// A run that made way goes on.
    Resume,
    Compile {
        member: u64,
        bytes: u64,
    },
}

/// A run between its start and its end, even while it makes way.
struct Started {
    member: u64,
    peak: u64,
}

#[derive(Default)]
struct State {
    held: Held,
    /// The lanes at work.
    busy: usize,
    /// What each session holds whatever runs.
    standing: HashMap<u64, u64>,
    started: HashMap<u64, Started>,
    /// What the compilations hold, and how many of them are at work.
    compiling: u64,
    compilers: usize,
    /// Those who wait, by their tickets.
    line: VecDeque<(u64, Purpose)>,
}

impl State {
    fn others(&self, member: u64) -> u64 {
        let others = self.standing.iter().filter(|(id, _)| **id != member);
        others.fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
    }

    /// What is left of `limit` for runs.
    fn room(&self, limit: u64) -> u64 {
        self.standing
            .values()
            .fold(limit, |room, bytes| room.saturating_sub(*bytes))
            .saturating_sub(self.compiling)
    }

    /// Whether a compilation could keep memory that another session's run needs to go on, and so
    /// must wait for the end of that.
    fn is_blocked(&self, purpose: Purpose, limit: u64) -> bool {
        let Purpose::Compile { member, bytes } = purpose else { return false };
        let mut runs = self.started.values().filter(|run| run.member != member);
        runs.any(|run| {
            run.peak.saturating_add(self.others(run.member)).saturating_add(bytes) > limit
        })
    }

    /// The ticket that may go next.
    fn next(&self, limit: u64) -> Option<u64> {
        let &(first, purpose) = self.line.front()?;
        match self.is_blocked(purpose, limit) {
            true => {
                self.line.iter().find(|(_, purpose)| *purpose == Purpose::Resume).map(|it| it.0)
            }
            false => Some(first),
        }
    }
}

pub(super) struct Admission {
    limit: u64,
    idle: Arc<Idle>,
    tickets: AtomicU64,
    waiting: AtomicUsize,
    state: Mutex<State>,
    changed: Condvar,
}

impl Admission {
    pub(super) fn new(limit: u64, idle: Arc<Idle>) -> Self {
        let (tickets, waiting, state, changed) = Default::default();
        Self { limit, idle, tickets, waiting, state, changed }
    }

    pub(super) fn ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// Sets what `member` holds whatever runs, or with `None` forgets it.
    pub(super) fn set_standing(&self, member: u64, bytes: Option<u64>) {
        self.change(|state| match bytes {
            Some(bytes) => _ = state.standing.insert(member, bytes),
            None => _ = state.standing.remove(&member),
        });
    }

    pub(super) fn others(&self, member: u64) -> u64 {
        lock(&self.state).others(member)
    }

    /// Whether a plan of `member` still fits beside the other sessions.
    pub(super) fn fits(&self, member: u64, claim: &Claim) -> bool {
        claim.peak.saturating_add(self.others(member)) <= self.limit
    }

    /// Joins the line, at its front if it `has_memory` already, and returns once it is next and `may_go`.
    fn wait(
        &self,
        purpose: Purpose,
        has_memory: bool,
        cancel: &Cancel,
        mut may_go: impl FnMut(&mut State) -> bool,
    ) -> Result<(), Error> {
        let (ticket, mut state) = (self.ticket(), lock(&self.state));
        let place = if has_memory { 0 } else { state.line.len() };
        state.line.insert(place, (ticket, purpose));
        self.waiting.fetch_add(1, Relaxed);
        let outcome = loop {
            if state.next(self.limit) == Some(ticket) && may_go(&mut state) {
                drop(state);
                break Ok(());
            }
            match cancel.wait(&self.changed, state) {
                Ok(again) => state = again,
                Err(error) => break Err(error),
            }
        };
        self.waiting.fetch_sub(1, Relaxed);
        self.change(|state| state.line.retain(|waiter| waiter.0 != ticket));
        outcome
    }

    fn let_go(&self, state: &mut State) {
        state.held.release();
        self.idle.clear();
    }

    fn admit(&self, claim: &Arc<Claim>, state: &mut State) -> bool {
        let (lanes, room) = (state.busy + claim.lanes, state.room(self.limit));
        let is_alone = state.busy == 0 && state.compilers == 0;
        let admitted = state.held.admit(claim, lanes, room, is_alone)
            || state.busy == 0 && {
                self.let_go(state);
                state.held.admit(claim, lanes, room, is_alone)
            };
        state.busy = if admitted { lanes } else { state.busy };
        admitted
    }

    pub(super) fn start(
        &self,
        member: u64,
        claim: &Arc<Claim>,
        cancel: &Cancel,
    ) -> Result<RunPermit<'_>, Error> {
        let ticket = self.ticket();
        self.wait(Purpose::Start, false, cancel, |state| {
            let admitted = self.admit(claim, state);
            state
                .started
                .extend(admitted.then_some((ticket, Started { member, peak: claim.peak })));
            admitted
        })?;
        Ok(RunPermit { admission: self, ticket, claim: claim.clone(), since: Some(Instant::now()) })
    }

    pub(super) fn compile(
        &self,
        member: u64,
        bytes: u64,
        cancel: &Cancel,
    ) -> Result<CompilePermit<'_>, Error> {
        self.change(|state| state.compilers += 1);
        let permit = CompilePermit { admission: self, member, bytes: AtomicU64::new(0) };
        permit.raise(bytes.max(1), cancel).and(Ok(permit))
    }
}

/// A run's place, which dropping gives back.
pub(super) struct RunPermit<'a> {
    admission: &'a Admission,
    ticket: u64,
    claim: Arc<Claim>,
    /// When it was last admitted, unless it is making way.
    since: Option<Instant>,
}

impl RunPermit<'_> {
    pub(super) fn should_make_way(&self) -> bool {
        let Admission { waiting, state, limit, .. } = self.admission;
        waiting.load(Relaxed) > 0
            && self.since.is_some_and(|since| since.elapsed() > TIME_SLICE)
            && lock(state).next(*limit).is_some()
    }

    /// Lets those who wait go first. The run must hold no lane.
    pub(super) fn make_way(&mut self, cancel: &Cancel) -> Result<(), Error> {
        let Self { admission, claim, since, .. } = self;
        *since = None;
        admission.change(|state| state.busy -= claim.lanes);
        admission.wait(Purpose::Resume, false, cancel, |state| admission.admit(claim, state))?;
        *since = Some(Instant::now());
        Ok(())
    }
}

impl Drop for RunPermit<'_> {
    fn drop(&mut self) {
        self.admission.change(|state| {
            state.busy -= self.since.map_or(0, |_| self.claim.lanes);
            state.started.remove(&self.ticket);
        });
    }
}

/// A compilation's part of the budget, which dropping gives back.
pub(super) struct CompilePermit<'a> {
    admission: &'a Admission,
    member: u64,
    bytes: AtomicU64,
}

impl CompilePermit<'_> {
    /// Waits until it has `bytes`, or else all that there is.
    pub(super) fn raise(&self, bytes: u64, cancel: &Cancel) -> Result<(), Error> {
        let (admission, own) = (self.admission, self.bytes.load(Relaxed));
        let bytes = bytes.min(admission.limit);
        if bytes <= own {
            return Ok(());
        }
        admission.change(|state| state.compilers -= 1);
        let purpose = Purpose::Compile { member: self.member, bytes };
        let waited = admission.wait(purpose, own > 0, cancel, |state| {
            let fits = |state: &State| {
                state.held.bytes.saturating_add(bytes - own) <= state.room(admission.limit)
            };
            if !fits(state) && state.busy == 0 {
                admission.let_go(state);
            }
            let may_go = fits(state) || state.busy == 0 && state.compilers == 0;
            if may_go {
                (state.compiling, state.compilers) =
                    (state.compiling + (bytes - own), state.compilers + 1);
                self.bytes.store(bytes, Relaxed);
            }
            may_go
        });
        waited.inspect_err(|_| admission.change(|state| state.compilers += 1))
    }

    /// Takes what is free, up to `bytes` in all, and tells how much it then has.
    pub(super) fn take_up_to(&self, bytes: u64) -> u64 {
        let (mut state, own) = (lock(&self.admission.state), self.bytes.load(Relaxed));
        let free = state.room(self.admission.limit).saturating_sub(state.held.bytes);
        let more = bytes.saturating_sub(own).min(free);
        state.compiling += more;
        self.bytes.store(own + more, Relaxed);
        bytes.min(own + more)
    }
}

impl Drop for CompilePermit<'_> {
    fn drop(&mut self) {
        self.admission.change(|state| {
            (state.compiling, state.compilers) =
                (state.compiling - self.bytes.load(Relaxed), state.compilers - 1);
        });
    }
}
