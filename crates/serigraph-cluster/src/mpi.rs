//! The transport between ranks, on Open MPI.
//!
//! No call blocks, since MPI cannot take one back. A rank polls for its messages, and for notices
//! that another has left or failed, and sleeps in between so that it keeps no core from work.
//! TCP does not tell of a lost link for many minutes, if at all, so each rank also sends the next a heartbeat.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, slice, thread};

use mpi::environment::Universe;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};
use mpi::{Tag, Threading};
use serigraph_device::CollectiveError;
use serigraph_device::internal::{Message, Network};
use serigraph_device::threads::lock;

use super::{ClusterError, Launch, Transport};

const TRADE: Tag = 1;
const STREAM: Tag = 2;
const NOTICE: Tag = 3;
const HEARTBEAT: Tag = 4;

/// The seconds that a rank may be silent, unless `SERIGRAPH_LINK_TIMEOUT` gives another number.
const LINK_TIMEOUT: &str = "60";

/// Open MPI looks at its sockets only in some of its calls.
const PROBES: usize = 64;

/// A rank that waits spins this long after any progress, and then sleeps for a part of the time that
/// it has waited.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// How long a failing rank waits to hear whether a lower one has told the same cause.
const DEFERENCE: Duration = Duration::from_secs(1);

/// How long a rank that stopped for another's sake waits for that one to tell why.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a rank says once it will trade no more.
#[derive(Clone, Copy)]
struct Notice {
    /// The trades that it completed, which its peers can complete too.
    trades: u64,
    has_failed: bool,
    /// A hash of the error that it has told the user, or 0.
    told: u64,
}

pub(super) struct Mpi {
    rank: usize,
    ranks: usize,
    /// Held during every call into MPI.
    state: Arc<Mutex<State>>,
    /// What a trade receives into, kept for its memory.
    spares: Mutex<Vec<Vec<u8>>>,
}

struct State {
    universe: Option<Universe>,
    trades: u64,
    /// Each rank's latest, this one's included.
    notices: Vec<Option<Notice>>,
    /// A rank that has gone silent.
    lost: Option<usize>,
}

impl State {
    fn heard(&self) -> impl Iterator<Item = Notice> {
        self.notices.iter().flatten().copied()
    }

    fn listen(&mut self) {
        let world = SimpleCommunicator::world();
        while let Some((message, status)) =
            world.any_process().immediate_matched_probe_with_tag(NOTICE)
        {
            // So short a message has arrived whole.
            let mut words = [0u64; 3];
            message.matched_receive_into(&mut words[..]);
            let notice = Notice { trades: words[0], has_failed: words[1] != 0, told: words[2] };
            self.notices[status.source_rank() as usize] = Some(notice);
        }
    }
}

/// Each second, sends the next rank a sign of life and looks for the previous one's. It counts its own
/// seconds, so a job that is suspended as a whole loses nobody.
fn keep_watch(state: &Mutex<State>, rank: usize, ranks: usize, timeout: NonZeroU64) {
    let (next, previous, mut silence) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks, 0);
    let mut sending: Option<Request<'static, [u8]>> = None;
    while silence <= timeout.get() {
        thread::sleep(Duration::from_secs(1));
        let state = lock(state);
        if state.universe.is_none() {
            return mem::forget(sending);
        }
        let world = SimpleCommunicator::world();
        let send = || {
            world.process_at_rank(next as i32).immediate_send_with_tag(
                StaticScope,
                &[0u8][..],
                HEARTBEAT,
            )
        };
        sending = sending.and_then(|request| request.test().err()).or_else(|| Some(send()));
        silence += 1;
        // A probe that finds nothing may itself bring a message in.
        let probe = || world.any_process().immediate_matched_probe_with_tag(HEARTBEAT);
        while let Some((message, _)) = (0..PROBES).find_map(|_| probe()) {
            message.matched_receive_into(&mut [0u8][..]);
            silence = 0;
        }
    }
    mem::forget(sending);
    lock(state).lost = Some(previous);
}

/// Starts to send or receive `bytes`.
///
/// # Safety
///
/// The bytes must be neither used nor freed until the request is complete.
#[allow(unsafe_code, reason = "lends memory to MPI")]
unsafe fn lend(bytes: &mut [u8], direction: Direction, tag: Tag) -> Request<'static, [u8]> {
    // SAFETY: the caller leaves the bytes to the request for as long as it lasts.
    let bytes = unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr(), bytes.len()) };
    let world = SimpleCommunicator::world();
    let rank = |rank: usize| world.process_at_rank(rank as i32);
    match direction {
        Direction::To(to) => rank(to).immediate_send_with_tag(StaticScope, bytes, tag),
        Direction::From(from) => {
            rank(from).immediate_receive_into_with_tag(StaticScope, bytes, tag)
        }
        Direction::FromAny => {
            world.any_process().immediate_receive_into_with_tag(StaticScope, bytes, tag)
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
    To(usize),
    From(usize),
    FromAny,
}

impl Mpi {
    pub(super) fn start(launch: &Launch) -> Result<Self, ClusterError> {
        let refuse = |reason: &str| ClusterError::Start(reason.into());
        let timeout = std::env::var("SERIGRAPH_LINK_TIMEOUT").unwrap_or(LINK_TIMEOUT.into());
        let timeout = timeout.parse().map_err(|_| {
            refuse("`SERIGRAPH_LINK_TIMEOUT` must be a whole number of seconds, 1 or more")
        })?;
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| {
                refuse("it has been started before; join once, and clone the cluster")
            })?;
        if threading < Threading::Serialized {
            return Err(refuse("it was built without threads; install Open MPI with them"));
        }
        let (rank, ranks) = (universe.world().rank() as usize, universe.world().size() as usize);
        if launch.ranks.is_some_and(|launched| launched != ranks)
            || (launch.is_several && ranks == 1)
        {
            return Err(refuse(
                "another MPI launched this process; use the `mpirun` that Serigraph was built with",
            ));
        }
        let state =
            State { universe: Some(universe), trades: 0, notices: vec![None; ranks], lost: None };
        let state = Arc::new(Mutex::new(state));
        let watched = state.clone();
        let watch =
            thread::Builder::new().spawn(move || keep_watch(&watched, rank, ranks, timeout));
        watch.map_err(|error| refuse(&format!("its thread did not start: {error}")))?;
        Ok(Self { rank, ranks, state, spares: Mutex::default() })
    }

    /// Polls until `step` gives an outcome. It is told how long nothing has moved, and may reset that.
    fn poll<T>(&self, mut step: impl FnMut(&mut State, &mut Instant) -> Option<T>) -> T {
        let mut since = Instant::now();
        loop {
            let mut state = lock(&self.state);
            state.listen();
            if let Some(outcome) = step(&mut state, &mut since) {
                return outcome;
            }
            drop(state);
            if since.elapsed() > SPIN {
                thread::sleep((since.elapsed() / 16).min(LONGEST_SLEEP));
            }
        }
    }

    /// Moves all the messages, and gives the length of the last one that was completed.
    #[allow(unsafe_code, reason = "lends memory to MPI")]
    fn transfer(
        &self,
        tag: Tag,
        messages: Vec<(Direction, &mut Vec<u8>)>,
    ) -> Result<usize, CollectiveError> {
        let is_doomed = |state: &State| {
            state.lost.is_some()
                || state.notices[self.rank].is_some()
                || state.heard().any(|it| it.trades <= state.trades)
        };
        let state = lock(&self.state);
        if is_doomed(&state) {
            drop(state);
            return Err(self.give_up());
        }
        // Held apart from their owners, so that not even a panic frees them under MPI.
        let mut lent = mem::ManuallyDrop::new(Vec::with_capacity(messages.len()));
        let (mut pending, mut homes, mut length) = (Vec::new(), Vec::new(), 0);
        for (direction, home) in messages {
            let mut bytes = mem::take(home);
            // SAFETY: `lent` keeps the bytes untouched, and for ever unless every request completes.
            pending.push(unsafe { lend(&mut bytes, direction, tag) });
            lent.push(bytes);
            homes.push(home);
        }
        drop(state);
        let is_complete = self.poll(|state, since| {
            for request in mem::take(&mut pending) {
                match request.test() {
                    Ok(status) => {
                        length = status.count(u8::equivalent_datatype()) as usize;
                        *since = Instant::now();
                    }
                    Err(request) => pending.push(request),
                }
            }
            (pending.is_empty() || is_doomed(state)).then_some(pending.is_empty())
        });
        if !is_complete {
            pending.into_iter().for_each(mem::forget);
            return Err(self.give_up());
        }
        let lent = mem::ManuallyDrop::into_inner(lent);
        homes.into_iter().zip(lent).for_each(|(home, bytes)| *home = bytes);
        Ok(length)
    }

    /// Ends this rank's part in a job that cannot go on, and tells why.
    fn give_up(&self) -> CollectiveError {
        self.abandon();
        lock(&self.state)
            .lost
            .map_or(CollectiveError::Abandoned, |rank| CollectiveError::Lost { rank })
    }

    /// Tells the other ranks that this one trades no more, unless it has said as much.
    fn announce(&self, has_failed: bool, told: u64) {
        let mut state = lock(&self.state);
        if state.notices[self.rank].is_some() && told == 0 {
            return;
        }
        let trades = state.trades;
        state.notices[self.rank] = Some(Notice { trades, has_failed, told });
        // They may never be received, so they are never freed.
        let words: &'static [u64] = Vec::leak(vec![trades, has_failed.into(), told]);
        let world = SimpleCommunicator::world();
        let others = (0..self.ranks).filter(|&rank| rank != self.rank);
        let send = |rank| {
            world.process_at_rank(rank as i32).immediate_send_with_tag(StaticScope, words, NOTICE)
        };
        let mut pending = Vec::from_iter(others.map(send));
        drop(state);
        self.poll(|_, since| {
            pending = pending.drain(..).filter_map(|request| request.test().err()).collect();
            (pending.is_empty() || since.elapsed() > DEFERENCE).then_some(())
        });
        pending.into_iter().for_each(mem::forget);
    }
}

impl Network for Mpi {
    fn process(&self) -> usize {
        self.rank
    }

    fn processes(&self) -> usize {
        self.ranks
    }

    fn trade(&self, messages: &mut [Message<'_>]) -> Result<(), CollectiveError> {
        let mut spares = lock(&self.spares);
        // Those of another grouping are of other sizes, and would add up to more than is declared.
        if spares.len() != messages.len() {
            *spares = vec![Vec::new(); messages.len()];
        }
        let mut transfers = Vec::new();
        for (message, spare) in messages.iter_mut().zip(spares.iter_mut()) {
            spare.reserve_exact(message.bytes.len().saturating_sub(spare.len()));
            spare.resize(message.bytes.len(), 0);
            transfers.push((Direction::From(message.process), spare));
            transfers.push((Direction::To(message.process), message.bytes));
        }
        self.transfer(TRADE, transfers)?;
        for (message, spare) in messages.iter_mut().zip(spares.iter_mut()) {
            mem::swap(message.bytes, spare);
        }
        lock(&self.state).trades += 1;
        Ok(())
    }

    fn abandon(&self) {
        self.announce(true, 0);
    }
}

impl Transport for Mpi {
    fn send(&self, bytes: &mut Vec<u8>) -> Result<(), CollectiveError> {
        self.transfer(STREAM, vec![(Direction::To(0), bytes)]).map(drop)
    }

    fn receive(&self, bytes: &mut Vec<u8>) -> Result<usize, CollectiveError> {
        self.transfer(STREAM, vec![(Direction::FromAny, bytes)])
    }

    fn report(&self, cause: Option<&str>, tell: &mut dyn FnMut()) {
        self.abandon();
        let hash = twox_hash::XxHash3_128::oneshot(cause.unwrap_or_default().as_bytes()) as u64 | 1;
        let is_news = self.poll(|state, since| {
            let covers = |it: Notice| it.told == hash || it.told != 0 && cause.is_none();
            let lower = &state.notices[..self.rank];
            let is_next = match cause {
                Some(_) if lower.iter().all(|it| it.is_some_and(|it| it.told != 0)) => true,
                Some(_) => since.elapsed() > DEFERENCE,
                None => since.elapsed() > PATIENCE,
            };
            if state.heard().any(covers) { Some(false) } else { is_next.then_some(true) }
        });
        if is_news {
            tell();
            self.announce(true, hash);
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        self.announce(thread::panicking(), 0);
        let (universe, has_failed) = self.poll(|state, _| {
            let has_failed = state.lost.is_some() || state.heard().any(|it| it.has_failed);
            (has_failed || state.heard().count() == self.ranks)
                .then(|| (state.universe.take(), has_failed))
        });
        // Ending MPI waits for every rank. To exit without that makes `mpirun` end the job.
        if has_failed {
            mem::forget(universe);
        }
    }
}
