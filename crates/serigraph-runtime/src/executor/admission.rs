//! Makes runs and compilations wait, in order, until the budget has room for them.
//!
//! What a run leaves behind stays for the next: its lanes' arenas, the pages of its resident weights,
//! and free heap. So one joins the others only if all of that, and its own, is sure to fit. If not, it
//! waits until it is alone, and all that was left behind is let go.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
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
    /// How often its free heap has been given back.
    trims: u64,
    /// The lanes at work.
    busy: usize,
    /// What each session holds whatever runs.
    standing: HashMap<u64, u64>,
    started: HashMap<u64, Started>,
    /// What the compilations and the runs of segments hold, and how many of them are at work.
    compiling: u64,
    compilers: usize,
    /// Whether one waits for more while it holds some. A second must not, or neither could go on.
    is_raising: bool,
    /// Those who wait, by their tickets.
    line: VecDeque<(u64, Purpose)>,
}

impl State {
    fn others(&self, member: u64) -> u64 {
        let others = self.standing.iter().filter(|(id, _)| **id != member);
        others.fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
    }

    /// What is left of `limit` for runs and compilations.
    fn unreserved(&self, limit: u64) -> u64 {
        self.standing.values().fold(limit, |room, bytes| room.saturating_sub(*bytes))
    }

    /// What is left of `limit` for runs.
    fn room(&self, limit: u64) -> u64 {
        self.unreserved(limit).saturating_sub(self.compiling)
    }

    /// The tickets of other sessions' runs that could need, to go on, the memory that a compilation
    /// would keep. It must wait for their ends.
    fn blockers(&self, purpose: Purpose, limit: u64) -> impl Iterator<Item = u64> {
        let blocks = move |run: &Started| match purpose {
            Purpose::Compile { member, bytes } if member != run.member => {
                run.peak.saturating_add(self.others(run.member)).saturating_add(bytes) > limit
            }
            _ => false,
        };
        self.started.iter().filter(move |(_, run)| blocks(run)).map(|(ticket, _)| *ticket)
    }

    fn is_blocked(&self, purpose: Purpose, limit: u64) -> bool {
        self.blockers(purpose, limit).next().is_some()
    }

    /// The ticket that may go next. New work passes a blocked compilation only while a run that
    /// came before it lasts, so that it is not starved in its turn.
    fn next(&self, limit: u64) -> Option<u64> {
        let &(first, purpose) = self.line.front()?;
        let Some(oldest) = self.blockers(purpose, limit).min() else { return Some(first) };
        let is_open = oldest < first && !self.is_raising;
        let passes = |own| own == Purpose::Resume || is_open && !self.is_blocked(own, limit);
        self.line.iter().find(|waiter| passes(waiter.1)).map(|waiter| waiter.0)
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

    /// What is left beside a plan of `member` and the other sessions, if it still fits.
    pub(super) fn slack(&self, member: u64, claim: &Claim) -> Option<u64> {
        self.limit.checked_sub(claim.peak.saturating_add(self.others(member)))
    }

    pub(super) fn unreserved(&self) -> u64 {
        lock(&self.state).unreserved(self.limit)
    }

    /// Joins the line, at its front if it `has_memory` already, and returns once it is next and `may_go`.
    fn wait(
        &self,
        mut state: MutexGuard<'_, State>,
        purpose: Purpose,
        has_memory: bool,
        cancel: &Cancel,
        mut may_go: impl FnMut(&mut State) -> bool,
    ) -> Result<(), Error> {
        let ticket = self.ticket();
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

    /// Counts the heap that a compilation has `freed` while all such takes under half of the `slack`
    /// and fits, and else gives it all back. Pages that stay spare the next compilation their faults.
    pub(super) fn leave_heap(&self, freed: u64, slack: u64) {
        let mut state = lock(&self.state);
        let (earlier, all) = (state.held.freed, state.held.freed.saturating_add(freed));
        if all <= slack / 2 && state.held.bytes.saturating_add(freed) <= state.room(self.limit) {
            return state.held.set_freed(all);
        }
        let trims = state.trims;
        drop(state);
        crate::host::trim_heap();
        self.change(|state| {
            if state.trims == trims {
                state.trims += 1;
                state.held.set_freed(state.held.freed - earlier);
            }
        });
    }

    fn let_go(&self, state: &mut State) {
        state.held.release();
        state.trims += 1;
        self.idle.clear();
    }

    fn admit(&self, claim: &Arc<Claim>, state: &mut State) -> bool {
        let (room, is_alone) = (state.room(self.limit), state.busy == 0 && state.compilers == 0);
        self.admit_in(room, is_alone, claim, state)
    }

    fn admit_in(&self, room: u64, is_alone: bool, claim: &Arc<Claim>, state: &mut State) -> bool {
        let lanes = state.busy + claim.lanes;
        let admitted = state.held.admit(claim, lanes, room, is_alone)
            || state.busy == 0 && (room > 0 || is_alone) && {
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
        self.wait(lock(&self.state), Purpose::Start, false, cancel, |state| {
            let admitted = self.admit(claim, state);
            state
                .started
                .extend(admitted.then_some((ticket, Started { member, peak: claim.peak })));
            admitted
        })?;
        Ok(RunPermit {
            admission: self,
            ticket,
            claim: claim.clone(),
            since: Some(Instant::now()),
            can_make_way: true,
        })
    }

    pub(super) fn compile(
        &self,
        member: u64,
        bytes: u64,
        cancel: &Cancel,
    ) -> Result<CompilePermit<'_>, Error> {
        self.change(|state| state.compilers += 1);
        let permit = CompilePermit { admission: self, member, bytes: 0.into(), wanted: 0.into() };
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
    /// A segment cannot, since its run would keep the tensors that it holds.
    can_make_way: bool,
}

impl RunPermit<'_> {
    pub(super) fn should_make_way(&self) -> bool {
        let Admission { waiting, state, limit, .. } = self.admission;
        self.can_make_way
            && waiting.load(Relaxed) > 0
            && self.since.is_some_and(|since| since.elapsed() > TIME_SLICE)
            && lock(state).next(*limit).is_some()
    }

    /// Lets those who wait go first. The run must hold no lane.
    pub(super) fn make_way(&mut self, cancel: &Cancel) -> Result<(), Error> {
        let Self { admission, claim, since, .. } = self;
        *since = None;
        admission.change(|state| state.busy -= claim.lanes);
        admission.wait(lock(&admission.state), Purpose::Resume, false, cancel, |state| {
            admission.admit(claim, state)
        })?;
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

/// The part of the budget that a compilation or a run of segments has, which dropping gives back.
pub(super) struct CompilePermit<'a> {
    admission: &'a Admission,
    member: u64,
    bytes: AtomicU64,
    /// What it could not be given, or 0.
    wanted: AtomicU64,
}

impl<'a> CompilePermit<'a> {
    /// Admits a segment, whose run holds `held` of this permit's bytes. It does not wait in line,
    /// since those ahead may be waiting for that memory.
    pub(super) fn start(
        &self,
        claim: &Arc<Claim>,
        held: u64,
        cancel: &Cancel,
    ) -> Result<RunPermit<'a>, Error> {
        let admission = self.admission;
        loop {
            let (mut state, own) = (lock(&admission.state), self.bytes.load(Relaxed));
            let room =
                state.unreserved(admission.limit).saturating_sub(state.compiling - own + held);
            if admission.admit_in(
                room,
                state.busy == 0 && state.compiling == own,
                claim,
                &mut state,
            ) {
                let (ticket, since) = (admission.ticket(), Some(Instant::now()));
                return Ok(RunPermit {
                    admission,
                    ticket,
                    claim: claim.clone(),
                    since,
                    can_make_way: false,
                });
            }
            drop(state);
            self.raise(u64::MAX, cancel)?;
        }
    }

    /// Gives back what it has over `bytes`.
    pub(super) fn lower(&self, bytes: u64) {
        let over = self.bytes.load(Relaxed).saturating_sub(bytes.max(1));
        if over > 0 {
            self.bytes.fetch_sub(over, Relaxed);
            self.admission.change(|state| state.compiling -= over);
        }
    }

    /// Waits until it has `bytes`, or else all that there is. Where it must not wait with the
    /// memory that it has, it fails, and is to start again with what it [`wanted`](Self::wanted).
    pub(super) fn raise(&self, bytes: u64, cancel: &Cancel) -> Result<(), Error> {
        let (admission, own) = (self.admission, self.bytes.load(Relaxed));
        let (bytes, limit) = (bytes.min(admission.limit), admission.limit);
        if self.wanted().is_some() {
            return Err(Error::Cancelled);
        }
        if bytes <= own {
            return Ok(());
        }
        let fits =
            |state: &State| state.held.bytes.saturating_add(bytes - own) <= state.room(limit);
        let grant = |state: &mut State| {
            state.compiling += bytes - own;
            self.bytes.store(bytes, Relaxed);
        };
        let (purpose, has_memory) = (Purpose::Compile { member: self.member, bytes }, own > 0);
        let mut state = lock(&admission.state);
        if has_memory {
            let is_blocked = state.is_blocked(purpose, limit);
            if !is_blocked && fits(&state) {
                grant(&mut state);
                return Ok(());
            }
            if is_blocked || std::mem::replace(&mut state.is_raising, true) {
                self.wanted.store(bytes, Relaxed);
                return Err(Error::Cancelled);
            }
        }
        state.compilers -= 1;
        admission.changed.notify_all();
        let resume = |state: &mut State| {
            state.compilers += 1;
            state.is_raising &= !has_memory;
        };
        let waited = admission.wait(state, purpose, has_memory, cancel, |state| {
            if !fits(state) && state.busy == 0 {
                admission.let_go(state);
            }
            let may_go = fits(state) || state.busy == 0 && state.compiling == own;
            if may_go {
                grant(state);
                resume(state);
            }
            may_go
        });
        waited.inspect_err(|_| {
            admission.change(resume);
            self.wanted.store(bytes, Relaxed);
        })
    }

    pub(super) fn wanted(&self) -> Option<u64> {
        Some(self.wanted.load(Relaxed)).filter(|&bytes| bytes > 0)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_pass_a_blocked_compilation_until_those_before_it_have_ended() {
        let compile = Purpose::Compile { member: 1, bytes: 50 };
        let line = [(5, compile), (6, compile), (7, Purpose::Start), (8, Purpose::Resume)];
        let next = |run: Option<u64>| {
            let started = run.into_iter().map(|ticket| (ticket, Started { member: 0, peak: 90 }));
            State { started: started.collect(), line: line.into(), ..State::default() }.next(100)
        };
        assert_eq!([Some(2), Some(9), None].map(next), [Some(7), Some(8), Some(5)]);
    }

    #[test]
    fn free_heap_is_counted_until_it_would_crowd_out_a_run_or_a_compilation() {
        let admission = Admission::new(100, Arc::default());
        let leave = |freed, slack| {
            admission.leave_heap(freed, slack);
            lock(&admission.state).held.bytes
        };
        assert_eq!([leave(20, 90), leave(20, 90), leave(20, 90), leave(40, 90)], [20, 40, 0, 40]);
        let _permit = admission.compile(0, 70, &Cancel::default()).unwrap();
        assert_eq!(lock(&admission.state).held.bytes, 0);
        assert_eq!(leave(31, 90), 0);
    }

    #[test]
    fn of_two_compilations_that_outgrow_the_budget_one_starts_again() {
        let (admission, cancel) = (Admission::new(100, Arc::default()), &Cancel::default());
        let permits = [0, 1].map(|member| admission.compile(member, 40, cancel).unwrap());
        let raise = |permit: CompilePermit<'_>| {
            let outcome = permit.raise(90, cancel);
            assert!(lock(&admission.state).compiling <= 100);
            assert_eq!(outcome.is_err(), permit.wanted().is_some());
            permit.wanted()
        };
        let mut wanted = std::thread::scope(|scope| {
            permits.map(|permit| scope.spawn(|| raise(permit))).map(|it| it.join().unwrap())
        });
        wanted.sort();
        assert_eq!(wanted, [None, Some(90)]);
    }
}
