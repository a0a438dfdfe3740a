//! Lends a job to a pool's threads, which join the next within microseconds.
//!
//! A transformer row is a hundred steps of tens of microseconds each, so waking a sleeping thread
//! for each step would cost as much as it gains.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Barrier, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io, ptr, thread};

use serigraph_device::Team;
use serigraph_device::threads::{current_core, leave_core, lock};

use crate::kernels::simd::prefetch;
use crate::pool::{Pool, Task};

/// How long a helper looks for the next job, and a leader for the end of its own, before it sleeps.
const AWAKE: Duration = Duration::from_micros(300);

/// Spins between offers of the core to other threads, which matter when cores are too few.
const SPINS: u32 = 256;

struct Job<'a> {
    /// Tells it from the jobs before it.
    serial: usize,
    threads: usize,
    work: &'a (dyn Fn(usize) + Sync),
    expected: Range<usize>,
}

/// What one thread fetches while it waits. Between the products of one token, memory would
/// otherwise lie idle for a sixth of the time.
#[derive(Default)]
struct Ahead {
    all: Range<usize>,
    left: Range<usize>,
}

impl Ahead {
    /// So much stays in any second-level cache.
    const MOST_BYTES: usize = 256 << 10;

    /// Turns to the share of thread `number` in what `job` expects, unless it is already there.
    fn aim(&mut self, job: &Job<'_>, number: usize) {
        if self.all != job.expected {
            let each = job.expected.len() / job.threads.max(1);
            let start = job.expected.start + each * number;
            (self.all, self.left) =
                (job.expected.clone(), start..start + each.min(Self::MOST_BYTES));
        }
    }

    fn fetch_until(&mut self, done: impl Fn() -> bool) {
        while !self.left.is_empty() && !done() {
            for _ in 0..8 {
                prefetch(ptr::without_provenance(self.left.start));
                self.left.start += 64;
            }
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The open job, or null. It lives on the leader's stack.
    job: AtomicPtr<()>,
    /// Counts the jobs opened, so that helpers see a new one.
    opened: AtomicUsize,
    /// Helpers that may be holding the job.
    inside: AtomicUsize,
    /// Where the leader opened its last job.
    core: AtomicUsize,
    polling: AtomicBool,
    disbanded: AtomicBool,
    is_leader_asleep: AtomicBool,
    /// What a helper panicked with. The leader also sleeps on it.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    emptied: Condvar,
}

/// The place of one helper, whichever thread that is.
#[derive(Default)]
struct Seat {
    /// Whether a thread is in it, or has been asked for.
    is_taken: AtomicBool,
    /// The serial of the last job that it worked on.
    joined: AtomicUsize,
}

/// A [`Team`] whose helpers are borrowed from a [`Pool`], and go back when they have nothing to do.
pub struct PoolTeam {
    pool: Arc<Pool>,
    board: Arc<Board>,
    seats: Vec<Arc<Seat>>,
    expected: Range<usize>,
    ahead: Ahead,
}

impl PoolTeam {
    /// A team with no helpers yet.
    pub fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool,
            board: Arc::default(),
            seats: Vec::new(),
            expected: 0..0,
            ahead: Ahead::default(),
        }
    }

    /// Makes all the calls of [`run`](Team::run) at once, so that they can wait for each other.
    pub fn run_all(
        pool: Arc<Pool>,
        threads: usize,
        work: &(dyn Fn(usize) + Sync),
    ) -> io::Result<()> {
        pool.start(threads.saturating_sub(1))?;
        let all_here = Barrier::new(threads);
        Self::new(pool).run(threads, &|number| {
            all_here.wait();
            work(number);
        });
        Ok(())
    }

    /// Asks the pool for a thread for each of the first `helpers` seats that has none.
    fn recruit(&mut self, helpers: usize) {
        self.seats.resize_with(self.seats.len().max(helpers), Arc::default);
        let seats = self.seats[..helpers].iter().zip(1..);
        let claim = |seat: &Seat| !seat.is_taken.load(SeqCst) && !seat.is_taken.swap(true, SeqCst);
        let mut empty = seats.filter(|(seat, _)| claim(seat)).peekable();
        if empty.peek().is_some() {
            let task = |(seat, number): (&Arc<Seat>, usize)| -> Task {
                let (board, seat) = (self.board.clone(), seat.clone());
                Box::new(move |is_short| board.help(&seat, number, is_short))
            };
            self.pool.submit(Arc::as_ptr(&self.board).addr(), empty.map(task));
        }
    }
}

impl Default for PoolTeam {
    /// A team with a pool of its own.
    fn default() -> Self {
        Self::new(Pool::new(usize::MAX).into())
    }
}

impl Team for PoolTeam {
    fn run(&mut self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let board = self.board.clone();
        let job = Job {
            serial: board.opened.load(SeqCst) + 1,
            threads,
            work,
            expected: self.expected.clone(),
        };
        board.core.store(current_core(), Relaxed);
        let own = {
            let _open = OpenJob(&board);
            board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
            board.opened.fetch_add(1, SeqCst);
            self.recruit(threads.saturating_sub(1));
            let own = panic::catch_unwind(AssertUnwindSafe(|| work(0)));
            self.ahead.aim(&job, 0);
            self.ahead.fetch_until(|| board.inside.load(SeqCst) == 0);
            own
        };
        let theirs = lock(&board.panic).take();
        if let Some(panic) = own.err().or(theirs) {
            panic::resume_unwind(panic);
        }
    }

    fn set_polling(&mut self, polling: bool) {
        self.board.polling.store(polling, SeqCst);
    }

    fn expect(&mut self, addresses: Range<usize>) {
        self.expected = addresses;
    }
}

/// Closes the job and waits for its helpers, also when the leader unwinds.
struct OpenJob<'a>(&'a Board);

impl Drop for OpenJob<'_> {
    fn drop(&mut self) {
        let (board, mut since) = (self.0, None);
        board.job.store(ptr::null_mut(), SeqCst);
        let is_empty = || board.inside.load(SeqCst) == 0;
        while !spin_until(is_empty) {
            if since.get_or_insert_with(Instant::now).elapsed() > AWAKE
                && !board.polling.load(SeqCst)
            {
                board.is_leader_asleep.store(true, SeqCst);
                drop(board.emptied.wait_while(lock(&board.panic), |_| !is_empty()));
                board.is_leader_asleep.store(false, SeqCst);
            }
        }
    }
}

impl Drop for PoolTeam {
    fn drop(&mut self) {
        self.board.disbanded.store(true, SeqCst);
        self.board.opened.fetch_add(1, SeqCst);
        if self.seats.iter().any(|seat| seat.is_taken.load(SeqCst)) {
            self.pool.withdraw(Arc::as_ptr(&self.board).addr());
        }
    }
}

impl fmt::Debug for PoolTeam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolTeam").finish_non_exhaustive()
    }
}

/// Waits a few microseconds for `done`, and tells whether it came.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

impl Board {
    /// Joins each job until there has been none for a while, or until another team needs the thread.
    fn help(&self, seat: &Seat, number: usize, is_short: &AtomicBool) {
        let (mut last_work, mut ahead) = (Instant::now(), Ahead::default());
        loop {
            let seen = self.opened.load(SeqCst);
            if self.disbanded.load(SeqCst) {
                break;
            }
            if self.join(seat, number, &mut ahead) {
                last_work = Instant::now();
            }
            ahead.fetch_until(|| self.opened.load(SeqCst) != seen);
            while !spin_until(|| self.opened.load(SeqCst) != seen) {
                if is_short.load(Relaxed)
                    || last_work.elapsed() > AWAKE && !self.polling.load(SeqCst)
                {
                    seat.is_taken.store(false, SeqCst);
                    // A leader that has just found the seat taken counts on this thread.
                    let is_late = self.opened.load(SeqCst) != seen;
                    if !is_late || seat.is_taken.swap(true, SeqCst) {
                        return;
                    }
                }
            }
        }
    }

    /// Works on the open job, if it has a place for this seat. Says whether it did.
    fn join(&self, seat: &Seat, number: usize, ahead: &mut Ahead) -> bool {
        leave_core(self.core.load(Relaxed));
        self.inside.fetch_add(1, SeqCst);
        // SAFETY: the leader clears the pointer and then waits for `inside` to be zero before its
        // job goes away. We raised `inside` first, so a job that we see here outlives our use.
        let job = unsafe { self.job.load(SeqCst).cast::<Job<'_>>().as_ref() };
        // A helper may find a job before `opened` counts it, and then come again.
        let job = job.filter(|job| {
            number < job.threads && seat.joined.swap(job.serial, SeqCst) != job.serial
        });
        let worked = job.inspect(|job| ahead.aim(job, number)).is_some();
        if let Err(panic) =
            panic::catch_unwind(AssertUnwindSafe(|| job.map(|job| (job.work)(number))))
        {
            lock(&self.panic).get_or_insert(panic);
        }
        if self.inside.fetch_sub(1, SeqCst) == 1 && self.is_leader_asleep.load(SeqCst) {
            let _asleep = lock(&self.panic);
            self.emptied.notify_one();
        }
        worked
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn helpers(team: &PoolTeam) -> usize {
        team.seats.iter().filter(|seat| seat.is_taken.load(SeqCst)).count()
    }

    #[test]
    fn every_helper_joins_a_job_that_waits_for_it_even_after_leaving() {
        let mut team = PoolTeam::default();
        for threads in [3, 2, 4] {
            let (all_here, sum) = (Barrier::new(threads), AtomicUsize::new(0));
            team.run(threads, &|number| {
                all_here.wait();
                thread::sleep(AWAKE * 3 * number as u32);
                sum.fetch_add(1 << number, SeqCst);
            });
            assert_eq!(sum.into_inner(), (1 << threads) - 1);
            while helpers(&team) > 0 {
                thread::yield_now();
            }
        }
    }

    #[test]
    fn a_panic_on_either_side_reaches_the_leader_and_spares_the_team() {
        let mut team = PoolTeam::default();
        for culprits in [&[0][..], &[1], &[], &[0, 1], &[]] {
            let both_here = Barrier::new(2);
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                team.run(2, &|number| {
                    both_here.wait();
                    assert!(!culprits.contains(&number));
                });
            }));
            assert_eq!(outcome.is_ok(), culprits.is_empty());
        }
    }

    #[test]
    fn many_teams_share_a_pools_threads_and_no_call_is_made_twice() {
        let (pool, threads) = (Arc::new(Pool::new(3)), Mutex::new(HashSet::new()));
        let lead = || {
            let mut team = PoolTeam::new(pool.clone());
            for _ in 0..200 {
                let calls = [0; 4].map(AtomicUsize::new);
                team.run(4, &|number| {
                    assert_eq!(calls[number].fetch_add(1, SeqCst), 0);
                    lock(&threads).extend((number > 0).then(|| thread::current().id()));
                    thread::yield_now();
                });
            }
            let all = AtomicUsize::new(0);
            PoolTeam::run_all(pool.clone(), 4, &|_| _ = all.fetch_add(1, SeqCst)).unwrap();
            assert_eq!(all.into_inner(), 4);
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(lead)));
        assert!(lock(&threads).len() <= 3);
    }

    #[test]
    fn a_polling_helper_stays() {
        let mut team = PoolTeam::default();
        team.set_polling(true);
        team.run(2, &|_| {});
        thread::sleep(AWAKE * 50);
        assert_eq!(helpers(&team), 1);
    }
}
