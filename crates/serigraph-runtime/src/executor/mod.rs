//! The threads, the arenas and the budget that runs share.

mod admission;
mod claim;
mod idle;

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use serigraph_cpu::{Pool, PoolTeam};
use serigraph_device::threads::lock;
use serigraph_device::{Team, Worker};

use self::admission::{Admission, CompilePermit, RunPermit};
pub use self::claim::Claim;
use self::idle::Idle;
pub(crate) use self::idle::Lane;
use crate::cancel::Cancel;
use crate::config::{Config, HostLimits, Settings, SharedLimits, Subject};
use crate::progress::ProgressCallback;
use crate::stepping::Interface;
use crate::{Error, host};

thread_local! {
    /// The address of the budget that has admitted the run on which this thread works.
    static WITHIN: Cell<usize> = const { Cell::new(0) };
}

/// One pool of threads and one budget of the host's memory, for any number of sessions and trainers.
///
/// Each has an executor of its own unless its builder is given one. Clones are the same executor.
#[derive(Clone)]
pub struct Executor(Arc<Shared>);

struct Shared {
    limits: SharedLimits,
    /// The budget, or else what the process's container had left.
    limit: Option<u64>,
    pool: Arc<Mutex<Arc<Pool>>>,
    idle: Arc<Idle>,
    admission: Option<Admission>,
}

impl Executor {
    /// An executor on which a run has up to `threads` threads, its caller's included, and whose
    /// sessions together hold no more than `memory` bytes. Without that, a container's limit applies.
    pub fn new(threads: usize, memory: Option<u64>) -> Self {
        let limits = SharedLimits { threads: threads.max(1), memory };
        Self::within(limits, memory.or_else(host::container_room))
    }

    /// An executor with the same threads, and a budget of its own.
    #[doc(hidden)]
    pub fn with_memory(&self, memory: Option<u64>) -> Self {
        Self::on(self.0.pool.clone(), SharedLimits { memory, ..self.0.limits }, memory)
    }

    fn within(limits: SharedLimits, limit: Option<u64>) -> Self {
        Self::on(Mutex::new(Pool::new(limits.threads - 1).into()).into(), limits, limit)
    }

    fn on(pool: Arc<Mutex<Arc<Pool>>>, limits: SharedLimits, limit: Option<u64>) -> Self {
        let idle = Arc::<Idle>::default();
        let admission = limit.map(|limit| Admission::new(limit, idle.clone()));
        Self(Arc::new(Shared { limits, limit, pool, idle, admission }))
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (threads, memory) = (self.0.limits.threads, self.0.limit);
        f.debug_struct("Executor").field("threads", &threads).field("memory", &memory).finish()
    }
}

/// Configures a session or a trainer, and gives it a place in the `shared` executor or in its own.
pub fn join(
    settings: Settings,
    subject: Subject<'_>,
    mut limits: HostLimits,
    shared: Option<Executor>,
) -> Result<(Config, Member), Error> {
    if let Some(Executor(shared)) = &shared {
        (limits.shared, limits.room) = (Some(shared.limits), shared.limit);
    }
    let mut config = Config::new(settings, subject, limits)?;
    config.is_decoder =
        matches!(subject, Subject::Inference(model) if Interface::of_decoder(model).is_ok());
    let own = SharedLimits { threads: config.device.host_threads().max(1), memory: None };
    let executor = shared.unwrap_or_else(|| Executor::within(own, config.budget.limit));
    let id = executor.0.admission.as_ref().map_or(0, Admission::ticket);
    let member = Member { executor: executor.0, id, is_budgeted: config.budget.limit.is_some() };
    member.set_standing(config.budget.reserved());
    Ok((config, member))
}

/// A session's or a trainer's place in an [`Executor`].
pub struct Member {
    executor: Arc<Shared>,
    id: u64,
    /// Devices with memories of their own take no part in the host's budget.
    is_budgeted: bool,
}

impl Member {
    fn admission(&self) -> Option<&Admission> {
        self.executor.admission.as_ref().filter(|_| self.is_budgeted)
    }

    pub(crate) fn is_budgeted(&self) -> bool {
        self.is_budgeted
    }

    /// The lanes and workers that no run is using.
    pub(crate) fn idle(&self) -> &Idle {
        &self.executor.idle
    }

    /// The pool, which is new in a forked child.
    fn pool(&self) -> Arc<Pool> {
        let mut pool = lock(&self.executor.pool);
        if pool.is_inherited() {
            *pool = Pool::new(self.executor.limits.threads - 1).into();
        }
        pool.clone()
    }

    /// Lets the pool keep `threads` at work, where a plan has more lanes than the executor has threads.
    pub fn allow_threads(&self, threads: usize) {
        if threads > self.executor.limits.threads {
            self.pool().grow_to(threads - 1);
        }
    }

    /// A team of the pool's threads.
    pub fn team(&self) -> Box<dyn Team> {
        Box::new(PoolTeam::new(self.pool()))
    }

    /// Makes `count` calls of `work` at once, the first on this thread. They may wait for each other.
    pub fn all_at_once(&self, count: usize, work: &(dyn Fn(usize) + Sync)) -> Result<(), Error> {
        if count > 1 {
            return PoolTeam::run_all(self.pool(), count, work).map_err(Error::Thread);
        }
        work(0);
        Ok(())
    }

    /// Makes `worker` ready to run on `threads` of the pool's.
    pub fn equip(&self, worker: &mut Worker, threads: usize, cancel: &Cancel) {
        worker.set_threads(threads);
        worker.set_cancel(cancel.0.clone());
        worker.ensure_team(|| self.team());
    }

    /// Lends `work` a worker for each of a pipeline's `devices`, which share `threads` threads.
    pub fn with_pipeline<T>(
        &self,
        devices: usize,
        threads: usize,
        work: impl FnOnce(&[Mutex<Worker>]) -> T,
    ) -> T {
        let mut workers = lock(&self.idle().pipelines).pop().unwrap_or_default();
        workers.resize_with(devices, Mutex::default);
        for (device, worker) in workers.iter().enumerate() {
            self.equip(&mut lock(worker), share_of(threads, devices, device), &Cancel::default());
        }
        let done = work(&workers);
        lock(&self.idle().pipelines).push(workers);
        done
    }

    /// What the executor's other sessions hold whatever runs.
    pub fn others(&self) -> u64 {
        self.admission().map_or(0, |admission| admission.others(self.id))
    }

    pub(crate) fn set_standing(&self, bytes: u64) {
        self.admission().iter().for_each(|admission| admission.set_standing(self.id, Some(bytes)));
    }

    /// What a plan leaves of the budget, unless the other sessions have grown so that it no longer fits.
    pub(crate) fn slack(&self, claim: Option<&Claim>) -> Option<u64> {
        self.admission()
            .zip(claim)
            .map_or(Some(u64::MAX), |(admission, claim)| admission.slack(self.id, claim))
    }

    /// Gives back the heap that a compilation has `freed`, unless its plan leaves much `slack`.
    pub(crate) fn leave_heap(&self, freed: u64, slack: u64) {
        self.admission().map_or_else(host::trim_heap, |it| it.leave_heap(freed, slack));
    }

    /// What the sessions leave of the budget for all their work, if there is one.
    pub(crate) fn unreserved(&self) -> Option<u64> {
        self.admission().map(Admission::unreserved)
    }

    fn address(&self) -> Option<usize> {
        self.admission().map(|admission| std::ptr::from_ref(admission).addr())
    }

    /// Does `work` as a part of a run, which may call the caller's code.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        within(self.address(), work)
    }

    /// `callback`, as a part of a compilation on whichever thread calls it.
    pub(crate) fn enclose(&self, callback: ProgressCallback) -> ProgressCallback {
        let address = self.address();
        Arc::new(move |done, total| within(address, || callback(done, total)))
    }

    /// The admission, unless this thread would wait there for its own run to end.
    fn waitable(&self) -> Result<Option<&Admission>, Error> {
        match self.address() == Some(WITHIN.get()) {
            true => Err(Error::Reentered),
            false => Ok(self.admission()),
        }
    }

    /// Waits until the budget has room for a run.
    pub(crate) fn start(
        &self,
        claim: Option<&Arc<Claim>>,
        cancel: &Cancel,
    ) -> Result<Running<'_>, Error> {
        let admitted =
            self.waitable()?.zip(claim).map(|(it, claim)| it.start(self.id, claim, cancel));
        Ok(Running(admitted.transpose()?))
    }

    /// Waits until the budget has room for a compilation that takes `bytes`.
    pub(crate) fn compile(&self, bytes: u64, cancel: &Cancel) -> Result<Compiling<'_>, Error> {
        let permit = self.waitable()?.map(|it| it.compile(self.id, bytes, cancel)).transpose()?;
        Ok(Compiling { permit: permit.map(Arc::new), held: 0, cancel: cancel.clone() })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.admission().iter().for_each(|admission| admission.set_standing(self.id, None));
    }
}

fn within<T>(budget: Option<usize>, work: impl FnOnce() -> T) -> T {
    let outer = WITHIN.replace(budget.unwrap_or(WITHIN.get()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    WITHIN.set(outer);
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// How many of `threads` fall to one of `parts`.
pub(crate) fn share_of(threads: usize, parts: usize, part: usize) -> usize {
    threads / parts + usize::from(part < threads % parts)
}

/// A run that has been admitted.
pub struct Running<'a>(Option<RunPermit<'a>>);

impl Running<'_> {
    /// Whether it has kept others waiting for long enough.
    pub(crate) fn should_make_way(&self) -> bool {
        self.0.as_ref().is_some_and(RunPermit::should_make_way)
    }

    /// Lets them go first. It must hold no lane.
    pub(crate) fn make_way(&mut self, cancel: &Cancel) -> Result<(), Error> {
        self.0.as_mut().map_or(Ok(()), |permit| permit.make_way(cancel))
    }
}

/// A compilation that has been admitted, or a run of segments, which compiles and runs within it.
#[derive(Clone)]
pub struct Compiling<'a> {
    permit: Option<Arc<CompilePermit<'a>>>,
    /// What the tensors of such a run take of it. All that is asked for comes on top.
    pub(crate) held: u64,
    cancel: Cancel,
}

impl<'a> Compiling<'a> {
    /// Waits until it has `bytes`, or else all that there is.
    pub fn raise(&self, bytes: u64) -> Result<(), Error> {
        let all = self.held.saturating_add(bytes);
        self.permit.as_ref().map_or(Ok(()), |permit| permit.raise(all, &self.cancel))
    }

    /// Gives back all but what is held.
    pub(crate) fn lower(&self) {
        self.permit.iter().for_each(|permit| permit.lower(self.held));
    }

    /// Admits a segment.
    pub(crate) fn start(&self, claim: Option<&Arc<Claim>>) -> Result<Running<'a>, Error> {
        let admitted = self
            .permit
            .as_ref()
            .zip(claim)
            .map(|(it, claim)| it.start(claim, self.held, &self.cancel));
        Ok(Running(admitted.transpose()?))
    }

    /// What it must start again with, if [`raise`](Self::raise) failed for that.
    pub(crate) fn wanted(&self) -> Option<u64> {
        self.permit.as_ref()?.wanted()
    }

    /// Takes what is free, up to `bytes` in all, and tells how much it then has.
    pub(crate) fn take_up_to(&self, bytes: u64) -> u64 {
        let take = |permit: &Arc<CompilePermit<'_>>| {
            permit.take_up_to(self.held.saturating_add(bytes)).saturating_sub(self.held)
        };
        self.permit.as_ref().map_or(bytes, take)
    }
}
